"""What SDKs ask about the service as a whole."""

from contextvars import ContextVar
from typing import Any

from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.tables.definitions import UNITS_MAX

HOST = ContextVar("HOST", default="")  # By which the caller reached us.

_ENDPOINT_KEPT_MINUTES = 24 * 60


async def describe_endpoints(store: Store, request: Shape) -> dict[str, Any]:
    return {"Endpoints": [{"Address": HOST.get(), "CachePeriodInMinutes": _ENDPOINT_KEPT_MINUTES}]}


async def describe_limits(store: Store, request: Shape) -> dict[str, Any]:
    """Nothing is throttled, so these are only the most that a table may ask for."""
    return {
        f"{scope}Max{kind}CapacityUnits": UNITS_MAX
        for scope in ("Account", "Table")
        for kind in ("Read", "Write")
    }
