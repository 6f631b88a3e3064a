"""What each kind of index costs.

Tables that differ only in their index share a cluster and take turns, so whatever else the machine
is doing falls on all alike. CPU time and requests depend on that less than rates do.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv import aio
from shardkv.internal.requests.runtime import Sender
from shardkv_deploy.bench.driver import Latency, cpu_seconds
from shardkv_deploy.bench.workloads import WrongAnswer

_KINDS: dict[str, dict[str, Any]] = {
    "no index": {},
    "local": {"scope": "local"},
    "global": {"scope": "global", "by": "hash"},
    "global, async": {"scope": "global", "by": "hash", "asynchronous": True},
}
_ROWS = 20_000
_ROWS_A_TAG = 10
_CALLERS = 32
_PUTS, _QUERIES, _SCANS, _LONE_CALLS = 1_500, 400, 8, 40  # In each round.
_SETTLE_S = 0.7  # For the clears and checkpoints that follow an acknowledgement, which count too.


async def indexes(scale: Scale) -> Findings:
    for nodes in (3, 6):
        async with ours.start(nodes) as store:
            subjects = []
            for number, kind in enumerate(_KINDS):
                table = await store.db.create_table(f"t{number}", hash="id:int")
                subjects.append(_Subject(table, kind, scale.of(_ROWS, least=_ROWS_A_TAG)))
            for each in subjects:
                await each.load()
                if each.options:
                    yield Finding(f"{nodes} nodes, {each.kind}: the build", await each.build(), "s")
            meter = _Meter(store, scale)
            for _ in range(scale.rounds):
                for each in subjects:
                    await meter.add(each.puts, each.put, _PUTS)
                    await meter.add(each.queries, each.query, _QUERIES if each.options else _SCANS)
        for each in subjects:
            for call, cost in ("put", each.puts), ("query", each.queries):
                for finding in cost.findings(f"{nodes} nodes, {each.kind}: {call}"):
                    yield finding


@dataclass
class _Cost:
    calls: int = 0
    seconds: float = 0.0
    node_cpu_s: float = 0.0
    client_cpu_s: float = 0.0
    requests: int = 0
    lone_seconds: list[float] = field(default_factory=list)

    def findings(self, title: str) -> Iterator[Finding]:
        yield Finding(title, self.calls / self.seconds, "ops/s")
        yield Finding(f"{title}, alone", Latency.of(self.lone_seconds).p50, "ms")
        yield Finding(f"{title}, nodes' CPU", 1e6 * self.node_cpu_s / self.calls, "µs/op")
        yield Finding(f"{title}, client CPU", 1e6 * self.client_cpu_s / self.calls, "µs/op")
        yield Finding(f"{title}, requests", self.requests / self.calls, "requests/op")


class _Meter:
    def __init__(self, store: ours.LocalShardkv, scale: Scale) -> None:
        self._scale = scale
        self._pids = [pid for node in store.cluster.state.having("node") if (pid := node.pid)]
        self._requests = 0
        network = store.db._driver.connection().dispatcher.network
        sender_for = network.sender_for

        def counting(node: str) -> Sender:
            self._requests += 1
            return sender_for(node)

        network.sender_for = counting

    async def add(self, cost: _Cost, call: Callable[[], Awaitable[None]], full_count: int) -> None:
        async def caller(turns: Iterator[int]) -> None:
            for _ in turns:
                await call()

        count = self._scale.of(full_count)
        for _ in range(min(_LONE_CALLS, count)):
            began = time.perf_counter()
            await call()
            cost.lone_seconds.append(time.perf_counter() - began)
        await asyncio.sleep(_SETTLE_S)
        nodes, client, requests = cpu_seconds(self._pids), time.process_time(), self._requests
        began, turns = time.perf_counter(), iter(range(count))
        await asyncio.gather(*(caller(turns) for _ in range(_CALLERS)))
        cost.seconds += time.perf_counter() - began
        await asyncio.sleep(_SETTLE_S)
        cost.calls += count
        cost.node_cpu_s += cpu_seconds(self._pids) - nodes
        cost.client_cpu_s += time.process_time() - client
        cost.requests += self._requests - requests


class _Subject:
    def __init__(self, table: aio.Table, kind: str, rows: int) -> None:
        self.kind, self.options = kind, _KINDS[kind]
        self.puts, self.queries = _Cost(), _Cost()
        self._table, self._rows = table, rows
        self._random = Random(1)

    async def load(self) -> None:
        await self._table.put_many(map(self._row, range(self._rows)))

    async def build(self) -> float:
        began = time.perf_counter()
        await self._table.create_index("by_tag", on="tag:int", **self.options)
        return time.perf_counter() - began

    async def put(self) -> None:
        """The dearest kind: one entry goes and another comes."""
        await self._table.put(self._row(self._random.randrange(self._rows)))

    async def query(self) -> None:
        table, tag = self._table, self._tag()
        where = [("tag", "=", tag)]
        rows = table.query("by_tag", prefix=tag) if self.options else table.scan(where=where)
        async for row in rows:
            if row["tag"] != tag:
                raise WrongAnswer(f"a query for tag {tag}")

    def _tag(self) -> int:
        return self._random.randrange(self._rows // _ROWS_A_TAG)

    def _row(self, id: int) -> dict[str, Any]:
        return {"id": id, "tag": self._tag(), "text": "x" * 200}
