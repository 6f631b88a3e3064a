"""The intervals of a key, or of an index, outside which a filter matches no row.

Nodes still test the filter on every row. So an interval may be too wide, and is never too narrow:
whatever is not understood here allows every value.

The columns are taken in order. With the key (carrier, day),

    (carrier = "UA" and day > 5) or carrier = "AA"

allows two values of `carrier`. Given "UA" it allows `day` above 5, and given "AA" any `day`. A
range of values ends the descent, since the next column is not in order within it.
"""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeAlias

from shardkv_proto.encoding.decimals import as_printed
from shardkv_proto.encoding.indexes import PRESENT
from shardkv_proto.encoding.keys import ENCODERS, END, KeyType, after_prefix, invert
from shardkv_proto.expressions.comparisons import NUMBERS, TYPES
from shardkv_proto.expressions.logic import junction
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.tree import (
    And,
    Compare,
    Condition,
    Default,
    Exists,
    IsType,
    Not,
    Operand,
    Or,
    Value,
)
from shardkv_proto.limits import ALTERNATIVES_MAX, INT_MAX, INT_MIN
from shardkv_proto.requests import Interval

# Past either, the columns that are left narrow nothing more.
INTERVALS_MAX = ALTERNATIVES_MAX
STEPS_MAX = 50_000

_MIRRORED = {">": "<", ">=": "<=", "<": ">", "<=": ">=", "starts_with": "starts_with"}
_NEGATED = {">": "<=", ">=": "<", "<": ">=", "<=": ">"}


class Part(NamedTuple):
    """A column of a key or of an index."""

    path: Path
    type: KeyType | Literal["bool"]
    descending: bool
    is_indexed: bool = False  # Then a row may lack it.

    @property
    def stored(self) -> set[Any]:
        """The types that a row may have in it."""
        return {TYPES[self.type], int} if TYPES[self.type] in NUMBERS else {TYPES[self.type]}

    def is_read_by(self, operand: Operand) -> bool:
        if self.is_indexed:
            return operand == self.path
        path = operand.path if isinstance(operand, Default) else operand
        return isinstance(path, Path) and (path == self.path or (path.name,) == self.path.steps)

    def encode(self, value: Any) -> bytes:
        encoded = bytes([value]) if self.type == "bool" else ENCODERS[self.type](value)
        return PRESENT * self.is_indexed + (invert(encoded) if self.descending else encoded)


class Allowed(NamedTuple):
    """Encoded values of some leading columns, and an interval of those of the next."""

    fixed: tuple[bytes, ...]
    low: bytes = b""
    high: bytes = END

    def behind(self, base: bytes) -> Interval:
        base += b"".join(self.fixed)
        return base + self.low, after_prefix(base) if self.high == END else base + self.high


class _Values(NamedTuple):
    """Encoded values of one column. The ranges are in order and apart, and hold no point."""

    points: frozenset[bytes] = frozenset()
    ranges: tuple[Interval, ...] = ()

    def has(self, value: bytes) -> bool:
        return value in self.points or any(low <= value < high for low, high in self.ranges)

    def both(self, other: "_Values") -> "_Values":
        if self is _ALL or other is _ALL:
            return other if self is _ALL else self
        points = frozenset((*filter(other.has, self.points), *filter(self.has, other.points)))
        shared = ((max(a, c), min(b, d)) for a, b in self.ranges for c, d in other.ranges)
        return _Values(points, tuple((low, high) for low, high in shared if low < high))


_ALL, _NONE = _Values(ranges=((b"", END),)), _Values()


def _either(choices: Sequence[_Values]) -> _Values:
    if any(each is _ALL for each in choices):
        return _ALL
    ranges: list[Interval] = []
    for low, high in sorted(interval for each in choices for interval in each.ranges):
        if ranges and low <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], high)
        else:
            ranges.append((low, high))
    covered = _Values(ranges=tuple(ranges))
    points = frozenset(point for each in choices for point in each.points if not covered.has(point))
    return _Values(points, covered.ranges)


class _Test(NamedTuple):
    """It can hold only if a column, given by its number, has one of these values."""

    column: int
    values: _Values


class _Joined(NamedTuple):
    needs_all: bool
    parts: list["_Node"]


_Node: TypeAlias = _Test | _Joined
_ANY_ROW = _Joined(True, [])


