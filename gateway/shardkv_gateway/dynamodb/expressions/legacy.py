"""The parameters that came before expressions. A name in them is always a top-level attribute."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta

from shardkv_gateway.dynamodb.errors import invalid, invalid_parameter
from shardkv_gateway.dynamodb.expressions import conditions, updates
from shardkv_gateway.dynamodb.expressions.conditions import ORDERED, Formula
from shardkv_gateway.dynamodb.expressions.keys import BOUNDS, KEY_TESTS_COUNT, KeyTest
from shardkv_gateway.dynamodb.expressions.placeholders import Constant
from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.values import check_name, read_value
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.tree import Action, Append, Condition, Default, Remove, Set, Update
from shardkv_proto.limits import ALTERNATIVES_MAX, CONDITIONS_MAX

Joiner: TypeAlias = Literal["AND", "OR"]
AttributesToGet: TypeAlias = Annotated[list[str], Meta(min_length=1, max_length=CONDITIONS_MAX)]
Values: TypeAlias = Annotated[list[Any], Meta(max_length=ALTERNATIVES_MAX)]
Comparison: TypeAlias = Literal[
    "IN",
    "NULL",
    "BETWEEN",
    "LT",
    "NOT_CONTAINS",
    "EQ",
    "GT",
    "NOT_NULL",
    "NE",
    "LE",
    "BEGINS_WITH",
    "GE",
    "CONTAINS",
]

# As an operator of expressions, with the number of its values (None for any) and their types.
_ANY = (*ORDERED, *updates.SETS, "BOOL", "NULL", "L", "M")
_SCALARS = (*ORDERED, "BOOL", "NULL")
_COMPARISONS: dict[str, tuple[str, int | None, tuple[str, ...]]] = {
    "EQ": ("=", 1, _ANY),
    "NE": ("<>", 1, _ANY),
    "LT": ("<", 1, ORDERED),
    "LE": ("<=", 1, ORDERED),
    "GT": (">", 1, ORDERED),
    "GE": (">=", 1, ORDERED),
    "IN": ("IN", None, ORDERED),
    "BETWEEN": ("BETWEEN", 2, ORDERED),
    "NULL": ("attribute_not_exists", 0, ()),
    "NOT_NULL": ("attribute_exists", 0, ()),
    "CONTAINS": ("contains", 1, _SCALARS),
    "NOT_CONTAINS": ("contains", 1, _SCALARS),
    "BEGINS_WITH": ("begins_with", 1, ("S", "B")),
}
_NO_ITEMS = Constant.of([]).node


class Test(Shape):
    comparison_operator: Comparison
    attribute_value_list: Values | None = None


class Expectation(Shape):
    value: Any = None
    exists: bool | None = None
    comparison_operator: Comparison | None = None
    attribute_value_list: Values | None = None


class AttributeUpdate(Shape):
    value: Any = None
    action: Literal["ADD", "PUT", "DELETE"] | None = None


Tests: TypeAlias = Annotated[dict[str, Test], Meta(max_length=CONDITIONS_MAX)]
Expected: TypeAlias = Annotated[dict[str, Expectation], Meta(max_length=CONDITIONS_MAX)]


def check_unmixed(legacy: Mapping[str, Any], texts: Mapping[str, Any]) -> None:
    old, new = ([name for name, given in e.items() if given is not None] for e in (legacy, texts))
    if old and new:
        raise invalid(
            "Can not use both expression and non-expression parameters in the same request: "
            f"Non-expression parameters: {{{', '.join(old)}}} "
            f"Expression parameters: {{{', '.join(new)}}}"
        )


def projection(names: Sequence[str] | None) -> list[Path] | None:
    paths: dict[str, Path] = {}
    for name in names or ():
        if name in paths:
            raise invalid_parameter(f"Duplicate value in attribute name: {name}")
        paths[name] = _path(name)
    return list(paths.values()) or None


def condition(tests: Mapping[str, Test] | None, joiner: Joiner | None) -> Condition | None:
    if joiner and not tests:
        raise invalid("ConditionalOperator cannot be used without Filter or Expected")
    formulas = [_formula(name, test) for name, test in (tests or {}).items()]
    return _joined(formulas, joiner or "AND").tree() if formulas else None


def expected(expectations: Expected | None, joiner: Joiner | None) -> Condition | None:
    return condition({n: _as_test(n, each) for n, each in (expectations or {}).items()}, joiner)


def key_condition(tests: Mapping[str, Test]) -> dict[str, KeyTest]:
    if not tests:
        raise invalid(KEY_TESTS_COUNT)
    found = {}
    for name, test in tests.items():
        values = [constant.value for constant in _constants(test)]
        if (operator := _COMPARISONS[test.comparison_operator][0]) not in BOUNDS:
            raise invalid("Attempted conditional constraint is not an indexable operation")
        found[name] = KeyTest(operator, values)
    return found


def update(changes: Mapping[str, AttributeUpdate]) -> Update:
    """Deletions alone make no item."""
    creates = not changes or any(each.action != "DELETE" for each in changes.values())
    return updates.update_of((_action(_path(n), each) for n, each in changes.items()), creates)


def _path(name: str) -> Path:
    check_name(name)
    return Path((name,))


def _joined(formulas: list[Formula], joiner: Joiner) -> Formula:
    return reduce(lambda one, other: one.join(joiner, other), formulas)


def _formula(name: str, test: Test) -> Formula:
    path, operator = _path(name), _COMPARISONS[test.comparison_operator][0]
    # Unlike an expression's IN, this one may have over 100 values.
    formula: Formula = conditions.apply(operator.replace("IN", "="), [path, *_constants(test)])
    if test.comparison_operator == "NOT_CONTAINS":
        return _joined([conditions.apply("attribute_exists", [path]), ~formula], "AND")
    return formula


def _constants(test: Test) -> list[Constant]:
    comparison = test.comparison_operator
    _, count, tags = _COMPARISONS[comparison]
    constants = [Constant.of(read_value(each)) for each in test.attribute_value_list or ()]
    if not constants if count is None else len(constants) != count:
        raise invalid_parameter(
            f"Invalid number of argument(s) for the {comparison} ComparisonOperator"
        )
    for constant in constants:
        if constant.tag not in tags:
            raise invalid_parameter(
                f"ComparisonOperator {comparison} is not valid for {constant.tag} "
                "AttributeValue type"
            )
        if constant.tag != constants[0].tag:
            raise invalid_parameter(
                "AttributeValues inside AttributeValueList must be of same type"
            )
    if comparison == "BETWEEN" and constants[0].value > constants[1].value:
        raise invalid(
            "The BETWEEN condition was provided a range where the lower bound is greater than "
            "the upper bound"
        )
    return constants


def _as_test(name: str, given: Expectation) -> Test:
    comparison, exists, values = given.comparison_operator, given.exists, given.attribute_value_list
    has_value = given.value is not None
    if has_value and values is not None:
        fault = "Value and AttributeValueList cannot be used together"
    elif comparison and exists is not None:
        fault = "Exists and ComparisonOperator cannot be used together"
    elif comparison and not has_value and values is None and _COMPARISONS[comparison][1] != 0:
        fault = f"Value or AttributeValueList must be used with ComparisonOperator: {comparison}"
    elif comparison:
        return Test(comparison, [given.value] if has_value else values)
    elif values is not None:
        fault = "AttributeValueList can only be used with a ComparisonOperator"
    elif exists is False and has_value:
        fault = "Value cannot be used when Exists is false"
    elif exists is False:
        return Test("NULL")
    elif has_value:
        return Test("EQ", [given.value])
    else:
        fault = f"Value must be provided when Exists is {'true' if exists else 'null'}"
    raise invalid_parameter(f"{fault} for Attribute: {name}")


def _action(path: Path, change: AttributeUpdate) -> Action:
    if change.value is None:
        if change.action != "DELETE":
            raise invalid_parameter(
                "Only DELETE action is allowed when no attribute value is specified"
            )
        return Remove(path)
    constant = Constant.of(read_value(change.value))
    if change.action == "DELETE":
        if constant.tag not in updates.SETS:
            raise invalid_parameter(
                f"DELETE action with value is not supported for the type {constant.tag}"
            )
        return updates.delete(path, constant)
    if change.action != "ADD":
        return Set(path, constant.node)
    if constant.tag == "L":
        return Set(path, Append(Default(path, _NO_ITEMS), constant.node))
    if constant.tag not in ("N", *updates.SETS):
        raise invalid_parameter(f"ADD action is not supported for the type {constant.tag}")
    return updates.add(path, constant)
