import operator
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shardkv_proto.filters import Text, compile_where, encode_where

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.rows import encode_fields
from shardkv_proto.text import parse_text
from tests.proto.strategies import VALUES, damaged, scalars

NEW_YEAR = datetime(2024, 1, 1, tzinfo=UTC)
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def matches(stored, comparison, operand):
    return compile_where(encode_where([("v", comparison, operand)]))({"v": stored})


@given(st.one_of(*(st.tuples(values, values) for values in VALUES.values())))
def test_values_of_one_type_compare_as_in_python(pair):
    for stored, operand in pair, (pair[0], pair[0]):
        for comparison, compare in COMPARISONS.items():
            assert matches(stored, comparison, operand) == compare(stored, operand)


@given(scalars, scalars | st.builds(Text, st.text(max_size=4)))
def test_unequal_matches_exactly_what_equal_does_not(stored, operand):
    assert matches(stored, "!=", operand) != matches(stored, "=", operand)


@pytest.mark.parametrize(
    ("stored", "comparison", "operand", "expected"),
    [
        (1, "=", 1.0, True),
        (1.5, ">", 1, True),
        (2**53 + 1, ">", float(2**53), True),
        (True, "=", 1, False),
        (0, "=", False, False),
        ("1", "=", 1, False),
        ("a", "=", b"a", False),
        ("1", "<", 2, False),
        ("1", ">=", 2, False),
        (None, "<", 2, False),
        (None, "!=", 2, True),
        (float("nan"), "<=", 1, False),
        ([1, {"a": 2}], "=", (1.0, {"a": 2}), True),
        ([1], "=", [1, 2], False),
        ([True], "=", [1], False),
        ({"a": 0}, "=", {"a": False}, False),
        ({"a": None}, "=", {}, False),
        ("abc", "starts_with", "ab", True),
        ("cab", "starts_with", "ab", False),
        (b"abc", "starts_with", "ab", False),
        (12, "starts_with", Text("1"), False),
        (9, "<", Text("10"), True),
        ("9", "<", Text("10"), False),
        (9, "<", Text("9.5"), True),
        (10.0, "=", Text("10"), True),
        (2**53, "=", Text(str(2**53 + 1)), False),
        ("007", "=", Text("7"), False),
        (7, "=", Text("seven"), False),
        (True, "=", Text("true"), True),
        (True, "=", Text("1"), False),
        (None, "=", Text("null"), True),
        ("null", "=", Text("null"), True),
        (None, "<=", Text("null"), False),
        (b"\0\xff", "=", Text("00ff"), True),
        (NEW_YEAR, ">=", Text("2024-01-01"), True),
        (UUID(int=1), "=", Text(str(UUID(int=1))), True),
    ],
)
def test_comparisons_across_types(stored, comparison, operand, expected):
    assert matches(stored, comparison, operand) is expected


def test_all_conditions_must_hold_and_a_missing_field_is_null():
    test = compile_where(encode_where([("a", ">", 1), ("b", "=", None)]))
    assert [test(row) for row in ({"a": 2}, {"a": 1}, {"a": 2, "b": 0})] == [True, False, False]
    assert compile_where(encode_where([])) is None


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        (("a", "==", 1), "unknown operator '=='"),
        (("a", "<", None), "cannot compare"),
        (("a", "<", [1]), "cannot compare"),
        (("a", "starts_with", 1), "cannot compare"),
        (("a", "=", datetime(2024, 1, 1)), "no time zone"),
        (("a", "="), "a filter is"),
        ("a=1", "a filter is"),
        ((1, "=", 1), "the field a string"),
    ],
)
def test_a_bad_condition_is_refused_before_it_is_sent(condition, reason):
    with pytest.raises(InvalidRequest, match=reason):
        encode_where([condition])


@pytest.mark.parametrize("fields", [{}, {"where": 1}, {"where": [1]}, {"where": [["a", [], 1, 0]]}])
def test_a_malformed_filter_is_invalid(fields):
    with pytest.raises(InvalidRequest):
        compile_where(encode_fields(fields))


@given(damaged(st.just(encode_where([("v", "<", 5), ("v", "!=", Text("x"))]))), scalars)
def test_a_damaged_filter_is_invalid_or_judges_any_row(encoded, stored):
    test = None
    with suppress(InvalidRequest):
        test = compile_where(encoded)
    assert test is None or test({"v": stored}) in (True, False)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("str", " 007 ", " 007 "),
        ("int", " -007 ", -7),
        ("float", "1e3", 1000.0),
        ("bool", "False", False),
        ("timestamp", "2024-01-01 00:00", NEW_YEAR),
        ("timestamp", "2023-12-31T19:00:00-05:00", NEW_YEAR),
    ],
)
def test_text_is_read_as_a_known_type(kind, text, value):
    assert repr(parse_text(kind, text)) == repr(value)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("int", ""),
        ("int", "1.0"),
        ("int", "1_000"),
        ("float", "1_0.5"),
        ("bool", "yes"),
        ("bytes", "0"),
        ("timestamp", "2024-02-30"),
        ("timestamp", "0001-01-01T00:00+01:00"),
        ("uuid", "1234"),
        ("uuid", "0x112233445566778899aabbccddeeff"),
        ("uuid", "0_112233445566778899aabbccddeeff"),
    ],
)
def test_text_of_another_type_is_refused(kind, text):
    with pytest.raises(InvalidRequest, match="is not"):
        parse_text(kind, text)
