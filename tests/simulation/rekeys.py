"""A table is salted, striped or rekeyed again and again, with a crash at each step of that."""

from unittest.mock import patch

from msgspec.structs import replace

from shardkv.expressions import update_of
from shardkv_deploy.chaos import row_model as model
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import encode_row, fields_of, version_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import OutcomeUnknown, Unavailable
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_router.controller.catalog import tables
from shardkv_server.core.features.rekey import source
from shardkv_server.core.partition import backfill
from shardkv_server.core.partition.outbox import sender
from shardkv_server.core.partition.outbox.applier import Applier
from tests.simulation.faults import strike_at
from tests.simulation.indexes import KINDS, Indexes, IndexSimulation
from tests.simulation.operations import ask, run_plan, see_plans_through, token
from tests.simulation.simulation import Simulation
from tests.simulation.workloads import Registers, found, write_of
from tests.simulation.world import SimulationFailure

# With the chance of a crash at each.
STEPS = {"shadow made": 0.2, "partly copied": 0.1, "table sealed": 0.45, "cut over": 0.35}
BUCKETS = [1, 2, 3, 5]


class _Changes:
    """Asks for one plan after another."""

    def changing(self, client):
        while self._cluster.is_working:
            yield self._world.random.expovariate(1 / 0.5)
            yield from run_plan(self._cluster, self._order())


