"""CreateTable, UpdateTable and DeleteTable. Each is checked whole before anything changes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from shardkv.internal.commands import idempotency_token
from shardkv.internal.history.instants import clock_version
from shardkv_gateway.dynamodb.errors import (
    ApiError,
    invalid,
    invalid_parameter,
    limit_exceeded,
    not_found,
)
from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.streams import catalog as streams
from shardkv_gateway.dynamodb.tables import definitions, tags
from shardkv_gateway.dynamodb.tables.definitions import (
    CLASS_SETTING,
    ON_DEMAND_SETTING,
    Capacity,
    CreateTable,
    IndexDefinition,
    IndexUpdate,
    OfIndex,
    OfTable,
    UpdateTable,
    capacity_of,
    capacity_setting,
    on_demand_since,
)
from shardkv_gateway.dynamodb.tables.descriptions import Sizes, description, sizes_of
from shardkv_gateway.dynamodb.views import COLUMN_TAGS, View
from shardkv_proto import admin
from shardkv_proto.access import REQUEST_TOKENS_TABLE
from shardkv_proto.errors import ConditionFailed
from shardkv_proto.records import Rules

RULES = Rules(item_bytes_max=400 * 1024, empty_keys=False)

S = TypeVar("S", bound=Shape)


async def create_table(store: Store, request: CreateTable) -> dict[str, Any]:
    name = request.name
    request.check_served()
    if name == REQUEST_TOKENS_TABLE:
        raise invalid(f"shardkv keeps the name {name} for its own use")
    is_provisioned = request.billing_mode != "PAY_PER_REQUEST"
    capacities = {"": _changed(Capacity(), request.capacity, is_provisioned)}
    schema, indexes = definitions.layout_of(request)
    for index in request.global_secondary_indexes or ():
        capacities[index.index_name] = _changed(Capacity(), index, is_provisioned)
    command = admin.CreateTable(
        name=name,
        schema=schema,
        token=idempotency_token(),
        indexes=tuple(indexes),
        rules=RULES,
        protected=bool(request.deletion_protection_enabled),
        tags=tags.checked(request.tags or (), {}),
        settings=_settings(request, capacities),
    )
    if request.stream_specification:
        command = streams.with_stream(store, command, request.stream_specification)
    try:
        created = await store.db.admin(command)
    except ConditionFailed:
        raise _exists(name) from None
    await store.connection.see(created.revision)
    view = View(store.db, created.table)
    empty: Sizes = dict.fromkeys(["", *view.indexes], (0, 0))
    return {"TableDescription": description(store, view, empty)}


async def refuse_if_exists(store: Store, request: CreateTable) -> None:
    """For a caller that may create nothing. Applications take this error to mean "all is well"."""
    await store.connection.catch_up()
    if request.name in store.connection.feed.map.tables:
        raise _exists(request.name)


def _exists(name: str) -> ApiError:
    return ApiError("ResourceInUseException", f"Table already exists: {name}")


async def delete_table(store: Store, request: OfTable) -> dict[str, Any]:
    view = await store.latest_view(request.name)
    if view.record.protected:
        raise invalid(
            "Resource cannot be deleted as it is currently protected against deletion. "
            "Disable deletion protection first."
        )
    sizes = await sizes_of(store, view, with_indexes=False)
    await store.change(admin.DropTable(view.record.id))
    return {"TableDescription": description(store, view, sizes) | {"TableStatus": "DELETING"}}


async def update_table(store: Store, request: UpdateTable) -> dict[str, Any]:
    name, updates = request.name, request.global_secondary_index_updates or []
    request.check_served()
    if replace(request, attribute_definitions=None, global_secondary_index_updates=updates) == (
        UpdateTable(table_name=request.table_name, global_secondary_index_updates=[])
    ):
        raise invalid(
            "At least one of ProvisionedThroughput, BillingMode, UpdateStreamEnabled, "
            "GlobalSecondaryIndexUpdates or SSESpecification or ReplicaUpdates is required"
        )
    _check_index_updates(updates)
    view = await store.latest_view(name)
    index_change = _index_change(view, request)
    settings: dict[str, str | None] = {**_settings(request, _capacities(view, request))}
    if request.billing_mode and request.billing_mode != _billing_mode(view):
        is_now = request.billing_mode == "PAY_PER_REQUEST"
        since = clock_version(store.connection.feed) if is_now else on_demand_since(view.record)
        settings[ON_DEMAND_SETTING] = str(since)
    settings |= {capacity_setting(e.delete.index_name): None for e in updates if e.delete}
    if stream := request.stream_specification:
        streams.check_update(store, view.record, stream)
    if index_change:
        await store.change(index_change)
    if stream:
        await streams.update(store, view.record, stream)
    protected = request.deletion_protection_enabled
    await store.change(admin.SetProperties(view.record.id, {}, settings, protected))
    view = await store.latest_view(name)
    return {"TableDescription": description(store, view, await sizes_of(store, view))}


def _check_index_updates(updates: Sequence[IndexUpdate]) -> None:
    actions = [[e for e in (each.create, each.update, each.delete) if e] for each in updates]
    if any(len(each) != 1 for each in actions):
        raise invalid_parameter(
            "One of GlobalSecondaryIndexUpdate.Update, GlobalSecondaryIndexUpdate.Create, "
            "GlobalSecondaryIndexUpdate.Delete must not be null"
        )
    for name, count in Counter(action.index_name for [action] in actions).items():
        if count > 1:
            raise invalid_parameter(
                "Only one global secondary index update per index is allowed simultaneously. "
                f"Index: {name}"
            )


def _index_change(view: View, request: UpdateTable) -> admin.CreateIndex | admin.DropIndex | None:
    updates = request.global_secondary_index_updates or []
    for name in (given.index_name for each in updates if (given := each.update or each.delete)):
        if name not in view.indexes or view.indexes[name].is_local:
            raise not_found(f"Index: {name} not found for table {view.name}")
    changes = [each for each in updates if not each.update]
    if len(changes) > 1:
        raise limit_exceeded(
            "Subscriber limit exceeded: Only 1 online index can be created or deleted "
            "simultaneously per table"
        )
    for each in changes:
        if each.create:
            return _creation(view, each.create, request.attribute_definitions or ())
        if each.delete:
            return admin.DropIndex(view.indexes[each.delete.index_name].record.id)
    return None


def _creation(
    view: View, given: IndexDefinition, attributes: Sequence[definitions.AttributeDefinition]
) -> admin.CreateIndex:
    if any(index.name == given.index_name for index in view.record.live_indexes):
        raise invalid_parameter("Attempting to create an index which already exists")
    if sum(not i.is_local for i in view.indexes.values()) >= definitions.GLOBAL_INDEXES_MAX:
        raise limit_exceeded(
            "Subscriber limit exceeded: Number of global secondary indexes exceeds per-table "
            f"limit of {definitions.GLOBAL_INDEXES_MAX}"
        )
    types = dict(definitions.types_of(attributes))
    for column in [*view.columns, *(c for index in view.indexes.values() for c in index.columns)]:
        if column.name in types and column.type != "bool":
            if COLUMN_TAGS[types[column.name]] != COLUMN_TAGS[column.type]:
                raise invalid_parameter(
                    f"Attributes cannot be redefined: {column.name} is of type "
                    f"{COLUMN_TAGS[column.type]} in this table"
                )
            types[column.name] = column.type
    index = definitions.global_index(given, types)
    definitions.check_together([*view.record.live_indexes, index])
    return admin.CreateIndex(view.record.id, index)


def _capacities(view: View, request: UpdateTable) -> dict[str, Capacity]:
    """Those that change, by index, and with no name the table's."""
    was_provisioned = _billing_mode(view) == "PROVISIONED"
    is_provisioned = (request.billing_mode or _billing_mode(view)) == "PROVISIONED"
    if is_provisioned and not was_provisioned and not request.provisioned_throughput:
        raise invalid_parameter(
            "ProvisionedThroughput must be specified when BillingMode is PROVISIONED"
        )
    updates = request.global_secondary_index_updates or []
    asked = {"": request.capacity}
    if is_provisioned != was_provisioned:
        asked |= {n: OfIndex(index_name=n) for n, i in view.indexes.items() if not i.is_local}
    asked |= {e.update.index_name: e.update for e in updates if e.update}
    for each in updates:
        if each.delete:
            asked.pop(each.delete.index_name, None)
    changed = {
        name: _changed(capacity_of(view.record, name), given, is_provisioned)
        for name, given in asked.items()
    }
    for each in updates:
        if each.create:
            changed[each.create.index_name] = _changed(Capacity(), each.create, is_provisioned)
    changed = {n: new for n, new in changed.items() if new != capacity_of(view.record, n)}
    if not changed and all(each.update for each in updates):
        for name, given in asked.items():
            if given.provisioned_throughput:
                raise _no_change(name, given.provisioned_throughput)
    return changed


