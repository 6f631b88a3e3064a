"""A real ZooKeeper on loopback, for tests.

Its jars come from the folder named by SHARDKV_ZOOKEEPER_JARS, or from the system. Failing those,
Debian's packages are unpacked into the user's cache, which needs no root.
`python -m tests.zookeeper` does only that set-up.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from benchmarks.debian import cache_lock, run, unpack
from shardkv_proto.errors import Error, InvalidRequest

READY_WITHIN_S = 90.0

_SYSTEM_JARS = Path("/usr/share/java")
_JARS = (
    "zookeeper",
    "zookeeper-jute",
    "slf4j-api",
    "slf4j-simple",
    "metrics-core",
    "snappy-java",
    "commons-io",
    "commons-cli",
)
_JAR_PACKAGES = (
    "libzookeeper-java",
    "libslf4j-java",
    "libdropwizard-metrics-java",
    "libsnappy-java",
    "libsnappy-jni",
    "libcommons-cli-java",
    "libcommons-io-java",
)
_TLS_JARS = (
    *(
        f"netty-{part}"
        for part in ("buffer", "codec", "common", "handler", "resolver", "transport")
    ),
    "netty-transport-native-epoll",
    "netty-transport-native-unix-common",
    "jctools-core",
)
_TLS_JAR_PACKAGES = ("libnetty-java", "libjctools-java")
_JAVA_PACKAGE = "default-jre-headless"
_JAVA_OPTIONS = (
    "-Xmx256m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Dzookeeper.jmx.log4j.disable=true",
)
_SETTINGS = """\
tickTime=200
initLimit=50
syncLimit=15
maxSessionTimeout=60000
clientPortAddress=127.0.0.1
admin.enableServer=false
maxClientCnxns=0
4lw.commands.whitelist=srvr
"""
_TLS_SETTINGS = """\
secureClientPort={port}
secureClientPortAddress=127.0.0.1
serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory
ssl.keyStore.location={folder}/identity.pem
ssl.trustStore.location={folder}/ca.pem
ssl.clientAuth=none
"""


class ZooKeeper:
    """An ensemble that runs for the length of a `with` block. Members are numbered from 0."""

    def __init__(self, dir: Path | str, members: int = 1, *, tls: Path | None = None) -> None:
        """With `tls`, a folder of identity.pem and ca.pem, it also listens on `tls_hosts`."""
        if members not in (1, 3):
            raise InvalidRequest(f"a local ZooKeeper has 1 or 3 members, not {members}")
        self.dir = Path(dir).resolve()
        self.members = members
        self.hosts = self.tls_hosts = ""
        self._tls = tls and tls.resolve()
        self._ports: list[int] = []
        self._command: list[str] = []
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._frozen: set[int] = set()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._command = server_command(tls=bool(self._tls))
        with ExitStack() as cleanup:
            ports = [cleanup.enter_context(_reserved_port()) for _ in range(4 * self.members)]
            self._configure(ports)
            for member in range(self.members):
                cleanup.callback(self.kill, member)
                self._spawn(member)
            self.wait_ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self, member: int) -> None:
        """Start a killed member on its data. Waits until it serves, if there is a quorum."""
        if member not in self._processes:
            self._spawn(member)
        if len(self._processes.keys() - self._frozen) > self.members // 2:
            self.wait_ready()

    def kill(self, member: int) -> None:
        self._frozen.discard(member)
        if process := self._processes.pop(member, None):
            process.kill()
            process.wait()

    def freeze(self, member: int) -> None:
        """Returns once it has stopped: its threads serve on until one of them meets the signal."""
        if member not in self._frozen:
            self._processes[member].send_signal(signal.SIGSTOP)
            os.waitpid(self._processes[member].pid, os.WUNTRACED)
            self._frozen.add(member)

    def thaw(self, member: int) -> None:
        self._processes[member].send_signal(signal.SIGCONT)
        self._frozen.discard(member)

    def mode(self, member: int) -> str | None:
        """One of leader, follower and standalone, or None for a member that is not serving."""
        try:
            with socket.create_connection(("127.0.0.1", self._ports[member]), timeout=1) as peer:
                peer.sendall(b"srvr")
                with peer.makefile() as reply:
                    return next((x.split()[1] for x in reply if x.startswith("Mode:")), None)
        except OSError:
            return None

    def wait_ready(self) -> None:
        """Wait until every running member serves."""
        deadline = time.monotonic() + READY_WITHIN_S
        for member in sorted(self._processes.keys() - self._frozen):
            while self.mode(member) is None:
                if self._processes[member].poll() is not None or time.monotonic() > deadline:
                    log = self._home(member) / "log"
                    tail = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
                    raise Error(f"ZooKeeper did not start; {log} ends:\n{tail}")
                time.sleep(0.05)

    def _home(self, member: int) -> Path:
        return self.dir / f"member{member}"

    def _configure(self, ports: list[int]) -> None:
        self._ports, tls_ports = ports[::4], ports[3::4]
        self.tls_hosts = ",".join(f"127.0.0.1:{port}" for port in tls_ports if self._tls)
        self.hosts = ",".join(f"127.0.0.1:{port}" for port in self._ports)
        ensemble = "".join(
            f"server.{member + 1}=127.0.0.1:{ports[4 * member + 1]}:{ports[4 * member + 2]}\n"
            for member in range(self.members)
        )
        for member, port in enumerate(self._ports):
            home = self._home(member)
            (home / "data").mkdir(parents=True, exist_ok=True)
            (home / "data" / "myid").write_text(f"{member + 1}\n")
            tls = _TLS_SETTINGS.format(port=tls_ports[member], folder=self._tls)
            (home / "zoo.cfg").write_text(
                f"{_SETTINGS}dataDir=./data\nclientPort={port}\n"
                + (ensemble if self.members > 1 else "")
                + (tls if self._tls else "")
            )

    def _spawn(self, member: int) -> None:
        home = self._home(member)
        with (home / "log").open("ab") as log:
            self._processes[member] = subprocess.Popen(
                [*self._command, "./zoo.cfg"],
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )


@contextmanager
def _reserved_port() -> Iterator[int]:
    """A port that the system hands to nobody else, even while its member is killed.

    Linux lets the server listen beside a bound socket that does not. Other systems do not, so
    there the port is only known to be free.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def server_command(*, tls: bool = False) -> list[str]:
    """The command that runs a server, given its configuration. Fetches whatever is missing."""
    return [
        str(_java()),
        *_JAVA_OPTIONS,
        "-cp",
        os.pathsep.join(map(str, _jars(tls))),
        "org.apache.zookeeper.server.quorum.QuorumPeerMain",
    ]


