"""Which nodes are so slow that the others should go on without them.

Each node says who has kept its writes waiting lately. One that is blamed for most of that time is
**slow**, unless half of the nodes and of the hosts are blamed for a good part of it. It stays so
for a pause that doubles each time, and then until it is blamed no longer.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from shardkv_proto.cluster.control import DELAYS_WINDOW_S, NODE_SILENCE_MAX_S
from shardkv_proto.records import StorageId

SLOW_BLAME_S = 0.55 * DELAYS_WINDOW_S
SUSPECT_BLAME_S = 0.2 * DELAYS_WINDOW_S
PAUSE_FIRST_S = 10.0
PAUSE_MAX_S = 600.0


@dataclass(frozen=True, slots=True)
class _Pause:
    until: float
    seconds: float


class Slowness:
    def __init__(self) -> None:
        self._reports: dict[StorageId, tuple[float, Mapping[StorageId, float]]] = {}
        self._pauses: dict[StorageId, _Pause] = {}

    def hear(self, sender: StorageId, delays: Mapping[StorageId, float], now: float) -> None:
        if delays:
            self._reports[sender] = now, delays
        else:
            self._reports.pop(sender, None)

    def judge(
        self, nodes: Mapping[StorageId, str], slow: Collection[StorageId], now: float
    ) -> set[StorageId]:
        """The nodes that are slow from now on. `nodes` gives the host of each."""
        blame: dict[StorageId, float] = {}
        for heard_at, delays in self._reports.values():
            for node, seconds in delays.items() if now - heard_at <= NODE_SILENCE_MAX_S else ():
                blame[node] = max(blame.get(node, 0.0), seconds)
        suspects = {node for node in nodes if blame.get(node, 0) >= SUSPECT_BLAME_S}
        if not _is_minority(suspects, nodes):
            suspects = set()
        for node in slow:  # An earlier controller may have marked it.
            self._pauses.setdefault(node, _Pause(now + PAUSE_FIRST_S, PAUSE_FIRST_S))
        staying = {node for node in slow if node in suspects or now < self._pauses[node].until}
        new = {node for node in suspects if node not in slow and blame[node] >= SLOW_BLAME_S}
        if not _is_minority(staying | new, nodes):
            return staying
        for node in new:
            last, seconds = self._pauses.get(node), PAUSE_FIRST_S
            if last and now - last.until < PAUSE_MAX_S:
                seconds = min(2 * last.seconds, PAUSE_MAX_S)
            self._pauses[node] = _Pause(now + seconds, seconds)
        return staying | new


def _is_minority(some: Collection[StorageId], nodes: Mapping[StorageId, str]) -> bool:
    """Of the nodes, or else of the hosts, since one of those may have most of the nodes."""
    hosts = {nodes[node] for node in some}
    return 2 * len(some) < len(nodes) or 2 * len(hosts) < len({*nodes.values()})
