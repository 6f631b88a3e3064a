"""The services of a router or a node that make any of them a way into the whole cluster."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from shardkv.internal.connection import Connection
from shardkv.internal.requests.runtime import Sender
from shardkv_gateway.accepted import AcceptedWire
from shardkv_gateway.confinement import Confinements
from shardkv_gateway.listener import Port
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.recorder import Handle, Recorder
from shardkv_gateway.session import Session
from shardkv_gateway.streams import Stream, answer_call
from shardkv_gateway.tokens import (
    Gate,
    Watch,
    authorize,
    objection,
    request_action,
    while_in_force,
    why_ended,
)
from shardkv_net import commands
from shardkv_net.commands import Call
from shardkv_net.credentials import Credentials
from shardkv_net.feed import Introduction, MapFeed, MapUpdate
from shardkv_net.link import NodeLinks, Respond
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.errors import Denied, Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.protocol import Service
from shardkv_proto.records import Record, StorageId, Token, is_for_clients
from shardkv_proto.requests import Reply, Request

KV_TIMEOUT_SECONDS = 10.0
CLOCK_UPDATE_S = 30.0  # An unchanged map is sent so often, for the time that comes with it.
_STOPPING = "the server is stopping"
_FOREIGN = (
    "the router belongs to another cluster; "
    "if the metadata was lost, see `shardkv recover metadata`"
)


class Gateway:
    """Serves sessions, the map, commands and introductions.

    A router passes `admin`, which answers commands. A node passes its storage id and `serve`, which
    calls `respond` exactly once, at once or later. Requests for other nodes are relayed to their
    peer ports, and counted by `relays`.
    """

    def __init__(
        self,
        feed: MapFeed,
        credentials: Credentials,
        *,
        admin: Callable[[Call], Awaitable[bytes]] | None = None,
        node: StorageId = "",
        serve: Callable[[Request, Respond], None] | None = None,
        relays: RequestMeter | None = None,
    ) -> None:
        self.feed = feed
        self.admin = admin or self._ask_router
        self.node = node
        self.closed = False
        self.recorder = Recorder(feed, credentials)
        self._sessions: set[Session] = set()
        self._credentials = credentials
        self._relays = relays
        self._local = _Local(serve) if serve else None
        self._links = NodeLinks(feed, credentials, as_member=True)
        self.connection = Connection(feed, self._sender_for, self.admin, KV_TIMEOUT_SECONDS)
        self.connection.dispatcher.network.is_frugal = True
        self.confinements = Confinements(feed, self.connection, self.admin)

    def add_to(self, port: Port, peer_address: str) -> None:
        introduction = Introduction(peer_address, from_router=not self.node)

        async def introduce(stream: Stream) -> None:
            stream.send(introduction)

        async def take_command(stream: Stream) -> None:
            await answer_call(partial(self._command, port.gate, stream), stream)

        port.services[Service.SESSION] = partial(self._converse, port.gate)
        port.add_stream(Service.MAP, partial(self._send_map, port.gate))
        port.add_stream(Service.COMMAND, take_command)
        port.add_stream(Service.INTRODUCTION, introduce)

    async def close(self) -> None:
        """End every session, once the requests already taken from it have been answered."""
        if self.closed:
            return
        self.closed = True
        await self.confinements.close(Unavailable(_STOPPING))
        await self.connection.close(Unavailable(_STOPPING))
        for session in self._sessions:
            session.finish(Reply(Status.RETRY, _STOPPING))
        await self.recorder.close()
        await self._links.close()

    async def _converse(self, gate: Gate, wire: AcceptedWire, token: Token | None) -> None:
        if self.closed:
            return
        caller = Caller(token.name if token else "", wire.account.address)
        handle: Handle = self._handle
        if not gate.members:
            handle = partial(self.recorder.record_first, caller, partial(self._sign, caller.who))
        if token and token.tables:
            deny = partial(self.recorder.deny_request, caller)
            handle = partial(self.confinements.of(token).forward, handle, deny)
        if token:
            handle = partial(self._handle_if_allowed, token, caller, handle)
        session = Session(wire, handle)

        def end(reason: str) -> None:
            session.finish(Reply(Status.DENIED, reason))

        watch = Watch(self.feed, token, end) if token else None
        self._sessions.add(session)
        try:
            await session.run(self.node)
        finally:
            if watch:
                watch.cancel()
            self._sessions.remove(session)

    def _handle_if_allowed(
        self, token: Token, caller: Caller, handle: Handle, request: Request, respond: Respond
    ) -> None:
        if problem := objection(token, request_action(request)):
            self.recorder.deny_request(caller, request, respond, problem)
        else:
            handle(request, respond)

    def _sign(self, who: str, request: Request, respond: Respond) -> None:
        request.caller = who  # Whatever the client claimed.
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

    async def _command(self, gate: Gate, stream: Stream, call: Call) -> bytes:
        if stream.token and (reason := why_ended(self.feed, stream.token)):  # Since it was let in.
            raise Denied(reason)
        if gate.members:
            return await self._pass_on(call)
        call = replace(call, address=stream.address)
        async with self.recorder.noting_denial(call, stream.token):
            return await self._pass_on(authorize(call, stream.token))

    async def _pass_on(self, call: Call) -> bytes:
        if (cluster := self.feed.map.cluster) and call.cluster not in ("", cluster.id):
            raise Unavailable(_FOREIGN)
        return await self.admin(call)

    async def _ask_router(self, call: Call) -> bytes:
        cluster, source = self.feed.map.cluster, self.feed.source
        known = [router.peer_address for router in cluster.routers] if cluster else []
        if cluster:  # A router that has lost its metadata founds another cluster at its address.
            call = replace(call, cluster=cluster.id)
        routers = [source] if source else known
        return await commands.send(routers, self._credentials, Service.COMMAND, call)

    async def _send_map(self, gate: Gate, stream: Stream) -> None:
        token, feed = stream.token, self.feed
        shown = self.confinements.of(token).feed if token and token.tables else feed
        unsent = dict(shown.map.encoded)  # A slow follower gets only the latest of each record.

        def collect(changes: Mapping[str, bytes], records: list[Record]) -> None:
            unsent.update(changes)

        def is_live() -> bool:
            return feed.live and not self.closed

        def send() -> None:
            records = {key: unsent[key] for key in unsent if gate.members or is_for_clients(key)}
            unsent.clear()
            stream.send(
                MapUpdate(shown.map.revision, records, feed.clock_ms(), is_live(), shown.map.limit)
            )

        stream.stop_receiving()
        shown.listeners.append(collect)
        try:
            async with while_in_force(feed, token):
                while True:
                    send()
                    if not is_live():
                        return
                    sent_revision = feed.map.revision
                    await stream.drained()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(CLOCK_UPDATE_S):
                            while is_live() and feed.map.revision == sent_revision and not unsent:
                                await feed.changed()
        finally:
            shown.listeners.remove(collect)


class _Local:
    """The sender of requests that this node answers itself."""

    def __init__(self, serve: Callable[[Request, Respond], None]) -> None:
        self._serve = serve

    def send(self, request: Request, respond: Respond) -> None:
        self._serve(request, respond)

    def withdraw(self, request: Request) -> bool:
        return False
