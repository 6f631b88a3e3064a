"""The entries of all the local indexes on a node."""

from collections.abc import Iterable

from shardkv_proto.encoding.entry_cache import EntryCache
from shardkv_proto.encoding.indexes import Index, count_elements
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.records import Table
from shardkv_server.core.partition.rows import Derived, RowChange, StoredRows
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.sections import ENTRIES, PREFIX_BYTES, ROWS, KeyRange, id_in, under
from shardkv_server.core.storage.store import Store


class Entries(Derived):
    section = ENTRIES

    def __init__(self, store: Store, deletions: RangeDeletions) -> None:
        self.store, self.deletions = store, deletions
        self.cache = EntryCache()
        self._by_layout: dict[int, list[Index]] = {}
        self._by_id: dict[int, tuple[int, Index]] = {}  # With its table's layout.

    def follow(self, tables: Iterable[Table]) -> None:
        """Keep up the indexes that are in the map, and delete those that have left it."""
        before, self._by_layout, self._by_id = self._by_id, {}, {}
        for table in tables:
            for index in table.live_indexes:
                if index.scope == "local":
                    self._by_layout.setdefault(table.layout, []).append(index)
                    self._by_id[index.id] = table.layout, index
        for id in self._by_id:
            self.store.tallies.track(*keys_of(id))
        for id in before:
            self.store.tallies.untrack(*keys_of(id))
            if id not in self._by_id:
                self.deletions.add(*keys_of(id))

    def follows(self, layout: int, rows: StoredRows) -> bool:
        return layout in self._by_layout

    def move(self, layout: int, change: RowChange, part: int | None = None) -> None:
        for index in self._indexes(layout, part):
            prefix, position = ENTRIES.of(index.id), change.position
            gone, come = index.changes(position, change.before, change.after)
            for entry in gone:
                self.store.put(prefix + entry, None)
            for entry in come:
                self.store.put(prefix + entry, position)

    def keys(self, layout: int, position: bytes, stored: bytes) -> list[bytes]:
        return [
            ENTRIES.of(index.id) + entry
            for index in self._indexes(layout)
            for entry in index.entries(position, fields_of(stored))
        ]

    def row_key(self, key: bytes) -> bytes | None:
        if not key.startswith(ENTRIES.prefix) or id_in(key) not in self._by_id:
            return None
        return ROWS.of(self._by_id[id_in(key)][0]) + (self.store.get(key) or b"")

    def parts(self, layout: int) -> dict[int, tuple[str, KeyRange]]:
        return {i.id: (f"index {i.name}", keys_of(i.id)) for i in self._indexes(layout)}

    def is_borne_out(self, key: bytes) -> tuple[bool, int]:
        if id_in(key) not in self._by_id:
            return False, 0
        (layout, index), before = self._by_id[id_in(key)], self.cache.elements
        position = self.store.get(key) or b""
        stored = self.store.get(ROWS.of(layout) + position)
        is_true = self.cache.has(index, position, stored, key[PREFIX_BYTES:])
        return is_true, self.cache.elements - before

    def purge(self, layout: int, part: int | None = None) -> None:
        for index in self._indexes(layout, part):
            self.deletions.add(*keys_of(index.id))

    def weigh(self, layout: int, stored: bytes | None) -> int:
        return count_elements(self._by_layout[layout], stored) if layout in self._by_layout else 0

    def _indexes(self, layout: int, part: int | None = None) -> list[Index]:
        indexes = self._by_layout.get(layout, [])
        return indexes if part is None else [index for index in indexes if index.id == part]


def keys_of(index: int) -> KeyRange:
    return under(ENTRIES.of(index))
