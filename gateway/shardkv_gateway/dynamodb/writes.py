"""One item's write, alone, in a batch or in a transaction: from its request to a client's draft."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft
from shardkv_gateway.dynamodb.errors import EMPTY_INDEX_KEY, ApiError, invalid, invalid_parameter
from shardkv_gateway.dynamodb.expressions import conditions, updates
from shardkv_gateway.dynamodb.expressions.placeholders import Placeholders
from shardkv_gateway.dynamodb.shapes import Shape, TableName
from shardkv_gateway.dynamodb.values import read_item, show_item
from shardkv_gateway.dynamodb.views import View
from shardkv_proto.encoding.sizes import GROWTH_MAX, item_size
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.tree import Action, Condition, Set, Update, Value
from shardkv_proto.operations import Kind

CONDITION_FAILED = "The conditional request failed"
_TOO_LARGE = "Item size has exceeded the maximum allowed size"


class Conditional(Shape, kw_only=True):
    table_name: TableName
    condition_expression: str | None = None
    expression_attribute_names: dict[str, str] | None = None
    expression_attribute_values: dict[str, Any] | None = None
    return_values_on_condition_check_failure: Literal["ALL_OLD", "NONE"] | None = None

    def texts(self) -> dict[str, str | None]:
        return {"ConditionExpression": self.condition_expression}

    def compile(self, kind: Kind, item_or_key: dict[str, Any]) -> "Write":
        write = Write(kind, read_item(item_or_key))
        write.shows_failure = self.return_values_on_condition_check_failure == "ALL_OLD"
        names, values = self.expression_attribute_names, self.expression_attribute_values
        if kind == Kind.UPDATE or (names, values, self.condition_expression) != (None, None, None):
            placeholders = Placeholders(names, values, self.texts())
            if kind == Kind.UPDATE:
                write.update = updates.update(placeholders) or updates.update_of(())
            write.where = conditions.condition(placeholders, "ConditionExpression")
            placeholders.check_all_used()
        return write


@dataclass(slots=True)
class Write:
    kind: Kind
    fields: dict[str, Any]  # A put's item, or else the key.
    where: Condition | None = None
    update: Update | None = None
    shows_failure: bool = False  # A failed condition comes with the item.

    def draft(self, view: View, returns_old: bool = False) -> Draft:
        """Call it once. It gives the fields and the update the types of the table's columns."""
        if self.kind == Kind.PUT:
            return self._put(view, returns_old)
        key = view.key(self.fields)
        self.fields = dict(zip(view.key_names, key, strict=True))
        if self.update:
            actions = tuple([_fitted(view, action) for action in self.update.actions])
            self.update = replace(self.update, actions=actions)
            return drafts.update(view.schema, key, returns_old, self.update, where=self.where)
        if self.kind == Kind.CHECK:
            return drafts.check(view.schema, key, where=self.where)
        return drafts.delete(view.schema, key, returns_old, where=self.where)

    def _put(self, view: View, returns_old: bool) -> Draft:
        view.fit_item(self.fields)
        try:
            draft = drafts.put(view.schema, self.fields, returns_old, where=self.where)
        except InvalidRequest as error:
            raise invalid(_TOO_LARGE) if error.code == "item_size" else error from None
        most = view.item_bytes_max
        if most and GROWTH_MAX * len(draft[2]) > most and item_size(self.fields) > most:
            raise invalid(_TOO_LARGE)
        return draft

    def shown_on_failure(self, row: dict[str, Any] | None) -> dict[str, Any]:
        return {"Item": show_item(row)} if row and self.shows_failure else {}

    def failure(self, row: dict[str, Any] | None) -> ApiError:
        shown = self.shown_on_failure(row)
        return ApiError("ConditionalCheckFailedException", CONDITION_FAILED, **shown)


def _fitted(view: View, action: Action) -> Action:
    """Only a constant can be checked here. The primary checks whatever else an update gives."""
    name, *rest = action.path.steps
    if name in view.key_names:
        raise invalid_parameter(
            f"Cannot update attribute {name}. This attribute is part of the key"
        )
    if rest:
        view.check_paths([action.path])
        return action
    if not (isinstance(action, Set) and isinstance(given := action.operand, Value)):
        return action
    for index in view.indexes.values():
        for column in index.columns:
            if column.name == name:
                if (value := given.decode()) in ("", b"") and not view.takes_empty_keys:
                    raise invalid(EMPTY_INDEX_KEY.format("string" if value == "" else "binary"))
                action = Set(action.path, Value.of(view.index_value(index, column, value), name))
    return action
