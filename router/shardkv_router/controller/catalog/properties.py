"""A table's tags, settings and protection, none of which nodes act on."""

from collections.abc import Mapping

from msgspec.structs import replace

from shardkv_proto.admin import Revision, SetProperties
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import ConditionFailed, NotFound
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.edit import Edit


def set_properties(command: SetProperties, cluster_map: ClusterMap, edit: Edit) -> Revision | None:
    table = cluster_map.table_with_id(command.table)
    if table is None:
        raise NotFound("the table has been dropped")
    tables.require_visible(table)
    changed = replace(
        table,
        tags=_merged(table.tags, command.tags),
        settings=_merged(table.settings, command.settings),
        protected=table.protected if command.protected is None else command.protected,
    )
    if changed == table:
        return Revision(cluster_map.revision)
    if any(table.settings.get(key) != value for key, value in command.if_settings.items()):
        raise ConditionFailed(f"another call has changed table {table.name!r} meanwhile")
    tables.check_properties(changed.tags, changed.settings)
    edit.put(changed, f"table {table.name} has new tags or settings")
    return None


def _merged(old: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in {**old, **changes}.items() if value is not None}
