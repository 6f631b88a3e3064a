"""What sampling its traffic costs a node.

It is the CPU time of one node's core, with one copy and no log file. A real node also pays for
gRPC, replication and its disk, so sampling is a smaller share there.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.growth.findings import Finding, Findings, Scale
from shardkv_deploy.bench.workloads import WrongAnswer
from shardkv_proto import records
from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clock import TimeAnswer
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Status, Write, request_id
from shardkv_proto.requests import Reply
from shardkv_router.controller.catalog.tables import design
from shardkv_server.core.node import Node
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.runtime import TICK_S, ticks
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.directory import open_directory

_Rows = list[tuple[bytes, bytes]]  # Positions and bodies.

_SCHEMA = Schema.parse(hash="id:int")
_LAYOUT = 1
_ROWS = 200  # In each turn.
_TURNS_A_ROUND = 100
_WARM_UP_S = 2.0  # Until the promise that a node assumes at its start has run out.


async def sampling(scale: Scale) -> Findings:
    rows = [encode_row(_SCHEMA, {"id": id, "text": "x" * 100}) for id in range(_ROWS)]
    with tempfile.TemporaryDirectory() as folder, open_directory(Path(folder), "a") as directory:
        rig = _Rig(directory.data)
        await rig.warm_up()
        traffics = _Blind(Random(0)), Traffic(Random(0))
        for send in (rig.put, rig.get):
            for batch in (1, _ROWS):
                batches = [rows[at : at + batch] for at in range(0, _ROWS, batch)]
                pairs = [
                    [await rig.cpu_s(traffic, send, batches) for traffic in traffics]
                    for _ in range(scale.of(scale.rounds * _TURNS_A_ROUND))
                ]
                title = f"a node's core, {send.__name__} of {batch}"
                base_us = 1e6 * median(blind for blind, _ in pairs) / _ROWS
                yield Finding(f"{title}: unsampled", base_us, "µs/row")
                ratio = median(sampled / blind for blind, sampled in pairs)
                yield Finding(f"{title}: sampled", 100 * (ratio - 1), "% more")


class _Blind(Traffic):
    def count(self, now: float, layout: int, rows: int) -> bool:
        return False


class _Rig:
    """A core's driver and its clock, which is CPU time so that the node is as busy as it can be."""

    def __init__(self, disk: DataFile) -> None:
        self._disk = disk
        self._skipped_s = 0.0
        self._sent = 0
        self._node = node = Node("a", disk, [], self, Random(0))
        me, cluster_map = (
            node.heartbeat(records.Node("a", "a", "", "", "", "")).node,
            node.runtime.map,
        )
        made = design(CreateTable("t", _SCHEMA, "-"), cluster_map, [me], 1, _LAYOUT)
        news: list[list[records.Record]] = [
            [records.Cluster("-", "", 1), me],
            [made.table, *made.partitions],
        ]
        for revision, known in enumerate(news, 1):
            changes = {records.key_of(record): records.encode_record(record) for record in known}
            node.on_map(changes, cluster_map.apply(revision, changes))
        node.clock.take(TimeAnswer(0.0, self.wall_ms(), True), self.now())

    def now(self) -> float:
        return time.process_time() + self._skipped_s

    def wall_ms(self) -> int:
        return 1_700_000_000_000

    def wall_us(self) -> int:
        return 1000 * self.wall_ms()

    def put(self, rows: _Rows) -> None:
        self._sent += 1
        writes = [Write(n, position, Kind.PUT, body) for n, (position, body) in enumerate(rows)]
        name = request_id(self._node.clock.request_ms(), self._sent.to_bytes(8))
        self._node.writes.write(0, _LAYOUT, name, writes)

    def get(self, rows: _Rows) -> None:
        self._node.reads.get(0, _LAYOUT, [position for position, _ in rows], False)

    async def warm_up(self) -> None:
        for _ in range(ticks(_WARM_UP_S)):
            self._skipped_s += TICK_S
            self._node.tick()
            self._settle()
            await self._checkpoint()

    async def cpu_s(
        self, traffic: Traffic, send: Callable[[_Rows], None], batches: list[_Rows]
    ) -> float:
        self._node.reads._traffic = self._node.writes._traffic = traffic
        began = time.process_time()
        for batch in batches:
            send(batch)
        answers = self._settle()
        spent = time.process_time() - began
        statuses = [s for _, each in answers if isinstance(each, Reply) for s in each.statuses]
        if statuses != [Status.OK] * _ROWS:
            raise WrongAnswer(f"a {send.__name__}")
        self._node.clock.tick()  # Or it would take the run for a pause, and doubt the time.
        await self._checkpoint()
        return spent

    def _settle(self) -> list[tuple[object, object]]:
        node = self._node
        answers = node.flush().answers
        while node.sync_is_due or node.reads.is_behind:
            if node.sync_is_due:
                node.begin_sync()
                node.finish_sync()
            answers += node.flush().answers
        return answers

    async def _checkpoint(self) -> None:
        if self._node.checkpoint_is_due:
            await self._disk.commit(self._node.begin_checkpoint())
            self._node.finish_checkpoint()
