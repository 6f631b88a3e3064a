import csv
import io
from decimal import Decimal

import pytest

from shardkv_cli.files.writers import CsvWriter, open_target, write_json
from shardkv_proto.encoding.schema import Schema

SCHEMA = Schema.parse(hash="id:int")
AT_RISK = ["=1+1", " @x", "+44 20", "-x", "\t=1", "\0=1", "\uff1d1", "007", "1.10", "12E3", "'=1"]
AT_RISK += ["4111111111111111", "0.12345678901234567", "1,200", "(5)", "5%", "1/2", "MARCH1"]
SAFE = ["7", "1.5", "a=b", "O'Neil", "'tis", "a\r\nb", 'a;=1,"', "\0", "\\", "NULL", "", "größe"]


def written(rows, **options):
    file = io.StringIO(newline="")
    CsvWriter(**options).write(file, rows, SCHEMA.names)
    return file.getvalue()


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_csv_has_every_rows_columns():
    rows = [{"id": -1, "a": None}, {"id": 2, "=b": -2.5, "c": [1, b"\0"], "d": b"\0\x12"}]
    assert cells(written(rows)) == [
        ["id", "a", "'=b", "c", "d"],
        ["-1", "", "", "", ""],
        ["2", "", "-2.5", '[1, {"$bytes": "00"}]', "'0012"],
    ]


def test_text_stays_text_in_a_spreadsheet_and_comes_back_unchanged(read):
    rows = [{"id": n, "v": text} for n, text in enumerate(AT_RISK + SAFE)]
    guarded = [f"'{text}" for text in AT_RISK] + SAFE
    assert [v for _, v in cells(written(rows))[1:]] == guarded
    assert read(written(rows, may_mark=True)) == read(written(rows, delimiter="\t")) == rows
    assert "--verbatim" in read.notes
    assert [row["v"] for row in read(written(rows), verbatim=True)] == guarded
    assert [v for _, v in cells(written(rows, verbatim=True))[1:]] == AT_RISK + SAFE


def test_in_csv_a_decimal_is_a_plain_number_and_a_set_a_sorted_list():
    writer, file = CsvWriter(), io.StringIO(newline="")
    row = {"a": Decimal("-19.90"), "b": Decimal("0.1234567890123456"), "c": set("cab"), "d": 10**15}
    writer.write(file, [{}, row], [])
    assert cells(file.getvalue())[1:] == [
        ["", "", "", ""],
        ["-19.90", "0.1234567890123456", '["a", "b", "c"]', "1000000000000000"],
    ]
    assert (writer.guarded, writer.long_numbers) == (0, 2)


def test_no_other_separator_can_cut_a_formula_out_of_a_cell():
    assert written([{"id": 1, "v": "a;=1"}]) == 'id,v\r\n1,"a;=1"\r\n'


def test_only_text_beyond_ascii_needs_a_byte_order_mark():
    assert written([{"id": 1, "v": "é"}], may_mark=True).startswith("\ufeffid")
    assert written([{"id": 1, "v": "e"}], may_mark=True).startswith("id")


@pytest.mark.parametrize("rows", [[], [{"id": 1, "v": b"\xff"}, {"id": 2}]])
def test_a_json_array_reads_back(read, rows):
    file = io.StringIO()
    write_json(file, SCHEMA, rows, array=True)
    assert read(file.getvalue()) == rows


def test_a_failed_export_leaves_the_old_file(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_target(str(path)) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]
