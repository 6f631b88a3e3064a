"""How many partitions a design gets, how large they grow, and where the controller puts them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

from shardkv_cli.advisor.model import Partitions, Salt
from shardkv_cli.advisor.study import COPIES, Study
from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding import salts as salting
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import can_be_typed, plain
from shardkv_proto.limits import PARTITIONS_MAX
from shardkv_proto.records import Node, Partitioning
from shardkv_router.controller.catalog.tables import (
    FIRST_PARTITIONS_PER_NODE,
    SPLIT_BYTES_DEFAULT,
    design,
)
from shardkv_router.controller.rekey.planning import hashed_count
from shardkv_router.controller.rekey.shadow import choose_buckets

PER_NODE = 8
FIXED_BYTES = 8 * 10**9  # What a partition that never splits should grow to: minutes to move.
COUNT_MAX = 2_000  # A fifth of what a cluster can have.
_FULLNESS = 0.7  # Of a dynamic partition, on average, between its splits.

Key = tuple[Any, ...]


class Placement(NamedTuple):
    partitions: Partitions
    starts: list[bytes]
    primaries: list[int]
    salts: tuple[salting.Salt, ...]

    def number_at(self, position: bytes) -> int:
        return bisect_right(self.starts, salting.salted(self.salts, position)) - 1


def lay_out(study: Study, schema: Schema, salts: Mapping[Key, Salt], *, skewed: bool) -> Placement:
    """As the printed commands would leave it."""
    points = [] if schema.hashed else _split_points(study, schema)
    buckets = max((salt.buckets for salt in salts.values()), default=0)
    policy, count = _policy(study, schema, buckets, skewed)
    count = count if schema.hashed else len(points) + 1
    split_at = tuple(map(schema.prefix, points))
    command = CreateTable("-", schema, token="-", partitions=count, split_at=split_at)
    nodes = [Node(str(n), str(n), "", "", "", "") for n in range(study.nodes)]
    made = design(command, ClusterMap(), nodes, min(COPIES, study.nodes), first_id=1).partitions
    wanted = sorted((schema.prefix(key), salt.buckets) for key, salt in salts.items())
    return Placement(
        _grown(study, schema, salts, policy, count, points),
        [partition.start for partition in made],
        [int(partition.primary) for partition in made],
        choose_buckets(wanted, made),
    )


def as_it_is(study: Study, salts: Mapping[Key, Salt]) -> Placement:
    """A live table's own partitions. On another number of nodes, they are dealt out."""
    assert study.live
    record, starts, primaries = study.live.record, study.live.starts, study.live.primaries
    if study.nodes != study.live.nodes:
        primaries = [number % study.nodes for number in range(len(starts))]
    partitions = _grown(study, record.schema, salts, record.partitioning, len(starts), [])
    return Placement(partitions, starts, primaries, record.salts)


def _policy(study: Study, schema: Schema, buckets: int, skewed: bool) -> tuple[Partitioning, int]:
    """With the number of partitions that a hashed table begins with."""
    nodes, size = study.nodes, study.size_bytes
    split_bytes = SPLIT_BYTES_DEFAULT
    while size / split_bytes > COUNT_MAX * _FULLNESS:
        split_bytes *= 2
    if live := study.live:  # A salt keeps the policy, and so does a rekey where it can.
        policy, today = live.record.partitioning, len(live.starts)
        is_outgrown = 0 < policy.split_bytes < split_bytes > SPLIT_BYTES_DEFAULT
        if schema != live.record.schema and (
            is_outgrown or not (schema.hashed or policy.split_bytes)
        ):
            policy = Partitioning(policy="dynamic", split_bytes=split_bytes)
            return policy, FIRST_PARTITIONS_PER_NODE * nodes
        return policy, hashed_count(live.record, max(today, buckets), today, nodes)
    if (
        schema.hashed
        and not skewed
        and study.workload.expected_bytes
        and not study.fits_one_machine
    ):
        per_node = min(max(PER_NODE, ceil(size / FIXED_BYTES / nodes)), COUNT_MAX // nodes)
        if study.workload.nodes:
            return Partitioning(policy="fixed"), per_node * nodes
        return Partitioning(policy="proportional", per_node=per_node), per_node * nodes
    count = max(FIRST_PARTITIONS_PER_NODE * nodes, buckets)
    return Partitioning(policy="dynamic", split_bytes=split_bytes), count


def _grown(
    study: Study,
    schema: Schema,
    salts: Mapping[Key, Salt],
    policy: Partitioning,
    initial: int,
    points: list[Key],
) -> Partitions:
    """At the expected size. No split parts a hash key's rows, or those of one of its buckets."""
    size, picks = study.size_bytes, len(study.data.picks)
    lumps: list[float] = []  # In bytes.
    if schema.method == "compound":
        for key, rows in Counter(
            study.keys(study.data, schema.names[: len(schema.hashed)])
        ).items():
            if rows > 1:  # A key that came once stands for those that the sample lacks.
                buckets = salts[key].buckets if key in salts else 1
                lumps += [size * rows / picks / buckets] * buckets
    loose = size - round(sum(lumps))
    count = initial
    if policy.policy == "dynamic":
        usual = policy.split_bytes * _FULLNESS
        needed = loose / usual + sum(min(lump / usual, 1) for lump in lumps)
        count = max(initial, min(ceil(round(needed, 6)), PARTITIONS_MAX))
    rows = ceil(study.data.rows * size / study.data.size_bytes)
    filled = min(count, rows, count if loose else len(lumps))
    return Partitions(
        policy=policy.policy,
        count=count,
        initial=initial,
        filled=filled,
        largest_bytes=min(ceil(max([size / filled, *lumps])), size),
        per_node=policy.per_node or None,
        split_bytes=policy.split_bytes or None,
        split_at=[list(map(plain, point)) for point in points],
    )


def _split_points(study: Study, schema: Schema) -> list[Key]:
    """Values of the first column that give each node an even range. Splits do the rest."""
    counts = Counter(study.keys(study.data, schema.names[:1]))
    points: list[Key] = []
    left, held = counts.total(), 0
    for value in sorted(counts, key=schema.prefix):
        ranges = study.nodes - len(points)
        if held and ranges > 1 and held + counts[value] / 2 > left / ranges and can_be_typed(value):
            points.append(value)
            left, held = left - held, 0
        held += counts[value]
    return points
