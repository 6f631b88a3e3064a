"""A throwaway cluster whose every link, those to ZooKeeper included, can be cut."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import psutil
from kazoo.client import KazooClient
from kazoo.exceptions import KazooException
from kazoo.handlers.threading import KazooTimeoutError

import shardkv
from shardkv_deploy.chaos.network import Network
from shardkv_deploy.chaos.probes import read_map
from shardkv_deploy.local import Role
from shardkv_deploy.processes import HOST, PortClaims
from shardkv_deploy.testing import temporary_cluster
from shardkv_net.addresses import parse_addresses
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import Unavailable

ZOOKEEPER = "zookeeper"  # The network's name for all its members.
ZOOKEEPER_SECONDS = 15


class Testbed:
    """Has two routers on a fresh chroot of `zookeeper`, or else one with a metadata file."""

    __test__ = False  # Whatever pytest makes of the name.

    def __init__(self, stack: ExitStack, nodes: int, zookeeper: str | None) -> None:
        self.frozen: set[str] = set()
        self.slowed: list[str] = []  # Each victim so far.
        self.note: Callable[[str], None] = lambda text: None  # Adds to a run's timeline.
        self._fronts: dict[str, str] = {}  # Each process's advertised client address.
        self._peer_ports: dict[str, int] = {}
        self._ports = PortClaims()
        stack.callback(self._ports.release)
        chroot = stack.enter_context(_fresh_chroot(zookeeper)) if zookeeper else None
        self.network = stack.enter_context(Network(self._pids))
        self._relay = cache(self.network.relay)
        if zookeeper:
            members = parse_addresses(zookeeper.partition("/")[0])
            zookeeper = ",".join(self._relay(ZOOKEEPER, each) for each in members) + f"{chroot}"
        self.cluster = stack.enter_context(
            temporary_cluster(nodes, 2 if zookeeper else 1, zookeeper, arguments=self._arguments)
        )
        self._map = read_map(self.cluster.address_of("router1"))

    def connect(self, route: shardkv.Route = "direct", **options: Any) -> shardkv.Database:
        """A client on the far side of the relays. Route `any` enters at nodes."""
        entry = self._entry("node" if route == "any" else "router")
        return shardkv.connect(entry, route=route, token="", ca="", **options)

    def awake(self, role: Role | None = None) -> list[str]:
        """The processes that are running and not frozen."""
        running = self._pids()
        return [n for n in self.cluster.names(role) if n in running and n not in self.frozen]

    def primaries(self) -> list[str]:
        """The nodes that are awake, once for each partition that they lead."""
        map, awake = self.map(), self.awake("node")
        names = [map.nodes[partition.primary].name for partition in map.partitions.values()]
        return sorted(name for name in names if name in awake)

    def has_stopped(self, name: str) -> bool:
        """SIGSTOP takes a moment."""
        return psutil.Process(self._pids()[name]).status() == psutil.STATUS_STOPPED

    def map(self) -> ClusterMap:
        """The newest that any router has shown."""
        for name in self.awake("router"):
            with suppress(Unavailable):
                found = read_map(self.cluster.address_of(name))
                self._map = max(self._map, found, key=lambda map: map.revision)
        return self._map

    def controller(self) -> str | None:
        router = self.map().controller
        names = {address: name for name, address in self._fronts.items()}
        return names[router.address] if router else None

    def _pids(self) -> dict[str, int]:
        return {member.name: pid for member in self.cluster.state.members if (pid := member.pid)}

    def _entry(self, role: Role) -> str:
        return ",".join(front for name, front in self._fronts.items() if name.startswith(role))

    def _arguments(self, name: str, address: str) -> list[str]:
        if name not in self._peer_ports:
            self._peer_ports[name] = self._ports.claim()
        peer = f"{HOST}:{self._peer_ports[name]}"
        self._fronts[name] = self._relay(name, address)
        return [
            *("--advertise", self._fronts[name]),
            *("--peer-listen", peer, "--peer-advertise", self._relay(name, peer)),
            *(("--routers", self._entry("router")) if name.startswith("node") else ()),
        ]


@contextmanager
def open_testbed(nodes: int = 3, zookeeper: str | None = None) -> Iterator[Testbed]:
    with ExitStack() as stack:
        yield Testbed(stack, nodes, zookeeper)


@contextmanager
def _fresh_chroot(zookeeper: str) -> Iterator[str]:
    """A path of our own, below any that `zookeeper` names, and deleted afterwards."""
    hosts, _, parent = zookeeper.partition("/")
    parse_addresses(hosts)
    path = str(PurePosixPath("/", parent, f"shardkv-chaos-{secrets.token_hex(6)}"))
    with _session(hosts) as client:
        client.create(path, makepath=True)
    try:
        yield path
    finally:
        with _session(hosts) as client:
            client.delete(path, recursive=True)


@contextmanager
def _session(hosts: str) -> Iterator[KazooClient]:
    client = KazooClient(hosts)
    try:
        client.start(ZOOKEEPER_SECONDS)
        yield client
    except (KazooTimeoutError, KazooException) as error:
        raise Unavailable(f"cannot use ZooKeeper at {hosts}: {error!r}") from None
    finally:
        client.stop()
        client.close()
