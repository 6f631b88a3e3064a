"""What replicas say to each other. Any message may be lost, late, repeated or out of order."""

from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.inquiries import CopyState
from shardkv_server.core.features.global_index.watermarks import Steps
from shardkv_server.core.partition.outbox.messages import AnyIndexMessage
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.store import Item
from shardkv_server.core.storage.tallies import Tally

Sums: TypeAlias = tuple[Tally, Tally]  # Of a copy's rows, and of its notes.


class _Message(Struct, frozen=True, array_like=True, tag=True, gc=False):
    partition: int
    epoch: int


class Prepare(_Message, frozen=True):
    """From a primary that has yet to begin: how far is your log?"""

    last: tuple[int, int]  # Its own last epoch and index.
    after_index: int  # Entries are wanted from here on, of a log that is further.


class Promise(_Message, frozen=True):
    is_whole: bool
    commit: int
    commit_epoch: int
    last: tuple[int, int]
    after_index: int
    after_epoch: int
    entries: list[Entry]


class Append(_Message, frozen=True):
    """From the primary: entries that follow one the backup should hold. It asks for a lease too."""

    after_index: int
    after_epoch: int
    after_checksum: int
    entries: list[Entry]
    commit: int
    oldest: bool  # The primary retains nothing earlier.
    asked_at: float  # On the primary's clock.


class Ack(_Message, frozen=True):
    synced: int  # The backup's log is the primary's through this index, and is on disk.
    checksum: int  # Of that entry.
    resend_after: int | None  # An append did not fit its log.
    granted_for: float  # The latest `asked_at` that it has seen.
    copy: int
    state: CopyState
    record_version: int
    commit: int
    commit_epoch: int


class Hello(_Message, frozen=True):
    """From a backup that has heard nothing, or has no whole copy: send an append."""


class Release(_Message, frozen=True):
    """From a primary that has stopped serving for good: its leases need not be waited out."""


class Fetch(_Message, frozen=True):
    """From a backup: the next page of committed state."""

    copy: int
    commit: int
    cursor: bytes
    bytes_max: int


class Chunk(_Message, frozen=True):
    """The answer to a fetch: the store keys [cursor, rest) as of one commit index."""

    fetch: Fetch
    rest: bytes
    commit: int
    last_index: int
    version: int
    results_floor_ms: int
    items: list[Item]
    sums: Sums | None  # Of the whole copy, once it knows them.
    notes: list[Item]
    watermarks: Steps  # With the notes of a global index: what stands for its dropped tombstones.


class AskDigest(_Message, frozen=True):
    commit: int


class Digest(_Message, frozen=True):
    commit: int
    copy: int
    sums: Sums


class Overrule(_Message, frozen=True):
    """From the primary: this copy's digest is wrong."""

    copy: int


ReplicaMessage: TypeAlias = (
    Prepare
    | Promise
    | Append
    | Ack
    | Hello
    | Release
    | Fetch
    | Chunk
    | AskDigest
    | Digest
    | Overrule
)
Message: TypeAlias = ReplicaMessage | AnyIndexMessage
