"""Wires, and what a server holds for one session whatever its client asks."""

import asyncio
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest
from msgspec.msgpack import decode

from shardkv_gateway import budget as budgets
from shardkv_gateway import listener as ports
from shardkv_gateway import session as sessions
from shardkv_gateway.budget import HELD_BYTES_MAX, OVERDRAFT_BYTES_MAX, OVERLOADED
from shardkv_gateway.session import SESSION_BYTES_MAX, SESSION_READS_MAX, Session
from shardkv_gateway.tokens import Gate
from shardkv_net import sockets, wire
from shardkv_net.addresses import split_address
from shardkv_net.credentials import PLAIN
from shardkv_net.dialing import dial
from shardkv_net.feed import MapFeed
from shardkv_net.link import Link, decode_reply
from shardkv_net.wire import KNOCK, Broken, Wire, frame
from shardkv_proto.limits import BATCH_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.protocol import Service
from shardkv_proto.requests import Gets, Greeting, Hello, Query, Reply, Request, Scan, Writes

READS = 100
SCAN = Scan(b"", b"z")
FULL = Reply(values=[bytes(BATCH_BYTES_MAX)])
KERNEL_REPLIES_MAX = 4  # What the sockets' own buffers may take.


class Server:
    """A real port, whose sessions answer as `handle` does: at first, with a full batch."""

    def __init__(self, stack):
        self.sessions, self.taken = [], []
        self.port = ports.Port("127.0.0.1:0", PLAIN, Gate(MapFeed()))
        self.port.services[Service.SESSION] = self._converse
        self.budget, self._stack = self.port.budget, stack

    def handle(self, request, respond):
        asyncio.get_running_loop().call_soon(respond, FULL)

    async def _converse(self, wire, token):
        def take(request, respond):
            self.taken.append(request.id)
            self.handle(request, respond)

        self.sessions.append(session := Session(wire, take))
        try:
            await session.run("node")
        finally:
            self.sessions.remove(session)

    async def connect(self, *messages):
        """A client that sends all at once, and reads only when told to."""
        reader, writer = await asyncio.open_connection(*split_address(self.port.address))
        self._stack.callback(lambda: writer.transport.abort())  # It closes if it is collected.
        writer.write(KNOCK + b"".join(map(frame, messages)))
        return reader, writer

    async def ask(self, body):
        requests = (Request("node", 1, body, number) for number in range(READS))
        reader, writer = await self.connect(Hello(Service.SESSION, {}), *requests)
        assert decode(await read(reader), type=Greeting) == Greeting("node")
        return reader, writer

    async def link(self):
        link = Link(lambda: [self.port.address], lambda _: True, PLAIN)
        self._stack.push_async_callback(asyncio.wait, [link.task])
        self._stack.callback(link.close, "closed")
        await until(lambda: self.sessions and link._wire)
        return link


@pytest.fixture
async def server():
    async with AsyncExitStack() as stack:
        server = Server(stack)
        await server.port.start()
        stack.push_async_callback(server.port.stop, None)
        yield server


async def read(reader):
    while not (length := int.from_bytes(await reader.readexactly(4))):
        pass
    return await reader.readexactly(length)


