"""One seeded run of transactions: its tables, what goes on beside them, and its own faults."""

from contextlib import suppress
from unittest.mock import patch

from msgspec.msgpack import encode

from shardkv.internal.indexes.hits import read_hits
from shardkv.internal.indexes.plan import plan_query
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import Error
from shardkv_proto.limits import OUTCOME_RETENTION_MS
from shardkv_server.core.features.transactions.messages import AskDecision, AskVote, Decision, Vote
from shardkv_server.core.partition.outbox.messages import BatchAck, Resolve
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged
from tests.simulation import faults
from tests.simulation.control import ROUTERS, SimulatedController
from tests.simulation.history import (
    BY_GROUP,
    GROUPS,
    KEYS,
    HistorySimulation,
    Snapshots,
    skewed_count,
    step_of_time,
)
from tests.simulation.indexes import KINDS, Indexes
from tests.simulation.operations import ask, token
from tests.simulation.transactions.records import SCRATCH, Records
from tests.simulation.transactions.workloads import WORKLOADS
from tests.simulation.world import SimulationFailure

MESSAGES = AskVote, Vote, Resolve, BatchAck, AskDecision, Decision
BY_HASH = Schema.parse(hash="key:int,group:int")


class Surroundings(Snapshots):
    """A few of these in each run: snapshots, a feed, salts and rekeys, splits, drops, indexes.

    Snapshots and feeds are held to the true commits, in which a transaction has one version. So
    they show it whole or not at all.
    """

    _acknowledged = property(lambda self: self._cluster.records.acknowledged, lambda *_: None)

    def activities(self):
        super().activities()
        choices = [self._read_snapshots, self._follow, self._split, self._drop, self._index]
        return [self._reshape, *self._world.random.sample(choices, 2)]

    def _split(self, client):
        """Of the compound table. The operator sees to the first."""
        cluster, random = self._cluster, self._world.random
        while cluster.is_working:
            yield random.expovariate(1 / 0.4)
            partitions = cluster.metadata.map.partitions_of(self._tables[1])
            position = BY_GROUP.position([random.choice(GROUPS), random.choice(KEYS)])
            merge = admin.MergePartition("u", random.choice(partitions).id, token(cluster))
            yield from ask(cluster, random.choice([admin.SplitPartition("u", position), merge]))

    def _drop(self, client):
        cluster = self._cluster
        while cluster.is_working:
            if scratch := cluster.metadata.map.tables.get(SCRATCH):
                if isinstance(
                    (yield from ask(cluster, admin.DropTable(scratch.id))), admin.Revision
                ):
                    self._world.mark("table dropped")
            else:
                yield from ask(cluster, cluster.table_order(SCRATCH, partitions=1))
                yield self._world.random.expovariate(1 / 0.4)

    def _index(self, client):
        random = self._world.random
        for name in random.sample(list(KINDS), 2):
            index = Index(
                name=name, columns=parse_index_columns("tag:int"), token=name, **KINDS[name]
            )
            yield from ask(self._cluster, admin.CreateIndex(self._tables[0].id, index))
            yield random.expovariate(1 / 0.3)

    def check(self):
        super().check()
        Indexes(self._cluster).check()


def routers_down(cluster):
    world, names = cluster.world, [each.name for each in [*cluster.nodes, *cluster.clients]]
    if cluster.controller.running:
        world.mark("routers down")
        cluster.controller.crash()
        yield from faults.cut(cluster, [(ROUTERS, name) for name in names])
        SimulatedController(cluster)


