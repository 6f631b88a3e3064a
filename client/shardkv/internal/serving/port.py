"""One address that takes both wires and gRPC calls, told apart by a connection's first byte.

gRPC cannot be handed an open connection, so it listens on loopback and its bytes are passed on
unread. It does its own TLS behind the same gate, so that address lets in nobody whom this does not.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeAlias

import grpc
from msgspec.msgpack import decode

from shardkv.internal.credentials import Credentials
from shardkv.internal.serving.gate import Gate
from shardkv.internal.transport import new_server, split_address
from shardkv.internal.wire import BEAT_SECONDS, KNOCK, Broken, Wire, frame, hand_over
from shardkv_proto.errors import UNDECODABLE, Error
from shardkv_proto.records import Token
from shardkv_proto.requests import Greeting, Hello

# A server is more patient than its callers: an application may block its event loop for a while.
CALLER_SILENCE_BEATS_MAX = 30
_PATIENCE_SECONDS = CALLER_SILENCE_BEATS_MAX * BEAT_SECONDS
_ACCEPT_PAUSE_SECONDS = 0.1
_BACKLOG = 4096
_INNER_HOST = "127.0.0.1"

# Greets a caller that the gate has let in, and then carries its frames.
Service: TypeAlias = Callable[[Wire, Token | None], Awaitable[None]]

log = logging.getLogger(__name__)


class Port:
    """Bound at once, where port 0 picks a free one. Add to `grpc` and `services`, then `start`."""

    def __init__(self, address: str, credentials: Credentials, gate: Gate) -> None:
        self.gate = gate
        self.services: dict[str, Service] = {}
        self._listener = _bind(address)
        self.address = f"{split_address(address)[0]}:{self._listener.getsockname()[1]}"
        self.grpc = new_server(gate)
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
                self._complain(error)
                await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
            else:
                self._connections.add(task := loop.create_task(self._serve(connection)))
                task.add_done_callback(self._connections.discard)

    def _complain(self, error: OSError) -> None:
        """Such as of too many open files, which lasts until some callers leave."""
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _PATIENCE_SECONDS
            log.warning("cannot take a connection at %s: %s", self.address, error.strerror)

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError, Broken):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                first = await loop.sock_recv(connection, len(KNOCK))
            if first == KNOCK:
                wire = Wire()  # With TLS, uvloop would return a protocol of its own.
                await loop.connect_accepted_socket(
                    lambda: wire, hand_over(connection), ssl=self._tls
                )
                try:
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        hello = await wire.read()
                    await self._admit(wire, hello)
                finally:
                    wire.abort()
            elif first:
                await self._pass_on(hand_over(connection), first)

    async def _admit(self, wire: Wire, message: memoryview) -> None:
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

    async def _pass_on(self, connection: socket.socket, first: bytes) -> None:
        with ExitStack() as stack:
            from_caller, to_caller = await asyncio.open_connection(sock=connection)
            stack.enter_context(closing(to_caller))
            try:
                from_grpc, to_grpc = await asyncio.open_connection(_INNER_HOST, self._inner_port)
            except OSError as error:
                self._complain(error)
                return
            stack.enter_context(closing(to_grpc))
            to_grpc.write(first)
            await asyncio.gather(_copy(from_caller, to_grpc), _copy(from_grpc, to_caller))


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    try:
        while (data := await source.read(1 << 16)) and not sink.is_closing():
            sink.write(data)
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await sink.drain()
        sink.close()
    except OSError:
        sink.transport.abort()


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
