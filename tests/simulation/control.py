"""The metadata store, and the simulator's driver for the controller's core."""

from contextlib import suppress
from datetime import UTC, datetime

from shardkv_proto.cluster.clock import SteadyClock
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import Unavailable
from shardkv_proto.records import Cluster, Router, is_map_key
from shardkv_proto.reports.queries import NodeReport
from shardkv_router.controller import TICK_S, Controller
from shardkv_server.core.requests import inspection
from tests.simulation.nodes import DriftingClock
from tests.simulation.timekeeping import keep_time
from tests.simulation.world import ROUTERS, Process


class Metadata:
    """The truth, of which everyone else has a late copy."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.world = cluster.world
        self.term = 0
        self.records = {}
        self.map = ClusterMap()
        self.doubt = 0.0  # The chance that a writer does not learn what became of its write.

    def accepts(self, term, revision):
        return term == self.term and revision == self.map.revision

    def write(self, term, decision):
        if not self.accepts(term, decision.revision):
            self.world.mark("metadata write refused")
            return False
        if decision.changes:
            self.records = {k: v for k, v in (self.records | decision.changes).items() if v}
            before = dict(self.map.partitions)
            public = {key: data for key, data in decision.changes.items() if is_map_key(key)}
            self.map.apply(self.map.revision + 1, public)
            if self.world.trace:
                for key, reason in decision.reasons.items():
                    self.world.mark("metadata", f"{key}: {reason}")
            self.cluster.on_map(before)
            for watcher in [*self.cluster.nodes, *self.cluster.clients]:
                self.send_map(watcher)
        return True

    def send_map(self, watcher):
        whole = dict(self.map.encoded)
        arguments = (watcher.deliver, watcher.take_map, self.map.revision, whole)
        self.world.send(ROUTERS, watcher.name, *arguments)


class SimulatedController(Process):
    """One term as controller. It is never told that the term is over."""

    def __init__(self, cluster):
        metadata = self.metadata = cluster.metadata
        metadata.term = self.term = metadata.term + 1
        super().__init__(cluster.world, f"controller{self.term}")
        cluster.controllers[self.name] = self
        self.cluster = cluster
        self.running = True
        self.host = cluster.router_host or self.name
        self.clock = DriftingClock(self.world, self.host, drift=0.0005)
        self.core = Controller(
            metadata.map.revision, metadata.records, self.clock.now(), cluster.settings
        )
        router = Router(address=self.name, peer_address=self.name, version="", controller=True)
        self.core.describe(Cluster(id="sim", metadata="", default_replicas=3, routers=(router,)))
        self._writing = False
        self._askers = {}
        self.later(0, self._tick)
        self.later(0, self._poll)
        steady = SteadyClock(self.clock)
        keep_time(self, steady, lambda: steady.reading("sim", self.name), lambda: self)

    def hear(self, node, stream, beat):
        self.world.send(node.name, ROUTERS, self.deliver, self.core.heartbeat, stream, beat)

    def closed(self, node, stream):
        storage_id = node.id

        def notice():
            self.core.closed(storage_id, stream, self.clock.now())

        self.world.send(node.name, ROUTERS, self.deliver, notice)

    def submit(self, command, answered):
        self.deliver(lambda: self._askers.update({self.core.submit(command): answered}))

    def settle(self):
        if not self._writing and (decision := self.core.decide()):
            self._writing = True
            # Once it is sent, a write lands whatever becomes of its writer.
            self.world.after(self.world.latency(), self._land, decision)

    def _land(self, decision):
        world = self.world
        in_doubt = world.chance(self.metadata.doubt)
        arrives = not in_doubt or world.chance(0.5)
        written = arrives and self.metadata.write(self.term, decision)
        if in_doubt:
            world.mark("metadata write in doubt")
        if written and not in_doubt:
            self.later(world.latency(), self._committed, decision)
        else:
            self.later(world.random.uniform(0.01, 0.3), self._reload)

    def _committed(self, decision):
        self._writing = False
        self.core.committed(decision)
        for ticket, answer in decision.answers.items():
            self._askers.pop(ticket)(answer)

    def _reload(self):
        self._writing = False
        self.core.reload(self.metadata.map.revision, self.metadata.records)

    def _tick(self):
        self.core.tick(self.clock.now())
        self.core.set_time(datetime.fromtimestamp(self.world.now, UTC))
        self.later(TICK_S, self._tick)

    def _poll(self):
        nodes = [node for node in self.cluster.nodes if self._reaches(node)]
        self.later(self.world.latency(), self._take_reports, {n.id: _report(n.core) for n in nodes})

    def _take_reports(self, reports):
        for storage_id, question in self.core.take_reports(reports):
            node = self.cluster.by_id[storage_id]
            replica = self._reaches(node) and node.core.partitions.get(question.partition)
            if replica and replica.copy.is_complete:
                with suppress(Unavailable):
                    boundary = _result(
                        inspection.find_split(node.core.traffic, replica, question)
                    ).boundary
                    self.later(self.world.latency(), self.core.take_boundary, question, boundary)
        self.core.end_poll()
        self.later(self.core.poll_interval_s, self._poll)

    def _reaches(self, node):
        return node.running and (node.name, ROUTERS) not in self.world.cuts


def _report(core):
    copies = list(map(inspection.report, core.partitions.values()))
    return NodeReport(
        core.runtime.map.revision,
        0,
        1 << 40,
        1 << 40,
        copies,
        stamp=core.stamps.now(),
        version=core.highest_version,
    )


def _result(pages):
    while True:
        try:
            next(pages)
        except StopIteration as end:
            return end.value
