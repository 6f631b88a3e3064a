"""Real nodes that stop, return, and come back with tampered files. Tables here keep one copy."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count

import lmdb
import pytest

from shardkv import OutcomeUnknown, PartialWrite, Unavailable
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.encoding.indexes import Owner, stored_entry, stored_owners
from shardkv_proto.encoding.rows import encode_row, stored_row
from shardkv_server.core.features.global_index.trigger import FLUSHES_MAX
from shardkv_server.core.partition.outbox.queue import PARTITION_OUTBOX_MAX
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Store
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import open_environment
from tests.cli.running import Shell
from tests.deadlines import giving_up, hurried
from tests.indexes.kinds import KINDS, ids
from tests.waiting import wait_until

SCOPES = [KINDS["local"], KINDS["range"]]
WAITING = "is waiting for index"


@pytest.fixture(scope="module")
def cluster():
    with temporary_cluster() as own:
        yield own


@pytest.fixture
def table(db, name):
    yield db.create_table(name, range="id:int", replicas=1)
    db.drop_table(name)


def home_of(db, table, index=None):
    is_apart = index and index.scope == "global"
    return (db.table(f"{table.name}/{index.name}") if is_apart else table).partitions()[0].primary


def prefix_of(index):
    return (sections.ROWS if index.scope == "global" else sections.ENTRIES).of(index.id)


def keys_on_disk(cluster, node, prefix):
    path = str(cluster.data_dir(node) / "data")
    with lmdb.open(path, readonly=True, lib_version=0) as file, file.begin() as reading:
        return [key for key in reading.cursor().iternext(values=False) if key.startswith(prefix)]


@contextmanager
def killed(cluster, node):
    cluster.kill(node)
    try:
        yield
    finally:
        cluster.start(node)
        cluster.wait_healthy()


@pytest.mark.parametrize("kind", SCOPES)
def test_verify_finds_planted_damage_and_repairs_it(cluster, db, table, kind):
    index = table.create_index("i", on="v[]:int", **kind)
    table.put_many({"id": id, "v": [id, 100 + id]} for id in range(20))
    node, prefix = home_of(db, table, index), prefix_of(index)
    wait_until(lambda: len(keys_on_disk(cluster, node, prefix)) == 40)
    lost, haunted = table.schema.position([3]), table.schema.position([5])
    ghost = prefix + index.entries(haunted, {"v": [7]})[0]
    path = cluster.data_dir(node) / "data"
    with killed(cluster, node), closing(DataFile(open_environment(path))) as file:
        store = Store(file)  # As a fault in the code would, since a scrub finds those of a disk.
        store.put(prefix + index.entries(lost, {"v": [3]})[0], None)
        store.put(ghost, stored_entry(1, haunted) if index.scope == "global" else haunted)
        asyncio.run(file.commit(store.begin_checkpoint()))

    assert (ids(table, "i", prefix=3), ids(table, "i", prefix=7)) == ([], [7])
    assert table.query_count("i", prefix=7) == 1
    sh = Shell(table.name, SHARDKV_CLUSTER=cluster.address)
    found = sh.json("index verify T i", exits=1)
    assert not found["ok"]
    assert [(f["kind"], f["key"]) for f in found["faults"]] == [("ghost", [5]), ("missing", [3])]
    assert "repaired 2 entries" in sh.run("index verify T i --repair").stdout
    assert table.verify_index("i").ok
    assert ids(table, "i") == list(range(20))


def test_verify_reports_a_planted_duplicate_and_leaves_it_to_the_user(cluster, db, table):
    index = table.create_index("i", on="v:int", scope="global", unique=True)
    table.put_many([{"id": 1, "v": 7}, {"id": 2}, {"id": 3, "v": 8}])
    assert table.verify_index("i").ok  # So its claims have been confirmed.
    first, (second, body) = table.schema.position([1]), encode_row(table.schema, {"id": 2, "v": 7})
    version = table.get(3).version
    owners = stored_owners(version, [Owner(first, version), Owner(second, version)])
    planted = [
        (
            home_of(db, table),
            sections.ROWS.of(table.record.layout) + second,
            stored_row(version, body),
        ),
        (home_of(db, table, index), prefix_of(index) + index.entries(first, {"v": 7})[0], owners),
    ]
    # Once checkpoints have the writes, no entry of a log is applied over what is planted.
    for node, key, _ in planted:
        wait_until(lambda node=node, key=key: keys_on_disk(cluster, node, key))
    claims = sections.CLAIMS.of(index.id)
    wait_until(lambda: not keys_on_disk(cluster, home_of(db, table, index), claims))
    for node, key, value in planted:
        cluster.stop(node)
        with closing(DataFile(open_environment(cluster.data_dir(node) / "data"))) as file:
            store = Store(file)
            store.put(key, value)
            asyncio.run(file.commit(store.begin_checkpoint()))
        cluster.start(node)
        cluster.wait_healthy()

    sh = Shell(table.name, SHARDKV_CLUSTER=cluster.address)
    for command in ("index verify T i", "index verify T i --repair"):
        found = sh.json(command, exits=1)
        assert (found["ok"], found["duplicates"], found["repaired"]) == (False, 2, 0)
        assert [(f["kind"], f["key"]) for f in found["faults"]] == [
            ("duplicate", [1]),
            ("duplicate", [2]),
        ]
    table.update(2, set={"v": 9})
    assert table.verify_index("i").ok


def test_writers_wait_for_an_index_that_is_down_and_nothing_is_lost(cluster, db, table):
    index = table.create_index("i", on="v:int", **KINDS["async"])
    node = home_of(db, table, index)
    assert node != home_of(db, table)
    with killed(cluster, node), giving_up(WAITING):
        with pytest.raises(PartialWrite):
            table.put_many({"id": id, "v": 1} for id in range(2 * PARTITION_OUTBOX_MAX))
        with pytest.raises(Unavailable, match=WAITING):
            table.put({"id": -1, "v": 1})
        (info,) = table.indexes()
        written = table.count()
        assert PARTITION_OUTBOX_MAX <= info.pending == written < 2 * PARTITION_OUTBOX_MAX
        wait_until(lambda: table.indexes()[0].lag_s > 1)
        cluster.kill(source := home_of(db, table))  # The outbox outlives its primary too.
        cluster.start(source)
    assert table.query_count("i", prefix=1, wait=True) == written


def test_an_index_that_is_down_holds_up_no_other(cluster, db, table):
    down = table.create_index("down", on="v:int", **KINDS["async"])
    well = table.create_index("well", on="w:int", **KINDS["async"])
    node = home_of(db, table, down)
    assert node not in (home_of(db, table), home_of(db, table, well))
    with killed(cluster, node):
        table.put_many({"id": id, "v": 1} for id in range(PARTITION_OUTBOX_MAX // 4))
        table.put({"id": -1, "w": 1})
        with hurried(db, 1), ThreadPoolExecutor(FLUSHES_MAX) as pool:
            waits = [pool.submit(ids, table, "down") for _ in range(FLUSHES_MAX)]
        assert {type(each.exception()) for each in waits} == {Unavailable}
        assert ids(table, "well") == [-1]
        table.create_index("local", on="w:int", scope="local", wait=False)
        wait_until(lambda: table.index("local").state == "ready")
        assert ids(table, "local") == [-1]


def test_a_write_is_not_acknowledged_before_it_is_indexed(cluster, db, table):
    index = table.create_index("i", on="v:int", **KINDS["range"])
    with killed(cluster, home_of(db, table, index)):
        waiting = "is waiting for a global index"
        with giving_up(waiting), pytest.raises(OutcomeUnknown, match=waiting) as doubt:
            table.put({"id": 1, "v": 1})
        for options in ({"request_id": doubt.value.request_id}, {}):  # A retry, and its like.
            with hurried(db, 0.5), pytest.raises(OutcomeUnknown):
                table.put({"id": 1, "v": 1}, **options)
        table.put({"id": 2, "not indexed": 1})
    table.put({"id": 1, "v": 1}, request_id=doubt.value.request_id)
    assert [row["id"] for row in table.query("i", prefix=1)] == [1]


def test_a_transaction_is_not_settled_before_it_is_indexed(cluster, db, table):
    index = table.create_index("i", on="v:int", **KINDS["range"])
    with killed(cluster, home_of(db, table, index)):
        waiting = "is waiting for a global index"
        with giving_up(waiting), pytest.raises(OutcomeUnknown, match=waiting) as doubt:
            db.transact(lambda tx: tx.put(table, {"id": 1, "v": 1}))
        with hurried(db, 0.5), pytest.raises(OutcomeUnknown, match="waiting for index 'i'"):
            db.settle(doubt.value.request_id)
    assert db.settle(doubt.value.request_id) == table.get(1).version
    assert [row["id"] for row in table.query("i", prefix=1)] == [1]


def test_an_index_answers_nothing_until_it_is_whole(cluster, db, name):
    table = db.create_table(name, hash="id:int", replicas=1, partitions=3)
    table.put_many({"id": id, "v": 1} for id in range(2_000))
    with killed(cluster, home_of(db, table)):
        for index in ("local", "range"):
            table.create_index(index, on="v:int", wait=False, **KINDS[index])
            for call in (table.query, table.query_count):
                with pytest.raises(Unavailable, match="building"):
                    call(index, prefix=1)
    for index in ("local", "range"):
        table.create_index(index, on="v:int", exist_ok=True, **KINDS[index])
        assert table.query_count(index, prefix=1) == 2_000
    db.drop_table(name)


def test_builds_and_verify_are_right_under_live_writes(db, name):
    table, done = db.create_table(name, hash="id:int", partitions=3), threading.Event()
    table.put_many({"id": id, "v": 0} for id in range(600))

    def churn():
        for turn in count(1):
            table.put_many({"id": id, "v": turn % 3 or None} for id in range(turn % 7, 600, 7))
            table.delete(turn % 600)
            if done.is_set():
                return

    writer = threading.Thread(target=churn)
    writer.start()
    try:
        for index in ("local", "range", "async"):
            table.create_index(index, on="v:int", **KINDS[index])
            assert [table.verify_index(index).faults for _ in range(3)] == [[]] * 3
        assert writer.is_alive()
    finally:
        done.set()
        writer.join()
    db.drop_table(name)


@pytest.mark.parametrize("kind", SCOPES)
def test_dropping_an_index_frees_its_space(cluster, db, table, kind):
    table.put_many({"id": id, "v": id} for id in range(300))
    index = table.create_index("i", on="v:int", **kind)
    table.put_many({"id": id, "v": -id} for id in range(300))
    node, prefix = home_of(db, table, index), prefix_of(index)
    wait_until(lambda: len(keys_on_disk(cluster, node, prefix)) == 300)
    for each in cluster.names("node"):  # Outboxes and tombstones go by themselves.
        wait_until(lambda each=each: not keys_on_disk(cluster, each, sections.OUTBOX.prefix))
    table.drop_index("i")
    wait_until(lambda: not keys_on_disk(cluster, node, prefix))
    assert not keys_on_disk(cluster, node, sections.WATERMARKS.prefix + index.id.to_bytes(4))
    assert db.verify(table.name).ok
