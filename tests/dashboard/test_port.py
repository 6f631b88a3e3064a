"""The HTTP port, with callers that stall or make no sense."""

import asyncio
from contextlib import closing, suppress

import pytest
from aiohttp.web import Response

from shardkv_gateway import web
from shardkv_gateway.ports import ServingOptions
from shardkv_gateway.tokens import Gate
from shardkv_net.feed import MapFeed

HEAD = b"POST /echo HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"


async def echo(request):
    body = await web.read_body(request)
    assert body != b"fault"
    return Response(body=body)


def status_line(sent):
    """Empty if the server hangs up without one."""

    async def exchange():
        options = ServingOptions(listen="127.0.0.1:0", http="127.0.0.1:0")
        port = web.WebPort(options, Gate(MapFeed()), "127.0.0.1:1", None)
        port.app.router.add_post("/echo", echo)
        async with port.serving("echo") as url, asyncio.timeout(60):
            reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
            with closing(writer), suppress(ConnectionError):
                writer.write(sent)
                return await reader.readline()
        return b""

    return asyncio.run(exchange())


@pytest.mark.parametrize("sent", [b"", HEAD])
def test_a_caller_that_stalls_before_its_body_is_cut_off(monkeypatch, sent):
    monkeypatch.setattr(web, "HEAD_WITHIN_S", 0.1)
    assert status_line(sent) == b""


def test_a_body_that_stalls_is_refused(monkeypatch):
    monkeypatch.setattr(web, "BODY_WITHIN_S", 0.1)
    assert b"408" in status_line(HEAD + b"Content-Length: 9\r\n\r\nhalf")


def test_our_faults_are_logged_and_a_malformed_token_is_not(caplog):
    assert b"400" in status_line(HEAD + b"Authorization: Bearer skv_secret\x01\r\n\r\n")
    assert b"500" in status_line(HEAD + b"Content-Length: 5\r\n\r\nfault")
    assert "AssertionError" in caplog.text
    assert "skv_secret" not in caplog.text
