"""An operator at the command line of real clusters, with applications at work meanwhile."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.encoding.indexes import entries_name
from tests.cli.running import Shell
from tests.waiting import wait_until

ROWS = 600
HOLD_DELETIONS = """
import os
from shardkv_server.core.storage.deletions import RangeDeletions
step = RangeDeletions.step
RangeDeletions.step = lambda *args: 0 if os.path.exists({flag!r}) else step(*args)
"""


def shell(cluster):
    return Shell(SHARDKV_CLUSTER=cluster.address)


def fill(db, name, **options):
    table = db.create_table(name, **options)
    table.put_many({"id": id, "n": 0, "pad": "x" * 200} for id in range(ROWS))
    return table


def ids(rows):
    return [row["id"] for row in rows]


def placement(sh, name):
    return {p["id"]: set(p["replicas"]) for p in sh.json(f"partitions {name}")}


def run(sh, plan):
    done = sh.json(f"rebalance approve {plan['id']} --wait")
    assert {move["state"] for move in done["moves"]} == {"done"}
    return done


@contextmanager
def traffic(cluster, name):
    """On each route: no error, each add counted once, and each key once in every scan."""
    stop, at_work = threading.Event(), set()

    def work(number, route):
        with cluster.connect(route=route) as db:
            table = db.table(name)
            keys = range(number, ROWS, 30)
            expected = {key: table.get(key)["n"] for key in keys}
            for turn in count():
                key = keys[turn % len(keys)]
                expected[key] += 1
                assert table.update(key, add={"n": 1})["n"] == expected[key]
                if turn % 10 == 0:
                    assert sorted(ids(table.scan(fields=["id"]))) == list(range(ROWS))
                at_work.add(route)
                if stop.wait(0.01):
                    return

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, *each) for each in enumerate(["direct", "router", "any"])]
        try:
            wait_until(lambda: len(at_work) == len(workers) or any(w.done() for w in workers))
            yield
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def test_a_cursor_and_its_old_client_outlive_a_split_and_a_merge(cluster, db, name):
    sh, table = shell(cluster), db.create_table(name, range="id:int")
    table.put_many({"id": id} for id in range(1, 101))
    page = table.scan_page(limit=10)
    left, _ = sh.json(f"partition split {name} 50")["partitions"]
    assert [p["start"] for p in sh.json(f"partitions {name}")] == [None, [50]]
    assert ids(table.scan(cursor=page.cursor)) == list(range(11, 101))
    page = table.scan_page(limit=60)
    sh.run(f"partition merge {name} {left}")
    assert len(placement(sh, name)) == 1
    assert ids(table.scan(cursor=page.cursor)) == list(range(61, 101))


def test_bad_requests_are_refused_by_kind(cluster, db, name):
    sh = shell(cluster)
    db.create_table(name, hash="id:int", partitions=6)
    assert "no plan 999999" in sh.error("rebalance approve 999999", exits=3)
    assert "no node 'nobody'" in sh.error("rebalance plan --drain nobody", exits=3)
    assert "needs 3 nodes" in sh.error("rebalance plan --drain node1")
    assert "needs 4 nodes" in sh.error(f"table alter {name} --replicas 4")
    assert "fixed number" in sh.error(f"partition split {name} 5")
    assert "is not a rate" in sh.error("rebalance throttle 1 fast")


def test_growing_and_shrinking_a_cluster(tmp_path, monkeypatch):
    hold = tmp_path / "hold"
    (tmp_path / "sitecustomize.py").write_text(HOLD_DELETIONS.format(flag=str(hold)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with temporary_cluster() as cluster, cluster.connect() as db:
        sh, table = shell(cluster), fill(db, "t", hash="id:int", partitions=12)
        fill(db, "p", hash="id:int", partitions_per_node=2)
        ranged = fill(db, "r", range="id:int", partitions_per_node=1, split_at=[200, 400])
        ranged.create_index("by_pad", on="pad:str", scope="global")
        early = sh.json("rebalance plan")
        assert early["moves"] == []

        cluster.add()
        assert "node4 has joined" in sh.error(f"rebalance approve {early['id']}", exits=4)
        wait_until(lambda: "awaits approval: node4 has joined" in sh.run("status").stdout)

        # A change of load makes no plan stale, and exactly the listed moves run.
        plan, expected = sh.json("rebalance plan"), placement(sh, "t")
        table.get_many([0] * 2_000)
        for move in plan["moves"]:
            if move["table"] == "t":
                expected[move["partition"]] ^= {move["from"], move["to"]}
        hold.touch()
        with traffic(cluster, "t"), traffic(cluster, "p"), traffic(cluster, "r"):
            assert run(sh, plan)["approved_by"]
            assert placement(sh, "t") == expected
            assert (len(placement(sh, "p")), len(placement(sh, "r"))) == (8, 4)

            # The old owners still have their rows, and no scan sees them.
            for stale in (False, True):
                assert sorted(ids(table.scan(stale=stale))) == list(range(ROWS))
            hold.unlink()

            index = entries_name("r", "by_pad")
            drained = db.table(index).partitions()[0].primary
            done = run(sh, sh.json(f"rebalance plan --drain {drained}"))
            assert index in {move["table"] for move in done["moves"]}
        assert (len(placement(sh, "p")), len(placement(sh, "r"))) == (6, 3)
        assert ids(ranged.query("by_pad", prefix="x" * 200)) == list(range(ROWS))
        assert ranged.verify_index("by_pad").ok
        assert {node.name for node in db.status().nodes} == set(cluster.names("node")) - {drained}
        assert sh.json("verify")["ok"]
        assert sh.json("rebalance plan")["moves"] == []
        cluster.down()
        assert len(cluster.up().nodes) == 3


@pytest.fixture(scope="module")
def own():
    def arguments(name, address):
        return ["--merge-after", "1", "--split-load", "100000"] if name == "router1" else []

    with temporary_cluster(arguments=arguments) as cluster:
        yield cluster


def test_a_dynamic_table_splits_as_it_grows_and_merges_as_it_shrinks(own):
    with own.connect() as db:
        table = fill(db, "dynamic", range="id:int", split_size=30_000, split_at=[(100,)])
        with traffic(own, "dynamic"):
            wait_until(lambda: all((p.bytes or 1e9) <= 30_000 for p in table.partitions()))
        assert 5 <= len(table.partitions()) <= 10
        assert len({p.primary for p in table.partitions()}) == 3
        table.put_many({"id": id} for id in range(ROWS))
        for id in range(300):
            table.delete(id)
        wait_until(lambda: len(table.partitions()) == 2)
        assert ids(table.scan()) == list(range(300, ROWS))
        assert db.verify("dynamic").ok
        db.drop_table("dynamic")


def test_copies_are_altered_and_partitions_that_lie_apart_are_merged(own):
    sh = shell(own)
    with own.connect() as db:
        table = fill(db, "altered", range="id:int", replicas=1, split_at=[(300,)])
        with traffic(own, "altered"):
            refusal = sh.error(f"partition merge altered {table.partitions()[0].id}", exits=4)
            run(sh, {"id": refusal.split()[-1]})
            for copies in (3, 2):
                run(sh, sh.json(f"table alter altered --replicas {copies}"))
                assert [len(p.in_sync) for p in table.partitions()] == [copies]
                assert sh.json("table show altered")["replicas"] == copies
        db.drop_table("altered")


def test_a_wiped_node_is_refilled_and_a_dead_one_drained():
    with temporary_cluster() as own, own.connect() as db:
        sh = shell(own)
        table = fill(db, "t", hash="id:int", partitions=6)
        own.kill("node3")
        shutil.rmtree(own.data_dir("node3"))
        own.start("node3")
        wait_until(lambda: any(plan.replaces == ["node3"] for plan in db.status().plans))
        status = db.status()
        assert f"rebalance approve {status.plans[0].id}" in status.problems[0].advice
        run(sh, {"id": status.plans[0].id})
        own.wait_healthy()

        own.kill("node1")
        own.add()
        run(sh, sh.json("rebalance plan --drain node1"))
        own.wait_healthy()
        assert db.verify().ok
        assert sorted(ids(table.scan())) == list(range(ROWS))
