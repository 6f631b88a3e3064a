"""Deleting the rows of intervals that the node has given up, a page at a time.

A sweep is stored with the change that caused it, so it survives a crash. No copy may begin in an
interval until its sweep is over.
"""

from collections.abc import Callable, Iterable

from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.store import PAGE_ITEMS, Span, Store

STEP_COST_MAX = 3 * PAGE_ITEMS


def gaps(
    start: bytes, end: bytes, covered: Iterable[tuple[bytes, bytes]]
) -> list[tuple[bytes, bytes]]:
    """The parts of [start, end) that none of the intervals covers."""
    found = []
    for low, high in sorted(covered):
        if start < min(low, end):
            found.append((start, min(low, end)))
        start = max(start, high)
    return [*found, (start, end)] if start < end else found


class Sweeps:
    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.items(*keyspace.section(keyspace.SWEEPS))
        self.pending = {key[len(keyspace.SWEEPS) :]: end for key, end in stored}

    def add(self, start: bytes, end: bytes) -> None:
        end = max(end, self.pending.get(start, end))
        self.pending[start] = end
        self._store.put(keyspace.SWEEPS + start, end)

    def add_rows(self, start: bytes, end: bytes) -> None:
        self.add(start, end)
        self.add(*keyspace.notes_beside(start, end))

    def overlap(self, start: bytes, end: bytes) -> bool:
        return any(low < end and start < high for low, high in self.pending.items())

    def step(self, delete: Callable[[bytes], int]) -> int:
        """Delete a page of one interval. Returns its cost in rows, with what `delete` adds."""
        start = next(iter(self.pending))
        end = self.pending.pop(start)
        self._store.put(keyspace.SWEEPS + start, None)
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
