"""What expressions mean, as plainly as it can be put. It shares no code with the evaluator.

A field is a list of exact steps, or a `Dotted` text. An operand or a condition is a tuple that
starts with its name.
"""

import math
import operator
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple
from uuid import UUID

ABSENT = object()
TYPES = {
    "null": type(None),
    "bool": bool,
    "int": int,
    "float": float,
    "decimal": Decimal,
    "str": str,
    "bytes": bytes,
    "timestamp": datetime,
    "uuid": UUID,
    "list": list,
    "mapping": dict,
    "set": set,
}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Refused(Exception):
    """Its argument is the code."""


class Dotted(NamedTuple):
    steps: list

    @property
    def text(self):
        return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in self.steps)[1:]


def steps_of(field, row):
    if not isinstance(field, Dotted):
        return field
    first, *rest = field.steps
    if rest and field.text not in row and holds_step(row.get(first), rest[0]):
        return field.steps
    return [field.text]


def holds_step(value, step):
    return isinstance(value, list if isinstance(step, int) else dict)


def read(field, row):
    value = row
    for step in steps_of(field, row):
        try:
            value = value[step] if holds_step(value, step) else ABSENT
        except LookupError:
            return ABSENT
    return value


def is_number(value):
    return type(value) in (int, float, Decimal)


def kind_of(value):
    return "number" if is_number(value) else type(value)


def as_numbers(a, b):
    """Beside a decimal, a float is what it prints as, unless it is a whole number of 64 bits."""

    def exact(n):
        if isinstance(n, float) and not math.isfinite(n):
            return n
        is_rough = isinstance(n, float) and not (n.is_integer() and abs(n) <= 2**63)
        return Fraction(repr(n) if is_rough and Decimal in (type(a), type(b)) else n)

    return exact(a), exact(b)


def equal(a, b):
    if a is ABSENT or kind_of(a) != kind_of(b):
        return False
    if is_number(a):
        return operator.eq(*as_numbers(a, b))
    if isinstance(a, list):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(equal(a[name], b[name]) for name in a)
    if isinstance(a, set):
        return all(has(b, each) for each in a) and all(has(a, each) for each in b)
    return a == b


def has(elements, value):
    return any(equal(each, value) for each in elements)


def is_ordered(value):
    return is_number(value) or type(value) in (bool, str, bytes, datetime, UUID)


def compare(name, a, b):
    if name == "=":
        return equal(a, b)
    if name == "contains" and isinstance(a, list | set):
        return has(a, b)
    if kind_of(a) != kind_of(b):
        return False
    if name in ORDERS:
        return is_ordered(a) and ORDERS[name](*(as_numbers(a, b) if is_number(a) else (a, b)))
    return isinstance(a, str | bytes) and (b in a if name == "contains" else a[: len(b)] == b)


def total(a, b, sign=1):
    if a is ABSENT or b is ABSENT:
        raise Refused("missing")
    kinds = {type(a), type(b)}
    if not (is_number(a) and is_number(b)) or kinds == {float, Decimal}:
        raise Refused("wrong_type")
    if Decimal in kinds:
        return as_decimal(Fraction(a) + sign * Fraction(b))
    result = a + sign * b
    overflows = math.isinf(result) and not (math.isinf(a) or math.isinf(b))
    if overflows or (kinds == {int} and not -(2**63) <= result < 2**63):
        raise Refused("out_of_range")
    return result


def as_decimal(number):
    scaled = int(number * 10**1100)
    too_long = len(str(abs(scaled)).strip("0")) > 38
    if too_long or (number and not Fraction(1, 10**999) <= abs(number) < 10**1000):
        raise Refused("out_of_range")
    return Decimal(f"{scaled}E-1100")


def value_of(operand, row, is_compared=False):
    match operand:
        case ("value", value):
            return value
        case ("field", field):
            return read(field, row)
        case ("size", field):
            value = read(field, row)
            return len(value) if hasattr(value, "__len__") else ABSENT
        case ("default", field, fallback):
            value = read(field, row)
            return value_of(fallback, row, is_compared) if value is ABSENT else value
        case ("+" | "-" as sign, left, right):
            a, b = value_of(left, row, is_compared), value_of(right, row, is_compared)
            is_mixed = is_compared and {type(a), type(b)} == {float, Decimal}
            if is_mixed and math.isfinite(a) and math.isfinite(b):
                a, b = as_numbers(a, b)
                return as_decimal(a + int(sign + "1") * b)
            return total(a, b, int(sign + "1"))
    raise AssertionError(operand)


def _side(operand, row):
    try:
        return value_of(operand, row, is_compared=True)
    except Refused:
        return ABSENT


def _null_if_missing(operand, row):
    """A field does so in Python's `==`. A size or a sum that cannot be had does not."""
    while operand[0] == "default" and read(operand[1], row) is ABSENT:
        operand = operand[2]
    value = _side(operand, row)
    return None if value is ABSENT and operand[0] == "field" else value


