"""Which nodes keep this one's writes waiting, while the others would not.

A primary times how long each member takes to sync an entry, itself included. Once a second, a node
that took far longer than the rest is blamed for that second. So is this node, if it was hardly let
run. The controller adds up what all the nodes say, and decides.
"""

from collections import deque
from statistics import median_high

from shardkv_proto.cluster.control import DELAYS_WINDOW_S, NODE_SILENCE_MAX_S
from shardkv_proto.records import StorageId

PERIOD_S = 1.0
LATENCY_S_MIN = 0.03  # Nothing quicker is slow, however quick the others are.
SLOWER_BY = 5
DISTANCE_S_MAX = 0.3  # Around the world and back.
BLAME_S_MAX = NODE_SILENCE_MAX_S  # For one long wait, since writes go on without it by then.


class Stopwatch:
    """Times one of a replica's entries at a time, from when it is sent until it is synced."""

    def __init__(self, delays: "Delays", node: StorageId) -> None:
        self.index = 0  # Of the entry, or 0 for none.
        self._delays, self._node, self._started_at = delays, node, 0.0

    def start(self, index: int, now: float) -> None:
        self.index, self._started_at = index, now

    def stop(self, now: float) -> None:
        self._delays.add(self._node, now - self._started_at)
        self.index = 0


class Delays:
    def __init__(self, own_id: StorageId, now: float) -> None:
        self._own_id = own_id
        self._began_at = self._ticked_at = now
        self._waits: dict[StorageId, list[float]] = {}  # Their sum, and that of their squares.
        self._distances_s: dict[StorageId, float] = {}  # The quickest round trip to each.
        self._longest_gap_s = 0.0  # Between ticks. Answers that came meanwhile only seem late.
        self._starved_s = 0.0
        self._blamed: deque[tuple[float, StorageId, float]] = deque()  # When, who and how long.

    def note_round_trip(self, node: StorageId, seconds: float) -> None:
        """Of a message that needed no sync. To be far away is not to be slow."""
        self._distances_s[node] = min(seconds, self._distances_s.get(node, DISTANCE_S_MAX))

    def add(self, node: StorageId, seconds: float) -> None:
        seconds = max(seconds - self._distances_s.get(node, 0.0), 0.0)
        sums = self._waits.get(node) or self._waits.setdefault(node, [0.0, 0.0])
        sums[0] += seconds
        sums[1] += seconds * seconds

    def tick(self, now: float, tick_s: float, starved_s: float) -> None:
        self._longest_gap_s = max(self._longest_gap_s, now - self._ticked_at - tick_s)
        self._starved_s += starved_s
        self._ticked_at = now
        if now - self._began_at >= PERIOD_S:
            self._end_period(now)

    def report(self) -> dict[StorageId, float]:
        """For how many of the last seconds each node is to blame."""
        blame: dict[StorageId, float] = {}
        for _, node, seconds in self._blamed:
            blame[node] = blame.get(node, 0.0) + seconds
        return blame

    def _end_period(self, now: float) -> None:
        # Weighted by time, since one long wait holds up a caller for as long as many short ones.
        typical = {node: squares / total for node, (total, squares) in self._waits.items() if total}
        blamed = {}
        for node, seconds in typical.items():
            others = [each for other, each in typical.items() if other != node]
            usual = max(median_high(others), self._longest_gap_s) if others else seconds
            if seconds > max(SLOWER_BY * usual, LATENCY_S_MIN):
                blamed[node] = max(seconds, PERIOD_S)
        if 2 * self._starved_s > now - self._began_at:
            blamed = {self._own_id: self._starved_s}
        since = {node: now - at for at, node, _ in self._blamed}  # No second counts twice.
        for node, seconds in blamed.items():
            self._blamed.append((now, node, min(seconds, since.get(node, seconds), BLAME_S_MAX)))
        while self._blamed and self._blamed[0][0] <= now - DELAYS_WINDOW_S:
            self._blamed.popleft()
        self._began_at, self._waits, self._longest_gap_s, self._starved_s = now, {}, 0.0, 0.0
