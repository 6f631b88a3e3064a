"""BatchGetItem and BatchWriteItem.

A batch is checked whole before any of it is sent. Whatever is then unavailable comes back as
unprocessed, unless that is all of it.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from shardkv_gateway.dynamodb.capacity import (
    Consumed,
    ReturnCapacity,
    ReturnMetrics,
    capacities,
    collection_metrics,
    is_wanted,
)
from shardkv_gateway.dynamodb.errors import invalid
from shardkv_gateway.dynamodb.expressions import legacy
from shardkv_gateway.dynamodb.items import Projecting, rows_of, shown
from shardkv_gateway.dynamodb.shapes import Shape, TableName, fault, violations
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.values import read_item
from shardkv_gateway.dynamodb.writes import Write
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.sizes import item_size
from shardkv_proto.errors import Unavailable
from shardkv_proto.operations import Kind

GETS_MAX, WRITES_MAX = 100, 25
REPLY_BYTES_MAX = 16 << 20
_DUPLICATES = "Provided list of item keys contains duplicates"

T = TypeVar("T")


class KeysAndAttributes(Projecting, kw_only=True):
    keys: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    consistent_read: bool | None = None


class BatchGetItem(Shape):
    request_items: dict[TableName, KeysAndAttributes] | None = None
    return_consumed_capacity: ReturnCapacity | None = None


class PutRequest(Shape):
    item: dict[str, Any]


class DeleteRequest(Shape):
    key: dict[str, Any]


class WriteRequest(Shape):
    put_request: PutRequest | None = None
    delete_request: DeleteRequest | None = None

    def compile(self) -> Write:
        if self.put_request and not self.delete_request:
            return Write(Kind.PUT, read_item(self.put_request.item))
        if self.delete_request and not self.put_request:
            return Write(Kind.DELETE, read_item(self.delete_request.key))
        raise invalid("A WriteRequest must contain exactly one of PutRequest and DeleteRequest")


class BatchWriteItem(Shape):
    request_items: dict[TableName, list[WriteRequest]] | None = None
    return_consumed_capacity: ReturnCapacity | None = None
    return_item_collection_metrics: ReturnMetrics | None = None


async def get_items(store: Store, request: BatchGetItem) -> dict[str, Any]:
    tables = request.request_items or {}
    for name, each in tables.items():
        if len(each.keys) > GETS_MAX:
            raise violations(
                f"Value at 'RequestItems.{name}.member.Keys' failed to satisfy constraint: "
                f"Member must have length less than or equal to {GETS_MAX}"
            )
    _check_count("BatchGetItem", {name: each.keys for name, each in tables.items()}, GETS_MAX)
    legacy.check_unmixed(
        {"AttributesToGet": any(each.attributes_to_get for each in tables.values()) or None},
        {"ProjectionExpression": any(e.projection_expression for e in tables.values()) or None},
    )
    projections = {name: each.projection() for name, each in tables.items()}
    gets = []
    for name, each in tables.items():
        keys, view = list(map(read_item, each.keys)), await store.view(name)
        view.check_paths(projections[name])
        gets += [
            (name, view, given, view.schema.position(view.key(key)))
            for given, key in zip(each.keys, keys, strict=True)
        ]
    check_distinct([(view.name, position) for _, view, _, position in gets], _DUPLICATES)
    found = await _each(store.get(view, position) for _, view, _, position in gets)

    items: dict[str, list[Any]] = {name: [] for name in tables}
    left: dict[str, KeysAndAttributes] = {}
    consumed = {name: Consumed(view, name) for name, view, _, _ in gets}
    room = REPLY_BYTES_MAX
    for (name, _, key, _), stored in zip(gets, found, strict=True):
        row = fields_of(stored) if stored else {}
        if stored is None or (room := room - (size := item_size(row))) < 0:
            left.setdefault(name, replace(tables[name], keys=[])).keys.append(key)
            continue
        consumed[name].read(size, tables[name].consistent_read)
        if row:
            items[name].append(shown(row, projections[name]))
    reply = {"Responses": items, "UnprocessedKeys": left}
    return reply | capacities(consumed.values(), request.return_consumed_capacity)


async def write_items(store: Store, request: BatchWriteItem) -> dict[str, Any]:
    tables = request.request_items or {}
    if not all(1 <= len(each) <= WRITES_MAX for each in tables.values()):
        bounds = f"less than or equal to {WRITES_MAX}", "greater than or equal to 1"
        rules = ", ".join(f"Member must have length {bound}" for bound in bounds)
        raise violations(
            fault(tables, "requestItems", f"Map value must satisfy constraint: [{rules}]")
        )
    _check_count("BatchWriteItem", tables, WRITES_MAX)
    asked = [(name, each, each.compile()) for name in tables for each in tables[name]]
    views = {name: await store.view(name) for name in tables}
    counts = is_wanted(request.return_consumed_capacity)
    drafts = []
    for name, _, write in asked:
        view = views[name]
        view.key({n: write.fields.get(n) for n in view.key_names})  # A put has other words for it.
        drafts.append((view, write.draft(view, returns_old=counts)))
    check_distinct([(view.name, draft[0]) for view, draft in drafts], _DUPLICATES)
    reply: dict[str, Any] = {"UnprocessedItems": {}}
    if request.return_item_collection_metrics == "SIZE":
        written = [(views[name], write.fields) for name, _, write in asked]
        if metrics := await collection_metrics(store, written):
            reply["ItemCollectionMetrics"] = metrics

    outcomes = await _each(store.write(view, draft) for view, draft in drafts)
    consumed = {name: Consumed(view, name) for name, view in views.items()}
    for (name, each, write), outcome in zip(asked, outcomes, strict=True):
        if outcome is None:
            reply["UnprocessedItems"].setdefault(name, []).append(each)
        elif counts:
            consumed[name].write(*rows_of(write, outcome))
    return reply | capacities(consumed.values(), request.return_consumed_capacity)


def check_distinct(rows: Sequence[tuple[str, bytes]], refusal: str) -> None:
    """Each is a table's name and a position."""
    if len(set(rows)) < len(rows):
        raise invalid(refusal)


def _check_count(operation: str, tables: Mapping[str, Sequence[object]], most: int) -> None:
    if not tables:
        raise invalid(f"The requestItems parameter is required for {operation}")
    if sum(map(len, tables.values())) > most:
        raise invalid(f"Too many items requested for the {operation} call")


async def _each(calls: Iterable[Awaitable[T]]) -> list[T | None]:
    """None for each that was unavailable, and so had no effect."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    errors = [each for each in results if isinstance(each, BaseException)]
    for error in errors:
        if not isinstance(error, Unavailable):
            raise error
    if len(errors) == len(results):
        raise errors[0]
    return [None if isinstance(each, BaseException) else each for each in results]
