"""Dropping the tombstones of global indexes, which each node does for itself, outside the log.

A tombstone goes once the watermark at its row covers it, and never by age. A node that holds one
asks the row's primary for that watermark, so nothing is sent for an index that is at rest.
"""

from shardkv_proto.indexes import position_in
from shardkv_proto.records import Partition, Table
from shardkv_proto.rows import version_of
from shardkv_server.core.partition.outbox.messages import AskWatermark
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Span


class Tombstones:
    def __init__(self, context: Context, copies: dict[int, Copy]) -> None:
        self._context = context
        self._copies = copies
        self._cursors: dict[int, bytes] = {}  # By index, while this round has yet to finish it.
        self._asked: set[tuple[int, int]] = set()  # Index and partition, in this round.

    @property
    def is_busy(self) -> bool:
        return bool(self._cursors)

    def begin_round(self) -> None:
        tables = self._context.map.tables.values()
        self._cursors = {t.layout: keyspace.notes_prefix(t.layout) for t in tables if t.is_index}
        self._asked.clear()

    def step(self) -> None:
        """Look at a page of one index's tombstones."""
        context = self._context
        index = next(iter(self._cursors))
        start, end = self._cursors.pop(index), keyspace.section(keyspace.notes_prefix(index))[1]
        layout = context.map.layout(index)
        if layout is None:
            return
        try:
            items, rest = context.store.page(Span(start, end))
        except Damaged as error:
            items, rest = [], error.key + b"\0"
            if copy := self._copies.get(layout.at(error.key[ROW_PREFIX_BYTES:]).id):
                copy.damage(str(error))
        table = next(t for t in context.map.tables.values() if t.id == layout.table.index_of)
        covered = [key for key, tombstone in items if self._is_covered(index, table, tombstone)]
        if covered:
            context.watermarks.save(index)
        for key in covered:
            context.store.put(key, None)
        if rest < end:
            self._cursors[index] = rest

    def _is_covered(self, index: int, table: Table, tombstone: bytes) -> bool:
        context, position = self._context, position_in(tombstone)
        if version_of(tombstone) <= context.watermarks.at(index, position):
            return True
        if rows := context.map.layout(table.layout):
            self._ask(index, rows.at(position))
        return False

    def _ask(self, index: int, source: Partition) -> None:
        if (index, source.id) not in self._asked:
            self._asked.add((index, source.id))
            self._context.send(source.primary, AskWatermark(source.id, index))
