"""Locks that have lasted, and what they are waiting for."""

from collections.abc import Mapping

from shardkv_proto.admin import Problem
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import LongLock, NodeReport


def long_locks(cluster_map: ClusterMap, reports: Mapping[StorageId, NodeReport]) -> list[Problem]:
    """The oldest first."""
    locks = [lock for report in reports.values() for lock in report.long_locks]
    return [_problem(cluster_map, lock) for lock in sorted(locks, key=lambda lock: -lock.age_s)]


def _problem(cluster_map: ClusterMap, lock: LongLock) -> Problem:
    rows = "a row" if lock.rows == 1 else f"{lock.rows:,} rows"
    cause = f"a transaction has locked {rows} of {_named(cluster_map, lock.partition)}"
    cause += f" for {lock.age_s:,.0f} s"
    if lock.waiting:
        cause += (
            f", which {lock.waiting:,} {'write waits' if lock.waiting == 1 else 'writes wait'} for"
        )
    if home := cluster_map.partitions.get(lock.home):
        advice = (
            f"it is waiting for {_named(cluster_map, home.id)}, whose primary is "
            f"{cluster_map.nodes[home.primary].name}; the locks go by themselves "
            "once that partition is available"
        )
    else:
        advice = "wait: the first table that it wrote to was dropped, so it is being rolled back"
    return Problem(False, None, [], cause, advice)


def _named(cluster_map: ClusterMap, id: int) -> str:
    partition = cluster_map.partitions.get(id)
    table = cluster_map.table_of(partition) if partition else None
    return f"partition {id} ({table.name})" if table else f"partition {id}"
