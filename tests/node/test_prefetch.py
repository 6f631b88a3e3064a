"""On a real file, whose pages are dropped from the cache."""

import asyncio
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest

from shardkv_server.core.storage.prefetch import Purpose
from shardkv_server.core.storage.store import Span
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import open_environment
from shardkv_server.disk.prefetch import READS_MAX, PagePrefetcher


def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt


@pytest.fixture(params=[(10_000, 500), (400, 9_000)], ids=["small values", "large values"])
def cold(request, tmp_path):
    (count, value_bytes), random = request.param, Random(0)
    items = [(random.randbytes(60), random.randbytes(value_bytes)) for _ in range(count)]
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        asyncio.run(disk.commit(items))
    with open_environment(tmp_path) as environment, closing(DataFile(environment)) as disk:
        with disk.path.open("rb") as file:  # Only now, since opening it sets off readahead.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = faults()
        disk.get(items.pop()[0])
        if faults() == before:
            pytest.skip("the temporary folder is kept in memory")
        yield disk, items


def prefetch(disk, *jobs):
    """Returns the places of the jobs that had to wait, in the order in which they ended."""

    async def run():
        prefetcher = PagePrefetcher(disk.path, disk.page_bytes, lambda then: then())
        running, ended = asyncio.create_task(prefetcher.run()), asyncio.Queue()
        await asyncio.sleep(0)
        waiting = sum(
            prefetcher.start(needs, lambda place=place: ended.put_nowait(place), purpose)
            for place, (needs, purpose) in enumerate(jobs)
        )
        order = [await ended.get() for _ in range(waiting)]
        running.cancel()
        return order

    return asyncio.run(run())


def test_prefetched_keys_are_read_without_the_disk(cold):
    disk, items = cold
    keys = [key for key, _ in items[:300]]
    assert prefetch(disk, ([keys], Purpose.READ)) == [0]
    assert prefetch(disk, ([keys], Purpose.READ)) == []
    before = faults()
    assert [disk.get(key) for key in keys] == [value for _, value in items[:300]]
    assert faults() == before
    assert prefetch(disk, ([[key for key, _ in items]], Purpose.READ)) == [0], "it left the rest"


@pytest.mark.parametrize("reverse", [False, True])
def test_a_prefetched_span_is_read_with_little_of_the_disk(cold, reverse):
    disk, _ = cold
    span = Span(b"\x08", b"\xf8", reverse, 1_000, 2 << 20)
    assert prefetch(disk, ([span], Purpose.READ)) == [0]
    before, pages = faults(), sum(len(value) for _, value in disk.page(span).items) / 4096
    assert faults() - before < pages / 10


def test_a_prefetch_follows_the_tree_through_checkpoints(cold):
    disk, items = cold
    keys, random = [key for key, _ in items[:300]], Random(0)

    async def run():
        prefetcher = PagePrefetcher(disk.path, disk.page_bytes, lambda then: then())
        running, ended = asyncio.create_task(prefetcher.run()), asyncio.Event()
        await asyncio.sleep(0)
        assert prefetcher.start([keys], ended.set, Purpose.READ)
        while not ended.is_set():
            await asyncio.sleep(0)
            for _ in range(3):  # The loop stands still meanwhile, and so does the prefetch.
                rows = [(b"hot" + random.randbytes(8), bytes(500)) for _ in range(100)]
                checkpoints.submit(asyncio.run, disk.commit(rows)).result()
        running.cancel()

    with ThreadPoolExecutor(1) as checkpoints:
        asyncio.run(run())
    before = faults()
    assert all(map(disk.get, keys))
    assert faults() - before <= READS_MAX


def test_a_write_waits_for_the_applies_before_it(cold):
    disk, items = cold
    many, few = [key for key, _ in items[:300]], [key for key, _ in items[300:364]]
    assert prefetch(disk, ([many], Purpose.APPLY), ([few], Purpose.WRITE)) == [0, 1]


def test_a_node_notices_that_its_data_is_cold_before_any_step_reads_it(cold):
    disk, _ = cold

    async def run():
        prefetcher = PagePrefetcher(disk.path, disk.page_bytes, lambda then: then())
        running = asyncio.create_task(prefetcher.run())
        async with asyncio.timeout(30):
            while not prefetcher.is_needed:
                await asyncio.sleep(0)
        running.cancel()
        return prefetcher.keys_min

    assert asyncio.run(run()) > 1, "small steps need not ask yet"


def test_needs_that_fail_leave_it_to_the_step(cold):
    disk, items = cold

    def needs():
        yield [key for key, _ in items]
        raise ValueError("a malformed request")

    assert prefetch(disk, (needs(), Purpose.READ)) == [0]
