"""GetItem, PutItem, UpdateItem and DeleteItem."""

from typing import Any, Literal

from shardkv_gateway.dynamodb.capacity import (
    Consumed,
    ReturnCapacity,
    ReturnMetrics,
    Row,
    collection_metrics,
    is_wanted,
)
from shardkv_gateway.dynamodb.errors import invalid
from shardkv_gateway.dynamodb.expressions import legacy, paths
from shardkv_gateway.dynamodb.expressions.placeholders import Placeholders
from shardkv_gateway.dynamodb.shapes import Shape, TableName
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.values import Item, read_item, show_item
from shardkv_gateway.dynamodb.views import View
from shardkv_gateway.dynamodb.writes import Conditional, Write
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.sizes import item_size
from shardkv_proto.errors import TAKEN, ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import project
from shardkv_proto.expressions.tree import Remove
from shardkv_proto.operations import Kind, Outcome, Status


class Projecting(Shape, kw_only=True):
    attributes_to_get: legacy.AttributesToGet | None = None
    projection_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None

    def projection(self) -> list[Path] | None:
        names, text = self.expression_attribute_names, self.projection_expression
        if names is None and text is None and self.attributes_to_get is None:
            return None
        texts = {"ProjectionExpression": text}
        legacy.check_unmixed({"AttributesToGet": self.attributes_to_get}, texts)
        placeholders = Placeholders(names, None, texts)
        projection = paths.projection(placeholders) or legacy.projection(self.attributes_to_get)
        placeholders.check_all_used()
        return projection


class GetItem(Projecting, kw_only=True):
    table_name: TableName
    key: dict[str, Any]
    consistent_read: bool | None = None
    return_consumed_capacity: ReturnCapacity | None = None


class _WriteItem(Conditional, kw_only=True):
    expected: legacy.Expected | None = None
    conditional_operator: legacy.Joiner | None = None
    return_consumed_capacity: ReturnCapacity | None = None
    return_item_collection_metrics: ReturnMetrics | None = None
    return_values: Literal["ALL_NEW", "UPDATED_OLD", "ALL_OLD", "NONE", "UPDATED_NEW"] | None = None

    def legacy_parameters(self) -> dict[str, Any]:
        return {"Expected": self.expected, "ConditionalOperator": self.conditional_operator}

    def compile(self, kind: Kind, item_or_key: dict[str, Any]) -> Write:
        if kind != Kind.UPDATE:
            if self.return_values not in (None, "NONE", "ALL_OLD"):
                raise invalid("ReturnValues can only be ALL_OLD or NONE")
            if self.expected is None and self.conditional_operator is None:
                return super().compile(kind, item_or_key)
        legacy.check_unmixed(self.legacy_parameters(), self.texts())
        write = super().compile(kind, item_or_key)
        if write.where is None:
            write.where = legacy.expected(self.expected, self.conditional_operator)
        return write


class PutItem(_WriteItem, kw_only=True):
    item: dict[str, Any]


class DeleteItem(_WriteItem, kw_only=True):
    key: dict[str, Any]


class UpdateItem(_WriteItem, kw_only=True):
    key: dict[str, Any]
    update_expression: str | None = None
    attribute_updates: dict[str, legacy.AttributeUpdate] | None = None

    def texts(self) -> dict[str, str | None]:
        return {"UpdateExpression": self.update_expression, **super().texts()}

    def legacy_parameters(self) -> dict[str, Any]:
        return {"AttributeUpdates": self.attribute_updates, **super().legacy_parameters()}


def shown(row: Row, projection: list[Path] | None) -> Item:
    return show_item(row if projection is None else project(row, projection))


async def get_item(store: Store, request: GetItem) -> dict[str, Any]:
    key, projection = read_item(request.key), request.projection()
    view = await store.view(request.table_name)
    if projection:
        view.check_paths(projection)
    stored = await store.get(view, view.schema.position(view.key(key)))
    row = fields_of(stored) if stored else {}
    reply: dict[str, Any] = {"Item": shown(row, projection)} if row else {}
    if is_wanted(request.return_consumed_capacity):
        consumed = Consumed(view, request.table_name)
        consumed.read(item_size(row), request.consistent_read)
        reply["ConsumedCapacity"] = consumed.show(request.return_consumed_capacity)
    return reply


async def put_item(store: Store, request: PutItem) -> dict[str, Any]:
    return await _write(store, request, request.compile(Kind.PUT, request.item))


async def delete_item(store: Store, request: DeleteItem) -> dict[str, Any]:
    return await _write(store, request, request.compile(Kind.DELETE, request.key))


async def update_item(store: Store, request: UpdateItem) -> dict[str, Any]:
    write = request.compile(Kind.UPDATE, request.key)
    if not request.attribute_updates:
        return await _write(store, request, write)
    write.update = legacy.update(request.attribute_updates)
    try:
        return await _write(store, request, write)
    except InvalidRequest as error:
        if error.code != "wrong_type":
            raise
        raise invalid("Type mismatch for attribute to update") from None


async def _write(store: Store, request: _WriteItem, write: Write) -> dict[str, Any]:
    view = await store.view(request.table_name)
    wanted, counts = request.return_values or "NONE", is_wanted(request.return_consumed_capacity)
    draft = write.draft(view, returns_old=counts or wanted.endswith("OLD"))
    reply: dict[str, Any] = {}
    if request.return_item_collection_metrics == "SIZE" and view.has_local_index:
        metrics = await collection_metrics(store, [(view, write.fields)])
        reply["ItemCollectionMetrics"] = metrics[view.name][0]
    try:
        outcome = await store.write(view, draft)
    except ConditionFailed as error:
        raise error if error.code == TAKEN else write.failure(error.row) from None
    except NotFound:
        if not write.update or write.update.upsert:
            raise
        await store.view(view.name)  # It is the item that is missing, unless this raises.
        outcome = Outcome(Status.NOT_FOUND)
    if counts or wanted != "NONE":
        reply |= _effects(view, request, write, *rows_of(write, outcome))
    return reply


def rows_of(write: Write, outcome: Outcome) -> tuple[Row, Row]:
    """The row before, if the draft asked for it, and the row after."""
    old = fields_of(outcome.detail.old) if outcome.detail and outcome.detail.old else {}
    if write.kind == Kind.PUT:
        return old, write.fields
    return old, fields_of(outcome.value) if outcome.value else {}


def _effects(view: View, request: _WriteItem, write: Write, old: Row, new: Row) -> dict[str, Any]:
    reply: dict[str, Any] = {}
    if (wanted := request.return_values or "NONE") != "NONE":
        row, changed = old if wanted.endswith("OLD") else new, None
        if write.update and wanted.startswith("UPDATED"):
            # What a removal leaves at its place in a list has not been updated.
            actions = write.update.actions
            changed = [e.path for e in actions if row is old or not isinstance(e, Remove)]
        if attributes := shown(row, changed):
            reply["Attributes"] = attributes
    if is_wanted(request.return_consumed_capacity):
        consumed = Consumed(view, request.table_name)
        consumed.write(old, new)
        reply["ConsumedCapacity"] = consumed.show(request.return_consumed_capacity)
    return reply
