"""What an operator is told of indexes: pure functions of the map and the nodes' reports."""

from collections.abc import Iterable, Mapping

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.indexes import Index, IndexInfo
from shardkv_proto.records import StorageId, Table
from shardkv_proto.reports.queries import CopyReport, NodeReport, copies_in


def index_infos(
    cluster_map: ClusterMap, tables: Iterable[Table], reports: Mapping[StorageId, NodeReport]
) -> list[IndexInfo]:
    copies = copies_in(reports)
    infos = []
    for table in sorted((each for each in tables if each.indexes), key=lambda each: each.name):
        primaries = [copies.get((p.primary, p.id)) for p in cluster_map.partitions_of(table)]
        infos += [_info(cluster_map, table, index, primaries) for index in table.indexes]
    return infos


def _info(
    cluster_map: ClusterMap, table: Table, index: Index, primaries: list[CopyReport | None]
) -> IndexInfo:
    work = [
        (copy.rows, report)
        for copy in primaries
        for report in (copy.indexes if copy else ())
        if copy and report.index == index.id
    ]
    known, is_global = len(work) == len(primaries), index.scope == "global"
    rows, built = sum(rows for rows, _ in work), sum(min(r.rows_built, rows) for rows, r in work)
    progress = round(built / max(rows, 1), 3) if known else None
    entries = cluster_map.layout(index.id)
    return IndexInfo(
        table=table.name,
        name=index.name,
        on=list(map(str, index.columns)),
        scope=index.scope,
        by=index.by if is_global else None,
        asynchronous=index.asynchronous,
        policy=index.policy,
        state=index.state,
        problem=index.problem,
        progress=1.0 if index.state == "ready" else progress,
        pending=sum(report.pending for _, report in work) if known or not is_global else None,
        lag_s=max((r.lag_s for _, r in work), default=0.0) if known or not is_global else None,
        partitions=len(entries.partitions) if entries else None,
        unique=index.unique,
    )
