"""The Kv service: one call for each operation, for languages with no client library."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, TypeAlias
from uuid import UUID

import grpc
from google.protobuf.empty_pb2 import Empty

from shardkv import aio
from shardkv.internal.connection import Connection
from shardkv.internal.scans.plan import plan_page
from shardkv.internal.scans.reader import ScanReader
from shardkv.values import Row, ScanOptions
from shardkv_proto import errors
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.v1 import kv_pb2 as kv

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES: dict[type[errors.Error], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.ConditionFailed: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Denied: grpc.StatusCode.PERMISSION_DENIED,
}
_DETAILS_CHARACTERS_MAX = 500  # A status travels in a header, and headers are kept small.


class KvService:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._db = aio.Database(lambda: connection)

    async def Get(self, request: kv.GetRequest, context: _Context) -> kv.GetReply:
        async with self._table(request.table, context) as table:
            row = await table.get(list(map(_read, request.key)), stale=request.stale)
        return kv.GetReply(row=None if row is None else _row(row))

    async def Put(self, request: kv.PutRequest, context: _Context) -> kv.PutReply:
        async with self._table(request.table, context) as table:
            row = _read_fields(request.fields)
            version = await table.put(
                row,
                if_absent=request.if_absent,
                if_version=_if_version(request),
                ttl=request.ttl or None,
            )
        return kv.PutReply(version=version)

    async def Delete(self, request: kv.DeleteRequest, context: _Context) -> Empty:
        async with self._table(request.table, context) as table:
            await table.delete(list(map(_read, request.key)), if_version=_if_version(request))
        return Empty()

    async def Scan(self, request: kv.ScanRequest, context: _Context) -> kv.ScanReply:
        reply, size_bytes = kv.ScanReply(), 0
        async with self._table(request.table, context) as table:
            plan = plan_page(table.record, _scan_options(request))
            scan = aio.Scan(ScanReader(self._connection.dispatcher, plan))
            async for row in scan:
                reply.rows.append(message := _row(row))
                size_bytes += message.ByteSize()
                if size_bytes >= BATCH_BYTES_MAX:
                    break
        reply.cursor = scan.cursor or ""
        return reply

    @asynccontextmanager
    async def _table(self, name: str, context: _Context) -> AsyncIterator[aio.Table]:
        """A table, with errors in its use turned into gRPC statuses."""
        try:
            yield await self._db.table(name)
        except errors.Error as error:
            code = _CODES.get(type(error), grpc.StatusCode.UNKNOWN)
            await context.abort(code, str(error)[:_DETAILS_CHARACTERS_MAX])


def _if_version(request: kv.PutRequest | kv.DeleteRequest) -> int | None:
    return request.if_version if request.HasField("if_version") else None


def _scan_options(request: kv.ScanRequest) -> ScanOptions:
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
            case "list":
                return list(map(_read, value.list.items))
            case "mapping":
                return _read_fields(value.mapping.fields)
            case _:
                return getattr(value, kind)
    except (ValueError, OverflowError) as error:
        raise errors.InvalidRequest(f"a {kind} is malformed: {error}") from None


def _read_fields(fields: Mapping[str, kv.Value]) -> dict[str, Any]:
    return {name: _read(fields[name]) for name in sorted(fields)}


def _row(row: Row) -> kv.Row:
    message = kv.Row(version=row.version)
    if row.expiry_ms:
        message.expires_at.FromMilliseconds(row.expiry_ms)
    for name, value in row.items():
        _write(message.fields[name], value)
    return message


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
        case list():
            message.list.SetInParent()
            for item in value:
                _write(message.list.items.add(), item)
        case dict():
            message.mapping.SetInParent()
            for name, item in value.items():
                _write(message.mapping.fields[name], item)
