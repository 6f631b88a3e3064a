"""The dynamic policy: which partitions to split, and which to merge.

The gaps between its thresholds keep it from flapping. A merge makes at most half of what splits by
size, and carries at most a tenth of what splits by load.
"""

from collections.abc import Callable
from itertools import pairwise

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import Partition, StorageId, Table
from shardkv_proto.reports.queries import FindSplit
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.split_merge import SEALS_MAX, SplitMerge
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.settings import Settings

HOT_FOR_S = 10.0
MERGED_SIZE_SHARE_MAX = 0.5
MERGED_LOAD_SHARE_MAX = 0.1
_REGROWTH = 1.25  # A partition that could not be halved is read again once it has grown so much.


class Sizing:
    def __init__(
        self,
        cluster_map: ClusterMap,
        liveness: Liveness,
        statistics: Statistics,
        split_merge: SplitMerge,
        settings: Settings,
    ) -> None:
        self.questions: list[tuple[StorageId, FindSplit]] = []
        self.middles: dict[int, bytes] = {}  # Of proportional range tables, for the planner.
        self._map = cluster_map
        self._liveness = liveness
        self._statistics = statistics
        self._split_merge = split_merge
        self._settings = settings
        self._splits: dict[int, tuple[bytes, str]] = {}
        self._merges: list[tuple[int, int]] = []
        self._indivisible: dict[int, int] = {}  # The size at which no boundary was found.
        self._hot_since: dict[int, float] = {}
        self._cold_since: dict[tuple[int, int], float] = {}

    def review(self) -> None:
        """Draw conclusions from new statistics."""
        live, clock = self._map.partitions, self._liveness.clock
        self._indivisible = {id: size for id, size in self._indivisible.items() if id in live}
        self.middles = {id: middle for id, middle in self.middles.items() if id in live}
        questions: list[FindSplit] = []
        hot: list[int] = []
        cold: list[tuple[int, int]] = []
        nodes = len(self._liveness.nodes())
        for _, table in sorted(self._map.tables.items()):
            if table.retired:
                continue
            all_partitions = self._map.partitions_of(table)
            partitions = [p for p in all_partitions if p.id in self._statistics.counted]
            policy = table.partitioning
            if policy.policy == "dynamic":
                questions += self._to_halve(partitions, policy.split_bytes)
                hot += self._hot(partitions, nodes)
                cold += self._cold(table, partitions)
            elif not table.schema.hashed and len(all_partitions) < policy.per_node * nodes:
                questions += self._to_halve([p for p in partitions if p.id not in self.middles], 0)
        self._hot_since = {id: self._hot_since.get(id, clock) for id in hot}
        self._cold_since = {pair: self._cold_since.get(pair, clock) for pair in cold}
        questions += [
            FindSplit(id, "load") for id, at in self._hot_since.items() if clock - at >= HOT_FOR_S
        ]
        askable = [q for q in questions if not self._split_merge.obstacle([live[q.partition]])]
        self.questions = [(live[q.partition].primary, q) for q in askable[:SEALS_MAX]]
        patience_s = self._settings.merge_after_s
        self._merges = [pair for pair, at in self._cold_since.items() if clock - at >= patience_s]

    def answered(self, question: FindSplit, boundary: bytes | None) -> None:
        partition = self._map.partitions.get(question.partition)
        table = self._map.table_of(partition) if partition else None
        if not partition or not table:
            return
        if boundary is None or not partition.start < boundary < partition.end:
            if question.by == "load":
                self._hot_since.pop(partition.id, None)
            elif size := self._statistics.row_bytes.get(partition.id):
                self._indivisible[partition.id] = size
        elif table.partitioning.policy == "dynamic":
            cause = "too large" if question.by == "size" else "too busy"
            self._splits[partition.id] = boundary, f"partition {partition.id} is {cause}"
        else:
            self.middles[partition.id] = boundary

    def advance(self, edit: Edit, is_planned: Callable[[Partition], bool]) -> None:
        """Act on the conclusions, once. What cannot be done now is concluded again later."""
        splits, merges, self._splits, self._merges = self._splits, self._merges, {}, []
        live, split_merge = self._map.partitions, self._split_merge
        for id, (boundary, reason) in splits.items():
            if id in live and split_merge.is_ready([live[id]]):
                split_merge.begin(edit, [live[id]], boundary, reason, mergeable=True)
        for left, right in merges:
            pair = [live[id] for id in (left, right) if id in live]
            if len(pair) < 2 or not pair[1].mergeable or not split_merge.is_ready(pair):
                continue
            if not any(map(is_planned, pair)):
                reason = f"partitions {left} and {right} are small and cold"
                split_merge.begin(edit, pair, None, reason)

    def _to_halve(self, partitions: list[Partition], limit: int) -> list[FindSplit]:
        sizes = {p.id: self._statistics.row_bytes[p.id] for p in partitions}
        return [
            FindSplit(id, "size")
            for id in sorted(sizes, key=sizes.__getitem__, reverse=True)
            if sizes[id] > max(limit, self._indivisible.get(id, 0) * _REGROWTH)
        ]

    def _hot(self, partitions: list[Partition], nodes: int) -> list[int]:
        """Splitting helps only while a partition is a large part of what one node should carry."""
        loads = {p.id: self._statistics.usage[p.id].traffic for p in partitions}
        limit = max(self._settings.split_load, sum(loads.values()) / max(2 * nodes, 1))
        return [id for id, load in loads.items() if load > limit]

    def _cold(self, table: Table, partitions: list[Partition]) -> list[tuple[int, int]]:
        usage, sizes = self._statistics.usage, self._statistics.row_bytes
        bytes_max = table.partitioning.split_bytes * MERGED_SIZE_SHARE_MAX
        load_max = self._settings.split_load * MERGED_LOAD_SHARE_MAX
        return [
            (left.id, right.id)
            for left, right in pairwise(partitions)
            if right.mergeable
            and left.end == right.start
            and sizes[left.id] + sizes[right.id] <= bytes_max
            and usage[left.id].traffic + usage[right.id].traffic <= load_max
        ]
