"""The records that describe a cluster.

The metadata store keeps each as JSON under its key. The map stream carries the same bytes, and
nodes keep a copy. Only the controller writes them.
"""

from typing import Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct, field

from shardkv_proto.access import Limit, Role
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.salts import Salt
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.versions import time_of
from shardkv_proto.errors import UnknownFormat
from shardkv_proto.limits import HISTORY_MS_DEFAULT

FORMAT = 2  # It only adds fields to format 1, so both are read alike. Hence each `name=`.
TERMS_MAX = 256

# The random id that a node keeps with its data. A name outlives a disk; this does not.
StorageId: TypeAlias = str

NodeState: TypeAlias = Literal[
    "up",
    "stopping",  # Handing its primaries over before it exits.
    "faulty",  # Running, but unable to write to its disk.
    "down",
    "retired",  # Drained, or replaced by an empty disk. It never returns.
]


class _Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Router(_Record, frozen=True):
    address: str
    peer_address: str
    version: str
    controller: bool = False
    dashboard: str = ""  # A URL, if it serves one.
    dynamodb: str = ""  # Likewise.


class Steps(_Record, frozen=True):
    """What is added to steady time, as `shardkv_proto.cluster.clock` explains."""

    time_ms: int = 0
    request_ms: int = 0  # It only rises, past ids that nodes hold from a clock that was ahead.


class Cluster(_Record, frozen=True):
    id: str
    metadata: str  # Which store keeps these records, in words for an operator.
    default_replicas: int
    routers: tuple[Router, ...] = ()
    # The latest controllers, oldest first: the revision that each found, and a random name for it.
    terms: tuple[tuple[int, str], ...] = ()
    steps: Steps = Steps()
    version_floor: int = 0  # New tables start above this, and so above all that were dropped.

    def with_term(self, revision: int, name: str) -> "Cluster":
        if self.terms and self.terms[-1][1] == name:
            return self
        return msgspec.structs.replace(self, terms=(*self.terms, (revision, name))[-TERMS_MAX:])

    def continues(self, earlier: "Cluster", revision: int) -> bool:
        """Whether its history passes through the record that `revision` had.

        An old copy of the metadata counts up to the same revisions again, but under other terms.
        """
        begun = [term for term in self.terms if term[0] < revision]
        return not begun or begun[-1] in earlier.terms[-1:]


class Node(_Record, frozen=True):
    id: StorageId
    name: str
    zone: str
    address: str
    peer_address: str
    version: str
    state: NodeState = "up"
    fault: str = ""
    host: str = ""  # The machine that it runs on. Empty until it has said.
    incarnation: int = 0  # Random, and new at each start.
    synced: tuple[int, int] = (0, 0)  # How far its directory is known to have got. It never falls.
    unscrubbed: bool = False  # It has yet to walk all of its data since it started.
    drained: bool = False  # It was retired only after all its copies had been made elsewhere.
    slow: bool = False  # The others go on without it where they can.
    low_disk: bool = False  # History gives way in all its partitions.
    low_disk_lately: bool = False  # It did, and soon may again.
    nearly_low_disk: bool = False  # It takes no more of a clone or a restore.

    def differs_from(self, other: "Node | None") -> bool:
        """In more than `synced`, which moves all the time and calls for nothing."""
        return other is None or msgspec.structs.replace(other, synced=self.synced) != self

    @property
    def is_running(self) -> bool:
        """It may answer a question, even if it is stopping or its disk has failed."""
        return self.state not in ("down", "retired")

    @property
    def is_serving(self) -> bool:
        """It may answer a read or a write."""
        return self.state in ("up", "stopping")


class Partitioning(_Record, frozen=True):
    """The policy for where a table's boundaries lie."""

    policy: Literal["dynamic", "fixed", "proportional"]
    split_bytes: int = 0  # Dynamic.
    per_node: int = 0  # Proportional.


class Rekeying(_Record, frozen=True):
    """What a table's primaries are to do for the shadow table that will replace it."""

    layout: int
    rate: int  # Bytes a second for the backfill of each partition; 0 pauses it.
    seal: int = 0  # Unless it is 0, the table serves nothing. No number is used twice.


