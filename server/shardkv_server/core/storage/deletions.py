"""Deleting the ranges of keys that the node has given up, a page at a time.

A deletion is stored with the change that caused it, so it survives a crash. No copy may begin in a
range until it is over.
"""

from collections.abc import Callable, Iterable

from shardkv_server.core.storage import sections
from shardkv_server.core.storage.sections import KeyRange
from shardkv_server.core.storage.store import PAGE_ITEMS, Span, Store

STEP_COST_MAX = 3 * PAGE_ITEMS


def gaps(start: bytes, end: bytes, covered: Iterable[KeyRange]) -> list[KeyRange]:
    """The parts of [start, end) that none of the ranges covers."""
    found = []
    for low, high in sorted(covered):
        if start < min(low, end):
            found.append((start, min(low, end)))
        start = max(start, high)
    return [*found, (start, end)] if start < end else found


class RangeDeletions:
    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.items(*sections.DELETIONS.keys)
        self.pending = {key[len(sections.DELETIONS.prefix) :]: end for key, end in stored}

    def add(self, start: bytes, end: bytes) -> None:
        end = max(end, self.pending.get(start, end))
        self.pending[start] = end
        self._store.put(sections.DELETIONS.prefix + start, end)

    def overlap(self, *ranges: KeyRange) -> bool:
        pending = self.pending.items()
        return any(low < end and start < high for start, end in ranges for low, high in pending)

    def step(self, delete: Callable[[bytes], int]) -> int:
        """Delete a page of one range. Returns its cost in rows, with what `delete` adds."""
        start = next(iter(self.pending))
        end = self.pending.pop(start)
        self._store.put(sections.DELETIONS.prefix + start, None)
        span = Span(start, end, bytes_max=4 << 20, checked=False, thorough=True)
        (items, rest), cost = self._store.page(span), 0
        for key, _ in items:
            if cost >= STEP_COST_MAX:
                rest = key
                break
            cost += 1 + delete(key)
        if rest < end:
            self.add(rest, end)
        return cost
