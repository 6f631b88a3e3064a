"""The cost of an operation, and of standing idle, in clusters of different sizes."""

import asyncio
import re
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from statistics import median

from benchmarks.command import require
from benchmarks.debian import run
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv_deploy.bench.data import Dataset
from shardkv_deploy.bench.driver import Driver, Measurement, cpu_seconds, lasting
from shardkv_deploy.bench.workloads import WORKLOADS

TENFOLD_COST_MAX = 1.5
NODES_COST_MAX = 1.3
IDLE_PERCENT_MAX = 3


async def rows(scale: Scale) -> Findings:
    count = scale.of(50_000)
    async for finding in _tenfold(scale, "rows", {n: (n, None) for n in (count, 10 * count)}):
        yield finding


async def partitions(scale: Scale) -> Findings:
    sizes: dict[int, tuple[int, int | None]] = {n: (scale.of(50_000), n) for n in (12, 120)}
    async for finding in _tenfold(scale, "partitions", sizes):
        yield finding


async def _tenfold(scale: Scale, noun: str, sizes: dict[int, tuple[int, int | None]]) -> Findings:
    """Two clusters take turns. Each size is a number of rows, and of partitions if fixed."""
    async with AsyncExitStack() as stack:
        drivers = {}
        for size, (row_count, partition_count) in sizes.items():
            store = await stack.enter_async_context(ours.start())
            store.options["partitions"] = partition_count
            drivers[size] = Driver(store, Dataset(row_count))
            await drivers[size].prepare("c")
        for workload in ("c", "a"):
            runs: dict[int, list[Measurement]] = {size: [] for size in sizes}
            for _ in range(scale.rounds):
                for size, driver in drivers.items():
                    runs[size].append(await driver.run(workload, scale.seconds))
            name = f"YCSB {workload.upper()}"
            rates = [median(run.per_second for run in each) for each in runs.values()]
            costs = [median(run.cpu_us for run in each) for each in runs.values()]
            for size, rate in zip(sizes, rates, strict=True):
                yield Finding(f"{name}, {size:,} {noun}", rate, "ops/s")
            for what, ratio in ("time", rates[0] / rates[1]), ("CPU", costs[1] / costs[0]):
                title = f"{name}, ten times the {noun}: {what} per operation"
                yield Finding(title, ratio, "times", TENFOLD_COST_MAX)


async def idle(scale: Scale) -> Findings:
    count = scale.of(1_000)
    async with ours.start() as store:
        store.options["partitions"] = count
        driver = Driver(store, Dataset(10 * count))
        await driver.run("a", 1)  # Every partition has had work, and has yet to calm down.
        await asyncio.to_thread(store.cluster.wait_healthy)
        await asyncio.sleep(2 * scale.seconds)
        pids = {m.name: [pid] for m in store.cluster.state.members if (pid := m.pid)}
        began, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in pids.items()}
        await asyncio.sleep(10 * scale.seconds)
        elapsed = time.monotonic() - began
        used = {name: 100 * (cpu_seconds(p) - before[name]) / elapsed for name, p in pids.items()}
    yield Finding(f"idle router, {count:,} partitions", used.pop("router1"), "% of a core")
    title = f"busiest idle node, with a copy of {count:,} partitions"
    yield Finding(title, max(used.values()), "% of a core", IDLE_PERCENT_MAX)


async def nodes(scale: Scale) -> Findings:
    """The callers grow with the nodes, as they would where more nodes are needed."""
    require("ss")
    data, counts = Dataset(scale.of(50_000)), (3, 6, 9)
    costs: dict[tuple[str, int], float] = {}
    for count in counts:
        async with ours.start(count) as store:
            driver = Driver(store, data)
            for name in ("c", "a"):
                workload = WORKLOADS[name]
                callers = workload.callers * count // counts[0]
                title = f"YCSB {name.upper()}, {count} nodes, {callers} callers"
                runs = [await driver.run(name, scale.seconds, callers) for _ in range(scale.rounds)]
                costs[name, count] = median(run.cpu_us for run in runs)
                yield Finding(
                    f"{title}: client CPU", median(r.client_cpu_us for r in runs), "µs/op"
                )
                servers = median(run.server_cpu_us or 0 for run in runs)
                yield Finding(f"{title}: servers' CPU", servers, "µs/op")
                steps, before = await driver.prepare(name), _segments(store.pids())
                done, _ = await driver.call(workload, steps, callers, lasting(scale.seconds))
                sent = sum(n - before.get(link, 0) for link, n in _segments(store.pids()).items())
                yield Finding(f"{title}: messages", sent / done, "TCP segments/op")
                await steps.check()
    least, most = counts[0], counts[-1]
    for name in ("c", "a"):
        title = f"YCSB {name.upper()}, {most} nodes over {least}: CPU per operation"
        yield Finding(title, costs[name, most] / costs[name, least], "times", NODES_COST_MAX)


def _segments(pids: Iterable[int]) -> dict[tuple[str, str], int]:
    """How many TCP segments with data have gone to or from these processes, by direction."""
    owners = [f"pid={pid}," for pid in pids]
    counts = {}
    for line in run("ss", "-tinpHO", "state", "established").splitlines():
        if any(owner in line for owner in owners):
            _, _, here, there, *_ = line.split()
            for way, number in re.findall(r"data_segs_(in|out):(\d+)", line):
                counts[(here, there) if way == "out" else (there, here)] = int(number)
    return counts
