"""Testing rows. An absent row is tested as one with no fields."""

import reprlib
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, TypeAlias, assert_never

from msgspec.msgpack import Decoder

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.comparisons import NUMBERS, TYPES, is_comparable, tests, type_name
from shardkv_proto.expressions.equality import Spellings
from shardkv_proto.expressions.operands import reader
from shardkv_proto.expressions.paths import MISSING, Path, Reader, quote
from shardkv_proto.expressions.tree import (
    And,
    Append,
    Cases,
    Compare,
    Condition,
    Default,
    Exists,
    IsSetOf,
    IsType,
    Not,
    Operand,
    Or,
    Size,
    Sum,
    Value,
    decode_tree,
    encode_tree,
    remembering,
    walk,
)
from shardkv_proto.limits import (
    ALTERNATIVES_MAX,
    CONDITIONS_MAX,
    FILTER_CONDITIONS_MAX,
    SEARCHES_MAX,
)

Predicate: TypeAlias = Callable[[Mapping[str, Any]], bool]

_decoder: Decoder[Condition] = Decoder(Condition)


def encode_where(condition: Condition | None) -> bytes:
    """Refuses what a node would. No bytes stand for no condition."""
    if condition is None:
        return b""
    try:
        encoded = encode_tree(condition)
        compile_where(encoded)
    except (InvalidRequest, RecursionError):
        _check(condition, CONDITIONS_MAX)  # The decoder does not say which limit was passed.
        raise
    return encoded


def encode_filter(condition: Condition | None) -> bytes:
    """As `encode_where`, for a condition that a node tests on pages of rows."""
    if condition is not None:
        _check(condition, FILTER_CONDITIONS_MAX)
    return encode_where(condition)


@remembering
def compile_where(encoded: bytes) -> Predicate | None:
    return predicate(decode_tree(_decoder, encoded)) if encoded else None


@remembering
def compile_filter(encoded: bytes) -> Predicate | None:
    return predicate(decode_tree(_decoder, encoded), FILTER_CONDITIONS_MAX) if encoded else None


def predicate(condition: Condition, conditions_max: int = CONDITIONS_MAX) -> Predicate:
    _check(condition, conditions_max)
    spellings = Spellings()
    test = _compile(condition, spellings)

    def test_and_forget(row: Mapping[str, Any]) -> bool:
        try:
            return test(row)
        finally:
            spellings.forget_row()

    # Most conditions spell nothing, and a scan is spared a call for each row.
    spells = spellings.has_constants or any(map(_may_spell, walk(condition)))
    return test_and_forget if spells else test


def _may_spell(node: Condition | Operand) -> bool:
    return isinstance(node, Compare) and (
        node.operator == "contains" or not all(type(each) is Value for each in node.right)
    )


def _check(condition: Condition, conditions_max: int) -> None:
    """A node does nothing else while it tests a page of rows, so all that costs it is counted."""
    conditions = alternatives = searches = 0
    for node in walk(condition):
        match node:
            case Compare(comparison, _, right):
                constants = sum(type(each) is Value for each in right)
                conditions += max(len(right) - constants, 1)
                alternatives += constants
                if comparison == "contains":
                    repeats = max(_searches(right) - 1, 0) if constants > 1 else 0
                    conditions += repeats
                    searches += repeats + max(len(right) - constants, 1)
            case Size(_, True):
                searches += 1
            case Sum():
                _check_sum(node)
                conditions += 1
            case Exists() | IsType() | IsSetOf() | Default(_, Default()) | Not(Not()):
                conditions += 1
            case And(parts) | Or(parts) | Cases(parts) if len(parts) < 2:  # Others count by parts.
                conditions += 1
            case Append():
                raise InvalidRequest("a condition cannot append lists")
        if conditions > conditions_max:
            raise _too_many("conditions", conditions_max)
        if searches > SEARCHES_MAX:
            raise _too_many("searches of a text", SEARCHES_MAX)
        if alternatives > ALTERNATIVES_MAX:
            raise _too_many("values", ALTERNATIVES_MAX)


