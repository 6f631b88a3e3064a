"""The moves that are needed whatever the balance: for copies, for their spread and for disks."""

from collections.abc import Collection, Mapping

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import StorageId, Table
from shardkv_router.controller.planner.assignment import Board
from shardkv_router.controller.planner.spans import Piece

_RELIEF_RESERVES = 1.5  # Above where a disk is low, and below where it is given more.


def restore_copies(
    board: Board,
    table: Table,
    piece: Piece,
    leaving: Collection[StorageId],
    dead: Collection[StorageId],
    heirs: Mapping[StorageId, StorageId],
) -> None:
    """Give a piece its number of copies, off the `leaving` nodes and if possible off the `dead`."""
    scale, in_sync = board.tables[piece.layout], piece.parts[0].partition.in_sync

    def dispensable(node: StorageId) -> tuple[bool, bool, int, float, float]:
        crowding = board.crowding(piece, node, node)
        weights = scale.weight[node], board.cluster.weight[node]
        return node in leaving, node not in in_sync, crowding, *weights

    while len(piece.replicas) > table.replicas:
        board.move(piece, max(piece.replicas, key=dispensable), None)
    missing = [None] * (table.replicas - len(piece.replicas))
    for source in [*(node for node in piece.replicas if node in leaving), *missing]:
        target = _best_target(board, piece, source, board.active, heirs.get(source or ""))
        target = target or _best_target(board, piece, source, board.staying)
        if target is None:
            raise InvalidRequest(
                f"no node has room for a copy of partition {piece.parts[0].partition.id} of table "
                f"{table.name} ({piece.usage.bytes:,} bytes): add a node, or free some disk"
            )
        board.move(piece, source, target)
    for source in [node for node in piece.replicas if node in dead]:
        if target := _best_target(board, piece, source, board.active):
            board.move(piece, source, target)


def spread(board: Board, piece: Piece) -> bool:
    """Part the copies that share a zone or a host. Returns whether any moved."""
    weight, before = board.tables[piece.layout].weight, piece.parts[0].partition.replicas

    def urgency(node: StorageId) -> tuple[int, bool, float]:
        return board.crowding(piece, node, node), node not in before, weight[node]

    def move_one() -> bool:
        for source in sorted(piece.replicas, key=urgency, reverse=True):
            crowding = board.crowding(piece, source, source)
            target = _best_target(board, piece, source, board.active) if crowding else None
            if target and board.crowding(piece, target, source) < crowding:
                board.move(piece, source, target)
                return True
        return False

    moved = False
    while not board.topology.is_spread(piece.replicas) and move_one():
        moved = True
    return moved


def relieve_disk(board: Board, source: StorageId) -> None:
    if source not in board.disks or board.disks[source].free >= board.disks[source].reserve:
        return
    wanted = -board.room(source, _RELIEF_RESERVES)
    for piece in sorted(board.cluster.held[source], key=lambda piece: -piece.usage.bytes):
        if wanted <= 0 or not piece.usage.bytes:
            return
        able = [node for node in board.active if board.may_move(piece, source, node)]
        if target := _best_target(board, piece, source, able):
            board.move(piece, source, target)
            wanted -= piece.usage.bytes


def _best_target(
    board: Board,
    piece: Piece,
    source: StorageId | None,
    nodes: list[StorageId],
    heir: StorageId | None = None,
) -> StorageId | None:
    weight, overall = board.tables[piece.layout].weight, board.cluster.weight
    others = [node for node in piece.replicas if node != source]
    holders = {node for part in piece.parts for node in part.partition.replicas}

    def rank(node: StorageId) -> tuple[int, bool, bool, float, float]:
        crowding = board.topology.crowding(node, others)
        return crowding, node != heir, node not in holders, weight[node], overall[node]

    ranked = sorted((node for node in nodes if node not in piece.replicas), key=rank)
    return next((n for n in ranked if piece.usage.bytes <= board.room(n, reserves=1)), None)
