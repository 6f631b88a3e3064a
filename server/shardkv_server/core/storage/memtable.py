"""Writes in memory. Only a scan or a checkpoint pays for sorting them."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice


class Memtable:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes | None] = {}
        self.size_bytes = 0
        self.in_runs = 0  # Of the keys: those that lie beside each other, and so share pages.
        self.callbacks: list[Callable[[], None]] = []
        self._sorted: list[bytes] = []

    def sorted_keys(self) -> list[bytes]:
        if added := len(self.values) - len(self._sorted):
            self._sorted += islice(reversed(self.values), added)
            self._sorted.sort()
        return self._sorted

    def first_keys(self, start: bytes, end: bytes, reverse: bool, count: int) -> list[bytes]:
        keys = self.sorted_keys()
        low, high = bisect_left(keys, start), bisect_left(keys, end)
        if reverse:
            return keys[max(low, high - count) : high]
        return keys[low : min(high, low + count)]
