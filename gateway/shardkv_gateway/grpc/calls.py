"""Every gRPC call on a port: who gets in, and what it may take of the memory and the loop.

Each is served as a stream, whatever its kind, since only then is its request left unread until it
has been let in, and the moment known at which its reply has left.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeAlias, cast

import grpc
from google.protobuf.message import DecodeError, Message

from shardkv.internal.requests.tracing import CALLER
from shardkv_gateway.budget import (
    ALLOWANCE_BYTES,
    HELD_BYTES_MAX,
    OVERLOADED,
    Account,
    Budget,
)
from shardkv_gateway.grpc.statuses import Unauthenticated, error_of, status_of
from shardkv_gateway.grpc.tunnel import COPIES, Context, Tunnel
from shardkv_gateway.tokens import Gate, Refusal, while_in_force
from shardkv_proto import protocol
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.errors import Error, InvalidRequest, Unavailable
from shardkv_proto.records import Token

CALL_OVERHEAD_BYTES = 40 << 10  # A connection's own overhead covers its first call.

_SMALL_BYTES = 4 << 10  # Of a message, which the call's overhead covers.
_TURN_BYTES = 32 << 10  # Converting more may take long enough for others to notice.

Reply: TypeAlias = Message | bytes
Method: TypeAlias = Callable[["Call", bytes], Awaitable[None]]  # It sends its own replies.


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, gate: Gate, budget: Budget) -> None:
        self.tunnels: dict[int, Tunnel] = {}  # By the port that gRPC sees each come from.
        self.methods: dict[str, Method] = {}  # Beside those that were added to the server.
        self.confined: Callable[[Token], dict[str, Method]] = lambda _: {}  # A limited token's.
        self._gate = gate
        self._budget = budget
        self._turn = asyncio.Lock()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = self.methods.get(details.method) or await continuation(details)
        # An unknown method may be one of an earlier protocol, whose caller is told to upgrade.
        if handler is None and protocol.HEADER not in dict(details.invocation_metadata):
            return None
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, details, handler))

    async def _serve(
        self, details: grpc.HandlerCallDetails, handler: Any, _: object, context: Context
    ) -> None:
        tunnel = self.tunnels.get(int(context.peer().rpartition(":")[2]))
        is_stray = tunnel is None  # It came straight to the inner port, or its caller has left.
        tunnel = tunnel or Tunnel(Account(self._budget, lambda: None))
        overhead_bytes = CALL_OVERHEAD_BYTES if tunnel.calls or is_stray else 0
        call = Call(tunnel, context, self._turn, self._gate, dict(details.invocation_metadata))
        tunnel.calls += 1
        try:
            try:
                with call.occupying(overhead_bytes):
                    await call.authorize(details.method)
                    CALLER.set(call.caller.who)
                    if call.token and call.token.tables:
                        handler = self.confined(call.token).get(details.method)
                    return await call.run(handler)
            except Error as error:
                status = status_of(error)
            # Out here, so that the error's traceback, which holds the decoded request, is let go.
            await context.abort(*status)
        except grpc.aio.InternalError:
            # The caller has gone. Any other ending would have gRPC log that it cannot be told.
            raise asyncio.CancelledError from None
        finally:
            tunnel.calls -= 1
            if is_stray:
                tunnel.account.close()


class Call:
    """Where it has to wait too long for room, it raises `Unavailable`."""

    def __init__(
        self,
        tunnel: Tunnel,
        context: Context,
        turn: asyncio.Lock,
        gate: Gate,
        metadata: dict[str, Any],
    ) -> None:
        self.token: Token | None = None  # Once it has been authorized, if it needs one.
        self._tunnel = tunnel
        self._account = tunnel.account
        self._context = context
        self._turn = turn
        self._gate = gate
        self._metadata = metadata
        self._converted_bytes = 0  # Since it last gave way.
        self._free_bytes = _SMALL_BYTES
        self._kept_bytes = 0

    async def run(self, handler: Any) -> None:
        if handler is None:
            await self._context.abort(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")
        if getattr(handler, "request_streaming", False):
            behavior = handler.stream_stream or handler.stream_unary
            await self._answer(behavior, self._requests(handler))
            return
        data = await self._tunnel.read_in_turn(self._context)
        if not isinstance(data, bytes):
            raise InvalidRequest("the call has no request")
        async with self.holding(COPIES * len(data)):
            try:
                if isinstance(handler, grpc.RpcMethodHandler):
                    behavior = handler.unary_unary or handler.unary_stream
                    await self._answer(behavior, _decode(handler, data))
                else:
                    await handler(self, data)
            finally:
                self._release_kept()

    @property
    def caller(self) -> Caller:
        return Caller(self.token.name if self.token else "", self._account.address)

    async def authorize(self, action: str) -> None:
        verdict = await self._gate.admit(action, self._metadata)
        if isinstance(verdict, Refusal):
            raise error_of(verdict)
        self.token = verdict

    async def give_way(self, size_bytes: int) -> None:
        """Call this with what is to be converted, so that the server is heard meanwhile.

        Of all the calls on a port, one converts much in a turn of the loop.
        """
        self._converted_bytes += size_bytes
        if self._converted_bytes > _TURN_BYTES:
            self._converted_bytes = 0
            async with self._turn:
                await asyncio.sleep(0)

    async def send(self, reply: Reply) -> None:
        """For a reply that is small, or whose room has been held until now."""
        encoded = _encode(reply)
        self._release_kept()
        with self._tunnel.sending(weight(len(encoded))):
            await self._context.write(encoded)

    async def send_read(self, read: Callable[[], Awaitable[Reply]], needs_bytes: int = 0) -> None:
        """`read` changes nothing, so a reply with no room is dropped and made again."""
        async with self.holding(needs_bytes):
            reply = _encode(await read())
        if not self._has_room_for(reply):
            size_bytes = weight(len(reply))
            del reply
            async with self.holding(size_bytes):
                reply = _encode(await read())
        await self.send(reply)

    def keep(self, size_bytes: int) -> bool:
        """Hold room for a part of the next reply, if there is some now."""
        if size_bytes <= self._free_bytes:
            self._free_bytes -= size_bytes
        elif self._account.take(COPIES * size_bytes):
            self._kept_bytes += COPIES * size_bytes
        else:
            return False
        return True

    @asynccontextmanager
    async def holding(self, size_bytes: int) -> AsyncIterator[None]:
        if size_bytes <= _SMALL_BYTES:
            yield
            return
        if not await self._account.wait_to_take(size_bytes):
            raise Unavailable(OVERLOADED)
        try:
            yield
        finally:
            self._account.release(size_bytes)

    @contextmanager
    def occupying(self, overhead_bytes: int) -> Iterator[None]:
        """For what the call costs even while it is idle."""
        if not self._account.grow(overhead_bytes):
            raise Unavailable(OVERLOADED)
        try:
            yield
        finally:
            self._account.shrink(overhead_bytes)

    def while_in_force(self) -> AbstractAsyncContextManager[None]:
        return while_in_force(self._gate.feed, self.token, Unauthenticated)

    async def _requests(self, handler: Any) -> AsyncIterator[Any]:
        while isinstance(data := await self._tunnel.read(self._context), bytes):
            yield _decode(handler, data)

    async def _answer(self, behavior: Any, request: object) -> None:
        """With a handler of gRPC's own: health or reflection."""
        replies = behavior(request, self._context)
        if not inspect.isasyncgen(replies):
            if (reply := await replies) is not None:
                await self._send_if_room(_encode(reply))
            return
        async with aclosing(replies):
            async for reply in cast(AsyncIterator[Reply], replies):
                await self._send_if_room(_encode(reply))
                del reply  # A stream may be idle for long.

    def _has_room_for(self, reply: bytes) -> bool:
        return len(reply) <= ALLOWANCE_BYTES or self._account.has_room(weight(len(reply)))

    async def _send_if_room(self, reply: bytes) -> None:
        if not self._has_room_for(reply):
            raise Unavailable(OVERLOADED)
        await self.send(reply)

    def _release_kept(self) -> None:
        if self._kept_bytes:
            self._account.release(self._kept_bytes)
            self._kept_bytes = 0


def weight(size_bytes: int) -> int:
    """What a reply is charged. Capped, so that even the largest has room."""
    return min(COPIES * size_bytes, HELD_BYTES_MAX // 3)


def _decode(handler: Any, data: bytes) -> Any:
    try:
        return handler.request_deserializer(data)
    except DecodeError as error:
        raise InvalidRequest(f"the request is malformed: {error}") from None


def _encode(reply: Reply) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()
