"""A table's record as DynamoDB sees it: a partition key, a sort key, and indexes that project."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from math import inf
from typing import Any, Literal, TypeAlias
from uuid import UUID

import msgspec

from shardkv import aio
from shardkv_gateway.dynamodb.errors import KeyMismatch, invalid, invalid_parameter
from shardkv_gateway.dynamodb.shapes import TABLE_NAME
from shardkv_gateway.dynamodb.values import tag_of
from shardkv_proto.access import REQUEST_TOKENS_TABLE
from shardkv_proto.encoding.decimals import as_printed
from shardkv_proto.encoding.indexes import Index, IndexColumn
from shardkv_proto.encoding.schema import Column
from shardkv_proto.encoding.sizes import value_size
from shardkv_proto.expressions.paths import Path
from shardkv_proto.records import Table

HASH_KEY_BYTES_MAX, RANGE_KEY_BYTES_MAX = 2_048, 1_024

KeyColumn: TypeAlias = Column | IndexColumn
ProjectionType: TypeAlias = Literal["ALL", "INCLUDE", "KEYS_ONLY"]

COLUMN_TAGS = {
    **dict.fromkeys(("str", "timestamp", "uuid"), "S"),
    **dict.fromkeys(("decimal", "int", "float"), "N"),
    "bytes": "B",
}
_AS_READ = {("str", str), ("bytes", bytes), ("decimal", int), ("decimal", Decimal), ("int", int)}
_CONVERSIONS: dict[tuple[str, type], Any] = {
    ("float", int): float,
    ("float", Decimal): float,
    ("float", str): {"inf": inf, "-inf": -inf}.__getitem__,  # As they are shown.
    ("timestamp", str): datetime.fromisoformat,
    ("uuid", str): UUID,
}
_PAST_MICROSECONDS = re.compile(r"[.,][0-9]{6}0*[1-9]")
_SHORT = RANGE_KEY_BYTES_MAX // 4  # So many characters fit any key.


class IndexSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What DynamoDB knows of an index and nodes need not."""

    projection: ProjectionType = "ALL"
    included: tuple[str, ...] = ()
    hashed: int = 1  # How many of the columns are its partition key.

    @classmethod
    def of(cls, index: Index) -> "IndexSettings":
        return msgspec.json.decode(index.settings or "{}", type=cls)


class IndexView:
    def __init__(self, index: Index, table: Table) -> None:
        self.record, self.name = index, index.name
        self.columns: tuple[KeyColumn, ...] = index.columns
        self.settings = IndexSettings.of(index)
        self.hashed = self.columns[: self.settings.hashed]
        self.ordered = self.columns[self.settings.hashed :]
        # Any other local index is read from every node, and so behaves as a global one.
        self.is_local = (
            index.scope == "local"
            and len(index.columns) == 2
            and index.columns[0].name == table.schema.names[0]
        )
        self.key_names = list(dict.fromkeys([*table.schema.names, *(c.name for c in self.columns)]))
        self.projected = (
            None
            if self.settings.projection == "ALL"
            else frozenset([*self.key_names, *self.settings.included])
        )

    def has(self, row: Mapping[str, Any]) -> bool:
        return all(row.get(column.name) is not None for column in self.columns)

    def item_of(self, row: dict[str, Any]) -> dict[str, Any]:
        kept = self.projected
        return row if kept is None else {name: row[name] for name in row if name in kept}


def why_unserved(table: Table) -> str:
    hashed, ordered = len(table.schema.hashed), len(table.schema.ordered)
    if table.index_of or table.name == REQUEST_TOKENS_TABLE:
        return "shardkv keeps it for its own use"
    if not TABLE_NAME.match(table.name):
        return "DynamoDB allows no such name"
    if hashed != 1 or ordered > 1:
        return (
            f"its key has {hashed} hash and {ordered} sort or range columns, where DynamoDB's has "
            "one hash column and at most one sort column"
        )
    return ""


def why_index_unserved(index: Index) -> str:
    if index.state == "failed":
        return index.failure
    if any(column.nested or column.type not in COLUMN_TAGS for column in index.columns):
        return "DynamoDB indexes only top-level strings, numbers and binary values"
    return ""


