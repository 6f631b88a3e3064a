"""A filter on the key or on an index reads less, and gives just what testing every row gives.

Hypothesis gives the seed of each case, since drawing every choice from it is far slower.
"""

import math
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal, localcontext
from itertools import product
from random import Random
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkv import Conflict, F
from shardkv.expressions import comparison, path_of
from shardkv.internal.indexes.plan import plan_query
from shardkv.internal.scans.plan import plan_scan
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import encode_row, fields_of, stored_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.expressions.comparisons import is_comparable
from shardkv_proto.expressions.conditions import compile_where, encode_where
from shardkv_proto.expressions.tree import And, Cases, Compare, Not, Or, Value
from shardkv_proto.records import Partitioning, Table
from tests.cli.running import Shell
from tests.expressions.test_model import SMALL
from tests.reshaping.plans import carry_out

NOON = datetime(2024, 5, 31, 12, tzinfo=UTC)
VALUES = {
    "int": [-(2**63), -1, 0, 1, 2, 255, 2**53 + 1, 2**63 - 1],
    "float": [-math.inf, -1.5, -0.0, 0.1, 1, 2.0**53, 2.0**63, 1e23, math.inf],
    "decimal": [*map(Decimal, ["-1.5", "0", "0.1", "0.10000000000000001", "1.00", "1e23"]), 2],
    "str": ["", "\0", "a", "a\0", "a\0b", "ab", "b", "é", "\U0001f600", "\uffff"],
    "bytes": [b"", b"\0", b"a", b"\xff", b"\xff\0", b"\xff\xff"],
    "timestamp": [NOON, NOON + timedelta(microseconds=1), datetime(1969, 1, 1, tzinfo=UTC)],
    "uuid": [UUID(int=0), UUID(int=256), UUID(int=2**128 - 1)],
}
NUMBERS = [*VALUES["int"], *VALUES["float"], *VALUES["decimal"], 0.5, 5e-324, Decimal("-1e999")]
NEAR = VALUES | dict.fromkeys(["int", "float", "decimal"], NUMBERS) | {"bool": [False, True]}
STRAYS = [None, True, [1], {"a"}, "a" * 600, b"\xff" * 600, NOON.astimezone(timezone.max)]
STRAYS += [value for values in VALUES.values() for value in values[1:3]]
seeds = st.integers(0, 1 << 32)


def random_filter(random, types, depth=3):
    if depth and random.random() < 0.6:
        parts = tuple(random_filter(random, types, depth - 1) for _ in range(random.randint(1, 3)))
        cases = Cases(tuple((part, random.random() < 0.5) for part in parts), random.random() < 0.5)
        return random.choice([And(parts)] * 3 + [Or(parts)] * 2 + [Not(parts[0]), cases])
    name = random.choice(list(types))
    field = random.choice([F(name), F(path_of(name))])
    values = [
        random.choice(NEAR[types[name]] if random.random() < 0.85 else STRAYS) for _ in range(3)
    ]
    operator = random.choice(["=", "=", "in", "in", "!=", "<", "<=", ">", ">=", "starts_with", ""])
    if operator == "in":
        return field.is_in(values[: random.randint(0, 3)])
    if operator in ("=", "!="):
        return comparison(field, operator, values[0])
    if operator:  # The command line compares with several readings of one value.
        fitting = [Value.of(v, name) for v in values if is_comparable(operator, v)]
        return Compare(operator, path_of(field), tuple(fitting[: random.choice([1, 1, 3])]))
    kind, other = random.choice(list(VALUES)), F(random.choice(list(types)))
    return random.choice(
        [field.exists(), field.is_type(kind), field == other, field.default(1) >= 1, F("v") == 1]
    )


def random_columns(random, kinds):
    types = {name: random.choice(kinds) for name in ["a", "b", "c.d"][: random.randint(1, 3)]}
    return types, [f"{name}:{kind}{random.choice(['', ':desc'])}" for name, kind in types.items()]


def matching(where, rows):
    test = compile_where(where if isinstance(where, bytes) else encode_where(where))
    return [row for row in rows if test(row)]


def record(schema):
    return Table(
        name="t", id=1, layout=1, schema=schema, replicas=1, partitioning=Partitioning("fixed")
    )


@settings(max_examples=150)
@given(seeds)
def test_the_sections_of_a_scan_hold_every_row_that_matches(seed):
    random = Random(seed)
    types, columns = random_columns(random, list(VALUES))
    count = random.randint(0, len(columns))
    hashed, ordered = [each.removesuffix(":desc") for each in columns[:count]], columns[count:]
    schema = Schema.parse(hashed, ordered or None) if hashed else Schema.parse(range=ordered)
    keys, rows = list(product(*map(VALUES.get, types.values()))), {}
    for key in random.sample(keys, min(len(keys), 80)):
        position, body = encode_row(schema, dict(zip(types, key, strict=True), v=len(rows) % 2))
        rows[position] = fields_of(stored_row(1, body))
    rows = sorted(rows.items())
    for _ in range(12):
        prefix = random.choice(keys)[: random.choice([0, 0, 0, 1, 2])]
        with localcontext(SMALL):
            options = {"prefix": prefix, "where": random_filter(random, types)}
            plan = plan_scan(record(schema), options)
            sections = plan.sections()
        narrowed = [
            row
            for start, end, where in sections
            for row in matching(where, [row for at, row in rows if start <= at < end])
        ]
        assert narrowed == matching(
            plan.where, [r for at, r in rows if plan.start <= at < plan.end]
        )


