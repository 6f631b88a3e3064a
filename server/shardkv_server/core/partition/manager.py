"""The replicas that a node holds, kept in step with the map.

The map is stored with the data, in the same transactions, and its revision never goes back. So a
copy exists exactly when the stored map assigns it here, and nothing is deleted on old news.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from shardkv_proto.records import Partition, Record, Table
from shardkv_server.core.replication.copy import Copy, Progress, decode_progress
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests.recovery import adopt
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage import wal as journal
from shardkv_server.core.storage.deletions import gaps
from shardkv_server.core.storage.store import Damaged, Span


class Holdings:
    def __init__(self, context: Context, log: Iterable[tuple[int, bytes | None]]) -> None:
        """Recover from the data file and the log."""
        self.replicas: dict[int, Replica] = {}
        self.copies: dict[int, Copy] = {}
        self._context = context
        store = context.store
        records = store.items(*keyspace.section(keyspace.MAP))
        context.map.apply(
            int.from_bytes(store.get(keyspace.MAP_REVISION) or b""),
            {key[len(keyspace.MAP) :].decode(): data for key, data in records},
        )
        context.local_indexes.follow(context.map)
        logged = context.journal.recover(log)
        by_partition: dict[int, list[journal.Record]] = {}
        for record in logged or ():
            by_partition.setdefault(record.partition, []).append(record)
        for key, data in store.items(*keyspace.section(keyspace.COPIES)):
            partition = context.map.partitions[int.from_bytes(key[len(keyspace.COPIES) :])]
            copy = Copy(context, partition, decode_progress(data))
            copy.replay(by_partition.get(partition.id, ()))
            if logged is None:
                copy.damage("a part of the node's log is damaged or missing")
            self._hold(copy, restarted=True)

    def on_map(self, changes: Mapping[str, bytes], touched: list[Record]) -> None:
        """Follow changes that have just been applied to the map."""
        context = self._context
        if not changes:
            return
        for key, data in changes.items():
            context.store.put(keyspace.MAP + key.encode(), data or None)
        context.store.put(keyspace.MAP_REVISION, context.map.revision.to_bytes(8))
        if tables := {r.layout: r for r in touched if isinstance(r, Table)}:
            self._on_tables(tables)

        partitions = dict.fromkeys(r.id for r in touched if isinstance(r, Partition))
        founded, gone = [], []
        for partition in partitions:
            record, replica = context.map.partitions.get(partition), self.replicas.get(partition)
            if record is None or context.id not in record.replicas:
                if replica:
                    gone.append(replica)
            elif replica:
                replica.on_record(record)
            else:
                copy = self._found(record)
                self._hold(copy, restarted=False)
                if copy.is_whole and record.parents:
                    founded.append((copy.start, copy.end))
        for replica in gone:
            self._give_up(replica, inherited=founded)

    def _on_tables(self, tables: dict[int, Table]) -> None:
        context = self._context
        context.local_indexes.follow(context.map)
        for layout, table in tables.items():
            if table.is_index and context.map.layout(layout) is None:
                context.watermarks.forget(layout)
        for replica in self.replicas.values():
            if replica.copy.record.layout in tables:
                replica.on_table()

    def _hold(self, copy: Copy, *, restarted: bool) -> None:
        self._context.store.tallies.track(copy.start, copy.end, *copy.notes)
        self.copies[copy.record.id] = copy
        self.replicas[copy.record.id] = Replica(copy, restarted=restarted)

    def _found(self, record: Partition) -> Copy:
        """A new copy: empty for a new table, its parents' rows where they lie, or else absent."""
        context = self._context
        copy = Copy(context, record, Progress(context.random.getrandbits(63), "absent"))
        if context.id in record.founders and record.parents and record.parents[0].trusted:
            adopt(copy, self.copies.get(record.parents[0].id))
            return copy
        parents = [
            held
            for parent in record.parents
            if (held := self.copies.get(parent.id))
            and held.is_whole
            and held.synced_index >= parent.index
            and held.log.holds(parent.index, parent.epoch)
        ]
        if context.id not in record.founders or len(parents) < len(record.parents):
            copy.become("absent")
            return copy
        for held, parent in zip(parents, record.parents, strict=True):
            held.commit_through(parent.index)
        copy.progress.version = max((held.progress.version for held in parents), default=0)
        copy.inherit_indexes(parents)
        share = 2 if len(parents) == 1 else 1
        copy.progress.rows = sum(held.size.count for held in parents) // share
        copy.progress.size_bytes = sum(held.size.size_bytes for held in parents) // share
        copy.become("whole")
        return copy

    def _give_up(self, replica: Replica, inherited: list[tuple[bytes, bytes]]) -> None:
        copy = replica.copy
        replica.stop()
        del self.replicas[copy.record.id], self.copies[copy.record.id]
        self._context.store.tallies.untrack(copy.start, copy.end, *copy.notes)
        self._context.store.put(keyspace.copy_key(copy.record.id), None)
        copy.wake()  # So that its petition is withdrawn.
        if copy.progress.state == "damaged":
            self._context.local_indexes.purge_all(copy.prefix)
        if copy.progress.state != "absent":
            for start, end in gaps(copy.start, copy.end, inherited):
                self._context.sweeps.add_rows(start, end)

    def has_orphan_rows(self) -> bool:
        held = [(c.start, c.end) for c in self.copies.values() if c.progress.state != "absent"]
        notes = [keyspace.notes_beside(*interval) for interval in held]
        entries = self._context.local_indexes.sections()
        owned = [*held, *notes, *entries, *self._context.sweeps.pending.items()]
        sections = map(keyspace.section, (keyspace.ROWS, keyspace.NOTES, keyspace.ENTRIES))
        strays = [gap for section in sections for gap in gaps(*section, owned)]
        for start, end in strays:
            with suppress(Damaged):  # The scrubber will see to it.
                while start < end:  # Unchecked: a damaged row may be deleted but still on disk.
                    items, start = self._context.store.page(Span(start, end, checked=False))
                    if items:
                        return True
        return False
