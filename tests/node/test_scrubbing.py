"""Real nodes whose files are damaged in ways that no checksum of a record shows."""

import mmap
import shutil
import struct
from contextlib import closing

import pytest

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.encoding.rows import stored_row
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged, Span, Store
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import open_environment
from tests.cli.running import Shell
from tests.waiting import wait_until

KEYS = [f"key{n:05}" for n in range(2_000)]
_BRANCH, _LEAF = 1, 2


@pytest.fixture(scope="module")
def cluster():
    with temporary_cluster() as own:
        yield own


def pages_with(data, kind, text):
    for page in range(2 * mmap.PAGESIZE, len(data), mmap.PAGESIZE):
        flags, _, used_from = struct.unpack_from("<HHH", data, page + 10)
        # Not in a page's free space, which may keep the remains of entries that have moved.
        if flags == kind and (at := data.rfind(text, page + used_from, page + mmap.PAGESIZE)) >= 0:
            yield page, at


def hide_rows(path, text):
    """Shorten the list of entries of each leaf that has the text."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        pages = list(pages_with(data, _LEAF, text))
        for page, _ in pages:
            (lower,) = struct.unpack_from("<H", data, page + 12)
            struct.pack_into("<H", data, page + 12, lower - 4)
    assert pages


def store_everything(db, name):
    """Comparing copies has each node commit, and founding a copy has it checkpoint."""
    assert db.verify(name).ok
    db.create_table(f"{name}_", hash="id:int", partitions=1).put({"id": 1})


def indexed_table(db, name):
    table = db.create_table(name, hash="id:int", partitions=1)
    table.put_many({"id": n, "tag": f"{name}{n:05}"} for n in range(1_000))
    table.create_index("by_tag", on="tag:str", scope="local")
    assert table.verify_index("by_tag").ok
    store_everything(db, name)
    return table


def damage_reports(cluster, node):
    return cluster.log_path(node).read_text().count("running sum")


def test_rows_that_a_running_primary_loses_are_back_with_no_operator(cluster, db, name):
    table = db.create_table(name, range="id:str")
    table.put_many({"id": key, "tag": f"{name}{key}"} for key in KEYS)
    store_everything(db, name)
    primary = table.locate(KEYS[0]).primary
    before = damage_reports(cluster, primary)
    hide_rows(cluster.data_dir(primary) / "data/data.mdb", f"{name}key01000".encode())
    wait_until(lambda: damage_reports(cluster, primary) > before)
    assert [row["id"] for row in table.scan()] == KEYS
    cluster.wait_healthy()
    assert db.verify(name).ok
    assert all(node.scrubbed_s_ago is not None for node in db.status().nodes)


def test_lost_entries_of_a_local_index_are_made_again(cluster, db, name):
    table = indexed_table(db, name)
    primary = table.locate(0).primary
    cluster.stop(primary)
    hide_rows(cluster.data_dir(primary) / "data/data.mdb", f"\1{name}00500\0\1".encode())
    cluster.start(primary)
    cluster.wait_healthy()
    wait_until(lambda: table.locate(0).primary == primary)
    assert [row["id"] for row in table.query("by_tag")] == [*range(1_000)]
    assert table.verify_index("by_tag").ok
    assert "index by_tag had damage" in cluster.log_path(primary).read_text()


def test_verify_reaches_the_entries_of_local_indexes(cluster, db, name):
    indexed_table(db, name)
    hide_rows(cluster.data_dir("node2") / "data/data.mdb", f"\1{name}00500\0\1".encode())
    db.verify(name)  # It or the scrubber finds the damage, but it is found by the time this ends.
    assert any("node2 has found" in p.cause and "by_tag" in p.advice for p in db.status().problems)
    cluster.wait_healthy()


async def rewrite(path, key, value):
    """With sound checksums and sums, as if the wrong value had been stored in the first place."""
    with open_environment(path) as environment, closing(DataFile(environment)) as disk:
        store = Store(disk)
        store.put(key, value)
        await disk.commit(store.begin_checkpoint())


async def test_of_two_copies_that_differ_the_operator_chooses(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=1, replicas=2)
    table.put({"id": 1})
    store_everything(db, name)
    primary, follower = table.partitions()[0].replicas
    cluster.down()
    key = sections.ROWS.of(table.record.layout) + table.schema.position([2])
    await rewrite(cluster.data_dir(follower) / "data", key, stored_row(1, b"\x81\xa2id\x02"))
    cluster.up()
    wait_until(lambda: table.locate(1).primary == primary)

    (finding,) = db.verify(name).findings
    assert (finding.node, "no third copy" in finding.problem) == (follower, True)
    assert any("verify --repair" in problem.advice for problem in db.status().problems)
    shown = Shell(name, SHARDKV_CLUSTER=cluster.address).run("verify T --repair").stdout
    assert follower in shown
    assert "ok: 1 row" in shown
    assert list(table.scan(stale=True)) == [{"id": 1}]


def test_an_old_directory_is_recognised_as_everything_restarts(cluster, db, name, tmp_path):
    table = db.create_table(name, hash="id:int", partitions=6)
    table.put_many({"id": n, "v": "old"} for n in range(60))
    cluster.stop("node1")
    shutil.copytree(cluster.data_dir("node1"), tmp_path / "snapshot")
    cluster.start("node1")
    cluster.wait_healthy()
    table.put_many({"id": n, "v": "new"} for n in range(60))
    cluster.down(kill=True)
    shutil.rmtree(cluster.data_dir("node1"))
    shutil.move(tmp_path / "snapshot", cluster.data_dir("node1"))
    cluster.up()
    assert {row["v"] for row in table.scan()} == {"new"}
    assert db.verify(name).ok


@pytest.mark.parametrize("kind", [_BRANCH, _LEAF], ids=["branch", "leaf"])
async def test_a_walk_notices_a_key_that_would_lead_a_search_astray(tmp_path, kind):
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        await disk.commit([(key.encode(), bytes(50)) for key in KEYS])
    data = bytearray((tmp_path / "data.mdb").read_bytes())
    _, at = next(pages_with(data, kind, b"key010"))
    data[at + 4] ^= 8
    (tmp_path / "data.mdb").write_bytes(data)
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        with pytest.raises(Damaged) as raised:
            disk.page(Span(b"k", b"l", items_max=5_000, checked=False, thorough=True))
        assert raised.value.is_structural
