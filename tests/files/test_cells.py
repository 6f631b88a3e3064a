"""Numbers and times, as people write them."""

import io
import re
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from shardkv_proto.errors import InvalidRequest


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "2.50", "1e-05", "10.357019999999999"], [1.0, 2.5, 1e-05, 10.357019999999999]),
        (["1.234", ".5", "\u22122", "1.2345E+03"], [1.234, 0.5, -2.0, 1234.5]),
        (["1.234"], [1.234]),
        (["-0", "1000000000000000"], [-0.0, 1e15]),
        (["1,234.5", "1,200"], [1234.5, 1200.0]),
        (["1.234,5", "1.200"], [1234.5, 1200.0]),
        (["9223372036854775807"], [2**63 - 1]),
        (["1", "007", ""], None),
        (["1", "9223372036854775808"], None),
        (["0.50", "9007199254740993"], [Decimal("0.50"), Decimal(9007199254740993)]),
        (["1", "12,345,678,901,234,567.89"], [Decimal(1), Decimal("12345678901234567.89")]),
        (["0.12345678901234567890123", ""], [Decimal("0.12345678901234567890123"), None]),
        (["0.10000000000000001", "1.000000000000000056e-01"], [0.1, 0.1]),
        (["0.5", "0." + "123" * 13], None),
        (["1.0e1000"], None),
        (["1.0e-1000"], None),
        (["+4412345"], None),
        (["555 123 456"], None),
        (["192.168.100.200"], None),
        (["100,200,300"], None),
        (["1,5"], None),
        (["1,200"], None),
        (["12E3"], None),
        (["nan", "1"], None),
        (["1_000"], None),
        (["9" * 5000], None),
        (["", ""], None),
    ],
)
def test_a_column_is_a_number_only_if_every_cell_is(column, cells, values):
    assert repr(column(cells)) == repr(values or cells)


def test_between_semicolons_decimals_may_have_commas(read, column):
    assert column(["12,5", "1\u00a0234,5"], separator=";") == [12.5, 1234.5]
    assert column(["12.5", "1.234"], separator=";") == [12.5, 1.234]
    assert read("id;a;b\n1;1.200;0,5\n") == [{"id": 1, "a": 1200, "b": 0.5}]
    assert column(["1.234"], separator=";") == ["1.234"]
    assert "line 2 has '1.234'; give --decimal" in read.notes
    assert column(["1.234"], separator=";", decimal=",") == [1234]


def test_a_comma_that_may_be_decimal_casts_doubt_on_the_points(read):
    assert read('id,a,b\n1,1.200,"0,5"\n') == [{"id": 1, "a": "1.200", "b": "0,5"}]
    assert read('id,a,b\n1,1.200,"0,5"\n', decimal=",") == [{"id": 1, "a": 1200, "b": 0.5}]


def test_a_comma_that_is_surely_decimal_settles_the_others(read):
    assert read("id\ta\tb\n1\t0,5\t1.234,5\n") == [{"id": 1, "a": 0.5, "b": 1234.5}]
    assert read("id\ta\tb\n1\t0,5\t1,5\n", types={"b": "float"})[0]["a"] == 0.5
    assert read("id\ta\tb\n1\t0,5\t1.5\n")[0]["a"] == "0,5"


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (["1", "2", "n/a"], "line 4 has 'n/a', which is no plain number; .* --null n/a"),
        (["$5", "$6"], r"line 2 has '\$5'.* --type v:decimal or --type v:float"),
        (["1", "1" * 30], "line 3 has '1111.*--type v:decimal"),
        (["31/01/2024"], "line 2 has '31/01/2024'; give --type v:timestamp"),
        (["02134"], "line 2 has '02134', which would lose a character as a number$"),
        (["1", "#DIV/0!"], "--null '#DIV/0!'"),
        (["TRUE", "FALSE"], "--type v:bool"),
        (["Ada", "Bob", "7"], "^$"),
    ],
)
def test_text_that_looks_like_something_else_gets_a_note(read, column, cells, advice):
    assert column(cells) == cells
    assert re.search(advice, read.notes)


