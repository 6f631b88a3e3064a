"""A node's driver in this process, on real files that are written, damaged or failing."""

import asyncio
import errno
import os
import random
from contextlib import asynccontextmanager, suppress

import pytest

from shardkv_net.credentials import Credentials
from shardkv_proto.files import lmdbfile
from shardkv_server import compaction
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.space import PACE_S, Space
from shardkv_server.disk import draft
from shardkv_server.disk.directory import open_directory
from shardkv_server.driver import Driver
from tests.node.test_scrubbing import hide_rows

ROWS = {b"r%05d" % n: b"row %05d " % n * 10 for n in range(3_000)}


@asynccontextmanager
async def running(path):
    with open_directory(path, "node1") as directory:
        driver = Driver(directory, Credentials())
        driver.node.scrubber.tick = lambda: None  # It would find the damage first.
        task = asyncio.create_task(driver.run())
        try:
            yield driver
            assert not task.done()
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


async def store(driver, changes):
    for key, value in changes.items():
        driver.node.store.put(key, value)
    stored = asyncio.Event()
    driver.step(driver.node.store.after_checkpoint, stored.set)
    await stored.wait()


async def compact(driver):
    id = driver.compactor.start().id
    while not (state := driver.compactor.find(id)).ended:
        await asyncio.sleep(0.005)
    assert not (driver.directory.path / draft.FOLDER).exists()
    return state


@pytest.fixture
async def driver(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "PAGE_ITEMS", 100)
    monkeypatch.setattr(compaction, "STEP_BYTES", 1)
    async with running(tmp_path) as driver:
        await store(driver, ROWS | {b"rwaste": bytes(10 << 20)})
        await store(driver, {b"rwaste": None})
        yield driver


def rows_on_disk(driver):
    span = compaction.Span(*sections.ROWS.keys, items_max=1 << 30, bytes_max=1 << 30)
    return dict(driver.directory.data.page(span).items)


async def test_writes_on_both_sides_of_the_copy_are_kept(driver):
    expected, dice, checkpoints = dict(ROWS), random.Random(1), 0
    compacting = asyncio.create_task(compact(driver))
    while not compacting.done():
        values = None, b"", dice.randbytes(40), dice.randbytes(5_000)
        changes = {b"r%05d" % dice.randrange(4_000): dice.choice(values) for _ in range(20)}
        expected |= changes
        await store(driver, changes)
        checkpoints += 1
    done = compacting.result()
    assert (done.problem, checkpoints > 5) == ("", True)
    assert done.after_bytes < done.before_bytes / 2
    assert rows_on_disk(driver) == {k: value for k, value in expected.items() if value is not None}


async def test_it_outruns_a_writer_that_appends_more_than_a_step(driver):
    compacting, end = asyncio.create_task(compact(driver)), len(ROWS)
    while not compacting.done():
        await store(driver, {b"r%05d" % n: bytes(100) for n in range(end, end + 500)})
        end += 500
        assert end < 50_000
    assert not compacting.result().problem
    assert len(rows_on_disk(driver)) == end


def misspell(path, text):
    with path.open("r+b") as file:
        file.write(path.read_bytes().replace(text, text.upper()))


@pytest.mark.parametrize("harm", [hide_rows, misspell])
async def test_damage_ends_it_and_is_still_there_to_find(driver, harm):
    file = driver.directory.data.path
    harm(file, b"row 01000")
    inode = file.stat().st_ino
    assert "it has met damage" in (await compact(driver)).problem
    assert file.stat().st_ino == inode


def failing(times, real):
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))] * times

    def call(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    return call


@pytest.mark.parametrize(
    ("owner", "call"), [(draft.Draft, "sync"), (draft.Draft, "follow"), (draft, "rename")]
)
async def test_a_failing_disk_ends_it_and_no_more(driver, monkeypatch, owner, call):
    monkeypatch.setattr(owner, call, failing(1, getattr(owner, call)))
    compacting = asyncio.create_task(compact(driver))
    while not compacting.done():
        await store(driver, {b"r00000": ROWS[b"r00000"]})
    assert "Input/output error" in compacting.result().problem
    assert not driver.fault
    assert not (await compact(driver)).problem
    assert rows_on_disk(driver) == ROWS


@pytest.mark.parametrize("was_written", [False, True])
async def test_a_checkpoint_that_is_tried_again_is_not_lost(driver, monkeypatch, was_written):
    data, fail = driver.directory.data, failing(1, None)

    async def commit_in_doubt(changes):
        del data.commit
        if was_written:
            await data.commit(changes)
        fail()

    monkeypatch.setattr("shardkv_server.driver.DISK_RETRY_S", 0)
    compacting = asyncio.create_task(compact(driver))
    while not (driver.compactor.running and driver.compactor.running.progress):
        await asyncio.sleep(0)
    data.commit = commit_in_doubt
    await store(driver, {b"r00000": b"new"})
    assert "Input/output error" in (await compacting).problem
    assert not (await compact(driver)).problem
    assert rows_on_disk(driver) == ROWS | {b"r00000": b"new"}


async def test_the_maps_grow_where_address_space_is_short(driver, monkeypatch):
    monkeypatch.setattr(lmdbfile, "MAP_BYTES", 64 << 10)
    monkeypatch.setattr(lmdbfile, "MAP_STEP_BYTES", 64 << 10)
    assert not (await compact(driver)).problem
    await store(driver, later := {b"rlater": bytes(1 << 20)})
    assert not (await compact(driver)).problem
    assert rows_on_disk(driver) == ROWS | later


async def test_after_the_rename_it_goes_only_forward(driver, monkeypatch):
    monkeypatch.setattr(compaction, "RETRY_S", 0)
    monkeypatch.setattr(compaction, "sync_directory", failing(2, compaction.sync_directory))
    done = await compact(driver)
    assert (done.problem, done.after_bytes < 1e6) == ("", True)
    await store(driver, {b"rlater": b"written since"})
    assert b"written since" in driver.directory.data.path.read_bytes()


def test_a_start_makes_a_rename_durable_that_a_kill_has_left_unsynced(tmp_path, monkeypatch):
    synced = []
    with open_directory(tmp_path, "node1"):
        monkeypatch.setattr("shardkv_server.disk.directory.sync_directory", synced.append)
    with open_directory(tmp_path, "node1"):
        assert tmp_path / "data" in synced


async def test_another_name_for_the_old_file_keeps_it_whole(driver, tmp_path):
    (tmp_path / "saved").hardlink_to(driver.directory.data.path)
    done = await compact(driver)
    assert (tmp_path / "saved").stat().st_size == done.before_bytes > done.after_bytes


def test_pages_that_writes_are_about_to_reuse_are_not_reclaimable():
    space = Space()
    for second in range(60):
        space.note_checkpoint(second, 1_000_000)
    assert space.reclaimable(59.5, 500_000_000) == 0
    assert space.reclaimable(59.5, 5_000_000_000) == 4_400_000_000
    assert space.reclaimable(60 + PACE_S, 500_000_000) == 500_000_000
