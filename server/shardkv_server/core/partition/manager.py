"""The partitions that a node hosts, kept in step with the map.

The map is stored with the data, in the same transactions, and its revision never goes back. So a
copy exists exactly when the stored map assigns it here, and nothing is deleted on old news.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from shardkv_proto.records import Partition, Record, Table
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core.partition.copiers import Copier, HistoryCopier, RowCopier
from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.partition.history import Recounts
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.idempotency import IdempotencyCopier, IdempotencyRecords
from shardkv_server.core.partition.rows import Rows
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.partition.state import Cursors, PartitionState, decode_cursors
from shardkv_server.core.partition.uncommitted import Backlog
from shardkv_server.core.replication.copy import Copy, CopyProgress, decode_progress, progress_key
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.deletions import gaps
from shardkv_server.core.storage.sections import under
from shardkv_server.core.storage.store import Damaged, Span
from shardkv_server.core.storage.wal import LogRecord


class PartitionManager:
    def __init__(
        self,
        shared: Shared,
        idempotency: IdempotencyRecords,
        stamps: Stamps,
        features: Sequence[Feature],
        partitions: dict[int, HostedPartition],
    ) -> None:
        """It alone changes `partitions`."""
        self.rows = Rows(shared.store, [each for f in features for each in f.derived])
        self.backlog = Backlog()
        self.recounts = Recounts(lambda: [hosted.state.history for hosted in partitions.values()])
        self.copies: dict[int, Copy] = {}
        self.replicas: dict[int, Replica] = {}
        self._partitions, self._features, self._idempotency = partitions, features, idempotency
        self._shared, self._runtime, self._store = shared, shared.runtime, shared.store
        copiers = [*map(Copier, sections.PARTITIONED), RowCopier(self.rows)]
        copiers += [IdempotencyCopier(idempotency), *(c for f in features for c in f.copiers)]
        copiers.append(HistoryCopier(lambda copy: partitions[copy.record.id].state.history))
        by_prefix = dict(sorted({copier.section.prefix: copier for copier in copiers}.items()))
        self._state = partial(
            PartitionState, shared, self.rows, idempotency, by_prefix, stamps, self.recounts
        )

    def recover(self, log: Iterable[tuple[int, bytes | None]]) -> None:
        """From the data file, and from the log's batches, where None is a damaged one."""
        store, cluster_map = self._store, self._runtime.map
        cluster_map.apply(
            int.from_bytes(store.get(sections.MAP_REVISION) or b""),
            {key[1:].decode(): data for key, data in store.items(*sections.MAP.keys)},
        )
        for feature in self._features:
            feature.on_tables(list(cluster_map.tables.values()))
        logged = self._shared.wal.recover(log)
        by_partition: dict[int, list[LogRecord]] = {}
        for record in logged or ():
            by_partition.setdefault(record.partition, []).append(record)
        for key, data in store.items(*sections.COPIES.keys):
            partition = cluster_map.partitions[int.from_bytes(key[1:])]
            state = self._state(partition, decode_progress(data), decode_cursors(data))
            state.copy.replay(by_partition.get(partition.id, ()))
            if logged is None:
                state.copy.damage("a part of the node's log is damaged or missing")
            self._host(state, restarted=True)

    def on_map(self, changes: Mapping[str, bytes], touched: list[Record]) -> None:
        """Follow changes that have just been applied to the map."""
        runtime = self._runtime
        if not changes:
            return
        for key, data in changes.items():
            self._store.put(sections.MAP.prefix + key.encode(), data or None)
        self._store.put(sections.MAP_REVISION, runtime.map.revision.to_bytes(8))
        if tables := [record for record in touched if isinstance(record, Table)]:
            self._on_tables(tables)

        founded: list[sections.KeyRange] = []
        gone = []
        for id in dict.fromkeys(r.id for r in touched if isinstance(r, Partition)):
            record, hosted = runtime.map.partitions.get(id), self._partitions.get(id)
            if record is None or runtime.id not in record.replicas:
                if hosted:
                    gone.append(hosted)
            elif hosted:
                hosted.replica.on_record(record)
            else:
                state = self._found(record)
                self._host(state, restarted=False)
                if state.copy.is_complete and record.parents:
                    founded += state.copy.ranges.values()
        for hosted in gone:
            self._give_up(hosted, inherited=founded)

    def _on_tables(self, tables: list[Table]) -> None:
        for feature in self._features:
            feature.on_tables(tables)
        layouts = {table.layout for table in tables}
        for hosted in self._partitions.values():
            if hosted.state.layout in layouts:
                hosted.on_table()

    def _host(self, state: PartitionState, *, restarted: bool) -> None:
        copy, id = state.copy, state.copy.record.id
        self._store.tallies.track(*chain(*copy.ranges.values()), *under(state.history.prefix))
        hosted = HostedPartition(state, self._features, self.backlog, restarted=restarted)
        self._partitions[id], self.replicas[id], self.copies[id] = hosted, hosted.replica, copy

    def _found(self, record: Partition) -> PartitionState:
        """A new copy: empty for a new table, its parents' rows where they lie, or else absent."""
        progress = CopyProgress(self._runtime.random.getrandbits(63), "absent")
        state = self._state(record, progress, Cursors())
        if self._runtime.id not in record.founders:
            is_complete = False
        elif record.parents and record.parents[0].trusted:
            is_complete = _adopt(state, self._partitions.get(record.parents[0].id))
            # Its lost transactions live on in other partitions, and must not be run again.
            self._idempotency.note_gaps()
        else:
            is_complete = self._inherit(state)
        state.copy.become(COMPLETE if is_complete else "absent")
        return state

    def _inherit(self, state: PartitionState) -> bool:
        """Returns whether all of its sealed parents are here, to their last entries."""
        progress, sealed = state.copy.progress, state.copy.record.parents
        parents = [
            held
            for parent in sealed
            if (held := self.copies.get(parent.id))
            and held.is_complete
            and held.synced_index >= parent.index
            and held.log.holds(parent.index, parent.epoch)
        ]
        if len(parents) < len(sealed):
            return False
        for held, parent in zip(parents, sealed, strict=True):
            held.commit_through(parent.index)
        progress.version = max((held.progress.version for held in parents), default=0)
        progress.ceiling = max((held.progress.ceiling for held in parents), default=0)
        states = [self._partitions[parent.id].state for parent in sealed]
        state.inherit_cursors(states)
        state.history.inherit([each.history for each in states])
        share = 2 if len(parents) == 1 else 1
        progress.rows = sum(held.size.count for held in parents) // share
        progress.size_bytes = sum(held.size.size_bytes for held in parents) // share
        return True

    def _give_up(self, hosted: HostedPartition, inherited: list[sections.KeyRange]) -> None:
        copy, id = hosted.copy, hosted.copy.record.id
        hosted.stop()
        copy.forget_through(copy.progress.commit)  # Its cycles may be collected very late.
        del self._partitions[id], self.replicas[id], self.copies[id]
        self._store.tallies.untrack(
            *chain(*copy.ranges.values()), *under(hosted.state.history.prefix)
        )
        self._store.put(progress_key(id), None)
        copy.wake()  # So that its request is withdrawn.
        hosted.state.reset()
        for keys in copy.ranges.values() if copy.progress.state != "absent" else ():
            for start, end in gaps(*keys, inherited):
                self._shared.deletions.add(start, end)

    def has_orphan_rows(self) -> bool:
        held = [copy for copy in self.copies.values() if copy.progress.state != "absent"]
        owned = [keys for copy in held for keys in copy.ranges.values()]
        owned += self._shared.deletions.pending.items()
        for table in self._runtime.map.tables.values():
            parts = (each.parts(table.layout).values() for each in self.rows.derived)
            owned += [keys for _, keys in chain(*parts)]
        for section in *sections.PARTITIONED, sections.ENTRIES:
            for start, end in gaps(*section.keys, owned):
                with suppress(Damaged):  # The scrubber will see to it.
                    while start < end:  # Unchecked: a damaged row may be deleted but still on disk.
                        items, start = self._store.page(Span(start, end, checked=False))
                        if items:
                            return True
        return False


def _adopt(state: PartitionState, parent: HostedPartition | None) -> bool:
    """In an unsafe recovery a copy is founded on whatever is left of its parent, even nothing."""
    copy = state.copy
    if copy.awaits_deletion:
        return False
    if parent and (remains := parent.copy).progress.state != "absent":
        remains.commit_through(remains.synced_index)
        copy.progress.version = remains.progress.version
        copy.progress.ceiling = remains.progress.ceiling
        state.history.inherit([parent.state.history])
    return True
