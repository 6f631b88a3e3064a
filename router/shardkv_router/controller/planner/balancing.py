"""Evening out the copies: greedily, from the heaviest node to the lightest.

Every move narrows the gap between its two nodes by a good part, so the work ends, and nothing is
moved for the sake of noise. Nodes are left alone until they are clearly uneven, and are then
brought well within that, so a plan that has run leaves nothing for the next.
"""

from collections.abc import Callable, Iterable
from itertools import islice

from shardkv_proto.records import StorageId
from shardkv_router.controller.planner.assignment import Board, Scale
from shardkv_router.controller.planner.spans import Piece

UNEVEN_FROM = 0.1  # A node's distance from the mean, as a share of it.
EVEN_GAP = 0.06  # Between two nodes, as a share of the mean.
EVEN_COUNT_GAP = 0.05
_PIECE_GAP_MAX = 0.75  # A heavier piece would mostly just turn the gap around.
_TRIFLE = 0.005  # Of a node's weight.
_CHOICES = 6

Allows = Callable[[Piece, StorageId, StorageId], bool]


def hand_out(board: Board, piece: Piece) -> None:
    """Give a copy of a new half to the node that has the least of its table."""
    weight = board.tables[piece.layout].weight
    target = min(board.active, key=weight.__getitem__)
    able = [n for n in piece.replicas if n in board.active and board.may_move(piece, n, target)]
    source = max(able, key=weight.__getitem__, default=None)
    if source and piece.weight <= (weight[source] - weight[target]) * _PIECE_GAP_MAX:
        board.move(piece, source, target)


def even_table(board: Board, layout: int) -> bool:
    """Returns whether anything moved."""
    scale = board.tables[layout]
    return _even_weights(board, scale, board.may_move) | _even_counts(board, scale)


def even_cluster(board: Board) -> bool:
    """Spread what the tables cannot divide evenly, without making any of them less even."""

    def allows(piece: Piece, source: StorageId, target: StorageId) -> bool:
        scale = board.tables[piece.layout]
        return (
            scale.count(source) > scale.count(target)
            and scale.weight[source] - scale.weight[target] >= piece.weight * 0.999
            and board.may_move(piece, source, target)
        )

    return _even_weights(board, board.cluster, allows)


def _even_weights(board: Board, scale: Scale, allows: Allows) -> bool:
    nodes, weight, overall = board.active, scale.weight, board.cluster.weight
    mean = sum(weight[node] for node in nodes) / len(nodes)
    mean_count = sum(map(scale.count, nodes)) / len(nodes)
    if all(abs(weight[node] - mean) <= UNEVEN_FROM * mean for node in nodes):
        return False
    stuck: set[tuple[StorageId, StorageId]] = set()

    def move_one() -> bool:
        order = sorted(nodes, key=lambda node: (weight[node], overall[node]))
        for source in filter(scale.count, reversed(order)):
            gap_min = max(EVEN_GAP * mean, scale.held[source][0].weight / _PIECE_GAP_MAX)
            for target in order:
                gap = weight[source] - weight[target]
                if gap <= gap_min:
                    break
                if (source, target) in stuck:
                    continue
                # Pieces of this weight would bring it to its share of copies at the same time.
                ideal = (mean - weight[target]) / max(mean_count - scale.count(target), 1)
                ideal = ideal if 0 < ideal < gap / 2 else gap / 2
                pieces = scale.nearest(source, ideal, gap * _PIECE_GAP_MAX)
                if _move_any(board, pieces, source, target, allows):
                    return True
                stuck.add((source, target))
        return False

    return _repeat(move_one)


def _even_counts(board: Board, scale: Scale) -> bool:
    """Even out the number of copies too, as far as that makes the weights no less even."""
    nodes, weight = board.active, scale.weight
    mean = sum(weight[node] for node in nodes) / len(nodes)
    tolerance = max(EVEN_COUNT_GAP * sum(map(scale.count, nodes)) / len(nodes), 1)
    stuck: set[tuple[StorageId, StorageId]] = set()

    def move_one() -> bool:
        order = sorted(nodes, key=lambda node: (scale.count(node), weight[node]))
        for source in reversed(order):
            for target in order:
                if scale.count(source) - scale.count(target) <= tolerance:
                    break
                if (source, target) in stuck:
                    continue
                gap = weight[source] - weight[target]
                most = max(gap, _TRIFLE * mean)
                pieces = scale.nearest(source, gap / 2, most)
                if _move_any(board, pieces, source, target, board.may_move):
                    return True
                stuck.add((source, target))
        return False

    return _repeat(move_one)


def _move_any(
    board: Board, pieces: Iterable[Piece], source: StorageId, target: StorageId, allows: Allows
) -> bool:
    """Of the first few, one whose copy is moving anyway, or else one that has moved least.

    Otherwise new nodes would all get the same pieces, and have few to lead between them.
    """

    def cost(piece: Piece) -> tuple[bool, int]:
        before = piece.parts[0].partition.replicas
        return source in before, sum(node not in before for node in piece.replicas)

    able = islice((piece for piece in pieces if allows(piece, source, target)), _CHOICES)
    if piece := min(able, key=cost, default=None):
        board.move(piece, source, target)
    return piece is not None


def _repeat(move_one: Callable[[], bool]) -> bool:
    moved = False
    while move_one():
        moved = True
    return moved
