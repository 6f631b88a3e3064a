"""A node's memory under bulk work, and what callers feel of a rebalance."""

import asyncio
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv_deploy.bench.data import ROW_BYTES, Dataset, row_of, rows_of
from shardkv_deploy.bench.driver import Driver, Latency, lasting, read_back
from shardkv_deploy.bench.workloads import WORKLOADS, WrongAnswer
from shardkv_deploy.local import LocalCluster
from shardkv_proto.admin import GetPlan, MakePlan, SteerPlan
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.errors import Error

MEMORY_MB_MAX = 300
P99_RISE_MAX = 2
_SAMPLE_S = 0.05
_PLAN_WITHIN_S = 900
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
        plan = await _propose(store, drain=(await store.leader(),))
        with watching_memory(store.cluster) as samples:
            seconds = await _carry_out(store, plan)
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
        plan = await _propose(store)
        moving = asyncio.create_task(_carry_out(store, plan))
        _, took = await driver.call(workload, steps, _FOREGROUND_CALLERS, lambda: not moving.done())
        seconds, during, after = await moving, Latency.of(took), await at_rest()
    yield Finding(f"rebalancing {plan.forecast.moved_bytes / 1e6:,.0f} MB", seconds, "s")
    for when, p99 in ("before", before), ("during", during.p99), ("after", after):
        yield Finding(f"YCSB A, {_FOREGROUND_CALLERS} callers: p99 {when} it", p99, "ms")
    yield Finding("the slowest call during it", during.max, "ms")
    yield Finding("p99 during it, over p99 before", during.p99 / before, "times", P99_RISE_MAX)


async def _propose(store: ours.LocalShardkv, drain: tuple[str, ...] = ()) -> PlanInfo:
    plan = await store.db.admin(MakePlan(secrets.token_hex(8), "the benchmark", drain))
    if not plan.moves:
        raise Error("the plan moves nothing, so there is nothing to measure")
    return plan


async def _carry_out(store: ours.LocalShardkv, plan: PlanInfo) -> float:
    began = time.monotonic()
    plan = await store.db.admin(SteerPlan(plan.id, "approve", "the benchmark"))
    while plan.state == "running" and time.monotonic() < began + _PLAN_WITHIN_S:
        await asyncio.sleep(0.25)
        plan = await store.db.admin(GetPlan(plan.id))
    if plan.state != "done":
        raise Error(f"the plan is {plan.state}: {plan.outcome or plan.progress.blocked}")
    return time.monotonic() - began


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
    files = [Path(f"/proc/{cluster.pid(name)}/status") for name in cluster.names("node")]
    samples: list[float] = []
    over = threading.Event()

    def watch() -> None:
        while not (samples and over.wait(_SAMPLE_S)):
            for file in files:
                if file.exists() and (text := file.read_text().partition("RssAnon:")[2]):
                    samples.append(int(text.split()[0]) * 1024 / 1e6)
                elif not samples:
                    raise Error("a node has stopped")

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield samples
        finally:
            over.set()
        watching.result()
