"""Requests to write, as the drafts that the client library sends."""

from collections.abc import AsyncIterator
from typing import NamedTuple, TypeAlias

from shardkv.internal.connection import Connection
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft
from shardkv.values import DeleteOptions
from shardkv_gateway.grpc import requests
from shardkv_gateway.grpc.calls import Call
from shardkv_gateway.grpc.expressions import check_count, read_actions, read_where
from shardkv_gateway.grpc.values import read_fields, read_time
from shardkv_proto.encoding.expiry import Expiry
from shardkv_proto.errors import Error, InvalidRequest
from shardkv_proto.records import Table
from shardkv_proto.v1 import kv_pb2 as kv

WriteRequest: TypeAlias = kv.PutRequest | kv.UpdateRequest | kv.DeleteRequest | kv.CheckRequest

_TTL_CHARACTERS_MAX = 200


class Drafted(NamedTuple):
    table: Table
    draft: Draft
    request_id: str
    returns_old: bool


def draft(table: Table, request: WriteRequest) -> Drafted:
    schema, returns_old = table.schema, getattr(request, "return_old", False)
    conditions = DeleteOptions(
        where=read_where(request.where),
        if_version=request.if_version if request.HasField("if_version") else None,
    )
    match request:
        case kv.PutRequest():
            row, ttl = read_fields(request.fields), _expiry(request)
            made = drafts.put(
                schema, row, returns_old, if_absent=request.if_absent, ttl=ttl, **conditions
            )
        case kv.UpdateRequest():
            key, changes = requests.key_in(schema, request.key), read_actions(request.actions)
            made = drafts.update(
                schema, key, upsert=request.upsert, ttl=_expiry(request), **conditions, **changes
            )
        case kv.DeleteRequest():
            key = requests.key_in(schema, request.key)
            made = drafts.delete(schema, key, returns_old, **conditions)
        case kv.CheckRequest():
            key = requests.key_in(schema, request.key)
            made = drafts.check(schema, key, if_absent=request.if_absent, **conditions)
    return Drafted(table, made, getattr(request, "request_id", ""), returns_old)


async def draft_each(
    call: Call, connection: Connection, writes: list[bytes], *, takes_checks: bool = False
) -> AsyncIterator[Drafted | Error]:
    """Of encoded `Write`s. A table is looked up once, even one that is not there."""
    tables: dict[str, Table | Error] = {}
    for data in writes:
        try:
            await call.give_way(len(data))
            if (name := _request_in(data, takes_checks).table) not in tables:
                tables[name] = await _find(connection, name)
                await call.give_way(len(data))
            table = tables[name]
            result = (
                table if isinstance(table, Error) else draft(table, _request_in(data, takes_checks))
            )
        except Error as error:
            error.__context__ = None
            result = error.with_traceback(None)  # Both hold the decoded request.
        yield result


async def draft_all(
    call: Call, connection: Connection, writes: list[bytes], *, takes_checks: bool = False
) -> list[Drafted]:
    """Raises for the first that is bad, with its index."""
    drafted: list[Drafted] = []
    async for each in draft_each(call, connection, writes, takes_checks=takes_checks):
        if isinstance(each, Error):
            each.index = len(drafted)
            raise each
        drafted.append(each)
    return drafted


async def _find(connection: Connection, name: str) -> Table | Error:
    try:
        return await connection.table(name)
    except Error as error:
        return error


def _request_in(data: bytes, takes_checks: bool) -> WriteRequest:
    write = requests.decode(kv.Write, data)
    if (kind := write.WhichOneof("kind")) is None:
        raise InvalidRequest("the write has no kind set")
    if kind == "check" and not takes_checks:
        raise InvalidRequest("a check guards the other writes, so it is only for Transact")
    request: WriteRequest = getattr(write, kind)
    return request


def _expiry(request: kv.PutRequest | kv.UpdateRequest) -> Expiry | None:
    if not request.HasField("expires_at"):
        check_count(request.ttl, _TTL_CHARACTERS_MAX, "the ttl", "characters")
        return request.ttl or None
    if request.ttl:
        raise InvalidRequest("give `ttl` or `expires_at`, not both")
    return read_time(request.expires_at)
