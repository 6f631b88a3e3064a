"""The placement in the making: which node has which piece, and what each then carries."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import inf

from shardkv_proto.records import StorageId
from shardkv_router.controller.members.topology import Topology
from shardkv_router.controller.planner.model import Census
from shardkv_router.controller.planner.spans import Piece


class Scale:
    """The weights on the nodes, of one table or of all."""

    def __init__(self) -> None:
        self.weight: defaultdict[StorageId, float] = defaultdict(float)
        self.held: defaultdict[StorageId, list[Piece]] = defaultdict(list)  # Lightest first.

    def count(self, node: StorageId) -> int:
        return len(self.held.get(node, ()))

    def add(self, piece: Piece, node: StorageId) -> None:
        self.weight[node] += piece.weight
        insort(self.held[node], piece, key=_weight)

    def remove(self, piece: Piece, node: StorageId) -> None:
        self.weight[node] -= piece.weight
        held = self.held[node]
        del held[held.index(piece, bisect_left(held, piece.weight, key=_weight))]

    def nearest(self, node: StorageId, weight: float, most: float) -> Iterator[Piece]:
        """A node's pieces of up to `most`, beginning with those that are nearest to `weight`."""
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


class Board:
    def __init__(self, census: Census, pieces: Sequence[Piece], leaving: Collection[StorageId]):
        staying = [node for node in census.nodes if node.id not in leaving]
        self.staying = [node.id for node in staying]
        self.active = [node.id for node in staying if node.state == "up"]
        self.topology = Topology(census.nodes, self.active)
        self.disks = census.disks
        self.incoming: Counter[StorageId] = Counter()  # Bytes.
        self.cluster = Scale()
        self.tables: defaultdict[int, Scale] = defaultdict(Scale)
        for piece in pieces:
            for node in piece.replicas:
                self.cluster.add(piece, node)
                self.tables[piece.layout].add(piece, node)
                self.incoming[node] += _lacking(piece, node)

    def move(self, piece: Piece, source: StorageId | None, target: StorageId | None) -> None:
        scales = self.cluster, self.tables[piece.layout]
        if source:
            piece.replicas.remove(source)
            self.incoming[source] -= _lacking(piece, source)
            for scale in scales:
                scale.remove(piece, source)
        if target:
            piece.replicas.append(target)
            self.incoming[target] += _lacking(piece, target)
            for scale in scales:
                scale.add(piece, target)
        if piece.leader == source:
            piece.leader = target or piece.replicas[0]

    def crowding(self, piece: Piece, node: StorageId, without: StorageId | None) -> int:
        """How near a node is to the piece's copies, not counting one."""
        return self.topology.crowding(node, [other for other in piece.replicas if other != without])

    def room(self, node: StorageId, reserves: float) -> float:
        """Copies are made before others are dropped, so what a node gives up is no room."""
        disk = self.disks.get(node)
        return disk.free - reserves * disk.reserve - self.incoming[node] if disk else inf

    def may_move(self, piece: Piece, source: StorageId, target: StorageId) -> bool:
        """For a move that is not forced: it crowds the copies no more, and leaves ample room."""
        return (
            target not in piece.replicas
            and self.crowding(piece, target, source) <= self.crowding(piece, source, source)
            and piece.usage.bytes <= self.room(target, reserves=2)
        )


def _weight(piece: Piece) -> float:
    return piece.weight


def _lacking(piece: Piece, node: StorageId) -> int:
    return sum(part.usage.bytes for part in piece.parts if node not in part.partition.replicas)
