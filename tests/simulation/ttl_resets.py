"""A table's stored rows are given one TTL after another, under faults."""

from unittest.mock import patch

from shardkv_proto.admin import SetTtl
from shardkv_proto.encoding.expiry import DEFAULT_TTL, NEVER
from shardkv_proto.encoding.rows import encode_row, expiry_of, fields_of, version_of
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_server.core.partition import backfill
from shardkv_server.core.storage import sections
from tests.simulation.operations import ask
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

DAY_MS = 86_400_000
KEYS = range(0, 100, 4)
OWN_TTLS = (DEFAULT_TTL, NEVER, 900 * DAY_MS)  # By the key's remainder.


class TtlResets:
    """In the end the last TTL alone holds on every copy, but for rows with their own."""

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._last_ms = self._world.random.choice([0, 1, 30 * DAY_MS])
        self._written = set()

    def activities(self):
        return [self._write_and_reset]

    def _write_and_reset(self, client):
        cluster, random = self._cluster, self._world.random
        rows = [(key, *encode_row(cluster.table.schema, {"key": key})) for key in KEYS]
        writes = [
            Write(number, place, Kind.PUT, body, ttl_ms=OWN_TTLS[key % 3])
            for number, (key, place, body) in enumerate(rows)
        ]
        verdicts = yield from client.write(cluster.table, writes)
        self._written = {k for k, v in zip(KEYS, verdicts, strict=True) if isinstance(v, Outcome)}
        while cluster.is_working:
            if cluster.table.ttl_reset:
                self._world.mark("TTL reset during a reset")
            ttl_ms = random.choice([0, 10 * DAY_MS, 20 * DAY_MS, self._last_ms])
            yield from ask(cluster, SetTtl(cluster.table.id, ttl_ms, existing=True))
            yield random.expovariate(1)

    def final_activity(self, client):
        cluster = self._cluster
        while cluster.table.ttl_ms != self._last_ms:
            yield from ask(cluster, SetTtl(cluster.table.id, self._last_ms, existing=True))
        while cluster.table.ttl_reset:
            yield 0.1
        yield 3

    def check(self):
        keys = sections.under(sections.ROWS.of(self._cluster.table.layout))
        nodes = [node for node in self._cluster.nodes if node.running]
        rows = [row for node in nodes for _, row in node.core.store.items(*keys)]
        kept = {key for key in self._written if key % 3 or self._last_ms != 1}
        if lost := kept - {fields_of(row)["key"] for row in rows}:
            raise SimulationFailure(f"rows {sorted(lost)} were deleted")
        for row in rows:
            key = fields_of(row)["key"]
            ttl_ms = (self._last_ms, 0, OWN_TTLS[2])[key % 3]
            wanted_ms = ttl_ms and version_of(row) // 1000 + ttl_ms
            if abs(expiry_of(row) - wanted_ms) > DAY_MS:
                raise SimulationFailure(f"row {key} expires at {expiry_of(row)}, not {wanted_ms}")


class TtlResetSimulation(Simulation):
    def __init__(self, seed, **options):
        super().__init__(seed, workloads=[TtlResets], **options)

    def _instrumented(self):
        stack, rows = super()._instrumented(), self.world.random.choice([1, 250])
        stack.enter_context(patch.object(backfill, "STEP_ROWS", rows))
        return stack
