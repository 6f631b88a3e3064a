"""Addresses, following the map, and the way to the controller."""

import asyncio
import gc
import os
import socket
import time

import msgspec
import pytest
import uvloop

import shardkv
from shardkv import Error, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from shardkv_deploy import authority
from shardkv_gateway.budget import HELD_BYTES_MAX
from shardkv_gateway.listener import Port
from shardkv_gateway.tokens import Gate
from shardkv_net.addresses import advertised, parse_addresses
from shardkv_net.credentials import PLAIN, Credentials
from shardkv_net.dialing import Untrusted
from shardkv_net.feed import MapFeed, follow, introduce
from shardkv_net.link import Link
from shardkv_proto import admin, records
from shardkv_proto.errors import UnknownFormat
from tests.client.scripted import TABLE, scripted_cluster
from tests.deadlines import hurried


@pytest.fixture
def closed_address():
    with socket.socket() as bound:  # Bound but not listening, so it refuses and stays ours.
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
async def following():
    tasks = []

    def start(*addresses, as_member=False):
        feed = MapFeed()
        tasks.append(asyncio.create_task(follow(feed, addresses, PLAIN, as_member=as_member)))
        return feed

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def until(feed, condition):
    async with asyncio.timeout(30):
        while not condition():
            await feed.changed()


@pytest.mark.parametrize("text", ["", "host", ":1", "a:b", "a:65536", "a:1,", "::1:80", "a/b:1"])
def test_malformed_addresses_are_refused(text):
    with pytest.raises(InvalidRequest, match="HOST:PORT"):
        shardkv.connect(text)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": float("nan")}, {"route": "x"}])
def test_bad_settings_are_refused(options):
    with pytest.raises(InvalidRequest):
        shardkv.connect(**options)


def test_addresses_are_parsed_and_advertised():
    assert parse_addresses("a:1, [::1]:2") == ["a:1", "[::1]:2"]
    assert advertised("127.0.0.1:5", None) == "127.0.0.1:5"
    assert advertised("0.0.0.0:5", None) == f"{socket.gethostname()}:5"
    assert advertised("0.0.0.0:5", "db") == "db:5"
    assert advertised("0.0.0.0:5", "[::1]") == "[::1]:5"
    assert advertised("0.0.0.0:5", "db:6") == "db:6"


async def test_a_port_in_use_is_an_error(scripted):
    with pytest.raises(Error, match=f"{scripted.address}: Address already in use$"):
        Port(scripted.address, PLAIN, Gate(scripted.feed))


async def test_a_tls_server_is_recognised_without_the_loops_threads(tmp_path, monkeypatch):
    authority.create(tmp_path, ["a"])
    port = Port("127.0.0.1:0", Credentials.of_member(tmp_path / "members/a"), Gate(MapFeed()))
    await port.start()
    for threaded in ("getaddrinfo", "run_in_executor", "sock_connect"):
        monkeypatch.setattr(asyncio.get_running_loop(), threaded, None)
    try:
        with pytest.raises(Untrusted, match="it needs TLS"):
            await introduce(port.address.replace("127.0.0.1", "localhost"), PLAIN)
    finally:
        monkeypatch.undo()
        await port.stop(None)


def test_no_cluster_fails_without_waiting_for_the_timeout(closed_address, monkeypatch):
    monkeypatch.setenv("SHARDKV_CLUSTER", closed_address)
    expected = rf"no cluster at {closed_address} \(connection refused\); `shardkv up` starts one"
    with shardkv.connect(timeout=3600) as db:
        for call in (db.status, db.tables):
            with pytest.raises(Unavailable, match=expected):
                call()


async def test_any_one_address_is_enough(scripted, closed_address):
    table = await scripted.table([closed_address, scripted.b.address])
    assert table.record == TABLE


async def test_a_follower_gets_changes_and_knows_when_its_source_is_cut_off(scripted, following):
    feed = following(scripted.address)
    await until(feed, lambda: feed.live)
    scripted.publish(scripted.partition(2, "b"), deleted=["partition-1"])
    await feed.reached(scripted.feed.map.revision)
    assert feed.map.encoded == scripted.feed.map.encoded
    scripted.feed.set_live(False)
    await until(feed, lambda: not feed.live)
    scripted.feed.set_live(True)
    await until(feed, lambda: feed.live)


