"""UpdateTimeToLive and DescribeTimeToLive, which are a table's TTL field."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from shardkv_gateway.dynamodb.errors import invalid
from shardkv_gateway.dynamodb.shapes import Shape, TableName
from shardkv_gateway.dynamodb.store import Store
from shardkv_proto.admin import SetTtlField

_BACKFILL_WAIT_S = 2.0  # Enough for a small table, whose caller then need not poll.


class TimeToLiveSpecification(Shape):
    enabled: bool
    attribute_name: Annotated[str, Meta(min_length=1, max_length=255)]


class UpdateTimeToLive(Shape):
    table_name: TableName
    time_to_live_specification: TimeToLiveSpecification


class DescribeTimeToLive(Shape):
    table_name: TableName


async def update_time_to_live(store: Store, request: UpdateTimeToLive) -> dict[str, Any]:
    table, wanted = await store.record(request.table_name), request.time_to_live_specification
    if table.ttl_field not in ("", wanted.attribute_name):
        raise invalid(
            "TimeToLive is active on a different AttributeName: "
            f"current AttributeName is {table.ttl_field}"
        )
    if bool(table.ttl_field) == wanted.enabled:
        raise invalid(f"TimeToLive is already {'enabled' if wanted.enabled else 'disabled'}")
    connection, field = store.connection, wanted.attribute_name if wanted.enabled else ""
    await store.change(SetTtlField(table.id, field, if_field=table.ttl_field))
    with suppress(TimeoutError):
        async with asyncio.timeout(_BACKFILL_WAIT_S):
            while (now := connection.feed.map.table_with_id(table.id)) and now.is_changing_ttl:
                await connection.map_changed()
    return {"TimeToLiveSpecification": wanted}


async def describe_time_to_live(store: Store, request: DescribeTimeToLive) -> dict[str, Any]:
    table = await store.record(request.table_name)
    is_changing = table.is_changing_ttl and not table.ttl_reset  # A reset is not about the field.
    status = ("ENABL" if table.ttl_field else "DISABL") + ("ING" if is_changing else "ED")
    named = {"AttributeName": table.ttl_field} if table.ttl_field else {}
    return {"TimeToLiveDescription": {"TimeToLiveStatus": status, **named}}
