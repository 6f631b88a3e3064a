"""Conditions on a row's fields, which nodes evaluate during a scan.

A missing field is null. Ints and floats compare with each other; values of any other two types
are unequal and have no order. `!=` matches exactly the rows that `=` does not.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from msgspec import Struct

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import SCAN_CONDITIONS_MAX, SCAN_FIELDS_MAX
from shardkv_proto.rows import decode_fields, encode_fields
from shardkv_proto.text import TYPE_NAMES, parse_text

Where: TypeAlias = tuple[str, str, Any]
Predicate: TypeAlias = Callable[[Mapping[str, Any]], bool]


def _equal(left: object, right: object) -> bool:
    """Python's equality, except that a bool is no number, however deeply it is nested."""
    if left != right:
        return False
    if isinstance(left, list) and isinstance(right, list):
        return all(map(_equal, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return all(_equal(item, right[name]) for name, item in left.items())
    return isinstance(left, bool) == isinstance(right, bool)


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": _equal,
    "!=": _equal,  # Negated as a whole, so that it also matches values of other types.
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "starts_with": lambda stored, start: stored.startswith(start),
}


class Text(Struct, frozen=True):
    """An operand that is read as the type of whichever value it is compared with."""

    text: str


def encode_where(conditions: Iterable[Sequence[Any]]) -> bytes:
    """Check and encode `(field, operator, value)` conditions, all of which must hold."""
    items = []
    for condition in conditions:
        match condition:
            case (field, comparison, Text(text)):
                items.append([field, comparison, text, True])
            case (field, comparison, value):
                items.append([field, comparison, value, False])
            case _:
                raise InvalidRequest(f"a filter is (field, operator, value), unlike {condition!r}")
    encoded = encode_fields({"where": items}) if items else b""
    compile_where(encoded)
    return encoded


def compile_where(encoded: bytes) -> Predicate | None:
    if not encoded:
        return None
    items = decode_fields(encoded).get("where")
    if not isinstance(items, list):
        raise InvalidRequest("the filter is malformed")
    if len(items) > SCAN_CONDITIONS_MAX:
        raise InvalidRequest(
            f"the filter has {len(items):,} conditions; the limit is {SCAN_CONDITIONS_MAX}"
        )
    tests = [_compile(item) for item in items]
    return tests[0] if len(tests) == 1 else lambda row: all(test(row) for test in tests)


def check_projection(names: Sequence[str]) -> None:
    if len(names) > SCAN_FIELDS_MAX:
        raise InvalidRequest(
            f"the scan asks for {len(names):,} fields; the limit is {SCAN_FIELDS_MAX:,}"
        )


def _compile(item: object) -> Predicate:
    match item:
        case [str(field), str(comparison), value, bool(is_text)] if comparison in _COMPARISONS:
            operands = _readings(str(value)) if is_text else _typed(value)
        case [str(), comparison, _, _]:
            raise InvalidRequest(f"unknown operator {comparison!r}: use = != < <= > or >=")
        case _:
            raise InvalidRequest("a filter is (field, operator, value), and the field a string")

    if comparison not in ("=", "!="):
        ordered = (str, bytes) if comparison == "starts_with" else TYPE_NAMES
        operands = {kind: operand for kind, operand in operands.items() if kind in ordered}
        if not operands:
            raise InvalidRequest(f"{comparison} cannot compare {field!r} with {value!r}")
    compare, negated = _COMPARISONS[comparison], comparison == "!="

    def test(row: Mapping[str, Any]) -> bool:
        stored = row.get(field)
        kind = type(stored)
        return (kind in operands and compare(stored, operands[kind])) != negated

    return test


def _typed(value: object) -> dict[type, Any]:
    """The operand to use against each type of stored value."""
    return {int: value, float: value} if type(value) in (int, float) else {type(value): value}


def _readings(text: str) -> dict[type, Any]:
    operands: dict[type, Any] = {type(None): None} if text == "null" else {}
    for kind, type_name in TYPE_NAMES.items():
        with suppress(InvalidRequest):
            operands[kind] = parse_text(type_name, text)
    if float in operands:
        operands.setdefault(int, operands[float])
    return operands
