"""The two ports of a router or a node: one for clients, and one for other members."""

import ipaddress
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from shardkv_gateway.budget import ROUTER_OVERHEAD_BYTES_MAX
from shardkv_gateway.gateway import Gateway
from shardkv_gateway.grpc.server import GrpcServer
from shardkv_gateway.listener import Port
from shardkv_gateway.tokens import Gate
from shardkv_net.addresses import WILDCARD_HOSTS, advertised, split_address
from shardkv_net.credentials import PLAIN, Credentials
from shardkv_net.feed import MapFeed
from shardkv_proto.errors import InvalidRequest

OPEN_FILES = 65_536


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    """How to serve."""

    listen: str
    advertise: str | None = None
    peer_listen: str | None = None  # By default a free port on the host of `listen`.
    peer_advertise: str | None = None  # By default on the host of `advertise`.
    http: str | None = None  # For metrics, and on a router the dashboard.
    http_advertise: str | None = None
    dynamodb: str | None = None  # Only a router serves it.
    dynamodb_advertise: str | None = None
    tls: Path | None = None  # A member's folder. It turns on TLS and tokens together.
    insecure: bool = False

    def credentials(self) -> Credentials:
        """Those of this member. Raises rather than let it serve a network with none."""
        if self.tls:
            return Credentials.of_member(self.tls)
        for address in filter(None, (self.listen, self.peer_listen, self.http, self.dynamodb)):
            if not self.insecure and not is_loopback(split_address(address)[0]):
                raise InvalidRequest(
                    f"{address} is beyond loopback, where anyone could read and change the data: "
                    "give --tls DIR (see `shardkv security init`), or else --insecure"
                )
        return PLAIN


class Ports:
    """Bound at once. Add services to `peers`, then start both and `report_health`."""

    def __init__(self, options: ServingOptions, credentials: Credentials, feed: MapFeed) -> None:
        _allow_many_connections()
        self._feed = feed
        self._secured = bool(credentials.identity)
        self.clients = Port(options.listen, credentials, Gate(feed, tokens=self._secured))
        self.address = advertised(self.clients.address, options.advertise)
        host = split_address(self.address)[0]
        self._grpc = GrpcServer(credentials, self.clients.gate, self.clients.budget, host)
        self.clients.grpc = self._grpc
        peer_listen = options.peer_listen or f"{split_address(options.listen)[0]}:0"
        self.peers = Port(peer_listen, credentials, Gate(feed, members=True))
        bound = self.peers.address
        # Unless it has a host of its own, the peer port is reached by the client port's.
        has_host = options.peer_listen and split_address(bound)[0] not in WILDCARD_HOSTS
        shared_host = None if has_host else host
        self.peer_address = advertised(bound, options.peer_advertise or shared_host)

    def serve(self, gateway: Gateway) -> None:
        if not gateway.node:
            self.clients.budget.overhead_bytes_max = ROUTER_OVERHEAD_BYTES_MAX
        gateway.add_to(self.clients, self.peer_address)
        gateway.add_to(self.peers, self.peer_address)
        self._grpc.serve_kv(gateway.connection, gateway.confinements, gateway.recorder)

    async def report_health(self) -> NoReturn:
        """Until cancelled, and from then on the answer is NOT_SERVING."""
        feed, reported = self._feed, None
        try:
            while True:
                # A node serves from the map that it has, with or without the routers.
                is_ready = bool(feed.map.cluster and (feed.map.tokens or not self._secured))
                if (now := (is_ready, is_ready and feed.live)) == reported:
                    await feed.changed()
                else:
                    await self._grpc.report(*now)
                    reported = now
        finally:
            await self._grpc.health.enter_graceful_shutdown()


def _allow_many_connections() -> None:
    """A soft limit of 1,024 open files is usual, and would last for some 250 clients."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it admits to.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_loopback(host: str) -> bool:
    """Whether every address of a host is."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)
