"""A controller's core, with nodes that report, copy and seal on cue."""

from datetime import UTC, datetime
from itertools import count

from shardkv_proto import admin
from shardkv_proto.cluster.control import Propose, Sealed
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.reports.queries import CopyReport, NodeReport
from shardkv_router.monitoring.status import cluster_status
from tests.router.rig import Rig

RANGED = Schema.parse(range="id:int")
TOKENS = map(str, count())


class Cluster(Rig):
    def __init__(self, nodes="abc", **table):
        super().__init__(nodes)
        self.free = {}
        self.usage = lambda partition: {"bytes": 1_000}
        self.create(**table or {"partitions": 12})

    def reports(self):
        def copy(id, p):
            state = "whole" if id in p.in_sync else "copying"
            return CopyReport(p.id, state, 1, serving=p.primary == id, **self.usage(p))

        return {
            id: NodeReport(
                self.revision,
                0,
                self.free.get(id, 10**12),
                10**12,
                [copy(id, p) for p in self.map.partitions.values() if id in p.replicas],
            )
            for id in self.streams
        }

    def poll(self, after_s=0):
        self.run(after_s)
        self.core.set_time(datetime.fromtimestamp(self.now, UTC))
        questions = self.core.take_reports(self.reports())
        self.core.end_poll()
        self.settle()
        return [question for _, question in questions]

    def serve(self):
        """Every learner finishes and every seal completes, until none is left."""
        for _ in range(100):
            for p in list(self.map.partitions.values()):
                joining = [n for n in p.copy_rates if n in self.streams and n not in p.in_sync]
                if joining and p.copy_rates[joining[0]]:
                    self.beat(p.primary, Propose(p.id, p.version, (*p.in_sync, *joining)))
                if p.sealed:
                    self.beat(p.primary, Sealed(p.id, p.version, 1, p.epoch))
            if not self.settle():
                return

    def plan(self, **options):
        return self.execute(admin.MakePlan(next(TOKENS), **options))

    def steer(self, plan, action, **options):
        return self.execute(admin.SteerPlan(plan.id, action, **options))

    def plans(self):
        return [(plan.state, plan.reason) for plan in self.execute(admin.ListPlans())]

    def rates(self):
        return [rate for p in self.partitions() for rate in p.copy_rates.values()]

    def status(self):
        return cluster_status(self.map, self.reports(), "", None, self.execute(admin.GetOutlook()))

    def split(self, key):
        ticket = self.core.submit(admin.SplitPartition("t", RANGED.prefix([key])))
        self.serve()
        return self.answers[ticket]
