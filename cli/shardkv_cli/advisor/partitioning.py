"""How many partitions a design gets, and the layout that the controller would give it."""

from collections import Counter
from math import ceil
from typing import Any

from shardkv_cli.advisor.model import Partitions
from shardkv_cli.advisor.study import COPIES, Study
from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import plain
from shardkv_proto.records import Node
from shardkv_router.controller.catalog.tables import (
    FIRST_PARTITIONS_PER_NODE,
    SPLIT_BYTES_DEFAULT,
    design,
)

PER_NODE = 8
FIXED_BYTES = 8 * 10**9  # What a partition that never splits should grow to: minutes to move.
COUNT_MAX = 2_000  # A fifth of what a cluster can have.
_OWN_RANGES_PER_NODE = 16


def lay_out(study: Study, schema: Schema, *, skewed: bool) -> tuple[Partitions, Layout]:
    points = [] if schema.hashed else _split_points(study, schema)
    partitions = _policy(study, schema, points, skewed)
    command = CreateTable(
        study.workload.table,
        schema,
        token="-",
        partitions=partitions.count if partitions.policy == "fixed" else None,
        partitions_per_node=partitions.per_node,
        split_bytes=partitions.split_bytes,
        split_at=tuple(map(schema.prefix, points)),
    )
    nodes = [Node(str(n), str(n), "", "", "", "") for n in range(study.nodes)]
    blueprint = design(command, ClusterMap(), nodes, min(COPIES, study.nodes), first_id=1)
    return partitions, Layout(blueprint.table, blueprint.partitions)


def _policy(
    study: Study, schema: Schema, points: list[tuple[Any, ...]], skewed: bool
) -> Partitions:
    nodes, size = study.nodes, study.size_bytes
    if (
        schema.hashed
        and not skewed
        and study.workload.expected_bytes
        and not study.fits_one_machine
    ):
        per_node = min(max(PER_NODE, ceil(size / FIXED_BYTES / nodes)), COUNT_MAX // nodes)
        count = per_node * nodes
        if study.workload.nodes:
            return Partitions(policy="fixed", count=count, initial=count)
        return Partitions(policy="proportional", count=count, initial=count, per_node=per_node)
    initial = FIRST_PARTITIONS_PER_NODE * nodes if schema.hashed else len(points) + 1
    split_bytes = SPLIT_BYTES_DEFAULT
    while size / split_bytes > COUNT_MAX * 0.7:
        split_bytes *= 2
    return Partitions(
        policy="dynamic",
        count=max(initial, ceil(size / split_bytes / 0.7)),  # Between splits they are 70% full.
        initial=initial,
        split_bytes=split_bytes,
        split_at=[list(map(plain, point)) for point in points],
    )


def _split_points(study: Study, schema: Schema) -> list[tuple[Any, ...]]:
    """Values of the first column that cut the sample evenly. A few values get a range each."""
    counts = Counter(study.keys(study.data, schema.names[:1]))
    values = sorted(counts, key=schema.prefix)
    if study.nodes == 1:
        return []
    if len(values) <= min(_OWN_RANGES_PER_NODE * study.nodes, COUNT_MAX):
        return values[1:]
    step = counts.total() / (FIRST_PARTITIONS_PER_NODE * study.nodes)
    points: list[tuple[Any, ...]] = []
    before = 0
    for value in values:
        if before >= step * (len(points) + 1):
            points.append(value)
        before += counts[value]
    return points
