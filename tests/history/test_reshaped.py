"""Snapshots and cursors outlive whatever changes where rows are kept."""

import pytest

from shardkv import F, InvalidRequest
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.admin import SplitPartition
from tests.cli.running import Shell
from tests.history.reading import replay, rows_by_key
from tests.reshaping.plans import carry_out, kill_and_restart


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


def follow_to(feed, mirror, version):
    for change in feed:
        replay(mirror, [change])
        if change.version == version and change.ends_version:
            break
    return mirror


def test_through_a_split_a_salt_and_another_order_of_columns(sh, db, name):
    table = db.create_table(name, hash="user:str", sort="n:int")
    table.put_many({"user": user, "n": n} for user in ("hot", "cold") for n in range(20))
    upsets = [
        lambda: db.admin(SplitPartition(name, table.schema.prefix(["hot"]))),
        lambda: carry_out(sh, "salt T hot --buckets 4"),
        lambda: carry_out(sh, "table rekey T --range n:int,user:str"),
    ]
    with db.snapshot() as snap, table.changes(since=snap) as live:
        first, mirror, states = list(table.scan()), rows_by_key(table), {}
        start, cursor, page = dict(mirror), live.cursor, table.scan_page(at=snap, limit=5)
        for number, upset in enumerate(upsets):
            upset()
            table.put_many({"user": "hot", "n": n, "round": number} for n in range(10))
            version = table.put({"user": "cold", "n": number, "round": number})
            states[version] = dict(follow_to(live, mirror, version))
        renewed = db.table(name)
        assert mirror == {(row["user"], row["n"]): row for row in renewed.scan()}
        for version, state in states.items():
            assert rows_by_key(table, at=version) == state
            assert renewed.get((3, "hot"), at=version) == state["hot", 3]
        assert list(table.scan(at=snap)) == list(renewed.scan(at=snap)) == first
        assert list(renewed.scan(cursor=page.cursor)) == first[5:]
        assert table.count(prefix="hot", at=[*states][1], where=F("round") == 1) == 10
        with pytest.raises(InvalidRequest, match=r"had the compound key \(user:str, n:int\)"):
            renewed.count(prefix=3, at=snap)
    assert replay(start, table.changes(since=cursor, follow=False)) == mirror


def test_a_counter_s_past_is_the_sum_of_its_stripes(sh, db, name, tmp_path):
    views = db.create_table(name, counters="id:str")
    plain = views.update("a", add={"n": 1}).version
    carry_out(sh, "salt T a --buckets 4")
    for _ in range(9):
        views.update("a", add={"n": 1})
    with db.snapshot(name) as snap:
        views.update("a", add={"n": 5})
        for at, total in ((plain, 1), (snap, 10), (snap.time, 10)):
            row = {"id": "a", "n": total}
            assert (views.get("a", at=at), list(views.scan(at=at))) == (row, [row])
        db.backup(tmp_path, at=snap)
    db.restore(tmp_path, {name: f"{name}_2"})
    assert db.table(f"{name}_2").get("a") == {"id": "a", "n": 10}


@pytest.mark.soak
def test_through_the_loss_of_each_node_and_a_move(name):
    with temporary_cluster() as cluster, cluster.connect(timeout=60) as db:
        table, sh = db.create_table(name, hash="id:int"), Shell(SHARDKV_CLUSTER=cluster.address)
        table.put_many({"id": id} for id in range(100))
        upsets = [lambda n=node: kill_and_restart(cluster, n) for node in cluster.names("node")]
        upsets += [cluster.add, lambda: carry_out(sh, "rebalance plan --drain node1")]
        with db.snapshot() as snap, table.changes(since=snap) as feed:
            first, mirror = list(table.scan()), rows_by_key(table)
            for number, upset in enumerate(upsets):
                table.put_many({"id": id, "round": number} for id in range(100))
                replay(mirror, feed.poll(1))
                upset()
                assert follow_to(feed, mirror, table.put({"id": -1})) == rows_by_key(table)
                assert list(table.scan(at=snap)) == first
