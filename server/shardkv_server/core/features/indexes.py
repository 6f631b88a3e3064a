"""Index maintenance that both kinds of index need: checking rows, and backfilling."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from shardkv_proto.cluster.control import Built
from shardkv_proto.encoding.indexes import Index, Scope, count_elements
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table
from shardkv_proto.reports.queries import IndexReport
from shardkv_server.core.partition.backfill import Backfill
from shardkv_server.core.partition.leader import Leader, TriggerMakers
from shardkv_server.core.partition.rows import RowChange
from shardkv_server.core.partition.triggers import Trigger


class IndexTrigger(Trigger):
    def __init__(self, index: Index, leader: Leader) -> None:
        super().__init__(index.id)
        self.index = index
        self._leader = leader
        self._backfill = Backfill(leader, self)

    @classmethod
    def for_each(cls, table: Table, scope: Scope) -> TriggerMakers:
        """But for unique indexes."""
        indexes = [i for i in table.live_indexes if i.scope == scope and not i.unique]
        return {index.id: partial(cls, index) for index in indexes}

    def on_table(self, table: Table) -> None:
        self.index = next(index for index in table.indexes if index.id == self.id)
        # Of two indexes that together take a row past the limit, it is the newer that refuses.
        self._older = [i for i in table.live_indexes if i.id < self.id and i.on_elements]

    def check(self, change: RowChange) -> None:
        index, row = self.index, change.after or {}
        if index.on_elements:
            index.elements(row, count_elements(self._older, change.new))
        index.values_of(row)

    def check_old(self, change: RowChange) -> None:
        if not self.index.sparse:
            self.check(change)

    def weigh(self, change: RowChange) -> int:
        if not self.index.on_elements:
            return 0
        return self._elements(change.before) + self._elements(change.after)

    def _elements(self, row: Mapping[str, Any] | None) -> int:
        with suppress(InvalidRequest):
            return len(self.index.elements(row)) if row else 0
        return 0

    @property
    def is_busy(self) -> bool:
        return self.index.state == "building" and not self._backfill.has_ended

    def work(self) -> int:
        return self._backfill.step() if self.is_busy else 0

    def advance(self) -> Built | None:
        backfill, record = self._backfill, self._leader.copy.record
        has_ended = self.index.state == "building" and backfill.has_ended
        if has_ended and (backfill.problem or self._is_filled()):
            return Built(record.id, record.version, {self.id: backfill.problem})
        return None

    def _is_filled(self) -> bool:
        return self._backfill.is_delivered()

    def report(self) -> IndexReport:
        return self._backfill.report()
