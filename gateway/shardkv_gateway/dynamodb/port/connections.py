"""Accepting HTTP connections, each with an account in the port's budget."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NoReturn, cast

from aiohttp import web

from shardkv_gateway.budget import ALLOWANCE_BYTES, Account, Budget
from shardkv_gateway.dynamodb.port.child import Counts
from shardkv_gateway.origins import is_our_fault
from shardkv_gateway.tls import ServerTls
from shardkv_net.sockets import hand_over

log = logging.getLogger(__name__)
log.addFilter(is_our_fault)

HELD_BYTES_MAX = 128 << 20
PIECE_BYTES = 64 << 10
HEADERS_MAX = 64
IDLE_SECONDS_MAX = 600.0  # Longer than SDKs keep a connection, so that it is they who close it.
_FRAMING_BYTES = 512  # Of a request's head, beside its names and values.
_READ_BYTES = 32 << 10
_ACCEPT_PAUSE_S = 0.1
# What a connection costs, with what it may always hold.
_OVERHEAD_BYTES = 32 << 10
_TLS_OVERHEAD_BYTES = 40 << 10
_OVERHEAD_BYTES_MAX = 160 << 20


class _SecuredTransport(ServerTls):
    """What aiohttp writes to. All else that it asks of a transport is the socket's to do."""

    def writelines(self, pieces: Iterable[bytes]) -> None:
        self.write(b"".join(pieces))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Caller(web.RequestHandler):
    """One connection. What it has sent is charged to it until that has been answered."""

    def __init__(self, server: web.Server, account: Account, tls: ssl.SSLContext | None) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE_SECONDS_MAX,
            logger=log,
            access_log=None,  # type: ignore[arg-type]
            max_headers=HEADERS_MAX,
            read_bufsize=_READ_BYTES,
            auto_decompress=False,
        )
        self.account = account
        self.lost = asyncio.Event()
        self._context = tls
        self._tls: ServerTls | None = None
        self._received_bytes = 0
        self._awaited_bytes = 0
        self._is_refused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = plain = cast(asyncio.Transport, transport)
        plain.set_write_buffer_limits(ALLOWANCE_BYTES)
        self.account.hang_up = plain.abort  # At once, or it would be read from for another turn.
        if self._context:
            transport = cast(asyncio.Transport, secured := _SecuredTransport(self._context, plain))
            self._tls = secured
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.account.moved_bytes += len(data)
        self._received_bytes += 0 if self._is_refused else len(data)
        if self._received_bytes > ALLOWANCE_BYTES:
            self._charge()
            if self._socket.is_closing():
                return
        data, trouble = self._tls.decrypt(data) if self._tls and data else (data, "")
        super().data_received(data)
        if trouble:
            self._socket.close()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.lost.set()

    @contextmanager
    def awaited(self, size_bytes: int) -> Iterator[None]:
        """So much memory waits for it to send or to read, and if it stalls it is cut off."""
        was_held_up, self.account.is_held_up = self.account.is_held_up, False
        self._awaited_bytes = size_bytes
        self._charge()
        try:
            yield
        finally:
            self._awaited_bytes, self.account.is_held_up = 0, was_held_up
            self._charge()

    def discard(self, request: web.BaseRequest) -> bool:
        """It has been dealt with. False if more of it is to come, which is dropped as it does."""
        if (
            self._messages or self._received_bytes > ALLOWANCE_BYTES
        ):  # More may have come behind it.
            own_bytes = request.content.total_bytes + sum(map(len, chain(*request.raw_headers)))
            self._received_bytes -= own_bytes + own_bytes // 100 + _FRAMING_BYTES
            self._received_bytes = max(self._received_bytes, 0)
        else:
            self._received_bytes = 0
        self._is_refused = not request.content.is_eof()
        self._charge()
        return not self._is_refused

    def _charge(self) -> None:
        self.account.set_buffered(self._received_bytes + self._awaited_bytes)


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        counts: Counts,
    ) -> None:
        listener.setblocking(False)
        self._listener, self._tls, self._counts = listener, tls, counts
        self._server = web.Server(handle, handler_cancellation=True)
        self._budget = Budget(HELD_BYTES_MAX)
        self._budget.overhead_bytes_max = _OVERHEAD_BYTES_MAX
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError:  # Such as too many open files, which lasts until some callers leave.
                await asyncio.sleep(_ACCEPT_PAUSE_S)
            else:
                self._tasks.add(task := loop.create_task(self._serve(connection)))
                task.add_done_callback(self._tasks.discard)

    async def stop(self, grace_seconds: float) -> None:
        self._server.pre_shutdown()
        await self._server.shutdown(grace_seconds)

    async def _serve(self, connection: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        account = Account(self._budget, task.cancel)
        self._counts.connections += 1
        try:
            with connection, suppress(OSError):
                if account.grow(_OVERHEAD_BYTES + (_TLS_OVERHEAD_BYTES if self._tls else 0)):
                    await self._converse(connection, account)
        finally:
            self._counts.connections -= 1
            account.close()

    async def _converse(self, connection: socket.socket, account: Account) -> None:
        # Or the kernel would hold megabytes for a slow reader, and hide its progress.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 4 * _READ_BYTES)
        caller = Caller(self._server, account, self._tls)
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(lambda: caller, hand_over(connection))
        try:
            await caller.lost.wait()
        finally:
            transport.abort()
