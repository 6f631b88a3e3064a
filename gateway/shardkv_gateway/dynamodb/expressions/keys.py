"""A query's key condition: at most one test for each attribute, all of which must hold."""

from typing import Any, NamedTuple, TypeAlias

from shardkv_gateway.dynamodb.errors import ApiError, invalid
from shardkv_gateway.dynamodb.expressions import conditions
from shardkv_gateway.dynamodb.expressions.placeholders import Constant, Placeholders
from shardkv_proto.expressions.paths import Path

# The bounds of a scan that each operator gives, one for each value.
BOUNDS = {
    "=": (),
    "<": ("lt",),
    "<=": ("lte",),
    ">": ("gt",),
    ">=": ("gte",),
    "BETWEEN": ("gte", "lte"),
    "begins_with": ("starts_with",),
}
KEY_TESTS_COUNT = "Conditions can be of length 1 or 2 only"
_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class KeyTest(NamedTuple):
    operator: str
    values: list[Any]


KeyTests: TypeAlias = dict[str, KeyTest]  # By attribute.


def key_condition(placeholders: Placeholders) -> KeyTests | None:
    tests: KeyTests | None = placeholders.run("KeyConditionExpression", "condition", _apply)
    return tests


def _apply(operator: str, operands: list[Any]) -> KeyTests:
    if operator in ("", "AND"):
        tests = {name: test for each in operands for name, test in each.items()}
        if len(tests) < sum(map(len, operands)):
            raise invalid("KeyConditionExpressions must only contain one condition per key")
        return tests
    if operator not in BOUNDS and operator != "size":
        raise invalid(f"Invalid operator used in KeyConditionExpression: {operator}")
    if operator == "size" or any(isinstance(each, dict) for each in operands):
        raise invalid("KeyConditionExpressions cannot contain nested operations")
    conditions.apply(operator, operands)  # For its checks.
    paths = [each for each in operands if isinstance(each, Path)]
    if len(paths) != 1:
        raise _invalid(
            "Multiple attribute names used in one condition"
            if paths
            else "No key attribute specified"
        )
    if len(paths[0].steps) > 1:
        raise invalid("KeyConditionExpressions cannot have conditions on nested attributes")
    if operands[0] is not paths[0]:
        if operator not in _MIRRORED:
            raise _invalid(f"{operator} operator must have the key attribute as its first operand")
        operator = _MIRRORED[operator]
    values = [each.value for each in operands if isinstance(each, Constant)]
    return {str(paths[0].steps[0]): KeyTest(operator, values)}


def _invalid(fault: str) -> ApiError:
    return invalid(f"Invalid condition in KeyConditionExpression: {fault}")
