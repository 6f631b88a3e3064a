import re
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import shardkv
from shardkv import F, HistoryGone, InvalidRequest, NotFound
from shardkv.internal.history import instants
from shardkv.internal.requests.calls import WriteCall
from shardkv_proto.admin import GetHistory
from shardkv_proto.encoding.versions import time_of
from tests.history.reading import until_trimmed
from tests.reshaping.plans import meanwhile


@pytest.fixture
def table(db, name):
    return db.create_table(name, range="id:int", split_at=[10, 20])


def test_put_delete_put_and_a_read_between_the_first_two(table):
    first = table.put({"id": 1, "n": 1})
    between = table.put({"id": 25})
    table.delete(1)
    absent = table.put({"id": 25})
    last = table.put({"id": 1, "n": 2})
    assert first < between < absent < last
    for at in (first, between, time_of(between)):
        row = table.get(1, at=at)
        assert (row, row.version) == ({"id": 1, "n": 1}, first)
    assert table.get_many([1, 25], at=absent) == [None, {"id": 25}]
    assert list(table.scan(at=first - 1)) == []
    assert table.get(1, at=last) == {"id": 1, "n": 2}
    assert table.count(at=datetime.now(UTC) + timedelta(milliseconds=200)) == 2


@pytest.mark.parametrize("route", ["direct", "router", "any"])
def test_every_read_of_a_snapshot_stays_the_same(cluster, table, route):
    rows = [{"id": id, "odd": id % 2} for id in range(30)]
    table.put_many(rows)
    with cluster.connect(route=route) as db, db.snapshot() as snap:
        ours = db.table(table.name)
        assert ours.put({"id": 99}) > snap.version
        ours.delete_range(lt=15)
        ours.update(21, set={"odd": 0})
        assert list(ours.scan(at=snap)) == rows
        assert list(ours.scan(at=snap, gte=8, reverse=True, limit=20)) == rows[:9:-1]
        assert ours.count(at=snap, where=F("odd") == 1) == 15
        assert ours.get_many([99, 3, 21], at=snap) == [None, rows[3], rows[21]]
        assert snap.time == time_of(snap.version)
        assert len(list(db.changes(ours, since=snap, follow=False))) == 17


def test_a_cursor_keeps_its_instant(db, table):
    table.put_many({"id": id} for id in range(30))
    with db.snapshot(table.name) as snap:
        cursor = table.scan_page(at=snap, limit=12).cursor
    table.delete_range(gte=5)
    for same in ({}, {"at": snap.version}, {"at": timedelta()}):
        assert [row["id"] for row in table.scan(cursor=cursor, **same)] == [*range(12, 30)]
    for other in (cursor, table.scan_page(limit=1).cursor):
        with pytest.raises(InvalidRequest, match="another instant"):
            table.scan_page(cursor=other, at=snap.version + 1)
    with pytest.raises(InvalidRequest, match="stale"):
        table.scan_page(cursor=cursor, stale=True)


def test_a_snapshot_holds_one_client_s_writes_in_their_order(cluster, db, name, tmp_path):
    """A transfer debits and then credits, so at any instant at most one is under way."""
    left, right = (db.create_table(name + side, hash="id:int", partitions=6) for side in "ab")
    for side in (left, right):
        side.put_many({"id": id, "cents": 100} for id in range(20))

    def transfer(number):
        left.update(number % 20, add={"cents": -1})
        right.update(7 * number % 20, add={"cents": 1})

    def total(db, suffix="", **options):
        tables = (db.table(name + side + suffix) for side in "ab")
        return sum(row["cents"] for table in tables for row in table.scan(**options))

    with cluster.connect() as other, meanwhile(transfer):
        for _ in range(10):
            with other.snapshot() as snap:
                assert total(other, at=snap) == total(other, at=snap) in (3999, 4000)
        saved = other.backup(tmp_path, rate=5_000)
    db.restore(tmp_path, {name + side: f"{name}{side}2" for side in "ab"})
    assert total(db, "2") == total(db, at=saved.version) in (3999, 4000)
    for table in (left, right):
        assert list(db.table(f"{table.name}2").scan()) == list(table.scan(at=saved.version))
        assert list(table.scan()) != list(table.scan(at=saved.version))


