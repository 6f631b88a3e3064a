"""Cloning a table as it was, and swapping the clone in, through the real commands."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

import shardkv
from shardkv import InvalidRequest
from shardkv.internal.backups.loading import Restorer
from shardkv_proto.admin import GetHistory, PutHold
from tests.cli.running import Shell
from tests.waiting import wait_until


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


def contents(table):
    return {row["id"]: (dict(row), row.version, row.expires_at) for row in table.scan()}


def names(db):
    return [table.name for table in db.tables()]


def test_a_mistake_is_undone_with_indexes_versions_and_expiries(sh, db, name):
    table = db.create_table(name, hash="id:int", partitions=3, ttl="30d", history="1h", replicas=2)
    table.create_index("here", on="tag:int", scope="local")
    table.create_index("there", on="tag:int", scope="global")
    table.put_many({"id": id, "tag": id % 3} for id in range(30))
    good = table.put({"id": 7, "tag": 9}, ttl="1h")
    before, described = contents(table), sh.json("table list")
    table.delete_range(everything=True)
    wrong = table.put({"id": 7, "tag": 0})

    assert sh.json(f"table clone T {name}_before --at {good}")["version"] == good
    sh.run(f"table rename {name}_before T --swap")
    assert contents(table) == before
    assert sh.json("table list")[:1] == described
    for index in ("here", "there"):
        assert [row["id"] for row in table.query(index, prefix=9)] == [7]
    assert table.put({"id": 7}, if_version=good) > wrong
    assert db.table(f"{name}_before").count() == 1


def test_a_clone_has_the_key_and_partitioning_of_its_time(sh, db, name):
    table = db.create_table(name, range="id:int", split_at=[5])
    table.put_many({"id": id, "other": -id} for id in range(9))
    then, before = table.put({"id": 9, "other": -9}), contents(table)
    sh.run("table rekey T --hash other:int --partitions 2 --approve")
    db.table(name).delete(-3)
    old = db.clone_table(name, f"{name}_old", at=then)
    assert (old.schema, old.record.partitioning) == (table.schema, table.record.partitioning)
    assert contents(old) == before
    assert db.clone_table(name, f"{name}_new").get_many([-3, -4]) == [None, {"id": 4, "other": -4}]


def test_a_clone_of_striped_counters_has_their_totals(sh, db, name):
    table = db.create_table(name, counters="id:str", partitions=2)
    sh.run("salt T home --buckets 4 --approve")
    for _ in range(8):
        table.update("home", add={"hits": 1})
    assert list(db.clone_table(name, f"{name}_2").scan()) == [{"id": "home", "hits": 8}]


def test_what_a_clone_refuses(sh, db, name):
    db.create_table(name, hash="id:int", partitions=1)
    assert "earliest time left" in sh.error("table clone T new --at 2020-01-01T00:00:00Z", exits=9)
    assert "already exists" in sh.error("table clone T T", exits=4)
    assert "name" in sh.error("table clone T a/b")
    sh.error("table clone nobody new", exits=3)
    with pytest.raises(InvalidRequest, match="future"):
        db.clone_table(name, "new", at=datetime.now(UTC) + timedelta(days=1))
    assert names(db) == [name]


def test_a_clone_that_fails_leaves_nothing(db, name):
    db.create_table(name, hash="id:int", partitions=1).put({"id": 1})
    with pytest.raises(ZeroDivisionError):
        db.clone_table(name, f"{name}_2", progress=lambda rows: rows / 0)
    assert names(db) == [name]


@pytest.fixture
async def stuck(cluster, db, name, monkeypatch):
    """A client, and its clone that has made the table and gets no further."""
    db.create_table(name, hash="id:int", partitions=1).put({"id": 1})
    has_begun = asyncio.Event()

    async def hang(restorer, table, piece):
        has_begun.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Restorer, "_load_piece", hang)
    async with shardkv.aio.connect(cluster.address) as client:
        cloning = asyncio.ensure_future(client.clone_table(name, f"{name}_2"))
        await asyncio.wait_for(has_begun.wait(), 30)
        yield client, cloning
        cloning.cancel()
        await asyncio.wait([cloning])


async def test_a_clone_is_unfinished_and_is_dropped_if_its_client_falls_silent(sh, db, name, stuck):
    client, _ = stuck
    assert f"{name}_2 is an unfinished clone" in db.status().verdict
    assert f"{name}_2 (unfinished)" in sh.run("table list").stdout
    (hold,) = client._driver.connection().closers
    await client.admin(PutHold(replace(hold._record, lease_s=0.1)))
    wait_until(lambda: names(db) == [name])  # It blocks the loop, and so every renewal.


async def test_an_interrupted_clone_lets_go_though_its_client_closes_at_once(db, name, stuck):
    client, cloning = stuck
    (hold,) = client._driver.connection().closers
    cloning.cancel()
    await asyncio.wait([hold._keeper])  # Its release has begun.
    await client.close()
    assert db.admin(GetHistory(name)).holds == 0
    wait_until(lambda: names(db) == [name])