class Cutover(_Record, frozen=True):
    """What a table keeps of the writes to its earlier layouts. Times are those of request ids."""

    version: int = 0  # The last ceiling there. This layout answers for the times after it.
    until_ms: int = 0  # A write from before then may have taken effect there.
    primaries: tuple[StorageId, ...] = field(default=(), name="witnesses")  # They know if it did,
    since_ms: int = 0  # unless it is from before this.


class Retirement(_Record, frozen=True):
    """Of a layout that a salt or rekey has replaced. It is sealed for good, and stays to answer for
    the times above its own `cutover.version`, through `ceiling`.
    """

    ceiling: int  # The highest of its partitions' ceilings. It holds for them all.
    steady_ms: int = 0  # When. It is 0 until a controller knows the time.


class Renaming(_Record, frozen=True):
    revision: int = 0  # A client whose map is older may mean another table, and is refused.
    token: str = ""  # Of the command.


class Rules(_Record, frozen=True):
    """What primaries hold a table's new rows to, beyond the limits of every row."""

    item_bytes_max: int = 0  # By `shardkv_proto.encoding.sizes`.
    empty_keys: bool = True  # Or no column of the key or of an index may be null or empty.


class Table(_Record, frozen=True):
    id: int
    name: str
    schema: Schema
    replicas: int
    partitioning: Partitioning
    layout: int  # Names the space of positions that the rows are kept in. Never reused.
    token: str = ""  # Of the command that made it, so that a retry knows its own work.
    indexes: tuple[Index, ...] = ()
    index_of: int = 0  # The owner's id, if it is a global index, shadow table or retired layout.
    unique: bool = False  # It holds the entries of a unique index.
    ttl_ms: int = 0  # For rows that are written without one. 0 is for ever.
    ttl_field: str = ""  # A row that has seconds since 1970 in this field expires then.
    ttl_reset: bool = False  # The backfill is to give the stored rows `ttl_ms` too.
    first_ttl_ms: int | None = None  # What `ttl_ms` was at first, once it has been changed.
    ttl_change: int = 0  # The id of the latest change to when rows expire,
    ttl_change_ended: int = 0  # and of the latest whose backfill has reached them all.
    restoring: bool = False  # It is being filled from a backup or a snapshot, and serves nobody.
    hold: str = ""  # An unfinished clone is dropped when the hold with this digest ends.
    counters: bool = False  # Its rows take only adds and deletes.
    salts: tuple[Salt, ...] = ()
    rekeying: Rekeying | None = field(default=None, name="heir")
    is_shadow: bool = field(default=False, name="is_heir")
    cutover: Cutover = field(default=Cutover(), name="legacy")
    history_ms: int = HISTORY_MS_DEFAULT
    created: int = 0  # A version. Its history begins there.
    retired_layouts: tuple[int, ...] = ()  # Oldest first. Each has a hidden table, with its key.
    retired: Retirement | None = None  # If it is such a hidden table.
    renamed: Renaming = Renaming()  # The last time.
    dropping: bool = False  # It serves nobody, and goes once its commit records are delivered.
    rules: Rules | None = None
    protected: bool = False  # It cannot be dropped.
    tags: dict[str, str] = {}  # Its users' own.
    settings: dict[str, str] = {}  # What an API keeps about it, such as DynamoDB's billing mode.

    @property
    def is_index(self) -> bool:
        return bool(self.index_of) and not self.is_shadow and not self.retired

    @property
    def is_changing_ttl(self) -> bool:
        return self.ttl_change != self.ttl_change_ended and not (self.index_of or self.restoring)

    @property
    def live_indexes(self) -> list[Index]:
        """Those that writes must keep up."""
        return [index for index in self.indexes if index.state != "failed"]


class Parent(_Record, frozen=True):
    """A sealed partition that another was made from, and the last entry of its log."""

    id: int
    index: int
    epoch: int
    trusted: bool = False  # It was lost instead: its one founder keeps whatever it has of it.


