"""Which request ids a node can answer for: those whose outcomes it would still have."""

from shardkv_proto.limits import RESULT_RETENTION_MS
from shardkv_proto.operations import Status, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.requests import Reply
from shardkv_server.core.runtime import Context

_NO_TIME = Reply(Status.RETRY, "the node does not know the time yet; see `shardkv status`")
_DAMAGED = Reply(Status.RETRY, "the node has just lost the outcomes of some writes")


def refusal(context: Context, table: Table, request_id: bytes) -> Reply | None:
    if not (now_ms := context.request_ms()):  # It could neither date the id nor set an expiry.
        return _NO_TIME
    if context.results.has_gaps:
        return _DAMAGED
    floor_ms = max(context.results.floor_ms, table.legacy.since_ms, now_ms - RESULT_RETENTION_MS)
    latest_ms = max(now_ms, floor_ms, table.legacy.until_ms) + RESULT_RETENTION_MS
    if floor_ms <= request_time_ms(request_id) <= latest_ms:
        return None
    return expired(context, table)


def expired(context: Context, table: Table) -> Reply:
    reason = "the node keeps no results from then"
    clock_ms = max(context.request_ms(), context.results.floor_ms, table.legacy.until_ms)
    return Reply(Status.EXPIRED, reason, clock_ms=clock_ms)
