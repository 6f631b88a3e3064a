"""The life of a local cluster, as its user drives it."""

import os
import socket
import subprocess

import pytest

from shardkv_deploy.local import LocalCluster
from shardkv_deploy.testing import destroy
from tests.cli.running import PROGRAM, Shell
from tests.waiting import wait_until


@pytest.fixture
def local(tmp_path):
    cluster = LocalCluster(tmp_path / "my cluster")
    yield cluster
    destroy(cluster)


@pytest.fixture
def port(local):
    return local.ports.claim()


@pytest.fixture
def sh(local, port):
    return Shell("t", SHARDKV_DIR=str(local.directory), SHARDKV_CLUSTER=f"127.0.0.1:{port}")


def pids(sh):
    return {process["name"]: process["pid"] for process in sh.json("local ps")}


def test_data_outlives_crashes_and_down(sh, local, port):
    assert "metadata" in sh.run(f"up --port {port}").stdout
    sh.run("table create T --hash id:int --partitions 6")
    sh.run("import T -", input="id\n" + "\n".join(map(str, range(500))))
    addresses = list(map(local.address_of, local.names()))

    before = pids(sh)
    sh.run("up")
    assert pids(sh) == before

    sh.run("local kill node2")
    wait_until(lambda: not sh.json("status")["healthy"])
    assert "short of copies" in sh.run("status").stdout
    assert "not healthy" in sh.run("status --wait-healthy --timeout 2", exits=5).stderr
    assert "node2" in sh.run("verify", exits=1).stdout
    sh.run("put T 500")
    sh.run("up")
    assert [name for name, pid in pids(sh).items() if pid != before[name]] == ["node2"]

    local.kill(*local.names())
    sh.run("up")
    assert sh.json("scan T --count") == 501
    assert sh.json("verify")["ok"]

    assert sh.json("local add")["name"] == "node4"
    sh.run("down")
    assert not any(pids(sh).values())
    assert "keeps its metadata in a local file" in sh.error("up --zookeeper 127.0.0.1:1")
    assert "has 4 nodes" in sh.error("up --nodes 3")
    sh.run("up")
    assert list(map(local.address_of, local.names()))[:4] == addresses
    assert sh.json("scan T --count") == 501


def test_a_port_in_use_leaves_nothing_running(sh, local, port):
    with socket.create_server(("127.0.0.1", port)):
        assert str(port) in sh.error(f"up --port {port} --nodes 2", exits=1)
    assert not local.exists

    assert "keeps 1 copy" in sh.run(f"up --port {port} --nodes 1").stderr
    sh.run("table create T --range id:str")
    assert "node1" in sh.error("local kill node9", exits=3)
    sh.run("down")
    with socket.create_server(("127.0.0.1", port)):
        assert "in use" in sh.error("up", exits=1)
    assert not any(pids(sh).values())


def test_pinned_ports_are_kept_and_never_given_up(sh, local, port):
    def listening():
        members = local.state.members
        return {(m.name, p) for m in members for p in run if m.identity.listens_on(p)}

    while True:
        run = range(first := local.ports.claim(), first + 7)
        if all(local.ports.claim(each) == each for each in run[1:]):
            break
    http, dynamodb, node1, node2, *peers = run
    pins = f"--http-port {http} --dynamodb-port {dynamodb} --node-port {node1}"
    assert "would both take" in sh.error(f"up --port {port} {pins} --peer-port {node2}")
    sh.run(f"up --port {port} --nodes 1 {pins} --peer-port {peers[0]}")
    assert "shardkv down" in sh.error(f"up --http-port {node2}")
    with socket.create_server(("127.0.0.1", node2)):
        assert f"port {node2}, which node2 needs" in sh.error("local add", exits=1)
    sh.run("down")
    with socket.create_server(("127.0.0.1", http)):
        assert "`shardkv up --http-port PORT`" in sh.error("up", exits=1)
    assert not any(pids(sh).values())
    sh.run("up --nodes 2")
    owners = ["router1", "router1", "node1", "node2", "router1", "node1", "node2"]
    assert listening() == set(zip(owners, run, strict=True))


def test_a_write_in_doubt_can_be_repeated_and_takes_effect_once(sh, local, port):
    sh.run(f"up --port {port}")
    sh.run("table create T --range id:str")
    sh.run("put T k n:=0")
    partition = sh.json("locate T k")
    backups = set(partition["replicas"]) - {partition["primary"]}
    for backup in backups:
        local.freeze(backup)
    advice = sh.error("update T k --add n=1 --timeout 2", exits=6)
    for backup in backups:
        local.thaw(backup)
    for _ in range(2):  # The first attempt has taken effect, unless a failover came between.
        again = sh.json(f"update T k --add n=1 {advice[advice.index('--request-id') :]}")
        assert again["row"]["n"] == 1


def test_the_demo_runs_twice_and_its_last_commands_can_be_pasted(sh, local, port, tmp_path):
    def run(command, **options):
        environment = {"PATH": os.defpath, "SHARDKV_TOKEN": "skv_of_another_cluster"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    demo = [*PROGRAM, "demo", "--dir", local.directory, "--port", str(port)]
    tour = run(demo)
    assert '"model": "Flyer"' in tour
    assert "nothing was written\n$ " in tour and '{"user": "ada", "cents": 1100}' in tour
    counts = [sh.json(f"scan {table} --count") for table in ("planes", "weather", "flights")]
    assert counts == [3322 + 1, 2226, 27004]

    sh.run("update planes N14228 --set note=mine")
    sh.run("delete planes N10156")
    ending = run(demo).partition("still running")[2]
    assert sh.json("scan planes --count") == 3322 + 1

    setup, *commands = (line for line in ending.splitlines() if line.startswith("  "))
    outputs = [run(f"{setup}; {command}", shell=True) for command in commands]
    assert '"note": "mine"' in outputs[0]
    assert not any(pids(sh).values())
