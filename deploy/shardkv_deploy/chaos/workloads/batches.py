"""An atomic batch writes a few new rows and counts itself, and must do all of that or none."""

from collections import Counter
from collections.abc import Iterator

from shardkv import ConditionFailed, Database, Table
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain

GROUPS = 8
PARTS = 3
DOOMED_SHARE = 0.15
TALLY = 0  # In place of a batch's number: the row that counts a group's batches.


class Batches(Workload):
    def create(self, db: Database) -> Table:
        table = db.create_table(
            self.name, hash="group:int", sort="batch:int,part:int", partitions=4
        )
        table.put_many(_row(group, TALLY, 0) | {"n": 0} for group in range(GROUPS))
        return table

    def step(self, caller: Caller) -> None:
        number, doomed = next(self.serials), caller.random.random() < DOOMED_SHARE
        call = "doomed" if doomed else "batch"
        self.attempt(caller.name, number, call, lambda: _write(caller.table, number, doomed))

    def check(self) -> Iterator[str]:
        rows = list(self.table.scan())
        parts = Counter(row["batch"] for row in rows if row["batch"] != TALLY)
        required = {e.key for e in self.history if e.outcome == "ok" and e.call == "batch"}
        allowed = {e.key for e in self.history if e.outcome != "unavailable" and e.call == "batch"}
        misjudged = [
            e.key for e in self.history if e.outcome == "ok" and e.result != (e.call == "batch")
        ]
        yield from complain("batches applied in part", [b for b in parts if parts[b] != PARTS])
        yield from complain("acknowledged batches lost", required - parts.keys())
        yield from complain("batches applied though refused", parts.keys() - allowed)
        yield from complain("batches whose condition was misjudged", misjudged)
        tallies = {row["group"]: row["n"] for row in rows if row["batch"] == TALLY}
        batches = Counter(number % GROUPS for number in parts)
        wrong = [group for group in range(GROUPS) if tallies.get(group) != batches[group]]
        yield from complain("groups whose tally differs from their batches", wrong)


def _row(group: int, number: int, part: int) -> dict[str, int]:
    return {"group": group, "batch": number, "part": part}


def _write(table: Table, number: int, doomed: bool) -> bool:
    """Whether the batch was applied. A doomed one ends with a condition that cannot hold."""
    group = number % GROUPS
    try:
        with table.atomic() as batch:
            for part in range(PARTS):
                batch.put(_row(group, number, part), if_absent=True)
            batch.update((group, TALLY, 0), add={"n": 1})
            if doomed:
                batch.put(_row(group, number, PARTS), if_version=1)
    except ConditionFailed:
        return False
    return True
