"""Admission: all that is checked before a request touches a partition.

Any program can call a node, and a malformed row must not reach the log. What is at fault raises
`InvalidRequest`, and what may pass another time gets a reply that says so.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.counters import only_counts
from shardkv_proto.encoding.expiry import EXPIRY_MS_MAX, KEEP, TTL_MS_MAX
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.encoding.rows import (
    HEADER,
    decode_fields,
    encode_row,
    has_sound_header,
)
from shardkv_proto.encoding.salts import salt_of, salted, unsalted
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.evaluation import invalid
from shardkv_proto.expressions.conditions import Predicate, compile_filter, compile_where
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import decode_projection
from shardkv_proto.expressions.tree import encode_tree
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.limits import (
    BATCH_BYTES_MAX,
    BATCH_ITEMS_MAX,
    OUTCOME_RETENTION_MS,
    ROW_BYTES_MAX,
)
from shardkv_proto.operations import (
    REQUEST_ID_BYTES,
    UNCONDITIONAL,
    Kind,
    Outcome,
    Status,
    Write,
    request_time_ms,
)
from shardkv_proto.records import Table
from shardkv_proto.requests import (
    Body,
    Changes,
    CheckIndex,
    Flush,
    Gets,
    Interval,
    Now,
    Query,
    Reply,
    Request,
    Scan,
    Writes,
)
from shardkv_server.core.partition.idempotency import IdempotencyRecords

UNKNOWN_LAYOUT = Reply(Status.RETRY, "the node has not heard of the table")
REPLACED = Reply(Status.RETRY, "its table has just been salted or rekeyed")
NO_TIME = Reply(Status.RETRY, "the node does not know the time yet; see `shardkv status`")
_LOST_OUTCOMES = Reply(
    Status.RETRY, "the node has just found damage in its record of recent writes"
)
_TOO_OLD = "this request id is too old for its outcome to be known: read the row to find out"
_NO_HISTORY = "an index keeps no history: scan its table at that version instead"
_MISPLACED = "the key is salted, and the position is not in its bucket"

# Beside a row, a load holds its header, and a range deletion the end of its range.
_BODY_BYTES_MAX = ROW_BYTES_MAX + 2 * len(END)
_PUT, _LOAD, _ERASE = int(Kind.PUT), int(Kind.LOAD), int(Kind.ERASE)


class CompiledScan(Struct, frozen=True):
    start: bytes
    end: bytes
    reverse: bool = False
    limit: int = 0
    where: Predicate | None = None
    fields: Sequence[Path] = ()
    count_only: bool = False
    stale: bool = False
    noted: bool = False


def old_name(layout: Layout | None, request: Request) -> Reply | None:
    """A client that has not heard of a rename may mean the table that has the name now."""
    if layout and request.renamed < layout.table.renamed.revision:
        return Reply(Status.RETRY, "it has been renamed, which this client has not heard yet")
    return None


def refusal(layout: Layout | None, body: Body) -> Reply | None:
    """For a request of any kind. Its writes are then admitted one by one."""
    if layout is None:
        return UNKNOWN_LAYOUT
    table = layout.table
    if table.is_shadow:  # The cutover may be on its way to this node.
        return Reply(Status.RETRY, "it is being filled by a plan")
    kinds = {write.kind for write in body.writes} if type(body) is Writes else set()
    if table.restoring and kinds != {Kind.LOAD}:
        return Reply(Status.RETRY, "it is being restored or cloned")
    if Kind.LOAD in kinds and not table.restoring:
        raise InvalidRequest("rows are loaded only into a table that is being restored")
    if table.retired and type(body) not in (Gets, Scan, Changes):
        return REPLACED
    if type(body) is Writes:
        return None
    read = body.scan if type(body) is Query else body
    if isinstance(read, Gets | Scan) and read.noted:
        _check_noted(table, read, is_query=read is not body)
    match body:
        case Gets(positions):
            if not 1 <= len(positions) <= BATCH_ITEMS_MAX or max(map(len, positions)) > len(END):
                raise InvalidRequest(f"a request holds 1 to {BATCH_ITEMS_MAX} positions of keys")
            if table.salts and any(salt_of(table.salts, each) for each in positions):
                raise InvalidRequest(_MISPLACED)
            if body.at:
                _check_history(table, body.stale)
        case Scan() if body.at:
            _check_history(table, body.stale)
        case Now() | Changes():
            _check_history(table)
            _check_intervals(body.intervals)
        case Query():
            if body.scan.at:
                raise InvalidRequest(_NO_HISTORY)
            _check_intervals(body.intervals)
        case Flush():
            _check_intervals(body.intervals)
            if not all(0 < len(key) < len(END) for pair in body.doubted for key in pair):
                raise InvalidRequest("a flush names entries, each with its row")
        case CheckIndex() if len(body.cursor) > len(END) or body.cursor[1:] >= END:
            raise InvalidRequest("the index check's cursor is malformed")
    return None


def _check_noted(table: Table, read: Gets | Scan, *, is_query: bool) -> None:
    if read.stale or read.at or is_query:
        raise InvalidRequest("a transaction takes no stale read, read of the past or index query")
    check_transactional(table, is_written=False)


def check_transactional(table: Table, *, is_written: bool) -> None:
    if table.counters:
        raise InvalidRequest(f"{table.name!r} is a counter table, which no transaction can use")
    if table.is_index and (is_written or not table.unique):
        raise InvalidRequest(
            "a transaction cannot write to an index, or read one that is not unique"
        )


def _check_history(table: Table, stale: bool = False) -> None:
    if table.is_index:
        raise InvalidRequest(_NO_HISTORY)
    if stale:
        raise InvalidRequest("only a primary reads at a version, so such a read cannot be stale")


def version_in(body: Body) -> int:
    """The version that all of the node's later stamps must lie above, or 0."""
    if type(body) is Gets or type(body) is Scan:
        return body.at
    if type(body) is Writes:
        return body.seen
    return max(body.after, body.through) if type(body) is Changes else 0


