"""How near a node's disk is to being full, and so what must give way."""

from collections import deque
from math import inf

# A disk is low with less than this share available, up to a size. That must last for the seconds
# which it takes the primaries to hear of it and trim.
LOW_SHARE, LOW_BYTES_MAX = 0.2, 1 << 30
GROWN_S = 3.0  # Long enough for a round of trimming.
LATELY_S = 600.0
# Free pages are about to be reused, if writes would fill them in so long at their latest pace.
REUSE_S, PACE_S = 600.0, 10.0


class Space:
    def __init__(self) -> None:
        self.is_low = False  # History gives way.
        self.is_nearly_low = False  # Clones and restores stop, before they cost any history.
        self.free_bytes_min = 0  # With less free on the disk it would become low.
        self.is_compacting = False  # That waits for range deletions.
        # Trimming ends a low disk within seconds, and the history then fills it again.
        self.was_low_lately = False
        self._low_at = self._grown_at = -inf
        self._file_bytes = inf
        self._writes: deque[tuple[float, int]] = deque()  # The latest checkpoints: when, and bytes.

    def note_checkpoint(self, now: float, size_bytes: int) -> None:
        self._writes.append((now, size_bytes))
        while self._writes[0][0] < now - PACE_S:
            self._writes.popleft()

    def reclaimable(self, now: float, reusable: int) -> int:
        """The bytes that a compaction would give back for good."""
        written = sum(size_bytes for at, size_bytes in self._writes if at >= now - PACE_S)
        return max(reusable - int(written * REUSE_S / PACE_S), 0)

    def take(self, now: float, total: int, free: int, used: int, reusable: int) -> None:
        """In bytes: two of the disk, and two of the data file. No state ends where it began."""
        if used + reusable > self._file_bytes:
            self._grown_at = now
        self._file_bytes = used + reusable
        # If the file grows, its own free pages are too scattered for the rows that are written.
        available = free + reusable * (now - self._grown_at > GROWN_S)
        needed = min(total * LOW_SHARE, LOW_BYTES_MAX)
        self.is_low = available < needed * (1.5 if self.is_low else 1)
        self.is_nearly_low = available < needed * (1.75 if self.is_nearly_low else 1.5)
        self.free_bytes_min = 0 if self.is_low else max(int(needed) - (available - free), 0)
        if self.is_low:
            self._low_at = now
        elif free >= 2 * needed:  # Someone has made room.
            self._low_at = -inf
        self.was_low_lately = now - self._low_at < LATELY_S
