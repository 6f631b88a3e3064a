"""Rows compete for a few unique values, while the table and its indexes are built, split, moved,
salted, rekeyed and failed over.

The checks rest on every change that any partition committed, not on what clients were told.
"""

import re
from collections import Counter
from functools import partial
from itertools import count, groupby
from math import inf
from operator import attrgetter
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from shardkv.internal.indexes.lookups import look_up
from shardkv.internal.requests.runtime import sleep
from shardkv.internal.transactions.attempt import Attempt
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, entries_name, owners_in, parse_index_columns
from shardkv_proto.encoding.rows import encode_row, fields_of
from shardkv_proto.errors import (
    TAKEN,
    ConditionFailed,
    Conflict,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    Unavailable,
)
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_server.core.features.global_index.unique import calls
from shardkv_server.core.features.global_index.unique.messages import AskOwners, ClaimEntries
from shardkv_server.core.partition.effects import decode_effect
from shardkv_server.core.runtime import Runtime
from tests.simulation.indexes import Indexes
from tests.simulation.operations import ask, run_plan, token
from tests.simulation.rekeys import BUCKETS, Methods, RekeySimulation
from tests.simulation.world import SimulationFailure

KEYS = range(5, 100, 12)
VALUES = range(7)
COLUMNS = {"a": ["a:int"], "b": ["b[]:int", "b[0]:int,a:int"]}  # By the name of an index.


class Change(NamedTuple):
    version: int
    key: int
    row: dict | None
    time: float  # At which it committed.


class Lookup(NamedTuple):
    value: int
    owner: int | None
    version: int  # At which it must have been so.
    start: float
    end: float


