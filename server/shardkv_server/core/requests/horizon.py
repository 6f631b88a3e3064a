"""Which request ids a node can answer for: those whose outcomes it would still have."""

from shardkv_proto.limits import RESULT_RETENTION_MS
from shardkv_proto.operations import Status, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.requests import Reply
from shardkv_server.core.context import Context


def refusal(context: Context, table: Table, request_id: bytes) -> Reply | None:
    floor_ms = max(context.results.floor_ms, table.legacy.since_ms)
    if floor_ms <= request_time_ms(request_id) <= _clock_ms(context, table) + RESULT_RETENTION_MS:
        return None
    return expired(context, table)


def expired(context: Context, table: Table) -> Reply:
    reason = "the node keeps no results from then"
    return Reply(Status.EXPIRED, reason, clock_ms=_clock_ms(context, table))


def _clock_ms(context: Context, table: Table) -> int:
    return max(context.time_ms(), context.results.floor_ms, table.legacy.until_ms)
