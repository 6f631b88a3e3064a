"""Stale reads, backups and a restore, of a compound table that is written in atomic batches."""

from functools import partial
from itertools import count, product
from unittest.mock import patch

from msgspec.structs import replace

from shardkv.expressions import update_of
from shardkv.internal.history.primaries import present
from shardkv_proto.admin import Created, CreateTable, FinishRestore, Revision
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.encoding.keys import END, after_prefix
from shardkv_proto.encoding.rows import encode_row, fields_of, version_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import ConditionFailed, OutcomeUnknown, Unavailable
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import Kind, Outcome, Status, Write
from shardkv_proto.requests import Gets, Now, Scan, Writes
from shardkv_router.controller.catalog import tables
from tests.simulation.clients import call
from tests.simulation.operations import ask
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

SCHEMA = Schema.parse(hash="group:int", sort="key:int")
GROUPS = range(4)  # The hash keys.
FIRST, LAST = 0, 10**6  # The sort keys of a group's two counters.
NO_VERSION = 1


def _put(group, key):
    position, body = encode_row(SCHEMA, {"group": group, "key": key})
    return Write(0, position, Kind.PUT, body)


def _add(group, key, amount, serial):
    change = update_of(set={"serial": serial}, add={"count": amount}, upsert=True)
    return Write(0, SCHEMA.position([group, key]), Kind.UPDATE, encode_update(SCHEMA, change))


def _commit(client, table, writes):
    """The first write's Outcome, or an Error."""
    return (yield from client.write(table, writes, atomic=len(writes) > 1))[0]


def _batch(*writes):
    return [replace(write, ordinal=ordinal) for ordinal, write in enumerate(writes)]


def _scan_of(group, **options):
    return Scan(start := SCHEMA.prefix([group]), after_prefix(start), **options)


def _by_key(rows):
    return {fields_of(stored)["key"]: stored for stored in rows}


def _serials(rows):
    """Of the batches that a group's rows show, in the order that they took effect."""
    return sorted(rows.keys() - {FIRST, LAST}, key=lambda key: version_of(rows[key]))


