"""Bringing the pages that the core needs into the page cache, without making the loop wait.

The loop walks the tree with reads that fail rather than wait. It has the kernel fetch the pages
that were missing, many at once, and a thread waits for them. No LMDB transaction is involved, so
nothing is pinned, and the file may be written or reopened meanwhile.

A node whose data is all in memory pays for none of this but a look at one random leaf now and then.
"""

import asyncio
import logging
import os
import random
import resource
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from math import ceil, inf
from pathlib import Path
from time import perf_counter, thread_time
from typing import TypeAlias, TypeVar

from shardkv_proto.limits import ROW_BYTES_MAX
from shardkv_server.core.storage.prefetch import Needs, Prefetcher, Purpose
from shardkv_server.core.storage.store import Span
from shardkv_server.disk.tree import META_PAGES, Extent, TreePage, hint, root_of

WATCH_S = 0.1
COLD_FOR_S = 5.0  # Since a page was last missing.
READS_MAX = 32  # Under way at once, unless more callers wait. The log's syncs queue behind them.
LARGE_VALUES_BYTES_MAX = 16 << 20  # For one list of keys. No step reads more.
LEAVES_MAX = 2_000  # For one span.
# Only one key in so many is looked at, unless that is cold. The core may wait for about as many.
STRIDE, CALM_STRIDE = 8, 32
# A calm node lets a step wait for the disk itself, unless its keys could take this long.
CALM_WAIT_S = 0.05
CALM_KEYS_MIN, CALM_KEYS_MAX = 64, 300
# The node is calm unless waiting for callers' pages would have taken this share of its time lately.
# Below that, prefetching costs more than the waits that it spares.
WAITING_SHARE_MAX = 0.3
CALM_AFTER_S = 1.0
_FIRST_PAGE = 0, 1

log = logging.getLogger(__name__)

T = TypeVar("T")
Waits: TypeAlias = Generator[Extent | None, None, T]  # None gives the loop a turn.