def test_a_snapshot_is_refused_where_it_means_nothing(db, table, name):
    other = db.create_table(f"{name}_2", hash="id:int")
    table.create_index("by_n", on="n:int", scope="local")
    with db.snapshot(name) as snap:
        unread = table.scan(at=snap)
        for message, call in [
            ("does not cover", lambda: other.get(1, at=snap)),
            ("does not cover", lambda: other.count(at=snap)),
            ("does not cover", lambda: other.changes(since=snap)),
            ("indexes have no history", lambda: table.query("by_n", at=snap)),
            ("indexes have no history", lambda: table.query_count("by_n", at=snap)),
            ("`at` or `stale`", lambda: table.get(1, at=snap, stale=True)),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                call()
    for call in (lambda: table.get(1, at=snap), lambda: next(unread)):
        with pytest.raises(InvalidRequest, match="has ended"):
            call()


def test_a_time_taken_between_two_writes_lies_between_their_versions(table):
    for id in range(30):
        first, between, second = table.put({"id": id}), datetime.now(UTC), table.put({"id": id})
        assert time_of(first) <= between < time_of(second)
        assert table.get(id, at=between).version == first


def test_a_time_a_little_ahead_is_waited_for_and_dates_no_write_in_the_future(table):
    table.get(1, at=datetime.now(UTC) + timedelta(seconds=0.45))
    assert time_of(table.put({"id": 1})) < datetime.now(UTC) + timedelta(seconds=0.1)


def test_a_backup_of_all_tables_names_a_time_at_which_it_can_be_taken(db, table, name, tmp_path):
    db.create_table(f"{name}_later", hash="id:int", partitions=1)
    with pytest.raises(HistoryGone) as refusal:
        db.backup(tmp_path / "refused", at=timedelta(days=1))
    assert db.backup(tmp_path / "taken", at=refusal.value.earliest).version == refusal.value.version


@pytest.mark.parametrize(
    ("at", "error", "message"),
    [
        (timedelta(days=1), HistoryGone, "the earliest time"),
        (datetime(1970, 1, 1, tzinfo=UTC), HistoryGone, "the earliest time"),
        (0, HistoryGone, "the earliest time"),
        (datetime(2999, 1, 1, tzinfo=UTC), InvalidRequest, "in the future"),
        (2**63 - 1, InvalidRequest, "in the future"),
        (timedelta(days=-1), InvalidRequest, "in the future"),
        (datetime(2024, 1, 1), InvalidRequest, "no time zone"),
        (True, InvalidRequest, "give a snapshot"),
        (1.5, InvalidRequest, "give a snapshot"),
        (-1, InvalidRequest, "give a snapshot"),
    ],
)
def test_a_time_that_cannot_be_read_is_refused_by_name(db, table, tmp_path, at, error, message):
    for call in [
        lambda: table.get(1, at=at),
        lambda: list(table.scan(at=at)),
        lambda: table.count(at=at),
        lambda: db.snapshot(at=at),
        lambda: table.changes(since=at),
        lambda: db.backup(tmp_path / "backup", at=at),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not any(tmp_path.iterdir())


def test_a_snapshot_outlasts_the_history_and_then_lets_it_go(db, name):
    held, free = (db.create_table(name + n, hash="id:int", history=1) for n in "ab")
    held.put({"id": 1, "n": 1})
    with db.snapshot(held) as snap:
        latest = held.put({"id": 1, "n": 2})
        for _ in range(2):  # By then, the other table would have been trimmed as well.
            until_trimmed(free, 1, free.put({"id": 1}) - 1)
        assert held.get(1, at=snap) == {"id": 1, "n": 1}
    gone = until_trimmed(held, 1, snap.version)
    assert (gone.version, gone.earliest) == (latest, time_of(latest))
    named = datetime.fromisoformat(re.findall(r"\S+Z", str(gone))[-1])
    assert held.get(1, at=named) == {"id": 1, "n": 2}


def test_a_hold_ends_with_its_snapshot_or_its_client(cluster, db, name):
    db.create_table(name, hash="id:int", history=1)
    with cluster.connect() as other:
        first, second = other.snapshot(name), other.snapshot()
        assert db.admin(GetHistory(name)).holds == 2
        first.close()
        assert db.admin(GetHistory(name)).holds == 1
    assert db.admin(GetHistory(name)).holds == 0
    second.close()


def test_writes_carry_the_highest_version_that_their_client_has_read(cluster, table, monkeypatch):
    sent, make = [], WriteCall._request
    monkeypatch.setattr(WriteCall, "_request", lambda *a: sent.append(make(*a)) or sent[-1])
    with cluster.connect() as db:
        ours = db.table(table.name)
        for read in (
            lambda: ours.get(1),
            lambda: list(ours.scan(lt=2)),
            lambda: ours.put({"id": 3}),
        ):
            version = table.put({"id": 1})
            result = read()
            ours.put({"id": 25})
            assert sent[-1].seen == (result if type(result) is int else version)


def test_a_snapshot_keeps_to_the_tables_that_it_began_with(db, table, name):
    other = db.create_table(f"{name}_2", range="id:int")
    table.put({"id": 1, "in": "first"})
    other.put({"id": 1, "in": "second"})
    with db.snapshot() as before:
        db.rename_table(other.name, name, swap=True)
        with db.snapshot() as after:
            for handle in (table, db.table(name)):
                assert [row["in"] for row in handle.scan(at=before)] == ["first"]
                assert handle.get(1, at=after)["in"] == "second"
            db.drop_table(name)
            db.create_table(name, range="id:int")
            with pytest.raises(NotFound, match="dropped"):
                table.get(1, at=after)


async def test_asyncio_takes_a_snapshot_by_either_form(cluster, table):
    async with shardkv.aio.connect(cluster.address) as db:
        ours = await db.table(table.name)
        await ours.put({"id": 1})
        with pytest.raises(InvalidRequest, match="has not been taken"):
            await ours.get(1, at=db.snapshot())
        first = await db.snapshot()
        await ours.put({"id": 2})
        async with db.snapshot(ours) as second:
            await ours.delete(1)
            assert [await ours.count(at=at) for at in (first, second, None)] == [1, 2, 1]
        await first.close()


def test_a_time_is_refused_while_versions_are_far_ahead_of_the_clock(db, table, monkeypatch):
    version, clock = table.put({"id": 1}), instants.clock_version
    monkeypatch.setattr(instants, "clock_version", lambda feed: clock(feed) - 3_600 * 10**6)
    for at in datetime.now(UTC), timedelta(0):
        for read in (
            partial(table.get, 1, at=at),
            partial(table.count, at=at),
            partial(table.changes, since=at),
            partial(db.clone_table, table.name, f"{table.name}_2", at=at),
        ):
            with pytest.raises(InvalidRequest, match="versions have run ahead"):
                read()
    assert table.get(1, at=version) == {"id": 1}
