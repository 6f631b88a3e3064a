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

AHEAD_STEPS = 4  # Each of as many leaves as the walk has just been over.
LEAVES_MAX = 2_000
LARGE_VALUES_BYTES_MAX = 2 << 20
COLD_BYTES = 32 << 10  # Read from the disk between two steps. Less may be a caller's stray page.
COLD_FOR_STEPS = 16  # Of any walk.
WALKS_MAX = 100


class Readahead:
    def __init__(self, file: Path, page_bytes: int) -> None:
        self._file, self._page_bytes = os.open(file, os.O_RDONLY), page_bytes
        self._read_bytes, self._cold_steps = _bytes_read(), 0
        self._steps_ahead: dict[bytes, int] = {}  # By the key at which a walk goes on.

    def follow(self, span: Span, rest: bytes) -> None:
        """A walk has read a span as far as `rest`. While all is in memory this does nothing."""
        before, self._read_bytes = self._read_bytes, _bytes_read()
        if self._read_bytes - before >= COLD_BYTES:
            self._cold_steps = COLD_FOR_STEPS
        if not self._cold_steps or not hasattr(os, "posix_fadvise"):
            return
        self._cold_steps -= 1
        ahead = self._steps_ahead.pop(span.end if span.reverse else span.start, 0) - 1
        if len(self._steps_ahead) >= WALKS_MAX:  # Most have ended.
            self._steps_ahead.clear()
        self._steps_ahead[rest] = ahead if ahead > 1 else self._hint(span, rest)

    def _hint(self, span: Span, rest: bytes) -> int:
        """Returns for how many steps that will do."""
        with suppress(OSError, OverflowError, struct.error):  # Reading it will show what is wrong.
            leaves, large_values = self.next_extents(span, rest)
            hint(self._file, self._page_bytes, leaves + large_values)
            return 1 if large_values else AHEAD_STEPS
        return 0

    def next_extents(self, span: Span, rest: bytes) -> tuple[list[Extent], list[Extent]]:
        """The leaves that follow, and the first of their values that have pages of their own."""
        root, depth = root_of(map(self._read, META_PAGES))
        if not depth:
            return [], []
        low, high = (rest, span.end) if span.reverse else (span.start, rest)
        passed = sum(1 for _ in islice(self._leaves(root, depth, Span(low, high)), LEAVES_MAX))
        unread = span._replace(end=rest) if span.reverse else span._replace(start=rest)
        count = min(AHEAD_STEPS * passed, LEAVES_MAX)
        leaves = list(islice(self._leaves(root, depth, unread), count))
        extents, room = list[Extent](), LARGE_VALUES_BYTES_MAX // self._page_bytes
        # Looking into more would mean waiting for them.
        for leaf in map(TreePage, map(self._read, leaves[:2])):
            for page, pages in leaf.large_values(leaf.records(unread)):
                if room > 0:
                    extents.append((page, min(pages, room)))
                    room -= pages
        return [(leaf, 1) for leaf in leaves], extents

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


def _bytes_read() -> int:
    """Roughly: a system may count only blocks, or only faults."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return max(512 * usage.ru_inblock, resource.getpagesize() * usage.ru_majflt)
