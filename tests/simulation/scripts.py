"""Simulations that tell one story, where chance would seldom come upon it."""

from shardkv_proto.encoding.rows import encode_row, fields_of
from shardkv_proto.errors import Unavailable
from shardkv_proto.operations import Kind, Outcome, Write
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

KEYS = range(0, 30, 2)  # All in the first partition.


def _key(row):
    return row.get("key", -1)


def no_fault(cluster):
    yield 0


class Stage:
    """What a script works with. Its methods are generators, like the script itself."""

    def __init__(self, cluster, client):
        self.cluster, self.client, self.world = cluster, client, cluster.world
        client.timeout_s = 10

    @property
    def partition(self):
        return self.cluster.metadata.map.partitions_of(self.cluster.table)[0]

    @property
    def nodes(self):
        """Of the first partition, its primary first."""
        ids = sorted(self.partition.replicas, key=lambda id: id != self.partition.primary)
        return [self.cluster.by_id[id] for id in ids]

    def copy_on(self, node):
        return node.core.manager.copies[self.partition.id]

    def record_of(self, node):
        return self.cluster.metadata.map.nodes[node.id]

    def put(self, value, keys=KEYS):
        table = self.cluster.table
        rows = [encode_row(table.schema, {"key": key, "value": value}) for key in keys]
        writes = [Write(n, position, Kind.PUT, body) for n, (position, body) in enumerate(rows)]
        verdicts = yield from self.client.write(table, writes)
        return all(isinstance(verdict, Outcome) for verdict in verdicts)

    def expect(self, value, *, or_silence=False):
        rows = yield from self.client.scan(self.cluster.table, False, 100)
        if isinstance(rows, Unavailable) and or_silence:
            return
        found = rows if isinstance(rows, Unavailable) else sorted(map(fields_of, rows), key=_key)
        if found != [{"key": key, "value": value} for key in KEYS]:
            raise SimulationFailure(f"the rows should hold {value!r}, not {found}")

    def until(self, condition, what, seconds=20):
        deadline = self.world.now + seconds
        while not condition():
            if self.world.now > deadline:
                raise SimulationFailure(f"not within {seconds} s: {what}")
            yield 0.05

    def settle(self):
        yield 1  # For the commit to be told and stored.
        yield from self.until(lambda: not self.cluster.invariants.unsettled(), "a settled cluster")


def play(script, seed=1):
    class Workload:
        def __init__(self, cluster):
            self._cluster = cluster

        def activities(self):
            return [lambda client: script(Stage(self._cluster, client))]

        def final_activity(self, client):
            yield 0

        def check(self):
            """The script has."""

    return Simulation(seed, [no_fault], [Workload]).run()
