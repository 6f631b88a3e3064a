"""The services of a router or a node that make any of them a way into the whole cluster."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import cast

import grpc

from shardkv.internal.connection import Connection
from shardkv_gateway.accepted import AcceptedWire
from shardkv_gateway.grpc.kv import KvService
from shardkv_gateway.listener import Port
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.session import Session
from shardkv_gateway.tokens import REVOKED, Gate, command_action, objection, request_action
from shardkv_net import commands
from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed
from shardkv_net.link import SERVICE, NodeLinks, Respond, Sender
from shardkv_proto.errors import Denied, Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.records import Record, StorageId, Token, is_for_clients
from shardkv_proto.requests import Reply, Request
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.cluster_pb2_grpc import ClusterServicer, add_ClusterServicer_to_server

KV_TIMEOUT_SECONDS = 10.0
CLOCK_UPDATE_S = 30.0  # An unchanged map is sent so often, for the time that comes with it.
_STOPPING = "the server is stopping"
_FOREIGN = (
    "the router belongs to another cluster; "
    "if the metadata was lost, see `shardkv recover metadata`"
)


class Gateway:
    """Serves sessions, and the Cluster and Kv services.

    A router passes `admin`, which answers commands. A node passes its storage id and `serve`, which
    calls `respond` exactly once, at once or later. Requests for other nodes are relayed to their
    peer ports, and counted by `relays`.
    """

    def __init__(
        self,
        feed: MapFeed,
        credentials: Credentials,
        *,
        admin: Callable[[pb.Command], Awaitable[pb.Answer]] | None = None,
        node: StorageId = "",
        serve: Callable[[Request, Respond], None] | None = None,
        relays: RequestMeter | None = None,
    ) -> None:
        self.feed = feed
        self.admin = admin or self._ask_router
        self.node = node
        self.closed = False
        self._sessions: set[Session] = set()
        self._credentials = credentials
        self._relays = relays
        self._local = _Local(serve) if serve else None
        self._links = NodeLinks(feed, credentials, as_member=True)
        self._connection = Connection(feed, self._sender_for, self.admin, KV_TIMEOUT_SECONDS)

    def add_to(self, port: Port, peer_address: str = "") -> None:
        port.services[SERVICE] = partial(self._converse, port.gate)
        cluster = _ClusterService(self, port.gate, peer_address)
        add_ClusterServicer_to_server(cast(ClusterServicer, cluster), port.grpc)
        if not port.gate.members:
            KvService(self._connection).add_to(port.grpc)

    async def close(self) -> None:
        """End every session, once the requests already taken from it have been answered."""
        if self.closed:
            return
        self.closed = True
        await self._connection.close(Unavailable(_STOPPING))
        for session in self._sessions:
            session.finish(Reply(Status.RETRY, _STOPPING))
        await self._links.close()

    async def _converse(self, gate: Gate, wire: AcceptedWire, token: Token | None) -> None:
        if self.closed:
            return
        handle = partial(self._handle_if_allowed, token) if token else self._handle
        session = Session(wire, handle)

        def end_if_revoked(changes: Mapping[str, bytes], records: list[Record]) -> None:
            if gate.is_revoked(token):
                session.finish(Reply(Status.DENIED, REVOKED))

        self._sessions.add(session)
        self.feed.listeners.append(end_if_revoked)
        try:
            await session.run(self.node)
        finally:
            self.feed.listeners.remove(end_if_revoked)
            self._sessions.remove(session)

    def _handle_if_allowed(self, token: Token, request: Request, respond: Respond) -> None:
        if problem := objection(token, request_action(request)):
            respond(Reply(Status.DENIED, problem))
        else:
            self._handle(request, respond)

    def _handle(self, request: Request, respond: Respond) -> None:
        node = request.node
        if self._relays and node != self.node:
            respond = self._relays.watch(request, respond)
        if not node:
            respond(Reply(Status.INVALID, "the request names no node"))
        elif node == self.node or node in self.feed.map.nodes:
            self._sender_for(node).send(request, respond)
        else:
            respond(Reply(Status.RETRY, "the request names an unknown node"))

    def _sender_for(self, node: StorageId) -> Sender:
        # A link checks whom it reaches, so a relayed request is never relayed again.
        return self._local if self._local and node == self.node else self._links.to(node)

    async def _ask_router(self, command: pb.Command) -> pb.Answer:
        cluster, source = self.feed.map.cluster, self.feed.source
        known = [router.peer_address for router in cluster.routers] if cluster else []
        if cluster:  # A router that has lost its metadata founds another cluster at its address.
            command.cluster = cluster.id
        return await commands.send([source] if source else known, command, self._credentials)


class _ClusterService:
    """The Cluster service on one port, which holds each caller to its token's role."""

    def __init__(self, gateway: Gateway, gate: Gate, peer_address: str) -> None:
        self._gateway = gateway
        self._feed = gateway.feed
        self._gate = gate
        self._peer_address = peer_address

    async def Introduce(self, request: pb.IntroduceRequest, context: object) -> pb.Introduction:
        return pb.Introduction(peer_address=self._peer_address, from_router=not self._gateway.node)

    async def WatchMap(
        self,
        request: pb.WatchMapRequest,
        context: "grpc.aio.ServicerContext[pb.WatchMapRequest, pb.MapUpdate]",
    ) -> AsyncIterator[bytes]:
        feed, token = self._feed, await self._gate.caller(context)
        unsent: dict[str, bytes] = {}  # A slow watcher gets only the latest of each record.

        def collect(changes: Mapping[str, bytes], records: list[Record]) -> None:
            unsent.update(changes)

        feed.listeners.append(collect)
        try:
            yield self._update(feed.map.encoded, whole=True)
            sent_revision = None  # A second message, even an empty one, shows that we are live.
            while feed.live and not self._gateway.closed:
                if self._gate.is_revoked(token):
                    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REVOKED)
                if sent_revision == feed.map.revision and not unsent:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(CLOCK_UPDATE_S):
                            await feed.changed()
                        continue
                update, sent_revision = self._update(unsent, whole=False), feed.map.revision
                unsent.clear()
                yield update
                del update  # It may be large, and the next one long in coming.
        finally:
            feed.listeners.remove(collect)

    async def Admin(
        self, command: pb.Command, context: "grpc.aio.ServicerContext[pb.Command, pb.Answer]"
    ) -> pb.Answer:
        token = await self._gate.caller(context)
        if token and (problem := objection(token, command_action(command))):
            return commands.refusal(Denied(problem))
        cluster = self._feed.map.cluster
        if cluster and command.cluster not in ("", cluster.id):
            return commands.refusal(Unavailable(_FOREIGN))
        if not self._gate.members:
            command.caller = token.name if token else ""
        return await self._gateway.admin(command)

    def _update(self, records: Mapping[str, bytes], *, whole: bool) -> bytes:
        if not self._gate.members:
            records = {key: data for key, data in records.items() if is_for_clients(key)}
        return pb.MapUpdate(
            revision=self._feed.map.revision,
            whole=whole,
            records=records,
            clock_ms=self._feed.clock_ms(),
        ).SerializeToString()


class _Local:
    """The sender of requests that this node answers itself."""

    def __init__(self, serve: Callable[[Request, Respond], None]) -> None:
        self._serve = serve

    def send(self, request: Request, respond: Respond) -> None:
        self._serve(request, respond)

    def withdraw(self, request: Request) -> bool:
        return False
