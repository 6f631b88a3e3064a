"""Watches for partitions whose copies share a zone or a host when they need not.

A host's id changes when it reboots, and its nodes report the new one in their own time. Until the
last has, they would seem to be on two hosts. So the ids are taken only while every node is
accounted for, and a node that is briefly down still counts as a place for copies. A reboot then
neither raises the warning nor clears it.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from shardkv_proto.admin import Problem
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.plans import PlanBrief
from shardkv_proto.records import Node, StorageId
from shardkv_router.controller.members.liveness import Liveness, Member
from shardkv_router.controller.members.topology import Topology
from shardkv_router.controller.plans.triggers import CROWDED


class ColocationCheck:
    def __init__(self, cluster_map: ClusterMap, liveness: Liveness) -> None:
        self.partitions = 0  # How many are crowded.
        self.is_settled = False  # Every node has reported to this controller, or is long dead.
        self._map = cluster_map
        self._liveness = liveness
        self._hosts: dict[StorageId, str] = {}  # As they were when it was last settled.
        self._counted: object = None  # What the count rests on. It only saves time.

    def nodes(self) -> list[Node]:
        """Every node by name, retired ones too, with host ids that can be compared."""
        nodes = (member.node for member in self._liveness.members.values())
        located = (replace(node, host=self._hosts.get(node.id, node.host)) for node in nodes)
        return sorted(located, key=lambda node: (node.name, node.id))

    def inherit(self) -> None:
        """A new controller takes the map's word, since the last may have gone down with a host."""
        members = self._liveness.members.values()
        if not self._hosts and all(
            member.node.state == "retired" or _is_as_recorded(member) for member in members
        ):
            self._hosts = {node.id: node.host for node in self._liveness.nodes()}

    def review(self, long_dead: Collection[StorageId], draining: Collection[StorageId]) -> None:
        members = self._liveness.members
        living = [node for node in self._liveness.nodes() if node.id not in long_dead]
        self.is_settled = all(
            node.state in ("up", "faulty") and members[node.id].attached for node in living
        )
        if self.is_settled:
            self._hosts = {node.id: node.host for node in living}
        targets = [node.id for node in living if node.id in self._hosts and node.id not in draining]
        basis = self._map.revision, self.nodes(), targets
        if basis != self._counted:
            self._counted, self.partitions = basis, self._count(targets)

    def _count(self, targets: list[StorageId]) -> int:
        topology, staying = Topology(self.nodes(), targets), set(targets)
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
            "copies that share a host or zone, and need not"
        )
        advice = "run `shardkv rebalance plan`, which spreads them as far as the disks have room"
        for plan in plans:
            if CROWDED in plan.reason:
                advice = f"`{plan.next_command}` spreads them"
        return [Problem(False, None, [], cause, advice)]


def _is_as_recorded(member: Member) -> bool:
    return member.node.state == "up" and bool(member.node.host) and not member.attached
