"""What every workload shares: callers, and a history of what each asked and was told."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, Literal

from msgspec import Struct

from shardkv import Conflict, Database, OutcomeUnknown, Table, Unavailable

Outcome = Literal["ok", "conflict", "unavailable", "unknown"]

SHOWN_MAX = 5


@dataclass(frozen=True)
class Caller:
    """One thread, which makes one call at a time."""

    name: str
    db: Database
    table: Table
    random: Random


class Entry(Struct, frozen=True):
    caller: str
    key: Any
    call: Any
    outcome: Outcome
    result: Any  # For "unknown" the request id, and for a refusal the reason.
    start: float
    end: float


class Workload(ABC):
    """`step` is called from many threads at once, and `check` after they have all ended."""

    threads_per_client = 1
    pause_seconds = 0.04  # Between steps, on average. The cluster shares this machine.

    def __init__(
        self, db: Database, name: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.db = db
        self.name = name
        self.clock = clock
        self.history: list[Entry] = []
        self.serials = count(1)
        self.table = self.create(db)

    @abstractmethod
    def create(self, db: Database) -> Table: ...

    @abstractmethod
    def step(self, caller: Caller) -> None: ...

    @abstractmethod
    def check(self) -> Iterator[str]:
        """What is wrong, judging by the history and by the table in a healed cluster."""

    def attempt(self, caller: str, key: object, call: object, make: Callable[[], object]) -> Entry:
        """Make a call and record it. No fault excuses any error but these three."""
        outcome: Outcome
        start = self.clock()
        try:
            outcome, result = "ok", make()
        except Conflict as error:
            outcome, result = "conflict", str(error)
        except Unavailable as error:
            outcome, result = "unavailable", str(error)
        except OutcomeUnknown as error:
            outcome, result = "unknown", error.request_id
        entry = Entry(caller, key, call, outcome, result, start, self.clock())
        self.history.append(entry)
        return entry


def complain(what: str, culprits: Collection[Any]) -> Iterator[str]:
    """One problem, with the first few culprits, unless there are none."""
    if culprits:
        shown = ", ".join(map(str, sorted(culprits)[:SHOWN_MAX]))
        yield f"{what} ({len(culprits)}): {shown}{', ...' if len(culprits) > SHOWN_MAX else ''}"
