"""A drained node erases its directory. One that was retired otherwise leaves it whole."""

import shutil
import subprocess
from contextlib import suppress
from itertools import count

import pytest

from shardkv_deploy.testing import temporary_cluster
from shardkv_server.disk import retirement
from shardkv_server.disk.retirement import MARKER, Retired
from tests.cli.running import PROGRAM, Shell
from tests.node.test_damaged_files import Crash, crashing_at
from tests.node.test_files import storage_id
from tests.waiting import wait_until

TEXT = "a row's own text"


def names_in(path):
    return sorted(each.name for each in path.iterdir())


def has_text(path):
    return any(TEXT.encode() in each.read_bytes() for each in path.rglob("*") if each.is_file())


def test_erasing_outlives_a_crash_at_any_step_and_spares_what_is_not_the_nodes(tmp_path):
    for step in count():
        id = storage_id(path := tmp_path / str(step))
        shutil.copytree(path / "data", path / "damaged-1/data")
        (path / "notes").touch()
        with pytest.MonkeyPatch.context() as patched, suppress(Crash):
            crashing_at(step, patched)
            retirement.erase(path, "farewell")
            break
        try:
            assert storage_id(path) == id
            assert (path / "damaged-1/data/data.mdb").exists()
        except Retired as retired:
            assert (str(retired), names_in(path)) == ("farewell", ["notes", MARKER])
    assert step > 10


def test_nothing_that_is_put_into_a_retired_directory_is_erased(tmp_path):
    retirement.erase(tmp_path, "farewell")
    (tmp_path / "data").mkdir()
    with pytest.raises(Retired):
        storage_id(tmp_path)
    assert names_in(tmp_path) == ["data", MARKER]


@pytest.fixture
def own():
    with temporary_cluster(nodes=3) as cluster:
        with cluster.connect() as db:
            table = db.create_table("t", hash="id:int", partitions=3, replicas=2)
            table.put_many({"id": n, "text": TEXT} for n in range(100))
        yield cluster


def run_node(cluster, name, path):
    """To its end, which must be no failure. Returns its last line."""
    options = ["--name", name, "--data", path, "--routers", cluster.address]
    command = [*PROGRAM, "node", "--listen", str(cluster.ports.claim()), *options]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
    return ended.stderr.splitlines()[-1]


def approve(shell, command):
    shell.run(f"rebalance approve {shell.json(command)['id']} --wait")


def test_a_directory_whose_name_was_taken_is_left_whole(own, tmp_path):
    own.stop("node1")
    old = shutil.move(own.data_dir("node1"), tmp_path / "old")
    own.start("node1")
    with own.connect() as db:
        wait_until(lambda: any(plan.replaces == ["node1"] for plan in db.status().plans))
    approve(Shell(SHARDKV_CLUSTER=own.address), "rebalance plan")
    assert "nothing was erased" in run_node(own, "node1", old)
    (old / "data/data.mdb").write_bytes(b"beyond use")  # A fresh file holds no copies either.
    assert "nothing was erased" in run_node(own, "node1", old)
    assert "nothing was erased" in run_node(own, "node1", old)
    assert has_text(old / "damaged-1")


def test_a_drained_node_leaves_only_a_marker_and_stays_stopped(own):
    shell = Shell(SHARDKV_CLUSTER=own.address, SHARDKV_DIR=str(own.directory))
    path = own.data_dir("node2")
    shutil.copytree(path / "log", path / "damaged-1/log")
    assert has_text(path / "damaged-1")
    approve(shell, "rebalance plan --drain node2")
    wait_until(lambda: not own.pid("node2"))
    assert (names_in(path), has_text(path)) == ([MARKER], False)
    farewell = own.log_path("node2").read_text().splitlines()[-1]
    assert farewell.startswith("node node2 was drained")
    assert run_node(own, "node2", path) == farewell
    assert names_in(path) == [MARKER]

    assert "has been retired" in shell.run("local start node2").stdout
    assert "1 router, 2 nodes" in shell.run("up").stdout
    states = {process["name"]: process["state"] for process in shell.json("local ps")}
    assert (states["node2"], states["node3"]) == ("retired", "running")


def test_a_node_that_was_drained_while_it_was_down_erases_its_rows_when_it_returns(own):
    own.add()
    own.wait_healthy()
    own.kill("node3")
    path = own.data_dir("node3")
    assert has_text(path)
    approve(Shell(SHARDKV_CLUSTER=own.address), "rebalance plan --drain node3")
    assert run_node(own, "node3", path).startswith("node node3 was drained")
    assert names_in(path) == [MARKER]
