"""Answers to a router's questions."""

import asyncio
from contextlib import suppress
from typing import TypeVar, cast

from shardkv_proto.cluster.host import host_id
from shardkv_proto.cluster.recovery import Remains
from shardkv_proto.errors import Unavailable
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import (
    BeginCompaction,
    CheckCopy,
    CheckNode,
    CompareCopies,
    FindOrphans,
    FindSplit,
    FollowCompaction,
    Inspect,
    ListSlow,
    NodeQuery,
    NodeReport,
    Recollect,
    SampleTraffic,
    Sift,
    Weigh,
)
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.requests import inspection, recovery
from shardkv_server.core.runtime import Steps
from shardkv_server.core.storage.store import Damaged
from shardkv_server.disk import replacement
from shardkv_server.driver import Driver

T = TypeVar("T")

CATCH_UP_S_MAX = 0.5
COMPARE_S_MAX = 1.0
FOLLOW_S = 0.2  # Between two answers about a compaction that goes on.
DAMAGE_SHOWN_S = 3_600.0  # It is soon mended, but the disk that caused it is not.


async def answer_query(driver: Driver, query: NodeQuery) -> object:
    try:
        return await _answer(driver, query)
    except Damaged as damage:
        driver.step(_fail, damage)
        raise Unavailable(f"the node's data file is being replaced: {damage}") from damage


async def _answer(driver: Driver, query: NodeQuery) -> object:
    if isinstance(query, Inspect):
        await _catch_up(driver, query.revision)
        return _inspect(driver, query.layout)
    if isinstance(query, BeginCompaction):
        await _catch_up(driver, query.revision)
        return driver.compactor.start(query.reserved_bytes.get(_disk_id(driver), 0))
    if isinstance(query, FollowCompaction):
        if not driver.compactor.find(query.id).ended:
            await asyncio.sleep(FOLLOW_S)
        return driver.compactor.find(query.id)
    if isinstance(query, FindOrphans):
        return driver.node.manager.has_orphan_rows()
    if isinstance(query, SampleTraffic):
        runtime = driver.node.runtime
        return driver.node.traffic.touches(runtime.clock.now(), query.layout, query.within_s)
    if isinstance(query, ListSlow):
        return driver.slow_log.summaries(query.table)
    if isinstance(query, CheckNode):
        return await _between_requests(driver.node.scrubber.check_shared())
    if isinstance(query, Recollect):
        node = driver.node
        return recovery.recollect(
            node.runtime, node.deletions, node.partitions, in_touch=driver.feed.live
        )
    hosted = driver.node.partitions.get(query.partition)
    if isinstance(query, Sift) and hosted:
        return await _sift(driver, hosted, query.drop)
    if isinstance(query, CheckCopy) and hosted:
        return await _between_requests(inspection.check(driver.node.scrubber, hosted))
    if hosted is None or not hosted.copy.is_complete:
        raise Unavailable(f"the node has no complete copy of partition {query.partition}")
    if isinstance(query, FindSplit):
        return await _between_requests(inspection.find_split(driver.node.traffic, hosted, query))
    if isinstance(query, Weigh):
        return await _between_requests(inspection.weigh(hosted))
    assert isinstance(query, CompareCopies)
    return await _compare(driver, hosted, query.trust_primary)


async def _catch_up(driver: Driver, revision: int) -> None:
    """A question can overtake the map, and would then miss a table that was just made or split."""
    with suppress(TimeoutError):
        async with asyncio.timeout(CATCH_UP_S_MAX):
            while driver.feed.live and driver.feed.map.revision < revision:
                await driver.feed.changed()


def _disk_id(driver: Driver) -> str:
    return f"{host_id()} {driver.directory.data.path.stat().st_dev}"


def _inspect(driver: Driver, layout: int | None) -> NodeReport:
    node, runtime = driver.node, driver.node.runtime
    used, reusable = driver.directory.data.sizes()
    total, free = driver.directory.data.disk()
    hosted = [r for r in node.partitions.values() if layout in (None, r.copy.record.layout)]
    now, scrubbed_at = runtime.clock.now(), node.scrubber.finished_at
    damaged_at, damage = runtime.damage
    return NodeReport(
        revision=runtime.map.revision,
        used_bytes=used,
        free_bytes=free + reusable + driver.compactor.borrowed_bytes,
        file_bytes=driver.directory.data.file_bytes,
        reclaimable_bytes=node.space.reclaimable(now, reusable),
        compacting=driver.compactor.running.progress if driver.compactor.running else None,
        disk_bytes=total,
        disk=_disk_id(driver),
        free_bytes_min=node.space.free_bytes_min,
        copies=list(map(inspection.report, hosted)),
        cluster=runtime.map.cluster,
        scrubbed_s_ago=None if scrubbed_at is None else round(now - scrubbed_at, 1),
        damage=damage if now - damaged_at < DAMAGE_SHOWN_S else "",
        set_aside=replacement.folders_set_aside(driver.directory.path),
        history_bytes=sum(each.state.history.size_bytes for each in node.partitions.values()),
        stamp=node.stamps.now(),
        version=node.highest_version,
        commits=node.transactions.commits,
        conflicts=node.transactions.conflicts,
        locks=node.manager.backlog.locks,
        long_locks=node.transactions.long_locks(),
        feeds_waiting=node.feeds.waiting,
        feed_lag_s=node.feeds.lag_s,
    )


async def _compare(
    driver: Driver, hosted: HostedPartition, trust_primary: bool
) -> dict[StorageId, str]:
    if (leader := hosted.leader) is None:
        raise Unavailable(f"the node does not lead partition {hosted.copy.record.id}")
    findings: asyncio.Queue[dict[StorageId, str]] = asyncio.Queue()
    driver.step(leader.primary.comparison.request, findings.put_nowait, trust_primary)
    try:
        async with asyncio.timeout(COMPARE_S_MAX):
            return await findings.get()
    except TimeoutError:
        raise Unavailable("the other copies did not answer its primary") from None


async def _sift(driver: Driver, hosted: HostedPartition, drop: bool) -> Remains:
    """The damage is on disk, so it is looked for there, and is gone only when it is gone there."""
    await _checkpoint(driver)
    remains = await _between_requests(recovery.sift(driver.node.manager.rows, hosted, drop=drop))
    await _checkpoint(driver)
    return remains


async def _checkpoint(driver: Driver) -> None:
    stored = asyncio.Event()
    driver.step(driver.node.store.after_checkpoint, stored.set)
    await stored.wait()


async def _between_requests(pages: Steps[T]) -> T:
    while True:
        try:
            next(pages)
        except StopIteration as end:
            return cast(T, end.value)
        await asyncio.sleep(0.001)


def _fail(damage: Damaged) -> None:
    raise damage