async def test_a_follower_takes_neither_a_foreign_map_nor_an_older_one(scripted, following):
    async with scripted_cluster("theirs") as foreign, scripted_cluster() as behind:
        scripted.publish()
        for _ in range(3):
            foreign.publish()
        scripted.feed.set_live(False)
        feed = following(scripted.address, foreign.address, behind.address)
        await until(feed, lambda: feed.source == scripted.b.address)  # The last of a round.
        assert "belongs to cluster theirs" in feed.failures[foreign.address]
        assert feed.map.encoded == scripted.feed.map.encoded


async def test_a_map_larger_than_the_room_for_replies_is_still_sent(scripted, following):
    scripted.change_node("a", fault="x" * (HELD_BYTES_MAX * 2 // 3))
    feed = following(scripted.address)
    await until(feed, lambda: feed.live)
    assert feed.map.encoded == scripted.feed.map.encoded


async def test_a_follower_ends_at_a_record_that_it_cannot_read(scripted):
    """It would otherwise go on with its old map, and say nothing."""
    key = records.key_of(TABLE)
    stored = msgspec.json.decode(scripted.feed.map.encoded[key])
    scripted.feed.map.encoded[key] = msgspec.json.encode(stored | {"format": records.FORMAT + 1})
    with pytest.raises(UnknownFormat):
        await asyncio.wait_for(follow(MapFeed(), [scripted.address], PLAIN), 30)


async def test_nodes_follow_only_routers(scripted, following):
    feed = following(scripted.a.address, as_member=True)
    await until(feed, lambda: feed.failures)
    assert (feed.map.revision, feed.source) == (0, None)


async def test_a_table_is_missing_only_once_the_map_has_caught_up(scripted):
    db = await scripted.connect()
    await db.table("t")

    async def ahead_of_the_map(command):
        renamed = msgspec.structs.replace(TABLE, name="new")
        asyncio.get_running_loop().call_later(0.05, scripted.publish, renamed)
        return admin.Revision(scripted.feed.map.revision + 1)

    scripted.on_command = ahead_of_the_map
    assert (await db.table("new")).name == "new"


async def test_an_inherited_map_is_renewed_though_the_given_address_has_gone(
    scripted, closed_address
):
    parent, child = await scripted.connect(), await scripted.connect(closed_address)
    await parent.table("t")
    child._driver._inherited = parent._driver.opened  # As a fork leaves it.
    await parent.close()
    scripted.publish(msgspec.structs.replace(TABLE, name="new"))
    assert (await child.table("new")).name == "new"


async def test_without_a_controller_the_map_is_trusted_and_commands_fail(scripted):
    async def no_controller(command):
        raise Unavailable("no router is the controller")

    scripted.on_command = no_controller
    db = await scripted.connect(scripted.a.address)
    with pytest.raises(NotFound, match="did you mean 't'"):
        await db.table("tt")
    with hurried(db, 2), pytest.raises(Unavailable, match="no router is the controller"):
        await db.admin(admin.GetRevision())


async def test_a_command_that_was_not_answered_is_in_doubt(scripted):
    scripted.on_command = lambda _: asyncio.Event().wait()
    db = await scripted.connect()
    await db.table("t")
    with hurried(db, 0.3):
        results = await asyncio.gather(
            db.create_table("u", hash="id:int"), db.status(), return_exceptions=True
        )
    assert list(map(type, results)) == [OutcomeUnknown, Unavailable]


def test_a_dial_that_is_cancelled_closes_no_other_file():
    """Older releases of uvloop closed its descriptor twice, by when it could be another's."""

    async def cancel_at_each_turn(address):
        for turns in range(1, 10):
            dialing = asyncio.create_task(introduce(address, PLAIN))
            for _ in range(turns):
                await asyncio.sleep(0)
            dialing.cancel()
            await asyncio.wait([dialing])
            others = os.pipe()
            del dialing
            await asyncio.sleep(0)
            gc.collect(1)
            for descriptor in others:
                os.close(descriptor)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        uvloop.run(cancel_at_each_turn(f"127.0.0.1:{silent.getsockname()[1]}"))


async def test_a_link_ends_whenever_it_is_closed():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        for turns in range(200):
            link = Link(lambda: [address], lambda _: True, PLAIN)
            for _ in range(turns % 20):
                await asyncio.sleep(0)
                time.sleep(0.001)  # The network gets on, and the loop does not.
            link.close("closed")
            await asyncio.wait([link.task], timeout=30)
            assert link.task.done()
