"""JSON Lines and JSON arrays."""

import gzip
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from shardkv_cli.values import dump_json, row_for_json
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest

ROWS = [{"id": 1, "name": "Zoë"}, {"id": 2, "tags": [{"a": "]"}]}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("\n", ",\n"),
        LINES.replace('"id": 1', '"ID": "1"').replace('"id": 2', '"id": 2.0'),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS)[:-1] + ",]",
        "".join(json.dumps([row]) + "\n" for row in ROWS),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        gzip.compress(json.dumps(ROWS).encode(), mtime=0),
    ],
)
def test_spellings_of_one_file(read, content):
    assert repr(read(content)) == repr(ROWS)


@pytest.mark.parametrize("content", ["", "[]", "[\n]\n"])
def test_an_export_of_no_rows_can_be_imported(read, content):
    assert read(content) == []


def test_items_may_straddle_the_pieces_in_which_one_long_line_is_read(read):
    rows = [{"id": n, "v": "é" * 7000 * n} for n in range(8)]
    assert read(json.dumps(rows)) == rows


def test_only_known_fields_change_type(read):
    row = '{"id": 7, "age": "41", "Tag": 1, "zip": "10001"}'
    assert read(row, key="id:str", indexed={"age": "int", "tag": "str"}) == [
        {"id": "7", "age": 41, "Tag": 1, "zip": "10001"}
    ]


def test_a_later_row_settles_a_date_without_disturbing_the_reading(read):
    days = ["03/04/2024"] * 600 + ["25/12/2024"]
    lines = "".join(json.dumps({"id": n, "at": day}) + "\n" for n, day in enumerate(days))
    rows = read(gzip.compress(lines.encode(), 0), types={"at": "timestamp"})
    assert [row["id"] for row in rows] == list(range(len(days)))
    assert rows[0]["at"] == datetime(2024, 4, 3, tzinfo=UTC)


def test_one_long_number_makes_decimals_of_its_field_in_every_row(read):
    rows = read(
        '{"id": 1, "a": 19.90, "b": 0.5, "in": {"list": [1.10], "b": 0.5}}\n'
        '{"id": 2, "a": 12345678901234567.89, "b": 0.10000000000000001}\n'
        '{"id": 3, "in": {"list": [99999999999999999999]}}\n'
    )
    assert repr(rows) == repr(
        [
            {"id": 1, "a": Decimal("19.90"), "b": 0.5, "in": {"list": [Decimal("1.10")], "b": 0.5}},
            {"id": 2, "a": Decimal("12345678901234567.89"), "b": 0.1},
            {"id": 3, "in": {"list": [Decimal(10**20 - 1)]}},
        ]
    )
    assert read.types == {"id": "int", "a": "decimal", "in.list[]": "decimal"}


@pytest.mark.parametrize("number", ["1e-1000", "-1E+1000", "0." + "123" * 13, "9" * 50])
def test_a_number_that_no_decimal_holds_makes_text_of_its_field_as_in_csv(read, number):
    long = "12345678901234567.89"
    numbers = [long, number, "5", "1.10", long]
    rows = read("".join(f'{{"id": {n}, "a": {long}, "v": {v}}}\n' for n, v in enumerate(numbers)))
    assert rows == [{"id": n, "a": Decimal(long), "v": v} for n, v in enumerate(numbers)]
    assert read.types == {"id": "int", "a": "decimal", "v": "str"}
    assert read.notes.startswith("line 2, field 'v'")
    with pytest.raises(InvalidRequest, match=r"line 1: .*'v'"):
        read(f'{{"id": 1, "v": {number}}}', types={"v": "decimal"})


def test_a_given_type_decides_between_float_and_decimal(read):
    row = '{"id": 1, "a": 19.90, "b": 5, "c": "$1,200.00", "d": 0.1%s, "e": %s}'
    types = dict.fromkeys("abc", "decimal") | {"d": "float", "e": "str"}
    [found] = read(row % ("0" * 50 + "1", "9" * 50), types=types)
    assert repr(list(found.values())[1:]) == repr(
        [Decimal("19.90"), Decimal(5), Decimal("1200.00"), 0.1, "9" * 50]
    )


def test_mongoexport_gives_plain_rows(read):
    row = '{"_id": {"$oid": "64b0"}, "at": [{"$date": "1980-01-02T00:00:00Z"}]}'
    assert read(row, key="_id:str") == [{"_id": "64b0", "at": [datetime(1980, 1, 2, tzinfo=UTC)]}]


def test_an_export_of_dynamodb_gives_plain_rows(read):
    item = {
        "id": {"N": "1"},
        "list": {"L": [{"N": "19.90"}, {"N": "1E+19"}, {"NULL": True}, {"BOOL": False}]},
        "map": {"M": {"S": {"S": "5"}, "b": {"B": "AP8="}}},
        "sets": {"L": [{"SS": ["a"]}, {"NS": ["2"]}, {"BS": ["AA=="]}]},
    }
    row = {
        "id": 1,
        "list": [Decimal("19.90"), Decimal("1E+19"), None, False],
        "map": {"S": "5", "b": b"\0\xff"},
        "sets": [{"a"}, {2}, {b"\0"}],
    }
    assert repr(read(json.dumps({"Item": item}))) == repr([row])


def test_our_own_export_is_not_taken_for_another_programs(read):
    rows = [
        {"id": 1, "Item": {"id": {"N": "2"}}, "v": Decimal("12345678901234567.89")},
        {"id": 2, "a": {"$oid": "64b0"}, "b": {"$date": {"$numberLong": "5"}}, "v": 0.1 + 0.2},
    ]
    lines = (dump_json(row_for_json(Schema.parse(hash="id:int"), row)) for row in rows)
    assert repr(read("\n".join(lines))) == repr(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"id": 1}\n{"id": 2\n', "line 2: not valid JSON"),
        ('{"id": 1}\n{"v": 2}\n', "line 2: .* lacks key column 'id'"),
        ('{"id": 1.5}\n', "line 1: column 'id'"),
        ('{"id": true}\n', "line 1: column 'id'"),
        ('{"id": 99999999999999999999}\n', "line 1: column 'id'.* 64 bits"),
        ('{"id": 1e999999999}\n', "line 1: column 'id'.* 64 bits"),
        ('{"Item": {"id": {"N": "1"}, "v": {"N": "x"}}}', "line 1: field 'v'.* DynamoDB"),
        ('{"id": 1}\n// Note\n', "line 2: JSON has no comments"),
        ('{"data": [{"id": 1}]}', "rows are in its field 'data'"),
        ('[{"id": 1}, {"id": 1}]', r"line 1 \(item 2\): .* on line 1 \(item 1\) too"),
        ('[\n{"id": 1},\n7]', r"line 3 \(item 2\): a row is a JSON object"),
        ('[\n{"id": 1},\n{"id":\n?}]', "line 4: not valid JSON"),
        ('[\n{"id": 1}\n{"id": 2}]', "line 3: a comma is missing"),
        ('[\n{"id": 1},', "line 2: the array is cut short"),
        pytest.param('[{"v":' + "[" * 100_000, "nesting limit", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content)
