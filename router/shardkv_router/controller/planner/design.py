"""Draws up a plan: cut the tables into pieces, repair, even out, and write down the difference."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import PARTITIONS_MAX
from shardkv_proto.plans import Forecast
from shardkv_proto.records import StorageId, Table
from shardkv_router.controller.planner import balancing, leaders, repairs
from shardkv_router.controller.planner.assignment import Board
from shardkv_router.controller.planner.forecast import forecast
from shardkv_router.controller.planner.model import Census, Goal, Move, Step
from shardkv_router.controller.planner.spans import Piece, cut, whole

# What even an empty or idle copy weighs, so that those are spread too.
_BYTES_FLOOR = 2_000
_LOAD_FLOOR = 1.0
_ROUNDS_MAX = 8

Tables = Sequence[tuple[Table, list[Piece]]]


def design(census: Census, goal: Goal) -> tuple[list[Step], Forecast]:
    """Raises `InvalidRequest` if the goal cannot be met."""
    leaving = {*goal.drain, *(node.id for node in census.nodes if node.state == "retired")}
    tables = list(_cut_tables(census, goal, leaving))
    everything = [piece for _, pieces in tables for piece in pieces]
    board = Board(census, everything, leaving)
    if goal.merge is not None:
        tables = [(t, [p for p in pieces if len(p.parts) > 1]) for t, pieces in tables]
    elif goal.alter:
        tables = [
            (table, pieces)
            for table, pieces in tables
            if goal.alter[0] in (table.id, table.index_of)
        ]

    _repair(census, board, tables, leaving)
    if board.active and goal.merge is None:
        if not goal.alter:
            _even_out(board, tables)
        _choose_leaders(board, tables, goal)
    lost = {node.id: 1 + (node.state == "retired") for node in census.nodes if node.state != "up"}
    steps = [s for table, pieces in tables for piece in pieces for s in _steps(table, piece, lost)]
    # Partitions that are short of copies come first.
    steps.sort(key=lambda step: -sum(lost.get(node, 0) for node in step.before))
    return steps, forecast(census, board.topology, everything, steps)


def _cut_tables(
    census: Census, goal: Goal, leaving: Collection[StorageId]
) -> Iterator[tuple[Table, list[Piece]]]:
    nodes = sum(node.id not in leaving for node in census.nodes)
    spare = max(PARTITIONS_MAX - sum(len(partitions) for _, partitions in census.tables), 0)
    for table, partitions in census.tables:
        if goal.alter and goal.alter[0] in (table.id, table.index_of):
            table = replace(table, replicas=goal.alter[1])
        if table.replicas > nodes:
            raise InvalidRequest(
                f"table {table.name} needs {table.replicas} nodes for its copies, and there would "
                f"be {nodes}: add a node first, or keep fewer copies"
            )
        count = len(partitions)
        if table.partitioning.per_node and not goal.alter and goal.merge is None:
            count = min(table.partitioning.per_node * nodes, count + spare)
            spare -= max(count - len(partitions), 0)
        pieces = cut(census, table, partitions, count, leaving)
        for index, partition in enumerate(partitions):
            if partition.id == goal.merge:
                pair = [whole(census, p) for p in partitions[index : index + 2]]
                pieces[index : index + 2] = [Piece.of(pair)]
        for piece in pieces:
            size, reads, writes = piece.usage
            load = writes + reads / table.replicas
            piece.weight = size + _BYTES_FLOOR if goal.by == "size" else load + _LOAD_FLOOR
        yield table, pieces


def _repair(census: Census, board: Board, tables: Tables, leaving: Collection[StorageId]) -> None:
    successors = {node.name: node.id for node in census.nodes if node.state != "retired"}
    heirs = {node.id: successors.get(node.name, "") for node in census.nodes}
    retired = {node.id for node in census.nodes if node.state == "retired"}
    for table, pieces in tables:
        for piece in sorted(pieces, key=lambda piece: -piece.weight):
            if retired.issuperset(piece.parts[0].partition.in_sync):
                continue  # There is nothing to copy from, and a move would hold the plan up.
            repairs.restore_copies(board, table, piece, leaving, census.long_dead, heirs)
            repairs.spread(board, piece)


def _even_out(board: Board, tables: Tables) -> None:
    for node in board.active:
        repairs.relieve_disk(board, node)
    for _, pieces in tables:
        for piece in pieces:
            if piece.is_upper_half:
                balancing.hand_out(board, piece)
    for _ in range(_ROUNDS_MAX):
        moved = [balancing.even_table(board, table.layout) for table, _ in tables]
        moved.append(balancing.even_cluster(board))
        # Where a host spans zones, a move may have opened a better place for another copy.
        moved += [repairs.spread(board, p) for _, pieces in tables for p in pieces if p.has_moved]
        if not any(moved):
            return


def _choose_leaders(board: Board, tables: Tables, goal: Goal) -> None:
    everything, active = [piece for _, pieces in tables for piece in pieces], set(board.active)
    for piece in everything:
        if (first := piece.parts[0].partition.replicas[0]) in piece.replicas:
            piece.leader = first  # Its copy may have been moved away, and back again.
    if goal.by == "load":
        leaders.even_by_load(everything, active)
        tables = [(t, [p for p in pieces if p.usage.load < 1]) for t, pieces in tables]
    for _, pieces in tables:
        leaders.even_by_count(pieces, board.active)
    if goal.by == "size":
        leaders.even_across_tables(everything, active)


def _steps(table: Table, piece: Piece, lost: Mapping[StorageId, int]) -> Iterator[Step]:
    """`lost` ranks the nodes that are not up, and is highest for those that never return."""
    for number, (partition, start, end, usage) in enumerate(piece.parts):
        before = partition.replicas
        sources = [node for node in before if node not in piece.replicas]
        # The quorum may need a sound source until the others have been replaced.
        sources.sort(key=lambda node: (-lost.get(node, 0), node in partition.in_sync))
        targets = [node for node in piece.replicas if node not in before]
        split, merge = start != partition.start, number > 0
        is_altered = partition.copies != table.replicas or piece.leader != before[0]
        if sources or targets or split or is_altered or len(piece.parts) > 1:
            yield Step(
                table=table.name,
                layout=table.layout,
                partition=partition.id,
                start=start,
                end=end,
                size=usage.bytes,
                before=before,
                moves=tuple(Move(*ends) for ends in zip_longest(sources, targets)),
                copies=table.replicas,
                leader=piece.leader,
                split=split,
                merge=merge,
                is_part=len(piece.parts) > 1,
            )
