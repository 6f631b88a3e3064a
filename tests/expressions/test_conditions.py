import operator
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkv import F
from shardkv.expressions import condition_of
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where, encode_where
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.tree import Compare, IsSetOf, Value
from tests.expressions.model import ORDERS
from tests.proto.strategies import VALUES, scalars

NAN = float("nan")


def holds(where, row):
    return compile_where(encode_where(condition_of(where)))(row)


def matches(stored, comparison, operand):
    return holds([("v", comparison, operand)], {"v": stored})


@given(st.one_of(*(st.tuples(values, values) for values in VALUES.values())))
def test_values_of_one_type_compare_as_in_python(pair):
    for stored, operand in pair, (pair[0], pair[0]):
        for comparison, compare in (ORDERS | {"=": operator.eq, "!=": operator.ne}).items():
            assert matches(stored, comparison, operand) == compare(stored, operand)


@given(scalars, scalars)
def test_equality_is_the_same_wherever_it_is_asked(stored, operand):
    is_equal = matches(stored, "=", operand)
    assert matches(stored, "!=", operand) is not is_equal
    assert matches(stored, "in", [operand]) is matches([stored], "contains", operand) is is_equal
    assert matches({"in": [stored]}, "=", {"in": [operand]}) is is_equal


@pytest.mark.parametrize(
    ("stored", "comparison", "operand", "expected"),
    [
        (1, "=", 1.0, True),
        (1.5, ">", 1, True),
        (2**53 + 1, ">", float(2**53), True),
        (19.9, "=", Decimal("19.90"), True),
        (Decimal("0.1"), ">=", 0.1, True),
        (Decimal("0.1" + "0" * 36 + "1"), ">", Decimal("0.1"), True),
        (True, "=", 1, False),
        (0, "=", False, False),
        ("1", "=", 1, False),
        ("a", "=", b"a", False),
        ("1", "<", 2, False),
        ("1", ">=", 2, False),
        (None, "<", 2, False),
        (None, "!=", 2, True),
        (NAN, "<=", 1, False),
        (NAN, ">", Decimal(1), False),
        (NAN, "=", F("v"), False),
        ([NAN], "=", [NAN], False),
        ([NAN, 1], "contains", F("v")[0], False),
        ([1, {"a": 2}], "=", (1.0, {"a": 2}), True),
        ([1], "=", [1, 2], False),
        ([1, 2], "=", [2, 1], False),
        ([[1], 2], "=", [[1, 2]], False),
        ([[[1], 2]], "=", [[[1, 2]]], False),
        ([True], "=", [1], False),
        ([UUID(int=1)], "=", [str(UUID(int=1))], False),
        ([[1], {}], "=", [{1}, {}], False),
        ([[]], "=", [{}], False),
        ({"a": 0}, "=", {"a": False}, False),
        ({"a": None}, "=", {}, False),
        ({"a": 1, "b": 2}, "=", {"b": 2, "a": 1}, True),
        ({"a": 1, "b": 2}, "=", {"b": 1, "a": 2}, False),
        ({1, 0.1}, "=", {Decimal("1.0"), Decimal("0.1")}, True),
        ({1}, "=", [1], False),
        ("abc", "starts_with", "ab", True),
        ("cab", "starts_with", "ab", False),
        (b"abc", "starts_with", "ab", False),
        ("cab", "contains", "ab", True),
        (["cab"], "contains", "ab", False),
        (b"a", "contains", ord("a"), False),
        ({"a": 1}, "contains", "a", False),
        ({1}, "contains", True, False),
        (True, "in", [1, "True"], False),
        (1, "in", [], False),
        (None, "exists", True, True),
    ],
)
def test_comparisons_across_types(stored, comparison, operand, expected):
    assert matches(stored, comparison, operand) is expected


def test_all_conditions_must_hold_and_a_missing_field_is_null():
    where, rows = [("a", ">", 1), ("b", "=", None)], [{"a": 2}, {"a": 1}, {"a": 2, "b": 0}]
    assert [holds(where, row) for row in rows] == [True, False, False]
    assert holds(F("a") == F("b").default(F("c")), {})
    assert compile_where(encode_where(condition_of([]))) is None


def test_in_the_tree_itself_a_missing_field_equals_nothing():
    for other in Value.of(None, ""), Path(("a",)):
        condition = Compare("=", Path(("a",)), (other,))
        assert (holds(condition, {}), holds(condition, {"a": None})) == (False, True)