class Unique:
    """Once an index is ready, no two rows have one of its values at any version. A write is refused
    only for a value that another row had meanwhile, and takes effect once or not at all. A lookup
    holds at its transaction's version. In the end each entry names just its row, and every free
    value can be had.
    """

    CREATE = admin.CreateTable("t", Methods.SCHEMAS[2], "token")

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._changes = {}  # By version and key.
        self._numbers = count()  # Each row that is put has its own.
        self._acknowledged, self._refused = set(), set()
        self._taken = []  # The row of each such refusal, the index's name, and when.
        self._lookups = []  # Of transactions that committed.
        self._ready_at = {}  # By index: the highest version there was, once it was seen ready.
        self._failures = []
        self._is_built_online = self._world.chance(0.5)

    def activities(self):
        self._opened = self._cluster.table
        reshape = [self._reshape] if self._world.chance(0.4) else []
        return [*[self._write, self._transact] * 2, self._manage, *reshape]

    # Watching.

    def on_commit(self, copy, entries):
        table = copy.runtime.map.table_of(copy.record)
        for entry in entries if table and not table.is_index else ():
            effect = decode_effect(entry.payload) if entry.payload else None
            if effect and effect.changes:
                for (position, stored, _), change in zip(effect.rows, effect.changes, strict=True):
                    self._note(table.schema, position, stored, change)

    def _note(self, schema, position, stored, change):
        if change:
            key = schema.decode(position)[schema.names.index("key")]
            row = fields_of(stored) if stored else None
            self._changes.setdefault((change[0], key), Change(change[0], key, row, self._world.now))

    def on_map(self):
        table = self._cluster.metadata.map.tables.get("t")
        for index in table.indexes if table else ():
            if index.state == "failed" and index not in self._failures:
                self._failures.append(index)
            elif index.state == "ready" and index.name not in self._ready_at:
                cores = [node.core for node in self._cluster.nodes if node.running]
                versions = [core.stamps.highest for core in cores] + [v for v, _ in self._changes]
                self._ready_at[index.name] = max(versions) if self._changes else 0

    # Working.

    def _row(self, key, **fields):
        return {"group": key // 30, "key": key, "n": next(self._numbers)} | fields

    def _position(self, key):
        schema = self._opened.schema
        return schema.position(schema.key_of(self._row(key)))

    def _random_row(self, key):
        random = self._world.random
        b = random.choices(VALUES, k=random.choice([0, 0, 1, 2]))
        return self._row(key, a=random.choice([*VALUES, None]), b=b)

    def _until_open(self):
        while self._cluster.is_working and not (self._is_built_online or len(self._ready_at) > 1):
            yield 0.1

    def _write(self, client):
        random = self._world.random
        yield from self._until_open()
        while self._cluster.is_working:
            keys = random.sample(KEYS, random.choice([1, 1, 2, 4]))
            if self._world.chance(0.35):
                deletes = [
                    Write(n, self._position(k), Kind.DELETE, b"") for n, k in enumerate(keys)
                ]
                yield from client.write(self._opened, deletes)
            else:
                ttl_ms = random.choice([0, 0, 0, 150])
                yield from self._put(client, list(map(self._random_row, keys)), ttl_ms)
            yield random.choice([0.0001, random.expovariate(1 / 0.15)])

    def _put(self, client, rows, ttl_ms=0):
        start, schema = self._world.now, self._opened.schema
        writes = [
            Write(n, position, Kind.PUT, body, ttl_ms=ttl_ms)
            for n, (position, body) in enumerate(encode_row(schema, row) for row in rows)
        ]
        verdicts = yield from client.write(self._opened, writes)
        for row, verdict in zip(rows, verdicts, strict=True):
            self._record([row], verdict, start)
        return verdicts

    def _transact(self, client):
        random = self._world.random
        yield from self._until_open()
        while self._cluster.is_working:
            work, rows, start = random.choice([self._swap, self._look_up]), [], self._world.now
            if table := client.map.tables.get("t"):
                attempt = Attempt(client.dispatcher)
                verdict = yield from client.wait_for(table, partial(work, attempt, table, rows))
                if isinstance(verdict, Conflict | InvalidRequest | NotFound):  # Such as by a rekey.
                    self._refused.update(row["n"] for row in rows)
                elif verdict:
                    self._record(rows, verdict, start)
            yield random.choice([0.0001, random.expovariate(1 / 0.15)])

    async def _commit(self, attempt, table, rows):
        for position, body in (encode_row(table.schema, row) for row in rows):
            attempt.write(table, (position, Kind.PUT, body))
        await attempt.commit()
        return attempt.outcome

    async def _swap(self, attempt, table, rows):
        """Or only give both rows something."""
        keys = self._world.random.sample(KEYS, 2)
        rows += map(self._random_row, keys)
        if self._world.chance(0.6):
            found = await attempt.get_many(table, [encode_row(table.schema, r)[0] for r in rows])
            for row, stored in zip(rows, reversed(found), strict=True):
                row |= {name: fields_of(stored)[name] for name in "ab" if stored}
        outcome = await self._commit(attempt, table, rows)
        self._world.mark("transaction")
        return outcome

    async def _look_up(self, attempt, table, rows):
        """Then it writes nothing, or a row with that value, or one with none."""
        random, start = self._world.random, self._world.now
        index = next((i for i in table.indexes if (i.name, i.state) == ("a", "ready")), None)
        if index is None:
            return None
        value = random.choice(VALUES)
        stored = await look_up(attempt, table, index, index.prefix([value]), 0)
        await sleep(attempt.dispatcher.network.loop, random.choice([0, 0.05, 0.7]))
        if self._world.chance(0.7):
            rows.append(self._row(random.choice(KEYS), a=random.choice([value, None]), b=[]))
        outcome = await self._commit(attempt, table, rows)
        owner = fields_of(stored)["key"] if stored else None
        before = outcome.version - bool(rows)
        self._lookups.append(Lookup(value, owner, before, start, self._world.now))
        self._world.mark("lookup: found" if stored else "lookup: free")
        return outcome

    def _record(self, rows, verdict, start):
        numbers = [row["n"] for row in rows]
        if isinstance(verdict, Outcome):
            self._acknowledged.update(numbers)
        elif isinstance(verdict, ConditionFailed) and verdict.code == TAKEN:
            self._world.mark("value taken")
            self._refused.update(numbers)
            name, owner = re.search(r"index '(.)'.*? row (\(.*?\))", str(verdict)).groups()
            self._taken.append((rows, self._index(name), _key_in(owner), start, self._world.now))
        elif isinstance(verdict, Unavailable):
            self._refused.update(numbers)
        elif not isinstance(verdict, OutcomeUnknown):
            raise SimulationFailure(f"a put ended in {verdict!r}")

    def _index(self, name):
        return self._definitions[name]

    def _manage(self, client):
        cluster, random = self._cluster, self._world.random
        self._definitions = {
            name: Index(
                name=name,
                columns=parse_index_columns(random.choice(columns)),
                scope="global",
                by=random.choice(["range", "hash"]),
                unique=True,
            )
            for name, columns in COLUMNS.items()
        }
        yield random.uniform(0, 2) if self._is_built_online else 0
        while cluster.is_working:
            live = {index.name for index in cluster.table.live_indexes}
            for name in sorted(COLUMNS.keys() - live):
                index = replace(self._index(name), token=token(cluster))
                yield from ask(cluster, admin.CreateIndex(cluster.table.id, index))
            if len(live) == len(COLUMNS) and cluster.table.live_indexes:
                yield from self._reshape_index(random.choice(cluster.table.live_indexes))
                yield random.expovariate(1 / 1.5)
            yield 0.05

    def _reshape_index(self, index):
        cluster, random, name = self._cluster, self._world.random, entries_name("t", index.name)
        if self._world.chance(0.6):  # Where a query's cursor would be, too.
            point = index.prefix([random.choice(VALUES)]) + random.choice([b"", b"\0"])
            order = admin.SplitPartition(name, point)
        else:
            partition = random.choice(cluster.metadata.map.layout(index.id).partitions)
            order = admin.MergePartition(name, partition.id, token(cluster))
        if isinstance((yield from ask(cluster, order)), admin.Reshaped):
            self._world.mark("index split or merged")

    def _reshape(self, client):
        cluster, random = self._cluster, self._world.random
        while cluster.is_working:
            yield random.expovariate(1 / 1.5)
            if self._world.chance(0.5) and len(cluster.table.schema.hashed) == 1:
                prefix = cluster.table.schema.prefix([random.randrange(3)])
                order = admin.SaltKey("t", prefix, random.choice(BUCKETS), token(cluster))
            else:
                order = admin.RekeyTable("t", random.choice(Methods.SCHEMAS), token(cluster))
            yield from run_plan(cluster, order)

    def final_activity(self, client):
        yield from self._until_tidy()
        self._check_entries()
        deletes = [Write(n, self._position(key), Kind.DELETE, b"") for n, key in enumerate(KEYS)]
        yield from client.write(self._opened, deletes)
        rows = [self._row(key, a=v, b=[v]) for key, v in zip(KEYS, VALUES, strict=False)]
        verdicts = yield from self._put(client, rows)
        if not all(isinstance(verdict, Outcome) for verdict in verdicts):
            raise SimulationFailure(f"a free value cannot be had in a healed cluster: {verdicts}")
        # All these want the same two values, and may each get one first.
        verdicts = yield from self._put(client, [self._row(key, a=99, b=[99]) for key in KEYS])
        kinds = Counter(type(verdict) for verdict in verdicts)
        if self._cluster.table.live_indexes and kinds != {
            Outcome: 1,
            ConditionFailed: len(KEYS) - 1,
        }:
            raise SimulationFailure(f"a race for one value ended in {verdicts}")
        yield from self._until_tidy()

    def _until_tidy(self):
        """Rows that expire are gone by then too."""
        yield 2.0
        for _ in range(150):
            indexes = self._cluster.table.indexes
            left = "an index is building" if any(i.state == "building" for i in indexes) else ""
            if not (left := left or self._cluster.invariants.unsettled() or self._leftovers()):
                return
            yield 0.2
        raise SimulationFailure(left)

    def _leftovers(self):
        for index in self._cluster.table.live_indexes:
            for _, stored in Indexes(self._cluster)._contents(index.id):
                if any(owner.is_claim for owner in owners_in(stored)):
                    return f"index {index.name} still has a claim: {owners_in(stored)}"
        return Indexes(self._cluster).leftovers()

    # Checking.

    def check(self):
        history = sorted(self._changes.values(), key=attrgetter("version", "key"))
        self._check_versions(history)
        times = Counter(change.row["n"] for change in history if change.row)
        if wrong := [n for n, many in times.items() if many > (n not in self._refused)]:
            raise SimulationFailure(f"writes {wrong} took effect twice, or though refused")
        if lost := self._acknowledged - times.keys():
            raise SimulationFailure(f"writes {lost} were acknowledged, and took no effect")
        for rows, index, owner, start, end in self._taken:
            wanted = {value for row in rows for value in _values(index, row)}
            spans = _spans(history, index, owner)
            spans += [(v, start, end) for r in rows if r["key"] == owner for v in _values(index, r)]
            if not any(v in wanted and begun <= end and start <= over for v, begun, over in spans):
                raise SimulationFailure(f"{rows} were refused, but row {owner} had no such value")
        for lookup in self._lookups:
            self._check_lookup(history, lookup)
        for index in self._failures:
            self._check_failure(history, index)
        self._check_entries()

    def _check_versions(self, history):
        rows = {}
        for version, changes in groupby(history, attrgetter("version")):
            rows |= {change.key: change.row for change in changes}
            for name, ready_at in self._ready_at.items():
                values = [v for row in rows.values() for v in _values(self._index(name), row)]
                is_last = version == history[-1].version
                if (version > ready_at or is_last) and len(set(values)) < len(values):
                    raise SimulationFailure(f"index {name} has a duplicate at {version}: {rows}")

    def _check_lookup(self, history, lookup):
        index = self._index("a")
        rows = {change.key: change.row for change in history if change.version <= lookup.version}
        owners = [key for key, row in rows.items() if lookup.value in _values(index, row)]
        if lookup.version > self._ready_at["a"] and owners != [lookup.owner] * bool(lookup.owner):
            raise SimulationFailure(f"{lookup} is wrong: the rows were {rows}")
        for key in KEYS if lookup.owner is None else ():
            for value, begun, over in _spans(history, index, key):
                if value == lookup.value and begun < lookup.start and lookup.end < over:
                    raise SimulationFailure(f"{lookup} is wrong: row {key} had it all the while")

    def _check_failure(self, history, index):
        self._world.mark("build failed")
        one, other = (
            _spans(history, index, _key_in(k)) for k in re.findall(r"\(\d+, \d+\)", index.problem)
        )
        if not any(v == w and a <= d and c <= b for v, a, b in one for w, c, d in other):
            raise SimulationFailure(f"the rows never clashed, though {index.failure}")
        if self._cluster.metadata.map.layout(index.id):
            raise SimulationFailure(f"the failed index {index.name} still has its entries")

    def _check_entries(self):
        table, contents = self._cluster.table, Indexes(self._cluster)._contents
        for index in table.live_indexes:
            wanted = {
                (entry, position)
                for position, stored in contents(table.layout)
                for entry in index.entries(position, fields_of(stored))
            }
            found = {(e, o.position) for e, stored in contents(index.id) for o in owners_in(stored)}
            if found != wanted:
                raise SimulationFailure(f"index {index.name} is wrong at {found ^ wanted}")


def _values(index, row):
    """Those that no other row may have. They are worked out apart from the index's own code."""
    if not row:
        return set()
    a, b = row["a"], row["b"]
    if index.name == "a":
        return {a} - {None}
    return set(b) if index.on_elements else {(b[0], a)} if b and a is not None else set()


def _spans(history, index, key):
    """Each value that a row has had, and from when until when."""
    own = [change for change in history if change.key == key]
    ends = [change.time for change in own[1:]] + [inf]
    return [
        (v, c.time, end) for c, end in zip(own, ends, strict=False) for v in _values(index, c.row)
    ]


def _key_in(name):
    """Of a row, in whichever order its table's key has it with its group, which is lower."""
    return max(map(int, re.findall(r"\d+", name)))


class UniqueSimulation(RekeySimulation):
    def __init__(self, seed, **options):
        super().__init__(seed, Unique, **options)

    def _on_map(self, before):
        super()._on_map(before)
        self.workloads[0].on_map()

    def _instrumented(self):
        stack, world = super()._instrumented(), self.world
        on_commit, send = self.invariants.on_commit, Runtime.send

        def watched_commit(copy, entries):
            on_commit(copy, entries)
            self.workloads[0].on_commit(copy, entries)

        def send_and_echo(runtime, to, message):
            """Some claims and questions come again much later than the network would bring them."""
            send(runtime, to, message)
            if (
                isinstance(message, ClaimEntries | AskOwners)
                and self.is_working
                and world.chance(0.1)
            ):
                world.after(world.random.expovariate(1), self._echo, runtime.id, message)

        stack.enter_context(patch.object(self.invariants, "on_commit", watched_commit))
        stack.enter_context(patch.object(Runtime, "send", send_and_echo))
        stack.enter_context(patch.object(calls, "BATCH_ITEMS_MAX", world.random.choice([1, 2_000])))
        return stack
