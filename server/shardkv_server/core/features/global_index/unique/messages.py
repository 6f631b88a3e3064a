"""What a claimant says to an entry's primary and to an owner's, and what they answer.

An answer is sent once an entry has committed, and has that entry's version. It covers as many of
the items as there was room for, from the first, or none if the partition cannot serve.
"""

from enum import IntEnum
from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.encoding.indexes import Owner
from shardkv_server.core.runtime import PeerMessage


class EntryClaim(Struct, frozen=True, array_like=True, gc=False):
    entry: bytes
    position: bytes
    version: int  # No removal that the row's partition has logged so far lies above it.
    yielding: tuple[bytes, ...]  # Rows that give the value up in the same transaction.
    gone: dict[bytes, int]  # Earlier owners, each with a version at which it lacked the value.


class ClaimEntries(PeerMessage, frozen=True):
    call: int
    claims: list[EntryClaim]


class EntriesClaimed(PeerMessage, frozen=True):
    call: int
    version: int
    owners: list[list[Owner]]  # For each claim, the rows in its way. With none, it is granted.


class Question(Struct, frozen=True, array_like=True, gc=False):
    """Whether a row that an entry names has the entry's value."""

    index: int
    entry: bytes
    owner: Owner
    rival: bytes  # A row that needs other entries too, and so may revoke a claim. Or else `END`.


class Answer(IntEnum):
    HAS = 0
    BUSY = 1
    GONE = 2


class AskOwners(PeerMessage, frozen=True):
    call: int
    questions: list[Question]


class TellOwners(PeerMessage, frozen=True):
    call: int
    version: int
    answers: list[Answer]


ClaimMessage: TypeAlias = ClaimEntries | EntriesClaimed | AskOwners | TellOwners
