"""Reading the audit trail, and telling it how a range deletion or a repair ended."""

import os
from contextlib import suppress
from datetime import datetime, timedelta

from shardkv.internal.connection import Connection
from shardkv.internal.history.instants import clock_version, fixed_version
from shardkv.internal.scans import deletion
from shardkv.internal.scans.plan import ScanPlan
from shardkv_proto.admin import GetAudit, ReportDeletion, ReportRepair
from shardkv_proto.cluster.audit import AuditEntry
from shardkv_proto.errors import Error

_REPORT_SECONDS_MAX = 2.0


async def read(
    connection: Connection, since: datetime | timedelta | int | None, table: str | None
) -> list[AuditEntry]:
    since_us = 0 if since is None else fixed_version(since)
    if isinstance(since, timedelta):
        await connection.catch_up()
        await connection.find_time()
        since_us = clock_version(connection.feed) - since // timedelta(microseconds=1)
    return await connection.admin(GetAudit(max(since_us or 0, 0), table))


async def delete_range(connection: Connection, plan: ScanPlan) -> int:
    """Servers record that it began. Only the client knows when all its steps are done."""
    id = os.urandom(8).hex()
    rows = await deletion.erase(connection.dispatcher, plan, id)
    name, is_filtered = plan.table.name, bool(plan.where)
    await report(connection, ReportDeletion(name, id, is_filtered, plan.is_whole, rows))
    return rows


async def report(connection: Connection, end: ReportDeletion | ReportRepair) -> None:
    """What was done stays done, even if its entry cannot be told."""
    with suppress(Error):
        await connection.within(_REPORT_SECONDS_MAX).admin(end)