@pytest.mark.parametrize(
    ("type", "cell", "value"),
    [
        ("int", "12.0", 12),
        ("int", "+007", 7),
        ("int", "1,200", 1200),
        ("int", "1.2E+03", 1200),
        ("int", "12,34,567", 1234567),
        ("int", "\uff11\uff12", 12),
        ("float", "(1,234.50)", -1234.5),
        ("float", "1 234,5 €", 1234.5),
        ("float", "-$5", -5.0),
        ("float", "0.25-", -0.25),
        ("float", "1'234.5", 1234.5),
        ("float", "0,125", 0.125),
        ("float", "-inf", float("-inf")),
        ("decimal", "19.90", Decimal("19.90")),
        ("decimal", "7", Decimal(7)),
        ("decimal", " $ (1,234.50) ", Decimal("-1234.50")),
        ("decimal", "1.234,50 €", Decimal("1234.50")),
        ("decimal", "-" + "9" * 38, Decimal("-" + "9" * 38)),
        ("bool", "Yes", True),
        ("bytes", "\\x00ff", b"\0\xff"),
        ("timestamp", "2024-01-02", utc(2024, 1, 2)),
        ("timestamp", "20240102", utc(2024, 1, 2)),
        ("timestamp", "2024/1/2", utc(2024, 1, 2)),
        ("timestamp", "2024-01-02 10:00:00.5+0530", utc(2024, 1, 2, 4, 30, 0, 500_000)),
        ("timestamp", "2024-01-02 10:00:00 UTC", utc(2024, 1, 2, 10)),
        ("timestamp", "31.01.2024", utc(2024, 1, 31)),
        ("timestamp", "1/31/24 3:04 PM", utc(2024, 1, 31, 15, 4)),
        ("timestamp", "03/03/2024", utc(2024, 3, 3)),
        ("timestamp", "05-Jan-70", utc(1970, 1, 5)),
        ("timestamp", "January 5th, 2024", utc(2024, 1, 5)),
        ("timestamp", "Mon Jan 01 2024 10:00:00 GMT+0100 (Central Time)", utc(2024, 1, 1, 9)),
    ],
)
def test_a_typed_column_takes_the_usual_spellings(column, type, cell, value):
    assert repr(column([cell], type)) == repr([value])


@pytest.mark.parametrize(
    ("type", "cell", "message"),
    [
        ("int", "1.5", "not a whole number"),
        ("int", "1.23457E+15", "lost its last digits"),
        ("int", "NA", "--null NA"),
        ("int", "10²", "not a whole number"),
        ("float", "5%", "not a number"),
        ("float", "1,23,4", "not a number"),
        ("float", "--5", "not a number"),
        ("float", "1e999", "too large"),
        ("float", "1e-999", "too small"),
        ("decimal", "0." + "1" * 39, "up to 38 digits"),
        ("decimal", "NaN", "not a number"),
        ("timestamp", "Jan 2024", "not a date"),
        ("timestamp", "5 March", "not a date"),
        ("timestamp", "10:30", "not a date"),
        ("timestamp", "30/02/2024", "not a date"),
        ("timestamp", "2024-13-01", "not a date"),
        ("timestamp", "1 Jan 2024 10:00 IST", "zone IST that is not clear"),
        ("timestamp", "1 Jan 2024 10:00 EST+5", "zone that is not clear"),
        ("timestamp", "1 Jan 2024 10:00 UTC +5.5", "zone that is not clear|not a date"),
        ("timestamp", "1 Jan 2024 10:00 +02:75", "zone that is not clear"),
        ("timestamp", "1 Jan 2024 10:00 +0200 +0300", "zone that is not clear"),
        ("timestamp", "2024-01-31 -05:00", "not a date"),
    ],
)
def test_a_cell_that_is_not_of_its_type_is_a_bad_row(column, type, cell, message):
    with pytest.raises(InvalidRequest, match=f"line 2: column 'v': .*({message})"):
        column([cell], type)


