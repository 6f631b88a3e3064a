"""Every gRPC call on a port: who gets in, and what its messages may hold in memory.

Each is served as a stream, whatever its kind, since only then is its request left unread until it
has been let in, and the moment known at which its reply has left.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from shardkv_gateway.budget import (
    ALLOWANCE_BYTES,
    HELD_BYTES_MAX,
    OVERLOADED,
    Account,
    Budget,
)
from shardkv_gateway.grpc.tunnel import COPIES, Context, Tunnel
from shardkv_gateway.tokens import Gate
from shardkv_proto import protocol
from shardkv_proto.limits import BATCH_BYTES_MAX

CALL_OVERHEAD_BYTES = 40 << 10  # A connection's own overhead covers its first call.

# Calls that change nothing, so that a reply with no room can be dropped and made again. Each has
# the bytes that it needs to make one.
_READS = {"/shardkv.v1.Kv/Get": 0, "/shardkv.v1.Kv/Scan": 2 * BATCH_BYTES_MAX}

_SMALL_BYTES = 4 << 10  # Of a request, which the call's overhead covers.
_Code = grpc.StatusCode
_REFUSALS = {
    "release": _Code.FAILED_PRECONDITION,
    "token": _Code.UNAUTHENTICATED,
    "role": _Code.PERMISSION_DENIED,
    "stale": _Code.UNAVAILABLE,
}


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, gate: Gate, budget: Budget) -> None:
        self.tunnels: dict[int, Tunnel] = {}  # By the port that gRPC sees each come from.
        self._gate = gate
        self._budget = budget

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(details)
        # An unknown method may be one of an earlier protocol, whose caller is told to upgrade.
        if handler is None and protocol.HEADER not in dict(details.invocation_metadata):
            return None
        return grpc.stream_stream_rpc_method_handler(
            partial(self._serve, details, handler), response_serializer=_encode
        )

    async def _serve(
        self, details: grpc.HandlerCallDetails, handler: Any, _: object, context: Context
    ) -> None:
        tunnel = self.tunnels.get(int(context.peer().rpartition(":")[2]))
        is_stray = tunnel is None  # It came straight to the inner port, or its caller has left.
        tunnel = tunnel or Tunnel(Account(self._budget, lambda: None))
        overhead_bytes = CALL_OVERHEAD_BYTES if tunnel.calls or is_stray else 0
        is_admitted = tunnel.account.grow(overhead_bytes)
        tunnel.calls += 1
        try:
            if not is_admitted:
                await context.abort(_Code.UNAVAILABLE, OVERLOADED)
            if refusal := await self._gate.judge(details.method, dict(details.invocation_metadata)):
                await context.abort(_REFUSALS[refusal.cause], refusal.reason)
            if handler is None:
                await context.abort(_Code.UNIMPLEMENTED, "there is no such method")
            await _Call(details.method, handler, tunnel, context).run()
        except grpc.aio.InternalError:
            # The caller has gone. Any other ending would have gRPC log that it cannot be told.
            raise asyncio.CancelledError from None
        finally:
            tunnel.calls -= 1
            tunnel.account.shrink(overhead_bytes if is_admitted else 0)
            if is_stray:
                tunnel.account.close()


class _Call:
    def __init__(self, method: str, handler: Any, tunnel: Tunnel, context: Context) -> None:
        self._method = method
        self._handler = handler
        self._tunnel = tunnel
        self._account = tunnel.account
        self._context = context

    async def run(self) -> None:
        handler = self._handler
        if handler.request_streaming:
            await self._answer(handler.stream_stream or handler.stream_unary, self._requests())
            return
        data = await self._tunnel.read_in_turn(self._context)
        if not isinstance(data, bytes):
            await self._context.abort(_Code.INVALID_ARGUMENT, "the call has no request")
        async with self._holding(COPIES * len(data)):
            behavior, request = (
                handler.unary_unary or handler.unary_stream,
                await self._decode(data),
            )
            if self._method in _READS:
                await self._write(await self._read(partial(behavior, request, self._context)))
            else:
                await self._answer(behavior, request)

    async def _requests(self) -> AsyncIterator[Any]:
        while isinstance(data := await self._tunnel.read(self._context), bytes):
            yield await self._decode(data)

    async def _decode(self, data: bytes) -> Any:
        decode = self._handler.request_deserializer
        try:
            return decode(data) if decode else data
        except DecodeError as error:
            await self._context.abort(_Code.INVALID_ARGUMENT, f"the request is malformed: {error}")

    async def _read(self, read: Callable[[], Awaitable[object]]) -> bytes:
        """A reply for which there is room."""
        async with self._holding(_READS[self._method]):
            reply = _encode(await read())
        if self._has_room_for(reply):
            return reply
        size_bytes = _weight(reply)
        del reply
        async with self._holding(size_bytes):
            return _encode(await read())

    async def _answer(self, behavior: Callable[..., Any], request: object) -> None:
        replies = behavior(request, self._context)
        if not inspect.isasyncgen(replies):
            if (reply := await replies) is not None:
                await self._write_if_room(_encode(reply))
            return
        async with aclosing(replies):
            async for reply in replies:
                reply = _encode(reply)
                await self._write_if_room(reply)
                del reply  # A stream may be idle for long.

    def _has_room_for(self, reply: bytes) -> bool:
        return len(reply) <= ALLOWANCE_BYTES or self._account.has_room(_weight(reply))

    async def _write_if_room(self, reply: bytes) -> None:
        if not self._has_room_for(reply):  # Not UNAVAILABLE, which says that nothing was done.
            await self._context.abort(_Code.RESOURCE_EXHAUSTED, OVERLOADED)
        await self._write(reply)

    async def _write(self, reply: bytes) -> None:
        with self._tunnel.sending(_weight(reply)):
            await self._context.write(reply)

    @asynccontextmanager
    async def _holding(self, size_bytes: int) -> AsyncIterator[None]:
        if size_bytes <= _SMALL_BYTES:
            yield
            return
        if not await self._account.wait_to_take(size_bytes):
            await self._context.abort(_Code.UNAVAILABLE, OVERLOADED)
        try:
            yield
        finally:
            self._account.release(size_bytes)


def _weight(reply: bytes) -> int:
    """Capped, so that even the largest reply has room."""
    return min(COPIES * len(reply), HELD_BYTES_MAX // 3)


def _encode(reply: Any) -> bytes:
    return reply if isinstance(reply, bytes) else bytes(reply.SerializeToString())
