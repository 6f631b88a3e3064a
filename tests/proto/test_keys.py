from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkv_proto.encoding.keys import ENCODERS, END, after_prefix, escape
from shardkv_proto.encoding.schema import Column, Schema, check_name
from shardkv_proto.errors import InvalidRequest
from tests.proto.strategies import VALUES, columns_and_two_keys


def compare(left, right):
    return (left > right) - (left < right)


def compare_keys(columns, left, right):
    for column, a, b in zip(columns, left, right, strict=True):
        if a != b:
            return compare(b, a) if column.descending else compare(a, b)
    return 0


@pytest.mark.parametrize("kind", ENCODERS)
@given(data=st.data())
def test_values_keep_their_order_and_none_is_a_prefix(kind, data):
    left, right = data.draw(VALUES[kind]), data.draw(VALUES[kind])
    for descending, direction in (False, 1), (True, -1):
        column = Column("k", kind, descending)
        a, b = column.encode(left), column.encode(right)
        assert compare(a, b) == direction * compare(left, right)
        assert a.startswith(b) == b.startswith(a) == (left == right)
        assert Schema((), (column,)).decode(a) == (left,)


@given(columns_and_two_keys())
def test_range_keys_sort_column_by_column(case):
    columns, left, right = case
    schema = Schema((), columns)
    a, b = schema.position(left), schema.position(right)
    assert compare(a, b) == compare_keys(columns, left, right)
    assert schema.decode(a) == left
    assert b"" < a < END


@given(columns_and_two_keys(), VALUES["str"])
def test_rows_of_one_hash_key_stay_together_in_order(case, user):
    columns, left, right = case
    schema = Schema((Column("user", "str"),), columns)
    a, b = schema.position((user, *left)), schema.position((user, *right))
    assert compare(a, b) == compare_keys(columns, left, right)
    assert schema.boundary_at(a) == schema.boundary_at(b) <= schema.prefix([user])
    assert schema.decode(a) == (user, *left)


@given(columns_and_two_keys())
def test_a_prefix_spans_exactly_the_keys_that_start_with_it(case):
    columns, left, right = case
    schema = Schema((), columns)
    for length in range(len(columns) + 1):
        start = schema.prefix(left[:length])
        inside = start <= schema.position(right) < after_prefix(start)
        assert inside == (left[:length] == right[:length])
        assert schema.decode(start) == left[:length]


@given(VALUES["bytes"], VALUES["bytes"])
def test_an_escaped_start_matches_exactly_the_values_that_begin_with_it(value, start):
    encoded = Column("k", "bytes").encode(value)
    assert encoded.startswith(escape(start)) == value.startswith(start)


def test_the_greatest_position_is_inside_its_own_prefix():
    position = Schema.parse(range="k:int").position([2**63 - 1])
    assert position < after_prefix(position) == END


@given(columns_and_two_keys(), st.binary(max_size=24))
def test_any_bytes_decode_or_are_invalid(case, position):
    columns = case[0]
    with suppress(InvalidRequest):
        assert len(Schema((), columns).decode(position)) <= len(columns)


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("str", 123, "takes str, not int"),
        ("str", b"a", "takes str, not bytes"),
        ("str", None, "takes str, not null"),
        ("str", "\ud800", "surrogates"),
        ("bytes", "a", "takes bytes, not str"),
        ("int", "1", "takes int, not str"),
        ("int", 1.0, "takes int, not float"),
        ("int", True, "takes int, not bool"),
        ("int", 2**63, "64 bits"),
        ("int", -(2**63) - 1, "64 bits"),
        ("float", True, "takes float, not bool"),
        ("float", float("nan"), "NaN"),
        ("float", 2**53 + 1, "exactly"),
        pytest.param("float", 10**400, "too large", id="float-huge"),
        ("timestamp", datetime(2024, 1, 1), "no time zone"),
        ("timestamp", datetime.min.replace(tzinfo=timezone(timedelta(hours=1))), "out of range"),
        ("uuid", "00112233-4455-6677-8899-aabbccddeeff", "takes uuid, not str"),
    ],
)
def test_a_value_with_no_encoding_is_refused_by_column(kind, value, reason):
    with pytest.raises(InvalidRequest, match=f"key column 'k' .*{reason}"):
        Column("k", kind).encode(value)


@pytest.mark.parametrize("method", ["hash", "range"])
def test_the_key_limit_counts_encoded_bytes_without_the_hash(method):
    schema = Schema.parse(**{method: "k:bytes"})
    for longest in b"a" * 398, b"\0" * 199:
        assert schema.decode(schema.position([longest])) == (longest,)
        with pytest.raises(InvalidRequest, match="401 bytes encoded; the key limit is 400"):
            schema.position([longest + b"a"])


@pytest.mark.parametrize("key", [(), ("ada",), ("ada", 1, 2)])
def test_a_key_of_the_wrong_length_is_refused(key):
    with pytest.raises(InvalidRequest, match=rf"\(user:str, n:int:desc\), but {len(key)} value"):
        Schema.parse(hash="user:str", sort="n:int:desc").position(key)


def test_columns_are_given_as_text_or_as_a_list():
    schema = Schema.parse(hash="a:str, b:uuid", sort=["c:int:asc", "d:float:desc"])
    assert list(map(str, schema.columns)) == ["a:str", "b:uuid", "c:int", "d:float:desc"]
    assert schema.method == "compound"
    assert Schema.parse(hash="a:str").method == "hash"
    assert Schema.parse(range="a:str").method == "range"


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ({}, "give a table's key"),
        ({"hash": "a:str", "range": "b:str"}, "give a table's key"),
        ({"range": "a:str", "sort": "b:str"}, "give a table's key"),
        ({"hash": [], "sort": "b:str"}, "give a table's key"),
        ({"hash": "a"}, "write name:type"),
        ({"hash": "a:str,"}, "write name:type"),
        ({"range": "a:str:down"}, "write name:type"),
        ({"hash": "a:text"}, "unknown type 'text'"),
        ({"hash": "a:str:desc"}, "no order to reverse"),
        ({"hash": "a:str", "sort": "a:int"}, "given twice"),
        ({"hash": "a\nb:str"}, "printable"),
        ({"range": []}, "1 to 16 columns"),
        ({"range": [f"c{n}:int" for n in range(17)]}, "1 to 16 columns"),
    ],
)
def test_a_bad_schema_is_refused(key, reason):
    with pytest.raises(InvalidRequest, match=reason):
        Schema.parse(**key)


def test_names_are_plain():
    for name in "a", "größe", "_a.b-c", "-ab", "...", "x" * 255:
        check_name("table", name)
    for name in "", "..", "-a", "a/b", "a b", "a\n", "x" * 256:
        with pytest.raises(InvalidRequest, match="cannot name a table"):
            check_name("table", name)
    with pytest.raises(InvalidRequest, match="cannot name a node"):
        check_name("node", "-ab")
