"""A table's TTL field changes again and again, under faults, and then the time passes."""

from unittest.mock import patch

from shardkv_proto.admin import SetTtlField
from shardkv_proto.encoding.rows import encode_row, expiry_of, fields_of, version_of
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_server.core.partition import backfill
from shardkv_server.core.storage import sections
from tests.simulation.operations import ask
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

HOUR_S = 3_600  # More than any clock is wrong by.
KEYS = range(0, 100, 4)
FIELDS = ("former", "final", "never")


class TtlFields:
    """Every row has one field that says "in an hour". In the end those with the table's last TTL
    field are gone, though nobody read them, and every other is there, as it was last written.
    """

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._versions = {}  # By key, of the rows whose every write was acknowledged.
        self._doubted = set()

    def activities(self):
        return [self._write, self._change]

    def _write(self, client):
        random, table = self._world.random, self._cluster.table
        soon, keys = self._cluster.nodes[0].clock.wall_ms() // 1000 + HOUR_S, KEYS
        while self._cluster.is_working:
            rows = [encode_row(table.schema, {"key": k, FIELDS[k % 3]: soon}) for k in keys]
            writes = [Write(n, place, Kind.PUT, body) for n, (place, body) in enumerate(rows)]
            for key, verdict in zip(keys, (yield from client.write(table, writes)), strict=True):
                if isinstance(verdict, Outcome):
                    self._versions[key] = verdict.version
                else:
                    self._doubted.add(key)
            keys = random.sample(KEYS, 2)
            yield random.expovariate(1 / 0.5)

    def _change(self, client):
        cluster, random = self._cluster, self._world.random
        while cluster.is_working:
            if cluster.table.is_changing_ttl:
                self._world.mark("TTL field changed during a backfill")
            field = random.choice(["former", "former", "final", ""])
            yield from ask(cluster, SetTtlField(cluster.table.id, field))
            yield random.expovariate(1)

    def _set(self, field):
        while self._cluster.table.ttl_field != field:
            yield from ask(self._cluster, SetTtlField(self._cluster.table.id, field))

    def final_activity(self, client):
        cluster = self._cluster
        yield from self._set("former")
        while cluster.table.is_changing_ttl:
            yield 0.1
        # The backfill is held up, so that the rows fall due by a field that no longer counts.
        with patch.object(backfill.Backfill, "step", lambda self: 0):
            yield from self._set("final")
            yield 1
            for node in cluster.nodes:
                node.clock.skew_ms = 2_000 * HOUR_S
            while any(node.core.clock.time_ms() < self._due_ms() for node in self._nodes()):
                yield 0.2
            yield 2
        while cluster.table.is_changing_ttl or any("final" in fields_of(r) for r in self._rows()):
            yield 0.2
        yield 1

    def _nodes(self):
        return [node for node in self._cluster.nodes if node.running]

    def _rows(self):
        keys = sections.under(sections.ROWS.of(self._cluster.table.layout))
        return [stored for node in self._nodes() for _, stored in node.core.store.items(*keys)]

    def _due_ms(self):
        return max(map(expiry_of, self._rows()), default=0)

    def check(self):
        found = {fields_of(stored)["key"]: stored for stored in self._rows()}
        for key, version in self._versions.items():
            if FIELDS[key % 3] == "final":
                continue
            if key not in found:
                raise SimulationFailure(f"row {key} expired by a field that no longer counted")
            if expiry_of(found[key]):
                raise SimulationFailure(f"row {key} has kept its old expiry")
            if key not in self._doubted and version_of(found[key]) != version:
                raise SimulationFailure(f"the backfill changed the version of row {key}")


class TtlFieldSimulation(Simulation):
    def __init__(self, seed, **options):
        super().__init__(seed, workloads=[TtlFields], **options)

    def _instrumented(self):
        stack, rows = super()._instrumented(), self.world.random.choice([1, 250])
        stack.enter_context(patch.object(backfill, "STEP_ROWS", rows))
        return stack
