"""What simulated clients do, and what must be true of it afterwards."""

from itertools import count

from msgspec.structs import replace

from shardkv.expressions import condition_of, update_of
from shardkv_deploy.chaos import row_model as model
from shardkv_deploy.chaos.linearizability import Operation, find_violation
from shardkv_proto.encoding.rows import encode_row, fields_of, version_of
from shardkv_proto.errors import ConditionFailed, NotFound, OutcomeUnknown, Unavailable
from shardkv_proto.expressions.conditions import encode_where
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import ABSENT, Kind, Outcome, Write
from tests.simulation.world import SimulationFailure


class Registers:
    """Gets, puts, deletes and adds on a few keys must be linearizable.

    So must their conditions on versions and values, and the rows that they give back.
    A write that ended in Unavailable is left out of the history, so it must not show.
    """

    KEYS = (10, 11, 50, 90)
    CLIENTS = 3

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._histories = {key: [] for key in self.KEYS}
        self._versions = dict.fromkeys(self.KEYS, ABSENT)
        self._last_values = dict.fromkeys(self.KEYS, 0)
        self._values = count(1000, 1000)

    def activities(self):
        return [self._work] * self.CLIENTS

    def _work(self, client):
        random = self._world.random
        while self._cluster.is_working:
            keys = random.sample(self.KEYS, random.choice([1, 1, 1, 2, 3]))
            if self._world.chance(0.5):
                yield from self._get(client, keys[0])
            else:
                yield from self._write(client, {key: self._choose_write(key) for key in keys})
            yield random.expovariate(1 / 0.12) if self._world.chance(0.7) else 0.0001

    def final_activity(self, client):
        """Every key must be readable and writable again."""
        for key in self.KEYS:
            read = yield from self._get(client, key)
            written = yield from self._write(client, {key: model.Add(1, upsert=True)})
            if not (read and written):
                raise SimulationFailure(f"key {key} is unavailable in a healed cluster")

    def _choose_write(self, key):
        value, version, seen = next(self._values), self._versions[key], self._last_values[key]
        return self._world.random.choice(
            [
                model.Put(value),
                model.Put(value, return_old=True),
                model.Put(value, version),
                model.Put(value, ABSENT),
                model.Put(value, where=("=", seen)),
                model.Put(value, where=("!=", seen), return_old=True),
                model.Delete(),
                model.Delete(where=("=", seen), return_old=True),
                model.Add(-1, where=(">=", seen)),  # Takes one from stock, if no one else has.
                model.Add(-1, where=(">=", seen)),
                model.Add(1),
                model.Add(1, upsert=True),
                model.Add(1, upsert=True),
            ]
        )

    def _get(self, client, key):
        table, start = self._cluster.table, self._world.now
        stored = yield from client.get(table, table.schema.position([key]))
        if isinstance(stored, Unavailable):
            return False
        self._record(client, key, model.Get(), found(stored), start)
        return True

    def _write(self, client, calls):
        start = self._world.now
        verdicts = yield from self._send(client, calls)
        for (key, call), verdict in zip(calls.items(), verdicts, strict=True):
            self._world.mark(f"write: {type(verdict).__name__}")
            if not isinstance(verdict, Unavailable):
                self._record(client, key, call, _result(call, verdict), start)
        return all(isinstance(verdict, Outcome) for verdict in verdicts)

    def _send(self, client, calls):
        writes = [self._encode(i, key, call) for i, (key, call) in enumerate(calls.items())]
        return (yield from client.write(self._cluster.table, writes))

    def _encode(self, ordinal, key, call):
        schema = self._cluster.table.schema
        write = write_of(schema, {"key": key}, call)
        return replace(write, ordinal=ordinal, position=schema.position([key]))

    def _record(self, client, key, call, result, start):
        end = None if result is None else self._world.now
        self._histories[key].append(operation := Operation(call, result, start, end, client.name))
        self._versions[key] = getattr(result, "version", None) or self._versions[key]
        if isinstance(result, model.Found):
            self._last_values[key] = result.value
        elif isinstance(result, model.Done) and isinstance(call, model.Put):
            self._last_values[key] = call.value
        if result and getattr(call, "where", None):
            self._world.mark(f"where: {type(call).__name__} gave {type(result).__name__}")
        if self._world.trace:
            self._world.mark("operation", f"key {key}: {operation}")

    def check(self):
        for key, history in self._histories.items():
            if violation := find_violation(model.RowModel(), history):
                raise SimulationFailure(f"key {key} is not linearizable: {violation}")


def found(stored):
    if not stored:
        return model.Missing()
    return model.Found(fields_of(stored)["value"], version_of(stored))


def write_of(schema, key_columns, call):
    """It has yet to get its ordinal and position."""
    where = encode_where(condition_of([("value", *call.where)])) if call.where else b""
    if isinstance(call, model.Add):
        update = update_of(add={"value": call.amount}, upsert=call.upsert)
        return Write(0, b"", Kind.UPDATE, encode_update(schema, update), where=where)
    kind, body = Kind.DELETE, b""
    if isinstance(call, model.Put):
        kind, (_, body) = Kind.PUT, encode_row(schema, key_columns | {"value": call.value})
    return Write(0, b"", kind, body, call.if_version, where=where, returns_old=call.return_old)


def _result(call, verdict):
    match verdict:
        case Outcome() if isinstance(call, model.Add):
            return found(verdict.value)
        case Outcome():
            old = found(verdict.detail and verdict.detail.old) if call.return_old else None
            return model.Done(verdict.version if isinstance(call, model.Put) else None, old)
        case ConditionFailed(row=None):
            return model.Refused(model.Missing())
        case ConditionFailed(row=row):
            return model.Refused(model.Found(row["value"], row.version))
        case NotFound():
            return model.Missing()
        case OutcomeUnknown():
            return None
    raise SimulationFailure(f"{call} ended in {verdict!r}")


class Scans:
    """A scan gives, once each and in order, every row that was acknowledged before it began."""

    KEYS = range(3, 100, 6)

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._acknowledged = set()

    def activities(self):
        return [self._work]

    def _work(self, client):
        table = self._cluster.table
        rows = [encode_row(table.schema, {"key": key}) for key in self.KEYS]
        writes = [Write(i, position, Kind.PUT, body) for i, (position, body) in enumerate(rows)]
        verdicts = yield from client.write(table, writes)
        pairs = zip(self.KEYS, verdicts, strict=True)
        self._acknowledged = {key for key, verdict in pairs if isinstance(verdict, Outcome)}
        while self._cluster.is_working:
            yield from self._scan(client)
            yield self._world.random.expovariate(1)

    def final_activity(self, client):
        if not (yield from self._scan(client)):
            raise SimulationFailure("a scan is unavailable in a healed cluster")

    def _scan(self, client):
        reverse = self._world.chance(0.5)
        rows = yield from client.scan(self._cluster.table, reverse, page_rows=4)
        if isinstance(rows, Unavailable):
            return False
        keys = [fields_of(stored)["key"] for stored in rows]
        if keys != sorted(set(keys), reverse=reverse) or not self._acknowledged <= set(keys):
            raise SimulationFailure(f"a scan gave {keys}, not {sorted(self._acknowledged)}")
        self._world.mark("scan")
        return True

    def check(self):
        """Each scan was checked as it ended."""


WORKLOADS = [Registers, Scans]