def _jars(tls: bool) -> list[Path]:
    if folder := os.environ.get("SHARDKV_ZOOKEEPER_JARS"):
        if not any(Path(folder).glob("zookeeper*.jar")):
            raise Error(f"SHARDKV_ZOOKEEPER_JARS names {folder}, which has no zookeeper*.jar")
        return sorted(Path(folder).resolve().glob("*.jar"))
    for_tls = _debian_jars("netty", _TLS_JARS, _TLS_JAR_PACKAGES) if tls else []
    return _debian_jars("zookeeper", _JARS, _JAR_PACKAGES) + for_tls


def _debian_jars(title: str, names: Sequence[str], packages: Sequence[str]) -> list[Path]:
    jars = [_SYSTEM_JARS / f"{name}.jar" for name in names]
    if all(jar.exists() for jar in jars):
        return jars
    try:
        root = unpack(title, packages)
    except Error as error:
        raise Error(
            f"cannot get ZooKeeper ({error}): install libzookeeper-java, or set "
            "SHARDKV_ZOOKEEPER_JARS to the lib folder of a ZooKeeper release"
        ) from error
    return [root / jar.relative_to("/") for jar in jars]


def _java() -> Path:
    if java := shutil.which("java"):
        return Path(java)
    try:
        if os.geteuid() == 0:
            with cache_lock():
                if not shutil.which("java"):
                    run("apt-get", "update")
                    run("apt-get", "install", "-y", "--no-install-recommends", _JAVA_PACKAGE)
            return Path("/usr/bin/java")
        root = unpack("java", [_JAVA_PACKAGE], through_dependency="openjdk-")
        for unpacked in root.glob("usr/lib/jvm/*/bin/java"):
            run(str(unpacked), "-version")
            return unpacked
        raise Error("the package holds no java")
    except Error as error:
        raise Error(
            f"ZooKeeper needs Java, which could not be fetched ({error}): install Java 11 or "
            f"later, for example with `sudo apt-get install {_JAVA_PACKAGE}`"
        ) from error


if __name__ == "__main__":
    try:
        server_command(tls=True)
    except Error as failure:
        sys.exit(f"error: {failure}")
