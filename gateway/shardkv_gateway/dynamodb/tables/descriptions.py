"""DescribeTable and ListTables."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, TypeAlias
from uuid import UUID

from msgspec import Meta
from xxhash import xxh3_128_intdigest

from shardkv_gateway.dynamodb.shapes import IndexName, Shape
from shardkv_gateway.dynamodb.store import ARN_PREFIX, COUNTING_SECONDS, Store
from shardkv_gateway.dynamodb.streams import catalog as streams
from shardkv_gateway.dynamodb.tables.definitions import (
    CLASS_SETTING,
    Capacity,
    OfTable,
    Warm,
    capacity_of,
    on_demand_since,
)
from shardkv_gateway.dynamodb.views import COLUMN_TAGS, IndexView, View, why_unserved
from shardkv_proto.encoding.indexes import entries_name
from shardkv_proto.errors import Error

NAMES_MAX = 100
COUNTED_ROWS_MAX = 10_000  # In a larger table, counting a local index would cost too much.
_WARM_ON_DEMAND = 12_000, 4_000  # Reads and writes a second, as DynamoDB starts a table with.

# Items and bytes, by index and with no name for the table. What is not known is left out.
Sizes: TypeAlias = dict[str, tuple[int, int]]


class ListTables(Shape):
    exclusive_start_table_name: IndexName | None = None
    limit: Annotated[int, Meta(ge=1, le=NAMES_MAX)] | None = None


async def list_tables(store: Store, request: ListTables) -> dict[str, Any]:
    """Only those that are served, since tools go on to describe each."""
    after, limit = request.exclusive_start_table_name or "", request.limit or NAMES_MAX
    tables = await store.connection.tables()
    names = [table.name for table in tables if table.name > after and not why_unserved(table)]
    more = {"LastEvaluatedTableName": names[limit - 1]} if len(names) > limit else {}
    return {"TableNames": names[:limit], **more}


async def describe_table(store: Store, request: OfTable) -> dict[str, Any]:
    view = await store.latest_view(request.name)
    return {"Table": description(store, view, await sizes_of(store, view))}


async def sizes_of(store: Store, view: View, with_indexes: bool = True) -> Sizes:
    """Bytes are as stored. An index's are those of the rows that it shows, at their average."""
    if not (partitions := await store.partitions(view.name)):
        return {}
    rows, size = sum(p.rows or 0 for p in partitions), sum(p.bytes or 0 for p in partitions)
    sizes = {"": (rows, size)}

    async def count(index: IndexView) -> None:
        entries = None
        if not rows:
            entries = 0
        elif index.record.scope == "global":
            found = await store.partitions(entries_name(view.name, index.name))
            entries = sum(each.rows or 0 for each in found) if found else None
        elif rows <= COUNTED_ROWS_MAX:
            with suppress(Error):
                entries = await view.table.query_count(index.name, timeout=COUNTING_SECONDS)
        if entries is not None:
            sizes[index.name] = entries, size * entries // max(rows, 1)

    if with_indexes:
        await asyncio.gather(*map(count, view.indexes.values()))
    return sizes


def description(store: Store, view: View, sizes: Sizes) -> dict[str, Any]:
    table, indexes = view.record, view.indexes.values()
    columns = [*view.columns, *(column for index in indexes for column in index.columns)]
    capacity = capacity_of(table)
    is_building = any(index.record.state == "building" for index in indexes)
    described = {
        "TableName": table.name,
        "TableArn": ARN_PREFIX + table.name,
        "TableId": str(
            UUID(int=xxh3_128_intdigest(f"{table.id} {table.token}".encode()), version=4)
        ),
        "TableStatus": "CREATING" if table.restoring else "UPDATING" if is_building else "ACTIVE",
        "CreationDateTime": seconds_of(table.created),
        "AttributeDefinitions": [
            {"AttributeName": name, "AttributeType": tag}
            for name, tag in sorted({c.name: COLUMN_TAGS[c.type] for c in columns}.items())
        ],
        "KeySchema": _key_schema(view),
        "DeletionProtectionEnabled": table.protected,
        **_throughput(capacity),
        **streams.describe(store, table),
        **dict(zip(("ItemCount", "TableSizeBytes"), sizes.get("", ()), strict=False)),
    }
    if (since := on_demand_since(table)) is not None:
        described["BillingModeSummary"] = {
            "BillingMode": "PROVISIONED" if capacity.provisioned_throughput else "PAY_PER_REQUEST",
            "LastUpdateToPayPerRequestDateTime": seconds_of(since),
        }
    if table_class := table.settings.get(CLASS_SETTING):
        described["TableClassSummary"] = {"TableClass": table_class}
    for index in indexes:
        group = f"{'Local' if index.is_local else 'Global'}SecondaryIndexes"
        described.setdefault(group, []).append(_index(view, index, sizes))
    return described


def seconds_of(version: int) -> float:
    return round(version / 1e6, 3)


def _key_schema(source: View | IndexView) -> list[dict[str, str]]:
    return [
        {"AttributeName": column.name, "KeyType": "HASH" if column in source.hashed else "RANGE"}
        for column in source.columns
    ]


def _index(view: View, index: IndexView, sizes: Sizes) -> dict[str, Any]:
    projection: dict[str, Any] = {"ProjectionType": index.settings.projection}
    if index.settings.included:
        projection["NonKeyAttributes"] = index.settings.included
    described = {
        "IndexName": index.name,
        "IndexArn": f"{ARN_PREFIX}{view.name}/index/{index.name}",
        "KeySchema": _key_schema(index),
        "Projection": projection,
        **dict(zip(("ItemCount", "IndexSizeBytes"), sizes.get(index.name, ()), strict=False)),
    }
    if index.is_local:
        return described
    described |= _throughput(capacity_of(view.record, index.name))
    if index.record.state == "building":
        return described | {"IndexStatus": "CREATING", "Backfilling": True}
    return described | {"IndexStatus": "ACTIVE"}


def _throughput(capacity: Capacity) -> dict[str, Any]:
    given, warm = capacity.provisioned_throughput, capacity.warm_throughput or Warm()
    reads, writes = (given.read_capacity_units, given.write_capacity_units) if given else (0, 0)
    described: dict[str, Any] = {
        "ProvisionedThroughput": {
            "ReadCapacityUnits": reads,
            "WriteCapacityUnits": writes,
            "NumberOfDecreasesToday": 0,
        },
        "WarmThroughput": {  # Terraform waits for this.
            "ReadUnitsPerSecond": warm.read_units_per_second or reads or _WARM_ON_DEMAND[0],
            "WriteUnitsPerSecond": warm.write_units_per_second or writes or _WARM_ON_DEMAND[1],
            "Status": "ACTIVE",
        },
    }
    if capacity.on_demand_throughput:
        described["OnDemandThroughput"] = capacity.on_demand_throughput
    return described
