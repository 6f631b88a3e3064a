"""How near a node's disk is to being full, and so what must give way."""

from math import inf

# A disk is low with less than this share available, up to a size. That must last for the seconds
# which it takes the primaries to hear of it and trim.
LOW_SHARE, LOW_BYTES_MAX = 0.2, 1 << 30
LATELY_S = 600.0


class Space:
    def __init__(self) -> None:
        self.is_low = False  # History gives way.
        self.is_nearly_low = False  # Clones stop, before they cost the history that they are of.
        # Trimming ends a low disk within seconds, and the history then fills it again.
        self.was_low_lately = False
        self._low_at = -inf

    def take(self, now: float, total: int, free: int, reusable: int) -> None:
        """In bytes. What is `reusable` lies within the data file. No state ends where it began."""
        needed, available = min(total * LOW_SHARE, LOW_BYTES_MAX), free + reusable
        self.is_low = available < needed * (1.5 if self.is_low else 1)
        self.is_nearly_low = available < needed * (1.75 if self.is_nearly_low else 1.5)
        if self.is_low:
            self._low_at = now
        elif free >= 2 * needed:  # Someone has made room.
            self._low_at = -inf
        self.was_low_lately = now - self._low_at < LATELY_S
