"""What sampling costs a node: `python -m tests.hot.benchmark`.

It is the CPU time of one node's core, with one copy and a disk in memory. A real node also pays for
gRPC, replication and LMDB, so sampling is a smaller share there.
"""

import time
from random import Random
from statistics import median

from shardkv_proto.admin import CreateTable
from shardkv_proto.operations import Kind, Status, Write, request_id
from shardkv_proto.records import Node as NodeRecord
from shardkv_proto.records import encode_record, key_of
from shardkv_proto.rows import encode_row
from shardkv_proto.schema import Schema
from shardkv_router.controller.tables import design
from shardkv_server.core.node import Node
from tests.simulation.disks import MemoryDisk

SCHEMA = Schema.parse(hash="id:int")
ROWS = [encode_row(SCHEMA, {"id": n, "text": "x" * 100}) for n in range(1000)]
ROUNDS = 300


class Rig:
    def __init__(self):
        self.disk = MemoryDisk()
        self.node = node = Node("a", self.disk, [], self, Random(0))
        record = NodeRecord("a", "a", "", "", "", "")
        made = design(CreateTable("t", SCHEMA, "-"), node.context.map, [record], 1, 1)
        changes = {key_of(r): encode_record(r) for r in (record, made.table, *made.partitions)}
        node.context.map_is_recent = True
        node.on_map(changes, node.context.map.apply(1, changes))
        self.sent = 0

    now = staticmethod(time.process_time)  # So that the node is as busy as it can be.

    def wall_ms(self):
        return 1_700_000_000_000

    def settle(self):
        node = self.node
        answers = node.flush().answers
        while node.sync_is_due or node.reads.is_behind:
            if node.sync_is_due:
                node.begin_sync()
                node.finish_sync()
            answers += node.flush().answers
        if node.checkpoint_is_due:
            self.disk.commit(node.begin_checkpoint())
            node.finish_checkpoint()
        return answers

    def put(self, rows):
        self.sent += 1
        writes = [Write(n, position, Kind.PUT, body) for n, (position, body) in enumerate(rows)]
        self.node.writes.write(
            0, 1, request_id(self.wall_ms(), self.sent.to_bytes(8)), writes, False
        )

    def get(self, rows):
        self.node.reads.get(0, 1, [position for position, _ in rows], False)

    def cpu_s(self, send, batch):
        began = time.process_time()
        for start in range(0, 200, batch):
            send(ROWS[start : start + batch])
        answers = self.settle()
        spent = time.process_time() - began
        assert {status for _, answer in answers for status in answer.statuses} == {Status.OK}
        return spent


def main():
    rig = Rig()
    while rig.now() < 2:  # Until the promise that a node assumes at its start has run out.
        rig.node.tick()
        rig.settle()
    traffic = rig.node.context.traffic
    for send in (rig.put, rig.get):
        for batch in (1, 200):
            pairs = []
            for _ in range(ROUNDS):
                traffic.count = lambda now, layout, rows: False
                without = rig.cpu_s(send, batch)
                del traffic.count
                pairs.append((without, rig.cpu_s(send, batch)))
            base = median(without for without, _ in pairs) / 200 * 1e6
            cost = median(sampled / without for without, sampled in pairs) - 1
            print(f"{send.__name__} of {batch:3}: {base:5.1f} µs a row, and {cost:+.1%} sampled")


if __name__ == "__main__":
    main()
