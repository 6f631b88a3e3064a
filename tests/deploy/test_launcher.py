import signal
import subprocess
import sys

import psutil
import pytest

from shardkv_deploy.local import LocalCluster
from shardkv_deploy.processes import PortClaims, ProcessId, end
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.errors import InvalidRequest, UnknownFormat
from tests.waiting import wait_until


def test_a_reused_pid_is_never_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystander:
        identity = ProcessId.of(bystander.pid)
        end([ProcessId(identity.pid, identity.started - 1)], signal.SIGKILL)
        assert identity.find()
        assert bystander.communicate(b"alive")[0] == b"alive"


def test_no_port_is_handed_out_twice():
    first, second = PortClaims(), PortClaims()
    ports = [source.claim() for source in (first, second) * 100]
    first.release()
    second.release()
    assert len(set(ports)) == len(ports)


def test_an_unknown_format_is_refused(tmp_path):
    (tmp_path / "cluster.json").write_text('{"format": 99}')
    with pytest.raises(UnknownFormat, match="99"):
        LocalCluster(tmp_path).down()


def test_a_new_cluster_does_not_move_into_the_metadata_of_another(zookeeper):
    hosts = f"{zookeeper.hosts}/taken"
    with temporary_cluster(nodes=1, zookeeper=hosts) as first:
        with (
            pytest.raises(InvalidRequest, match="already holds a cluster"),
            temporary_cluster(nodes=1, zookeeper=hosts),
        ):
            pass
        assert [node.state for node in first.wait_healthy().nodes] == ["up"]


def test_zones_extra_arguments_and_freezing():
    def arguments(name, address):
        return ["--advertise", "localhost"] if name == "node1" else []

    with temporary_cluster(nodes=2, zones=["a", "b"], arguments=arguments) as cluster:
        nodes = {node.name: node for node in cluster.wait_healthy().nodes}
        assert (nodes["node1"].zone, nodes["node2"].zone) == ("a", "b")
        assert nodes["node1"].address.startswith("localhost:")

        process = psutil.Process(cluster.pid("node2"))
        cluster.freeze("node2")
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        cluster.thaw("node2")
        wait_until(lambda: process.status() != psutil.STATUS_STOPPED)
        identities = [member.identity for member in cluster.state.members]
    assert not any(identity.find() for identity in identities)
    assert not cluster.directory.exists()


def test_a_temporary_cluster_goes_when_its_owner_is_killed():
    program = """
from shardkv_deploy.testing import temporary_cluster
with temporary_cluster(nodes=1) as cluster:
    cluster.freeze("node1")
    print(cluster.directory, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        cluster = LocalCluster(owner.stdout.readline().strip())
        identities = [member.identity for member in cluster.state.members]
        assert all(identity.find() for identity in identities)
        owner.kill()
    wait_until(lambda: not cluster.directory.exists())
    assert not any(identity.find() for identity in identities)


def test_the_fixtures_work_in_another_project(tmp_path):
    (tmp_path / "test_app.py").write_text("""
import pytest

@pytest.mark.parametrize("turn", [1, 2])
def test_starts_empty(shardkv_db, turn):
    kv = shardkv_db.create_table("kv", hash="key:str")
    kv.put({"key": "greeting", "value": "hello"}, if_absent=True)
    assert kv.get("greeting")["value"] == "hello"
""")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout
