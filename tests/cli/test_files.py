"""Reading and writing files, which needs no cluster."""

import csv
import gzip
import io

import pytest

from shardkv_cli.files.readers import ReadOptions
from shardkv_cli.files.source import open_source
from shardkv_cli.files.staging import open_reader, stage
from shardkv_cli.files.writers import open_target, write_csv
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.schema import Schema

SCHEMA = Schema.parse(hash="id:int")


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8", **options):
        path = tmp_path / "rows"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_source(str(path), encoding) as source:
            reader = open_reader(source, ReadOptions(keys={"id": "int"}, **options))
            with stage(source, reader, SCHEMA) as staged:
                rows = list(staged.rows)
        assert staged.count == len(rows)
        return rows

    return read


@pytest.mark.parametrize(
    "content",
    [
        "id,name\n1,Zoë\n",
        "\ufeffid,name\r\n1,Zoë",
        "id,name\r1,Zoë\r",
        "id\tname\n1\tZoë\n",
        'id, name\n1, "Zoë"\n',
        "\n id ,name,\n,,\n1,Zoë,\n\n",
        '\ufeff{"id": 1, "name": "Zoë"}\r\n\n',
        '{"id": "1", "name": "Zoë"}',
        gzip.compress("id,name\n1,Zoë\n".encode(), mtime=0),
    ],
)
def test_spellings_of_one_file(read, content):
    assert read(content) == [{"id": 1, "name": "Zoë"}]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "2.50", "1e-05", "10.357019999999999"], [1.0, 2.5, 1e-05, 10.357019999999999]),
        (["9223372036854775807"], [2**63 - 1]),
        (["1", "007", ""], None),
        (["1", "9223372036854775808"], None),
        (["0.5", "9007199254740993"], None),
        (["0.12345678901234567890123"], None),
        (["1.0e999"], None),
        (["1.0e-999"], None),
        (["+4412345"], None),
        (["12E3"], None),
        (["nan", "1"], None),
        (["1_000"], None),
    ],
)
def test_a_column_is_a_number_only_if_every_cell_is(read, cells, values):
    rows = read("id,v\n" + "".join(f"{i},{cell}\n" for i, cell in enumerate(cells)))
    assert repr([row["v"] for row in rows]) == repr(values or cells)


def test_options_settle_what_a_file_leaves_open(read):
    content = "id;zip;ok;n;é\n1;10001;true;NA;NA\n2;10002;FALSE;4;\n".encode("cp1252")
    types = {"zip": "str", "ok": "bool"}
    assert read(content, "cp1252", types=types, nulls=frozenset({"NA"}), delimiter=";") == [
        {"id": 1, "zip": "10001", "ok": True, "n": None, "é": None},
        {"id": 2, "zip": "10002", "ok": False, "n": 4, "é": ""},
    ]


def test_a_cell_may_be_long_and_hold_line_breaks(read):
    text = "a\r\nb" * 50_000
    assert read(f'id,v\n1,"{text}"\n') == [{"id": 1, "v": text}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,v\n1,"a\nb"\nx,c\n', "line 4: column 'id': 'x' is not a whole number"),
        ("id,v\n1,a\n\n01,b\n", r"line 4: the key \(1\) is on line 2 too"),
        ("id,v\n1,a,b\n", "line 2: it has 3 cells, but the header has 2"),
        ("id,v\n1\n", "line 2: it has 1 cell,"),
        ("id,v\n,a\n", "line 2: column 'id': .* cannot be empty"),
        ("id,\n1,a\n", "line 2: column 2: .* no name"),
        ('id,v\n1,"a\n2,b\n', "line 2: its quotes do not pair up"),
        ("id,v,v\n1,a,b\n", "column 'v' twice"),
        ("id,v\n1,a\nid,v\n", "line 3: it repeats the header"),
        ("ID,v\n1,a\n", "only 'ID'"),
        ("id;v\n1;a\n", "--delimiter ';'"),
        ("Report\nid,v\n1,a\n", "the first row must name the columns"),
        (b"id,v\n1,\xe9\n", "--encoding"),
        (gzip.compress(b"id\n1\n", mtime=0)[:-6], "damaged gzip"),
        ('{"id": 1}\n{"id": 2\n', "line 2: not valid JSON"),
        ('{"id": 1}\n{"v": 2}\n', "line 2: .* lacks key column 'id'"),
        ('{"id": 1.5}\n', "line 1: column 'id'"),
        ('{"id": 1, "v": 99999999999999999999}\n', "line 1: field 'v' .* 64 bits"),
        ('[{"id": 1}]\n', "one whole object on each line"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content)


def test_csv_has_every_column_and_no_formula():
    file = io.StringIO(newline="")
    rows = [{"id": -1, "a": "=1+1"}, {"id": 2, "a": " @x", "=b": -2.5, "c": [1, b"\0"]}]
    assert write_csv(file, SCHEMA, rows) == 2
    file.seek(0)
    assert list(csv.reader(file)) == [
        ["id", "a", "'=b", "c"],
        ["-1", "'=1+1", "", ""],
        ["2", "' @x", "-2.5", '[1, {"$bytes": "00"}]'],
    ]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_target(str(path)) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]
