import time
from contextlib import suppress

import pytest

from shardkv import InvalidRequest, OutcomeUnknown
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import request_id
from tests.reshaping.plans import begin_slowly, carry_out, finish, kill_and_restart, meanwhile


@pytest.fixture
def views(sh, db, name):
    sh.run("table create T --counters id:str")
    return db.table(name)


def test_a_counter_table_takes_only_adds_and_deletes(sh, views):
    assert sh.json("table show T")["counters"]
    assert views.update("a", add={"n": 2}) == {"id": "a", "n": 2}
    for refused in [
        lambda: views.put({"id": "a", "n": 1}),
        lambda: views.update("a", set={"n": 1}),
        lambda: views.update("a", add={"n": 1}, if_version=1),
        lambda: views.update("a", add={"n": 1}, ttl="1h"),
        lambda: views.delete("a", if_version=1),
        lambda: views.delete_range(where=[("n", "=", 2)]),
        lambda: views.create_index("by_n", on="n:int", scope="local"),
    ]:
        with pytest.raises(InvalidRequest, match="counter"):
            refused()
    assert "counter table" in sh.error("table rekey T --range id:str")
    assert views.get("a") == {"id": "a", "n": 2}


def test_stripes_are_summed_by_every_read(sh, db, views, tmp_path):
    for key in "abc":
        views.update(key, add={"n": 10})
    order = [row["id"] for row in views.scan()]
    carry_out(sh, "salt T b --buckets 8")
    for _ in range(100):
        assert views.update("b", add={"n": 1, "half": 0.5}) == {"id": "b"}
    total = {"id": "b", "n": 110, "half": 50.0}
    assert sum(partition.rows for partition in views.partitions()) == 2 + 8
    assert views.get_many(["b", "x", "a"]) == [total, None, {"id": "a", "n": 10}]
    assert [row["id"] for row in views.scan(reverse=True)] == order[::-1]
    assert list(views.scan(where=[("n", ">", 100)], fields=["n"])) == [{"n": 110}]
    assert (views.count(), views.count(where=[("n", "<", 100)])) == (3, 2)

    assert sh.json("table show T")["rows"] == db.verify(views.name).rows == 3

    assert db.backup(tmp_path / "saved", [views.name]).tables[0].rows == 3
    assert db.restore(tmp_path / "saved", {views.name: "restored"})[0].rows == 3
    restored = db.table("restored")
    assert restored.get("b") == total
    restored.delete("b")
    assert (restored.get("b"), restored.count()) == (None, 2)

    exported = sh.run("export T").stdout
    views.update("b", add={"n": 5, "later": 1})
    sh.run("import T -", input=exported)
    assert sh.run("export T").stdout == exported

    carry_out(sh, "salt T b --buckets 1")
    assert sum(partition.rows for partition in views.partitions()) == 3
    assert views.update("b", add={"n": 1}) == total | {"n": 111}


def test_an_add_that_is_resent_after_a_switch_counts_once(sh, views):
    lost, applied = (
        f"{request_id(int(time.time() * 1000), bytes([n]) * 8).hex()}-0" for n in (1, 2)
    )
    views.update("a", add={"n": 1}, request_id=applied)
    carry_out(sh, "salt T a --buckets 8")
    for name in (applied, lost, applied, lost):
        views.update("a", add={"n": 1}, request_id=name)
    assert views.get("a")["n"] == 2


def test_the_total_is_exact_through_kills_and_switches(sh, cluster, views):
    added, totals = [], []
    for number in range(300):
        views.update(f"page{number}", add={"a rather long name for a counter": 1})

    def add(number):
        name = None
        while True:
            try:
                views.update("hot", add={"n": 1}, request_id=name)
                return added.append(number)
            except OutcomeUnknown as doubt:
                name = doubt.request_id

    def read(number):
        least = len(added)
        totals.append((views.get("hot") or {"n": 0})["n"])
        assert least <= totals[-1] <= len(added) + 2

    with meanwhile(add, add, read):
        carry_out(sh, "salt T hot --buckets 8")
        id = begin_slowly(sh, "salt T hot --buckets 3")
        kill_and_restart(cluster, "node1")
        finish(sh, id)
    assert totals == sorted(totals)
    assert views.get("hot")["n"] == len(added)


def test_no_total_outgrows_a_row(sh, views):
    share = INT_MAX // 2
    views.update("a", add={"n": share + 1})
    assert "fewer buckets" in carry_out(sh, "salt T a --buckets 2", exits=1)["outcome"]
    views.delete("a")
    carry_out(sh, "salt T a --buckets 2")

    for sign in (1, -1):
        accepted = 0
        for _ in range(8):
            with suppress(InvalidRequest):
                views.update("a", add={str(sign): sign * share})
                accepted += 1
        assert accepted in (1, 2)
        assert views.get("a")[str(sign)] == sign * share * accepted
    with pytest.raises(InvalidRequest, match=r"holds at most ±5e\+307 in 'f'"):
        views.update("a", add={"f": 1e308})  # In each of two stripes, the total would be infinite.
    with pytest.raises(InvalidRequest, match=r"counter \(a\) holds at most 524,288 bytes"):
        views.update("a", add={"x" * 600_000: 1})
    before = views.get("a")
    assert "fewer buckets" in sh.error("import T -", input=f"id,n\na,{share + 1}\n")
    assert sh.rows("export T") == [before]
