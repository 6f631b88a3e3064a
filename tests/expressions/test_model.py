"""The evaluator against the plain model, on random rows and expressions.

Hypothesis gives the seed of each batch, since drawing every choice from it is far slower.
"""

from collections import Counter
from decimal import Context, Decimal, FloatOperation, Inexact, Rounded, localcontext
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkv.expressions import condition_of, several
from shardkv_proto.encoding.rows import encode_fields
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where, encode_where
from shardkv_proto.expressions.projections import decode_projection, encode_projection, project
from shardkv_proto.expressions.updates import apply_update, decode_update, encode_update
from tests.expressions import model
from tests.expressions.cases import (
    Cases,
    condition_with_f,
    condition_with_tuples,
    field_of,
    stored,
    update_with,
)

SCHEMA = Schema.parse(hash="id:int")
# A caller's thread may have any context. Under this one, whatever heeds it raises.
SMALL = Context(prec=2, Emin=-3, Emax=3, capitals=0, traps=[Inexact, Rounded, FloatOperation])
seeds = st.integers(0, 1 << 32)


def batch(seed, count):
    random = Random(seed)
    return (Cases(random) for _ in range(count))


def exactly(value):
    """Equal only if the types are too. A decimal's trailing zeros have tests of their own."""
    if isinstance(value, dict):
        return {name: exactly(part) for name, part in value.items()}
    if isinstance(value, list | set):
        return type(value)(map(exactly, value))
    return type(value), "nan" if value != value else value


@given(seeds)
def test_conditions(seed):
    for cases in batch(seed, 5):
        rows = [cases.row, Cases(cases.random).row, {}]
        for condition in (cases.condition() for _ in range(4)):
            expected = [model.holds(condition, row) for row in rows]
            for spell in (condition_with_f, condition_with_tuples):
                with localcontext(SMALL):
                    test = compile_where(encode_where(condition_of(spell(condition))))
                    answers = [test(stored(row)) for row in rows]
                assert answers == expected, (condition, rows)


def sent(update):
    return decode_update(SCHEMA, encode_update(SCHEMA, update))


def check_update(cases):
    """Returns the code that it was refused with, or else ""."""
    row, actions = cases.row, [cases.action() for _ in range(cases.pick([1, 1, 2, 3, 5]))]
    options = {"keeps_empty": cases.pick([True, False]), "makes_parents": cases.pick([1, 1, 0]) > 0}
    faults = model.faults(actions, row, **options)
    try:
        with localcontext(SMALL):
            after = stored(apply_update(sent(update_with(actions, **options)), stored(row)))
    except InvalidRequest as error:
        refusal = error
    else:
        assert not faults, (actions, row, options)
        expected = model.updated(actions, row, options["keeps_empty"])
        assert exactly(after) == exactly(expected), (actions, row, options)
        return ""
    names = [
        repr(model.Dotted(steps).text)
        for code, field in faults
        if code == refusal.code
        for steps in (model.place_of(field, row), model.place_of(field, {}))
    ]
    assert any(name in str(refusal) for name in names), (refusal, faults, actions, row, options)
    return refusal.code


@given(seeds)
def test_updates(seed):
    for cases in batch(seed, 25):
        check_update(cases)


def test_the_random_updates_meet_every_end():
    ends = Counter(map(check_update, batch(0, 1_000)))
    assert ends.keys() == {"", "overlap", "no_parent", "missing", "wrong_type", "out_of_range"}
    assert ends[""] > 300


@given(seeds)
def test_projections(seed):
    for cases in batch(seed, 10):
        fields, row = [cases.field() for _ in range(cases.random.randint(1, 5))], stored(cases.row)
        paths = decode_projection(encode_projection(several(map(field_of, fields), 10)))
        assert exactly(project(row, paths)) == exactly(model.projected(fields, cases.row)), fields
        assert encode_fields(row) == encode_fields(cases.row)


@pytest.mark.soak
@pytest.mark.parametrize("check", [test_conditions, test_updates, test_projections])
def test_many_more(check):
    for _ in range(30):
        check()


decimals = st.builds(
    lambda digits, exponent: Decimal(f"{digits}E{exponent}"),
    st.integers(-99, 99) | st.integers(1 - 10**38, 10**38 - 1),
    st.integers(-3, 3) | st.integers(-999, 962),
)
numbers = st.integers(-(2**63), 2**63 - 1) | st.floats() | decimals


@given(numbers, numbers)
def test_any_two_numbers_compare_and_add(a, b):
    row = {"a": a, "b": b, "in a list": [a]}
    for other in ("value", b), ("field", ["b"]), ("value", a):
        for name in ("==", *model.ORDERS, "contains"):
            condition = name, ("field", ["in a list" if name == "contains" else "a"]), other
            test = compile_where(encode_where(condition_with_f(condition)))
            assert test(row) is model.holds(condition, row)
    actions = [("add", ["a"], b)]
    try:
        outcome = exactly(apply_update(sent(update_with(actions)), dict(row)))
    except InvalidRequest as error:
        outcome = [(error.code, ["a"])]
    assert outcome == (
        model.faults(actions, row, True, True) or exactly(model.updated(actions, row, True))
    )
