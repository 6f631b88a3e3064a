import math
import subprocess
from datetime import UTC, datetime
from uuid import UUID


def test_json_lines_keep_every_value(sh, db, tmp_path):
    moment = datetime(2024, 5, 31, 9, 0, 0, 1, tzinfo=UTC)
    values = ["a\nb", "\0", "\\", '""', "NULL", "", "\u2028", None, 2**63 - 1, 1.0, -0.0, math.nan]
    values += [b"\xff", moment, UUID(int=1), {"$bytes": "00"}, [{"x": -math.inf}]]
    rows = [{"at": moment, "n": n, "v": value} for n, value in enumerate(values)]
    rows.append({"at": moment, "n": 99})
    db.create_table(sh.table, range="at:timestamp,n:int").put_many(rows)
    copy = db.create_table(f"{sh.table}_copy", range="at:timestamp,n:int")

    assert sh.json(f"export T {tmp_path}/rows.jsonl.gz") == {"rows": len(rows)}
    assert sh.json(f"import {copy.name} {tmp_path}/rows.jsonl.gz")["rows"] == len(rows)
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
