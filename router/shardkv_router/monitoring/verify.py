"""Has every copy scrubbed, and then compared with the others."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from shardkv_proto.admin import Finding, Verification
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import Error, Unavailable
from shardkv_proto.records import Node, Partition, StorageId, Table
from shardkv_proto.reports.queries import (
    CheckCopy,
    CheckNode,
    CheckReport,
    CompareCopies,
    FindOrphans,
)
from shardkv_router.peers import Peers, for_all_nodes

PARTITIONS_AT_ONCE_MAX = 4
PATIENCE_S = 8.0  # Longer than a failover takes.
_RETRY_PAUSE_S = 0.2
_ORPHANS_WITHIN_S = 10.0
_ANY_PRIMARY = ""

T = TypeVar("T")


async def verify(
    peers: Peers, cluster_map: ClusterMap, table: Table | None, *, repair: bool
) -> Verification:
    """`cluster_map` is the live one, so a retry sees who has a partition now."""
    return await _Comparison(peers, cluster_map, repair).run(table)


class _Comparison:
    def __init__(self, peers: Peers, cluster_map: ClusterMap, repair: bool) -> None:
        self._repair = repair
        self._peers = peers
        self._map = cluster_map
        self._findings: list[Finding] = []
        self._begun: set[int] = set()
        self._partitions = self._copies = self._rows = 0
        self._striped: set[tuple[int, bytes]] = set()  # Counters, which are one row each.
        # Kept for each node rather than each copy, or one fault would be awaited over and over.
        self._failing_since: dict[StorageId, float] = {}

    async def run(self, only: Table | None) -> Verification:
        tables = [t for t in self._map.tables.values() if not only or only.id in (t.id, t.index_of)]
        waiting = iter([(t, p) for t in tables for p in self._map.partitions_of(t)])

        async def work() -> None:
            for table, partition in waiting:
                await self._check_interval(table, partition)

        async with asyncio.TaskGroup() as workers:
            for _ in range(PARTITIONS_AT_ONCE_MAX):
                workers.create_task(work())
        await asyncio.gather(*map(self._check_node, self._map.running_nodes()))
        await self._find_orphans()
        self._findings.sort(key=lambda f: (f.table or "", f.partition or 0, f.node))
        return Verification(
            ok=not self._findings,
            partitions=self._partitions,
            copies=self._copies,
            rows=self._rows + len(self._striped),
            findings=self._findings,
        )

    async def _check_interval(self, table: Table, interval: Partition) -> None:
        """Check whichever partitions hold it by now, since they may split and merge meanwhile."""
        position = interval.start
        while position < interval.end and (layout := self._map.layout(table.layout)):
            partition = layout.at(position)
            if partition.id not in self._begun:
                self._begun.add(partition.id)
                if not await self._check_partition(table, partition):
                    interval = replace(interval, end=max(interval.end, partition.end))
                    position = partition.start
                    continue
            position = partition.end

    async def _check_partition(self, table: Table, partition: Partition) -> bool:
        """False if it was gone before the check ended. The target of a move is no copy yet."""
        partition_id = partition.id
        nodes = [node for node in partition.replicas if node not in partition.copy_rates]
        nodes.sort(key=lambda node: node != partition.primary)
        results = await asyncio.gather(*(self._check_copy(partition_id, node) for node in nodes))
        problems = {
            node: result.problem if isinstance(result, CheckReport) else f"not checked: {result}"
            for node, result in zip(nodes, results, strict=True)
        }
        problems |= await self._compare(partition_id, problems)
        if (latest := self._current(partition_id)) is None:
            return False
        reports = {n: r for n, r in zip(nodes, results, strict=True) if isinstance(r, CheckReport)}
        self._partitions += 1
        self._copies += len(reports)
        sound = next((report for node, report in reports.items() if not problems[node]), None)
        if sound and not table.index_of:  # A hidden table repeats the rows of another.
            self._rows += sound.rows - len(sound.stripes)
            self._striped.update((table.id, counter) for counter in sound.stripes)
        for node, problem in problems.items():
            if problem and node in latest.replicas:
                name = self._map.nodes[node].name
                self._findings.append(Finding(table.name, partition_id, name, problem))
        return True

    async def _check_copy(self, partition_id: int, node_id: StorageId) -> CheckReport | Error:
        async def ask(partition: Partition) -> CheckReport:
            node = self._map.nodes[node_id]
            if node_id not in partition.replicas:
                raise Error("the copy is gone")
            if not node.is_running:
                raise Error(f"the node is {node.state}")
            report = await self._peers.query(node, CheckCopy(partition_id), CheckReport)
            if not report.problem and node_id not in partition.in_sync:
                raise Unavailable("the copy is not in sync")
            return report

        return await self._insist(partition_id, node_id, ask)

    async def _compare(
        self, partition_id: int, known: dict[StorageId, str]
    ) -> dict[StorageId, str]:
        """What else is wrong with which copies."""

        async def ask(partition: Partition) -> dict[StorageId, str]:
            sound = [node for node in partition.in_sync if not known.get(node)]
            if len(sound) < 2:
                return {}
            question = CompareCopies(partition_id, self._repair)
            primary = self._map.nodes[partition.primary]
            return await self._peers.query(primary, question, dict[StorageId, str])

        found = await self._insist(partition_id, _ANY_PRIMARY, ask)
        if not isinstance(found, Error):
            return found
        return {node: f"not compared: {found}" for node, problem in known.items() if not problem}

    async def _insist(
        self, partition_id: int, whom: StorageId, ask: Callable[[Partition], Awaitable[T]]
    ) -> T | Error:
        first_failure = None
        while partition := self._current(partition_id):
            try:
                answer = await ask(partition)
            except Unavailable as error:
                now = time.monotonic()
                first_failure = first_failure or self._failing_since.setdefault(whom, now)
                if now - first_failure > PATIENCE_S:
                    return error
                await asyncio.sleep(_RETRY_PAUSE_S)
            except Error as error:
                return error
            else:
                self._failing_since.pop(whom, None)
                return answer
        return Unavailable("the copy is gone")

    async def _check_node(self, node: Node) -> None:
        with suppress(Unavailable):  # The search for orphans reports that.
            if problem := await self._peers.query(node, CheckNode(), str):
                self._findings.append(Finding(None, None, node.name, problem))

    async def _find_orphans(self) -> None:
        running = self._map.running_nodes()
        questions = for_all_nodes(self._map, FindOrphans())
        found = await self._peers.query_each(questions, bool, _ORPHANS_WITHIN_S)
        for node in running:
            if node.id not in found:
                problem = "not checked for leftover rows: the node did not answer"
            elif found[node.id]:
                problem = "it holds leftover rows, of partitions that it has no copy of"
            else:
                continue
            self._findings.append(Finding(None, None, node.name, problem))

    def _current(self, partition_id: int) -> Partition | None:
        partition = self._map.partitions.get(partition_id)
        return partition if partition and self._map.table_of(partition) else None
