"""Detached `shardkv` processes, and the ports that they listen on."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from msgspec import Struct

from shardkv_proto.errors import Error

HOST = "127.0.0.1"
POLL_SECONDS = 0.02
STOP_SECONDS = 30

# Below the range from which systems number outgoing connections, so that none of those can take
# the port of a process while it is down.
_PORTS = range(20_000, 32_000)

# Variables that would change what the launcher has chosen, or hand a daemon a client's secret.
_WITHHELD = {
    f"SHARDKV_{name}"
    for name in (
        "ADVERTISE",
        "DATA",
        "DYNAMODB",
        "DYNAMODB_ADVERTISE",
        "HTTP",
        "HTTP_ADVERTISE",
        "PEER_ADVERTISE",
        "PEER_LISTEN",
        "TLS",
        "TOKEN",
        "ZONE",
        "ZOOKEEPER",
    )
}


class ProcessId(Struct, frozen=True):
    """Names one process for good. A pid alone is handed out again."""

    pid: int
    started: float  # Seconds after boot, which setting the clock leaves alone.

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, round(psutil.Process(pid).create_time() - psutil.boot_time(), 2))

    def find(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # The main thread is a zombie before the others have let go of files and ports.
            ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            if not ended and ProcessId.of(self.pid) == self:
                return process
        return None

    def send(self, number: signal.Signals) -> None:
        if process := self.find():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def listens_on(self, port: int) -> bool:
        """Connecting to the port would not tell this process from another that holds it."""
        process = self.find()
        with suppress(psutil.Error):
            return process is not None and any(
                connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,)
                for connection in process.net_connections("tcp")
            )
        return False


def spawn(arguments: Sequence[str], log_path: Path) -> ProcessId:
    """Run `shardkv ARGUMENTS` in a session of its own, where Ctrl-C does not reach it."""
    with log_path.open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardkv_cli", *arguments],
            env={name: value for name, value in os.environ.items() if name not in _WITHHELD},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    identity = ProcessId.of(child.pid)
    threading.Thread(target=child.wait, daemon=True).start()  # Leaves no zombie.
    return identity


def end(identities: Sequence[ProcessId], number: signal.Signals) -> None:
    """Signal processes, and return once they are gone. One that lingers is killed."""
    for identity in identities:
        identity.send(number)
        identity.send(signal.SIGCONT)
    deadline = time.monotonic() + STOP_SECONDS
    for identity in identities:
        while identity.find():
            if time.monotonic() > deadline:
                identity.send(signal.SIGKILL)
            time.sleep(POLL_SECONDS)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


class PortClaims:
    """Hands out free TCP ports that no other instance on this machine hands out meanwhile.

    Holding the UDP port of the same number is the claim, and it ends with this process.
    """

    def __init__(self) -> None:
        self.reserved: set[int] = set()  # Never handed out.
        self._claims: list[socket.socket] = []

    def claim(self, *preferred: int) -> int:
        for port in (*preferred, *random.SystemRandom().sample(_PORTS, 200)):
            claim = socket.socket(type=socket.SOCK_DGRAM)
            with suppress(OSError):
                claim.bind((HOST, port))
                if port not in self.reserved and is_free(port):
                    self._claims.append(claim)
                    return port
            claim.close()
        raise Error(f"found no free port from {_PORTS.start} to {_PORTS.stop}")

    def release(self) -> None:
        while self._claims:
            self._claims.pop().close()
