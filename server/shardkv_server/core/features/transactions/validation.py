"""Whether what a transaction read in one partition is still so, at the end of the log.

A change that the reader did not see has a version above the stamp that it noted, and has left a
row or a marker with that version, and a record in the history. All of this raises `Damaged`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice, repeat

from shardkv_proto.encoding.rows import version_of
from shardkv_proto.limits import INT_MAX
from shardkv_proto.transactions import Noted
from shardkv_server.core.features.transactions.entry import SharedEntry
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.locks import Lock
from shardkv_server.core.storage.sections import (
    MARKERS,
    ROWS,
    position_in_history,
    version_in_history,
)
from shardkv_server.core.storage.store import Damaged, Span

PAGE_ITEMS = 250
PAGES_MAX = 80  # Of each walk. A partition that is both larger and busier than that conflicts.


def has_changed(entry: SharedEntry, reads: Sequence[Noted]) -> bool:
    leader, intervals = entry.leader, []
    floor = leader.copy.record.version_floor  # An unsafe recovery may have lost anything below it.
    for read in reads:
        if read.stamp < floor:
            return True
        if read.end:
            intervals.append(read)
        elif leader.has_changed:
            if leader.has_changed(read.start, read.stamp):
                return True
        elif key_is_pending(entry, read.start) or key_has_changed(leader, read):
            return True
    return bool(intervals) and (
        interval_is_pending(entry, intervals) or interval_has_changed(leader, intervals)
    )


def key_is_pending(entry: SharedEntry, position: bytes) -> bool:
    return position in entry.proposal.written or position in entry.leader.log.positions


def key_has_changed(leader: Leader, read: Noted) -> bool:
    if stored := leader.state.row(read.start):
        return version_of(stored) > read.stamp
    marker = leader.copy.get(MARKERS.of(leader.state.layout) + read.start)
    return int.from_bytes(marker or b"") > read.stamp or may_be_trimmed(leader, read.stamp)


def may_be_trimmed(leader: Leader, stamp: int) -> bool:
    """Whether a row could have come and gone since, and left no trace."""
    return leader.state.history.progress.horizon > stamp


def interval_is_pending(entry: SharedEntry, intervals: Sequence[Noted]) -> bool:
    pending = sorted([*entry.proposal.written, *entry.leader.log.positions])
    return any(bisect_left(pending, i.start) < bisect_left(pending, i.end) for i in intervals)


def interval_has_changed(leader: Leader, intervals: Sequence[Noted]) -> bool:
    """Either the rows or the recent history can tell, so it reads both until one has."""
    history, stamp = leader.state.history, min(each.stamp for each in intervals)
    if may_be_trimmed(leader, stamp):
        return True
    if history.progress.newest <= stamp:
        return False
    walks = zip(_walk_rows(leader, intervals), _walk_history(leader, intervals), strict=False)
    for by_rows, by_history in islice(walks, PAGES_MAX):
        if by_rows is not None or by_history is not None:
            return bool(by_rows or by_history)
    return True


def _walk_rows(leader: Leader, intervals: Sequence[Noted]) -> Iterator[bool | None]:
    """Yields None after each page's worth, and then the answer."""
    copy, record, cost = leader.copy, leader.copy.record, 0
    for read in intervals:
        for section, version_in in (ROWS, version_of), (MARKERS, int.from_bytes):
            low, high = max(read.start, record.start), min(read.end, record.end)
            start, end = section.between(record.layout, low, high)
            while start < end:
                items, start = copy.page(Span(start, end, items_max=PAGE_ITEMS))
                if any(version_in(value) > read.stamp for _, value in items):
                    yield True
                cost += PAGE_ITEMS if start < end else len(items) + 2
                if cost >= PAGE_ITEMS:
                    cost = 0
                    yield None
    yield False


def _walk_history(leader: Leader, intervals: Sequence[Noted]) -> Iterator[bool | None]:
    """Likewise, unless the history is damaged. That costs the copy no more than a recount."""
    history, cover = leader.state.history, _Cover(intervals)
    start = history.key(min(each.stamp for each in intervals) + 1)
    end = history.key(history.progress.newest + 1)
    with suppress(Damaged):
        while not history.is_suspect:
            items, start = history.page(Span(start, end, items_max=PAGE_ITEMS))
            keys = history.own([key for key, _ in items])
            if any(cover.stamp_at(position_in_history(k)) < version_in_history(k) for k in keys):
                yield True
            yield None if start < end else False
    yield from repeat(None)


class _Cover:
    """Intervals, which may overlap, for looking positions up in."""

    def __init__(self, intervals: Sequence[Noted]) -> None:
        self._intervals = sorted(intervals, key=lambda each: each.start)
        self._starts = [each.start for each in self._intervals]
        self._reaches = list(accumulate((each.end for each in self._intervals), max))

    def __contains__(self, position: bytes) -> bool:
        count = bisect_right(self._starts, position)
        return count > 0 and position < self._reaches[count - 1]

    def stamp_at(self, position: bytes) -> int:
        """The earliest at which the position was read, or else the highest there is."""
        count, stamp = bisect_right(self._starts, position), INT_MAX
        while count and position < self._reaches[count - 1]:
            count -= 1
            if position < (interval := self._intervals[count]).end:
                stamp = min(stamp, interval.stamp)
        return stamp


def locks_on(leader: Leader, reads: Sequence[Noted], attempt: int) -> list[Lock]:
    """Those of other attempts that would change what was read."""
    held = leader.locks.held
    found = [held[read.start] for read in reads if not read.end and read.start in held]
    if intervals := [read for read in reads if read.end]:
        cover = _Cover(intervals)
        found += [lock for position, lock in held.items() if position in cover]
    return [lock for lock in found if lock.changes and lock.attempt != attempt]
