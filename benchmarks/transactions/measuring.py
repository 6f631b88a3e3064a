"""Timing a call in a closed loop, and the median of several such runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import NamedTuple

from benchmarks import command, report
from shardkv_deploy.bench.driver import WARM_UP_SHARE, Measurement, Meter, lasting, settle

Call = Callable[[int], Awaitable[int]]  # Takes the number of its caller, and returns its attempts.


class Run(NamedTuple):
    measurement: Measurement
    attempts: float  # For each call.


async def measure(
    name: str, call: Call, pids: list[int], callers: int, seconds: float, deferred_s: float = 0
) -> Run:
    """Every call that begins in time is waited for, however long it is starved.

    If the servers put work off for `deferred_s`, the run begins with as much of it as it leaves.
    """

    async def work(seconds: float) -> tuple[list[float], int]:
        latencies, going = list[float](), lasting(seconds)

        async def caller(number: int) -> int:
            attempts = 0
            while not attempts or going():
                began = time.perf_counter()
                attempts += await call(number)
                latencies.append(time.perf_counter() - began)
            return attempts

        return latencies, sum(await asyncio.gather(*map(caller, range(callers))))

    await work(max(seconds * WARM_UP_SHARE, deferred_s))
    if not deferred_s:
        await settle(pids)
    meter = Meter(pids)
    latencies, attempts = await work(seconds)
    measurement = await meter.read(name, callers, "ops", len(latencies), latencies)
    await asyncio.sleep(deferred_s)  # So that the next run pays for none of it.
    command.note(report.line(measurement))
    return Run(measurement, attempts / len(latencies))


def rate(runs: list[Run]) -> float:
    return median(run.measurement.per_second for run in runs)


def cpu_us(runs: list[Run]) -> float:
    """Of the client and the servers together."""
    return median(run.measurement.cpu_us for run in runs)


HEADS = ["A second", "p50, ms", "p99, ms", "Attempts", "Client's CPU, µs", "Servers', µs"]


def figures(runs: list[Run]) -> list[str]:
    each = [
        (m.per_second, took.p50, took.p99, attempts, m.client_cpu_us, m.server_cpu_us or 0)
        for m, attempts in runs
        if (took := m.latency_ms)
    ]
    return [report.number(median(column)) for column in zip(*each, strict=True)]
