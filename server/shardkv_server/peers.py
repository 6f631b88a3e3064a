"""Replication messages between nodes, over one wire from each to each."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from msgspec.msgpack import Decoder

from shardkv_gateway.accepted import AcceptedWire
from shardkv_gateway.budget import Budget
from shardkv_gateway.listener import CALLER_SILENCE_BEATS_MAX
from shardkv_net.credentials import Credentials
from shardkv_net.dialing import dial
from shardkv_net.wire import SERVER_SILENCE_BEATS_MAX, Broken, Wire, frame
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.limits import MESSAGE_BYTES_MAX
from shardkv_proto.protocol import Service
from shardkv_proto.records import Node, StorageId, Token
from shardkv_proto.requests import Greeting
from shardkv_server.core.node import Message
from shardkv_server.core.runtime import PeerMessage

FRAME_BYTES = 4 << 20  # Messages that together are larger go one by one.
QUEUE_BYTES_MAX = 32 << 20
ARRIVING_BYTES_MAX = 2 * MESSAGE_BYTES_MAX + FRAME_BYTES  # So that the largest frame has room.
RECONNECT_S = 0.05

log = logging.getLogger(__name__)

_decode = Decoder(tuple[StorageId, list[Message]]).decode


class Peers:
    """Sends without waiting. What cannot be sent is dropped, and the core makes up for it."""

    def __init__(
        self,
        id: StorageId,
        map: ClusterMap,
        credentials: Credentials,
        receive: Callable[[StorageId, list[Message]], None],
    ) -> None:
        self._credentials = credentials
        self._id = id
        self._map = map
        self._receive = receive
        self._streams: dict[StorageId, _Stream] = {}
        self._budget = Budget(ARRIVING_BYTES_MAX)  # Apart, so that no request crowds it out.
        self._refusals: dict[StorageId, str] = {}

    def send(self, node: StorageId, messages: list[PeerMessage]) -> None:
        record = self._map.nodes.get(node)
        if record is None:
            return
        stream = self._streams.get(node)
        if stream is None or stream.address != record.peer_address or stream.task.done():
            if stream:
                stream.task.cancel()
            stream = self._streams[node] = _Stream(record, self._credentials, self._report)
        framed = frame((self._id, messages))
        if len(framed) <= FRAME_BYTES:
            stream.send(framed)
        else:
            for message in messages:
                stream.send(frame((self._id, [message])))

    async def serve(self, wire: AcceptedWire, token: Token | None) -> NoReturn:
        """Take what another node sends. A frame with no room is lost, as any message may be."""
        wire.account.move_to(self._budget)
        wire.send(frame(Greeting(self._id)))
        await wire.carry(
            lambda message: self._receive(*_decode(message)),
            MESSAGE_BYTES_MAX,
            CALLER_SILENCE_BEATS_MAX,
        )

    async def close(self) -> None:
        for stream in self._streams.values():
            stream.task.cancel()
        await asyncio.gather(*(s.task for s in self._streams.values()), return_exceptions=True)

    def _report(self, node: Node, refusal: str) -> None:
        """Why a node cannot be reached is logged once."""
        if refusal and refusal != self._refusals.get(node.id):
            log.warning("cannot replicate to %s at %s: %s", node.name, node.peer_address, refusal)
        self._refusals[node.id] = refusal


class _Stream:
    """Lasts until its connection fails."""

    def __init__(
        self, node: Node, credentials: Credentials, report: Callable[[Node, str], None]
    ) -> None:
        self.address = node.peer_address
        self._wire: Wire | None = None
        self._early = bytearray()  # What waits for the connection.
        self.task = asyncio.create_task(self._run(node, credentials, report))

    def send(self, framed: bytearray) -> None:
        if self._wire is None:
            if len(self._early) < QUEUE_BYTES_MAX:
                self._early += framed
        elif self._wire.unsent_bytes < QUEUE_BYTES_MAX:
            self._wire.send(framed)

    async def _run(
        self, node: Node, credentials: Credentials, report: Callable[[Node, str], None]
    ) -> None:
        try:
            async with dial(self.address, credentials, Service.REPLICATION) as (wire, greeting):
                # Storage ids are random, so this also keeps to the nodes of one cluster.
                if greeting.node != node.id:
                    raise Broken("another node answers there")
                report(node, "")
                wire.send(self._early)
                self._wire, self._early = wire, bytearray()
                await wire.carry(lambda _: None, 0, SERVER_SILENCE_BEATS_MAX)
        except Broken as error:
            if self._wire is None:
                report(node, str(error))
        await asyncio.sleep(RECONNECT_S)
        self._early = bytearray()
