"""One contract for both metadata stores, then what only each can get wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import lmdb
import pytest
from kazoo.client import KazooClient

from shardkv_proto.errors import Error, InvalidRequest, UnknownFormat
from shardkv_proto.records import Router
from shardkv_router.controller import WRITE_BYTES_MAX
from shardkv_router.metadata.local import LocalStore
from shardkv_router.metadata.store import Conflict, Snapshot, StoreLost
from shardkv_router.metadata.zookeeper import HISTORY_REVISIONS_MAX, ZooKeeperStore
from tests.router.sessions import expire
from tests.waiting import wait_until
from tests.zookeeper import ZooKeeper

ONE, TWO = (Router(address=f"r:{n}", peer_address=f"p:{n}", version="1") for n in (1, 2))
FUTURE_HEAD = b'{"format":3,"record":{}}'


def answered(call):
    def attempt():
        try:
            results.append(call())
        except StoreLost:
            return False
        return True

    results = []
    wait_until(attempt)
    return results[0]


@pytest.fixture
def opener(request, tmp_path, name):
    """Opens the test's store, as often as it likes."""
    opened = []

    def open_store(kind="zookeeper", hosts=None):
        if kind == "local":
            opened.append(LocalStore(tmp_path / "metadata"))
        else:
            hosts = hosts or request.getfixturevalue("zookeeper").hosts
            opened.append(ZooKeeperStore(f"{hosts}/stores/{name}"))
            wait_until(lambda: opened[-1].client.connected)
        return opened[-1]

    yield open_store
    for store in opened:
        store.close()


def lead(store, router=ONE):
    return store.elect(router).term, store.read(Snapshot())


@pytest.mark.parametrize("kind", ["local", "zookeeper"])
class TestContract:
    def test_writes_make_revisions_that_outlive_the_router(self, opener, kind):
        store = opener(kind)
        term, empty = lead(store)
        assert (empty, store.elect(ONE).routers) == (Snapshot(0, {}), (ONE,))
        first = store.write(term, empty, {"a": b"1", "b": b"2"})
        second = store.write(term, first, {"a": b"", "b": b"3", "c": b"4", "never": b""})
        assert second == Snapshot(2, {"b": b"3", "c": b"4"})
        assert store.read(first) == store.read(empty) == store.read(second) == second
        store.close()
        assert opener(kind).read(Snapshot()) == second

    @pytest.mark.parametrize("changes", [{"a": b"2", "b": b"2"}, {}])
    def test_a_write_needs_the_latest_revision_and_a_running_term(self, opener, kind, changes):
        store = opener(kind)
        old_term, empty = lead(store)
        latest = store.write(old_term, empty, {"a": b"1"})
        with pytest.raises(Conflict):
            store.write(old_term, empty, changes)
        store.close()
        store = opener(kind)
        term, _ = lead(store)
        with pytest.raises(Conflict):
            store.write(old_term, latest, changes)
        assert store.write(term, latest, {}) == store.read(empty) == latest

    def test_ten_thousand_records(self, opener, kind):
        store = opener(kind)
        term, snapshot = lead(store)
        value = b"v" * (WRITE_BYTES_MAX // 1000)
        for start in range(0, 10_000, 1000):
            changes = {f"partition-{n}": value for n in range(start, start + 1000)}
            snapshot = store.write(term, snapshot, changes)
        assert len(snapshot.records) == 10_000
        assert store.read(Snapshot()) == snapshot

    @pytest.mark.parametrize("behind", [3, HISTORY_REVISIONS_MAX + 1])
    def test_a_reader_catches_up(self, opener, kind, behind):
        store = opener(kind)
        term, snapshot = lead(store)
        old = snapshot = store.write(term, snapshot, {"0": b"x", "kept": b"x"})
        for number in range(behind):
            snapshot = store.write(term, snapshot, {f"{number}": b"", f"{number + 1}": b"x"})
        assert store.read(old) == Snapshot(behind + 1, {f"{behind}": b"x", "kept": b"x"})


def test_watches_announce_writes_and_elections(opener):
    first, second, woken = opener(), opener(), threading.Event()
    term, empty = lead(first)
    assert lead(second, TWO) == (None, empty)
    assert first.elect(ONE).routers == (ONE, TWO)
    second.watch(woken.set)
    written = first.write(term, empty, {"a": b"1"})
    assert woken.wait(60)
    assert second.read(empty) == written
    woken.clear()
    first.close()
    assert second.elect(TWO).routers == (TWO,)  # At once, not when its session runs out.
    assert woken.wait(60)
    assert second.elect(TWO).term not in (None, term)


def test_a_reader_never_sees_half_a_write(opener):
    writer, reader, done = opener(), opener(), threading.Event()
    term, snapshot = lead(writer)
    snapshot = writer.write(term, snapshot, {f"{n}": b"0" for n in range(300)})
    history = {1: snapshot}

    def write(snapshot):
        while not done.is_set():
            n = snapshot.revision
            snapshot = writer.write(term, snapshot, {f"{n * k % 300}": b"%d" % n for k in (1, 7)})
            history[snapshot.revision] = snapshot
            done.wait(0.005)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write, snapshot)
        try:
            seen = {}
            while len(seen) < 8 and not writing.done():
                snapshot = reader.read(Snapshot())
                seen[snapshot.revision] = snapshot
        finally:
            done.set()
        writing.result()
    assert all(history[revision] == snapshot for revision, snapshot in seen.items())


