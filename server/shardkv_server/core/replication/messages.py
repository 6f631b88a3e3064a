"""What replicas say to each other. Any message may be lost, late, repeated or out of order."""

from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.inquiries import CopyState
from shardkv_server.core.indexes.messages import AnyIndexMessage
from shardkv_server.core.indexes.watermarks import Steps
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.store import Item


class _Message(Struct, frozen=True, array_like=True, tag=True, gc=False):
    partition: int
    epoch: int


class Append(_Message, frozen=True):
    """From the primary: entries that follow one the backup should hold. It asks for a lease too."""

    after_index: int
    after_epoch: int
    entries: list[Entry]
    commit: int
    oldest: bool  # The primary retains nothing earlier.
    asked_at: float  # On the primary's clock.


class Ack(_Message, frozen=True):
    synced: int  # The backup's log is the primary's through this index, and is on disk.
    resend_after: int | None  # An append did not fit its log.
    granted_for: float  # The latest `asked_at` that it has seen.
    copy: int
    state: CopyState
    record_version: int


class Hello(_Message, frozen=True):
    """From a backup that has heard nothing, or has no whole copy: send an append."""


class Release(_Message, frozen=True):
    """From a primary that has stopped serving for good: its leases need not be waited out."""


class Fetch(_Message, frozen=True):
    """From a backup: the next page of committed state, or only its digest."""

    copy: int
    commit: int
    cursor: bytes
    bytes_max: int
    digest_only: bool


class Chunk(_Message, frozen=True):
    """The answer to a fetch: the store keys [cursor, rest) as of one commit index."""

    fetch: Fetch
    rest: bytes
    commit: int
    last_index: int
    version: int
    results_floor_ms: int
    items: list[Item]
    digest: bytes
    notes: list[Item]
    watermarks: Steps  # With the notes of a global index: what stands for its dropped tombstones.


ReplicaMessage: TypeAlias = Append | Ack | Hello | Release | Fetch | Chunk
Message: TypeAlias = ReplicaMessage | AnyIndexMessage
