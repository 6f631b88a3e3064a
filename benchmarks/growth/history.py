"""What history costs: in disk and memory, and to those who do not read the past."""

import asyncio
import time

from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.growth.gauges import MEMORY_MB_MAX, data_mb, watching_memory
from benchmarks.stores import ours
from shardkv_deploy.bench.data import Dataset, key_of, row_of
from shardkv_deploy.bench.driver import Driver, Latency, lasting
from shardkv_deploy.bench.workloads import WORKLOADS, Steps, WrongAnswer

GROWTH_PERCENT_MAX = 10
_BYSTANDERS = 4


async def disk(scale: Scale) -> Findings:
    """The same rows get new values over and over, for six times the length of their history."""
    history_s, count = max(3 * scale.seconds, 1), scale.of(5_000)
    keys = list(map(key_of, range(count)))
    async with ours.start() as store:
        store.options["history"] = history_s
        table = await store.create_table(ordered=False)
        sizes_mb, written = [], 0
        with watching_memory(store.cluster) as samples:
            for period in range(1, 7):
                going, peak = lasting(history_s), 0.0
                while not peak or going():
                    rows = [row_of(n) | {"key": key} for n, key in enumerate(keys, written)]
                    written += await table.table.put_many(rows)
                    peak = max(peak, data_mb(store.cluster))
                sizes_mb.append(peak)
                title = f"a node's data after {period * history_s:g} s and {written:,} writes"
                yield Finding(title, sizes_mb[-1], "MB")
        if await table.get_many(keys) != rows:
            raise WrongAnswer("a get of the rows last written")
    title = f"its growth over the last third, with {history_s:g} s of history"
    yield Finding(title, 100 * (sizes_mb[-1] / sizes_mb[-3] - 1), "%", GROWTH_PERCENT_MAX)
    yield Finding("a node's memory under those writes", max(samples), "MB", MEMORY_MB_MAX)


async def past(scale: Scale) -> Findings:
    """The other callers read rows of the same partition."""
    count, data = scale.of(100_000), Dataset(scale.of(1_000))
    async with ours.start() as store:
        store.options["partitions"] = 1
        table, driver = await store.create_table(ordered=False), Driver(store, data)
        await table.put_many(data.rows)
        first = row_of(len(data.rows))
        then, key, left = await table.table.put(first), first["key"], count

        async def change() -> None:
            nonlocal left
            while left > 0:
                left -= 1
                await table.put({"key": key, "left": left})

        await asyncio.gather(*(change() for _ in range(scale.of(500))))
        await driver.settle()
        steps = Steps(table, data)
        reads: list[float] = []

        async def bystanders() -> Latency:
            going = lasting(scale.seconds)
            return Latency.of((await driver.call(WORKLOADS["c"], steps, _BYSTANDERS, going))[1])

        at_rest, others = await bystanders(), asyncio.create_task(bystanders())
        while not (reads and others.done()):
            began = time.perf_counter()
            if await table.table.get(key, at=then) != first:
                raise WrongAnswer("a get of the past")
            reads.append(time.perf_counter() - began)
    yield Finding(f"a get of a row's past, {count:,} changes ago", Latency.of(reads).p50, "ms")
    for when, latency in ("at rest", at_rest), ("meanwhile", others.result()):
        yield Finding(f"other callers' gets {when}: p99", latency.p99, "ms")
        yield Finding(f"other callers' gets {when}: worst", latency.max, "ms")
