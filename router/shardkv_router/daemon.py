"""The router process: its ports, and the order in which it starts and stops."""

import asyncio
import logging
import re
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import uvloop
from msgspec.structs import replace

from shardkv_gateway.dynamodb.port.supervisor import DynamoDbPort
from shardkv_gateway.gateway import Gateway
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.ports import Ports, ServingOptions, is_loopback
from shardkv_gateway.streams import Stream, answer_call
from shardkv_gateway.timekeeping import keep_time
from shardkv_net.credentials import Credentials, read_aws_key
from shardkv_net.feed import MapFeed
from shardkv_proto import __version__
from shardkv_proto.cluster.clock import Reading, SteadyClock
from shardkv_proto.cluster.control import Heartbeat
from shardkv_proto.errors import Denied, InvalidRequest, Unavailable
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_proto.protocol import Service
from shardkv_proto.records import Router
from shardkv_router.admin import Admin
from shardkv_router.controller import Settings
from shardkv_router.loop import CLOCK, ControllerLoop
from shardkv_router.metadata.store import MetadataStore
from shardkv_router.peers import Peers
from shardkv_router.seed import read_seed, record_seed

log = logging.getLogger(__name__)

_STOP_GRACE_S = 0.5
_stream_ids = count()


@dataclass(frozen=True, kw_only=True)
class RouterOptions(ServingOptions):
    zookeeper: str | None = None
    zookeeper_ca: Path | None = None
    zookeeper_credentials: Path | None = None
    data: Path | None = None
    default_replicas: int = 3
    start_command: str = ""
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
        dynamodb = DynamoDbPort(options, ports) if options.dynamodb else None
        me = Router(
            address=ports.address,
            peer_address=ports.peer_address,
            version=__version__,
            dynamodb=dynamodb.url if dynamodb else "",
        )
        control = ControllerLoop(
            open_store(options), feed, peers, me, options.default_replicas, options.settings
        )
        admin = Admin(feed, control, peers, options.start_command)
        admin.aws_key = partial(read_aws_key, options.tls) if options.tls else None
        relays = RequestMeter() if options.http else None
        gateway = Gateway(feed, credentials, admin=admin.from_client, relays=relays)
        admin.dispatcher = gateway.connection.dispatcher
        ports.serve(gateway)
        ports.peers.add_stream(Service.CONTROLLER, partial(answer_call, admin.from_router))
        ports.peers.add_stream(Service.HEARTBEATS, partial(_take_heartbeats, control))
        ports.peers.add_stream(Service.CLOCK, partial(_take_readings, control))
        timekeeping = asyncio.create_task(_keep_time(feed, me, credentials))
        running.callback(timekeeping.cancel)
        health = asyncio.create_task(ports.report_health())

        await ports.peers.start()
        running.push_async_callback(ports.peers.stop, None)
        await ports.clients.start()
        running.push_async_callback(ports.clients.stop, _STOP_GRACE_S)
        running.push_async_callback(gateway.close)
        running.callback(health.cancel)
        if relays:
            from shardkv_router.dashboard.site import dashboard

            site = dashboard(options, ports, feed, peers, admin, gateway.recorder, relays, dynamodb)
            control.me = replace(me, dashboard=await running.enter_async_context(site))
        if dynamodb:
            await running.enter_async_context(dynamodb.serving())
        if seed:
            seeding = asyncio.create_task(record_seed(seed, feed, me.address, admin.submit))
            running.callback(seeding.cancel)
        log.info("router at %s, with metadata in %s", me.address, control.metadata)

        # The controller stops before the ports close, or it would take the nodes for dead.
        controlling = asyncio.create_task(control.run())
        signalled = asyncio.create_task(stopping.wait())
        await asyncio.wait(
            [controlling, timekeeping, signalled], return_when=asyncio.FIRST_COMPLETED
        )
        signalled.cancel()
        controlling.cancel()
        with suppress(asyncio.CancelledError):
            await controlling
        if timekeeping.done():
            timekeeping.result()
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


async def _take_readings(control: ControllerLoop, stream: Stream) -> None:
    while True:
        reading = await stream.receive(Reading)
        if not control.term:
            raise Unavailable("not the controller")
        stream.send(control.term.core.sync_clock(reading, CLOCK.now()))
        await stream.drained()


async def _take_heartbeats(control: ControllerLoop, stream: Stream) -> None:
    """The stream's end says that the node has gone. `Denied` tells it that it may never join."""
    term, id, node = control.term, next(_stream_ids), None
    try:
        while True:
            beat = await stream.receive(Heartbeat)
            if term is None or term is not control.term:
                raise Unavailable("not the controller")
            if node not in (None, beat.node.id):
                raise InvalidRequest("one node to a stream")
            node = beat.node.id
            if refusal := term.core.heartbeat(id, beat):
                raise (Denied if refusal.final else Unavailable)(refusal.reason)
            control.wake()
    finally:
        if term and node:
            term.core.closed(node, id, CLOCK.now())
            control.wake()