def test_an_expired_controller_can_change_nothing(opener, zookeeper):
    first, second = opener(), opener()
    term, empty = lead(first)
    lead(second, TWO)
    expire(first.client, zookeeper.hosts)
    wait_until(lambda: second.elect(TWO).term)
    with pytest.raises(Conflict):
        answered(lambda: first.write(term, empty, {"a": b"1"}))
    election = answered(lambda: first.elect(ONE))
    assert (election.routers, election.term) == ((TWO, ONE), None)
    assert second.read(empty) == empty


def test_a_write_to_a_frozen_zookeeper_is_in_doubt_and_nothing_piles_up(opener, tmp_path):
    with ZooKeeper(tmp_path / "zookeeper") as server:
        store = opener(hosts=server.hosts)
        term, empty = lead(store)
        server.freeze(0)
        for _ in range(1000):
            with pytest.raises(StoreLost):
                store.write(term, empty, {"a": b"1"})
        server.thaw(0)
        assert answered(lambda: store.read(empty)) in (empty, Snapshot(1, {"a": b"1"}))
        store.close()


def test_the_store_outlives_the_leader_of_an_ensemble(opener, tmp_path):
    with ZooKeeper(tmp_path / "zookeeper", members=3) as ensemble:
        store = opener(hosts=ensemble.hosts)
        written = store.write(*lead(store), {"a": b"1"})
        ensemble.kill(*wait_until(lambda: [n for n in range(3) if ensemble.mode(n) == "leader"]))
        assert answered(lambda: store.write(store.elect(ONE).term, written, {})) == written
        assert store.read(Snapshot()) == written
        store.close()


def test_zookeeper_is_never_sent_more_than_it_takes(opener):
    store = opener()
    term, empty = lead(store)
    with pytest.raises(Error, match="more than ZooKeeper takes"):
        store.write(term, empty, {"a": bytes(600_000), "b": bytes(600_000)})
    assert store.write(term, empty, {"a": b"1"}).revision == 1


@pytest.mark.parametrize("address", ["127.0.0.1:port", "127.0.0.1:1/a/../b", "127.0.0.1:1/a b", ""])
def test_a_malformed_zookeeper_address_is_refused(address):
    with pytest.raises(InvalidRequest, match="not a ZooKeeper address"):
        ZooKeeperStore(address)


def test_an_unknown_format_in_zookeeper_is_refused(opener, zookeeper, name):
    with closing(client := KazooClient(zookeeper.hosts)):
        client.start()
        client.create(f"/stores/{name}/revision", FUTURE_HEAD, makepath=True)
        client.stop()
    with pytest.raises(UnknownFormat, match="'revision' has format version 3"):
        opener().read(Snapshot())


@pytest.mark.parametrize(
    ("key", "data", "words"),
    [(b"revision", FUTURE_HEAD, "'revision' has format version 3"), (b"a", b"2", "is damaged")],
)
def test_an_unknown_or_damaged_local_file_is_refused(opener, tmp_path, key, data, words):
    store = opener("local")
    store.write(*lead(store), {"a": b"1"})
    store.close()
    path = str(tmp_path / "metadata" / "metadata.mdb")
    with lmdb.open(path, subdir=False, lib_version=0) as env, env.begin(write=True) as txn:
        txn.put(key, data)
    with pytest.raises(Error, match=words):
        opener("local").read(Snapshot())


def test_a_local_store_has_one_router(opener):
    opener("local")
    with pytest.raises(Error, match="in use"):
        opener("local")


def test_no_router_stands_beside_one_that_could_not_read_its_znode(opener, name):
    other, store, routers = opener(), opener(), f"/stores/{name}/routers"
    other.read(Snapshot())
    record = b'{"format":1,"record":{"address":"r:0","peer_address":"p:0","version":"0.1.0"}}'
    old = other.client.create(f"{routers}/old-", record, ephemeral=True, sequence=True)
    with pytest.raises(StoreLost, match=r"r:0 runs shardkv 0\.1\.0"):
        store.elect(ONE)
    assert len(other.client.get_children(routers)) == 1
    other.client.delete(old)
    assert store.elect(ONE).term
