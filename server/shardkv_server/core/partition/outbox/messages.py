"""What a table's partitions and a global index's say to each other. Any of it may be lost, late,
repeated or out of order. None of it needs an epoch, since it speaks only of committed entries.
"""

from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.operations import Outcome


class Update(Struct, frozen=True, array_like=True, gc=False):
    """As of a version, a row has an entry in an index, or no longer has it.

    For an heir, `index` is its layout, and `entry` the row's place there.
    """

    index: int
    entry: bytes
    position: bytes
    version: int
    present: bool
    row: bytes = b""  # Stored, and only on its way to an heir.


class IndexMessage(Struct, frozen=True, array_like=True, tag=True, gc=False):
    partition: int  # That it is for.


class Deliver(IndexMessage, frozen=True):
    source: int
    parcel: int  # Random.
    updates: list[Update]


class Receipt(IndexMessage, frozen=True):
    target: int
    parcel: int
    committed: int  # How many updates, from the first. With none, it was refused or is in doubt.
    problem: str = ""  # Why an heir can never take it.


class AskWatermark(IndexMessage, frozen=True):
    index: int


class Watermark(IndexMessage, frozen=True):
    """For the node that asked. `partition` is the one that it asked."""

    index: int
    start: bytes
    end: bytes
    version: int


class AskOutcomes(IndexMessage, frozen=True):
    """For a witness of a switch, and for no partition."""

    hearing: int  # Random.
    request_id: bytes


class Outcomes(IndexMessage, frozen=True):
    hearing: int
    known: dict[int, Outcome] | None  # By ordinal. None if the witness may have forgotten some.


AnyIndexMessage: TypeAlias = Deliver | Receipt | AskWatermark | Watermark | AskOutcomes | Outcomes
