"""The operations, and the one way in."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from shardkv.aio import Database
from shardkv.internal.connection import Connection
from shardkv_gateway.confinement import CACHED_MAX, Confinements
from shardkv_gateway.dynamodb import account, batches, items, queries, shapes, transactions, ttl
from shardkv_gateway.dynamodb.errors import ApiError, translated
from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.streams import operations as streams
from shardkv_gateway.dynamodb.tables import (
    changes,
    definitions,
    descriptions,
    extras,
    recovery,
    tags,
)
from shardkv_proto import access
from shardkv_proto.access import Role
from shardkv_proto.errors import Denied, Error
from shardkv_proto.records import Token

_encode = msgspec.json.Encoder().encode


class Operation(NamedTuple):
    role: Role
    request: type[Shape]
    run: Callable[[Store, Any], Awaitable[dict[str, Any]]]


OPERATIONS: dict[str, Operation] = {
    "GetItem": Operation("read", items.GetItem, items.get_item),
    "PutItem": Operation("write", items.PutItem, items.put_item),
    "UpdateItem": Operation("write", items.UpdateItem, items.update_item),
    "DeleteItem": Operation("write", items.DeleteItem, items.delete_item),
    "BatchGetItem": Operation("read", batches.BatchGetItem, batches.get_items),
    "BatchWriteItem": Operation("write", batches.BatchWriteItem, batches.write_items),
    "Query": Operation("read", queries.Query, queries.query),
    "Scan": Operation("read", queries.Scan, queries.scan),
    "TransactGetItems": Operation("read", transactions.TransactGetItems, transactions.get_items),
    "TransactWriteItems": Operation(
        "write", transactions.TransactWriteItems, transactions.write_items
    ),
    "CreateTable": Operation("admin", definitions.CreateTable, changes.create_table),
    "UpdateTable": Operation("admin", definitions.UpdateTable, changes.update_table),
    "DeleteTable": Operation("admin", definitions.OfTable, changes.delete_table),
    "DescribeTable": Operation("read", definitions.OfTable, descriptions.describe_table),
    "ListTables": Operation("read", descriptions.ListTables, descriptions.list_tables),
    "TagResource": Operation("admin", tags.TagResource, tags.tag),
    "UntagResource": Operation("admin", tags.UntagResource, tags.untag),
    "ListTagsOfResource": Operation("read", tags.OfResource, tags.list_tags),
    "DescribeContinuousBackups": Operation("read", definitions.OfTable, recovery.describe_backups),
    "UpdateContinuousBackups": Operation("admin", recovery.UpdateBackups, recovery.update_backups),
    "DescribeContributorInsights": Operation(
        "read", extras.DescribeInsights, extras.describe_insights
    ),
    "DescribeKinesisStreamingDestination": Operation(
        "read", definitions.OfTable, extras.describe_kinesis
    ),
    "DescribeLimits": Operation("read", Shape, account.describe_limits),
    "DescribeEndpoints": Operation("read", Shape, account.describe_endpoints),
    "UpdateTimeToLive": Operation("admin", ttl.UpdateTimeToLive, ttl.update_time_to_live),
    "DescribeTimeToLive": Operation("read", ttl.DescribeTimeToLive, ttl.describe_time_to_live),
    "ListStreams": Operation("read", streams.ListStreams, streams.list_streams),
    "DescribeStream": Operation("read", streams.DescribeStream, streams.describe_stream),
    "GetShardIterator": Operation("read", streams.GetShardIterator, streams.get_shard_iterator),
    "GetRecords": Operation("read", streams.GetRecords, streams.get_records),
}

_PARTIQL = ("ExecuteStatement", "BatchExecuteStatement", "ExecuteTransaction")


def operation_named(name: str) -> Operation:
    """The name is what follows the dot in `X-Amz-Target`."""
    if operation := OPERATIONS.get(name):
        return operation
    what = f"PartiQL ({name})" if name in _PARTIQL else f"the operation {name[:100]!r}"
    raise ApiError("UnknownOperationException", f"shardkv does not support {what}")


class Api:
    def __init__(self, db: Database, confinements: Confinements | None = None) -> None:
        """It needs `confinements` if any token may be limited."""
        self._store = Store(db)
        self._confinements = confinements
        self._store_on = lru_cache(CACHED_MAX)(self._confined_store)

    async def call(self, name: str, body: bytes, token: Token | None = None) -> bytes:
        """JSON in, and JSON out. Raises `ApiError`."""
        role, request, run = operation_named(name)
        store = self._store
        try:
            if token and token.tables:
                assert self._confinements
                store = self._store_on(self._confinements.of(token).connection)
                role = access.needed_for("CreateOwn") if name == "CreateTable" else role
            if token and not access.includes(token.role, role):
                if name == "CreateTable":
                    await changes.refuse_if_exists(
                        store, shapes.decode(definitions.CreateTable, body)
                    )
                raise Denied(
                    f"{name} needs the {role} role, "
                    f"and token {token.name!r} has the {token.role} role"
                )
            return _encode(await run(store, shapes.decode(request, body)))
        except Error as error:
            raise translated(error) from error

    def _confined_store(self, connection: Connection) -> Store:
        return Store(Database(lambda: connection), self._store)
