"""What the peers share: their processes, and the encoding of rows that shardkv's client has too."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from benchmarks.command import Missing
from benchmarks.debian import unpack
from shardkv_deploy.bench.data import Row
from shardkv_deploy.processes import PortClaims
from shardkv_proto.errors import Error

T = TypeVar("T")

PATIENCE_S = 60
LOAD_BATCH_ROWS = 1_000
LOAD_BATCHES_AT_ONCE = 4

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder().decode


def program(name: str, cached_as: str, packages: Sequence[str], suite: str = "") -> Path:
    """From the PATH, or else from Debian's packages."""
    if found := shutil.which(name):
        return Path(found)
    try:
        return unpack(cached_as, packages, suite=suite) / "usr" / "bin" / name
    except Error as error:
        raise Missing(f"cannot get {name} ({error}): put it on the PATH") from error


class Servers:
    """Processes by name, each with a directory of its own."""

    def __init__(self, directory: Path) -> None:
        self.ports = PortClaims()
        self.environment = dict(os.environ)
        self.commands: dict[str, list[str]] = {}
        self.directory = directory
        self.account: dict[str, Any] = {}  # `user`, `group` and so on, if they are not ours.
        self.stop_signal = signal.SIGKILL
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def pids(self) -> list[int]:
        return [process.pid for process in self._running.values()]

    def start(self, name: str) -> None:
        home = self.directory / name
        home.mkdir(exist_ok=True)
        with (home / "log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                self.commands[name],
                cwd=home,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self.account,
            )

    def kill(self, name: str) -> None:
        if process := self._running.pop(name, None):
            process.send_signal(self.stop_signal)
            process.wait()

    async def until(
        self, attempt: Callable[[], Awaitable[T | None]], *passing: type[Exception]
    ) -> T:
        """Repeat an attempt until it returns something, through errors of the kinds given."""
        deadline, last = time.monotonic() + PATIENCE_S, "not ready"
        while time.monotonic() < deadline:
            try:
                if result := await attempt():
                    return result
            except passing as error:
                last = str(error)
            for name, process in list(self._running.items()):
                if process.poll() is not None and name in self._running:
                    log = (self.directory / name / "log").read_text(errors="replace")
                    raise Error(f"{name} stopped; its log ends:\n{log[-600:]}")
            await asyncio.sleep(0.01)
        raise Error(f"gave up on {', '.join(self.commands)} after {PATIENCE_S} s: {last}")


@contextmanager
def temporary_servers() -> Iterator[Servers]:
    with tempfile.TemporaryDirectory(prefix="shardkv-peer-", ignore_cleanup_errors=True) as path:
        servers = Servers(Path(path))
        try:
            yield servers
        finally:
            for name in servers.commands:
                servers.kill(name)
            servers.ports.release()


async def in_batches(rows: Iterable[Row], write: Callable[[list[Row]], Awaitable[object]]) -> None:
    remaining = iter(rows)

    async def writer() -> None:
        while batch := list(islice(remaining, LOAD_BATCH_ROWS)):
            await write(batch)

    await asyncio.gather(*(writer() for _ in range(LOAD_BATCHES_AT_ONCE)))