def compile_scan(scan: Scan) -> CompiledScan:
    check_interval("a scan", scan.start, scan.end)
    where, fields = compile_filter(scan.where), decode_projection(scan.fields)
    return CompiledScan(
        scan.start,
        scan.end,
        scan.reverse,
        scan.limit,
        where,
        fields,
        scan.count_only,
        scan.stale,
        scan.noted,
    )


def check_interval(what: str, start: bytes, end: bytes) -> None:
    if not start < end <= END or max(len(start), len(end)) > len(END):
        raise InvalidRequest(f"{what}'s start and end are not an interval of positions")


def _check_intervals(intervals: list[Interval]) -> None:
    edges = [edge for interval in intervals for edge in interval]
    if not edges or edges != sorted(edges) or edges[-1] > END or any(a == b for a, b in intervals):
        raise InvalidRequest("a request names intervals of positions, in order and apart")


# Request ids.


def id_refusal(
    records: IdempotencyRecords, now_ms: int, table: Table, request_id: bytes
) -> Reply | None:
    """A node answers only for those whose outcomes it would still have."""
    if not now_ms:  # It could neither date the id nor set an expiry.
        return NO_TIME
    if records.has_gaps:
        return _LOST_OUTCOMES
    horizon_ms = max(records.horizon_ms, table.cutover.since_ms, now_ms - OUTCOME_RETENTION_MS)
    latest_ms = max(now_ms, horizon_ms, table.cutover.until_ms) + OUTCOME_RETENTION_MS
    if horizon_ms <= request_time_ms(request_id) <= latest_ms:
        return None
    return too_old(records, now_ms, table)


def too_old(records: IdempotencyRecords, now_ms: int, table: Table) -> Reply:
    clock_ms = max(now_ms, records.horizon_ms, table.cutover.until_ms)
    return Reply(Status.EXPIRED, _TOO_OLD, clock_ms=clock_ms)


# Writes.


def admit_writes(
    table: Table, request_id: bytes, writes: Sequence[Write]
) -> tuple[list[Write], dict[int, Outcome]]:
    """The writes to evaluate, and by slot the faults of those that fail alone."""
    if table.index_of:
        raise InvalidRequest("an index changes only with its table")
    _check_request(request_id, writes)
    admitted, faults, is_plain = list(writes), {}, not (table.salts or table.counters)
    for slot, write in enumerate(writes):
        try:
            if is_plain:
                _check_write(table.schema, write)
            else:
                admitted[slot] = _admit_to_special(table, write)
        except InvalidRequest as error:
            if len(writes) == 1:
                raise
            faults[slot] = invalid(error)
    return admitted, faults


