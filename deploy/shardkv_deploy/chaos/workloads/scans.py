"""Scans run while rows come and go, and must give each unchanged row once, in order."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from shardkv import Database, Table
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain

KEYS = 400  # The even ones never change.
PARTITIONS = 5
PAGE_ROWS = 40
SCAN_SHARE = 0.4


class Scans(Workload):
    pause_seconds = 0.08

    def create(self, db: Database) -> Table:
        self._wrong: list[str] = []
        boundaries = [(key,) for key in range(0, KEYS, KEYS // PARTITIONS)][1:]
        table = db.create_table(self.name, range="key:int", split_at=boundaries)
        table.put_many({"key": key} for key in range(0, KEYS, 2))
        return table

    def step(self, caller: Caller) -> None:
        random, table = caller.random, caller.table
        key = random.randrange(1, KEYS, 2)
        if random.random() < SCAN_SHARE:
            low, high = sorted(random.sample(range(KEYS + 1), 2))
            reverse, paged = random.random() < 0.5, random.random() < 0.5
            self._record_scan(caller.name, table, range(low, high), reverse, paged)
        elif random.random() < 0.5:
            self.attempt(caller.name, key, "put", partial(table.put, {"key": key}))
        else:
            self.attempt(caller.name, key, "delete", partial(table.delete, key))

    def check(self) -> Iterator[str]:
        if self._record_scan("last scan", self.table, range(KEYS), False, False) != "ok":
            yield "the table cannot be scanned"
        yield from complain("wrong scans", self._wrong)

    def _record_scan(
        self, caller: str, table: Table, keys: range, reverse: bool, paged: bool
    ) -> str:
        call = f"{'reverse ' * reverse}{'paged ' * paged}scan of {keys}"
        entry = self.attempt(caller, None, call, partial(_scan, table, keys, reverse, paged))
        if entry.outcome == "ok" and (flaw := _flaw(keys, entry.result[:: -1 if reverse else 1])):
            self._wrong.append(f"{call} by {caller} {flaw}")
        return entry.outcome


def _scan(table: Table, keys: range, reverse: bool, paged: bool) -> list[int]:
    if not paged:
        return [row["key"] for row in table.scan(gte=keys.start, lt=keys.stop, reverse=reverse)]
    found: list[int] = []
    cursor = None
    while len(found) <= KEYS:  # Cursors that go round in a circle show as repeated rows.
        page = table.scan_page(
            gte=keys.start, lt=keys.stop, reverse=reverse, limit=PAGE_ROWS, cursor=cursor
        )
        found += [row["key"] for row in page.rows]
        if (cursor := page.cursor) is None:
            break
    return found


def _flaw(keys: range, found: list[int]) -> str:
    if any(left >= right for left, right in pairwise(found)):
        return "repeated rows or gave them out of order"
    if outside := [key for key in found if key not in keys]:
        return f"gave {outside[0]}"
    if missed := {key for key in keys if key % 2 == 0}.difference(found):
        return f"missed {min(missed)}"
    return ""
