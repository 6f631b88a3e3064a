"""Features that no table here has. Tools ask about them, and are told that they are off."""

from typing import Any

from shardkv_gateway.dynamodb.errors import ApiError, not_found, not_served
from shardkv_gateway.dynamodb.shapes import IndexName, Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.tables.definitions import OfTable
from shardkv_gateway.dynamodb.views import View


class Recovery(Shape):
    point_in_time_recovery_enabled: bool


class UpdateBackups(OfTable, kw_only=True):
    point_in_time_recovery_specification: Recovery


class OfIndex(OfTable, kw_only=True):
    index_name: IndexName | None = None


async def describe_backups(store: Store, request: OfTable) -> dict[str, Any]:
    try:
        View(store.db, await store.record(request.name))
    except ApiError as error:
        if error.kind != "ResourceNotFoundException":
            raise
        raise ApiError("TableNotFoundException", f"Table not found: {request.name}") from None
    return {
        "ContinuousBackupsDescription": {
            "ContinuousBackupsStatus": "ENABLED",  # As for every table in DynamoDB.
            "PointInTimeRecoveryDescription": {"PointInTimeRecoveryStatus": "DISABLED"},
        }
    }


async def update_backups(store: Store, request: UpdateBackups) -> dict[str, Any]:
    described = await describe_backups(store, request)
    if request.point_in_time_recovery_specification.point_in_time_recovery_enabled:
        raise not_served(
            "point-in-time recovery through this API: use `shardkv table alter --history` and "
            "`shardkv table clone --at`"
        )
    return described


async def describe_insights(store: Store, request: OfIndex) -> dict[str, Any]:
    view, index = View(store.db, await store.record(request.name)), request.index_name
    if index and index not in view.indexes:
        raise not_found(f"Index: {index} not found for table {view.name}")
    named = {"IndexName": index} if index else {}
    return {"TableName": view.name, **named, "ContributorInsightsStatus": "DISABLED"}


async def describe_kinesis(store: Store, request: OfTable) -> dict[str, Any]:
    view = View(store.db, await store.record(request.name))
    return {"TableName": view.name, "KinesisDataStreamDestinations": []}
