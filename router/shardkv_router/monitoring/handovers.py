"""Which partitions have only just got their primary, and so are no cause for alarm.

Clients wait out a handover, a split or a failover. It is an outage only once it has lasted as long
as they wait, and a partition that goes from one primary to the next gets no longer than that.
"""

from collections.abc import Iterable

from shardkv_proto.records import Partition, Record

HANDOVER_S_MAX = 10.0  # A client's default timeout.


class Handovers:
    def __init__(self) -> None:
        self._runs: dict[int, tuple[float, float]] = {}  # The first and last of some appointments.
        self._has_map = False

    def learn(self, records: Iterable[Record], now: float) -> None:
        """Takes what `ClusterMap.apply` returns. Nobody knows how old the first map's are."""
        epochs: dict[int, list[int]] = {}
        for record in records:
            if isinstance(record, Partition) and self._has_map:
                epochs.setdefault(record.id, []).append(record.epoch)
        self._has_map = True
        self._runs = {id: run for id, run in self._runs.items() if now - run[1] < HANDOVER_S_MAX}
        for id, seen in epochs.items():
            if len(seen) == 1 or seen[0] != seen[1]:
                self._runs[id] = self._runs.get(id, (now, now))[0], now

    def recent(self, now: float) -> set[int]:
        return {id for id, (first, _) in self._runs.items() if now - first < HANDOVER_S_MAX}
