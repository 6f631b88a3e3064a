"""How fast data moves between nodes, and what a split costs a load."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count, pairwise
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.growth import plans
from benchmarks.growth.checks import check_copies
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.growth.gauges import MEMORY_MB_MAX, watching_memory
from benchmarks.stores import ours
from shardkv import aio
from shardkv_deploy.bench.data import Dataset, key_of, row_of, rows_of
from shardkv_deploy.bench.driver import Driver, Latency, cpu_seconds, lasting, read_back
from shardkv_deploy.bench.store import AsyncTable
from shardkv_deploy.bench.workloads import Steps
from shardkv_proto.admin import MakePlan, SetHistory, SplitPartition
from shardkv_proto.encoding.rows import HEADER, encode_row
from shardkv_proto.encoding.schema import HASH_BYTES, Schema
from shardkv_proto.errors import Error
from shardkv_server.core.storage.store import CHECKPOINT_BYTES
from shardkv_server.disk.environment import open_environment

LMDB_SHARE_MIN = 0.4
SPLIT_PAUSE_MS_MAX = 250
_ROWS = 200_000
_SMALL_PARTITIONS = 96
_TRIMMED_WITHIN_S = 120
_PUTS_PER_S = 1_000
_WRITERS = 10
_LOADERS = 4
_BATCH_ROWS = 250
_SPLITS = 7
_SPLIT_EVERY_S = 0.75


def lmdb_mb_per_s(rows: int) -> float:
    """Of stored rows, put in key order into a new file, and synced as often as a node does."""
    position, body = encode_row(Schema.parse(hash="key:str"), row_of(0))
    value = os.urandom(HEADER.size + len(body))
    items = [(number.to_bytes(len(position)), value) for number in range(rows)]
    step = CHECKPOINT_BYTES // len(value)
    with tempfile.TemporaryDirectory() as folder, open_environment(Path(folder)) as environment:
        began = time.perf_counter()
        for first in range(0, rows, step):
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(items[first : first + step], append=True)
        return rows * len(value) / (time.perf_counter() - began) / 1e6


@asynccontextmanager
async def _loaded(
    rows: int, partitions: int
) -> AsyncIterator[tuple[ours.LocalShardkv, AsyncTable]]:
    """Every row is new, and so has a record in the history. All copies must agree at the end."""
    async with ours.start() as store:
        store.options["partitions"] = partitions
        table = await store.create_table(ordered=False)
        await store.load(table, rows_of(range(rows)))
        yield store, table
        await check_copies(store.db)


async def _add_a_node(store: ours.LocalShardkv) -> None:
    await asyncio.to_thread(store.cluster.add)
    await Driver(store, Dataset(1)).settle()


async def rate(scale: Scale) -> Findings:
    """A fourth node takes all that another holds, at the default rate."""
    rows = scale.of(_ROWS)
    for partitions in 1, _SMALL_PARTITIONS:
        async with _loaded(rows, partitions) as (store, table):
            await _add_a_node(store)
            run = await plans.carry_out(store.db, await plans.drain_leader(store.db))
            await read_back(table, rows)
        title = "one partition" if partitions == 1 else f"{partitions} partitions"
        for finding in plans.judge(f"a plan of {title}", run):
            yield finding


async def speed(scale: Scale) -> Findings:
    """One partition goes from node to node: while all its rows have history, and once none has."""
    rows = scale.of(_ROWS)
    async with _loaded(rows, 1) as (store, table):
        async for finding in _beside_lmdb(store, rows, scale.rounds, "new rows"):
            yield finding
        await store.db.admin(SetHistory(table.table.record.id, 1_000))
        going = lasting(_TRIMMED_WITHIN_S)
        while any(node.history_bytes for node in (await store.db.status()).nodes):
            if not going():
                raise Error("the history has not been trimmed")
            await asyncio.sleep(0.25)
        async for finding in _beside_lmdb(store, rows, scale.rounds, "rows with no history"):
            yield finding
        await read_back(table, rows)


async def _beside_lmdb(store: ours.LocalShardkv, rows: int, rounds: int, what: str) -> Findings:
    moves, alone, cpu, peaks = [], [], [], []
    for _ in range(rounds):
        await _add_a_node(store)
        alone.append(await asyncio.to_thread(lmdb_mb_per_s, rows))
        plan = await plans.drain_leader(store.db)
        drained = store.cluster.pid(plan.drain[0])
        staying = [pid for pid in store.pids() if pid != drained]
        before = cpu_seconds(staying)
        with watching_memory(store.cluster) as samples:
            run = await plans.carry_out(store.db, plan, plans.UNTHROTTLED)
        moves.append(run.mb / run.moving_s)
        cpu.append(1e3 * (cpu_seconds(staying) - before) / run.mb)
        peaks.append(max(samples))
    yield Finding(f"an unthrottled move of {run.mb:,.0f} MB of {what}", median(moves), "MB/s")
    yield Finding("LMDB's own ordered write of as many", median(alone), "MB/s")
    share = median(move / lmdb for move, lmdb in zip(moves, alone, strict=True))
    yield Finding(f"the move of {what}, over LMDB", share, "times", least=LMDB_SHARE_MIN)
    yield Finding("CPU for it, on all but its source", median(cpu), "ms/MB")
    yield Finding("a node's memory during it", max(peaks), "MB", MEMORY_MB_MAX)


async def under_writes(scale: Scale) -> Findings:
    """The partition grows as it moves, since each put adds two rows to its history."""
    rows = scale.of(_ROWS)
    async with _loaded(rows, 1) as (store, table):
        await _add_a_node(store)
        steps, took = Steps(table, Dataset(rows)), list[float]()
        moving = asyncio.create_task(plans.carry_out(store.db, await plans.drain_leader(store.db)))

        async def writer(due: float) -> None:
            while not moving.done():
                await asyncio.sleep(due - time.monotonic())
                began, due = time.monotonic(), due + _WRITERS / _PUTS_PER_S
                await steps.put()
                took.append(time.monotonic() - began)

        with watching_memory(store.cluster) as samples:
            now = time.monotonic()
            await asyncio.gather(*(writer(now + n / _PUTS_PER_S) for n in range(_WRITERS)))
        run, latency = await moving, Latency.of(took)
        after = await store.db.admin(MakePlan(os.urandom(8).hex(), "the benchmark"))
        await steps.check()
    size_bytes = max(node.before.bytes for node in after.forecast.nodes)
    title = f"a move under {len(took) / run.seconds:,.0f} puts a second"
    yield Finding(
        f"{title}: {run.mb:,.0f} MB, growing to {size_bytes / 1e6:,.0f}", run.seconds, "s"
    )
    yield plans.judge_rate(title, run, size_bytes)
    yield Finding(f"{title}: their p99", latency.p99, "ms")
    yield Finding(f"{title}: the slowest", latency.max, "ms")
    yield Finding(f"{title}: a node's memory", max(samples), "MB", MEMORY_MB_MAX)


async def split(scale: Scale) -> Findings:
    """Every batch has rows for every partition, so none is stored while one is sealed."""
    async with ours.start() as store:
        table = (await store.create_table(ordered=False)).table
        numbers, stored_at = count(0, _BATCH_ROWS), list[float]()
        splitting = asyncio.create_task(_split_now_and_then(store.db, table))

        async def loader() -> None:
            while not splitting.done():
                first = next(numbers)
                await table.put_many(rows_of(range(first, first + _BATCH_ROWS)))
                stored_at.append(time.monotonic())

        await asyncio.gather(*(loader() for _ in range(_LOADERS)))
        splits, rows = await splitting, next(numbers)
        await read_back(AsyncTable(table), rows)
    gaps = list(pairwise(stored_at))
    during = [[gap for gap in gaps if began < gap[1] and gap[0] < end] for began, end in splits]
    pauses = [1e3 * max(end - began for began, end in each) for each in during]
    others = set(gaps).difference(*during)
    yield Finding("a load while its table is split", rows / (gaps[-1][1] - gaps[0][0]), "rows/s")
    yield Finding("its longest pause between splits", 1e3 * max(b - a for a, b in others), "ms")
    yield Finding(f"its pause at each of {_SPLITS} splits: median", median(pauses), "ms")
    yield Finding("the longest of those", max(pauses), "ms", SPLIT_PAUSE_MS_MAX)


async def _split_now_and_then(db: aio.Database, table: aio.Table) -> list[tuple[float, float]]:
    """When each began, and when both of its halves had been read from."""
    random, spans = Random(0), []
    for _ in range(_SPLITS):
        await asyncio.sleep(_SPLIT_EVERY_S)
        began = time.monotonic()
        await db.admin(SplitPartition(table.name, random.randbytes(HASH_BYTES)))
        await table.get_many(map(key_of, range(-_BATCH_ROWS, 0)))
        spans.append((began, time.monotonic()))
    await asyncio.sleep(_SPLIT_EVERY_S)
    return spans
