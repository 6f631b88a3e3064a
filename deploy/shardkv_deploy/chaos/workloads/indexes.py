"""Rows change their indexed value while the table and its indexes are split, moved and rebuilt.

Every query must find the acknowledged write that still stands, and nothing that does not match.
"""

import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from shardkv import ConditionFailed, Database, NotFound, Table
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import entries_name

KEYS = 120
TAGS = 8
RESHAPE_SHARE = 0.06
INDEXES: dict[str, dict[str, Any]] = {
    "local": {"on": "tag:int", "scope": "local"},
    "global": {"on": "tag:int", "scope": "global"},
    "async": {"on": "about.tag:int", "scope": "global", "asynchronous": True},
    "local_elements": {"on": "tags[]:int", "scope": "local"},
    "global_elements": {"on": "tags[]:int", "scope": "global"},
}
LATE = "late"  # Built again and again, under the faults.


def _row(key: int, tag: int) -> dict[str, Any]:
    """Every index has it first under its tag. Of its other elements, a new tag keeps one."""
    return {"key": key, "tag": tag, "about": {"tag": tag}, "tags": [TAGS + tag, tag, 2 * TAGS, tag]}


class Indexes(Workload):
    pause_seconds = 0.1

    def create(self, db: Database) -> Table:
        self._db = db
        self._operator = threading.Lock()  # It is patient, so only one caller at a time plays it.
        self._missed: list[str] = []
        self._false: list[str] = []
        table = db.create_table(self.name, range="key:int", split_at=[KEYS // 3, 2 * KEYS // 3])
        table.put_many(_row(key, key % TAGS) for key in range(KEYS))
        self._indexes = {
            name: table.create_index(name, **options) for name, options in INDEXES.items()
        }
        return table

    def step(self, caller: Caller) -> None:
        random, table = caller.random, caller.table
        key, tag = random.randrange(KEYS), random.randrange(TAGS)
        name = random.choice(list(INDEXES))
        if random.random() < RESHAPE_SHARE and self._operator.acquire(blocking=False):
            change = random.choice([self._split, self._split, self._split, self._rebuild])
            self.attempt(caller.name, name, change.__name__, partial(change, caller, name, key))
            self._operator.release()
        elif random.random() < 0.1:
            self.attempt(caller.name, key, "delete", partial(table.delete, key))
        else:
            row = _row(key, tag)
            put = self.attempt(caller.name, key, f"put {tag}", partial(table.put, row))
            if put.outcome == "ok":
                look = partial(self._look_for, table, name, row, put.result)
                self.attempt(caller.name, key, f"query {name} for {tag}", look)

    def _look_for(self, table: Table, name: str, row: dict[str, Any], version: int) -> list[int]:
        found = list(table.query(name, prefix=row["tag"], wait=True))
        self._false += [f"{name} gave {each}" for each in found if each["tag"] != row["tag"]]
        if row not in found and (now := table.get(row["key"])) and now.version == version:
            self._missed.append(f"{name} lacked {row} at version {version}")
        return [each["key"] for each in found]

    def _subject(self, name: str) -> str:
        """A local index is split with its table."""
        return self.name if self._indexes[name].scope == "local" else entries_name(self.name, name)

    def _split(self, caller: Caller, name: str, key: int) -> None:
        position = self.table.schema.position([key])
        index = self._indexes[name]
        entry = caller.random.choice(index.entries(position, _row(key, key % TAGS)))
        boundary = position if index.scope == "local" else entry
        with suppress(ConditionFailed):
            self._db.admin(admin.SplitPartition(self._subject(name), boundary))

    def _rebuild(self, caller: Caller, name: str, key: int) -> None:
        with suppress(NotFound):
            caller.table.drop_index(LATE)
        with suppress(ConditionFailed):  # An earlier command in doubt may have landed since.
            caller.table.create_index(LATE, wait=False, **INDEXES[name])

    def check(self) -> Iterator[str]:
        table = self.table
        yield from complain("acknowledged writes not found", self._missed)
        yield from complain("rows that do not match", self._false)
        rows = sorted(table.scan(), key=lambda row: row["tag"])
        for info in table.indexes():
            options: dict[str, Any] = {"scope": info.scope, "asynchronous": info.asynchronous}
            table.create_index(info.name, on=info.on, exist_ok=True, **options)  # Awaits its build.
            if list(table.query(info.name, wait=True)) != rows:
                yield f"index {info.name} does not give the table's rows"
            if not (result := table.verify_index(info.name)).ok:
                yield f"index verify: {info.name}: {result}"
