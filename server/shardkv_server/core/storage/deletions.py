"""Deleting the ranges of keys that the node has given up, a page at a time.

A deletion is stored with the change that caused it, so it survives a crash. No copy may begin in a
range until it is over.

An interval's history has no range of its own. It goes first when the interval's markers do, by a
walk over the layout's records that serves all the intervals which are leaving. The walk stops at
the record that was the newest when it began, since other intervals may add more than it can read.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Protocol

from shardkv_server.core.storage import sections
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.sections import HISTORY, MARKERS, PREFIX_BYTES, KeyRange
from shardkv_server.core.storage.store import Item, Span, Store

_COST_FACTOR = 3  # A step stops once it has cost so many times its rows.


class Deleter(Protocol):
    def cares_about(self, start: bytes) -> bool:
        """Whether the keys of the range that begins there must go through `delete`."""

    def delete(self, key: bytes) -> int: ...

    def needs_to_delete(self, page: list[Item]) -> Needs: ...


def gaps(start: bytes, end: bytes, covered: Iterable[KeyRange]) -> list[KeyRange]:
    """The parts of [start, end) that none of the ranges covers."""
    found = []
    for low, high in sorted(covered):
        if start < min(low, end):
            found.append((start, min(low, end)))
        start = max(start, high)
    return [*found, (start, end)] if start < end else found


def _span(start: bytes, end: bytes, items_max: int) -> Span:
    return Span(start, end, items_max=items_max, bytes_max=4 << 20, checked=False, thorough=True)


class RangeDeletions:
    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.items(*sections.DELETIONS.keys)
        self.pending = {key[len(sections.DELETIONS.prefix) :]: end for key, end in stored}
        self._walks: dict[bytes, KeyRange] = {}  # The history left, by the start of some markers.

    def add(self, start: bytes, end: bytes) -> None:
        end = max(end, self.pending.get(start, end))
        self.pending[start] = end
        self._walks.pop(start, None)
        self._store.put(sections.DELETIONS.prefix + start, end)

    def overlap(self, *ranges: KeyRange) -> bool:
        pending = self.pending.items()
        return any(low < end and start < high for start, end in ranges for low, high in pending)

    def needs(self, deleter: Deleter, items_max: int) -> Needs:
        """For the next step."""
        start, end = next(iter(self.pending.items()))
        yield (span := self._history_left(start, items_max) or _span(start, end, items_max))
        if deleter.cares_about(start):
            yield from deleter.needs_to_delete(self._store.page(span).items)

    def _history_left(self, start: bytes, items_max: int) -> Span | None:
        """The history that must go before the range that begins there."""
        if not start.startswith(MARKERS.prefix):
            return None
        cursor, last = self._walk_of(start)
        return _span(cursor, last, items_max) if cursor < last else None

    def _walk_of(self, start: bytes) -> KeyRange:
        if start in self._walks:
            return self._walks[start]
        first, last = sections.under(HISTORY.of(sections.id_in(start)))
        newest, _ = self._store.keys(Span(first, last, reverse=True, items_max=1))
        return first, newest[0] + b"\0" if newest else first

    def step(self, deleter: Deleter, items_max: int) -> int:
        """Delete a page of one range. Returns its cost in rows, with what `deleter` adds."""
        start = next(iter(self.pending))
        end = self.pending.pop(start)
        if history_left := self._history_left(start, items_max):
            self.pending[start] = end
            return self._delete_history(start[:PREFIX_BYTES], history_left)
        walk = self._walks.pop(start, None)
        self._store.put(sections.DELETIONS.prefix + start, None)
        (items, rest), cost = self._store.page(_span(start, end, items_max)), 0
        if deleter.cares_about(start):
            for key, _ in items:
                if cost >= _COST_FACTOR * items_max:
                    rest = key
                    break
                cost += 1 + deleter.delete(key)
        else:
            self._store.delete_run([key for key, _ in items])
            cost = len(items)
        if rest < end:
            is_alone = rest not in self.pending
            self.add(rest, end)
            if walk and is_alone:
                self._walks[rest] = walk
        return cost

    def _delete_history(self, markers: bytes, span: Span) -> int:
        leaving = [each for each in self.pending.items() if each[0].startswith(markers)]
        staying = [edge for gap in gaps(*sections.under(markers), leaving) for edge in gap]
        self._walks |= {start: self._walk_of(start) for start, _ in leaving}
        items, rest = self._store.page(span)
        self._store.delete_run(
            [
                key
                for key, _ in items
                if bisect_right(staying, markers + sections.position_in_history(key)) % 2 == 0
            ]
        )
        for start, _ in leaving:
            cursor, last = self._walks[start]
            if span.start <= cursor < rest:
                self._walks[start] = rest, last
        return len(items)
