"""A node's memory under bulk work, and what callers feel of a rebalance."""

import asyncio
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.growth import plans
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv_deploy.bench.data import ROW_BYTES, Dataset, row_of, rows_of
from shardkv_deploy.bench.driver import Driver, Latency, lasting, read_back
from shardkv_deploy.bench.workloads import WORKLOADS, WrongAnswer
from shardkv_deploy.local import LocalCluster
from shardkv_proto.errors import Error

MEMORY_MB_MAX = 300
P99_RISE_MAX = 2
_SAMPLE_S = 0.05
_FOREGROUND_CALLERS = 16


async def memory(scale: Scale) -> Findings:
    count = scale.of(2_000_000, least=4)
    async with ours.start() as store:
        table = await store.create_table(ordered=False)
        logs, began = [], time.monotonic()
        with watching_memory(store.cluster) as samples:
            for quarter in range(1, 5):
                done = count * quarter // 4
                await table.put_many(rows_of(range(count * (quarter - 1) // 4, done)))
                logs.append(Finding(f"largest log after {done:,} rows", _log_mb(store), "MB"))
        yield Finding(f"loading {count:,} rows", count / (time.monotonic() - began), "rows/s")
        yield Finding("a node's memory while loading", max(samples), "MB", MEMORY_MB_MAX)
        for finding in logs:
            yield finding
        seen = bytearray(count)
        with watching_memory(store.cluster) as samples:
            async for row in table.table.scan():
                number = int(row["key"].removeprefix("user"))
                if row != row_of(number) or seen[number]:
                    raise WrongAnswer(f"a scan, at {row['key']}")
                seen[number] = True
        if not all(seen):
            raise WrongAnswer("a scan of all rows")
        yield Finding("a node's memory while scanning them", max(samples), "MB", MEMORY_MB_MAX)


async def move(scale: Scale) -> Findings:
    count = scale.of(10**9 // ROW_BYTES)
    async with ours.start() as store:
        store.options["partitions"] = 1
        table = await store.create_table(ordered=False)
        await table.put_many(rows_of(range(count)))
        await asyncio.to_thread(store.cluster.add)
        plan = await plans.drain_leader(store.db)
        with watching_memory(store.cluster) as samples:
            seconds = (await plans.carry_out(store.db, plan)).seconds
        await read_back(table, count)
    title = f"moving a partition of {plan.forecast.moved_bytes / 1e6:,.0f} MB"
    yield Finding(title, seconds, "s")
    yield Finding("a node's memory while moving it", max(samples), "MB", MEMORY_MB_MAX)


async def rebalance(scale: Scale) -> Findings:
    """A fourth node is there throughout, and gets its share at the default rate."""
    workload = WORKLOADS["a"]
    async with ours.start() as store:
        driver = Driver(store, Dataset(scale.of(400_000)))
        steps = await driver.prepare("a")
        await asyncio.to_thread(store.cluster.add)
        await driver.call(workload, steps, _FOREGROUND_CALLERS, lasting(scale.seconds))

        async def at_rest() -> float:
            await driver.settle()
            going = lasting(scale.rounds * scale.seconds)
            return Latency.of(
                (await driver.call(workload, steps, _FOREGROUND_CALLERS, going))[1]
            ).p99

        before = await at_rest()
        plan = await plans.propose(store.db)
        moving = asyncio.create_task(plans.carry_out(store.db, plan))
        _, took = await driver.call(workload, steps, _FOREGROUND_CALLERS, lambda: not moving.done())
        run, during, after = await moving, Latency.of(took), await at_rest()
    yield Finding(f"rebalancing {run.mb:,.0f} MB", run.seconds, "s")
    for when, p99 in ("before", before), ("during", during.p99), ("after", after):
        yield Finding(f"YCSB A, {_FOREGROUND_CALLERS} callers: p99 {when} it", p99, "ms")
    yield Finding("the slowest call during it", during.max, "ms")
    yield Finding("p99 during it, over p99 before", during.p99 / before, "times", P99_RISE_MAX)


def _log_mb(store: ours.LocalShardkv) -> float:
    logs = (store.cluster.data_dir(node) / "log" for node in store.cluster.names("node"))
    return max(map(log_bytes, logs)) / 1e6


def log_bytes(folder: Path) -> int:
    total = 0
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # The node has just trimmed it away.
            total += file.stat().st_size
    return total


@contextmanager
def watching_memory(cluster: LocalCluster) -> Iterator[list[float]]:
    """Samples of each node's RssAnon in MB, which leaves out mapped pages."""
    pids = filter(None, map(cluster.pid, cluster.names("node")))  # A drained one has exited.
    files = [Path(f"/proc/{pid}/status") for pid in pids]
    samples: list[float] = []
    over = threading.Event()

    def watch() -> None:
        while not (samples and over.wait(_SAMPLE_S)):
            for file in files:
                with suppress(FileNotFoundError, ProcessLookupError):
                    if text := file.read_text().partition("RssAnon:")[2]:
                        samples.append(int(text.split()[0]) * 1024 / 1e6)
            if not samples:
                raise Error("the nodes have stopped")

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield samples
        finally:
            over.set()
        watching.result()
