"""The Kv service: one call for each operation, for languages with no client library."""

import asyncio
import re
import reprlib
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message
from google.protobuf.wrappers_pb2 import StringValue

from shardkv import aio
from shardkv.internal.connection import Connection
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft, unwrap
from shardkv.internal.scans.plan import plan_page
from shardkv.values import Row, ScanOptions
from shardkv_gateway.grpc.tunnel import Context
from shardkv_proto import errors
from shardkv_proto.encoding.decimals import EXACT, exact_decimal
from shardkv_proto.encoding.rows import fit_one_set
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.limits import BATCH_BYTES_MAX, CONDITIONS_MAX, ROW_BYTES_MAX
from shardkv_proto.operations import Outcome
from shardkv_proto.v1 import kv_pb2 as kv

M = TypeVar("M", bound=Message)

_LARGE_BYTES = 64 << 10  # A message that may take long enough to convert for others to notice.
_SLACK_BYTES = 1 << 10  # For what a request holds beside its row.
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([Ee][+-]?[0-9]+)?")

_CODES: dict[type[errors.Error], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.ConditionFailed: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.HistoryGone: grpc.StatusCode.OUT_OF_RANGE,
    errors.Denied: grpc.StatusCode.PERMISSION_DENIED,
}
_DETAILS_CHARACTERS_MAX = 500  # A status travels in a header, and headers are kept small.


