"""The router process: its ports, and the order in which it starts and stops."""

import asyncio
import logging
import re
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import grpc
import msgspec
import uvloop
from msgspec.structs import replace

from shardkv_gateway.gateway import Gateway
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.ports import Ports, ServingOptions, is_loopback
from shardkv_gateway.timekeeping import keep_time
from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed
from shardkv_proto import __version__
from shardkv_proto.clock import Reading, SteadyClock
from shardkv_proto.control import Heartbeat
from shardkv_proto.errors import UNDECODABLE, InvalidRequest
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_proto.records import Router
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.peer_pb2 import Frame
from shardkv_proto.v1.peer_pb2_grpc import RouterPeerServicer, add_RouterPeerServicer_to_server
from shardkv_router.admin import Admin
from shardkv_router.controller import Settings
from shardkv_router.loop import CLOCK, ControllerLoop
from shardkv_router.metadata.store import MetadataStore
from shardkv_router.peers import Peers
from shardkv_router.seed import read_seed, record_seed

log = logging.getLogger(__name__)

_STOP_GRACE_S = 0.5


@dataclass(frozen=True, kw_only=True)
class RouterOptions(ServingOptions):
    zookeeper: str | None = None
    zookeeper_ca: Path | None = None
    zookeeper_credentials: Path | None = None
    data: Path | None = None
    default_replicas: int = 3
    settings: Settings = field(default_factory=Settings)


def run(options: RouterOptions) -> None:
    """Serve until SIGTERM or SIGINT."""
    if (options.zookeeper is None) == (options.data is None):
        raise InvalidRequest("a router needs either --zookeeper or --data, and not both")
    if not 1 <= options.default_replicas <= REPLICAS_MAX:
        raise InvalidRequest(f"the default number of replicas must be 1 to {REPLICAS_MAX}")
    check_zookeeper(options)
    uvloop.run(_serve(options, options.credentials()))


def check_zookeeper(options: RouterOptions) -> None:
    """Whoever can write there can add a token, and without TLS a password travels in the clear."""
    has_secrets = options.tls or options.zookeeper_credentials
    protected = options.zookeeper_ca and options.zookeeper_credentials
    if not options.zookeeper or not has_secrets or protected or options.insecure:
        return
    for address in options.zookeeper.partition("/")[0].split(","):
        if not is_loopback(re.sub(r":[0-9]+$", "", address.strip())):
            raise InvalidRequest(
                f"ZooKeeper at {address} is beyond loopback, and would be a way in: "
                "give both --zookeeper-ca and --zookeeper-credentials, or else --insecure"
            )


async def _serve(options: RouterOptions, credentials: Credentials) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async with AsyncExitStack() as running:
        seed = read_seed(options.tls) if options.tls else None
        feed, peers = MapFeed(), Peers(credentials)
        ports = Ports(options, credentials, feed)
        me = Router(address=ports.address, peer_address=ports.peer_address, version=__version__)
        control = ControllerLoop(
            open_store(options), feed, peers, me, options.default_replicas, options.settings
        )
        admin = Admin(feed, control, peers)
        relays = RequestMeter() if options.http else None
        gateway = Gateway(feed, credentials, admin=admin.from_client, relays=relays)
        ports.serve(gateway)
        add_RouterPeerServicer_to_server(_PeerService(control, admin), ports.peers.grpc)
        running.callback(asyncio.create_task(_keep_time(feed, me, credentials)).cancel)
        health = asyncio.create_task(ports.report_health())

        await ports.peers.start()
        running.push_async_callback(ports.peers.stop, None)
        await ports.clients.start()
        running.push_async_callback(ports.clients.stop, _STOP_GRACE_S)
        running.push_async_callback(gateway.close)
        running.callback(health.cancel)
        if relays:
            from shardkv_router.dashboard.site import dashboard

            site = dashboard(options, ports, feed, peers, admin, relays)
            control.me = replace(me, dashboard=await running.enter_async_context(site))
        if seed:
            running.callback(asyncio.create_task(record_seed(seed, feed, admin.submit)).cancel)
        log.info("router at %s, with metadata in %s", me.address, control.metadata)

        # The steward stops before the ports close, or it would take the nodes for dead.
        controlling = asyncio.create_task(control.run())
        signalled = asyncio.create_task(stopping.wait())
        await asyncio.wait([controlling, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        controlling.cancel()
        with suppress(asyncio.CancelledError):
            await controlling
    log.info("stopped")


async def _keep_time(feed: MapFeed, me: Router, credentials: Credentials) -> None:
    """The controller's own router is a member like any other, whose count outlasts its term."""
    steady = SteadyClock(CLOCK)

    def read() -> Reading:
        return steady.reading(feed.map.cluster.id if feed.map.cluster else "", me.address)

    await keep_time(feed, steady, read, credentials)


def open_store(options: RouterOptions) -> MetadataStore:
    if options.data is not None:
        from shardkv_router.metadata.local import LocalStore

        return LocalStore(options.data)
    from shardkv_router.metadata.zookeeper import ZooKeeperStore

    return ZooKeeperStore(
        options.zookeeper or "", options.zookeeper_ca, options.zookeeper_credentials
    )


class _PeerService(RouterPeerServicer):
    def __init__(self, control: ControllerLoop, admin: Admin) -> None:
        self._control = control
        self._admin = admin
        self._streams = count()

    async def Admin(self, request: pb.Command, context: Any) -> pb.Answer:
        return await self._admin.from_router(request)

    async def SyncClock(self, request: Frame, context: Any) -> Frame:
        try:
            reading = msgspec.msgpack.decode(request.body, type=Reading)
        except UNDECODABLE as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"bad reading: {error}")
        if not (term := self._control.term):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "not the controller")
        assert term
        return Frame(body=msgspec.msgpack.encode(term.core.sync_clock(reading, CLOCK.now())))

    async def Attach(self, frames: AsyncIterator[Frame], context: Any) -> None:  # type: ignore[override]
        term, stream, node = self._control.term, next(self._streams), None
        try:
            async for frame in frames:
                if term is None or term is not self._control.term:
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "not the controller")
                    return
                try:
                    beat = msgspec.msgpack.decode(frame.body, type=Heartbeat)
                except UNDECODABLE as error:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"bad heartbeat: {error}")
                if node not in (None, beat.node.id):
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "one node to a stream")
                node = beat.node.id
                if refusal := term.core.heartbeat(stream, beat):
                    final, later = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE
                    await context.abort(final if refusal.final else later, refusal.reason)
                self._control.wake()
        finally:
            if term and node:
                term.core.closed(node, stream, CLOCK.now())
                self._control.wake()
