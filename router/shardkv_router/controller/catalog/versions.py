"""Where versions begin in a table that is new or restored, and in a partition that is recovered.

A caller may hold a version from an earlier table of the same name, or from a write that was lost,
and it must match no later row. Versions are microseconds of cluster time, so usually it is enough
to begin now. But they run ahead of a clock that was put back, and after a restore from a cluster
whose clock was fast. So nodes report how far they have got, and a drop records it.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import NodeReport
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.clock import ClusterClock

# For what a node did after its last report: more entries than it could have logged, and as far
# ahead of time as it reserves a ceiling.
UNREPORTED_US = 1_000_000


class Versions:
    def __init__(self, cluster_map: ClusterMap, clock: ClusterClock) -> None:
        self._map, self._clock = cluster_map, clock
        self._stamp = self._ceiling = 0
        self._has_heard_all = False

    def hear(self, reports: Mapping[StorageId, NodeReport]) -> None:
        self._stamp = max([self._stamp, *(report.stamp for report in reports.values())])
        self._ceiling = max([self._ceiling, *(report.version for report in reports.values())])
        nodes = self._map.nodes.values()
        self._has_heard_all = all(n.id in reports for n in nodes if n.state != "retired")

    def for_new_table(self) -> int:
        """Above every version given out. Other tables' ceilings promise nothing about this one,
        and to begin above them would date its first writes in the future.
        """
        dropped = self._map.cluster.version_floor if self._map.cluster else 0
        highest = max([self._stamp, dropped, *(t.created for t in self._map.tables.values())])
        now = (self._clock.time_ms() or 0) * 1000
        if highest > now + UNREPORTED_US and not self._has_heard_all:
            return highest + UNREPORTED_US
        return max(highest, now)

    def after_loss(self, *known: int) -> int:
        """Above all that a lost primary may have given out or promised."""
        return max(self.for_new_table(), self._ceiling, *known) + UNREPORTED_US

    def record(self, edit: Edit) -> None:
        """For a drop, after which no partition remembers how far the table got."""
        assert self._map.cluster
        edit.put(replace(self._map.cluster, version_floor=self.for_new_table()), "")
