"""A restored table: its source's record, laid out for this cluster, shut until it is full."""

from msgspec.structs import replace

from shardkv_proto.admin import FinishRestore, Revision
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest, NotFound
from shardkv_proto.limits import INT_MAX
from shardkv_proto.records import Cutover, Partition, Renaming, Table
from shardkv_router.controller.edit import AllocateIds, Edit


def check_origin(origin: Origin, schema: Schema) -> None:
    edges = [b"", *origin.boundaries, END]
    if (
        origin.table.schema != schema
        or origin.table.index_of
        or edges != sorted(set(edges))
        or any(schema.boundary_at(point) != point for point in origin.boundaries)
        or not 0 <= origin.version <= INT_MAX // 2
    ):
        raise InvalidRequest("the description of the table to restore is malformed")


def as_restored(
    origin: Origin, table: Table, partitions: list[Partition]
) -> tuple[Table, list[Partition]]:
    """Of a new table's records, keep only what names and places it."""
    restored = replace(
        origin.table,
        id=table.id,
        name=table.name,
        replicas=table.replicas,
        layout=table.layout,
        token=table.token,
        indexes=(),
        rekeying=None,
        cutover=Cutover(),
        restoring=True,
        hold=table.hold,
        created=table.created,
        retired_layouts=(),
        retired=None,
        renamed=Renaming(),
        protected=False,
        ttl_reset=False,  # Its rows may have been brought back from just that.
        dropping=False,
    )
    mergeable = set(origin.mergeable)
    return restored, [replace(each, mergeable=each.start in mergeable) for each in partitions]


def finish(
    command: FinishRestore, cluster_map: ClusterMap, allocate_ids: AllocateIds, edit: Edit
) -> Revision | None:
    table = cluster_map.table_with_id(command.table)
    if table is None:
        raise NotFound("the table was dropped while it was being restored")
    if not table.restoring:
        return Revision(cluster_map.revision)
    if table.ttl_change:  # Its rows may be from before that, or from the middle of it.
        table = replace(table, ttl_change=allocate_ids(edit, 1), ttl_change_ended=0)
    edit.put(replace(table, restoring=False, hold=""), f"table {table.name} is restored")
    return None