class PagePrefetcher(Prefetcher):
    def __init__(self, path: Path, page_bytes: int, step: Callable[[Callable[[], None]], None]):
        self._path, self._page_bytes, self._step = path, page_bytes, step
        self._loop = asyncio.get_running_loop()
        self._jobs: dict[asyncio.Task[None], Purpose] = {}
        self._cold_at = self._busy_at = -inf
        self._misses = 0  # Callers' steps that were put off since the last look.
        self._read_s = 0.001  # A moving average.
        self._is_watching = False

    async def run(self) -> None:
        """Until cancelled. Where reads cannot be told not to wait, the core waits for the disk."""
        with (
            self._path.open("rb", buffering=0) as file,
            ThreadPoolExecutor(1, "prefetch") as thread,
        ):
            self._file, self._thread = file.fileno(), thread
            try:
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)
                self._cached(_FIRST_PAGE)
            except (AttributeError, OSError):
                return
            try:
                self._is_watching = True
                await self._watch()
            finally:
                self.is_needed = self._is_watching = False
                for job in self._jobs:
                    job.cancel()

    def reopen(self) -> None:
        """Another file has taken the name. Walks that are under way go astray, and so end."""
        if self._is_watching:
            with self._path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                os.dup2(file.fileno(), self._file, inheritable=False)

    async def _watch(self) -> None:
        faults = 0
        while True:
            now, misses, self._misses = self._loop.time(), self._misses + faults, 0
            with suppress(Exception):  # The page may have been reused.
                if self._probe() or misses:
                    self._cold_at = now
            if misses * self._read_s > WAITING_SHARE_MAX * WATCH_S:
                self._busy_at = now
            self.is_needed = now - self._cold_at < COLD_FOR_S
            calm_keys = min(max(int(CALM_WAIT_S / self._read_s), CALM_KEYS_MIN), CALM_KEYS_MAX)
            self.keys_min = calm_keys if now - self._busy_at > CALM_AFTER_S else 1
            faults = await self._rest()

    def _probe(self) -> bool:
        """Whether a random leaf was cold. Its read is timed here, since a thread's wait for the GIL
        would make any disk seem slow. Behind other reads it would hold up the loop for long.
        """
        began = perf_counter()
        if (extent := _first_wait(self._any_leaf())) and not self._jobs:
            self._wait_for((extent[0], 1))
            self._read_s += (perf_counter() - began - self._read_s) / 4
        return bool(extent)

    async def _rest(self) -> int:
        """Returns the loop's major faults. A disk that rations its reads shows only under those."""
        began, cpu_before, before = perf_counter(), thread_time(), _usage().ru_majflt
        await asyncio.sleep(WATCH_S)
        faults = _usage().ru_majflt - before
        stalled_s = perf_counter() - began - WATCH_S - (thread_time() - cpu_before)
        if faults and stalled_s > CALM_WAIT_S:
            self._read_s = max(self._read_s, stalled_s / faults)
        return faults

    def start(self, needs: Needs, then: Callable[[], None], purpose: Purpose) -> bool:
        if not (first := _first_wait(waits := self._meet(needs))):
            return False
        self._cold_at = self._loop.time()
        self._misses += purpose is not Purpose.BACKGROUND
        earlier = [job for job, its in self._jobs.items() if its is Purpose.APPLY]
        earlier = earlier if purpose is Purpose.WRITE else []
        job = self._loop.create_task(self._finish(chain([first], waits), earlier))
        self._jobs[job] = purpose
        job.add_done_callback(partial(self._on_done, then))
        return True

    async def _finish(
        self, waits: Iterator[Extent | None], earlier: list[asyncio.Task[None]]
    ) -> None:
        if earlier:
            await asyncio.wait(earlier)
        for extent in waits:
            if extent is None:
                await asyncio.sleep(0)
                continue
            with suppress(OSError, OverflowError):
                if not self._cached(extent):
                    self._cold_at = self._loop.time()
                    await self._loop.run_in_executor(self._thread, self._wait_for, extent)

    def _on_done(self, then: Callable[[], None], job: asyncio.Task[None]) -> None:
        del self._jobs[job]
        if not job.cancelled():
            self._step(then)

    # Walking the tree.

    def _meet(self, needs: Needs) -> Waits[None]:
        try:
            for need in needs:
                if isinstance(need, Span):
                    yield from self._span(need)
                else:
                    yield from self._if_cold(self._keys, need, len(need))
        except Exception:  # Bad input or damage. The step itself will find that out.
            log.debug("a prefetch ended early", exc_info=True)

    def _if_cold(
        self, walk: Callable[[Sequence[T]], Waits[None]], items: Sequence[T], count: int
    ) -> Waits[None]:
        """Looking costs more than a warm read, so it first tries a sample of the first `count`."""
        stride = CALM_STRIDE if self.keys_min > 1 else min(1 + count // STRIDE, STRIDE)
        if stride == 1:
            yield from walk(items)
        elif first := _first_wait(walk(items[random.randrange(stride) : count : stride])):
            yield first
            yield from walk(items)

    def _keys(self, keys: Sequence[bytes]) -> Waits[None]:
        room, left = LARGE_VALUES_BYTES_MAX // self._page_bytes, iter(keys)
        while room > 0 and (some := list(islice(left, self._window))):
            root, depth = yield from self._root()  # Each time, since checkpoints reuse old ones.
            if not depth:
                return
            pages = yield from self._pages([root] * len(some))
            for _ in range(depth - 1):
                pages = yield from self._pages(list(map(TreePage.child, pages, some)))
            large = [
                extent
                for leaf, key in zip(pages, some, strict=True)
                for extent in leaf.large_values(leaf.records(Span(key, key + b"\0")))
            ]
            room -= sum([pages for _, pages in large])
            yield from self._values(large)
            yield None

    def _span(self, span: Span) -> Waits[None]:
        """How many leaves it takes is guessed from the first."""
        for first in (yield from self._pages((yield from self._leaves(span, 1)))):
            size_bytes, count = sum(map(first.value_bytes, first.nodes)), len(first.nodes)
            wanted = min(span.items_max, ceil(span.bytes_max * count / max(size_bytes, 1)))
            more = min(max(ceil((wanted - len(first.records(span))) / count), 0), LEAVES_MAX)
            leaves = yield from self._leaves(span, 1 + 2 * more)
            walk = partial(self._records, span)
            if any(first.large_values(first.nodes)):
                yield from walk(leaves)
            else:
                yield from self._if_cold(walk, leaves, 1 + more)

    def _leaves(self, span: Span, count: int) -> Waits[list[int]]:
        root, depth = yield from self._root()
        level = [root] if depth and span.start < span.end else []
        for _ in range(depth - 1):
            parents, level = level, []
            for parent in parents:
                if len(level) < count:
                    (page,) = yield from self._pages([parent])
                    level += islice(page.children(span), count - len(level))
        return level

    def _records(self, span: Span, leaves: Sequence[int]) -> Waits[None]:
        items, room, left = span.items_max, span.bytes_max, iter(leaves)
        while items > 0 and room > 0 and (some := list(islice(left, self._window))):
            large: list[Extent] = []
            for leaf in (yield from self._pages(some)):
                for node in leaf.records(span):
                    if items > 0 and room > 0:
                        items, room = items - 1, room - leaf.value_bytes(node)
                        large += leaf.large_values([node])
            yield from self._values(large)
            yield None

    def _any_leaf(self) -> Waits[None]:
        page, depth = yield from self._root()
        for _ in range(depth - 1):
            (branch,) = yield from self._pages([page])
            page = branch.child_at(random.choice(branch.nodes))
        for leaf in (yield from self._pages([page] if depth else [])):
            yield from self._values(leaf.large_values([random.choice(leaf.nodes)]))

    # Reading pages.

    @property
    def _window(self) -> int:
        return max(READS_MAX // max(len(self._jobs), 1), 1)

    def _root(self) -> Waits[tuple[int, int]]:
        return root_of((yield from self._read(META_PAGES)).values())

    def _pages(self, numbers: Sequence[int]) -> Waits[list[TreePage]]:
        found = {
            number: TreePage(data) for number, data in (yield from self._read(numbers)).items()
        }
        return [found[number] for number in numbers]

    def _read(self, numbers: Sequence[int]) -> Waits[dict[int, bytes]]:
        found = {number: self._cached((number, 1)) for number in set(numbers)}
        yield from self._fetch([(number, 1) for number, data in found.items() if not data])
        return {number: data or self._wait_for((number, 1)) for number, data in found.items()}

    def _values(self, extents: Iterable[Extent]) -> Waits[None]:
        most = ROW_BYTES_MAX * 4 // self._page_bytes  # A reused page may say anything.
        left = ((page, min(pages, most)) for page, pages in extents)
        while some := list(islice(left, self._window)):
            yield from self._fetch([extent for extent in some if not self._cached(extent)])

    def _fetch(self, missing: list[Extent]) -> Waits[None]:
        hint(self._file, self._page_bytes, missing)
        yield from sorted(missing, reverse=True)  # Once the last is in, most are.

    def _cached(self, extent: Extent) -> bytes:
        """Empty unless all of it is in memory."""
        buffer = bytearray(extent[1] * self._page_bytes)
        try:
            size = os.preadv(self._file, [buffer], extent[0] * self._page_bytes, os.RWF_NOWAIT)
        except BlockingIOError:
            return b""
        return bytes(buffer) if size == len(buffer) else b""

    def _wait_for(self, extent: Extent) -> bytes:
        return os.pread(self._file, extent[1] * self._page_bytes, extent[0] * self._page_bytes)


def _first_wait(waits: Iterator[Extent | None]) -> Extent | None:
    """None if all was in memory. A quick disk may answer even a read that would not wait for it."""
    blocks = _usage().ru_inblock
    for extent in chain(waits, [None]):
        if extent or _usage().ru_inblock != blocks:
            return extent or _FIRST_PAGE
    return None


def _usage() -> resource.struct_rusage:
    return resource.getrusage(resource.RUSAGE_THREAD)
