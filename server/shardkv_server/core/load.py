"""How busy a partition is, where in it the requests fall, and which keys a node is asked for."""

from collections import deque
from collections.abc import Callable, Sequence
from math import exp, inf, log, log1p
from random import Random

from shardkv_proto.heat import Bulk, Operation, Touch
from shardkv_proto.schema import HASH_BYTES

MEAN_LIFE_S = 20.0
SAMPLES_MAX = 256
_GOLDEN_RATIO = (5**0.5 - 1) / 2

SLICE_S = 2.0
SLICES_MAX = 15
SLICE_DRAWS_MAX = 256
REQUEST_DRAWS_MAX = 16  # From the rows of one request in one partition, however many they are.
LANES = 13  # Tables are sampled apart, so that a busy one does not crowd out a quiet one.

_Draw = tuple[int, bytes, Operation, float, float]  # A `Touch`, with its time for its age.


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


class _Lane:
    __slots__ = ("chance", "ends_at", "rows_to_go", "slices")

    def __init__(self) -> None:
        self.slices: deque[list[_Draw]] = deque(maxlen=SLICES_MAX)
        self.ends_at = -inf  # The newest slice.
        self.chance = 1.0  # That a row is drawn.
        self.rows_to_go = 0  # Until the next that is.


class Traffic:
    """A random sample of the rows that a node was asked to read and write lately.

    Each draw is weighted by how many it stands for, so sums are unbiased whatever the sizes of the
    batches. A slice of time that fills up keeps half of its draws, and draws half as often. The
    gap to the next draw is thrown in advance, so most requests cost one subtraction.
    """

    def __init__(self, random: Random) -> None:
        self._random = random.random
        self._lanes = [_Lane() for _ in range(LANES)]

    def count(self, now: float, layout: int, rows: int) -> bool:
        """Count a request. If this is true, `draw` from it."""
        lane = self._lanes[layout % LANES]
        if now >= lane.ends_at:
            lane.chance = min(2 * lane.chance, 1.0) if now < lane.ends_at + SLICE_S else 1.0
            lane.ends_at, lane.rows_to_go = now + SLICE_S, self._gap(lane.chance)
            lane.slices.append([])
        lane.rows_to_go -= rows
        return lane.rows_to_go <= 0

    def draw(
        self,
        now: float,
        layout: int,
        slots: Sequence[int],
        describe: Callable[[int], tuple[bytes, Operation]],
    ) -> None:
        random, lane = self._random, self._lanes[layout % LANES]
        rows = 1 / lane.chance - lane.rows_to_go  # An average gap, and the request's rows past it.
        count = min(max(round(rows * lane.chance), 1), REQUEST_DRAWS_MAX)
        draws = lane.slices[-1]
        for _ in range(count):
            position, operation = describe(slots[int(random() * len(slots))])
            draws.append((layout, position, operation, rows / count, now))
        if len(draws) > SLICE_DRAWS_MAX:
            lane.chance /= 2
            draws[:] = [(*d[:3], 2 * d[3], d[4]) for d in draws if random() < 0.5]
        lane.rows_to_go = self._gap(lane.chance)

    def touches(
        self, now: float, layout: int | None = None, within_s: float | None = None
    ) -> list[Touch]:
        since = now - min(within_s or inf, SLICES_MAX * SLICE_S)
        return [
            Touch(drawn_from, position, operation, weight, now - at)
            for lane in self._lanes
            for draws in lane.slices
            if draws and draws[-1][4] > since
            for drawn_from, position, operation, weight, at in draws
            if layout in (None, drawn_from) and at > since
        ]

    def _gap(self, chance: float) -> int:
        return 1 if chance == 1 else 1 + int(log(1 - self._random()) / log1p(-chance))
