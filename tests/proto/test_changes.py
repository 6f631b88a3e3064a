import pytest
from hypothesis import given

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.operations import Change
from shardkv_proto.rows import decode_fields, encode_fields
from shardkv_proto.schema import Schema
from tests.proto.strategies import nest, rows

SCHEMA = Schema.parse(hash="the key:int")
WELL_FORMED = {"set": b"\x80", "add": {"n": 1}, "remove": [], "upsert": False}


def sent(**parts):
    return Change.decode(SCHEMA, Change.of(**parts).encode(SCHEMA))


@given(rows)
def test_a_change_arrives_as_it_was_sent(fields):
    parts = {"set": fields, "add": {"count": 2**62 + 1}, "remove": ["gone"], "upsert": True}
    assert sent(**parts) == Change.of(**parts)


def test_the_fields_on_the_wire():
    assert decode_fields(Change.of(add={"n": 1}).encode(SCHEMA)) == WELL_FORMED


def test_a_change_nests_as_deeply_as_a_row():
    assert sent(set={"v": nest(32)}).set == {"v": nest(32)}
    with pytest.raises(InvalidRequest, match="nesting limit"):
        sent(set={"v": nest(33)})


def test_apply_sets_adds_and_removes_without_touching_the_old_row():
    row = {"kept": 1, "n": 2**60, "x": 1, "null": None, "old": 1}
    before = dict(row)
    change = sent(set={"new": "a"}, add={"n": 1, "x": 0.5, "null": 2, "absent": -3}, remove="old")
    after = {"kept": 1, "n": 2**60 + 1, "x": 1.5, "null": 2, "new": "a", "absent": -3}
    assert change.apply(row) == after
    assert row == before
    assert sent(remove=["absent"]).apply(row) == before


@pytest.mark.parametrize("stored", ["1", True, [1]])
def test_only_numbers_are_added_to(stored):
    with pytest.raises(InvalidRequest, match="cannot add to 'n'"):
        sent(add={"n": 1}).apply({"n": stored})


def test_a_sum_past_64_bits_cannot_be_stored():
    with pytest.raises(InvalidRequest, match="64 bits"):
        encode_fields(sent(add={"n": 1}).apply({"n": 2**63 - 1}))


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"set": {"the key": 1}}, "is a key column"),
        ({"remove": ["the key"]}, "is a key column"),
        ({"set": {"n": 1}, "add": {"n": 1}}, "changes 'n' twice"),
        ({"add": {"n": "1"}}, "cannot add str"),
        ({"add": {"n": True}}, "cannot add bool"),
    ],
)
def test_a_senseless_change_is_refused_before_it_is_sent(parts, reason):
    with pytest.raises(InvalidRequest, match=reason):
        Change.of(**parts).encode(SCHEMA)


@pytest.mark.parametrize(
    "fault",
    [
        {"set": "text"},
        {"set": 7},
        {"set": b"\xc1"},
        {"set": encode_fields({"the key": 1})},
        {"add": {"n": "1"}},
        {"add": {"n": True}},
        {"add": []},
        {"remove": [1]},
        {"remove": ["n"]},
        {"upsert": None},
    ],
)
def test_a_malformed_change_is_refused_on_arrival(fault):
    with pytest.raises(InvalidRequest):
        Change.decode(SCHEMA, encode_fields(WELL_FORMED | fault))