def holds(condition, row):
    match condition:
        case ("and", *parts):
            return all(holds(part, row) for part in parts)
        case ("or", *parts):
            return any(holds(part, row) for part in parts)
        case ("not", part):
            return not holds(part, row)
        case ("exists", field):
            return read(field, row) is not ABSENT
        case ("is_type", field, names):
            return type(read(field, row)) in [TYPES[name] for name in names]
        case ("is_set_of", field, name):
            value, kinds = read(field, row), {TYPES[name]}
            kinds = {int, float, Decimal} if name in ("int", "float", "decimal") else kinds
            return isinstance(value, set) and any(type(each) in kinds for each in value)
        case ("in", left, options):
            return has([_null_if_missing(o, row) for o in options], _null_if_missing(left, row))
        case ("==", left, right):
            return holds(("in", left, [right]), row)
        case ("!=", left, right):
            return not holds(("==", left, right), row)
        case ("between", left, low, high):
            return holds(("and", (">=", left, low), ("<=", left, high)), row)
        case ("any", name, left, options):  # As the tree has it: a missing field equals nothing.
            return any(compare(name, _side(left, row), _side(each, row)) for each in options)
        case (name, left, right):
            return holds(("any", name, left, [right]), row)
    raise AssertionError(condition)


def place_of(field, row):
    """Its steps, with the places that are there counted from the start."""
    steps = list(steps_of(field, row))
    for depth, step in enumerate(steps):
        if isinstance(step, int) and step < 0 and read(steps[: depth + 1], row) is not ABSENT:
            steps[depth] += len(read(steps[:depth], row))
    return tuple(steps)


def new_value(action, row, keeps_empty):
    name, field, given = action
    old = read(field, row)
    is_empty = old is ABSENT or old is None
    match name:
        case "remove":
            return ABSENT
        case "set" | "default":
            new = value_of(("default", field, given) if name == "default" else given, row)
            if new is ABSENT:
                raise Refused("missing")
            return new
        case "append":
            if (items := value_of(given, row)) is ABSENT:
                raise Refused("missing")
            if not (isinstance(items, list) and (is_empty or isinstance(old, list))):
                raise Refused("wrong_type")
            return items if is_empty else old + items
        case "add" if not (is_number(given) or isinstance(given, set)) or given != given:
            raise Refused("wrong_type")
        case "add" if is_empty:
            return given
        case "add" if isinstance(old, set) and isinstance(given, set):
            both = [*old, *given]
            if len(set(map(kind_of, both))) > 1 or {float, Decimal} <= set(map(type, both)):
                raise Refused("wrong_type")
            return old | given
        case "add":
            return total(old, given)
        case "discard":
            if not (isinstance(given, set) and (is_empty or isinstance(old, set))):
                raise Refused("wrong_type")
            if is_empty:
                return old
            if len(set(map(kind_of, [*old, *given]))) > 1:
                raise Refused("wrong_type")
            left = {each for each in old if not has(given, each)}
            return left if left or keeps_empty else ABSENT
    raise AssertionError(action)


def _can_reach(place, row, is_stored, makes_parents):
    """Only a mapping is ever made, and only within a mapping."""
    if is_stored and isinstance(place[-1], int) and place[-1] < 0:
        return False
    for depth in range(1, len(place)):
        parent = read(place[:depth], row)
        if not holds_step(parent, place[depth]):
            can_make = all(isinstance(step, str) for step in place[depth - 1 :])
            is_made = can_make and (parent is ABSENT or parent is None)
            return makes_parents and (is_made or not is_stored)
    return True


def _overlap(one, other, row):
    a, b = place_of(one, row), place_of(other, row)
    if a == b[: len(a)]:
        return True
    # Fields that could overlap in some row are refused for all, as far as can be told with none.
    if (flat := place_of(one, {})) == place_of(other, {})[: len(flat)]:
        return True
    # Beside a change to `a`, the text `a.b` means a part of it, unless the row has that field.
    return isinstance(other, Dotted) and other.text not in row and a == tuple(other.steps[:1])


def faults(actions, row, keeps_empty, makes_parents):
    """The code and the field of each. An update with several may be refused for any."""
    found = []
    for i, (_, field, _) in enumerate(actions):
        if any(_overlap(field, other[1], row) for j, other in enumerate(actions) if i != j):
            found.append(("overlap", field))
        try:
            is_stored = new_value(actions[i], row, keeps_empty) is not ABSENT
        except Refused as refusal:
            found.append((refusal.args[0], field))
            if actions[i][0] == "append":  # It may be both of the wrong type and missing.
                found.append(("wrong_type", field))
        else:
            if not _can_reach(place_of(field, row), row, is_stored, makes_parents):
                found.append(("no_parent", field))
    return found


def updated(actions, row, keeps_empty):
    changes = {place_of(a[1], row): new_value(a, row, keeps_empty) for a in actions}
    return _rebuilt(row, changes)


def _rebuilt(value, changes):
    if () in changes:
        return changes[()]
    if not isinstance(value, list | dict):
        if all(new is ABSENT for new in changes.values()):
            return value
        value = {}
    parts = dict(enumerate(value)) if isinstance(value, list) else dict(value)
    for step in {place[0] for place in changes if holds_step(value, place[0])}:
        below = {place[1:]: new for place, new in changes.items() if place[0] == step}
        parts[step] = _rebuilt(parts.get(step, ABSENT), below)
    return _gathered(value, parts)


def _gathered(like, parts):
    parts = {step: part for step, part in parts.items() if part is not ABSENT}
    return [parts[step] for step in sorted(parts)] if isinstance(like, list) else parts


def projected(fields, row):
    def pick(value, places):
        if () in places:
            return value
        below = {step: [p[1:] for p in places if p[0] == step] for step, *_ in places}
        return _gathered(value, {step: pick(value[step], rest) for step, rest in below.items()})

    return pick(row, [place_of(field, row) for field in fields if read(field, row) is not ABSENT])
