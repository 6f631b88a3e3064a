"""Attribute values, to and from what a row holds.

A number is an int if it is whole and fits, and otherwise a decimal. What DynamoDB has no type for,
such as a timestamp, is shown as a string.
"""

import math
import re
from binascii import a2b_base64
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Any, TypeAlias
from uuid import UUID

from shardkv_gateway.dynamodb.errors import (
    OVERFLOW,
    TOO_DEEP,
    TOO_PRECISE,
    UNDERFLOW,
    invalid,
    invalid_parameter,
    malformed,
)
from shardkv_proto.encoding.decimals import DIGITS_MAX, EXACT, as_printed, normal_decimal
from shardkv_proto.limits import INT_MAX, INT_MIN

Value: TypeAlias = dict[str, Any]  # As in JSON, such as {"N": "1.5"}. Bytes are yet to be base64.
Item: TypeAlias = dict[str, Value]

LEVELS_MAX = 32
NAME_BYTES_MAX = 65_535
EXPONENTS = -130, 125  # Of a number's first digit.

_NUMBER = re.compile(r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_SMALL_INT_DIGITS = 18
_SHORT_NAME = NAME_BYTES_MAX // 4  # So many characters fit, whichever they are.
_JSON_TYPES: dict[str, type] = {
    **dict.fromkeys(("S", "N", "B"), str),
    **dict.fromkeys(("SS", "NS", "BS", "L"), list),
    **dict.fromkeys(("BOOL", "NULL"), bool),
    "M": dict,
}
TAGS = frozenset(_JSON_TYPES)
_EMPTY_SETS = {
    "SS": "An string set  may not be empty",
    "NS": "An number set  may not be empty",
    "BS": "Binary sets should not be empty",
}


def check_name(name: str) -> None:
    if not name:
        raise invalid_parameter("Empty attribute name")
    if len(name.encode()) > NAME_BYTES_MAX:
        raise invalid_parameter(
            f"Attribute name is too large, must be less than {NAME_BYTES_MAX + 1} bytes"
        )


def read_item(item: Mapping[str, Any], level: int = 1) -> dict[str, Any]:
    for name in item:
        if not 0 < len(name) <= _SHORT_NAME:
            check_name(name)
    return {name: read_value(value, level) for name, value in item.items()}


def read_value(value: Any, level: int = 1) -> Any:
    try:
        [(tag, content)] = value.items()
        is_plain = type(content) is _JSON_TYPES[tag]
    except (AttributeError, ValueError, KeyError):
        is_plain = False
    if not is_plain:
        tag, content = _only_member(value)
    if tag == "S" or tag == "BOOL":
        return content
    if tag == "N":
        return read_number(content)
    if tag == "B":
        return _read_binary(content)
    if tag == "NULL":
        if not content:
            raise invalid_parameter("Null attribute value types must have the value of true")
        return None
    if tag in _EMPTY_SETS:
        return _read_set(tag, content)
    if content and level >= LEVELS_MAX:
        raise invalid(TOO_DEEP)
    if tag == "M":
        return read_item(content, level + 1)
    return [read_value(each, level + 1) for each in content]


def _only_member(value: Any) -> tuple[str, Any]:
    """Members that are null or unknown count as absent."""
    if value is not None and type(value) is not dict:
        raise malformed("An AttributeValue must be a JSON object")
    members = [(t, each) for t, each in (value or {}).items() if t in TAGS and each is not None]
    for tag, content in members:
        if type(content) is not _JSON_TYPES[tag]:
            raise malformed(f"Unexpected JSON type for the {tag} member of an AttributeValue")
    if len(members) != 1:
        fault = "has more than one datatypes set" if members else "is empty"
        raise invalid(
            f"Supplied AttributeValue {fault}, must contain exactly one of the supported datatypes"
        )
    return members[0]


def read_number(text: str) -> int | Decimal:
    if len(text) <= _SMALL_INT_DIGITS and text.isascii() and text.isdigit():
        return int(text)
    if not (match := _NUMBER.fullmatch(text)):
        shown = f": {text}" if text else ""
        raise invalid(f"The parameter cannot be converted to a numeric value{shown}")
    if not (digits := match[1].replace(".", "").strip("0")):
        return 0
    if len(digits) > DIGITS_MAX:
        raise invalid(TOO_PRECISE)
    try:
        exponent = (number := Decimal(text)).adjusted()
    except InvalidOperation:
        raise invalid(UNDERFLOW if "e-" in text.lower() else OVERFLOW) from None
    if not EXPONENTS[0] <= exponent <= EXPONENTS[1]:
        raise invalid(UNDERFLOW if exponent < 0 else OVERFLOW)
    is_int = INT_MIN <= number <= INT_MAX and number == int(number)
    return int(number) if is_int else normal_decimal(number)


def _read_binary(text: str) -> bytes:
    try:
        return a2b_base64(text, strict_mode=True)
    except ValueError as error:
        raise malformed(f"A binary value is not valid Base64: {error}") from None


def _read_set(tag: str, texts: list[Any]) -> set[Any]:
    if not texts:
        raise invalid_parameter(_EMPTY_SETS[tag])
    if set(map(type, texts)) != {str}:
        raise malformed(f"The elements of {tag} must be JSON strings")
    elements = set(
        texts if tag == "SS" else map(read_number if tag == "NS" else _read_binary, texts)
    )
    if len(elements) == len(texts):
        return elements
    if tag == "NS":
        raise invalid("Input collection contains duplicates")
    kind = "of type BS" if tag == "BS" else ""
    raise invalid_parameter(f"Input collection [{', '.join(texts)}]{kind} contains duplicates.")


def levels_of(value: Any) -> int:
    inner = value.values() if type(value) is dict else value if type(value) is list else ()
    return 1 + max(map(levels_of, inner), default=0)


def show_item(row: Mapping[str, Any]) -> Item:
    return {
        name: {"S": value} if type(value) is str else _SHOWN[type(value)](value)
        for name, value in row.items()
    }


def show_value(value: Any) -> Value:
    return _SHOWN[type(value)](value)


def tag_of(value: Any) -> str:
    if type(value) in (list, dict):
        return "L" if type(value) is list else "M"
    return next(iter(show_value(value)))


def show_number(number: int | float | Decimal) -> str:
    """In full, with no exponent and no trailing zeros."""
    exact = as_printed(number)
    return format(EXACT.normalize(exact), "f") if exact else "0"


def _show_set(elements: set[Any]) -> Value:
    shown = [member for each in sorted(elements) for member in show_value(each).items()]
    if len({tag for tag, _ in shown}) != 1:  # Only another API can have stored such a set.
        return {"L": [{tag: content} for tag, content in shown]}
    return {f"{shown[0][0]}S": [content for _, content in shown]}


_SHOWN: dict[type, Callable[[Any], Value]] = {
    str: lambda value: {"S": value},
    int: lambda value: {"N": str(value)},
    Decimal: lambda value: {"N": show_number(value)},
    float: lambda value: {"N": show_number(value)} if math.isfinite(value) else {"S": str(value)},
    bytes: lambda value: {"B": value},
    bool: lambda value: {"BOOL": value},
    type(None): lambda value: {"NULL": True},
    list: lambda value: {"L": list(map(show_value, value))},
    dict: lambda value: {"M": show_item(value)},
    set: _show_set,
    datetime: lambda value: {"S": value.isoformat(timespec="microseconds")},
    UUID: lambda value: {"S": str(value)},
}
