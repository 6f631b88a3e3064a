"""What a home and a participant say. Commit records travel as the outbox's `Resolve`."""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.operations import Outcome, Write
from shardkv_proto.transactions import Noted
from shardkv_server.core.runtime import PeerMessage

# A unique index, an entry, a row's position, and whether the row gets the entry or loses it.
UniqueChange: TypeAlias = tuple[int, bytes, bytes, bool]


class Cost(Struct, frozen=True, array_like=True, gc=False):
    """What some writes come to. The limits are on a whole transaction, since all of its partitions
    resolve their locks at once, and one node may have a copy of each.
    """

    row_bytes: int = 0  # Of the rows that they leave.
    history_bytes: int = 0  # Of the rows before and after,
    elements: int = 0  # and the elements of those that are indexed.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.row_bytes + other.row_bytes,
            self.history_bytes + other.history_bytes,
            self.elements + other.elements,
        )


NO_COST = Cost()


class AskVote(PeerMessage, frozen=True):
    """One partition's share of a step. It is sent once: a silent one ends its attempt.

    With writes it is step 1, and `reads` are those of the written rows. Without, it is step 2.
    """

    attempt: int  # Random.
    number: int  # Within the attempt.
    age: int
    home_layout: int
    home_position: bytes
    renamed: int  # As in `Request`.
    writes: list[Write]
    reads: list[Noted]
    version: int = 0  # To close through.
    wait_ticks: int = 0  # For a lock.
    holds_nothing: bool = False  # So it can be in no deadlock, and may wait for an older one too.
    returns_rows: bool = False
    sent_ms: int = 0  # As in `Request`.


class Vote(PeerMessage, frozen=True):
    """If it is OK, the outcome's version is one that the commit version must lie above."""

    attempt: int
    number: int
    outcome: Outcome | None  # None gives way: another transaction has one of the rows.
    cost: Cost = NO_COST  # Of the rows that it has locked.
    keeps_writers: bool = False  # The caller is to wait for these rows' index entries.
    unique: Sequence[UniqueChange] = ()


class AskDecision(PeerMessage, frozen=True):
    """From a partition whose locks have lasted, to the one that holds their home."""

    source: int
    attempt: int
    home_position: bytes
    positions: list[bytes]


class Decision(PeerMessage, frozen=True):
    """An attempt has committed at a version, or with 0, never will."""

    attempt: int
    positions: list[bytes]
    version: int = 0
