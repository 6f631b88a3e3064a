"""What a client and a server say in a session, as MessagePack. `docs/formats.md` has the framing.

Decoding checks types and ranges. What a request means is checked by the node that answers it.
"""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from shardkv_proto.encoding.indexes import Bounds
from shardkv_proto.encoding.keys import END
from shardkv_proto.limits import BATCH_ITEMS_MAX, PARTITIONS_MAX
from shardkv_proto.operations import Count, Detail, RowChanged, Status, Version, Write
from shardkv_proto.records import StorageId
from shardkv_proto.reports.slow import Trace

Interval: TypeAlias = tuple[bytes, bytes]  # The positions [start, end) of a table.

# Lengths are checked before anything is decoded, since small items take far more room afterwards.
_BATCH = Meta(max_length=BATCH_ITEMS_MAX)
_Intervals: TypeAlias = Annotated[list[Interval], Meta(max_length=10 * PARTITIONS_MAX)]


class Hello(Struct, frozen=True):
    """The caller's first message. The metadata is what it would send with a gRPC call."""

    service: str
    metadata: dict[str, str]


class Greeting(Struct, frozen=True, omit_defaults=True):
    """The server's first message, and its last if it refuses."""

    node: StorageId = ""  # A router's is empty.
    refusal: str = ""
    is_denied: bool = False  # The refusal is of the caller's credentials or release.
    protocol: str = "1-1 0.1.0"  # The server's, with a refusal. The first release named none.


class _Body(Struct, frozen=True, array_like=True, tag=str.lower, gc=False):
    pass


class Gets(_Body, frozen=True):
    positions: Annotated[list[bytes], _BATCH]
    stale: bool = False
    at: Version = 0  # Unless it is 0, the rows as of this version. Only a primary has them.
    noted: bool = False  # For a transaction: the reply's `versions` are each key's stamp to note.


class Writes(_Body, frozen=True):
    """Writes to one position take effect in order.

    The request id is 8 bytes of big-endian milliseconds, when first sent, and 8 random bytes. With
    its ordinal it names a write, which takes effect once however often it is sent.

    `shared` writes are those of several callers. Once some have their outcomes, the node waits only
    briefly for the rest, and then answers that those are in doubt.
    """

    request_id: bytes
    writes: Annotated[list[Write], _BATCH]
    shared: bool = False
    seen: Version = 0  # The highest that the client knows of. The writes get higher ones.


class Scan(_Body, frozen=True):
    """Reads from one end of [start, end) until the limit, a page's worth or a partition's edge."""

    start: bytes
    end: bytes
    reverse: bool = False
    limit: Count = 0  # 0 for as many rows as fit a page.
    where: bytes = b""  # See `shardkv_proto.expressions`.
    fields: bytes = b""  # Likewise. Empty for all.
    count_only: bool = False
    stale: bool = False
    at: Version = 0  # As for `Gets`.
    noted: bool = False  # For a transaction: the reply's `version` is the page's stamp to note.


class Query(_Body, frozen=True):
    """Reads a local index, for the rows in some intervals, all of which the node must serve.

    The scan's `start` and `end`, and the reply's `positions` and `resume`, are keys of entries
    (`shardkv_proto.encoding.indexes`). The values are rows. In an index on elements, a row comes
    only at its first entry within `bounds`.
    """

    index: Count
    intervals: _Intervals
    scan: Scan
    bounds: Bounds | None = None


class Flush(_Body, frozen=True):
    """Answered once a global index shows every write to the intervals so far.

    Each doubted entry, named with its row's position, is first added or removed as the row has it.
    """

    index: Count
    intervals: _Intervals
    doubted: Annotated[Sequence[tuple[bytes, bytes]], _BATCH] = ()
    id: str = ""  # As in `CheckIndex`.


class CheckIndex(_Body, frozen=True):
    """Compares a page of all that a node has of a local index with its rows.

    The reply's `resume` is the next cursor, and empty at the end. `count` is the entries read.
    `positions` are of rows whose entry is missing (NOT_FOUND) or a ghost (CONDITION_FAILED).
    """

    index: Count
    cursor: bytes = b""
    repair: bool = False
    id: str = ""  # All steps of one repair share it, and so have one entry in the audit trail.


class Now(_Body, frozen=True):
    """Asks for a `version` at or above every write to the intervals that has been acknowledged."""

    intervals: _Intervals


class Changes(_Body, frozen=True):
    """A page of the changes to some intervals, in order of version and then of position.

    A *place* in that order is a version and a position, where `END` stands for the whole version.
    The page begins after one place, and the reply's `version` and `resume` are another: the page
    has every change up to it, and no other will ever commit there. A full page ends early, and may
    even be empty. So does one that a lock has held up for a second.

    Unless the page is full, it reaches `through`, and every change that had committed when it was
    asked for. If there is none, and `through` is 0, the node waits up to `wait_ms` for one.
    """

    intervals: _Intervals
    after: Version
    after_position: bytes = END
    through: Version = 0
    until: Version = 0  # Unless it is 0, the page ends with this version at the latest.
    wait_ms: Count = 0
    bytes_max: Count = 0  # 0 for as many as fit a page. The change that crosses it still goes.


class Commits(_Body, frozen=True):
    """Transactions, of any number of callers and tables. The request's `layout` is 0.

    Each is an encoded `shardkv_proto.transactions.Commit`, and has a fate of its own, which is one
    item of the reply. Once some have theirs, the node waits only briefly for the rest, and then
    answers that those are in doubt. They go on, and sending one again waits for the same outcome.
    """

    commits: Annotated[list[bytes], _BATCH]
    seen: Version = 0  # As for `Writes`.
    read_only: bool = False  # None has a request id, so a token that may only read will do.


Body: TypeAlias = Gets | Writes | Commits | Scan | Query | Flush | CheckIndex | Now | Changes


class Request(Struct, array_like=True, gc=False):
    node: StorageId  # Who should answer. Any other server relays it there, once.
    layout: Count
    body: Body
    id: int = 0  # Set by whoever sends it. The answer is the pair of this and a `Reply`.
    sent_ms: int = 0  # By the client's count of the map's clock, against which leases are held.
    renamed: int = 0  # The revision at which the table was last renamed, by the client's map.
    caller: str = ""  # A token's name or an address, which the first server sets.
    trace: Trace | None = None  # With `Gets` of no positions, the request only brings this.

    @property
    def kind(self) -> str:
        return str(self.body.__struct_config__.tag)


class Reply(Struct, frozen=True, array_like=True, gc=False):
    # Unless it is OK, the status stands for every item, `message` says why, and there are no items.
    status: int = Status.OK
    message: str = ""

    # One item for each get or write, or for each row of a scan. A value is a stored row
    # (`shardkv_proto.encoding.rows`) for a get, a scan and an update, and is empty for an absent
    # row, a put and a delete. Where an item's status is not OK, its value says why, in UTF-8.
    statuses: Sequence[int] = ()  # Gets, writes and commits.
    values: Sequence[bytes] = ()
    versions: Sequence[int] = ()  # Writes, commits and noted gets.
    positions: Sequence[bytes] = ()  # Scans.

    # Scans: what is left to read is [resume, end), or [start, resume) in reverse.
    resume: bytes = b""
    count: int = 0

    clock_ms: int = 0  # With EXPIRED: a time that the node accepts in a request id.
    details: dict[int, Detail] | None = None  # Writes and commits, by item.

    version: int = 0  # For `Now`, `Changes` and a noted scan, and with GONE and FUTURE.
    changes: Sequence[RowChanged] = ()
    examined: int = 0  # Scans and queries: the rows or entries that were read for the page.
