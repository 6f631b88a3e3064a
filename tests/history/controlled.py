"""A controller's core, with scripted nodes that know the time and have history to report."""

from datetime import UTC, datetime

from msgspec.structs import replace

from shardkv_proto.admin import RekeyTable
from shardkv_proto.cluster.clock import Reading
from shardkv_proto.cluster.control import Copied
from shardkv_proto.encoding.schema import Schema
from tests.rebalancing.scripted import TOKENS, Cluster

START_MS = 1_700_000_000_000


class Controlled(Cluster):
    def __init__(self, nodes="abc", **table):
        self.reported = {}  # By node, fields of its report.
        super().__init__(nodes, **table or {"partitions": 2})
        self.wait(1)

    @property
    def now_us(self):
        return round(START_MS + self.now * 1000) * 1000

    def attach(self, id, **fields):
        return super().attach(id, host=id, **fields)

    def reports(self):
        return {id: replace(r, **self.reported.get(id, {})) for id, r in super().reports().items()}

    def wait(self, seconds):
        for _ in range(2 * seconds):
            self.run(0.5)
            now_ms = self.now_us // 1000
            for id in self.streams:
                reading = Reading("ours", id, now_ms, now_ms, True, now_ms, self.now)
                self.core.sync_clock(reading, self.now)
            self.poll()

    def fail_over(self):
        nodes = list(self.streams)
        self.elect()
        for id in nodes:
            self.attach(id)

    def rekey(self, key, ceiling, wall_clock_error_s=0):
        """Returns the layout that it retires."""
        old = self.map.table("t").layout
        plan = self.execute(RekeyTable("t", Schema.parse(hash=key), next(TOKENS)))
        self.core.set_time(datetime.fromtimestamp(self.now_us / 1e6 + wall_clock_error_s, UTC))
        self.steer(plan, "approve")
        while terms := self.map.table("t").rekeying:
            for p in self.partitions():
                copied = Copied(
                    p.id, p.version, terms.layout, "", terms.seal, ceiling, 0, p.primary
                )
                self.beat(p.primary, copied)
            assert self.settle()
        return old

    def layouts(self, name="t"):
        return [layout.table.layout for layout in self.map.layouts_of(self.map.table(name))]
