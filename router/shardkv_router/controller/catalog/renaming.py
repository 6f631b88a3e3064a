"""Giving a table another name, or swapping two tables' names, in one write.

Nodes know a table by its layout, so a client with an old map would go on writing to the table that
used to have the name. Hence the record says at which revision it was renamed, each request quotes
that, and a node turns away those that are behind. The router that took the command answers once
every primary has the new record.
"""

from msgspec.structs import replace

from shardkv_proto.admin import RenameTable, Revision
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.records import Renaming, Table
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.edit import Edit


def rename(command: RenameTable, cluster_map: ClusterMap, edit: Edit) -> Revision | None:
    check_name("table", command.name)
    tables.check_idempotency_token(command.token)
    table = cluster_map.table_with_id(command.table)
    if table is None:
        raise NotFound("the table has been dropped")
    if table.renamed.token == command.token:
        return Revision(cluster_map.revision)
    names = [(table, command.name)]
    if command.swap:
        names.append((cluster_map.table(command.name), table.name))
    for each, _ in names:
        _check_ready(cluster_map, each, command.revision)
    if table.name == command.name:
        raise InvalidRequest(f"table {table.name!r} has that name already")
    if not command.swap and command.name in cluster_map.tables:
        raise ConditionFailed(
            f"table {command.name!r} already exists: drop it first, or swap the two names"
        )
    renamed = Renaming(cluster_map.revision + 1, command.token)
    for owner, name in names:
        for each in tables.with_hidden(cluster_map, owner):
            new = replace(each, name=name + each.name.removeprefix(owner.name), renamed=renamed)
            edit.put(new, f"table {owner.name} is renamed to {name}")
    return None


def _check_ready(cluster_map: ClusterMap, table: Table, revision: int) -> None:
    tables.require_visible(table)
    if table.renamed.revision > revision:  # Or a late retry of a swap would swap them back.
        raise ConditionFailed(f"table {table.name!r} has been renamed meanwhile")
    if table.restoring:
        raise ConditionFailed(f"table {table.name!r} is still being restored or cloned")
    tables.require_no_rekey(table)
    for partition in cluster_map.partitions_of(table):
        if not (primary := cluster_map.nodes[partition.primary]).is_running:
            raise ConditionFailed(
                f"partition {partition.id} of {table.name} cannot be told of a new name, "
                f"since {primary.name} is {primary.state}: see `shardkv status`"
            )
