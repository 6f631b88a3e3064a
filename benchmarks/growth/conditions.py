"""What a condition costs a write, and a filter a scan.

The calls take turns on one cluster, so whatever else the machine is doing falls on all alike.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from statistics import median

from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv import F, aio
from shardkv_deploy.bench.driver import WARM_UP_SHARE, lasting
from shardkv_deploy.bench.workloads import WrongAnswer

GUARDED_PERCENT_MIN = 80
_CALLERS = 32
_STOCK = 10**12
_ROWS = 100_000
_KINDS = 100  # The filter keeps one kind of row.

Call = Callable[[], Awaitable[int]]  # Returns how much it counts for.


async def conditions(scale: Scale) -> Findings:
    async with ours.start() as store:
        for name, measure in ("hot", _adds), ("scanned", _scans):
            table = await store.db.create_table(name, hash="id:int")
            async for finding in measure(table, scale):
                yield finding


async def _adds(table: aio.Table, scale: Scale) -> Findings:
    await table.put({"id": 0, "stock": _STOCK})
    taken = 0

    async def unguarded() -> int:
        nonlocal taken
        taken += 1
        await table.update(0, add={"stock": -1})
        return 1

    async def guarded() -> int:
        nonlocal taken
        taken += 1
        await table.update(0, add={"stock": -1}, where=F("stock") >= 1)
        return 1

    plain, checked = await _take_turns([unguarded, guarded], _CALLERS, scale)
    if await table.get(0) != {"id": 0, "stock": _STOCK - taken}:
        raise WrongAnswer("the stock that is left")
    title = f"add to one row, {_CALLERS} callers"
    yield Finding(f"{title}: unguarded", median(plain), "ops/s")
    yield Finding(f"{title}: guarded", median(checked), "ops/s")
    share = median(100 * b / a for a, b in zip(plain, checked, strict=True))
    yield Finding(f"{title}: guarded, of unguarded", share, "%", least=GUARDED_PERCENT_MIN)


async def _scans(table: aio.Table, scale: Scale) -> Findings:
    count = _KINDS * scale.of(_ROWS // _KINDS)
    await table.put_many({"id": n, "kind": n % _KINDS, "text": "x" * 100} for n in range(count))

    async def read(scan: aio.Scan, expected: range) -> int:
        if sorted([row["id"] async for row in scan]) != list(expected):
            raise WrongAnswer("a scan")
        return count

    whole, filtered = await _take_turns(
        [
            lambda: read(table.scan(), range(count)),
            lambda: read(table.scan(where=F("kind") == 0), range(0, count, _KINDS)),
        ],
        1,
        scale,
    )
    title = f"scan of {count:,} rows"
    yield Finding(f"{title}: no filter", median(whole), "rows/s")
    yield Finding(f"{title}: a filter that keeps 1 in {_KINDS}", median(filtered), "rows read/s")


async def _take_turns(calls: list[Call], callers: int, scale: Scale) -> list[list[float]]:
    """Each call's rate in each round. They alternate in going first."""
    rates: dict[Call, list[float]] = defaultdict(list)
    for call in calls:
        await _rate(call, callers, scale.seconds * WARM_UP_SHARE)
    for round in range(scale.rounds):
        for call in reversed(calls) if round % 2 else calls:
            rates[call].append(await _rate(call, callers, scale.seconds))
    return [rates[call] for call in calls]


async def _rate(call: Call, callers: int, seconds: float) -> float:
    async def caller() -> int:
        count = await call()
        while going():
            count += await call()
        return count

    began, going = time.perf_counter(), lasting(seconds)
    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return sum(counts) / (time.perf_counter() - began)
