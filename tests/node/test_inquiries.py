"""A router's question that reaches a node before the map does."""

import asyncio

import pytest

from shardkv.internal.credentials import PLAIN
from shardkv_proto.inquiries import Inspect
from shardkv_server import inquiries
from shardkv_server.disk.directory import open_directory
from shardkv_server.driver import Driver


@pytest.fixture
async def driver(tmp_path):
    with open_directory(tmp_path, "node1") as directory:
        driver = Driver(directory, PLAIN)
        driver.feed.set_live(True)
        yield driver


async def test_a_report_waits_for_the_askers_map(driver, monkeypatch):
    monkeypatch.setattr(inquiries, "CATCH_UP_S_MAX", 60)
    asking = asyncio.create_task(inquiries.answer_inquiry(driver, Inspect(revision=2)))
    for revision in (1, 2):
        await asyncio.sleep(0)
        driver.feed.publish(revision, {})
    assert (await asking).revision == 2


@pytest.mark.parametrize(("live", "patience_s"), [(True, 0.01), (False, 3600)])
async def test_a_node_that_gets_no_map_still_reports(driver, monkeypatch, live, patience_s):
    monkeypatch.setattr(inquiries, "CATCH_UP_S_MAX", patience_s)
    driver.feed.set_live(live)
    assert (await inquiries.answer_inquiry(driver, Inspect(revision=2))).revision == 0
