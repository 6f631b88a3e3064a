"""The router process: its two ports, and the order in which it starts and stops."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import grpc
import msgspec
import uvloop

from shardkv.internal.feed import MapFeed
from shardkv.internal.gateway import Gateway
from shardkv.internal.transport import advertised, listen, new_server, split_address
from shardkv_proto import __version__
from shardkv_proto.control import Heartbeat
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_proto.records import Router
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.peer_pb2 import Frame
from shardkv_proto.v1.peer_pb2_grpc import RouterPeerServicer, add_RouterPeerServicer_to_server
from shardkv_router.admin import Admin
from shardkv_router.controller import Settings
from shardkv_router.metadata.store import Store
from shardkv_router.steward import Steward

log = logging.getLogger(__name__)

_STOP_GRACE_S = 0.5


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterOptions:
    listen: str
    advertise: str | None = None
    peer_listen: str | None = None  # By default a free port on the host of `listen`.
    peer_advertise: str | None = None  # By default on the host of `advertise`.
    zookeeper: str | None = None
    data: Path | None = None
    default_replicas: int = 3
    settings: Settings = field(default_factory=Settings)


def run(options: RouterOptions) -> None:
    """Serve until SIGTERM or SIGINT."""
    if (options.zookeeper is None) == (options.data is None):
        raise InvalidRequest("a router needs either --zookeeper or --data, and not both")
    if not 1 <= options.default_replicas <= REPLICAS_MAX:
        raise InvalidRequest(f"the default number of replicas must be 1 to {REPLICAS_MAX}")
    uvloop.run(_serve(options))


async def _serve(options: RouterOptions) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async with AsyncExitStack() as running:
        clients, peers = new_server(), new_server()
        me = _bind(options, clients, peers)
        feed = MapFeed()
        steward = Steward(
            _open_store(options), feed, me, options.default_replicas, options.settings
        )
        admin = Admin(feed, steward)
        gateway = Gateway(feed, admin=admin.from_client)
        gateway.add_to(clients)
        add_RouterPeerServicer_to_server(_PeerService(steward, admin), peers)

        await peers.start()
        running.push_async_callback(peers.stop, None)
        await clients.start()
        running.push_async_callback(clients.stop, _STOP_GRACE_S)
        running.push_async_callback(gateway.close)
        log.info("router at %s, with metadata in %s", me.address, steward.metadata)

        # The steward stops before the ports close, or it would take the nodes for dead.
        stewarding = asyncio.create_task(steward.run())
        signalled = asyncio.create_task(stopping.wait())
        await asyncio.wait([stewarding, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        stewarding.cancel()
        with suppress(asyncio.CancelledError):
            await stewarding
    log.info("stopped")


def _bind(options: RouterOptions, clients: grpc.aio.Server, peers: grpc.aio.Server) -> Router:
    address = advertised(listen(clients, options.listen), options.advertise)
    peer_bound = listen(peers, options.peer_listen or f"{split_address(options.listen)[0]}:0")
    peer_host = split_address(address)[0] if options.advertise else None
    peer_address = advertised(peer_bound, options.peer_advertise or peer_host)
    return Router(address=address, peer_address=peer_address, version=__version__)


def _open_store(options: RouterOptions) -> Store:
    if options.data is not None:
        from shardkv_router.metadata.local import LocalStore

        return LocalStore(options.data)
    from shardkv_router.metadata.zookeeper import ZooKeeperStore

    return ZooKeeperStore(options.zookeeper or "")


class _PeerService(RouterPeerServicer):
    def __init__(self, steward: Steward, admin: Admin) -> None:
        self._steward = steward
        self._admin = admin
        self._streams = count()

    async def Admin(self, request: pb.Command, context: Any) -> pb.Answer:
        return await self._admin.from_router(request)

    async def Attach(self, frames: AsyncIterator[Frame], context: Any) -> None:  # type: ignore[override]
        term, stream, node = self._steward.term, next(self._streams), None
        try:
            async for frame in frames:
                if term is None or term is not self._steward.term:
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "not the controller")
                    return
                try:
                    beat = msgspec.msgpack.decode(frame.body, type=Heartbeat)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"bad heartbeat: {error}")
                if node not in (None, beat.node.id):
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "one node to a stream")
                node = beat.node.id
                if refusal := term.core.heartbeat(stream, beat):
                    final, later = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE
                    await context.abort(final if refusal.final else later, refusal.reason)
                self._steward.wake()
        finally:
            if term and node:
                term.core.closed(node, stream, time.monotonic())
                self._steward.wake()
