"""Sizes and loads, from the nodes' latest reports."""

from collections.abc import Mapping
from typing import NamedTuple

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import COMPLETE, CopyReport, NodeReport, copies_in


class Usage(NamedTuple):
    bytes: int = 0  # Of rows and their history: what a copy takes, and a move sends.
    reads: float = 0.0  # A second.
    writes: float = 0.0
    stale_reads: float = 0.0  # Beside `reads`. All the copies share them, whichever one leads.

    @property
    def load(self) -> float:
        """What goes to its primary."""
        return self.reads + self.writes

    @property
    def traffic(self) -> float:
        return self.load + self.stale_reads


class Statistics:
    def __init__(self, cluster_map: ClusterMap) -> None:
        self.reports: Mapping[StorageId, NodeReport] = {}
        self.copies: dict[tuple[StorageId, int], CopyReport] = {}
        self.usage: dict[int, Usage] = {}  # A partition that no copy reported keeps its last.
        self.row_bytes: dict[int, int] = {}  # Likewise. Splits and rekeys go by these.
        self.counted: set[int] = set()  # Those whose size is fresh, and no estimate.
        self.polls = 0
        self._map = cluster_map

    def take(self, reports: Mapping[StorageId, NodeReport]) -> None:
        self.polls += 1
        self.reports = reports
        self.copies = copies_in(reports)
        known, self.usage, self.counted = self.usage, {}, set()
        known_rows, self.row_bytes = self.row_bytes, {}
        for id, partition in self._map.partitions.items():
            found = (self.copies.get((node, id)) for node in partition.in_sync)
            if complete := [copy for copy in found if copy and copy.state == COMPLETE]:
                best = max(complete, key=lambda copy: (copy.counted, copy.serving))
                # A former primary's rates fade as fast as its successor's grow.
                reads = sum(copy.reads_per_s for copy in complete)
                writes = sum(copy.writes_per_s for copy in complete)
                stale = sum(copy.stale_reads_per_s for copy in complete)
                self.usage[id] = Usage(best.bytes + best.history_bytes, reads, writes, stale)
                self.row_bytes[id] = best.bytes
                if best.counted:
                    self.counted.add(id)
            elif id in known:
                self.usage[id], self.row_bytes[id] = known[id], known_rows[id]
