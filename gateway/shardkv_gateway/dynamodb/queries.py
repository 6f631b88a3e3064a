"""Query and Scan."""

import asyncio
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from shardkv.internal.scans.plan import SEGMENTS_MAX, segment_of
from shardkv.internal.scans.shapes import tracer_for
from shardkv_gateway.dynamodb.capacity import Consumed, ReturnCapacity, Row, is_wanted
from shardkv_gateway.dynamodb.errors import KeyMismatch, invalid, invalid_parameter
from shardkv_gateway.dynamodb.expressions import conditions, keys, legacy, paths
from shardkv_gateway.dynamodb.expressions.keys import KeyTest
from shardkv_gateway.dynamodb.expressions.placeholders import Placeholders
from shardkv_gateway.dynamodb.items import Projecting, shown
from shardkv_gateway.dynamodb.pages import (
    BAD_START,
    FIRST_ROWS,
    Page,
    read_page,
    read_start,
    starting_row,
)
from shardkv_gateway.dynamodb.shapes import IndexName, Positive, TableName, violations
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.values import show_item
from shardkv_gateway.dynamodb.views import IndexView, KeyColumn, View
from shardkv_proto.encoding.sizes import item_size
from shardkv_proto.expressions.conditions import Predicate, predicate
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.tree import Condition

_ROWS_IN_A_TURN = 64  # The longest filter takes a while, and other callers share the loop.
_HOLDS: dict[str, Callable[[Any, Any], bool]] = {
    "lt": operator.lt,
    "lte": operator.le,
    "gt": operator.gt,
    "gte": operator.ge,
    "starts_with": lambda value, start: value.startswith(start),
}


class _Read(Projecting, kw_only=True):
    table_name: TableName
    index_name: IndexName | None = None
    return_consumed_capacity: ReturnCapacity | None = None
    select: (
        Literal["SPECIFIC_ATTRIBUTES", "COUNT", "ALL_ATTRIBUTES", "ALL_PROJECTED_ATTRIBUTES"] | None
    ) = None
    consistent_read: bool | None = None
    exclusive_start_key: dict[str, Any] | None = None
    filter_expression: str | None = None
    expression_attribute_values: dict[str, Any] | None = None
    conditional_operator: legacy.Joiner | None = None


class Query(_Read, kw_only=True):
    limit: int | None = None
    key_condition_expression: str | None = None
    key_conditions: legacy.Tests | None = None
    query_filter: legacy.Tests | None = None
    scan_index_forward: bool | None = None


class Scan(_Read, kw_only=True):
    limit: Positive | None = None
    scan_filter: legacy.Tests | None = None
    segment: Annotated[int, Meta(ge=0, le=SEGMENTS_MAX - 1)] | None = None
    total_segments: Annotated[int, Meta(ge=1, le=SEGMENTS_MAX)] | None = None


@dataclass(slots=True)
class _Compiled:
    projection: list[Path] | None
    where: Condition | None
    passes: Predicate | None
    filtered: list[Path]  # What the filter reads.
    start: Row | None
    key_tests: dict[str, KeyTest]


async def query(store: Store, request: Query) -> dict[str, Any]:
    if request.limit is not None and request.limit < 1:
        raise violations(
            "Value at 'Limit' failed to satisfy constraint: "
            "Member must have value greater than or equal to 1"
        )
    compiled = _compile(request)
    view, index = await _source(store, request, compiled)
    source = index or view
    prefix, bounds = _key_range(view, source, compiled.key_tests)
    _check_filter(request, source, _roots(compiled.filtered))
    view.check_paths(compiled.filtered)
    descends = any(column.descending for column in source.ordered[:1])
    options: dict[str, Any] = {
        "prefix": prefix,
        "reverse": (request.scan_index_forward is False) != descends,
        **bounds,
    }
    if index and index.is_local:
        options["within"] = prefix[:1]
    if compiled.start is not None:
        options["after"] = starting_row(view, index, compiled.start)
        _check_start(source, options["after"], prefix, bounds)
    return await _read(store, view, index, request, compiled, options)


async def scan(store: Store, request: Scan) -> dict[str, Any]:
    compiled = _compile(request)
    options: dict[str, Any] = {"segment": _segment(request.segment, request.total_segments)}
    view, index = await _source(store, request, compiled)
    view.check_paths(compiled.filtered)
    if compiled.start is not None:
        options["after"] = starting_row(view, index, compiled.start)
        _check_segment(view, index, options["after"], options["segment"])
    return await _read(store, view, index, request, compiled, options)


