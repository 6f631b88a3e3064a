"""What a sender and an applier say. It needs no epoch, since it is only of committed entries."""

from msgspec import Struct

from shardkv_proto.errors import InvalidRequest
from shardkv_server.core.runtime import PeerMessage


class OutboxItem(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """As of a version, the row at a position has a key in another layout, or no longer has it.

    With an `attempt` it is a *commit record* instead, which the position is the home of: that
    attempt's lock on the key resolves at `commit`. If it is `present`, its caller is waiting.
    """

    layout: int
    key: bytes
    position: bytes
    version: int
    present: bool
    row: bytes = b""  # Stored. Only on its way, and only if the layout takes whole rows.
    attempt: int = 0
    commit: int = 0


class Batch(PeerMessage, frozen=True):
    source: int
    id: int  # Random.
    items: list[OutboxItem]


class Resolve(Batch, frozen=True):
    """Of commit records. They go apart from other items, which may be waiting for their locks."""


class BatchAck(PeerMessage, frozen=True):
    target: int
    batch: int
    committed: int  # How many items, from the first. With none, it was refused or is in doubt.
    problem: str = ""  # Why it cannot be taken, unless other items make way.
    is_certain: bool = True  # Otherwise such items may be on their way, however long it has lasted.


class MayMakeWay(InvalidRequest):
    """An item meets a row which may have gone, with the news yet to come."""
