"""What is wrong with a node or a partition, what that means for calls, and what to do."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

from shardkv_proto.admin import (
    Outlook,
)
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.text import counted
from shardkv_proto.records import Node, Partition, StorageId, Table
from shardkv_proto.reports.queries import COMPLETE, PUT_BACK, CopyReport, NodeReport, copies_in

Reports = Mapping[StorageId, NodeReport]
Copies = Mapping[tuple[StorageId, int], CopyReport]  # By node and partition.

_WAIT = "wait; if it lasts, read the log of {name}"
_TRUST = "`shardkv recover partition ID` lists the copies that are left"


class Fault(NamedTuple):
    cause: str
    advice: str
    impact: str = ""


class Condition(NamedTuple):
    """Of one partition."""

    sound: list[StorageId]  # Its copies that are complete and in sync, on nodes that are up.
    unavailable: bool = False
    fault: Fault | None = None
    is_changing_hands: bool = False


def _impact(spare_copies: int) -> str:
    if spare_copies < 0:
        return "reads and writes of these partitions fail"
    if spare_copies == 0:
        return "reads and writes go on, but they stop if one more copy of these partitions fails"
    return f"reads and writes go on, and would through {counted(spare_copies, 'more failure')}"


def _slowness(name: str) -> Fault:
    return Fault(
        f"{name} is slow",
        f"check the disk, load and network of {name}; writes go on without it where they can, "
        "and it rejoins by itself once it keeps up",
    )


def unfinished(table: Table) -> Fault:
    if table.dropping:
        advice = (
            "wait: its last transactions must first finish in the other tables that they wrote to"
        )
        return Fault(f"table {table.name} is being dropped", advice)
    if table.hold:
        advice = "wait; if its command has stopped, it is dropped within a minute"
        return Fault(f"table {table.name} is an unfinished clone", advice)
    return Fault(f"table {table.name} is being restored", "wait, or else drop the table")


def put_back_advice(nodes: Mapping[StorageId, Node], reports: Reports, partition: Partition) -> str:
    """Empty unless one of the partition's nodes has set aside a data file that may hold it."""
    steps = []
    for node in filter(reports.__contains__, partition.replicas):
        if folders := " or ".join(str(f) for f in reports[node].set_aside if f.may_put_back):
            steps.append(f"stop {nodes[node].name}, rename {folders} to {PUT_BACK}, and start it")
    return f"put back the data file that was set aside: {'; or '.join(steps)}" if steps else ""


class Diagnosis:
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
        return any(copy and copy.state == COMPLETE for copy in copies)

    def last_resort(self, partition: Partition) -> str:
        put_back = put_back_advice(self.nodes, self.reports, partition)
        return f"{put_back}; then {_TRUST}" if put_back else _TRUST

    def node_fault(self, node: Node) -> Fault | None:
        name = node.name
        match node.state:
            case "down" if name in self.outlook.long_dead:
                lost = (
                    "if its data is lost, start it on an empty directory, or add a node and run "
                    f"`shardkv rebalance plan --drain {name}`"
                )
                return Fault(
                    f"{name} has stayed down", f"{self.start(node)}; {self.remedy(name) or lost}"
                )
            case "down":
                return Fault(f"{name} is down", self.start(node))
            case "stopping":
                return Fault(f"{name} is stopping", f"once it has stopped, {self.start(node)}")
            case "faulty":
                advice = f"free space on the disk of {name}, or repair it"
                if (report := self.reports.get(node.id)) and report.set_aside:
                    folders = " and ".join(map(str, report.set_aside))
                    advice += f"; {self.disposal(node, folders)}"
                return Fault(f"{name} cannot write to its disk ({node.fault})", advice)
            case "retired":
                return Fault(
                    f"{name} came back without its data",
                    self.remedy(name) or "run `shardkv rebalance plan` to replace its copies",
                )
        if node.id not in self.reports and not node.slow:
            return Fault(
                f"{name} does not answer",
                f"check that {name} is running, and can be reached at {node.peer_address}",
            )
        return None

    def copy_fault(self, partition: Partition, node: StorageId) -> Fault | None:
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
            return Fault(f"{name} has no copy yet", wait)
        if copy.state == "damaged":
            return Fault(
                f"the copy on {name} is damaged ({copy.problem})",
                f"check the disk of {name}; the copy is replaced once another copy is the primary",
            )
        if copy.state == "old":
            return Fault(
                f"the copy on {name} is old ({copy.problem})",
                "wait: it catches up once another copy is the primary",
            )
        if copy.state == "copying":
            return Fault(f"{name} is being sent a copy", wait)
        if node not in partition.in_sync:
            return Fault(f"{name} is catching up", wait)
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

    def diagnose(self, table: Table, partition: Partition) -> Condition:
        if all(self.nodes[node].state == "retired" for node in partition.replicas):
            advice = (
                "restore the table, or go on without these rows: `shardkv recover partition ID`"
            )
            return Condition([], True, Fault("every copy is lost", advice, _impact(-1)))
        if all(self.nodes[node].state == "retired" for node in partition.in_sync):
            advice = self.last_resort(partition)
            return Condition([], True, Fault("every in-sync copy is lost", advice, _impact(-1)))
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
            faults.insert(0, Fault(cause, _WAIT.format(name=name)))
        elif not unavailable and len(sound) >= max(partition.copies, len(partition.in_sync)):
            return Condition(sound, is_changing_hands=is_changing)
        faults = faults or [Fault("a plan is adding copies", "wait for it, or resume it")]
        fault = Fault(
            "; ".join(fault.cause for fault in faults),
            "; ".join(fault.advice for fault in faults),
            _impact(-1 if unavailable else spare),
        )
        if all(self.is_out(partition, node) for node in partition.in_sync):
            last_resort = f"if no in-sync copy can come back, {self.last_resort(partition)}"
            fault = fault._replace(advice=f"{fault.advice}; {last_resort}")
        return Condition(sound, unavailable, fault, is_changing)

    def warnings(self, node: Node) -> Iterator[Fault]:
        """What is wrong on a node, even if all its copies are in service."""
        name, report = node.name, self.reports.get(node.id)
        if node.slow and node.is_running:
            yield _slowness(name)
        for folder in report.set_aside if report else ():
            yield Fault(
                f"{name} has set aside {PurePath(folder.path).name} ({folder.cause})",
                f"check the disk of {name}, and {self.disposal(node, str(folder))}",
            )
        if (node.low_disk or node.low_disk_lately) and node.is_running:
            yield Fault(
                f"{name} is low on disk, and is deleting history early",
                f"free space on the disk of {name}, add a node and run `shardkv rebalance plan`, "
                "or keep less with `shardkv table alter TABLE --history`; until then snapshots, "
                "backups and feeds may fail with HistoryGone",
            )
        if report and report.damage:
            yield Fault(
                f"{name} has found old or damaged data within the last hour",
                f"check the disk of {name}; the data is repaired from other copies, if any. "
                f"The latest: {report.damage}",
            )
        for other in sorted({n for copy in report.copies for n in copy.disputed} if report else ()):
            yield Fault(
                f"copies on {name} and {self.nodes[other].name} differ, with no third to decide",
                "bring the third copy back, or if the table has only two, keep that of "
                f"{name} with `shardkv verify --repair`",
            )

    def is_out(self, partition: Partition, node: StorageId) -> bool:
        copy = self.copies.get((node, partition.id))
        return copy.state != COMPLETE if copy else not self.nodes[node].is_running
