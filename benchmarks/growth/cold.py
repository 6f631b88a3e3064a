"""What calls for cold rows do to those for hot ones, and to the cluster.

Before each cold call, every page of the nodes' data files is dropped from memory. So the call finds
less there than it would with data five times the size of memory, and the data can be small.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from random import Random
from typing import Any

from benchmarks.command import Missing, note
from benchmarks.growth import paging
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.stores import ours
from shardkv import aio
from shardkv_deploy.bench.driver import Latency
from shardkv_deploy.bench.workloads import WrongAnswer
from shardkv_server.core.replication.lease import LEASE_S

SLOW_READS_A_SECOND = 1_000
_ROWS, _BATCH, _HOT_ROWS = 50_000, 2_000, 24
_LONE_CALLERS = 16
_PAUSE_S = 0.01  # Of a hot caller.
_TEXT = "x" * 1_000


async def cold(scale: Scale) -> Findings:
    async with ours.start() as store, ours.connect(store.cluster) as other:
        cluster = store.cluster
        files = {
            pid: cluster.data_dir(name) / "data" / "data.mdb"
            for name in cluster.names("node")
            if (pid := cluster.pid(name))
        }

        def drop_pages() -> None:
            for pid, file in files.items():
                paging.drop_pages(pid, file)

        try:
            drop_pages()
        except OSError as error:
            raise Missing(f"it needs root, and Linux 5.10 ({error.strerror})") from error
        rows = _Rows(store.db, scale.of(_ROWS, least=100), scale.of(_BATCH, least=4))
        await rows.prepare()
        hot = _HotCallers(await other.table(rows.table.name), rows.count)
        epochs, read_before = _epochs(store.db), sum(map(paging.bytes_read, files))
        for name, call in rows.calls().items():
            for finding in await hot.beside(f"in memory, {name}", call, scale.seconds / 2):
                yield finding
        with ExitStack() as limits:
            for disk in "this disk", f"{SLOW_READS_A_SECOND:,} reads a second":
                try:
                    for pid, file in files.items() if disk != "this disk" else ():
                        limits.enter_context(paging.slow_reads(pid, file, SLOW_READS_A_SECOND))
                except OSError as error:
                    note(f"  the slow disk is left out: it needs a blkio cgroup ({error})")
                    break
                for name, call in rows.calls().items():
                    await asyncio.to_thread(drop_pages)
                    await hot.beside("", rows.rest, scale.seconds / 4)  # They become hot again.
                    title, faults = f"{disk}, {name}", sum(map(paging.main_thread_faults, files))
                    for finding in await hot.beside(title, call, scale.seconds):
                        yield finding
                    faults = sum(map(paging.main_thread_faults, files)) - faults
                    yield Finding(f"{title}: the nodes' loops waited for", faults, "pages")
        await rows.check()
        if not (read := sum(map(paging.bytes_read, files)) - read_before):
            raise Missing("nothing was read from a disk, so $TMPDIR must be in memory")
        yield Finding("the nodes read from the disk", read / 1e6, "MB")
        yield Finding("failovers", _epochs(store.db) - epochs, "partitions", 0)


def _epochs(db: aio.Database) -> int:
    return sum(each.epoch for each in db._driver.connection().feed.map.partitions.values())


class _Rows:
    """Of 1 KB, with a local index in which each tag has a batch's worth."""

    def __init__(self, db: aio.Database, count: int, batch: int) -> None:
        self._db, self.count, self._batch = db, count, batch
        self._random, self._values = Random(0), [0] * count

    async def prepare(self) -> None:
        self.table = await self._db.create_table("rows", hash="id:int")
        await self.table.create_index("by_tag", on="tag:int", scope="local")
        await self.table.put_many(map(self._row, range(self.count)))

    def calls(self) -> dict[str, Callable[[], Awaitable[None]]]:
        return {
            f"get of {self._batch:,}": self._get,
            f"{self._batch:,} lone gets": self._get_each,
            f"put of {self._batch:,}": self._put,
            f"query for {self._batch:,}": self._query,
            f"transaction of {self._batch // 2:,}": self._transact,
        }

    async def rest(self) -> None:
        pass

    async def check(self) -> None:
        changed = [id for id, value in enumerate(self._values) if value]
        self._expect(changed, await self.table.get_many(changed))

    async def _get(self) -> None:
        self._expect(ids := self._some(self._batch), await self.table.get_many(ids))

    async def _get_each(self) -> None:
        ids = iter(self._some(self._batch))

        async def caller() -> None:
            for id in ids:
                self._expect([id], [await self.table.get(id)])

        await asyncio.gather(*(caller() for _ in range(_LONE_CALLERS)))

    async def _put(self) -> None:
        await self.table.put_many(map(self._row, self._change(self._batch)))

    async def _query(self) -> None:
        tag = self._random.randrange(tags := self.count // self._batch)
        found = {row["id"]: row async for row in self.table.query("by_tag", prefix=tag)}
        ids = list(range(tag, self.count, tags))
        self._expect(ids, [found.get(id) for id in ids])

    async def _transact(self) -> None:
        async with self._db.transaction() as tx:
            for id in self._change(self._batch // 2):
                tx.update(self.table, id, add={"value": 1})

    def _some(self, count: int) -> list[int]:
        return self._random.sample(range(self.count), count)

    def _change(self, count: int) -> list[int]:
        for id in (ids := self._some(count)):
            self._values[id] += 1
        return ids

    def _row(self, id: int) -> dict[str, Any]:
        tag = id % (self.count // self._batch)
        return {"id": id, "tag": tag, "value": self._values[id], "text": _TEXT}

    def _expect(self, ids: list[int], found: object) -> None:
        if found != list(map(self._row, ids)):
            raise WrongAnswer("a read of cold rows")


class _HotCallers:
    """One gets and one puts, on a connection of their own, in the cold rows' partitions."""

    def __init__(self, table: aio.Table, first_id: int) -> None:
        self._table, self._ids = table, list(range(first_id, first_id + _HOT_ROWS))

    async def beside(
        self, title: str, call: Callable[[], Awaitable[None]], after_s: float
    ) -> list[Finding]:
        """They go on for a while afterwards, when followers apply and checkpoints are written."""
        await self._table.put_many({"id": id} for id in self._ids)
        took: dict[str, list[float]] = {"get": [], "put": []}
        is_over = False

        async def repeat(kind: str, hot_call: Callable[[int], Awaitable[object]]) -> None:
            while not is_over:
                began = time.perf_counter()
                if not await hot_call(self._ids[len(took[kind]) % _HOT_ROWS]):
                    raise WrongAnswer(f"a {kind} of a hot row")
                took[kind].append(time.perf_counter() - began)
                await asyncio.sleep(_PAUSE_S)

        async with asyncio.TaskGroup() as group:
            group.create_task(repeat("get", self._table.get))
            group.create_task(repeat("put", lambda id: self._table.put({"id": id})))
            began = time.perf_counter()
            await call()
            findings = [Finding(title, 1e3 * (time.perf_counter() - began), "ms")]
            await asyncio.sleep(after_s)
            is_over = True
        for kind, seconds in took.items():
            worst = Latency.of(seconds).max
            findings.append(Finding(f"{title}: slowest hot {kind}", worst, "ms", 1e3 * LEASE_S))
        return findings
