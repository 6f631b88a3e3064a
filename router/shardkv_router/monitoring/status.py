"""What an operator is told: pure functions of the map and the nodes' reports."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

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
from shardkv_proto.reports.queries import PUT_BACK, CopyReport, NodeReport, copies_in
from shardkv_router.monitoring.indexes import index_infos
from shardkv_router.monitoring.locks import long_locks

Reports = Mapping[StorageId, NodeReport]
Copies = Mapping[tuple[StorageId, int], CopyReport]  # By node and partition.

# A compaction is worth it from so many bytes, and such a share of the data file.
COMPACT_BYTES_MIN, COMPACT_SHARE_MIN = 16_000_000, 0.25

_WAIT = "wait; if it lasts, read the log of {name}"
_TRUST = "`shardkv recover partition ID` lists the copies that are left"
_NO_NODES = "start nodes; if those with data refuse this cluster, see `shardkv recover metadata`"


class _Fault(NamedTuple):
    cause: str
    advice: str
    impact: str = ""


class _Condition(NamedTuple):
    """Of one partition."""

    sound: list[StorageId]  # Its copies that are complete and in sync, on nodes that are up.
    unavailable: bool = False
    fault: _Fault | None = None
    is_changing_hands: bool = False


def _impact(spare_copies: int) -> str:
    if spare_copies < 0:
        return "reads and writes of these partitions fail"
    if spare_copies == 0:
        return "reads and writes go on, but they stop if one more copy of these partitions fails"
    return f"reads and writes go on, and would through {counted(spare_copies, 'more failure')}"


def _slowness(name: str) -> _Fault:
    return _Fault(
        f"{name} is slow",
        f"check the disk, load and network of {name}; writes go on without it where they can, "
        "and it rejoins by itself once it keeps up",
    )


def _unfinished(table: Table) -> _Fault:
    if table.dropping:
        advice = (
            "wait: its last transactions must first finish in the other tables that they wrote to"
        )
        return _Fault(f"table {table.name} is being dropped", advice)
    if table.hold:
        advice = "wait; if its command has stopped, it is dropped within a minute"
        return _Fault(f"table {table.name} is an unfinished clone", advice)
    return _Fault(f"table {table.name} is being restored", "wait, or else drop the table")


def put_back_advice(nodes: Mapping[StorageId, Node], reports: Reports, partition: Partition) -> str:
    """Empty unless one of the partition's nodes has set aside a data file that may hold it."""
    steps = []
    for node in filter(reports.__contains__, partition.replicas):
        if folders := " or ".join(str(f) for f in reports[node].set_aside if f.may_put_back):
            steps.append(f"stop {nodes[node].name}, rename {folders} to {PUT_BACK}, and start it")
    return f"put back the data file that was set aside: {'; or '.join(steps)}" if steps else ""


