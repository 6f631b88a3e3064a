"""Rows expire and ranges are deleted, in an indexed table whose nodes disagree about the time."""

from collections import defaultdict
from itertools import count
from unittest.mock import patch

from shardkv import F
from shardkv.expressions import update_of
from shardkv_proto.cluster.clock import TOLERANCE_MS
from shardkv_proto.encoding.expiry import NEVER
from shardkv_proto.encoding.rows import encode_row, fields_of, is_due
from shardkv_proto.errors import Error, NotFound, Unavailable
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_server.core.features.expiry import reaper
from shardkv_server.core.features.expiry.schedule import slot_of
from shardkv_server.core.partition import evaluation
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.sections import PREFIX_BYTES
from tests.simulation.indexes import TAGS, Indexes
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

HALF_AN_HOUR_MS = 1_800_000  # More than any clock is wrong by.


def _put(table, ordinal, row, ttl_ms=0):
    position, body = encode_row(table.schema, row)
    return Write(ordinal, position, Kind.PUT, body, ttl_ms=ttl_ms)


class Expiry:
    """A row that was once found gone is never found again, by a get, a scan or an update. In the
    end every due row is reaped though nobody reads it, and every other is still there.

    Each put begins a life, which updates carry on.
    """

    KEYS = (9, 45, 85)
    UNREAD_KEYS = range(0, 100, 8)
    LASTING_KEYS = (13, 53, 93)

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._lives = count()
        self._seen, self._ended = defaultdict(set), defaultdict(set)  # Lives, by key.
        self._lasting = set()

    def activities(self):
        return [self._work, self._work, self._work, self._strew, self._meddle]

    def _meddle(self, client):
        random = self._world.random
        while self._cluster.is_working:
            node = random.choice(self._cluster.nodes)
            if node.running and (steady := node.core.clock).is_told:
                steady.origin_ms += random.randint(-500, 500)  # Until it is next told the time.
            yield random.expovariate(1 / 0.1)

    def _row(self, key):
        return {"key": key, "life": next(self._lives), "tag": self._world.random.choice(TAGS)}

    def _strew(self, client):
        random, table = self._world.random, self._cluster.table
        while self._cluster.is_working:
            keys = random.sample(self.UNREAD_KEYS, 4)
            writes = [_put(table, key, self._row(key), random.randint(1, 3_000)) for key in keys]
            key = random.choice(self.LASTING_KEYS)
            ttl_ms = random.choice([NEVER, 9 * HALF_AN_HOUR_MS])
            writes.append(_put(table, key, self._row(key), ttl_ms))
            verdicts = yield from client.write(table, writes)
            if isinstance(verdicts[-1], Outcome):
                self._lasting.add(key)
            yield random.expovariate(1 / 0.7)

    def _work(self, client):
        random = self._world.random
        while self._cluster.is_working:
            act = random.choice([self._begin, self._get, self._get, self._prolong, self._scan])
            before = {k: (set(self._seen[k]), set(self._ended[k])) for k in self.KEYS}
            for key, stored in (yield from act(client, random.choice(self.KEYS))).items():
                self._judge(key, stored, *before[key])
            yield random.expovariate(1 / 0.08)

    def _judge(self, key, stored, seen, ended):
        """By what was known when the call began."""
        if not stored:
            if seen - self._ended[key]:
                self._world.mark("row found expired")
            self._ended[key] |= seen
        elif (life := fields_of(stored)["life"]) in ended:
            raise SimulationFailure(f"life {life} of key {key} came back after it had expired")
        else:
            self._seen[key].add(life)

    def _begin(self, client, key):
        row, ttl_ms = self._row(key), self._world.random.randint(1, 600)
        table = self._cluster.table
        (verdict,) = yield from client.write(table, [_put(table, 0, row, ttl_ms)])
        if isinstance(verdict, Outcome):
            self._seen[key].add(row["life"])
        return {}

    def _get(self, client, key):
        table = self._cluster.table
        stored = yield from client.get(table, table.schema.position([key]))
        return {} if isinstance(stored, Unavailable) else {key: stored}

    def _prolong(self, client, key):
        table, ttl_ms = self._cluster.table, self._world.random.choice([0, 600])
        body = encode_update(table.schema, update_of(add={"uses": 1}))
        write = Write(0, table.schema.position([key]), Kind.UPDATE, body, ttl_ms=ttl_ms)
        (verdict,) = yield from client.write(table, [write])
        if isinstance(verdict, NotFound):
            return {key: b""}
        return {key: verdict.value} if isinstance(verdict, Outcome) else {}

    def _scan(self, client, key):
        if self._world.chance(0.8):  # It reads every row, which leaves the reaper nothing to do.
            return {}
        rows = yield from client.scan(self._cluster.table, self._world.chance(0.5), page_rows=20)
        if isinstance(rows, Unavailable):
            return {}
        found = {fields_of(stored)["key"]: stored for stored in rows}
        return {key: found.get(key, b"") for key in self.KEYS}

    def final_activity(self, client):
        for node in self._cluster.nodes:
            node.clock.skew_ms = HALF_AN_HOUR_MS
        for _ in range(100):
            yield 0.2
            due = [
                (node.name, fields_of(stored))
                for node in self._nodes()
                for _, stored in _section(node, sections.ROWS.prefix)
                if is_due(stored, node.clock.wall_ms() - TOLERANCE_MS, "")
            ]
            if not due and not any(node.core.manager.backlog.outbox_size for node in self._nodes()):
                return
        raise SimulationFailure(f"due rows were never reaped: {due}")

    def _nodes(self):
        return [node for node in self._cluster.nodes if node.running]

    def check(self):
        keys = set()
        for node in self._nodes():
            rows = _section(node, sections.ROWS.prefix)
            keys |= {fields_of(stored).get("key") for _, stored in rows}
            wanted = {slot for row in rows if (slot := slot_of(*row))}
            found = {slot for slot, _ in _section(node, sections.SCHEDULE.prefix)}
            if found != wanted:
                raise SimulationFailure(f"the schedule of {node.name} is wrong: {found ^ wanted}")
        if lost := self._lasting - keys:
            raise SimulationFailure(f"rows went before their time: {lost}")


