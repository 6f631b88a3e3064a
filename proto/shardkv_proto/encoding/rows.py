"""Rows as bytes: MessagePack, with a version and an expiry once they are stored."""

import reprlib
import struct
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from msgspec.msgpack import Decoder, Encoder, Ext

from shardkv_proto.encoding.decimals import EXACT, LIMITS, exact_decimal, normal_decimal
from shardkv_proto.encoding.expiry import EXPIRY_MS_MAX, Expiry, expiry_from_field
from shardkv_proto.encoding.scalars import native
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, INT_MIN, NESTING_MAX, ROW_BYTES_MAX

# A stored row is the array of its version, its expiry in milliseconds since 1970 or 0 for never,
# and its fields. The numbers are always written in full, so that they can be read without decoding.
# The expiry is a signed number if it is the row's own, and unsigned if it follows from the table.
# The version is a signed number if the expiry was taken from the table's TTL field.
HEADER = struct.Struct(">BBQBQ")
_ARRAY_OF_3, _UINT64, _INT64 = 0x93, 0xCF, 0xD3
HEADER_START = bytes([_ARRAY_OF_3, _UINT64])
_VERSION, EXPIRY = slice(2, 10), slice(11, 19)
NO_EXPIRY = bytes(8)

_UUID_EXT, _DECIMAL_EXT, _SET_EXT = 1, 2, 3
_SET_KINDS = ({int, Decimal}, {int, float}, {str}, {bytes}, {datetime}, {UUID})
_MALFORMED = (msgspec.DecodeError, ValueError, TypeError, ArithmeticError, RecursionError)
_PLAIN_TYPES = frozenset({str, float, bool, bytes, type(None)})
_SHORT_LIST_ITEMS = 4
_EMPTY_LIST, _EMPTY_MAPPING = msgspec.Raw(b"\x90"), msgspec.Raw(b"\x80")  # Shared, to spare memory.


def _decode_ext(code: int, data: memoryview) -> UUID | Decimal | set[Any]:
    if code == _DECIMAL_EXT:
        return exact_decimal(str(data, "ascii"))
    if code == _SET_EXT:
        return set(_decode_list(data))
    if code == _UUID_EXT:
        return UUID(bytes=bytes(data))
    raise ValueError(f"unknown extension type {code}")


_encode = Encoder().encode
_decode = Decoder(dict[str, Any], ext_hook=_decode_ext).decode
_decode_list = Decoder(list[Any], ext_hook=_decode_ext).decode
_decode_any = Decoder(ext_hook=_decode_ext).decode
decode_stored = Decoder(tuple[int, int, dict[str, Any]], ext_hook=_decode_ext).decode


def _packable(value: object, field: str, depth: int) -> object:
    """Check a value, which msgspec would otherwise quietly turn into a string or a list."""
    # A row can hold a million values, and a node does nothing else while it checks them.
    if type(value) in _PLAIN_TYPES or (type(value) is int and INT_MIN <= value <= INT_MAX):
        return value
    if type(value) is dict:
        return _packable_mapping(value, field, depth)
    if type(value) is list:
        return _packable_list(value, field, depth)
    match value := native(value):
        case None | bool():
            return value
        case Decimal():
            try:
                return Ext(_DECIMAL_EXT, EXACT.to_sci_string(exact_decimal(value)).encode())
            except ValueError:
                held = reprlib.repr(value)
                raise InvalidRequest(f"field {field!r} holds {held}, but {LIMITS}") from None
        case int():
            if not INT_MIN <= value <= INT_MAX:
                raise InvalidRequest(f"field {field!r} holds an integer that does not fit 64 bits")
            return int(value)
        case datetime():
            if value.utcoffset() is None:
                raise InvalidRequest(f"field {field!r} holds a datetime with no time zone")
            utc = value.astimezone(UTC)
            return datetime.combine(utc.date(), utc.timetz())  # Sheds a subclass, such as pandas'.
        case UUID():
            return Ext(_UUID_EXT, value.bytes)
        case str():
            return str.__str__(value)
        case float():
            return float(value)
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case list() | tuple():
            return _packable_list(value, field, depth)
        case Mapping():
            return _packable_mapping(value, field, depth)
        case Set():
            return _packable_set(value, field, depth)
    raise InvalidRequest(
        f"field {field!r} holds a {type(value).__name__}; a value is null, bool, int, float, "
        "Decimal, str, bytes, datetime, UUID, or a list, mapping or set of these"
    )


def fit_one_set(elements: Iterable[object]) -> bool:
    kinds = set(map(type, elements))
    return any(kinds <= kind for kind in _SET_KINDS)


def _packable_set(given: Set[Any], field: str, depth: int) -> Ext:
    """In order, so that equal sets are equal bytes."""
    # Through bytes and back, each element is of a plain type and is what a reader will get.
    items = _decode_list(_encode(_packable_list(list(given), field, depth)))
    if not fit_one_set(items) or any(item != item for item in items):
        kinds = set(map(type, items))
        raise InvalidRequest(
            f"field {field!r} holds a set of {' and '.join(sorted(k.__name__ for k in kinds))}; "
            "a set holds just one of str, bytes, datetime, UUID, Decimal and int, "
            "or float and int, and no NaN"
        )
    return Ext(_SET_EXT, _encode(_packable_list(sorted(set(items)), field, depth)))


def _packable_list(items: Sequence[Any], field: str, depth: int) -> object:
    if depth > NESTING_MAX:
        raise _too_deep(field)
    if len(items) > _SHORT_LIST_ITEMS:
        kinds = set(map(type, items))
        if kinds <= _PLAIN_TYPES or (
            kinds == {int} and min(items) >= INT_MIN and max(items) <= INT_MAX
        ):
            return list(items)
    return [_packable(item, field, depth + 1) for item in items] if items else _EMPTY_LIST


