"""A table's streams, which its record keeps as one of its settings."""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh32_intdigest

from shardkv.internal.history import primaries
from shardkv.internal.history.instants import clock_version
from shardkv_gateway.dynamodb.errors import ApiError, invalid, invalid_parameter, not_found
from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.store import ARN_PREFIX, Store
from shardkv_proto.admin import CreateTable, SetHistory, SetProperties
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.versions import time_of
from shardkv_proto.records import Table

ViewType: TypeAlias = Literal["NEW_IMAGE", "OLD_IMAGE", "NEW_AND_OLD_IMAGES", "KEYS_ONLY"]

RETENTION_MS = 24 * 3_600_000
STREAMS_MAX = 50  # Of one table, counting those that were turned off within the day.

_SETTING = "dynamodb.streams"
_ARN = re.compile(r"arn:aws[a-z-]*:dynamodb:[a-z0-9-]*:[0-9]*:table/([^/]+)/stream/([^/]+)")


class StreamSpecification(Shape):
    stream_enabled: bool
    stream_view_type: ViewType | None = None


class Stream(Struct, frozen=True, array_like=True):
    created_ms: int  # Rises from one to the next, and so names it.
    view_type: ViewType
    key: int  # A digest of the table's key, which is that of all its records.
    after: int = 0  # It has the changes above this version,
    through: int | None = None  # and up to this one, once it has been turned off.

    @property
    def label(self) -> str:
        return time_of(1000 * self.created_ms).isoformat(timespec="milliseconds")[:-6]

    def has_key_of(self, table: Table) -> bool:
        return self.key == _digest(table.schema)


class _Setting(Struct, frozen=True, array_like=True):
    owner: str  # The token that made the table. A clone has its settings, but not its history.
    streams: list[Stream]  # Oldest first.


class Source(NamedTuple):
    table: Table
    stream: Stream

    @property
    def arn(self) -> str:
        return f"{ARN_PREFIX}{self.table.name}/stream/{self.stream.label}"

    @property
    def after(self) -> int:
        return max(self.stream.after, self.table.created)


@lru_cache(maxsize=1024)
def _decode(text: str) -> _Setting:
    return msgspec.json.decode(text, type=_Setting)


def _encode(owner: str, streams: list[Stream]) -> str:
    return msgspec.json.encode(_Setting(owner, streams)).decode()


@lru_cache(maxsize=1024)
def _digest(schema: Schema) -> int:
    return xxh32_intdigest(msgspec.json.encode(schema))


def _streams_of(store: Store, table: Table) -> list[Stream]:
    if table.index_of or not (text := table.settings.get(_SETTING)):
        return []
    streams = _decode(text).streams if _decode(text).owner == table.token else []
    return [_until_rekey(stream, _layouts(store, table)) for stream in streams]


def _layouts(store: Store, table: Table) -> list[Table]:
    """Their records, oldest first."""
    earlier = map(store.connection.feed.map.layout, table.retired_layouts)
    return [*(layout.table for layout in earlier if layout), table]


def _until_rekey(stream: Stream, layouts: list[Table]) -> Stream:
    """Another key would put an item's later records in another shard, and so out of order."""
    for layout in layouts:
        is_earlier = layout.retired and layout.retired.ceiling <= stream.after
        if not (is_earlier or stream.has_key_of(layout)):
            end = max(layout.cutover.version, stream.after)
            return replace(stream, through=min(end, stream.through or end))
    return stream


def key_of(store: Store, source: Source) -> Schema:
    """The table's present key, once no record is left that has the stream's."""
    layouts = filter(source.stream.has_key_of, _layouts(store, source.table))
    return next(layouts, source.table).schema


def readable(store: Store, table: Table) -> list[Source]:
    """Those that are on, or were within the day."""
    oldest = clock_version(store.connection.feed) - 1000 * RETENTION_MS
    streams = _streams_of(store, table)
    return [Source(table, s) for s in streams if s.through is None or s.through > oldest]


async def find(store: Store, arn: str) -> Source:
    """From the map as it is here. Readers poll, and must not keep the controller busy."""
    if not (match := _ARN.fullmatch(arn)):
        raise invalid(f"Invalid StreamArn: {arn}")
    name, label = match.groups()
    store.connection.feed.map.check_limit(name)

    def look() -> Source | None:
        table = store.connection.feed.map.tables.get(name)
        sources = readable(store, table) if table else []
        return next((each for each in sources if each.stream.label == label), None)

    if not look():
        await store.connection.catch_up()
    if source := look():
        return source
    raise not_found(f"Stream: {arn} not found")


def describe(store: Store, table: Table) -> dict[str, Any]:
    """What a table's description says of them."""
    if not (streams := _streams_of(store, table)):
        return {}
    latest = streams[-1]
    facts: dict[str, Any] = {
        "LatestStreamArn": Source(table, latest).arn,
        "LatestStreamLabel": latest.label,
    }
    if latest.through is None:
        facts["StreamSpecification"] = {"StreamEnabled": True, "StreamViewType": latest.view_type}
    return facts


def with_stream(store: Store, command: CreateTable, wanted: StreamSpecification) -> CreateTable:
    if not wanted.stream_enabled:
        if wanted.stream_view_type:
            raise invalid_parameter(
                "Table is being created with a stream disabled, "
                "UpdateViewType should not be specified"
            )
        return command
    created_ms = clock_version(store.connection.feed) // 1000
    stream = Stream(created_ms, _view_type(wanted), _digest(command.schema))
    settings = command.settings | {_SETTING: _encode(command.token, [stream])}
    return replace(command, history_ms=RETENTION_MS, settings=settings)


def check_update(store: Store, table: Table, wanted: StreamSpecification) -> None:
    """Raises if `update` would, so that a call with several changes makes none."""
    is_on = any(stream.through is None for stream in _streams_of(store, table))
    if not wanted.stream_enabled:
        if not is_on:
            raise invalid(f"Table has no stream to disable: TableName: {table.name}")
        return
    _view_type(wanted)
    if is_on:
        raise invalid(f"Table already has an enabled stream: TableName: {table.name}")
    if table.counters:
        raise invalid(f"Table {table.name} holds counters, which have no stream")
    if len(readable(store, table)) >= STREAMS_MAX:
        problem = f"A table's stream can be turned on {STREAMS_MAX} times in a day"
        raise ApiError("LimitExceededException", problem)


async def update(store: Store, table: Table, wanted: StreamSpecification) -> None:
    connection, streams = store.connection, [each.stream for each in readable(store, table)]
    if wanted.stream_enabled and table.history_ms < RETENTION_MS:
        await connection.admin(SetHistory(table.id, RETENTION_MS))
    now = max(await closed_present(store, table), table.cutover.version)
    if wanted.stream_enabled:
        created_ms = max([now // 1000, *(each.created_ms + 1 for each in streams)])
        streams.append(Stream(created_ms, _view_type(wanted), _digest(table.schema), now))
    else:
        streams[-1] = replace(streams[-1], through=max(now, streams[-1].after))
    was, new = table.settings.get(_SETTING), _encode(table.token, streams)
    await store.change(
        SetProperties(table.id, settings={_SETTING: new}, if_settings={_SETTING: was})
    )


async def closed_present(store: Store, table: Table) -> int:
    """A version at or above every write so far, and below every later one."""
    network = store.connection.dispatcher.network
    now = await primaries.present(network, [table])
    await primaries.close_through(network, [table], now)
    return now


def _view_type(wanted: StreamSpecification) -> ViewType:
    if wanted.stream_view_type is None:
        raise invalid_parameter("StreamViewType is required when StreamEnabled is true")
    return wanted.stream_view_type
