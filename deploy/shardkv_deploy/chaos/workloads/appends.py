"""Transactions read and append to a few lists in three tables, and must be strictly serializable.

The keys in use move on as the run goes. So lists stay short, and scans keep meeting new rows.
"""

from collections.abc import Iterator
from functools import partial
from random import Random

from shardkv import Database, Row, Table, Transaction
from shardkv_deploy.chaos import serializability
from shardkv_deploy.chaos.serializability import Append, Read, find_anomaly
from shardkv_deploy.chaos.workloads.base import Caller, Outcome, Workload

KEYS_IN_USE = 6  # In each table.
SERIALS_A_KEY = 60  # After so many, a new key comes into use and the oldest goes out.
GROUPS = 3
STEPS_MAX = 4
SHARES = {"transaction": 14, "atomic": 2, "get": 2, "update": 2}
STEP_SHARES = {"get": 3, "scan": 1, "update": 3, "put": 2}

OUTCOMES: dict[Outcome, serializability.Outcome] = {
    "ok": "committed",
    "conflict": "aborted",
    "unavailable": "aborted",
    "unknown": "unknown",
}

Steps = list[Append | Read]


class Appends(Workload):
    pause_seconds = 0.06

    def create(self, db: Database) -> Table:
        tables = [
            db.create_table(self.name, range="key:int,group:int", split_at=[KEYS_IN_USE // 2]),
            db.create_table(f"{self.name}_hash", hash="key:int,group:int", partitions=3),
            db.create_table(
                f"{self.name}_compound", hash="group:int", sort="key:int", partitions=3
            ),
        ]
        self._names = [table.name for table in tables]
        return tables[0]

    def step(self, caller: Caller) -> None:
        first = next(self.serials) // SERIALS_A_KEY
        keys, steps = range(first, first + KEYS_IN_USE), Steps()
        kind = caller.random.choices(list(SHARES), list(SHARES.values()))[0]
        self.attempt(caller.name, kind, steps, partial(self._call, caller, kind, keys, steps))

    def _call(self, caller: Caller, kind: str, keys: range, steps: Steps) -> None:
        random, tables = caller.random, [*map(caller.db.table, self._names)]
        table, key = random.choice(tables), random.choice(keys)
        match kind:
            case "get":
                steps.append(_read(table, key, table.get(_key(table, key))))
            case "update":
                table.update(_key(table, key), append=self._append(table, key, steps), upsert=True)
            case "atomic":
                with table.atomic() as batch:
                    for key in random.choices(keys, k=STEPS_MAX):
                        items = self._append(table, key, steps)
                        batch.update(_key(table, key), append=items, upsert=True)
            case "transaction":
                with caller.db.transaction() as tx:
                    for table in random.choices(tables, k=random.randint(1, STEPS_MAX)):
                        self._take_step(tx, random, table, keys, steps)

    def _take_step(
        self, tx: Transaction, random: Random, table: Table, keys: range, steps: Steps
    ) -> None:
        key = random.choice(keys)
        match random.choices(list(STEP_SHARES), list(STEP_SHARES.values()))[0]:
            case "get":
                steps.append(_read(table, key, tx.get(table, _key(table, key))))
            case "scan":
                if table.name == self.name:
                    scanned, rows = range(key, key + 2), tx.scan(table, gte=key, lt=key + 2)
                elif table.schema.ordered:
                    scanned = range(key, keys.stop, GROUPS)
                    rows = tx.scan(table, prefix=key % GROUPS, gte=key, lt=keys.stop)
                else:
                    scanned, rows = keys, tx.scan(table)
                found = {row["key"]: row for row in rows}
                steps += [_read(table, each, found.get(each)) for each in scanned]
            case "update":
                items = self._append(table, key, steps)
                tx.update(table, _key(table, key), append=items, upsert=True)
            case "put":
                steps.append(read := _read(table, key, tx.get(table, _key(table, key))))
                elements = [*read.elements, *self._append(table, key, steps)["items"]]
                tx.put(table, {"key": key, "group": key % GROUPS, "items": elements})

    def _append(self, table: Table, key: int, steps: Steps) -> dict[str, list[int]]:
        element = next(self.serials)
        steps.append(Append(f"{table.name}/{key}", element))
        return {"items": [element]}

    def check(self) -> Iterator[str]:
        keys = range(next(self.serials) // SERIALS_A_KEY + KEYS_IN_USE)
        start, last = self.clock(), Steps()
        for table in map(self.db.table, self._names):
            rows = table.get_many([_key(table, key) for key in keys])
            last += [_read(table, key, row) for key, row in zip(keys, rows, strict=True)]
        # In a healed cluster a commit that is in doubt may still arrive, so each read stands alone.
        history = [
            serializability.Transaction([read], "committed", start, self.clock(), "last")
            for read in last
        ]
        history += [
            serializability.Transaction(e.call, OUTCOMES[e.outcome], e.start, e.end, e.caller)
            for e in self.history
        ]
        if anomaly := find_anomaly(history):
            yield f"not strictly serializable: {anomaly}"


def _key(table: Table, key: int) -> tuple[int, ...]:
    return tuple(key if name == "key" else key % GROUPS for name in table.schema.names)


def _read(table: Table, key: int, row: Row | None) -> Read:
    return Read(f"{table.name}/{key}", tuple(row["items"]) if row else ())
