"""The server's end of a Session stream."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from shardkv.internal.link import Outbox, Respond
from shardkv_proto.limits import MESSAGE_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.v1 import cluster_pb2 as pb

# While a stream has this much unanswered or unsent it is not read, which slows its client.
OPEN_REQUESTS_MAX = 512
HELD_BYTES_MAX = 16 << 20

# A read is small, and its reply may be a full batch, which counts as held only once it is made.
OPEN_READS_MAX = 32
_READS = ("gets", "scan", "query")

# Well under a message, so that no request can break a link that it shares with others.
REQUEST_BYTES_MAX = MESSAGE_BYTES_MAX // 4


class Session:
    def __init__(
        self,
        context: "grpc.aio.ServicerContext[pb.Requests, pb.Replies]",
        handle: Callable[[pb.Request, Respond], None],
    ) -> None:
        self._context = context
        self._handle = handle
        self._outbox: Outbox[pb.Reply] = Outbox()
        self._keys = itertools.count()
        self._open_requests = 0
        self._open_reads = 0
        self._open_bytes = 0
        self._eased = asyncio.Event()
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._close_if_finished())

    async def run(self, node: str) -> None:
        """Greet, then answer until no more requests come and none is open."""
        try:
            await self._context.write(pb.Replies(node=node))
            while replies := await self._outbox.take():
                await self._context.write(pb.Replies(replies=replies))
                self._eased.set()
        except grpc.aio.InternalError:
            return  # The client has gone.
        finally:
            self.stop_reading()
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
                while self._is_full():
                    self._eased.clear()
                    await self._eased.wait()
                self._accept(request)

    def _is_full(self) -> bool:
        held_bytes = self._open_bytes + self._outbox.size_bytes
        return (
            self._open_requests >= OPEN_REQUESTS_MAX
            or self._open_reads >= OPEN_READS_MAX
            or held_bytes >= HELD_BYTES_MAX
        )

    def _accept(self, request: pb.Request) -> None:
        size, is_read = request.ByteSize(), request.WhichOneof("kind") in _READS
        self._open_requests += 1
        self._open_reads += is_read
        self._open_bytes += size
        respond = partial(self._respond, request.id, size, is_read)
        if size > REQUEST_BYTES_MAX:
            problem = f"the request is {size:,} bytes; the limit is {REQUEST_BYTES_MAX:,}"
            respond(pb.Reply(status=Status.INVALID, message=problem))
        else:
            self._handle(request, respond)

    def _respond(self, request_id: int, request_bytes: int, is_read: bool, reply: pb.Reply) -> None:
        reply.id = request_id
        self._open_requests -= 1
        self._open_reads -= is_read
        self._open_bytes -= request_bytes
        self._outbox.put(next(self._keys), reply)
        self._eased.set()
        self._close_if_finished()

    def _close_if_finished(self) -> None:
        reader = self._reader
        if reader.done() and (
            not self._open_requests or (not reader.cancelled() and reader.exception())
        ):
            self._outbox.close()
