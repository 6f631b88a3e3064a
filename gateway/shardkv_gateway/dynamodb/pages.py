"""A page of a Query or a Scan: the rows that it examines, and where the next one starts.

DynamoDB ends a page by the rows that it has read, not by those that pass its filter, and reports
their number and size. So nodes send whole rows, and the filter is tested here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkv.internal.requests.tracing import Tracer
from shardkv_gateway.dynamodb.capacity import Row
from shardkv_gateway.dynamodb.errors import ApiError, KeyMismatch, invalid
from shardkv_gateway.dynamodb.values import read_item
from shardkv_gateway.dynamodb.views import IndexView, View
from shardkv_proto.encoding.sizes import item_size

PAGE_BYTES = 1 << 20
BAD_START = "The provided starting key is invalid"
FIRST_ROWS = 256  # Until their size is known.


@dataclass(slots=True)
class Page:
    rows: list[Row] = field(default_factory=list)
    size: int = 0  # As the table or the index has them.
    is_full: bool = False


async def read_page(
    view: View, index: IndexView | None, options: dict[str, Any], limit: int | None, tracer: Tracer
) -> Page:
    page, wanted = Page(), min(limit or FIRST_ROWS, FIRST_ROWS)
    while True:
        if index:
            rows = view.table.query(index.name, limit=wanted, wait=True, **options)
        else:
            rows = view.table.scan(limit=wanted, **options)
        rows._part_of(tracer)
        async for row in rows:
            if index and not index.has(row):  # Another API's index may have such rows.
                continue
            page.rows.append(row)
            page.size += item_size(index.item_of(row) if index else row)
            if len(page.rows) == limit or page.size >= PAGE_BYTES:
                page.is_full = True
                return page
        if rows.cursor is None:
            return page
        options = options | {"after": None, "cursor": rows.cursor}
        if page.rows:
            wanted = (PAGE_BYTES - page.size) * len(page.rows) // page.size + 1
            wanted = min(wanted, limit - len(page.rows)) if limit else wanted


def read_start(key: Mapping[str, Any] | None) -> Row | None:
    try:
        return None if key is None else read_item(key)
    except ApiError as error:
        raise ApiError(error.kind, f"{BAD_START}: {error}") from None


def starting_row(view: View, index: IndexView | None, fields: Row) -> Row:
    """From `ExclusiveStartKey`. There need be no such item."""
    columns = view.columns + (index.columns if index else ())
    if index and len(fields) != len(index.key_names):
        raise invalid(BAD_START)
    try:
        if not index and len(fields) != len(view.key_names):
            raise KeyMismatch
        return {each.name: view.key_value(each, fields.get(each.name)) for each in columns}
    except KeyMismatch as mismatch:
        raise invalid(f"{BAD_START}: {mismatch}") from None
