"""Leases let a primary read without asking anyone whether it still is one.

Every in-sync follower promises not to take over for `LEASE_S` after each append. Only an in-sync
copy can be appointed, so while the primary holds all their promises, no successor is serving.
"""

from math import inf

LEASE_S = 0.4
TRUSTED_S = LEASE_S * 0.9  # The primary's clock may run a tenth slower than a follower's.

# A node renews the leases of all the partitions being read together, so that they share messages.
# One that this has missed is renewed by the read that finds it about to lapse.
RENEW_EVERY_S = LEASE_S / 2
RENEW_AT_LATEST_S = LEASE_S * 0.8


class Grant:
    """A replica's latest promise. A primary begins only once all older leases have ended."""

    def __init__(self) -> None:
        self._epoch = 0
        self._until = -inf

    def give(self, epoch: int, now: float) -> None:
        self._epoch, self._until = epoch, now + LEASE_S

    def release(self, epoch: int) -> None:
        if epoch >= self._epoch:
            self._until = -inf

    def has_ended(self, now: float) -> bool:
        return now >= self._until
