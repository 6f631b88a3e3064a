"""Changing when a table's rows expire, and declaring the backfill for that over.

Each change has an id, under which the primaries backfill and report as they do for an index. A
later change takes its place, and begins again.
"""

from msgspec.structs import replace

from shardkv_proto.admin import Revision, SetTtl, SetTtlField
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import Built
from shardkv_proto.encoding.expiry import TTL_MS_MAX
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.records import Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.edit import AllocateIds, Edit

FIELD_CHARACTERS_MAX = 255


class TtlChanges:
    """It is only ever given an empty edit."""

    def __init__(self, cluster_map: ClusterMap, allocate_ids: AllocateIds) -> None:
        self._map, self._allocate_ids = cluster_map, allocate_ids
        self._ended: dict[int, set[int]] = {}  # By change: the partitions.

    def set_ttl(self, command: SetTtl, edit: Edit) -> Revision | None:
        table, ttl_ms = self._table(command.table), command.ttl_ms
        if table.ttl_ms == ttl_ms and (table.ttl_reset or not command.existing):
            return Revision(self._map.revision)
        _refuse_counters(table)
        if not 0 <= ttl_ms <= TTL_MS_MAX:
            raise InvalidRequest(f"{ttl_ms} ms is not a time to live")
        if table.restoring:
            raise ConditionFailed(f"table {table.name!r} is still being restored or cloned")
        if table.ttl_reset and not command.existing:  # The backfill would go on, with this TTL.
            raise ConditionFailed(
                f"the existing rows of table {table.name!r} are still being given its last TTL: "
                "wait for that, or give them the new one too, with --existing"
            )
        first_ms = table.ttl_ms if table.first_ttl_ms is None else table.first_ttl_ms
        changed = replace(table, ttl_ms=ttl_ms, first_ttl_ms=first_ms)
        if command.existing:
            changed = replace(changed, ttl_reset=True, ttl_change=self._allocate_ids(edit, 1))
        edit.put(changed, f"table {table.name} has {'a new' if ttl_ms else 'no'} TTL")
        return None

    def set_field(self, command: SetTtlField, edit: Edit) -> Revision | None:
        table, field = self._table(command.table), command.field
        if table.ttl_field == field:
            return Revision(self._map.revision)
        if command.if_field not in (None, table.ttl_field):
            raise ConditionFailed(f"another call has changed table {table.name!r} meanwhile")
        _refuse_counters(table)
        if len(field) > FIELD_CHARACTERS_MAX:
            raise InvalidRequest(f"a TTL field's name has up to {FIELD_CHARACTERS_MAX} characters")
        changed = replace(table, ttl_field=field, ttl_change=self._allocate_ids(edit, 1))
        edit.put(changed, f"table {table.name} has {'a' if field else 'no'} TTL field")
        return None

    def _table(self, id: int) -> Table:
        table = self._map.table_with_id(id)
        if table is None:
            raise NotFound("the table has been dropped")
        tables.require_visible(table)
        return table

    def hear(self, report: Built) -> None:
        for id in report.indexes:
            self._ended.setdefault(id, set()).add(report.partition)

    def advance(self, edit: Edit) -> None:
        if not self._ended:
            return
        changing = {t.ttl_change: t for t in self._map.tables.values() if t.is_changing_ttl}
        self._ended = {id: ended for id, ended in self._ended.items() if id in changing}
        for id, ended in self._ended.items():
            table = changing[id]
            # A shadow table may have taken its rows too early. After the cutover, it reports too.
            if not table.rekeying and all(p.id in ended for p in self._map.partitions_of(table)):
                reason = f"the rows of table {table.name} have their new expiries"
                edit.put(replace(table, ttl_change_ended=id, ttl_reset=False), reason)
                return


def _refuse_counters(table: Table) -> None:
    if table.counters:
        raise InvalidRequest(f"{table.name!r} is a counter table, whose rows do not expire")
