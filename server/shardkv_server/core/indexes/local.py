"""Local indexes: entries derived from the node's rows, and stored in the same transactions.

Every row that is stored or deleted goes through `put_row`, whether a commit, a chunk or a sweep
is the cause. So no entry outlives its row, and a copy's build only has to add what is missing.
Entries are kept for the node, not for a partition, so a split or merge leaves them alone.
"""

from collections.abc import Iterable, Sequence

from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.indexes import Index
from shardkv_proto.records import Table
from shardkv_proto.rows import fields_of
from shardkv_server.core.expiry.schedule import Schedule
from shardkv_server.core.storage import keyspace
from shardkv_server.core.storage.keyspace import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Store
from shardkv_server.core.storage.sweeps import Sweeps


class LocalIndexes:
    def __init__(self, store: Store, sweeps: Sweeps) -> None:
        self._store = store
        self._sweeps = sweeps
        self.schedule = Schedule(store, sweeps)  # The index by expiry, which every table has.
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
                was, now = index.entry(position, before), index.entry(position, after)
                if was and was != now:
                    store.put(keyspace.entries_prefix(index.id) + was, None)
                if now and now != was:
                    store.put(keyspace.entries_prefix(index.id) + now, position)
        store.put(key, stored)

    def add_entries(self, index: Index, rows: Iterable[Item]) -> None:
        prefix = keyspace.entries_prefix(index.id)
        for key, stored in rows:
            position = key[ROW_PREFIX_BYTES:]
            if entry := index.entry(position, fields_of(stored)):
                self._store.put(prefix + entry, position)

    def sweep(self, key: bytes) -> None:
        """Delete a key that a sweep has reached, unless it is an entry that its row bears out."""
        owner = self._by_entries.get(key[:ROW_PREFIX_BYTES])
        try:
            if owner and self._is_borne_out(key, *owner):
                return
            if key.startswith(keyspace.SCHEDULE) and self.schedule.is_borne_out(key):
                return
        except Damaged:  # Whoever needs the record will find that out, and see to it.
            return
        self.put_row(key, None)

    def _is_borne_out(self, key: bytes, rows_prefix: bytes, index: Index) -> bool:
        position = self._store.get(key) or b""
        stored = self._store.get(rows_prefix + position)
        entry = index.entry(position, fields_of(stored) if stored else None)
        return entry == key[ROW_PREFIX_BYTES:]

    def purge_all(self, rows_prefix: bytes) -> None:
        """Rows that are lost or damaged cannot take their entries with them."""
        self.schedule.purge(rows_prefix)
        for index in self.of(rows_prefix):
            self.purge(index)

    def purge(self, index: Index) -> None:
        """Have a sweep take out the entries that no row bears out."""
        self._sweeps.add(*keyspace.section(keyspace.entries_prefix(index.id)))


def local_indexes(table: Table) -> list[Index]:
    return [index for index in table.live_indexes if index.scope == "local"]
