"""The record of a comparison, as it is kept in JSON."""

import os
import platform
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import psutil
from msgspec import Struct

from benchmarks.slow_sync import Held
from shardkv_deploy.bench.driver import Measurement

FAILOVER = "failover"


class Machine(Struct):
    date: str
    system: str
    processor: str
    cores: int
    memory_gb: float
    file_system: str
    python: str
    load_before: float

    @classmethod
    def here(cls) -> Self:
        scratch = Path(tempfile.gettempdir()).resolve()
        mounts = [m for m in psutil.disk_partitions(True) if scratch.is_relative_to(m.mountpoint)]
        cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
        return cls(
            datetime.now(UTC).date().isoformat(),
            f"{platform.system()} {platform.release()}",
            cpu.strip(" \t:") or platform.machine(),
            len(os.sched_getaffinity(0)),
            round(psutil.virtual_memory().total / 1e9, 1),
            max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype,
            platform.python_version(),
            round(os.getloadavg()[0], 2),
        )

    def __str__(self) -> str:
        return (
            f"{self.cores} cores ({self.processor}), {self.memory_gb:g} GB, {self.file_system}, "
            f"{self.system}, Python {self.python}; {self.date}, load {self.load_before} before"
        )


class Pass(Struct):
    """All the work, on fresh clusters with one kind of disk. Dictionaries are by store."""

    sync_delay_ms: float
    runs: dict[str, list[Measurement]] = {}
    pauses_s: dict[str, list[float]] = {}
    held: dict[str, Held] = {}


class Results(Struct):
    command: str
    machine: Machine
    rows: int
    versions: dict[str, str] = {}
    passes: list[Pass] = []
