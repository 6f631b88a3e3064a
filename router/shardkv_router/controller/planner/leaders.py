"""Balancing the preferred primaries, which copies no data."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from shardkv_proto.records import StorageId
from shardkv_router.controller.planner.balancing import UNEVEN_FROM
from shardkv_router.controller.planner.spans import Span


def balance_by_count(spans: Sequence[Span], nodes: Sequence[StorageId]) -> None:
    """Within one table. A node that shares no partition with a lighter one passes them along."""
    led: dict[StorageId, dict[Span, None]] = {node: {} for node in nodes}
    for span in spans:
        if span.leader in led:
            led[span.leader][span] = None
    givers = [node for node in nodes if led[node]]
    while givers:
        giver = max(givers, key=lambda node: len(led[node]))
        chain = _chain(giver, led)
        if not chain:
            givers.remove(giver)
        elif (taker := chain[0][1]) not in givers:
            givers.append(taker)
        for span, node in chain:
            del led[span.leader][span]
            span.leader, led[node][span] = node, None


def _chain(
    giver: StorageId, led: dict[StorageId, dict[Span, None]]
) -> list[tuple[Span, StorageId]]:
    """The fewest handovers that take a partition from `giver` to a node with two fewer.

    The last comes first.
    """
    least = min(map(len, led.values()))
    if len(led[giver]) - least < 2:
        return []
    via: dict[StorageId, Span | None] = {giver: None}
    reached = [giver]
    for node in reached:
        for span in led[node]:
            news = [other for other in span.replicas if other in led and other not in via]
            via.update(dict.fromkeys(news, span))
            reached += news
            if any(len(led[other]) == least for other in news):
                break
        taker = min(reached, key=lambda other: len(led[other]))
        if len(led[giver]) - len(led[taker]) >= 2:
            chain = []
            while passed := via[taker]:
                chain.append((passed, taker))
                taker = passed.leader
            return chain
    return []


def balance_across_tables(spans: Sequence[Span], nodes: Collection[StorageId]) -> None:
    """Spread each table's remainder, so that the same nodes do not get them all."""
    overall = Counter(span.leader for span in spans)
    led = Counter((span.layout, span.leader) for span in spans)
    changed = True
    while changed:
        changed = False
        for span in spans:
            old, layout = span.leader, span.layout
            able = [n for n in span.replicas if n in nodes and led[layout, n] < led[layout, old]]
            new = min(able, key=overall.__getitem__, default=old)
            if old in nodes and overall[old] - overall[new] >= 2:
                overall.update({old: -1, new: 1})
                led.update({(layout, old): -1, (layout, new): 1})
                span.leader, changed = new, True


def balance_by_load(spans: Sequence[Span], nodes: Collection[StorageId]) -> None:
    load: defaultdict[StorageId, float] = defaultdict(float)
    for span in spans:
        load[span.leader] += span.usage.load
    gain_min = UNEVEN_FROM / 2 * sum(load.values()) / len(nodes)
    busiest = sorted((p for p in spans if p.usage.load >= 1), key=lambda p: -p.usage.load)
    changed = True
    while changed:
        changed = False
        for span in busiest:
            old = span.leader
            new = min((n for n in span.replicas if n in nodes), key=load.__getitem__, default=old)
            if old in nodes and load[old] - load[new] > span.usage.load + gain_min:
                load[old] -= span.usage.load
                load[new] += span.usage.load
                span.leader, changed = new, True
