"""Answers to a router's questions. Those that read a whole copy let requests in between pages."""

import asyncio
import shutil
from collections.abc import AsyncGenerator
from contextlib import aclosing

from shardkv_proto.errors import Error, Unavailable
from shardkv_proto.inquiries import (
    CheckCopy,
    CheckReport,
    CopyReport,
    FindSplit,
    Inquiry,
    Inspect,
    NodeReport,
    SplitReport,
)
from shardkv_server.core.replication.backup import Backup
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.storage.keyspace import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Span
from shardkv_server.driver import Driver

EVEN_SHARE_MIN = 0.3  # Of the requests, on each side of a split by load.


async def answer_inquiry(driver: Driver, inquiry: Inquiry) -> object:
    if isinstance(inquiry, Inspect):
        return _inspect(driver, inquiry.layout)
    replica = driver.node.replicas.get(inquiry.partition)
    if replica is None or not replica.copy.is_whole:
        raise Unavailable(f"the node has no whole copy of partition {inquiry.partition}")
    match inquiry:
        case CheckCopy():
            return await _check(driver, replica)
        case FindSplit(by="load"):
            return SplitReport(_load_boundary(replica))
        case FindSplit():
            return SplitReport(await _size_boundary(replica.copy))


def _inspect(driver: Driver, layout: int | None) -> NodeReport:
    node, context = driver.node, driver.node.context
    now = context.clock.now()
    used, reusable = driver.directory.data.sizes()
    disk = shutil.disk_usage(driver.directory.path)
    replicas = [r for r in node.replicas.values() if layout in (None, r.copy.record.layout)]
    return NodeReport(
        revision=context.map.revision,
        used_bytes=used,
        free_bytes=disk.free + reusable,
        disk_bytes=disk.total,
        sweeps=len(context.sweeps.pending),
        orphan_rows=node.holdings.has_orphan_rows(),
        copies=[_report(replica, now) for replica in replicas],
    )


def _report(replica: Replica, now: float) -> CopyReport:
    copy, progress = replica.copy, replica.copy.progress
    counted = copy.is_counted or not copy.is_whole
    rows, size = max((progress.rows, progress.size_bytes), (0, 0) if counted else copy.estimate)
    return CopyReport(
        partition=copy.record.id,
        state=progress.state,
        rows=rows,
        bytes=size,
        counted=counted,
        serving=isinstance(replica.role, Primary) and replica.role.is_serving,
        reads_per_s=round(replica.load.reads.per_s(now), 2),
        writes_per_s=round(replica.load.writes.per_s(now), 2),
        problem=progress.problem,
    )


async def _check(driver: Driver, replica: Replica) -> CheckReport:
    if isinstance(replica.role, Backup):
        outcome: asyncio.Queue[CheckReport | Error] = asyncio.Queue()
        driver.step(replica.role.transfer.check, outcome.put_nowait)
        report = await outcome.get()
        if isinstance(report, Error):
            raise report
        return report
    rows = 0
    try:
        async for items in _pages(replica.copy):
            rows += len(items)
    except Damaged as error:
        return CheckReport(rows, str(error))
    return CheckReport(rows)


async def _pages(copy: Copy) -> AsyncGenerator[list[Item], None]:
    cursor = copy.start
    while cursor < copy.end:
        if not copy.is_whole or copy.record.id not in copy.context.map.partitions:
            raise Unavailable(f"partition {copy.record.id} changed while it was read")
        items, cursor = copy.page(Span(cursor, copy.end))
        yield items
        await asyncio.sleep(0.001)


async def _size_boundary(copy: Copy) -> bytes | None:
    """The boundary between rows that is nearest to halving the bytes."""
    table = copy.context.map.table_of(copy.record)
    if table is None or not copy.is_counted:
        raise Unavailable(f"the size of partition {copy.record.id} is not known yet")
    half, before = copy.progress.size_bytes / 2, 0
    best, best_miss, previous = None, half, None
    try:
        async with aclosing(_pages(copy)) as pages:
            async for items in pages:
                for key, stored in items:
                    boundary = table.schema.boundary_at(key[ROW_PREFIX_BYTES:])
                    if boundary != previous and before:
                        if abs(before - half) < best_miss:
                            best, best_miss = boundary, abs(before - half)
                        if before >= half:
                            return best
                    previous, before = boundary, before + len(stored)
    except Damaged as error:
        raise Unavailable(str(error)) from error
    return best


def _load_boundary(replica: Replica) -> bytes | None:
    record, load = replica.copy.record, replica.load
    table, middle = replica.copy.context.map.table_of(record), load.middle()
    if table is None or middle is None:
        return None
    boundary = table.schema.boundary_at(middle)
    is_even = EVEN_SHARE_MIN <= load.share_before(boundary) <= 1 - EVEN_SHARE_MIN
    return boundary if is_even and record.start < boundary < record.end else None
