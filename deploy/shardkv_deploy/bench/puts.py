"""The benchmark's puts, each of a new value, and what a read may therefore return."""

from itertools import count
from math import inf
from typing import Any

from shardkv_deploy.bench.data import Row

FIELD = "field0"  # As in YCSB, one field of the ten changes.
_CHARACTERS = 100


class Puts:
    """A value is out of date once a put that began after it was acknowledged has been as well.

    Time is a count of events. Threads may share it: a race can only let an old value pass.
    """

    def __init__(self) -> None:
        self.floors: dict[str, int] = {}  # By key: when its latest acknowledged put began.
        self._now = count(1).__next__
        self._acknowledged: dict[tuple[str, int], float] = {}  # By key and beginning.

    def begin(self, row: Row) -> tuple[Row, int]:
        began = self._now()
        self._acknowledged[row["key"], began] = inf
        return {**row, FIELD: str(began).ljust(_CHARACTERS, "-")}, began

    def end(self, key: str, began: int) -> None:
        self._acknowledged[key, began] = self._now()
        self.floors[key] = max(self.floors.get(key, 0), began)

    def allows(self, row: Row, floor: int, found: Any) -> bool:
        """Whether a read that began at `floor` may give `found`. `row` came before all puts."""
        if found == row:
            return not floor
        if not isinstance(found, dict) or found != {**row, FIELD: found.get(FIELD)}:
            return False
        began = str(found[FIELD]).rstrip("-")
        return began.isdecimal() and self._acknowledged.get((row["key"], int(began)), 0) > floor

    def clear(self) -> None:
        self.floors.clear()
        self._acknowledged.clear()
