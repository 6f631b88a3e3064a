"""Snapshots and the change feed."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from shardkv.internal.connection import Connection
from shardkv.internal.history import snapshots
from shardkv.internal.history.changes import Change
from shardkv.internal.history.feed import FeedReader, Since
from shardkv.internal.history.merge import WAIT_SECONDS, size_of
from shardkv.values import Row, row_of
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call, weight
from shardkv_gateway.grpc.expressions import check_count
from shardkv_gateway.grpc.reads import PAGE_BYTES_MAX
from shardkv_gateway.grpc.values import omit_row, write_row, write_value
from shardkv_gateway.grpc.writes import ROWS_BYTES_MAX
from shardkv_proto.v1 import kv_pb2 as kv

_BUFFER_BYTES = 64 << 10  # What a feed asks of the nodes at a time.
_FEED_BYTES = 4 * _BUFFER_BYTES  # What may then arrive while it is idle, or its caller is slow.
_TABLE_BYTES = 32 << 10  # The same for each further table, since no page is very small.
_LARGE_CHANGES_BYTES = 2 * PAGE_BYTES_MAX


class History:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def snapshot(self, call: Call, data: bytes) -> None:
        async with self._taking(requests.decode(kv.SnapshotRequest, data)) as taken:
            reply = _snapshot_reply(taken)
        await call.send(reply)

    async def hold_snapshot(self, call: Call, data: bytes) -> None:
        connection, taking = (
            self._connection,
            self._taking(requests.decode(kv.SnapshotRequest, data)),
        )
        async with taking as taken, call.while_in_force():
            await call.send(_snapshot_reply(taken))
            while True:
                await connection.map_changed()  # Which raises once the server is stopping.

    async def changes(self, call: Call, data: bytes) -> None:
        connection = self._connection
        reader, overhead_bytes = _feed(requests.decode(kv.ChangesRequest, data))
        with call.occupying(overhead_bytes):
            try:
                async with call.while_in_force():
                    await reader.open(connection)
                    await call.send(kv.ChangesReply(cursor=reader.cursor))
                    while not reader.ended:
                        await call.send(await self._next_page(call, reader))
            finally:
                await reader.stop_waiting(connection)

    def _taking(
        self, request: kv.SnapshotRequest
    ) -> AbstractAsyncContextManager[snapshots.OpenSnapshot]:
        at = requests.instant_of(request)
        return snapshots.snapshot(self._connection, _names(request.tables), at)

    async def _next_page(self, call: Call, reader: FeedReader) -> bytes:
        await reader.fetch(self._connection, WAIT_SECONDS)
        if not reader.needs_room:
            async with call.holding(weight(size_of(each.record for each in reader.unread))):
                return await _page(call, reader)
        async with call.holding(_LARGE_CHANGES_BYTES):
            with reader.with_room():
                await reader.fetch(self._connection, WAIT_SECONDS)
                return await _page(call, reader)


async def _page(call: Call, reader: FeedReader) -> bytes:
    page = bytearray()
    while reader.unread:
        merged = reader.unread[0]
        await call.give_way(size_of([merged.record]))
        encoded = _encode_change(Change(merged, reader.cursors, row_of))
        if page and len(page) + len(encoded) > PAGE_BYTES_MAX:
            break
        page += encoded
        reader.take()
    return bytes(page + kv.ChangesReply(cursor=reader.cursor).SerializeToString())


def _names(tables: Sequence[str]) -> list[str]:
    check_count(tables, requests.ITEMS_MAX, "the request", "tables")
    return list(tables)


def _snapshot_reply(taken: snapshots.OpenSnapshot) -> kv.SnapshotReply:
    reply = kv.SnapshotReply(version=taken.version)
    reply.time.FromDatetime(taken.time)
    return reply


def _feed(request: kv.ChangesRequest) -> tuple[FeedReader, int]:
    """With the bytes that it may hold at any time."""
    since: Since = None
    if request.HasField("since"):
        since = requests.read_instant(request.since)
    elif request.HasField("cursor"):
        since = request.cursor
    reader = FeedReader(_names(request.tables), since, request.follow, _BUFFER_BYTES)
    return reader, _FEED_BYTES + _TABLE_BYTES * (len(request.tables) - 1)


def _encode_change(change: Change[Row]) -> bytes:
    reply = kv.ChangesReply()
    message = reply.changes.add(
        table=change.table,
        kind=change.kind.upper(),
        version=change.version,
        ends_version=change.ends_version,
        cursor=change.cursor,
    )
    message.time.FromDatetime(change.time)
    for value in change.key:
        write_value(message.key.add(), value)
    if change.old is not None:
        write_row(message.old_row, change.old)
    if change.new is not None:
        write_row(message.new_row, change.new)
    encoded = reply.SerializeToString()
    if len(encoded) > ROWS_BYTES_MAX and change.old is not None:
        omit_row(message.old_row, change.old.version, change.old.expiry_ms)
        return reply.SerializeToString()
    return encoded
