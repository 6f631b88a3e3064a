"""Conditions, updates and projections, spelt as a Python caller would, so that both mean the same.

The tree's own limits are checked once it is whole. Those here only keep that moment near.
"""

import reprlib
from collections.abc import Sequence, Sized
from typing import Any

from shardkv.expressions import F, Term, comparison, condition_of, refuse_elements
from shardkv_gateway.grpc.values import read_value
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions import tree
from shardkv_proto.expressions.paths import Path
from shardkv_proto.limits import (
    ACTIONS_MAX,
    ALTERNATIVES_MAX,
    CONDITIONS_MAX,
    PATH_STEPS_MAX,
    SCAN_FIELDS_MAX,
)
from shardkv_proto.v1 import kv_pb2 as kv

_MARKS_MAX = 1_000  # The dots and brackets in a name, each of which may be parsed as a step.
_NO_FIELD = Path(("value",))  # What errors call a constant.
_ACTIONS = ("set", "default", "add", "discard", "append", "remove")
_OPERATORS = (
    *("=", "!=", "<", "<=", ">", ">=", "starts_with", "contains"),
    *("in", "exists", "between", "is_type"),
)


def read_where(where: Sequence[kv.Where]) -> tree.Condition | None:
    check_count(where, CONDITIONS_MAX, "the filter", "conditions")
    return condition_of(list(map(_Reader(8 * CONDITIONS_MAX).condition, where)))


def read_actions(actions: Sequence[kv.Action]) -> dict[str, Any]:
    """As the options of `update`. No two `F`s are one key, so a repeated field is still refused."""
    check_count(actions, ACTIONS_MAX, "the update", "actions")
    reader = _Reader(3 * ACTIONS_MAX)
    changes: dict[str, dict[F, Any]] = {name: {} for name in _ACTIONS}
    for action in actions:
        if (operator := action.operator) not in changes:
            raise _unknown(operator, _ACTIONS)
        _refuse_both(action.field, action.HasField("path"), "field", "path")
        has_value, has_operand = action.HasField("value"), action.HasField("operand")
        _refuse_both(has_value, has_operand, "value", "operand")
        if operator == "remove" and (has_value or has_operand):
            raise InvalidRequest("remove takes no value: to take elements out of a set, discard")
        if has_operand and operator in ("add", "discard"):
            raise InvalidRequest(f"{operator} takes a value, and no operand: set a sum instead")
        if not (action.field or action.HasField("path")):
            raise InvalidRequest(f"an action needs a field or a path to {operator}")
        field = _named(action.field) if action.field else _exact(action.path)
        value = reader.operand(action.operand) if has_operand else read_value(action.value)
        changes[operator][field] = value
    return {**changes, "remove": list(changes["remove"])}


def read_projection(fields: Sequence[str], paths: Sequence[kv.Path]) -> list[F] | None:
    check_count(range(len(fields) + len(paths)), SCAN_FIELDS_MAX, "the read", "fields")
    return [*map(_named, fields), *map(_exact, paths)] or None


def check_count(items: Sized, limit: int, whole: str, parts: str) -> None:
    if len(items) > limit:
        raise InvalidRequest(f"{whole} has {len(items):,} {parts}; the limit is {limit:,}")


class _Reader:
    """Of one expression. Protobuf has bounded its depth already, and this bounds its width."""

    def __init__(self, parts_max: int) -> None:
        self._parts_left = parts_max  # More than any has that is within the limits.

    def condition(self, where: kv.Where) -> tree.Condition:
        self._count_parts(1)
        if not (where.any or where.all):
            condition = self._comparison(where)
        elif {field.name for field, _ in where.ListFields()} - {"negate"} in ({"any"}, {"all"}):
            parts = tuple(map(self.condition, where.any or where.all))
            joined = tree.Or(parts) if where.any else tree.And(parts)
            condition = joined if len(parts) > 1 else parts[0]
        else:
            raise InvalidRequest("a condition is only one of a comparison, `any` and `all`")
        return ~condition if where.negate else condition

    def operand(self, operand: kv.Operand) -> Term:
        self._count_parts(1)
        match operand.WhichOneof("kind"):
            case "value":
                return Term(tree.Value.of(read_value(operand.value), _NO_FIELD), _NO_FIELD)
            case "field":
                return _named(operand.field)
            case "path":
                return _exact(operand.path)
            case "size":
                return _as_field(self.operand(operand.size), "size").size()
            case "sum":
                return self.operand(operand.sum.left) + self.operand(operand.sum.right)
            case "difference":
                pair = operand.difference
                return self.operand(pair.left) - self.operand(pair.right)
            case "or_else":
                pair = operand.or_else
                field = _as_field(self.operand(pair.left), "the left of or_else")
                return field.default(self.operand(pair.right))
        raise InvalidRequest("an operand is missing, or has no kind set")

    def _comparison(self, where: kv.Where) -> tree.Condition:
        if (operator := where.operator) not in _OPERATORS:
            raise _unknown(operator, _OPERATORS)
        _refuse_both(where.field, where.HasField("left"), "field", "left")
        _refuse_both(where.HasField("value"), where.HasField("right"), "value", "right")
        left = self.operand(where.left) if where.HasField("left") else _named(where.field)
        refuse_elements(where.field or where.left.field)
        right = self._right(where)
        match operator, right:
            case "between", [low, high]:
                return left.between(low, high)
            case "between", _:
                raise InvalidRequest("between takes a list of two values")
            case "is_type", _:
                names = right if isinstance(right, list) else [right]
                return _as_field(left, operator).is_type(*names)
            case "exists", _:
                left = _as_field(left, operator)
            case "in", Term():
                raise InvalidRequest("`in` takes a list of values: for a field's, use `contains`")
        return comparison(left, operator, right)  # type: ignore[arg-type]  # Only exists needs an F.

    def _right(self, where: kv.Where) -> Any:
        """A constant stays a plain value, since that is what the comparison checks."""
        value = where.value
        if where.HasField("right"):
            if not where.right.HasField("value"):
                return self.operand(where.right)
            value = where.right.value
        if where.operator in ("in", "between", "is_type"):
            items = value.list.items or value.set.items
            check_count(items, ALTERNATIVES_MAX, "the filter", "values")
            self._count_parts(len(items))
        return read_value(value)

    def _count_parts(self, count: int) -> None:
        self._parts_left -= count
        if self._parts_left < 0:
            raise InvalidRequest("the expression has too many conditions, operands or values")


def _named(text: str) -> F:
    if text.count(".") + text.count("[") > _MARKS_MAX:
        raise InvalidRequest(f"{reprlib.repr(text)} is past the limit of {PATH_STEPS_MAX} steps")
    return F(Path.parse(text))


def _exact(path: kv.Path) -> F:
    check_count(path.steps, PATH_STEPS_MAX, "a path", "steps")
    kinds = [step.WhichOneof("kind") for step in path.steps]
    if not kinds or None in kinds:
        raise InvalidRequest("a path has one or more steps, each a name or an index")
    return F(Path(tuple(step.name if step.HasField("name") else step.index for step in path.steps)))


def _as_field(term: Term, role: str) -> F:
    if not isinstance(term, F):
        raise InvalidRequest(f"{role} takes a field or a path")
    return term


def _refuse_both(one: object, other: object, name: str, other_name: str) -> None:
    if one and other:
        raise InvalidRequest(f"give `{name}` or `{other_name}`, not both")


def _unknown(operator: str, known: Sequence[str]) -> InvalidRequest:
    return InvalidRequest(
        f"unknown operator {reprlib.repr(operator)}: use one of {' '.join(known)}"
    )
