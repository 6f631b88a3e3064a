"""Session streams, which carry the requests of many callers to one server."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Generic, NoReturn, Protocol, TypeAlias, TypeVar

import grpc

from shardkv.internal.credentials import Credentials
from shardkv.internal.feed import MapFeed
from shardkv.internal.transport import describe, open_channel
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.records import Node, Record, StorageId
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.cluster_pb2_grpc import ClusterStub

FIRST_CONNECTION_SECONDS = 0.15
GREETING_SECONDS = 5.0
PAUSE_SECONDS_MIN = 0.02
PAUSE_SECONDS_MAX = 0.5

Respond: TypeAlias = Callable[[pb.Reply], None]
_Stream: TypeAlias = "grpc.aio.StreamStreamCall[pb.Requests, pb.Replies]"
Item = TypeVar("Item", pb.Request, pb.Reply)


class Sender(Protocol):
    def send(self, request: pb.Request, respond: Respond) -> None:
        """Have `respond` called once, now or later. May change the request's id."""

    def withdraw(self, request: pb.Request) -> bool:
        """Lose interest in a reply. True if the request is certain never to be sent."""


class Outbox(Generic[Item]):
    """What waits for a stream's one writer. All of it goes in the next message, if it fits."""

    def __init__(self) -> None:
        self.taken_bytes = 0  # By the latest `take`.
        self._items: dict[int, tuple[Item, int]] = {}
        self._filled = asyncio.Event()
        self._closed = False

    def put(self, key: int, item: Item) -> int:
        """Returns the item's size in bytes."""
        size = item.ByteSize()
        self._items[key] = item, size
        self._filled.set()
        return size

    def remove(self, key: int) -> bool:
        return self._items.pop(key, None) is not None

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    async def take(self) -> list[Item]:
        """Wait for a message's worth. Empty only once the outbox is closed."""
        while not self._items and not self._closed:
            self._filled.clear()
            await self._filled.wait()
        keys, taken_bytes = [], 0
        for key, (_, size) in self._items.items():
            keys.append(key)
            taken_bytes += size
            if taken_bytes >= BATCH_BYTES_MAX:
                break
        self.taken_bytes = taken_bytes
        return [self._items.pop(key)[0] for key in keys]


