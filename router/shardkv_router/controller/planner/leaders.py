"""Evening out the preferred primaries, which copies no data."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from shardkv_proto.records import StorageId
from shardkv_router.controller.planner.balancing import UNEVEN_FROM
from shardkv_router.controller.planner.spans import Piece


def even_by_count(pieces: Sequence[Piece], nodes: Sequence[StorageId]) -> None:
    """Within one table. A node that shares no partition with a lighter one passes them along."""
    led: dict[StorageId, dict[Piece, None]] = {node: {} for node in nodes}
    for piece in pieces:
        if piece.leader in led:
            led[piece.leader][piece] = None
    givers = [node for node in nodes if led[node]]
    while givers:
        giver = max(givers, key=lambda node: len(led[node]))
        chain = _chain(giver, led)
        if not chain:
            givers.remove(giver)
        elif (taker := chain[0][1]) not in givers:
            givers.append(taker)
        for piece, node in chain:
            del led[piece.leader][piece]
            piece.leader, led[node][piece] = node, None


def _chain(
    giver: StorageId, led: dict[StorageId, dict[Piece, None]]
) -> list[tuple[Piece, StorageId]]:
    """The fewest handovers that take a partition from `giver` to a node with two fewer.

    The last comes first.
    """
    least = min(map(len, led.values()))
    if len(led[giver]) - least < 2:
        return []
    via: dict[StorageId, Piece | None] = {giver: None}
    reached = [giver]
    for node in reached:
        for piece in led[node]:
            news = [other for other in piece.replicas if other in led and other not in via]
            via.update(dict.fromkeys(news, piece))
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


def even_across_tables(pieces: Sequence[Piece], nodes: Collection[StorageId]) -> None:
    """Spread each table's remainder, so that the same nodes do not get them all."""
    overall = Counter(piece.leader for piece in pieces)
    led = Counter((piece.layout, piece.leader) for piece in pieces)
    changed = True
    while changed:
        changed = False
        for piece in pieces:
            old, layout = piece.leader, piece.layout
            able = [n for n in piece.replicas if n in nodes and led[layout, n] < led[layout, old]]
            new = min(able, key=overall.__getitem__, default=old)
            if old in nodes and overall[old] - overall[new] >= 2:
                overall.update({old: -1, new: 1})
                led.update({(layout, old): -1, (layout, new): 1})
                piece.leader, changed = new, True


def even_by_load(pieces: Sequence[Piece], nodes: Collection[StorageId]) -> None:
    load: defaultdict[StorageId, float] = defaultdict(float)
    for piece in pieces:
        load[piece.leader] += piece.usage.load
    gain_min = UNEVEN_FROM / 2 * sum(load.values()) / len(nodes)
    busiest = sorted((p for p in pieces if p.usage.load >= 1), key=lambda p: -p.usage.load)
    changed = True
    while changed:
        changed = False
        for piece in busiest:
            old = piece.leader
            new = min((n for n in piece.replicas if n in nodes), key=load.__getitem__, default=old)
            if old in nodes and load[old] - load[new] > piece.usage.load + gain_min:
                load[old] -= piece.usage.load
                load[new] += piece.usage.load
                piece.leader, changed = new, True
