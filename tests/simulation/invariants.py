"""What must hold at every moment of a simulation, and what must hold once it has healed."""

from shardkv_proto.encoding.keys import END
from shardkv_server.core.storage.store import Damaged
from shardkv_server.core.storage.tallies import Tally
from tests.simulation.world import SimulationFailure

STEPS = ["copying", "joined", "handed over", "moved", "sealed", "split", "merged"]


def _step(old, new):
    """The step of a move, split or merge that a change of a record is, if it is one."""
    if old is None:
        return {1: "split", 2: "merged"}.get(len(new.parents))
    if new.sealed != old.sealed:
        return "sealed" if new.sealed else "unsealed"
    if len(new.replicas) != len(old.replicas):
        return "copying" if new.copy_rates else "moved"
    if new.copy_rates.keys() & set(new.in_sync) - set(old.in_sync):
        return "joined"
    return "handed over" if new.copy_rates and new.replicas[0] != old.replicas[0] else None


class Invariants:
    def __init__(self, cluster):
        self._cluster = cluster
        self._committed = {}  # By partition and index.
        self._highest = {}  # By partition.

    def on_commit(self, copy, entries):
        partition = copy.record.id
        for entry in entries:
            if self._committed.setdefault((partition, entry.index), entry) != entry:
                raise SimulationFailure(
                    f"partition {partition} committed two entries {entry.index}"
                )
            if entry.index > getattr(self._highest.get(partition), "index", 0):
                self._highest[partition] = entry
                self._check_members(partition)

    def on_map(self, before):
        cluster_map = self._cluster.metadata.map
        for partition in cluster_map.partitions.values():
            old = before.get(partition.id, partition)
            if partition.epoch < old.epoch or (
                partition != old and partition.version <= old.version
            ):
                raise SimulationFailure(f"a record went back from {old} to {partition}")
            if len(partition.in_sync) < partition.quorum:
                raise SimulationFailure(f"too few copies are in sync: {partition}")
            if not {partition.primary} <= set(partition.in_sync) <= set(partition.replicas):
                raise SimulationFailure(f"a member is no replica, or a primary none: {partition}")
            if not {*partition.founders, *partition.copy_rates} <= set(partition.replicas):
                raise SimulationFailure(f"a former replica is still named: {partition}")
            if any(
                cluster_map.nodes[n].state == "retired" and self._cluster.by_id[n].id == n
                for n in partition.replicas
            ):
                raise SimulationFailure(f"a node was retired before it was empty: {partition}")
            if step := _step(before.get(partition.id), partition):
                self._cluster.world.mark(f"step: {step}")
                if self._cluster.ambush:
                    self._cluster.ambush(step, partition)
            if partition.primary != old.primary:
                self._cluster.world.mark("change of primary")
            self._check_members(partition.id)
        for table in cluster_map.tables.values():
            edges = [edge for p in cluster_map.partitions_of(table) for edge in (p.start, p.end)]
            if [b"", *edges][::2] != [*edges, END][::2]:
                raise SimulationFailure(f"positions of {table.name} have two owners, or none")

    def _check_members(self, partition):
        """Any complete copy recorded as in sync could lead, so it must hold every commit."""
        record = self._cluster.metadata.map.partitions.get(partition)
        entry = self._highest.get(partition)
        for node in record.in_sync if record and entry else ():
            copy = self._copy(node, partition)
            if (
                not (copy and copy.is_complete and copy.is_durable)
                or node in self._cluster.forgetful
            ):
                continue
            if copy.synced_index < entry.index or not copy.log.holds(entry.index, entry.epoch):
                raise SimulationFailure(
                    f"{node} is in sync for partition {partition}, "
                    f"but lacks the committed entry {entry.index}@{entry.epoch}"
                )

    def _copy(self, storage_id, partition):
        node = self._cluster.by_id[storage_id]
        is_there = node.running and node.id == storage_id
        return node.core.manager.copies.get(partition) if is_there else None

    def unsettled(self):
        """What a healed cluster has yet to put right, if anything."""
        cluster, cluster_map = self._cluster, self._cluster.metadata.map
        for partition in cluster_map.partitions.values():
            copies = [self._copy(node, partition.id) for node in partition.replicas]
            if partition.sealed or partition.copy_rates:
                return f"a split or a move is unfinished: {partition}"
            if set(partition.replicas) != set(partition.in_sync) or not all(copies):
                return f"not every replica is in sync: {partition}"
            if not all(copy.is_complete and copy.is_counted for copy in copies):
                return f"a copy is not complete: {[copy.progress for copy in copies]}"
            leader = cluster.by_id[partition.primary].core.partitions[partition.id].leader
            if not (leader and (leader.is_serving or leader.table.retired)):
                return f"the primary is not serving: {partition}"
            if len({copy.progress.commit for copy in copies}) > 1:
                return f"the copies have not caught up: {[copy.progress for copy in copies]}"
            try:
                if difference := self._compare(copies):
                    return difference
            except Damaged as damage:
                return f"the scrubber has yet to find that {damage}"
        for node in cluster.nodes:
            if node.running and node.core.deletions.pending:
                return f"{node.name} is still deleting a range"
            if node.running and node.core.manager.has_orphan_rows():
                raise SimulationFailure(f"{node.name} holds rows of no partition")
        return ""

    def _compare(self, copies):
        contents = [list(copy.store.items(copy.start, copy.end)) for copy in copies]
        for copy, items in zip(copies, contents, strict=True):
            if items != contents[0]:
                return self._until_scrubbed(f"the copies of partition {copy.record.id} differ")
            if copy.size != Tally.of(items):
                return self._until_scrubbed(f"{len(items)} rows are miscounted as {copy.size}")
        return ""

    def _until_scrubbed(self, difference):
        if not self._cluster.world.marks["tampered with"]:
            raise SimulationFailure(difference)
        return difference