async def _read(
    store: Store,
    view: View,
    index: IndexView | None,
    request: Query | Scan,
    compiled: _Compiled,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Nodes never see the filter, so they are told its shape and how many rows passed it."""
    network = store.connection.dispatcher.network
    tracer = tracer_for(
        network,
        "query" if isinstance(request, Query) else "scan",
        view.record,
        options | {"within": None},  # It repeats the prefix.
        compiled.where,
        index=index.record if index else None,
        is_dynamodb=True,
    )
    tracer.expect(0 if compiled.passes else request.limit)
    page = await read_page(view, index, options, request.limit, tracer)
    reply = await _reply(view, index, request, compiled, page)
    tracer.count(reply["Count"])
    if reply["Count"] and (compiled.passes or tracer.is_paged or len(page.rows) > FIRST_ROWS):
        tracer.report(network)
    return reply


def _compile(request: Query | Scan) -> _Compiled:
    texts = {
        "ProjectionExpression": request.projection_expression,
        "FilterExpression": request.filter_expression,
    }
    tests = request.query_filter if isinstance(request, Query) else request.scan_filter
    old: dict[str, Any] = {
        "AttributesToGet": request.attributes_to_get,
        f"{type(request).__name__}Filter": tests,
        "ConditionalOperator": request.conditional_operator,
    }
    if isinstance(request, Query) and request.key_condition_expression is not None:
        # KeyConditions is older than the other expressions, and may stand beside them.
        old["KeyConditions"] = request.key_conditions
    if isinstance(request, Query):
        texts["KeyConditionExpression"] = request.key_condition_expression
    legacy.check_unmixed(old, texts)
    placeholders = Placeholders(
        request.expression_attribute_names, request.expression_attribute_values, texts
    )
    where = legacy.condition(tests, request.conditional_operator)
    projection = legacy.projection(request.attributes_to_get)
    start = read_start(request.exclusive_start_key)
    key_tests = _key_tests(request, placeholders) if isinstance(request, Query) else {}
    if where is None:
        where = conditions.condition(placeholders, "FilterExpression")
    projection = projection or paths.projection(placeholders)
    placeholders.check_all_used()
    _check_select(request, projection)
    filtered = placeholders.paths.get("FilterExpression") or [Path((n,)) for n in tests or ()]
    passes = None if where is None else predicate(where)
    return _Compiled(projection, where, passes, filtered, start, key_tests)


def _key_tests(request: Query, placeholders: Placeholders) -> keys.KeyTests:
    if request.key_conditions is not None:
        return legacy.key_condition(request.key_conditions)
    if (tests := keys.key_condition(placeholders)) is None:
        raise invalid(
            "Either the KeyConditions or KeyConditionExpression parameter must be specified in "
            "the request."
        )
    return tests


def _check_select(request: Query | Scan, projection: list[Path] | None) -> None:
    select = request.select
    if select == "SPECIFIC_ATTRIBUTES" and not projection:
        raise invalid(
            "Must specify the AttributesToGet or ProjectionExpression when choosing to get "
            "SPECIFIC_ATTRIBUTES"
        )
    if projection and select not in (None, "SPECIFIC_ATTRIBUTES"):
        given = "AttributesToGet" if request.attributes_to_get else "ProjectionExpression"
        chosen = "only the Count" if select == "COUNT" else select
        raise invalid(f"Cannot specify the {given} when choosing to get {chosen}")
    if select == "ALL_PROJECTED_ATTRIBUTES" and not request.index_name:
        raise invalid("ALL_PROJECTED_ATTRIBUTES can be used only when Querying using an IndexName")


async def _source(
    store: Store, request: Query | Scan, compiled: _Compiled
) -> tuple[View, IndexView | None]:
    view = await store.view(request.table_name, request.index_name)
    index = view.index(request.index_name) if request.index_name else None
    view.check_paths(compiled.projection)
    if index and not index.is_local:
        if request.consistent_read:
            raise invalid("Consistent reads are not supported on global secondary indexes")
        if index.projected and request.select == "ALL_ATTRIBUTES":
            raise invalid_parameter(
                "Select type ALL_ATTRIBUTES is not supported for global secondary index "
                f"{index.name} because its projection type is not ALL"
            )
        if absent := _unprojected(index, _roots(compiled.projection)):
            raise invalid_parameter(
                f"Global secondary index {index.name} does not project [{', '.join(absent)}]"
            )
    return view, index


def _roots(named: list[Path] | None) -> list[str]:
    return [str(path.steps[0]) for path in named or ()]


def _unprojected(index: IndexView, names: list[str]) -> list[str]:
    return sorted(set(names) - index.projected) if index.projected else []


def _key_range(
    view: View, source: View | IndexView, tests: Mapping[str, KeyTest]
) -> tuple[list[Any], dict[str, Any]]:
    """The values that fix the leading columns, and the bounds on the next."""
    if len(tests) > max(len(source.columns), 2):
        raise invalid(keys.KEY_TESTS_COUNT)
    prefix: list[Any] = []
    bounds: dict[str, Any] = {}
    for place, column in enumerate(source.columns[: max(len(tests), len(source.hashed))]):
        if (test := tests.get(column.name)) is None:
            raise invalid(f"Query condition missed key schema element: {column.name}")
        values = [_key_value(view, column, value) for value in test.values]
        if bounds or (test.operator != "=" and place < len(source.hashed)):
            raise invalid("Query key condition not supported")
        if test.operator == "=":
            prefix += values
        else:
            bounds = dict(zip(keys.BOUNDS[test.operator], values, strict=True))
    if len(tests) > len(source.columns):
        raise invalid("Query key condition not supported")
    return prefix, bounds


def _key_value(view: View, column: KeyColumn, value: Any) -> Any:
    try:
        return view.key_value(column, value)
    except KeyMismatch:
        raise invalid_parameter("Condition parameter type does not match schema type") from None


def _check_filter(request: Query, source: View | IndexView, filtered: list[str]) -> None:
    for column in source.columns:
        if column.name in filtered:
            what = "QueryFilter" if request.query_filter else "Filter Expression"
            raise invalid(
                f"{what} can only contain non-primary key attributes: "
                f"Primary key attribute: {column.name}"
            )
    if (
        isinstance(source, IndexView)
        and not source.is_local
        and (absent := _unprojected(source, filtered))
    ):
        raise invalid_parameter(
            f"Secondary index {source.name} does not project one or more filter attributes: "
            f"[{', '.join(absent)}]"
        )


def _check_start(
    source: View | IndexView, row: Row, prefix: list[Any], bounds: Mapping[str, Any]
) -> None:
    values, hashed = [row[column.name] for column in source.columns], len(source.hashed)
    if values[:hashed] != prefix[:hashed]:
        raise invalid(
            "The provided starting key is outside query boundaries based on provided conditions"
        )
    if values[: len(prefix)] != prefix or not all(
        _HOLDS[bound](values[len(prefix)], value) for bound, value in bounds.items()
    ):
        raise invalid("The provided starting key does not match the range key predicate")


def _segment(number: int | None, count: int | None) -> tuple[int, int]:
    if number is None and count is None:
        return 0, 1
    if count is None:
        raise invalid(
            "The TotalSegments parameter is required but was not present in the request when "
            "Segment parameter is present"
        )
    if number is None:
        raise invalid(
            "The Segment parameter is required but was not present in the request when "
            "parameter TotalSegments is present"
        )
    if number >= count:
        raise invalid(
            "The Segment parameter is zero-based and must be less than parameter TotalSegments: "
            f"Segment: {number} is not less than TotalSegments: {count}"
        )
    return number, count


def _check_segment(view: View, index: IndexView | None, row: Row, segment: tuple[int, int]) -> None:
    place = view.schema.position(view.schema.key_of(row))
    if index and index.record.scope == "global":
        place = index.record.entries(place, row)[0]
    low, high = segment_of({"segment": segment})
    if not low <= place < high:
        raise invalid(
            f"{BAD_START}: Invalid ExclusiveStartKey. Please use ExclusiveStartKey with correct "
            f"Segment. TotalSegments: {segment[1]} Segment: {segment[0]}"
        )


async def _reply(
    view: View, index: IndexView | None, request: Query | Scan, compiled: _Compiled, page: Page
) -> dict[str, Any]:
    projection, passes, count, items = compiled.projection, compiled.passes, 0, []
    # A local index can fetch what it does not project.
    is_whole = index and index.is_local and (projection or request.select == "ALL_ATTRIBUTES")
    for number, row in enumerate(page.rows, 1):
        item = index.item_of(row) if index and not is_whole else row
        if not passes or passes(row if index and index.is_local else item):
            count += 1
            if request.select != "COUNT":
                items.append(shown(item, projection))
        if not number % _ROWS_IN_A_TURN:
            await asyncio.sleep(0)
    reply: dict[str, Any] = {"Count": count, "ScannedCount": len(page.rows)}
    if request.select != "COUNT":
        reply["Items"] = items
    if page.is_full:
        last = page.rows[-1]
        reply["LastEvaluatedKey"] = show_item({n: last[n] for n in (index or view).key_names})
    if is_wanted(request.return_consumed_capacity):
        consumed = Consumed(view, request.table_name)
        consumed.read(page.size, request.consistent_read, index)
        if index and index.is_local and index.projected:
            named = _roots(projection) + _roots(compiled.filtered)
            if request.select == "ALL_ATTRIBUTES" or _unprojected(index, named):
                for row in page.rows:
                    consumed.read(item_size(row), request.consistent_read)
        reply["ConsumedCapacity"] = consumed.show(request.return_consumed_capacity)
    return reply
