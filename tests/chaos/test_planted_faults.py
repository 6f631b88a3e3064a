"""Each workload passes a sound cluster, and catches a table or a client that lies to it."""

from contextlib import contextmanager
from random import Random

import pytest

from shardkv import ConditionFailed, Conflict, OutcomeUnknown, Unavailable
from shardkv_deploy.chaos.workloads import WORKLOADS, Caller

STEPS = 60


class Liar:
    """A real table, but for the methods that a subclass gets wrong."""

    def __init__(self, table):
        self.table = table
        self.memory = {}

    def __getattr__(self, name):
        return getattr(self.table, name)


class ReadsStale(Liar):
    def get(self, key):
        return self.memory.setdefault(key, self.table.get(key))


class IgnoresConditions(Liar):
    def put(self, row, return_old=False, **conditions):
        return self.table.put(row, return_old=return_old)


class IgnoresGuards(Liar):
    def update(self, key, where=None, **options):
        return self.table.update(key, **options)


class FailsWithoutTheRow(Liar):
    def put(self, row, **options):
        try:
            return self.table.put(row, **options)
        except ConditionFailed:
            raise ConditionFailed("planted") from None


class ReturnsTheNewRow(Liar):
    def put(self, row, return_old=False, **conditions):
        version = self.table.put(row, **conditions)
        return self.table.get(row["key"]) if return_old else version


class WritesThoughUnavailable(Liar):
    def put(self, row, **conditions):
        self.table.put(row, **conditions)
        raise Unavailable("planted")


class LosesWrites(Liar):
    def put(self, row, **conditions):
        return 1


class AddsTwice(Liar):
    def update(self, key, **options):
        self.table.update(key, **options)
        return self.table.update(key, **options)


class ForgetsRequestIds(Liar):
    def update(self, key, request_id, **options):
        row = self.table.update(key, **options)
        if request_id is None:
            raise OutcomeUnknown("planted", "some id")
        return row


class SkipsRows(Liar):
    def scan(self, **options):
        return list(self.table.scan(**options))[2:]


class RepeatsARow(Liar):
    def scan(self, **options):
        rows = list(self.table.scan(**options))
        return rows + rows[-1:]


class LagsBehind(Liar):
    def query(self, index, **options):
        return self.memory.setdefault(
            options.get("prefix"), list(self.table.query(index, **options))
        )


class TrustsEntries(Liar):
    def query(self, index, **options):
        return [*self.table.query(index, **options), {"key": -1, "tag": -1}]


class ScansThePresent(Liar):
    def scan(self, at=None, **options):
        if at:
            self.table.delete_range(everything=True)  # As another caller might, just then.
        return self.table.scan(**options)


class HidesDeletes(Liar):
    def changes(self, **options):
        return (change for change in self.table.changes(**options) if change.new)


class RepeatsAChange(Liar):
    def changes(self, **options):
        changes = list(self.table.changes(**options))
        return changes + changes[-1:]


class EndsFeedsEarly(Liar):
    def changes(self, **options):
        return list(self.table.changes(**options))[:-1]


class LyingClient:
    """A real client, whose transactions are of the class `Transaction`."""

    Transaction = Liar

    def __init__(self, db):
        self.db = db
        self.memory = {}

    def __getattr__(self, name):
        return getattr(self.db, name)

    @contextmanager
    def transaction(self):
        with self.db.transaction() as tx:
            liar = self.Transaction(tx)
            liar.memory = self.memory
            yield liar

    def transact(self, function):
        with self.transaction() as tx:
            return function(tx)


class WritesAtOnce(LyingClient):
    class Transaction(Liar):
        def put(self, table, row, **options):
            table.put(row, **options)

        def update(self, table, key, **options):
            table.update(key, **options)


class MissesPhantoms(LyingClient):
    class Transaction(Liar):
        def scan(self, table, **options):
            return list(self.table.scan(table, **options))[:-1]


class ValidatesNothing(LyingClient):
    class Transaction(Liar):
        def get(self, table, key):
            return self.memory.setdefault((table.name, key), table.get(key))


class CommitsThoughInConflict(LyingClient):
    @contextmanager
    def transaction(self):
        with self.db.transaction() as tx:
            yield tx
        raise Conflict("planted")


class SettlesWrongly(LyingClient):
    def transact(self, function):
        if isinstance(result := self.db.transact(function), dict):  # An audit.
            return result
        raise OutcomeUnknown("planted", "some id")

    def settle(self, request_id):
        return None


def problems(db, name, kind, liar):
    workload = WORKLOADS[kind](db, name)
    if issubclass(liar, LyingClient):
        workload.db = liar(db)
    else:
        workload.table = liar(workload.table)
    caller = Caller("caller", workload.db, workload.table, Random(1))
    for _ in range(STEPS):
        workload.step(caller)
    return "\n".join(workload.check())


@pytest.mark.parametrize("kind", WORKLOADS)
def test_the_truth_passes(db, name, kind):
    assert problems(db, name, kind, Liar) == ""


@pytest.mark.parametrize(
    ("kind", "liar", "complaint"),
    [
        ("registers", ReadsStale, "not linearizable"),
        ("registers", IgnoresConditions, "not linearizable"),
        ("registers", IgnoresGuards, "not linearizable"),
        ("registers", FailsWithoutTheRow, "not linearizable"),
        ("registers", ReturnsTheNewRow, "not linearizable"),
        ("registers", WritesThoughUnavailable, "not linearizable"),
        ("counters", AddsTwice, "before resending"),
        ("counters", ForgetsRequestIds, "after resending"),
        ("inserts", LosesWrites, "acknowledged rows lost"),
        ("inserts", WritesThoughUnavailable, "written though Unavailable"),
        ("appends", MissesPhantoms, "not strictly serializable"),
        ("appends", ValidatesNothing, "not strictly serializable"),
        ("appends", CommitsThoughInConflict, "G1a"),
        ("bank", WritesAtOnce, "audits that do not add up"),
        ("bank", ValidatesNothing, "the receipts do not explain"),
        ("bank", SettlesWrongly, "transfers that were refused"),
        ("scans", SkipsRows, "missed"),
        ("scans", RepeatsARow, "repeated rows"),
        ("indexes", LagsBehind, "acknowledged writes not found"),
        ("indexes", TrustsEntries, "rows that do not match"),
        ("history", ScansThePresent, "snapshots that differ"),
        ("history", HidesDeletes, "writes missing from the feed"),
        ("history", RepeatsAChange, "repeated or out of order"),
        ("history", EndsFeedsEarly, "reads that lack an earlier write"),
    ],
)
def test_a_lie_is_caught(db, name, kind, liar, complaint):
    assert complaint in problems(db, name, kind, liar)
