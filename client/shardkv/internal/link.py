"""Session streams, which carry the requests of many callers to one server."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NoReturn, Protocol, TypeAlias

import grpc

from shardkv.internal.credentials import Credentials
from shardkv.internal.feed import MapFeed
from shardkv.internal.transport import describe, open_channel
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.records import Node, Record, StorageId
from shardkv_proto.v1 import cluster_pb2 as pb

FIRST_CONNECTION_SECONDS = 0.15
GREETING_SECONDS = 5.0
PAUSE_SECONDS_MIN = 0.02
PAUSE_SECONDS_MAX = 0.5

Respond: TypeAlias = Callable[[pb.Reply], None]
_Stream: TypeAlias = "grpc.aio.StreamStreamCall[bytes, pb.Replies]"

SERVICE = pb.DESCRIPTOR.services_by_name["Cluster"].full_name
_FIRST_FIELD = b"\x0a"  # Protobuf's tag for a message in field 1.


class Sender(Protocol):
    def send(self, request: pb.Request, respond: Respond) -> None:
        """Have `respond` called once, now or later. May change the request's id."""

    def withdraw(self, request: pb.Request) -> bool:
        """Lose interest in a reply. True if the request is certain never to be sent."""


class Outbox:
    """What waits for a stream's one writer. All of it goes in the next message, if it fits.

    Items are encoded once, each as a `Requests` or `Replies` of its own. Joined, they are one.
    """

    def __init__(self) -> None:
        self._items: dict[int, bytes] = {}
        self._filled = asyncio.Event()
        self._closed = False

    def put(self, key: int, item: pb.Request | pb.Reply) -> int:
        """Returns the item's size in bytes."""
        encoded = item.SerializeToString()
        self._items[key] = framed = _FIRST_FIELD + _varint(len(encoded)) + encoded
        self._filled.set()
        return len(framed)

    def remove(self, key: int) -> bool:
        return self._items.pop(key, None) is not None

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    async def take(self) -> bytes:
        """Wait for a message's worth. Empty only once the outbox is closed."""
        while not self._items and not self._closed:
            self._filled.clear()
            await self._filled.wait()
        keys, taken_bytes = [], 0
        for key, item in self._items.items():
            keys.append(key)
            taken_bytes += len(item)
            if taken_bytes >= BATCH_BYTES_MAX:
                break
        return b"".join(map(self._items.pop, keys))


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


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
        self._outbox = Outbox()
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
                stream = _open_session(channel, self._credentials)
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
                await stream.write(await self._outbox.take())


def _open_session(channel: grpc.aio.Channel, credentials: Credentials) -> _Stream:
    """As the generated stub does, except that requests come encoded from an outbox."""
    session: grpc.aio.StreamStreamMultiCallable[bytes, pb.Replies] = channel.stream_stream(
        f"/{SERVICE}/Session", response_deserializer=pb.Replies.FromString
    )
    return session(metadata=credentials.metadata)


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
