"""Updates. DynamoDB makes no missing parent, takes null for a value, and never rounds."""

from collections.abc import Iterable
from typing import Any

from shardkv_gateway.dynamodb.errors import TOO_DEEP, invalid
from shardkv_gateway.dynamodb.expressions.paths import check_apart
from shardkv_gateway.dynamodb.expressions.placeholders import (
    Constant,
    Placeholders,
    node_of,
    require_path,
    wrong_type,
)
from shardkv_gateway.dynamodb.expressions.syntax import Fault
from shardkv_gateway.dynamodb.values import EXPONENTS, LEVELS_MAX, levels_of
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.tree import (
    Action,
    Add,
    Append,
    Default,
    Discard,
    Remove,
    Set,
    Sum,
    Update,
)

SETS = ("SS", "NS", "BS")

_ZERO = Constant.of(0).node
_TYPE_NAMES = {
    "S": "STRING",
    "N": "NUMBER",
    "B": "BINARY",
    "BOOL": "BOOLEAN",
    "L": "LIST",
    "M": "MAP",
    "NULL": "NULL",
}


def update(placeholders: Placeholders) -> Update | None:
    tree: Update | None = placeholders.run("UpdateExpression", "update", _apply)
    return tree


def update_of(actions: Iterable[Action], upsert: bool = True) -> Update:
    return Update(tuple(actions), upsert, makes_parents=False)


def add(path: Path, amount: Constant) -> Action:
    if amount.tag == "N":
        return Set(path, Sum(Default(path, _ZERO), amount.node, exponents=EXPONENTS))
    _require_set("ADD", amount)
    return Add(path, (amount.node,), for_null=False)


def delete(path: Path, elements: Constant) -> Action:
    _require_set("DELETE", elements)
    return Discard(path, elements.node, keeps_empty=False, for_null=False)


def _require_set(section: str, constant: Constant) -> None:
    if constant.tag not in SETS:
        raise Fault(
            f"Incorrect operand type for operator or function; operator: {section}, operand type: "
            f"{_TYPE_NAMES[constant.tag]}, typeSet: ALLOWED_FOR_{section}_OPERAND"
        )


def _apply(operator: str, operands: list[Any]) -> Any:
    match operator:
        case "+" | "-":
            left, right = _nodes(operator, operands, "N")
            return Sum(left, right, operator == "-", EXPONENTS)
        case "list_append":
            return Append(*_nodes(operator, operands, "L"))
        case "if_not_exists":
            return Default(require_path(operator, operands[0]), node_of(operands[1]))
        case "pair":
            return operands
        case "SET":
            return operator, [_set(*pair) for pair in operands]
        case "REMOVE":
            return operator, list(map(Remove, operands))
        case "ADD" | "DELETE":
            return operator, [(add if operator == "ADD" else delete)(*pair) for pair in operands]
        case "update":
            return _join(operands)
    return operands[0]


def _set(path: Path, operand: Any) -> Action:
    above = len(path.steps) - 1
    if above and isinstance(operand, Constant) and above + levels_of(operand.value) > LEVELS_MAX:
        raise invalid(TOO_DEEP)
    return Set(path, node_of(operand))


def _nodes(operator: str, operands: list[Any], tag: str) -> list[Any]:
    for each in operands:
        if isinstance(each, Constant) and each.tag != tag:
            raise wrong_type(operator, each.tag)
    return list(map(node_of, operands))


def _join(sections: list[tuple[str, list[Action]]]) -> Update:
    found: dict[str, list[Action]] = {}
    for name, actions in sections:
        if found.setdefault(name, actions) is not actions:
            raise Fault(f'The "{name}" section can only be used once in an update expression;')
    joined = update_of(action for actions in found.values() for action in actions)
    check_apart(action.path for action in joined.actions)
    return joined
