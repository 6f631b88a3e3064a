"""Compacting the only node of a cluster, under writes, and killing whatever takes part."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

import shardkv
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import admin
from tests.cli.running import Shell
from tests.client.test_request_ids import answer_lost
from tests.compaction.traps import KEPT_ROWS, STEPS, fill, trapped_cluster, waste
from tests.node.test_scrubbing import hide_rows
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with trapped_cluster(tmp_path_factory.mktemp("traps")) as (cluster, traps):
        with cluster.connect() as db:
            fill(db)
        yield cluster, traps


@pytest.fixture
def cluster(rig):
    return rig[0]


@pytest.fixture
def traps(rig):
    return rig[1]


@pytest.fixture
def db(cluster):
    with cluster.connect(timeout=60) as client:  # It waits for whatever is started again.
        yield client


@pytest.fixture
def shell(cluster):
    return Shell(SHARDKV_CLUSTER=cluster.address)


def files(cluster):
    return sorted(each.name for each in (cluster.data_dir("node1") / "data").iterdir())


@contextmanager
def writing(cluster, name):
    """Transactions across partitions, with an index. Afterwards each is there once, and whole."""
    with cluster.connect(timeout=60) as db, ThreadPoolExecutor() as pool:
        table = db.create_table(name, hash="id:int", partitions=2)
        table.create_index("by_n", on="n:int", scope="global")
        with answer_lost() as doubt:
            table.put({"id": -1})
        first = table.put({"id": -1}, request_id=(request_id := doubt.value.request_id))
        acknowledged, stop = [], threading.Event()

        def write():
            for n in count():
                with table.atomic() as batch:
                    for id in range(4):
                        batch.update(id, add={"n": 1})
                acknowledged.append(n)
                if stop.is_set():
                    return

        def wait_for_more():
            before = len(acknowledged)
            wait_until(
                lambda: len(acknowledged) > before + 2 or (writer.done() and writer.result())
            )

        table.put_many({"id": id, "n": 0} for id in range(4))
        writer = pool.submit(write)
        try:
            wait_for_more()
            yield wait_for_more
            wait_for_more()
        finally:
            stop.set()
        writer.result()
        total = len(acknowledged)
        assert [row["n"] for row in table.get_many(range(4))] == [total] * 4
        assert [row["n"] for row in table.query("by_n")] == [total] * 4
        assert sum(1 for _ in table.changes(since=first, follow=False)) == 4 + 4 * total
        assert table.put({"id": -1}, request_id=request_id) == first
        assert db.table("kept").count() == KEPT_ROWS
        assert db.verify().ok
        assert not cluster.wait_healthy().problems
        assert files(cluster) == ["data.mdb", "lock.mdb"]
        db.drop_table(name)


def test_it_gives_disk_back_under_writes_and_an_open_scan(cluster, db, shell, name):
    file = cluster.data_dir("node1") / "data/data.mdb"
    waste(db)
    page = db.table("kept").scan_page()
    with writing(cluster, name):
        done = shell.json("compact node1")
        assert done["before_bytes"] - done["after_bytes"] == done["freed_bytes"] > 5e6
        assert file.stat().st_size < done["before_bytes"] - 4e6
    assert sorted(
        row["id"] for row in [*page.rows, *db.table("kept").scan(cursor=page.cursor)]
    ) == [*range(KEPT_ROWS)]
    assert "did you mean" in shell.error("compact node2", exits=3).lower()


_ALWAYS = "follow", "sync_directory"


@pytest.mark.parametrize(
    "step", [pytest.param(s, marks=() if s in _ALWAYS else pytest.mark.soak) for s in STEPS]
)
def test_the_node_is_killed(cluster, traps, db, name, step):
    waste(db)
    with writing(cluster, name), ThreadPoolExecutor() as pool:
        traps.die_at(step)
        with traps.holding():
            compacting = pool.submit(db.compact, "node1")
            wait_until(lambda: not cluster.pid("node1") or step != "follow")
        wait_until(lambda: not cluster.pid("node1"))
        cluster.start("node1")
        with pytest.raises(shardkv.Error, match="node1 restarted"):
            compacting.result()


def test_it_outlives_its_command_and_the_router_and_is_joined(cluster, traps, db, shell, name):
    waste(db)
    with writing(cluster, name) as wait_for_writes, ThreadPoolExecutor() as pool:
        with traps.holding():
            with shell.spawn("compact node1", stderr=subprocess.PIPE) as command:
                traps.wait()
                command.send_signal(signal.SIGINT)
                assert b"the node carries on" in command.stderr.read()
            assert "node1 is compacting" in shell.run("status").stdout
            first = db.admin(admin.CompactNode("node1"))
            shares = []
            second = pool.submit(db.compact, "node1", progress=shares.append)
            wait_until(lambda: shares)
            cluster.kill("router1")
            wait_for_writes()
            cluster.start("router1")
        done = second.result()
        ended = db.admin(admin.GetCompaction("node1", first.id))
    assert (ended.before_bytes, ended.after_bytes) == (done.before_bytes, done.after_bytes)
    assert done.after_bytes < done.before_bytes
    assert shares[0] < shares[-1] == 1
    assert cluster.log_path("node1").read_text().count(f"from {done.before_bytes:,} bytes") == 1


def test_a_file_that_hides_rows_of_their_only_copy_is_kept():
    with temporary_cluster(nodes=1) as cluster, cluster.connect() as db:
        fill(db)
        db.compact("node1")  # After which the file has every row, once.
        file = cluster.data_dir("node1") / "data/data.mdb"
        hide_rows(file, b"  1000")
        inode, pid = file.stat().st_ino, cluster.pid("node1")
        for _ in ("before verify finds it", "and after"):
            with pytest.raises(shardkv.Error, match=r"damage.*`shardkv verify`"):
                db.compact("node1")
            assert not db.verify().ok
        assert (file.stat().st_ino, cluster.pid("node1")) == (inode, pid)


@pytest.mark.soak
def test_status_suggests_it_once_the_writes_have_ended(db, shell):
    waste(db, megabytes=30)
    assert not db.status().suggestions
    wait_until(lambda: db.status().suggestions)
    assert db.status().healthy
    assert "to do so: shardkv compact node1" in shell.run("status").stdout
    assert "given back" in shell.on_terminal("compact node1")
    assert not db.status().suggestions
