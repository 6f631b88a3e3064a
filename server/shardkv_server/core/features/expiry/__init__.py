"""Rows that expire.

A row is *due* once cluster time, as the node that looks at it counts it, has reached its expiry.
Counts differ a little, and the time may be stepped back, so that proves nothing to the next
primary. A row has *expired* once its deletion has committed, and only stale reads say that a row is
gone before then.

`schedule` keeps rows in order of expiry, `reaper` deletes the due ones, and `filter` keeps those
that it has yet to reach out of reads.

A table may take its rows' expiries from a *TTL field*. A write copies the time into the row's
header, and marks it. When the table gets another field, or none, `revision` brings the headers up
to date. No deletion rests on that: a marked row is due only if the table's field, as it is now,
says so too.

A table's own TTL is only the default for writes, so changing it touches no row. A *reset* is the
same backfill, which also counts the TTL from the last write of each row that has no expiry of its
own. That time is the row's version, so a step that is taken again gives the same expiries.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.records import Table
from shardkv_server.core.features.expiry.filter import ExpiryFilter
from shardkv_server.core.features.expiry.reaper import Reaper
from shardkv_server.core.features.expiry.revision import ExpiryRevision
from shardkv_server.core.features.expiry.schedule import Schedule
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, TriggerMakers
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.runtime import Runtime, ticks
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.prefetch import Gate, Prefetcher
from shardkv_server.core.storage.store import Store

REAP_TICKS = ticks(1.0)


class Expiry(Feature):
    def __init__(
        self,
        runtime: Runtime,
        clock: NodeClock,
        store: Store,
        deletions: RangeDeletions,
        prefetcher: Prefetcher,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self.schedule = Schedule(store, deletions)
        self.derived = [self.schedule]
        self.reaper = Reaper(runtime, store, Gate(prefetcher), self.schedule, partitions)
        self._runtime, self._clock, self._partitions = runtime, clock, partitions
        self._stragglers = Stragglers(runtime)

    def filter(self, layout: Layout, stale: bool) -> ExpiryFilter | None:
        """For one attempt at a read, unless none of the layout's rows here can expire."""
        if layout.table.layout not in self.schedule.cursors:
            return None
        now_ms = self._clock.time_ms()
        return ExpiryFilter(
            self._runtime, self._partitions, self._stragglers, layout, now_ms, stale
        )

    def on_tables(self, changed: Sequence[Table]) -> None:
        for table in changed:
            if table.is_changing_ttl:  # Rows that were passed over may be due after all.
                self.schedule.rewind(table.layout)

    def triggers(self, table: Table) -> TriggerMakers:
        id = table.ttl_change
        return {id: partial(ExpiryRevision, id, self._clock)} if table.is_changing_ttl else {}

    def on_leading(self, leader: Leader) -> None:
        self.schedule.rewind(leader.state.layout)

    def tick(self) -> None:
        if self._runtime.ticks % REAP_TICKS == 0:
            self.reaper.begin_round(self._clock.time_ms())
        self.reaper.tick()
        self._stragglers.tick()
