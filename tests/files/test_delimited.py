"""CSV as it is really saved: dialects, headers, and what surrounds the table."""

import gzip
import io
import json
import os
import zipfile
from pathlib import Path

import pytest

from shardkv_cli.files.formats import open_reader
from shardkv_cli.files.readers import ReadOptions, read_rows
from shardkv_cli.files.source import open_source
from shardkv_proto.errors import InvalidRequest

DATA = os.environ.get("SHARDKV_TEST_DATA")
CLEAN = "id,name\n1,Zoë\n"


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), CLEAN)
    return file.getvalue()


def without_a_table(path, **options):
    with open_source(str(path)) as source:
        return list(read_rows(source, open_reader(source, ReadOptions(**options))))


LAYOUTS = [
    CLEAN,
    "\ufeffid,name\r\n1,Zoë",
    "id,name\r1,Zoë\r",
    "id\tname\n1\tZoë\n",
    "id;name\n1;Zoë\n",
    "id|name\n1|Zoë\n",
    "sep=:\nid:name\n1:Zoë\n",
    '"id","name"\n"1","Zoë"\n',
    'id, name\n1, "Zoë"\n',
    "\n id ,name,\n,,\n1,Zoë,\n \n",
    "id,name,\n1,Zoë\n",
    "id,name\n1,Zoë,\n",
    "Staff\n\nid,name\n1,Zoë\n",
    "Staff, 2024;\n;\nid;name\n1;Zoë\n",
    "# Made: today, by a program, for us\nid,name\n1,Zoë\n",
    "[id]\nid,name\n1,Zoë\n",
    gzip.compress(CLEAN.encode(), mtime=0),
    zipped("rows.csv", "__MACOSX/._rows.csv"),
]


@pytest.mark.parametrize("content", [*LAYOUTS, "ID,NAME\n1,Zoë\n", "Id,Name\n1,Zoë\n"])
def test_spellings_of_one_file(read, content):
    assert read(content) == [{"id": 1, "name": "Zoë"}]


@pytest.mark.parametrize("content", LAYOUTS)
def test_no_table_is_needed(tmp_path, content):
    path = tmp_path / "rows"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert without_a_table(path) == [{"id": 1, "name": "Zoë"}]


def test_a_sample_is_the_start_of_the_file_in_its_order(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("n,tags\n3,a;b;c\n1,d;e;f\n3,g;h;i\nx,y,z\n")
    assert [row["n"] for row in without_a_table(path, rows_max=3)] == [3, 1, 3]


@pytest.mark.skipif(not DATA, reason="it reads outside data: name its folder in SHARDKV_TEST_DATA")
def test_csv_spectrum():
    """The cases of max-mapper/csv-spectrum, which expects every cell as text."""
    paths = sorted(Path(DATA, "csv-spectrum/csvs").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parents[1] / f"json/{path.stem}.json").read_bytes())
        assert without_a_table(path, types=dict.fromkeys(expected[0], "str")) == expected
        guessed = without_a_table(path)
        texts = [{name: "" if v is None else str(v) for name, v in row.items()} for row in guessed]
        assert texts == expected


def test_names_follow_the_table_only_where_the_header_differs_from_it(read):
    assert list(read("id,Name,URL\n1,a,b\n")[0]) == ["id", "Name", "URL"]
    assert list(read("ID,firstName,ZIP\n1,a,b\n")[0]) == ["id", "firstName", "zip"]
    assert "'ID' as 'id'" in read.notes
    assert read("User ID,AGE\n1,2\n", key="user_id:int", indexed={"age": "str", "x": "int"}) == [
        {"user_id": 1, "age": "2"}
    ]
    assert read("id,ID\n1,2\n") == [{"id": 1, "ID": 2}]
    assert read(",id\n0,1\n") == [{"column_1": 0, "id": 1}]


def test_what_is_above_the_header_is_mentioned(read):
    assert read("id:,7\nid,a,b,c\n1,2,3,4\n") == [{"id": 1, "a": 2, "b": 3, "c": 4}]
    assert "line 2 is the header" in read.notes


def test_spaces_in_text_are_kept_unless_trimmed(read):
    assert read("id,v\n 1 ,a \n") == [{"id": 1, "v": "a "}]
    assert read("id,v\n1,a \n") == [{"id": 1, "v": "a "}]
    assert "line 2, column 'v' has 'a ': in text, spaces are kept; --trim" in read.notes
    assert read("id,v\n1,a \n", trim=True) == [{"id": 1, "v": "a"}]