def _section(node, prefix):
    items = node.core.store.items(*sections.under(prefix))
    return [(key[PREFIX_BYTES:], value) for key, value in items]


class Erasures:
    """A range deletion takes exactly the rows that match, counts each once, and then is over: no
    late copy of a step takes rows that were written after it.
    """

    KEYS = range(3, 100, 12)

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world

    def activities(self):
        return [self._work]

    def _work(self, client):
        """It ends at the first write that fails, since that may yet take effect."""
        table, random = self._cluster.table, self._world.random
        client.timeout_s = 30
        while self._cluster.is_working:
            rows = [{"key": k, "chaff": self._world.chance(0.7), "tag": 0} for k in self.KEYS]
            verdicts = yield from client.write(table, [_put(table, r["key"], r) for r in rows])
            if not all(isinstance(verdict, Outcome) for verdict in verdicts):
                return
            yield random.expovariate(1 / 0.3)
            low, high = sorted(random.sample(range(100), 2))
            if (deleted := (yield from self._erase(client, low, high))) is None:
                return
            kept = [row["key"] for row in rows if not (row["chaff"] and low <= row["key"] < high)]
            found = []
            for key in self.KEYS:
                stored = yield from client.get(table, table.schema.position([key]))
                if isinstance(stored, Unavailable):
                    return  # One of two copies is lost, and the refill is approved only later.
                if stored:
                    found.append(key)
            if found != kept or deleted != len(rows) - len(kept):
                raise SimulationFailure(f"a deletion of {deleted} rows left {found}, not {kept}")
            self._world.mark("range deleted")

    def _erase(self, client, low, high):
        chaff = F("chaff").is_in([True])
        deleted = yield from client.delete_range(self._cluster.table, gte=low, lt=high, where=chaff)
        return None if isinstance(deleted, Error) else deleted

    def final_activity(self, client):
        yield 0

    def check(self):
        """Each deletion was checked as it ended."""


class ExpirySimulation(Simulation):
    def __init__(self, seed, **options):
        workloads = [Expiry, Erasures, Indexes] if seed % 2 else [Expiry, Erasures]
        super().__init__(seed, workloads=workloads, **options)

    def _instrumented(self):
        stack, random = super()._instrumented(), self.world.random
        stack.enter_context(patch.object(reaper, "STEP_SLOTS", random.choice([2, 1_000])))
        stack.enter_context(patch.object(evaluation, "ERASE_ROWS", random.choice([5, 1_000])))
        return stack
