"""Replacing a partition that has lost its in-sync copies, from the copy that an operator trusts.

The new partition has a new id, as after a split. So the other copies, which may have committed
entries that the trusted one never saw, are given up and made afresh. Its in-sync set is the trusted
copy alone, which commits nothing until enough others have joined.
"""

from collections import Counter

from msgspec.structs import replace

from shardkv_proto.admin import Revision, UnsafeRecover
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import ConditionFailed, NotFound
from shardkv_proto.records import Node, Parent, Partition, StorageId, Table
from shardkv_router.controller.edit import AllocateIds, Edit
from shardkv_router.controller.members.topology import Topology

INDEX_PROBLEM = "a partition of its table that has lost writes"


def successor(cluster_map: ClusterMap, lost: int) -> Partition | None:
    parents = (Parent(lost, 0, 0, trusted=True),)
    return next((p for p in cluster_map.partitions.values() if p.parents == parents), None)


def recover(
    command: UnsafeRecover,
    cluster_map: ClusterMap,
    nodes: list[Node],
    floor: int,
    allocate_ids: AllocateIds,
    edit: Edit,
) -> Revision | None:
    """Versions go on above `floor`. The past is refused below it, since it may have lost writes."""
    if (done := successor(cluster_map, command.partition)) and command.node in done.founders:
        return Revision(cluster_map.revision)
    old = cluster_map.partitions.get(command.partition)
    table = cluster_map.table_of(old) if old else None
    if old is None or table is None:
        raise NotFound(f"there is no partition {command.partition}")
    running = {node for node in old.in_sync if cluster_map.nodes[node].state == "up"}
    if not running <= set(command.unsound):
        raise ConditionFailed(f"an in-sync copy of partition {old.id} has come back")
    new = replace(
        old,
        id=allocate_ids(edit, 1),
        version=1,
        epoch=1,
        primary=command.node,
        replicas=_replicas(cluster_map, old, command.node, nodes),
        in_sync=(command.node,),
        founders=(command.node,),
        parents=(Parent(old.id, 0, 0, trusted=True),),
        sealed=False,
        copy_rates={},
        version_floor=max(table.cutover.version, old.version_floor, floor),
    )
    name = cluster_map.nodes[command.node].name
    reason = f"unsafe recovery of partition {old.id}, from its copy on {name}"
    edit.delete(old, reason)
    edit.put(new, reason)
    _fail_global_indexes(cluster_map, table, edit, reason)
    return None


def _replicas(
    cluster_map: ClusterMap, old: Partition, trusted: StorageId, nodes: list[Node]
) -> tuple[StorageId, ...]:
    """Nodes that are up if there are enough, in different zones and hosts if they can be."""
    held = Counter(node for p in cluster_map.partitions.values() for node in p.replicas)
    others = {node.id: node for node in nodes if node.state == "up"}
    others |= {node: cluster_map.nodes[node] for node in (*old.replicas, trusted)}
    topology = Topology(list(others.values()), list(others))
    chosen = [others.pop(trusted).id]

    def rank(node: Node) -> tuple[bool, int, bool, int]:
        colocation = topology.colocation(node.id, chosen)
        return node.state != "up", colocation, node.id not in old.replicas, held[node.id]

    while len(chosen) < old.copies and others:
        chosen.append(others.pop(min(others.values(), key=rank).id).id)
    return tuple(chosen)


def _fail_global_indexes(cluster_map: ClusterMap, table: Table, edit: Edit, reason: str) -> None:
    """They show the lost writes, and would miss the rows that those writes had changed."""
    stale = [index for index in table.live_indexes if index.scope == "global"]
    for index in stale:
        if entries := cluster_map.layout(index.id):
            edit.delete(entries.table, reason)
    indexes = tuple(
        replace(index, state="failed", problem=INDEX_PROBLEM) if index in stale else index
        for index in table.indexes
    )
    if stale:
        edit.put(replace(table, indexes=indexes), reason)