def _billing_mode(view: View) -> str:
    return "PROVISIONED" if capacity_of(view.record).provisioned_throughput else "PAY_PER_REQUEST"


def _no_change(index: str, same: definitions.Provisioned) -> ApiError:
    what = f"index {index}" if index else "table"
    figures = (
        f"Current {kind}CapacityUnits provisioned for the {what}: {units}. "
        f"Requested {kind}CapacityUnits: {units}. "
        for kind, units in (
            ("Read", same.read_capacity_units),
            ("Write", same.write_capacity_units),
        )
    )
    return invalid(
        f"The provisioned throughput for the {what} will not change. The requested value equals "
        f"the current value. {''.join(figures)}Refer to the Amazon DynamoDB Developer Guide for "
        "current limits and how to request higher limits."
    )


def _changed(old: Capacity, given: Capacity, is_provisioned: bool) -> Capacity:
    index = given.index_name if isinstance(given, OfIndex) else ""
    warm = _merged(old.warm_throughput, given.warm_throughput)
    if not is_provisioned:
        if given.provisioned_throughput:
            raise invalid_parameter(
                f"ProvisionedThroughput should not be specified for index: {index} when "
                "BillingMode is PAY_PER_REQUEST"
                if index
                else "Neither ReadCapacityUnits nor WriteCapacityUnits can be specified when "
                "BillingMode is PAY_PER_REQUEST"
            )
        on_demand = _merged(old.on_demand_throughput, given.on_demand_throughput)
        return Capacity(on_demand_throughput=on_demand, warm_throughput=warm)
    if given.on_demand_throughput:
        raise invalid_parameter(
            "OnDemandThroughput cannot be specified when BillingMode is PROVISIONED"
        )
    if not (provisioned := given.provisioned_throughput or old.provisioned_throughput):
        raise invalid_parameter(
            f"ProvisionedThroughput must be specified for index: {index}"
            if index
            else "ReadCapacityUnits and WriteCapacityUnits must both be specified when "
            "BillingMode is PROVISIONED"
        )
    return Capacity(provisioned_throughput=provisioned, warm_throughput=warm)


def _merged(old: S | None, given: S | None) -> S | None:
    """Members that are not given stay as they are."""
    if old is None or given is None:
        return old or given
    return replace(old, **{name: each for name, each in asdict(given).items() if each is not None})


def _settings(request: definitions.TableOptions, capacities: dict[str, Capacity]) -> dict[str, str]:
    settings = {capacity_setting(n): msgspec.json.encode(c).decode() for n, c in capacities.items()}
    return settings | ({CLASS_SETTING: request.table_class} if request.table_class else {})
