"""A node's memory under bulk work, and what callers feel of a rebalance."""

import asyncio
import time

from benchmarks.growth import plans
from benchmarks.growth.checks import check_copies, check_rows
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.growth.gauges import MEMORY_MB_MAX, log_mb, watching_memory
from benchmarks.stores import ours
from shardkv_deploy.bench.data import ROW_BYTES, Dataset, rows_of
from shardkv_deploy.bench.driver import Driver, Latency, lasting, read_back
from shardkv_deploy.bench.workloads import WORKLOADS

P99_RISE_MAX = 2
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
                logs.append(
                    Finding(f"largest log after {done:,} rows", log_mb(store.cluster), "MB")
                )
        yield Finding(f"loading {count:,} rows", count / (time.monotonic() - began), "rows/s")
        yield Finding("a node's memory while loading", max(samples), "MB", MEMORY_MB_MAX)
        for finding in logs:
            yield finding
        with watching_memory(store.cluster) as samples:
            await check_rows(table.table, count)
        yield Finding("a node's memory while scanning them", max(samples), "MB", MEMORY_MB_MAX)


async def move(scale: Scale) -> Findings:
    count = scale.of(10**9 // ROW_BYTES)
    async with ours.start() as store:
        store.options["partitions"] = 1
        table = await store.create_table(ordered=False)
        await store.load(table, rows_of(range(count)))
        await asyncio.to_thread(store.cluster.add)
        plan = await plans.drain_leader(store.db)
        with watching_memory(store.cluster) as samples:
            seconds = (await plans.carry_out(store.db, plan)).seconds
        await read_back(table, count)
        await check_copies(store.db)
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
        await steps.check()
    yield Finding(f"rebalancing {run.mb:,.0f} MB", run.seconds, "s")
    for when, p99 in ("before", before), ("during", during.p99), ("after", after):
        yield Finding(f"YCSB A, {_FOREGROUND_CALLERS} callers: p99 {when} it", p99, "ms")
    yield Finding("the slowest call during it", during.max, "ms")
    yield Finding("p99 during it, over p99 before", during.p99 / before, "times", P99_RISE_MAX)
