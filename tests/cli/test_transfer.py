import csv
import io
import math
import subprocess
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow.parquet as pq
import pytest

from shardkv_proto.admin import SetTtlField

FORMATS = ["jsonl", "json", "csv", "parquet"]


@pytest.mark.parametrize("file", ["rows.jsonl.gz", "rows.parquet"])
def test_a_field_of_every_type_is_kept_exactly(sh, db, tmp_path, file):
    moment = datetime(2024, 5, 31, 9, 0, 0, 1, tzinfo=UTC)
    values = ["a\nb", "\0", "\\", '""', "NULL", "", "\u2028", None, 2**63 - 1, 1.0, -0.0, math.nan]
    values += [b"\xff", moment, UUID(int=1), {"$bytes": "00"}, [{"x": -math.inf}]]
    values += [Decimal("19.90"), Decimal("1E-999"), Decimal("9" * 38), {1, 2}, {b"a"}, set()]
    rows = [{"at": moment, "n": n, "v": value} for n, value in enumerate(values)]
    rows[0]["absent_from_others"] = 1
    db.create_table(sh.table, range="at:timestamp,n:int").put_many(rows)
    copy = db.create_table(f"{sh.table}_copy", range="at:timestamp,n:int")

    assert sh.json(f"export T {tmp_path}/{file}") == {"rows": len(rows)}
    assert sh.json(f"import {copy.name} {tmp_path}/{file}")["rows"] == len(rows)
    assert repr([dict(row) for row in copy.scan()]) == repr(rows)


def test_csv_in_and_out(kv):
    imported = kv.run("import T - --null NA", input="\ufeffid,zip,n,m\n1,007,NA,1\n2,=x,5,?\n")
    assert "imported 2 rows" in imported.stderr
    assert "column 'm' stays text: line 3 has '?'" in imported.stderr
    assert kv.rows("get T 1") == [{"id": "1", "zip": "007", "n": None, "m": "1"}]
    exported = kv.run("export T --format csv")
    assert exported.stdout == "\"id\",zip,n,m\n1,'007,,1\n2,'=x,5,?\n"
    assert "CSV keeps neither" in exported.stderr
    assert "2 cells gained a leading '" in exported.stderr
    kv.run("import T -", input=exported.stdout)
    assert kv.rows("get T 1")[0]["zip"] == "007"
    for option, zip in (("--verbatim", "'007"), ("--unguard", "007")):
        assert option in kv.error("import T -", input="id,zip\n3,'007\n")
        kv.run(f"import T - {option}", input="id,zip\n3,'007\n")
        assert kv.rows("get T 3")[0]["zip"] == zip
    assert "1,007," in kv.run("export T --format csv --verbatim").stdout


def test_a_bad_last_row_means_that_nothing_is_written(kv):
    rows = "id,v\n" + "".join(f"{n},x\n" for n in range(5000)) + "7,y\n"
    assert "line 5002: the key (7) is on line 9 too" in kv.error("import T -", input=rows)
    assert "the table's type" in kv.error("import T - --type id:int", input=rows)
    assert "No such file" in kv.error("import T absent.csv")
    assert kv.json("scan T --count") == 0


def test_bad_rows_are_set_aside_and_counted(kv, tmp_path):
    path, bad = tmp_path / "rows.csv", tmp_path / "bad.csv"
    path.write_text("ID;n\na;1\nb;x\na;2\n")
    command = f"import T {path} --type n:int --on-duplicate last --skip-bad"
    assert "would replace it" in kv.error(f"{command} {path}")
    for _ in range(2):
        summary = kv.json(f"{command} {bad}")
        assert summary == {
            "rows": 1,
            "skipped": 1,
            "replaced": 1,
            "expired": 0,
            "types": {"id": "str", "n": "int"},
        }
        assert kv.rows("scan T") == [{"id": "a", "n": 2}]
        assert bad.read_text() == "ID;n\nb;x\n"


def test_control_characters_never_reach_a_terminal(kv, db):
    db.table(kv.table).put({"id": "a", "\x1b[2J": "\x1b]0;title\a\x9b\u202e"})
    for format in ("csv", "jsonl"):
        screen = kv.on_terminal(f"export T --format {format}")
        assert "title" in screen
        assert not set(screen) & set("\x1b\a\x9b\u202e")


def test_a_closed_pipe_ends_an_export_quietly(kv, db):
    db.table(kv.table).put_many({"id": str(n), "v": "x" * 1000} for n in range(500))
    for format in ("csv", "jsonl"):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with kv.spawn(f"export T --format {format}", **pipes) as export:
            assert export.stdout.readline()
            export.stdout.close()
            assert (export.stderr.read(), export.wait()) == (b"", 0)


