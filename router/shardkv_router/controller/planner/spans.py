"""Spans: the partitions that a table will have once the plan has split and merged it."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.records import Partition, StorageId, Table
from shardkv_router.controller.partitions.statistics import Usage
from shardkv_router.controller.planner.model import ClusterModel


class Part(NamedTuple):
    """An interval within one of today's partitions."""

    partition: Partition
    start: bytes
    end: bytes
    usage: Usage


@dataclass(slots=True, eq=False)
class Span:
    parts: list[Part]  # More than one are merged.
    usage: Usage
    replicas: list[StorageId]
    leader: StorageId
    weight: float = 0.0  # Of each copy, in whatever is being evened out.

    @classmethod
    def of(cls, parts: list[Part]) -> "Span":
        """It starts out where its largest part is, since that is the dearest to move."""
        replicas = max(parts, key=lambda part: part.usage.bytes).partition.replicas
        usage = Usage(*map(sum, zip(*(part.usage for part in parts), strict=True)))
        return cls(parts, usage, list(replicas), replicas[0])

    @property
    def layout(self) -> int:
        return self.parts[0].partition.layout

    @property
    def has_moved(self) -> bool:
        return set(self.replicas) != set(self.parts[0].partition.replicas)

    @property
    def is_upper_half(self) -> bool:
        return self.parts[0].start != self.parts[0].partition.start


def whole(partition: Partition, usage: Mapping[int, Usage]) -> Part:
    return Part(partition, partition.start, partition.end, usage.get(partition.id, Usage()))


def cut(
    cluster: ClusterModel,
    table: Table,
    partitions: Sequence[Partition],
    count: int,
    leaving: Collection[StorageId],
) -> list[Span]:
    """The table as `count` spans, or as near to that as there are boundaries to be found."""
    parts = [whole(partition, cluster.usage) for partition in partitions]
    if count < len(parts):
        return _merged([Span.of([part]) for part in parts], count, leaving)
    if count > len(parts):
        parts = _halved(cluster, table, parts, count)
    return [Span.of([part]) for part in parts]


def _halved(cluster: ClusterModel, table: Table, parts: list[Part], count: int) -> list[Part]:
    def entry(part: Part) -> tuple[int, int, bytes, Part]:
        width = _hash(part.end) - _hash(part.start) if table.schema.hashed else 0
        return -part.usage.bytes, -width, part.start, part

    # A split needs every replica, so it would hold up the very moves that replace a dead one.
    up = {node.id for node in cluster.nodes if node.state == "up"}
    largest, indivisible = sorted(map(entry, parts)), list[Part]()
    while largest and len(largest) + len(indivisible) < count:
        part = heapq.heappop(largest)[-1]
        middle = cluster.middles.get(part.partition.id, b"")
        if table.schema.hashed:
            middle = ((_hash(part.start) + _hash(part.end)) // 2).to_bytes(HASH_BYTES)
        if part.start < middle < part.end and up.issuperset(part.partition.replicas):
            half = Usage(part.usage.bytes // 2, *(rate / 2 for rate in part.usage[1:]))
            heapq.heappush(largest, entry(part._replace(end=middle, usage=half)))
            heapq.heappush(largest, entry(part._replace(start=middle, usage=half)))
        else:
            indivisible.append(part)
    return sorted([*indivisible, *(entry[-1] for entry in largest)], key=lambda part: part.start)


def _hash(boundary: bytes) -> int:
    return 1 << 8 * HASH_BYTES if boundary == END else int.from_bytes(boundary)


def _merged(spans: list[Span], count: int, leaving: Collection[StorageId]) -> list[Span]:
    """Join the smallest neighbours, and of equals those that are together already."""

    def cost(index: int) -> tuple[int, int]:
        left, right = spans[index : index + 2]
        nodes = {*left.replicas, *right.replicas}.difference(leaving)
        return left.usage.bytes + right.usage.bytes, len(nodes)

    while len(spans) > count:
        lefts: set[int] = set()
        for index in sorted(range(len(spans) - 1), key=cost):
            if len(spans) - len(lefts) > count and not {index - 1, index + 1} & lefts:
                lefts.add(index)
        spans = [
            Span.of(span.parts + spans[index + 1].parts) if index in lefts else span
            for index, span in enumerate(spans)
            if index - 1 not in lefts
        ]
    return spans