class Link:
    """A stream to the first of some addresses whose server is the right one, remade as needed.

    What the link cannot deliver, it answers itself: with RETRY if the request never left, and with
    IN_DOUBT if it may have. While the server turns its token away, DENIED stands for RETRY.
    """

    def __init__(
        self,
        addresses: Callable[[], Sequence[str]],
        accepts: Callable[[StorageId], bool],
        credentials: Credentials,
    ) -> None:
        """`accepts` judges the storage id with which a server greets; a router's is empty."""
        self.usable = True  # Connected, or so new that requests may wait for it.
        self._addresses = addresses
        self._accepts = accepts
        self._credentials = credentials
        self._unsent = Status.RETRY
        self._trouble = "there is no address to try"
        self._ids = itertools.count(1)
        self._outbox: Outbox[pb.Request] = Outbox()
        self._waiting: dict[int, Respond] = {}
        loop = asyncio.get_running_loop()
        self._patience = loop.call_later(
            FIRST_CONNECTION_SECONDS, self._fail, f"no connection to {', '.join(addresses())} yet"
        )
        self.task = loop.create_task(self._stay_connected())

    def send(self, request: pb.Request, respond: Respond) -> None:
        if not self.usable:
            respond(pb.Reply(status=self._unsent, message=self._trouble))
            return
        request.id = key = next(self._ids)
        self._waiting[key] = respond
        self._outbox.put(key, request)

    def withdraw(self, request: pb.Request) -> bool:
        self._waiting.pop(request.id, None)
        return self._outbox.remove(request.id)

    def close(self, reason: str) -> None:
        """Answer all that waits. The stream is gone once `task` has ended."""
        self.task.cancel()
        self._fail(reason)

    def _fail(self, reason: str) -> None:
        self.usable, self._trouble = False, reason
        self._patience.cancel()
        for key in list(self._waiting):
            status = self._unsent if self._outbox.remove(key) else Status.IN_DOUBT
            if respond := self._waiting.pop(key, None):
                respond(pb.Reply(status=status, message=reason))

    async def _stay_connected(self) -> NoReturn:
        pause = PAUSE_SECONDS_MIN
        while True:
            for address in self._addresses():
                self._trouble = f"{address}: {await self._converse(address)}"
                if self.usable and self._patience.cancelled():  # It had been connected.
                    self._fail(self._trouble)
                    pause = PAUSE_SECONDS_MIN
            self._fail(self._trouble)
            await asyncio.sleep(pause)
            pause = min(pause * 2, PAUSE_SECONDS_MAX)

    async def _converse(self, address: str) -> str:
        """Carry requests for as long as a server answers. Returns why that ended."""
        denied = False
        try:
            async with open_channel(address, self._credentials) as channel:
                stream = ClusterStub(channel).Session(metadata=self._credentials.metadata)
                async with asyncio.timeout(GREETING_SECONDS):
                    greeting = await stream.read()
                if isinstance(greeting, pb.Replies):
                    if not self._accepts(greeting.node):
                        return "another server than the one expected"
                    self.usable, self._unsent = True, Status.RETRY
                    self._patience.cancel()
                    await self._carry(stream)
        except grpc.aio.AioRpcError as error:
            denied = error.code() == grpc.StatusCode.UNAUTHENTICATED
            return describe(error)
        except TimeoutError:
            return "no answer"
        finally:
            self._unsent = Status.DENIED if denied else Status.RETRY
        return "the server closed the connection"

    async def _carry(self, stream: _Stream) -> None:
        writer = asyncio.create_task(self._write(stream))
        try:
            while isinstance(message := await stream.read(), pb.Replies):
                for reply in message.replies:
                    if respond := self._waiting.pop(reply.id, None):
                        respond(reply)
        finally:
            writer.cancel()

    async def _write(self, stream: _Stream) -> None:
        # The reader meets the same end of the stream, and reports it.
        with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            while True:
                await stream.write(pb.Requests(requests=await self._outbox.take()))


class NodeLinks:
    """A link to each node that has been asked for, kept in step with the map."""

    def __init__(self, feed: MapFeed, credentials: Credentials, *, as_member: bool = False) -> None:
        self._feed = feed
        self._credentials = credentials
        self._address_of = attrgetter("peer_address" if as_member else "address")
        self._links: dict[StorageId, Link] = {}
        self._tasks: set[asyncio.Task[NoReturn]] = set()
        feed.listeners.append(self._map_changed)

    def to(self, node: StorageId) -> Link:
        """The link to a node that is in the map."""
        link = self._links.get(node)
        if link is None:
            addresses = [self._address_of(self._feed.map.nodes[node])]
            link = self._links[node] = Link(
                lambda: addresses, lambda found: found == node, self._credentials
            )
            self._tasks.add(link.task)
            link.task.add_done_callback(self._tasks.discard)
        return link

    async def close(self) -> None:
        self._feed.listeners.remove(self._map_changed)
        while self._links:
            self._links.popitem()[1].close("the connection was closed")
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _map_changed(self, changes: Mapping[str, bytes], records: list[Record]) -> None:
        for record in records:
            if isinstance(record, Node) and (link := self._links.get(record.id)):
                now = self._feed.map.nodes.get(record.id)
                # One that is not connected is replaced too: the node may just have returned.
                stays = now and self._address_of(now) == self._address_of(record)
                if not (now and stays and is_serving(now) and link.usable):
                    del self._links[record.id]
                    link.close(f"{record.name} is {now.state if now else 'gone'}")


def is_serving(node: Node) -> bool:
    return node.state in ("up", "stopping")
