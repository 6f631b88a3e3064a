from functools import partial
from itertools import count

import pytest

from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.limits import BATCH_ITEMS_MAX, ROW_BYTES_MAX
from shardkv_proto.operations import Kind, Status, Write, request_id
from shardkv_proto.requests import Changes, Commits, Gets, Query, Request, Scan, Writes
from shardkv_proto.transactions import Commit
from shardkv_server.core.replication import follower
from shardkv_server.core.storage.sections import ROWS
from tests.indexes.rig import Rig
from tests.simulation.cold import PageCache
from tests.simulation.expiry import ExpirySimulation
from tests.simulation.history import HistorySimulation
from tests.simulation.indexes import IndexSimulation
from tests.simulation.nodes import SimulatedNode
from tests.simulation.rekeys import RekeySimulation
from tests.simulation.simulation import Simulation
from tests.simulation.transactions.simulation import TransactionSimulation
from tests.simulation.unique import UniqueSimulation

IDS = range(300)
STRAYS_MAX = 30  # The node's own records, and the first of each section that is looked into.
KINDS = [
    Simulation,
    IndexSimulation,
    ExpirySimulation,
    HistorySimulation,
    RekeySimulation,
    TransactionSimulation,
    UniqueSimulation,
]


class ColdRig(Rig):
    def __init__(self):
        super().__init__(Schema.parse(hash="id:int"), partitions=3)
        self.index("by_tag", "tag:int", scope="local")
        self.index("by_name", "name:int", scope="global")
        self.past = max(outcome.version for outcome in self.write(self.rows(IDS, 0)))
        self.write(self.rows(IDS, 1))
        self.settle()
        self._numbers = count()
        self.own = self.partition_at(b"")
        self.ids = [id for id in IDS if self.position(id) < self.own.end]
        self.primary = self.by_id[self.own.primary]
        self.followers = [self.by_id[id] for id in self.own.replicas if id != self.own.primary]
        for node in self.nodes:
            node.core.scrubber.tick = lambda: None  # It would warm everything.
            node.cache.evict()

    def position(self, id):
        return self.table.schema.position((id,))

    def rows(self, ids, value):
        return self.puts({"id": id, "tag": value, "name": id + 1000 * value} for id in ids)

    def name(self):
        return request_id(self.primary.core.clock.time_ms(), next(self._numbers).to_bytes(8))

    def begin(self, body):
        answers, request = [], Request(self.primary.id, self.table.layout, body)
        self.primary.deliver(self.primary.core.serve, answers.append, request)
        return answers

    def call(self, body):
        answers = self.begin(body)
        self.until(lambda: answers)
        return answers[0]

    def pass_time(self, seconds):
        end = self.world.now + seconds
        self.until(lambda: self.world.now >= end)

    @property
    def waits(self):
        return max(node.cache.waits for node in self.nodes)


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(SimulatedNode, "make_cache", partial(PageCache, evicts=False))
    return ColdRig()


def transaction(rig):
    layout, writes = rig.table.layout, rig.rows(IDS, 2)
    commit = Commit(rig.name(), 0, layout, rig.position(rig.ids[0]), [(layout, w) for w in writes])
    return Commits([commit.encode()])


def query(rig):
    (index,) = (each for each in rig.table.indexes if each.scope == "local")
    return Query(index.id, [(b"", rig.own.end)], Scan(b"", END))


def deletes(rig):
    return Writes(rig.name(), [Write(id, rig.position(id), Kind.DELETE, b"") for id in rig.ids])


BODIES = {
    "get": lambda rig: Gets([*map(rig.position, rig.ids)]),
    "get of the past": lambda rig: Gets([*map(rig.position, rig.ids)], at=rig.past),
    "scan": lambda rig: Scan(b"", END),
    "scan of the past": lambda rig: Scan(b"", END, at=rig.past),
    "query": query,
    "feed": lambda rig: Changes([(b"", rig.own.end)], rig.table.created),
    "puts": lambda rig: Writes(rig.name(), rig.rows(rig.ids, 2)),
    "deletes": deletes,
    "transaction": transaction,
}


def test_no_node_waits_for_the_disk_on_behalf_of_a_request(rig):
    for kind, body in BODIES.items():
        for node in rig.nodes:
            node.cache.evict()
        reply = rig.call(body(rig))
        rig.pass_time(1)
        assert {reply.status, *reply.statuses} == {Status.OK}, kind
        assert len(reply.values or reply.changes) >= len(rig.ids) or kind == "transaction", kind
        assert rig.waits < STRAYS_MAX < len(rig.ids), kind


