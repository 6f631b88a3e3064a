"""How the learners on a node share its memory, and the rate at which it may be copied to."""

from math import inf

PAGES_MAX = 8  # That they have asked for, and have yet to take.
REFETCH_S = 1.0  # An answer that has not come by then is lost.
REST_S_MAX = REFETCH_S / 4  # Of a primary, between two pages.
SPARSE_BYTES = 32 << 10  # Even a page of the smallest records has more, if none was passed over.
BURST_S = 0.25  # So much of a delay is made up for afterwards.
IDLE_S = 1.0  # After so long with no learner, a throttle begins anew.


class Throttle:
    """A token bucket. What one learner cannot use, as it begins or ends, is left for the others."""

    def __init__(self) -> None:
        self.credit_bytes = 0.0  # Below 0 after a row that is larger than a page.
        self._filled_at = -inf

    def fill(self, now: float, rate: float) -> None:
        if rate == inf:
            self.credit_bytes = inf
        elif rate:  # One copy may be stalled while others go on.
            elapsed_s, self._filled_at = now - self._filled_at, now
            earned_bytes = self.credit_bytes + elapsed_s * rate if elapsed_s < IDLE_S else 0.0
            self.credit_bytes = min(earned_bytes, BURST_S * rate)


class Pacing:
    def __init__(self) -> None:
        self.planned = Throttle()  # For a plan's copies.
        self.gentle = Throttle()  # For the others, on a node that has been slow.
        self.unlimited = Throttle()
        # By partition: a learner's pages, and when it last heard from its primary.
        self.pages: dict[int, tuple[int, float]] = {}

    def has_room(self, now: float, own_pages: int) -> bool:
        """For a learner to ask for another. Long copies keep no short one from its first."""
        self.pages = {id: each for id, each in self.pages.items() if now - each[1] < REFETCH_S}
        if not own_pages:
            return len(self.pages) < PAGES_MAX
        return own_pages + sum(pages for pages, _ in self.pages.values()) < PAGES_MAX
