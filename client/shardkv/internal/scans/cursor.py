"""Cursors: the position of the last row read, as text that is safe in a URL.

The checksum covers what the cursor is bound to as well, so one from another scan is refused just as
a damaged one is. It is no secret: a scan keeps to its own bounds whatever a cursor says.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

import msgspec
from xxhash import xxh3_64_digest

from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import KEY_BYTES_MAX
from shardkv_proto.records import Table

_FORMAT = b"\x01"  # Also keeps the text from starting with "-", as a command-line option does.
_HEADER_BYTES = len(_FORMAT) + 8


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

    def encode(self, position: bytes) -> str:
        data = _FORMAT + xxh3_64_digest(self._binding + position) + position
        return urlsafe_b64encode(data).decode().rstrip("=")

    def decode(self, cursor: str) -> bytes:
        with suppress(ValueError, TypeError):
            position = urlsafe_b64decode(cursor + "==")[_HEADER_BYTES:]
            if self.encode(position) == cursor and len(position) <= self._bytes_max:
                return position
        raise InvalidRequest(
            "the cursor is damaged, or is from another table, index, prefix or direction"
        )
