"""Conditions and filters."""

from base64 import b64encode
from dataclasses import dataclass
from typing import Any, cast

from shardkv_gateway.dynamodb.expressions.paths import show_path
from shardkv_gateway.dynamodb.expressions.placeholders import (
    Constant,
    Placeholders,
    node_of,
    require_path,
    wrong_type,
)
from shardkv_gateway.dynamodb.expressions.syntax import Fault
from shardkv_gateway.dynamodb.values import show_value
from shardkv_proto.expressions.operands import utf16_size
from shardkv_proto.expressions.paths import MISSING, Path
from shardkv_proto.expressions.tree import (
    And,
    Cases,
    Compare,
    Condition,
    Exists,
    IsSetOf,
    IsType,
    Operator,
    Or,
    Size,
)

IN_OPERANDS_MAX = 100
ORDERED = ("S", "N", "B")

_TYPES = {
    "S": ("str", "timestamp", "uuid"),
    "N": ("int", "float", "decimal"),
    "B": ("bytes",),
    "BOOL": ("bool",),
    "NULL": ("null",),
    "L": ("list",),
    "M": ("mapping",),
}
_ELEMENTS = {"SS": "str", "NS": "int", "BS": "bytes"}


@dataclass(frozen=True, slots=True)
class Formula:
    """Tests joined by AND, OR and NOT, as `Cases`.

    The smaller side of each join becomes one more case of the larger, so the tree stays shallow.
    """

    cases: tuple[tuple[Condition, bool], ...]
    otherwise: bool = False
    tests: int = 1
    function: str = ""  # If it is a call and nothing more.

    @classmethod
    def of(cls, test: Condition, function: str = "") -> "Formula":
        return cls(((test, True),), function=function)

    def tree(self) -> Condition:
        if len(self.cases) > 1:
            return Cases(self.cases, self.otherwise)
        return ~self.cases[0][0] if self.otherwise else self.cases[0][0]

    def __invert__(self) -> "Formula":
        cases = tuple([(test, not result) for test, result in self.cases])
        return Formula(cases, not self.otherwise, self.tests)

    def join(self, operator: str, other: "Formula") -> "Formula":
        small, large = (self, other) if self.tests <= other.tests else (other, self)
        case = (small.tree(), True) if operator == "OR" else ((~small).tree(), False)
        return Formula((case, *large.cases), large.otherwise, self.tests + other.tests)


def condition(placeholders: Placeholders, parameter: str) -> Condition | None:
    tree: Condition | None = placeholders.run(parameter, "condition", apply)
    return tree


def apply(operator: str, operands: list[Any]) -> Any:
    if operator in ("", "NOT", "AND", "OR"):
        if not all(isinstance(each, Formula) for each in operands):
            raise _misplaced("size")
        first = operands[0]
        if operator in ("AND", "OR"):
            return first.join(operator, operands[1])
        return ~first if operator else first.tree()
    for each in operands:
        if isinstance(each, Formula):
            raise _misplaced(each.function)
    if isinstance(first := operands[0], Path) and first in operands[1:]:
        raise Fault(
            "The first operand must be distinct from the remaining operands for this operator or "
            f"function; operator: {operator}, first operand: {show_path(first)}"
        )
    if operator == "size":
        return _size(first)
    return Formula.of(_test(operator, operands), operator)


def _misplaced(function: str) -> Fault:
    return Fault(
        f"The function is not allowed to be used this way in an expression; function: {function}"
    )


def _test(operator: str, operands: list[Any]) -> Condition:
    first, *rest = operands
    match operator:
        case "attribute_exists":
            return Exists(require_path(operator, first))
        case "attribute_not_exists":
            return ~Exists(require_path(operator, first))
        case "attribute_type":
            return _has_type(first, rest[0])
        case "begins_with":
            _require_types(operator, operands, ("S", "B"))
            return _compare("starts_with", first, rest)
        case "contains":
            return _compare("contains", first, rest)
        case "=" | "IN":
            if operator == "IN" and len(rest) > IN_OPERANDS_MAX:
                raise Fault(
                    "The IN operator is provided with too many operands; "
                    f"number of operands: {len(rest)}"
                )
            return _compare("=", first, rest)
        case "<>":
            return ~_compare("=", first, rest)
    _require_types(operator, operands, ORDERED)
    if operator == "BETWEEN":
        _check_bounds(*rest)
        tests = [_compare(">=", first, rest[:1]), _compare("<=", first, rest[1:])]
    else:
        tests = [_compare(cast(Operator, operator), first, rest)]
    if all(isinstance(each, Path) for each in operands):  # Booleans have no order here.
        tests.append(~IsType(first, ("bool",)))
    return And(tuple(tests)) if len(tests) > 1 else tests[0]


def _compare(operator: Operator, left: Any, right: list[Any]) -> Condition:
    return Compare(operator, node_of(left), tuple(map(node_of, right)))


def _known_tag(operand: Any) -> str:
    return "" if isinstance(operand, Path) else "N" if isinstance(operand, Size) else operand.tag


def _require_types(operator: str, operands: list[Any], tags: tuple[str, ...]) -> None:
    for tag in map(_known_tag, operands):
        if tag and tag not in tags:
            raise wrong_type(operator, tag)


def _size(operand: Any) -> Size | Constant:
    if isinstance(operand, Path):
        return Size(operand, utf16=True)
    if isinstance(operand, Size) or (size := utf16_size(operand.value)) is MISSING:
        raise wrong_type("size", _known_tag(operand))
    return Constant.of(size)


def _has_type(operand: Any, wanted: Any) -> Condition:
    if _known_tag(wanted) != "S":
        raise wrong_type("attribute_type", _known_tag(wanted) or "{NS,SS,L,BS,N,M,B,BOOL,NULL,S}")
    tag = wanted.value
    if tag not in _TYPES and tag not in _ELEMENTS:
        raise Fault(
            f"Invalid attribute type name found; type: {tag}, "
            "valid types: { B,NULL,SS,BOOL,L,BS,N,NS,S,M }"
        )
    if not isinstance(operand, Path):
        return And(()) if _known_tag(operand) == tag else Or(())
    return IsType(operand, _TYPES[tag]) if tag in _TYPES else IsSetOf(operand, _ELEMENTS[tag])


def _check_bounds(low: Any, high: Any) -> None:
    if not (isinstance(low, Constant) and isinstance(high, Constant)):
        return
    if low.tag != high.tag:
        rule = "same data type for lower and upper bounds"
    elif low.value > high.value:
        rule = "upper bound to be greater than or equal to lower bound"
    else:
        return
    raise Fault(
        f"The BETWEEN operator requires {rule}; "
        f"lower bound operand: {_show(low)}, upper bound operand: {_show(high)}"
    )


def _show(constant: Constant) -> str:
    [(tag, content)] = show_value(constant.value).items()
    return f"AttributeValue: {{{tag}:{b64encode(content).decode() if tag == 'B' else content}}}"
