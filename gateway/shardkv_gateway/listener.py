"""One address that takes both wires and gRPC calls, told apart by a connection's first byte.

gRPC cannot be handed an open connection, so it listens on loopback and its bytes are passed on
unread. It does its own TLS behind the same gate, so that address lets in nobody whom this does not.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

import grpc
from msgspec.msgpack import decode

from shardkv_gateway.accepted import PIECE_BYTES, AcceptedWire, SecuredWire
from shardkv_gateway.budget import Account, Budget
from shardkv_gateway.grpc.calls import Calls
from shardkv_gateway.grpc.tunnel import Tunnel
from shardkv_gateway.tokens import Gate
from shardkv_net.credentials import Credentials
from shardkv_net.sockets import connect, hand_over
from shardkv_net.transport import new_server, split_address
from shardkv_net.wire import BEAT_SECONDS, KNOCK, Broken, frame
from shardkv_proto.errors import UNDECODABLE, Error
from shardkv_proto.records import Token
from shardkv_proto.requests import Greeting, Hello

# A server is more patient than its callers: an application may block its event loop for a while.
CALLER_SILENCE_BEATS_MAX = 30
_PATIENCE_SECONDS = CALLER_SILENCE_BEATS_MAX * BEAT_SECONDS
_ACCEPT_PAUSE_SECONDS = 0.1
_BACKLOG = 4096
_INNER_HOST = "127.0.0.1"

# What a connection costs, as measured, with what it may always hold. The others add to the first.
_SOCKET_OVERHEAD_BYTES = 6 << 10
_WIRE_OVERHEAD_BYTES = 18 << 10
_TUNNEL_OVERHEAD_BYTES = 58 << 10
_TLS_OVERHEAD_BYTES = 40 << 10

# Greets a caller that the gate has let in, and then carries its frames.
Service: TypeAlias = Callable[[AcceptedWire, Token | None], Awaitable[None]]

log = logging.getLogger(__name__)


class Port:
    """Bound at once, where port 0 picks a free one. Add to `grpc` and `services`, then `start`."""

    def __init__(self, address: str, credentials: Credentials, gate: Gate) -> None:
        self.gate = gate
        self.services: dict[str, Service] = {}
        self._listener = _bind(address)
        self.address = f"{split_address(address)[0]}:{self._listener.getsockname()[1]}"
        self.budget = Budget()
        self._calls = Calls(gate, self.budget)
        self.grpc = new_server(self._calls, members=gate.members)
        self._tls = credentials.serving_members if gate.members else credentials.serving_clients
        if identity := credentials.identity:
            authority = credentials.authority if gate.members else None
            tls = grpc.ssl_server_credentials([(identity, identity)], authority, gate.members)
            self._inner_port = self.grpc.add_secure_port(f"{_INNER_HOST}:0", tls)
        else:
            self._inner_port = self.grpc.add_insecure_port(f"{_INNER_HOST}:0")
        self._quiet_until = 0.0
        self._accepting: asyncio.Task[None] | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self.grpc.start()
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self, grace_seconds: float | None) -> None:
        """Take no more connections, and cut those that have not ended within the grace."""
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
        self._listener.close()
        await asyncio.gather(self.grpc.stop(grace_seconds), self._hang_up(grace_seconds))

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
                # Or the kernel would hold megabytes for a slow reader, and hide its progress.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PIECE_BYTES)
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    first = await asyncio.get_running_loop().sock_recv(connection, len(KNOCK))
                if first:
                    overhead = _WIRE_OVERHEAD_BYTES if first == KNOCK else _TUNNEL_OVERHEAD_BYTES
                    self._charge(account, overhead + (_TLS_OVERHEAD_BYTES if self._tls else 0))
                    if first == KNOCK:
                        await self._converse(connection, account)
                    else:
                        await self._pass_on(connection, account, first)
        finally:
            account.close()

    def _charge(self, account: Account, overhead_bytes: int) -> None:
        if not account.grow(overhead_bytes):
            self._complain("it has as many as it has memory for")
            raise ConnectionRefusedError

    async def _converse(self, connection: socket.socket, account: Account) -> None:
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
            greeting = Greeting(refusal=f"the hello is malformed: {error}")
        else:
            if refusal := await self.gate.judge(hello.service, hello.metadata):
                code, reason = refusal
                greeting = Greeting("", reason, code == grpc.StatusCode.UNAUTHENTICATED)
            elif service := self.services.get(hello.service):
                await service(wire, self.gate.token_in(hello.metadata))
                return
            else:
                greeting = Greeting(refusal="this address has no such service")
        wire.send(frame(greeting))
        wire.close()
        await wire.carry(lambda _: None, 0, CALLER_SILENCE_BEATS_MAX)

    async def _pass_on(self, connection: socket.socket, account: Account, first: bytes) -> None:
        try:
            inner = await connect(_INNER_HOST, self._inner_port)
        except OSError as error:
            self._complain(error.strerror)
            return
        with inner, hand_over(connection) as outer:
            source = inner.getsockname()[1]
            self._calls.tunnels[source] = tunnel = Tunnel(account)
            try:
                await tunnel.run(outer, inner, first)
            finally:
                del self._calls.tunnels[source]


def _bind(address: str) -> socket.socket:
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
