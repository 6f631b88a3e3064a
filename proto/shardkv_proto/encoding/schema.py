"""A table's key, and the position in the table that a key gives a row."""

import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from msgspec import Struct
from xxhash import xxh3_64_digest

from shardkv_proto.encoding.keys import ENCODERS, KeyType, KeyValue, decode_value, invert
from shardkv_proto.encoding.scalars import native
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import (
    KEY_BYTES_MAX,
    KEY_COLUMNS_MAX,
    NAME_CHARACTERS_MAX,
    TABLE_NAME_CHARACTERS_MAX,
)

HASH_BYTES = 8

_SHOWN_CHARACTERS_MAX = 200


def check_name(kind: str, name: str) -> None:
    """Names appear in commands and paths, so they are kept plain.

    Those of tables and indexes are in no path, and take whatever DynamoDB's do.
    """
    if kind in ("table", "secondary index"):
        most, pattern = TABLE_NAME_CHARACTERS_MAX, r"\w[\w.-]*|[\w.-]{3,}"
        start = "and at least 3 if the first is '.' or '-'"
    else:
        most, pattern = NAME_CHARACTERS_MAX, r"\w[\w.-]*"
        start = "starting with neither '.' nor '-'"
    if len(name) > most or not re.fullmatch(pattern, name):
        raise InvalidRequest(
            f"{reprlib.repr(name)} cannot name a {kind}: use 1 to {most} letters, "
            f"digits, '_', '.' and '-', {start}"
        )


def read_column(text: str, kind: str, types: Collection[str]) -> tuple[str, Any, bool]:
    """The name, the type and whether it descends, from `name:type` or `name:type:desc`."""
    name, *rest = (part.strip() for part in str(text).split(":"))
    if not name or not rest or rest[1:] not in ([], ["asc"], ["desc"]):
        raise InvalidRequest(f"{text!r} is not a {kind}: write name:type or name:type:desc")
    if rest[0] not in types:
        raise InvalidRequest(
            f"{kind} {name!r} has the unknown type {rest[0]!r}: use one of {', '.join(types)}"
        )
    return name, rest[0], rest[1:] == ["desc"]


def check_column_names(names: Sequence[str], kind: str) -> None:
    for name in names:
        if not name.isprintable() or not 1 <= len(name) <= TABLE_NAME_CHARACTERS_MAX:
            raise InvalidRequest(
                f"a {kind}'s name has 1 to {TABLE_NAME_CHARACTERS_MAX} printable characters, "
                f"unlike {reprlib.repr(name)}"
            )
        if names.count(name) > 1:
            raise InvalidRequest(f"{kind} {name!r} is given twice")


class Column(Struct, frozen=True, omit_defaults=True):
    name: str
    type: KeyType
    descending: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*read_column(text, "key column", ENCODERS))

    def __str__(self) -> str:
        return f"{self.name}:{self.type}{':desc' if self.descending else ''}"

    def encode(self, value: object) -> bytes:
        try:
            encoded = ENCODERS[self.type](value)
        except TypeError:
            if type(plain := native(value)) is not type(value):
                return self.encode(plain)
            given = "null" if value is None else type(value).__name__
            raise InvalidRequest(
                f"key column {self.name!r} takes {self.type}, not {given}"
            ) from None
        except (ValueError, OverflowError) as error:
            raise InvalidRequest(f"key column {self.name!r} refuses the value: {error}") from None
        return invert(encoded) if self.descending else encoded


def parse_columns(columns: str | Iterable[str] | None) -> tuple[Column, ...]:
    """Read `"a:str,b:int:desc"`, or the same columns as a list."""
    if columns is None:
        return ()
    return tuple(map(Column.parse, columns.split(",") if isinstance(columns, str) else columns))


class Schema(Struct, frozen=True):
    """Rows are placed by a hash of the `hashed` columns, then in the order of the `ordered`."""

    hashed: tuple[Column, ...]
    ordered: tuple[Column, ...]

    @classmethod
    def parse(
        cls,
        hash: str | Iterable[str] | None = None,
        sort: str | Iterable[str] | None = None,
        range: str | Iterable[str] | None = None,
    ) -> Self:
        if (hash is None) == (range is None) or (sort is not None and not hash):
            raise InvalidRequest("give a table's key as hash, as range, or as hash with sort")
        schema = cls(parse_columns(hash), parse_columns(sort if range is None else range))
        schema.check()
        return schema

    def check(self) -> None:
        names = self.names
        if not 1 <= len(names) <= KEY_COLUMNS_MAX:
            raise InvalidRequest(f"a key has 1 to {KEY_COLUMNS_MAX} columns, not {len(names)}")
        check_column_names(names, "key column")
        for column in self.hashed:
            if column.descending:
                raise InvalidRequest(f"{column.name!r} is hashed, so it has no order to reverse")

    @property
    def method(self) -> Literal["hash", "range", "compound"]:
        return "range" if not self.hashed else "compound" if self.ordered else "hash"

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.hashed + self.ordered

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def position(self, key: Sequence[object]) -> bytes:
        if len(key) != len(self.hashed) + len(self.ordered):
            raise self.wrong_arity(len(key))
        return self.prefix(key)

    def prefix(self, values: Sequence[object]) -> bytes:
        """What the positions of all keys that start with `values` start with.

        The values cover every hashed column.
        """
        hashed = self.hashed
        if len(values) == 1:  # The usual key, at half the cost.
            encoded = hash_key = (hashed or self.ordered)[0].encode(values[0])
        else:
            parts = list(map(Column.encode, hashed + self.ordered, values))
            encoded, hash_key = b"".join(parts), b"".join(parts[: len(hashed)])
        if len(encoded) > KEY_BYTES_MAX:
            raise InvalidRequest(
                f"the key is {len(encoded)} bytes encoded; the key limit is {KEY_BYTES_MAX}",
                "key_size",
            )
        return xxh3_64_digest(hash_key) + encoded if hashed else encoded

    def key_of(self, row: Mapping[str, Any]) -> list[Any]:
        try:
            return [row[column.name] for column in self.hashed + self.ordered]
        except KeyError as missing:
            raise InvalidRequest(f"the row lacks key column {missing}") from None

    def decode(self, position: bytes) -> tuple[KeyValue, ...]:
        """The key at a position, or its leading values if given a `prefix`."""
        rest = position[HASH_BYTES:] if self.hashed else position
        values = []
        for column in self.columns:
            if not rest:
                break
            try:
                value, length = decode_value(
                    column.type, invert(rest) if column.descending else rest
                )
            except (ValueError, OverflowError) as error:
                raise InvalidRequest(f"malformed key column {column.name!r}: {error}") from None
            values.append(value)
            rest = rest[length:]
        return tuple(values)

    def name_row(self, position: bytes) -> str:
        """Its key, for a message."""
        key = self.decode(position)
        values = (repr(value) if isinstance(value, str | bytes) else str(value) for value in key)
        return f"({', '.join(values)[:_SHOWN_CHARACTERS_MAX]})"

    def boundary_at(self, position: bytes) -> bytes:
        """The nearest place, at or before a position, where a partition may begin.

        No boundary parts the rows of one hash key.
        """
        return position[:HASH_BYTES] if self.hashed else position

    def wrong_arity(self, given: int) -> InvalidRequest:
        columns = ", ".join(map(str, self.columns))
        values = "1 value was" if given == 1 else f"{given} values were"
        return InvalidRequest(f"the key is ({columns}), but {values} given")
