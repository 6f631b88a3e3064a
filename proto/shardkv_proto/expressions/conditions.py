"""Testing rows. An absent row is tested as one with no fields."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, assert_never

from msgspec.msgpack import Decoder

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.comparisons import TYPES, is_comparable, tests
from shardkv_proto.expressions.operands import reader
from shardkv_proto.expressions.paths import MISSING, Path, Reader, quote
from shardkv_proto.expressions.tree import (
    And,
    Append,
    Compare,
    Condition,
    Exists,
    IsType,
    Not,
    Operand,
    Or,
    Sum,
    Value,
    decode_tree,
    encode_tree,
    remembering,
    walk,
)
from shardkv_proto.limits import ALTERNATIVES_MAX, CONDITIONS_MAX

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
        _check(condition)  # The decoder does not say which limit was passed.
        raise
    return encoded


@remembering
def compile_where(encoded: bytes) -> Predicate | None:
    if not encoded:
        return None
    condition = decode_tree(_decoder, encoded)
    _check(condition)
    return _compile(condition)


def _check(condition: Condition) -> None:
    """A node does nothing else while it tests a page of rows, so all that costs it is counted."""
    conditions = alternatives = 0
    for node in walk(condition):
        match node:
            case Compare(comparison, _, right):
                constants = sum(type(each) is Value for each in right)
                conditions += max(len(right) - constants, 1)
                alternatives += constants
                if comparison == "contains" and len(right) > len(TYPES):
                    raise InvalidRequest("contains takes one value")
            case Exists() | IsType() | Sum() | And(()) | Or(()):
                conditions += 1
            case Append():
                raise InvalidRequest("a condition cannot append lists")
        if conditions > CONDITIONS_MAX:
            raise _too_many("conditions", CONDITIONS_MAX)
        if alternatives > ALTERNATIVES_MAX:
            raise _too_many("values", ALTERNATIVES_MAX)


def _too_many(what: str, limit: int) -> InvalidRequest:
    return InvalidRequest(f"the filter has too many {what}; the limit is {limit:,}", "too_large")


def _compile(condition: Condition) -> Predicate:
    match condition:
        case Compare():
            return _compare(condition)
        case Exists(path):
            read = path.reader()
            return lambda row: read(row) is not MISSING
        case IsType(path, names):
            if unknown := set(names) - TYPES.keys():
                known = ", ".join(TYPES)
                raise InvalidRequest(f"{reprlib.repr(min(unknown))} is no type: use one of {known}")
            read, kinds = path.reader(), {TYPES[name] for name in names}
            return lambda row: type(read(row)) in kinds
        case Not(inner):
            test = _compile(inner)
            return lambda row: not test(row)
        case And(parts) | Or(parts):
            return _first(list(map(_compile, parts)), decisive=isinstance(condition, Or))
    assert_never(condition)


def _first(parts: list[Predicate], decisive: bool) -> Predicate:
    def test(row: Mapping[str, Any]) -> bool:
        for part in parts:
            if part(row) is decisive:
                return decisive
        return not decisive

    return test


def _compare(compare: Compare) -> Predicate:
    comparison, read = compare.operator, _lenient(compare.left)
    constants = [each.decode() for each in compare.right if isinstance(each, Value)]
    others = [_lenient(each) for each in compare.right if not isinstance(each, Value)]
    for value in constants:
        if not is_comparable(comparison, value):
            field = next((quote(n) for n in walk(compare.left) if isinstance(n, Path)), "a value")
            raise InvalidRequest(
                f"{comparison} cannot compare {field} with {reprlib.repr(value)}", "wrong_type"
            )
    test_for = tests(comparison, constants).get

    def with_constants(row: Mapping[str, Any]) -> bool:
        test = test_for(type(stored := read(row)))
        return test is not None and test(stored)

    def with_others(row: Mapping[str, Any]) -> bool:
        test = tests(comparison, [other(row) for other in others]).get(type(stored := read(row)))
        return (test is not None and test(stored)) or with_constants(row)

    return with_others if others else with_constants


def _lenient(operand: Operand) -> Reader:
    """A sum that cannot be made is missing, so that one odd row does not end a scan."""
    read = reader(operand)

    def attempt(row: Mapping[str, Any]) -> Any:
        try:
            return read(row)
        except InvalidRequest:
            return MISSING

    return read if isinstance(operand, Path) else attempt
