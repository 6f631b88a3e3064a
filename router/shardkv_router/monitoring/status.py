"""What an operator is told: pure functions of the map and the nodes' reports."""

from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from shardkv_proto.admin import (
    ClusterStatus,
    HistoryInfo,
    NodeStatus,
    Outlook,
    PartitionInfo,
    Problem,
    RouterStatus,
    Suggestion,
)
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.text import counted
from shardkv_proto.records import Node, Partition, StorageId, Table
from shardkv_proto.reports.queries import COMPLETE, CopyReport, NodeReport
from shardkv_router.monitoring.diagnosis import Copies, Diagnosis, Fault, Reports, unfinished
from shardkv_router.monitoring.indexes import index_infos
from shardkv_router.monitoring.locks import long_locks

# A compaction is worth it from so many bytes, and such a share of the data file.
COMPACT_BYTES_MIN, COMPACT_SHARE_MIN = 16_000_000, 0.25

_NO_NODES = "start nodes; if those with data refuse this cluster, see `shardkv recover metadata`"


def cluster_status(
    cluster_map: ClusterMap,
    reports: Reports,
    metadata: str,
    outage: Problem | None = None,
    outlook: Outlook | None = None,
    *,
    handovers: Collection[int] = (),
    start_command: str = "",
) -> ClusterStatus:
    """`outage` says why the map could not be confirmed as current, if it could not.

    `handovers` are the partitions whose primaries have only just been appointed.
    """
    diagnosis = Diagnosis(cluster_map, reports, outlook, handovers, start_command)
    changing = 0
    affected: dict[tuple[bool, str, Fault], list[int]] = {}
    needed: set[StorageId] = set()
    partitions: list[Partition] = []
    for name, table in sorted(cluster_map.tables.items()):
        for partition in cluster_map.partitions_of(table):
            partitions.append(partition)
            sound, unavailable, fault, is_changing_hands = diagnosis.diagnose(table, partition)
            changing += is_changing_hands
            if fault:
                affected.setdefault((unavailable, name, fault), []).append(partition.id)
            needed.update(
                node for node in partition.replicas if len({*sound} - {node}) < partition.quorum
            )
    problems = [
        Problem(unavailable, table, ids, *fault)
        for (unavailable, table, fault), ids in affected.items()
    ]
    problems.sort(key=lambda problem: not problem.unavailable)

    replicas = Counter(node for partition in partitions for node in partition.replicas)
    primaries = Counter(partition.primary for partition in partitions)
    retired = {
        p.id for t in cluster_map.tables.values() if t.retired for p in cluster_map.partitions_of(t)
    }
    nodes = sorted(
        (node for node in cluster_map.nodes.values() if node.state != "retired"),
        key=lambda node: node.name,
    )
    warnings = [
        Problem(False, None, [], fault.cause, fault.advice, "it has no copies, so no call needs it")
        for node in nodes
        if not replicas[node.id] and (fault := diagnosis.node_fault(node))
    ]
    warnings += [
        Problem(False, None, [], *unfinished(table))
        for _, table in sorted(cluster_map.tables.items())
        if table.restoring or table.dropping
    ]
    warnings += [Problem(False, None, [], *each) for n in nodes for each in diagnosis.warnings(n)]
    warnings += long_locks(cluster_map, reports)
    warnings += [problem for problem in diagnosis.outlook.problems if not problem.unavailable]
    blocker = next((problem for problem in diagnosis.outlook.problems if problem.unavailable), None)
    # Where partitions are unwell, they have named the same nodes already.
    lack = None if problems else _lack_of_nodes(cluster_map, diagnosis, nodes)
    trouble = outage or lack or blocker
    routers = cluster_map.cluster.routers if cluster_map.cluster else ()
    return ClusterStatus(
        healthy=not problems and not trouble,
        verdict=verdict(len(partitions), problems, warnings, trouble, changing),
        metadata=metadata,
        tables=sum(not table.index_of for table in cluster_map.tables.values()),
        partitions=len(partitions),
        nodes=[
            _node_status(
                node,
                reports.get(node.id),
                replicas[node.id],
                primaries[node.id],
                retired,
                # Without a controller nothing fails over, so every copy is needed.
                safe_to_stop=not replicas[node.id] if outage else node.id not in needed,
            )
            for node in nodes
        ],
        routers=[
            RouterStatus(r.address, r.version, r.controller and not outage, r.dashboard, r.dynamodb)
            for r in routers
        ],
        problems=[*([trouble] if trouble else []), *problems, *warnings],
        plans=diagnosis.outlook.plans,
        indexes=index_infos(cluster_map, cluster_map.tables.values(), reports),
        suggestions=[each for n in nodes for each in _suggestions(n, reports.get(n.id))],
        handovers=changing,
    )


