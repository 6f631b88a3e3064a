"""Handles follow a name, and no write reaches a table that has lost it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from msgspec.structs import replace

import shardkv
from shardkv import ConditionFailed, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from shardkv.internal.requests.calls import Call
from shardkv_net import feed, link
from shardkv_proto.operations import Status
from shardkv_proto.records import Renaming
from shardkv_proto.reports.queries import CopyReport, NodeReport
from shardkv_router import primaries
from tests.cli.running import Shell
from tests.client.scripted import TABLE, refused, scripted_cluster, written
from tests.waiting import wait_until

ROWS = 20


@pytest.fixture
def pair(db, name):
    """Two tables, whose rows say which they began in."""
    tables = [db.create_table(f"{name}_{side}", range="id:int", split_at=[10]) for side in "ab"]
    for side, table in zip("ab", tables, strict=True):
        table.put_many({"id": id, "side": side} for id in range(ROWS))
    return tables


def test_a_rename_takes_the_indexes_along_and_old_handles_say_where_it_went(cluster, db, name):
    sh, table = Shell(name, SHARDKV_CLUSTER=cluster.address), db.create_table(name, hash="id:int")
    table.create_index("by_tag", on="tag:str", scope="global")
    table.put({"id": 1, "tag": "x"})
    assert "renamed table" in sh.run(f"table rename T {name}_2").stderr
    with pytest.raises(NotFound, match=f"renamed to '{name}_2'"):
        table.put({"id": 2})
    renamed = db.table(f"{name}_2")
    renamed.put({"id": 3, "tag": "x"})
    assert sorted(row["id"] for row in renamed.query("by_tag", prefix="x")) == [1, 3]
    assert [each.name for each in db.tables()] == [renamed.name]
    db.create_table(name, hash="id:int", partitions=1)
    assert "already exists" in sh.error(f"table rename T {name}_2", exits=4)
    assert "no table" in sh.error("table rename T nobody --swap", exits=3)
    assert "name" in sh.error("table rename T a/b")


def test_after_a_swap_no_acknowledged_write_is_in_the_wrong_table(cluster, db, pair):
    a, b = pair
    swapped, before, after = threading.Event(), [], []

    def write(table):
        for id in count(ROWS):
            began_after = swapped.is_set()
            table.put({"id": id})
            (after if began_after else before).append(id)
            if len(after) == 10:
                return

    with cluster.connect() as other, ThreadPoolExecutor() as pool:
        writing = pool.submit(write, other.table(a.name))
        try:
            wait_until(lambda: before)
            db.rename_table(b.name, a.name, swap=True)
            left_behind = {row["id"] for row in b.scan(gte=ROWS)}
        finally:
            swapped.set()
        writing.result()
    now, old = ({row["id"] for row in table.scan(gte=ROWS)} for table in (a, b))
    assert (a.get(0)["side"], old) == ("b", left_behind)
    assert now >= set(after)
    assert sorted([*now, *old]) == before + after


async def test_a_client_with_an_old_map_is_turned_away_until_it_has_the_new(
    cluster, db, pair, monkeypatch
):
    a, b = pair
    for table in pair:
        table.create_index("here", on="side:str", scope="local")
        table.create_index("there", on="side:str", scope="global")
    take, land, withheld, turned_away = feed._take_changes, Call._land, [], asyncio.Queue()

    def note(call, flight, reply):
        if "renamed" in reply.message:
            turned_away.put_nowait(None)
        land(call, flight, reply)

    async def sides(rows):
        return {row["side"] async for row in rows}

    async def erase(table):
        assert await table.delete_range(gte=ROWS - 1) == 1
        return {(await table.get(0))["side"]}

    async def put(table):
        return {(await table.put({"id": 1, "side": "new"}, return_old=True))["side"]}

    monkeypatch.setattr(Call, "_land", note)
    async with shardkv.aio.connect(cluster.address, timeout=60) as client:
        stale = await client.table(a.name)
        its_feed = client._driver.connection().feed

        def withhold(to, update):
            return withheld.append(update) or True if to is its_feed else take(to, update)

        for side, work in zip(
            "babab",
            [
                lambda: sides(stale.scan()),
                lambda: sides(stale.query("here")),
                lambda: sides(stale.query("there")),
                lambda: erase(stale),
                lambda: put(stale),
            ],
            strict=True,
        ):
            monkeypatch.setattr(feed, "_take_changes", withhold)
            await asyncio.to_thread(db.rename_table, a.name, b.name, swap=True)
            turned_away = asyncio.Queue()
            working = asyncio.ensure_future(work())
            await asyncio.wait_for(turned_away.get(), 30)
            monkeypatch.setattr(feed, "_take_changes", take)
            while withheld:
                take(its_feed, withheld.pop(0))
            assert await working == {side}
    assert (a.count(), b.count(), a.get(1)["side"], b.get(1)["side"]) == (20, 19, "new", "a")


def test_a_scan_never_mixes_two_tables_and_a_cursor_follows_the_name(db, pair):
    a, b = pair
    rows, page = iter(a.scan()), a.scan_page(limit=5)
    assert next(rows)["side"] == "a"
    db.rename_table(a.name, b.name, swap=True)
    with pytest.raises(Unavailable, match="another table was renamed"):
        list(rows)
    assert a.scan_page(limit=1, cursor=page.cursor).rows == [{"id": 5, "side": "b"}]


def test_a_handle_whose_name_now_has_another_key_says_so(db, name):
    old = db.create_table(name, hash="id:int", partitions=1)
    db.create_table(f"{name}_new", hash="email:str", partitions=1)
    with pytest.raises(ConditionFailed):
        db.rename_table(f"{name}_new", name)
    db.rename_table(f"{name}_new", name, swap=True)
    with pytest.raises(InvalidRequest, match=r"now has the hash key \(email:str\)"):
        old.put({"id": 1})


@pytest.mark.parametrize("status", [Status.IN_DOUBT, Status.RETRY])
async def test_only_a_write_that_is_not_in_doubt_goes_on_to_the_next_table(status, monkeypatch):
    monkeypatch.setattr(link, "FIRST_CONNECTION_SECONDS", 60)
    async with scripted_cluster() as cluster:
        writing = asyncio.ensure_future((await cluster.table()).put({"id": 1}))
        _, respond = await cluster.a.next()
        cluster.a.script = lambda request: written(Status.OK) if request.layout == 2 else refused()
        renamed = Renaming(cluster.feed.map.revision + 1, "token")
        cluster.publish(
            replace(TABLE, name="old", renamed=renamed),
            replace(TABLE, id=2, layout=2, renamed=renamed),
            replace(cluster.partition(2, "a"), layout=2),
        )
        respond(refused(status))
        if status == Status.RETRY:
            assert await writing == 7
        else:
            with pytest.raises(OutcomeUnknown, match="another table was renamed"):
                await writing
            assert {request.layout for request in cluster.a.seen} == {1}


async def test_a_rename_is_answered_only_once_a_serving_primary_has_it(monkeypatch):
    def report(revision, serving):
        copy = CopyReport(1, "whole", 0, 0, serving=serving)
        return {"a": NodeReport(revision, 0, 0, 0, [copy])}

    class Peers:
        answers = iter([{}, report(8, True), report(9, False), report(9, True)])

        async def inspect_nodes(self, cluster_map):
            return next(self.answers, {})

    async with scripted_cluster() as cluster:
        cluster.publish(replace(TABLE, renamed=Renaming(9, "token")))
        monkeypatch.setattr(primaries, "PATIENCE_S", 60)
        await primaries.until_renamed(Peers(), cluster.feed.map, "token")
        assert list(Peers.answers) == []
        monkeypatch.setattr(primaries, "PATIENCE_S", 0)
        with pytest.raises(OutcomeUnknown, match="partition 1 of t has not confirmed"):
            await primaries.until_renamed(Peers(), cluster.feed.map, "token")
