"""Having the kernel fetch the pages that a walk of the data file will need next.

Keys that follow each other may lie anywhere in the file, so the kernel's own readahead is off. A
walk over cold data would then stop the loop for each page in turn. LMDB does not say where a key
is, so this reads its branch pages. It only gives hints: whatever it gets wrong costs only time.
"""

import os
import resource
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shardkv_server.core.storage.store import Span
from shardkv_server.disk.tree import META_PAGES, Extent, TreePage, hint, root_of

AHEAD_FACTOR = 3  # Times as many leaves as the walk has just been over.
LEAVES_MAX = 2_000
LARGE_VALUES_BYTES_MAX = 2 << 20
COLD_FOR_STEPS = 16  # Of any walk, since the process last read from a disk.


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
        with suppress(OSError, OverflowError, struct.error):  # Reading it will show what is wrong.
            hint(self._file, self._page_bytes, self.next_extents(span, rest))

    def next_extents(self, span: Span, rest: bytes) -> list[Extent]:
        root, depth = root_of(map(self._read, META_PAGES))
        if not depth:
            return []
        low, high = (rest, span.end) if span.reverse else (span.start, rest)
        passed = sum(1 for _ in islice(self._leaves(root, depth, Span(low, high)), LEAVES_MAX))
        unread = span._replace(end=rest) if span.reverse else span._replace(start=rest)
        count = min(AHEAD_FACTOR * passed, LEAVES_MAX)
        leaves = list(islice(self._leaves(root, depth, unread), count))
        extents, room = [(leaf, 1) for leaf in leaves], LARGE_VALUES_BYTES_MAX // self._page_bytes
        # Looking into more would mean waiting for them.
        for leaf in map(TreePage, map(self._read, leaves[:2])):
            for page, pages in leaf.large_values(leaf.records(unread)):
                if room > 0:
                    extents.append((page, min(pages, room)))
                    room -= pages
        return extents

    def _leaves(self, page: int, depth: int, span: Span) -> Iterator[int]:
        if depth == 1:
            yield page
            return
        for child in TreePage(self._read(page)).children(span):
            yield from self._leaves(child, depth - 1, span)

    def _read(self, page: int) -> bytes:
        return os.pread(self._file, self._page_bytes, page * self._page_bytes)

    def close(self) -> None:
        os.close(self._file)


def _reads_so_far() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
