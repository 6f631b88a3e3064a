"""What the advisor is told, and what it answers. The answer is also `advise --json`."""

import math
import reprlib
from typing import Literal, Self, TypeAlias

from msgspec import Struct

from shardkv_proto.encoding.indexes import By, Scope
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table

Access: TypeAlias = Literal["lookup", "scan", "filter", "together"]
Clients: TypeAlias = Literal["python", "remote", "other"]
Plain: TypeAlias = str | int | float | bool

NODES_MAX = 200


class Pattern(Struct, frozen=True):
    """One way in which the application reads, or the rows that it writes in one transaction."""

    access: Access
    equal: tuple[str, ...]
    ranged: str | None = None
    descending: bool | None = None  # None leaves it to the advisor.
    weight: float = 1.0

    @classmethod
    def parse(cls, access: Access, text: str) -> Self:
        """Read `COLS[=WEIGHT]`, or for a scan `[COLS:]COL[:desc][=WEIGHT]`."""
        given = f"--{access} {reprlib.repr(text)}"
        body, _, number = text.rpartition("=") if "=" in text else (text, "", "1")
        try:
            weight = float(number)
        except ValueError:
            weight = 0
        if not 0 < weight < math.inf:
            raise InvalidRequest(f"{given}: a weight is a number above 0, as in id=10")
        ranged = descending = None
        if access == "scan":
            parts = [part.strip() for part in body.split(":")]
            if len(parts) > 1 and parts[-1] in ("asc", "desc"):
                descending = parts.pop() == "desc"
            if len(parts) > 2 or not parts[-1]:
                raise InvalidRequest(f"{given}: write COLS:COL, as in user:at or user:at:desc")
            body, ranged = ["", *parts][-2:]
        equal = tuple(name.strip() for name in body.split(",")) if body or not ranged else ()
        pattern = cls(access, equal, ranged, descending, weight)
        if "" in equal or len(set(pattern.names)) < len(pattern.names):
            raise InvalidRequest(f"{given}: name each column once, with commas between")
        return pattern

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.equal, self.ranged) if self.ranged else self.equal

    def __str__(self) -> str:
        names = [",".join(self.equal), self.ranged, "desc" if self.descending else ""]
        return f"{self.access} {':'.join(filter(None, names))}"


class Workload(Struct, frozen=True, kw_only=True):
    table: str
    patterns: tuple[Pattern, ...] = ()
    unique: tuple[tuple[str, ...], ...] = ()
    changing: tuple[str, ...] | None = None  # The fields that updates change. None if not said.
    nodes: int | None = None
    expected_bytes: int | None = None
    rate_per_s: float | None = None
    clients: Clients = "python"

    @property
    def reads(self) -> list[Pattern]:
        """The most common first."""
        reads = (pattern for pattern in self.patterns if pattern.access != "together")
        return sorted(reads, key=lambda pattern: -pattern.weight)

    @property
    def transactions(self) -> list[Pattern]:
        return [pattern for pattern in self.patterns if pattern.access == "together"]

    @property
    def indexable(self) -> list[str]:
        """The names that an index may be made of."""
        return [name for names in (*(p.names for p in self.reads), *self.unique) for name in names]


class History(Struct, frozen=True):
    """What a table's change feed showed."""

    updates: int = 0
    changed: frozenset[str] = frozenset()


class LiveTable(Struct, frozen=True, kw_only=True):
    record: Table
    nodes: int  # In its cluster.
    starts: list[bytes]  # Of its partitions, in order.
    primaries: list[int]  # A number for the node that leads each.
    history: History


class Heavy(Struct, frozen=True):
    value: Plain
    share: float


class ColumnProfile(Struct, frozen=True, kw_only=True):
    name: str
    type: str  # A type of an index, or "mixed", "nested" or "empty".
    distinct: int | None = None
    missing: int = 0  # Rows where it is absent, null or empty.
    heaviest: list[Heavy] = []
    monotonicity: float = 0.0  # Rank correlation with arrival order.
    monotonic: bool = False
    width: int = 0  # The most that it adds to a key, in bytes.
    unfit: str = ""  # Why it cannot be in a key.


class IndexAdvice(Struct, frozen=True, kw_only=True):
    name: str
    on: list[str]
    descending: list[str] = []  # Those of `on` that are.
    scope: Scope
    by: By | None = None
    unique: bool = False
    exists: bool = False
    reason: str = ""


class Salt(Struct, frozen=True):
    key: list[Plain]
    buckets: int
    share: float  # Of the writes or of the data, whichever is more.
    exists: bool = False


class Partitions(Struct, frozen=True, kw_only=True):
    policy: Literal["dynamic", "fixed", "proportional"]
    count: int  # At the expected size.
    initial: int  # As the table is made, or as it is now.
    filled: int  # Of `count`, the most that can hold rows.
    largest_bytes: int  # At the expected size.
    per_node: int | None = None
    split_bytes: int | None = None
    split_at: list[list[Plain]] = []


class Reach(Struct, frozen=True):
    pattern: str
    through: Literal["key", "key prefixes", "global index", "local index"]
    partitions: float  # Of the table's initial ones, for one request, on average.
    index: str | None = None
    reverse: bool = False  # The order asked for is the opposite of the stored one.


class Transaction(Struct, frozen=True):
    together: list[str]
    crossing_share: float  # Those that write to more than one partition.


class CandidateKey(Struct, frozen=True, kw_only=True):
    """A design, and how the sample fared in it. Shares are those of the nodes as primaries."""

    label: str
    method: Literal["hash", "range", "compound"]
    hash: list[str]
    sort: list[str]
    range: list[str]
    salt: list[Salt]
    indexes: list[IndexAdvice]
    partitions: Partitions
    unique: bool
    overwritten: int  # Rows.
    data_share: float  # The busiest node's.
    write_share: float  # The busiest node's in each window of time, on average.
    node_shares: list[float]  # Of the data.
    partition_shares: list[float]  # Of the data, in the partitions' order.
    windows: list[list[float]]  # Each node's share of the writes in each.
    reach: list[Reach]
    transactions: list[Transaction]
    rises: bool  # Each new key sorts after the last, or before it.
    current: bool  # A live table has this key now.
    unproven: bool  # It adds a field to a live key, and nobody has said that it never changes.
    cost: float  # Lower is better.


class DesignDecision(Struct, frozen=True):
    topic: str
    choice: str
    reason: str


class Recommendation(Struct, frozen=True, kw_only=True):
    summary: list[str]
    shard: bool  # False if one machine is enough.
    method: Literal["hash", "range", "compound"]
    hash: list[str]
    sort: list[str]
    range: list[str]
    salt: list[Salt]
    partitions: Partitions
    route: Literal["direct", "router", "any"]
    indexes: list[IndexAdvice]
    decisions: list[DesignDecision]
    commands: list[str]


class Advice(Struct, frozen=True, kw_only=True):
    table: str
    rows: int
    size_bytes: int
    nodes: int
    recommendation: Recommendation
    candidates: list[CandidateKey]  # The recommended one is first.
    columns: list[ColumnProfile]
    warnings: list[str]