class Narrowing:
    def __init__(self, condition: Condition, columns: Sequence[Part]) -> None:
        self._condition, self._columns = condition, columns
        self._sizes = [0] * len(columns)  # The values in each column's tests.
        self._tests = 0
        self._alternatives: dict[int, dict[bytes, list[Operand]]] = {}  # See `trimmed`.
        self._root = self._compile(condition)
        self._intervals_left, self._steps_left = INTERVALS_MAX, STEPS_MAX

    def allowed(self) -> list[Allowed]:
        """In no order, and apart."""
        return list(self._descend(())) if self._tests else [Allowed(())]

    def trimmed(self, fixed: Sequence[bytes]) -> Condition:
        """The same filter for the rows with these leading values, less the rest of each `in`."""

        def trim(condition: Condition) -> Condition:
            match condition:
                case And(parts) | Or(parts):
                    return type(condition)(tuple(map(trim, parts)))
                case Compare("=", left, right) if id(condition) in self._alternatives:
                    if (column := self._column_of(left)) is not None and column < len(fixed):
                        right = tuple(self._alternatives[id(condition)].get(fixed[column], ()))
                    return Compare("=", left, right)
            return condition

        return trim(self._condition)

    def _descend(self, fixed: tuple[bytes, ...]) -> Iterator[Allowed]:
        if len(fixed) == len(self._columns) or self._steps_left < 0:
            yield Allowed(fixed)
            return
        self._steps_left -= self._tests + self._sizes[len(fixed)]
        points, ranges = self._next_values(self._root, fixed)
        more = len(points) + len(ranges) - 1
        if more > self._intervals_left:
            yield Allowed(fixed)
            return
        self._intervals_left -= more
        yield from (Allowed(fixed, *each) for each in ranges)
        for point in sorted(points):
            yield from self._descend((*fixed, point))

    def _next_values(self, node: _Node, fixed: tuple[bytes, ...]) -> _Values:
        if isinstance(node, _Joined):
            each = [self._next_values(part, fixed) for part in node.parts]
            return reduce(_Values.both, each, _ALL) if node.needs_all else _either(each)
        column, values = node
        if column == len(fixed):
            return values
        may_hold = values.has(fixed[column]) if column < len(fixed) else values != _NONE
        return _ALL if may_hold else _NONE

    def _column_of(self, operand: Operand) -> int | None:
        return next((n for n, each in enumerate(self._columns) if each.is_read_by(operand)), None)

    def _compile(self, condition: Condition) -> _Node:
        if (joined := junction(condition)) is not None:
            return _Joined(isinstance(joined, And), list(map(self._compile, joined.conditions)))
        test = condition.condition if isinstance(condition, Not) else condition
        if not isinstance(test, Compare | IsType | Exists):
            return _ANY_ROW
        number = self._column_of(test.left if isinstance(test, Compare) else test.path)
        if number is None:
            return _ANY_ROW
        values = self._values(self._columns[number], test, is_negated=test is not condition)
        self._tests += 1
        self._sizes[number] += len(values.points)
        return _Test(number, values)

    def _values(self, column: Part, test: Compare | IsType | Exists, is_negated: bool) -> _Values:
        if column.is_indexed and (is_negated or not isinstance(test, Compare)):
            return _ALL  # It may hold for a row that lacks the column.
        if isinstance(test, Exists):
            return _NONE if is_negated else _ALL
        if isinstance(test, IsType):
            named, stored = {TYPES[name] for name in test.types}, column.stored
            return _ALL if (stored - named if is_negated else stored & named) else _NONE
        constants = [each.decode() for each in test.right if isinstance(each, Value)]
        if len(constants) < len(test.right) or test.operator == "contains":
            return _ALL
        if column.is_indexed and None in constants:
            return _ALL
        if is_negated:
            opposite = _NEGATED.get(test.operator)
            met = (each for each in constants if opposite and _is_comparable(column, each))
            return reduce(_Values.both, (_compared(column, str(opposite), c) for c in met), _ALL)
        each = [_compared(column, test.operator, constant) for constant in constants]
        if test.operator == "=":
            by_point = self._alternatives[id(test)] = {}
            for operand, values in zip(test.right, each, strict=True):
                for point in values.points:
                    by_point.setdefault(point, []).append(operand)
        return _either(each)


def _is_comparable(column: Part, value: object) -> bool:
    if type(value) in NUMBERS:
        return int in column.stored and value == value
    return type(value) in column.stored


def _compared(column: Part, operator: str, value: Any) -> _Values:
    if not _is_comparable(column, value):
        return _NONE
    if column.type == "float":
        # Rounding keeps order, so only whether the nearest float itself matches is in doubt.
        if type(value) is Decimal or float(value) != value:
            operator = {"<": "<=", ">": ">="}.get(operator, operator)
        value = float(value)
    elif type(value) in NUMBERS:
        value = as_printed(value)
        fits = INT_MIN <= value <= INT_MAX if column.type == "int" else Decimal(value).is_finite()
        if not fits:
            return _ALL if operator[0] == ("<" if value > 0 else ">") else _NONE
        if column.type == "int" and value != (whole := math.floor(value)):
            if operator == "=":
                return _NONE
            operator = "<=" if operator[0] == "<" else ">"
            value = whole
        elif column.type == "int":
            value = int(value)
    encoded = column.encode(value)
    if operator == "=":
        return _Values(frozenset([encoded]))
    low, high = narrow(PRESENT * column.is_indexed, END, operator, encoded, column.descending)
    return _Values(ranges=((low, high),)) if low < high else _NONE


def narrow(start: bytes, end: bytes, operator: str, first: bytes, descending: bool) -> Interval:
    """Apply a bound by value. `first` is the prefix and the bound's value, encoded."""
    if operator == "starts_with":
        first = first[:-2]  # Without its terminator.
    past = after_prefix(first)
    low, high = {
        ">": (past, END),
        ">=": (first, END),
        "<": (b"", first),
        "<=": (b"", past),
        "starts_with": (first, past),
    }[_MIRRORED[operator] if descending else operator]
    return max(start, low), min(end, high)
