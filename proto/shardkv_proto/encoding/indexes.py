"""Secondary indexes: their records, and the entries that each row has in one.

An entry's key is the row's indexed values and then its position, so that it is unique. Either part
is shortened if it is long, to an ordered prefix and a hash. `docs/formats.md` has the details.
A unique index leaves the position out, unless a value is null: as in SQL, nulls never clash.

A row has at most one entry, unless the index is on the elements of a list. It then has one for each
distinct element, and a query counts it only at the first of those within the query's `Bounds`.
"""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from msgspec import Struct
from msgspec.msgpack import encode
from xxhash import xxh3_64_digest, xxh3_128_digest

from shardkv_proto.encoding.elements import ElementPath, NotAList, is_path, may_meet
from shardkv_proto.encoding.keys import ENCODERS, END, KeyType, invert
from shardkv_proto.encoding.rows import fields_of, stored_row, version_of
from shardkv_proto.encoding.scalars import native
from shardkv_proto.encoding.schema import (
    HASH_BYTES,
    Column,
    Schema,
    check_column_names,
    check_name,
    read_column,
)
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.paths import MISSING, Path

INDEXES_MAX = 25  # Of one table.
INDEX_COLUMNS_MAX = 8
ROW_ELEMENTS_MAX = 1_000  # In all of a table's indexes together, which bounds a write's log entry.
REPEATED_BYTES_MAX = 2 << 20  # Of an index's other columns, times a row's elements.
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
_LIST = "a list or set"
_AGREEING = ({"int", "float"}, {"int", "decimal"})  # Either takes an int.


class IndexColumn(Struct, frozen=True, omit_defaults=True, dict=True):
    name: str
    type: KeyType | Literal["bool"]
    descending: bool = False
    nested: bool = False  # The name is a path. In an index from 0.1.0 it never is.

    @classmethod
    def parse(cls, text: str) -> Self:
        name, type, descending = read_column(text, "column", _ENCODERS)
        check_column_names([name], "column")
        return cls(name, type, descending, is_path(name))

    @cached_property
    def path(self) -> ElementPath:
        if self.nested:
            return ElementPath.parse(self.name)
        return ElementPath(Path((self.name,)), (), ())

    @property
    def fields(self) -> set[str]:
        """The top-level fields that it may read."""
        return {self.name, str(self.path.head), str(self.path.head.steps[0])}

    def is_each_in(self, row: Mapping[str, Any]) -> bool:
        """Whether it reads elements. As in a filter, a field of its very name comes first."""
        return bool(self.path.lists) and self.name not in row

    def read(self, row: Mapping[str, Any]) -> Any:
        """Its one value, or None, where it does not read elements."""
        if not self.nested or self.name in row:
            return row.get(self.name)
        return None if (value := self.path.head.read(row)) is MISSING else value

    def conflict(self, other: "IndexColumn") -> str:
        """What it takes that the other refuses, so that a field could hold nothing but null."""
        are_paths = self.nested and other.nested
        for name, kind in self._demands():
            for other_name, other_kind in other._demands():
                is_same = may_meet(name, other_name) if are_paths else name == other_name
                if is_same and kind != other_kind and {kind, other_kind} not in _AGREEING:
                    return f"{kind} in field {name!r}"
        return ""

    def _demands(self) -> list[tuple[str, str]]:
        return [*((name, _LIST) for name in self.path.lists), (self.name, self.type)]

    def __str__(self) -> str:
        return f"{self.name}:{self.type}{':desc' if self.descending else ''}"


def parse_index_columns(columns: str | Iterable[str]) -> tuple[IndexColumn, ...]:
    texts = columns.split(",") if isinstance(columns, str) else columns
    return tuple(map(IndexColumn.parse, texts if isinstance(texts, Iterable) else [texts]))


class Bounds(Struct, frozen=True, array_like=True, dict=True):
    """The encoded values that a query asks for, [low, high), in full and whatever its cursor."""

    low: bytes = b""
    high: bytes = END
    reverse: bool = False

    @cached_property
    def digest(self) -> bytes:
        return xxh3_128_digest(encode(self))

    def first(self, values: Iterable[bytes]) -> bytes:
        """In the query's direction. Empty if none is within them."""
        within = [each for each in values if self.low <= each < self.high]
        return (max if self.reverse else min)(within, default=b"")


