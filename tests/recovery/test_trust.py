"""Real partitions that lose every in-sync copy."""

import shutil

import lmdb
import pytest

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.admin import ListCandidates, TrustCopy
from shardkv_proto.errors import Unavailable
from tests.cli.running import Shell
from tests.deadlines import giving_up
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def own():
    with temporary_cluster() as cluster:
        yield cluster


def ids(rows):
    return sorted(row["id"] for row in rows)


def advice(db):
    return " ".join(problem.advice for problem in db.status().problems if problem.unavailable)


def has_committed(environment, wanted):
    with environment.begin() as reading:
        return any(wanted in value for _, value in reading.cursor())


def damage(cluster, node, sound, broken):
    """Stop a node once its data file has some bytes, and change them there."""
    path = cluster.data_dir(node) / "data" / "data.mdb"
    # The bytes are there before their transaction commits, and the log would then replace them.
    with lmdb.open(str(path.parent), readonly=True) as environment:
        wait_until(lambda: has_committed(environment, sound))
    cluster.kill(node)
    path.write_bytes(path.read_bytes().replace(sound, broken))


def test_a_stale_copy_is_trusted_though_another_has_committed_past_it(own):
    own.wait_healthy()
    shell = Shell(SHARDKV_CLUSTER=own.address)
    with own.connect(timeout=60) as db:
        table = db.create_table("stale", hash="id:int", partitions=1)
        table.create_index("near", on="n:int", scope="local")
        table.put_many({"id": n, "n": 1} for n in range(50))
        (partition,) = table.partitions()
        recover = f"recover partition {partition.id}"
        assert "is not lost" in shell.error(f"{recover} --trust node1 --yes", exits=4)

        own.stop("node1")
        table.put_many({"id": n, "n": 2} for n in range(40, 60))
        lost_version = table.put({"id": 0, "n": 2})
        own.stop("router1")
        own.kill("node2", "node3")
        own.start("router1", "node1")
        wait_until(lambda: "recover partition" in advice(db))
        with giving_up(refusals=15), pytest.raises(Unavailable):
            table.get(1)

        best = shell.json(recover)["copies"][0]
        assert (best["node"], best["in_sync"], best["state"]) == ("node1", False, "whole")
        assert "will lose every write" in shell.run(f"{recover} --trust node1", exits=2).stderr
        trusted = shell.json(f"{recover} --trust node1 --yes")
        assert "once it has 2 copies" in trusted["warnings"][0]
        assert db.admin(TrustCopy(partition.id, "node1")).partition == trusted["partition"]
        with giving_up(refusals=15), pytest.raises(Unavailable):
            table.put({"id": 99})  # One copy is too few to acknowledge a write.

        own.start("node2", "node3")
        own.wait_healthy()
        assert ids(table.scan()) == ids(table.query("near", prefix=1)) == [*range(50)]
        assert table.put({"id": 0}) > lost_version
        assert db.verify().ok
        assert table.verify_index("near").ok
        db.drop_table("stale")


def test_a_damaged_copy_is_trusted_without_its_damaged_rows(own):
    own.wait_healthy()
    with own.connect(timeout=60) as db:
        table = db.create_table("damaged", hash="id:int", partitions=1, replicas=1)
        table.create_index("near", on="n:int", scope="local")
        table.create_index("far", on="n:int", scope="global")
        table.put_many({"id": n, "n": 1, "text": f"text-{n:04}"} for n in range(1500))
        (partition,) = table.partitions()
        damage(own, partition.primary, b"text-149", b"evil-149")
        own.start(partition.primary)
        wait_until(
            lambda: not db.verify("damaged").ok and "is damaged" in str(db.status().problems)
        )
        assert "recover partition" in advice(db)

        (copy,) = db.admin(ListCandidates(partition.id)).copies
        assert (copy.state, copy.remains.rows, copy.remains.damaged_rows) == ("damaged", 1490, 10)
        shell = Shell(SHARDKV_CLUSTER=own.address)
        said = shell.run(f"recover partition {partition.id} --trust {copy.node} --yes").stderr
        assert "10 damaged rows dropped" in said
        assert ids(table.scan()) == [*range(1490)]
        wait_until(lambda: table.index("far").state == "ready")
        for index in ("near", "far"):
            assert table.query_count(index, prefix=1) == 1490
            wait_until(lambda index=index: table.verify_index(index).ok)
        assert db.verify().ok
        db.drop_table("damaged")


def test_nodes_that_came_back_empty_are_filled_from_the_trusted_copy(own):
    own.wait_healthy()
    with own.connect(timeout=60) as db:
        table = db.create_table("wiped", hash="id:int", partitions=1)
        table.put_many({"id": n} for n in range(50))
        own.stop("node1")
        table.put({"id": 50})
        own.kill("node2", "node3")
        for node in ("node2", "node3"):
            shutil.rmtree(own.data_dir(node))
        own.start("node1", "node2", "node3")
        wait_until(lambda: [node.state for node in db.status().nodes] == ["up"] * 3)
        wait_until(lambda: "recover partition" in advice(db))
        assert not db.admin(TrustCopy(table.partitions()[0].id, "node1")).warnings
        own.wait_healthy()
        assert ids(table.scan()) == [*range(50)]
        assert db.verify().copies == 3
        db.drop_table("wiped")
