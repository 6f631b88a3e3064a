"""Opening a wire to a server.

The loop's own `getaddrinfo` and `sock_connect` are avoided. In stock asyncio they wait for threads
that the application may keep busy. In uvloop they start threads that can crash a forked child.
"""

import asyncio
import errno
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from threading import Thread
from typing import Any

from msgspec.msgpack import decode

from shardkv.internal.credentials import MEMBER_NAME, Credentials
from shardkv.internal.transport import split_address
from shardkv.internal.wire import KNOCK, Broken, Wire, frame, hand_over, reason_for
from shardkv_proto.errors import UNDECODABLE
from shardkv_proto.requests import Greeting, Hello

RESOLVE_SECONDS = 5.0
CONNECT_SECONDS = 2.0  # For each address of a name.
GREETING_SECONDS = 5.0
_STEP_SECONDS = 0.1


@asynccontextmanager
async def dial(
    address: str, credentials: Credentials, service: str
) -> AsyncIterator[tuple[Wire, Greeting]]:
    """Connect, say hello, and hear the greeting. Raises `Broken`."""
    wire = Wire()
    try:
        yield wire, await _open(wire, address, credentials, service)
    finally:
        wire.abort()


async def _open(wire: Wire, address: str, credentials: Credentials, service: str) -> Greeting:
    host, port = split_address(address)
    tls = credentials.calling
    try:
        async with _patience(RESOLVE_SECONDS):
            found = await _resolve(host.strip("[]"), port)
        knocked = await _knock_at_any(found)
        async with _patience(GREETING_SECONDS):
            await asyncio.get_running_loop().create_connection(
                lambda: wire, sock=knocked, ssl=tls, server_hostname=MEMBER_NAME if tls else None
            )
            wire.send(frame(Hello(service, dict(credentials.metadata))))
            return decode(await wire.read(), type=Greeting)
    except (OSError, UnicodeError, *UNDECODABLE) as error:
        raise Broken(reason_for(error)) from None


async def _resolve(host: str, port: int) -> list[Any]:
    with suppress(socket.gaierror):
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    found: Future[list[Any]] = Future()
    found.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            found.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except OSError as error:
            found.set_exception(error)

    Thread(target=look_up, name="shardkv-resolver", daemon=True).start()
    return await asyncio.wrap_future(found)


async def _knock_at_any(found: list[Any]) -> socket.socket:
    *others, last = found
    for family, *_, address in others:
        with suppress(OSError):
            return await _knock(family, address)
    return await _knock(last[0], last[-1])


async def _knock(family: int, address: Any) -> socket.socket:
    loop, settled = asyncio.get_running_loop(), asyncio.Event()
    with socket.socket(family) as connection:
        connection.setblocking(False)
        if (code := connection.connect_ex(address)) == errno.EINPROGRESS:
            loop.add_writer(connection.fileno(), settled.set)
            try:
                async with _patience(CONNECT_SECONDS):
                    await settled.wait()
            finally:
                loop.remove_writer(connection.fileno())
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        connection.send(KNOCK)
        return hand_over(connection)


@asynccontextmanager
async def _patience(seconds: float) -> AsyncIterator[None]:
    """A timeout that passes in steps, so that a sluggish event loop still gets enough turns."""

    async def run_out(timeout: asyncio.Timeout) -> None:
        for _ in range(round(seconds / _STEP_SECONDS)):
            await asyncio.sleep(_STEP_SECONDS)
        timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        counting = asyncio.create_task(run_out(timeout))
        try:
            yield
        finally:
            counting.cancel()
