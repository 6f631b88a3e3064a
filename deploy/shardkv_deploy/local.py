"""A cluster of real processes on this machine, kept in one directory.

`cluster.json` there holds the options and the processes, so that any later program can take over.
Each process has a data directory and a log file of its name: router1, node1, node2 and so on.
A secured cluster keeps its authority and its admin token in `secrets`.
"""

from __future__ import annotations

import fcntl
import os
import shlex
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

import shardkv
from shardkv_deploy.processes import HOST, POLL_SECONDS, PortClaims, ProcessId, end, is_free, spawn
from shardkv_net.credentials import AWS_KEY_FILE
from shardkv_proto.admin import ClusterStatus
from shardkv_proto.cluster.control import RETIRED
from shardkv_proto.errors import Error, InvalidRequest, NotFound, Unavailable, UnknownFormat

FORMAT = 2  # It only adds fields to format 1, whose launcher would drop the pinned ports.
DEFAULT_PORT = 7400
DEFAULT_HTTP_PORT = 7480
DEFAULT_NODES = 3
DEFAULT_REPLICAS = 3
READY_SECONDS = 60
FOUNDING_SECONDS = 20  # Shorter, since a mistyped --zookeeper shows only as silence.
_LET_GO_SECONDS = 2
_PORT_MAX = 65_535
_LAST_LINES_BYTES = 64 << 10

Role = Literal["router", "node"]
# Besides the routers' own. Each has an option of `shardkv up`, such as --http-port.
PortKind = Literal["node", "peer", "http", "dynamodb"]

# Given a process's name and address at each start, returns more arguments for it. Where one
# repeats an option of the launcher's, it wins.
Arguments = Callable[[str, str], Sequence[str]]


class Member(Struct):
    name: str
    role: Role
    port: int
    zone: str = ""
    identity: ProcessId | None = None  # Of its latest run.
    log_start: int = 0  # Where that run begins in the log.
    http_port: int = 0  # Of a router's dashboard.
    dynamodb_port: int = 0  # Of a router.

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def pid(self) -> int | None:
        return self.identity.pid if self.identity and self.identity.find() else None


