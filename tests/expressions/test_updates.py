from decimal import Decimal

import pytest
from hypothesis import given
from msgspec.msgpack import decode
from msgspec.structs import replace

from shardkv import F
from shardkv.expressions import Amount, update_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.updates import apply_update, decode_update, encode_update
from tests.expressions.cases import stored
from tests.proto.strategies import nest, rows

SCHEMA = Schema.parse(hash="the key:int")


def sent(**changes):
    return decode_update(SCHEMA, encode_update(SCHEMA, update_of(**changes)))


def after(row, **changes):
    return stored(apply_update(sent(**changes), stored(row)))


@given(rows)
def test_any_value_can_be_set(fields):
    assert after({}, set={F(name): value for name, value in fields.items()}) == stored(fields)


def test_the_tree_on_the_wire():
    encoded = encode_update(SCHEMA, update_of(add={"n": 1}, upsert=True))
    add = ["add", ["path", ["n"], ""], [["value", b"\1"]], True]
    assert decode(encoded) == ["update", [add], True, True]


def test_an_update_nests_as_deeply_as_a_row():
    assert after({}, set={"v": nest(32)}) == {"v": nest(32)}
    for changes in {"v": nest(33)}, {F("v")["in"]: nest(32)}:
        with pytest.raises(InvalidRequest, match="'v' is past the nesting limit"):
            after({}, set=changes)


@pytest.mark.parametrize(
    ("row", "changes", "expected"),
    [
        (
            {"kept": 1, "n": 2**60, "x": 1, "null": None, "old": 1},
            {"add": {"n": 1, "x": 0.5, "null": 2, "absent": -3}, "remove": "old"},
            {"kept": 1, "n": 2**60 + 1, "x": 1.5, "null": 2, "absent": -3},
        ),
        ({"a": 1}, {"remove": ["absent", "a.b", F("a")[0]]}, {"a": 1}),
        ({"a": 1, "b": 2}, {"set": {"a": F("b"), "b": F("a")}}, {"a": 2, "b": 1}),
        ({"a": {}}, {"set": {"b": F("a"), "a.x": 1}}, {"a": {"x": 1}, "b": {}}),
        ({"p": Decimal("19.90")}, {"add": {"p": Decimal("0.1")}}, {"p": Decimal("20.00")}),
        ({"p": Decimal("9" * 37)}, {"set": {"p": 0 - F("p")}}, {"p": Decimal("-" + "9" * 37)}),
        ({"p": Decimal(1)}, {"add": {"p": Amount(0.1, Decimal("0.1"))}}, {"p": Decimal("1.1")}),
        ({"p": 1}, {"add": {"p": Amount(0.5, Decimal("0.5"))}}, {"p": 1.5}),
        ({}, {"set": {"a.b": 1}}, {"a.b": 1}),
        ({}, {"set": {F("a")["b"]["c"]: 1}}, {"a": {"b": {"c": 1}}}),
        ({"a": {}}, {"set": {"a.b.c": 1}}, {"a": {"b": {"c": 1}}}),
        ({"l": [0, 1, 2, 3]}, {"remove": ["l[0]", "l[-2]"], "set": {"l[1]": 9}}, {"l": [9, 3]}),
        ({"l": [0]}, {"set": {"l[9]": 9, "l[5]": 5}, "remove": "l[1]"}, {"l": [0, 5, 9]}),
        ({"l": [0], "m": None}, {"append": {"l": [1], "m": [[]]}}, {"l": [0, 1], "m": [[]]}),
        ({"a": None}, {"default": {"a": 1, "b": 2}}, {"a": None, "b": 2}),
        (
            {"s": {1}, "t": {0.1}},
            {"add": {"s": {2}}, "discard": {"t": {Decimal("0.1")}}},
            {"s": {1, 2}, "t": set()},
        ),
    ],
)
def test_what_an_update_makes_of_a_row(row, changes, expected):
    assert repr(after(row, **changes)) == repr(expected)


