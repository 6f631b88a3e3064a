"""Calls and streams, against a real port whose handlers the test decides."""

import asyncio
import socket
from functools import partial

import pytest

from shardkv import Error, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from shardkv_gateway import streams as served
from shardkv_gateway.budget import HELD_BYTES_MAX, OVERLOADED
from shardkv_gateway.listener import Port
from shardkv_gateway.tokens import Gate
from shardkv_net import commands, wire
from shardkv_net.credentials import PLAIN
from shardkv_net.feed import MapFeed
from shardkv_net.streams import open_stream
from shardkv_proto.limits import MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.protocol import Service
from shardkv_proto.requests import Greeting
from tests.client.test_session import until

MB = 1 << 20


@pytest.fixture
async def port():
    port = Port("127.0.0.1:0", PLAIN, Gate(MapFeed(), members=True))
    await port.start()
    yield port
    await port.stop(None)


def call(port, answer, json=b"", before=()):
    port.add_stream(Service.COMMAND, partial(served.answer_call, answer))
    return commands.send([*before, port.address], PLAIN, Service.COMMAND, commands.Call(json))


async def echo(call):
    return call.json


async def test_a_call_passes_a_dead_address_and_leaves_nothing_charged(port):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        assert await call(port, echo, bytes(5 * MB), [address]) == bytes(5 * MB)
        with pytest.raises(Unavailable, match="connection refused"):
            await commands.send([address], PLAIN, Service.COMMAND, commands.Call(b""))
    await until(lambda: (port.budget.held_bytes, port.budget.overhead_bytes) == (0, 0))


async def test_the_servers_error_is_raised_in_the_caller(port):
    async def refuse(call):
        raise NotFound("no such table")

    with pytest.raises(NotFound, match=r"^no such table$"):
        await call(port, refuse)


async def test_messages_past_the_limits_are_errors(port):
    async def answer_at_length(call):
        return bytes(MESSAGE_BYTES_MAX)

    with pytest.raises(InvalidRequest, match="the limit is 8,388,608"):
        await call(port, echo, bytes(REQUEST_BYTES_MAX))
    with pytest.raises(Error, match="the limit is 33,554,432"):
        await call(port, answer_at_length)


async def test_with_no_room_a_command_is_not_applied_and_an_answer_is_in_doubt(port):
    taken = []

    async def answer(call):
        taken.append(call.json)
        return bytes(MB if call.json == b"large" else 1)

    port.budget.held_bytes = HELD_BYTES_MAX
    with pytest.raises(Unavailable, match=OVERLOADED):
        await call(port, answer, bytes(5 * MB))
    with pytest.raises(OutcomeUnknown, match=OVERLOADED):
        await call(port, answer, b"large")
    assert await call(port, answer, b"small") == bytes(1)
    assert taken == [b"large", b"small"]


@pytest.mark.parametrize("leaver", ["caller", "server"])
async def test_either_end_learns_that_the_other_has_gone(port, leaver):
    working = []

    async def work(call):
        working.append(asyncio.current_task())
        await asyncio.Event().wait()

    calling = asyncio.create_task(call(port, work))
    await until(lambda: working)
    if leaver == "caller":
        calling.cancel()
        await until(working[0].cancelled)
    else:
        await port.stop(None)
        with pytest.raises(OutcomeUnknown, match="did not answer"):
            await calling


async def test_a_call_outlasts_many_beats_but_not_silence(port, monkeypatch):
    async def answer_slowly(call):
        await asyncio.sleep(20 * wire.BEAT_SECONDS)
        return b"done"

    async def freeze(accepted, token):
        accepted.send(wire.frame(Greeting()))
        await asyncio.Event().wait()

    monkeypatch.setattr(wire, "BEAT_SECONDS", 0.005)
    assert await call(port, answer_slowly) == b"done"
    port.services[Service.NODE] = freeze
    with pytest.raises(OutcomeUnknown, match="no answer"):
        await commands.send([port.address], PLAIN, Service.NODE, commands.Call(b""))


async def test_a_sender_waits_for_a_slow_receiver(port):
    sent = []

    async def count(stream):
        stream.stop_receiving()
        for number in range(50):
            stream.send((number, bytes(MB)))
            sent.append(number)
            await stream.drained()

    port.add_stream(Service.MAP, count)
    async with open_stream(port.address, PLAIN, Service.MAP) as stream:
        for number in range(50):
            assert (await stream.receive(tuple[int, bytes]))[0] == number
            assert len(sent) < number + 20
            assert port.budget.held_bytes < 2 * MB
            for _ in range(20):
                await asyncio.sleep(0)


async def test_a_caller_that_stays_after_its_answer_is_dropped(port, monkeypatch):
    monkeypatch.setattr(served, "LINGER_SECONDS", 0)
    port.add_stream(Service.COMMAND, partial(served.answer_call, echo))
    async with open_stream(port.address, PLAIN, Service.COMMAND) as stream:
        stream.send(commands.Call(b"once"))
        assert await stream.receive(bytes) == b"once"
        with pytest.raises(wire.Broken):
            await stream.receive(bytes)
