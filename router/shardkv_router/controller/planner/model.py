"""What the planner is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from shardkv_proto.cluster.plans import Measure
from shardkv_proto.records import Node, Partition, StorageId, Table
from shardkv_router.controller.partitions.statistics import Usage


class DiskSpace(NamedTuple):
    total: int
    used: int  # By the node's own data.
    free: int

    @property
    def reserve(self) -> int:
        """With less than this free, the disk is low."""
        return min(self.total // 10, max(self.used // 4, 1_000_000_000))


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterModel:
    nodes: Sequence[Node]  # Retired ones too, since they may still be named as replicas.
    tables: Sequence[tuple[Table, Sequence[Partition]]]
    usage: Mapping[int, Usage] = field(default_factory=dict)
    disks: Mapping[StorageId, DiskSpace] = field(default_factory=dict)
    middles: Mapping[int, bytes] = field(default_factory=dict)  # Where range partitions halve.
    long_dead: frozenset[StorageId] = frozenset()


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    by: Measure = "size"
    drain: tuple[StorageId, ...] = ()
    alter: tuple[int, int] | None = None  # Change only this table, to so many copies.
    merge: int | None = None  # Change only this partition and the next, to one.


class Move(Struct, frozen=True, array_like=True):
    source: StorageId | None  # None adds a copy.
    target: StorageId | None  # None drops one.


class Step(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What is to become of one interval. No node is both a source and a target of it."""

    table: str
    layout: int
    partition: int
    start: bytes
    end: bytes
    size: int
    before: tuple[StorageId, ...]
    moves: tuple[Move, ...]
    copies: int
    leader: StorageId
    split: bool = False  # First, a partition is made to begin at `start`.
    merge: bool = False  # Last, the partition that begins at `start` joins the one before.
    is_part: bool = False  # It ends up within a merged partition, on either side of a merge.
    is_retired: bool = False  # Its layout may go at any time, and then the step is done.

    @property
    def after(self) -> set[StorageId]:
        targets = {move.target for move in self.moves if move.target}
        return {*self.before, *targets} - {move.source for move in self.moves}
