"""A port: accepting connections, and handing each to the service that it asks for.

A connection's first byte tells a wire from gRPC, which only a client port serves.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from msgspec.msgpack import decode

from shardkv_gateway.accepted import PIECE_BYTES, AcceptedWire, SecuredWire
from shardkv_gateway.budget import Account, Budget
from shardkv_gateway.grpc.server import GrpcServer
from shardkv_gateway.streams import Handler, Stream
from shardkv_gateway.tokens import Gate, Refusal
from shardkv_net.addresses import split_address
from shardkv_net.credentials import Credentials
from shardkv_net.sockets import hand_over
from shardkv_net.streams import SILENCE_BEATS_MAX
from shardkv_net.wire import BEAT_SECONDS, KNOCK, Broken, frame
from shardkv_proto import protocol
from shardkv_proto.errors import UNDECODABLE, Error
from shardkv_proto.records import Token
from shardkv_proto.requests import Greeting, Hello

# A server is more patient than its callers: an application may block its event loop for a while.
CALLER_SILENCE_BEATS_MAX = 30
_PATIENCE_SECONDS = CALLER_SILENCE_BEATS_MAX * BEAT_SECONDS
_ACCEPT_PAUSE_SECONDS = 0.1
_BACKLOG = 4096
_TLS_HANDSHAKE = b"\x16"  # The first byte of one. That of a hello is 0.
_NEEDS_TLS = "it needs TLS: set SHARDKV_CA and SHARDKV_TOKEN, or start a router or node with --tls"

# What a connection costs, as measured, with what it may always hold. The others add to the first.
_SOCKET_OVERHEAD_BYTES = 6 << 10
_WIRE_OVERHEAD_BYTES = 18 << 10
_TUNNEL_OVERHEAD_BYTES = 58 << 10
_TLS_OVERHEAD_BYTES = 40 << 10

# Greets a caller that the gate has let in, and then carries its frames.
WireHandler: TypeAlias = Callable[[AcceptedWire, Token | None], Awaitable[None]]

log = logging.getLogger(__name__)


class Port:
    """Bound at once, where port 0 picks a free one. Add services, then `start`."""

    def __init__(self, address: str, credentials: Credentials, gate: Gate) -> None:
        self.gate = gate
        self.services: dict[str, WireHandler] = {}
        self._listener = bind(address)
        self.address = f"{split_address(address)[0]}:{self._listener.getsockname()[1]}"
        self.budget = Budget()
        self.grpc: GrpcServer | None = None
        self._tls = credentials.serving_members if gate.members else credentials.serving_clients
        self._quiet_until = 0.0
        self._accepting: asyncio.Task[None] | None = None
        self._connections: set[asyncio.Task[None]] = set()

    def add_stream(self, service: protocol.Service, handler: Handler) -> None:
        self.services[service] = partial(self._stream, handler)

    async def start(self) -> None:
        if self.grpc:
            await self.grpc.server.start()
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self, grace_seconds: float | None) -> None:
        """Take no more connections, and cut those that have not ended within the grace."""
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
        self._listener.close()
        stopping = [self.grpc.server.stop(grace_seconds)] if self.grpc else []
        await asyncio.gather(*stopping, self._hang_up(grace_seconds))

    async def _hang_up(self, grace_seconds: float | None) -> None:
        if self._connections and grace_seconds:
            await asyncio.wait(self._connections, timeout=grace_seconds)
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError as error:
                self._complain(error.strerror)
                await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
            else:
                self._connections.add(task := loop.create_task(self._serve(connection)))
                task.add_done_callback(self._connections.discard)

    def _complain(self, reason: str | None) -> None:
        """Such as of too many open files, which lasts until some callers leave."""
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _PATIENCE_SECONDS
            log.warning("cannot take a connection at %s: %s", self.address, reason)

    async def _serve(self, connection: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        account = Account(self.budget, task.cancel)
        try:
            with connection, suppress(OSError, Broken):
                self._charge(account, _SOCKET_OVERHEAD_BYTES)
                account.address = connection.getpeername()[0]
                # Or the kernel would hold megabytes for a slow reader, and hide its progress.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PIECE_BYTES)
                tls_bytes = _TLS_OVERHEAD_BYTES if self._tls else 0
                if await _peek(connection) == KNOCK:
                    connection.recv(len(KNOCK))
                    self._charge(account, _WIRE_OVERHEAD_BYTES + tls_bytes)
                    await self._converse(connection, account)
                elif self.grpc:
                    self._charge(account, _TUNNEL_OVERHEAD_BYTES + tls_bytes)
                    await self._pass_on(self.grpc, connection, account)
        finally:
            account.close()

    def _charge(self, account: Account, overhead_bytes: int) -> None:
        if not account.grow(overhead_bytes):
            self._complain("it has no memory for more connections")
            raise ConnectionRefusedError

    async def _converse(self, connection: socket.socket, account: Account) -> None:
        if (await _peek(connection) == _TLS_HANDSHAKE) != bool(self._tls):
            # In plain text either way, which is how a caller with TLS learns that we have none.
            await _turn_away(connection, _NEEDS_TLS if self._tls else "it does not use TLS")
            return
        wire = SecuredWire(account, self._tls) if self._tls else AcceptedWire(account)
        cancel = account.hang_up
        try:
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: wire, hand_over(connection))
            account.hang_up = wire.abort
            async with asyncio.timeout(_PATIENCE_SECONDS):
                hello = await wire.read()
            await self._admit(wire, hello)
        finally:
            account.hang_up = cancel
            wire.abort()

    async def _admit(self, wire: AcceptedWire, message: bytes) -> None:
        try:
            hello = decode(message, type=Hello)
        except UNDECODABLE as error:
            refused = _refusal(f"the hello is malformed: {error}")
        else:
            verdict = await self.gate.admit(hello.service, hello.metadata)
            if isinstance(verdict, Refusal):
                refused = _refusal(verdict.reason, is_denied=verdict.cause in ("release", "token"))
            elif service := self.services.get(hello.service):
                await service(wire, verdict)
                return
            else:
                refused = _refusal("this address has no such service")
        wire.send(refused)
        wire.close()
        await wire.carry(lambda _: None, 0, CALLER_SILENCE_BEATS_MAX)

    async def _stream(self, handler: Handler, wire: AcceptedWire, token: Token | None) -> None:
        task = asyncio.current_task()
        assert task
        wire.on_broken = task.cancel
        try:
            with wire.kept_alive(
                SILENCE_BEATS_MAX if self.gate.members else CALLER_SILENCE_BEATS_MAX
            ):
                await Stream(wire, token).run(handler)
        finally:
            wire.on_broken = None

    async def _pass_on(self, grpc: GrpcServer, connection: socket.socket, account: Account) -> None:
        try:
            await grpc.take(connection, account)
        except OSError as error:
            self._complain(error.strerror)


def _refusal(reason: str, *, is_denied: bool = False) -> bytearray:
    return frame(Greeting("", reason, is_denied, protocol.OURS))


async def _turn_away(connection: socket.socket, reason: str) -> None:
    """The caller hangs up first, or a reset might overtake the reason."""
    connection.send(_refusal(reason, is_denied=True))
    connection.shutdown(socket.SHUT_WR)
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while await _peek(connection):
            connection.recv(PIECE_BYTES)


async def _peek(connection: socket.socket) -> bytes:
    """The next byte, which is left to be read. Raises `OSError` if there will be none."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    if not (byte := connection.recv(1, socket.MSG_PEEK)):
        raise ConnectionResetError
    return byte


def bind(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        listener = socket.create_server(
            (host.strip("[]"), port),
            family=socket.AF_INET6 if host.startswith("[") else socket.AF_INET,
            backlog=_BACKLOG,
            dualstack_ipv6=host == "[::]",
        )
    except (OSError, ValueError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Error(f"cannot listen on {address}: {reason}") from None
    listener.setblocking(False)
    return listener
