"""Which nodes fail together: those in one zone, and those on one host.

A partition's colocation counts the pairs of its copies that share a zone, and below those the pairs
that share a host. Wherever copies are placed, the least colocation comes before balance. So on
hosts of 4, 1 and 1 nodes, each lone node holds a copy of everything. On a single host every choice
scores the same, and balance alone decides. A partition is crowded if a move would lower its score.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from shardkv_proto.limits import REPLICAS_MAX
from shardkv_proto.records import Node, StorageId

_ZONE_WEIGHT = (2 * REPLICAS_MAX) ** 2  # One shared zone outweighs any number of shared hosts.


class Topology:
    def __init__(self, nodes: Collection[Node], targets: Sequence[StorageId]) -> None:
        """`targets` are those of the nodes that may be given copies."""
        self.host = {node.id: node.host or f"node {node.id}" for node in nodes}
        self.zone = _zones(nodes, self.host)
        self._targets = targets
        self._best: list[StorageId] = []
        self._least = [0]  # The colocation of a well spread partition, by number of copies.

    def colocation(self, node: StorageId, others: Iterable[StorageId]) -> int:
        """What a copy on `node` adds to the colocation of copies on the `others`."""
        zones, hosts = self.zone, self.host
        zone, host, total = zones[node], hosts[node], 0
        for other in others:
            total += _ZONE_WEIGHT * (zones[other] == zone) + (hosts[other] == host)
        return total

    def choose(self, copies: int, ranked: Sequence[StorageId]) -> list[StorageId]:
        """Nodes for a new partition: as far apart as can be, and of equals the earliest."""
        group: list[StorageId] = []
        for size in range(copies):
            enough = self._least_for(size + 1) - self._least_for(size)
            group.append(self._farthest(group, ranked, enough))
        # Only where a host spans zones can an early choice have been a poor one.
        while not self.is_spread(group) and (better := self._improved(group, ranked)):
            group = better
        return group

    def is_spread(self, group: Sequence[StorageId]) -> bool:
        """A quick test that no search for a better place is called for."""
        return self._total(group) <= self._least_for(len(group))

    def is_crowded(self, group: Sequence[StorageId]) -> bool:
        """Whether copies share a zone or a host, and moving one would help."""
        return not self.is_spread(group) and bool(self._improved(group, self._targets))

    def _total(self, group: Sequence[StorageId]) -> int:
        return sum(self.colocation(node, (other,)) for node, other in combinations(group, 2))

    def _least_for(self, copies: int) -> int:
        copies = min(copies, len(self._targets))
        while len(self._best) < copies:
            self._best.append(self._farthest(self._best, self._targets, enough=0))
            while better := self._improved(self._best, self._targets):
                self._best = better
            self._least.append(self._total(self._best))
        return self._least[copies]

    def _farthest(
        self, group: Sequence[StorageId], ranked: Sequence[StorageId], enough: int
    ) -> StorageId:
        found: dict[StorageId, int] = {}
        for node in ranked:
            if node not in group:
                found[node] = self.colocation(node, group)
                if found[node] <= enough:
                    return node
        return min(found, key=found.__getitem__)

    def _improved(
        self, group: Sequence[StorageId], ranked: Sequence[StorageId]
    ) -> list[StorageId] | None:
        """The group with one copy moved to a better place, if there is one."""
        for source in group:
            rest = [node for node in group if node != source]
            colocation = self.colocation(source, rest)
            for target in ranked if colocation else ():
                if target not in group and self.colocation(target, rest) < colocation:
                    return [*rest, target]
        return None


def _zones(nodes: Collection[Node], host: dict[StorageId, str]) -> dict[StorageId, str]:
    """A node without a zone is in that of its host, and a host without one is a zone to itself."""
    named: defaultdict[str, set[str]] = defaultdict(set)
    for node in nodes:
        if node.zone:
            named[host[node.id]].add(node.zone)

    def implied(node: StorageId) -> str:
        zones = named[host[node]] or {f"host {host[node]}"}
        return min(zones) if len(zones) == 1 else f"node {node}"

    return {node.id: node.zone or implied(node.id) for node in nodes}
