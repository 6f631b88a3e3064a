"""Tables laid along their keys, and the traffic there, as people are shown them.

A `start` is an `edge_text`: a key, or a hash in hexadecimal. It is empty at a table's beginning.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from shardkv_proto.encoding.indexes import ENTRY_SCHEMA, IndexInfo
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import HASH_BYTES, Schema
from shardkv_proto.encoding.shell import plain
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Partitioning


def edge_value(schema: Schema, position: bytes) -> list[Any] | str | None:
    """None at a table's ends, a key prefix in a range table, and otherwise hexadecimal."""
    if position in (b"", END):
        return None
    if schema.hashed:
        return position.ljust(HASH_BYTES, b"\0").hex()
    if schema != ENTRY_SCHEMA:
        with suppress(InvalidRequest):
            return list(map(plain, schema.decode(position)))
    return position.hex()


def edge_text(schema: Schema, position: bytes) -> str:
    value = edge_value(schema, position) or ""
    return value if isinstance(value, str) else key_text(value)


def key_text(key: Iterable[Any]) -> str:
    return ", ".join(str(plain(value)) for value in key)


class Stretch(Struct, frozen=True):
    """One partition. Nodes are given by name."""

    id: int
    start: str
    width: float  # Its share of the hashes. Ordered keys have no measure, and share equally.
    primary: str
    replicas: list[str]
    in_sync: list[str]
    rows: int | None  # None if no copy answered.
    bytes: int | None
    ops_per_s: float


class KeySpace(Struct, frozen=True, kw_only=True):
    """A table's definition and partitions, or the partitions of a global index."""

    table: str
    method: Literal["hash", "range", "compound", "index"]
    hashed: list[str]  # The key's columns that are hashed,
    ordered: list[str]  # and those that keep their order.
    partitioning: Partitioning
    replicas: int
    ttl: str  # Such as 1h, or empty.
    ttl_field: str
    is_changing_ttl: bool  # Some of its stored rows have yet to get their new expiry.
    history: str
    history_bytes: int | None  # In one copy. None if some partition is silent.
    holds: int  # Snapshots that keep its history from being trimmed.
    protected: bool
    counters: bool
    salts: list[tuple[str, int]]  # Each salted key, and its number of buckets.
    tags: dict[str, str]
    indexes: list[IndexInfo]
    partitions: list[Stretch]


class Moment(Struct, frozen=True):
    """Rows a second in each band, over the `span_s` that ended `age_s` ago."""

    age_s: float
    span_s: float
    reads: list[float]
    writes: list[float]
    whole: bool  # Every running node answered.
    unplaced: float = 0.0  # Rows a second from before a salt or rekey, which fit no band now.


class HeatMap(Struct, frozen=True):
    table: str
    hashed: bool
    starts: list[str]  # Of the bands, in order.
    moments: list[Moment]  # Oldest first. Of any other time, nothing is known.
