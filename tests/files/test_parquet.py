import gzip
import io
import json
import math
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardkv_cli.files import parquet_writer
from shardkv_proto.errors import InvalidRequest

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parquet(options=None, **columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options or {})
    return file.getvalue()


def exported(values):
    """A file whose field `v` has these values, and is absent for `...`; its rows; and the notes."""
    rows = [{"id": n} if v is ... else {"id": n, "v": v} for n, v in enumerate(values)]
    file = io.BytesIO()
    notes = parquet_writer.write_parquet(file, rows, {"id": [int]})
    return file.getvalue(), rows, notes


@pytest.mark.parametrize(
    ("type", "given", "expected"),
    [
        (pa.uint64(), 2**63 - 1, 2**63 - 1),
        (pa.float16(), 1.5, 1.5),
        (pa.large_string(), "Zoë", "Zoë"),
        (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
        (pa.binary(), b"\xff", b"\xff"),
        (pa.timestamp("us"), 1_000_001, EPOCH + timedelta(seconds=1, microseconds=1)),
        (pa.timestamp("s", "+02:00"), 1, EPOCH + timedelta(seconds=1)),
        (
            pa.timestamp("s", "America/Vancouver"),
            1797336000,
            datetime(2026, 12, 15, 12, tzinfo=UTC),
        ),
        (pa.timestamp("s", "No/Such_Zone"), 0, EPOCH),
        (pa.timestamp("s", "Asia/Tokyo"), 253402300799, datetime(9999, 12, 31, 23, 59, 59, 0, UTC)),
        (pa.date32(), date(1, 1, 1), datetime(1, 1, 1, tzinfo=UTC)),
        (pa.time32("ms"), time(9, 30), "09:30:00"),
        (pa.time64("ns"), 1, "00:00:00.000000001"),
        (pa.duration("ns"), 1_500_000_001, 1.500000001),
        (pa.decimal128(20, 2), Decimal("12.50"), Decimal("12.50")),
        (pa.decimal128(38, 0), Decimal("9" * 38), Decimal("9" * 38)),
        (pa.decimal256(76, 38), Decimal("1.5"), Decimal("1.5" + "0" * 36)),
        (pa.map_(pa.string(), pa.int64()), [], {}),
        (pa.map_(pa.string(), pa.date32()), [("a", 0)], {"a": EPOCH}),
        (pa.map_(pa.int8(), pa.string()), [(1, "a")], [[1, "a"]]),
        (pa.list_(pa.map_(pa.string(), pa.int8())), [[], None], [{}, None]),
        (pa.list_(pa.int8(), 2), [1, None], [1, None]),
        (pa.struct({"a": pa.list_(pa.timestamp("s", "Europe/Paris"))}), {"a": [0]}, {"a": [EPOCH]}),
        (pa.uuid(), UUID(int=5).bytes, UUID(int=5)),
    ],
    ids=str,
)
def test_arrow_types_become_ours(read, type, given, expected):
    content = parquet(ID=[1, 2], v=pa.array([given, None], type))
    assert repr(read(content)) == repr([{"id": 1, "v": expected}, {"id": 2, "v": None}])


def test_int96_times_are_right_in_every_year(read):
    times = [datetime(9999, 12, 31, tzinfo=UTC), datetime(1, 1, 1, tzinfo=UTC), EPOCH]
    content = parquet({"use_deprecated_int96_timestamps": True}, id=[1, 2, 3], at=times)
    assert [row["at"] for row in read(gzip.compress(content))] == times


def test_nanoseconds_are_cut_with_a_note(read):
    times = pa.array([1_999, -1], pa.timestamp("ns"))
    rows = read(parquet(id=[1, 2], at=times, whole=pa.array([0, 1_000], times.type)))
    assert [(row["at"] - EPOCH) / timedelta(microseconds=1) for row in rows] == [1, -1]
    assert read.notes == "column 'at' has times cut to microseconds"


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        (pa.array([0, 2**62], pa.timestamp("ms")), "outside the years"),
        (pa.array([0, -(2**30)], pa.date32()), "outside the years"),
        (pa.array([None, {"a": [2**62]}], pa.struct({"a": pa.list_(pa.timestamp("us"))})), "years"),
        (pa.array([0, 2**63], pa.uint64()), "64 bits"),
        (pa.array([0, Decimal("1" * 39)], pa.decimal256(50, 0)), "38 digits"),
        (pa.array([b"a", b"\xff"]).view(pa.string()), "not UTF-8"),
        (pa.array([[], [("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8())), "'a' twice"),
    ],
)
def test_a_value_that_no_row_can_hold_spoils_only_its_own(read, column, reason):
    content, aside = parquet(id=[1, 2], v=column), io.StringIO()
    with pytest.raises(InvalidRequest, match=rf"row 2: \w+ 'v'.*{reason}"):
        read(content)
    assert [row["id"] for row in read(content, staging={"set_aside": aside})] == [1]
    assert json.loads(aside.getvalue())["id"] == 2


def test_keys_and_typed_columns_take_other_types(read):
    assert read(parquet(id=[UUID(int=5).bytes]), key="id:uuid") == [{"id": UUID(int=5)}]
    big = pa.array([2**64 - 1], pa.uint64())
    content = parquet(id=pa.array([7], pa.decimal128(38, 0)), a=big, b=big)
    rows = read(content, types={"a": "decimal", "b": "str"})
    assert repr(rows) == repr([{"id": 7, "a": Decimal(2**64 - 1), "b": str(2**64 - 1)}])


def test_an_index_that_pandas_saved_as_a_range_is_a_column(read):
    frame = pd.DataFrame({"v": ["a", "b"]}, index=pd.RangeIndex(10, 14, 2, name="id"))
    assert read(frame.to_parquet()) == [{"id": 10, "v": "a"}, {"id": 12, "v": "b"}]


def test_rows_keep_their_order_and_number_across_batches(read):
    ids = range(1000, 0, -1)
    assert read(parquet({"row_group_size": 300}, id=ids)) == [{"id": n} for n in ids]
    with pytest.raises(InvalidRequest, match=r"row 1001: the key \(7\) is on row 8 too"):
        read(parquet(id=[*range(1000), 7]))


def test_a_damaged_file_is_refused(read):
    content, _, _ = exported([0x1122334455667788])
    flipped = content.replace(b"\x77\x66", b"\x77\x67", 1)
    for damaged in (flipped, content[:-20], content[:-40] + content[-8:]):
        with pytest.raises(InvalidRequest, match="rows is damaged, cut short or not Parquet"):
            read(damaged, staging={"set_aside": io.StringIO()})


def test_rows_are_not_lost_with_a_page_whose_type_is_damaged(read):
    content = parquet({"use_dictionary": False, "data_page_version": "2.0"}, id=[1, 2])
    assert content[4:6] == b"\x15\x06"  # The first page's type. 2 would be an index page.
    with pytest.raises(InvalidRequest, match="footer counts more rows"):
        read(content[:5] + b"\x02" + content[6:])


def test_without_the_extra_the_message_says_what_to_install(read, monkeypatch):
    content = parquet(id=[1])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InvalidRequest, match=r"pip install .*'/.*\[parquet\]'"):
        read(content)


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([1, ..., -(2**63)], "int64"),
        ([-0.0, None, math.nan], "double"),
        (["", ...], "string"),
        ([None], "null"),
        ([datetime.max.replace(tzinfo=UTC)], "timestamp[us, tz=UTC]"),
        ([UUID(int=1)], "extension<arrow.uuid>"),
        ([Decimal("19.90"), Decimal("-" + "9" * 36 + ".99")], "decimal128(38, 2)"),
        ([[], [[UUID(int=1)], None]], "list<element: list<element: extension<arrow.uuid>>>"),
        ([{3, 1}, set()], "list<element: int64>"),
        ([{"a": b""}, {}, {"b": {1}}], "struct<a: binary, b: list<element: int64>>"),
    ],
)
def test_an_export_has_natural_columns_and_reads_back(read, values, type):
    content, rows, notes = exported(values)
    assert str(pq.read_schema(io.BytesIO(content)).field("v").type) == type
    assert (repr(read(content)), notes) == (repr(rows), [])


@pytest.mark.parametrize(
    "values",
    [
        [1, True],
        ["a", b"a", ...],
        [0.5, 2**53 + 1],
        [0.5, Decimal("0.5")],
        [Decimal(10**37), Decimal("0.1")],
        [Decimal("1E-39")],
        [[1], {1}],
        [{}],
        [{"a": [1]}, {"a": ["1"]}],
        [{f"word{n}": n} for n in range(300)],
    ],
)
def test_a_field_that_fits_no_type_is_kept_as_json(read, values):
    content, rows, notes = exported(values)
    assert pq.read_schema(io.BytesIO(content)).field("v").type == pa.json_()
    assert repr(read(content)) == repr(rows)
    assert notes == ["column 'v' has values that fit no one type, so it holds them as JSON"]


def test_the_last_row_has_a_say_in_the_type(read, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_GROUP_BYTES", 1)
    content, rows, notes = exported([...] * 10_000 + [1] * 5_000 + [0.5])
    assert pq.read_metadata(io.BytesIO(content)).num_row_groups > 1
    assert str(pd.read_parquet(io.BytesIO(content))["v"].dtype) == "float64"
    assert read(content) == rows
    assert notes == ["column 'v' has ints beside other numbers, so its ints take their type"]


def test_the_deepest_row_and_no_rows_read_back(read):
    lists = mappings = 1
    for _ in range(32):
        lists, mappings = [lists], {"a": mappings}
    for values in ([lists], [mappings], []):
        content, rows, _ = exported(values)
        assert read(content) == rows


SCALARS = [
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.builds(lambda n, e: Decimal(f"{n}E{e}"), st.integers(-999, 999), st.integers(-40, 40)),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.datetimes(timezones=st.just(UTC)),
    st.uuids(),
]
VALUES = st.recursive(
    st.one_of(st.booleans(), *SCALARS, *(st.sets(each, max_size=2) for each in SCALARS)),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["", "a", "$set"]), inner),
    max_leaves=3,
)


@settings(deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VALUES | st.just(...), max_size=3))
def test_any_values_read_back_equal(read, values):
    content, rows, _ = exported(values)
    assert read(content) == rows
