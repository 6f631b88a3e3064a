"""Every write is of a new row, so none can hide another that was lost or should not be there."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardkv import Database, PartialWrite, Table
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain

BULK_SHARE = 0.2
BULK_ROWS = 20


class Inserts(Workload):
    def create(self, db: Database) -> Table:
        return db.create_table(self.name, hash="key:int")

    def step(self, caller: Caller) -> None:
        if caller.random.random() < BULK_SHARE:
            keys = [next(self.serials) for _ in range(BULK_ROWS)]
            self.attempt(caller.name, keys, "put_many", lambda: _put_many(caller.table, keys))
        else:
            key = next(self.serials)
            self.attempt(caller.name, [key], "put", lambda: _put(caller.table, key))

    def check(self) -> Iterator[str]:
        fates: dict[str, set[int]] = {"ok": set(), "unavailable": set(), "unknown": set()}
        for entry in self.history:
            parts = entry.result if entry.outcome == "ok" else {entry.outcome: entry.key}
            for fate, keys in parts.items():
                fates[fate].update(keys)
        rows = list(self.table.scan())
        found = Counter(row["key"] for row in rows)
        yield from complain("acknowledged rows lost", fates["ok"] - found.keys())
        yield from complain("rows written though Unavailable", fates["unavailable"] & found.keys())
        yield from complain("rows that nobody wrote", found.keys() - set().union(*fates.values()))
        yield from complain("rows scanned twice", [key for key in found if found[key] > 1])
        yield from complain("rows altered", [r["key"] for r in rows if dict(r) != _row(r["key"])])


def _row(key: int) -> dict[str, Any]:
    return {"key": key, "text": f"row {key} " * (key % 40)}


def _put(table: Table, key: int) -> dict[str, list[int]]:
    # The condition fails if a retry runs as a second write, and no workload expects that error.
    table.put(_row(key), if_absent=True)
    return {"ok": [key]}


def _put_many(table: Table, keys: list[int]) -> dict[str, list[int]]:
    rows = map(_row, keys)
    try:
        table.put_many(rows)
    except PartialWrite as error:
        failed = [row["key"] for row in (*error.failed, *rows)]
        unknown = [row["key"] for row in error.in_doubt]
        applied = [key for key in keys if key not in failed + unknown]
        return {"ok": applied, "unavailable": failed, "unknown": unknown}
    return {"ok": keys}
