"""Every kind of index against a filter and a sort in plain Python."""

import operator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cmp_to_key
from itertools import cycle, product
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardkv_proto.encoding.indexes import parse_index_columns
from tests.indexes.kinds import KINDS, pages

# Few values, so that they meet, and around the length at which entries are shortened.
TEXTS = st.builds(
    operator.add,
    st.sampled_from(["", "", *("L" * length for length in (370, 379, 381, 383, 600))]),
    st.sampled_from(["", "\0", "a", "a\0", "ab", "é"]),
)
VALUES = {
    "str": TEXTS,
    "bytes": st.sampled_from([b"", b"\0", b"\xff", b"\xff\xff", b"\xff" * 400, b"\xff" * 401]),
    "int": st.sampled_from([-(2**63), -1, 0, 1, 2**63 - 1]),
    "float": st.sampled_from([float("-inf"), -0.0, 0, 1, 1.0, 1.5, float("inf")]),
    "decimal": st.sampled_from([-1, 0, 1, *map(Decimal, ["-1.5", "1.0", "1.01", "1E+30"])]),
    "bool": st.booleans(),
    "timestamp": st.integers(-1, 1).map(lambda n: datetime.fromtimestamp(0, UTC) + timedelta(n)),
    "uuid": st.sampled_from([UUID(int=0), UUID(int=7), UUID(int=2**128 - 1)]),
}
SHAPES = ["s:str,f:float:desc,t:str:desc", "b:bool,y:bytes:desc,id:int", "u:uuid,at:timestamp"]
NESTED_SHAPES = [
    "tags[]:str,price:decimal",
    "items[].sku:str,attrs.size:int:desc,items[].cost:decimal",
    "attrs.on:bool,tags[]:str:desc",
    "pair[0]:int,marks[]:decimal",
]
USERS = ["ada", "bob", "c" * 100]
BOUNDS = {
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "starts_with": lambda value, start: value.startswith(start),
}


def rows_for(columns):
    fields, parts = {}, {}
    for column in columns:
        value = st.one_of(*[VALUES[column.type]] * 3, st.none())
        field, _, part = column.name.partition(".")
        if part:
            value = st.fixed_dictionaries(parts.setdefault(field, {}) | {part: value})
            parts[field][part] = st.one_of(*[VALUES[column.type]] * 3, st.none())
        if field.endswith("]"):
            sets = [] if part or "0" in field else [st.sets(VALUES[column.type], min_size=1)]
            value = st.one_of(st.lists(value, max_size=4), *sets)
        fields[field.partition("[")[0]] = value
    key = {"user": st.sampled_from(USERS), "id": st.integers(-1, 6)}
    return st.fixed_dictionaries(fields | key | {"n": st.integers(0, 3)})


def entries_of(row, columns):
    """The values under which an index has a row."""

    def read(name, element):
        field, _, part = name.partition(".")
        if field.endswith("[0]"):
            return next(iter(row[field[:-3]]), None)
        value = element if field.endswith("[]") else row[field]
        return (value or {}).get(part) if part else value

    lists = [row[c.name.partition("[")[0]] for c in columns if "[]" in c.name]
    elements = lists[0] if lists and lists[0] else [None]
    entries = [[read(column.name, element) for column in columns] for element in elements]
    return [values for values in entries if values[0] is not None]


def in_order(columns):
    def compare(one, other):
        for column, a, b in zip(columns, one, other, strict=True):
            if a != b:
                if a is None or b is None:
                    return -1 if a is None else 1
                return -1 if (a < b) != column.descending else 1
        return 0

    return cmp_to_key(compare)


def draw_query(draw, columns, kind, rows):
    """Options for a query, and the entries that it asks for, each with its row."""
    hits = [(values, row) for row in rows for values in entries_of(row, columns)]
    like = draw(st.sampled_from(hits))[0] if hits else [draw(VALUES[c.type]) for c in columns]
    prefix = like[: draw(st.integers(kind.get("by") == "hash", len(columns)))]
    options, given = {"prefix": prefix, "reverse": draw(st.booleans())}, len(prefix)
    hits = [(values, row) for values, row in hits if values[:given] == prefix]
    if given < len(columns):
        column = columns[given]
        names = list(BOUNDS)[: None if column.type in ("str", "bytes") else -1]
        for name in draw(st.lists(st.sampled_from(names), max_size=2, unique=True)):
            bound = options[name] = draw(VALUES[column.type])
            hits = [(v, r) for v, r in hits if v[given] is not None]
            hits = [(v, r) for v, r in hits if BOUNDS[name](v[given], bound)]
    if draw(st.booleans()):
        options["where"] = [("n", ">", 0)]
        hits = [(values, row) for values, row in hits if row["n"] > 0]
    if kind["scope"] == "local" and draw(st.booleans()):
        options["within"] = draw(st.sampled_from(USERS))
        hits = [(values, row) for values, row in hits if row["user"] == options["within"]]
    return options, hits


def key_of(row):
    return row["user"], row["id"]


@pytest.mark.parametrize(
    ("kind_name", "shape", "examples"),
    [
        *((kind, shape, 5) for kind, shape in zip(KINDS, cycle(SHAPES))),
        *((kind, shape, 5) for kind, shape in zip(KINDS, NESTED_SHAPES, strict=True)),
        *(
            pytest.param(*each, 300, marks=pytest.mark.soak)
            for each in product(KINDS, SHAPES + NESTED_SHAPES)
        ),
    ],
)
def test_queries_agree_with_brute_force(db, name, kind_name, shape, examples):
    kind = KINDS[kind_name]
    table, model = db.create_table(name, hash="user:str", sort="id:int", partitions=4), {}
    table.create_index("i", on=shape, **kind)
    columns = parse_index_columns(shape)
    rank = in_order(columns)

    # The table lives on from one example to the next, and so has a long history.
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.lists(rows_for(columns), min_size=8, max_size=24), st.data())
    def check(rows, data):
        stay = {key_of(row): row for row in rows}
        table.put_many(rows)
        for key in model.keys() - stay.keys():
            table.delete(key)
        model.clear()
        model.update(stay)
        for _ in range(3):
            options, hits = draw_query(data.draw, columns, kind, list(stay.values()))
            firsts = {}
            for values, row in sorted(
                hits, key=lambda hit: rank(hit[0]), reverse=options["reverse"]
            ):
                firsts.setdefault(key_of(row), values)
            found = list(table.query("i", wait=True, **options))
            assert sorted(found, key=key_of) == [stay[key] for key in sorted(firsts)]
            assert [firsts[key_of(row)] for row in found] == list(firsts.values())
            assert table.query_count("i", **options) == len(found)
            keys = table.query("i", fields=["user", "id"], **options)
            assert list(map(key_of, keys)) == list(map(key_of, found))
            limit = data.draw(st.integers(1, 7))
            paged = pages(table, "i", limit=limit, **options)
            assert [row for page in paged for row in page] == found
            assert all(len(page) == limit for page in paged[:-1])
            cursor = table.query_page("i", limit=limit, **options).cursor
            if cursor:
                assert table.query_count("i", cursor=cursor, **options) == len(found) - limit

    check()
    assert table.verify_index("i").ok
    db.drop_table(name)