def admit_write(table: Table, write: Write) -> None:
    if table.salts:
        _admit_to_special(table, write)
    else:
        _check_write(table.schema, write)


def _check_request(request_id: bytes, writes: Sequence[Write]) -> None:
    """What is asked of the writes together. Each must pass `_check_write` too."""
    if len(request_id) != REQUEST_ID_BYTES:
        raise InvalidRequest(f"a request id is {REQUEST_ID_BYTES} bytes long")
    size = sum(write.size_bytes for write in writes)
    if not 1 <= len(writes) <= BATCH_ITEMS_MAX or size > 2 * BATCH_BYTES_MAX:
        raise InvalidRequest(f"a request holds 1 to {BATCH_ITEMS_MAX} writes, within 4 MiB")
    if len({write.ordinal for write in writes}) < len(writes):
        raise InvalidRequest("two writes of one request have the same ordinal")
    if len(writes) > 1 and _ERASE in [write.kind for write in writes]:
        raise InvalidRequest("a step of a range deletion goes alone")


def _check_write(schema: Schema, write: Write) -> None:
    # A body is measured before it is decoded, which costs time and memory for each value.
    if len(write.body) > _BODY_BYTES_MAX:
        raise InvalidRequest(f"a write is {len(write.body):,} bytes; the row limit is 1 MiB")
    if write.if_version < UNCONDITIONAL:
        raise InvalidRequest(f"{write.if_version} is not a version")
    if not KEEP <= write.ttl_ms <= TTL_MS_MAX:
        raise InvalidRequest(f"{write.ttl_ms} ms is not a time to live")
    if write.expires_ms and (write.ttl_ms or not 0 < write.expires_ms <= EXPIRY_MS_MAX):
        raise InvalidRequest(f"{write.expires_ms} ms is not a time to expire at")
    if write.where:
        compile_where(write.where)
    if write.kind == _PUT:
        position = _position_of(schema, write.body)
    elif write.kind == _LOAD and write.body:
        body = write.body[HEADER.size :]
        if not (body and has_sound_header(write.body)):
            raise InvalidRequest("the row to load has no valid version")
        position = _position_of(schema, body)
    elif write.kind in (Kind.DELETE, Kind.UPDATE, Kind.LOAD):
        position = schema.position(schema.decode(write.position))
        if write.kind == Kind.UPDATE:
            decode_update(schema, write.body)
    elif write.kind == _ERASE:
        if write.if_version != UNCONDITIONAL or write.where:
            raise InvalidRequest("a step of a range deletion has no condition")
        Erase.decode(write.position, write.body)
        return
    else:
        raise InvalidRequest(f"{write.kind} is not a kind of write")
    if position != write.position:
        raise InvalidRequest("the position is not that of the row's key")


def _position_of(schema: Schema, body: bytes) -> bytes:
    position, canonical = encode_row(schema, decode_fields(body))
    if canonical != body:
        raise InvalidRequest("the row is not in the canonical encoding")
    return position


def _admit_to_special(table: Table, write: Write) -> Write:
    """For a table with salts or counters. An add makes its counter if need be."""
    if write.kind == Kind.ERASE:
        _check_write(table.schema, write)
        if table.counters and Erase.decode(write.position, write.body).where:
            raise InvalidRequest("counters cannot be deleted by a filter: delete them by key")
        return write
    plain = unsalted(table.salts, write.position)
    _check_write(table.schema, replace(write, position=plain))
    if salt_of(table.salts, plain):
        is_stripe = table.counters and write.position != plain
        if not is_stripe and write.position != salted(table.salts, plain):
            raise InvalidRequest(_MISPLACED)
    return _for_counter(table, write) if table.counters else write


def _for_counter(table: Table, write: Write) -> Write:
    is_plain = write == Write(write.ordinal, write.position, write.kind, write.body, UNCONDITIONAL)
    if is_plain and write.kind in (Kind.DELETE, Kind.LOAD):
        return write
    if is_plain and write.kind == Kind.UPDATE:
        update = decode_update(table.schema, write.body)
        if only_counts(update):
            return replace(write, body=encode_tree(replace(update, upsert=True)))
    raise InvalidRequest(
        f"{table.name!r} is a counter table: its only writes are adds and deletes, "
        "with no condition, expiry or old row, and it adds ints and floats to top-level fields"
    )
