"""Clients' requests, from protobuf to the core and back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import asdict

from shardkv.internal.link import Respond
from shardkv_proto.clustermap import Layout
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.filters import check_projection, compile_where
from shardkv_proto.keys import END
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_server.core.requests.answers import Answer
from shardkv_server.core.requests.pulls import Pull
from shardkv_server.core.requests.reads import Scan
from shardkv_server.driver import Driver


def serve(driver: Driver, request: pb.Request, respond: Respond) -> None:
    node, layout, kind = driver.node, request.layout, request.WhichOneof("kind")
    token = partial(_reply, respond)
    try:
        kinds = set(request.writes.kinds[:]) if kind == "writes" else set()
        if refusal := _restore_refusal(node.context.map.layout(layout), kinds):
            token(refusal)
            return
        match kind:
            case "gets":
                gets = request.gets
                driver.step(node.reads.get, token, layout, _positions(gets), gets.stale)
            case "writes":
                batch = request.writes
                writes = _writes(batch)
                driver.step(
                    node.writes.write, token, layout, batch.request_id, writes, batch.atomic
                )
            case "scan":
                driver.step(node.reads.scan, token, layout, _scan(request.scan))
            case "query":
                query = request.query
                intervals, scan = _intervals(query.intervals), _scan(query.scan)
                driver.step(node.reads.query, token, layout, query.index, intervals, scan)
            case "pull":
                driver.step(node.reads.pull, token, layout, _pull(request.pull))
            case "flush":
                flush = request.flush
                intervals, doubted = _intervals(flush.intervals), _doubted(flush)
                driver.step(node.indexes.flush, token, layout, flush.index, intervals, doubted)
            case "audit":
                audit = request.audit
                if len(audit.cursor) > len(END) or audit.cursor[1:] >= END:
                    raise InvalidRequest("the audit's cursor is malformed")
                driver.step(
                    node.indexes.audit, token, layout, audit.index, audit.cursor, audit.repair
                )
            case _:
                raise InvalidRequest("the request is of no kind that this node knows")
    except InvalidRequest as error:
        token(Answer(Status.INVALID, str(error)))


def _restore_refusal(layout: Layout | None, kinds: set[int]) -> Answer | None:
    """A table that is being restored takes loads and nothing else. No other table takes them."""
    if layout is None:
        return None
    if layout.table.is_heir:  # The switch may be on its way to this node.
        return Answer(Status.RETRY, "it is being filled by a plan")
    if not layout.table.restoring:
        if Kind.LOAD in kinds:
            raise InvalidRequest("rows are loaded only into a table that is being restored")
        return None
    return None if kinds == {Kind.LOAD} else Answer(Status.RETRY, "it is being restored")


def _reply(respond: Respond, answer: Answer) -> None:
    # Protobuf takes as long over an empty field as over a filled one.
    respond(pb.Reply(**{name: value for name, value in asdict(answer).items() if value}))


def _positions(gets: pb.Gets) -> list[bytes]:
    positions = gets.positions[:]
    if not 1 <= len(positions) <= BATCH_ITEMS_MAX or max(map(len, positions)) > len(END):
        raise InvalidRequest(f"a request holds 1 to {BATCH_ITEMS_MAX} positions of keys")
    return positions


def _writes(batch: pb.Writes) -> list[Write]:
    columns: list[Sequence[Any]] = [
        batch.ordinals,
        batch.positions,
        batch.kinds,
        batch.bodies,
        batch.if_versions,
        *([batch.ttls_ms] if batch.ttls_ms else []),
    ]
    if len({len(column) for column in columns}) > 1:
        raise InvalidRequest("the columns of the writes differ in length")
    return list(map(Write, *(column[:] for column in columns)))


def _intervals(given: Sequence[pb.Interval]) -> list[tuple[bytes, bytes]]:
    intervals = [(interval.start, interval.end) for interval in given]
    edges = [edge for interval in intervals for edge in interval]
    if not edges or edges != sorted(edges) or edges[-1] > END or any(a == b for a, b in intervals):
        raise InvalidRequest("a request names intervals of positions, in order and apart")
    return intervals


def _doubted(flush: pb.Flush) -> list[tuple[bytes, bytes]]:
    keys = [*flush.entries, *flush.positions]
    if not len(flush.entries) == len(flush.positions) <= BATCH_ITEMS_MAX or not all(
        0 < len(key) < len(END) for key in keys
    ):
        raise InvalidRequest(f"a flush names up to {BATCH_ITEMS_MAX} entries, each with its row")
    return list(zip(flush.entries, flush.positions, strict=True))


def _pull(pull: pb.Pull) -> Pull:
    if not pull.start < pull.end <= END or max(len(pull.start), len(pull.end)) > len(END):
        raise InvalidRequest("a pull's start and end are not an interval of positions")
    if len(pull.mark) not in (0, 3):
        raise InvalidRequest("the pull's mark is malformed")
    return Pull(pull.start, pull.end, pull.bytes_max, tuple(pull.mark))


def _scan(scan: pb.Scan) -> Scan:
    if not scan.start < scan.end <= END or max(len(scan.start), len(scan.end)) > len(END):
        raise InvalidRequest("a scan's start and end are not an interval of positions")
    check_projection(scan.fields)
    where = compile_where(scan.where)
    return Scan(
        scan.start,
        scan.end,
        scan.reverse,
        scan.limit,
        where,
        scan.fields[:],
        scan.count_only,
        scan.stale,
    )
