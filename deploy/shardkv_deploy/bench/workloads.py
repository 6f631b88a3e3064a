"""What a caller does, the same for every store. Every answer is compared with the whole right one.

Each put writes a new value. A get must not return one that is out of date, and `check` reads every
changed row afterwards.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count, cycle
from typing import TypeAlias

from shardkv_deploy.bench.data import Dataset, Row, key_of, number_of, row_of
from shardkv_deploy.bench.puts import Puts
from shardkv_deploy.bench.store import Table
from shardkv_proto.errors import Error

BATCH_KEYS = 100
SCAN_ROWS = 1_000


class WrongAnswer(Error):
    def __init__(self, question: str) -> None:
        super().__init__(f"wrong answer to {question}, so no figure is reported")


class Steps:
    """Single steps on one loaded table, shared by all its callers. Each returns what it counts."""

    def __init__(self, table: Table, data: Dataset) -> None:
        self.chance = cycle(data.chances).__next__
        self._table = table
        self._rows = list(data.rows)  # As of the last `check`.
        self._inserted: list[Row] = []
        self._puts = Puts()
        self._unused = count(len(data.rows)).__next__
        self._rank = cycle(data.ranks).__next__
        self._popular = cycle(data.popular).__next__
        self._length = cycle(data.lengths).__next__

    async def get(self) -> int:
        row = self._rows[self._popular()]
        floor = self._puts.floors.get(key := row["key"], 0)
        if not self._puts.allows(row, floor, await self._table.get(key)):
            raise WrongAnswer(f"a get of {key}")
        return 1

    async def get_latest(self) -> int:
        rank, inserted = self._rank(), len(self._inserted)
        row = self._inserted[-1 - rank] if rank < inserted else self._rows[inserted - 1 - rank]
        if await self._table.get(row["key"]) != row:
            raise WrongAnswer(f"a get of {row['key']}")
        return 1

    async def get_batch(self) -> int:
        rows = [self._rows[self._popular()] for _ in range(BATCH_KEYS)]
        if await self._table.get_many([row["key"] for row in rows]) != rows:
            raise WrongAnswer(f"a get of {BATCH_KEYS} keys")
        return BATCH_KEYS

    async def put(self) -> int:
        row, began = self._puts.begin(self._rows[self._popular()])
        await self._table.put(row)
        self._puts.end(row["key"], began)
        return 1

    async def insert(self) -> int:
        row = row_of(self._unused())
        await self._table.put(row)
        self._inserted.append(row)
        return 1

    async def get_and_put(self) -> int:
        row = self._rows[self._popular()]
        floor = self._puts.floors.get(key := row["key"], 0)
        if not self._puts.allows(row, floor, found := await self._table.get(key)):
            raise WrongAnswer(f"a get of {key}")
        row, began = self._puts.begin(found)
        await self._table.put(row)
        self._puts.end(key, began)
        return 1

    async def scan_short(self) -> int:
        await self._scan(self._length())
        return 1

    async def scan_long(self) -> int:
        return await self._scan(SCAN_ROWS)

    async def check(self) -> None:
        """Read back every row that was put, while nobody calls. Later steps expect those rows."""
        keys = list(self._puts.floors)
        for key, found in zip(keys, await self._get_all(keys), strict=True):
            number = number_of(key)
            if not (found and self._puts.allows(self._rows[number], self._puts.floors[key], found)):
                raise WrongAnswer(f"a get of {key} after its puts")
            self._rows[number] = dict(found)
        self._puts.clear()
        if await self._get_all([row["key"] for row in self._inserted]) != self._inserted:
            raise WrongAnswer("a get of the rows just inserted")

    async def _get_all(self, keys: list[str]) -> list[Row | None]:
        batches = (keys[first : first + BATCH_KEYS] for first in range(0, len(keys), BATCH_KEYS))
        return [row for batch in batches for row in await self._table.get_many(batch)]

    async def _scan(self, length: int) -> int:
        start = self._popular()
        rows = self._rows[start : start + length]
        if await self._table.scan(key_of(start), key_of(start + len(rows))) != rows:
            raise WrongAnswer(f"a scan of {len(rows)} rows from {key_of(start)}")
        return len(rows)


Step: TypeAlias = Callable[[Steps], Awaitable[int]]


@dataclass(frozen=True, slots=True)
class Workload:
    read: Step = Steps.get
    write: Step = Steps.put
    write_share: float = 0.0
    callers: int = 64
    unit: str = "ops"
    ordered: bool = False  # It scans, and so needs a table in key order.


WORKLOADS = {
    "a": Workload(write_share=0.5),
    "b": Workload(write_share=0.05),
    "c": Workload(),
    "d": Workload(Steps.get_latest, Steps.insert, 0.05),
    "e": Workload(Steps.scan_short, Steps.insert, 0.05, ordered=True),
    "f": Workload(write=Steps.get_and_put, write_share=0.5),
    "put": Workload(write_share=1.0),
    "batch-get": Workload(Steps.get_batch, callers=8, unit="keys"),
    "scan": Workload(Steps.scan_long, callers=4, unit="rows", ordered=True),
    "lone-get": Workload(callers=1),
    "lone-put": Workload(write_share=1.0, callers=1),
}
# These run to a number of rows, not for a time. With each: whether its table is in key order.
LOADS = {"load": False, "ordered-load": True}