def test_indexed_fields_take_the_type_of_their_index(kv, db):
    table = db.table(kv.table)
    table.create_index("by_zip", on="zip:str,seen:timestamp", scope="local")
    content = "id,Zip,seen\na,10001,31/01/2024\n"
    assert "the index's type" in kv.error("import T - --type zip:int", input=content)
    kv.run("import T -", input=content)
    row = {"id": "a", "zip": "10001", "seen": datetime(2024, 1, 31, tzinfo=UTC)}
    assert list(map(dict, table.query("by_zip", prefix=("10001",)))) == [row]


def test_an_int_under_an_index_of_floats_stays_an_int(kv, db):
    table = db.table(kv.table)
    table.create_index("by_price", on="price:float", scope="local")
    rows = [{"id": str(n), "price": price} for n, price in enumerate([5, 5.0, 2**60])]
    table.put_many(rows)
    kv.run("import T -", input=kv.run("export T").stdout)
    assert repr(list(map(dict, table.scan()))) == repr(rows)
    assert "exactly" in kv.error("import T -", input=f'{{"id": "x", "price": {2**60 + 1}}}')
    kv.run("import T - --type price:float", input='{"id": "0", "price": 5}')
    assert repr(table.get("0")["price"]) == "5.0"


def test_text_is_read_as_an_int_where_indexes_of_both_kinds_of_number_hold_it(kv, db):
    table = db.table(kv.table)
    table.create_index("whole", on="n:int", scope="local")
    table.create_index("real", on="n:float", scope="local")
    kv.run("import T -", input="id,n\na,5\n")
    kv.run("put T b n=5")
    assert [repr(row["n"]) for row in table.scan()] == ["5", "5"]


def test_an_import_sets_counters_to_the_totals_in_the_file(sh, db):
    views = db.create_table(sh.table, counters="id:str")
    views.update("a", add={"n": 2, "share": 0.5})
    views.update("b", add={"n": 0})
    totals = sh.rows("scan T")
    for format in ("jsonl", "csv"):
        exported = sh.run(f"export T --format {format}").stdout
        views.update("b", add={"n": 7, "later": 1})
        for _ in range(2):
            assert sh.json("import T -", input=exported)["rows"] == 2
            assert repr(sh.rows("scan T")) == repr(totals)
    assert "line 3: cannot add str" in sh.error("import T -", input="id,n,m\na,1,\nb,1,x\n")
    assert "needs a number" in sh.error("import T -", input='{"id": "a"}')
    assert "do not expire" in sh.error("import T - --ttl 1h", input="id,n\na,1\n")
    assert sh.rows("scan T") == totals


def test_an_exported_cell_may_look_like_rows(kv, db):
    row = {"id": "a", "text": "x\nb,y"}
    db.table(kv.table).put(row)
    kv.run("import T -", input=kv.run("export T --format csv").stdout)
    assert kv.rows("scan T") == [row]


@pytest.mark.parametrize("format", FORMATS)
def test_expiry_survives(sh, db, tmp_path, format):
    table = db.create_table(sh.table, range="id:int", ttl="1d")
    copy = db.create_table(f"{sh.table}_copy", range="id:int", ttl="2d")
    for id, ttl in enumerate([None, "1h", "never"]):
        table.put({"id": id, "$expires_at": "mine", "$$expires_at": "too"}, ttl=ttl)
    path = tmp_path / f"rows.{format}"
    sh.run(f"export T {path}")
    assert "column '$expires_at'" not in sh.run(f"import {copy.name} {path}").stderr
    assert [(row, row.expires_at) for row in copy.scan()] == [
        (row, row.expires_at) for row in table.scan()
    ]

    sh.run(f"import {copy.name} {path} --ttl 30d")
    assert list(copy.scan()) == list(table.scan())
    assert all(row.expires_at > datetime.now(UTC) + timedelta(days=29) for row in copy.scan())


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_from_a_table_with_no_ttl_takes_that_of_the_next(sh, db, tmp_path, format):
    table = db.create_table(sh.table, range="id:int")
    copy = db.create_table(f"{sh.table}_copy", range="id:int", ttl="2d")
    table.put({"id": 1})
    table.put({"id": 2}, ttl="1h")
    sh.run(f"export T {tmp_path}/rows.{format}")
    sh.run(f"import {copy.name} {tmp_path}/rows.{format}")
    assert list(copy.scan()) == [{"id": 1}, {"id": 2}]
    assert copy.get(1).expires_at > datetime.now(UTC) + timedelta(days=1)
    assert copy.get(2).expires_at == table.get(2).expires_at


def test_an_expired_row_neither_comes_back_nor_takes_a_live_one_with_it(kv, db):
    table = db.table(kv.table)
    table.put({"id": "renewed"})
    lines = "".join(
        f'{{"id": "{id}", "$expires_at": "{year}-01-01T00:00:00Z"}}\n'
        for id, year in [("gone", 2100), ("gone", 2001), ("renewed", 1960), ("live", 2100)]
    )
    summary = kv.json("import T - --on-duplicate last", input=lines)
    assert (summary["rows"], summary["expired"], summary["replaced"]) == (1, 2, 1)
    assert [row["id"] for row in table.scan()] == ["live", "renewed"]
    assert kv.json("import T - --on-duplicate last --ttl never", input=lines)["rows"] == 3
    for bad in ('"soon"', "1700000000"):
        line = f'{{"id": "a", "$expires_at": {bad}}}'
        assert "line 1: $expires_at is the row's expiry" in kv.error("import T -", input=line)


