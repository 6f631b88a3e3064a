"""The port itself: its envelope, its guards, its bounds and its process."""

import asyncio
import json
import socket
from contextlib import ExitStack
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit
from zlib import crc32

import psutil
import pytest
from msgspec.json import encode

from shardkv_deploy.processes import ProcessId, is_free
from shardkv_deploy.testing import temporary_cluster
from shardkv_gateway import budget
from shardkv_gateway.dynamodb.port import commands, connections
from shardkv_gateway.dynamodb.port.child import Counts
from shardkv_gateway.dynamodb.port.handler import BODY_BYTES_MAX, Handler
from shardkv_gateway.origins import Origins
from shardkv_gateway.ports import ServingOptions
from shardkv_net import wire
from shardkv_net.commands import Call
from shardkv_proto.admin import GetRevision
from shardkv_proto.errors import InvalidRequest
from tests.dashboard.sites import Site
from tests.dynamodb.clients import client_of
from tests.waiting import wait_until

LIST = {"X_Amz_Target": "DynamoDB_20120810.ListStreams"}


def head(length, operation="PutItem"):
    return (
        f"POST / HTTP/1.1\r\nHost: localhost\r\nX-Amz-Target: DynamoDB_20120810.{operation}\r\n"
        f"Content-Length: {length}\r\n\r\n"
    ).encode()


def kind_of(response):
    return json.loads(response.text)["__type"].partition("#")[2]


def test_every_answer_has_a_checksum_and_an_id_of_its_own(cluster, db):
    sites = [Site(router.dynamodb) for router in db.status().routers]
    answers = [site.request("/", body, **LIST) for site in sites for body in ("{}", "{")]
    assert [answer.status for answer in answers] == [200, 400] * 2
    assert kind_of(answers[1]) == "SerializationException"
    assert len({answer.headers["x-amzn-RequestId"] for answer in answers}) == 4
    for answer in answers:
        assert answer.headers["x-amz-crc32"] == str(crc32(answer.text.encode()))
        assert answer.headers["Content-Type"] == "application/x-amz-json-1.0"


@pytest.mark.parametrize(
    ("headers", "status", "kind"),
    [
        (LIST | {"Host": "rebound.example"}, 403, "AccessDeniedException"),
        (LIST | {"Origin": "https://other.example"}, 403, "AccessDeniedException"),
        (LIST | {"Sec_Fetch_Site": "cross-site"}, 403, "AccessDeniedException"),
        (LIST | {"Content_Encoding": "gzip"}, 400, "SerializationException"),
        ({"X_Amz_Target": "Kinesis_20131202.ListStreams"}, 400, "UnknownOperationException"),
        ({"X_Amz_Target": "DynamoDB_20120810.\xff"}, 400, "UnknownOperationException"),
        ({}, 400, "UnknownOperationException"),
    ],
)
def test_what_is_no_call_of_ours_is_refused(cluster, headers, status, kind):
    answer = Site(cluster.dynamodb).request("/", "{}", **headers)
    assert (answer.status, kind_of(answer)) == (status, kind)


def test_the_port_leaves_loopback_only_with_tls_or_consent():
    with pytest.raises(InvalidRequest, match="beyond loopback"):
        ServingOptions(listen="127.0.0.1:0", dynamodb="0.0.0.0:0").credentials()


def test_a_body_past_the_limit_is_refused_before_it_is_sent(cluster):
    url = urlsplit(cluster.dynamodb)
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(head(BODY_BYTES_MAX + 1))
        (response := HTTPResponse(connection)).begin()
        assert (response.status, response.will_close) == (413, True)


def test_a_body_in_chunks_is_served_up_to_the_same_limit(cluster):
    for megabytes, status in (1, 200), (17, 413):
        connection = HTTPConnection(urlsplit(cluster.dynamodb).netloc)
        chunks = iter([b"{", *[b" " * (1 << 20)] * megabytes, b"}"])
        connection.request("POST", "/", chunks, {"X-Amz-Target": LIST["X_Amz_Target"]})
        assert connection.getresponse().status == status
        connection.close()


class Echo:
    """In the translator's place. It answers with as many bytes as the body asks for."""

    async def call(self, name, body, token):
        return b" " * int(body)


