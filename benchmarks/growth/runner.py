"""Runs each workload that a line of input names, on a cluster of its own, and prints the result.

Another checkout's Python runs this file too. The client and the servers are then that checkout's,
but the workloads are still ours. So this file imports nothing of `benchmarks`.
"""

import asyncio
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec
import uvloop

import shardkv_deploy.bench
from shardkv import aio
from shardkv_deploy.testing import temporary_cluster

_WORKLOADS = Path(__file__).parents[2] / "deploy" / "shardkv_deploy" / "bench"


async def main(rows: int, seconds: float) -> None:
    shardkv_deploy.bench.__path__[:] = [str(_WORKLOADS)]
    from shardkv_deploy.bench.data import Dataset, Row
    from shardkv_deploy.bench.driver import Driver
    from shardkv_deploy.bench.store import Shardkv, Table
    from shardkv_deploy.bench.workloads import LOADS

    with temporary_cluster() as cluster:

        class Local(Shardkv):
            def pids(self) -> list[int]:
                return [pid for member in cluster.state.members if (pid := member.pid)]

            async def load(self, table: Table, rows: Iterable[Row]) -> None:
                has_load = hasattr(aio.Table, "load")  # 0.1.0 has none.
                await (super().load(table, rows) if has_load else table.put_many(rows))

        async with aio.connect(cluster.address, timeout=60) as db:
            driver = Driver(Local(db), Dataset(rows))
            await driver.prepare("c")
            print(Path(aio.__file__).parent, flush=True)
            while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
                run = driver.load(name, 2 * rows) if name in LOADS else driver.run(name, seconds)
                print(msgspec.json.encode(await run).decode(), flush=True)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2])))
