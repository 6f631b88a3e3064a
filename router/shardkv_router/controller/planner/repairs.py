"""The moves that are needed whatever the balance: for copies, for their spread and for disks."""

from collections.abc import Collection, Mapping

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import StorageId, Table
from shardkv_router.controller.planner.assignment import Assignment
from shardkv_router.controller.planner.spans import Span

_RELIEF_RESERVES = 1.5  # Above where a disk is low, and below where it is given more.


def restore_copies(
    assignment: Assignment,
    table: Table,
    span: Span,
    leaving: Collection[StorageId],
    dead: Collection[StorageId],
    replacements: Mapping[StorageId, StorageId],
) -> None:
    """Give a span its number of copies, off the `leaving` nodes and if possible off the `dead`."""
    loads, in_sync = assignment.tables[span.layout], span.parts[0].partition.in_sync

    def dispensable(node: StorageId) -> tuple[bool, bool, int, float, float]:
        colocation = assignment.colocation(span, node, node)
        weights = loads.weight[node], assignment.overall.weight[node]
        return node in leaving, node not in in_sync, colocation, *weights

    while len(span.replicas) > table.replicas:
        assignment.move(span, max(span.replicas, key=dispensable), None)
    missing = [None] * (table.replicas - len(span.replicas))
    for source in [*(node for node in span.replicas if node in leaving), *missing]:
        refilled = replacements.get(source or "")
        target = _best_target(assignment, span, source, assignment.active, refilled)
        target = target or _best_target(assignment, span, source, assignment.staying)
        if target is None:
            raise InvalidRequest(
                f"no node has room for a copy of partition {span.parts[0].partition.id} of table "
                f"{table.name} ({span.usage.bytes:,} bytes): add a node, or free some disk"
            )
        assignment.move(span, source, target)
    for source in [node for node in span.replicas if node in dead]:
        if target := _best_target(assignment, span, source, assignment.active):
            assignment.move(span, source, target)


def spread(assignment: Assignment, span: Span) -> bool:
    """Part the copies that share a zone or a host. Returns whether any moved."""
    weight, before = assignment.tables[span.layout].weight, span.parts[0].partition.replicas

    def urgency(node: StorageId) -> tuple[int, bool, float]:
        return assignment.colocation(span, node, node), node not in before, weight[node]

    def move_one() -> bool:
        for source in sorted(span.replicas, key=urgency, reverse=True):
            colocation = assignment.colocation(span, source, source)
            target = colocation and _best_target(assignment, span, source, assignment.active)
            if target and assignment.colocation(span, target, source) < colocation:
                assignment.move(span, source, target)
                return True
        return False

    moved = False
    while not assignment.topology.is_spread(span.replicas) and move_one():
        moved = True
    return moved


def relieve_disk(assignment: Assignment, source: StorageId) -> None:
    disk = assignment.disks.get(source)
    if disk is None or disk.free >= disk.reserve:
        return
    wanted = -assignment.room(source, _RELIEF_RESERVES)
    for span in sorted(assignment.overall.held[source], key=lambda span: -span.usage.bytes):
        if wanted <= 0 or not span.usage.bytes:
            return
        able = [node for node in assignment.active if assignment.may_move(span, source, node)]
        if target := _best_target(assignment, span, source, able):
            assignment.move(span, source, target)
            wanted -= span.usage.bytes


def _best_target(
    assignment: Assignment,
    span: Span,
    source: StorageId | None,
    nodes: list[StorageId],
    replacement: StorageId | None = None,
) -> StorageId | None:
    weight, overall = assignment.tables[span.layout].weight, assignment.overall.weight
    others = [node for node in span.replicas if node != source]
    holders = {node for part in span.parts for node in part.partition.replicas}

    def rank(node: StorageId) -> tuple[int, bool, bool, float, float]:
        colocation = assignment.topology.colocation(node, others)
        return colocation, node != replacement, node not in holders, weight[node], overall[node]

    ranked = sorted((node for node in nodes if node not in span.replicas), key=rank)
    return next((n for n in ranked if span.usage.bytes <= assignment.room(n, reserves=1)), None)
