"""Whether the cluster is still the one that a proposed plan was made for.

Load, splits, changes of primary and nodes that are briefly down do not count.
"""

from collections.abc import Iterable, Iterator, Sequence

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import StorageId
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.planner import Step
from shardkv_router.controller.plans.registry import Plan
from shardkv_router.controller.plans.runner import partitions_in

_CHANGES_NAMED_MAX = 3


def what_changed(
    cluster_map: ClusterMap, liveness: Liveness, plan: Plan, steps: Sequence[Step]
) -> str:
    """Empty if the plan still holds."""
    changes = list(_node_changes(liveness, plan))
    if plan.rekey:
        is_gone = _is_replaced(cluster_map, plan.rekey.layout)
        return "the table was dropped, salted or rekeyed" if is_gone else "; ".join(changes[:1])
    changes = changes or list(dict.fromkeys(_placement_changes(cluster_map, liveness, plan, steps)))
    return first_few(changes, _CHANGES_NAMED_MAX)


def first_few(clauses: Sequence[str], most: int) -> str:
    more = len(clauses) - most
    return "; ".join(clauses[:most]) + (f"; and {more:,} more" if more > 0 else "")


def _is_replaced(cluster_map: ClusterMap, layout_id: int) -> bool:
    layout = cluster_map.layout(layout_id)
    return layout is None or layout.table.retired is not None


def _node_changes(liveness: Liveness, plan: Plan) -> Iterator[str]:
    then, now = set(plan.nodes), liveness.nodes()
    old_names, new_names = set(map(liveness.name, then)), {node.name for node in now}
    for node in now:
        if node.id not in then:
            is_known = node.name in old_names
            yield f"{node.name} {'came back without its data' if is_known else 'has joined'}"
    for name in sorted(old_names - new_names):
        yield f"{name} has left"
    for id in plan.replaces:
        if liveness.is_up(id) and id not in plan.drain:
            yield f"{liveness.name(id)} is back"


def _placement_changes(
    cluster_map: ClusterMap, liveness: Liveness, plan: Plan, steps: Sequence[Step]
) -> Iterator[str]:
    def names(nodes: Iterable[StorageId]) -> str:
        return ", ".join(sorted(map(liveness.name, nodes)))

    for step in steps:
        partitions = partitions_in(cluster_map, step)
        what = f"partition {step.partition} of {step.table}"
        if not step.is_retired and _is_replaced(cluster_map, step.layout):
            yield f"table {step.table} was dropped, or has a new layout"
        for partition in partitions:
            is_wider = partition.start < step.start or partition.end > step.end
            if set(partition.replicas) != set(step.before):
                yield f"{what} is on {names(partition.replicas)}, not {names(step.before)}"
            elif is_wider and partition.id != step.partition:
                yield f"{what} was merged, or split at another key"
    if not plan.drain and not plan.alter:
        return
    planned = {partition.id for step in steps for partition in partitions_in(cluster_map, step)}
    for name, table in sorted(cluster_map.tables.items()):
        is_altered = plan.alter and plan.alter[0] in (table.id, table.index_of)
        for partition in cluster_map.partitions_of(table):
            if partition.id in planned:
                continue
            if held := set(plan.drain).intersection(partition.replicas):
                yield f"{names(held)} has new copies of table {name}"
            if plan.alter and is_altered and partition.copies != plan.alter[1]:
                yield f"table {name} has partitions that the plan does not cover"