def _searches(alternatives: tuple[Operand, ...]) -> int:
    """How often `contains` may have to go through one text."""
    kinds = [type(each.decode()) for each in alternatives if isinstance(each, Value)]
    return max(kinds.count(str), kinds.count(bytes))


def _too_many(what: str, limit: int) -> InvalidRequest:
    return InvalidRequest(f"the filter has too many {what}; the limit is {limit:,}", "too_large")


def _compile(condition: Condition, spellings: Spellings) -> Predicate:
    match condition:
        case Compare():
            return _compare(condition, spellings)
        case Exists(path):
            read = path.reader()
            return lambda row: read(row) is not MISSING
        case IsType(path, names):
            read, kinds = path.reader(), _types(names)
            return lambda row: type(read(row)) in kinds
        case IsSetOf(path, name):
            read, kinds = path.reader(), _types((name,))
            return partial(_is_set_of, read, NUMBERS if kinds <= NUMBERS else kinds)
        case Not(inner):
            test = _compile(inner, spellings)
            return lambda row: not test(row)
        case And(parts) | Or(parts):
            compiled = [_compile(part, spellings) for part in parts]
            return _first(compiled, decisive=isinstance(condition, Or))
        case Cases(cases, otherwise):
            return partial(_case, [(_compile(c, spellings), r) for c, r in cases], otherwise)
    assert_never(condition)


def _types(names: tuple[str, ...]) -> set[type]:
    if unknown := set(names) - TYPES.keys():
        known = ", ".join(TYPES)
        raise InvalidRequest(f"{reprlib.repr(min(unknown))} is no type: use one of {known}")
    return {TYPES[name] for name in names}


def _is_set_of(read: Reader, kinds: Container[type], row: Mapping[str, Any]) -> bool:
    """A set is of one kind, so any element speaks for all."""
    return type(value := read(row)) is set and bool(value) and type(next(iter(value))) in kinds


def _first(parts: list[Predicate], decisive: bool) -> Predicate:
    def test(row: Mapping[str, Any]) -> bool:
        for part in parts:
            if part(row) is decisive:
                return decisive
        return not decisive

    return test


def _case(cases: list[tuple[Predicate, bool]], otherwise: bool, row: Mapping[str, Any]) -> bool:
    for holds, result in cases:
        if holds(row):
            return result
    return otherwise


def _compare(compare: Compare, spellings: Spellings) -> Predicate:
    comparison, read = compare.operator, _lenient(compare.left, spellings)
    constants = [spellings.constant(each) for each in compare.right if isinstance(each, Value)]
    others = [_lenient(each, spellings) for each in compare.right if not isinstance(each, Value)]
    for value in constants:
        if not is_comparable(comparison, value):
            field = _field_in(compare.left)
            raise InvalidRequest(
                f"{comparison} cannot compare {field} with {reprlib.repr(value)}", "wrong_type"
            )
    test_for = tests(comparison, constants, spellings).get

    def with_constants(row: Mapping[str, Any]) -> bool:
        test = test_for(type(stored := read(row)))
        return test is not None and test(stored)

    def with_others(row: Mapping[str, Any]) -> bool:
        alternatives = [other(row) for other in others]
        test = tests(comparison, alternatives, spellings).get(type(stored := read(row)))
        return (test is not None and test(stored)) or with_constants(row)

    return with_others if others else with_constants


def _field_in(operand: Operand) -> str:
    return next((quote(node) for node in walk(operand) if isinstance(node, Path)), "a value")


def _check_sum(total: Sum) -> None:
    """Or it would be missing in every row, and so unequal to anything."""
    for side in total.left, total.right:
        if isinstance(side, Value) and type(value := side.decode()) not in NUMBERS:
            raise InvalidRequest(
                f"the sum with {_field_in(total)} takes numbers, not {type_name(value)}",
                "wrong_type",
            )


def _lenient(operand: Operand, spellings: Spellings) -> Reader:
    """A sum that cannot be made is missing, so that one odd row does not end a scan."""
    read = reader(operand, decode=spellings.constant, is_compared=True)

    def attempt(row: Mapping[str, Any]) -> Any:
        try:
            return read(row)
        except InvalidRequest:
            return MISSING

    return read if isinstance(operand, Path) else attempt
