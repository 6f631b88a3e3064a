"""Every method of partitioning, against a plain dict that is sorted when it is read."""

import operator
from functools import cmp_to_key

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_digest

from shardkv import ConditionFailed, NotFound

TABLES = {
    "hash": {"hash": "a:str,b:int", "partitions": 4},
    "range": {"range": "a:str:desc,b:int", "split_at": ["a", ("a", 1), "\0"]},
    "compound": {"hash": "b:int", "sort": "a:str:desc", "partitions": 4},
}
VALUES = {"a": st.sampled_from(["", "\0", "a", "a\0", "aa", "b", "é"]), "b": st.integers(-2, 2)}
BOUNDS = {
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "starts_with": str.startswith,
}
KEYS = st.fixed_dictionaries(VALUES)
ROWS = st.fixed_dictionaries(VALUES | {"n": st.integers(0, 3)})
WRITES = st.tuples(st.sampled_from(["put", "insert", "add", "upsert", "delete"]), ROWS)


class Model:
    def __init__(self, schema):
        self.schema = schema
        self.rows = {}

    def key(self, row):
        return tuple(row[name] for name in self.schema.names)

    def scan(self, prefix, reverse, where, **bounds):
        rows = sorted(self.rows.values(), key=cmp_to_key(self._compare), reverse=reverse)
        return [
            row
            for row in rows
            if self.key(row)[: len(prefix)] == prefix
            and all(BOUNDS[name](self.key(row)[len(prefix)], to) for name, to in bounds.items())
            and all(row["n"] >= least for _, _, least in where)
        ]

    def _compare(self, left, right):
        ranks = [(self._hash(left), self._hash(right), False)]
        ranks += [(left[c.name], right[c.name], c.descending) for c in self.schema.ordered]
        return next((1 if (x > y) != flipped else -1 for x, y, flipped in ranks if x != y), 0)

    def _hash(self, row):
        return xxh3_64_digest(b"".join(c.encode(row[c.name]) for c in self.schema.hashed))


def write(table, model, kind, row):
    key = model.key(row)
    old = model.rows.get(key)
    if kind == "delete":
        table.delete(key)
        model.rows.pop(key, None)
    elif kind == "insert" and old:
        with pytest.raises(ConditionFailed):
            table.put(row, if_absent=True)
    elif kind in ("put", "insert"):
        table.put(row, if_absent=kind == "insert")
        model.rows[key] = row
    elif kind == "add" and not old:
        with pytest.raises(NotFound):
            table.update(key, add={"n": row["n"]})
    else:
        model.rows[key] = row | {"n": row["n"] + (old["n"] if old else 0)}
        assert table.update(key, add={"n": row["n"]}, upsert=kind == "upsert") == model.rows[key]


@st.composite
def scans(draw, names):
    fixed = draw(st.integers(0, len(names)))
    options = {
        "prefix": tuple(draw(VALUES[name]) for name in names[:fixed]),
        "reverse": draw(st.booleans()),
        "where": draw(st.sampled_from([[], [("n", ">=", 2)]])),
    }
    for name in names[fixed : fixed + 1]:
        kinds = [kind for kind in BOUNDS if name == "a" or kind != "starts_with"]
        options |= draw(st.dictionaries(st.sampled_from(kinds), VALUES[name], max_size=2))
    return options


def pages(table, size, options):
    page = table.scan_page(limit=size, **options)
    yield page.rows
    while page.cursor:
        page = table.scan_page(limit=size, cursor=page.cursor, **options)
        yield page.rows


@pytest.mark.parametrize("examples", [25, pytest.param(1000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("method", TABLES)
def test_a_table_behaves_like_a_sorted_dict(make_table, method, examples):
    table = make_table(**TABLES[method])

    @settings(max_examples=examples)
    @given(
        st.lists(ROWS, min_size=10, max_size=40),
        st.lists(WRITES, max_size=8),
        st.lists(KEYS, max_size=5),
        st.lists(st.tuples(scans(table.schema.names), st.integers(1, 9)), min_size=2, max_size=4),
    )
    def check(loaded, writes, wanted, scanned):
        model = Model(table.schema)
        model.rows = {model.key(row): row for row in loaded}
        table.put_many(loaded)
        for leftover in {model.key(row) for row in table.scan()} - model.rows.keys():
            table.delete(leftover)
        for kind, row in writes:
            write(table, model, kind, row)

        keys = list(map(model.key, wanted))
        assert table.get_many(keys) == list(map(model.rows.get, keys))
        for options, size in scanned:
            rows = model.scan(**options)
            assert list(table.scan(**options)) == rows
            assert table.count(**options) == len(rows)
            cut = [rows[first : first + size] for first in range(0, len(rows), size)]
            assert list(pages(table, size, options)) == (cut or [[]])

    check()
