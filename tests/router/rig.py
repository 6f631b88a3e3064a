"""A controller's core, with a dictionary for its store and scripted nodes."""

from itertools import count

from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.control import Heartbeat
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import Error
from shardkv_proto.records import Cluster, Node
from shardkv_router.controller import TICK_S, Controller

HASHED = Schema.parse(hash="id:str")


def node(id, **fields):
    defaults = {"name": id, "zone": "", "address": f"{id}:1", "peer_address": f"{id}:2"}
    return Node(id=id, version="1", **defaults | fields)


class Rig:
    def __init__(self, nodes="abc"):
        self.revision, self.records, self.now = 0, {}, 0.0
        self.writes, self.answers = [], {}
        self.numbers = count()
        self.elect()
        for id in nodes:
            self.attach(id)
        self.settle()

    @property
    def map(self):
        return self.core.map

    def elect(self):
        """A new controller, which no node has found yet."""
        self.core = Controller(self.revision, self.records, self.now)
        self.core.describe(Cluster(id="ours", metadata="a dictionary", default_replicas=3))
        self.streams, self.answers = {}, {}
        self.settle()

    def attach(self, id, cluster="ours", **fields):
        stream, record = next(self.numbers), node(id, **fields)
        refusal = self.core.heartbeat(stream, Heartbeat(cluster, record))
        if not refusal:
            self.streams[id] = stream, record
        return refusal

    def beat(self, id, *requests):
        stream, record = self.streams[id]
        assert self.core.heartbeat(stream, Heartbeat("ours", record, requests)) is None

    def close(self, id):
        self.core.closed(id, self.streams.pop(id)[0], self.now)

    def store(self, decision):
        assert decision.revision == self.revision
        if decision.changes:
            self.revision += 1
            self.records = {k: v for k, v in (self.records | decision.changes).items() if v}
            self.writes.append(decision)

    def step(self):
        if decision := self.core.decide():
            self.store(decision)
            self.core.committed(decision)
            self.answers |= decision.answers
        return decision

    def settle(self):
        """Returns the writes that it took."""
        before = len(self.writes)
        for _ in range(100):
            if not self.step():
                return self.writes[before:]
        raise AssertionError("the controller never comes to rest")

    def run(self, seconds, silent=""):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            self.core.tick(self.now)
            for id in self.streams:
                if id not in silent:
                    self.beat(id)
            self.settle()

    def execute(self, command):
        ticket = self.core.submit(command)
        self.settle()
        if isinstance(answer := self.answers[ticket], Error):
            raise answer
        return answer

    def create(self, name="t", schema=HASHED, token="token", **options):
        return self.execute(CreateTable(name, schema, token, **options))

    def partitions(self, name="t"):
        return self.map.partitions_of(self.map.table(name))

    def states(self):
        return {id: record.state for id, record in self.map.nodes.items()}