class Partition(_Record, frozen=True, kw_only=True):
    """The positions [start, end) of a layout, and who keeps them."""

    id: int
    layout: int
    start: bytes = b""
    end: bytes = END

    version: int  # Rises with every change to this record.
    epoch: int  # Rises with every appointment of a primary, from 1.
    primary: StorageId
    copies: int  # The replication factor. `replicas` is longer during a move.
    replicas: tuple[StorageId, ...]  # The first is the preferred primary.
    in_sync: tuple[StorageId, ...]

    # The replicas that may make their copy without copying: empty for a new table, or from their
    # copies of the parents. Whoever leaves `replicas` leaves this too, and for good.
    founders: tuple[StorageId, ...] = ()
    parents: tuple[Parent, ...] = ()

    sealed: bool = False  # About to be split or merged, and serving nothing.
    copy_rates: dict[StorageId, int] = {}  # Bytes a second that a node's learners share; 0 pauses.
    mergeable: bool = False  # The controller chose its start, and so may merge it away again.
    version_floor: int = 0  # New versions lie above this, and no earlier time is answered.

    @property
    def quorum(self) -> int:
        """The size that `in_sync` never falls below. A recovered one must first grow to it."""
        return self.copies // 2 + 1


class Token(_Record, frozen=True):
    """Routers and nodes hold these with the map. Clients are never sent them."""

    id: str
    name: str
    role: Role
    digest: str
    seed: bool = False  # From a router's files, which would bring it back if it were forgotten.
    revoked_at: int = 0  # A revision.
    tables: tuple[str, ...] = ()  # The patterns of its limit. With none, it has every table.
    expires_ms: int = 0  # By cluster time. 0 is never.

    @property
    def limit(self) -> Limit | None:
        return Limit(self.name, self.tables) if self.tables else None

    @property
    def expiry_text(self) -> str:
        return f"{time_of(1000 * self.expires_ms):%Y-%m-%d %H:%M:%S} UTC"

    def covers(self, table: str) -> bool:
        return (limit := self.limit) is None or limit.covers(table)

    def manages(self, patterns: tuple[str, ...]) -> bool:
        """Whether, as an admin, it has a say over a token with this limit."""
        return (limit := self.limit) is None or limit.includes(patterns)

    def has_expired(self, now_ms: int) -> bool:
        return 0 < self.expires_ms <= now_ms


class Hold(_Record, frozen=True):
    """Keeps some tables readable as of a version, however short their history is.

    The controller deletes it once its client stops renewing it. Clients are never sent holds.
    """

    id: str
    tables: tuple[int, ...]  # Empty for all.
    version: int
    lease_s: float

    def covers(self, table: Table) -> bool:
        return not self.tables or (table.index_of or table.id) in self.tables


_T = TypeVar("_T")
Record: TypeAlias = Cluster | Node | Table | Partition | Token | Hold

CLUSTER_KEY = "cluster"
_TYPES: dict[str, type[Record]] = {
    CLUSTER_KEY: Cluster,
    "node": Node,
    "table": Table,
    "partition": Partition,
    "token": Token,
    "hold": Hold,
}


class _Envelope(Struct):
    format: int
    record: msgspec.Raw


def key_of(record: Record) -> str:
    if isinstance(record, Cluster):
        return CLUSTER_KEY
    return f"{type(record).__name__.lower()}-{record.id}"


def is_map_key(key: str) -> bool:
    """Whether a record belongs to the map. The controller keeps others for itself."""
    return key.partition("-")[0] in _TYPES


def is_for_clients(key: str) -> bool:
    return not key.startswith(("token-", "hold-"))


def encode_record(record: Struct) -> bytes:
    return msgspec.json.encode({"format": FORMAT, "record": record})


def open_record(key: str, data: bytes, type: type[_T]) -> _T:
    """Decode a record of the store, once its format version is known to be ours."""
    envelope = msgspec.json.decode(data, type=_Envelope)
    if not 1 <= envelope.format <= FORMAT:
        raise UnknownFormat(f"metadata record {key!r}", envelope.format, FORMAT)
    return msgspec.json.decode(envelope.record, type=type)


def decode_record(key: str, data: bytes) -> Record:
    return open_record(key, data, _TYPES[key.partition("-")[0]])