def test_no_expiry_is_exported_from_a_ttl_field_that_has_just_been_turned_off(sh, db):
    table = db.create_table(sh.table, range="id:int")
    db.admin(SetTtlField(table.record.id, "at"))
    table.put_many({"id": id, "at": 4_102_444_800} for id in range(5_000))
    db.admin(SetTtlField(table.record.id, ""))
    lines = sh.run("export T").stdout.splitlines()
    assert (len(lines), sum("$expires_at" in line for line in lines)) == (5_000, 0)


def test_a_respelled_column_of_expiries_is_still_one(kv, db):
    kv.run("import T -", input="ID,$Expires At\na, Never \nb,2100-01-01 09:00\n")
    assert [(row, row.expires_at) for row in db.table(kv.table).scan()] == [
        ({"id": "a"}, None),
        ({"id": "b"}, datetime(2100, 1, 1, 9, tzinfo=UTC)),
    ]


def test_counters_take_no_expiry(sh, db):
    views = db.create_table(sh.table, counters="id:str")
    line = '{"id": "a", "n": 1, "$expires_at": "2100-01-01T00:00:00Z"}'
    assert "counters do not expire" in sh.error("import T -", input=line)
    sh.run("import T - --ttl never", input=line)
    assert views.get("a") == {"id": "a", "n": 1}


def test_a_path_is_a_column_of_its_own_in_csv(kv, db):
    table = db.table(kv.table)
    table.put({"id": "a", "attrs": {"size": "M", "fit": "slim"}, "photos": ["p", "q"], "n": 1})
    table.put({"id": "b", "attrs.size": "S"})
    header, *lines = kv.run(
        "export T --format csv --fields id,attrs.size,photos[1],n"
    ).stdout.split()
    assert (header, sorted(lines)) == ("id,attrs.size,photos[1],n", ["a,M,q,1", "b,S,,"])


def test_json_numbers_are_decimals_under_an_index_for_put_as_for_import(kv, db):
    table = db.table(kv.table)
    table.create_index("by_price", on="price:decimal,parts[].cost:decimal", scope="local")
    line = '{"id": "a", "price": 19.90, "parts": [{"cost": 0.10}, {"cost": 2}], "kg": 0.5}'
    parts = [{"cost": Decimal("0.10")}, {"cost": 2}]
    row = {"id": "a", "price": Decimal("19.90"), "parts": parts, "kg": 0.5}
    for command in ("import T -", f"put T '{line}'"):
        table.delete("a")
        kv.run(command, input=line)
        assert repr(table.get("a")) == repr(row)
    kv.run("update T a --set price:=7.10 --append 'parts:=[{\"cost\": 1.50}]'")
    kv.run("update T a --append 'parts:={\"cost\": 1.50}'")
    row |= {"price": Decimal("7.10"), "parts": parts + [{"cost": Decimal("1.50")}] * 2}
    assert repr(table.get("a")) == repr(row)


def test_an_export_filters_and_projects_as_a_scan_does(kv, db, tmp_path):
    table = db.table(kv.table)
    table.put_many({"id": str(n), "n": n, "m": -n} for n in range(4))
    options = "--where 'n>1' --fields m,id"
    assert kv.rows(f"export T {options}") == kv.rows(f"scan T {options}")
    assert kv.run(f"export T {options} --format csv").stdout == "m,id\n-2,2\n-3,3\n"
    assert kv.json(f"export T {tmp_path}/rows.parquet {options}") == {"rows": 2}
    assert pq.read_table(tmp_path / "rows.parquet").to_pydict() == {"m": [-2, -3], "id": ["2", "3"]}

    table.update("3", ttl="1h")
    header = next(csv.reader(io.StringIO(kv.run(f"export T {options} --format csv").stdout)))
    assert header == ["m", "id", "$expires_at"]
    assert kv.rows(f"export T {options} --no-expiry") == kv.rows(f"scan T {options}")


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_the_advisor_takes_no_expiry_for_a_column(sh, db, tmp_path, format):
    table = db.create_table(sh.table, range="id:int", ttl="1d")
    for id in range(10):
        table.put({"id": id}, ttl=f"{id}h" if id else "never")
    sh.run(f"export T {tmp_path}/rows.{format}")
    assert "expires_at" not in sh.run(f"advise {tmp_path}/rows.{format}").output


def test_a_refused_export_leaves_no_file(kv, db, tmp_path):
    db.table(kv.table).put_many({"id": str(n), f"f{n}": n} for n in range(2001))
    assert "export them as jsonl" in kv.error(f"export T {tmp_path}/rows.parquet")
    assert list(tmp_path.iterdir()) == []
