"""Rows as JSON and as text, and back.

Key columns are written plainly, since the table knows their types. Elsewhere a value that JSON
lacks is a mapping with one tag: `{"$bytes": "00ff"}`, `{"$timestamp": ...}`, `{"$uuid": ...}` or
`{"$float": "nan"}`. A user's own mapping of that shape gains one more `$`, which reading removes.
"""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.indexes import IndexColumn
from shardkv_proto.limits import NESTING_MAX
from shardkv_proto.schema import Column, Schema
from shardkv_proto.shell import plain as plain
from shardkv_proto.text import TYPE_NAMES, parse_text

_NATIVE = frozenset({str, int, bool, type(None)})
_TAG = re.compile(r"\$+(bytes|timestamp|uuid|float)")
# JSON allows these raw, but a terminal acts on them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def tagged(value: Any) -> Any:
    """A value for JSON, in a form that tells its type."""
    kind = type(value)
    if kind in _NATIVE or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return list(map(tagged, value))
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
    simple = tagged(value) if isinstance(value, list | Mapping) else plain(value)
    return simple if isinstance(simple, str) else dump_json(simple)


def describe_key(values: Iterable[Any]) -> str:
    return ", ".join(map(as_text, values))


def _read_mapping(pairs: list[tuple[str, Any]]) -> Any:
    if len(pairs) == 1 and (tag := _TAG.fullmatch(pairs[0][0])):
        name, value = pairs[0]
        if name.startswith("$$"):
            return {name[1:]: value}
        if not isinstance(value, str):
            raise InvalidRequest(f"the tag {name} takes a string; for a field, write ${name}")
        return parse_text(tag[1], value)
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        names = sorted(name for name, _ in pairs)
        twice = next(name for name, following in pairwise(names) if name == following)
        raise InvalidRequest(f"field {twice!r} is given twice")
    return mapping


def _read_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InvalidRequest(f"{reprlib.repr(text)} is too large for a float")
    return number


_decode = json.JSONDecoder(object_pairs_hook=_read_mapping, parse_float=_read_float).decode


def load_json(text: str) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise InvalidRequest(f"not valid JSON: {reason} at column {error.pos + 1}") from None
    except ValueError:
        raise InvalidRequest("an integer does not fit 64 bits") from None
    except RecursionError:
        raise InvalidRequest(f"the JSON is past the nesting limit of {NESTING_MAX}") from None


def as_type(type_name: str, value: Any) -> Any:
    """Text read as the type, or a value that has the type already."""
    if isinstance(value, str):
        return parse_text(type_name, value)
    if type_name == "float" and type(value) is int and abs(value) <= 1 << 53:
        return float(value)
    if TYPE_NAMES.get(type(value)) != type_name:
        raise InvalidRequest(f"{reprlib.repr(tagged(value))} is not of type {type_name}")
    return value


def key_value(column: Column, value: Any) -> Any:
    try:
        return as_type(column.type, value)
    except InvalidRequest as error:
        raise InvalidRequest(f"key column {column.name!r}: {error}") from None


def field_value(column: Column | IndexColumn, text: str) -> Any:
    try:
        return parse_text(column.type, text)
    except InvalidRequest as error:
        raise InvalidRequest(f"column {column.name!r}: {error}") from None


def parse_prefix(schema: Schema, texts: Sequence[str]) -> tuple[Any, ...]:
    if len(texts) > len(schema.columns):
        raise schema.wrong_arity(len(texts))
    return tuple(map(key_value, schema.columns, texts))


def parse_key(schema: Schema, texts: Sequence[str]) -> tuple[Any, ...]:
    if len(texts) != len(schema.columns):
        raise schema.wrong_arity(len(texts))
    return parse_prefix(schema, texts)
