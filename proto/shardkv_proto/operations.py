"""Writes and their outcomes, as clients and nodes both understand them."""

from enum import IntEnum
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from shardkv_proto.encoding.expiry import DEFAULT_TTL

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=1 << 32)]
# Microseconds of cluster time, or more: see "Time" in `docs/architecture.md`.
Version: TypeAlias = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

REQUEST_ID_BYTES = 16

# Values of `if_version` that no row has.
UNCONDITIONAL = -1
ABSENT = 0


class Kind(IntEnum):
    PUT = 0
    DELETE = 1
    UPDATE = 2
    LOAD = 3  # For a restore: the body is a stored row to keep as it is, or empty for none.
    ERASE = 4  # A step of a range deletion: see `shardkv_proto.encoding.ranges`.
    CHECK = 5  # In a transaction: only the write's conditions, which hold until it commits.


class Status(IntEnum):
    # The write's one outcome, which every retry gets as well.
    OK = 0
    NOT_FOUND = 1
    CONDITION_FAILED = 2
    INVALID = 3

    # This attempt had no effect. It says nothing about earlier ones.
    RETRY = 4  # Not the owner, not ready, overloaded, or not reached.
    NO_ROOM = 5  # The reply was full: ask again at once.
    EXPIRED = 6  # The request id's time is outside what the node remembers.

    # This attempt may have taken effect, or may still.
    IN_DOUBT = 7

    # The caller may not do this. The attempt had no effect, and another would have none.
    DENIED = 8

    # The request names a version that cannot be served. It had no effect.
    GONE = 9  # It lies before the history. The reply's `version` is the earliest that is left.
    FUTURE = 10  # No node's clock has reached it. The reply's `version` is the present.

    # A transaction's one outcome: it wrote nothing, and never will under this request id.
    CONFLICT = 11


class ChangeKind(IntEnum):
    INSERT = 0
    UPDATE = 1
    DELETE = 2
    EXPIRE = 3


class Write(Struct, frozen=True, array_like=True, gc=False):
    ordinal: Count
    position: bytes
    kind: int
    body: bytes  # An encoded row, update or range; empty for a delete.
    if_version: int = UNCONDITIONAL
    ttl_ms: int = DEFAULT_TTL
    expires_ms: int = 0  # Since 1970, in place of a time to live.
    where: bytes = b""  # See `shardkv_proto.expressions`.
    returns_old: bool = False

    @property
    def size_bytes(self) -> int:
        return len(self.body) + len(self.where)


class Detail(Struct, frozen=True, array_like=True, gc=False):
    """What only some outcomes have."""

    old: bytes = b""  # The stored row that the write found, if it asked or its condition failed.
    code: str = ""  # See `InvalidRequest`.
    index: int | None = None  # The write that failed a transaction, by its ordinal.
    rows: dict[int, bytes] | None = None  # The stored row after each of a transaction's updates.
    tables: tuple[int, ...] = ()  # The ids of a transaction's, if it has any beside its home's.


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    status: int
    version: int = 0
    value: bytes = b""  # The stored row after an update, or why the status is not OK.
    target: int = 0  # In the log: a hash of the write's layout, position and kind, if it is known.
    detail: Detail | None = None
    table: int = 0  # In the log: the id of the write's table, or of the transaction's home.


class RowChanged(Struct, frozen=True, array_like=True, gc=False):
    """A committed change. The rows are as they are stored, and empty where there is none."""

    version: int
    position: bytes
    kind: int
    old: bytes
    new: bytes


def request_id(clock_ms: int, entropy: bytes) -> bytes:
    return clock_ms.to_bytes(8) + entropy


def request_time_ms(request_id: bytes) -> int:
    return int.from_bytes(request_id[:8])
