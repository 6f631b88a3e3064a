"""Resolving names and connecting, without the event loop's threads.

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
from weakref import WeakSet

RESOLVE_SECONDS = 5.0
CONNECT_SECONDS = 2.0  # For each address of a name.
_STEP_SECONDS = 0.1

_sockets: WeakSet[socket.socket] = WeakSet()  # All that this module has made.


async def connect(host: str, port: int) -> socket.socket:
    """To the first of the host's addresses that answers. Raises `OSError` or `UnicodeError`."""
    async with patience(RESOLVE_SECONDS):
        *others, last = await _resolve(host.strip("[]"), port)
    for family, *_, address in others:
        with suppress(OSError):
            return await _connect(family, address)
    return await _connect(last[0], last[-1])


def hand_over(connection: socket.socket) -> socket.socket:
    """The same connection, for another to own. Closing the one given then does nothing."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return _track(socket.socket(fileno=connection.detach()))


def _drop_inherited() -> None:
    """In a forked child, let go of the parent's connections without a word on any of them.

    Each descriptor is pointed at a socket that was never connected. It stays taken, so whatever
    the objects that the child inherited later write, shut down or close, they reach nothing.
    """
    if not _sockets:
        return
    with socket.socket() as unconnected:
        for inherited in _sockets:
            if inherited.fileno() >= 0:
                os.dup2(unconnected.fileno(), inherited.fileno(), inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_drop_inherited)


def _track(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    _sockets.add(connection)
    return connection


@asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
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


async def _connect(family: int, address: Any) -> socket.socket:
    loop, settled = asyncio.get_running_loop(), asyncio.Event()
    with _track(socket.socket(family)) as connection:
        if (code := connection.connect_ex(address)) == errno.EINPROGRESS:
            loop.add_writer(connection.fileno(), settled.set)
            try:
                async with patience(CONNECT_SECONDS):
                    await settled.wait()
            finally:
                loop.remove_writer(connection.fileno())
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        return hand_over(connection)
