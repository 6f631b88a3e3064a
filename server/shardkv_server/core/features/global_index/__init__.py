"""Global indexes: hidden tables that the outbox keeps up. See `docs/architecture.md`.

An entry accepts only a higher version. A removed one leaves a tombstone to remember that version,
until the watermark at its row does. A node that holds one asks the row's primary for that
watermark, so nothing is sent for an index that is at rest.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from shardkv_proto.encoding.indexes import position_in, stored_entry
from shardkv_proto.encoding.rows import version_of
from shardkv_proto.records import StorageId, Table
from shardkv_server.core.features.global_index.trigger import GlobalIndexTrigger
from shardkv_server.core.features.global_index.watermarks import TombstoneCopier, Watermarks
from shardkv_server.core.partition.feature import ApplyItem, Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, TriggerMakers
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.outbox.tombstones import ROUND_TICKS
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.runtime import PeerMessage, Runtime
from shardkv_server.core.storage.sections import TOMBSTONES
from shardkv_server.core.storage.store import Store


class AskWatermark(PeerMessage, frozen=True):
    index: int


class Watermark(PeerMessage, frozen=True):
    """For the node that asked. `partition` is the one that it asked."""

    index: int
    start: bytes
    end: bytes
    version: int


class GlobalIndexes(Feature):
    messages = AskWatermark, Watermark

    def __init__(
        self, runtime: Runtime, store: Store, partitions: Mapping[int, HostedPartition]
    ) -> None:
        self.watermarks = Watermarks(store)
        self.copiers = [TombstoneCopier(self.watermarks)]
        self._runtime, self._partitions = runtime, partitions
        self._asked: set[tuple[int, int]] = set()  # Index and partition, lately.

    def on_tables(self, changed: Sequence[Table]) -> None:
        for table in changed:
            if table.is_index and self._runtime.map.layout(table.layout) is None:
                self.watermarks.forget(table.layout)

    def triggers(self, table: Table) -> TriggerMakers:
        return GlobalIndexTrigger.for_each(table, "global")

    def applier(self, leader: Leader) -> ApplyItem | None:
        return self._apply if leader.table.is_index and not leader.table.unique else None

    def _apply(self, proposal: Proposal, item: OutboxItem) -> None:
        old = proposal.row(item.key)
        tombstone = None if old else proposal.record(TOMBSTONES, item.key)
        watermark = self.watermarks.at(item.layout, item.position)
        if item.version <= max(version_of(old or tombstone or b""), watermark):
            return
        stored = stored_entry(item.version, item.position)
        if item.present or old:
            proposal.put_row(item.key, old, stored if item.present else None)
        if tombstone or not item.present:
            proposal.put(TOMBSTONES, item.key, None if item.present else stored)

    def spent_tombstones(self, table: Table) -> Callable[[bytes], bool] | None:
        if not table.is_index:
            return None
        self.watermarks.save(table.layout)
        source = next(t for t in self._runtime.map.tables.values() if t.id == table.index_of)
        return partial(self._is_covered, table.layout, source)

    def _is_covered(self, index: int, source: Table, tombstone: bytes) -> bool:
        position = position_in(tombstone)
        if version_of(tombstone) <= self.watermarks.at(index, position):
            return True
        if rows := self._runtime.map.layout(source.layout):
            partition = rows.at(position)
            if (index, partition.id) not in self._asked:
                self._asked.add((index, partition.id))
                self._runtime.send(partition.primary, AskWatermark(partition.id, index))
        return False

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        hosted = self._partitions.get(message.partition)
        match message:
            case AskWatermark(id, index) if hosted and (leader := hosted.leader):
                record, version = hosted.copy.record, leader.watermark(index)
                self._runtime.send(sender, Watermark(id, index, record.start, record.end, version))
            case Watermark(_, index, start, end, version) if self._runtime.map.layout(index):
                self.watermarks.lift(index, start, end, version)

    def tick(self) -> None:
        if self._runtime.ticks % ROUND_TICKS == 0:
            self._asked.clear()
