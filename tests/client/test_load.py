import asyncio
import math
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shardkv import InvalidRequest, aio
from shardkv_proto.encoding.indexes import ROW_ELEMENTS_MAX

NOON = datetime(2026, 12, 15, 12, tzinfo=UTC)
MANY = list(range(ROW_ELEMENTS_MAX))  # Too many only for two indexes together.


@pytest.fixture
def table(db, name):
    return db.create_table(name, range="id:int")


def stored(table):
    return [dict(sorted(row.items())) for row in table.scan()]


def test_a_bad_row_is_named_and_nothing_is_written(db, table):
    db.table(table.name).create_index("by_n", on="n:int", scope="local")  # New to the handle.
    for each in "ab":
        table.create_index(f"by_{each}", on=f"{each}[]:int", scope="local")
    good = [{"id": n} for n in range(2500)]
    for bad, reason in [
        ({"id": "x"}, "id"),
        ({"id": -1, "v": object()}, "field 'v'"),
        ({"id": -1, "n": "x"}, "index 'by_n'"),
        ({"id": 7}, r'the key \(7\) is on row 8 too.*on_duplicate="last"'),
        ({"id": -1, "a": MANY, "b": MANY}, "limit"),
        ([1], "a row is a mapping"),
    ]:
        with pytest.raises(InvalidRequest, match=f"nothing was loaded: row 2,501: .*{reason}"):
            table.load(iter([*good, bad]))
    with pytest.raises(ZeroDivisionError):
        table.load({"id": 1 // (2500 - n) + n} for n in range(2501))
    assert table.count() == 0


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"id": 1}, {}, "not one dict"),
        ("rows.csv", {}, "not one str"),
        (pa.chunked_array([[1]]), {}, "is not a table"),
        ([], {"on_duplicate": "first"}, "on_duplicate"),
        ([], {"ttl": "soon"}, "time to live"),
        (pd.DataFrame([[1, 2]]), {}, "must be strings"),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), {}, "two columns are called 'id'"),
        (pa.table([[1], [2]], names=["id", "id"]), {}, "two columns are called 'id'"),
        (pa.table({"id": [1], "v": pa.array([2**62], "timestamp[s]")}), {}, "row 1: column 'v'"),
        (pd.DataFrame({"id": [1], "v": np.array(["20000"], "M8[s]")}), {}, "row 1: column 'v'"),
    ],
)
def test_mistakes_are_named(table, rows, options, message):
    with pytest.raises(InvalidRequest, match=message):
        table.load(rows, **options)


def test_mappings_are_taken_as_they_are(table):
    rows = [{"id": 1, "v": 1}, {"id": 1, "v": math.inf, "$expires_at": "mine"}]
    assert table.load(rows, on_duplicate="last", ttl="1h") == 1
    assert table.get(1) == rows[1]
    assert table.get(1).expires_at < datetime.now(UTC) + timedelta(hours=2)


def test_a_data_frame_gives_what_its_arrow_table_does(table):
    columns = {
        "at": (pd.Series([NOON, None]).dt.tz_convert("America/Vancouver"), NOON),
        "category": (pd.Categorical(["a", None]), "a"),
        "day": ([date(2026, 12, 15), None], NOON.replace(hour=0)),
        "float": ([0.5, math.nan], 0.5),
        "int": (pd.array([2**62 + 1, None], "Int64"), 2**62 + 1),
        "list": ([np.array([1.5, math.nan]), None], [1.5, None]),
        "map": (
            pd.array([[("a", 1)], None], pd.ArrowDtype(pa.map_(pa.string(), pa.int8()))),
            {"a": 1},
        ),
        "naive": (pd.to_datetime(["2026-12-15 12:00:00.000000999", None]), NOON),
        "price": ([Decimal("19.90"), None], Decimal("19.90")),
        "span": (pd.to_timedelta(["90s", None]), 90.0),
        "spans": ([np.array([90], "m8[s]"), None], [90.0]),
        "struct": ([{"on": date(2026, 12, 15)}, None], {"on": NOON.replace(hour=0)}),
        "text": (["a", None], "a"),
        "time": ([time(9, 30), None], "09:30:00"),
    }
    frame = pd.DataFrame({name: given for name, (given, _) in columns.items()})
    frame.index = pd.Index([5, 6], name="id")
    first = {name: expected for name, (_, expected) in columns.items()}
    expected = [first | {"id": 5}, dict.fromkeys(first) | {"id": 6}]
    arrow = pa.Table.from_pandas(frame, preserve_index=True)
    arrow = arrow.set_column(5, "list", pa.array([[1.5, None], None]))
    for rows in (frame, arrow, arrow.to_reader(max_chunksize=1)):
        table.delete_range(everything=True)
        assert table.load(rows) == 2
        assert repr(stored(table)) == repr([dict(sorted(row.items())) for row in expected])


