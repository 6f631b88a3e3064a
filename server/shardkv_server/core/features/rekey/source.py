"""What a table's leader does for its shadow table.

An item names a row and its key in the shadow, and holds no fields. The row is read when the batch
leaves, so the outbox stays small, and the last item of a row always brings its last state.
"""

from contextlib import suppress
from functools import partial
from math import inf

from msgspec.structs import replace

from shardkv_proto.cluster.control import Copied
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.salts import salted, unsalted
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table
from shardkv_proto.reports.queries import IndexReport
from shardkv_server.core.partition.backfill import Backfill
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.rows import RowChange
from shardkv_server.core.partition.triggers import Trigger
from shardkv_server.core.storage.store import PAGE_BYTES, Damaged

BATCH_BYTES_MAX = 1 << 20
_NOWHERE = b""  # The place of a row that lacks the new key.


class ShadowTrigger(Trigger):
    copies_rows = True

    def __init__(self, shadow: Table, idempotency: IdempotencyRecords, leader: Leader) -> None:
        super().__init__(shadow.layout)
        self._shadow, self._table, self._leader = shadow, leader.table, leader
        self._idempotency = idempotency
        self._is_rekey = self.keeps_writers = shadow.schema != leader.table.schema
        self._backfill = Backfill(leader, self)
        self._stepped_at = -inf
        self._problem = ""
        self._seal = 0  # The last that it has drained under.
        self._sealed: Copied | None = None

    def on_table(self, table: Table) -> None:
        assert table.rekeying
        self._terms = table.rekeying

    def fire(self, change: RowChange) -> list[tuple[bytes, bool]]:
        was = self._place(change.position, change.old) if change.old else None
        now = self._place(change.position, change.new) if change.new else None
        gone = [(was, False)] if was and was != now else []
        return gone if now is None else [*gone, (now, True)]

    def is_awaited(self, item: OutboxItem) -> bool:
        """So a row that takes a new key after another gave it up need not wait at the shadow."""
        return self._is_rekey and not item.present

    def pack(self, items: list[OutboxItem]) -> list[OutboxItem]:
        """A row that has left its place since goes as nothing: a later item says where it went."""
        packed, room = [], BATCH_BYTES_MAX
        for item in items:
            stored = self._leader.state.row(item.position) if item.present else None
            if stored and item.key == _NOWHERE:
                self._note_misfit(item.position, stored)
            elif stored and self._place(item.position, stored) == item.key:
                item, room = replace(item, row=stored), room - len(stored)
            packed.append(item)
            if room <= 0:
                break
        return [] if self._problem else packed

    def has_kept(self, position: bytes, key: bytes) -> bool:
        """Whether a row has this key, and the shadow table has heard of each time it left it."""
        leader = self._leader
        owed = leader.outbox.of_rows([position])
        if any(item.layout == self.id and item.key == key and not item.present for item in owed):
            return False
        with suppress(Damaged):
            stored = None if leader.locks.blocks(position) else leader.log.row(position)
            return stored is not None and self._place(position, stored) == key
        return False

    def on_refusal(self, problem: str) -> None:
        self._problem = problem

    @property
    def is_busy(self) -> bool:
        return not self._backfill.has_ended

    def work(self) -> int:
        rate, now = self._terms.rate, self._leader.copy.runtime.clock.now()
        if (
            not rate
            or self._problem
            or now - self._stepped_at < self._backfill.stepped_bytes / rate
        ):
            return 0
        if cost := self._backfill.step(min(PAGE_BYTES, rate // 8 + 1)):
            self._stepped_at = now
        return cost

    def advance(self) -> Copied | None:
        leader, copy, terms = self._leader, self._leader.copy, self._terms
        copied = Copied(copy.record.id, copy.record.version, self.id, self._problem)
        if self._problem or not self._backfill.is_delivered():
            return copied if self._problem else None
        is_drained = (
            not leader.outbox.pending(self.id) and copy.progress.commit == copy.log.last_index
        )
        if not (terms.seal and is_drained) or self.awaits_locks() or self.awaits_commit_records():
            return copied
        if self._seal != terms.seal:
            self._seal, self._sealed = terms.seal, None
            sealed = replace(
                copied,
                seal=terms.seal,
                row_version=copy.promised,
                request_ms=self._idempotency.newest_ms(),
                primary=copy.runtime.id,
            )
            # Otherwise a restart after the cutover would drop the log, and the last outcomes in it.
            copy.store.after_checkpoint(partial(self._on_stored, sealed))
        return self._sealed or copied

    def awaits_locks(self) -> bool:
        """Under the seal it takes no new ones, and goes on resolving the others."""
        return bool(self._leader.locks.held)

    def awaits_commit_records(self) -> bool:
        """After the cutover, a lock whose home was here counts as aborted."""
        return self._leader.outbox.commit_records > 0

    def report(self) -> IndexReport:
        return self._backfill.report()

    def _on_stored(self, sealed: Copied) -> None:
        self._sealed = sealed
        self._leader.copy.wake()

    def _place(self, position: bytes, stored: bytes) -> bytes:
        shadow = self._shadow
        if not self._is_rekey:
            return salted(shadow.salts, unsalted(self._table.salts, position))
        try:
            return shadow.schema.position(shadow.schema.key_of(fields_of(stored)))
        except InvalidRequest:
            return _NOWHERE

    def _note_misfit(self, position: bytes, stored: bytes) -> None:
        schema = self._shadow.schema
        try:
            schema.position(schema.key_of(fields_of(stored)))
        except InvalidRequest as error:
            self._problem = f"row {self._table.schema.name_row(position)} has no new key: {error}"