class KvService:
    """A decoded request can take fifty times its size, so none is kept while its call waits."""

    def __init__(self, connection: Connection) -> None:
        self._dispatcher = connection.dispatcher
        self._db = aio.Database(lambda: connection)
        self._turn = asyncio.Lock()

    def add_to(self, server: grpc.aio.Server) -> None:
        methods = {"Get": self._get, "Put": self._put, "Delete": self._delete, "Scan": self._scan}
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.unary_unary_rpc_method_handler(partial(self._call, method))
            for name, method in methods.items()
        }
        service = kv.DESCRIPTOR.services_by_name["Kv"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def _call(
        self, method: Callable[[aio.Table, bytes], Awaitable[object]], data: bytes, context: Context
    ) -> object:
        try:
            _check_size(data)
            table = await self._db.table(_decode(StringValue, data).value)  # Each one's field 1.
            await self._give_way(len(data))
            return await method(table, data)
        except errors.Error as error:
            code = _CODES.get(type(error), grpc.StatusCode.UNKNOWN)
            details = str(error)[:_DETAILS_CHARACTERS_MAX]
        # Out here, so that the error's traceback, which holds the decoded request, is let go.
        return await context.abort(code, details)

    async def _give_way(self, size_bytes: int) -> None:
        """Large messages are converted one to a turn of the loop, so that the server is heard."""
        if size_bytes > _LARGE_BYTES:
            async with self._turn:
                await asyncio.sleep(0)

    async def _get(self, table: aio.Table, data: bytes) -> kv.GetReply:
        request = _decode(kv.GetRequest, data)
        key, stale = _key(table.schema, request), request.stale
        del request
        reply = kv.GetReply()
        if (row := await table.get(key, stale=stale)) is not None:
            _write_row(reply.row, row)
        return reply

    async def _put(self, table: aio.Table, data: bytes) -> kv.PutReply:
        outcome = await self._write(table, _put(table.schema, _decode(kv.PutRequest, data)))
        return kv.PutReply(version=outcome.version)

    async def _delete(self, table: aio.Table, data: bytes) -> Empty:
        await self._write(table, _delete(table.schema, _decode(kv.DeleteRequest, data)))
        return Empty()

    async def _write(self, table: aio.Table, draft: Draft) -> Outcome:
        result: asyncio.Future[Outcome | errors.Error] = asyncio.Future()
        self._dispatcher.write(table.record, draft, None, result)
        return unwrap(await result)

    async def _scan(self, table: aio.Table, data: bytes) -> bytes:
        """Encoded replies, one after another, read as one reply with all of their fields."""
        options = _scan_options(_decode(kv.ScanRequest, data))
        scan, page, cursor = table._scan(plan_page, options, None), bytearray(), None
        async for row in scan:
            encoded = _encode_row(row)
            del row
            if page and len(page) + len(encoded) > BATCH_BYTES_MAX:
                break
            page += encoded
            cursor = scan.cursor
            await self._give_way(len(encoded))
        else:
            cursor = scan.cursor
        return bytes(page + kv.ScanReply(cursor=cursor or "").SerializeToString())


def _check_size(data: bytes) -> None:
    """Refuse what no row could fill, before decoding spends time and memory on each value.

    The densest values, such as nulls, end in a zero byte. Each zero stands for a byte of the row.
    """
    if data.count(0) > ROW_BYTES_MAX + _SLACK_BYTES:
        raise errors.InvalidRequest(
            f"the request is {len(data):,} bytes, and holds more than the row limit of 1 MiB"
        )


def _decode(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise errors.InvalidRequest("the request is malformed: kv.proto defines it") from None


def _key(schema: Schema, request: kv.GetRequest | kv.DeleteRequest) -> list[Any]:
    if len(request.key) != len(schema.columns):
        raise schema.wrong_arity(len(request.key))
    return list(map(_read, request.key))


def _put(schema: Schema, request: kv.PutRequest) -> Draft:
    row = _read_fields(request.fields)
    return drafts.put(
        schema,
        row,
        if_absent=request.if_absent,
        if_version=_if_version(request),
        ttl=request.ttl or None,
    )


def _delete(schema: Schema, request: kv.DeleteRequest) -> Draft:
    return drafts.delete(schema, _key(schema, request), if_version=_if_version(request))


def _if_version(request: kv.PutRequest | kv.DeleteRequest) -> int | None:
    return request.if_version if request.HasField("if_version") else None


def _scan_options(request: kv.ScanRequest) -> ScanOptions:
    if len(request.where) > CONDITIONS_MAX:
        raise errors.InvalidRequest(
            f"the filter has {len(request.where):,} conditions; the limit is {CONDITIONS_MAX}"
        )
    return ScanOptions(
        prefix=list(map(_read, request.prefix)),
        gt=_read(request.gt),
        gte=_read(request.gte),
        lt=_read(request.lt),
        lte=_read(request.lte),
        where=[(where.field, where.operator, _read(where.value)) for where in request.where],
        reverse=request.reverse,
        limit=request.limit or None,
        cursor=request.cursor or None,
    )


def _read(value: kv.Value) -> Any:
    kind = value.WhichOneof("kind")
    try:
        match kind:
            case None:
                return None
            case "timestamp":
                return value.timestamp.ToDatetime(UTC)
            case "uuid":
                return UUID(value.uuid)
            case "decimal":
                return _read_decimal(value.decimal)
            case "list":
                return _read_items(value.list, kind)
            case "set":
                return _read_set(value.set)
            case "mapping":
                return _read_fields(value.mapping.fields)
            case _:
                return getattr(value, kind)
    except (ValueError, OverflowError) as error:
        raise errors.InvalidRequest(f"a {kind} is malformed: {error}") from None


def _read_decimal(text: str) -> Decimal:
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"{reprlib.repr(text)} is not a number such as 19.90 or -1.5E+30")
    return exact_decimal(text)


def _read_items(message: kv.List, kind: str) -> list[Any]:
    if len(message.items) > ROW_BYTES_MAX:
        raise errors.InvalidRequest(f"a {kind} holds more than the row limit of 1 MiB")
    return list(map(_read, message.items))


def _read_set(message: kv.List) -> set[Any]:
    """The kinds are checked first, since Python would take true for a repeat of 1."""
    elements = _read_items(message, "set")
    if not fit_one_set(elements):
        raise ValueError("its elements are not of one kind that a set can hold")
    return set(elements)


def _read_fields(fields: Mapping[str, kv.Value]) -> dict[str, Any]:
    return {name: _read(fields[name]) for name in sorted(fields)}


def _encode_row(row: Row) -> bytes:
    reply = kv.ScanReply()
    _write_row(reply.rows.add(), row)
    return reply.SerializeToString()


def _write_row(message: kv.Row, row: Row) -> None:
    message.version = row.version
    if row.expiry_ms:
        message.expires_at.FromMilliseconds(row.expiry_ms)
    for name, value in row.items():
        _write(message.fields[name], value)


def _write(message: kv.Value, value: object) -> None:
    """Fill a message in place, since nested messages are otherwise copied at every level."""
    match value:
        case bool():
            message.boolean = value
        case int():
            message.integer = value
        case float():
            message.real = value
        case str():
            message.text = value
        case bytes():
            message.binary = value
        case datetime():
            message.timestamp.FromDatetime(value)
        case UUID():
            message.uuid = str(value)
        case Decimal():
            message.decimal = EXACT.to_sci_string(value)
        case set():
            message.set.SetInParent()
            for element in sorted(value):
                _write(message.set.items.add(), element)
        case list():
            message.list.SetInParent()
            for item in value:
                _write(message.list.items.add(), item)
        case dict():
            message.mapping.SetInParent()
            for name, item in value.items():
                _write(message.mapping.fields[name], item)