class _Diagnosis:
    def __init__(
        self,
        cluster_map: ClusterMap,
        reports: Reports,
        outlook: Outlook | None,
        handovers: Collection[int],
        start_command: str,
    ) -> None:
        self.revision = cluster_map.revision
        self.handovers = handovers
        self.start_command = start_command
        self.outlook = outlook or Outlook(cluster_map.revision, [], [])
        self.nodes = cluster_map.nodes
        self.partitions = cluster_map.partitions
        self.reports = reports
        self.copies = copies_in(reports)

    def start(self, node: Node) -> str:
        name, host = shlex.quote(node.name), shlex.quote(node.address.rpartition(":")[0])
        if command := self.start_command.replace("{node}", name).replace("{host}", host):
            return f"start {node.name} with `{command}`"
        return (
            f"start {node.name} at {node.address} as before, with `shardkv node --name {name} ...`"
        )

    def remedy(self, name: str) -> str:
        for plan in self.outlook.plans:
            if name in plan.replaces:
                return f"`{plan.next_command}` replaces its copies"
        return ""

    def disposal(self, node: Node, folders: str) -> str:
        """The refill may need their space, so they must not wait for it to end."""
        if all(
            self.has_complete_copy(p) for p in self.partitions.values() if node.id in p.replicas
        ):
            return f"delete {folders} now, since every partition has a complete copy elsewhere"
        return f"keep {folders} until every partition has a complete copy elsewhere"

    def has_complete_copy(self, partition: Partition) -> bool:
        copies = (self.copies.get((node, partition.id)) for node in partition.in_sync)
        return any(copy and copy.state == "whole" for copy in copies)

    def last_resort(self, partition: Partition) -> str:
        put_back = put_back_advice(self.nodes, self.reports, partition)
        return f"{put_back}; then {_TRUST}" if put_back else _TRUST

    def node_fault(self, node: Node) -> _Fault | None:
        name = node.name
        match node.state:
            case "down" if name in self.outlook.long_dead:
                lost = (
                    "if its data is lost, start it on an empty directory, or add a node and run "
                    f"`shardkv rebalance plan --drain {name}`"
                )
                return _Fault(
                    f"{name} has stayed down", f"{self.start(node)}; {self.remedy(name) or lost}"
                )
            case "down":
                return _Fault(f"{name} is down", self.start(node))
            case "stopping":
                return _Fault(f"{name} is stopping", f"once it has stopped, {self.start(node)}")
            case "faulty":
                advice = f"free space on the disk of {name}, or repair it"
                if (report := self.reports.get(node.id)) and report.set_aside:
                    folders = " and ".join(map(str, report.set_aside))
                    advice += f"; {self.disposal(node, folders)}"
                return _Fault(f"{name} cannot write to its disk ({node.fault})", advice)
            case "retired":
                return _Fault(
                    f"{name} came back without its data",
                    self.remedy(name) or "run `shardkv rebalance plan` to replace its copies",
                )
        if node.id not in self.reports and not node.slow:
            return _Fault(
                f"{name} does not answer",
                f"check that {name} is running, and can be reached at {node.peer_address}",
            )
        return None

    def copy_fault(self, partition: Partition, node: StorageId) -> _Fault | None:
        """None for a copy that is complete and in sync, on a node that is up."""
        if fault := self.node_fault(self.nodes[node]):
            return fault
        name, copy = self.nodes[node].name, self.copies.get((node, partition.id))
        wait = _WAIT.format(name=name)
        if self.nodes[node].slow and (copy is None or node not in partition.in_sync):
            return _slowness(name)
        if self.is_on_its_way(partition, node):
            return None
        if copy is None or copy.state == "absent":
            return _Fault(f"{name} has no copy yet", wait)
        if copy.state == "damaged":
            return _Fault(
                f"the copy on {name} is damaged ({copy.problem})",
                f"check the disk of {name}; the copy is replaced once another copy is the primary",
            )
        if copy.state == "old":
            return _Fault(
                f"the copy on {name} is old ({copy.problem})",
                "wait: it catches up once another copy is the primary",
            )
        if copy.state == "copying":
            return _Fault(f"{name} is being sent a copy", wait)
        if node not in partition.in_sync:
            return _Fault(f"{name} is catching up", wait)
        return None

    def is_on_its_way(self, partition: Partition, node: StorageId) -> bool:
        """The map has a copy in sync that its node has yet to report, or to make from a parent."""
        copy, report = self.copies.get((node, partition.id)), self.reports.get(node)
        if not report or node not in partition.in_sync:
            return False
        if copy and copy.state not in ("absent", "copying"):
            return False
        is_new = node in partition.founders and partition.id in self.handovers
        return report.revision < self.revision or (
            is_new and not (copy and copy.state == "copying")
        )

    def diagnose(self, table: Table, partition: Partition) -> _Condition:
        if all(self.nodes[node].state == "retired" for node in partition.replicas):
            advice = (
                "restore the table, or go on without these rows: `shardkv recover partition ID`"
            )
            return _Condition([], True, _Fault("every copy is lost", advice, _impact(-1)))
        if all(self.nodes[node].state == "retired" for node in partition.in_sync):
            advice = self.last_resort(partition)
            return _Condition([], True, _Fault("every in-sync copy is lost", advice, _impact(-1)))
        found = {node: self.copy_fault(partition, node) for node in partition.replicas}
        sound = [node for node, fault in found.items() if fault is None]
        learners = partition.copy_rates.keys() - partition.in_sync  # Their plan speaks for them.
        faults = sorted(a for node, a in found.items() if a and node not in learners)
        leader = self.copies.get((partition.primary, partition.id))
        # A seal lasts for milliseconds, and the controller lifts any that takes a second.
        # A retired layout or a dropped table is sealed for good, and needs only its copies.
        is_closed = table.retired is not None or table.dropping
        is_sealed = partition.sealed or (is_closed and partition.primary in sound)
        serving = leader is not None and (leader.serving or is_sealed)
        spare = len(sound) - partition.quorum
        is_awaited = not serving and partition.primary in sound and spare >= 0
        is_taking_over = is_awaited and partition.id in self.handovers
        is_changing = is_taking_over or any(self.is_on_its_way(partition, node) for node in sound)
        unavailable = spare < 0 or not (serving or is_taking_over)
        if is_awaited and unavailable:
            name = self.nodes[partition.primary].name
            cause = f"{name} is still taking over as primary"
            faults.insert(0, _Fault(cause, _WAIT.format(name=name)))
        elif not unavailable and len(sound) >= max(partition.copies, len(partition.in_sync)):
            return _Condition(sound, is_changing_hands=is_changing)
        faults = faults or [_Fault("a plan is adding copies", "wait for it, or resume it")]
        fault = _Fault(
            "; ".join(fault.cause for fault in faults),
            "; ".join(fault.advice for fault in faults),
            _impact(-1 if unavailable else spare),
        )
        if all(self.is_out(partition, node) for node in partition.in_sync):
            last_resort = f"if no in-sync copy can come back, {self.last_resort(partition)}"
            fault = fault._replace(advice=f"{fault.advice}; {last_resort}")
        return _Condition(sound, unavailable, fault, is_changing)

    def warnings(self, node: Node) -> Iterator[_Fault]:
        """What is wrong on a node, even if all its copies are in service."""
        name, report = node.name, self.reports.get(node.id)
        if node.slow and node.is_running:
            yield _slowness(name)
        for folder in report.set_aside if report else ():
            yield _Fault(
                f"{name} has set aside {PurePath(folder.path).name} ({folder.cause})",
                f"check the disk of {name}, and {self.disposal(node, str(folder))}",
            )
        if (node.low_disk or node.low_disk_lately) and node.is_running:
            yield _Fault(
                f"{name} is low on disk, and is deleting history early",
                f"free space on the disk of {name}, add a node and run `shardkv rebalance plan`, "
                "or keep less with `shardkv table alter TABLE --history`; until then snapshots, "
                "backups and feeds may fail with HistoryGone",
            )
        if report and report.damage:
            yield _Fault(
                f"{name} has found old or damaged data within the last hour",
                f"check the disk of {name}; the data is repaired from other copies, if any. "
                f"The latest: {report.damage}",
            )
        for other in sorted({n for copy in report.copies for n in copy.disputed} if report else ()):
            yield _Fault(
                f"copies on {name} and {self.nodes[other].name} differ, with no third to decide",
                "bring the third copy back, or if the table has only two, keep that of "
                f"{name} with `shardkv verify --repair`",
            )

    def is_out(self, partition: Partition, node: StorageId) -> bool:
        copy = self.copies.get((node, partition.id))
        return copy.state != "whole" if copy else not self.nodes[node].is_running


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
    diagnosis = _Diagnosis(cluster_map, reports, outlook, handovers, start_command)
    changing = 0
    affected: dict[tuple[bool, str, _Fault], list[int]] = {}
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
        Problem(False, None, [], *_unfinished(table))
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
    cluster_map: ClusterMap, diagnosis: _Diagnosis, nodes: list[Node]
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
    return next((copy for copy in known if copy and copy.state == "whole"), None)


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
