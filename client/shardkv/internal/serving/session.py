"""The server's end of a Session stream."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from shardkv.internal.link import Outbox, Respond
from shardkv_proto.limits import BATCH_BYTES_MAX, MESSAGE_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.v1 import cluster_pb2 as pb

# While this much is unanswered or unsent a stream is not read, which slows its client. One that
# holds nothing is always read, so clients that take no replies cannot shut the others out.
STREAM_BYTES_MAX = 24 << 20
SERVER_BYTES_MAX = 64 << 20

_READS = ("gets", "scan", "query", "pull")
_REQUEST_OVERHEAD_BYTES = 16 << 10

# Well under a message, so that no request can break a link that it shares with others.
REQUEST_BYTES_MAX = MESSAGE_BYTES_MAX // 4


class Budget:
    """What all the streams of one server hold."""

    held_bytes = 0


class Session:
    def __init__(
        self,
        context: "grpc.aio.ServicerContext[pb.Requests, bytes]",
        handle: Callable[[pb.Request, Respond], None],
        budget: Budget,
    ) -> None:
        self._context = context
        self._handle = handle
        self._budget = budget
        self._outbox = Outbox()
        self._keys = itertools.count()
        self._open_requests = 0
        self._held_bytes = 0
        self._eased = asyncio.Event()
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._close_if_finished())

    async def run(self, node: str) -> None:
        """Greet, then answer until no more requests come and none is open."""
        try:
            await self._context.write(pb.Replies(node=node).SerializeToString())
            while replies := await self._outbox.take():
                await self._context.write(replies)
                self._hold(-len(replies))
        except grpc.aio.InternalError:
            return  # The client has gone.
        finally:
            self.stop_reading()
            self._hold(-self._held_bytes)
            self._budget = Budget()  # Replies that are still to come go nowhere.
        if not self._reader.cancelled():
            try:
                self._reader.result()
            except DecodeError as error:
                await self._context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    def stop_reading(self) -> None:
        self._reader.cancel()

    async def _read(self) -> None:
        while isinstance(message := await self._context.read(), pb.Requests):
            for request in message.requests:
                while self._held_bytes and (
                    self._held_bytes >= STREAM_BYTES_MAX
                    or self._budget.held_bytes >= SERVER_BYTES_MAX
                ):
                    self._eased.clear()
                    await self._eased.wait()
                self._accept(request)

    def _hold(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        self._budget.held_bytes += size_bytes
        if size_bytes < 0:
            self._eased.set()

    def _accept(self, request: pb.Request) -> None:
        size = request.ByteSize()
        # A read is small, but its reply may be a full batch.
        is_read = request.WhichOneof("kind") in _READS
        reserved = size + (BATCH_BYTES_MAX if is_read else _REQUEST_OVERHEAD_BYTES)
        self._open_requests += 1
        self._hold(reserved)
        respond = partial(self._respond, request.id, reserved)
        if size > REQUEST_BYTES_MAX:
            problem = f"the request is {size:,} bytes; the limit is {REQUEST_BYTES_MAX:,}"
            respond(pb.Reply(status=Status.INVALID, message=problem))
        else:
            self._handle(request, respond)

    def _respond(self, request_id: int, reserved_bytes: int, reply: pb.Reply) -> None:
        reply.id = request_id
        self._open_requests -= 1
        self._hold(self._outbox.put(next(self._keys), reply) - reserved_bytes)
        self._close_if_finished()

    def _close_if_finished(self) -> None:
        reader = self._reader
        if reader.done() and (
            not self._open_requests or (not reader.cancelled() and reader.exception())
        ):
            self._outbox.close()
