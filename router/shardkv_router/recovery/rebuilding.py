"""The cluster's records, worked out from what its nodes recollect. No I/O.

A node stores the map in the same transaction as the state of its copies, and a new copy does
nothing until that is on disk. So the newest map that any node has names every table, partition and
replica that has taken a write. But who led, and who was in sync, may have changed since. So each
partition goes to its furthest copy alone, which the others then join in the usual way.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.recovery import CopyStatus, Recollection
from shardkv_proto.errors import ConditionFailed, InvalidRequest, Unavailable
from shardkv_proto.records import Partition, Record, StorageId, encode_record, key_of
from shardkv_proto.reports.queries import COMPLETE
from shardkv_router.controller.core import ids_record

# Revisions, epochs, versions of records and ids go on from this far above all that were seen, since
# a client, or a node that is gone, may have seen later ones.
MARGIN = 1_000_000

_UNFOUNDED = CopyStatus(COMPLETE, promised=0, leading=False, last_epoch=0, last_index=0)

Recollections = Mapping[StorageId, Recollection]


@dataclass(frozen=True, slots=True)
class TableOutcome:
    name: str
    partitions: int
    lost: list[int]  # Their latest writes may be on none of the complete copies that were found.


@dataclass(frozen=True, slots=True)
class Summary:
    cluster: str
    nodes: list[str]
    waived: list[str]
    tables: list[TableOutcome]
    tokens: int


@dataclass(frozen=True, slots=True)
class Rebuilt:
    summary: Summary
    revision: int
    records: dict[str, bytes]


def map_of(recollection: Recollection) -> ClusterMap:
    cluster_map = ClusterMap()
    cluster_map.apply(recollection.revision, recollection.records)
    return cluster_map


def rebuild(recollections: Recollections, without: Collection[str]) -> Rebuilt:
    newest = map_of(max(recollections.values(), key=lambda each: each.revision))
    assert newest.cluster
    waived = _check_recollections(newest, recollections, without)
    records: list[Record] = [*newest.tokens.values(), *newest.holds.values()]
    for node in newest.nodes.values():
        is_gone = node.id in waived or node.state == "retired"
        records.append(replace(node, state="retired" if is_gone else "up", fault=""))
    outcomes = []
    for name, table in sorted(newest.tables.items()):
        decided = [_decide(old, recollections, waived) for old in newest.partitions_of(table)]
        records += [partition for partition, _ in decided]
        lost = [partition.id for partition, is_lost in decided if is_lost]
        if not table.retired:
            outcomes.append(TableOutcome(name, len(decided), lost))
    records += [*newest.tables.values(), replace(newest.cluster, routers=(), terms=())]

    ids = [
        *newest.partitions,
        *(each.deleting_id for each in recollections.values()),
    ]
    ids += [index.id for table in newest.tables.values() for index in table.indexes]
    summary = Summary(
        cluster=newest.cluster.id,
        nodes=sorted(node.name for node in newest.nodes.values() if node.id in recollections),
        waived=sorted(newest.nodes[node].name for node in waived),
        tables=outcomes,
        tokens=sum(not token.revoked_at for token in newest.tokens.values()),
    )
    encoded = {key_of(record): encode_record(record) for record in records}
    return Rebuilt(summary, newest.revision + MARGIN, ids_record(max(ids) + MARGIN) | encoded)


def _check_recollections(
    newest: ClusterMap, recollections: Recollections, without: Collection[str]
) -> set[StorageId]:
    """Returns the nodes that are waived."""
    if any(recollection.in_touch for recollection in recollections.values()):
        raise ConditionFailed(
            "the metadata is not lost: the nodes are following a router that has it"
        )
    nodes = [node for node in newest.nodes.values() if node.state != "retired"]
    missing = {node.name: node for node in nodes if node.id not in recollections}
    if needless := sorted(set(without) - missing.keys()):
        raise InvalidRequest(f"--without names {needless[0]!r}, which is not a missing node")
    if unwaived := sorted(missing.keys() - set(without)):
        listed = ", ".join(f"{name} (last at {missing[name].address})" for name in unwaived)
        raise Unavailable(
            f"every node must answer with its data, and {listed} did not: start it, give its "
            "address with --nodes, or name it with --without if its data is gone for good"
        )
    return {node.id for node in missing.values()}


def _decide(
    old: Partition, recollections: Recollections, waived: set[StorageId]
) -> tuple[Partition, bool]:
    """A partition's new record, and whether it must wait for an operator to trust a copy."""
    held = {
        node: status
        for node in old.replicas
        if node in recollections and (status := _status(old, recollections[node]))
    }
    complete = [node for node, status in held.items() if status.state == COMPLETE]
    # Every write is on a quorum. If these could be one, the others may have missed some.
    doubtful = tuple(
        node
        for node in old.replicas
        if node not in complete
        and (
            node in waived
            or node in old.in_sync
            or (node in held and held[node].state in ("damaged", "old"))
        )
    )
    lost = len(doubtful) >= old.quorum or set(old.in_sync) <= set(doubtful)
    in_sync = doubtful if lost else (max(complete, key=lambda node: _reach(held[node])),)
    new = replace(
        old,
        version=old.version + MARGIN,
        epoch=max([old.epoch, *(status.promised for status in held.values())]) + MARGIN,
        primary=in_sync[0],
        in_sync=in_sync,
        sealed=False,
        copy_rates={},
    )
    return new, lost


def _status(partition: Partition, recollection: Recollection) -> CopyStatus | None:
    """A founder that has not heard of the partition will make its copy when it does."""
    if status := recollection.copies.get(partition.id):
        return status
    parents = [recollection.copies.get(p.id) for p in partition.parents if not p.trusted]
    can_found = all(parent and parent.state == COMPLETE for parent in parents)
    return _UNFOUNDED if can_found and recollection.node in partition.founders else None


def _reach(status: CopyStatus) -> tuple[int, bool, int]:
    """A primary is ahead of its followers, even if one of them was asked later and had more."""
    epoch = status.promised if status.leading else status.last_epoch
    return epoch, status.leading, status.last_index