class View:
    def __init__(self, db: aio.Database, record: Table) -> None:
        if reason := why_unserved(record):
            raise invalid(f"The DynamoDB API does not serve table {record.name}: {reason}")
        self.record, self.name, self.schema = record, record.name, record.schema
        self.table = aio.Table[Any](db, record, [], None)
        self.columns: tuple[KeyColumn, ...] = record.schema.columns
        self.hashed, self.ordered = self.columns[:1], self.columns[1:]
        self.key_names = record.schema.names
        self.indexes = {
            index.name: IndexView(index, record)
            for index in record.indexes
            if not why_index_unserved(index)
        }
        self.has_local_index = any(index.is_local for index in self.indexes.values())
        self.item_bytes_max = record.rules.item_bytes_max if record.rules else 0
        self.takes_empty_keys = not record.rules or record.rules.empty_keys
        self.largest_partition_bytes, self.measured_at = 0, -inf

    def index(self, name: str) -> IndexView:
        """One that can be read."""
        for each in self.record.indexes:
            if each.name == name and (reason := why_index_unserved(each)):
                raise invalid(f"The DynamoDB API does not serve index {name}: {reason}")
        if name not in self.indexes:
            raise invalid(f"The table does not have the specified index: {name}")
        if self.indexes[name].record.state != "ready":
            raise invalid(f"Cannot read from backfilling global secondary index: {name}")
        return self.indexes[name]

    def check_paths(self, paths: Iterable[Path] | None) -> None:
        """None may lead into an attribute of the key, or of an index's."""
        for name in (path.steps[0] for path in paths or () if len(path.steps) > 1):
            if name in self.key_names or any(name in e.key_names for e in self.indexes.values()):
                raise invalid(
                    "Key attributes must be scalars; list random access '[]' and map lookup '.' "
                    f"are not allowed: {'Key' if name in self.key_names else 'IndexKey'}: {name}"
                )

    def key(self, fields: Mapping[str, Any]) -> list[Any]:
        """From a request's `Key`."""
        if len(fields) != len(self.columns):
            raise KeyMismatch
        return [self.key_value(column, fields.get(column.name)) for column in self.columns]

    def key_value(self, column: KeyColumn, value: Any) -> Any:
        if (fitted := fit(column, value)) is None:
            raise KeyMismatch
        if type(value) in (str, bytes) and not 0 < len(value) <= _SHORT:
            self._check_length(column, value)
        return fitted

    def _check_length(self, column: KeyColumn, value: str | bytes) -> None:
        if not value and not self.takes_empty_keys:
            raise invalid(
                f"One or more parameter values are not valid. {_empty(value)} Key: {column.name}"
            )
        if column in self.hashed and value_size(value) > HASH_KEY_BYTES_MAX:
            raise invalid_parameter(
                f"Size of hashkey has exceeded the maximum size limit of{HASH_KEY_BYTES_MAX} bytes"
            )
        if column in self.ordered and value_size(value) > RANGE_KEY_BYTES_MAX:
            raise invalid_parameter(
                "Aggregated size of all range keys has exceeded the size limit of "
                f"{RANGE_KEY_BYTES_MAX} bytes"
            )

    def fit_item(self, row: dict[str, Any]) -> None:
        """Check the values that are in the key or an index, and give each its column's type."""
        fitted = {}
        for column in self.columns:
            if (name := column.name) not in row:
                raise _mismatch(f"Missing the key {name} in the item")
            try:
                fitted[name] = self.key_value(column, row[name])
            except KeyMismatch:
                raise _mismatch(
                    f"Type mismatch for key {name} expected: {COLUMN_TAGS[column.type]} "
                    f"actual: {tag_of(row[name])}"
                ) from None
        for index in self.indexes.values():
            for column in index.columns:
                if column.name in row:
                    fitted[column.name] = self.index_value(index, column, row[column.name])
        row.update(fitted)

    def index_value(self, index: IndexView, column: KeyColumn, value: Any) -> Any:
        if value is None and self.takes_empty_keys:
            return None
        if (fitted := fit(column, value)) is None:
            raise _mismatch(
                f"Type mismatch for Index Key {column.name} Expected: {COLUMN_TAGS[column.type]} "
                f"Actual: {tag_of(value)} IndexName: {index.name}"
            )
        if type(value) in (str, bytes) and not self.takes_empty_keys:
            if not value:
                raise invalid(
                    "One or more parameter values are not valid. A value specified for a "
                    f"secondary index key is not supported. {_empty(value)} "
                    f"IndexName: {index.name}, IndexKey: {column.name}"
                )
            most = HASH_KEY_BYTES_MAX if column in index.hashed else RANGE_KEY_BYTES_MAX
            if (size := value_size(value)) > most:
                raise invalid_parameter(
                    f"Size limit exceeded for Index Key {column.name} Actual Size: {size} bytes "
                    f"Max Size: {most} bytes IndexName: {index.name}"
                )
        return fitted


def fit(column: KeyColumn, value: Any) -> Any:
    """As the column holds it, or None if it is of another type.

    Nothing is rounded, since two keys would then name one item.
    """
    kinds = column.type, type(value)
    if kinds in _AS_READ:
        return value
    try:
        fitted = _CONVERSIONS[kinds](value)
    except (KeyError, ValueError):
        return None
    if _PAST_MICROSECONDS.search(value) if type(value) is str else as_printed(fitted) != value:
        raise invalid_parameter(
            f"{column.name} is a {column.type} in this table, which cannot hold {value} exactly"
        )
    return fitted


def _mismatch(fault: str) -> KeyMismatch:
    return KeyMismatch(str(invalid_parameter(fault)))


def _empty(value: str | bytes) -> str:
    kind = "string" if isinstance(value, str) else "binary"
    return f"The AttributeValue for a key attribute cannot contain an empty {kind} value."
