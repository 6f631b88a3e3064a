"""Values and rows, from protobuf and to it."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from google.protobuf.timestamp_pb2 import Timestamp

from shardkv.values import Row
from shardkv_proto.encoding.decimals import EXACT, exact_decimal
from shardkv_proto.encoding.rows import fit_one_set
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import KEY_COLUMNS_MAX, ROW_BYTES_MAX
from shardkv_proto.v1 import kv_pb2 as kv

_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([Ee][+-]?[0-9]+)?")


def read_value(value: kv.Value) -> Any:
    kind = value.WhichOneof("kind")
    try:
        match kind:
            case None:
                return None
            case "timestamp":
                return read_time(value.timestamp)
            case "uuid":
                return UUID(value.uuid)
            case "decimal":
                return _read_decimal(value.decimal)
            case "list":
                return _read_items(value.list, kind)
            case "set":
                return _read_set(value.set)
            case "mapping":
                return read_fields(value.mapping.fields)
            case _:
                return getattr(value, kind)
    except (ValueError, OverflowError) as error:
        raise InvalidRequest(f"a {kind} is malformed: {error}") from None


def read_time(time: Timestamp) -> datetime:
    try:
        return time.ToDatetime(UTC)
    except (ValueError, OverflowError) as error:
        raise InvalidRequest(f"a timestamp is malformed: {error}") from None


def read_fields(fields: Mapping[str, kv.Value]) -> dict[str, Any]:
    return {name: read_value(fields[name]) for name in sorted(fields)}


def read_key(values: Sequence[kv.Value]) -> list[Any]:
    """Or the prefix of one."""
    if len(values) > KEY_COLUMNS_MAX:
        raise InvalidRequest(f"a key has up to {KEY_COLUMNS_MAX} values, not {len(values):,}")
    return list(map(read_column, values))


def read_column(value: kv.Value) -> Any:
    if (kind := value.WhichOneof("kind")) in ("list", "set", "mapping"):
        raise InvalidRequest(f"no column of a key or an index holds a {kind}")
    return read_value(value)


def _read_decimal(text: str) -> Decimal:
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"{reprlib.repr(text)} is not a number such as 19.90 or -1.5E+30")
    return exact_decimal(text)


def _read_items(message: kv.List, kind: str) -> list[Any]:
    if len(message.items) > ROW_BYTES_MAX:
        raise InvalidRequest(f"a {kind} holds more than the row limit of 1 MiB")
    return list(map(read_value, message.items))


def _read_set(message: kv.List) -> set[Any]:
    """The kinds are checked first, since Python would take true for a repeat of 1."""
    elements = _read_items(message, "set")
    if not fit_one_set(elements):
        raise ValueError("its elements are not of one kind that a set can hold")
    return set(elements)


def rough_size(row: Row) -> int:
    """In bytes, and far quicker than converting it. Protobuf may take five times as many."""
    return len(msgspec.msgpack.encode(row))


def write_row(message: kv.Row, row: Row) -> None:
    _write_header(message, row.version, row.expiry_ms)
    for name, value in row.items():
        write_value(message.fields[name], value)


def omit_row(message: kv.Row, version: int, expiry_ms: int) -> None:
    message.Clear()
    message.omitted = True
    _write_header(message, version, expiry_ms)


def _write_header(message: kv.Row, version: int, expiry_ms: int) -> None:
    message.version = version
    if expiry_ms:
        message.expires_at.FromMilliseconds(expiry_ms)


def write_value(message: kv.Value, value: object) -> None:
    """Fill a message in place, since nested messages are otherwise copied at every level."""
    match value:
        case bool():
            message.boolean = value
        case int():
            message.integer = value
        case float():
            message.real = value
        case str():
            message.text = value
        case bytes():
            message.binary = value
        case datetime():
            message.timestamp.FromDatetime(value)
        case UUID():
            message.uuid = str(value)
        case Decimal():
            message.decimal = EXACT.to_sci_string(value)
        case set():
            message.set.SetInParent()
            for element in sorted(value):
                write_value(message.set.items.add(), element)
        case list():
            message.list.SetInParent()
            for item in value:
                write_value(message.list.items.add(), item)
        case dict():
            message.mapping.SetInParent()
            for name, item in value.items():
                write_value(message.mapping.fields[name], item)
