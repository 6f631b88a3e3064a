"""Changing when a table's rows expire, and declaring the backfill for that over.

Each change has an id, under which the primaries backfill and report as they do for an index. A
later change takes its place, and begins again.
"""

from msgspec.structs import replace

from shardkv_proto.admin import Revision, SetTtlField
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import Built
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.edit import AllocateIds, Edit

FIELD_CHARACTERS_MAX = 255


class TtlChanges:
    """It is only ever given an empty edit."""

    def __init__(self, cluster_map: ClusterMap, allocate_ids: AllocateIds) -> None:
        self._map, self._allocate_ids = cluster_map, allocate_ids
        self._ended: dict[int, set[int]] = {}  # By change: the partitions.

    def set_field(self, command: SetTtlField, edit: Edit) -> Revision | None:
        table, field = self._map.table_with_id(command.table), command.field
        if table is None:
            raise NotFound("the table has been dropped")
        tables.require_visible(table)
        if table.ttl_field == field:
            return Revision(self._map.revision)
        if command.if_field not in (None, table.ttl_field):
            raise ConditionFailed(f"another call has changed table {table.name!r} meanwhile")
        if table.counters:
            raise InvalidRequest(f"{table.name!r} is a counter table, whose rows do not expire")
        if len(field) > FIELD_CHARACTERS_MAX:
            raise InvalidRequest(f"a TTL field's name has up to {FIELD_CHARACTERS_MAX} characters")
        changed = replace(table, ttl_field=field, ttl_change=self._allocate_ids(edit, 1))
        edit.put(changed, f"table {table.name} has {'a' if field else 'no'} TTL field")
        return None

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
                edit.put(replace(table, ttl_change_ended=id), reason)
                return
