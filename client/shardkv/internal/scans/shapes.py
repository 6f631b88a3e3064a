"""A scan or a query as `shardkv slow` shows it: its fields and tests, and none of its values."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.msgpack import encode

from shardkv.internal.requests.calls import Network
from shardkv.internal.requests.drafts import key_values
from shardkv.internal.requests.tracing import Tracer
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.expressions.comparisons import type_name
from shardkv_proto.expressions.logic import junction
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.tree import (
    And,
    Compare,
    Condition,
    Default,
    Exists,
    IsSetOf,
    IsType,
    Not,
    Operand,
    Size,
    Sum,
    Value,
)
from shardkv_proto.records import Table
from shardkv_proto.reports.slow import TERMS_MAX, Kind, Shape, Term

FILTER_CHARACTERS_MAX = 300
_FIELD_BYTES_MAX = 255
_DEPTH_MAX = 6
_READINGS_MAX = 6  # The command line compares with one value as each type that it could be.

BOUNDS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<=", "starts_with": "starts_with"}
_RANGE_OPTIONS = ("prefix", "within", "segment", "reverse", *BOUNDS)


def tracer_for(
    network: Network,
    kind: Kind,
    table: Table,
    options: Mapping[str, Any],
    condition: Condition | None,
    *,
    index: Index | None = None,
    where: bytes = b"",
    is_dynamodb: bool = False,
) -> Tracer:
    """The options are those of a scan or a query, and have been checked."""
    names = [column.name for column in (index or table.schema).columns]
    given = _given(names, options.get("prefix"))
    tests = [(name, "=") for name in (*_given(table.schema.names, options.get("within")), *given)]
    tests += [(names[len(given)], BOUNDS[b]) for b in BOUNDS if options.get(b) is not None]
    texts = [f"{name} {operator} ?" for name, operator in tests]
    terms = [Term(name, "=" if operator == "=" else "range") for name, operator in tests]
    if condition is not None:
        joined = junction(And((condition,)))
        assert joined is not None
        is_alone = len(texts) + len(joined.conditions) == 1
        texts += [_text(part, 0 if is_alone else 1) for part in joined.conditions]
        terms += filter(None, map(_term, joined.conditions))
    text = " and ".join(texts)
    if len(text) > FILTER_CHARACTERS_MAX:
        text = text[:FILTER_CHARACTERS_MAX] + "..."
    kept = [term for term in dict.fromkeys(terms) if len(term.field.encode()) <= _FIELD_BYTES_MAX]
    name = index.name if index else ""
    shape = encode(Shape(kind, name, text, tuple(kept[:TERMS_MAX]), is_dynamodb))
    query = table.id, hash(where), hash(repr([*map(options.get, _RANGE_OPTIONS)]))
    is_first = options.get("cursor") is None and options.get("after") is None
    return network.tracers.for_page(shape, query, is_first)


def _given(names: Sequence[str], prefix: Any) -> Sequence[str]:
    return () if prefix is None else names[: len(key_values(prefix))]


def _types(compare: Compare) -> list[str]:
    values = (each for each in compare.right[:_READINGS_MAX] if isinstance(each, Value))
    return [type_name(each.decode()) for each in values]


def _operator(compare: Compare) -> str:
    if compare.operator != "=" or len(compare.right) == 1:
        return compare.operator
    return "=" if len(set(_types(compare))) == len(compare.right) else "in"


def _term(condition: Condition) -> Term | None:
    if not (isinstance(condition, Compare) and isinstance(condition.left, Path)):
        return None
    types = _types(condition)
    if not types or "null" in types or not all(type(each) is Value for each in condition.right):
        return None
    field, likeliest = str(condition.left), min(types, key=lambda t: (t == "bytes", t == "str"))
    match _operator(condition):
        case "=" | "in" | "contains" as test:
            return Term(field, test, likeliest)
    return Term(field, "range", likeliest)


def _text(condition: Condition, depth: int) -> str:
    if (joined := junction(condition)) is not None:
        if depth >= _DEPTH_MAX:
            return "(...)"
        if not joined.conditions:
            return "true" if isinstance(joined, And) else "false"
        word = " and " if isinstance(joined, And) else " or "
        text = word.join(_text(part, depth + 1) for part in joined.conditions)
        return f"({text})" if depth and len(joined.conditions) > 1 else text
    match condition:
        case Not(Compare("=", left) as test):
            operator = "!=" if _operator(test) == "=" else "not in"
            return f"{_operand(left)} {operator} {_right(test)}"
        case Not(test):
            return f"not {_text(test, depth + 1)}"
        case Compare(_, left):
            return f"{_operand(left)} {_operator(condition)} {_right(condition)}"
        case Exists(path):
            return f"{path} exists"
        case IsType(path) | IsSetOf(path):
            return f"{path} is of type ?"
    return "..."


def _right(compare: Compare) -> str:
    if _operator(compare) == "in":
        return "(?)"
    return _operand(compare.right[0]) if compare.right else "?"


def _operand(operand: Operand) -> str:
    match operand:
        case Path():
            return str(operand)
        case Default(path):
            return str(path)
        case Size(path):
            return f"size({path})"
        case Sum(left, right, subtracts):
            return f"{_operand(left)} {'-' if subtracts else '+'} {_operand(right)}"
    return "?"
