"""Answers to a router's questions."""

import asyncio
import shutil
from contextlib import suppress
from typing import TypeVar, cast

from shardkv_proto.errors import Unavailable
from shardkv_proto.inquiries import (
    CheckCopy,
    CheckNode,
    CompareCopies,
    FindBatches,
    FindSplit,
    Inquiry,
    Inspect,
    NodeReport,
    Recollect,
    SampleTraffic,
    Sift,
    Weigh,
)
from shardkv_proto.records import StorageId
from shardkv_proto.recovery import Remains
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests import inspection as survey
from shardkv_server.core.requests import recovery as salvage
from shardkv_server.core.storage.store import Damaged
from shardkv_server.disk import replacement
from shardkv_server.driver import Driver

T = TypeVar("T")

CATCH_UP_S_MAX = 0.5
COMPARE_S_MAX = 1.0
DAMAGE_SHOWN_S = 3_600.0  # It is soon mended, but the disk that caused it is not.


async def answer_inquiry(driver: Driver, inquiry: Inquiry) -> object:
    try:
        return await _answer(driver, inquiry)
    except Damaged as damage:
        driver.step(_fail, damage)
        raise Unavailable(f"the node's data file is being replaced: {damage}") from damage


async def _answer(driver: Driver, inquiry: Inquiry) -> object:
    if isinstance(inquiry, Inspect):
        await _catch_up(driver, inquiry.revision)
        return _inspect(driver, inquiry.layout)
    if isinstance(inquiry, FindBatches):
        return (inquiry.table, inquiry.hash) in driver.node.context.batched
    if isinstance(inquiry, SampleTraffic):
        context = driver.node.context
        return context.traffic.touches(context.clock.now(), inquiry.layout, inquiry.within_s)
    if isinstance(inquiry, CheckNode):
        return await _between_requests(driver.node.scrubber.check_shared())
    if isinstance(inquiry, Recollect):
        node = driver.node
        return salvage.recollect(node.context, node.replicas, in_touch=driver.feed.live)
    replica = driver.node.replicas.get(inquiry.partition)
    if isinstance(inquiry, Sift) and replica:
        return await _sift(driver, replica, inquiry.drop)
    if isinstance(inquiry, CheckCopy) and replica:
        return await _between_requests(survey.check(driver.node.scrubber, replica.copy))
    if replica is None or not replica.copy.is_whole:
        raise Unavailable(f"the node has no whole copy of partition {inquiry.partition}")
    if isinstance(inquiry, FindSplit):
        return await _between_requests(survey.find_split(replica, inquiry))
    if isinstance(inquiry, Weigh):
        return await _between_requests(survey.weigh(replica))
    assert isinstance(inquiry, CompareCopies)
    return await _compare(driver, replica, inquiry.trust_primary)


async def _catch_up(driver: Driver, revision: int) -> None:
    """A question can overtake the map, and would then miss a table that was just made or split."""
    with suppress(TimeoutError):
        async with asyncio.timeout(CATCH_UP_S_MAX):
            while driver.feed.live and driver.feed.map.revision < revision:
                await driver.feed.changed()


def _inspect(driver: Driver, layout: int | None) -> NodeReport:
    node, context = driver.node, driver.node.context
    used, reusable = driver.directory.data.sizes()
    disk = shutil.disk_usage(driver.directory.path / "data")
    replicas = [r for r in node.replicas.values() if layout in (None, r.copy.record.layout)]
    now, scrubbed_at = context.clock.now(), node.scrubber.finished_at
    damaged_at, damage = context.damage
    return NodeReport(
        revision=context.map.revision,
        used_bytes=used,
        free_bytes=disk.free + reusable,
        disk_bytes=disk.total,
        sweeps=len(context.sweeps.pending),
        orphan_rows=node.holdings.has_orphan_rows(),
        copies=list(map(survey.report, replicas)),
        cluster=context.map.cluster,
        scrubbed_s_ago=None if scrubbed_at is None else round(now - scrubbed_at, 1),
        damage=damage if now - damaged_at < DAMAGE_SHOWN_S else "",
        set_aside=replacement.folders_set_aside(driver.directory.path),
    )


async def _compare(driver: Driver, replica: Replica, trust_primary: bool) -> dict[StorageId, str]:
    if not isinstance(replica.role, Primary) or not replica.role.has_taken_over:
        raise Unavailable(f"the node does not lead partition {replica.copy.record.id}")
    findings: asyncio.Queue[dict[StorageId, str]] = asyncio.Queue()
    driver.step(replica.role.comparison.request, findings.put_nowait, trust_primary)
    try:
        async with asyncio.timeout(COMPARE_S_MAX):
            return await findings.get()
    except TimeoutError:
        raise Unavailable("the other copies did not answer its primary") from None


async def _sift(driver: Driver, replica: Replica, drop: bool) -> Remains:
    """The damage is on disk, so it is looked for there, and is gone only when it is gone there."""
    await _checkpoint(driver)
    remains = await _between_requests(salvage.sift(replica, drop=drop))
    await _checkpoint(driver)
    return remains


async def _checkpoint(driver: Driver) -> None:
    stored = asyncio.Event()
    driver.step(driver.node.context.store.after_checkpoint, stored.set)
    await stored.wait()


async def _between_requests(pages: survey.Paged[T]) -> T:
    while True:
        try:
            next(pages)
        except StopIteration as end:
            return cast(T, end.value)
        await asyncio.sleep(0.001)


def _fail(damage: Damaged) -> None:
    raise damage
