"""Compiling one comparison, with the checks that it needs."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from shardkv_cli.filters.checks import Check, Row
from shardkv_cli.filters.mistakes import text_checks
from shardkv_cli.filters.readings import Literal
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.comparisons import TYPES, is_comparable, type_name
from shardkv_proto.expressions.paths import Path, quote
from shardkv_proto.expressions.tree import (
    Compare,
    Condition,
    Default,
    IsType,
    Operand,
    Operator,
    Size,
    Value,
)

Subject: TypeAlias = Path | Size
Side: TypeAlias = Subject | Literal

NULL = Value.of(None, "")
_SIZED = ("str", "bytes", "list", "mapping", "set")


def compare(left: Subject, operator: Operator, right: Sequence[Side]) -> Condition:
    """It holds for any of those on the right. As in Python, a missing field equals null."""
    path = path_of(left)
    fields: list[Operand] = [side for side in right if not isinstance(side, Literal)]
    literals = [_readings(left, operator, side) for side in right if isinstance(side, Literal)]
    subject: Operand = left
    if operator == "=" and (fields or any("null" in readings for readings in literals)):
        subject, fields = _or_null(left), list(map(_or_null, fields))

    def without(*types: str) -> Compare:
        values = (v for readings in literals for name, v in readings.items() if name not in types)
        return Compare(operator, subject, (*fields, *_values(values, path)))

    if operator == "contains" or all(r.get("float") is r.get("decimal") for r in literals):
        return without()
    is_float = IsType(path, ("float",))
    return (is_float & without("int", "decimal")) | (~is_float & without("float"))


def checks_of(
    left: Subject, operator: Operator, right: Sequence[Side], negated: bool, in_list: bool
) -> Iterator[Check]:
    for side in (left, *right):
        if isinstance(side, Size):
            yield _type_check(side.path, _SIZED, "has no size")
        elif isinstance(side, Literal) and isinstance(left, Path):
            if not side.is_quoted:
                yield from text_checks(left, operator, side.text, negated=negated, in_list=in_list)
            elif operator == "contains":
                yield from element_checks(left, side.text, "leave out the quotes")
            yield from _reading_checks(left, operator, side)


def element_checks(path: Path, text: str, advice: str) -> Iterator[Check]:
    """For text that is looked for in a list or set, which may hold it as another type."""
    readings, as_text = Literal(text).readings, Literal(text, is_quoted=True).readings
    if readings.keys() - as_text.keys():
        yield Check(
            Compare("contains", path, _values(readings.values(), path)),
            Compare("contains", path, _values(as_text.values(), path)),
            lambda row: f"{quote(path)} holds {text}, but not as text: {advice}",
        )


def path_of(subject: Subject) -> Path:
    return subject.path if isinstance(subject, Size) else subject


def _or_null(operand: Operand) -> Operand:
    return Default(operand, NULL) if isinstance(operand, Path) else operand


def _values(values: Iterable[Any], path: Path) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(Value.of(value, path) for value in values))


def _readings(left: Subject, operator: Operator, literal: Literal) -> dict[str, Any]:
    if isinstance(left, Path):
        return {name: v for name, v in literal.readings.items() if is_comparable(operator, v)}
    if type(size := literal.readings.get("int")) is not int or operator.isidentifier():
        raise InvalidRequest(
            f"compare the size of {quote(left.path)} with a whole number, as in size(tags)>2"
        )
    return {"int": size}


def _reading_checks(path: Path, operator: Operator, literal: Literal) -> Iterator[Check]:
    types = list(_readings(path, operator, literal))
    if operator == "=" and "null" in types:  # Any field may be null.
        return
    text = reprlib.repr(literal.text)
    if operator == "contains":
        sized = [name for name in types if name in _SIZED]
        yield _type_check(path, [*sized, "list", "set"], f"cannot contain {text}")
    elif operator == "starts_with":
        yield _type_check(path, types, f"cannot start with {text}")
    else:
        yield _type_check(path, types, f"cannot be compared with {text}", literal)


def _type_check(
    path: Path, types: Sequence[str], problem: str, literal: Literal | None = None
) -> Check:
    def explain(row: Row) -> str:
        found = type_name(path.read(row))
        advice = _advice(path, found, literal, row) if literal else "test its value with = or <"
        if found == "mapping":
            advice = f"name a field in it, as in {path}.name=a or {path}.name exists"
        return f"{quote(path)} is of type {found}, which {problem}: {advice}"

    others = tuple(name for name in TYPES if name not in (*types, "null"))
    return Check(IsType(path, others), IsType(path, tuple(types)), explain)


def _advice(path: Path, found: str, literal: Literal, row: Row) -> str:
    if found in ("list", "set"):
        return f"write {path} contains a, {path} not contains a, or size({path})=0"
    if found in Literal(literal.text).readings:
        return "leave out the quotes"
    if literal.text.strip() in row:
        return f"for the field of that name, write field({literal.text.strip()})"
    return {
        "bool": "write true or false",
        "bytes": "write them in hexadecimal, such as 00ff",
        "timestamp": "write an ISO 8601 time, such as 2024-05-31T09:00:00Z",
        "uuid": "write its 32 hexadecimal digits",
    }.get(found, "write a number, such as 1500 or 19.90")
