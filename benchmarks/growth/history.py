"""What history costs: in speed, in disk and memory, and to those who do not read the past."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from subprocess import PIPE, Popen

from benchmarks.command import note
from benchmarks.growth import runner
from benchmarks.growth.bulk import MEMORY_MB_MAX, watching_memory
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv_deploy.bench.data import Dataset, row_of
from shardkv_deploy.bench.driver import Driver, Latency, lasting
from shardkv_deploy.bench.workloads import LOADS, WORKLOADS, Steps, WrongAnswer
from shardkv_proto.errors import Error

PERCENT_MIN = {"c": 97, "a": 85, "load": 85, "ordered-load": 85}  # Of the rate with no history.
GROWTH_PERCENT_MAX = 10
_BYSTANDERS = 4

_Run = Callable[[str], float]  # From a workload's name to its rate.


async def cost(scale: Scale) -> Findings:
    """Every table has history, so the rate without it is that of a checkout from before.

    The two take turns, and alternate in going first.
    """
    if not scale.before:
        note("  left out: it needs --before")
        return
    with _running(scale.before, scale) as old, _running(sys.executable, scale) as new:
        for name, least in PERCENT_MIN.items():
            rates: dict[_Run, list[float]] = {old: [], new: []}
            for round in range(scale.rounds):
                for run in (new, old) if round % 2 else (old, new):
                    rates[run].append(run(name))
            title, unit = (name, "rows/s") if name in LOADS else (f"YCSB {name.upper()}", "ops/s")
            yield Finding(f"{title}: no history", median(rates[old]), unit)
            yield Finding(f"{title}: default history", median(rates[new]), unit)
            share = median(100 * b / a for a, b in zip(rates[old], rates[new], strict=True))
            yield Finding(f"{title}: default history, of none", share, "%", least=least)


@contextmanager
def _running(python: str, scale: Scale) -> Iterator[_Run]:
    command = [python, "-P", runner.__file__, str(scale.of(15_000)), str(scale.seconds)]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as process:

        def answer() -> float:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise Error(f"the benchmark failed under {python}")
            return float(line)

        def run(name: str) -> float:
            print(name, file=process.stdin)
            return answer()

        answer()  # It is ready.
        yield run


async def disk(scale: Scale) -> Findings:
    """The same rows are written over and over, for six times the length of their history."""
    history_s, data = max(3 * scale.seconds, 1), Dataset(scale.of(5_000))
    async with ours.start() as store:
        store.options["history"] = history_s
        table = await store.create_table(ordered=False)
        homes = list(map(store.cluster.data_dir, store.cluster.names("node")))
        sizes_mb, written = [], 0
        with watching_memory(store.cluster) as samples:
            for period in range(1, 7):
                going, peak = lasting(history_s), 0
                while not peak or going():
                    written += await table.table.put_many(data.rows)
                    files = ([each.stat() for each in home.rglob("*.mdb")] for home in homes)
                    peak = max(peak, *(sum(512 * f.st_blocks for f in each) for each in files))
                sizes_mb.append(peak / 1e6)
                title = f"a node's data after {period * history_s:g} s and {written:,} writes"
                yield Finding(title, sizes_mb[-1], "MB")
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
