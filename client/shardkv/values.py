"""What calls take and return, in the blocking and the asyncio client alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypedDict

from typing_extensions import TypeVar

from shardkv.expressions import Changes, Field, Where
from shardkv.internal.history.instants import At
from shardkv_proto.access import Role
from shardkv_proto.encoding.expiry import Expiry, Ttl
from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.encoding.rows import decode_stored

Route: TypeAlias = Literal["direct", "router", "any"]
OnDuplicate: TypeAlias = Literal["refuse", "last"]

BACKUP_RATE_DEFAULT = 32_000_000  # Bytes a second.

# A value for each key column, or for the leading ones. A single value needs no tuple.
Key: TypeAlias = KeyValue | tuple[KeyValue, ...] | list[Any]


_EPOCH = datetime.fromtimestamp(0, UTC)


class Row(dict[str, Any]):
    """A row's fields, and the version that they were read at."""

    __slots__ = ("expiry_ms", "version")
    version: int
    expiry_ms: int  # Since 1970, or 0 for never.

    @property
    def expires_at(self) -> datetime | None:
        return _EPOCH + timedelta(milliseconds=self.expiry_ms) if self.expiry_ms else None


R = TypeVar("R", default=Row)  # What a table's rows are: `Row`, or the caller's model.


def row_of(stored: bytes) -> Row:
    version, expiry_ms, fields = decode_stored(stored)
    row = Row(fields)
    row.version, row.expiry_ms = version, expiry_ms
    return row


@dataclass(frozen=True, slots=True)
class Page(Generic[R]):
    rows: list[R]
    cursor: str | None  # Gives the next page. None if there is none.


@dataclass(frozen=True, slots=True)
class Explanation:
    """How many partitions, on how many nodes, a scan would read if it ran to its end."""

    partitions: int
    nodes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class NewToken:
    """It has either a `token` or an access key. Neither can be shown again."""

    name: str
    role: Role
    tables: tuple[str, ...]  # Empty for all.
    expires: datetime | None
    token: str | None = field(repr=False)
    aws_access_key_id: str | None
    aws_secret_access_key: str | None = field(repr=False)


class DeleteOptions(TypedDict, total=False):
    where: Where | None  # The write takes effect only if the row, as it is then, meets this.
    if_version: int | None


class CheckOptions(DeleteOptions, total=False):
    if_absent: bool


class PutOptions(CheckOptions, total=False):
    ttl: Expiry | None


class UpdateOptions(DeleteOptions, total=False):
    """Each change reads the row as it was before the update."""

    set: Changes | None
    add: Changes | None  # A number to a number, or elements to a set.
    remove: Field | Iterable[Field] | None
    append: Changes | None  # Items to a list.
    discard: Changes | None  # Elements from a set.
    default: Changes | None  # Set where it is missing.
    upsert: bool
    ttl: Expiry | None


class RangeOptions(TypedDict, total=False):
    prefix: Key | None  # Fixes the leading key columns.

    # Bounds on the next column, by value, whichever way it is sorted.
    gt: KeyValue | None
    gte: KeyValue | None
    lt: KeyValue | None
    lte: KeyValue | None
    starts_with: str | bytes | None

    where: Where | None


class ScanOptions(RangeOptions, total=False):
    fields: Iterable[Field] | None  # Return only these.
    reverse: bool
    limit: int | None
    cursor: str | None
    after: Mapping[str, Any] | None  # In place of a cursor: go on after a row with these fields.
    segment: tuple[int, int] | None  # Only this part, from 0, of so many.
    stale: bool  # Any in-sync copy may answer.
    at: At | None  # A snapshot, a time, so long ago, or a version.


class QueryOptions(ScanOptions, total=False):
    """`prefix` and the bounds are of the index's columns. A later column's value may be None."""

    within: Key | None  # For a local index: only the rows of this hash key.
    wait: bool  # Let an asynchronous index catch up first.


# A row that lacks its entry, an entry that no row has, or a row that shares a unique value.
FaultKind: TypeAlias = Literal["missing", "ghost", "duplicate"]


@dataclass(frozen=True, slots=True)
class IndexFault:
    kind: FaultKind
    key: tuple[KeyValue, ...]  # Of the row.
    node: str | None  # Where a local index has it.


@dataclass(frozen=True, slots=True)
class IndexVerification:
    ok: bool
    entries: int
    missing: int
    ghosts: int
    duplicates: int
    repaired: int
    faults: list[IndexFault]  # The first thousand.
    unchecked: list[str]  # Nodes that are down, and hold part of a local index.


class LayoutOptions(TypedDict, total=False):
    # The key, as "name:type[:desc],...": `hash`, `range`, or `hash` with `sort`.
    hash: str | Iterable[str] | None
    sort: str | Iterable[str] | None
    range: str | Iterable[str] | None

    partitions: int | None  # A fixed count.
    partitions_per_node: int | None  # A count that follows the number of nodes.
    split_size: int | None  # In bytes, for a count that follows the data.
    split_at: Iterable[Key] | None  # Keys or key prefixes at which partitions begin.


class TableOptions(LayoutOptions, total=False):
    counters: str | Iterable[str] | None  # In place of a key: that of rows that take only adds.
    replicas: int | None
    ttl: Ttl | None  # For rows that are written without one.
    history: Ttl | None  # How far back it can be read.


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...