class Index(Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    name: str
    columns: tuple[IndexColumn, ...]
    scope: Scope
    by: By = "range"
    asynchronous: bool = False
    unique: bool = False
    # It leaves out a row in which any column is missing, null or empty, and not only the first.
    # Its build leaves out a row with a wrong type too, and does not fail.
    sparse: bool = False
    settings: str = ""  # What an API keeps about it, such as DynamoDB's projection.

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
    def subject(self) -> str:
        """What two rows would share, in words for a user."""
        names = [column.name for column in self.columns]
        return names[0] if len(names) == 1 else f"({', '.join(names)})"

    @property
    def failure(self) -> str:
        advice = "mend the row, and create the index again"
        return f"the build of index {self.name!r} failed at {self.problem}; {advice}"

    @cached_property
    def on_elements(self) -> bool:
        """Whether a row may have many entries."""
        return any(column.path.lists for column in self.columns)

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
            if (lists := column.path.lists) and lists[0] in key_types:
                raise InvalidRequest(f"key column {lists[0]!r} is not {_LIST}")
        for one, other in combinations(self.columns, 2):
            if one.path.lists and other.path.lists and one.path.lists != other.path.lists:
                raise InvalidRequest(
                    f"{one.name!r} and {other.name!r} go through different lists, and an index "
                    "takes the elements of one: make an index for each"
                )
            if taken := one.conflict(other):
                raise InvalidRequest(f"column {one} takes {taken}, which {other} refuses")
        if self.unique and (self.scope == "local" or self.asynchronous):
            raise InvalidRequest(
                "a unique index must be global and synchronous: a write has to ask the one "
                "partition that holds its value"
            )
        if self.scope == "local" and (self.by == "hash" or self.asynchronous):
            raise InvalidRequest("only a global index can be placed by hash, or be asynchronous")
        if self.sparse and any(column.nested for column in self.columns):
            raise InvalidRequest("a sparse index is on top-level fields")
        if self.by == "hash" and self.columns[0].descending:
            raise InvalidRequest(f"{names[0]!r} is hashed, so it has no order to reverse")

    def encode(self, column: IndexColumn, value: object) -> bytes:
        if value is None:
            return NULL
        try:
            encoded = _ENCODERS[column.type](value)
        except TypeError:
            # pd.NA stays refused, since as a bound null would let every row through.
            if (plain := native(value)) is not None and type(plain) is not type(value):
                return self.encode(column, plain)
            raise InvalidRequest(
                f"index {self.name!r} takes {column.type} in field {column.name!r}, "
                f"not {type(value).__name__} ({reprlib.repr(value)})",
                "index_type",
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

    def values_of(self, row: Mapping[str, Any]) -> list[bytes]:
        """Those of each entry, in order. Raises for a wrong type, or a row past a limit."""
        if self.on_elements:
            return sorted(set(map(b"".join, self._parts_of_each(row))))
        first = encoded = b""
        for column in self.columns:
            encoded += self.encode(
                column, column.read(row) if column.nested else row.get(column.name)
            )
            first = first or encoded
        if first == NULL or (self.sparse and self._lacks_column(row)):
            return []
        return [xxh3_64_digest(first) + encoded if self.by == "hash" else encoded]

    def _lacks_column(self, row: Mapping[str, Any]) -> bool:
        return any(row.get(column.name) in (None, "", b"") for column in self.columns)

    def _parts_of_each(self, row: Mapping[str, Any]) -> list[tuple[bytes, ...]]:
        elements = self.elements(row) or [None]  # No element is as a missing field.
        columns, repeated_bytes = [], 0
        for column in self.columns:
            if column.is_each_in(row):
                columns.append([self.encode(column, each) for each in column.path.below(elements)])
                continue
            encoded = self.encode(column, column.read(row))
            columns.append([encoded] * len(elements))
            if (
                repeated_bytes := repeated_bytes + len(encoded) * len(elements)
            ) > REPEATED_BYTES_MAX:
                raise InvalidRequest(
                    f"index {self.name!r} would repeat field {column.name!r} for each of "
                    f"{len(elements):,} elements, past the limit of 2 MiB for a row"
                )
        if self.by == "hash":
            columns[0] = [NULL if e == NULL else xxh3_64_digest(e) + e for e in columns[0]]
        return [parts for parts in zip(*columns, strict=True) if parts[0] != NULL]

    def elements(self, row: Mapping[str, Any], counted: int = 0) -> Collection[Any]:
        """Those that it reads, of a row that has `counted` in other indexes. Raises as above."""
        path = next((column.path for column in self.columns if column.is_each_in(row)), None)
        if path is None:
            return ()
        try:
            elements = path.elements(row, ROW_ELEMENTS_MAX)
        except NotAList as error:
            raise InvalidRequest(f"index {self.name!r} takes {_LIST} {error}") from None
        if counted + len(elements) > ROW_ELEMENTS_MAX:
            others = f", and other indexes {counted:,}" if counted else ""
            raise InvalidRequest(
                f"index {self.name!r} would take {len(elements):,} elements of field "
                f"{path.lists[-1]!r}{others}; the limit is {ROW_ELEMENTS_MAX:,} for a row, "
                "in all of its table's indexes"
            )
        return elements

    def entries(self, position: bytes, row: Mapping[str, Any] | None) -> list[bytes]:
        """The keys of a row's entries. A row that it refuses, from before the index, has none."""
        try:
            values = self.values_of(row) if row else None
        except InvalidRequest:
            return []
        if not (values and row):
            return []
        if self.unique:
            return self._unique_keys(position, row, values)
        place = self._place(position, row)
        if len(values) == 1:
            return [shorten(values[0], VALUES_BYTES_KEPT) + place]
        return [shorten(each, VALUES_BYTES_KEPT) + place for each in values]

    def first_entry(self, position: bytes, row: Mapping[str, Any], bounds: Bounds) -> bytes:
        """The one at which a query counts a row. Empty if there is none."""
        try:
            values = bounds.first(self.values_of(row))
        except InvalidRequest:
            return b""
        if values and self.unique:
            return self._unique_keys(position, row, [values])[0]
        return values and shorten(values, VALUES_BYTES_KEPT) + self._place(position, row)

    def changes(
        self, position: bytes, before: Mapping[str, Any] | None, after: Mapping[str, Any] | None
    ) -> tuple[list[bytes], list[bytes]]:
        """The entries that a write takes from a row, and those that it gives."""
        was, now = self.entries(position, before), self.entries(position, after)
        if was == now:
            return [], []
        if self.on_elements and (kept := set(was).intersection(now)):
            return [e for e in was if e not in kept], [e for e in now if e not in kept]
        return was, now

    def _unique_keys(
        self, position: bytes, row: Mapping[str, Any], values: list[bytes]
    ) -> list[bytes]:
        with_null: Collection[bytes] = ()
        if len(self.columns) > 1 and self.on_elements:
            with_null = {b"".join(parts) for parts in self._parts_of_each(row) if NULL in parts}
        elif any(column.read(row) is None for column in self.columns[1:]):
            with_null = values
        place = self._place(position, row) if with_null else b""
        return [shorten(v, VALUES_BYTES_KEPT) + (place if v in with_null else b"") for v in values]

    def _place(self, position: bytes, row: Mapping[str, Any]) -> bytes:
        """What orders the entries of equal values."""
        if self.hashed:
            key = b"".join(column.encode(row[column.name]) for column in self.hashed)
            position = xxh3_64_digest(key) + position[HASH_BYTES:]
        return shorten(position, POSITION_BYTES_KEPT)


def check_row(indexes: Iterable[Index], row: Mapping[str, Any]) -> None:
    """Refuse a row that a table with these indexes cannot hold."""
    counted = 0
    for index in indexes:
        if index.on_elements:
            counted += len(index.elements(row, counted))
        index.values_of(row)


def count_elements(indexes: Iterable[Index], stored: bytes | None) -> int:
    """The most entries that a row has in the indexes on elements, and so what it costs them."""
    count, row = 0, None
    for index in indexes:
        if stored and index.on_elements:
            row = row or fields_of(stored)
            with suppress(InvalidRequest):
                count += len(index.elements(row))
    return count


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
    unique: bool = False


def shorten(encoded: bytes, kept: int) -> bytes:
    """Keeps order, except among those that share their first `kept` bytes."""
    return encoded if len(encoded) <= kept else encoded[:kept] + xxh3_128_digest(encoded)


def entries_name(table: str, index: str) -> str:
    """The name of a global index's hidden table, which no other table can have."""
    return f"{table}/{index}"


def stored_entry(version: int, position: bytes) -> bytes:
    """A global index's entry is a row of its hidden table, which says where the real row is."""
    return stored_row(version, encode({"row": position}))


def position_in(stored: bytes) -> bytes:
    position: bytes = fields_of(stored)["row"]
    return position


class Owner(NamedTuple):
    """A row that an entry names, as of a version of the row's partition."""

    position: bytes
    version: int
    is_claim: bool = False  # The row was about to get the value, and may not have.


def stored_owners(version: int, owners: Sequence[Owner]) -> bytes:
    """An entry of a unique index. It names several rows while its value passes between them."""
    return stored_row(version, encode({"rows": owners}))


def owners_in(stored: bytes | None) -> list[Owner]:
    """Of an entry of any global index."""
    if not stored:
        return []
    fields = fields_of(stored)
    if "row" in fields:
        return [Owner(fields["row"], version_of(stored))]
    return list(map(Owner._make, fields["rows"]))
