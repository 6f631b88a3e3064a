"""How fast a whole table is written: by a load, a restore, a clone or a rekey."""

import asyncio
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median

from benchmarks.growth import plans
from benchmarks.growth.checks import check_copies, check_rows
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.growth.gauges import MEMORY_MB_MAX, watching_memory
from benchmarks.growth.moves import lmdb_mb_per_s
from benchmarks.stores import ours
from shardkv import aio
from shardkv_deploy.bench.data import row_of, rows_of
from shardkv_deploy.bench.driver import Measurement, Meter
from shardkv_proto.admin import RekeyTable
from shardkv_proto.encoding.rows import HEADER, encode_fields
from shardkv_proto.encoding.schema import Schema

LMDB_SHARE_MIN = 0.6
TENFOLD_SHARE_MIN = 0.8
_COPIED_ROWS = 100_000
_LOADED_ROWS = 150_000
_STORED_BYTES = HEADER.size + len(encode_fields(row_of(0)))
_NEW_KEY = Schema.parse(hash="field0:str,key:str")  # Its order has nothing to do with the old one.


async def copies(scale: Scale) -> Findings:
    """No table is dropped meanwhile, since deleting its rows would slow the next job."""
    rows = scale.of(_COPIED_ROWS)
    runs: dict[str, list[Measurement]] = defaultdict(list)
    alone = []
    async with ours.start() as store:
        db, table = store.db, (await store.create_table(ordered=False)).table
        await table.load(rows_of(range(rows)))
        with tempfile.TemporaryDirectory() as backup, watching_memory(store.cluster) as samples:
            await db.backup(backup, rate=plans.UNTHROTTLED)
            for number in range(scale.rounds):
                restored, cloned = f"restored{number}", f"cloned{number}"
                jobs: list[tuple[str, str, Callable[[], Awaitable[object]]]] = [
                    ("restore", restored, partial(db.restore, backup, {table.name: restored})),
                    ("clone", cloned, partial(db.clone_table, table.name, cloned)),
                    ("rekey", cloned, partial(_rekey, db, cloned)),
                ]
                alone.append(await asyncio.to_thread(lmdb_mb_per_s, rows))
                for job, name, run in jobs:
                    meter = Meter(store.pids())
                    await run()
                    runs[job].append(await meter.read(job, 1, "rows", rows, None))
                    await check_rows(await db.table(name), rows)
        await check_copies(db)
        row_mb = table.record.replicas * _STORED_BYTES / 1e6
    yield Finding(f"LMDB's own ordered write of {rows:,} rows", median(alone), "MB/s")
    for job, measured in runs.items():
        rates = [each.per_second * row_mb for each in measured]
        share = median(rate / lmdb for rate, lmdb in zip(rates, alone, strict=True))
        yield Finding(f"a {job} of as many, to all copies", median(rates), "MB/s")
        yield Finding(f"the {job}, over LMDB", share, "times", least=LMDB_SHARE_MIN)
        yield Finding(f"the {job}: CPU for each row", median(m.cpu_us for m in measured), "µs")
    yield Finding("a node's memory during them", max(samples), "MB", MEMORY_MB_MAX)


async def _rekey(db: aio.Database, name: str) -> None:
    plan = await db.admin(RekeyTable(name, _NEW_KEY, secrets.token_hex(8), "the benchmark"))
    await plans.carry_out(db, plan, plans.UNTHROTTLED)


async def tenfold(scale: Scale) -> Findings:
    """Each load has a new cluster. The small one is repeated, since chance matters more to it."""
    rates, peaks = [], []
    for rows, rounds in (scale.of(_LOADED_ROWS), scale.rounds), (10 * scale.of(_LOADED_ROWS), 1):
        runs = []
        for _ in range(rounds):
            async with ours.start() as store:
                table = (await store.create_table(ordered=False)).table
                with watching_memory(store.cluster) as samples:
                    meter = Meter(store.pids())
                    await table.load(rows_of(range(rows)))
                    runs.append(await meter.read("load", 1, "rows", rows, None))
                peaks.append(max(samples))
                await check_rows(table, rows)
        rates.append(median(each.per_second for each in runs))
        yield Finding(f"loading {rows:,} rows into a hash table", rates[-1], "rows/s")
        yield Finding(f"CPU for each of the {rows:,}", median(m.cpu_us for m in runs), "µs")
    share = rates[1] / rates[0]
    yield Finding("the second rate, over the first", share, "times", least=TENFOLD_SHARE_MIN)
    yield Finding("a node's memory during the loads", max(peaks), "MB", MEMORY_MB_MAX)
