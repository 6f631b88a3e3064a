"""ListStreams, DescribeStream, GetShardIterator and GetRecords."""

from math import ceil
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta
from msgspec.structs import replace

from shardkv.internal.history import primaries
from shardkv.internal.history.instants import clock_version
from shardkv_gateway.dynamodb.errors import ApiError, invalid, not_found
from shardkv_gateway.dynamodb.shapes import Positive, Shape, TableName
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.streams import catalog
from shardkv_gateway.dynamodb.streams.catalog import Source
from shardkv_gateway.dynamodb.streams.positions import SHARDS, Iterator, Position
from shardkv_gateway.dynamodb.streams.records import Page
from shardkv_proto.errors import HistoryGone

LISTED_MAX = 100
RECORDS_MAX = 1_000
_CLOCK_ERROR_SECONDS = 1.0

StreamArn: TypeAlias = Annotated[str, Meta(min_length=37, max_length=1024)]
ShardId: TypeAlias = Annotated[str, Meta(min_length=28, max_length=65)]


class ListStreams(Shape):
    table_name: TableName | None = None
    limit: Positive | None = None
    exclusive_start_stream_arn: StreamArn | None = None


class ShardFilter(Shape):
    type: Literal["CHILD_SHARDS"] | None = None
    shard_id: ShardId | None = None


class DescribeStream(Shape):
    stream_arn: StreamArn
    limit: Positive | None = None
    exclusive_start_shard_id: ShardId | None = None
    shard_filter: ShardFilter | None = None


class GetShardIterator(Shape):
    stream_arn: StreamArn
    shard_id: ShardId
    shard_iterator_type: Literal[
        "TRIM_HORIZON", "LATEST", "AT_SEQUENCE_NUMBER", "AFTER_SEQUENCE_NUMBER", "AT_TIMESTAMP"
    ]
    sequence_number: Annotated[str, Meta(min_length=21, max_length=40)] | None = None
    timestamp: float | None = None


class GetRecords(Shape):
    shard_iterator: Annotated[str, Meta(min_length=1, max_length=2048)]
    limit: Annotated[int, Meta(ge=1, le=RECORDS_MAX)] | None = None


async def list_streams(store: Store, request: ListStreams) -> dict[str, Any]:
    if request.table_name:
        tables = [await store.record(request.table_name)]
    else:
        tables = await store.connection.tables()
    sources = {each.arn: each for table in tables for each in catalog.readable(store, table)}
    # By what follows the account, since the caller's ARN may name another region.
    start = (request.exclusive_start_stream_arn or "").partition("/")[2]
    later = [arn for arn in sorted(sources) if arn.partition("/")[2] > start]
    listed = later[: min(request.limit or LISTED_MAX, LISTED_MAX)]
    streams = [
        {"StreamArn": arn, "TableName": table.name, "StreamLabel": stream.label}
        for arn in listed
        for table, stream in [sources[arn]]
    ]
    more = {"LastEvaluatedStreamArn": listed[-1]} if len(listed) < len(later) else {}
    return {"Streams": streams, **more}


async def describe_stream(store: Store, request: DescribeStream) -> dict[str, Any]:
    await store.connection.catch_up()
    source = await catalog.find(store, request.stream_arn)
    table, stream = source
    ids = _shard_ids(source)
    later = [id for id in ids if id > (request.exclusive_start_shard_id or "")]
    if request.shard_filter:  # No shard has children.
        _shard_named(source, request.shard_filter.shard_id or "")
        later = []
    listed = later[: request.limit]
    roles = zip(catalog.key_of(store, source).names, ("HASH", "RANGE"), strict=False)
    description = {
        "StreamArn": source.arn,
        "StreamLabel": stream.label,
        "StreamStatus": "ENABLED" if stream.through is None else "DISABLED",
        "StreamViewType": stream.view_type,
        "CreationRequestDateTime": stream.created_ms / 1000,
        "TableName": table.name,
        "KeySchema": [{"AttributeName": name, "KeyType": role} for name, role in roles],
        "Shards": [
            {"ShardId": id, "SequenceNumberRange": _range(source, ids.index(id))} for id in listed
        ],
    }
    if len(listed) < len(later):
        description["LastEvaluatedShardId"] = listed[-1]
    return {"StreamDescription": description}