def _suggestions(node: Node, report: NodeReport | None) -> Iterator[Suggestion]:
    if not report or report.compacting is not None or node.state != "up":
        return
    if report.reclaimable_bytes >= max(COMPACT_BYTES_MIN, COMPACT_SHARE_MIN * report.file_bytes):
        reason = (
            f"{node.name} could give back {report.reclaimable_bytes / 1e6:,.1f} MB of its "
            f"{report.file_bytes / 1e6:,.1f} MB data file"
        )
        yield Suggestion(node.name, reason, f"shardkv compact {node.name}")


def _lack_of_nodes(
    cluster_map: ClusterMap, diagnosis: Diagnosis, nodes: list[Node]
) -> Problem | None:
    """Even with no partition to suffer, a cluster that cannot take a new table is unwell."""
    if not nodes:
        return Problem(True, None, [], "no node has joined", _NO_NODES)
    up = sum(diagnosis.node_fault(node) is None for node in nodes)
    copies = cluster_map.cluster.default_replicas if cluster_map.cluster else 1
    if up >= min(copies, len(nodes)):
        return None
    count = f"only {up} of {len(nodes)} nodes {'is' if up == 1 else 'are'}" if up else "no node is"
    return Problem(
        not up, None, [], f"{count} up, so no table can be created", "bring the nodes back"
    )


def nodes_ahead(cluster_map: ClusterMap, reports: Reports) -> list[str]:
    """Those whose maps this one does not descend from: it is behind, or from an old copy."""
    ours = cluster_map.cluster
    return sorted(
        cluster_map.nodes[node].name
        for node, report in reports.items()
        if ours and (theirs := report.cluster) and theirs.id == ours.id
        if not ours.continues(theirs, report.revision)
    )


def outdated_status(cluster_map: ClusterMap, reports: Reports, metadata: str) -> ClusterStatus:
    """Nothing is said of partitions, since advice from a wrong map could lose data."""
    cause = f"the metadata is an old copy, which {nodes_ahead(cluster_map, reports)[0]} refuses"
    advice = "stop the routers, and rebuild it in an empty store with `shardkv recover metadata`"
    outage = Problem(True, None, [], cause, advice)
    status = cluster_status(cluster_map, reports, metadata, outage)
    return replace(status, verdict=verdict(0, [], [], outage), problems=[outage])


def looks_well(cluster_map: ClusterMap) -> bool:
    """Whether the map alone shows all copies in sync, on nodes that are up."""
    return any(node.state == "up" for node in cluster_map.nodes.values()) and all(
        sum(cluster_map.nodes[node].state == "up" for node in partition.in_sync) >= partition.copies
        for partition in cluster_map.partitions.values()
    )


def _best_copy(partition: Partition, copies: Copies) -> CopyReport | None:
    """The primary's, or else another that is complete and in sync."""
    known = (copies.get((n, partition.id)) for n in (partition.primary, *partition.in_sync))
    return next((copy for copy in known if copy and copy.state == COMPLETE), None)


