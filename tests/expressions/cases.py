"""Random rows and expressions in the model's terms, and the same expressions as callers write them.

Names and values come from small pools, and paths mostly from the row, so that they often meet.
"""

import operator
from copy import deepcopy
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from functools import reduce
from uuid import UUID

from shardkv import F
from shardkv.expressions import Term, path_of, update_of
from shardkv_proto.encoding.rows import decode_fields, encode_fields
from shardkv_proto.expressions import tree
from tests.expressions import model
from tests.expressions.model import Dotted

NEW_YEAR = datetime(2024, 1, 1, tzinfo=UTC)
INTS = [0, 1, 2, -1, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, 0.1, 0.5, 2.0**53, 2.0**62, 1e23, 1.7e308, float("inf"), -float("inf")]
DECIMALS = ["0", "-0.0", "1.00", "0.1", "0.50", "1E+23", "9E+999", "1E-999", "-1.1E-999", "9" * 38]
DECIMALS = [
    *map(Decimal, DECIMALS),
    Decimal(2**62),
    Decimal("0.1000000000000000055511151231257827"),
]
TEXTS = ["", "a", "ab", "b", "1", "é\U0001f600", str(UUID(int=1))]
BYTES = [b"", b"a", b"ab", b"\xff", UUID(int=1).bytes]
TIMES = [NEW_YEAR, NEW_YEAR.astimezone(timezone(timedelta(hours=1))), NEW_YEAR + timedelta(0, 0, 1)]
SET_KINDS = [INTS + FLOATS, INTS + DECIMALS, TEXTS, BYTES, TIMES, [UUID(int=1), UUID(int=2)]]
SCALAR_KINDS = [*SET_KINDS, INTS, DECIMALS, [None], [None, True, False, float("nan"), 0, 1]]
NAMES, PLACES = ["a", "b", "c"], [0, 0, 1, 2, 3, 7, -1, -2, -7]
COMPARISONS = [*model.ORDERS, "starts_with", "contains"]


def stored(row):
    return decode_fields(encode_fields(row))


class Cases:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.row = {name: self.value(3) for name in self.some([*NAMES * 2, "a.b", "a[0]"], 1, 6)}

    def some(self, pool, least, most):
        return [self.pick(pool) for _ in range(self.random.randint(least, most))]

    def set(self):
        return set(self.some(self.pick(SET_KINDS), 0, 3))

    def value(self, depth=1):
        match self.random.randrange(7) if depth else 0:
            case 1 | 2:
                return [self.value(depth - 1) for _ in range(self.random.randint(0, 3))]
            case 3:
                return {name: self.value(depth - 1) for name in self.some(NAMES, 0, 3)}
            case 4:
                return self.set()
        return self.pick(self.pick(SCALAR_KINDS))

    def akin(self, value):
        """A value that is worth comparing with this one: a twin, a part, or one of its kind."""
        if isinstance(value, list | dict | set) and value and self.random.random() < 0.4:
            parts = value.values() if isinstance(value, dict) else value
            value = self.pick(sorted(parts) if isinstance(value, set) else list(parts))
        if self.random.random() < 0.2 or value is model.ABSENT:
            return self.pick([None, self.value(), self.value()])
        return self._twin(value)

    def _twin(self, value):
        if isinstance(value, list):
            return list(map(self._twin, value))[:: self.pick([1, 1, -1])]
        if isinstance(value, dict):
            return {name: self._twin(value[name]) for name in reversed(value)}
        if isinstance(value, set):
            kin = [each for each in self.pick(SET_KINDS[:2]) if model.has(value, each)]
            return self.pick([set(value), set(kin), set(sorted(value)[1:])])
        pool = [each for kind in SCALAR_KINDS for each in kind]
        kin = [each for each in pool if model.kind_of(each) == model.kind_of(value)]
        lookalikes = [each for each in pool if each == value or str(each) == str(value)]
        twins = [each for each in kin if model.equal(each, value)] or kin
        return self.pick(self.pick([kin, twins, twins, lookalikes or kin]))

    def field(self):
        steps, value = [], self.row
        while not steps or (
            self.random.random() < (0.6 if isinstance(value, list | dict) else 0.15)
        ):
            if isinstance(value, dict) and value and self.random.random() < 0.8:
                steps.append(self.pick(list(value)))
            elif isinstance(value, list) and value and self.random.random() < 0.7:
                steps.append(self.random.randrange(-len(value), len(value)))
            else:
                is_place = steps and self.random.random() < (0.9 if type(value) is list else 0.2)
                steps.append(self.pick(PLACES if is_place else NAMES))
            value = model.read(steps, self.row)
        if self.random.random() < 0.6:
            return steps
        return Dotted({"a.b": ["a", "b"], "a[0]": ["a", 0]}.get(steps[0], steps[:1]) + steps[1:])

    def term(self):
        match self.random.randrange(10):
            case 0:
                return "size", self.field()
            case 1:
                return "default", self.field(), self.operand(self.value())
            case 2:
                term = self.term()
                sides = [term, self.operand(self.pick(INTS + DECIMALS + FLOATS))]
                return self.pick("+-"), *sides[:: self.pick([1, -1])]
        return "field", self.field()

    def operand(self, value):
        return self.term() if self.random.random() < 0.25 else ("value", value)

    def condition(self, depth=2):
        match self.random.randrange(14):
            case 0 | 1 if depth:
                parts = [self.condition(depth - 1) for _ in range(self.random.randint(1, 3))]
                return self.pick(["and", "or"]), *parts
            case 2 if depth:
                return "not", self.condition(depth - 1)
            case 3:
                return "exists", self.field()
            case 4:
                return "is_type", self.field(), self.some(list(model.TYPES), 1, 4)
            case 5:
                return "is_set_of", self.field(), self.pick(["str", "bytes", "decimal", "null"])
        return self._comparison(self.term())

    def _comparison(self, left):
        def against(name="="):
            try:
                value = self.akin(model.value_of(left, self.row))
            except model.Refused:
                value = self.value()
            if name in model.ORDERS and not model.is_ordered(value):
                value = self.pick(FLOATS + DECIMALS)
            if name == "starts_with" and not isinstance(value, str | bytes):
                value = self.pick(TEXTS + BYTES)
            return self.operand(value)

        name = self.pick(["==", "==", "!=", "in", "between", "any", "any", *COMPARISONS])
        if name == "between":
            return name, left, against(">="), against("<=")
        if name == "in":
            return name, left, [against() for _ in range(self.random.randint(0, 3))]
        if name == "any":
            name = self.pick(["=", "=", *COMPARISONS])
            return "any", name, left, [against(name) for _ in range(self.random.randint(0, 3))]
        return name, left, against(name)

    def action(self):
        field = self.field()
        old = model.read(field, self.row)
        suited = {list: "append", set: self.pick(["add", "discard"])}.get(type(old), "set")
        suited = "add" if model.is_number(old) else suited
        any_at_all = self.pick(["add", "append", "discard", "default"])
        match name := self.pick(["set", "remove", suited, suited, any_at_all]):
            case "remove":
                return name, field, None
            case "add" | "discard" if type(old) is set or model.is_number(old):
                return name, field, self.pick([self._twin(old), self._twin(old), self.set()])
            case "add" | "discard":
                return name, field, self.pick([self.set(), self.set(), 1, self.value()])
            case "append":
                return name, field, self.operand(self.pick([[], [self.value()], self.value()]))
        return name, field, self.operand(self.value())


