"""How busy a partition is, and where in it the requests fall."""

from collections import deque
from math import exp

MEAN_LIFE_S = 20.0
SAMPLES_MAX = 256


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

    def middle(self) -> bytes | None:
        """The median of the sampled positions, once there are enough of them."""
        return sorted(self.samples)[SAMPLES_MAX // 2] if len(self.samples) == SAMPLES_MAX else None

    def share_before(self, boundary: bytes) -> float:
        return sum(position < boundary for position in self.samples) / len(self.samples)
