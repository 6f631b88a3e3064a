"""Indexes on nested paths, and on the elements of lists and sets."""

from decimal import Decimal

import msgspec
import pytest

from shardkv import ConditionFailed, InvalidRequest
from shardkv_proto.admin import CreateIndex
from shardkv_proto.encoding.indexes import ROW_ELEMENTS_MAX, Index, parse_index_columns
from shardkv_proto.encoding.schema import Schema
from tests.indexes.kinds import KINDS, ids, pages

SCOPES = ["local", "global"]


def index_on(on):
    return Index(name="i", columns=parse_index_columns(on), scope="local")


@pytest.mark.parametrize(
    ("on", "row", "expected"),
    [
        ("a.b:int", {"a": {"b": 1}}, [[1]]),
        ("a.b:int", {"a": {"b": 1}, "a.b": 2}, [[2]]),
        ("a.b:int", {"a": 1}, []),
        ("a[-1]:int", {"a": [1, 2]}, [[2]]),
        ("a[]:int", {"a": [2, None, 1, 2]}, [[1], [2]]),
        ("a[]:int", {"a": {2, 1}}, [[1], [2]]),
        ("a[]:int", {"a": []}, []),
        ("a[]:int", {"a": None}, []),
        ("a[]:int", {"a": "text", "a[]": 3}, [[3]]),
        ("a[]:decimal", {"a": [1, Decimal("1.00")]}, [[1]]),
        ("a.b[]:int", {"a": {"b": [1]}}, [[1]]),
        ("a.b[]:int", {"a.b": [2]}, [[2]]),
        ("n:int,a[]:int", {"n": 1, "a": []}, [[1, None]]),
        ("n:int,a[]:int", {"a": [1]}, []),
        (
            "a[].x:int,a[].y:int",
            {"a": [{"x": 1, "y": 2}, {"x": 3}, {"y": 4}, 5]},
            [[1, 2], [3, None]],
        ),
        ("a[].b[]:int", {"a": [{"b": [1, 2]}, {}, {"b": {2, 3}}]}, [[1], [2], [3]]),
    ],
)
def test_what_a_row_is_indexed_under(on, row, expected):
    index = index_on(on)
    assert index.values_of(row) == list(map(index.prefix, expected))


@pytest.mark.parametrize(
    ("on", "row", "message"),
    [
        ("a[]:str", {"a": "red"}, "takes a list or set in field 'a', not str"),
        ("a[]:str", {"a": {"red": 1}}, "takes a list or set in field 'a', not dict"),
        ("a[].b[]:str", {"a": [{"b": 1}]}, r"takes a list or set in field 'a\[\].b', not int"),
        ("a[]:str", {"a": ["red", 1]}, r"takes str in field 'a\[\]', not int"),
        ("a.b:decimal", {"a": {"b": 1.5}}, "takes decimal in field 'a.b', not float"),
        ("a[]:int", {"a": [1] * 1_001}, "1,001 elements of field 'a'; the limit is 1,000"),
        ("a[][]:int", {"a": [[1] * 600] * 2}, r"1,200 elements of field 'a\[\]'"),
        ("a[]:int,t:str", {"a": [1] * 30, "t": "x" * 90_000}, "repeat field 't' for each of 30"),
    ],
)
def test_what_is_refused(on, row, message):
    with pytest.raises(InvalidRequest, match=f"index 'i' .*{message}"):
        index_on(on).values_of(row)
    assert index_on(on).entries(b"position", row) == []


@pytest.mark.parametrize(
    ("on", "message"),
    [
        ("a[]:int,b[]:int", "different lists"),
        ("a[].x:int,a[].y[]:int", "different lists"),
        ("a[]:int,a:int", "takes a list or set in field 'a'"),
        ("id[]:int", "key column 'id' is not a list"),
    ],
)
def test_definitions_that_make_no_sense(on, message):
    with pytest.raises(InvalidRequest, match=message):
        index_on(on).check(Schema.parse(hash="id:int"))