@settings(max_examples=80)
@given(seeds)
def test_the_interval_of_a_query_holds_every_row_that_matches(seed):
    random = Random(seed)
    types, columns = random_columns(random, [*VALUES, "bool"])
    index = Index(name="i", columns=parse_index_columns(columns), scope="global")
    table, entries = record(Schema.parse("id:int")), []
    for id in range(60):
        row = {n: random.choice([*VALUES.get(t, [False, True]), None]) for n, t in types.items()}
        row = {name: value for name, value in row.items() if random.random() < 0.9}
        if "c.d" in row and id % 2:
            row["c"] = {"d": row.pop("c.d")}
        entries += [(entry, row) for entry in index.entries(bytes([id]), row)]
    for _ in range(12):
        prefix = [entries[0][1]["a"]] if random.random() < 0.4 else []
        where = random_filter(random, types)
        wide, narrow = (
            plan_query(table, index, {"prefix": prefix, "where": w}) for w in ([], where)
        )
        found = [[row for at, row in entries if p.start <= at < p.end] for p in (wide, narrow)]
        assert matching(where, found[1]) == matching(where, found[0])


@pytest.mark.parametrize(
    ("where", "days"),
    [
        ((F("user") == "ada") & (F("day") > 2.5), {"ada": [4, 3]}),
        (F("user").is_in(["ada", "bob", 7, None]) & (F("day") == 1), {"ada": [1], "bob": [1]}),
        (~((F("day") > 0) | (F("user") == 1)) & (F("user") == "bob"), {"bob": [0]}),
        (
            ((F("user") == "ada") & (F("day") == 1)) | ((F("user") == "bob") & (F("day") >= 4)),
            {"ada": [1], "bob": [4]},
        ),
        ((F("user") == "ada") & (F("user") == "bob"), {}),
        (F("day") == "1", {}),
    ],
)
def test_no_other_row_is_read(where, days):
    schema = Schema.parse("user:str", "day:int:desc")
    sections, read = plan_scan(record(schema), {"where": where}).sections(), {}
    for user, day in product(["ada", "bob", "eve"], range(4, -1, -1)):
        if any(start <= schema.position([user, day]) < end for start, end, _ in sections):
            read.setdefault(user, []).append(day)
    assert read == days


def test_long_lists_of_values_stay_cheap():
    table = record(Schema.parse(range="a:int,b:int"))
    sections = plan_scan(table, {"where": F("a").is_in(range(2_500))}).sections()
    assert len(sections) == 2_500
    assert max(len(each.where) for each in sections) < 50
    pairs = F("a").is_in(range(1_200)) & F("b").is_in(range(1_200))
    sections = plan_scan(table, {"where": pairs}).sections()
    assert sum(len(each.where) for each in sections) <= 2 << 20
    assert sections[-1].end <= table.schema.prefix([1_200])


def pages(table, **options):
    found = [table.scan_page(limit=7, **options)]
    while found[-1].cursor:
        found.append(table.scan_page(limit=7, cursor=found[-1].cursor, **options))
    return [(page.rows, page.cursor) for page in found]


def test_a_salted_table_gives_the_same_rows_and_cursors(cluster, db, name):
    table, types = db.create_table(name, hash="a:str", sort="b:int:desc"), {"a": "str", "b": "int"}
    table.put_many({"a": a, "b": b, "v": b % 2} for a in VALUES["str"] for b in VALUES["int"])
    carry_out(Shell(SHARDKV_CLUSTER=cluster.address), f"salt {name} a --buckets 4")
    rows = list(table.scan())

    @settings(max_examples=15)
    @given(seeds, st.booleans())
    def check(seed, reverse):
        random = Random(seed)
        where = F("a").is_in(["a", *random.sample(VALUES["str"], 3)]) & random_filter(
            random, types, 1
        )
        # Nothing is known of a field that is not in the key, so this reads every row.
        unnarrowed, expected = where | F("absent").exists(), matching(where, rows)
        assert list(table.scan(where=where)) == expected
        assert table.count(where=where) == len(expected)
        assert pages(table, where=where, reverse=reverse) == pages(
            table, where=unnarrowed, reverse=reverse
        )

    check()
    doomed = F("a").is_in(["a", "b"]) & (F("b") > 0.5)
    assert table.delete_range(where=doomed) == 10
    assert list(table.scan()) == matching(~doomed, rows)


def test_the_command_line_reads_one_partition(cluster, db, name):
    db.create_table(name, hash="id:int").put_many({"id": id} for id in range(50))
    sh = Shell(SHARDKV_CLUSTER=cluster.address)
    assert sh.json(f"scan {name} --where id=7 --explain") == {"partitions": 1, "nodes": 1}
    assert sh.json(f"scan {name} --where 'id in (7, 8.0, 9.5)' --count") == 2


def test_a_transaction_depends_only_on_the_rows_that_could_match(db, name):
    table = db.create_table(name, hash="id:int")
    table.put_many({"id": id} for id in range(20))

    def run(meanwhile):
        with db.transaction() as tx:
            tx.put(table, {"id": 30})
            tx.update(table, 3, set={"seen": True})
            found = [row["id"] for row in tx.scan(table, where=F("id").is_in([1, 30, 40]))]
            table.put({"id": meanwhile})
        return sorted(found)

    assert run(meanwhile=2) == [1, 30]
    with pytest.raises(Conflict):
        run(meanwhile=40)


def test_the_past_is_narrowed_by_the_key_that_it_had(cluster, db, name):
    table = db.create_table(name, hash="a:int")
    table.put_many({"a": a, "b": -a} for a in range(20))
    with db.snapshot(name) as before:
        carry_out(Shell(SHARDKV_CLUSTER=cluster.address), f"table rekey {name} --range b:int,a:int")
        table = db.table(name)
        assert [row["a"] for row in table.scan(where=F("b") == -3, at=before)] == [3]
        assert table.explain(where=F("a") == 3, at=before).partitions == 1
