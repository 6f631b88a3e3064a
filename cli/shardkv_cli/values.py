"""Rows as JSON and as text, and back.

Key columns are written plainly, since the table knows their types. Elsewhere a value that JSON
lacks is a mapping with one tag, such as `{"$bytes": "00ff"}` or `{"$set": [1, 2]}`. MongoDB's tags
are read too. A user's own mapping of either shape gains one more `$`, which reading removes.
"""

import json
import math
import re
import reprlib
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, partial
from typing import Any
from uuid import UUID

from shardkv_proto.encoding.indexes import IndexColumn
from shardkv_proto.encoding.schema import Column, Schema
from shardkv_proto.encoding.shell import plain as plain
from shardkv_proto.encoding.text import TYPE_NAMES, parse_text
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, INT_MIN, NESTING_MAX

_NATIVE = frozenset({str, int, bool, type(None)})
# The tags that hold text, each with the type that it is read as: ours, and then MongoDB's.
_TEXT_TAGS = {name: name for name in ("bytes", "timestamp", "uuid", "float", "decimal")}
_TEXT_TAGS |= {"oid": "str", "date": "timestamp", "numberInt": "int", "numberLong": "int"}
_TEXT_TAGS |= {"numberDouble": "float", "numberDecimal": "decimal"}
_TAG = re.compile(rf"\$+({'|'.join(_TEXT_TAGS)}|set|binary)")
# JSON allows these raw, but a terminal acts on them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def tagged(value: Any) -> Any:
    """A value for JSON, in a form that tells its type."""
    kind = type(value)
    if kind in _NATIVE or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return list(map(tagged, value))
    if isinstance(value, set | frozenset):
        return {"$set": tagged(sorted(value))}
    if isinstance(value, Mapping):
        return _escaped({name: tagged(item) for name, item in value.items()})
    return {f"${TYPE_NAMES[kind]}": plain(value)}


def _escaped(mapping: dict[str, Any]) -> dict[str, Any]:
    if len(mapping) == 1 and _TAG.fullmatch(name := next(iter(mapping))):
        return {f"${name}": mapping[name]}
    return mapping


def row_for_json(schema: Schema, row: Mapping[str, Any]) -> dict[str, Any]:
    keys = schema.names
    return _escaped({name: (plain if name in keys else tagged)(v) for name, v in row.items()})


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def dump_json(value: Any) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", _encode(value))


def as_text(value: Any) -> str:
    """A value for a cell of a table or a CSV file."""
    simple = tagged(value) if isinstance(value, list | set | Mapping) else plain(value)
    return simple if isinstance(simple, str) else dump_json(simple)


def describe_key(values: Iterable[Any]) -> str:
    return ", ".join(map(as_text, values))


def _read_mapping(pairs: list[tuple[str, Any]]) -> Any:
    if len(pairs) == 1 and (tag := _TAG.fullmatch(pairs[0][0])):
        name, value = pairs[0]
        return {name[1:]: value} if name.startswith("$$") else _read_tag(tag[1], value)
    if len(mapping := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidRequest(f"field {twice!r} is given twice")
    return mapping


def _read_tag(tag: str, value: Any) -> Any:
    with suppress(ValueError, TypeError, OverflowError):
        match tag, value:
            case _, str() if tag in _TEXT_TAGS:
                return parse_text(_TEXT_TAGS[tag], value)
            case "set", list() if bool not in map(type, value):  # A set takes true for 1.
                return set(value)
            case "date", int() if type(value) is int:
                return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=value)
            case "binary", {"base64": str(text), "subType": str(kind)}:
                data = b64decode(text, validate=True)
                return UUID(bytes=data) if kind in ("4", "04") else data
            case "timestamp", {"t": int(), "i": int()}:  # MongoDB's is a place in its log.
                return {"$timestamp": value}
    raise InvalidRequest(f"${tag} cannot hold {reprlib.repr(value)}; for a field, write $${tag}")


def read_number(text: str) -> float | Decimal:
    """A float if the digits are a float's, printed at any length, and otherwise a decimal."""
    number = float(text)
    if (len(text) < 16 and "e" not in text.lower()) or repr(number) == text:
        return number
    written = Decimal(text)
    printed = f"{number:.{len(written.as_tuple().digits) - 1}e}", repr(number)
    return (
        number if written in map(Decimal, printed) and not text.lstrip("-").isdigit() else written
    )


@cache
def _decoder(number: Callable[[str], Any]) -> json.JSONDecoder:
    def whole(text: str) -> Any:
        return n if len(text) <= 20 and INT_MIN <= (n := int(text)) <= INT_MAX else number(text)

    ints = int if number is float else whole
    return json.JSONDecoder(object_pairs_hook=_read_mapping, parse_float=number, parse_int=ints)


def load_json(text: str, number: Callable[[str], Any] = read_number) -> Any:
    """`number` reads numbers other than ints. A value's limits are checked when it is encoded."""
    try:
        return _decoder(number).decode(text)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise InvalidRequest(f"not valid JSON: {reason} at column {error.pos + 1}") from None
    except (ArithmeticError, ValueError):
        raise InvalidRequest("a number is too long or too large") from None
    except RecursionError:
        raise InvalidRequest(f"the JSON is past the nesting limit of {NESTING_MAX}") from None


def bare_numbers(value: Any, written: Any, path: str = "") -> Iterator[tuple[str, Any, Any, str]]:
    """The untagged numbers in a list or mapping. `written` is the same JSON, loaded with `str`.

    Each comes as its path, such as `items[].price`, its container, its place there and its digits.
    """
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        inner = f"{path}[]" if isinstance(place, int) else f"{path}.{place}" if path else place
        if isinstance(item, dict | list):
            yield from bare_numbers(item, written[place], inner)
        elif type(item) in (int, float, Decimal) and type(written[place]) in (int, str):
            yield inner, value, place, str(written[place])


def as_type(type_name: str, value: Any) -> Any:
    """Text read as the type, or a value that has the type already."""
    if isinstance(value, str) or (type_name == "decimal" and type(value) in (int, float)):
        return parse_text(type_name, str(value))
    if type_name == "float" and type(value) is int and abs(value) <= 1 << 53:
        return float(value)
    if type_name == "float" and type(value) is Decimal:
        return float(parse_text("decimal", str(value)))  # In range, so neither 0 nor infinite.
    if TYPE_NAMES.get(type(value)) != type_name:
        raise InvalidRequest(f"{reprlib.repr(plain(value))} is not of type {type_name}")
    return value


def key_value(column: Column | IndexColumn, value: Any, role: str = "key column") -> Any:
    try:
        return as_type(column.type, value)
    except InvalidRequest as error:
        raise InvalidRequest(f"{role} {column.name!r}: {error}") from None


field_value = partial(key_value, role="column")


def parse_prefix(schema: Schema, texts: Sequence[str]) -> tuple[Any, ...]:
    if len(texts) > len(schema.columns):
        raise schema.wrong_arity(len(texts))
    return tuple(map(key_value, schema.columns, texts))


def parse_key(schema: Schema, texts: Sequence[str]) -> tuple[Any, ...]:
    if len(texts) != len(schema.columns):
        raise schema.wrong_arity(len(texts))
    return parse_prefix(schema, texts)
