"""Designs a plan: cut the tables into spans, repair, balance, and write down the difference."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from shardkv_proto.cluster.plans import Forecast
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import PARTITIONS_MAX
from shardkv_proto.records import StorageId, Table
from shardkv_router.controller.planner import balancing, leaders, repairs
from shardkv_router.controller.planner.assignment import Assignment
from shardkv_router.controller.planner.forecast import forecast
from shardkv_router.controller.planner.model import ClusterModel, Goal, Move, Step
from shardkv_router.controller.planner.spans import Span, cut, whole

# What even an empty or idle copy weighs, so that those are spread too.
_BYTES_FLOOR = 2_000
_LOAD_FLOOR = 1.0
_ROUNDS_MAX = 8

Tables = Sequence[tuple[Table, list[Span]]]


def design(cluster: ClusterModel, goal: Goal) -> tuple[list[Step], Forecast]:
    """Raises `InvalidRequest` if the goal cannot be met."""
    leaving = {*goal.drain, *(node.id for node in cluster.nodes if node.state == "retired")}
    tables = list(_cut_tables(cluster, goal, leaving))
    everything = [span for _, spans in tables for span in spans]
    assignment = Assignment(cluster, everything, leaving)
    if goal.merge is not None:
        tables = [(t, [p for p in spans if len(p.parts) > 1]) for t, spans in tables]
    elif goal.alter:
        tables = [
            (table, spans) for table, spans in tables if goal.alter[0] in (table.id, table.index_of)
        ]

    _repair(cluster, assignment, tables, leaving)
    if assignment.active and goal.merge is None:
        if not goal.alter:
            _balance(assignment, tables)
        _choose_leaders(assignment, tables, goal)
    lost = {node.id: 1 + (node.state == "retired") for node in cluster.nodes if node.state != "up"}
    steps = [s for table, spans in tables for span in spans for s in _steps(table, span, lost)]
    # Partitions that are short of copies come first.
    steps.sort(key=lambda step: -sum(lost.get(node, 0) for node in step.before))
    return steps, forecast(cluster, assignment.topology, everything, steps)


def _cut_tables(
    cluster: ClusterModel, goal: Goal, leaving: Collection[StorageId]
) -> Iterator[tuple[Table, list[Span]]]:
    nodes = sum(node.id not in leaving for node in cluster.nodes)
    spare = max(PARTITIONS_MAX - sum(len(partitions) for _, partitions in cluster.tables), 0)
    for table, partitions in cluster.tables:
        if goal.alter and goal.alter[0] in (table.id, table.index_of):
            table = replace(table, replicas=goal.alter[1])
        if table.replicas > nodes:
            raise InvalidRequest(
                f"table {table.name} needs {table.replicas} nodes for its copies, and there would "
                f"be {nodes}: add a node first, or keep fewer copies"
            )
        count = len(partitions)
        if table.partitioning.per_node and not (goal.alter or table.retired) and goal.merge is None:
            count = min(table.partitioning.per_node * nodes, count + spare)
            spare -= max(count - len(partitions), 0)
        spans = cut(cluster, table, partitions, count, leaving)
        for index, partition in enumerate(partitions):
            if partition.id == goal.merge:
                pair = [whole(p, cluster.usage) for p in partitions[index : index + 2]]
                spans[index : index + 2] = [Span.of(pair)]
        for span in spans:
            size, reads, writes, stale_reads = span.usage
            load = writes + (reads + stale_reads) / table.replicas
            span.weight = size + _BYTES_FLOOR if goal.by == "size" else load + _LOAD_FLOOR
        yield table, spans


def _repair(
    cluster: ClusterModel, assignment: Assignment, tables: Tables, leaving: Collection[StorageId]
) -> None:
    successors = {node.name: node.id for node in cluster.nodes if node.state != "retired"}
    replacements = {node.id: successors.get(node.name, "") for node in cluster.nodes}
    retired = {node.id for node in cluster.nodes if node.state == "retired"}
    for table, spans in tables:
        for span in sorted(spans, key=lambda span: -span.weight):
            if retired.issuperset(span.parts[0].partition.in_sync):
                continue  # There is nothing to copy from, and a move would hold the plan up.
            repairs.restore_copies(
                assignment, table, span, leaving, cluster.long_dead, replacements
            )
            repairs.spread(assignment, span)


def _balance(assignment: Assignment, tables: Tables) -> None:
    for node in assignment.active:
        repairs.relieve_disk(assignment, node)
    for _, spans in tables:
        for span in spans:
            if span.is_upper_half:
                balancing.hand_out(assignment, span)
    for _ in range(_ROUNDS_MAX):
        moved = [balancing.balance_table(assignment, table.layout) for table, _ in tables]
        moved.append(balancing.balance_cluster(assignment))
        # Where a host spans zones, a move may have opened a better place for another copy.
        shifted = (span for _, spans in tables for span in spans if span.has_moved)
        moved += [repairs.spread(assignment, span) for span in shifted]
        if not any(moved):
            return


def _choose_leaders(assignment: Assignment, tables: Tables, goal: Goal) -> None:
    everything, active = [span for _, spans in tables for span in spans], set(assignment.active)
    for span in everything:
        if (first := span.parts[0].partition.replicas[0]) in span.replicas:
            span.leader = first  # Its copy may have been moved away, and back again.
    if goal.by == "load":
        leaders.balance_by_load(everything, active)
        tables = [(t, [p for p in spans if p.usage.load < 1]) for t, spans in tables]
    for _, spans in tables:
        leaders.balance_by_count(spans, assignment.active)
    if goal.by == "size":
        leaders.balance_across_tables(everything, active)


def _steps(table: Table, span: Span, lost: Mapping[StorageId, int]) -> Iterator[Step]:
    """`lost` ranks the nodes that are not up, and is highest for those that never return."""
    for number, (partition, start, end, usage) in enumerate(span.parts):
        before = partition.replicas
        sources = [node for node in before if node not in span.replicas]
        # The quorum may need a sound source until the others have been replaced.
        sources.sort(key=lambda node: (-lost.get(node, 0), node in partition.in_sync))
        targets = [node for node in span.replicas if node not in before]
        split, merge = start != partition.start, number > 0
        is_altered = partition.copies != table.replicas or span.leader != before[0]
        if sources or targets or split or is_altered or len(span.parts) > 1:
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
                leader=span.leader,
                split=split,
                merge=merge,
                is_part=len(span.parts) > 1,
                is_retired=table.retired is not None,
            )
