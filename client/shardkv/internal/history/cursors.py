"""Places in the feed's order, and cursors: places as text that is safe in a URL.

A cursor is no secret, and grants nothing. Its checksum tells a damaged one from a foreign one.
"""

import re
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_64_digest

from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX

_PREFIX = "c1_"  # Names the format. No time, option or cursor of a scan begins so.
_FIELDS = struct.Struct(">8s8sQQ")  # Digests of the cluster and the tables; version; table id.
_CHECKSUM_BYTES = 8


class Place(NamedTuple):
    """Just after the change to this row at this version."""

    version: int
    table: int = INT_MAX  # By default, after every change of the version.
    position: bytes = b""

    @property
    def ends_version(self) -> bool:
        return self.table == INT_MAX

    def within(self, table: int) -> tuple[int, bytes]:
        """As a node takes it, for one table."""
        if table == self.table:
            return self.version, self.position
        return self.version - (table > self.table), END


def looks_like_cursor(text: str) -> bool:
    return bool(re.match(r"c[0-9]+_", text))


class Cursors:
    """Those of one set of tables, in whatever order and by whatever names they are given."""

    def __init__(self, cluster: str, tables: Iterable[int]) -> None:
        self._cluster = xxh3_64_digest(cluster.encode())
        self._tables = xxh3_64_digest(b"".join(id.to_bytes(8) for id in sorted(tables)))

    def encode(self, place: Place) -> str:
        return _spell(_FIELDS.pack(self._cluster, self._tables, *place[:2]) + place.position)

    def decode(self, cursor: str) -> Place:
        cluster, tables, place = parse(cursor)
        if cluster != self._cluster:
            raise InvalidRequest("the cursor is from another cluster")
        if tables != self._tables:
            raise InvalidRequest(
                "the cursor is from the feed of another table or set of tables, "
                "or of an earlier table of this name"
            )
        return place


def parse(cursor: str) -> tuple[bytes, bytes, Place]:
    with suppress(ValueError, struct.error):
        data = urlsafe_b64decode(cursor.removeprefix(_PREFIX) + "==")[:-_CHECKSUM_BYTES]
        cluster, tables, version, table = _FIELDS.unpack_from(data)
        if _spell(data) == cursor and 0 < version <= INT_MAX and table <= INT_MAX:
            return cluster, tables, Place(version, table, data[_FIELDS.size :])
    raise InvalidRequest("the cursor is malformed: it is damaged, or is not from a change feed")


def _spell(data: bytes) -> str:
    return _PREFIX + urlsafe_b64encode(data + xxh3_64_digest(data)).decode().rstrip("=")
