from itertools import count

import pytest

from tests.cli.running import Shell
from tests.waiting import wait_until


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


def seen(sh, work, kind):
    def look():
        work()
        return [spot for spot in sh.json("hot T") if spot["kind"] == kind]

    return wait_until(look)[0]


def test_a_row_that_is_read_too_often_and_its_command(sh, db, name):
    table, key = db.create_table(name, hash="id:str"), "-it's hot"
    table.put({"id": key})
    assert sh.json("hot T") == []
    assert "No hot spots" in sh.run("hot T").stdout

    def read():
        for _ in range(50):
            table.get(key)

    spot = seen(sh, read, "read row")
    assert (spot["table"], spot["key"], spot["share"]) == (name, [key], 1)
    assert db.verify(name).ok  # So every copy has the row, for the command's stale read.
    assert sh.rows(spot["command"].removeprefix("shardkv ")) == [{"id": key}]
    wait_until(lambda: read() or spot["command"] in sh.run("hot T").stdout)  # Heat fades.


def test_stale_reads_count_on_every_copy_and_are_no_hot_spot(sh, db, name):
    table = db.create_table(name, hash="id:int")

    def even_load():
        for _ in range(100):
            table.get(7, stale=True)
        plan = db.cancel_plan(db.plan_rekey(name, range="id:int").id)
        loads = [node.before.load for node in plan.forecast.nodes]
        return min(loads) == max(loads) and min(loads)

    wait_until(even_load)
    assert sh.json("hot T") == []


def test_a_row_that_is_added_to(sh, db, name):
    table = db.create_table(name, hash="id:str")

    def add():
        for _ in range(20):
            table.update("page", add={"views": 1}, upsert=True)

    assert "--counters id:str" in seen(sh, add, "written row")["advice"]


def test_a_rising_key(sh, db, name):
    table, numbers = db.create_table(name, range="n:int", split_at=[(-9,), (-5,)]), count()

    def append():
        for _ in range(10):
            table.put_many({"n": next(numbers)} for _ in range(20))

    assert seen(sh, append, "rising key")["command"].endswith("--hash n:int")


def test_a_hash_key_with_too_much_traffic_and_data(sh, db, name):
    table = db.create_table(name, hash="tenant:str", sort="n:int")
    rows = [
        {"tenant": "big" if n % 2 else f"t{n}", "n": n, "text": "x" * 1000} for n in range(2000)
    ]

    def look():
        table.put_many(rows)
        spots = [spot for spot in sh.json("hot T") if spot["kind"] == "hash key"]
        return len(spots) > 1 and spots

    spots = wait_until(look)
    assert {(spot["of"], *spot["key"]) for spot in spots} == {("bytes", "big"), ("writes", "big")}
    assert next(s for s in spots if s["of"] == "bytes")["share"] == pytest.approx(0.5, abs=0.02)


def test_an_unknown_table(sh):
    assert "no table" in sh.error("hot T", exits=3)
