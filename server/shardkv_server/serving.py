"""Clients' requests, checked for their shape and given to the core."""

from collections.abc import Sequence

from shardkv_net.link import Respond
from shardkv_proto import requests
from shardkv_proto.clustermap import Layout
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.projections import decode_projection
from shardkv_proto.keys import END
from shardkv_proto.limits import BATCH_ITEMS_MAX, ROW_BYTES_MAX
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.requests import (
    Audit,
    Body,
    Flush,
    Gets,
    Interval,
    Pull,
    Query,
    Reply,
    Request,
    Writes,
)
from shardkv_server.core.requests.reads import Scan
from shardkv_server.driver import Driver

# Beside a row, a load holds its header, and a range deletion the end of its range.
_BODY_BYTES_MAX = ROW_BYTES_MAX + 2 * len(END)


def serve(driver: Driver, request: Request, respond: Respond) -> None:
    node, layout, body = driver.node, request.layout, request.body
    try:
        if refusal := _restore_refusal(node.context.map.layout(layout), body):
            respond(refusal)
            return
        node.reads.hear_time(request.sent_ms)
        match body:
            case Gets():
                driver.step(node.reads.get, respond, layout, _positions(body), body.stale)
            case Writes():
                write, id = node.writes.write, body.request_id
                driver.step(write, respond, layout, id, _writes(body), body.atomic, body.shared)
            case requests.Scan():
                driver.step(node.reads.scan, respond, layout, _scan(body))
            case Query():
                intervals, scan = _intervals(body.intervals), _scan(body.scan)
                driver.step(
                    node.reads.query, respond, layout, body.index, intervals, scan, body.bounds
                )
            case Pull():
                driver.step(node.reads.pull, respond, layout, _pull(body))
            case Flush():
                intervals, doubted = _intervals(body.intervals), _doubted(body)
                driver.step(node.indexes.flush, respond, layout, body.index, intervals, doubted)
            case Audit(index, cursor, repair):
                if len(cursor) > len(END) or cursor[1:] >= END:
                    raise InvalidRequest("the audit's cursor is malformed")
                driver.step(node.indexes.audit, respond, layout, index, cursor, repair)
    except InvalidRequest as error:
        respond(Reply(Status.INVALID, str(error)))


def _restore_refusal(layout: Layout | None, body: Body) -> Reply | None:
    """A table that is being restored takes loads and nothing else. No other table takes them."""
    if layout is None:
        return None
    if layout.table.is_heir:  # The switch may be on its way to this node.
        return Reply(Status.RETRY, "it is being filled by a plan")
    kinds = {write.kind for write in body.writes} if type(body) is Writes else None
    if not layout.table.restoring:
        if kinds and Kind.LOAD in kinds:
            raise InvalidRequest("rows are loaded only into a table that is being restored")
        return None
    return None if kinds == {Kind.LOAD} else Reply(Status.RETRY, "it is being restored")


def _positions(gets: Gets) -> list[bytes]:
    positions = gets.positions
    if not 1 <= len(positions) <= BATCH_ITEMS_MAX or max(map(len, positions)) > len(END):
        raise InvalidRequest(f"a request holds 1 to {BATCH_ITEMS_MAX} positions of keys")
    return positions


def _writes(request: Writes) -> list[Write]:
    """A body is measured before it is decoded, which costs time and memory for each value."""
    for write in request.writes:
        if len(write.body) > _BODY_BYTES_MAX:
            raise InvalidRequest(f"a write is {len(write.body):,} bytes; the row limit is 1 MiB")
    return request.writes


def _intervals(intervals: list[Interval]) -> list[Interval]:
    edges = [edge for interval in intervals for edge in interval]
    if not edges or edges != sorted(edges) or edges[-1] > END or any(a == b for a, b in intervals):
        raise InvalidRequest("a request names intervals of positions, in order and apart")
    return intervals


def _doubted(flush: Flush) -> Sequence[tuple[bytes, bytes]]:
    keys = (key for pair in flush.doubted for key in pair)
    if len(flush.doubted) > BATCH_ITEMS_MAX or not all(0 < len(key) < len(END) for key in keys):
        raise InvalidRequest(f"a flush names up to {BATCH_ITEMS_MAX} entries, each with its row")
    return flush.doubted


def _pull(pull: Pull) -> Pull:
    if not pull.start < pull.end <= END or max(len(pull.start), len(pull.end)) > len(END):
        raise InvalidRequest("a pull's start and end are not an interval of positions")
    if len(pull.mark) not in (0, 3):
        raise InvalidRequest("the pull's mark is malformed")
    return pull


def _scan(scan: requests.Scan) -> Scan:
    if not scan.start < scan.end <= END or max(len(scan.start), len(scan.end)) > len(END):
        raise InvalidRequest("a scan's start and end are not an interval of positions")
    return Scan(
        scan.start,
        scan.end,
        scan.reverse,
        scan.limit,
        compile_where(scan.where),
        decode_projection(scan.fields),
        scan.count_only,
        scan.stale,
    )
