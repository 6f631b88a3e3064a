"""Giving a table other salts or another key, online. See `docs/architecture.md`.

The controller makes a hidden *shadow table* with the new layout. Each of the table's leaders
backfills it and follows every write, through the outbox (`source`), and the shadow's partitions
apply the rows (`shadow`). Then the table is sealed, the outboxes drain, and one write to the
metadata gives the table the shadow's layout: the *cutover*. Idempotency records stay where they
were, so a write that was first sent before it asks there (`outcomes`). Two rows that meet at one
new key fail the plan, once their primaries confirm that neither has left it (`collisions`).
"""

from collections.abc import Callable, Mapping
from functools import partial

from shardkv_proto.records import StorageId, Table
from shardkv_server.core.features.rekey.collisions import AskKeyKept, Collisions, KeyKept
from shardkv_server.core.features.rekey.outcomes import AskOutcomes, EarlierOutcomes, Outcomes
from shardkv_server.core.features.rekey.shadow import ShadowApplier
from shardkv_server.core.features.rekey.source import ShadowTrigger
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.feature import ApplyItem, Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.leader import Leader, TriggerMakers
from shardkv_server.core.runtime import PeerMessage, Runtime


class Rekey(Feature):
    messages = AskOutcomes, Outcomes, AskKeyKept, KeyKept

    def __init__(
        self,
        runtime: Runtime,
        clock: NodeClock,
        idempotency: IdempotencyRecords,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._collisions = Collisions(runtime, partitions)
        self.earlier_outcomes = EarlierOutcomes(runtime, idempotency)
        self._map, self._clock, self._idempotency = runtime.map, clock, idempotency

    def triggers(self, table: Table) -> TriggerMakers:
        if not (table.rekeying and (shadow := self._map.layout(table.rekeying.layout))):
            return {}
        make = partial(ShadowTrigger, shadow.table, self._idempotency)
        return {shadow.table.layout: make}

    def applier(self, leader: Leader) -> ApplyItem | None:
        """After the cutover it takes no more."""
        shadow = leader.table
        if not shadow.is_shadow:
            return None
        source = next(table for table in self._map.tables.values() if table.id == shadow.index_of)
        return ShadowApplier(source, shadow, self._clock.time_ms(), self._collisions).apply

    def spent_tombstones(self, table: Table) -> Callable[[bytes], bool] | None:
        return None if table.is_index or table.is_shadow else lambda tombstone: True

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        match message:
            case AskOutcomes():
                self.earlier_outcomes.tell(sender, message)
            case Outcomes():
                self.earlier_outcomes.hear(sender, message)
            case AskKeyKept():
                self._collisions.tell(sender, message)
            case KeyKept():
                self._collisions.hear(message)

    def tick(self) -> None:
        self.earlier_outcomes.tick()
        self._collisions.tick()
