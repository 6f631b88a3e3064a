"""The client address of a router or a node: any of them is a way into the whole cluster."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import cast

import grpc

from shardkv.internal import commands
from shardkv.internal.connection import Connection
from shardkv.internal.feed import MapFeed
from shardkv.internal.link import NodeLinks, Respond, Sender
from shardkv.internal.serving.kv import KvService
from shardkv.internal.serving.session import Session
from shardkv_proto.errors import Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.records import Record, StorageId
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.cluster_pb2_grpc import ClusterServicer, add_ClusterServicer_to_server
from shardkv_proto.v1.kv_pb2_grpc import KvServicer, add_KvServicer_to_server

KV_TIMEOUT_SECONDS = 10.0


class Gateway:
    """Serves the Cluster and Kv services.

    A router passes `admin`, which answers commands. A node passes its storage id and `serve`, which
    calls `respond` exactly once, at once or later. Requests for other nodes are relayed.
    """

    def __init__(
        self,
        feed: MapFeed,
        *,
        admin: Callable[[pb.Command], Awaitable[pb.Answer]] | None = None,
        node: StorageId = "",
        serve: Callable[[pb.Request, Respond], None] | None = None,
    ) -> None:
        self._feed = feed
        self._admin = admin or self._ask_router
        self._node = node
        self._local = _Local(serve) if serve else None
        self._links = NodeLinks(feed)
        self._sessions: set[Session] = set()
        self._closed = False
        self._connection = Connection(feed, self._sender_for, self._admin, KV_TIMEOUT_SECONDS)

    def add_to(self, server: grpc.aio.Server) -> None:
        add_ClusterServicer_to_server(cast(ClusterServicer, self), server)
        add_KvServicer_to_server(cast(KvServicer, KvService(self._connection)), server)

    async def close(self) -> None:
        """End every stream, once the requests already taken from it have been answered."""
        if self._closed:
            return
        self._closed = True
        await self._connection.close(Unavailable("the server is stopping"))
        for session in self._sessions:
            session.stop_reading()
        await self._links.close()

    async def WatchMap(
        self,
        request: pb.WatchMapRequest,
        context: "grpc.aio.ServicerContext[pb.WatchMapRequest, pb.MapUpdate]",
    ) -> None:
        feed = self._feed
        unsent: dict[str, bytes] = {}  # A slow watcher gets only the latest of each record.

        def collect(changes: Mapping[str, bytes], records: list[Record]) -> None:
            unsent.update(changes)

        feed.listeners.append(collect)
        try:
            await context.write(self._update(feed.map.encoded, whole=True))
            sent_revision = None  # A second message, even an empty one, shows that we are live.
            while feed.live and not self._closed:
                if sent_revision == feed.map.revision and not unsent:
                    await feed.changed()
                    continue
                update, sent_revision = self._update(unsent, whole=False), feed.map.revision
                unsent.clear()
                await context.write(update)
        except grpc.aio.InternalError:
            pass  # The watcher has gone.
        finally:
            feed.listeners.remove(collect)

    async def Session(
        self,
        requests: AsyncIterator[pb.Requests],
        context: "grpc.aio.ServicerContext[pb.Requests, pb.Replies]",
    ) -> None:
        if self._closed:
            return
        session = Session(context, self._handle)
        self._sessions.add(session)
        try:
            await session.run(self._node)
        finally:
            self._sessions.remove(session)

    async def Admin(
        self, command: pb.Command, context: "grpc.aio.ServicerContext[pb.Command, pb.Answer]"
    ) -> pb.Answer:
        return await self._admin(command)

    def _update(self, records: Mapping[str, bytes], *, whole: bool) -> pb.MapUpdate:
        return pb.MapUpdate(
            revision=self._feed.map.revision,
            whole=whole,
            records=records,
            clock_ms=time.time_ns() // 1_000_000,
            from_router=not self._node,
        )

    def _handle(self, request: pb.Request, respond: Respond) -> None:
        node = request.node
        if not node:
            respond(pb.Reply(status=Status.INVALID, message="the request names no node"))
        elif node == self._node or node in self._feed.map.nodes:
            self._sender_for(node).send(request, respond)
        else:
            respond(pb.Reply(status=Status.RETRY, message="the request names an unknown node"))

    def _sender_for(self, node: StorageId) -> Sender:
        # A link checks whom it reaches, so a relayed request is never relayed again.
        return self._local if self._local and node == self._node else self._links.to(node)

    async def _ask_router(self, command: pb.Command) -> pb.Answer:
        cluster, source = self._feed.map.cluster, self._feed.source
        known = [router.address for router in cluster.routers] if cluster else []
        return await commands.send([source] if source else known, command)


class _Local:
    """The sender of requests that this node answers itself."""

    def __init__(self, serve: Callable[[pb.Request, Respond], None]) -> None:
        self._serve = serve

    def send(self, request: pb.Request, respond: Respond) -> None:
        self._serve(request, respond)

    def withdraw(self, request: pb.Request) -> bool:
        return False
