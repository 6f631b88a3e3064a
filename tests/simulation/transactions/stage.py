"""A cluster in which a script plays one story, and which then faces the same judges as any seed.

Each table has one partition, and each of those its own primary. A script is a generator, as a
workload is. It yields a number to sleep, or a task to get that task's record.
"""

from itertools import count
from typing import get_args
from unittest.mock import patch

from shardkv_proto import admin
from shardkv_proto.encoding.versions import FIRST_STAMP
from shardkv_proto.limits import OUTCOME_RETENTION_MS
from shardkv_proto.requests import Commits, Writes
from shardkv_server.core.node import Node
from shardkv_server.core.partition import idempotency
from shardkv_server.core.replication.messages import ReplicaMessage
from shardkv_server.core.requests import admission
from tests.simulation.clients import SimulatedClient
from tests.simulation.control import ROUTERS
from tests.simulation.history import BY_RANGE, Snapshots
from tests.simulation.indexes import Indexes
from tests.simulation.scripts import no_fault
from tests.simulation.transactions.records import Row
from tests.simulation.transactions.replay import check_lists
from tests.simulation.transactions.simulation import BY_HASH, TransactionSimulation
from tests.simulation.transactions.workloads import Transactions
from tests.simulation.world import SimulationFailure

# A transaction's home is the row that it writes first.
A, B, C = (Row(table, 0, 10) for table in "tuv")
A2, B2, C2 = (Row(table, 0, 90) for table in "tuv")


class Gate:
    """Keeps messages from their receivers, for as long as it is shut."""

    def __init__(self, wanted):
        self.wanted, self.held, self.is_shut = wanted, [], True

    def open(self, to=None):
        """Opening it again repeats them. They may go `to` a node that they were not meant for."""
        self.is_shut = False
        for receiver, sender, message in self.held:
            if (node := to or receiver).running:
                node.later(0, node.core.receive, sender, [message])

    def lose(self):
        self.is_shut = False


class _Script(Transactions):
    def __init__(self, cluster):
        super().__init__(cluster)
        self._rows, self._erased = [A, B, C], cluster.erased

    def activities(self):
        return [self._play]

    def _play(self, client):
        stage = self._cluster
        stage.readers.activities()
        yield from stage.until(lambda: not stage.invariants.unsettled())
        yield from stage.script(stage)
        yield 0.1  # For what the script has just set going to meet any gate that is still shut.
        for gate in stage.gates:
            if gate.is_shut:
                gate.open()
        for node in stage.nodes:
            if not node.running:
                node.start()
        stage.world.cuts.clear()
        stage.world.after(0, stage.announce_map)
        yield from stage.demand(lambda: not stage.has_callers_waiting, "a call has not ended", 15)
        yield from stage.demand(lambda: not stage.leftovers(), "a lock or a record is left", 3)
        self._only_appended = not stage.erased and all(
            step.element or record.outcome == "aborted"
            for record in self._records.all
            for step in record.written
        )

    def check(self):
        if self._only_appended:
            check_lists(self._records.all)
        super().check()


class _Readers(Snapshots):
    _acknowledged = property(lambda self: self._cluster.records.acknowledged, lambda *_: None)

    def activities(self):
        super().activities()
        return []

    def check(self):
        super().check()
        Indexes(self._cluster).check()


