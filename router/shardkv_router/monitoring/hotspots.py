"""Finds hot spots in the nodes' samples, and names the command that helps with each.

Traffic is blamed once, on the narrowest thing that explains it: a row, then a hash key or a rising
key, and then a node. A share counts only as far as the sample leaves no doubt of it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import exp, sqrt
from operator import attrgetter
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.encoding.salts import BUCKETS_MAX, salt_of, unsalted
from shardkv_proto.encoding.schema import HASH_BYTES, Column, Schema
from shardkv_proto.encoding.shell import command_line, key_options, plain
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import NAME_CHARACTERS_MAX, REPLICAS_MAX
from shardkv_proto.records import Partition, StorageId, Table
from shardkv_proto.reports.heat import (
    STALE,
    WRITES,
    Bulk,
    Heat,
    HotSpot,
    Measure,
    NodeHeat,
    Operation,
    Touch,
    Trouble,
)
from shardkv_proto.reports.keyspaces import key_text
from shardkv_router.monitoring.ranks import rank_correlation

K = TypeVar("K", bound=Hashable)

MEAN_LIFE_S = 5.0
RATE_MIN_PER_S = 5.0  # Anything slower is idle, whatever its share.
DRAWS_MIN = 10
TREND_DRAWS_MIN = 30
KEY_SHARE_MIN = 0.08  # Less in a cluster so large that this is over a quarter of a node's share.
PEER_RATIO_MIN = 1.5  # To the average key or node.
BULK_SHARE_MIN = 0.2
BULK_BYTES_MIN = 500_000
RISING_MIN = 0.7
ALIKE_RATIO_MAX = 1.4  # Between shares that chance may put in either order.
BUCKETS = 8
_DEVIATIONS = 3
_REBALANCE = command_line("rebalance", "plan", options=["--by", "load"])


class _Draw(NamedTuple):
    node: str
    layout: Layout
    position: bytes
    operation: Operation
    per_s: float
    age_s: float


def find_hot_spots(
    cluster_map: ClusterMap,
    touches: Mapping[StorageId, Sequence[Touch]],
    sizes: Mapping[int, int],
    bulks: Mapping[int, Bulk],
    only: str | None = None,
) -> Heat:
    """`touches` has the nodes that answered. `sizes` and `bulks` are by partition."""
    names = {id: node.name for id, node in cluster_map.nodes.items() if node.state != "retired"}
    draws = [
        _Draw(names[id], layout, t.position, t.operation, _per_s(t), t.age_s)
        for id in names
        for t in touches.get(id, ())
        if (layout := cluster_map.layout(t.layout))
    ]
    heard = sorted(names[id] for id in names if id in touches)
    spots: list[HotSpot] = []
    unexplained: list[_Draw] = []
    for (layout, writes), own in _group(draws, lambda d: (d.layout, d.operation in WRITES)).items():
        traffic = _TableTraffic(layout.table, own, "writes" if writes else "reads", len(heard))
        if not layout.table.index_of:
            spots += traffic.spots()
        unexplained += traffic.unexplained
    spots += _bulky_keys(cluster_map, sizes, bulks)
    spots += _busy_nodes(unexplained, len(heard), _rate(draws))
    rates = _group(draws, lambda d: (d.node, d.operation in WRITES))
    return Heat(
        _in_steady_order(spot for spot in spots if only in (None, spot.table)),
        [NodeHeat(n, *(round(_rate(rates[n, w]), 1) for w in (False, True))) for n in heard],
        sorted(names[id] for id in names if id not in touches),
    )


def _in_steady_order(spots: Iterable[HotSpot]) -> list[HotSpot]:
    """Hottest first. Those of like share go by name, or they would swap places at each asking."""
    tiers: list[list[HotSpot]] = []
    for spot in sorted(spots, key=lambda spot: -spot.share):
        if not tiers or tiers[-1][-1].share > ALIKE_RATIO_MAX * spot.share:
            tiers.append([])
        tiers[-1].append(spot)
    by_name = attrgetter("table", "key_text", "of", "node")
    return [spot for tier in tiers for spot in sorted(tier, key=by_name)]


def worth_weighing(cluster_map: ClusterMap, sizes: Mapping[int, int]) -> list[Partition]:
    """The partitions that are so large that one hash key may be the cause."""
    return [
        partition
        for table in cluster_map.tables.values()
        if table.schema.method == "compound" and not table.retired
        for limit in [_bulk_limit(cluster_map, table, sizes)]
        for partition in cluster_map.partitions_of(table)
        if sizes.get(partition.id, 0) > limit
    ]


def _bulk_limit(cluster_map: ClusterMap, table: Table, sizes: Mapping[int, int]) -> float:
    """A hash key is too large when it is much of its table, or more than a partition should be."""
    own = [sizes.get(partition.id, 0) for partition in cluster_map.partitions_of(table)]
    filled = [size for size in own if size]
    uneven = max(BULK_SHARE_MIN, PEER_RATIO_MIN / max(len(filled), 2)) * sum(own)
    return min(max(uneven, BULK_BYTES_MIN), table.partitioning.split_bytes or float("inf"))


def _bulky_keys(
    cluster_map: ClusterMap, sizes: Mapping[int, int], bulks: Mapping[int, Bulk]
) -> Iterator[HotSpot]:
    for id, bulk in bulks.items():
        partition = cluster_map.partitions.get(id)
        table = cluster_map.table_of(partition) if partition else None
        if partition and table and bulk.bytes > _bulk_limit(cluster_map, table, sizes):
            key = table.schema.decode(bulk.position)[: len(table.schema.hashed)]
            total = sum(sizes.get(each.id, 0) for each in cluster_map.partitions_of(table))
            cure, command = _salt(table, key)
            primary = cluster_map.nodes[partition.primary].name
            yield HotSpot(
                kind="hash key",
                table=table.name,
                key=list(map(plain, key)),
                key_text=key_text(key),
                node=primary,
                nodes={primary: 1.0},
                share=round(bulk.bytes / max(total, bulk.bytes), 3),
                of="bytes",
                per_s=0.0,
                advice=f"One hash key holds {bulk.bytes:,} bytes, and no split can part its rows. "
                f"{cure}: {command}",
                command=command,
            )


class _TableTraffic:
    """The reads of one table, or its writes."""

    def __init__(self, table: Table, draws: list[_Draw], of: Measure, nodes: int) -> None:
        self.unexplained = draws
        self._table, self._all, self._of, self._nodes = table, draws, of, nodes

    def spots(self) -> Iterator[HotSpot]:
        method = self._table.schema.method
        # A scan of a compound table reads a hash key, and not the row that it starts at.
        by_row = [d for d in self._all if method != "compound" or "scan" not in d.operation]
        for key, draws in self._heavy(_group(by_row, lambda d: d.position)):
            if self._of == "writes":
                yield self._spot("written row", key, draws, *self._written(key, draws))
            else:
                yield self._spot("read row", key, draws, *self._read("row", key, draws))
        if method == "compound":
            groups = _group(self.unexplained, lambda d: d.position[:HASH_BYTES])
            for key, draws in self._heavy(groups):
                key = key[: len(self._table.schema.hashed)]
                if _share(draws, "scan", "stale scan") > 0.5:  # A scan would read every bucket.
                    yield self._spot("hash key", key, draws, *self._read("hash key", key, draws))
                else:
                    cure, command = _salt(self._table, key)
                    advice = f"One hash key is too busy, and no split can part its rows. {cure}"
                    yield self._spot("hash key", key, draws, advice, command)
        if method == "range" and self._of == "writes":
            yield from self._rising()

    def _heavy(
        self, groups: dict[bytes, list[_Draw]]
    ) -> Iterator[tuple[tuple[KeyValue, ...], list[_Draw]]]:
        """Keys that stand out from the others, or that are so few that some nodes have none."""
        floor = min(KEY_SHARE_MIN, 0.25 / self._nodes)
        for draws in groups.values():
            if len(draws) < DRAWS_MIN or _rate(draws) < RATE_MIN_PER_S:
                continue
            if self._is_spread(draws):
                continue
            share, position = _sure_share(draws, self._all), draws[0].position
            if unsalted(self._table.salts, position) != position and share * self._nodes < 1:
                continue  # A bucket has been spread already, and is no more than a node's share.
            peer = (1 - share) / (len(groups) - 1) if len(groups) >= max(self._nodes, 2) else 0
            if share >= max(floor, PEER_RATIO_MIN * peer) and (key := self._key(draws[0])):
                yield key, draws

    def _is_spread(self, draws: list[_Draw]) -> bool:
        """Stale reads that leave no node with much more than its share need no cure."""
        if _share(draws, *STALE) < 0.5:
            return False
        parts = _group(draws, lambda d: d.node).values()
        return all(_sure_share(part, draws) < PEER_RATIO_MIN / self._nodes for part in parts)

    def _key(self, draw: _Draw) -> tuple[KeyValue, ...]:
        with suppress(InvalidRequest):  # A client may read at any position.
            key = self._table.schema.decode(draw.position)
            return key if self._table.schema.prefix(key) else ()
        return ()

    def _read(self, noun: str, key: Sequence[KeyValue], draws: list[_Draw]) -> tuple[str, str]:
        table, start = self._table, f"One {noun} is read too often"
        if _share(draws, *STALE) < 0.5:
            verb = "scan" if _share(draws, "scan") > 0.5 else "get"
            return (
                f"{start}. Where a slightly old answer will do, let any copy give it",
                command_line(verb, table.name, key=key, options=["--stale"]),
            )
        copies = min(self._nodes, REPLICAS_MAX)
        if copies > table.replicas:
            return (
                f"{start}, even with stale reads. Cache it, or keep more copies",
                command_line("table", "alter", table.name, options=["--replicas", copies]),
            )
        return f"{start}, even with stale reads. Cache it in your application.", ""

    def _written(self, key: Sequence[KeyValue], draws: list[_Draw]) -> tuple[str, str]:
        if self._table.counters:
            cure, command = _salt(self._table, key, "Stripe")
            return f"One counter is added to too often. {cure}", command
        if _share(draws, "add") < 0.5:
            return (
                "One row is written too often, and cannot be divided without changing its "
                "consistency. Write it less often, or move other work away from its node",
                _REBALANCE,
            )
        name = f"{self._table.name[: NAME_CHARACTERS_MAX - len('_counts')]}_counts"
        columns = ",".join(f"{c.name}:{c.type}" for c in self._table.schema.columns)
        counters = replace(self._table, name=name, salts=())
        create = command_line("table", "create", name, options=["--counters", columns])
        return (
            "One row is added to too often. Keep the count in a counter table, and stripe it",
            f"{create} && {_salt(counters, key)[1]}",
        )

    def _rising(self) -> Iterator[HotSpot]:
        newest_s = min((d.age_s for d in self.unexplained), default=0)
        draws = [d for d in self.unexplained if d.age_s < newest_s + MEAN_LIFE_S]
        if len(draws) < TREND_DRAWS_MIN or _rate(draws) < RATE_MIN_PER_S:
            return
        trend = rank_correlation([-d.age_s for d in draws], [d.position for d in draws])
        if abs(trend) >= RISING_MIN:
            end = "last" if trend > 0 else "first"
            schema = _unrising(self._table.schema, list(map(self._key, draws)))
            cure = "Put another column in front" if schema.ordered else "Hash it"
            yield self._spot(
                "rising key",
                self._key(min(draws, key=lambda d: d.age_s))[:1],
                self.unexplained,
                f"The key is rising or falling with time, so writes go to the {end} range however "
                f"it is split. {cure}",
                command_line("table", "rekey", self._table.name, options=key_options(schema)),
            )

    def _spot(
        self, kind: Trouble, key: Sequence[KeyValue], draws: list[_Draw], advice: str, command: str
    ) -> HotSpot:
        blamed, parts = set(map(id, draws)), sorted(_group(draws, lambda d: d.node).items())
        self.unexplained = [d for d in self.unexplained if id(d) not in blamed]
        return HotSpot(
            kind=kind,
            table=self._table.name,
            key=list(map(plain, key)),
            key_text=key_text(key),
            node=_heaviest(draws, lambda d: d.node),
            nodes={node: round(_rate(part) / _rate(draws), 3) for node, part in parts},
            share=round(_rate(draws) / _rate(self._all), 3),
            of=self._of,
            per_s=round(_rate(draws), 1),
            advice=f"{advice}: {command}" if command else advice,
            command=command,
        )


def _unrising(schema: Schema, keys: list[tuple[KeyValue, ...]]) -> Schema:
    """The same columns, so that no rows collide: led by one whose values recur, or else hashed."""
    for number, column in enumerate(schema.ordered[1:], 1):
        counts = Counter(key[number] for key in keys)
        if len(counts) < len(keys) / 2 and max(counts.values()) < len(keys) / 4:
            others = tuple(each for each in schema.ordered if each is not column)
            return Schema((Column(column.name, column.type),), others)
    return Schema(tuple(Column(column.name, column.type) for column in schema.ordered), ())


def _busy_nodes(draws: list[_Draw], nodes: int, all_per_s: float) -> Iterator[HotSpot]:
    for node, own in _group(draws, lambda d: d.node).items():
        # What a hot key leaves over is no burden, and a lone partition is only moved, not shared.
        if len(own) < DRAWS_MIN or _rate(own) < max(RATE_MIN_PER_S, all_per_s / nodes):
            continue
        partitions = _group(own, lambda d: d.layout.at(d.position).id).values()
        divisible = max(map(_rate, partitions)) < 0.8 * _rate(own)
        if divisible and _sure_share(own, draws) >= PEER_RATIO_MIN / nodes:
            yield HotSpot(
                kind="node",
                table=_heaviest(own, lambda d: d.layout.table.name.partition("/")[0]),
                key=[],
                key_text="",
                node=node,
                nodes={node: 1.0},
                share=round(_rate(own) / _rate(draws), 3),
                of="requests",
                per_s=round(_rate(own), 1),
                advice=f"Node {node} is overloaded, and no one key is the cause. "
                f"Share out its partitions: {_REBALANCE}",
                command=_REBALANCE,
            )


def _salt(table: Table, key: Sequence[KeyValue], verb: str = "Salt") -> tuple[str, str]:
    """Advice, and its command. A key that is salted already gets twice the buckets, if it can."""
    salt = salt_of(table.salts, table.schema.prefix(key))
    if salt and len(salt.buckets) == BUCKETS_MAX:
        return "It has all the buckets that a key can, so share those out", _REBALANCE
    buckets = min(2 * len(salt.buckets), BUCKETS_MAX) if salt else BUCKETS
    return f"{verb} it", command_line("salt", table.name, key=key, options=["--buckets", buckets])


def _per_s(touch: Touch) -> float:
    return touch.weight * exp(-touch.age_s / MEAN_LIFE_S) / MEAN_LIFE_S


def _rate(draws: Iterable[_Draw]) -> float:
    return sum(draw.per_s for draw in draws)


def _share(draws: list[_Draw], *operations: Operation) -> float:
    return _rate(d for d in draws if d.operation in operations) / _rate(draws)


def _sure_share(part: list[_Draw], whole: list[_Draw]) -> float:
    """The share, less what chance could account for."""
    share = _rate(part) / _rate(whole)
    inside, everywhere = (sum(d.per_s**2 for d in draws) for draws in (part, whole))
    variance = (1 - share) ** 2 * inside + share**2 * max(everywhere - inside, 0)
    return share - _DEVIATIONS * sqrt(variance) / _rate(whole)


def _group(draws: Iterable[_Draw], key: Callable[[_Draw], K]) -> dict[K, list[_Draw]]:
    groups = defaultdict(list)
    for draw in draws:
        groups[key(draw)].append(draw)
    return groups


def _heaviest(draws: list[_Draw], key: Callable[[_Draw], str]) -> str:
    groups = _group(draws, key)
    return max(groups, key=lambda name: _rate(groups[name]))
