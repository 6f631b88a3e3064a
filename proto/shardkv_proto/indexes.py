"""Secondary indexes: their records, and the entry that each row has in one.

An entry's key is the row's indexed values and then its position, so that it is unique. Either part
is shortened if it is long, to an ordered prefix and a hash. `docs/formats.md` has the details.
"""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

from msgspec import Struct
from msgspec.msgpack import encode
from xxhash import xxh3_64_digest, xxh3_128_digest

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.keys import ENCODERS, KeyType, invert
from shardkv_proto.rows import fields_of, stored_row
from shardkv_proto.schema import (
    HASH_BYTES,
    Column,
    Schema,
    check_column_names,
    check_name,
    read_column,
)

INDEXES_MAX = 16  # Of one table.
INDEX_COLUMNS_MAX = 8
VALUES_BYTES_KEPT = 384
POSITION_BYTES_KEPT = 64

NULL, PRESENT = b"\x00", b"\x01"  # Before each value. Never inverted, so null always sorts first.

# The key of the hidden table that holds a global index. It is ordered, so it may be cut anywhere.
ENTRY_SCHEMA = Schema((), (Column("index entry", "bytes"),))

Scope: TypeAlias = Literal["local", "global"]
By: TypeAlias = Literal["range", "hash"]
IndexState: TypeAlias = Literal["building", "ready", "failed"]


def _encode_bool(value: object) -> bytes:
    if not isinstance(value, bool):
        raise TypeError
    return bytes([value])


_ENCODERS = {"bool": _encode_bool} | {str(name): each for name, each in ENCODERS.items()}


class IndexColumn(Struct, frozen=True, omit_defaults=True):
    name: str
    type: KeyType | Literal["bool"]
    descending: bool = False
    nested: bool = False  # The name is a path. In an index from 0.1.0 it never is.

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*read_column(text, "column", _ENCODERS))

    @property
    def is_top_level(self) -> bool:
        """Whether it reads the field of its name and nothing else."""
        return not self.nested

    def __str__(self) -> str:
        return f"{self.name}:{self.type}{':desc' if self.descending else ''}"


def parse_index_columns(columns: str | Iterable[str]) -> tuple[IndexColumn, ...]:
    texts = columns.split(",") if isinstance(columns, str) else columns
    return tuple(map(IndexColumn.parse, texts if isinstance(texts, Iterable) else [texts]))


class Index(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    columns: tuple[IndexColumn, ...]
    scope: Scope
    by: By = "range"
    asynchronous: bool = False

    # The controller's part. A global index's id is also the layout that holds its entries.
    id: int = 0
    state: IndexState = "building"
    problem: str = ""  # Why the build failed.
    token: str = ""  # Of the command that made it, so that a retry knows its own work.
    hashed: tuple[Column, ...] = ()  # If the table has salts: its hash key, to see through them.

    @property
    def policy(self) -> str:
        """When a write shows in the index, in words for a user."""
        if self.asynchronous:
            return "async: a write is found shortly after it is acknowledged"
        return "sync: every acknowledged write is found"

    @property
    def failure(self) -> str:
        return f"the build of index {self.name!r} failed at {self.problem}"

    def check(self, schema: Schema) -> None:
        """Refuse a definition that makes no sense on a table with this key."""
        check_name("secondary index", self.name)
        names = [column.name for column in self.columns]
        if not 1 <= len(names) <= INDEX_COLUMNS_MAX:
            raise InvalidRequest(f"an index has 1 to {INDEX_COLUMNS_MAX} columns, not {len(names)}")
        check_column_names(names, "column")
        key_types = {column.name: column.type for column in schema.columns}
        for name, column in zip(names, self.columns, strict=True):
            if key_types.get(name, column.type) != column.type:
                raise InvalidRequest(f"key column {name!r} is {key_types[name]}, not {column.type}")
        if self.scope == "local" and (self.by == "hash" or self.asynchronous):
            raise InvalidRequest("only a global index can be placed by hash, or be asynchronous")
        if self.by == "hash" and self.columns[0].descending:
            raise InvalidRequest(f"{names[0]!r} is hashed, so it has no order to reverse")

    def encode(self, column: IndexColumn, value: object) -> bytes:
        if value is None:
            return NULL
        try:
            encoded = _ENCODERS[column.type](value)
        except TypeError:
            raise InvalidRequest(
                f"index {self.name!r} takes {column.type} in field {column.name!r}, "
                f"not {type(value).__name__} ({reprlib.repr(value)})"
            ) from None
        except (ValueError, OverflowError) as error:
            raise InvalidRequest(
                f"index {self.name!r} refuses the value of field {column.name!r}: {error}"
            ) from None
        return PRESENT + (invert(encoded) if column.descending else encoded)

    def prefix(self, values: Sequence[object]) -> bytes:
        """Values of the leading columns, as bytes in the index's order, however long."""
        parts = list(map(self.encode, self.columns, values))
        return (xxh3_64_digest(parts[0]) if self.by == "hash" else b"") + b"".join(parts)

    def values_of(self, row: Mapping[str, Any]) -> bytes | None:
        """None for a row that is left out. Raises for a value of the wrong type."""
        values = [row.get(column.name) for column in self.columns]
        encoded = self.prefix(values)
        return None if values[0] is None else encoded

    def entry(self, position: bytes, row: Mapping[str, Any] | None) -> bytes | None:
        """The key of a row's entry. A row of the wrong type, from before the index, has none."""
        try:
            values = self.values_of(row) if row else None
        except InvalidRequest:
            return None
        if values and row and self.hashed:
            key = b"".join(column.encode(row[column.name]) for column in self.hashed)
            position = xxh3_64_digest(key) + position[HASH_BYTES:]
        return values and shorten(values, VALUES_BYTES_KEPT) + place_of(position)


class IndexInfo(Struct, frozen=True):
    """An index as an operator sees it. A figure is None if some primary did not answer."""

    table: str
    name: str
    on: list[str]
    scope: Scope
    by: By | None
    asynchronous: bool
    policy: str
    state: IndexState
    problem: str
    progress: float | None  # The share of the rows that the build has read.
    pending: int | None  # Updates on their way to a global index,
    lag_s: float | None  # and how long the oldest has been.
    partitions: int | None  # Of a global index.


def shorten(encoded: bytes, kept: int) -> bytes:
    """Keeps order, except among those that share their first `kept` bytes."""
    return encoded if len(encoded) <= kept else encoded[:kept] + xxh3_128_digest(encoded)


def place_of(position: bytes) -> bytes:
    """What orders the entries of equal values."""
    return shorten(position, POSITION_BYTES_KEPT)


def entries_name(table: str, index: str) -> str:
    """The name of a global index's hidden table, which no other table can have."""
    return f"{table}/{index}"


def stored_entry(version: int, position: bytes) -> bytes:
    """A global index's entry is a row of its hidden table, which says where the real row is."""
    return stored_row(version, encode({"row": position}))


def position_in(stored: bytes) -> bytes:
    position: bytes = fields_of(stored)["row"]
    return position