def test_spaces_around_a_number_get_no_note(read):
    assert read('id,v\n1," 1,250.50 "\n2,3.5\n') == [{"id": 1, "v": 1250.5}, {"id": 2, "v": 3.5}]
    assert read.notes == ""


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("name;price, EUR\nx;1,5\n", {"name": "x", "price, EUR": 1.5}),
        ('c,"a;b"\n3,"x;y"\n', {"c": 3, "a;b": "x;y"}),
        ("a|b,c\nx,y\n", {"a|b": "x", "c": "y"}),
        ("a, b\tc;d\nx, y\tz;w\n", {"a, b": "x, y", "c;d": "z;w"}),
        ("name\nAda\n", {"name": "Ada"}),
    ],
)
def test_the_separator_is_the_one_that_makes_a_table(tmp_path, content, row):
    (tmp_path / "rows").write_text(content)
    assert without_a_table(tmp_path / "rows") == [row]


def test_a_backslash_that_escapes_nothing_is_kept(read):
    content = 'id,a,b\n1,"say \\"hi\\", ok","C:\\temp\\new"\n2,\\N,x\\,y\\\\z\n'
    assert read(content, quoting="backslash") == [
        {"id": 1, "a": 'say "hi", ok', "b": r"C:\temp\new"},
        {"id": 2, "a": r"\N", "b": r"x,y\z"},
    ]
    assert r"--null '\N'" in read.notes
    assert read(content, quoting="backslash", nulls=frozenset({r"\N"}))[1]["a"] is None


POSTGRES_VALUES = ["", None, "a\nb\tC:\\dir", r"\N", '"q", x', "'007", " é"]


@pytest.mark.parametrize(
    ("quoting", "separator", "cells"),
    [
        ("text", "\t", ["", r"\N", r"a\nb\tC:\\dir", r"\\N", '"q", x', "'007", " é"]),
        ("text", ",", ["", r"\N", "a\\\nb\\11C:\\\\dir", r"\\N", r'"q"\, x', "'007", r" \303\xa9"]),
        ("csv", ",", ['""', "", '"a\nb\tC:\\dir"', r"\N", '"""q"", x"', "'007", " é"]),
    ],
)
def test_postgresqls_files_are_read_as_it_reads_them(read, quoting, separator, cells):
    rows = "".join(f"{n}{separator}{cell}\n" for n, cell in enumerate(cells))
    content = f"id{separator}v\n{rows}\\.\n"
    assert [row["v"] for row in read(content, quoting=f"postgres-{quoting}")] == POSTGRES_VALUES


def test_postgresqls_empty_text_is_no_number(read):
    content = 'id,n,s\n1,,""\n2,5,5\n'
    assert read(content, quoting="postgres-csv") == [
        {"id": 1, "n": None, "s": ""},
        {"id": 2, "n": 5, "s": "5"},
    ]
    assert read(content)[0] == {"id": 1, "n": None, "s": None}
    assert "--quoting postgres-csv" in read.notes
    with pytest.raises(InvalidRequest, match=r"line 2: .* not UTF-8"):
        read("id\tv\n1\t\\xff\n", quoting="postgres-text")


def test_a_cell_may_be_long_and_hold_line_breaks(read):
    text = "a\r\nb" * 50_000
    assert read(f'id,v\n1,"{text}"\n') == [{"id": 1, "v": text}]


@pytest.mark.parametrize(
    ("content", "message", "options", "value"),
    [
        (b"id,v\n\n1,\xe9\n", "line 3: .*--encoding", {"encoding": "cp1252"}, "é"),
        ("id,v\n1,é\n".encode("utf-16"), "line 1: .*--encoding", {"encoding": "utf-16"}, "é"),
        ("id,v\n1,a\n".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, "a"),
        ("id^v\n1^a\n", "line 1: .*--delimiter", {"delimiter": "^"}, "a"),
        ('id,v\n1,"a\\"b"\n', "line 2: .*--quoting backslash", {"quoting": "backslash"}, 'a"b'),
        ('id\tv\n1\t"a" b\n', "line 2: .*--quoting none", {"quoting": "none"}, '"a" b'),
        ("id\tv\n1\t\\N\n", "line 2: .*postgres-text", {"quoting": "postgres-text"}, None),
        ("id\tv\n1\t\\N\n", "line 2: .*--null", {"nulls": frozenset({r"\N"})}, None),
        ("id\tv\n1\t\\N\n", "line 2: .*--quoting double", {"quoting": "double"}, r"\N"),
        ("7,b\nid,v\n1,a\n", "line 2: .*--header-line 2", {"header_line": 2}, "a"),
        ("id,v\n1,5\nTotal,5\n", "line 3: .*--footer-rows 1", {"footer_rows": 1}, 5),
        ("```\nid,v\n1,5\n```\n", "line 4: .*--footer-rows 1", {"footer_rows": 1}, 5),
    ],
)
def test_a_message_names_the_option_that_settles_it(read, content, message, options, value):
    with pytest.raises(InvalidRequest, match=message):
        read(content)
    assert read(content, **options) == [{"id": 1, "v": value}]