def test_a_request_past_a_limit_is_refused_without_the_disk(rig):
    """Or else looking for its pages could hold the loop for longer than a lease."""
    position = rig.position(rig.ids[0])
    many = [Write(n, position, Kind.DELETE, b"") for n in range(BATCH_ITEMS_MAX + 1)]
    erase = Erase(END, b"").encode()
    bodies = [
        Gets([position] * len(many)),
        Writes(rig.name(), many),
        Writes(rig.name(), [Write(n, position, Kind.ERASE, erase) for n in (0, 1)]),
        Writes(rig.name(), [Write(0, position, Kind.PUT, bytes(2 * ROW_BYTES_MAX))]),
    ]
    rig.primary.cache.is_stuck = True
    for body in bodies:
        reply = rig.call(body)
        assert Status.INVALID in (reply.status, *reply.statuses)


def test_calls_for_hot_rows_pass_those_for_cold_ones(rig):
    hot, *cold = rig.ids
    rig.call(Writes(rig.name(), rig.rows([hot], 2)))
    rig.pass_time(1)
    for node in rig.nodes:
        node.cache.is_stuck = True
    waiting = [
        rig.begin(Gets([*map(rig.position, cold)])),
        rig.begin(Writes(rig.name(), rig.rows(cold, 2))),
    ]
    rig.pass_time(5)
    assert rig.call(Writes(rig.name(), rig.rows([hot], 2))).statuses == [Status.OK]
    assert rig.call(Gets([rig.position(hot)])).statuses == [Status.OK]
    assert waiting == [[], []] and rig.partition_at(b"") == rig.own
    for node in rig.nodes:
        node.cache.is_stuck = False
    rig.until(lambda: all(waiting))


def unindexed_puts(rig, text):
    """They leave the global index as it is, so no follower has to log anything for it."""
    rows = ({"id": id, "tag": 1, "name": id + 1000, "text": text} for id in rig.ids)
    return Writes(rig.name(), rig.puts(rows))


def test_followers_acknowledge_what_they_cannot_yet_apply_but_only_so_much(rig, monkeypatch):
    for node in rig.followers:
        node.cache.is_stuck = True
    for text in "abc":
        assert set(rig.call(unindexed_puts(rig, text)).statuses) == {Status.OK}
    monkeypatch.setattr(follower, "UNAPPLIED_BYTES_MAX", 1_000)
    answers = rig.begin(unindexed_puts(rig, "d"))
    rig.pass_time(0.9)
    assert not answers and rig.waits < STRAYS_MAX
    assert rig.call(Gets([rig.position(rig.ids[0])])).statuses == [Status.OK], "it has leases"
    for node in rig.followers:
        node.cache.is_stuck = False
    rig.until(lambda: answers)
    rig.settle()


def test_a_new_primary_applies_its_backlog_before_it_serves(rig):
    for node in rig.followers:
        node.cache.is_stuck = True
    rig.call(unindexed_puts(rig, "acknowledged"))
    rig.primary.crash(noticed=True)
    rig.until(lambda: rig.partition_at(b"").primary != rig.own.primary)
    rig.primary = rig.by_id[rig.partition_at(b"").primary]
    rig.pass_time(1)
    assert rig.primary.core.partitions[rig.own.id].leader is None
    for node in rig.followers:
        node.cache.is_stuck = False
    rig.until(lambda: rig.primary.core.partitions[rig.own.id].leader)
    assert rig.primary.cache.waits < STRAYS_MAX
    assert b"acknowledged" in rig.call(Gets([rig.position(rig.ids[0])])).values[0]


def test_no_node_waits_for_the_disk_on_behalf_of_a_background_job(rig):
    for name, scope in ("by_id", "local"), ("by_both", "global"):
        for node in rig.nodes:
            node.cache.evict()
        rig.index(name, "tag:int,name:int", scope=scope)
        assert rig.waits < STRAYS_MAX, scope
    for node in rig.nodes:
        del node.core.scrubber.tick
        node.cache.evict()
    rig.until(lambda: not any(key.startswith(ROWS.prefix) for key in rig.primary.cache.cold))
    assert rig.waits < STRAYS_MAX


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 100), marks=pytest.mark.soak)], ids=["few", "many"]
)
def test_every_promise_holds_while_steps_are_put_off(kind, seeds, monkeypatch):
    monkeypatch.setattr(SimulatedNode, "make_cache", partial(PageCache, evicts=True))
    for seed in seeds:
        try:
            assert kind(seed).run()["prefetch"]
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