class Stage(TransactionSimulation):
    fault_s = 0

    def __init__(self, script):
        options = {"replicas": 3, "history_s": 600, "retention_ms": OUTCOME_RETENTION_MS}
        options |= getattr(script, "options", {})
        self._replicas, self._retention_ms = options["replicas"], options["retention_ms"]
        self.script, self.gates, self.erased = script, [], set()
        self.calls = {}  # Each task, with its client.
        self.requests = []  # Each write or commit that a node has been sent.
        super().__init__(1, _Script, faults=[no_fault], history_s=options["history_s"])
        self.workloads[0] = self.readers = _Readers(self)
        self.turn_s, self.reboots = 0, 0
        self._elements = count(1)

    def table_order(self, name):
        return super().table_order(name, BY_RANGE, replicas=self._replicas)

    def _table_order(self):
        return self.table_order("t")

    def _other_tables(self):
        return [*map(self.table_order, "uv")]

    def _instrumented(self):
        stack, receive, serve = super()._instrumented(), Node.receive, Node.serve

        def gated_receive(core, sender, messages):
            node = self.by_id[core.runtime.id]
            for message in messages:
                if gate := next(
                    (g for g in self.gates if g.is_shut and g.wanted(node, message)), None
                ):
                    gate.held.append((node, sender, message))
                elif node.core is core:
                    receive(core, sender, [message])

        def watched_serve(core, caller, request):
            if isinstance(request.body, Commits | Writes):
                self.requests.append(request)
            serve(core, caller, request)

        self.retention_ms = self._retention_ms
        for owner, name, value in [
            (Node, "receive", gated_receive),
            (Node, "serve", watched_serve),
            (idempotency, "OUTCOME_RETENTION_MS", self.retention_ms),
            (admission, "OUTCOME_RETENTION_MS", self.retention_ms),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        return stack

    # Where things are.

    def position(self, row):
        schema = self.metadata.map.tables[row.table].schema
        return schema.position(row.key_in(schema))

    def partition(self, row):
        cluster_map = self.metadata.map
        return cluster_map.layout(cluster_map.tables[row.table].layout).at(self.position(row))

    def primary(self, row):
        return self.by_id[self.partition(row).primary]

    def leader(self, row):
        hosted = self.primary(row).core.partitions.get(self.partition(row).id)
        return hosted and hosted.leader

    def is_locked(self, row):
        return self.position(row) in self.leader(row).locks.held

    # Callers. Each has a client of its own, so that none learns of another's versions.

    def client(self):
        self.clients.append(client := SimulatedClient(self, f"client{len(self.clients)}"))
        client.take_map(self.metadata.map.revision, dict(self.metadata.map.encoded))
        client.timeout_s = 10
        return client

    @property
    def has_callers_waiting(self):
        return any(client.running and not task.done() for task, client in self.calls.items())

    def start(self, body, *, plainly=False):
        client, run = self.client(), self.records.plainly if plainly else self.records.once
        self.calls[task := client.loop.create_task(run(client, body))] = client
        return task

    def plain(self, call):
        """`call` is given the record, and makes one write."""

        async def body(tx):
            call(tx)

        return self.start(body, plainly=True)

    def plain_append(self, row):
        return self.plain(lambda tx: tx.append(row, next(self._elements)))

    def plain_get(self, row):
        return self.start(lambda tx: tx.get(row), plainly=True)

    def append(self, *rows, reading=(), after=None):
        """A transaction. It reads rows, or whole tables by name, and commits `after` a future."""

        async def body(tx):
            for each in reading:
                await (tx.scan(each) if isinstance(each, str) else tx.get(each))
            if after:
                await after
            for row in rows:
                tx.append(row, next(self._elements))

        return self.start(body)

    def read(self, *reading, then_append=()):
        """Returns, once it has read, a function that commits the transaction and gives its task."""
        go = self.client().loop.create_future()
        task, number = self.append(*then_append, reading=reading, after=go), len(self.records.all)
        records = self.records.all
        yield from self.until(
            lambda: records[number:] and len(records[number].steps) == len(reading)
        )

        def commit():
            go.set_result(None)
            return task

        return commit

    def beside(self, steps):
        """Run another generator meanwhile, with a client. Returns a future for its result."""
        client = self.client()
        self.calls[done := client.loop.create_future()] = client

        def run():
            done.set_result((yield from steps(client)))

        client.later(0, client.run, run())
        return done

    def run_beside(self, work):
        """Likewise for an async function."""
        client = self.client()
        self.calls[client.loop.create_task(work(client))] = client

    def send_again(self, request, row):
        """As the network might, to whoever leads a row now. Nobody hears the answer."""
        node = self.primary(row)
        node.later(0, node.core.serve, lambda reply: None, request)

    # Messages and faults.

    def hold(self, kinds, row=None, where=lambda message: True, at=None):
        """Some messages, perhaps only those to one node, or the partition that a row is in now."""
        id, kinds = row and self.partition(row).id, get_args(kinds) or [kinds]

        def wanted(node, message):
            is_there = id in (None, message.partition) and at in (None, node)
            return type(message) in kinds and is_there and where(message)

        self.gates.append(gate := Gate(wanted))
        return gate

    def until(self, condition, seconds=10):
        deadline = self.world.now + seconds
        while not condition():
            if self.world.now > deadline:
                raise TimeoutError("the story did not go as its script says")
            yield 0.003

    def reach(self, gate):
        yield from self.until(lambda: gate.held)

    def demand(self, condition, complaint, seconds=5):
        try:
            yield from self.until(condition, seconds)
        except TimeoutError:
            raise SimulationFailure(f"no progress in {seconds} s: {complaint}") from None

    def expect(self, task, seconds=5):
        """The record of a call that must commit, and soon."""
        yield from self.demand(task.done, "a call has not ended", seconds)
        if (record := task.result()).outcome != "committed":
            raise SimulationFailure(f"{record} should have committed")
        return record

    def run_ahead(self, row, seconds=0.4):
        """The stamps of a row's primary, as after it has heard from a node with a fast clock."""
        stamps = self.primary(row).core.stamps
        stamps.observe(stamps.now() + int(seconds * 1e6))

    def forget_stamps(self):
        """As on nodes that have had no part in anything so far."""
        for node in self.nodes:
            if node.running:
                node.core.stamps.highest = FIRST_STAMP

    def stop_the_map(self, *processes):
        self.world.cuts.update((ROUTERS, each.name) for each in processes)

    def announce_map(self):
        for each in [*self.nodes, *self.clients]:
            self.metadata.send_map(each)

    def replace_primary(self, row):
        """Returns the old one, which hears nothing of it, and still answers whoever asks."""
        old = self.primary(row)
        old.drop_connection()
        self.world.cuts.update([(ROUTERS, old.name), (old.name, ROUTERS)])
        self.hold(ReplicaMessage, at=old)
        yield from self.until(lambda: self.primary(row) is not old and self.leader(row))
        return old

    def fail_over(self, row):
        old = self.primary(row)
        old.crash(noticed=True)
        yield from self.until(lambda: self.primary(row) is not old and self.leader(row))

    # Commands. They go on in the background.

    def order(self, command):
        self.controller.submit(command, lambda answer: None)

    def rekey(self, name):
        def approve(plan):
            self.world.after(0, self.order, admin.SteerPlan(plan.id, "approve"))

        self.controller.submit(admin.RekeyTable(name, BY_HASH, "rekey", partitions=1), approve)

    def record_of(self, name, process=None):
        """A table, in the true map or in a node's."""
        return (process.core.runtime.map if process else self.metadata.map).tables.get(name)

    def until_all_know(self, name, condition):
        yield from self.until(lambda: all(condition(self.record_of(name, n)) for n in self.nodes))


def staged(**options):
    """For a script that needs other `replicas`, `history_s` or `retention_ms`."""

    def decorate(script):
        script.options = options
        return script

    return decorate


def play(script):
    return Stage(script).run()