def test_a_last_row_called_total_may_be_data(read):
    assert len(read("id,v\na,1\ntotal,5\n", key="id:str", footer_rows=0)) == 2


def test_a_wrong_encoding_is_placed_far_into_a_file(read):
    good = "".join(f"{n},x\n" for n in range(5000)).encode()
    with pytest.raises(InvalidRequest, match="line 5002: it is not utf-8"):
        read(b"id,v\n" + good + b"5000,\xe9\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,v\n1,"a\nb"\nx,c\n', "line 4: column 'id': 'x' is not a whole number"),
        ("id,v\n1,a\n2,b\n3,a,b\n", "line 4: it has 3 cells, but the header has 2"),
        ("id,v,w\n1,a,\n2,b,\n3,Smith, Bob,\n", "line 4: it has 4 cells"),
        ("id,v\n1\n", "line 2: it has 1 cell,"),
        ("id,v\n,a\n", "line 2: column 'id': .* cannot be empty"),
        ("id,\n1,a\n", "line 2: column 2: .* no name"),
        ('id,v\n1,"a\n2,b\n', "line 2: its quotes do not pair up"),
        ("id,v,v\n1,a,b\n", "column 'v' twice"),
        ("id,v\n1,a\nid,v\n", "line 3: it repeats the header"),
        ("1,a\n2,b\n", "line 1: the header has no column 'id'"),
        (gzip.compress(b"id\n1\n", mtime=0)[:-6], "damaged or cut short"),
        (zipped("a.csv", "b.csv"), "holds 2 files"),
        (zipped("[Content_Types].xml", "xl/workbook.xml"), "save its sheet as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content)


@pytest.mark.parametrize("header", ["id,class", '"id","class"'])
def test_an_apostrophe_in_another_programs_file_is_never_taken_off_unasked(read, header):
    content = f"{header}\n1,'99\n2,'07\n"
    with pytest.raises(InvalidRequest, match=r"line 3: column 'class'.*--verbatim.*--unguard"):
        read(content, staging={"set_aside": io.StringIO()})
    assert [row["class"] for row in read(content, verbatim=True)] == ["'99", "'07"]
    assert [row["class"] for row in read(content, verbatim=False)] == ["'99", "07"]
    assert read(f"{header}\n'01,'tis\n") == [{"id": 1, "class": "'tis"}]
    with pytest.raises(InvalidRequest, match=r"line 1: .*--verbatim"):
        read(f"{header},'07\n1,a,b\n")


@pytest.mark.parametrize("separator", ",;\t|")
def test_stray_quotes_swallow_no_rows(read, separator):
    content = 'id,title\n1,"Heroes\n2,Low\n3,Single 12"\n'.replace(",", separator)
    with pytest.raises(InvalidRequest, match=r"line 2: quotes join it to line 4.*--quoting none"):
        read(content)
    assert [row["title"] for row in read(content, quoting="none")] == [
        '"Heroes',
        "Low",
        'Single 12"',
    ]
    assert len(read(content, quoting="double")) == 1
    assert read(f'id{separator}v\n1{separator}"a\nb"\n') == [{"id": 1, "v": "a\nb"}]


@pytest.mark.parametrize(
    "content",
    [
        'id,title\n1,"Heroes\n\n2,12"\n',
        'id,title\n1,"Heroes\n2,Low,live\n3,Lodger\n4,12"\n',
        'id,title\n1,"Low, live\n2,12"\n',
        'id,by,title\n1,"Bowie, D","Heroes\n2,Eno,12"\n',
        'id,title,year\n1,"Heroes,1977\n2,12",1978\n',
        'id,a,b\n1,"x,y\n2,z,12"\n',
        'id,"title\n1,12"\n2,Low\n',
        'id\n"1\n2"\n',
    ],
)
def test_stray_quotes_are_seen_wherever_they_stand(read, content):
    with pytest.raises(InvalidRequest, match="quotes join it"):
        read(content, staging={"set_aside": io.StringIO()})


def test_lines_that_could_not_be_rows_are_one_cell(read):
    address = "12 Main St\nSpringfield, IL"
    assert read(f'id,address\n1,"{address}"\n') == [{"id": 1, "address": address}]
    assert read('text,id\n"a\nb",1\n') == [{"text": "a\nb", "id": 1}]