class Batches:
    """A batch adds 1 to both counters of a group, and puts a row of its own serial between them.

    So whoever reads a group can tell whether each batch is whole, and was applied once. At the end,
    all that anyone saw, stale or not, must be a state that the group has passed through.
    """

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._serials = count(1)
        self._acknowledged = {group: set() for group in GROUPS}
        self._in_doubt = set()
        self._versions = dict.fromkeys(GROUPS, NO_VERSION)  # Of the last counter, as last read.
        self._seen = []  # By whom, the group, how many batches, and the serials of the last ones.
        self._final = {}

    def found(self, client):
        """The counters are on every disk before the faults begin, so no read may ever miss them."""
        for group in GROUPS:
            writes = _batch(_add(group, FIRST, 0, 0), _add(group, LAST, 0, 0))
            while not isinstance(
                (yield from _commit(client, self._cluster.table, writes)), Outcome
            ):
                yield 0.1
        yield 1.5

    def activities(self):
        acts = [self._write, self._write, self._scan, self._read_stale, self._read_stale]
        return [*(partial(self._repeat, act) for act in acts), self._keep_backing_up]

    def _repeat(self, act, client):
        random = self._world.random
        while self._cluster.is_working:
            yield from act(client, random.choice(GROUPS))
            yield random.expovariate(1 / 0.2)

    def _write(self, client, group):
        serial = next(self._serials)
        last = _add(group, LAST, 1, serial)
        if self._world.chance(0.3):  # If it fails, two writes have already been evaluated.
            last = replace(last, if_version=self._versions[group])
        writes = _batch(_add(group, FIRST, 1, serial), _put(group, serial), last)
        verdict = yield from _commit(client, self._cluster.table, writes)
        self._world.mark(f"batch: {type(verdict).__name__}")
        if isinstance(verdict, Outcome):
            self._acknowledged[group].add(serial)
        elif isinstance(verdict, OutcomeUnknown):
            self._in_doubt.add(serial)
        elif not isinstance(verdict, ConditionFailed | Unavailable):
            raise SimulationFailure(f"a batch ended in {verdict!r}")

    def _scan(self, client, group):
        scan, due = _scan_of(group, reverse=self._world.chance(0.5)), set(self._acknowledged[group])
        reply = yield from client.read(self._cluster.table, scan.start, scan)
        if isinstance(reply, Unavailable):
            return None
        rows = self._judge("a scan", group, reply.values, due)
        self._versions[group] = version_of(rows[LAST])
        return rows

    def _read_stale(self, client, group):
        """From any node, as a client with an old map might."""
        table, node = self._cluster.table, self._world.random.choice(self._cluster.nodes).id
        if self._world.chance(0.5):
            reply = yield call(node, table, _scan_of(group, stale=True))
            if reply.status == Status.OK and not any(reply.statuses):
                self._judge("a stale scan", group, reply.values)
            return
        counters = list(product(GROUPS, (FIRST, LAST)))
        reply = yield call(node, table, Gets([*map(SCHEMA.position, counters)], True))
        for slot, status in enumerate(reply.statuses):
            if status == Status.OK:
                self._judge_counter(counters[slot][0], reply.values[slot])

    def _judge_counter(self, group, stored):
        if not stored:
            raise SimulationFailure(f"a stale get took a row of group {group} for absent")
        row = fields_of(stored)
        self._saw("a stale get", group, row["count"], [row["serial"]] if row["count"] else [])

    def _keep_backing_up(self, client):
        while self._cluster.is_working:
            yield from self.back_up(client)
            yield self._world.random.expovariate(1 / 0.5)

    def back_up(self, client):
        """The rows by position and their version, or None. Pages hold a row or a few."""
        due = {group: set(serials) for group, serials in self._acknowledged.items()}
        table = self._cluster.table
        version = yield from client.wait_for(table, partial(present, client.network, [table]))
        if isinstance(version, Unavailable):
            return None
        scan, rows = Scan(b"", END, limit=self._world.random.choice([1, 5]), at=version), {}
        while scan.start < END:
            reply = yield from client.page(table, scan)
            if isinstance(reply, Unavailable):
                return None
            rows.update(zip(reply.positions, reply.values, strict=True))
            scan = replace(scan, start=reply.resume)
        if any(serials != due[group] for group, serials in self._acknowledged.items()):
            self._world.mark("backup overtaken by batches")
        for group in GROUPS:
            prefix = SCHEMA.prefix([group])
            stored = [row for position, row in rows.items() if position.startswith(prefix)]
            self._judge("a backup", group, stored, due[group])
        return rows, version

    def _judge(self, who, group, stored, due=frozenset()):
        rows = _by_key(stored)
        serials = _serials(rows)
        counts = [fields_of(rows[key])["count"] if key in rows else None for key in (FIRST, LAST)]
        if counts != [len(serials)] * 2:
            raise SimulationFailure(
                f"{who} shows batches that are not whole, or not applied once: "
                f"group {group} has the counts {counts} and the rows {serials}"
            )
        if missing := due - rows.keys():
            raise SimulationFailure(f"{who} lacks the acknowledged batches {missing}")
        self._saw(who, group, len(serials), serials)
        return rows

    def _saw(self, who, group, batches, latest):
        self._world.mark(who)
        self._seen.append((who, group, batches, latest))

    def final_activity(self, client):
        for group in GROUPS:
            if (rows := (yield from self._scan(client, group))) is None:
                raise SimulationFailure(f"group {group} is unavailable in a healed cluster")
            self._final[group] = _serials(rows)

    def check(self):
        for group, serials in self._final.items():
            if refused := set(serials) - self._acknowledged[group] - self._in_doubt:
                raise SimulationFailure(f"the refused batches {refused} took effect")
        for who, group, batches, latest in self._seen:
            if self._final[group][batches - len(latest) : batches] != latest:
                raise SimulationFailure(
                    f"{who} saw what was never committed: batch {batches} of group {group} "
                    f"ended {latest}, but the order is {self._final[group]}"
                )


