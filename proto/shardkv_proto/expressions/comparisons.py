"""Comparing values.

Ints, floats and decimals compare with each other. Values of any other two types are unequal and
have no order, however deeply they are nested: a bool is no number, and a list is no set.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

from shardkv_proto.encoding.decimals import as_printed
from shardkv_proto.encoding.text import TYPE_NAMES
from shardkv_proto.expressions.equality import CONTAINERS, Spellings
from shardkv_proto.expressions.tree import Operator

Test: TypeAlias = Callable[[Any], bool]

NUMBERS = frozenset({int, float, Decimal})
_NAMES: dict[type, str] = {
    **TYPE_NAMES,
    type(None): "null",
    list: "list",
    dict: "mapping",
    set: "set",
}
TYPES: dict[str, type] = {name: kind for kind, name in _NAMES.items()}

# For each order: the alternative that lets most through, and the test with its sides swapped.
_ORDERS: dict[str, tuple[Callable[[list[Any]], Any], Callable[[Any, Any], bool]]] = {
    "<": (max, operator.gt),
    "<=": (max, operator.ge),
    ">": (min, operator.lt),
    ">=": (min, operator.le),
}


def type_name(value: object) -> str:
    return _NAMES[type(value)]


def is_comparable(comparison: Operator, value: object) -> bool:
    if comparison == "starts_with":
        return type(value) in (str, bytes)
    return type(value) in (TYPE_NAMES if comparison in _ORDERS else _NAMES)


def tests(
    comparison: Operator, alternatives: Collection[Any], spellings: Spellings
) -> dict[type, Test]:
    """For each type of value that could match, whether one matches any of the alternatives.

    The types are sorted out once here, so that a scan mostly pays one call into C for a row.
    """
    if comparison == "contains":
        return _containing(alternatives, spellings)
    groups: dict[type, list[Any]] = defaultdict(list)
    for value in alternatives:
        if is_comparable(comparison, value) and not (type(value) is float and value != value):
            groups[int if type(value) in NUMBERS else type(value)].append(value)
    numbers = groups.pop(int, None)
    found = {
        kind: _equal_to(group, spellings) if kind in CONTAINERS else _test(comparison, group)
        for kind, group in groups.items()
    }
    if numbers:
        found[int] = found[Decimal] = exact = _test(comparison, list(map(as_printed, numbers)))
        if Decimal in map(type, numbers):
            found[float] = lambda stored: stored == stored and exact(as_printed(stored))
        else:
            found[float] = _test(comparison, numbers)
    return found


def _test(comparison: Operator, group: list[Any]) -> Test:
    if comparison in _ORDERS:
        loosest, compare = _ORDERS[comparison]
        return partial(compare, loosest(group))
    if comparison == "starts_with":
        return operator.methodcaller("startswith", tuple(group))
    return frozenset(group).__contains__


def _equal_to(group: list[Any], spellings: Spellings) -> Test:
    sizes, wanted = set(map(len, group)), set(filter(None, map(spellings.of, group)))
    return lambda stored: len(stored) in sizes and spellings.of(stored) in wanted


def _containing(alternatives: Collection[Any], spellings: Spellings) -> dict[type, Test]:
    wanted = {spellings.of(value) for value in alternatives if type(value) in _NAMES}

    def has_element(stored: Any) -> bool:
        return not wanted.isdisjoint(spellings.of_elements(stored))

    def has_part(stored: Any) -> bool:
        return any(type(part) is type(stored) and part in stored for part in alternatives)

    return {list: has_element, set: has_element, str: has_part, bytes: has_part}


def as_element(value: Any) -> Any:
    """What tells one element of a set from another."""
    return as_printed(value) if type(value) is float else value
