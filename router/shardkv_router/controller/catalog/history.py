"""How long the past is kept: a table's history, holds, and the end of retired layouts.

Nodes trim the layout that a table has now. A retired one takes no writes, so it is dropped whole.

A hold's lease is counted in memory, on the clock that stands while the controller does. So renewing
it writes nothing, and no client loses its hold for want of a controller.
"""

import re

from msgspec.structs import replace

from shardkv_proto.access import digest_of
from shardkv_proto.admin import HoldCommand, ReleaseHold, Revision, SetHistory
from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.errors import InvalidRequest, NotFound
from shardkv_proto.limits import HOLD_S_MAX, HOLD_TABLES_MAX, HOLDS_MAX, INT_MAX
from shardkv_proto.records import Hold, Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.clock import ClusterClock
from shardkv_router.controller.members.liveness import Liveness

REVIEW_EVERY_S = 0.5


class Retention:
    """It is only ever given an empty edit."""

    def __init__(self, cluster_map: ClusterMap, liveness: Liveness, clock: ClusterClock) -> None:
        self._map, self._liveness, self._clock = cluster_map, liveness, clock
        self._renewed_at: dict[str, float] = {}
        self._review_at = 0.0

    def set_history(self, command: SetHistory, edit: Edit) -> Revision | None:
        tables.check_history(command.history_ms)
        table = self._map.table_with_id(command.table)
        if table is None:
            raise NotFound("the table has been dropped")
        tables.require_visible(table)
        if table.history_ms == command.history_ms:
            return Revision(self._map.revision)
        reason = f"table {table.name} keeps {command.history_ms / 1000:g} s of history"
        edit.put(replace(table, history_ms=command.history_ms), reason)
        return None

    def hold(self, command: HoldCommand, edit: Edit) -> Revision | None:
        holds = self._map.holds
        if isinstance(command, ReleaseHold):
            if command.id not in holds:
                return Revision(self._map.revision)
            edit.delete(holds[command.id], "")
            return None
        hold = command.hold
        _check_hold(hold)
        if hold.id not in holds and len(holds) >= HOLDS_MAX:
            raise InvalidRequest(
                f"the limit is {HOLDS_MAX} long snapshots, backups and clones at once: close some"
            )
        self._renewed_at[hold.id] = self._liveness.clock
        if holds.get(hold.id) == hold:
            return Revision(self._map.revision)
        edit.put(hold, "")
        return None

    def advance(self, edit: Edit) -> None:
        if self._liveness.clock < self._review_at:
            return
        for part in (
            self._expire_holds,
            self._drop_abandoned_clone,
            self._date_retirements,
            self._drop_retired_layout,
        ):
            if not edit.changes:
                part(edit)
        if not edit.changes:
            self._review_at = self._liveness.clock + REVIEW_EVERY_S

    def _expire_holds(self, edit: Edit) -> None:
        clock = self._liveness.clock
        self._renewed_at = {id: self._renewed_at.get(id, clock) for id in self._map.holds}
        for hold in self._map.holds.values():
            if clock - self._renewed_at[hold.id] > hold.lease_s:
                edit.delete(hold, "a hold was not renewed")

    def _drop_abandoned_clone(self, edit: Edit) -> None:
        for table in self._map.tables.values():
            if table.hold and table.hold not in map(digest_of, self._map.holds):
                for each in tables.with_hidden(self._map, table):
                    edit.delete(each, f"the unfinished clone {table.name} is abandoned")
                return

    def _date_retirements(self, edit: Edit) -> None:
        """A cutover does not wait for the time to be known, and a wall clock may be far off."""
        if now_ms := self._clock.steady_ms():
            for table in self._map.tables.values():
                if table.retired and not table.retired.steady_ms:
                    edit.put(replace(table, retired=replace(table.retired, steady_ms=now_ms)), "")

    def _drop_retired_layout(self, edit: Edit) -> None:
        """Only ever a table's oldest, so that what is left has no gap."""
        for table in self._map.tables.values():
            retired = self._map.layouts_of(table)[:-1] if table.retired_layouts else []
            if cause := next(filter(None, (self._why_spent(table, r) for r in retired)), ""):
                reason = f"table {table.name} gives up layout {retired[0].table.layout}: {cause}"
                edit.delete(retired[0].table, reason)
                edit.put(replace(table, retired_layouts=table.retired_layouts[1:]), reason)
                return

    def _why_spent(self, table: Table, layout: Layout) -> str:
        retirement, state = layout.table.retired, self._liveness.state
        assert retirement
        for partition in layout.partitions:
            for node in map(self._map.nodes.__getitem__, partition.replicas):
                if node.low_disk and node.is_running:
                    return f"{node.name} is low on disk"
            if all(state(node) == "retired" for node in partition.in_sync):
                return f"partition {partition.id} is lost"
        held, now_ms = self._map.held_version(table), self._clock.steady_ms()
        if now_ms is None or (held is not None and held <= retirement.ceiling):
            return ""
        return "its history has passed" if now_ms > retirement.steady_ms + table.history_ms else ""


def _check_hold(hold: Hold) -> None:
    if not re.fullmatch("[A-Za-z0-9]{1,64}", hold.id):
        raise InvalidRequest("a hold's id is 1 to 64 letters and digits")
    if not 0 < hold.lease_s <= HOLD_S_MAX:
        raise InvalidRequest(f"a hold lasts for up to {HOLD_S_MAX:g} s, unless it is renewed")
    if len(hold.tables) > HOLD_TABLES_MAX:
        raise InvalidRequest(f"a hold names up to {HOLD_TABLES_MAX:,} tables, or else is on all")
    if not all(0 <= number <= INT_MAX for number in (hold.version, *hold.tables)):
        raise InvalidRequest("a hold names a version, and tables by their ids")