class TransactionSimulation(HistorySimulation):
    TABLES = "tuv"
    FAULTS = (skewed_count, step_of_time, faults.partial_isolation, routers_down)
    fault_s = 2

    def __init__(self, seed, workload=None, **options):
        super().__init__(seed, Surroundings, **options)
        self.records = Records(self.world)
        self.ambush_chance = (
            0 if "faults" in options else self.world.random.choice([0, 0.005, 0.02])
        )
        self.has_unique_index = not workload and seed % 6 == 2  # Half of the medleys.
        self.workloads.append((workload or WORKLOADS[seed % len(WORKLOADS)])(self))

    @property
    def may_forget_outcomes(self):
        has_wrong_clocks = self.has_wrong_clocks or self.world.marks["wrong clock"]
        return self.retention_ms < OUTCOME_RETENTION_MS or has_wrong_clocks or self._spare_disks < 1

    def _other_tables(self):
        return [*super()._other_tables(), self.table_order("v", partitions=2)]

    def table_order(self, name, schema=BY_HASH, **options):
        history_ms = 1000 * self.history_s
        return admin.CreateTable(name, schema, token(self), history_ms=history_ms, **options)

    def await_tables(self, client):
        while not set(self.TABLES) <= client.map.tables.keys():
            yield 0.05

    async def look_up(self, client, record):
        """An index finds each row of an acknowledged write, for as long as that stands."""
        table = client.map.tables["t"]
        indexes = [i for i in table.indexes if i.state == "ready" and not i.asynchronous]
        rows = [step.row for step in record.written if step.row.table == "t"]
        if not (indexes and rows and record.outcome == "committed"):
            return
        index, key = self.world.random.choice(indexes), rows[-1].key_in(table.schema)
        plan, found = plan_query(table, index, {"prefix": record.mark["tag"]}), []
        with suppress(Error):
            async for hits in read_hits(client.dispatcher, plan, *plan.rest(None)):
                found += [table.schema.key_of(row) for _, row, _ in hits]
            self.world.mark(f"query: {index.name}")
            if key not in map(list, found):
                (stored,) = await client.dispatcher.get_many(
                    table, [table.schema.position(key)], False
                )
                if stored and fields_of(stored)["by"] == record.serial:
                    raise SimulationFailure(f"index {index.name} lacks {rows[-1]} of {record}")

    def _instrumented(self):
        """A commit is over so soon that faults which come by the clock seldom fall inside one."""
        stack, world, send = super()._instrumented(), self.world, Runtime.send

        def watched_send(runtime, to, message):
            send(runtime, to, message)
            if not (isinstance(message, MESSAGES) and self.is_working):
                return
            if world.chance(0.1):  # Much later than the network would bring it.
                late_s = world.random.expovariate(1 / 0.3)
                world.after(late_s, self._repeat, runtime.id, to, encode(message))
            if world.chance(self.ambush_chance):
                self.ambush_chance /= 4
                world.mark(f"crash at a message: {type(message).__name__}")
                victim = self.by_id[world.random.choice([runtime.id, to])]
                self.strike(faults.crash_of(self, [victim]), delay_s=0.004)

        stack.enter_context(patch.object(Runtime, "send", watched_send))
        return stack

    def _repeat(self, sender, to, encoded):
        node = self.by_id[to]
        node.deliver(node.receive, to, sender, [encoded])

    def _found(self):
        super()._found()
        if self.has_unique_index:
            columns = parse_index_columns("name:int")
            index = Index(name="name", columns=columns, token="name", scope="global", unique=True)
            tables = self.metadata.map.tables
            self.controller.submit(admin.CreateIndex(tables["u"].id, index), lambda answer: None)
            self._wait(
                lambda: "" if [i.state for i in tables["u"].indexes] == ["ready"] else "no index",
                step_s=0.05,
            )

    def _finish_plans(self):
        """The locks must go by themselves, before the last transactions meet them."""
        super()._finish_plans()
        self._wait(self.invariants.unsettled)
        self._wait(self.leftovers)
        self._wait(lambda: "an index is building" if self._is_building() else "")

    def _is_building(self):
        return any(index.state == "building" for index in self.table.indexes)

    def leftovers(self):
        for node in self.nodes:
            backlog, attempts = (
                node.core.manager.backlog,
                node.core.transactions.coordinator.attempts,
            )
            if backlog.locks or backlog.unsettled_locks or attempts:
                return f"a lock is left in the memory of {node.name}: {backlog}, {attempts}"
            try:
                for section in sections.LOCKS, sections.OUTBOX:
                    if left := [*node.core.store.items(*section.keys)]:
                        return f"a lock or an outbox record is left on {node.name}: {left}"
            except Damaged as damage:
                return f"the scrubber has yet to find that {damage}"
        return ""

    def _untidy(self):
        return self.leftovers() or super()._untidy()