class Restore:
    """A backup is restored as a second table, which serves nobody until that is finished.

    It ends up with exactly the backup's rows and versions, and gives out only higher ones. What the
    faults hold up is finished once they are over.
    """

    NAME = "restored"

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._rows = self._origin = self._table = None
        self._unloaded = []
        self._is_finished = False

    def activities(self):
        return [self._work, self._pry]

    def _work(self, client):
        yield self._world.random.uniform(0.5, 4)
        while self._cluster.is_working and not self._is_finished:
            yield from self._advance(client)
            yield self._world.random.expovariate(1 / 0.05)
        if self._is_finished:
            self._world.mark("restored under faults")

    def _advance(self, client):
        if not self._origin:
            yield from self._back_up(client)
        elif not self._table:
            order = CreateTable(self.NAME, SCHEMA, "restore", origin=self._origin)
            if isinstance(answer := (yield from ask(self._cluster, order)), Created):
                self._table = answer.table
        elif self._unloaded:
            load = Write(0, position := self._unloaded[-1], Kind.LOAD, self._rows[position])
            verdict = yield from _commit(client, self._table, [load])
            self._world.mark(f"load: {type(verdict).__name__}")
            if isinstance(verdict, Outcome):
                self._unloaded.pop()
        else:
            answer = yield from ask(self._cluster, FinishRestore(self._table.id))
            self._is_finished = isinstance(answer, Revision)

    def _back_up(self, client):
        if backup := (yield from self._cluster.batches.back_up(client)):
            self._rows, version = backup
            self._unloaded = list(self._rows)
            source = self._cluster.table
            _, *later = self._cluster.metadata.map.partitions_of(source)
            self._origin = Origin(source, tuple(each.start for each in later), (), version)

    def _pry(self, client):
        """Ask any node for anything. The one write changes nothing, since its condition fails."""
        random, truth = self._world.random, self._cluster.metadata.map
        while self._cluster.is_working and not self._is_finished:
            yield random.expovariate(1 / 0.1)
            if not (table := truth.tables.get(self.NAME)):
                continue
            group, stale = random.choice(GROUPS), self._world.chance(0.5)
            position = SCHEMA.position([group, FIRST])
            delete = Write(0, position, Kind.DELETE, b"", NO_VERSION)
            body = random.choice(
                [
                    Gets([position], stale),
                    _scan_of(group, stale=stale),
                    Now([(position, END)]),
                    Writes(client.new_request_id(), [delete]),
                ]
            )
            reply = yield call(random.choice(self._cluster.nodes).id, table, body)
            if "being restored" in reply.message:
                self._world.mark("turned away by a restore")
            elif reply.status == Status.OK and truth.tables[self.NAME].restoring:
                raise SimulationFailure(f"a table that is being restored answered {body}")

    def final_activity(self, client):
        while not self._is_finished:
            yield from self._advance(client)
            yield 0.01
        found, start = {}, b""
        while start < END:
            reply = yield from client.read(self._table, start, Scan(start, END))
            if isinstance(reply, Unavailable):
                raise SimulationFailure("the restored table is unavailable in a healed cluster")
            found.update(zip(reply.positions, reply.values, strict=True))
            start = reply.resume
        if differing := found.items() ^ self._rows.items():
            rows = [(fields_of(stored), version_of(stored)) for _, stored in sorted(differing)]
            raise SimulationFailure(f"the restored table differs from its backup in {rows}")
        for group in GROUPS:
            verdict = yield from _commit(client, self._table, [_put(group, FIRST)])
            if not isinstance(verdict, Outcome) or verdict.version <= self._origin.version:
                raise SimulationFailure(f"a write after the restore ended in {verdict!r}")

    def check(self):
        """The final activity has."""


class BackupSimulation(Simulation):
    def __init__(self, seed, faults=None, **options):
        super().__init__(seed, faults, [Batches, Restore], **options)
        self.batches = self.workloads[0]

    def _instrumented(self):
        stack = super()._instrumented()
        stack.enter_context(patch.object(tables, "FIRST_PARTITIONS_PER_NODE", 1))
        return stack

    def _table_order(self):
        splits_itself = self.operations and self.world.chance(0.3)
        return CreateTable("t", SCHEMA, "token", split_bytes=300 if splits_itself else 1 << 20)

    def _found(self):
        super()._found()
        self._start(self.batches.found)
        self._wait(lambda: "the counters are not stored" if self._unfinished else "")