def history_info(cluster_map: ClusterMap, table: Table, copies: Copies) -> HistoryInfo:
    sizes = [
        copy.history_bytes + copy.bytes * bool(layout.table.retired) if copy else None
        for layout in cluster_map.layouts_of(table)
        for copy in (_best_copy(partition, copies) for partition in layout.partitions)
    ]
    return HistoryInfo(
        bytes=None if None in sizes else sum(filter(None, sizes)),
        retired_layouts=len(table.retired_layouts),
        holds=sum(hold.covers(table) for hold in cluster_map.holds.values()),
    )


def partition_infos(cluster_map: ClusterMap, table: Table, copies: Copies) -> list[PartitionInfo]:
    names = {node.id: node.name for node in cluster_map.nodes.values()}
    infos = []
    for partition in cluster_map.partitions_of(table):
        copy = _best_copy(partition, copies)
        infos.append(
            PartitionInfo(
                id=partition.id,
                start=partition.start,
                end=partition.end,
                primary=names[partition.primary],
                replicas=[names[node] for node in partition.replicas],
                in_sync=[names[node] for node in partition.in_sync],
                rows=copy.rows if copy else None,
                bytes=copy.bytes if copy else None,
            )
        )
    return infos


def _node_status(
    node: Node,
    report: NodeReport | None,
    replicas: int,
    primaries: int,
    retired: set[int],
    *,
    safe_to_stop: bool,
) -> NodeStatus:
    """All that is in the `retired` partitions is history."""
    copies, locks = (report.copies, report.long_locks) if report else ([], ())
    return NodeStatus(
        name=node.name,
        address=node.address,
        zone=node.zone,
        version=node.version,
        state=node.state,
        replicas=replicas,
        primaries=primaries,
        bytes=sum(copy.bytes for copy in copies if copy.partition not in retired),
        history_bytes=sum(c.history_bytes + c.bytes * (c.partition in retired) for c in copies),
        low_disk=(node.low_disk or node.low_disk_lately) and node.is_running,
        used_bytes=report.used_bytes if report else 0,
        free_bytes=report.free_bytes if report else 0,
        safe_to_stop=safe_to_stop,
        host=node.host,
        slow=node.slow,
        scrubbed_s_ago=report.scrubbed_s_ago if report else None,
        commits=report.commits if report else 0,
        conflicts=report.conflicts if report else 0,
        locks=report.locks if report else 0,
        file_bytes=report.file_bytes if report else 0,
        reclaimable_bytes=report.reclaimable_bytes if report else 0,
        compacting=report.compacting if report else None,
        lock_age_s=max((lock.age_s for lock in locks), default=0.0),
        lock_waiters=sum(lock.waiting for lock in locks),
        feeds_waiting=report.feeds_waiting if report else 0,
        feed_lag_s=report.feed_lag_s if report else 0.0,
    )


def verdict(
    total: int,
    problems: list[Problem],
    warnings: list[Problem],
    trouble: Problem | None,
    handovers: int = 0,
) -> str:
    unavailable = sum(len(problem.partitions) for problem in problems if problem.unavailable)
    short = sum(len(problem.partitions) for problem in problems) - unavailable
    findings = [
        f"{count:,} of {total:,} partitions {'is' if count == 1 else 'are'} {what}"
        for count, what in ((unavailable, "not serving"), (short, "short of copies"))
        if count
    ]
    if trouble:
        findings.append(trouble.cause)
    if findings:
        lost = unavailable or (trouble and trouble.unavailable)
        return f"{'Unavailable' if lost else 'Degraded'}: {'; '.join(findings)}"
    well = "every partition is serving, with all its copies in sync" if total else "no tables yet"
    if handovers:
        well = f"calls wait a moment for {counted(handovers, 'partition')} to change hands"
    return f"Healthy: {well}" + "".join(f"; {problem.cause}" for problem in warnings[:3])
