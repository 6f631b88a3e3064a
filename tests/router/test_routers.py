"""Routers as real processes, on real ZooKeeper."""

import subprocess
import sys
from contextlib import closing

import pytest
from kazoo.client import KazooClient

import shardkv
from shardkv_deploy.chaos.probes import BareSession, read_map
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.cluster.control import Heartbeat
from shardkv_proto.protocol import Service
from shardkv_router.metadata.local import LocalStore
from shardkv_router.metadata.store import Snapshot
from tests.router.rig import node
from tests.waiting import wait_until
from tests.zookeeper import ZooKeeper


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    with ZooKeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture(scope="module")
def own(ensemble):
    """A cluster that these tests may break, if they mend it."""
    with temporary_cluster(routers=2, zookeeper=f"{ensemble.hosts}/own") as cluster:
        with cluster.connect(timeout=60) as db:
            db.create_table("kept", hash="id:int").put_many({"id": n} for n in range(100))
        yield cluster


def status_at(cluster, router):
    with shardkv.connect(cluster.address_of(router), timeout=30) as db:
        return db.status()


def controller_seen_by(cluster, router):
    addresses = [r.address for r in status_at(cluster, router).routers if r.controller]
    return next((n for n in cluster.names("router") if [cluster.address_of(n)] == addresses), None)


def roles(cluster):
    """The controller and the other router, once both agree."""
    cluster.wait_healthy()

    def agreed():
        views = {controller_seen_by(cluster, router) for router in cluster.names("router")}
        return len(views) == 1 and views.pop()

    controller = wait_until(agreed)
    return controller, next(name for name in cluster.names("router") if name != controller)


def test_every_router_takes_commands_for_the_one_controller(cluster, name):
    controller, other = roles(cluster)
    with (
        shardkv.connect(cluster.address_of(other)) as here,
        shardkv.connect(cluster.address_of(controller)) as there,
    ):
        here.create_table(name, hash="id:int", partitions=6).put_many({"id": n} for n in range(50))
        with pytest.raises(shardkv.ConditionFailed):
            there.create_table(name, hash="id:int")
        wait_until(lambda: sum(p.rows or 0 for p in there.table(name).partitions()) == 50)
        found = here.verify(name)
        assert (found.findings, found.partitions, found.copies, found.rows) == ([], 6, 18, 50)
        there.drop_table(name)
        with pytest.raises(shardkv.NotFound):
            here.verify(name)


def test_only_the_controller_takes_heartbeats_and_only_from_its_own_cluster(cluster):
    record = read_map(cluster.address_of(roles(cluster)[0])).cluster
    stranger = Heartbeat("another", node("stranger"))

    def refusal(router, message):
        with closing(BareSession(router.peer_address, 30, service=Service.HEARTBEATS)) as stream:
            stream.send(message)
            with pytest.raises(shardkv.Error) as raised:
                stream.receive(None)
        return f"{raised.type.__name__}: {raised.value}"

    other, controller = sorted(record.routers, key=lambda router: router.controller)
    assert refusal(other, stranger) == "Unavailable: not the controller"
    assert refusal(controller, stranger).startswith("Unavailable: the data of node stranger")
    assert refusal(controller, b"\xc1").startswith("InvalidRequest")


@pytest.mark.parametrize("fate", ["stop", "kill", "freeze"])
def test_another_router_takes_over_from_the_controller(own, fate):
    old, successor = roles(own)
    logged = {name: own.log_path(name).stat().st_size for name in (old, successor)}
    getattr(own, fate)(old)
    wait_until(lambda: controller_seen_by(own, successor) == successor)
    with shardkv.connect(own.address_of(successor), timeout=60) as db:
        db.create_table(f"after_{fate}", hash="id:int", partitions=3).put({"id": 1})

    # A frozen controller wakes up still elected, as far as it knows, with every node gone.
    (own.thaw if fate == "freeze" else own.start)(old)
    assert roles(own) == (successor, old)
    with shardkv.connect(own.address_of(old), timeout=60) as db:
        assert db.table(f"after_{fate}").get(1) == {"id": 1}
    news = {name: own.log_path(name).read_bytes()[size:] for name, size in logged.items()}
    assert b"is down" not in news[old] + news[successor]
    assert b"the routers are" in news[successor]
    assert b"the routers are" not in news[old]


def test_a_controller_that_loses_its_place_steps_down_and_stands_again(own, ensemble):
    old, successor = roles(own)
    with closing(client := KazooClient(ensemble.hosts)):
        client.start()
        first = min(client.get_children("/own/routers"), key=lambda name: name[-10:])
        client.delete(f"/own/routers/{first}")
        client.stop()
    wait_until(lambda: roles(own) == (successor, old))
    assert "no longer the controller" in own.log_path(old).read_text()


def test_status_and_verify_name_a_dead_node(own):
    router, _ = roles(own)
    own.kill("node2")
    wait_until(lambda: status_at(own, router).verdict.startswith("Degraded"))
    found = status_at(own, router)
    advice = f"start node2 with `shardkv local start node2 --dir {own.directory}`"
    assert {(p.cause, p.advice) for p in found.problems} == {("node2 is down", advice)}
    with own.connect(timeout=60) as db:
        checked = db.verify("kept")
        assert (checked.ok, checked.copies, checked.rows) == (False, 24, 100)
        assert {(f.node, f.problem) for f in checked.findings} == {
            ("node2", "not checked: the node is down")
        }
        own.start("node2")
        wait_until(lambda: sum(p.primary == "node2" for p in db.table("kept").partitions()) == 4)


def test_without_zookeeper_rows_are_served_and_status_says_why_nothing_else_is(own, ensemble):
    roles(own)
    with own.connect(timeout=60) as db:
        table = db.table("kept")
        ensemble.kill(0)
        try:
            for router in own.names("router"):
                wait_until(lambda r=router: "ZooKeeper" in status_at(own, r).verdict)
            table.put({"id": 1, "during": "the outage"})
            assert table.get(1)["during"] == "the outage"
        finally:
            ensemble.start(0)
        own.wait_healthy()
        db.create_table("afterwards", hash="id:int", partitions=1)


def test_a_table_of_thousands_of_partitions(own, ensemble):
    controller, other = roles(own)
    with shardkv.connect(own.address_of(other), timeout=120) as db:
        table = db.create_table("wide", hash="id:int", partitions=2500)
        assert len(table.partitions()) == 2500
        table.put_many({"id": n} for n in range(100))
        assert all(table.get_many(range(100)))
    with shardkv.connect(own.address_of(controller), timeout=120) as db:
        db.drop_table("wide")
    with closing(client := KazooClient(ensemble.hosts)):
        client.start()
        wait_until(lambda: len(client.get_children("/own/records")) < 100)
        client.stop()


@pytest.mark.parametrize("key", ["cluster", "ids"])
def test_a_record_of_an_unknown_format_stops_the_router(tmp_path, key):
    with closing(store := LocalStore(tmp_path)):
        store.write(store.elect(None).term, Snapshot(), {key: b'{"format":7,"record":{}}'})
    router = subprocess.run(
        [sys.executable, "-m", "shardkv_cli", "router", "--listen=127.0.0.1:0", "--data", tmp_path],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert router.returncode == 1
    assert f"metadata record '{key}' has format version 7" in router.stderr
    assert "Traceback" not in router.stderr
