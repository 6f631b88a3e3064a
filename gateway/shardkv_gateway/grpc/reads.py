"""Gets, scans, queries and counts.

Encoded replies, one after another, read as one reply with all of their fields. So a page is
measured exactly as it grows, and only one row at a time is held as a message.
"""

from typing import NamedTuple, cast

from shardkv import aio
from shardkv.internal.connection import Connection
from shardkv.internal.history.instants import check_at, resolve
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.scans.plan import page_limit, paths_of, plan_page
from shardkv.internal.transactions.attempt import Attempt, check_present
from shardkv.values import QueryOptions, Row, ScanOptions, row_of
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call
from shardkv_gateway.grpc.expressions import check_count, read_projection
from shardkv_gateway.grpc.read_tokens import token_of
from shardkv_gateway.grpc.values import read_key, write_row
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import project
from shardkv_proto.limits import BATCH_BYTES_MAX, ROW_BYTES_MAX
from shardkv_proto.records import Table
from shardkv_proto.v1 import kv_pb2 as kv

PAGE_BYTES_MAX = BATCH_BYTES_MAX

# What is held to make one reply: the rows as the nodes send them, and the page.
_SCAN_BYTES = 2 * BATCH_BYTES_MAX
_GETS_BYTES = 2 * ROW_BYTES_MAX

_COUNT_IN_TRANSACTION = "a count gives no read token: for a transaction, read the rows"


class _Gets(NamedTuple):
    table: Table
    positions: list[bytes]
    stale: bool
    at: int
    paths: list[Path]
    for_transaction: bool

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
            stored, token = await self._get(gets)
            gets.write(reply := kv.GetReply(read_token=token), stored)
            return reply

        await call.send_read(read)

    async def get_many(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        gets = self._plan_gets(table.record, requests.decode(kv.GetManyRequest, data))
        sent = in_page = 0

        async def read() -> bytes:
            nonlocal in_page
            page, in_page = bytearray(), 0
            rows, token = await self._get_first(gets, sent)
            for stored in rows:
                await call.give_way(len(stored))
                encoded = _encode_result(gets, stored)
                if page and len(page) + len(encoded) > PAGE_BYTES_MAX:
                    break
                page += encoded
                in_page += 1
            return bytes(page + kv.GetManyReply(read_token=token).SerializeToString())

        async with call.while_in_force():
            while sent < len(gets.positions):
                await call.send_read(read, _GETS_BYTES)
                sent += in_page

    async def scan(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        options, for_transaction = _scan_options(requests.decode(kv.ScanRequest, data))

        async def read() -> bytes:
            if not for_transaction:
                return await _page(call, table._scan(plan_page, options, None))
            transaction, options["limit"] = self._begin(), page_limit(options["limit"])
            return await _page(call, transaction.scan(table, **options), transaction._attempt)

        await call.send_read(read, _SCAN_BYTES)

    async def query(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        index, options, for_transaction = _query_options(requests.decode(kv.QueryRequest, data))

        async def read() -> bytes:
            if not for_transaction:
                return await _page(call, table._query(index, options, None, page=True))
            transaction = self._begin()
            lookup = transaction.query(table, index, **options)
            return await _page(call, lookup, transaction._attempt)

        await call.send_read(read, _SCAN_BYTES)

    async def count(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        options, for_transaction = _scan_options(requests.decode(kv.ScanRequest, data))
        if for_transaction:
            raise InvalidRequest(_COUNT_IN_TRANSACTION)
        await call.send(kv.CountReply(count=await table.count(**options)))

    async def query_count(self, call: Call, data: bytes) -> None:
        table = await self._table(call, data)
        index, options, for_transaction = _query_options(requests.decode(kv.QueryRequest, data))
        if for_transaction:
            raise InvalidRequest(_COUNT_IN_TRANSACTION)
        async with call.holding(_SCAN_BYTES):  # It may have to get the rows.
            count = await table.query_count(index, **options)
        await call.send(kv.CountReply(count=count))

    def _begin(self) -> aio.Transaction:
        """It is only read in, and then dropped."""
        (transaction := self._db.transaction())._enter()
        return transaction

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
        at = requests.instant_of(request)
        if request.for_transaction:
            check_present(request.stale, at)
        if at is not None:
            check_at(at, stale=request.stale)
            table, version = resolve(self._connection.feed, table, at)
        paths = paths_of(read_projection(request.fields, request.paths))
        return _Gets(table, positions, request.stale, version, paths, request.for_transaction)

    async def _get_first(self, gets: _Gets, start: int) -> tuple[list[bytes], bytes]:
        """Some stored rows from `start` on, and their read token if one is wanted."""
        table, positions = gets.table, gets.positions[start:]
        if gets.for_transaction:
            attempt = Attempt(self._dispatcher)
            return await attempt.get_first(table, positions, ROW_BYTES_MAX), token_of(attempt)
        rows = self._dispatcher.get_first(table, positions, gets.stale, gets.at, ROW_BYTES_MAX)
        return await rows, b""

    async def _get(self, gets: _Gets) -> tuple[bytes, bytes]:
        """As `_get_first`, for one key, which can travel with other callers'."""
        if gets.for_transaction:
            attempt = Attempt(self._dispatcher)
            return await attempt.get(gets.table, gets.positions[0]), token_of(attempt)
        if gets.at:
            return (await self._get_first(gets, 0))[0][0], b""
        result = self._dispatcher.network.loop.create_future()
        self._dispatcher.get(gets.table, gets.positions[0], gets.stale, result)
        return unwrap(await result), b""


async def _page(call: Call, scan: aio.Scan[Row], attempt: Attempt | None = None) -> bytes:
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
    token = token_of(attempt) if attempt else b""
    return bytes(page + kv.ScanReply(cursor=cursor or "", read_token=token).SerializeToString())


def _encode_row(row: Row) -> bytes:
    reply = kv.ScanReply()
    write_row(reply.rows.add(), row)
    return reply.SerializeToString()


def _encode_result(gets: _Gets, stored: bytes) -> bytes:
    reply = kv.GetManyReply()
    gets.write(reply.results.add(), stored)
    return reply.SerializeToString()


def _page_options(request: kv.ScanRequest | kv.QueryRequest) -> ScanOptions:
    return cast(ScanOptions, requests.range_of(request)) | ScanOptions(
        fields=read_projection(request.fields, request.paths),
        reverse=request.reverse,
        limit=request.limit or None,
        cursor=request.cursor or None,
        stale=request.stale,
    )


def _scan_options(request: kv.ScanRequest) -> tuple[ScanOptions, bool]:
    options = _page_options(request)
    options["at"] = requests.instant_of(request)
    return options, request.for_transaction


def _query_options(request: kv.QueryRequest) -> tuple[str, QueryOptions, bool]:
    options = cast(QueryOptions, _page_options(request))
    options["within"], options["wait"] = read_key(request.within) or None, request.wait
    return request.index, options, request.for_transaction