def field_of(field):
    """As a caller gives it: a string or an `F`."""
    if isinstance(field, Dotted):
        return field.text
    return reduce(operator.getitem, field[1:], F(field[0]))


def _f(field):
    return F(path_of(field_of(field)))


def term_of(operand):
    match operand:
        case ("value", float(value)) if value != value:  # Other APIs may send what F refuses.
            return Term(tree.Value.of(value, ""), path_of("NaN"))
        case ("value", value):
            return deepcopy(value)
        case ("field", field):
            return _f(field)
        case ("size", field):
            return _f(field).size()
        case ("default", field, fallback):
            return _f(field).default(term_of(fallback))
        case ("+", left, right):
            return term_of(left) + term_of(right)
        case ("-", left, right):
            return term_of(left) - term_of(right)
    raise AssertionError(operand)


def _tree_of(operand):
    return tree.Value.of(operand[1], "") if operand[0] == "value" else term_of(operand)._operand


def condition_with_f(condition):
    match condition:
        case ("and" | "or" as name, *parts):
            return reduce(getattr(operator, f"{name}_"), map(condition_with_f, parts))
        case ("not", part):
            return ~condition_with_f(part)
        case ("exists", field):
            return _f(field).exists()
        case ("is_type", field, names):
            return _f(field).is_type(*names)
        case ("is_set_of", field, name):
            return tree.IsSetOf(path_of(field_of(field)), name)
        case ("in", left, options):
            return term_of(left).is_in(map(term_of, options))
        case ("any", name, left, options):
            return tree.Compare(name, _tree_of(left), tuple(map(_tree_of, options)))
        case ("between" | "starts_with" | "contains" as name, left, *others):
            return getattr(term_of(left), name)(*map(term_of, others))
        case (name, left, right):
            operators = model.ORDERS | {"==": operator.eq, "!=": operator.ne}
            return operators[name](term_of(left), term_of(right))
    raise AssertionError(condition)


def condition_with_tuples(condition):
    """As far as tuples can say it."""
    match condition:
        case ("and", *parts):
            return [each for part in parts for each in condition_with_tuples(part)]
        case ("exists", field):
            return [(field_of(field), "exists", True)]
        case ("not", ("exists", field)):
            return [(field_of(field), "exists", False)]
        case ("in", ("field", field), options):
            return [(field_of(field), "in", list(map(term_of, options)))]
        case (name, ("field", field), right) if name != "or":
            return [(field_of(field), "=" if name == "==" else name, term_of(right))]
    return [condition_with_f(condition)]


def update_with(actions, keeps_empty=True, makes_parents=True):
    made = []
    for name, field, given in actions:
        given = given if name in ("add", "discard", "remove") else term_of(given)
        changes = field_of(field) if name == "remove" else {field_of(field): given}
        (action,) = update_of(**{name: changes}).actions
        if name == "discard":
            action = tree.Discard(action.path, action.elements, keeps_empty)
        made.append(action)
    return tree.Update(tuple(made), makes_parents=makes_parents)
