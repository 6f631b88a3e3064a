"""A row's item size, which is DynamoDB's measure, and the rules that a table may hold rows to."""

from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from shardkv_proto.encoding.decimals import as_printed
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table

GROWTH_MAX = 6  # No value's item size is more than this many times its encoded size.


def item_size(row: Mapping[str, Any]) -> int:
    """The bytes of names and texts, about one for two digits, and a few for each container."""
    return len("".join(row).encode()) + sum([_SIZES[type(each)](each) for each in row.values()])


def value_size(value: Any) -> int:
    return _SIZES[type(value)](value)


def _number_size(number: int | float | Decimal) -> int:
    """A byte for the exponent, and one for each pair of digits, counted from the point."""
    exact = Decimal(as_printed(number))
    if not exact or not exact.is_finite():
        return 1
    digits, first = len(bytes(exact.as_tuple().digits).rstrip(b"\0")), exact.adjusted()
    return 2 + first // 2 - (first - digits + 1) // 2 + exact.is_signed()


def _int_size(number: int) -> int:
    text = str(abs(number))
    return 1 + (len(text) + 1) // 2 - (len(text) - len(text.rstrip("0"))) // 2 + (number < 0)


_SIZES: dict[type, Callable[[Any], int]] = {
    str: lambda text: len(text) if text.isascii() else len(text.encode()),
    bytes: len,
    int: lambda number: _int_size(number) if number else 1,
    float: _number_size,
    Decimal: _number_size,
    bool: lambda _: 1,
    type(None): lambda _: 1,
    list: lambda items: 3 + len(items) + sum(map(value_size, items)),
    dict: lambda items: 3 + len(items) + item_size(items),
    set: lambda elements: sum(map(value_size, elements)),
    datetime: lambda _: 32,  # As text.
    UUID: lambda _: 36,
}


def check_rules(table: Table, stored: bytes) -> None:
    rules, row = table.rules, fields_of(stored)
    if rules is None:
        return
    most = rules.item_bytes_max
    if most and GROWTH_MAX * len(stored) > most and (size := item_size(row)) > most:
        raise InvalidRequest(
            f"the row's item size is {size:,} bytes; this table's limit is {most:,}", "item_size"
        )
    if not rules.empty_keys:
        indexed = [column.name for index in table.live_indexes for column in index.columns]
        for name in *table.schema.names, *indexed:
            if (value := row.get(name, 0)) in (None, "", b""):
                raise InvalidRequest(
                    f"this table takes no null or empty value in {name!r}, "
                    "which is a column of its key or of an index",
                    "null_key" if value is None else "empty_key",
                )
