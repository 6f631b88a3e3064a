"""JSON Lines and JSON arrays."""

import gzip
import json
from datetime import UTC, datetime

import pytest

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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"id": 1}\n{"id": 2\n', "line 2: not valid JSON"),
        ('{"id": 1}\n{"v": 2}\n', "line 2: .* lacks key column 'id'"),
        ('{"id": 1.5}\n', "line 1: column 'id'"),
        ('{"id": true}\n', "line 1: column 'id'"),
        ('{"id": 1, "v": 99999999999999999999}\n', "line 1: field 'v' .* 64 bits"),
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
