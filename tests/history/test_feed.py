import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import pytest

import shardkv
from shardkv import HistoryGone, InvalidRequest, ModelMismatch, NotFound
from shardkv.internal.history import merge
from shardkv.internal.history.cursors import Cursors, Place
from tests.history.reading import replay, rows_by_key, summary, take, until_trimmed
from tests.reshaping.plans import meanwhile
from tests.waiting import wait_until


@pytest.fixture
def table(db, name):
    return db.create_table(name, hash="user:str", sort="n:int", partitions=6)


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(merge, "BUFFER_BYTES", 1)
    monkeypatch.setattr(merge, "PAGE_BYTES_MIN", 1)
    monkeypatch.setattr(merge, "PACE_SECONDS", 0)


def test_every_kind_of_change_comes_with_the_row_before_and_after(table):
    first, second, third = ({"user": "ada", "n": 1, "v": v} for v in (1, 2, 3))
    table.put(first)
    with table.changes() as feed:
        version = table.put(second)
        table.delete(("ada", 1))
        table.delete(("ada", 1))
        table.put(third)
        table.delete_range(prefix="ada")
        table.put(first, ttl=0.05)
        changes = take(feed, 6)
        assert feed.poll() == []
    assert summary(changes) == [
        ("update", ("ada", 1), first, second),
        ("delete", ("ada", 1), second, None),
        ("insert", ("ada", 1), None, third),
        ("delete", ("ada", 1), third, None),
        ("insert", ("ada", 1), None, first),
        ("expire", ("ada", 1), first, None),
    ]
    assert (changes[0].table, changes[0].version) == (table.name, version)
    assert changes[0].new.version == changes[1].old.version == version


def test_any_cursor_resumes_exactly_even_within_a_version(db, table, name, request):
    other = db.create_table(f"{name}_2", hash="id:int", partitions=3)
    with db.snapshot() as snap:
        for user in "ab":
            with table.atomic() as batch:
                for n in range(3):
                    batch.put({"user": user, "n": n})
            other.put_many({"id": id, "by": user} for id in range(3))
    whole = list(db.changes(name, other.name, since=snap, follow=False))
    assert len(whole) == 12
    assert [change.ends_version for change in whole[:3]] == [False, False, True]
    for change, following in pairwise(whole):
        assert change.version <= following.version
        assert change.ends_version == (change.version < following.version)
    request.getfixturevalue("tiny_pages")
    for count, change in enumerate(whole, 1):
        feed = db.changes(other, table, since=change.cursor, follow=False)
        assert feed.cursor == change.cursor
        assert [(c, c.cursor) for c in feed] == [(c, c.cursor) for c in whole[count:]]


def test_a_snapshot_and_its_feed_rebuild_a_table_under_load(cluster, db, table):
    def churn(number):
        table.put_many({"user": str(u), "n": number % 3, "v": number} for u in range(10))
        table.delete((str(number % 10), 0))

    with cluster.connect() as other, meanwhile(churn, churn):
        with other.snapshot() as snap:
            mirror = rows_by_key(table, at=snap)
        with other.changes(table.name, since=snap) as feed:
            replay(mirror, take(feed, 300))
    replay(mirror, table.changes(since=feed.cursor, follow=False))
    assert mirror == rows_by_key(table)


def test_the_largest_rows_pass_in_several_pages(table):
    rows = [{"user": "ada", "n": n, "data": bytes([n]) * 1_000_000} for n in range(4)]
    table.put_many(rows)
    with table.changes() as feed:
        table.delete_range(prefix="ada")
        assert [change.old for change in take(feed, 4)] == rows


def test_history_that_is_trimmed_under_a_reader_is_an_error_and_no_gap(db, name):
    table = db.create_table(name, hash="id:int", history=1)
    feed = table.changes()
    until_trimmed(table, 1, table.put({"id": 1}) - 1)
    table.put({"id": 2})
    for read in (lambda: next(feed), lambda: next(feed), lambda: table.changes(since=feed.cursor)):
        with pytest.raises(HistoryGone, match="the earliest time"):
            read()


def test_an_idle_table_s_cursor_never_grows_old(db, name):
    table = db.create_table(name, hash="id:int", history=1)
    with table.changes() as feed:
        version = table.put({"id": 1})
        cursor = next(feed).cursor
    until_trimmed(table, 1, version - 1)
    table.put({"id": 2})
    assert [change.key for change in table.changes(since=cursor, follow=False)] == [(2,)]


