"""Snapshots and the change feed."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from shardkv.internal.connection import Connection
from shardkv.internal.history import snapshots
from shardkv.internal.history.changes import Change
from shardkv.internal.history.feed import FeedReader, Since
from shardkv.internal.history.merge import WAIT_SECONDS
from shardkv.values import Row, row_of
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call, weight
from shardkv_gateway.grpc.expressions import check_count
from shardkv_gateway.grpc.reads import PAGE_BYTES_MAX
from shardkv_gateway.grpc.values import omit_row, write_row, write_value
from shardkv_gateway.grpc.writes import ROWS_BYTES_MAX
from shardkv_proto.v1 import kv_pb2 as kv

FEED_BUFFER_BYTES = 128 << 10  # What a feed asks of the nodes at a time.
_FEED_OVERHEAD_BYTES = 2 * FEED_BUFFER_BYTES
_BLOCKED_SECONDS = 0.5  # A feed whose caller reads nothing for so long drops what it has fetched.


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
        async with taking as taken, call.until_revoked(connection.feed):
            await call.send(_snapshot_reply(taken))
            while True:
                await connection.map_changed()  # Which raises once the server is stopping.

    async def changes(self, call: Call, data: bytes) -> None:
        connection, reader = self._connection, _feed(requests.decode(kv.ChangesRequest, data))
        loop = asyncio.get_running_loop()
        with call.occupying(_FEED_OVERHEAD_BYTES):
            try:
                async with call.until_revoked(connection.feed):
                    await reader.open(connection)
                    await call.send(kv.ChangesReply(cursor=reader.cursor))
                    while not reader.ended:
                        page = await self._next_page(call, reader)
                        blocked = loop.call_later(_BLOCKED_SECONDS, reader.let_go)
                        try:
                            await call.send(page)
                        finally:
                            blocked.cancel()
                        del page  # It may be idle for long.
            finally:
                await reader.stop_waiting(connection)

    def _taking(
        self, request: kv.SnapshotRequest
    ) -> AbstractAsyncContextManager[snapshots.OpenSnapshot]:
        at = requests.instant_of(request)
        return snapshots.snapshot(self._connection, _names(request.tables), at)

    async def _next_page(self, call: Call, reader: FeedReader) -> bytes:
        await reader.fetch(self._connection, WAIT_SECONDS)
        size_bytes = sum(len(each.record.old) + len(each.record.new) for each in reader.unread)
        page = bytearray()
        async with call.holding(weight(size_bytes), reader.let_go):
            if size_bytes:  # Again, if it had to let go of them.
                await reader.fetch(self._connection, WAIT_SECONDS)
            while reader.unread:
                merged = reader.unread[0]
                await call.give_way(len(merged.record.old) + len(merged.record.new))
                encoded = _encode_change(Change(merged, reader.cursors, row_of))
                if page and len(page) + len(encoded) > PAGE_BYTES_MAX:
                    reader.let_go()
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


def _feed(request: kv.ChangesRequest) -> FeedReader:
    since: Since = None
    if request.HasField("since"):
        since = requests.read_instant(request.since)
    elif request.HasField("cursor"):
        since = request.cursor
    return FeedReader(_names(request.tables), since, request.follow, FEED_BUFFER_BYTES)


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
