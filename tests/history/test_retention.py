"""A table's length of history, through the real commands."""

from datetime import timedelta

import pytest

from shardkv import InvalidRequest
from tests.cli.running import Shell
from tests.waiting import wait_until


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


def test_history_is_set_shown_compared_and_restored(sh, db, name, tmp_path):
    create = "table create T --hash id:int --partitions 1"
    assert sh.json(create)["history"] == "10m"
    assert "keeps 1d of history" in sh.run("table alter T --history 24h").stderr
    assert sh.json("table show T")["history"] == "1d"
    sh.run(f"{create} --if-absent --history 1d")
    assert "its history is 1d, not 1h" in sh.error(f"{create} --if-absent --history 1h", exits=4)
    db.backup(tmp_path / "backup", [name])
    db.restore(tmp_path / "backup", {name: f"{name}_2"})
    assert db.table(f"{name}_2").record.history_ms == 86_400_000
    made = db.create_table(f"{name}_3", hash="id:int", partitions=1, history=timedelta(hours=2))
    assert made.record.history_ms == 7_200_000


def test_a_bad_length_is_refused(sh, db, name):
    for bad in ("0", "0s", "500ms", "366d", "never", "10", "-1h"):
        assert "from 1s to 365d" in sh.error(f"table create T --hash id:int --history={bad}")
    with pytest.raises(InvalidRequest, match="not a length of history"):
        db.create_table(name, hash="id:int", history=True)
    assert "Give one of" in sh.error("table alter T")
    assert "Give one of" in sh.error("table alter T --history 1h --replicas 1")
    sh.error("table alter T --history 1h", exits=3)


def test_a_retired_layout_is_counted_and_verified_until_its_history_has_passed(sh, db, name):
    table = db.create_table(name, hash="id:int", partitions=2)
    table.put_many({"id": id, "other": -id} for id in range(50))
    sh.run("table rekey T --hash other:int --approve")
    shown = sh.json("table show T")
    assert shown["history_bytes"] >= shown["bytes"] > 0
    assert "with 1 retired layout" in sh.run("table show T").stdout
    assert [each["name"] for each in sh.json("table list")] == [name]
    assert sh.json("status --wait-healthy")["tables"] == 1
    verified = sh.json("verify T")
    assert (verified["ok"], verified["rows"], verified["partitions"]) == (True, 50, 4)
    sh.run("table alter T --history 1s")
    wait_until(lambda: db.status().partitions == 2)
