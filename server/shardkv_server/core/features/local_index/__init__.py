"""Local indexes: each replica derives the entries from its rows. See `docs/architecture.md`."""

from collections.abc import Sequence

from shardkv_proto.records import Table
from shardkv_server.core.features.indexes import IndexTrigger
from shardkv_server.core.features.local_index.entries import Entries
from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.partition.leader import TriggerMakers
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.store import Store


class _Trigger(IndexTrigger):
    """Its backfill only checks the rows' types."""

    derives = True

    def _is_filled(self) -> bool:
        return self._leader.state.has_derived(self.id)


class LocalIndexes(Feature):
    def __init__(self, runtime: Runtime, store: Store, deletions: RangeDeletions) -> None:
        self.entries = Entries(store, deletions)
        self.derived = [self.entries]
        self._map = runtime.map

    def on_tables(self, changed: Sequence[Table]) -> None:
        self.entries.follow(self._map.tables.values())

    def triggers(self, table: Table) -> TriggerMakers:
        return _Trigger.for_each(table, "local")
