"""Having the kernel fetch the pages that a walk of the data file will need next.

Keys that follow each other may lie anywhere in the file, so the kernel's own readahead is off. A
walk over cold data would then stop the loop for each page in turn. LMDB does not say where a key
is, so this reads its branch pages. It only gives hints: whatever it gets wrong costs only time.
"""

import os
import resource
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from shardkv_server.core.storage.store import Span

AHEAD_FACTOR = 3  # Times as many leaves as the walk has just been over.
LEAVES_MAX = 2_000
LARGE_VALUES_BYTES_MAX = 2 << 20
COLD_FOR_STEPS = 16  # Of any walk, since the process last read from a disk.
_HINT_BYTES_MAX = 128 << 10  # Linux may cut a longer one short.

# LMDB's layout, in format 0.9 with 64-bit page numbers.
_META = struct.Struct("=94xH32xQ8xQ")  # The depth, the root, and the transaction.
_PAGE = struct.Struct("=12xH2x")  # Where the offsets of its nodes end.
_NODE = struct.Struct("=IHH")  # A size or a child, flags or the rest of it, and the key's size.
_LARGE_VALUE = 1
_DEPTH_MAX = 32


Extent: TypeAlias = tuple[int, int]  # A page, and the number of pages from there on.


class Readahead:
    def __init__(self, file: Path, page_bytes: int) -> None:
        self._file, self._page_bytes = os.open(file, os.O_RDONLY), page_bytes
        self._reads, self._cold_steps = _reads_so_far(), 0

    def follow(self, span: Span, rest: bytes) -> None:
        """A walk has read a span as far as `rest`. While all is in memory this does nothing."""
        if (reads := _reads_so_far()) != self._reads:
            self._reads, self._cold_steps = reads, COLD_FOR_STEPS
        if not self._cold_steps or not hasattr(os, "posix_fadvise"):
            return
        self._cold_steps -= 1
        file, size = self._file, self._page_bytes
        with suppress(OSError, OverflowError, struct.error):  # Reading it will show what is wrong.
            for page, pages in _joined(self.next_extents(span, rest)):
                for at in range(page * size, end := (page + pages) * size, _HINT_BYTES_MAX):
                    length = min(end - at, _HINT_BYTES_MAX)
                    os.posix_fadvise(file, at, length, os.POSIX_FADV_WILLNEED)

    def next_extents(self, span: Span, rest: bytes) -> list[Extent]:
        metas = (_META.unpack_from(self._read(page)) for page in (0, 1))
        depth, root, _ = max(metas, key=lambda meta: meta[2])
        if not 0 < depth <= _DEPTH_MAX:
            return []
        low, high = (rest, span.end) if span.reverse else (span.start, rest)
        passed = sum(1 for _ in islice(self._leaves(root, depth, Span(low, high)), LEAVES_MAX))
        unread = span._replace(end=rest) if span.reverse else span._replace(start=rest)
        count = min(AHEAD_FACTOR * passed, LEAVES_MAX)
        leaves = list(islice(self._leaves(root, depth, unread), count))
        extents, room = [(leaf, 1) for leaf in leaves], LARGE_VALUES_BYTES_MAX // self._page_bytes
        for leaf in leaves[:2]:  # Looking into more would mean waiting for them.
            for page, pages in self._large_values(leaf, unread):
                if room > 0:
                    extents.append((page, min(pages, room)))
                    room -= pages
        return extents

    def _leaves(self, page: int, depth: int, span: Span) -> Iterator[int]:
        if depth == 1:
            yield page
            return
        offsets = _offsets(data := self._read(page))
        # A child has the keys from its own up to the next one's. The first has no key.
        first = bisect_right(offsets, span.start, 1, key=partial(_key, data)) - 1
        end = bisect_left(offsets, span.end, first + 1, key=partial(_key, data))
        for at in reversed(offsets[first:end]) if span.reverse else offsets[first:end]:
            low, high, _ = _NODE.unpack_from(data, at)
            if depth == 2:
                yield low | high << 32
            else:
                yield from self._leaves(low | high << 32, depth - 1, span)

    def _large_values(self, leaf: int, span: Span) -> Iterator[Extent]:
        """Those that have pages of their own."""
        offsets = _offsets(data := self._read(leaf))
        for at in reversed(offsets) if span.reverse else offsets:
            size_bytes, flags, key_bytes = _NODE.unpack_from(data, at)
            if flags & _LARGE_VALUE and span.start <= _key(data, at) < span.end:
                (page,) = struct.unpack_from("=Q", data, at + _NODE.size + key_bytes)
                yield page, -(-(_PAGE.size + size_bytes) // self._page_bytes)

    def _read(self, page: int) -> bytes:
        return os.pread(self._file, self._page_bytes, page * self._page_bytes)

    def close(self) -> None:
        os.close(self._file)


def _offsets(data: bytes) -> tuple[int, ...]:
    """Of a page's nodes, in the order of their keys."""
    count = (_PAGE.unpack_from(data)[0] - _PAGE.size) // 2
    return struct.unpack_from(f"={count}H", data, _PAGE.size)


def _key(data: bytes, at: int) -> bytes:
    return data[at + _NODE.size : at + _NODE.size + _NODE.unpack_from(data, at)[2]]


def _joined(extents: list[Extent]) -> Iterator[Extent]:
    """Neighbours as one."""
    start = end = 0
    for page, pages in sorted(extents):
        if page > end:
            yield start, end - start
            start = page
        end = max(end, page + pages)
    yield start, end - start


def _reads_so_far() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
