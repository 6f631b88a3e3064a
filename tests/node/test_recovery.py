"""Real nodes that return late, damaged or empty."""

import mmap
import re
import shutil
import threading
from contextlib import contextmanager

import lmdb
import pytest

from benchmarks.growth.gauges import log_bytes
from shardkv_deploy.testing import temporary_cluster
from shardkv_server.core.storage import sections, wal
from tests.cli.running import Shell
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def cluster():
    with temporary_cluster() as own:
        yield own


def fill(table, count, text="x"):
    table.put_many({"id": n, "text": f"{text}{n:06}"} for n in range(count))


def holds(table, count, text="x"):
    return {row["id"]: row["text"] for row in table.scan()} == {
        n: f"{text}{n:06}" for n in range(count)
    }


def used_bytes(db):
    return [node.used_bytes for node in db.status().nodes]


@contextmanager
def stopped_with_rows_on_disk(cluster, db, table, name):
    """Fill the table and stop a node. Gives its data file, and then starts it again."""
    before = used_bytes(db)
    fill(table, 500, text="x" * 1000)
    wait_until(lambda: all(b > a + 500_000 for a, b in zip(before, used_bytes(db), strict=True)))
    cluster.stop(name)
    yield cluster.data_dir(name) / "data"
    cluster.start(name)


@contextmanager
def writing_meanwhile(table):
    done, written = threading.Event(), []

    def write():
        while not done.is_set():
            written.append(table.update(len(written) % 50, add={"n": 1}))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        wait_until(lambda: written)
        yield
        assert writer.is_alive()
    finally:
        done.set()
        writer.join()


def test_verify_passes_under_live_writes(db, name):
    table = db.create_table(name, hash="id:int")
    fill(table, 5_000)
    with writing_meanwhile(table):
        for _ in range(3):
            verification = db.verify(name)
            assert (verification.ok, verification.rows, verification.copies) == (True, 5_000, 36)