class _Rows(_Changes, Registers):
    """The registers stay linearizable, versions and all, and the indexes complete."""

    def activities(self):
        self._opened = self._cluster.table
        return [*super().activities(), self._index_and_change]

    def _index_and_change(self, client):
        for name in self._world.random.sample(list(KINDS), self._world.random.randint(0, 2)):
            columns = parse_index_columns("value:int")
            index = Index(name=name, columns=columns, token=name, **KINDS[name])
            yield from ask(self._cluster, admin.CreateIndex(self._opened.id, index))
        yield from self.changing(client)

    def _row(self, key):
        return {"group": key // 90, "key": key}

    def _position(self, key):
        schema = self._opened.schema
        return schema.position(schema.key_of(self._row(key)))

    def _get(self, client, key):
        start = self._world.now
        stored = yield from client.get(self._opened, self._position(key))
        if isinstance(stored, Unavailable):
            return False
        self._record(client, key, model.Get(), found(stored), start)
        return True

    def _send(self, client, calls):
        writes = [
            replace(
                write_of(self._opened.schema, self._row(key), call), position=self._position(key)
            )
            for key, call in calls.items()
        ]
        return (yield from client.write(self._opened, writes))

    def final_activity(self, client):
        yield from super().final_activity(client)
        indexes = Indexes(self._cluster)
        for _ in range(150):
            is_building = any(index.state == "building" for index in self._cluster.table.indexes)
            if not (left := is_building or indexes.leftovers()):
                return
            yield 0.2
        raise SimulationFailure(left)

    def check(self):
        super().check()
        Indexes(self._cluster).check()


class Salting(_Rows):
    CREATE = admin.CreateTable("t", Schema.parse(hash="group:int", sort="key:int"), "token")

    def _order(self):
        random = self._world.random
        prefix = self.CREATE.schema.prefix([random.choice([0, 0, 1])])
        return admin.SaltKey("t", prefix, random.choice(BUCKETS), token(self._cluster))


class Methods(_Rows):
    SCHEMAS = (
        Schema.parse(range="key:int,group:int"),
        Schema.parse(hash="key:int,group:int"),
        Schema.parse(hash="group:int", sort="key:int:desc"),
    )
    CREATE = admin.CreateTable("t", SCHEMAS[0], "token")

    def _order(self):
        schema = self._world.random.choice(self.SCHEMAS)
        return admin.RekeyTable("t", schema, token(self._cluster))


class Counters(_Changes):
    """A read shows every add that was acknowledged before it, and none twice."""

    CREATE = admin.CreateTable("t", Schema.parse(hash="key:int"), "token", counters=True)
    PLAIN = CREATE.schema.position([1])

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._acknowledged = self._possible = 0

    def activities(self):
        return [self._work, self._work, self._work, self.changing]

    def _order(self):
        buckets = self._world.random.choice(BUCKETS)
        return admin.SaltKey("t", self.PLAIN, buckets, token(self._cluster))

    def _work(self, client):
        draft = Write(
            0, self.PLAIN, Kind.UPDATE, encode_update(self.CREATE.schema, update_of(add={"n": 1}))
        )
        while self._cluster.is_working:
            self._possible += 1
            (verdict,) = yield from client.write(self._cluster.table, [draft])
            self._acknowledged += isinstance(verdict, Outcome)
            self._possible -= not isinstance(verdict, Outcome | OutcomeUnknown)
            if self._world.chance(0.3):
                yield from self._read(client)
            yield self._world.random.expovariate(1 / 0.1)

    def _read(self, client):
        least = self._acknowledged
        stored = yield from client.get(self._cluster.table, self.PLAIN)
        if isinstance(stored, Unavailable):
            return False
        total = fields_of(stored)["n"] if stored else 0
        if not least <= total <= self._possible:
            raise SimulationFailure(f"the total is {total}, not {least} to {self._possible}")
        return True

    def final_activity(self, client):
        while client.map.tables.get("t") != self._cluster.table:
            yield 0.1
        if not (yield from self._read(client)):
            raise SimulationFailure("the counter is unavailable in a healed cluster")

    def check(self):
        """Each read was checked as it ended."""


class Aliases(_Changes):
    """Rows pass unique aliases among them while the alias becomes the key, and then ceases to be.

    No plan may take that for a collision, and no row may be lost, doubled or left as it once was.
    """

    BY_KEY, BY_ALIAS = Schema.parse(hash="key:int"), Schema.parse(range="alias:int")
    CREATE = admin.CreateTable("t", BY_KEY, "token")

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._rows = {}  # By key: its alias and version.
        self._doubted = None

    def activities(self):
        self._opened = self._cluster.table
        return [self._work, self.changing]

    def _order(self):
        schema = self.BY_ALIAS if self._cluster.table.schema == self.BY_KEY else self.BY_KEY
        return admin.RekeyTable("t", schema, token(self._cluster))

    def _work(self, client):
        random, client.timeout_s = self._world.random, 10
        while self._cluster.is_working and self._doubted is None:
            free = sorted(set(range(7)) - {alias for alias, _ in self._rows.values()})
            key, alias = random.randrange(6), random.choice(free)
            position, body = encode_row(self.BY_KEY, {"key": key, "alias": alias})
            kind, body = (Kind.DELETE, b"") if self._world.chance(0.2) else (Kind.PUT, body)
            # While the alias is the key, the client refuses these.
            (verdict,) = yield from client.write(self._opened, [Write(0, position, kind, body)])
            if isinstance(verdict, OutcomeUnknown):
                self._doubted = key
            elif isinstance(verdict, Outcome) and body:
                self._rows[key] = alias, verdict.version
            elif isinstance(verdict, Outcome):
                self._rows.pop(key, None)
            yield random.choice([0.0001, 0.05])

    def final_activity(self, client):
        stored = yield from client.scan(self._cluster.table, False, page_rows=4)
        rows = [
            (row["key"], (row["alias"], version_of(s))) for s in stored for row in [fields_of(s)]
        ]
        certain = sorted(row for row in rows if row[0] != self._doubted)
        if certain != sorted(row for row in self._rows.items() if row[0] != self._doubted):
            raise SimulationFailure(f"the rows are {rows}, not {self._rows}")

    def check(self):
        """The final scan was checked."""


WORKLOADS = [Salting, Methods, Counters, Aliases]


class RekeySimulation(Simulation):
    _echoing, _echo = IndexSimulation._echoing, IndexSimulation._echo

    def __init__(self, seed, workload=None, **options):
        super().__init__(seed, workloads=[workload or WORKLOADS[seed % len(WORKLOADS)]], **options)
        self.on_map = self._on_map
        self._last = None

    def _table_order(self):
        return self.workloads[0].CREATE

    def _finish_plans(self):
        def review():
            for plan in (yield from see_plans_through(self)):
                if plan.outcome.startswith("row"):
                    raise SimulationFailure(f"plan {plan.id} failed: {plan.outcome}")

        self.world.spawn(self._counted(review()))
        super()._finish_plans()

    def _on_map(self, before):
        self.invariants.on_map(before)
        old, new = self._last, self.metadata.map.tables.get("t")
        self._last = new
        if not old or not new or (step := _step(old, new)) is None:
            return
        self.world.mark(f"step: {step}")
        if self.is_working and self.world.chance(STEPS.get(step, 0)):
            self.world.mark(f"crash at the step: {step}")
            strike_at(self, self.world.random.choice(list(self.metadata.map.partitions.values())))

    def _instrumented(self):
        stack, random = super()._instrumented(), self.world.random
        for owner, name, values in [
            (Applier, "receive", [self._echoing(Applier.receive)]),
            (tables, "FIRST_PARTITIONS_PER_NODE", [1]),
            (backfill, "STEP_ROWS", [1, 250]),
            (sender, "BATCH_ITEMS_MAX", [2, 2_000]),
            (source, "BATCH_BYTES_MAX", [1, 1 << 20]),
        ]:
            stack.enter_context(patch.object(owner, name, random.choice(values)))
        return stack


def _step(old, new):
    if new.layout != old.layout:
        return "cut over"
    if new.rekeying == old.rekeying:
        return None
    if not old.rekeying or not new.rekeying:
        return "shadow made" if new.rekeying else "shadow dropped"
    if new.rekeying.seal != old.rekeying.seal:
        return "table sealed" if new.rekeying.seal else "table unsealed"
    return "partly copied"
