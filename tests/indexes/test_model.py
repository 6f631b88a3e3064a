"""Every kind of index against a filter and a sort in plain Python."""

import operator
from datetime import UTC, datetime, timedelta
from functools import cmp_to_key
from itertools import cycle, product
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardkv_proto.indexes import parse_index_columns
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
    "bool": st.booleans(),
    "timestamp": st.integers(-1, 1).map(lambda n: datetime.fromtimestamp(0, UTC) + timedelta(n)),
    "uuid": st.sampled_from([UUID(int=0), UUID(int=7), UUID(int=2**128 - 1)]),
}
SHAPES = ["s:str,f:float:desc,t:str:desc", "b:bool,y:bytes:desc,id:int", "u:uuid,at:timestamp"]
USERS = ["ada", "bob", "c" * 100]
BOUNDS = {
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "starts_with": lambda value, start: value.startswith(start),
}


def rows_for(columns):
    fields = {
        c.name: st.one_of(*[VALUES[c.type]] * 3, st.none()) for c in columns if c.name != "id"
    }
    key = {"user": st.sampled_from(USERS), "id": st.integers(-1, 6)}
    return st.fixed_dictionaries(key | {"n": st.integers(0, 3)} | fields)


def in_order(columns):
    def compare(one, other):
        for column in columns:
            a, b = one.get(column.name), other.get(column.name)
            if a != b:
                if a is None or b is None:
                    return -1 if a is None else 1
                return -1 if (a < b) != column.descending else 1
        return 0

    return cmp_to_key(compare)


def draw_query(draw, columns, kind, rows):
    """Options for a query, and the rows that it must give."""
    like = draw(st.sampled_from(rows) if rows else st.just({}))
    given_columns = columns[: draw(st.integers(kind.get("by") == "hash", len(columns)))]
    prefix = [like.get(column.name) for column in given_columns]
    if prefix and prefix[0] is None:
        prefix[0] = draw(VALUES[columns[0].type])
    options = {"prefix": prefix, "reverse": draw(st.booleans())}
    rows = [r for r in rows if [r.get(c.name) for c in given_columns] == prefix]
    if len(prefix) < len(columns):
        column = columns[len(prefix)]
        names = list(BOUNDS)[: None if column.type in ("str", "bytes") else -1]
        for name in draw(st.lists(st.sampled_from(names), max_size=2, unique=True)):
            bound = options[name] = draw(VALUES[column.type])
            rows = [r for r in rows if r[column.name] is not None]
            rows = [r for r in rows if BOUNDS[name](r[column.name], bound)]
    if draw(st.booleans()):
        options["where"] = [("n", ">", 0)]
        rows = [row for row in rows if row["n"] > 0]
    if kind["scope"] == "local" and draw(st.booleans()):
        options["within"] = draw(st.sampled_from(USERS))
        rows = [row for row in rows if row["user"] == options["within"]]
    return options, [row for row in rows if row.get(columns[0].name) is not None]


def key_of(row):
    return row["user"], row["id"]


@pytest.mark.parametrize(
    ("kind_name", "shape", "examples"),
    [
        *((kind, shape, 5) for kind, shape in zip(KINDS, cycle(SHAPES))),
        *(pytest.param(*each, 300, marks=pytest.mark.soak) for each in product(KINDS, SHAPES)),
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
            options, expected = draw_query(data.draw, columns, kind, list(stay.values()))
            found = list(table.query("i", wait=True, **options))
            assert sorted(found, key=key_of) == sorted(expected, key=key_of)
            assert found == sorted(found, key=rank, reverse=options["reverse"])
            assert table.query_count("i", **options) == len(expected)
            limit = data.draw(st.integers(2, 7))
            paged = pages(table, "i", limit=limit, **options)
            assert [row for page in paged for row in page] == found
            assert all(len(page) == limit for page in paged[:-1])
            cursor = table.query_page("i", limit=limit, **options).cursor
            if cursor:
                assert table.query_count("i", cursor=cursor, **options) == len(found) - limit

    check()
    assert table.verify_index("i").ok
    db.drop_table(name)