async def get_shard_iterator(store: Store, request: GetShardIterator) -> dict[str, Any]:
    source, kind = await catalog.find(store, request.stream_arn), request.shard_iterator_type
    shard, first = _shard_named(source, request.shard_id), Position(source.after)
    for name, given, is_needed in (
        ("SequenceNumber", request.sequence_number, kind.endswith("SEQUENCE_NUMBER")),
        ("Timestamp", request.timestamp, kind == "AT_TIMESTAMP"),
    ):
        if (given is None) == is_needed:
            must = "must" if is_needed else "must not"
            raise invalid(f"A {name} {must} be specified with ShardIteratorType {kind}")
    if request.sequence_number:
        position = await _after_number(store, source, shard, request.sequence_number)
        if kind == "AT_SEQUENCE_NUMBER":
            position = Position(position.version, position.changes - 1)
    elif request.timestamp is not None:
        position = _before_time(store, request.timestamp)
    elif kind == "LATEST":
        position = Position(await catalog.closed_present(store, source.table))
    else:
        position = first
    may_skip, now_ms = kind in ("TRIM_HORIZON", "AT_TIMESTAMP"), store.connection.feed.clock_ms()
    iterator = Iterator(source.arn, shard, max(position, first), may_skip, now_ms)
    return {"ShardIterator": iterator.encode()}


async def get_records(store: Store, request: GetRecords) -> dict[str, Any]:
    iterator, connection = Iterator.decode(request.shard_iterator), store.connection
    iterator.check_age(connection.feed.clock_ms())
    source, network = await catalog.find(store, iterator.arn), connection.dispatcher.network
    end, start = source.stream.through, max(iterator.position, Position(source.after))
    through = await primaries.present(network, [source.table]) if end is None else end
    while True:
        page = Page(source, iterator.shard, start, request.limit or RECORDS_MAX)
        try:
            await page.fill(network, through)
        except HistoryGone as gone:
            if not page.records and iterator.may_skip and Position(gone.version) > start:
                start = Position(gone.version)
                continue
            if not page.records:  # Otherwise the next call is told.
                raise _trimmed() from None
        break
    if end is not None and page.position >= Position(end):
        return {"Records": page.records}
    following = replace(
        iterator,
        position=page.position,
        may_skip=iterator.may_skip and not page.records and page.position < Position(through),
        issued_ms=connection.feed.clock_ms(),
    )
    return {"Records": page.records, "NextShardIterator": following.encode()}


async def _after_number(store: Store, source: Source, shard: int, number: str) -> Position:
    """It may be past the stream's end, if it was read while the stream was being turned off."""
    if (position := Position.of(number, shard)) < Position(source.after):
        raise invalid(f"Invalid SequenceNumber for the shard: {number}")
    try:
        network = store.connection.dispatcher.network
        await primaries.close_through(network, [source.table], position.whole_version)
    except HistoryGone:
        raise _trimmed() from None
    return position


def _before_time(store: Store, seconds: float) -> Position:
    """A record's time is rounded down to the second."""
    if seconds > clock_version(store.connection.feed) / 1e6 + _CLOCK_ERROR_SECONDS:
        raise invalid("The Timestamp must not be in the future")
    return Position(max(ceil(seconds) * 1_000_000 - 1, 0))


def _shard_ids(source: Source) -> list[str]:
    return [f"shardId-{source.stream.created_ms:020}-{shard:08x}" for shard in range(SHARDS)]


def _shard_named(source: Source, id: str) -> int:
    if id not in (ids := _shard_ids(source)):
        raise not_found("Shard does not exist")
    return ids.index(id)


def _range(source: Source, shard: int) -> dict[str, str]:
    ends = {"StartingSequenceNumber": source.after, "EndingSequenceNumber": source.stream.through}
    return {name: Position(v).sequence_number(shard) for name, v in ends.items() if v is not None}


def _trimmed() -> ApiError:
    problem = "The operation attempted to read past the oldest stream record in a shard."
    return ApiError("TrimmedDataAccessException", problem)
