"""Callers add 1 to a few rows, and every add must count once however often it is sent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from shardkv import Database, Table
from shardkv_deploy.chaos.workloads.base import Caller, Entry, Workload, complain
from shardkv_proto.limits import OUTCOME_RETENTION_MS

KEYS = 8
RESEND_SHARE = 0.05

# An add in doubt for longer than this may rightly stay in doubt for good.
REMEMBERED_SECONDS = OUTCOME_RETENTION_MS / 1000 / 2


class Counters(Workload):
    def create(self, db: Database) -> Table:
        self._in_doubt: SimpleQueue[Entry] = SimpleQueue()
        return db.create_table(self.name, hash="key:int")

    def step(self, caller: Caller) -> None:
        if caller.random.random() < RESEND_SHARE:
            with suppress(Empty):
                self._resend(caller.name, caller.table, self._in_doubt.get_nowait())
        entry = self._add(caller.name, caller.table, caller.random.randrange(KEYS))
        if entry.outcome == "unknown":
            self._in_doubt.put(entry)

    def _add(self, caller: str, table: Table, key: int, request_id: str | None = None) -> Entry:
        def add() -> object:
            return table.update(key, add={"n": 1}, upsert=True, request_id=request_id)["n"]

        return self.attempt(caller, key, f"resend {request_id}" if request_id else "add", add)

    def _resend(self, caller: str, table: Table, first: Entry) -> None:
        if self._add(caller, table, first.key, first.result).outcome != "ok":
            self._in_doubt.put(first)

    def _take_doubts(self) -> list[Entry]:
        return [self._in_doubt.get() for _ in range(self._in_doubt.qsize())]

    def check(self) -> Iterator[str]:
        doubts = self._take_doubts()
        yield from self._compare("before resending", doubts)
        for first in doubts:
            self._resend("last resend", self.table, first)
        doubts = self._take_doubts()
        yield from self._compare("after resending", doubts)
        recent = [e.result for e in doubts if self.clock() - e.start < REMEMBERED_SECONDS]
        yield from complain("adds still in doubt in a healthy cluster", recent)
        denied = [e.call for e in self.history if e.call != "add" and e.outcome == "unavailable"]
        yield from complain("adds in doubt that were then called Unavailable", denied)
        answers = Counter((e.key, e.result) for e in self.history if e.outcome == "ok")
        repeated = [answer for answer, times in answers.items() if times > 1]
        yield from complain("(key, count) given to more than one add", repeated)

    def _compare(self, when: str, doubts: list[Entry]) -> Iterator[str]:
        acknowledged = Counter(entry.key for entry in self.history if entry.outcome == "ok")
        unknown = Counter(entry.key for entry in doubts)
        for key, row in enumerate(self.table.get_many(range(KEYS))):
            value = row["n"] if row else 0
            if not acknowledged[key] <= value <= acknowledged[key] + unknown[key]:
                yield (
                    f"counter {key} is {value} {when}, with {acknowledged[key]} adds "
                    f"acknowledged and {unknown[key]} in doubt"
                )
