"""What the replicas on a node do from time to time, all in one tick so that they share messages."""

from collections.abc import Mapping

from shardkv_server.core.replication.lease import RENEW_EVERY_S
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.runtime import TICK_S, ticks

STALL_TICKS = ticks(1.0)
COMPARE_TICKS = ticks(3.0)


class Timers:
    def __init__(self, shared: Shared, replicas: Mapping[int, Replica]) -> None:
        self._shared, self._runtime, self._replicas = shared, shared.runtime, replicas
        self._renew_at = 0.0
        self._waiting_for = 0, 0  # The sync after this one, since this tick.

    def tick(self, starved_s: float, *, is_logging: bool) -> None:
        runtime, now = self._runtime, self._runtime.clock.now()
        self._shared.delays.tick(now, TICK_S, starved_s or self._stalled_s(is_logging))
        if runtime.is_slow(runtime.id):
            self._shared.slow_at = now
        if self._shared.leases_in_use and now >= self._renew_at:
            self._renew_leases(now)
        for replica in self._replicas.values() if runtime.ticks % COMPARE_TICKS == 0 else ():
            if isinstance(replica.role, Primary) and replica.role.has_taken_over:
                replica.role.comparison.renew()

    def _stalled_s(self, is_logging: bool) -> float:
        """A disk that holds the log up for long stops writes just as not running does."""
        wal, now = self._shared.wal, self._runtime.ticks
        if not is_logging or wal.is_synced or self._waiting_for[0] != wal.synced_sequence:
            self._waiting_for = wal.synced_sequence, now
        return TICK_S if now - self._waiting_for[1] > STALL_TICKS else 0.0

    def _renew_leases(self, now: float) -> None:
        partitions, self._shared.leases_in_use = self._shared.leases_in_use, {}
        self._renew_at = now + RENEW_EVERY_S
        for replica in map(self._replicas.get, partitions):
            if replica and isinstance(replica.role, Primary):
                replica.role.renew_leases(now)
