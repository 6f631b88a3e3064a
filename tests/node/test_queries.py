"""What a node says of itself: to a question that overtakes the map, and of a disk that hangs."""

import asyncio
import threading

import pytest

from shardkv_net.credentials import PLAIN
from shardkv_proto.reports.queries import FindOrphans, Inspect
from shardkv_server import queries as queries
from shardkv_server.core.storage.sections import ROWS
from shardkv_server.disk import datafile
from shardkv_server.disk.directory import open_directory
from shardkv_server.driver import STALL_S, Driver


@pytest.fixture
async def driver(tmp_path):
    with open_directory(tmp_path, "node1") as directory:
        driver = Driver(directory, PLAIN)
        driver.feed.set_live(True)
        yield driver


async def test_a_report_waits_for_the_askers_map(driver, monkeypatch):
    monkeypatch.setattr(queries, "CATCH_UP_S_MAX", 60)
    asking = asyncio.create_task(queries.answer_query(driver, Inspect(revision=2)))
    for revision in (1, 2):
        await asyncio.sleep(0)
        driver.feed.publish(revision, {})
    assert (await asking).revision == 2


@pytest.mark.parametrize(("live", "patience_s"), [(True, 0.01), (False, 3600)])
async def test_a_node_that_gets_no_map_still_reports(driver, monkeypatch, live, patience_s):
    monkeypatch.setattr(queries, "CATCH_UP_S_MAX", patience_s)
    driver.feed.set_live(live)
    assert (await queries.answer_query(driver, Inspect(revision=2))).revision == 0


async def test_a_row_of_no_copy_is_an_orphan(driver):
    assert await queries.answer_query(driver, FindOrphans()) is False
    driver.node.store.put(ROWS.of(7) + b"position", b"row")
    assert await queries.answer_query(driver, FindOrphans()) is True


@pytest.mark.parametrize("file", ["log", "data"])
async def test_a_write_that_hangs_is_a_fault_until_it_ends(driver, monkeypatch, file):
    may_end = threading.Event()
    monkeypatch.setitem(STALL_S, file, 0.01)
    if file == "log":
        monkeypatch.setattr(driver.directory.log, "write", lambda _: may_end.wait())
        monkeypatch.setattr(
            type(driver.node), "sync_is_due", property(lambda _: not may_end.is_set())
        )
    else:
        monkeypatch.setattr(datafile, "_commit", lambda _: may_end.wait())
        driver.step(driver.node.store.hurry)
    running = asyncio.create_task(driver.run())
    try:
        async with asyncio.timeout(30):
            while f"its {file} file has not finished" not in driver.fault:
                await asyncio.sleep(0.01)
            may_end.set()
            while driver.fault:
                await asyncio.sleep(0.01)
    finally:
        may_end.set()
        running.cancel()
        await asyncio.wait([running])
