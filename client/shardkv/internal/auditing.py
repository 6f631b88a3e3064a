"""Reading the audit trail, and telling it how a range deletion ended."""

import os
from contextlib import suppress
from datetime import datetime, timedelta

from shardkv.internal.connection import Connection
from shardkv.internal.history.instants import clock_version, fixed_version
from shardkv.internal.scans import deletion
from shardkv.internal.scans.plan import ScanPlan
from shardkv_proto.admin import GetAudit, ReportDeletion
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
    report = ReportDeletion(plan.table.name, id, bool(plan.where), plan.is_whole, rows)
    with suppress(Error):
        await connection.within(_REPORT_SECONDS_MAX).admin(report)
    return rows
