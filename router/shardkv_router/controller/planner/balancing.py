"""Balancing the copies: greedily, from the heaviest node to the lightest.

Every move narrows the gap between its two nodes by a good part, so the work ends, and nothing is
moved for the sake of noise. Nodes are left alone until they are clearly uneven, and are then
brought well within that, so a plan that has run leaves nothing for the next.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from shardkv_proto.records import StorageId
from shardkv_router.controller.planner.assignment import Assignment, NodeLoads
from shardkv_router.controller.planner.spans import Span

UNEVEN_FROM = 0.1  # A node's distance from the mean, as a share of it.
EVEN_GAP = 0.06  # Between two nodes, as a share of the mean.
EVEN_COUNT_GAP = 0.05
_SPAN_GAP_MAX = 0.75  # A heavier span would mostly just turn the gap around.
_NEGLIGIBLE = 0.005  # Of a node's weight.
_CHOICES = 6

Allows = Callable[[Span, StorageId, StorageId], bool]
_Option = tuple[StorageId, StorageId, Iterator[Span]]  # A source, a target, and what might move.
_Pairs = set[tuple[StorageId, StorageId]]  # Between which nothing can move.


def hand_out(assignment: Assignment, span: Span) -> None:
    """Give a copy of a new half to the node that has the least of its table."""
    weight, active = assignment.tables[span.layout].weight, assignment.active
    target = min(active, key=weight.__getitem__)
    able = [n for n in span.replicas if n in active and assignment.may_move(span, n, target)]
    source = max(able, key=weight.__getitem__, default=None)
    if source and span.weight <= (weight[source] - weight[target]) * _SPAN_GAP_MAX:
        assignment.move(span, source, target)


def balance_table(assignment: Assignment, layout: int) -> bool:
    """Returns whether anything moved."""
    loads = assignment.tables[layout]
    moved = _balance_weights(assignment, loads, assignment.may_move)
    return _balance_counts(assignment, loads) or moved


def balance_cluster(assignment: Assignment) -> bool:
    """Spread what the tables cannot divide evenly, without making any of them less even."""

    def allows(span: Span, source: StorageId, target: StorageId) -> bool:
        loads = assignment.tables[span.layout]
        return (
            loads.count(source) > loads.count(target)
            and loads.weight[source] - loads.weight[target] >= span.weight * 0.999
            and assignment.may_move(span, source, target)
        )

    return _balance_weights(assignment, assignment.overall, allows)


def _balance_weights(assignment: Assignment, loads: NodeLoads, allows: Allows) -> bool:
    nodes, weight, overall = assignment.active, loads.weight, assignment.overall.weight
    mean = sum(weight[node] for node in nodes) / len(nodes)
    mean_count = sum(map(loads.count, nodes)) / len(nodes)
    if all(abs(weight[node] - mean) <= UNEVEN_FROM * mean for node in nodes):
        return False

    def options(stuck: _Pairs) -> Iterator[_Option]:
        order = sorted(nodes, key=lambda node: (weight[node], overall[node]))
        for source in filter(loads.count, reversed(order)):
            gap_min = max(EVEN_GAP * mean, loads.held[source][0].weight / _SPAN_GAP_MAX)
            for target in order:
                gap = weight[source] - weight[target]
                if gap <= gap_min:
                    break
                if (source, target) in stuck:
                    continue
                # Spans of this weight would bring it to its share of copies at the same time.
                ideal = (mean - weight[target]) / max(mean_count - loads.count(target), 1)
                ideal = ideal if 0 < ideal < gap / 2 else gap / 2
                yield source, target, loads.nearest(source, ideal, gap * _SPAN_GAP_MAX)

    return _move_greedily(assignment, options, allows)


def _balance_counts(assignment: Assignment, loads: NodeLoads) -> bool:
    """Even out the number of copies too, as far as that makes the weights no less even."""
    nodes, weight = assignment.active, loads.weight
    mean = sum(weight[node] for node in nodes) / len(nodes)
    tolerance = max(EVEN_COUNT_GAP * sum(map(loads.count, nodes)) / len(nodes), 1)

    def options(stuck: _Pairs) -> Iterator[_Option]:
        order = sorted(nodes, key=lambda node: (loads.count(node), weight[node]))
        for source in reversed(order):
            for target in order:
                if loads.count(source) - loads.count(target) <= tolerance:
                    break
                if (source, target) not in stuck:
                    gap = weight[source] - weight[target]
                    most = max(gap, _NEGLIGIBLE * mean)
                    yield source, target, loads.nearest(source, gap / 2, most)

    return _move_greedily(assignment, options, assignment.may_move)


def _move_greedily(
    assignment: Assignment, options: Callable[[_Pairs], Iterator[_Option]], allows: Allows
) -> bool:
    """Make the first move that is allowed, and look again. Returns whether anything moved."""
    stuck: _Pairs = set()
    moved = False
    while True:
        for source, target, spans in options(stuck):
            able = islice((span for span in spans if allows(span, source, target)), _CHOICES)
            if span := min(able, key=partial(_cost, source), default=None):
                assignment.move(span, source, target)
                moved = True
                break
            stuck.add((source, target))
        else:
            return moved


def _cost(source: StorageId, span: Span) -> tuple[bool, int]:
    """Prefer a span whose copy is moving anyway, or else one that has moved least.

    Otherwise new nodes would all get the same spans, and have few to lead between them.
    """
    before = span.parts[0].partition.replicas
    return source in before, sum(node not in before for node in span.replicas)
