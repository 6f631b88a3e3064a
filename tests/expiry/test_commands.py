from datetime import UTC, datetime, timedelta

import pytest

from tests.cli.running import Shell


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


def days_left(described):
    left = datetime.fromisoformat(described["expires_at"]) - datetime.now(UTC)
    return round(left / timedelta(days=1))


def test_tables_and_writes_take_a_ttl(sh):
    assert "not a time to live" in sh.error("table create T --range id:int --ttl 30")
    sh.run("table create T --range id:int --ttl 30d")
    assert sh.json("table show T")["ttl"] == "30d"
    sh.run("put T 1 a=b")
    sh.run("put T 2 a=b --ttl never")
    sh.run("import T - --format csv --ttl 1w", input="id,a\n3,b\n")
    assert "not a time to live" in sh.error("import T - --format csv --ttl 0s", input="id\n4\n")
    assert days_left(sh.json("get T 1 --with-version")) == 30
    assert "expires_at" not in sh.json("get T 2 --with-version")
    assert days_left(sh.json("get T 3 --with-version")) == 7
    assert days_left(sh.json("update T 2 --ttl 48h")) == 2


def test_delete_range_counts_and_asks_first(sh):
    sh.run("table create T --range id:int")
    sh.run("import T - --format csv", input="id\n-2\n-1\n1\n2\n3\n")
    assert "--yes to delete 2 rows" in sh.error("delete-range T --lt 0", input="y\n")
    assert "--all" in sh.error("delete-range T --yes")
    assert "Delete 2 rows from table" in sh.on_terminal("delete-range T --lt 0", b"\n")
    assert sh.json("scan T --count") == 5
    assert "deleted 2 rows" in sh.on_terminal("delete-range T --lt 0", b"y\n")
    assert sh.json("delete-range T --where 'id>2' --yes") == {"deleted": 1}
    assert sh.json("delete-range T --all --yes") == {"deleted": 2}
