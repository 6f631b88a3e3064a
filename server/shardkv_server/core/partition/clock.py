"""A node's count of steady time (`cluster.clock`), and what it recalls of it on a restart."""

from contextlib import suppress

from msgspec import Struct
from msgspec.msgpack import decode, encode

from shardkv_proto.cluster.clock import TOLERANCE_MS, SteadyClock
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged, Store

SAVE_EVERY_S = 60.0
WALL_WITHIN_US = 50_000


class _Saved(Struct, frozen=True, array_like=True):
    boot: str
    elapsed_s: float
    steady_ms: int


class NodeClock(SteadyClock):
    """What it recalls goes only to the controller. The node itself waits to be told."""

    def __init__(self, runtime: Runtime, store: Store) -> None:
        super().__init__(runtime.clock)
        self._map, self._store = runtime.map, store
        self._boot = ""
        self._saved: _Saved | None = None  # Since the node started.
        self._ticked_at = self.clock.now()

    def recall(self, boot: str) -> None:
        """`boot` names this run of the machine, and so of its elapsed time. It may be empty."""
        self._boot, now = boot, self.clock.now()
        with suppress(Damaged):
            if stored := self._store.get(sections.CLOCK):
                saved = decode(stored, type=_Saved)
                self.is_counting = bool(boot) and boot == saved.boot and now >= saved.elapsed_s
                since = saved.elapsed_s if self.is_counting else now
                self.origin_ms = saved.steady_ms - since * 1000
                self.sure_ms = saved.steady_ms

    def time_ms(self) -> int:
        """Cluster time, by which rows expire. Until the node is told it, 0: nothing is due."""
        cluster, steady_ms = self._map.cluster, self.trusted_ms()
        return max(steady_ms + cluster.steps.time_ms, 0) if steady_ms and cluster else 0

    def time_us(self) -> int:
        """The same, for stamps, or the machine's own time if that is close to it.

        Cluster time is good to a millisecond or two, and a write arrives sooner than that. So by
        it, a write could be dated before a time that its caller had read before sending it.
        """
        cluster, now = self._map.cluster, self.clock.now()
        if not (cluster and self.is_told) or (now - self._ticked_at) * 1000 > TOLERANCE_MS:
            return 0
        time_us = int(((self.origin_ms or 0) + now * 1000 + cluster.steps.time_ms) * 1000)
        wall_us = self.clock.wall_us()
        return wall_us if abs(wall_us - time_us) <= WALL_WITHIN_US else time_us

    def request_ms(self) -> int:
        """The time by which request ids are dated. Likewise 0 at first."""
        cluster, steady_ms = self._map.cluster, self.trusted_ms()
        return steady_ms + cluster.steps.request_ms if steady_ms and cluster else 0

    def trusted_ms(self) -> int:
        """0 unless it has been told the time, and has been running ever since.

        A long gap may be a pause, or a leap of this machine's clock. Only the others can tell.
        """
        now = self.clock.now()
        if (now - self._ticked_at) * 1000 > TOLERANCE_MS:
            self.is_told, self._ticked_at = False, now
        return int((self.origin_ms or 0) + now * 1000) if self.is_told else 0

    def tick(self) -> None:
        now_ms = self.trusted_ms()
        saved = self._saved
        self._ticked_at = now = self.clock.now()
        if not now_ms:
            return
        self.sure_ms = now_ms
        if (
            saved is None
            or (passed_s := now - saved.elapsed_s) >= SAVE_EVERY_S
            or abs(now_ms - saved.steady_ms - passed_s * 1000) > TOLERANCE_MS
        ):
            self._saved = _Saved(self._boot, now, now_ms)
            self._store.put(sections.CLOCK, encode(self._saved))
