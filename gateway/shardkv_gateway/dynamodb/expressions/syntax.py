"""From an expression's text to a program in postfix order."""

import re
from functools import cache, lru_cache
from typing import Literal, NamedTuple, TypeAlias

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from shardkv_gateway.dynamodb.expressions.reserved import RESERVED
from shardkv_gateway.dynamodb.values import LEVELS_MAX
from shardkv_proto.expressions.paths import Steps

EXPRESSION_BYTES_MAX = 4_096
OPERATORS_MAX = 300  # Functions included.
_INDEX_MAX = (1 << 31) - 1

Start: TypeAlias = Literal["condition", "update", "projection"]

_OPERATORS = {
    "either": "OR",
    "both": "AND",
    "negated": "NOT",
    "between": "BETWEEN",
    "among": "IN",
}
_FUNCTIONS: dict[Start, set[str]] = {
    "condition": {
        *("attribute_exists", "attribute_not_exists", "attribute_type"),
        *("begins_with", "contains", "size"),
    },
    "update": {"if_not_exists", "list_append"},
}
_COUNTED = {*_OPERATORS, "infix", "call"}  # The grammar's rules that are an operator or a function.
_ONE_OPERAND = {"attribute_exists", "attribute_not_exists", "size"}
_TOKEN = re.compile(r"[#:][a-zA-Z0-9_]+|[a-zA-Z][a-zA-Z0-9_]*|[0-9]+|<>|<=|>=|[^ \t\r\n]")


class Fault(Exception):
    """What is wrong with an expression. Whoever knows the parameter's name puts that first."""


class Apply(NamedTuple):
    """Replaces the last results with one."""

    operator: str
    operands: int


Instruction: TypeAlias = Apply | Steps | str  # A path, with any aliases, or a value's placeholder.


@cache
def _parser() -> Lark:
    starts = ["condition", "update", "projection"]
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", lexer="basic", start=starts)


@lru_cache(maxsize=1_024)
def parse(start: Start, text: str) -> tuple[Instruction, ...]:
    if not text:
        raise Fault("The expression can not be empty;")
    if (size := len(text.encode())) > EXPRESSION_BYTES_MAX:
        raise Fault(
            f"Expression size has exceeded the maximum allowed size; expression size: {size}"
        )
    try:
        trees = [_parser().parse(text, start)]
    except UnexpectedInput as error:
        is_cut_short = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        raise _syntax_error(text, len(text) if is_cut_short else error.pos_in_stream or 0) from None
    order = []
    while trees:
        order.append(tree := trees.pop())
        trees += _branches(tree)
    if (count := sum(tree.data in _COUNTED for tree in order)) > OPERATORS_MAX:
        raise Fault(f"The expression contains too many operators; operator count: {count}")
    instructions = (_instruction(start, tree) for tree in reversed(order))
    return tuple(each for each in instructions if each is not None)


def _syntax_error(text: str, position: int) -> Fault:
    tokens = list(_TOKEN.finditer(text))
    at = sum(token.end() <= position for token in tokens)
    around = tokens[max(at - 1, 0) : at + 2]
    near = text[around[0].start() : around[-1].end()] if around else ""
    token = tokens[at][0] if at < len(tokens) else "<EOF>"
    return Fault(f'Syntax error; token: "{token}", near: "{near}"')


def _branches(tree: Tree[Token]) -> list[Tree[Token]]:
    return [child for child in tree.children if isinstance(child, Tree)]


def _instruction(start: Start, tree: Tree[Token]) -> Instruction | None:
    tokens = [child for child in tree.children if isinstance(child, Token)]
    branches = _branches(tree)
    match tree.data:
        case "path":
            return _path(tokens)
        case "value":
            return str(tokens[0])
        case "parentheses":
            if branches[0].data == "parentheses":
                raise Fault("The expression has redundant parentheses;")
            return None
        case "call":
            _check_call(start, str(tokens[0]), len(branches))
            return Apply(str(tokens[0]), len(branches))
        case "infix" | "section":
            return Apply(tokens[0].upper(), len(branches))
    return Apply(_OPERATORS.get(tree.data, str(tree.data)), len(branches))


def _path(tokens: list[Token]) -> Steps:
    for token in tokens:
        if token.upper() in RESERVED:
            raise Fault(f"Attribute name is a reserved keyword; reserved keyword: {token}")
        if token.type == "INDEX" and int(token) > _INDEX_MAX:
            raise Fault(f"List index is not within the allowable range; index: [{token}]")
    if len(tokens) > LEVELS_MAX:
        raise Fault(f"The document path has too many nesting levels; nesting levels: {len(tokens)}")
    return tuple(int(token) if token.type == "INDEX" else str(token) for token in tokens)


def _check_call(start: Start, name: str, count: int) -> None:
    if not any(name in names for names in _FUNCTIONS.values()):
        raise Fault(f"Invalid function name; function: {name}")
    if name not in _FUNCTIONS[start]:
        where = "an update" if start == "update" else "a condition"
        raise Fault(f"The function is not allowed in {where} expression; function: {name}")
    if count != (1 if name in _ONE_OPERAND else 2):
        raise Fault(
            "Incorrect number of operands for operator or function; "
            f"operator or function: {name}, number of operands: {count}"
        )