def test_only_the_named_levels_of_an_index_are_fields(table):
    frame = pd.DataFrame({"id": [1, 2], "kind": ["a", 7]}, index=["x", "y"])
    for rows in (frame, frame.set_index("id", append=True), frame.set_index("id", drop=False)):
        table.load(rows)
        assert stored(table) == [{"id": 1, "kind": "a"}, {"id": 2, "kind": 7}]


def test_ints_that_pandas_made_floats_suit_an_index_of_ints(table):
    table.create_index("by_n", on="n:int", scope="local")
    table.load(pd.DataFrame({"id": [Decimal(1), Decimal(2)], "n": [3, None]}))
    assert repr(stored(table)) == repr([{"id": 1, "n": 3}, {"id": 2, "n": None}])


def test_anything_with_an_arrow_stream_loads_as_polars_does(table):
    class Frame:
        def __arrow_c_stream__(self, requested_schema=None):
            text = pa.array(["a", None], pa.string_view())
            kinds = pa.DictionaryArray.from_arrays(pa.array([0, 0], pa.uint32()), text[:1])
            lists = pa.array([["a"], []], pa.large_list(text.type))
            columns = {
                "id": [1, 2],
                "kind": kinds,
                "list": lists,
                "text": text,
                "x": [math.nan, None],
            }
            return pa.table(columns).__arrow_c_stream__(requested_schema)

    table.load(Frame())
    assert repr(stored(table)) == repr(
        [
            {"id": 1, "kind": "a", "list": ["a"], "text": "a", "x": math.nan},
            {"id": 2, "kind": "a", "list": [], "text": None, "x": None},
        ]
    )


def test_an_iterable_may_give_frames_and_numpys_scalars(table):
    table.create_index("by_n", on="n:int", scope="local")
    chunks = [
        pd.DataFrame({"id": [1, 2]}),
        pa.record_batch({"id": [3]}),
        {"id": 4, "n": np.int8(1)},
    ]
    with pytest.raises(InvalidRequest, match=r"row 5: the key \(1\) is on row 1 too"):
        table.load(chunks * 2)
    assert table.load(iter(chunks)) == table.count() == 4


def test_a_frame_of_an_export_keeps_its_expiry(table):
    later = datetime(2100, 1, 1, tzinfo=UTC)
    times = [later, later.replace(year=2001), None]
    assert table.load(pd.DataFrame({"id": [1, 2, 3], "$expires_at": times})) == 2
    rows = [(row, row.expires_at) for row in table.scan()]
    assert rows == [({"id": 1}, later), ({"id": 3}, None)]


def test_a_model_checks_the_rows_of_a_typed_table(db, table):
    @dataclass
    class Item:
        id: int
        size: str = "M"

    items = db.table(table.name, model=Item)
    with pytest.raises(InvalidRequest, match="row 2: the row is not a valid Item"):
        items.load([Item(1), {"id": 2, "size": 5}])
    assert items.load([Item(3, "S")]) == items.load(pd.DataFrame({"id": [4]})) == 1
    assert list(items.scan()) == [Item(3, "S"), Item(4, "M")]


def test_a_load_sets_counters(db, name):
    views = db.create_table(name, counters="id:str")
    views.update("a", add={"n": 5, "old": 1})
    assert views.load([{"id": "a", "n": 2}]) == 1
    assert views.get("a") == {"id": "a", "n": 2}


async def test_the_loop_runs_while_rows_are_checked(cluster, table):
    other_ran = asyncio.Event()

    def until_another_task_has_run():
        asyncio.get_running_loop().call_soon(other_ran.set)
        for n in range(200_000):
            if other_ran.is_set():
                return
            yield {"id": n}
        raise AssertionError("the loop was held")

    async def rows():
        yield {"id": -1}

    async with aio.connect(cluster.address) as db:
        handle = await db.table(table.name)
        count = await handle.load(until_another_task_has_run()) + await handle.load(rows())
        assert await handle.count() == count
    with pytest.raises(InvalidRequest, match="needs the asyncio client"):
        table.load(rows())


def test_the_client_imports_no_library_of_frames():
    code = "import sys, shardkv; assert not {'pandas', 'pyarrow', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_frames_floats_are_decimals_where_the_key_or_an_index_wants_them(db, name):
    table = db.create_table(name, hash="size:decimal")
    table.create_index("by_price", on="price:decimal", scope="local")
    table.load(pd.DataFrame({"size": [0.1], "price": [19.9], "weight": [0.3]}))
    row = {"size": Decimal("0.1"), "price": Decimal("19.9"), "weight": 0.3}
    assert repr(list(table.query("by_price"))) == repr([row])