def test_indexes_agree_on_a_type(table):
    table.create_index("i", on="price:decimal,a[].n:int,b.c:str", scope="local")
    for on in ["price:float", "price[]:decimal", "a:str", "a[0].n:str", "a[].n[]:int", "b.c:int"]:
        with pytest.raises(InvalidRequest, match="index 'i' already takes"):
            table.create_index("j", on=on, scope="local")
    table.create_index("j", on="price:int,a[0].n:decimal,a[].m:str", scope="local")


@pytest.mark.parametrize("scope", SCOPES)
def test_a_row_comes_once(table, scope):
    table.put({"id": 1, "tags": [5, 7, 5]})
    table.create_index("i", on="tags[]:int", scope=scope)
    table.put({"id": 2, "tags": {6}})
    for options, expected in [
        ({"prefix": 5}, [1]),
        ({"gte": 5}, [1, 2]),
        ({"gte": 6}, [2, 1]),
        ({"gte": 5, "reverse": True}, [1, 2]),
        ({"lt": 7, "reverse": True}, [2, 1]),
    ]:
        found = pages(table, "i", limit=1, fields=["id"], **options)
        assert found == [[{"id": id}] for id in expected]
        assert table.query_count("i", **options) == len(expected)


@pytest.mark.parametrize("scope", SCOPES)
def test_the_limit_on_elements_is_for_all_indexes_together(table, scope):
    many = list(range(ROW_ELEMENTS_MAX))
    table.create_index("i", on="a[]:int", scope=scope)
    table.put_many({"id": id, "a": many, "b": [id]} for id in range(3))
    assert sorted(ids(table, "i")) == [0, 1, 2]
    assert (table.verify_index("i").entries, table.query_count("i", gt=500)) == (3_000, 3)
    with pytest.raises(InvalidRequest, match="index 'i' would take 1,001 elements of field 'a'"):
        table.update(0, append={"a": [-1]})
    assert table.get(0)["a"] == many
    with pytest.raises(
        InvalidRequest, match=r"row \(\d\): index 'j' .* 'b', and other indexes 1,000"
    ):
        table.create_index("j", on="b[]:int", scope=scope)
    table.put_many({"id": id, "a": many[1:], "b": [id]} for id in range(3))
    table.create_index("j", on="b[]:int", scope=scope)
    with pytest.raises(InvalidRequest, match="index 'j' would take 2 elements"):
        table.update(0, append={"b": [7]})


def test_an_index_from_0_1_0_reads_only_top_level_fields(db, table, tmp_path, name):
    stored = b"""{"name": "i", "scope": "local", "token": "0123456789abcdef", "columns": [
        {"name": "a.b", "type": "int"},
        {"name": "c[]", "type": "int"},
        {"name": "d[]", "type": "int"}
    ]}"""
    db.admin(CreateIndex(table.record.id, msgspec.json.decode(stored, type=Index)))
    on = "a.b:int,c[]:int,d[]:int"
    assert table.create_index("i", on=on, exist_ok=True, **KINDS["local"]).state == "ready"
    with pytest.raises(ConditionFailed, match="another definition"):
        table.create_index("i", on="a.b:int", exist_ok=True, **KINDS["local"])
    table.put({"id": 1, "a.b": 1, "c[]": 2, "c": "no list"})
    table.put({"id": 2, "a": {"b": "no int"}})
    table.put({"id": 3, "a": {"b": 1}, "c": [2], "e": [1, 2]})
    table.create_index("new", on="e[]:int", scope="local")
    db.backup(tmp_path / "backup", [name])
    db.restore(tmp_path / "backup", {name: f"{name}_again"})
    for each in (table, db.table(f"{name}_again")):
        assert (ids(each, "i"), ids(each, "i", prefix=(1, 2)), ids(each, "new")) == ([1], [1], [3])