def test_a_node_too_far_behind_for_the_log_is_copied_afresh(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=6)
    fill(table, 300)
    cluster.kill("node2")
    table.delete(299)
    retained = wal.SEGMENT_BYTES * (wal.SEGMENTS_MAX + 1)
    for _ in range(retained // (200 * 100_000) + 1):
        fill(table, 200, text="y" * 100_000)
    fill(table, 299)
    with writing_meanwhile(table):
        cluster.start("node2")
        cluster.wait_healthy()
    assert "copying partition" in cluster.log_path("node2").read_text()
    assert db.verify(name).ok
    assert holds(table, 299)
    # The log is bounded, although more than it retains has been through it.
    assert log_bytes(cluster.data_dir("node1") / "log") < 1.5 * retained


def test_a_damaged_row_is_never_returned_and_its_copy_is_made_again(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=3)
    with stopped_with_rows_on_disk(cluster, db, table, "node1") as data:
        path = data / "data.mdb"
        path.write_bytes(path.read_bytes().replace(b"xxx000", b"bad000"))
    cluster.wait_healthy()
    for _ in range(10):
        assert not [row for row in table.scan(stale=True) if "bad" in row["text"]]
    wait_until(lambda: db.verify(name).ok)
    assert "fails its checksum" in cluster.log_path("node1").read_text()
    assert holds(table, 500, text="x" * 1000)


def test_a_missing_row_is_noticed_at_the_start_and_copied_again(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=1)
    follower = table.partitions()[0].replicas[1]
    with (
        stopped_with_rows_on_disk(cluster, db, table, follower) as data,
        lmdb.open(str(data), map_size=1 << 40) as environment,
        environment.begin(write=True) as writing,
    ):
        assert writing.delete(sections.ROWS.of(table.record.layout) + table.schema.position([7]))
    cluster.wait_healthy()
    assert "do not add up to their running sum" in cluster.log_path(follower).read_text()
    verification = db.verify(name)
    assert (verification.ok, verification.rows, verification.copies) == (True, 500, 3)
    assert f"{follower} has found old or damaged data" in db.status().verdict


def test_a_damaged_log_takes_the_nodes_copies_out_until_they_are_made_again(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=3)
    fill(table, 100, text="in the log ")
    cluster.kill("node3")
    for path in (cluster.data_dir("node3") / "log").glob("*.batches"):
        path.write_bytes(path.read_bytes().replace(b"in the log", b"in the fog"))
    cluster.start("node3")
    cluster.wait_healthy()
    assert "log is damaged or missing" in cluster.log_path("node3").read_text()
    assert db.verify(name).ok
    assert holds(table, 100, text="in the log ")


def test_a_node_whose_own_records_are_damaged_starts_over_by_itself(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=3)
    with stopped_with_rows_on_disk(cluster, db, table, "node2") as data:
        path = data / "data.mdb"
        path.write_bytes(path.read_bytes().replace(b"peer_address", b"peer_addrest"))
    wait_until(lambda: "is set aside in" in cluster.log_path("node2").read_text())
    cluster.wait_healthy()
    assert cluster.pid("node2")
    assert not db.status().plans
    assert b"peer_addrest" in (data.parent / "damaged-1/data/data.mdb").read_bytes()
    assert f"delete {data.parent}/damaged-1 (" in str(db.status().problems)
    shutil.rmtree(data.parent / "damaged-1")
    assert "damaged-1" not in str(db.status().problems)
    verification = db.verify(name)
    assert (verification.ok, verification.rows, verification.copies) == (True, 500, 9)


def test_dropping_a_table_frees_its_space(db, name):
    before = used_bytes(db)
    fill(db.create_table(name, hash="id:int"), 3_000, text="x" * 3_000)
    wait_until(lambda: all(b > a + 9e6 for a, b in zip(before, used_bytes(db), strict=True)))
    db.drop_table(name)
    wait_until(lambda: all(b < a + 1e6 for a, b in zip(before, used_bytes(db), strict=True)))


def test_a_node_that_returns_empty_is_not_trusted_with_what_it_had():
    with temporary_cluster() as cluster, cluster.connect() as db:
        table = db.create_table("t", hash="id:int", partitions=6)
        fill(table, 200)
        cluster.kill("node1")
        shutil.rmtree(cluster.data_dir("node1"))
        cluster.start("node1")
        wait_until(lambda: ("node1", "up") in [(n.name, n.state) for n in db.status().nodes])
        assert all(sorted(p.in_sync) == ["node2", "node3"] for p in table.partitions())
        assert not db.status().healthy
        assert holds(table, 200)


def test_nodes_refuse_an_empty_cluster_and_delete_nothing():
    with temporary_cluster() as cluster:
        with cluster.connect() as db:
            fill(db.create_table("t", hash="id:int"), 200)
        cluster.down()
        metadata = cluster.data_dir("router1")
        saved = metadata.rename(metadata.with_name("saved"))
        cluster.start(*cluster.names())
        for node in cluster.names("node"):
            wait_until(lambda node=node: "belongs to cluster" in cluster.log_path(node).read_text())
        cluster.down()
        shutil.rmtree(metadata)
        saved.rename(metadata)
        cluster.up()
        with cluster.connect() as db:
            assert holds(db.table("t"), 200)


def test_a_tables_only_copy_is_recovered_from_a_file_that_was_set_aside():
    with temporary_cluster(nodes=1) as cluster, cluster.connect() as db:
        sound, harmed = (db.create_table(name, range="id:int") for name in ("sound", "harmed"))
        fill(sound, 100)
        with stopped_with_rows_on_disk(cluster, db, harmed, "node1") as data:
            content = bytearray((data / "data.mdb").read_bytes())
            for found in list(re.finditer(b"x000250", content)):
                page = found.start() // mmap.PAGESIZE * mmap.PAGESIZE
                content[page : page + mmap.PAGESIZE] = bytes(mmap.PAGESIZE)
            content[20] ^= 2  # LMDB's version, since the page alone would take two crashes.
            (data / "data.mdb").write_bytes(content)
        shell, step = Shell(SHARDKV_CLUSTER=cluster.address), f"rename {data.parent}/damaged-1 ("
        wait_until(lambda: any(p.unavailable and step in p.advice for p in db.status().problems))
        assert "set aside damaged-1 (the data file is beyond use" in str(db.status().problems)
        assert step in shell.run(f"recover partition {sound.partitions()[0].id}").stderr
        cluster.stop("node1")
        (data.parent / "damaged-1").rename(data.parent / "put-back")
        cluster.start("node1")
        wait_until(lambda: db.status().nodes[0].state == "up")
        for table in (sound, harmed):
            trusted = shell.run(f"recover partition {table.partitions()[0].id} --trust node1 --yes")
            assert "put back" not in trusted.stderr
        cluster.wait_healthy()
        assert holds(sound, 100)
        lost = set(range(500)) - {row["id"] for row in harmed.scan()}
        assert 250 in lost
        assert len(lost) <= mmap.PAGESIZE // 1000
        assert db.verify().ok
