"""Runs each workload that a line of input names, on a cluster of its own, and prints the rate.

Another checkout's Python runs this file too, so it imports nothing of `benchmarks`.
"""

import asyncio
import sys

import uvloop

from shardkv import aio
from shardkv_deploy.bench.data import Dataset
from shardkv_deploy.bench.driver import Driver
from shardkv_deploy.bench.store import Shardkv
from shardkv_deploy.bench.workloads import LOADS
from shardkv_deploy.testing import temporary_cluster


async def main(rows: int, seconds: float) -> None:
    with temporary_cluster() as cluster:

        class Local(Shardkv):
            def pids(self) -> list[int]:
                return [pid for member in cluster.state.members if (pid := member.pid)]

        async with aio.connect(cluster.address, timeout=60, token="", ca="") as db:
            driver = Driver(Local(db), Dataset(rows))
            await driver.prepare("c")
            print(0, flush=True)
            while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
                run = driver.load(name, 2 * rows) if name in LOADS else driver.run(name, seconds)
                print((await run).per_second, flush=True)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2])))
