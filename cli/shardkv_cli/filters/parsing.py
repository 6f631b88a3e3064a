"""From text to a filter. One plain comparison needs no parser, which is slow to load."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from shardkv_cli.filters.checks import Check, Filter, holds
from shardkv_cli.filters.comparisons import NULL, Side, Subject, checks_of, compare, path_of
from shardkv_cli.filters.mistakes import (
    KEYWORD,
    blank_check,
    name_checks,
    order_check,
    spelling_check,
)
from shardkv_cli.filters.readings import NUMBER_TYPES, Literal
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import encode_filter
from shardkv_proto.expressions.paths import Path, Step
from shardkv_proto.expressions.tree import (
    And,
    Compare,
    Condition,
    Default,
    Exists,
    IsType,
    Operator,
    Or,
    Size,
)
from shardkv_proto.limits import EXPRESSION_DEPTH_MAX

if TYPE_CHECKING:
    from lark import Lark

# Spaces after the operator are dropped only if there are some before it.
_PLAIN = re.compile(
    r"([^<>=!]*[^<>=!\s])(\s+)?(!=|<>|<=|>=|==|=(?![<>])|<|>)(?(2)\s*)(.*)", re.DOTALL
)
_SYNTAX = re.compile(r"""['"()]""")
_NEGATIONS = ("!=", "<>")
_EXPECTED = {
    "OPERATOR": "one of = != < <= > >= in contains starts_with between exists is",
    "METHOD": "one of in contains starts_with between exists",
    "TYPE": "null or a type, such as number, str or list",
    "TEXT": "a value, with any quote closed",
    "ITEM": "a value, with any quote closed",
    "NAME": "a field",
    "COMMA": "a comma or )",
    "_AND": "`and`, `or` or the end, with parentheses in pairs",
    "LPAR": "values in parentheses, as in (a, b)",
}


def parse_filter(texts: Iterable[str]) -> Filter:
    """All of them must hold."""
    parts = list(map(_parse, texts))
    conditions = tuple(condition for condition, _ in parts)
    matches = And(conditions)
    encode_filter(matches)  # Past a limit, refuse before any row is read.
    checks = {(c.doubt, c.proof): c for _, compiler in parts for c in compiler.checks}
    optional = dict.fromkeys(path for _, compiler in parts for path in compiler.optional)
    deletion_checks = [spelling_check(path, matches) for path in optional]
    deletion_checks += [blank_check(path, matches) for _, each in parts for path in each.blank]
    deletion_checks += [order_check(*pair, matches) for _, each in parts for pair in each.ordered]
    return Filter(conditions, tuple(checks.values()), tuple(deletion_checks))


def _parse(text: str) -> tuple[Condition, _Compiler]:
    compiler, plain, problem = _Compiler(), _PLAIN.fullmatch(text), ""
    if not plain or _SYNTAX.search(text) or KEYWORD.search(text):
        from lark import UnexpectedInput

        try:
            tree = _parser().parse(text)
        except UnexpectedInput as error:
            problem = _explain(text, error)
        else:
            return compiler.condition(tree), compiler
    if not plain:
        raise InvalidRequest(
            f"{reprlib.repr(text)} is not a filter: {problem}. "
            "Put a whole filter in quotes for the shell, as in --where 'price<50'"
        )
    path = Path.parse(plain[1].strip())  # All the rest is one value, as in title=War and Peace.
    compiler.checks += name_checks(path, problem)
    if not plain[4].strip() and plain[3] in (*_NEGATIONS, ">", ">="):
        compiler.blank.append(path)
    return compiler.comparison(path, plain[3], [Literal(plain[4])]), compiler


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr")


def _explain(text: str, error: Any) -> str:
    is_end = getattr(getattr(error, "token", None), "type", "") == "$END"
    place = "at its end" if is_end else f"at {reprlib.repr(text[error.pos_in_stream :])}"
    expected = error.interactive_parser.accepts()
    wanted = next((words for name, words in _EXPECTED.items() if name in expected), "a ) or ]")
    return f"{place}, expected {wanted}"


class _Compiler:
    """Turns lark's tree into a condition, and collects what must be checked."""

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.optional: list[Path] = []  # A row can match for lack of one of these.
        self.blank: list[Path] = []  # These match any text, as no value was given.
        self.ordered: list[tuple[Path, str]] = []  # By unquoted text that is no time.

    def condition(self, node: Any, negated: bool = False, depth: int = 1) -> Condition:
        """`negated` says whether an odd number of `not`s stand over it."""
        if depth > EXPRESSION_DEPTH_MAX:
            raise InvalidRequest(f"the filter is past the nesting limit of {EXPRESSION_DEPTH_MAX}")
        match node.data, node.children:
            case "any" | "all", children:
                parts = tuple(self.condition(child, negated, depth + 1) for child in children)
                return Or(parts) if node.data == "any" else And(parts)
            case "negation", [_, inner]:
                return ~self.condition(inner, not negated, depth + 1)
            case "comparison", [left, operator, right]:
                return self.comparison(self._subject(left), operator, [self._side(right)], negated)
        left, has_not, *rest = node.children
        test = self._test(node.data, self._subject(left), rest, negated != bool(has_not))
        return ~test if has_not else test

    def _test(self, kind: str, left: Subject, rest: list[Any], negated: bool) -> Condition:
        match kind, rest:
            case "method", [method, right]:
                return self.comparison(left, method.lower(), [self._side(right)], negated)
            case "membership", items:
                return self.comparison(left, "in", list(map(self._side, items)), negated)
            case "between", [low, high]:
                above = self.comparison(left, ">=", [self._side(low)], negated)
                return above & self.comparison(left, "<=", [self._side(high)], negated)
        if isinstance(path := left, Size):
            raise InvalidRequest("compare a size with a whole number, as in size(tags)>2")
        test: Condition
        if kind == "exists":
            test = Exists(path)
        elif (name := rest[0].lower()) == "null":
            test = Compare("=", Default(path, NULL), (NULL,))
        else:
            test = IsType(path, NUMBER_TYPES if name == "number" else (name,))
        if holds(test, {}) != negated:
            self.optional.append(path)
        return test

    def comparison(
        self, left: Subject, written: str, right: Sequence[Side], negated: bool = False
    ) -> Condition:
        if written in _NEGATIONS:
            return ~self.comparison(left, "=", right, not negated)
        operator = cast(Operator, "=" if written in ("==", "in") else str(written))
        test = compare(left, operator, right)
        others = [side for side in right if not isinstance(side, Literal)]
        if holds(test, {}) != negated or (others and negated):
            self.optional += map(path_of, [left, *others])
        if operator[0] in "<>" and isinstance(left, Path) and isinstance(side := right[0], Literal):
            is_iso = "timestamp" in side.readings
            self.ordered += [] if side.is_quoted or is_iso else [(left, side.text)]
        self.checks += checks_of(left, operator, right, negated, in_list=written == "in")
        return test

    def _side(self, node: Any) -> Side:
        if not isinstance(node, str):
            return self._subject(node)
        return Literal(_unquote(node), True) if _is_string(node) else Literal(node.strip())

    def _subject(self, node: Any) -> Subject:
        if node.data == "size":
            return Size(path_of(self._subject(node.children[0])))
        name, *steps = node.children
        if _is_string(name):
            path = Path((_unquote(name),))
        else:
            path = Path.parse(str(name))
            self.checks += name_checks(path)
        return Path((*path.steps, *map(_step, steps))) if steps else path


def _is_string(token: str) -> bool:
    return token[0] in "'\""


def _step(token: str) -> Step:
    if _is_string(token):
        return _unquote(token)
    return token[1:] if token[0] == "." else int(token[1:-1])


def _unquote(token: str) -> str:
    """The escapes are JSON's. A quote may also be doubled, as in SQL."""
    as_json = {"\\'": "'", '"': '\\"', token[0] * 2: json.dumps(token[0])[1:-1]}
    body = re.sub(rf'\\.|{token[0] * 2}|"', lambda m: as_json.get(m[0], m[0]), token[1:-1])
    try:
        return str(json.loads(f'"{body}"', strict=False))
    except ValueError:
        raise InvalidRequest(
            f"{token[:50]} has an unknown escape: for a backslash, write two"
        ) from None
