import signal
from subprocess import PIPE

import pytest


def column(sh, command, name="n"):
    return [row[name] for row in sh.rows(command)]


def test_negative_keys_sort_and_bound_by_value(sh):
    sh.run("table create T --range n:int --split-at -5,1")
    for n in (10, -2, 2, 0, -10):
        sh.run(f"put T {n}")
    assert column(sh, "scan T --lt 5") == [-10, -2, 0, 2]
    assert column(sh, "scan T --gte -2 --reverse") == [10, 2, 0, -2]
    assert sh.json("scan T --explain")["partitions"] == 3
    assert sh.json("scan T --gt 1 --explain") == {"partitions": 1, "nodes": 1}


def test_a_compound_table_with_filters_and_cursors(sh, db):
    sh.run("table create T --hash user:str --sort n:int:desc")
    rows = [{"user": user, "n": n, "price": n * 10} for user in "ab" for n in range(1, 6)]
    db.table(sh.table).put_many(rows)
    assert column(sh, "scan T a --gt 3") == [5, 4]
    assert column(sh, "scan T a --gt 3 --reverse") == [4, 5]
    sh.run("verify T")  # So every copy has the rows, for the stale read.
    assert column(sh, "scan T b --where 'price>9' --where 'price < 30' --stale") == [2, 1]
    assert sh.json("scan T --where price!=10 --count") == 8
    assert "price" not in sh.rows("scan T a --fields n")[0]

    cursor = sh.run("scan T a --limit 3").stderr.split()[-1]
    assert column(sh, f"scan T a --cursor {cursor}") == [2, 1]
    assert sh.run(f"scan T a --limit 2 --cursor {cursor}").stderr == ""
    sh.error(f"scan T b --cursor {cursor}")


@pytest.fixture
def long_scan(kv, db):
    """Has printed a line, and has far more to print than a pipe holds."""
    db.table(kv.table).put_many({"id": f"{n:04}", "text": "x" * 1000} for n in range(500))
    with kv.spawn("scan T", stdout=PIPE, stderr=PIPE) as scan:
        assert b"0000" in scan.stdout.readline()
        yield scan


def test_a_closed_pipe_ends_quietly(long_scan):
    long_scan.stdout.close()
    assert (long_scan.stderr.read(), long_scan.wait()) == (b"", 0)


def test_an_interrupt_gets_one_line(long_scan):
    long_scan.send_signal(signal.SIGINT)
    assert (long_scan.communicate()[1], long_scan.wait()) == (b"error: interrupted\n", 130)


def test_a_terminal_names_the_columns_that_it_has_no_room_for(kv, db):
    db.table(kv.table).put({"id": "k", "a": "x" * 99, "b": "y" * 99, "c": 1})
    heading, row, footer = kv.on_terminal("scan T").splitlines()
    assert (heading.split(), row.split()) == (["id", "a"], ["k", "x" * 39 + "…"])
    assert footer.startswith("1 row; no room for b, c")
