"""A step of a range deletion. It is a write, so it takes effect once however often it is sent."""

from typing import Self

import msgspec
from msgspec import Struct

from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_filter


class Erase(Struct, frozen=True, array_like=True):
    """The write's body: delete what matches in a page of rows from its position up to `end`."""

    end: bytes
    where: bytes
    id: str = ""  # Random, and the same in every step, so that the audit trail has one entry.

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, start: bytes, body: bytes) -> Self:
        try:
            erase = msgspec.msgpack.decode(body, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(f"the range to delete is malformed: {error}") from None
        if not start < erase.end <= END or max(len(start), len(erase.end)) > len(END):
            raise InvalidRequest("the range to delete is not an interval of positions")
        compile_filter(erase.where)
        return erase


class Erased(Struct, frozen=True, array_like=True):
    """The value of its outcome. What is left to delete is [resume, end)."""

    count: int
    resume: bytes
    examined: int = 0

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, value: bytes) -> Self:
        return msgspec.msgpack.decode(value, type=cls)
