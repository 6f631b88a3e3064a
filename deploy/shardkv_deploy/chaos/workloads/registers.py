"""Callers fight over a few rows, and each row's history must be linearizable."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from shardkv import ConditionFailed, Database, NotFound, Row, Table
from shardkv_deploy.chaos.linearizability import Operation, Undecided, find_violation
from shardkv_deploy.chaos.probes import Probe, read_map
from shardkv_deploy.chaos.row_model import (
    Add,
    Call,
    Delete,
    Done,
    Found,
    Get,
    Missing,
    Put,
    Refused,
    Result,
    RowModel,
    RowOperation,
)
from shardkv_deploy.chaos.workloads.base import Caller, Workload, complain
from shardkv_proto.operations import ABSENT, UNCONDITIONAL

KEYS = 6
PROBE_SHARE = 0.2
VALUE_SPACING = 1_000_000  # Adds never turn one put's value into another's.

# Each write left open widens the checker's search, so a key with this many gives way to a new one.
OPEN_WRITES_MAX = 6


class Registers(Workload):
    threads_per_client = 3
    pause_seconds = 0.03

    def create(self, db: Database) -> Table:
        self._keys = list(range(KEYS))
        self._open_writes: Counter[int] = Counter()
        self._versions: dict[int, int] = {}  # The last seen, which conditions quote.
        self._values: dict[int, int] = {}
        nodes = read_map(db.status().routers[0].address).nodes.values()
        self._probes = [Probe(node) for node in nodes]
        return self.create_table(db)

    def create_table(self, db: Database) -> Table:
        return db.create_table(self.name, hash="key:int")

    def step(self, caller: Caller) -> None:
        slot = caller.random.randrange(KEYS)
        key = self._keys[slot]
        if caller.random.random() < PROBE_SHARE:
            # Clients soon learn of a new primary. This goes on asking the old one.
            probe = caller.random.choice(self._probes)
            read = partial(probe.read, self.table, key)
            self.attempt(f"probe of {probe.node.name}", key, Get(), read)
            return
        call = self._choose(caller, key)
        entry = self.attempt(caller.name, key, call, partial(_perform, caller.table, key, call))
        if isinstance(entry.result, Found | Done) and entry.result.version:
            self._versions[key] = entry.result.version
        if isinstance(entry.result, Found):
            self._values[key] = entry.result.value
        elif isinstance(entry.result, Done) and isinstance(call, Put):
            self._values[key] = call.value
        if entry.outcome == "unknown":
            self._open_writes[key] += 1
            if self._open_writes[key] == OPEN_WRITES_MAX:
                self._keys[slot] += KEYS

    def _choose(self, caller: Caller, key: int) -> Call:
        value, version = next(self.serials) * VALUE_SPACING, self._versions.get(key, 1)
        seen = self._values.get(key, 0)
        weights: dict[Call, int] = {
            Get(): 10,
            Put(value): 2,
            Put(value, return_old=True): 1,
            Put(value, version): 3,
            Put(value, ABSENT): 1,
            Put(value, where=("=", seen)): 1,
            Put(value, where=("!=", seen), return_old=True): 1,
            Add(-1, where=(">=", seen)): 3,  # Takes one from stock, if no one else has.
            Add(1): 2,
            Add(1, upsert=True): 1,
            Delete(): 1,
            Delete(where=("=", seen), return_old=True): 1,
            Delete(version): 1,
        }
        return caller.random.choices(list(weights), list(weights.values()))[0]

    def check(self) -> Iterator[str]:
        last_reads = [
            self.attempt("last read", key, Get(), partial(_perform, self.table, key, Get()))
            for key in {entry.key for entry in self.history}
        ]
        yield from complain("unreadable keys", [e.key for e in last_reads if e.outcome != "ok"])
        histories: dict[int, list[RowOperation]] = defaultdict(list)
        for entry in self.history:
            # A write that was Unavailable is left out, so any trace of it is a violation.
            if entry.outcome != "unavailable":
                result, end = (entry.result, entry.end) if entry.outcome == "ok" else (None, None)
                histories[entry.key].append(
                    Operation(entry.call, result, entry.start, end, entry.caller)
                )
        for key, history in sorted(histories.items()):
            try:
                if violation := find_violation(RowModel(), history):
                    yield f"key {key} is not linearizable: {violation}"
            except Undecided as error:
                yield f"key {key} could not be checked: {error}"


def _perform(table: Table, key: int, call: Call) -> Result:
    try:
        match call:
            case Get():
                return _sight(table.get(key))
            case Put():
                row = {"key": key, "value": call.value}
                if call.return_old:
                    return Done(old=_sight(table.put(row, return_old=True, **_conditions(call))))
                return Done(table.put(row, **_conditions(call)))
            case Delete() if call.return_old:
                return Done(old=_sight(table.delete(key, return_old=True, **_conditions(call))))
            case Delete():
                table.delete(key, **_conditions(call))
                return Done()
            case Add():
                add = {"value": call.amount}
                return _sight(table.update(key, add=add, upsert=call.upsert, **_conditions(call)))
    except ConditionFailed as failure:
        return Refused(_sight(failure.row))
    except NotFound:
        return Missing()


def _sight(row: Row | None) -> Found | Missing:
    return Missing() if row is None else Found(row["value"], row.version)


def _conditions(call: Put | Delete | Add) -> dict[str, Any]:
    where = {"where": [("value", *call.where)]} if call.where else {}
    if isinstance(call, Add) or call.if_version == UNCONDITIONAL:
        return where
    if call.if_version == ABSENT:
        return where | {"if_absent": True}
    return where | {"if_version": call.if_version}
