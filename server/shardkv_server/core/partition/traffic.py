"""Which keys a node is asked for, as a sample that costs next to nothing to keep."""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf, log, log1p
from random import Random

from shardkv_proto.reports.heat import Operation, Touch

SLICE_S = 2.0
SLICES_MAX = 15
SLICE_DRAWS_MAX = 256
REQUEST_DRAWS_MAX = 16  # From the rows of one request in one partition, however many they are.
# Tables are sampled apart, so that a busy one does not crowd out a quiet one. A table takes an id
# for itself and one for each partition, which is mostly an odd step, and so goes round every lane.
LANES = 16

_Draw = tuple[int, bytes, Operation, float, float]  # A `Touch`, with its time for its age.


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
