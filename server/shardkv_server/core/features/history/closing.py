"""Closing a partition through a version: after that, nothing commits at or below it.

Four things could still commit there, and each has its rule.

- A write that this primary has yet to see. The node's stamps are moved past the version.
- An entry that is in its log already. The read waits for it.
- A transaction that holds a lock from that version or before. A read of the row waits for it, and
  so does the feed.
- A write under a later primary, a child or a new layout. All of those start above the committed
  *ceiling*, so the read waits for one that is high enough.

None of that rests on a lease. A primary that has been replaced just gets no higher ceiling.
"""

from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.stamps import RESERVE_US

# A waiting reader has ceilings renewed ahead of need, so that it hears of a change at once. That
# costs an entry in each partition, so with many of them, each reserves more and renews less often.
_RESERVE_US_FOR_EACH = 10_000
RESERVE_US_MAX = 5_000_000
_RENEW_US = 400_000  # Before a ceiling is reached.


def closed_through(leader: Leader, now: int) -> int:
    """But for its locks. `now` is from `Stamps.now`."""
    if retired := leader.table.retired:
        return retired.ceiling
    progress = leader.copy.progress
    return min(max(progress.ceiling, progress.version), leader.log.changes_above, now)


def close(leader: Leader, version: int) -> bool:
    """Whether it is closed through a version. If not, it will be once its log has committed."""
    stamps, primary = leader.stamps, leader.primary
    stamps.observe(version)
    if closed_through(leader, stamps.highest) >= version:
        return True
    if max(primary.ceiling, primary.version) < version:
        _raise_ceiling(leader, RESERVE_US)
    return False


def keep_ceilings_ahead(leaders: list[Leader]) -> None:
    reserve_us = min(max(RESERVE_US, _RESERVE_US_FOR_EACH * len(leaders)), RESERVE_US_MAX)
    needed = leaders[0].stamps.ceiling(_RENEW_US)
    for leader in leaders:
        if leader.primary.ceiling < needed:
            _raise_ceiling(leader, reserve_us)


def _raise_ceiling(leader: Leader, reserve_us: int) -> None:
    if not leader.refusal(Work.BARRIER):
        proposal = leader.begin()
        proposal.reserve_us = reserve_us
        leader.propose(proposal)
