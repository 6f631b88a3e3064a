"""Splits and merges, which are one operation: seal the parents, then replace them.

The children are written only on the primaries' `Sealed` reports for the records' exact versions,
in the same write that deletes the parents. So no write to a parent can come after its children.

What a seal is for is not stored. A seal that this controller does not know of, or that takes too
long, is lifted, and whoever wanted it asks again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import Sealed
from shardkv_proto.limits import PARTITIONS_MAX
from shardkv_proto.records import Parent, Partition, StorageId
from shardkv_router.controller.edit import AllocateIds, Edit
from shardkv_router.controller.members.liveness import Liveness

SEAL_S_MAX = 1.0
SEALS_MAX = 16
BACK_OFF_FIRST_S = 1.0
BACK_OFF_MAX_S = 16.0


@dataclass(frozen=True, slots=True)
class _Job:
    parents: tuple[int, ...]
    boundary: bytes | None  # None for a merge.
    mergeable: bool
    reason: str
    deadline: float


class SplitMerge:
    def __init__(
        self, cluster_map: ClusterMap, liveness: Liveness, allocate_ids: AllocateIds
    ) -> None:
        self._map = cluster_map
        self._liveness = liveness
        self._allocate_ids = allocate_ids
        self._jobs: list[_Job] = []
        self._sealed: set[int] = set()
        self._requests: dict[int, Sealed] = {}
        self._back_offs: dict[int, tuple[float, float]] = {}  # Until when, and for how long.

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= SEALS_MAX

    @property
    def is_merging(self) -> bool:
        return any(job.boundary is None for job in self._jobs)

    def learn(self, id: int) -> None:
        """Note that a partition's record has changed, or gone."""
        partition = self._map.partitions.get(id)
        if partition and partition.sealed:
            self._sealed.add(id)
        else:
            self._sealed.discard(id)
            self._requests.pop(id, None)
        if partition is None:
            self._back_offs.pop(id, None)

    def hear(self, sender: StorageId, request: Sealed) -> None:
        # It may arrive before the write that sealed the partition is known to have succeeded.
        partition = self._map.partitions.get(request.partition)
        kept = self._requests.get(request.partition, request)
        if partition and partition.primary == sender and request.version >= kept.version:
            self._requests[partition.id] = request

    def obstacle(self, parents: Sequence[Partition]) -> str:
        """Why one partition cannot be split now, or two be merged."""
        if len(parents) == 1 and len(self._map.partitions) + len(self._jobs) >= PARTITIONS_MAX:
            return f"the cluster is at its limit of {PARTITIONS_MAX:,} partitions"
        if not self._is_in_use(parents[0]):
            return "its table has just been salted or rekeyed"
        for parent in parents:
            if parent.copy_rates:
                return f"partition {parent.id} is being moved"
            for node in parent.replicas:
                name, state = self._liveness.name(node), self._liveness.state(node)
                if state != "up":
                    return f"{name} is {state}"
                if node not in parent.in_sync:
                    return f"{name} is catching up"
            if self._liveness.clock < self._back_offs.get(parent.id, (0, 0))[0]:
                return (
                    f"partition {parent.id} could not pause its requests in "
                    "time, and will be tried again"
                )
        return "" if are_alike(parents) else "the partitions lie on different nodes"

    def is_ready(self, parents: Sequence[Partition]) -> bool:
        taken = {id for job in self._jobs for id in job.parents}
        is_taken = any(parent.sealed or parent.id in taken for parent in parents)
        return not (self.is_full or is_taken or self.obstacle(parents))

    def begin(
        self,
        edit: Edit,
        parents: Sequence[Partition],
        boundary: bytes | None,
        reason: str,
        *,
        mergeable: bool = False,
    ) -> None:
        """Split one ready partition at a boundary, or merge two."""
        ids, deadline = tuple(p.id for p in parents), self._liveness.clock + SEAL_S_MAX
        self._jobs.append(_Job(ids, boundary, mergeable, reason, deadline))
        for parent in parents:
            edit.revise(parent, replace(parent, sealed=True), f"sealed, since {reason}")

    def advance(self, edit: Edit) -> None:
        """Finish or lift seals. It must come before `begin` in any one write."""
        self._jobs = [job for job in self._jobs if self._sealed.issuperset(job.parents)]
        if not self._sealed:
            return
        ready = [job for job in self._jobs if self._is_sealed(job)]
        for job in [j for j in self._jobs if j not in ready and self._liveness.clock > j.deadline]:
            self._give_up(job)
        wanted = {id for job in self._jobs for id in job.parents}
        for id in sorted(self._sealed - wanted):
            partition = self._map.partitions[id]
            edit.revise(partition, replace(partition, sealed=False), "the seal is lifted")
        if ready:
            next_id = self._allocate_ids(edit, 2 * len(ready))
            led = Counter(
                (partition.replicas[0], scope)
                for partition in self._map.partitions.values()
                for scope in (partition.layout, None)
            )
            for number, job in enumerate(ready):
                self._finish(edit, job, next_id + 2 * number, led)

    def _is_sealed(self, job: _Job) -> bool:
        parents = [self._map.partitions[id] for id in job.parents]
        requests = [self._requests.get(id) for id in job.parents]
        return (
            all(s and s.version == p.version for s, p in zip(requests, parents, strict=True))
            and self._is_in_use(parents[0])
            and sum(map(self._liveness.is_up, _founders(parents))) >= parents[0].quorum
        )

    def _is_in_use(self, partition: Partition) -> bool:
        table = self._map.table_of(partition)
        return table is not None and not table.retired

    def _give_up(self, job: _Job) -> None:
        self._jobs.remove(job)
        for id in job.parents:
            last_s = self._back_offs.get(id, (0, BACK_OFF_FIRST_S / 2))[1]
            seconds = min(2 * last_s, BACK_OFF_MAX_S)
            self._back_offs[id] = (self._liveness.clock + seconds, seconds)

    def _finish(
        self, edit: Edit, job: _Job, id: int, led: Counter[tuple[StorageId, int | None]]
    ) -> None:
        parents = [self._map.partitions[id] for id in job.parents]
        first, founders = parents[0], _founders(parents)
        able = [node for node in first.replicas if node in founders and self._liveness.is_up(node)]
        seals = [self._requests[id] for id in job.parents]
        whole = replace(
            first,
            id=id,
            end=parents[-1].end,
            version=1,
            epoch=1,
            primary=able[0],
            in_sync=founders,
            founders=founders,
            parents=tuple(Parent(seal.partition, seal.index, seal.epoch) for seal in seals),
            sealed=False,
            version_floor=max(parent.version_floor for parent in parents),
        )
        for parent in parents:
            edit.delete(parent, job.reason)
        if job.boundary is None:
            edit.put(whole, job.reason)
            return
        leader = min(able, key=lambda node: (led[node, first.layout], led[node, None]))
        led.update([(leader, first.layout), (leader, None)])
        upper = replace(whole, id=id + 1, start=job.boundary, mergeable=job.mergeable)
        edit.put(replace(whole, end=job.boundary), job.reason)
        edit.put(replace(preferring(upper, leader), primary=leader), job.reason)


def are_alike(partitions: Sequence[Partition]) -> bool:
    """Whether they could be merged without copying anything."""
    return len({(frozenset(p.replicas), p.copies) for p in partitions}) == 1


def preferring(partition: Partition, leader: StorageId) -> Partition:
    others = (node for node in partition.replicas if node != leader)
    return replace(partition, replicas=(leader, *others))


def _founders(parents: Sequence[Partition]) -> tuple[StorageId, ...]:
    return tuple(node for node in parents[0].in_sync if node in parents[-1].in_sync)
