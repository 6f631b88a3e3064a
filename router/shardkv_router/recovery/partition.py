"""Showing an operator what is left of a lost partition, and going on from the copy they name."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from shardkv_net.feed import MapFeed
from shardkv_proto.admin import CreateIndex, Revision, TrustCopy, UnsafeRecover
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.recovery import Candidate, Candidates, Remains, Trusted
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, NotFound, Unavailable
from shardkv_proto.records import Node, Partition, StorageId, Table
from shardkv_proto.reports.queries import COMPLETE, Sift
from shardkv_router.controller.partitions.unsafe_recovery import INDEX_PROBLEM, successor
from shardkv_router.monitoring.diagnosis import Reports, put_back_advice
from shardkv_router.peers import Peers

Submit = Callable[[UnsafeRecover | CreateIndex], Awaitable[object]]


async def list_candidates(peers: Peers, cluster_map: ClusterMap, id: int) -> Candidates:
    table, partition = _find(cluster_map, id)
    reports = await peers.inspect_nodes(cluster_map, partition.layout)
    _check_lost(cluster_map, reports, partition)

    async def candidate(node: Node) -> Candidate:
        state, remains = str(node.state), None
        if node.state == "up":
            state = "unreadable"
            with suppress(Error):
                remains = await peers.query(node, Sift(id), Remains)
                state = remains.status.state
        return Candidate(node.name, state, node.id in partition.in_sync, remains)

    def reach(copy: Candidate) -> tuple[bool, int, int]:
        if not copy.remains:
            return False, -1, -1
        status = copy.remains.status
        return status.state in (COMPLETE, "old", "damaged"), status.last_epoch, status.last_index

    copies = await asyncio.gather(*(candidate(cluster_map.nodes[n]) for n in partition.replicas))
    indexes = [index.name for index in table.live_indexes if index.scope == "global"]
    put_back = put_back_advice(cluster_map.nodes, reports, partition)
    return Candidates(table.name, id, sorted(copies, key=reach, reverse=True), indexes, put_back)


async def recover_partition(
    peers: Peers, feed: MapFeed, submit: Submit, command: TrustCopy
) -> Trusted:
    cluster_map, dropped_rows = feed.map, 0
    node = _running(cluster_map, command.node)
    new = successor(cluster_map, command.partition)
    if new is None or node.id not in new.founders:
        _, partition = _find(cluster_map, command.partition)
        reports = await peers.inspect_nodes(cluster_map, partition.layout)
        unsound = _check_lost(cluster_map, reports, partition)
        remains = None
        if node.id in partition.replicas:
            remains = await peers.query(node, Sift(partition.id, drop=True), Remains)
        if not command.empty and (remains is None or remains.status.state == "absent"):
            raise ConditionFailed(
                f"{node.name} has no copy of partition {partition.id}; "
                "--empty would go on without any of its rows"
            )
        dropped_rows, version = (remains.damaged_rows, remains.version) if remains else (0, 0)
        done = await submit(UnsafeRecover(partition.id, node.id, unsound, version))
        assert isinstance(done, Revision)
        await feed.reached(done.revision)
        new = successor(cluster_map, partition.id)
    if new is None or (table := cluster_map.table_of(new)) is None:
        raise NotFound(f"partition {command.partition} has been dropped or replaced meanwhile")
    warnings = await _rebuild_indexes(submit, table)
    if sum(cluster_map.nodes[each].state == "up" for each in new.replicas) < new.quorum:
        warnings.append(
            f"it serves once it has {new.quorum} copies: start or add nodes, as `status` advises"
        )
    return Trusted(new.id, dropped_rows, warnings)


async def _rebuild_indexes(submit: Submit, table: Table) -> list[str]:
    warnings = []
    for index in table.indexes:
        if index.problem == INDEX_PROBLEM:
            try:
                await submit(CreateIndex(table.id, replace(index, token=secrets.token_hex(8))))
            except Error as error:
                warnings.append(f"create index {index.name} again, which failed now: {error}")
    return warnings


def _find(cluster_map: ClusterMap, id: int) -> tuple[Table, Partition]:
    partition = cluster_map.partitions.get(id)
    table = cluster_map.table_of(partition) if partition else None
    if partition is None or table is None:
        raise NotFound(f"there is no partition {id}")
    if table.is_shadow:
        raise InvalidRequest(
            f"partition {id} belongs to the unfinished copy that a salt or rekey is making: "
            "cancel the plan, which loses nothing"
        )
    if table.is_index:
        raise InvalidRequest(
            f"partition {id} belongs to the index {table.name}: "
            "drop the index and create it again, which loses nothing"
        )
    return table, partition


def _running(cluster_map: ClusterMap, name: str) -> Node:
    for node in cluster_map.nodes.values():
        if node.name == name and node.state == "up":
            return node
    raise NotFound(f"no node named {name!r} is up")


def _check_lost(
    cluster_map: ClusterMap, reports: Reports, partition: Partition
) -> tuple[StorageId, ...]:
    """Raises if an in-sync copy may be complete. Returns the members that run without one."""
    members = [cluster_map.nodes[node] for node in partition.in_sync]
    running = [node for node in members if node.is_running]
    for node in running:
        copies = reports[node.id].copies if node.id in reports else []
        state = next((copy.state for copy in copies if copy.partition == partition.id), None)
        if state is None:
            raise Unavailable(f"{node.name} is in sync, and has not yet reported on its copy")
        if state == COMPLETE:
            raise ConditionFailed(
                f"partition {partition.id} is not lost: {node.name} has a complete copy that is "
                "in sync; `shardkv status` says what it needs"
            )
    return tuple(node.id for node in running)
