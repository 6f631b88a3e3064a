"""The order-preserving encoding of key values. `docs/formats.md` has the specification.

Encoded values compare as bytes the way the values compare, and none is a prefix of another. So
they can be joined into keys, and inverting the bytes of one reverses its order.
"""

import math
import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, TypeAlias
from uuid import UUID

from shardkv_proto.encoding.decimals import EXACT, EXPONENT_MIN, exact_decimal, normal_decimal
from shardkv_proto.limits import INT_MAX, INT_MIN

KeyType: TypeAlias = Literal["str", "int", "float", "decimal", "bytes", "timestamp", "uuid"]
KeyValue: TypeAlias = str | int | float | Decimal | bytes | datetime | UUID

# Sorts after every position, and still fits an LMDB key behind a prefix.
END = b"\xff" * 501

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SIGN = 1 << 63
_ALL_BITS = (1 << 64) - 1
_TERMINATOR = b"\x00\x01"
_INVERTED = bytes(range(255, -1, -1))
_DOUBLE = struct.Struct(">d")
_NEGATIVE, _ZERO, _POSITIVE = b"\x01", b"\x02", b"\x03"


def invert(encoded: bytes) -> bytes:
    return encoded.translate(_INVERTED)


def escape(raw: bytes) -> bytes:
    """The bytes that begin the encoding of everything that starts with `raw`."""
    return raw.replace(b"\x00", b"\x00\xff")


def after_prefix(prefix: bytes) -> bytes:
    """The first byte string after all that start with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else END


def _encode_str(value: object) -> bytes:
    if not isinstance(value, str):
        raise TypeError
    return escape(value.encode()) + _TERMINATOR


def _encode_bytes(value: object) -> bytes:
    if not isinstance(value, bytes):
        raise TypeError
    return escape(value) + _TERMINATOR


def _encode_int(value: object) -> bytes:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError
    if not INT_MIN <= value <= INT_MAX:
        raise ValueError("it does not fit 64 bits")
    return (value + _SIGN).to_bytes(8)


def _encode_float(value: object) -> bytes:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError
    if math.isnan(value):
        raise ValueError("NaN has no place in an order")
    if float(value) != value:
        raise ValueError("a float cannot hold it exactly")
    bits = int.from_bytes(_DOUBLE.pack(value + 0.0))  # Adding zero turns -0.0 into 0.0.
    return (bits ^ (_ALL_BITS if bits & _SIGN else _SIGN)).to_bytes(8)


def _encode_decimal(value: object) -> bytes:
    if not isinstance(value, Decimal | int) or isinstance(value, bool):
        raise TypeError
    number = EXACT.normalize(exact_decimal(value))
    if not number:
        return _ZERO
    digits = number.as_tuple().digits
    pairs = (
        1 + 10 * high + low for high, low in zip(digits[::2], (*digits[1::2], 0), strict=False)
    )
    size = (number.adjusted() - EXPONENT_MIN).to_bytes(2) + bytes([*pairs, 0])
    return _NEGATIVE + invert(size) if number.is_signed() else _POSITIVE + size


def _decode_decimal(data: bytes) -> tuple[Decimal, int]:
    if data.startswith(_ZERO):
        return Decimal(0), 1
    sign, size = ("-", invert(data[1:])) if data.startswith(_NEGATIVE) else ("", data[1:])
    end = size.index(0, 2)
    digits = "".join(f"{pair - 1:02}" for pair in size[2:end])
    exponent = int.from_bytes(size[:2]) + EXPONENT_MIN + 1
    return normal_decimal(f"{sign}0.{digits}E{exponent}"), end + 2


def _encode_timestamp(value: object) -> bytes:
    if not isinstance(value, datetime):
        raise TypeError
    if value.tzinfo is None or value.utcoffset() is None:
        raise ValueError("it has no time zone")
    return _encode_int((value.astimezone(UTC) - _EPOCH) // _MICROSECOND)


def _encode_uuid(value: object) -> bytes:
    if not isinstance(value, UUID):
        raise TypeError
    return value.bytes


# Each raises TypeError for a value of another type, and ValueError or OverflowError for one that
# has no encoding.
ENCODERS: dict[KeyType, Callable[[object], bytes]] = {
    "str": _encode_str,
    "int": _encode_int,
    "float": _encode_float,
    "decimal": _encode_decimal,
    "bytes": _encode_bytes,
    "timestamp": _encode_timestamp,
    "uuid": _encode_uuid,
}


def decode_value(key_type: KeyType, data: bytes) -> tuple[Any, int]:
    """The value that `data` starts with, and its length in bytes.

    Raises ValueError or OverflowError if it starts with none.
    """
    if key_type in ("str", "bytes"):
        length = data.index(_TERMINATOR)
        raw = data[:length].replace(b"\x00\xff", b"\x00")
        return raw.decode() if key_type == "str" else raw, length + len(_TERMINATOR)
    if key_type == "decimal":
        return _decode_decimal(data)
    if key_type == "uuid":
        return UUID(bytes=data[:16]), 16
    if len(data) < 8:
        raise ValueError("the value is cut short")
    bits = int.from_bytes(data[:8])
    if key_type == "float":
        return _DOUBLE.unpack((bits ^ (_SIGN if bits & _SIGN else _ALL_BITS)).to_bytes(8))[0], 8
    number = bits - _SIGN
    return number if key_type == "int" else _EPOCH + number * _MICROSECOND, 8
