"""The change feed, beside etcd's watch."""

import asyncio
import multiprocessing
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import grpc
import uvloop
from aetcd import rpc

from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import etcd, ours
from benchmarks.stores.contender import Contender
from benchmarks.stores.servers import decode
from shardkv import aio
from shardkv_deploy.bench.data import Dataset, Row, row_of
from shardkv_deploy.bench.driver import Driver, Latency, cpu_seconds, lasting
from shardkv_deploy.bench.store import Table
from shardkv_deploy.bench.workloads import WORKLOADS, Steps, WrongAnswer

DELAY_MS_MAX = 20
BEHIND_MS_MAX = 1_000
IDLE_PERCENT_MAX = 10
_PAUSE_S = 0.02  # Between lone changes, so that each finds the reader waiting.
_LAST = "the last"

# Gives None once it is watching, and then each row that is written. Another process can call it.
Watch: TypeAlias = Callable[[], Any]


async def _watch_ours(address: str, table: str) -> AsyncIterator[Row | None]:
    async with aio.connect(address, token="", ca="") as db, db.changes(table) as feed:
        yield None
        async for change in feed:
            yield change.new


async def _watch_etcd(address: str, prefix: bytes) -> AsyncIterator[Row | None]:
    """It brings and decodes the row before too, as ours does."""
    async with grpc.aio.insecure_channel(address, etcd.CHANNEL_OPTIONS) as channel:
        call = rpc.WatchStub(channel).Watch()
        watch = rpc.WatchCreateRequest(key=prefix, range_end=prefix + b"\xff", prev_kv=True)
        await call.write(rpc.WatchRequest(create_request=watch))
        await call.read()
        yield None
        while True:
            for event in (await call.read()).events:
                if event.prev_kv.value:
                    decode(event.prev_kv.value)
                yield decode(event.kv.value)


async def feed(scale: Scale) -> Findings:
    async with ours.start() as store:
        table = await store.create_table(ordered=False)
        watch = partial(_watch_ours, store.cluster.address, table.table.name)
        async for finding in _measure("shardkv", store, table, watch, scale):
            yield finding
    async with etcd.start() as peer:
        keys = await peer.create_table(ordered=False)
        watch = partial(_watch_etcd, peer.addresses[await peer.leader()], keys.prefix)
        async for finding in _measure("etcd", peer, keys, watch, scale):
            yield Finding(finding.what, finding.value, finding.unit)


async def _measure(
    name: str, store: Contender, table: Table, watch: Watch, scale: Scale
) -> Findings:
    data = Dataset(scale.of(20_000))
    driver, steps, writes = Driver(store, data), Steps(table, data), 0

    async def counted_put(steps: Steps) -> int:
        nonlocal writes
        writes += 1
        return await steps.put()

    workload = replace(WORKLOADS["a"], write=counted_put)
    await table.put_many(data.rows)
    await driver.settle()
    delay = await _lone_changes(table, watch, scale.of(200))
    title = f"{name}: a lone change, from the call of put to its reader"
    yield Finding(f"{title}: median", delay.p50, "ms", DELAY_MS_MAX)
    yield Finding(f"{title}: p99", delay.p99, "ms")

    async def rate() -> float:
        began, going = time.perf_counter(), lasting(scale.rounds * scale.seconds)
        count, _ = await driver.call(workload, steps, workload.callers, going)
        return count / (time.perf_counter() - began)

    yield Finding(f"{name}: YCSB A with no reader", await rate(), "ops/s")
    # In this process, a slow reader would slow the writers, and so seem to keep up.
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(1, spawning) as pool:
        watching = manager.Event()
        reader = asyncio.wrap_future(pool.submit(_read_to_the_last, watch, watching))
        await asyncio.to_thread(watching.wait, ours.TIMEOUT_S)
        writes = 0
        try:
            watched = await rate()
        finally:
            ended = time.monotonic()
            await table.put({"key": _LAST})
        changes, caught_up = await reader
    await steps.check()
    if changes != writes:
        raise WrongAnswer(f"a feed of {writes:,} writes")
    yield Finding(f"{name}: YCSB A with one reader", watched, "ops/s")
    yield Finding(
        f"{name}: that reader took", changes / (scale.rounds * scale.seconds), "changes/s"
    )
    yield Finding(f"{name}: and ended behind by", 1e3 * (caught_up - ended), "ms", BEHIND_MS_MAX)


async def _lone_changes(table: Table, watch: Watch, count: int) -> Latency:
    delays = []
    async with aclosing(watch()) as rows:
        await anext(rows)
        for row in map(row_of, range(count)):
            reading = asyncio.ensure_future(anext(rows))
            await asyncio.sleep(_PAUSE_S)
            began, writing = time.perf_counter(), asyncio.ensure_future(table.put(row))
            if await reading != row:
                raise WrongAnswer("a lone change")
            delays.append(time.perf_counter() - began)
            await writing
    return Latency.of(delays)


def _read_to_the_last(watch: Watch, watching: Any) -> tuple[int, float]:
    """How many changes came before the last, and when that came."""

    async def read() -> tuple[int, float]:
        count = 0
        async with aclosing(watch()) as rows:
            await anext(rows)
            watching.set()
            while (await anext(rows))["key"] != _LAST:
                count += 1
            return count, time.monotonic()

    return uvloop.run(read())


async def idle_feed(scale: Scale) -> Findings:
    count = scale.of(1_000)
    async with ours.start() as store:
        table = await store.db.create_table("idle", hash="key:str", partitions=count)
        await table.put_many(Dataset(10 * count).rows)
        await asyncio.to_thread(store.cluster.wait_healthy)
        nodes = [[pid] for name in store.cluster.names("node") if (pid := store.cluster.pid(name))]

        async def busiest_percent() -> float:
            await asyncio.sleep(scale.seconds)
            before, seconds = list(map(cpu_seconds, nodes)), 4 * scale.seconds
            await asyncio.sleep(seconds)
            used = (cpu_seconds(node) - was for node, was in zip(nodes, before, strict=True))
            return 100 * max(used) / seconds

        title = f"busiest idle node, with a copy of {count:,} partitions"
        yield Finding(f"{title}: no feed", await busiest_percent(), "% of a core")
        async with table.changes() as changes:
            reading = asyncio.ensure_future(anext(changes))
            percent = await busiest_percent()
            await table.put({"key": _LAST})
            if (await reading).key != (_LAST,):
                raise WrongAnswer("an idle feed")
        yield Finding(f"{title}: one feed", percent, "% of a core", IDLE_PERCENT_MAX)
