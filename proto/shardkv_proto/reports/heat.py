"""Where the traffic goes: what nodes sample, and the hot spots that a router finds in it."""

from typing import Literal, TypeAlias

from msgspec import Struct

# An "add" is an update that only adds to numbers.
Operation: TypeAlias = Literal["get", "scan", "stale get", "stale scan", "write", "add"]
WRITES: frozenset[Operation] = frozenset({"write", "add"})
STALE: frozenset[Operation] = frozenset({"stale get", "stale scan"})

Trouble: TypeAlias = Literal["rising key", "hash key", "read row", "written row", "node"]
Measure: TypeAlias = Literal["reads", "writes", "requests", "bytes"]


class Touch(Struct, frozen=True, array_like=True):
    """One sampled read or write of a row. A page of a scan counts once, at its first row."""

    layout: int
    position: bytes
    operation: Operation
    weight: float  # How many it stands for.
    age_s: float


class Bulk(Struct, frozen=True):
    """The largest hash key of a partition, as far as the partition has been read."""

    position: bytes  # Of one of its rows.
    bytes: int


class HotSpot(Struct, frozen=True, kw_only=True):
    kind: Trouble
    table: str  # For a node, the table that gives it the most work.
    key: list[str | int | float]  # A row's key or its leading values, as JSON. Empty for a node.
    key_text: str  # The same for people. A reader of JSON may round a long number.
    node: str  # The one that bears most of it.
    nodes: dict[str, float]  # The part of it that each bears, by name.
    share: float
    of: Measure  # Of the table, or for a node, of all that no other hot spot accounts for.
    per_s: float
    advice: str  # Whole sentences, and then the command, if there is one.
    command: str  # For a shell.


class NodeHeat(Struct, frozen=True):
    name: str
    reads_per_s: float
    writes_per_s: float


class Heat(Struct, frozen=True):
    spots: list[HotSpot]  # Hottest first, and by name if alike. Even or idle traffic has none.
    nodes: list[NodeHeat]
    silent: list[str]  # Nodes that did not answer, and whose traffic is missing.
