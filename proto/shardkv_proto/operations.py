"""Writes and their outcomes, as clients and nodes both understand them."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Annotated, Any, Self, TypeAlias

import msgspec
from msgspec import Meta, Struct

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expiry import DEFAULT_TTL
from shardkv_proto.rows import decode_fields, encode_fields
from shardkv_proto.schema import Schema

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=1 << 32)]

REQUEST_ID_BYTES = 16

# Values of `if_version` that no row has.
UNCONDITIONAL = -1
ABSENT = 0


class Kind(IntEnum):
    PUT = 0
    DELETE = 1
    UPDATE = 2
    LOAD = 3  # For a restore: the body is a stored row to keep as it is, or empty for none.
    ERASE = 4  # A step of a range deletion: see `shardkv_proto.ranges`.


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


class Write(Struct, frozen=True, array_like=True, gc=False):
    ordinal: Count
    position: bytes
    kind: int
    body: bytes  # An encoded row, change or range; empty for a delete.
    if_version: int = UNCONDITIONAL
    ttl_ms: int = DEFAULT_TTL


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    status: int
    version: int = 0
    value: bytes = b""  # The stored row after an update, or why the status is not OK.
    target: int = 0  # In the log: a hash of the write's layout, position and kind, if it is known.


def request_id(clock_ms: int, entropy: bytes) -> bytes:
    return clock_ms.to_bytes(8) + entropy


def request_time_ms(request_id: bytes) -> int:
    return int.from_bytes(request_id[:8])


class Change(Struct, frozen=True):
    """What an update does to a row."""

    set: dict[str, Any]
    add: dict[str, int | float]
    remove: list[str]
    upsert: bool

    @classmethod
    def of(
        cls,
        set: Mapping[str, Any] | None = None,
        add: Mapping[str, int | float] | None = None,
        remove: Iterable[str] = (),
        upsert: bool = False,
    ) -> Self:
        names = [remove] if isinstance(remove, str) else list(remove)
        return cls(dict(set or {}), dict(add or {}), names, upsert)

    def encode(self, schema: Schema) -> bytes:
        self._check(schema)
        # `set` is encoded apart, so that its values may nest as deeply as a row's.
        return encode_fields(msgspec.structs.asdict(self) | {"set": encode_fields(self.set)})

    @classmethod
    def decode(cls, schema: Schema, body: bytes) -> Self:
        parts = decode_fields(body)
        try:
            change = msgspec.convert(parts | {"set": decode_fields(parts.get("set", b""))}, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"the update is malformed: {error}") from None
        change._check(schema)
        return change

    def apply(self, row: Mapping[str, Any]) -> dict[str, Any]:
        changed = {**row, **self.set}
        for name, amount in self.add.items():
            current = changed.get(name)
            if current is not None and type(current) not in (int, float):
                raise InvalidRequest(f"cannot add to {name!r}: it holds {type(current).__name__}")
            changed[name] = amount if current is None else current + amount
        for name in self.remove:
            changed.pop(name, None)
        return changed

    def _check(self, schema: Schema) -> None:
        names = [*self.set, *self.add, *self.remove]
        seen = set()
        for name in names:
            if name in schema.names:
                raise InvalidRequest(f"{name!r} is a key column, which an update cannot change")
            if name in seen:
                raise InvalidRequest(f"the update changes {name!r} twice")
            seen.add(name)
        for name, amount in self.add.items():
            if not isinstance(amount, int | float) or isinstance(amount, bool):
                raise InvalidRequest(f"cannot add {type(amount).__name__} to {name!r}")
