"""How busy a partition is, where in it the requests fall, and which of its keys is largest."""

from collections import deque
from math import exp

from shardkv_proto.heat import Bulk
from shardkv_proto.schema import HASH_BYTES

MEAN_LIFE_S = 20.0
SAMPLES_MAX = 256
_GOLDEN_RATIO = (5**0.5 - 1) / 2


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
        self.writes = _Rate()
        self.samples: deque[bytes] = deque(maxlen=SAMPLES_MAX)  # One position a request.
        self.scale: Scale | None = None
        self._turn = 0.0

    def pick(self, rows: int) -> int:
        """Which of a request's rows to sample. Batches are often sorted, so none is favoured."""
        self._turn = (self._turn + _GOLDEN_RATIO) % 1
        return int(self._turn * rows)

    def middle(self) -> bytes | None:
        """The median of the sampled positions, once there are enough of them."""
        return sorted(self.samples)[SAMPLES_MAX // 2] if len(self.samples) == SAMPLES_MAX else None

    def share_before(self, boundary: bytes) -> float:
        return sum(position < boundary for position in self.samples) / len(self.samples)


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
