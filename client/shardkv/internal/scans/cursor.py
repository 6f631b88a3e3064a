"""Cursors: the position of the last row read, as text that is safe in a URL.

The checksum covers what the cursor is bound to as well, so one from another scan is refused just as
a damaged one is. It is no secret: a scan keeps to its own bounds whatever a cursor says.
One from a scan of the past also has its version and its table's id.
"""

import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, KEY_BYTES_MAX
from shardkv_proto.records import Table

_FORMAT = b"\x01"  # Also keeps the text from starting with "-", as a command-line option does.
_PAST_FORMAT = b"\x02"
_HEADER_BYTES = len(_FORMAT) + 8
_PAST = struct.Struct(">QQ")


class Past(NamedTuple):
    """What a scan of the past reads."""

    version: int
    table: int


class Cursors:
    """The cursors of one table, prefix and direction. An empty position is the beginning."""

    def __init__(
        self,
        table: Table,
        prefix: bytes,
        reverse: bool,
        bytes_max: int = HASH_BYTES + KEY_BYTES_MAX,
    ) -> None:
        self._bytes_max = bytes_max
        self._binding = msgspec.msgpack.encode([table.name, table.schema, prefix, reverse])
        # The version settles which key its positions are of.
        self._past_binding = msgspec.msgpack.encode([table.name, prefix, reverse])

    def encode(self, position: bytes, past: Past | None = None) -> str:
        if past:
            body = _PAST.pack(*past) + position
            data = _PAST_FORMAT + xxh3_64_digest(self._past_binding + body) + body
        else:
            data = _FORMAT + xxh3_64_digest(self._binding + position) + position
        return urlsafe_b64encode(data).decode().rstrip("=")

    def decode(self, cursor: str) -> tuple[bytes, Past | None]:
        with suppress(ValueError, TypeError, struct.error):
            data, past = urlsafe_b64decode(cursor + "=="), None
            position = data[_HEADER_BYTES:]
            if data.startswith(_PAST_FORMAT):
                past, position = Past(*_PAST.unpack_from(position)), position[_PAST.size :]
            fits = len(position) <= self._bytes_max and (not past or 0 < past.version <= INT_MAX)
            if fits and self.encode(position, past) == cursor:
                return position, past
        raise InvalidRequest(
            "the cursor is damaged, or is from another table, index, prefix or direction"
        )
