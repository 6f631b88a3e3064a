"""Gets, scans, queries and counts.

Encoded replies, one after another, read as one reply with all of their fields. So a page is
measured exactly as it grows, and only one row at a time is held as a message.
"""

from typing import NamedTuple

from shardkv import aio
from shardkv.internal.connection import Connection
from shardkv.internal.history.instants import check_at, resolve
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.scans.plan import paths_of, plan_page
from shardkv.values import QueryOptions, Row, ScanOptions, row_of
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call
from shardkv_gateway.grpc.expressions import check_count, read_projection
from shardkv_gateway.grpc.values import read_key, write_row
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import project
from shardkv_proto.limits import BATCH_BYTES_MAX, ROW_BYTES_MAX
from shardkv_proto.records import Table
from shardkv_proto.v1 import kv_pb2 as kv

PAGE_BYTES_MAX = BATCH_BYTES_MAX

# What is held to make one reply: the rows as the nodes send them, and the page.
_SCAN_BYTES = 2 * BATCH_BYTES_MAX
_GETS_BYTES = 2 * ROW_BYTES_MAX


class _Gets(NamedTuple):
    table: Table
    positions: list[bytes]
    stale: bool
    at: int
    paths: list[Path]

    def write(self, result: kv.GetReply, stored: bytes) -> None:
        if not stored:
            return
        row = row_of(stored)
        if self.paths:
            picked = project(row, self.paths)
            row.clear()
            row.update(picked)
        write_row(result.row, row)


class Reads:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._dispatcher = connection.dispatcher
        self._db = aio.Database(lambda: connection)

    async def get(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        gets = self._plan_gets(table.record, requests.decode(kv.GetRequest, data))

        async def read() -> kv.GetReply:
            gets.write(reply := kv.GetReply(), await self._get(gets))
            return reply

        await call.send_read(read)

    async def get_many(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        gets = self._plan_gets(table.record, requests.decode(kv.GetManyRequest, data))
        sent = in_page = 0

        async def read() -> bytes:
            nonlocal in_page
            page, in_page = bytearray(), 0
            for stored in await self._dispatcher.get_first(
                gets.table, gets.positions[sent:], gets.stale, gets.at, ROW_BYTES_MAX
            ):
                await call.give_way(len(stored))
                encoded = _encode_result(gets, stored)
                if page and len(page) + len(encoded) > PAGE_BYTES_MAX:
                    break
                page += encoded
                in_page += 1
            return bytes(page)

        async with call.until_revoked(self._connection.feed):
            while sent < len(gets.positions):
                await call.send_read(read, _GETS_BYTES)
                sent += in_page

    async def scan(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        options = _scan_options(requests.decode(kv.ScanRequest, data))
        await call.send_read(
            lambda: _page(call, table._scan(plan_page, options, None)), _SCAN_BYTES
        )

    async def query(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        index, options = _query_options(requests.decode(kv.QueryRequest, data))
        await call.send_read(
            lambda: _page(call, table._query(index, options, None, page=True)), _SCAN_BYTES
        )

    async def count(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        options = _scan_options(requests.decode(kv.ScanRequest, data))
        await call.send(kv.CountReply(count=await table.count(**options)))

    async def query_count(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        index, options = _query_options(requests.decode(kv.QueryRequest, data))
        async with call.holding(_SCAN_BYTES):  # It may have to get the rows.
            count = await table.query_count(index, **options)
        await call.send(kv.CountReply(count=count))

    async def _table(self, call: Call, data: bytes) -> aio.Table:
        table = await self._db.table(requests.table_name(data))
        await call.give_way(len(data))
        return table

    def _plan_gets(self, table: Table, request: kv.GetRequest | kv.GetManyRequest) -> _Gets:
        if isinstance(request, kv.GetRequest):
            keys = [request.key]
        else:
            check_count(request.keys, requests.ITEMS_MAX, "the request", "keys")
            keys = [key.values for key in request.keys]
        schema, version = table.schema, 0
        positions = [drafts.position(schema, requests.key_in(schema, key)) for key in keys]
        if (at := requests.instant_of(request)) is not None:
            check_at(at, stale=request.stale)
            table, version = resolve(self._connection.feed, table, at)
        paths = paths_of(read_projection(request.fields, request.paths))
        return _Gets(table, positions, request.stale, version, paths)

    async def _get(self, gets: _Gets) -> bytes:
        if gets.at:
            return (await self._dispatcher.get_many(gets.table, gets.positions, False, gets.at))[0]
        result = self._dispatcher.network.loop.create_future()
        self._dispatcher.get(gets.table, gets.positions[0], gets.stale, result)
        stored: bytes = unwrap(await result)
        return stored


async def _page(call: Call, scan: aio.Scan[Row]) -> bytes:
    page, cursor = bytearray(), None
    async for row in scan:
        encoded = _encode_row(row)
        del row
        after = scan.cursor  # That of a query holds a long value in full.
        if page and len(page) + len(encoded) + len(after or "") > PAGE_BYTES_MAX:
            break
        page += encoded
        cursor = after
        await call.give_way(len(encoded))
    else:
        cursor = scan.cursor
    return bytes(page + kv.ScanReply(cursor=cursor or "").SerializeToString())


def _encode_row(row: Row) -> bytes:
    reply = kv.ScanReply()
    write_row(reply.rows.add(), row)
    return reply.SerializeToString()


def _encode_result(gets: _Gets, stored: bytes) -> bytes:
    reply = kv.GetManyReply()
    gets.write(reply.results.add(), stored)
    return reply.SerializeToString()


def _page_options(request: kv.ScanRequest | kv.QueryRequest) -> ScanOptions:
    return ScanOptions(
        **requests.range_of(request),
        fields=read_projection(request.fields, request.paths),
        reverse=request.reverse,
        limit=request.limit or None,
        cursor=request.cursor or None,
        stale=request.stale,
    )


def _scan_options(request: kv.ScanRequest) -> ScanOptions:
    options = _page_options(request)
    options["at"] = requests.instant_of(request)
    return options


def _query_options(request: kv.QueryRequest) -> tuple[str, QueryOptions]:
    within = read_key(request.within) or None
    return request.index, QueryOptions(**_page_options(request), within=within, wait=request.wait)
