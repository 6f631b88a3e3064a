"""What each kind of index costs: `python -m shardkv_deploy.index_costs`.

Tables that differ only in their index share a throwaway cluster and take turns, so whatever else
the machine is doing falls on all alike. CPU time and requests depend on that less than rates do.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from statistics import median
from typing import Any

import psutil
import uvloop

from shardkv import aio
from shardkv.internal.link import Sender
from shardkv_deploy.local import LocalCluster
from shardkv_deploy.testing import temporary_cluster

ROWS = 20_000
TAGS = 2_000  # So a query gives about ten rows.
CALLERS = 32
ROUNDS = 3
PUTS, QUERIES, SCANS, LONE_CALLS = 1_500, 400, 8, 40  # In each round.
SETTLE_SECONDS = 0.7  # For the work that follows an acknowledgement, which counts too.
KINDS: dict[str, dict[str, Any]] = {
    "no index": {},
    "local": {"scope": "local"},
    "global": {"scope": "global", "by": "hash"},
    "global, async": {"scope": "global", "by": "hash", "asynchronous": True},
}


@dataclass
class Cost:
    calls: int = 0
    seconds: float = 0.0
    node_cpu_s: float = 0.0
    client_cpu_s: float = 0.0
    requests: int = 0
    lone_seconds: list[float] = field(default_factory=list)

    def cells(self) -> list[str]:
        return [
            f"{self.calls / self.seconds:,.0f}",
            f"{median(self.lone_seconds) * 1e3:.1f}",
            f"{self.node_cpu_s / self.calls * 1e6:,.0f}",
            f"{self.client_cpu_s / self.calls * 1e6:,.0f}",
            f"{self.requests / self.calls:.2f}",
        ]


class Meter:
    def __init__(self, cluster: LocalCluster, db: aio.Database) -> None:
        self._nodes = [psutil.Process(cluster.pid(name)) for name in cluster.names("node")]
        self._requests = 0
        network = db._connect().dispatcher.network
        sender_for = network.sender_for

        def counting(node: str) -> Sender:
            self._requests += 1
            return sender_for(node)

        network.sender_for = counting

    def _node_cpu_s(self) -> float:
        return sum(sum(node.cpu_times()[:2]) for node in self._nodes)

    async def measure(self, cost: Cost, call: Callable[[], Awaitable[object]], count: int) -> None:
        async def caller(turns: Iterator[int]) -> None:
            for _ in turns:
                await call()

        for _ in range(min(LONE_CALLS, count)):
            began = time.perf_counter()
            await call()
            cost.lone_seconds.append(time.perf_counter() - began)
        await asyncio.sleep(SETTLE_SECONDS)
        nodes, client, requests = self._node_cpu_s(), time.process_time(), self._requests
        began, turns = time.perf_counter(), iter(range(count))
        await asyncio.gather(*(caller(turns) for _ in range(CALLERS)))
        cost.seconds += time.perf_counter() - began
        await asyncio.sleep(SETTLE_SECONDS)
        cost.calls += count
        cost.node_cpu_s += self._node_cpu_s() - nodes
        cost.client_cpu_s += time.process_time() - client
        cost.requests += self._requests - requests


class Subject:
    def __init__(self, table: aio.Table, kind: str) -> None:
        self.table, self.kind = table, kind
        self.writes, self.reads = Cost(), Cost()
        self.build_seconds = 0.0
        self._random = Random(1)

    def _row(self, id: int) -> dict[str, Any]:
        return {"id": id, "tag": self._random.randrange(TAGS), "text": "x" * 200}

    async def load(self) -> None:
        await self.table.put_many(map(self._row, range(ROWS)))
        if options := KINDS[self.kind]:
            began = time.perf_counter()
            await self.table.create_index("by_tag", on="tag:int", **options)
            self.build_seconds = time.perf_counter() - began

    async def write(self) -> None:
        """The dearest kind: one entry goes and another comes."""
        await self.table.put(self._row(self._random.randrange(ROWS)))

    async def read(self) -> None:
        table, tag = self.table, self._random.randrange(TAGS)
        is_indexed = KINDS[self.kind]
        rows = (
            table.query("by_tag", prefix=tag)
            if is_indexed
            else table.scan(where=[("tag", "=", tag)])
        )
        async for _ in rows:
            pass


async def compare(cluster: LocalCluster) -> list[Subject]:
    async with aio.connect(cluster.address, timeout=60) as db:
        subjects = [
            Subject(await db.create_table(f"t{number}", hash="id:int"), kind)
            for number, kind in enumerate(KINDS)
        ]
        for subject in subjects:
            await subject.load()
        meter = Meter(cluster, db)
        for _ in range(ROUNDS):
            for each in subjects:
                await meter.measure(each.writes, each.write, PUTS)
                await meter.measure(each.reads, each.read, QUERIES if KINDS[each.kind] else SCANS)
        return subjects


def main() -> None:
    for nodes in (3, 6):
        load = os.getloadavg()[0]
        with temporary_cluster(nodes=nodes) as cluster:
            subjects = uvloop.run(compare(cluster))
        print(f"\n{nodes} nodes on {os.cpu_count()} cores; load average {load:.1f} at the start\n")
        print("| Call | Index | A second | Alone, ms | Nodes' CPU, µs | Client's, µs | Requests |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for each in subjects:
            print("| put |", " | ".join([each.kind, *each.writes.cells()]), "|")
        for each in subjects:
            print("| query |", " | ".join([each.kind, *each.reads.cells()]), "|")
        builds = (f"{each.kind} {each.build_seconds:.1f} s" for each in subjects[1:])
        print(f"\nBuilding over {ROWS:,} rows: {'; '.join(builds)}", flush=True)


if __name__ == "__main__":
    main()