def test_a_dotted_string_is_the_field_of_that_name_or_else_the_path():
    rows = [{"a.b": 1}, {"a": {"b": 1}}, {"a.b": 2, "a": {"b": 1}}, {"a.b": None, "a": {"b": 1}}]
    assert [holds([("a.b", "=", 1)], row) for row in rows] == [True, True, False, False]
    assert [holds(F("a.b") == 1, row) for row in rows] == [True, False, False, False]
    assert [holds(F("a")["b"] == 1, row) for row in rows] == [False, True, True, True]


@pytest.mark.parametrize("name", ["", ".", "a.", ".a", "a..b", "a[", "a[x]", "[0]", "a[0]b"])
def test_text_that_is_no_path_is_a_name(name):
    assert holds([(name, "=", 1)], {name: 1})
    assert not holds([(name, "exists", True)], {"a": {"b": 1, "": {"b": 1}}})


def test_a_field_that_is_named_like_elements_is_given_as_an_f():
    assert holds([(F("tags[]"), "=", 1)], {"tags[]": 1})


def test_a_filter_that_a_first_call_would_use_up_is_refused():
    with pytest.raises(InvalidRequest, match="`where` is a generator"):
        condition_of((name, "=", 1) for name in "ab")


def test_a_sum_that_is_compared_may_mix_floats_and_decimals():
    row = {"price": Decimal("0.30"), "off": 0.1}
    assert holds(F("price") - 0.1 == Decimal("0.2"), row)
    assert holds(F("none").default(F("price") - F("off")) == 0.2, row)


def test_sets_are_told_apart_by_their_elements():
    values = [{"a"}, {b"a"}, {1}, {Decimal("0.5")}, set(), ["a"]]
    for name, expected in ("str", values[:1]), ("bytes", values[1:2]), ("decimal", values[2:4]):
        assert [v for v in values if holds(IsSetOf(Path(("v",)), name), {"v": v})] == expected


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        (("a", "==", 1), "unknown operator '=='"),
        (("a", "<", None), "cannot compare 'a'"),
        (("a.b", "<", [1]), "cannot compare 'a.b'"),
        (("a", "starts_with", 1), "cannot compare"),
        (("a", "=", datetime(2024, 1, 1)), "no time zone"),
        (("a", "=", Decimal("NaN")), "field 'a' holds"),
        (("a", "in", "abc"), "takes a list"),
        (("a", "in", 1), "takes a list"),
        (("a", "in", pd.DataFrame({"a": [1]})), "takes a list"),
        (("a", "in", np.array([[1], [2]])), "takes a list"),
        (("a", "in", iter([1])), "`in` for 'a' is a list_iterator"),
        (("a", "!=", NAN), "cannot compare 'a' with NaN"),
        (("a", "<", np.float32("nan")), "cannot compare 'a' with NaN"),
        (("a", "in", pd.Series([1, None])), "cannot compare 'a' with NaN"),
        (("tags[]", "!=", "x"), "names each element"),
        (("items[*].sku", "exists", False), "names each element"),
        (F("a") + "b" != "ab", "the sum with 'a' takes numbers, not str"),
        (F("b") > None - F("a"), "the sum with 'a' takes numbers, not null"),
        (("a", "exists", "false"), "True or False"),
        (F("a").is_type("integer"), "'integer' is no type"),
        (("a", "="), "a filter must be"),
        ("a=1", "a filter must be"),
        ((1, "=", 1), "a filter must be"),
    ],
)
def test_a_bad_condition_is_refused_before_it_is_sent(condition, reason):
    with pytest.raises(InvalidRequest, match=reason):
        encode_where(condition_of([condition]))


@pytest.mark.parametrize(
    "misuse",
    [
        "a > 1 and b > 1",
        "a > 1 or b > 1",
        "not a.exists()",
        "not a",
        "~a",
        "~a > 1",
        "a",
        "a & b",
        "a.size()",
        "a.exists",
        "0 < a < 9",
        "a in [1, 2]",
        "a in {1, 2}",
        "a not in {1, 2}",
        "1 in a",
        "a in 'text'",
        "a is None",
        "a > 1 & b < 2",
        "a == 1 | b == 2",
        "a > 1 & b.exists()",
        "b.exists() & a > 1",
        "(b > 1) & a == 1",
        "(a > 1) & True",
        "(a > 1) | ('b', '=', 1)",
        "a.exists() == False",
        "a == b.exists()",
        "all([a > 1, b > 1])",
        "[a]",
        "[a in {1}]",
        "('a', '=', 1)",
        "{'a': 1}",
    ],
)
def test_what_would_quietly_mean_something_else_raises(misuse):
    with pytest.raises((TypeError, InvalidRequest)):
        encode_where(condition_of(eval(misuse, {"a": F("a"), "b": F("b")})))
