"""Callers fight over a few rows, and each row's history must be linearizable."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from shardkv import ConditionFailed, Database, NotFound, Table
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
        if entry.outcome == "unknown":
            self._open_writes[key] += 1
            if self._open_writes[key] == OPEN_WRITES_MAX:
                self._keys[slot] += KEYS

    def _choose(self, caller: Caller, key: int) -> Call:
        value, version = next(self.serials) * VALUE_SPACING, self._versions.get(key, 1)
        weights: dict[Call, int] = {
            Get(): 10,
            Put(value): 3,
            Put(value, version): 3,
            Put(value, ABSENT): 1,
            Add(1): 2,
            Add(1, upsert=True): 1,
            Delete(): 1,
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
                row = table.get(key)
                return Missing() if row is None else Found(row["value"], row.version)
            case Put():
                return Done(table.put({"key": key, "value": call.value}, **_condition(call)))
            case Delete():
                table.delete(key, **_condition(call))
                return Done()
            case Add():
                row = table.update(key, add={"value": call.amount}, upsert=call.upsert)
                return Found(row["value"], row.version)
    except ConditionFailed:
        return Refused()
    except NotFound:
        return Missing()


def _condition(call: Put | Delete) -> dict[str, Any]:
    if call.if_version == UNCONDITIONAL:
        return {}
    return {"if_absent": True} if call.if_version == ABSENT else {"if_version": call.if_version}
