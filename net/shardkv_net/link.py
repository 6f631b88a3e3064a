"""Sessions, which carry the requests of many callers to one server."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NoReturn, TypeAlias

from msgspec.msgpack import Decoder

from shardkv_net.credentials import Credentials
from shardkv_net.dialing import PAUSE_SECONDS_MAX, PAUSE_SECONDS_MIN, Rejected, dial
from shardkv_net.feed import MapFeed
from shardkv_net.wire import SERVER_SILENCE_BEATS_MAX, Broken, Wire, frame
from shardkv_proto.limits import MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node, Record, StorageId
from shardkv_proto.requests import Reply, Request

FIRST_CONNECTION_SECONDS = 0.15

Respond: TypeAlias = Callable[[Reply], None]

decode_reply = Decoder(tuple[int, Reply]).decode


class Link:
    """A session with the first of some addresses whose server is the right one, remade as needed.

    What the link cannot deliver, it answers itself: with RETRY if the request never left, and with
    IN_DOUBT if it may have. While the server rejects the caller, DENIED stands for RETRY.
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
        self._wire: Wire | None = None
        self._outbox: dict[int, bytearray] = {}  # What waits for the wire, and can be withdrawn.
        self._waiting: dict[int, Respond] = {}
        self._frames = 0  # Sent in this session.
        self._places: dict[int, int] = {}  # Of those that wait, among them.
        loop = asyncio.get_running_loop()
        self._patience = loop.call_later(
            FIRST_CONNECTION_SECONDS, self._fail, f"no connection to {', '.join(addresses())} yet"
        )
        self.task = loop.create_task(self._stay_connected())

    def send(self, request: Request, respond: Respond) -> None:
        """`respond` is called once, now or later. The request is given an id."""
        if not self.usable:
            respond(Reply(self._unsent, self._trouble))
            return
        request.id = key = next(self._ids)
        framed = frame(request)
        if len(framed) > REQUEST_BYTES_MAX:  # It would break a session that it shares with others.
            problem = f"the request is {len(framed):,} bytes; the limit is {REQUEST_BYTES_MAX:,}"
            respond(Reply(Status.INVALID, problem))
            return
        self._waiting[key], self._outbox[key] = respond, framed
        self._write()

    def withdraw(self, request: Request) -> bool:
        """Lose interest in a reply. True if the request is certain never to be sent."""
        self._waiting.pop(request.id, None)
        self._places.pop(request.id, None)
        return self._outbox.pop(request.id, None) is not None

    def close(self, reason: str) -> None:
        """Answer all that waits. The session is gone once `task` has ended."""
        self.task.cancel()
        self._fail(reason)

    def _write(self) -> None:
        outbox, wire = self._outbox, self._wire
        while outbox and wire and not wire.is_full:
            key = next(iter(outbox))
            self._places[key] = self._frames = self._frames + 1
            wire.send(outbox.pop(key))

    def _receive(self, message: memoryview) -> None:
        key, reply = decode_reply(message)
        if key < 0:  # The server had no room to read the request, and so names it by its place.
            key = next((each for each, place in self._places.items() if place == -key), 0)
        self._places.pop(key, None)
        if respond := self._waiting.pop(key, None):
            respond(reply)

    def _fail(self, reason: str) -> None:
        self.usable, self._trouble, self._wire = False, reason, None
        self._frames, self._places = 0, {}
        self._patience.cancel()
        for key in list(self._waiting):
            status = self._unsent if self._outbox.pop(key, None) else Status.IN_DOUBT
            if respond := self._waiting.pop(key, None):
                respond(Reply(status, reason))

    async def _stay_connected(self) -> NoReturn:
        pause = PAUSE_SECONDS_MIN
        while True:
            for address in self._addresses():
                self._trouble = f"{address}: {await self._converse(address)}"
                if self._wire:  # It had been connected.
                    self._fail(self._trouble)
                    pause = PAUSE_SECONDS_MIN
            self._fail(self._trouble)
            await asyncio.sleep(pause)
            pause = min(pause * 2, PAUSE_SECONDS_MAX)

    async def _converse(self, address: str) -> str:
        """Carry requests for as long as a server answers. Returns why that ended."""
        try:
            async with dial(address, self._credentials, Service.SESSION) as (wire, greeting):
                if not self._accepts(greeting.node):
                    raise Broken("another server than the one expected")
                self.usable, self._wire, wire.on_drained = True, wire, self._write
                self._patience.cancel()
                self._write()
                await wire.carry(self._receive, MESSAGE_BYTES_MAX, SERVER_SILENCE_BEATS_MAX)
        except Broken as error:
            self._unsent = Status.DENIED if isinstance(error, Rejected) else Status.RETRY
            return str(error)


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
                if not (now and stays and now.is_serving and link.usable):
                    del self._links[record.id]
                    link.close(f"{record.name} is {now.state if now else 'gone'}")
