import math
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
    assert exported.stdout == "id,zip,n,m\n1,007,,1\n2,'=x,5,?\n"
    assert "CSV keeps neither" in exported.stderr


def test_numbers_in_another_spelling_stay_text_and_the_user_is_told(kv):
    imported = kv.run("import T -", input='id,price,day\n1,"1,200",2024-05-31\n')
    assert "'price' stays text: line 2 has '1,200'" in imported.stderr
    assert "'day' stays text" not in imported.stderr


def test_a_bad_last_row_means_that_nothing_is_written(kv):
    rows = "id,v\n" + "".join(f"{n},x\n" for n in range(5000)) + "7,y\n"
    assert "line 5002: the key (7) is on line 9 too" in kv.error("import T -", input=rows)
    assert "the table's type" in kv.error("import T - --type id:int", input=rows)
    assert "No such file" in kv.error("import T absent.csv")
    assert kv.json("scan T --count") == 0
