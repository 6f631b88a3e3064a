"""Power cuts and full disks, on real file systems in a mount namespace of the test's own."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import shardkv
from shardkv_deploy.local import LocalCluster
from shardkv_deploy.testing import temporary_cluster
from shardkv_server.disk import retirement
from tests.compaction.test_cluster import writing
from tests.compaction.traps import KEPT_ROWS, STEPS, fill, trapped_cluster, waste
from tests.node.test_files import storage_id
from tests.waiting import wait_until


def may_mount():
    has_tools = shutil.which("unshare") and shutil.which("mkfs.ext4")
    is_root = os.geteuid() == 0 and Path("/dev/loop-control").exists()
    return has_tools and is_root and subprocess.run(["unshare", "-m", "true"]).returncode == 0


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


@contextmanager
def cluster_on(image, folder):
    run("mount", "-o", "loop,commit=300", image, folder)
    cluster = LocalCluster(folder / "cluster")
    try:
        cluster.up(port=0)
        yield cluster
    finally:
        cluster.down(kill=True)
        run("umount", folder)


def power_cut(scratch):
    """A copy of a mounted image lacks whatever had not been synced, as a disk would."""
    image, survivor, folder = scratch / "disk", scratch / "survivor", scratch / "mounted"
    folder.mkdir()
    run("truncate", "-s", "256M", image)
    run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", image)
    acknowledged = []

    def write(table, first):
        with suppress(shardkv.Error):  # The client is closed after the cut.
            for key in range(first, 1_000_000, 4):
                table.put({"id": key, "text": "x" * 500})
                acknowledged.append(key)

    with cluster_on(image, folder) as cluster, cluster.connect(timeout=60) as db:
        os.sync()  # The launcher's own file is not under test.
        table = db.create_table("t", hash="id:int")
        writers = [threading.Thread(target=write, args=(table, first)) for first in range(4)]
        for writer in writers:
            writer.start()
        wait_until(lambda: len(acknowledged) > 1_500)
        (folder / "unsynced").write_text("written")
        cluster.kill(*cluster.names())
        run("cp", "--sparse=always", image, survivor)
    for writer in writers:
        writer.join()

    with cluster_on(survivor, folder) as cluster, cluster.connect() as db:
        unsynced = folder / "unsynced"
        assert not unsynced.exists() or not unsynced.read_text(), "the cut lost nothing"
        assert set(acknowledged) <= {row["id"] for row in db.table("t").scan()}
        assert db.verify().ok


def full_disk(scratch):
    run("mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", scratch)

    def arguments(name, address):
        return ["--data", str(scratch / "node1")] if name == "node1" else []

    with temporary_cluster(arguments=arguments) as cluster, cluster.connect() as db:
        table = db.create_table("t", hash="id:int")
        assert table.put_many({"id": key, "text": "x" * 1000} for key in range(8_000)) == 8_000
        wait_until(lambda: db.status().nodes[0].state == "faulty")
        assert "the disk is full" in " ".join(problem.cause for problem in db.status().problems)
        assert all("node1" not in partition.in_sync for partition in table.partitions())

        run("mount", "-o", "remount,size=100m", scratch)
        cluster.wait_healthy()
        verification = db.verify()
        assert (verification.ok, verification.rows, verification.copies) == (True, 8_000, 36)


def copies_on_a_small_disk(scratch):
    run("mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", scratch)

    def arguments(name, address):
        return ["--data", str(scratch / "node1")] if name == "node1" else []

    with temporary_cluster(arguments=arguments) as cluster, cluster.connect() as db:

        def is_nearly_low():
            return any(n.nearly_low_disk for n in db._driver.connection().feed.map.nodes.values())

        table = db.create_table("t", hash="id:int", partitions=1)
        good = table.put({"id": 1})
        db.backup(scratch / "backup")
        table.delete(1)
        with (scratch / "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(scratch).free - (26 << 20))
        wait_until(is_nearly_low)
        with pytest.raises(shardkv.ConditionFailed, match="node1 has too little disk for the cl"):
            db.clone_table("t", "before", at=good)
        with pytest.raises(shardkv.ConditionFailed, match="node1 has too little disk for the re"):
            db.restore(scratch / "backup", {"t": "restored"})
        assert [each.name for each in db.tables()] == ["t"]

        (scratch / "filler").unlink()
        wait_until(lambda: not is_nearly_low())
        assert db.clone_table("t", "before", at=good).count() == 1
        assert db.restore(scratch / "backup", {"t": "restored"})[0].rows == 1


def compaction_on_a_small_disk(scratch):
    run("mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", scratch)

    def arguments(name, address):
        return ["--data", str(scratch / "node1")] if name == "node1" else []

    def leave(size_bytes):
        with suppress(OSError):  # The node may take the last of it first.
            (scratch / "filler").write_bytes(bytes(shutil.disk_usage(scratch).free - size_bytes))

    with trapped_cluster(scratch, arguments=arguments) as (cluster, trap), cluster.connect() as db:
        table = fill(db)
        leave(5 << 20)
        with pytest.raises(shardkv.ConditionFailed, match="node1 has no room for a copy"):
            db.compact("node1")

        for left_bytes in (5 << 20, 0):
            (scratch / "filler").unlink()
            cluster.wait_healthy()
            with ThreadPoolExecutor() as pool:
                with trap.holding():
                    compacting = pool.submit(db.compact, "node1")
                    trap.wait()
                    leave(left_bytes)
                with pytest.raises(shardkv.Error, match=r"node1 gave up .* disk is .*full"):
                    compacting.result()
            assert not (scratch / "node1/data/compacting").exists()

        (scratch / "filler").unlink()
        cluster.wait_healthy()
        done = db.compact("node1")
        assert done.after_bytes < done.before_bytes
        assert table.count() == KEPT_ROWS
        assert db.verify().ok


def compaction_on_a_shared_disk(scratch):
    """The copy fits, but would leave the other node low, and so cost the table its history."""
    run("mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", scratch)

    def arguments(name, address):
        return ["--data", str(scratch / name)] if name.startswith("node") else []

    with temporary_cluster(nodes=2, arguments=arguments) as cluster, cluster.connect() as db:
        table = db.create_table("t", hash="id:int", partitions=1)
        table.put_many({"id": n, "text": "x" * 100_000} for n in range(100))
        db.compact("node1")
        with (scratch / "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(scratch).free - (45 << 20))
        with pytest.raises(shardkv.ConditionFailed, match=r"no room .* other nodes on that disk"):
            db.compact("node1")


def power_cuts_in_compactions(scratch):
    image, folder = scratch / "disk", scratch / "mounted"
    folder.mkdir()
    run("truncate", "-s", "256M", image)
    run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", image)
    run("mount", "-o", "loop,commit=300", image, folder)

    def arguments(name, address):
        return ["--data", str(folder / name)] if name == "node1" else []

    with (
        trapped_cluster(scratch, arguments=arguments) as (cluster, traps),
        cluster.connect(timeout=60) as db,
        ThreadPoolExecutor() as pool,
    ):
        cluster.data_dir("node1").symlink_to(folder / "node1")
        fill(db)
        for step in STEPS[STEPS.index("check") :]:
            waste(db)
            with writing(cluster, step):
                traps.die_at(step)
                compacting = pool.submit(db.compact, "node1")
                wait_until(lambda: not cluster.pid("node1"))
                run("cp", "--sparse=always", image, scratch / step)
                run("umount", folder)
                image.unlink()
                run("mount", "-o", "loop,commit=300", image := scratch / step, folder)
                cluster.start("node1")
                assert "node1 restarted" in str(compacting.exception())


def mount_points(scratch):
    """A disk for the data file, and for the log a bind mount, which looks like any folder."""
    path = scratch / "node1"
    for folder in (path / "data", path / "log", scratch / "bound"):
        folder.mkdir(parents=True)
    run("mount", "-t", "tmpfs", "tmpfs", path / "data")
    run("mount", "--bind", scratch / "bound", path / "log")
    id = storage_id(path)
    (path / "data/data.mdb").write_bytes(b"beyond use")
    assert storage_id(path) == id
    assert (path / "damaged-1/data/data.mdb").read_bytes() == b"beyond use"
    retirement.erase(path, "farewell")
    assert not list(path.glob("*/*"))


@pytest.mark.skipif(not may_mount(), reason="mounting a file system needs root on Linux")
@pytest.mark.parametrize(
    "scenario",
    [
        power_cut,
        full_disk,
        copies_on_a_small_disk,
        compaction_on_a_small_disk,
        compaction_on_a_shared_disk,
        pytest.param(power_cuts_in_compactions, marks=pytest.mark.soak),
        mount_points,
    ],
)
def test_no_acknowledged_write_is_lost(scenario, tmp_path):
    run("unshare", "--mount", sys.executable, "-m", __name__, scenario.__name__, tmp_path)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