@pytest.fixture
async def port(monkeypatch):
    monkeypatch.setattr(wire, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(budget, "STALL_BEATS_MAX", 10**6)  # Only a shortage cuts a caller off.
    counts = Counts()
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as listener, ExitStack() as opened:
        handler = Handler(Echo(), Origins([]), counts)
        acceptor = connections.Acceptor(listener, None, handler.handle, counts)

        async def call(data):
            reader, writer = await asyncio.open_connection(*listener.getsockname(), limit=1024)
            opened.callback(lambda: writer.transport.abort())  # A writer that is let go closes.
            writer.write(data)
            return reader

        accepting = asyncio.create_task(acceptor.run())
        yield call, acceptor._budget
        accepting.cancel()
        await acceptor.stop(0.01)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_callers_that_stall_in_a_request_give_way_to_one_that_does_not(port):
    call, room = port
    stalled = await call(head(BODY_BYTES_MAX) + b"1")
    await until(lambda: room.held_bytes > BODY_BYTES_MAX)
    small = await call(head(1) + b"5")
    assert b"200 OK" in await small.readline()
    assert not stalled.at_eof()
    large = await call(head(8 << 20) + b"5".ljust(8 << 20))
    assert b"200 OK" in await large.readline()
    await until(lambda: stalled.at_eof() or stalled.exception())
    await until(lambda: room.held_bytes == 0)


async def test_callers_that_do_not_read_are_cut_off_rather_than_kept_in_memory(port):
    call, room = port
    room.held_bytes_max = 12 << 20
    unread = [await call(head(7) + b"4000000") for _ in range(3)]
    await until(lambda: room.held_bytes >= 3 * 4_000_000)
    later = await call(head(7, "Scan") + b"1000000")
    await later.readuntil(b"\r\n\r\n")
    assert await later.readexactly(1_000_000) == b" " * 1_000_000
    whole = await asyncio.gather(
        *(r.readexactly(4_000_000) for r in unread), return_exceptions=True
    )
    assert any(isinstance(each, Exception) for each in whole)


async def test_idle_connections_make_room_for_new_ones(port):
    call, room = port
    room.overhead_bytes_max = 10 * connections._OVERHEAD_BYTES
    idle = [await call(b"POST / HT") for _ in range(10)]
    await until(lambda: len(room._silent) == 10)
    assert b"200 OK" in await (await call(head(1) + b"5")).readline()
    await until(lambda: sum(each.at_eof() or bool(each.exception()) for each in idle) == 1)


async def test_callers_share_a_question_only_if_it_has_yet_to_be_sent():
    sent, answering = [], asyncio.Event()

    async def send(call):
        sent.append(number := len(sent))
        await answering.wait()
        return number

    to_router, question = commands.Commands(send), Call(encode(GetRevision()))
    early = asyncio.gather(*(to_router.send(question) for _ in range(50)))
    await until(lambda: sent)
    late = asyncio.gather(*(to_router.send(question) for _ in range(50)))
    answering.set()
    assert (set(await early), set(await late), sent) == ({0}, {1}, [0, 1])


async def test_a_call_ends_with_its_caller_unless_it_changes_a_table():
    began, ended, may_end = [], [], asyncio.Event()

    class Slow:
        async def call(self, name, body, token):
            began.append(name)
            await may_end.wait()
            ended.append(name)
            return b"{}"

    counts = Counts()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        handler = Handler(Slow(), Origins([]), counts)
        acceptor = connections.Acceptor(listener, None, handler.handle, counts)
        accepting = asyncio.create_task(acceptor.run())
        with ExitStack() as callers:
            for name in "UpdateItem", "UpdateTable":
                caller = callers.enter_context(socket.create_connection(listener.getsockname()))
                caller.sendall(head(2, name) + b"{}")
            await until(lambda: len(began) == 2)
        await until(lambda: not counts.connections)
        may_end.set()
        await until(lambda: len(counts.calls) == 2)
        accepting.cancel()
    assert ended == ["UpdateTable"]
    assert (counts.calls["UpdateItem"], acceptor._budget.held_bytes) == ({"abandoned": 1}, 0)


def test_the_ports_process_is_replaced_and_counted_and_ends_with_its_router():
    with temporary_cluster(nodes=1, dashboards=True) as cluster:
        router = psutil.Process(cluster.pid("router1"))
        assert router.children() == []
        assert client_of(cluster.dynamodb, "dynamodbstreams").list_streams()["Streams"] == []
        (first,) = router.children()
        first.kill()
        wait_until(lambda: not first.is_running())
        assert Site(cluster.dynamodb).request("/", "{}", **LIST).status == 200
        metrics = Site(cluster.state.dashboard).request("/metrics").text
        assert 'shardkv_dynamodb_calls_total{operation="ListStreams",outcome="ok"} 1.0' in metrics
        assert "shardkv_dynamodb_restarts_total 1.0" in metrics

        (second,) = [ProcessId.of(child.pid) for child in router.children()]
        cluster.kill("router1")
        wait_until(lambda: not second.find())
        assert is_free(urlsplit(cluster.dynamodb).port)
