"""The operations, and the one way in."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from shardkv.aio import Database
from shardkv_gateway.dynamodb import shapes, ttl
from shardkv_gateway.dynamodb.errors import ApiError, translated
from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.streams import operations as streams
from shardkv_proto.access import Role
from shardkv_proto.errors import Error

_encode = msgspec.json.Encoder().encode


class Operation(NamedTuple):
    role: Role
    request: type[Shape]
    run: Callable[[Store, Any], Awaitable[dict[str, Any]]]


OPERATIONS: dict[str, Operation] = {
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
