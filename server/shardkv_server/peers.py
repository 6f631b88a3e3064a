"""Replication messages between nodes: one stream to each, carrying whatever is waiting."""

import asyncio
from collections import deque
from contextlib import suppress

import grpc
from msgspec import Raw, Struct
from msgspec.msgpack import Decoder, Encoder

from shardkv.internal.credentials import Credentials
from shardkv.internal.transport import open_channel
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.records import StorageId
from shardkv_proto.v1.peer_pb2 import Frame
from shardkv_proto.v1.peer_pb2_grpc import NodePeerStub
from shardkv_server.core.replication.messages import Message

FRAME_BYTES = 4 << 20
QUEUE_BYTES_MAX = 32 << 20
RECONNECT_S = 0.05


class Envelope(Struct, array_like=True, gc=False):
    """Storage ids are random, so naming both ends also shuts out nodes of other clusters."""

    sender: StorageId
    receiver: StorageId
    messages: list[Message]


_encode = Encoder().encode
decode_envelope = Decoder(Envelope).decode


class Peers:
    """Sends without waiting. What cannot be sent is dropped, and the core makes up for it."""

    def __init__(self, id: StorageId, map: ClusterMap, credentials: Credentials) -> None:
        self._credentials = credentials
        self._id = id
        self._map = map
        self._streams: dict[StorageId, _Stream] = {}

    def send(self, node: StorageId, messages: list[Message]) -> None:
        record = self._map.nodes.get(node)
        if record is None:
            return
        stream = self._streams.get(node)
        if stream is None or stream.address != record.peer_address or stream.task.done():
            if stream:
                stream.task.cancel()
            stream = _Stream(self._id, node, record.peer_address, self._credentials)
            self._streams[node] = stream
        stream.send(messages)

    async def close(self) -> None:
        for stream in self._streams.values():
            stream.task.cancel()
        await asyncio.gather(*(s.task for s in self._streams.values()), return_exceptions=True)


class _Stream:
    """Lasts until its connection fails."""

    def __init__(
        self, sender: StorageId, receiver: StorageId, address: str, credentials: Credentials
    ) -> None:
        self.address = address
        self._credentials = credentials
        self._ends = (sender, receiver)
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._ready = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def send(self, messages: list[Message]) -> None:
        for message in messages:
            if self._queued_bytes < QUEUE_BYTES_MAX:
                self._queue.append(encoded := _encode(message))
                self._queued_bytes += len(encoded)
        self._ready.set()

    async def _run(self) -> None:
        async with open_channel(self.address, self._credentials) as channel:
            call = NodePeerStub(channel).Replicate(metadata=self._credentials.metadata)
            call.add_done_callback(lambda _: self._ready.set())
            with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
                while not call.done():
                    if self._queue:
                        await call.write(self._frame())
                    else:
                        self._ready.clear()
                        await self._ready.wait()
        await asyncio.sleep(RECONNECT_S)

    def _frame(self) -> Frame:
        messages, size = [], 0
        while self._queue and size < FRAME_BYTES:
            messages.append(Raw(encoded := self._queue.popleft()))
            size += len(encoded)
        self._queued_bytes -= size
        return Frame(body=_encode((*self._ends, messages)))