@pytest.mark.parametrize(
    ("old", "changes", "code", "reason"),
    [
        ("1", {"add": {"v": 1}}, "wrong_type", "'v': cannot add int to str"),
        (True, {"add": {"v": 1}}, "wrong_type", "'v': cannot add int to bool"),
        ([1], {"add": {"v": 1}}, "wrong_type", "'v': cannot add int to list"),
        (Decimal(1), {"add": {"v": 0.5}}, "wrong_type", "'v': cannot add float to decimal"),
        ({"s": {1}}, {"add": {"v.s": {"a"}}}, "wrong_type", "'v.s': cannot add a set of str to"),
        ({0.5}, {"add": {"v": {Decimal("0.5")}}}, "wrong_type", "'v': cannot add a set of decimal"),
        ({1}, {"discard": {"v": {"1"}}}, "wrong_type", "'v': cannot discard a set of str from"),
        ([1], {"discard": {"v": {1}}}, "wrong_type", "'v': cannot discard set from list"),
        ("a", {"append": {"v": ["b"]}}, "wrong_type", "'v': cannot append list to str"),
        (2**63 - 1, {"add": {"v": 1}}, "out_of_range", "'v': .* 64 bits"),
        (1.7e308, {"add": {"v": 1.7e308}}, "out_of_range", "'v': the sum overflows"),
        (Decimal("1E+38"), {"add": {"v": 1}}, "out_of_range", "'v': the sum would be inexact"),
        (Decimal("9E+999"), {"set": {"v": F("v") + F("v")}}, "out_of_range", "'v': the sum"),
        (1, {"set": {"v": F("w")}}, "missing", "'v': 'w' gives no value"),
        (1, {"set": {F("v")["a"]: 1}}, "no_parent", "'v.a' cannot be changed: 'v' holds int"),
        ([1], {"set": {"v[-2]": 1}}, "no_parent", "before the start"),
        ([1], {"set": {"v[-1]": 1, "v[0]": 2}}, "overlap", r"'v\[0\]' twice"),
        ({}, {"set": {"v.a": 1}, "remove": "v"}, "overlap", "both 'v' and 'v.a'"),
        (1, {"set": {"v": {}, "v.a": 1}}, "overlap", "both 'v' and 'v.a'"),
    ],
)
def test_a_refusal_names_the_field_and_has_a_code(old, changes, code, reason):
    with pytest.raises(InvalidRequest, match=reason) as refusal:
        after({"v": old}, **changes)
    assert refusal.value.code == code


@pytest.mark.parametrize(
    "changes", [{"set": {F("a")["b"]: 1}}, {"remove": F("a")["b"]}, {"discard": {F("a")[0]: {1}}}]
)
def test_an_update_that_makes_no_parents_needs_them_for_every_action(changes):
    with pytest.raises(InvalidRequest, match="'a' is missing") as refusal:
        apply_update(replace(sent(**changes), makes_parents=False), {})
    assert refusal.value.code == "no_parent"


def test_rows_share_nothing_with_an_update_that_is_used_again():
    update = sent(set={"l": [1]}, add={"s": {1}})
    first = apply_update(update, {})
    first["l"].clear()
    first["s"].clear()
    assert apply_update(update, {}) == {"l": [1], "s": {1}}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"set": {"the key": 1}}, "is a key column"),
        ({"set": {F("the key")["a"]: 1}}, "is a key column"),
        ({"remove": ["the key"]}, "is a key column"),
        ({"set": {"n": 1}, "add": {"n": 1}}, "changes 'n' twice"),
        ({"set": {F("n")["a"]: 1}, "remove": "n"}, "overlap"),
        ({"add": {"n": "1"}}, "cannot add str"),
        ({"add": {"n": True}}, "cannot add bool"),
        ({"append": {"n": "ab"}}, "takes a list"),
        ({"discard": {"n": "a"}}, "give a set"),
        ({"add": {"n": float("nan")}}, "cannot add NaN to 'n'"),
        ({"set": ["n"]}, "is a mapping"),
        ({"default": ["id"]}, "is a mapping"),
        ({"remove": {"tags": {"sale"}}}, "give `discard`"),
        ({"remove": [1]}, "a field must be a string"),
    ],
)
def test_a_senseless_update_is_refused_before_it_is_sent(changes, reason):
    with pytest.raises(InvalidRequest, match=reason):
        encode_update(SCHEMA, update_of(**changes))
