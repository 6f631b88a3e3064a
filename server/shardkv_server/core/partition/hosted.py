"""A partition on this node: its replica, its state and, while it leads, its leader."""

from collections.abc import Sequence
from contextlib import suppress

from shardkv_proto.cluster.control import ControlRequest
from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.partition.leader import NOT_READY, Leader, TriggerMakers, Work
from shardkv_server.core.partition.load import Load
from shardkv_server.core.partition.state import PartitionState
from shardkv_server.core.partition.uncommitted import Backlog
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.storage.prefetch import Gate
from shardkv_server.core.storage.store import PAGE_ITEMS, Damaged

_BACKFILL_ROW_COST = 4  # Against scrubbing one. It is what throttles a build.


class HostedPartition:
    def __init__(
        self,
        state: PartitionState,
        features: Sequence[Feature],
        backlog: Backlog,
        *,
        restarted: bool,
    ) -> None:
        self.state, self.copy = state, state.copy
        self.replica = Replica(state.copy, restarted=restarted)
        self.load = Load()
        self._features, self._backlog = features, backlog
        self._leader: Leader | None = None
        self.gate = Gate(self.copy.shared.prefetcher)  # For its one background job at a time.
        self._table_changes_unstored = 0

    @property
    def leader(self) -> Leader | None:
        leader = self._leader
        return leader if leader and leader.primary.has_taken_over else None

    def admit(self, work: Work = Work.CLIENT) -> Leader | str:
        """The leader to propose to, or why there is none."""
        leader = self._leader
        return leader.refusal(work) or leader if leader else NOT_READY

    def on_table(self) -> None:
        # Lost metadata is rebuilt from stored maps, so no write may rest on one that is not stored.
        self._table_changes_unstored += 1
        self.copy.store.after_checkpoint(self._on_table_stored)
        self.state.keep_cursors(self._follow_table())
        self.copy.wake()

    def _on_table_stored(self) -> None:
        self._table_changes_unstored -= 1
        if self._leader:
            self._leader.is_table_stored = not self._table_changes_unstored

    def _follow_table(self) -> TriggerMakers:
        table, leader = self.copy.runtime.map.table_of(self.copy.record), self._leader
        wanted = {
            id: make
            for feature in (self._features if table else ())
            for id, make in feature.triggers(table).items()  # type: ignore[arg-type]
        }
        if leader:
            leader.on_table(table or leader.table, wanted)
            leader.is_table_stored = not self._table_changes_unstored
            primary = leader.primary
            primary.version = max(primary.version, leader.table.cutover.version)
        return wanted

    def advance(self) -> ControlRequest | None:
        request, role = self.replica.advance(), self.replica.role
        if self._leader and self._leader.primary is not role:
            self._stop_leading()
        if not self._leader and isinstance(role, Primary) and role.has_taken_over:
            with suppress(Damaged):  # The copy has left service.
                self._lead(role)
        built = self._leader.advance() if self._leader else None
        return request or built

    def _lead(self, primary: Primary) -> None:
        if table := self.copy.runtime.map.table_of(self.copy.record):
            self._leader = Leader(primary, self.state, table, self._backlog)
            self._follow_table()
            for feature in self._features:
                feature.on_leading(self._leader)

    def _stop_leading(self) -> None:
        leader, self._leader = self._leader, None
        if leader:
            leader.stop()

    def tick(self) -> bool:
        """Returns whether there is still something to do or to wait for."""
        leader = self.leader
        return self.replica.role.tick() | (leader is not None and leader.tick())

    def work(self) -> int:
        """Take a step of whatever must read all of its rows. Returns its cost, in rows."""
        with suppress(Damaged):  # The copy has left service.
            if (part := self.state.underived) is not None:
                if not self.gate.admits(self.state.needs_to_derive(part, PAGE_ITEMS // 2)):
                    return 0
                return 2 * self.state.derive(part, PAGE_ITEMS // 2)
            if leader := self.leader:
                return _BACKFILL_ROW_COST * leader.work()
        return 0

    def stop(self) -> None:
        self.replica.role.stop()
        self._stop_leading()

    def break_down(self, error: Exception) -> None:
        self.replica.break_down(error)
        self._stop_leading()