def test_an_idle_feed_moves_its_cursor_and_can_be_stopped(table, monkeypatch):
    monkeypatch.setattr(merge, "WAIT_SECONDS", 0.05)
    feed = table.changes()
    first = feed.cursor
    wait_until(lambda: feed.poll(0.05) == [] and feed.cursor != first)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, feed)
        wait_until(lambda: feed._reader._merge._sleepers)
        feed.close()
        assert reading.result() == []
    assert feed.ended
    table.put({"user": "ada", "n": 1})
    assert len(list(table.changes(since=feed.cursor, follow=False))) == 1


def test_waiting_feeds_hold_up_no_other_call(cluster, table, monkeypatch):
    monkeypatch.setattr(merge, "WAIT_SECONDS", 10)
    with cluster.connect(route="router", timeout=8) as db:
        feeds = [db.changes(table.name) for _ in range(20)]
        assert [feed.poll() for feed in feeds] == [[]] * 20
        version = db.table(table.name).put({"user": "ada", "n": 1})
        assert {next(feed).version for feed in feeds} == {version}


def test_a_bad_cursor_is_refused_by_name(db, table, name):
    other = db.create_table(f"{name}_2", hash="id:int")
    cursor = table.changes().cursor
    foreign = Cursors("another", [table.record.id]).encode(Place(1))
    table.put_many({"user": "ada", "n": n} for n in range(2))
    for since in ("", "5m", cursor[:-1], cursor + "A", "c1_é", table.scan_page(limit=1).cursor):
        with pytest.raises(InvalidRequest, match="malformed"):
            table.changes(since=since)
    with pytest.raises(InvalidRequest, match="another cluster"):
        table.changes(since=foreign)
    for tables in ([other], [table, other]):
        with pytest.raises(InvalidRequest, match="another table"):
            db.changes(*tables, since=cursor)
    db.drop_table(name)
    with pytest.raises(InvalidRequest, match="earlier table"):
        db.create_table(name, hash="user:str", sort="n:int").changes(since=cursor)


def test_what_has_no_feed_is_refused(db, name):
    with pytest.raises(InvalidRequest, match="counters"):
        db.create_table(name, counters="id:str").changes()
    with pytest.raises(InvalidRequest, match="name the tables"):
        db.changes()
    with pytest.raises(NotFound):
        db.changes("absent")


def test_a_feed_ends_when_its_table_is_renamed_or_dropped(db, table, name):
    feed = table.changes()
    assert feed.poll() == []
    db.rename_table(name, f"{name}_2")
    with pytest.raises(NotFound, match="renamed"):
        next(feed)
    feed = db.changes(f"{name}_2", since=feed.cursor)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(next, feed)
        db.drop_table(f"{name}_2")
        with pytest.raises(NotFound, match="dropped"):
            reading.result()


@dataclass
class Post:
    user: str
    n: int
    likes: int = 0


def test_typed_rows_and_one_that_does_not_fit(db, table):
    with db.table(table.name, model=Post).changes() as feed:
        table.put({"user": "ada", "n": 1, "likes": "many"})
        table.put({"user": "ada", "n": 1, "likes": 2})
        misfit, fitting = take(feed, 2)
    assert (misfit.old, fitting.new) == (None, Post("ada", 1, 2))
    with pytest.raises(ModelMismatch):
        assert misfit.new


async def test_an_asyncio_feed_begins_at_its_call_and_survives_cancellation(cluster, table):
    async with shardkv.aio.connect(cluster.address) as db:
        ours = await db.table(table.name)
        await ours.put({"user": "before", "n": 1})
        feed = ours.changes()
        await ours.put({"user": "after", "n": 1})
        assert (await anext(feed)).key == ("after", 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(feed), 0.01)
        await ours.put({"user": "later", "n": 1})
        assert (await anext(feed)).key == ("later", 1)


async def test_an_asyncio_feed_has_what_a_blocking_call_wrote_before_its_first_read(cluster, table):
    async with shardkv.aio.connect(cluster.address) as db:
        feed = (await db.table(table.name)).changes(follow=False)
        table.put({"user": "after", "n": 1})
        assert [change.key async for change in feed] == [("after", 1)]
