"""The memory and the disk that a local cluster's processes take."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from shardkv_deploy.local import LocalCluster
from shardkv_proto.errors import Error

MEMORY_MB_MAX = 300
_SAMPLE_S = 0.05


def memory_mb(pid: int | None) -> float:
    """RssAnon, which leaves out mapped pages. It is 0 once the process has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if text := Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2]:
            return int(text.split()[0]) * 1024 / 1e6
    return 0.0


@contextmanager
def watching_memory(cluster: LocalCluster) -> Iterator[list[float]]:
    """Samples of each node's."""
    pids = list(map(cluster.pid, cluster.names("node")))
    samples: list[float] = []
    over = threading.Event()

    def watch() -> None:
        while not (samples and over.wait(_SAMPLE_S)):
            samples.extend(filter(None, map(memory_mb, pids)))
            if not samples:
                raise Error("the nodes have stopped")

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield samples
        finally:
            over.set()
        watching.result()


def data_mb(cluster: LocalCluster) -> float:
    """Of the node with the most."""
    homes = map(cluster.data_dir, cluster.names("node"))
    return max(sum(512 * f.stat().st_blocks for f in home.rglob("*.mdb")) for home in homes) / 1e6


def log_mb(cluster: LocalCluster) -> float:
    """Of the node with the most."""
    return max(log_bytes(cluster.data_dir(node) / "log") for node in cluster.names("node")) / 1e6


def log_bytes(folder: Path) -> int:
    total = 0
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # The node has just trimmed it away.
            total += file.stat().st_size
    return total
