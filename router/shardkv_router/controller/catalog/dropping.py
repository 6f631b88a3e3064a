"""Dropping a table: it is closed first, and deleted once no transaction depends on it.

A lock whose home has vanished counts as aborted, so a home must outlast its commit records. Either
side can show that it has. As a rule, the table's own primaries report that they have delivered
them. If one is lost, all the other tables' primaries report that they hold no lock of such a home.
Both stay true once the table is closed, and are repeated, so any controller carries on.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shardkv_proto.admin import DropTable, Revision
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import Drained
from shardkv_proto.encoding.shell import command_line
from shardkv_proto.errors import ConditionFailed, InvalidRequest, OutcomeUnknown
from shardkv_proto.records import Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.catalog.versions import Versions
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.liveness import Liveness

PATIENCE_S = 8.0  # Longer than a failover.


class Dropper:
    """It is only ever given an empty edit."""

    def __init__(self, cluster_map: ClusterMap, liveness: Liveness, versions: Versions) -> None:
        self._map, self._liveness, self._versions = cluster_map, liveness, versions
        self._drained: set[int] = set()
        self._unlocked: dict[int, set[int]] = {}  # Partitions, by the layout that is closed.
        self._closed_at: dict[int, float] = {}  # By table.

    def hear(self, report: Drained) -> None:
        self._drained.add(report.partition)

    def hear_unlocked(self, unlocked: Mapping[int, Sequence[int]]) -> None:
        for layout, partitions in unlocked.items():
            self._unlocked.setdefault(layout, set()).update(partitions)

    def drop(self, command: DropTable, edit: Edit) -> Revision | None:
        table = self._map.table_with_id(command.table)
        if table is None:
            return Revision(self._map.revision)
        if not table.dropping:
            _check(table)
        if table.restoring or (table.dropping and self.may_delete(table)):
            self._delete(table, edit)
        elif not table.dropping:
            edit.put(replace(table, dropping=True), f"table {table.name} is closed, to be dropped")
        elif self._waited_s(table) > PATIENCE_S:
            raise OutcomeUnknown(
                f"table {table.name!r} is closed, but other tables may hold parts of its "
                "transactions, which an unavailable partition has yet to settle. It is dropped as "
                "soon as that is back or recovered: see `shardkv status`"
            )
        return None

    def advance(self, edit: Edit) -> None:
        closed = [table for table in self._map.tables.values() if table.dropping]
        if table := next(filter(self.may_delete, closed), None):
            self._delete(table, edit)
        elif not closed:
            self._drained, self._unlocked, self._closed_at = set(), {}, {}

    def may_delete(self, table: Table) -> bool:
        partitions_of = self._map.partitions_of
        if all(partition.id in self._drained for partition in partitions_of(table)):
            return True
        unlocked = self._unlocked.get(table.layout, ())
        return all(
            partition.id in unlocked
            for other in self._map.tables.values()
            if not (other.dropping or other.index_of or other.counters or other.restoring)
            for partition in partitions_of(other)
        )

    def _waited_s(self, table: Table) -> float:
        now = self._liveness.clock
        return now - self._closed_at.setdefault(table.id, now)

    def _delete(self, table: Table, edit: Edit) -> None:
        """Its hidden tables go in the same write."""
        for each in tables.with_hidden(self._map, table):
            edit.delete(each, f"table {table.name} is dropped")
        self._versions.record(edit)


def _check(table: Table) -> None:
    if table.is_shadow:
        raise InvalidRequest(
            f"{table.name} is being filled by a salt or rekey: cancel that plan instead"
        )
    if table.retired:
        raise InvalidRequest(
            f"{table.name} is history from before a salt or rekey: to delete "
            "it, shorten its table's history"
        )
    if table.index_of:
        raise InvalidRequest(f"{table.name} is an index: drop it with `shardkv index drop`")
    if table.protected:
        remedy = command_line("table", "alter", table.name, options=["--no-protect"])
        raise ConditionFailed(
            f"table {table.name!r} is protected from being dropped: `{remedy}` ends that"
        )