def _packable_mapping(items: Mapping[Any, Any], field: str, depth: int) -> object:
    if depth > NESTING_MAX:
        raise _too_deep(field)
    if not items:
        return _EMPTY_MAPPING
    return {_name(name): _packable(item, field, depth + 1) for name, item in items.items()}


def _too_deep(field: str) -> InvalidRequest:
    return InvalidRequest(f"field {field!r} is past the nesting limit of {NESTING_MAX}", "too_deep")


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidRequest(f"field names must be strings, not {reprlib.repr(name)}")
    return str.__str__(name)


def _is_plain(fields: Mapping[str, Any]) -> bool:
    """Whether it can be encoded as it is, as most rows can."""
    for name, value in fields.items():
        if type(name) is not str or not (
            type(value) in _PLAIN_TYPES or (type(value) is int and INT_MIN <= value <= INT_MAX)
        ):
            return False
    return type(fields) is dict


def encode_fields(fields: Mapping[str, Any]) -> bytes:
    """Check and encode a mapping of names to values."""
    try:
        if not _is_plain(fields):
            fields = {_name(name): _packable(value, name, 1) for name, value in fields.items()}
        body = _encode(fields)
    except (UnicodeEncodeError, OverflowError) as error:
        raise InvalidRequest(f"the row cannot be stored: {error}") from None
    if len(body) > ROW_BYTES_MAX:
        raise InvalidRequest(
            f"the row is {len(body):,} bytes encoded; the row limit is 1 MiB", "item_size"
        )
    return body


def decode_fields(body: bytes) -> dict[str, Any]:
    """Decode bytes from anyone. The values are checked only by encoding them again."""
    try:
        return _decode(body)
    except _MALFORMED as error:
        raise InvalidRequest(f"the row is malformed: {error}") from None


def encode_value(value: object, field: str) -> bytes:
    """Check and encode what a field could hold."""
    try:
        return _encode(_packable(value, field, 1))
    except (UnicodeEncodeError, OverflowError) as error:
        raise InvalidRequest(f"the value for {field!r} cannot be stored: {error}") from None


def decode_value(encoded: bytes) -> Any:
    try:
        return _decode_any(encoded)
    except _MALFORMED as error:
        raise InvalidRequest(f"the value is malformed: {error}") from None


class EncodedRow(NamedTuple):
    """What `encode_row` gave, for a bulk writer that has checked its rows already."""

    position: bytes
    body: bytes
    ttl: Expiry | None = None  # In place of the writer's.


def encode_row(schema: Schema, row: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """A row's position and body."""
    if not isinstance(row, (dict, Mapping)):
        raise InvalidRequest(f"a row is a mapping of names to values, not {type(row).__name__}")
    position = schema.position(schema.key_of(row))
    for column in schema.hashed + schema.ordered:
        # One key has one spelling: 1 is 1.0 and -0.0 is 0.0, and the decimal 1.50 is 1.5.
        if column.type == "float":
            row = {**row, column.name: native(row[column.name]) + 0.0}
        elif column.type == "decimal":
            row = {**row, column.name: normal_decimal(native(row[column.name]))}
    return position, encode_fields(row)


def stored_row(
    version: int, body: bytes, expiry_ms: int = 0, is_own: bool = False, is_from_field: bool = False
) -> bytes:
    first, second = _INT64 if is_from_field else _UINT64, _INT64 if is_own else _UINT64
    return HEADER.pack(_ARRAY_OF_3, first, version, second, expiry_ms) + body


def has_sound_header(stored: bytes) -> bool:
    """For a row from outside, whose version must leave room for later ones."""
    array, first, version, second, expiry_ms = HEADER.unpack_from(stored)
    is_well_formed = array == _ARRAY_OF_3 and {first, second} <= {_UINT64, _INT64}
    return bool(is_well_formed and 0 < version <= INT_MAX // 2 and expiry_ms <= EXPIRY_MS_MAX)


def with_version(stored: bytes, version: int) -> bytes:
    return stored[: _VERSION.start] + version.to_bytes(8) + stored[_VERSION.stop :]


def version_of(stored: bytes) -> int:
    return int.from_bytes(stored[_VERSION])


def highest_version(rows: Iterable[bytes]) -> int:
    """Of stored rows, where an empty one is absent."""
    return int.from_bytes(max([stored[_VERSION] for stored in rows], default=b""))


def expiry_of(stored: bytes) -> int:
    return int.from_bytes(stored[EXPIRY])


def outlives(stored: bytes, other: bytes) -> bool:
    return (expiry_of(stored) or EXPIRY_MS_MAX + 1) > (expiry_of(other) or EXPIRY_MS_MAX + 1)


def has_own_expiry(stored: bytes) -> bool:
    """Whether a write gave the row its expiry, or its lack of one. 0.1.0 did not record that."""
    return stored[EXPIRY.start - 1] == _INT64


def is_expiry_from_field(stored: bytes) -> bool:
    return stored[_VERSION.start - 1] == _INT64


def is_due(stored: bytes, now_ms: int, ttl_field: str) -> bool:
    """An expiry that was taken from a field counts only while the table's TTL field agrees."""
    if stored[EXPIRY] == NO_EXPIRY or expiry_of(stored) > now_ms:
        return False
    if not is_expiry_from_field(stored):
        return True
    value = fields_of(stored).get(ttl_field) if ttl_field else None
    return 0 < expiry_from_field(value, now_ms) <= now_ms


def fields_of(stored: bytes) -> dict[str, Any]:
    return decode_stored(stored)[2]
