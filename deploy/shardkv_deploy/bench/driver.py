"""Runs workloads on a store, and measures them.

The loop is closed: each caller waits for an answer before it asks again.
"""

import asyncio
import gc
import signal
import time
from array import array
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil
from msgspec import Struct

from shardkv_deploy.bench.data import Dataset, key_of, rows_of
from shardkv_deploy.bench.store import Store, Table
from shardkv_deploy.bench.workloads import LOADS, WORKLOADS, Steps, Workload, WrongAnswer

WARM_UP_SHARE = 0.15
_QUIET_CORES = 0.25
_QUIET_WINDOW_S = 0.1
_QUIET_WITHIN_S = 10.0
_READ_BACK_ROWS = 500


class Latency(Struct, frozen=True):
    """Of one call, in milliseconds."""

    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Latency":
        ordered = sorted(seconds)
        last = len(ordered) - 1
        return cls(*(1e3 * ordered[round(share * last)] for share in (0.5, 0.95, 0.99, 1)))


class Measurement(Struct, frozen=True, kw_only=True):
    workload: str
    callers: int
    unit: str
    count: int
    seconds: float
    per_second: float
    latency_ms: Latency | None
    client_cpu_us: float  # For each of `count`.
    server_cpu_us: float | None  # None if the servers are not ours to look at.

    @property
    def cpu_us(self) -> float:
        return self.client_cpu_us + (self.server_cpu_us or 0)


class Driver:
    """Loads a table when a workload first needs one of its kind."""

    def __init__(self, store: Store, data: Dataset) -> None:
        self.store = store
        self._data = data
        self._steps: dict[bool, Steps] = {}

    async def prepare(self, name: str) -> Steps:
        ordered = WORKLOADS[name].ordered
        if ordered not in self._steps:
            table = await self.store.create_table(ordered)
            await table.put_many(self._data.rows)
            self._steps[ordered] = Steps(table, self._data)
            gc.freeze()  # Or every collection would walk the data set.
            await self.settle()
        return self._steps[ordered]

    async def run(self, name: str, seconds: float, callers: int | None = None) -> Measurement:
        workload, steps = WORKLOADS[name], await self.prepare(name)
        lone = workload.callers == 1
        callers = 1 if lone else self.store.threads or callers or workload.callers
        await self.call(workload, steps, callers, lasting(seconds * WARM_UP_SHARE))
        await self.settle()
        meter = Meter(self.store.pids())
        count, latencies = await self.call(workload, steps, callers, lasting(seconds))
        measurement = await meter.read(name, callers, workload.unit, count, latencies)
        await steps.check()
        return measurement

    async def load(self, name: str, count: int) -> Measurement:
        table = await self.store.create_table(ordered=LOADS[name])
        meter = Meter(self.store.pids())
        await self.store.load(table, rows_of(range(count)))
        measurement = await meter.read(name, 1, "rows", count, None)
        await read_back(table, count)
        return measurement

    async def call(
        self, workload: Workload, steps: Steps, callers: int, going: Callable[[], bool]
    ) -> tuple[int, "array[float]"]:
        """What the callers counted and how long each call took. Each calls at least once."""
        latencies = array("d")
        failures: list[Exception] = []

        async def caller() -> int:
            count, clock, chance = 0, time.perf_counter, steps.chance
            read, write, write_share = workload.read, workload.write, workload.write_share
            try:
                while not count or (going() and not failures):
                    step = write if chance() < write_share else read
                    began = clock()
                    count += await step(steps)
                    latencies.append(clock() - began)
            except Exception as error:  # noqa: BLE001 - raised once all callers have stopped.
                failures.append(error)
            return count

        if self.store.threads:
            with ThreadPoolExecutor(callers) as pool:
                counts = list(pool.map(_run_blocking, [caller() for _ in range(callers)]))
        else:
            counts = await asyncio.gather(*(caller() for _ in range(callers)))
        if failures:
            raise failures[0]
        return sum(counts), latencies

    async def settle(self) -> None:
        await settle(self.store.pids())


async def settle(pids: list[int]) -> None:
    """Let the servers finish what they put off, so that it is charged to no other run."""
    deadline = time.monotonic() + _QUIET_WITHIN_S
    while pids and time.monotonic() < deadline:
        before = cpu_seconds(pids)
        await asyncio.sleep(_QUIET_WINDOW_S)
        if cpu_seconds(pids) - before < _QUIET_CORES * _QUIET_WINDOW_S:
            return


class Meter:
    def __init__(self, pids: list[int]) -> None:
        self._pids = pids
        self._servers = cpu_seconds(self._pids)
        self._client = time.process_time()
        self._began = time.perf_counter()

    async def read(
        self, name: str, callers: int, unit: str, count: int, latencies: Iterable[float] | None
    ) -> Measurement:
        seconds = time.perf_counter() - self._began
        client = time.process_time() - self._client
        await settle(self._pids)
        servers = cpu_seconds(self._pids) - self._servers
        return Measurement(
            workload=name,
            callers=callers,
            unit=unit,
            count=count,
            seconds=seconds,
            per_second=count / seconds,
            latency_ms=Latency.of(latencies) if latencies else None,
            client_cpu_us=1e6 * client / count,
            server_cpu_us=1e6 * servers / count if self._pids else None,
        )


def interrupt_on_sigterm() -> None:
    """So that it cleans up as Ctrl-C does."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def lasting(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() < deadline


async def read_back(table: Table, count: int) -> None:
    """Check rows from all over a load, the last included."""
    numbers = range(count - 1, -1, -max(1, count // _READ_BACK_ROWS))
    if await table.get_many(list(map(key_of, numbers))) != list(rows_of(numbers)):
        raise WrongAnswer("a get of the rows just loaded")


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time, with that of children that have ended."""
    total = 0.0
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def _run_blocking(caller: Coroutine[Any, Any, int]) -> int:
    """A blocking table never suspends its caller, which therefore needs no event loop."""
    try:
        caller.send(None)
    except StopIteration as end:
        return int(end.value)
    raise RuntimeError("a blocking table suspended its caller")
