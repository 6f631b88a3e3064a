"""Local indexes: entries derived from the node's rows, and stored in the same transactions.

Every row that is stored or deleted goes through `put_row`, whether a commit, a chunk or a sweep
is the cause. So no entry outlives its row, and a copy's build only has to add what is missing.
Entries are kept for the node, not for a partition, so a split or merge leaves them alone.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.entry_cache import EntryCache
from shardkv_proto.indexes import Index, count_elements
from shardkv_proto.records import Table
from shardkv_proto.rows import fields_of
from shardkv_server.core.features.expiry.schedule import Schedule
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.deletions import Sweeps
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Page, Store

STEP_ELEMENTS = 2_000  # A page of rows is cut at the one that brings so many to their indexes.
ELEMENTS_A_ROW = 4  # So many cost a build about as much as one more row.


class LocalIndexes:
    def __init__(self, store: Store, sweeps: Sweeps) -> None:
        self._store = store
        self._sweeps = sweeps
        self.schedule = Schedule(store, sweeps)  # The index by expiry, which every table has.
        self.cache = EntryCache()
        self._by_rows: dict[bytes, list[Index]] = {}  # By the prefix of their rows' keys.
        self._by_entries: dict[bytes, tuple[bytes, Index]] = {}

    def follow(self, cluster_map: ClusterMap) -> None:
        """Keep up the indexes that are in the map, and sweep those that have left it."""
        before, self._by_rows, self._by_entries = self._by_entries, {}, {}
        for table in cluster_map.tables.values():
            rows = keyspace.rows_prefix(table.layout)
            for index in local_indexes(table):
                self._by_rows.setdefault(rows, []).append(index)
                self._by_entries[keyspace.entries_prefix(index.id)] = rows, index
        for prefix in self._by_entries:
            self._store.tallies.track(*keyspace.section(prefix))
        for prefix, (_, index) in before.items():
            self._store.tallies.untrack(*keyspace.section(prefix))
            if prefix not in self._by_entries:
                self.purge(index)

    def of(self, rows_prefix: bytes) -> Sequence[Index]:
        return self._by_rows.get(rows_prefix, ())

    def sections(self) -> list[tuple[bytes, bytes]]:
        return list(map(keyspace.section, self._by_entries))

    def put_row(self, key: bytes, stored: bytes | None) -> None:
        """Store a row, or delete it with None, and its entries with it."""
        store, prefix, old = self._store, key[:ROW_PREFIX_BYTES], None
        indexes = self.of(prefix)
        if indexes or prefix in self.schedule.cursors:
            try:
                old = store.get(key)
            except Damaged:  # There is no telling which entries it had.
                self.purge_all(prefix)
        self.schedule.move(key, old, stored)
        if indexes:
            position = key[ROW_PREFIX_BYTES:]
            before = fields_of(old) if old else None
            after = fields_of(stored) if stored else None
            for index in indexes:
                gone, come = index.changes(position, before, after)
                for entry in gone:
                    store.put(keyspace.entries_prefix(index.id) + entry, None)
                for entry in come:
                    store.put(keyspace.entries_prefix(index.id) + entry, position)
        store.put(key, stored)

    def add_entries(self, index: Index, rows: Iterable[Item]) -> None:
        prefix = keyspace.entries_prefix(index.id)
        for key, stored in rows:
            position = key[ROW_PREFIX_BYTES:]
            for entry in index.entries(position, fields_of(stored)):
                self._store.put(prefix + entry, position)

    def sweep(self, key: bytes) -> int:
        """Delete a key that a sweep has reached, unless it is an entry that its row bears out.

        Returns how many elements of lists that took.
        """
        prefix, before = key[:ROW_PREFIX_BYTES], self.cache.elements
        owner, elements = self._by_entries.get(prefix), 0
        try:
            if owner and self._is_borne_out(key, *owner):
                return self.cache.elements - before
            if key.startswith(keyspace.SCHEDULE) and self.schedule.is_borne_out(key):
                return 0
        except Damaged:  # Whoever needs the record will find that out, and see to it.
            return 0
        if any(index.on_elements for index in self.of(prefix)):
            with suppress(Damaged):
                elements = count_elements(self.of(prefix), self._store.get(key))
        self.put_row(key, None)
        return elements + self.cache.elements - before

    def _is_borne_out(self, key: bytes, rows_prefix: bytes, index: Index) -> bool:
        position = self._store.get(key) or b""
        stored = self._store.get(rows_prefix + position)
        return self.cache.has(index, position, stored, key[ROW_PREFIX_BYTES:])

    def purge_all(self, rows_prefix: bytes) -> None:
        """Rows that are lost or damaged cannot take their entries with them."""
        self.schedule.purge(rows_prefix)
        for index in self.of(rows_prefix):
            self.purge(index)

    def purge(self, index: Index) -> None:
        """Have a sweep take out the entries that no row bears out."""
        self._sweeps.add(*keyspace.section(keyspace.entries_prefix(index.id)))


def cut(page: Page, indexes: Sequence[Index]) -> tuple[Page, int]:
    """As much of a page of rows as one step may index, and how many elements that has."""
    elements = 0
    if any(index.on_elements for index in indexes):
        for count, (key, stored) in enumerate(page.items):
            if elements >= STEP_ELEMENTS:
                return Page(page.items[:count], key), elements
            elements += count_elements(indexes, stored)
    return page, elements


def local_indexes(table: Table) -> list[Index]:
    return [index for index in table.live_indexes if index.scope == "local"]
