"""Features that no table here has. Tools ask about them, and are told that they are off."""

from typing import Any

from shardkv_gateway.dynamodb.errors import not_found
from shardkv_gateway.dynamodb.shapes import IndexName
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.tables.definitions import OfTable


class DescribeInsights(OfTable, kw_only=True):
    index_name: IndexName | None = None


async def describe_insights(store: Store, request: DescribeInsights) -> dict[str, Any]:
    view, index = await store.latest_view(request.name), request.index_name
    if index and index not in view.indexes:
        raise not_found(f"Index: {index} not found for table {view.name}")
    named = {"IndexName": index} if index else {}
    return {"TableName": view.name, **named, "ContributorInsightsStatus": "DISABLED"}


async def describe_kinesis(store: Store, request: OfTable) -> dict[str, Any]:
    view = await store.latest_view(request.name)
    return {"TableName": view.name, "KinesisDataStreamDestinations": []}
