"""What a plan does, and what to know before approving it. Every client shows these words."""

from collections.abc import Iterator, Sequence

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.text import counted
from shardkv_router.controller.plans.registry import Plan


def work_of(plan: Plan, moves: int, drained: Sequence[str]) -> str:
    """Empty if it would do nothing."""
    forecast = plan.forecast
    counts = [
        (forecast.splits, "split", ""),
        (moves, "move", ""),
        (forecast.merges, "merge", ""),
        (forecast.handovers, "change of primary", "changes of primary"),
    ]
    work = [counted(*count) for count in counts if count[0]]
    return ", ".join([*work, *(f"{name} leaves for good" for name in drained)])


def warnings_of(plan: Plan, cluster_map: ClusterMap, drained: Sequence[str]) -> Iterator[str]:
    for name in drained:
        yield (
            f"{name} will leave the cluster for good: once its copies have moved, it erases its "
            "data and exits"
        )
    if plan.alter and (table := cluster_map.table_with_id(plan.alter[0])):
        copies = plan.alter[1]
        if copies < table.replicas:
            kept = counted(copies, "copy", "copies")
            yield f"{table.name} will keep {kept} of each row, and not {table.replicas}"
        if copies < 3:
            yield "with fewer than three copies, a table cannot take writes through a failure"
        if copies == 1:
            yield "with one copy, a lost disk loses rows for good"
    layout = cluster_map.layout(plan.rekey.layout) if plan.rekey else None
    if plan.rekey and layout and set(plan.rekey.schema.names) != set(layout.table.schema.names):
        yield f"programs that find rows of {layout.table.name} by its old key must be changed"