@pytest.mark.parametrize(
    ("type", "cell", "option", "choice", "value"),
    [
        ("timestamp", "03/04/2024", "dates", "dmy", utc(2024, 4, 3)),
        ("timestamp", "03/04/2024", "dates", "mdy", utc(2024, 3, 4)),
        ("timestamp", "24-03-04", "dates", "ymd", utc(2024, 3, 4)),
        ("timestamp", "45355.395833333", "dates", "excel", utc(2024, 3, 4, 9, 30)),
        ("timestamp", "1700000000", "dates", "unix", utc(2023, 11, 14, 22, 13, 20)),
        ("timestamp", "1701011200000", "dates", "unix-ms", utc(2023, 11, 26, 15, 6, 40)),
        ("float", "1,234", "decimal", ",", 1.234),
        ("int", "1.000", "decimal", ",", 1000),
    ],
)
def test_an_ambiguous_cell_stops_the_import(column, type, cell, option, choice, value):
    with pytest.raises(InvalidRequest, match=f"line 2: column 'v': .*--{option} {choice}"):
        column([cell], type, staging={"set_aside": io.StringIO()})
    assert column([cell], type, **{option: (choice,) if option == "dates" else choice}) == [value]


def test_other_cells_settle_the_order_of_dates(read, column):
    assert column(["03/04/2024", "25/12/2024"], "timestamp")[0] == utc(2024, 4, 3)
    assert column(["03/04/2024", "12/25/2024"], "timestamp")[0] == utc(2024, 3, 4)
    types = {"a": "timestamp", "b": "timestamp"}
    assert read("id,a,b\n1,03/04/2024,25/12/2024\n", types=types)[0]["a"] == utc(2024, 4, 3)
    with pytest.raises(InvalidRequest, match="does not settle"):
        column(["03/04/2024", "25/12/2024", "12/25/2024"], "timestamp")
    with pytest.raises(InvalidRequest, match="not a date with --dates mdy"):
        column(["25/12/2024"], "timestamp", dates=("mdy",))


def test_null_markers_and_empty_cells(read):
    assert read("id,n,s\n1,NA,NA\n2,4,\n3,,x\n", nulls=frozenset({"NA"})) == [
        {"id": 1, "n": None, "s": None},
        {"id": 2, "n": 4, "s": ""},
        {"id": 3, "n": None, "s": "x"},
    ]


def test_a_given_order_holds_for_a_month_by_name(column):
    cells = ["24-Feb-01", "24 Feb 2001"]
    usual, year_first = datetime(2001, 2, 24, tzinfo=UTC), datetime(2024, 2, 1, tzinfo=UTC)
    assert column(cells, "timestamp") == column(cells, "timestamp", dates=("dmy",)) == [usual] * 2
    assert column(cells, "timestamp", dates=("ymd",)) == [year_first, usual]


@pytest.mark.parametrize("day", ["2024-01-31", "31/01/2024", "Wed, 31 Jan 2024"])
def test_an_offset_counts_as_written_whatever_names_stand_beside_it(column, day):
    ahead = ["UTC +05:30", "GMT +0530", "UTC+5:30", "gmt+530", "IST+0530", "PMDT +05:30", "Z+0530"]
    ahead += ["+0530 IST", "+05:30 UTC", "+0530 (UTC)", "AM +05:30", "+05:30[Asia/Kolkata]"]
    behind = ["UTC -8", "GMT-08", "PST-0800", "\u221208:00", "am UTC-08:00"]
    for zones, moment in (ahead, utc(2024, 1, 31, 4, 30)), (behind, utc(2024, 1, 31, 18)):
        cells = [f"{day} 10:00:00 {zone}" for zone in zones]
        assert column(cells, "timestamp") == [moment] * len(zones)


def test_a_zone_follows_the_time_wherever_that_is(column):
    cells = [
        "Wed Jan 31 10:00:00 +0200 2024",
        "Wed Jan 31 08:00:00 UTC 2024",
        "31 Jan 2024 9am +01",
    ]
    cells += ["08:00 UTC, 31 Jan 2024", "31 Jan 2024 9h00 +0100", "31 Jan 2024 1000 UTC +2"]
    assert column(cells, "timestamp") == [utc(2024, 1, 31, 8)] * 6
