"""Places in a shard, as sequence numbers and as iterators."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_digest

from shardkv_gateway.dynamodb.errors import ApiError, invalid
from shardkv_proto.errors import UNDECODABLE
from shardkv_proto.limits import INT_MAX

SHARDS = 4
ITERATOR_MINUTES = 15
ALL = 999_999  # More changes than any version has.

_CHECKSUM_BYTES = 8


class Position(NamedTuple):
    """Just after so many of the table's changes at a version, whichever shards they are of."""

    version: int
    changes: int = ALL

    def sequence_number(self, shard: int) -> str:
        return f"{self.version:019}{self.changes:06}{shard}".lstrip("0").zfill(21)

    @classmethod
    def of(cls, sequence_number: str, shard: int) -> Self:
        if re.fullmatch(f"[0-9]+{shard}", sequence_number):
            position = cls(int(sequence_number[:-7]), int(sequence_number[-7:-1]))
            if position.changes and position.version <= INT_MAX:
                return position
        raise invalid(f"Invalid SequenceNumber for the shard: {sequence_number}")

    @property
    def whole_version(self) -> int:
        """The last of which no change is left."""
        return self.version - (self.changes < ALL)


class Iterator(Struct, frozen=True, array_like=True):
    """It is no secret, and grants nothing. Its checksum only tells a damaged one."""

    arn: str
    shard: int
    position: Position
    may_skip: bool  # It asks for the oldest that is left, so trimming moves it on.
    issued_ms: int

    def encode(self) -> str:
        data = msgspec.msgpack.encode(self)
        return urlsafe_b64encode(data + xxh3_64_digest(data)).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        with suppress(ValueError, *UNDECODABLE):
            data = urlsafe_b64decode(text)[:-_CHECKSUM_BYTES]
            iterator = msgspec.msgpack.decode(data, type=cls)
            (version, changes), shard = iterator.position, iterator.shard
            is_in_range = 0 <= version <= INT_MAX and 0 <= changes <= ALL and 0 <= shard < SHARDS
            if is_in_range and iterator.encode() == text:
                return iterator
        raise invalid("Invalid ShardIterator")

    def check_age(self, now_ms: int) -> None:
        if now_ms - self.issued_ms > ITERATOR_MINUTES * 60_000:
            problem = f"Iterator expired. It was made over {ITERATOR_MINUTES} minutes ago"
            raise ApiError("ExpiredIteratorException", problem)
