"""Watches for partitions whose copies share a zone or a host when they need not.

A node that is briefly down still counts as a place for copies, and a new one counts only once every
node is accounted for. So a host's reboot neither raises the warning nor clears it.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from shardkv_proto.admin import Problem
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import PlanBrief
from shardkv_proto.records import Node, StorageId
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.members.topology import Topology
from shardkv_router.controller.plans.triggers import CROWDED


class ColocationCheck:
    def __init__(self, cluster_map: ClusterMap, liveness: Liveness) -> None:
        self.partitions = 0  # How many are crowded.
        self.is_settled = False  # Every node has reported to this controller, or is long dead.
        self._map = cluster_map
        self._liveness = liveness
        self._places: set[StorageId] | None = None  # The nodes when it was last settled.
        self._counted: object = None  # What the count rests on. It only saves time.

    def review(self, long_dead: Collection[StorageId], draining: Collection[StorageId]) -> None:
        members = self._liveness.members
        living = [node for node in self._liveness.nodes() if node.id not in long_dead]
        self.is_settled = all(
            node.state in ("up", "faulty") and members[node.id].attached for node in living
        )
        if self.is_settled or self._places is None:  # A record of 0.1.0 names no host.
            self._places = {node.id for node in living if node.host or self.is_settled}
        targets = [n.id for n in living if n.id in self._places and n.id not in draining]
        nodes = self._liveness.all_nodes()
        basis = self._map.revision, nodes, targets
        if basis != self._counted:
            self._counted, self.partitions = basis, self._count(nodes, targets)

    def _count(self, nodes: list[Node], targets: list[StorageId]) -> int:
        topology, staying = Topology(nodes, targets), set(targets)
        partitions = filter(self._map.table_of, self._map.partitions.values())
        groups = Counter(tuple(sorted(p.replicas)) for p in partitions)
        # A partition that must leave a node anyway is spread by the plan that moves it.
        return sum(
            count
            for group, count in groups.items()
            if staying.issuperset(group) and topology.is_crowded(group)
        )

    def problems(self, plans: Iterable[PlanBrief]) -> list[Problem]:
        if not self.partitions:
            return []
        cause = (
            f"{self.partitions:,} {'partition has' if self.partitions == 1 else 'partitions have'} "
            "copies that share a host or zone, and could be spread out"
        )
        advice = "run `shardkv rebalance plan`, which spreads them as far as the disks have room"
        for plan in plans:
            if CROWDED in plan.reason:
                advice = f"`{plan.next_command}` spreads them"
        return [Problem(False, None, [], cause, advice)]
