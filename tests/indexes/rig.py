"""A simulated cluster with one table, whose requests and faults a test makes by hand."""

from itertools import count

from msgspec.structs import replace

from shardkv_proto.admin import CreateIndex, CreateTable
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.operations import Kind, Write, request_id
from shardkv_proto.requests import Commits
from shardkv_proto.transactions import Commit
from shardkv_server.core.partition.leader import Work
from tests.simulation.simulation import Simulation


class Rig(Simulation):
    def __init__(self, schema, **options):
        super().__init__(seed=1, operations=[])
        self._order, self._names = CreateTable("t", schema, "token", **options), count()
        self._found()
        self.settle()

    def _table_order(self):
        return self._order

    def settle(self):
        self._wait(self.invariants.unsettled)

    def until(self, condition):
        self._wait(lambda: "" if condition() else "the condition does not hold", step_s=0.01)

    def finish(self, steps):
        self.world.spawn(self._counted(steps))
        self.until(lambda: not self._unfinished)

    def index(self, name, on, **options):
        index = Index(name=name, columns=parse_index_columns(on), token=name, **options)
        self.controller.submit(CreateIndex(self.table.id, index), lambda answer: None)
        self.until(lambda: any((i.name, i.state) == (name, "ready") for i in self.table.indexes))
        self.until(
            lambda: all(node.core.runtime.map.tables["t"] == self.table for node in self.nodes)
        )
        self.until(lambda: not isinstance(self.replica_at(b"").admit(Work.BARRIER), str))

    def partition_at(self, position):
        return self.metadata.map.layout(self.table.layout).at(position)

    def replica_at(self, position):
        partition = self.partition_at(position)
        return self.by_id[partition.primary].core.partitions[partition.id]

    def puts(self, rows, **options):
        encoded = (encode_row(self.table.schema, row) for row in rows)
        return [Write(n, at, Kind.PUT, body, **options) for n, (at, body) in enumerate(encoded)]

    def ask(self, position, action):
        """The answer of a position's primary. `action` is given its core, and the token."""
        node, answers = self.by_id[self.partition_at(position).primary], []
        node.deliver(action, node.core, answers.append)
        self.until(lambda: answers)
        return answers[0]

    def get(self, positions):
        """One attempt."""
        layout = self.table.layout
        return self.ask(
            positions[0], lambda core, token: core.reads.get(token, layout, positions, False)
        )

    def commit(self, writes):
        """One attempt, at a transaction. Its outcome is the reply's one item."""
        layout, home = self.table.layout, writes[0].position
        numbered = [(layout, replace(write, ordinal=n)) for n, write in enumerate(writes)]

        def commit(core, token):
            name = request_id(core.clock.time_ms(), next(self._names).to_bytes(8))
            core.commits.serve(token, Commits([Commit(name, 0, layout, home, numbered).encode()]))

        return self.ask(home, commit)

    def send(self, writes, shared=False):
        """One attempt."""

        def write(core, token):
            name = request_id(core.clock.time_ms(), next(self._names).to_bytes(8))
            core.writes.write(token, self.table.layout, name, writes, shared)

        return self.ask(writes[0].position, write)

    def write(self, writes):
        """With all the attempts that it takes."""
        outcomes = []

        def activity(client):
            client.timeout_s = 50
            outcomes.extend((yield from client.write(self.table, writes)))

        self._start(activity)
        self.until(lambda: outcomes)
        assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        return outcomes
