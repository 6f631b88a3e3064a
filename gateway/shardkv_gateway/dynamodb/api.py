"""The operations, and the one way in."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from shardkv.aio import Database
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
from shardkv_proto.access import Role
from shardkv_proto.errors import Error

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
    def __init__(self, db: Database) -> None:
        self._store = Store(db)

    async def call(self, name: str, body: bytes) -> bytes:
        """JSON in, and JSON out. Raises `ApiError`. The caller has checked the operation's role."""
        _, request, run = operation_named(name)
        try:
            return _encode(await run(self._store, shapes.decode(request, body)))
        except Error as error:
            raise translated(error) from error
