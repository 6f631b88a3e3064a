"""Real clusters that lose their metadata."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import shardkv
from shardkv_deploy.processes import HOST, PortClaims
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.access import digest_of, new_secret
from shardkv_proto.admin import CreateToken, SplitPartition
from shardkv_proto.errors import Denied, Error, Unavailable
from shardkv_router.metadata.local import LocalStore
from shardkv_router.metadata.store import REBUILDING_KEY, Snapshot
from tests.cli.running import Shell
from tests.waiting import wait_until
from tests.zookeeper import ZooKeeper


def ids(table):
    return sorted(row["id"] for row in table.scan())


def lose_the_file(cluster):
    cluster.kill("router1")
    shutil.rmtree(cluster.data_dir("router1"))


def command(cluster, *nodes):
    addresses = ",".join(map(cluster.address_of, nodes or ["node1"]))
    return f"recover metadata --nodes {addresses} --data {cluster.data_dir('router1')}"


def refusal_of_status(address):
    with shardkv.connect(address, timeout=0.5) as db, pytest.raises(Unavailable) as raised:
        db.status()
    return str(raised.value)


@pytest.fixture
def steady_router():
    """Arguments that keep its peer address across restarts, as a deployment does."""
    ports = PortClaims()
    peer = ["--peer-listen", f"{HOST}:{ports.claim()}"]
    yield lambda name, address: peer if name == "router1" else []
    ports.release()


def test_a_wiped_zookeeper_is_refilled_while_clients_carry_on(tmp_path, steady_router):
    with (
        ZooKeeper(tmp_path) as zookeeper,
        temporary_cluster(zookeeper=zookeeper.hosts, arguments=steady_router) as cluster,
        cluster.connect(timeout=60) as db,
        ThreadPoolExecutor() as pool,
    ):
        table = db.create_table("t", range="id:int")
        table.create_index("by_n", on="n:int", scope="global")
        table.put_many({"id": n, "n": n % 5} for n in range(100))
        db.admin(SplitPartition("t", table.schema.prefix([50])))
        cluster.wait_healthy()
        stop = threading.Event()

        def count():
            done = 0
            while not stop.wait(0.005):
                done += 1
                assert table.update(7, add={"count": 1})["count"] == done
            return done

        counter = pool.submit(count)
        try:
            cluster.kill("router1")
            zookeeper.kill(0)
            shutil.rmtree(tmp_path / "member0" / "data" / "version-2")
            zookeeper.start(0)

            cluster.start("router1")  # It founds a new cluster, which the nodes will not join.
            with cluster.connect() as newcomer:
                wait_until(lambda: "recover metadata" in str(newcomer.status().problems))
                wait_until(lambda: newcomer.status().verdict == "Unavailable: no node has joined")
            wait_until(lambda: "recover metadata" in cluster.log_path("node2").read_text())
            wait_until(lambda: "another cluster" in refusal_of_status(cluster.address_of("node2")))
            cluster.stop("router1")

            recover = f"recover metadata --nodes {cluster.address_of('node1')}"
            recover += f" --zookeeper {zookeeper.hosts}"
            asked = Shell().run(recover, exits=2)
            assert "node1, node2, node3" in asked.stdout
            assert "Nothing was changed" in asked.stderr
            Shell().run(f"{recover} --yes")
            assert "holds a cluster with tables" in Shell().error(f"{recover} --yes", exits=4)
            cluster.start("router1")
            cluster.wait_healthy()
            seen = table.get(7)["count"]
            wait_until(lambda: table.get(7)["count"] > seen or counter.done())
        finally:
            stop.set()
        assert counter.result() == table.get(7)["count"]
        assert ids(table) == [*range(100)]
        assert len(table.partitions()) == 2
        assert db.create_table("new", hash="id:int", partitions=1).record.id > table.record.id
        assert db.verify().ok
        assert table.verify_index("by_n").ok
        assert [entry.action for entry in db.audit()] == ["recover metadata", "create table"]

        elsewhere = f"recover metadata --nodes {cluster.address_of('node1')} --data {tmp_path}/r -y"
        assert "not lost" in Shell().error(elsewhere, exits=4)


def test_an_old_copy_of_the_metadata_deletes_nothing(tmp_path):
    with temporary_cluster(nodes=1) as cluster:
        cluster.stop("router1")
        shutil.copytree(cluster.data_dir("router1"), tmp_path / "old")
        cluster.start("router1")
        cluster.wait_healthy()
        with cluster.connect() as db:
            db.create_table("t", range="id:int").put_many({"id": n} for n in range(100))
        lose_the_file(cluster)
        shutil.move(tmp_path / "old", cluster.data_dir("router1"))

        cluster.start("router1")
        with cluster.connect() as db:
            (problem,) = wait_until(
                lambda: "an old copy" in (s := db.status()).verdict and s.problems
            )
            assert "`shardkv recover metadata`" in problem.advice

        def is_refused():
            cluster.start("router1")  # Each start brings its revision nearer to the node's.
            with cluster.connect() as db:
                db.status()
            with suppress(AssertionError):
                wait_until(lambda: "an old copy" in cluster.log_path("node1").read_text(), 1)
            cluster.stop("router1")
            return "an old copy" in cluster.log_path("node1").read_text()

        wait_until(is_refused)
        Shell().run(f"{command(cluster)} --yes")
        cluster.start("router1")
        cluster.wait_healthy()
        with cluster.connect() as db:
            assert ids(db.table("t")) == [*range(100)]


def test_a_secured_cluster_that_crashed_whole_keeps_its_latest_writes_and_its_tokens():
    with temporary_cluster(secure=True) as cluster, cluster.connect(timeout=60) as db:
        secret = new_secret()
        db.admin(CreateToken("reader", "read", digest_of(secret)))
        table = db.create_table("t", hash="id:int", partitions=6)
        table.put_many({"id": n} for n in range(100))
        # The others lead in its place at once, and die before they can store that map.
        cluster.kill("node1")
        table.put_many({"id": n} for n in range(100, 200))
        cluster.kill("node2", "node3", "router1")
        lose_the_file(cluster)

        cluster.start("node1", "node2")
        assert "needs TLS" in Shell().error(command(cluster), exits=7)
        tls = f"--tls {cluster.secrets}/members/router1 --yes"
        assert "node3 (last at" in Shell().error(f"{command(cluster)} {tls}", exits=5)
        cluster.start("node3")
        Shell().run(f"{command(cluster, 'node1', 'node2', 'node3')} {tls}")
        cluster.start("router1")
        cluster.wait_healthy()
        with cluster.connect(token=secret) as reader:
            assert ids(reader.table("t")) == [*range(200)]
            with pytest.raises(Denied):
                reader.table("t").put({"id": 1})
        assert db.verify().ok


def test_a_waived_node_is_retired_and_what_only_it_had_waits_for_an_operator():
    with temporary_cluster() as cluster, cluster.connect(timeout=60) as db:
        single = db.create_table("single", hash="id:int", partitions=3, replicas=1)
        table = db.create_table("t", hash="id:int", partitions=3)
        (lost,) = [p.id for p in single.partitions() if p.primary == "node3"]
        table.create_index("dropped", on="n:int", scope="global")
        table.drop_index("dropped")  # If it came back, it would lack the rows that follow.
        assert not table.indexes()  # Which the nodes answer once they have heard of the drop.
        table.put_many({"id": n, "n": n} for n in range(100))
        cluster.kill(*cluster.names())
        lose_the_file(cluster)
        cluster.start("node1", "node2")

        # As a recovery leaves it, if it is cut short.
        store = LocalStore(cluster.data_dir("router1"))
        store.write(store.elect(None).term, Snapshot(), {REBUILDING_KEY: b"{}", "table-1": b"{}"})
        store.close()
        with suppress(Error):
            cluster.start("router1")
        wait_until(lambda: not cluster.pid("router1"))
        assert "half rebuilt" in cluster.log_path("router1").read_text()

        assert "not a missing node" in Shell().error(f"{command(cluster)} --without node2")
        shown = Shell().run(f"{command(cluster)} --without node3 --yes").stdout
        assert ["single", "3", str(lost)] in map(str.split, shown.splitlines())
        cluster.start("router1")
        assert ids(table) == [*range(100)]
        table.put({"id": 100})
        assert not table.indexes()
        wait_until(
            lambda: [p.partitions for p in db.status().problems if p.unavailable] == [[lost]]
        )

        shell = Shell(SHARDKV_CLUSTER=cluster.address)
        assert "--empty" in shell.run(f"recover partition {lost} --trust node1 -y", exits=4).stderr
        shell.run(f"recover partition {lost} --trust node1 --empty -y")
        assert single.put_many({"id": n} for n in range(30)) == 30