async def answered(reader):
    return [decode_reply(await read(reader))[0] for _ in range(READS)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def send(link, body=SCAN):
    request, reply = Request("node", 1, body), asyncio.get_running_loop().create_future()
    link.send(request, reply.set_result)
    return request, reply


@pytest.mark.parametrize("body", [Gets([b"p"]), SCAN, Query(1, [], SCAN)])
async def test_small_reads_with_large_replies_are_taken_a_few_at_a_time(server, body):
    reader, _ = await server.ask(body)
    await until(lambda: server.budget.held_bytes >= SESSION_BYTES_MAX)
    for _ in range(READS):
        await asyncio.sleep(0)
    unsent_max = SESSION_BYTES_MAX // BATCH_BYTES_MAX + KERNEL_REPLIES_MAX
    assert len(server.taken) <= SESSION_READS_MAX + unsent_max
    assert await answered(reader) == list(range(READS))
    await until(lambda: server.budget.held_bytes == 0)


@pytest.fixture
def no_beats(monkeypatch):
    """A test that needs one calls for it."""
    monkeypatch.setattr(wire, "BEAT_SECONDS", 3600)


async def half_send(server, size_bytes):
    reader, writer = await server.connect(Hello(Service.SESSION, {}))
    await read(reader)
    writer.write(size_bytes.to_bytes(4) + bytes(100))
    return writer


async def fill_with_half_sent_requests(server):
    """Until a full batch has no room."""
    writers = []
    while HELD_BYTES_MAX - (held := server.budget.held_bytes) >= 2 * BATCH_BYTES_MAX:
        writers.append(await half_send(server, BATCH_BYTES_MAX - 4))
        await until(lambda: server.budget.held_bytes > held)
    return writers


async def test_readers_that_stall_share_one_bound_and_small_replies_still_pass(server, no_beats):
    stalled = [await server.ask(SCAN) for _ in range(30)]
    await until(lambda: server.budget.is_short)
    server.handle = lambda request, respond: respond(Reply(values=[bytes(10_000)]))
    assert (await send(await server.link())[1]).status == Status.OK
    assert server.budget.held_bytes <= HELD_BYTES_MAX + OVERDRAFT_BYTES_MAX
    for _, writer in stalled:
        writer.transport.abort()
    await until(lambda: server.budget.held_bytes == 0)


async def test_what_has_no_room_is_refused_and_the_session_goes_on(server, no_beats):
    link = await server.link()
    writers = await fill_with_half_sent_requests(server)
    link.withdraw(send(link)[0])
    large, small = send(link, Gets([bytes(3 << 20)]))[1], send(link, Writes(b"", []))[1]
    assert ((await large).status, (await large).message) == (Status.RETRY, OVERLOADED)
    assert (await small).status == Status.IN_DOUBT  # It was done, but its reply had no room.
    assert (await send(link)[1]).status == Status.RETRY
    assert server.taken == [1, 3, 4]
    for writer in writers:
        writer.close()
    await until(lambda: server.budget.held_bytes == 0)
    assert (await send(link, Gets([bytes(3 << 20)]))[1]).values == FULL.values


@pytest.mark.parametrize("stall", ["reading", "writing"])
async def test_stalled_callers_make_way_for_one_that_is_refused(server, no_beats, stall):
    link, large = await server.link(), Gets([bytes(7 << 20)])
    if stall == "writing":
        await fill_with_half_sent_requests(server)
    else:
        for _ in range(5):
            await server.ask(SCAN)
        await until(lambda: server.budget.held_bytes > HELD_BYTES_MAX * 3 // 4)
    crowd, refusals = len(server.sessions), 0
    while (await send(link, large)[1]).status != Status.OK:
        refusals += 1
        server.budget._beat()
    assert budgets.STALL_BEATS_MAX_WHEN_SHORT <= refusals < budgets.STALL_BEATS_MAX
    assert len(server.sessions) < crowd


async def test_slow_callers_are_kept_however_short_the_room(server, no_beats):
    request, step = frame(Request("node", 1, Gets([bytes(BATCH_BYTES_MAX)]), 7)), 128 << 10
    reader, writer = await server.connect(Hello(Service.SESSION, {}))
    await read(reader)
    (account,), received = server.budget.accounts, b""

    async def beat_once_past(moved_bytes):
        await until(lambda: account.moved_bytes > moved_bytes)
        server.budget.is_short = True
        server.budget._beat()

    for start in range(0, len(request), step):
        moved_bytes = account.moved_bytes
        writer.write(request[start : start + step])
        await beat_once_past(moved_bytes)
    expected = frame((7, FULL))
    while len(received := received.lstrip(b"\0")) < len(expected) - 1:
        moved_bytes = account.moved_bytes
        while account.moved_bytes == moved_bytes and len(received) < len(expected) - 1:
            received = (received + await reader.read(step)).lstrip(b"\0")
            assert not reader.at_eof()
        await beat_once_past(moved_bytes - 1)
    assert received == expected.lstrip(b"\0")


async def test_requests_stay_charged_after_their_caller_has_gone(server, no_beats):
    open_requests = []
    server.handle = lambda request, respond: open_requests.append(respond)
    request = Request("node", 1, Writes(bytes(1 << 20), []))
    _, writer = await server.connect(Hello(Service.SESSION, {}), request, request)
    await until(lambda: len(open_requests) == 2)
    writer.transport.abort()
    await until(lambda: not server.sessions)
    open_requests[0](FULL)
    assert 1 << 20 < server.budget.held_bytes < 2 << 20
    for _ in range(budgets.STALL_BEATS_MAX + 1):  # The other is never answered.
        server.budget._beat()
    assert (server.budget.held_bytes, server.budget.accounts) == (0, set())


async def test_a_full_port_refuses_connections_until_some_fall_silent(server, no_beats):
    silent, _ = await server.connect(Hello(Service.SESSION, {}))
    await read(silent)
    server.budget.overhead_bytes_max = server.budget.overhead_bytes
    with pytest.raises(Broken):
        async with dial(server.port.address, PLAIN, Service.SESSION):
            pass
    for _ in range(budgets.STALL_BEATS_MAX_WHEN_SHORT + 2):
        server.budget._beat()
    async with dial(server.port.address, PLAIN, Service.SESSION) as (_, greeting):
        assert greeting.node == "node"
    assert set(await silent.read()) <= {0}


async def test_a_finishing_session_answers_what_it_took_and_refuses_the_rest(server):
    open_requests = []
    server.handle = lambda request, respond: open_requests.append(respond)
    link = await server.link()
    _, taken = send(link)
    await until(lambda: open_requests)
    (session,) = server.sessions
    session.finish(Reply(Status.RETRY, "stopping"))
    assert (await send(link)[1]).message == "stopping"
    open_requests[0](Reply(count=7))
    assert (await taken).count == 7
    await until(lambda: session not in server.sessions)


async def test_what_a_full_wire_has_not_taken_can_be_withdrawn(server):
    server.handle = lambda request, respond: None
    link, large = await server.link(), Gets([bytes(REQUEST_BYTES_MAX // 2)])
    sent = [send(link, large) for _ in range(20)]
    assert (link.withdraw(sent[0][0]), link.withdraw(sent[-1][0])) == (False, True)
    await until(lambda: len(server.taken) > 1)
    await server.port.stop(None)
    assert ((await sent[1][1]).status, (await sent[-2][1]).status) == (
        Status.IN_DOUBT,
        Status.RETRY,
    )


async def test_a_request_past_the_limit_leaves_the_session_to_others(server):
    link = await server.link()
    assert "the limit is 8,388,608" in (await send(link, Gets([bytes(8 << 20)]))[1]).message
    assert (await send(link)[1]).status == Status.OK


@pytest.mark.parametrize(
    ("hello", "refusal"),
    [
        ("hi", "the hello is malformed"),
        (Hello("other", {}), "no such service"),
        (
            Hello(Service.SESSION, {"shardkv-protocol": "98-99 9.0"}),
            "program (shardkv 9.0) is too new",
        ),
    ],
)
async def test_a_caller_that_is_turned_away_is_told_why(server, hello, refusal):
    reader, _ = await server.connect(hello)
    assert refusal in decode(await read(reader), type=Greeting).refusal
    assert await reader.read() == b""


async def test_a_stranger_cannot_make_a_server_hold_a_large_frame(server):
    reader, writer = await server.connect()
    writer.write((1 << 20).to_bytes(4))
    assert await asyncio.wait_for(reader.read(), 20) == b""


async def test_a_silent_caller_is_dropped(server, monkeypatch):
    monkeypatch.setattr(wire, "BEAT_SECONDS", 0.001)
    reader, _ = await server.connect(Hello(Service.SESSION, {}))
    await read(reader)
    assert set(await reader.read()) == {0}  # Its beats, and then the end.


async def test_a_paused_session_is_kept_for_as_long_as_its_client_takes_replies(
    server, monkeypatch
):
    monkeypatch.setattr(wire, "BEAT_SECONDS", 0.001)
    monkeypatch.setattr(sessions, "CALLER_SILENCE_BEATS_MAX", 10)
    open_requests = []
    server.handle = lambda request, respond: open_requests.append(respond)
    reader, _ = await server.ask(SCAN)
    assert await reader.readexactly(4 * 50) == bytes(4 * 50)  # It hears none of ours meanwhile.
    for respond in list(open_requests):
        respond(FULL)
    await until(lambda: not server.sessions)


async def test_a_name_is_reached_past_a_silent_address_and_a_busy_executor(server, monkeypatch):
    loop, real = asyncio.get_running_loop(), socket.getaddrinfo
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, ThreadPoolExecutor(1) as pool:
        addresses = [full.getsockname(), split_address(server.port.address)]

        def look_up(host, port, flags=0, **options):
            if flags:
                return real(host, port, flags=flags, **options)
            return [real(*address, **options)[0] for address in addresses]

        with socket.create_connection(full.getsockname()):
            monkeypatch.setattr(socket, "getaddrinfo", look_up)
            loop.set_default_executor(pool)
            pool.submit((done := threading.Event()).wait)
            try:
                async with dial("db.invalid:1", PLAIN, Service.SESSION) as (_, greeting):
                    assert greeting.node == "node"
            finally:
                done.set()


async def test_a_sluggish_loop_gets_the_turns_that_connecting_takes(server, monkeypatch):
    loop, turns = asyncio.get_running_loop(), itertools.count()
    real_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: real_time() + 1000 * next(turns))
    monkeypatch.setattr(ports, "_PATIENCE_SECONDS", None)
    monkeypatch.setattr(sessions, "CALLER_SILENCE_BEATS_MAX", 10**9)
    monkeypatch.setattr(sockets, "CONNECT_SECONDS", 999)
    monkeypatch.setattr(sockets, "RESOLVE_SECONDS", 999)
    async with dial(server.port.address, PLAIN, Service.SESSION, 999) as (_, greeting):
        assert greeting.node == "node"


async def wires():
    loop = asyncio.get_running_loop()
    return [(await loop.create_connection(Wire, sock=end))[1] for end in socket.socketpair()]


async def test_beats_keep_an_idle_wire_and_silence_breaks_it(monkeypatch):
    monkeypatch.setattr(wire, "BEAT_SECONDS", 0.005)
    one, other = await wires()
    beats, heard = [], one.data_received
    one.data_received = lambda data: (beats.append(data), heard(data))
    ends = [asyncio.create_task(each.carry(print, 100, 5)) for each in (one, other)]
    await until(lambda: len(beats) > 20 or ends[0].done())
    assert not ends[0].done()
    ends[1].cancel()
    with pytest.raises(Broken, match="no answer"):
        await ends[0]
    other.abort()


async def test_a_flood_of_frames_gives_the_loop_its_turns():
    one, other = await wires()
    received = []
    carrying = asyncio.create_task(one.carry(lambda each: received.append(decode(each)), 100, 60))
    await asyncio.sleep(0)
    for first in (0, 500):
        one.data_received(b"".join(map(frame, range(first, first + 500))))
    assert len(received) == wire.TURN_FRAMES_MAX
    await until(lambda: received == list(range(1_000)))
    other.abort()
    with pytest.raises(Broken):
        await carrying


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 5, 64, 10_000])
async def test_frames_arrive_whole_however_they_are_cut(piece_bytes):
    one, other = await wires()
    messages, received = [b"x" * size for size in (0, 1, 250, 0, 1000, 2)], []
    carrying = asyncio.create_task(one.carry(lambda each: received.append(decode(each)), 2000, 60))
    await asyncio.sleep(0)
    stream = bytes(4).join(map(frame, messages))
    for at in range(0, len(stream), piece_bytes):
        one.data_received(stream[at : at + piece_bytes])
    assert received == messages
    one.data_received(b"\0\0\0\1\xc1" + frame(b"late"))
    with pytest.raises(Broken, match="malformed"):
        await carrying
    assert received == messages
    other.abort()
