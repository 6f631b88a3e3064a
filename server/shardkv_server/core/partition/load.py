"""How busy a partition is, and which of its keys is largest."""

from math import exp

from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.reports.heat import Bulk

MEAN_LIFE_S = 20.0


class _Rate:
    def __init__(self) -> None:
        self._weight = 0.0
        self._at = 0.0

    def add(self, count: int, now: float) -> None:
        self._weight, self._at = self._decayed(now) + count, now

    def per_s(self, now: float) -> float:
        return self._decayed(now) / MEAN_LIFE_S

    def _decayed(self, now: float) -> float:
        return self._weight * exp((self._at - now) / MEAN_LIFE_S) if self._weight else 0.0


class Load:
    def __init__(self) -> None:
        self.reads = _Rate()
        self.stale_reads = _Rate()
        self.writes = _Rate()
        self.scale: Scale | None = None


class Scale:
    """Finds the largest hash key of a partition, from its rows in order, over several sittings."""

    def __init__(self, cursor: bytes, size_bytes: int) -> None:
        self.cursor = cursor
        self.size_bytes = size_bytes  # Of the partition, when the reading began.
        self.largest = Bulk(b"", 0)
        self._hash, self._bytes = b"", 0

    def add(self, position: bytes, size_bytes: int) -> None:
        if position[:HASH_BYTES] != self._hash:
            self._hash, self._bytes = position[:HASH_BYTES], 0
        self._bytes += size_bytes
        if self._bytes > self.largest.bytes:
            self.largest = Bulk(position, self._bytes)
