"""The placement in the making: which node has which span, and what each then carries."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import inf

from shardkv_proto.records import StorageId
from shardkv_router.controller.members.topology import Topology
from shardkv_router.controller.planner.model import ClusterModel
from shardkv_router.controller.planner.spans import Span


class NodeLoads:
    """The weights on the nodes, of one table or of all."""

    def __init__(self) -> None:
        self.weight: defaultdict[StorageId, float] = defaultdict(float)
        self.held: defaultdict[StorageId, list[Span]] = defaultdict(list)  # Lightest first.

    def count(self, node: StorageId) -> int:
        return len(self.held.get(node, ()))

    def add(self, span: Span, node: StorageId) -> None:
        self.weight[node] += span.weight
        insort(self.held[node], span, key=_weight)

    def remove(self, span: Span, node: StorageId) -> None:
        self.weight[node] -= span.weight
        held = self.held[node]
        del held[held.index(span, bisect_left(held, span.weight, key=_weight))]

    def nearest(self, node: StorageId, weight: float, most: float) -> Iterator[Span]:
        """A node's spans of up to `most`, beginning with those that are nearest to `weight`."""
        held = self.held[node]
        above = bisect_left(held, min(weight, most), key=_weight)
        below = above - 1
        while True:
            can_rise = above < len(held) and held[above].weight <= most
            if can_rise and (below < 0 or held[above].weight + held[below].weight < 2 * weight):
                yield held[above]
                above += 1
            elif below >= 0:
                yield held[below]
                below -= 1
            else:
                return


class Assignment:
    def __init__(
        self, cluster: ClusterModel, spans: Sequence[Span], leaving: Collection[StorageId]
    ):
        staying = [node for node in cluster.nodes if node.id not in leaving]
        self.staying = [node.id for node in staying]
        self.active = [node.id for node in staying if node.state == "up"]
        self.topology = Topology(cluster.nodes, self.active)
        self.disks = cluster.disks
        self.incoming: Counter[StorageId] = Counter()  # Bytes.
        self.overall = NodeLoads()
        self.tables: defaultdict[int, NodeLoads] = defaultdict(NodeLoads)
        for span in spans:
            for node in span.replicas:
                self.overall.add(span, node)
                self.tables[span.layout].add(span, node)
                self.incoming[node] += _lacking(span, node)

    def move(self, span: Span, source: StorageId | None, target: StorageId | None) -> None:
        affected = self.overall, self.tables[span.layout]
        if source:
            span.replicas.remove(source)
            self.incoming[source] -= _lacking(span, source)
            for loads in affected:
                loads.remove(span, source)
        if target:
            span.replicas.append(target)
            self.incoming[target] += _lacking(span, target)
            for loads in affected:
                loads.add(span, target)
        if span.leader == source:
            span.leader = target or span.replicas[0]

    def colocation(self, span: Span, node: StorageId, without: StorageId | None) -> int:
        """How near a node is to the span's copies, not counting one."""
        others = [other for other in span.replicas if other != without]
        return self.topology.colocation(node, others)

    def room(self, node: StorageId, reserves: float) -> float:
        """Copies are made before others are dropped, so what a node gives up is no room."""
        disk = self.disks.get(node)
        return disk.free - reserves * disk.reserve - self.incoming[node] if disk else inf

    def may_move(self, span: Span, source: StorageId, target: StorageId) -> bool:
        """For a move that is not forced: it crowds the copies no more, and leaves ample room."""
        return (
            target not in span.replicas
            and self.colocation(span, target, source) <= self.colocation(span, source, source)
            and span.usage.bytes <= self.room(target, reserves=2)
        )


def _weight(span: Span) -> float:
    return span.weight


def _lacking(span: Span, node: StorageId) -> int:
    return sum(part.usage.bytes for part in span.parts if node not in part.partition.replicas)