class State(Struct):
    format: int
    zookeeper: str | None
    default_replicas: int
    members: list[Member]
    secure: bool = False
    dashboards: bool = False
    dynamodb_port: int = 0  # Routers take this one upward if they can, and otherwise free ones.
    pinned: dict[PortKind, int] = {}  # The first port of each kind that the user has chosen.

    def having(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def named(self, name: str) -> Member:
        members = {member.name: member for member in self.members}
        if name not in members:
            raise NotFound(f"there is no process {name!r}; there are {', '.join(members)}")
        return members[name]

    def append(self, role: Role, port: int, zone: str = "") -> Member:
        self.members.append(Member(f"{role}{len(self.having(role)) + 1}", role, port, zone))
        return self.members[-1]

    def pins_of(self, member: Member) -> dict[PortKind, int]:
        """Peer ports go in the order in which members were made, which later ones never change."""
        number = self.having(member.role).index(member)
        offsets: dict[PortKind, int] = {"peer": self.members.index(member)}
        if member.role == "node":
            offsets["node"] = number
        else:
            offsets["http"] = offsets["dynamodb"] = number
        return {
            kind: first + offsets[kind] for kind, first in self.pinned.items() if kind in offsets
        }

    def chosen_ports(self) -> Iterator[tuple[int, Member, str]]:
        """Those that never give way to others, each with its member and the option that sets it."""
        for member in self.members:
            if member.role == "router":
                yield member.port, member, "--port"
            for kind, port in self.pins_of(member).items():
                yield port, member, f"--{kind}-port"

    @property
    def address(self) -> str:
        return ",".join(router.address for router in self.having("router"))

    @property
    def dashboard(self) -> str | None:
        """The first router's. A member's certificate always names localhost."""
        origin = "https://localhost" if self.secure else f"http://{HOST}"
        return next((f"{origin}:{m.http_port}" for m in self.members if m.http_port), None)

    @property
    def dynamodb(self) -> str:
        """The first router's."""
        port = self.having("router")[0].dynamodb_port
        return f"{'https' if self.secure else 'http'}://{HOST}:{port}" if port else ""


class LocalCluster:
    """Signals only the processes that were started from its directory."""

    def __init__(self, directory: Path | str, *, arguments: Arguments | None = None) -> None:
        self.directory = Path(directory).absolute()
        self.secrets = self.directory / "secrets"
        self.arguments = arguments
        self.ports = PortClaims()
        self._state_path = self.directory / "cluster.json"

    @property
    def exists(self) -> bool:
        return self._state_path.exists()

    @property
    def state(self) -> State:
        if not self.exists:
            raise NotFound(
                f"there is no local cluster in {self.directory}; "
                "start one with `shardkv up`, or name its directory with --dir"
            )
        try:
            fields = msgspec.json.decode(self._state_path.read_bytes(), type=dict[str, Any])
            if fields.get("format") not in range(1, FORMAT + 1):
                raise UnknownFormat(str(self._state_path), fields.get("format"), FORMAT)
            return msgspec.convert(fields | {"format": FORMAT}, State)
        except msgspec.DecodeError as error:
            raise Error(f"{self._state_path} is damaged: {error}") from None

    @property
    def address(self) -> str:
        """Of every router, separated by commas."""
        return self.state.address

    @property
    def dynamodb(self) -> str:
        """The URL of the first router's DynamoDB API."""
        return self.state.dynamodb

    def warm_dynamodb(self) -> None:
        """A router starts that API at its first connection, which need not be a user's."""
        for router in self.state.having("router"):
            if router.dynamodb_port and router.pid:
                with suppress(OSError):
                    socket.create_connection((HOST, router.dynamodb_port), timeout=1).close()

    def names(self, role: Role | None = None) -> list[str]:
        return [member.name for member in self.state.members if role in (None, member.role)]

    def address_of(self, name: str) -> str:
        return self.state.named(name).address

    def pid(self, name: str) -> int | None:
        """None unless the process is running."""
        return self.state.named(name).pid

    def is_retired(self, name: str) -> bool:
        """Whether a node's latest run ended because it has left the cluster for good."""
        return self._is_retired(self.state.named(name))

    def data_dir(self, name: str) -> Path:
        return self.directory / name

    def log_path(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def connect(self, **options: Any) -> shardkv.Database:
        """As the admin, if the cluster is secured and no other `token` is given."""
        return self._connect(self.state, **options)

    def up(
        self,
        *,
        port: int | None = None,
        nodes: int | None = None,
        routers: int | None = None,
        zookeeper: str | None = None,
        zones: Sequence[str] = (),
        secure: bool = False,
        dashboards: bool = False,
        dynamodb_port: int = 0,
        pinned: Mapping[PortKind, int] | None = None,
    ) -> ClusterStatus:
        """Start whatever is not running, and return once the cluster is healthy.

        Options left out stay as they were. Routers take `port` upward, or free ports if it is 0.
        `pinned` has the first port of other kinds, where 0 lets them be free ones again. New nodes
        take `zones` in turn.
        """
        replicas = min(nodes or DEFAULT_NODES, DEFAULT_REPLICAS)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._editing(State(FORMAT, zookeeper, replicas, [], secure)) as state:
            if secure and not state.secure:
                raise InvalidRequest(
                    f"the cluster in {self.directory} was made without --secure; use another --dir"
                )
            self._check_options(state, nodes, routers, zookeeper)
            state.dashboards |= dashboards
            state.dynamodb_port = dynamodb_port or state.dynamodb_port
            self._place_routers(state, routers or len(state.having("router")) or 1, port)
            self._pin(state, pinned or {})
            present = len(state.having("node"))
            for number in range(present, nodes or present or DEFAULT_NODES):
                state.append(
                    "node", self.ports.claim(), zones[number % len(zones)] if zones else ""
                )
            self._launch(state, [member for member in state.members if not member.pid])
        return self.wait_healthy()

    def down(self, *, kill: bool = False) -> list[str]:
        """Stop every process and keep the data. Returns the names of those that were running."""
        with self._editing() as state:
            running = [member for member in state.members if member.pid]
            _end(running, signal.SIGKILL if kill else signal.SIGTERM)
        return [member.name for member in running]

    def add(self, zone: str = "") -> str:
        """Start one more node, and return its name once it has joined."""
        with self._editing() as state:
            if not any(router.pid for router in state.having("router")):
                raise Unavailable("no router is running; start the cluster with `shardkv up`")
            member = state.append("node", self.ports.claim(), zone)
            self._launch(state, [member])
        self._wait_for_status(state, partial(_absent, members=[member]), [member])
        return member.name

    def start(self, *names: str) -> None:
        """Start processes that are not running, and return once they listen."""
        with self._editing() as state:
            self._launch(state, [member for member in map(state.named, names) if not member.pid])

    def stop(self, *names: str) -> None:
        """Send SIGTERM, and return once the processes have ended."""
        _end(list(map(self.state.named, names)), signal.SIGTERM)

    def kill(self, *names: str) -> None:
        """Send SIGKILL to all at once, and return once they have ended."""
        _end(list(map(self.state.named, names)), signal.SIGKILL)

    def freeze(self, name: str) -> None:
        if identity := self.state.named(name).identity:
            identity.send(signal.SIGSTOP)

    def thaw(self, name: str) -> None:
        if identity := self.state.named(name).identity:
            identity.send(signal.SIGCONT)

    def wait_healthy(self, timeout: float = READY_SECONDS) -> ClusterStatus:
        """Wait until every running process has joined and every partition has all its copies."""
        state = self.state
        running = [member for member in state.members if member.pid]

        def lacking(status: ClusterStatus) -> str:
            is_well = status.healthy and not status.handovers
            return _absent(status, running) if is_well else status.verdict

        return self._wait_for_status(state, lacking, running, timeout)

    @contextmanager
    def _editing(self, new: State | None = None) -> Iterator[State]:
        """Keep other launchers out. `new` stands in for a cluster that has yet to be made."""
        if new is None:
            new = self.state
        with (self.directory / "cluster.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield self.state if self.exists else new

    def _connect(self, state: State, **options: Any) -> shardkv.Database:
        # Whatever the environment says is of another cluster.
        access: dict[str, Any] = {"token": "", "ca": ""}
        if state.secure:
            token = (self.secrets / "admin.token").read_text()
            access = {"token": token, "ca": str(self.secrets / "ca.pem")}
        return shardkv.connect(state.address, **access | options)

    def _certify(self, member: Member) -> Path:
        """A member's --tls folder, made at its first start."""
        from shardkv_deploy import authority

        folder = authority.member_folder(self.secrets, member.name)
        if not (folder / AWS_KEY_FILE).exists():  # The last that is written.
            make = authority.issue if self.secrets.exists() else authority.create
            make(self.secrets, [member.name])
        return folder

    def _save(self, state: State) -> None:
        draft = self._state_path.with_suffix(".new")
        with draft.open("wb", buffering=0) as file:
            file.write(msgspec.json.format(msgspec.json.encode(state)))
            os.fsync(file.fileno())
        draft.replace(self._state_path)

    def _check_options(
        self, state: State, nodes: int | None, routers: int | None, zookeeper: str | None
    ) -> None:
        ours, advice = f"the cluster in {self.directory}", "or use another --dir"
        if zookeeper not in (None, state.zookeeper):
            store = f"ZooKeeper at {state.zookeeper}" if state.zookeeper else "a local file"
            raise InvalidRequest(
                f"{ours} keeps its metadata in {store}; leave out --zookeeper, {advice}"
            )
        if routers and routers > 1 and not state.zookeeper:
            raise InvalidRequest(
                "several routers need ZooKeeper: make the cluster with --zookeeper"
            )
        wanted: dict[Role, int | None] = {"node": nodes, "router": routers}
        for role, count in wanted.items():
            if count is not None and count < (present := len(state.having(role))):
                raise InvalidRequest(
                    f"{ours} has {present} {role}s, not {count}; leave out --{role}s, {advice}"
                )

    def _place_routers(self, state: State, count: int, port: int | None) -> None:
        routers = state.having("router")
        if port is None:
            port = routers[0].port if routers else DEFAULT_PORT
        elif routers and port not in (0, routers[0].port):
            self._require_down(state)
            for offset, router in enumerate(routers):
                router.port = port + offset
        for offset in range(len(routers), count):
            state.append("router", port + offset if port else self.ports.claim())

    def _pin(self, state: State, pinned: Mapping[PortKind, int]) -> None:
        wanted = {kind: port for kind, port in {**state.pinned, **pinned}.items() if port}
        if wanted != state.pinned:
            self._require_down(state)
            state.pinned = wanted

    def _require_down(self, state: State) -> None:
        if any(member.pid for member in state.members):
            raise InvalidRequest(
                f"the cluster in {self.directory} is running at {state.address}; "
                "stop it with `shardkv down` to change its ports, or use another --dir"
            )

    def _check_ports(self, state: State, starting: list[Member]) -> None:
        """Before anything starts or is saved, so that the old ports stay on record."""
        owners: dict[int, str] = {}
        for port, member, option in state.chosen_ports():
            owner = f"{member.name} ({option})"
            if port in owners:
                raise InvalidRequest(
                    f"{owners[port]} and {owner} would both take port {port}: "
                    "each option counts upward, so set them further apart"
                )
            if port > _PORT_MAX:
                raise InvalidRequest(f"{owner} would need port {port}, and the last is {_PORT_MAX}")
            owners[port] = owner
        self.ports.reserved = set(owners)
        for port, member, option in state.chosen_ports():
            frees = _is_let_go if option == "--dynamodb-port" and member.identity else is_free
            if member in starting and not frees(port):
                raise Error(
                    f"port {port}, which {member.name} needs, is in use or not permitted: stop the "
                    f"program that has it, or choose another with `shardkv up {option} PORT`"
                )

    def _command(self, state: State, member: Member) -> list[str]:
        data = ["--data", str(self.data_dir(member.name))]
        if member.role == "router":
            store = ["--zookeeper", state.zookeeper] if state.zookeeper else data
            options = [*store, "--default-replicas", str(state.default_replicas)]
            options += ["--http", f"{HOST}:{member.http_port}"] if member.http_port else []
            start = f"shardkv local start {{node}} --dir {shlex.quote(str(self.directory))}"
            options += ["--start-command", start]
            options += ["--dynamodb", f"{HOST}:{member.dynamodb_port}"]
        else:
            options = [*data, "--name", member.name, "--routers", state.address]
            options += ["--zone", member.zone] if member.zone else []
        if peer_port := state.pins_of(member).get("peer"):
            options += ["--peer-listen", f"{HOST}:{peer_port}"]
        options += ["--tls", str(self._certify(member))] if state.secure else []
        extra = self.arguments(member.name, member.address) if self.arguments else ()
        return [member.role, "--listen", member.address, *options, *extra]

    def _launch(self, state: State, members: list[Member]) -> None:
        """Start all of these, or none."""
        self._check_ports(state, members)
        founding = not any(member.identity for member in state.members)
        routers = [member for member in members if member.role == "router"]
        nodes = [member for member in members if member.role == "node"]
        try:
            if founding:
                self._spawn(state, routers)
                status = self._wait_for_status(
                    state, partial(_absent, members=routers), routers, FOUNDING_SECONDS
                )
                if status.nodes and not any(self.data_dir(node.name).exists() for node in nodes):
                    # Our empty nodes would pass for its own of those names, after a disk loss.
                    raise InvalidRequest(
                        f"{status.metadata} already holds a cluster whose data is not in "
                        f"{self.directory}; name its directory with --dir, or use another chroot"
                    )
                founding, routers = False, []
            self._spawn(state, routers + nodes)
        except BaseException:
            _end(members, signal.SIGTERM)
            if founding:  # No node has data yet, so the next try may have other options.
                self._state_path.unlink(missing_ok=True)
            raise

    def _spawn(self, state: State, members: list[Member]) -> None:
        for member in members:
            pins = state.pins_of(member)
            if member.role == "node":
                member.port = pins.get("node") or self._spare_port(member.port)
            else:
                member.dynamodb_port = pins.get("dynamodb") or self._dynamodb_port(state, member)
                if state.dashboards or member.http_port or "http" in pins:
                    member.http_port = pins.get("http") or self._http_port(member)
            log = self.log_path(member.name)
            member.log_start = log.stat().st_size if log.exists() else 0
            member.identity = spawn(self._command(state, member), log)
            self._save(state)
        deadline = time.monotonic() + READY_SECONDS
        for member in list(members):
            while not (member.identity and member.identity.listens_on(member.port)):
                self._check_running(members)
                if member not in members:
                    break
                if time.monotonic() > deadline:
                    raise Unavailable(f"{member.name} is not listening: {self._last_words(member)}")
                time.sleep(POLL_SECONDS)

    def _http_port(self, router: Member) -> int:
        """The one that it had, or the usual one beside a usual port, if that is free."""
        usual = range(DEFAULT_HTTP_PORT, DEFAULT_HTTP_PORT + 10)
        beside = router.port - DEFAULT_PORT + DEFAULT_HTTP_PORT
        return self._spare_port(router.http_port or (beside if beside in usual else 0))

    def _spare_port(self, wanted: int) -> int:
        """For a port that nobody chose, and of which the map tells everyone."""
        is_spare = wanted and wanted not in self.ports.reserved and is_free(wanted)
        return wanted if is_spare else self.ports.claim()

    def _dynamodb_port(self, state: State, router: Member) -> int:
        """The one that it had, or else the usual one, if that is free."""
        had = router.dynamodb_port
        if had and had not in self.ports.reserved and _is_let_go(had):
            return had
        if not state.dynamodb_port:
            return self.ports.claim()
        return self.ports.claim(state.dynamodb_port + state.having("router").index(router))

    def _wait_for_status(
        self,
        state: State,
        lacking: Callable[[ClusterStatus], str],
        running: list[Member],
        timeout: float = READY_SECONDS,
    ) -> ClusterStatus:
        deadline = time.monotonic() + timeout
        with self._connect(state, timeout=2) as db:
            while True:
                self._check_running(running)
                try:
                    status = db.status()
                    if not (reason := lacking(status)):
                        return status
                except Unavailable as error:
                    reason = str(error)
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"the cluster is not ready after {timeout:g} s: {reason} "
                        f"(its logs are in {self.directory})"
                    )
                time.sleep(2 * POLL_SECONDS)

    def _check_running(self, members: list[Member]) -> None:
        """A retired node stops by itself, and is taken off the list."""
        for member in [member for member in members if not member.pid]:
            if not self._is_retired(member):
                raise Error(f"{member.name} stopped: {self._last_words(member)}")
            members.remove(member)

    def _is_retired(self, member: Member) -> bool:
        return not member.pid and any(line.endswith(RETIRED) for line in self._last_lines(member))

    def _last_lines(self, member: Member) -> list[str]:
        """Of its latest run."""
        with suppress(FileNotFoundError), self.log_path(member.name).open("rb") as log:
            log.seek(max(member.log_start, log.seek(0, os.SEEK_END) - _LAST_LINES_BYTES))
            return log.read().decode(errors="replace").splitlines()
        return []

    def _last_words(self, member: Member) -> str:
        path, lines = self.log_path(member.name), self._last_lines(member)
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return errors[-1] if errors else f"{lines[-1] if lines else 'it said nothing'} (see {path})"


def _is_let_go(port: int) -> bool:
    """The process that serves the DynamoDB API ends a moment after a router that was killed."""
    deadline = time.monotonic() + _LET_GO_SECONDS
    while not (is_vacant := is_free(port)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return is_vacant


def _end(members: list[Member], number: signal.Signals) -> None:
    """Routers stop first: with no one to hand its partitions over to, a node exits at once."""
    turns = [("router",), ("node",)] if number == signal.SIGTERM else [("router", "node")]
    for roles in turns:
        end([m.identity for m in members if m.identity and m.role in roles], number)


def _absent(status: ClusterStatus, members: list[Member]) -> str:
    """What keeps these processes from counting as part of the cluster, if anything does."""
    if not any(router.controller for router in status.routers):
        return status.verdict
    if len(status.routers) < sum(member.role == "router" for member in members):
        return "a router has not joined"
    joined = {node.name for node in status.nodes if node.state == "up"}
    absent = [m.name for m in members if m.role == "node" and m.name not in joined]
    return f"still waiting for {', '.join(absent)}" if absent else ""
