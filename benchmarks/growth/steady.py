"""Whether memory, disk and latency level off under an hour of mixed load.

Calls are offered at a fixed rate, and the number of live rows stays the same. History fills in the
first sixth of the run, so whatever still grows between the middle third and the last is a leak.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from random import Random
from statistics import median
from typing import Any, TypeVar

import msgspec

from benchmarks.command import note
from benchmarks.growth.checks import check_copies
from benchmarks.growth.findings import Finding, Findings, Scale
from benchmarks.growth.gauges import MEMORY_MB_MAX, data_mb, log_mb, memory_mb
from benchmarks.stores import ours
from shardkv import aio
from shardkv_deploy.bench.driver import Latency, cpu_seconds
from shardkv_deploy.bench.workloads import WrongAnswer

GROWTH_PERCENT_MAX = 10
SLOWING_PERCENT_MAX = 25  # Times vary more than sizes do.
_SAMPLES = 60
_USERS, _TAGS, _ACCOUNTS, _BALANCE = 10_000, 1_000, 100, 1_000
_BACKLOG = 1_000  # Jobs that wait in the queue.
_BATCH = 25
_TEXT = "x" * 400

_T = TypeVar("_T")
_Sample = dict[tuple[str, str], float]  # By what is measured, and its unit.


async def hour(scale: Scale) -> Findings:
    """With the default --seconds it takes an hour, and its tables have the default history."""
    period_s = 1_800 * scale.seconds / _SAMPLES
    samples: list[_Sample] = []
    async with ours.start() as store:
        load = _Load(store.db, history_s=max(10 * period_s, 5), ttl_s=max(period_s, 5))
        await load.prepare(scale.of(_USERS, least=_BATCH))
        gauge = _Gauge(store, load)
        async with asyncio.TaskGroup() as group:
            callers = [group.create_task(each) for each in load.callers()]
            for _ in range(_SAMPLES):
                await asyncio.sleep(period_s)
                samples.append(sample := gauge.read())
                shown = {f"{what}, {unit}": round(n, 2) for (what, unit), n in sample.items()}
                note(f"  {len(samples) * period_s:g} s: {msgspec.json.encode(shown).decode()}")
            load.is_over = True
            await asyncio.gather(*callers)
        await load.check()
        await check_copies(store.db)
    for finding in _verdicts(samples):
        yield finding


def _verdicts(samples: list[_Sample]) -> Iterator[Finding]:
    third = len(samples) // 3
    for key in dict.fromkeys(key for sample in samples for key in sample):
        (what, unit), summary = key, max if key[1] == "MB" else median
        middle, last = (
            summary([sample[key] for sample in part if key in sample] or [0])
            for part in (samples[third:-third], samples[-third:])
        )
        most = MEMORY_MB_MAX if what.endswith("memory") else None
        yield Finding(f"{what}, in the last third", last, unit, most)
        if middle and unit != "rows/s":
            most = GROWTH_PERCENT_MAX if unit == "MB" else SLOWING_PERCENT_MAX
            yield Finding(f"{what}, over the middle third", 100 * (last / middle - 1), "%", most)


class _Gauge:
    """Sizes are those of the node with the most."""

    def __init__(self, store: ours.LocalShardkv, load: "_Load") -> None:
        self._cluster, self._load, self._pids = store.cluster, load, store.pids()
        self._at, self._cpu_s = time.monotonic(), cpu_seconds(self._pids)

    def read(self) -> _Sample:
        cluster, (rows, took) = self._cluster, self._load.take_counts()
        now, cpu_s = time.monotonic(), cpu_seconds(self._pids)
        sample = {
            ("a node's memory", "MB"): max(
                memory_mb(cluster.pid(n)) for n in cluster.names("node")
            ),
            ("the router's memory", "MB"): memory_mb(cluster.pid("router1")),
            ("a node's data", "MB"): data_mb(cluster),
            ("a node's log", "MB"): log_mb(cluster),
            ("the load", "rows/s"): rows / (now - self._at),
        }
        if rows:
            sample["servers' CPU", "µs/row"] = 1e6 * (cpu_s - self._cpu_s) / rows
        for call, seconds in sorted(took.items()):
            sample[f"{call}: p50", "ms"] = Latency.of(seconds).p50
        if took:
            sample["all calls: p99", "ms"] = Latency.of(s for c in took.values() for s in c).p99
        self._at, self._cpu_s = now, cpu_s
        return sample


class _Load:
    """Each table has one caller, which so knows what every answer should be."""

    def __init__(self, db: aio.Database, history_s: float, ttl_s: float) -> None:
        self.is_over = False
        self._db, self._history_s, self._ttl_s = db, history_s, ttl_s
        self._random = Random(0)
        self._rows = 0
        self._took: dict[str, list[float]] = defaultdict(list)
        self._tags: list[int] = []  # Of each user.
        self._balances = [_BALANCE] * _ACCOUNTS
        self._head, self._tail, self._sessions_made = 0, 0, 0
        self._expiring: deque[tuple[float, int]] = deque()

    async def prepare(self, users: int) -> None:
        create, history = self._db.create_table, self._history_s
        self._users = await create("users", hash="id:int", history=history)
        self._accounts = await create("accounts", hash="id:int", history=history)
        self._jobs = await create("jobs", range="id:int", history=history)
        self._sessions = await create("sessions", hash="id:int", history=history, ttl=self._ttl_s)
        await self._users.create_index("by_tag", on="tag:int", scope="global", by="hash")
        await self._sessions.create_index("by_user", on="user:int", scope="local")
        self._tags = [self._random.randrange(_TAGS) for _ in range(users)]
        await self._users.put_many(map(self._user, range(users)))
        await self._accounts.put_many({"id": id, "cents": _BALANCE} for id in range(_ACCOUNTS))
        self._feed = self._jobs.changes()
        await self._feed.poll()  # It begins here.
        await self._enqueue(_BACKLOG)

    def callers(self) -> list[Coroutine[Any, Any, None]]:
        return [
            self._every(0.2, self._use_users),
            self._every(0.25, self._use_queue),
            self._every(0.25, self._use_sessions),
            self._every(0.25, self._transfer),
            self._follow_queue(),
        ]

    def take_counts(self) -> tuple[int, dict[str, list[float]]]:
        counts, self._rows, self._took = (self._rows, self._took), 0, defaultdict(list)
        return counts

    async def check(self) -> None:
        users = await self._users.get_many(range(len(self._tags)))
        _expect("the users", users, list(map(self._user, range(len(self._tags)))))
        balances = {row["id"]: row["cents"] async for row in self._accounts.scan()}
        _expect("the accounts", balances, dict(enumerate(self._balances)))
        _expect("the queue's length", await self._jobs.count(), self._tail - self._head)

    async def _every(self, period_s: float, step: Callable[[], Awaitable[None]]) -> None:
        """A caller that falls behind catches up, so that the rate stays the same."""
        due = time.monotonic()
        while not self.is_over:
            await step()
            due += period_s
            await asyncio.sleep(due - time.monotonic())

    async def _timed(self, name: str, rows: int, call: Awaitable[_T]) -> _T:
        began = time.perf_counter()
        result = await call
        self._took[name].append(time.perf_counter() - began)
        self._rows += rows
        return result

    async def _use_users(self) -> None:
        users, tags, random = self._users, self._tags, self._random
        ids = random.sample(range(len(tags)), _BATCH)
        rows = await self._timed("get of 25", _BATCH, users.get_many(ids))
        _expect("a get", rows, list(map(self._user, ids)))
        old = self._user(id := ids[0])
        tags[id] = tag = random.randrange(_TAGS)
        version = await self._timed("indexed put", 1, users.put(self._user(id)))
        _expect("a get", await self._timed("get", 1, users.get(id)), self._user(id))
        past = await self._timed("get of the past", 1, users.get(id, at=version - 1))
        _expect("a get of the past", past, old)
        tagged = [id for id, each in enumerate(tags) if each == tag]
        found = await self._timed("query", len(tagged), _ids(users.query("by_tag", prefix=tag)))
        _expect("a query", sorted(found), tagged)

    async def _use_queue(self) -> None:
        """The scan begins at the table's start, where every deleted job once was."""
        await self._timed("put at the tail", _BATCH, self._enqueue(_BATCH))
        head = await self._timed("scan of the head", _BATCH, _ids(self._jobs.scan(limit=_BATCH)))
        _expect("a scan of the head", head, list(range(self._head, self._head + _BATCH)))
        await self._timed("delete at the head", _BATCH, self._jobs.delete_many(head))
        self._head += _BATCH

    async def _enqueue(self, count: int) -> None:
        ids = range(self._tail, self._tail + count)
        await self._jobs.put_many({"id": id, "text": _TEXT} for id in ids)
        self._tail += count

    async def _follow_queue(self) -> None:
        """A feed shows each job come and go, so it never has more than the queue does."""
        waiting = set[Any]()
        while not self.is_over:
            for change in await self._feed.poll(wait=1):
                waiting ^= {change.key}
            if len(waiting) > _BACKLOG + _BATCH:
                raise WrongAnswer("the queue's feed")
            await asyncio.sleep(0.5)

    async def _use_sessions(self) -> None:
        ids = range(self._sessions_made, self._sessions_made + _BATCH)
        rows = [{"id": id, "user": self._random.randrange(_USERS), "text": _TEXT} for id in ids]
        await self._timed("put with a TTL", _BATCH, self._sessions.put_many(rows))
        self._sessions_made += _BATCH
        self._expiring.append((time.monotonic() + self._ttl_s + 1, ids[0]))
        if self._expiring[0][0] < time.monotonic():
            gone = self._sessions.get(self._expiring.popleft()[1])
            _expect("an expired row", await self._timed("get of an expired row", 1, gone), None)

    async def _transfer(self) -> None:
        ids, accounts = self._random.sample(range(_ACCOUNTS), 2), self._accounts

        async def move(tx: aio.Transaction) -> None:
            rows = await tx.get_many(accounts, ids)
            _expect("a transfer", rows, [{"id": id, "cents": self._balances[id]} for id in ids])
            for id, cents in zip(ids, (-1, 1), strict=True):
                tx.update(accounts, id, add={"cents": cents})

        transaction: Awaitable[None] = self._db.transact(move)
        await self._timed("transaction", 4, transaction)
        self._balances[ids[0]] -= 1
        self._balances[ids[1]] += 1

    def _user(self, id: int) -> dict[str, Any]:
        return {"id": id, "tag": self._tags[id], "text": _TEXT}


async def _ids(rows: aio.Scan[Any]) -> list[int]:
    return [row["id"] async for row in rows]


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongAnswer(what)
