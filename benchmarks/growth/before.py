"""This checkout beside an older one. Each has its own client and servers, and both do our work."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from statistics import median
from subprocess import PIPE

import msgspec

from benchmarks import command
from benchmarks.growth import runner
from benchmarks.growth.findings import Finding, Findings, Scale
from shardkv_deploy.bench.driver import Measurement
from shardkv_deploy.bench.workloads import LOADS
from shardkv_proto.errors import Error

RATE_PERCENT_MIN = 95
_TITLES = {
    "c": "YCSB C",
    "a": "YCSB A",
    "lone-get": "lone gets",
    "lone-put": "lone puts",
    "load": "loading a hash table",  # The loads are last, since they bloat the stores.
    "ordered-load": "loading a range table",
}
_ROWS = 15_000
_LOAD_ROUNDS_MAX = 3

_Run = Callable[[str], Awaitable[Measurement]]  # Takes a workload's name.


async def before(scale: Scale) -> Findings:
    """The two take turns, and alternate in going first. Each round gives one ratio."""
    if not scale.before:
        raise command.Missing("it needs --before")
    async with _running(scale.before, scale) as old, _running(sys.executable, scale) as new:
        for name, title in _TITLES.items():
            runs: dict[_Run, list[Measurement]] = {old: [], new: []}
            rounds = min(scale.rounds, _LOAD_ROUNDS_MAX) if name in LOADS else scale.rounds
            for number in range(rounds):
                for run in (new, old) if number % 2 else (old, new):
                    runs[run].append(await run(name))
            for when, own in ("before", runs[old]), ("now", runs[new]):
                rate = median(each.per_second for each in own)
                yield Finding(f"{title}: {when}", rate, f"{own[0].unit}/s")
            pairs = list(zip(runs[old], runs[new], strict=True))
            rates = [100 * now.per_second / then.per_second for then, now in pairs]
            what = f"{title}: rate, of that before ({min(rates):.0f} to {max(rates):.0f})"
            yield Finding(what, median(rates), "%", least=RATE_PERCENT_MIN)
            cpu = median(100 * now.cpu_us / then.cpu_us for then, now in pairs)
            yield Finding(f"{title}: CPU for each, of that before", cpu, "%")


@asynccontextmanager
async def _running(python: str, scale: Scale) -> AsyncIterator[_Run]:
    command.require(python)
    arguments = "-P", runner.__file__, str(scale.of(_ROWS)), str(scale.seconds)
    child = await asyncio.create_subprocess_exec(
        python, *arguments, stdin=PIPE, stdout=PIPE, env=command.environment()
    )
    questions, answers = child.stdin, child.stdout
    assert questions
    assert answers

    async def answer() -> bytes:
        if not (line := await answers.readline()):
            raise Error(f"the benchmark failed under {python}")
        return line

    async def run(name: str) -> Measurement:
        questions.write(f"{name}\n".encode())
        return msgspec.json.decode(await answer(), type=Measurement)

    try:
        command.note(f"  {python} runs {(await answer()).decode().strip()}")
        yield run
    finally:
        questions.close()  # It then stops its cluster.
        await child.wait()
