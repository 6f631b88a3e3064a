"""What the replicas of a partition say to each other."""

from typing import TypeAlias

from shardkv_proto.reports.queries import CopyState
from shardkv_server.core.runtime import PeerMessage
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.tallies import Tally

Sums: TypeAlias = tuple[Tally, ...]  # Of a copy's digested sections.


class _Message(PeerMessage, frozen=True):
    epoch: int


class Prepare(_Message, frozen=True):
    """From a primary that has yet to begin: how far is your log?"""

    last: tuple[int, int]  # Its own last epoch and index.
    after_index: int  # Entries are wanted from here on, of a log that is further.


class Promise(_Message, frozen=True):
    is_complete: bool
    commit: int
    commit_epoch: int
    last: tuple[int, int]
    after_index: int
    after_epoch: int
    entries: list[Entry]


class Append(_Message, frozen=True):
    """From the primary: entries after one that the follower should hold, asking for a lease."""

    after_index: int
    after_epoch: int
    after_checksum: int
    entries: list[Entry]
    commit: int
    oldest: bool  # The primary retains nothing earlier.
    asked_at: float  # On the primary's clock.


class Ack(_Message, frozen=True):
    synced: int  # The follower's log is the primary's through this index, and is on disk.
    checksum: int  # Of that entry.
    resend_after: int | None  # An append did not fit its log.
    granted_for: float  # The latest `asked_at` that it has seen.
    copy: int
    state: CopyState
    record_version: int
    commit: int
    commit_epoch: int


class Hello(_Message, frozen=True):
    """From a follower that has heard nothing, or has no complete copy: send an append."""


class Release(_Message, frozen=True):
    """From a primary that has stopped serving for good: its leases need not be waited out."""


class Fetch(_Message, frozen=True):
    """From a follower: the next page of committed state."""

    copy: int
    commit: int
    cursor: bytes | None  # None goes on from the last page that it was sent.
    bytes_max: int


class Chunk(_Message, frozen=True):
    """The answer to a fetch: the store keys [start, rest) as of one commit index."""

    copy: int
    start: bytes
    rest: bytes
    commit: int
    last_index: int
    version: int
    ceiling: int
    page: bytes  # The state machine's.
    size_bytes: int  # Of its values, by which the copy is throttled.
    sums: Sums | None  # Of all of the copy, once it knows them.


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
