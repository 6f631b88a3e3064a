"""How busy a partition is, where in it the requests fall, and which keys a node is asked for."""

from collections import deque
from collections.abc import Callable, Sequence
from math import exp
from random import Random

from shardkv_proto.heat import Bulk, Operation, Touch
from shardkv_proto.schema import HASH_BYTES

MEAN_LIFE_S = 20.0
SAMPLES_MAX = 256

SLICE_S = 2.0
SLICES_MAX = 15
SLICE_DRAWS_MAX = 256
REQUEST_DRAWS_MAX = 16  # From the rows of one request in one partition, however many they are.
LANES = 13  # Tables are sampled apart, so that a busy one does not crowd out a quiet one.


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


class _Slice:
    __slots__ = ("chance", "draws", "ends_at")

    def __init__(self, ends_at: float, chance: float) -> None:
        self.ends_at = ends_at
        self.chance = chance  # That a row is drawn.
        self.draws: list[tuple[int, bytes, Operation, float, float]] = []


class Traffic:
    """A random sample of the rows that a node was asked to read and write lately.

    Each draw is weighted by how many it stands for, so sums are unbiased whatever the sizes of the
    batches. A slice of time that fills up keeps half of its draws, and draws half as often.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._lanes = [deque([_Slice(-float("inf"), 1.0)], SLICES_MAX) for _ in range(LANES)]

    def note(
        self,
        now: float,
        layout: int,
        slots: Sequence[int],
        describe: Callable[[int], tuple[bytes, Operation]],
    ) -> None:
        """Count one request for some rows. Only those that are drawn are described."""
        lane = self._lanes[layout % LANES]
        current = lane[-1]
        if now >= current.ends_at:
            goes_on = now < current.ends_at + SLICE_S
            current = _Slice(now + SLICE_S, min(2 * current.chance, 1.0) if goes_on else 1.0)
            lane.append(current)
        random, expected = self._random.random, len(slots) * current.chance
        if expected > REQUEST_DRAWS_MAX:
            expected = REQUEST_DRAWS_MAX
        if count := int(expected + random()):
            weight = len(slots) / expected
            for _ in range(count):
                position, operation = describe(slots[int(random() * len(slots))])
                current.draws.append((layout, position, operation, weight, now))
            if len(current.draws) > SLICE_DRAWS_MAX:
                self._thin(current)

    def touches(self, now: float, layout: int | None = None) -> list[Touch]:
        return [
            Touch(drawn_from, position, operation, weight, now - at)
            for lane in self._lanes
            for each in lane
            for drawn_from, position, operation, weight, at in each.draws
            if layout in (None, drawn_from) and now - at < SLICES_MAX * SLICE_S
        ]

    def _thin(self, full: _Slice) -> None:
        random = self._random.random
        full.chance /= 2
        full.draws = [
            (layout, position, operation, 2 * weight, at)
            for layout, position, operation, weight, at in full.draws
            if random() < 0.5
        ]
