"""A query's rows, in the order of their full values.

Entries are in that order already, except in a run of long values that were shortened alike. A run
is gathered and sorted here. One too large to hold is read again, for the next part each time.
"""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TypeAlias

from shardkv.internal.connection import Connection
from shardkv.internal.indexes import catalog
from shardkv.internal.indexes.hits import count_on_nodes, read_hits
from shardkv.internal.indexes.plan import QueryPlan, SortKey, check_options, plan_query
from shardkv.internal.indexes.shares import Target, flush
from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv.internal.requests.placing import (
    Resalted,
    Swapped,
    across_salting,
    layout_of,
    of_one_table,
    renamed_at,
)
from shardkv.internal.requests.tracing import Tracer
from shardkv.internal.scans.plan import page_limit
from shardkv.internal.scans.reader import explain_intervals
from shardkv.internal.scans.shapes import tracer_for
from shardkv.values import Explanation, QueryOptions, Row
from shardkv_proto.encoding.indexes import VALUES_BYTES_KEPT
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import decode_projection, project
from shardkv_proto.records import Table
from shardkv_proto.reports.slow import Kind

RUN_BYTES_MAX = 16 << 20

Found: TypeAlias = tuple[SortKey, Row, int]


class _Run:
    """The first rows of a run that fit in memory."""

    def __init__(self, prefix: bytes, reverse: bool) -> None:
        self.prefix = prefix
        self.cut_at: SortKey | None = None  # If it did not all fit: the first that was left out.
        self._reverse = reverse
        self._found: list[Found] = []
        self._bytes = 0

    def add(self, found: Found) -> None:
        if self.cut_at and not _precedes(found[0], self.cut_at, self._reverse):
            return
        self._found.append(found)
        self._bytes += found[2]
        if self._bytes > RUN_BYTES_MAX:
            self.in_order()
            while self._bytes > RUN_BYTES_MAX * 3 // 4 and len(self._found) > 1:
                self.cut_at, _, size = self._found.pop()
                self._bytes -= size

    def in_order(self) -> list[Found]:
        self._found.sort(key=itemgetter(0), reverse=self._reverse)
        return self._found


class _Sorter:
    """Lets rows through in order, and holds a run back until it has ended."""

    def __init__(self, reverse: bool) -> None:
        self.run = _Run(b"", reverse)
        self.is_stuck = False  # A run has ended that did not fit, so nothing after it may go.
        self._reverse = reverse

    def feed(self, batch: list[Found]) -> list[Found]:
        ready = []
        for found in batch:
            if (prefix := found[0].run) != self.run.prefix:
                if self.run.cut_at:
                    self.is_stuck = True
                    break
                ready += self.run.in_order()
                self.run = _Run(prefix, self._reverse)
            if prefix:
                self.run.add(found)
            else:
                ready.append(found)
        return ready


def _precedes(one: SortKey, other: SortKey, reverse: bool) -> bool:
    return one > other if reverse else one < other


async def _keyed(
    dispatcher: Dispatcher, plan: QueryPlan, after: SortKey | None
) -> AsyncGenerator[list[Found], None]:
    """The rows that were asked for and follow a sort key, in the order of their entries."""
    async for hits in read_hits(dispatcher, plan, *plan.rest(after)):
        batch = []
        for entry, row, size in hits:
            key = SortKey(b"", entry)
            if len(entry) > VALUES_BYTES_KEPT:
                if not (values := plan.bounds.first(plan.index.values_of(row))):
                    continue
                key = SortKey(values if len(values) > VALUES_BYTES_KEPT else b"", entry)
            is_in_run = key.values and after and after.run == key.run
            if after and is_in_run and not _precedes(after, key, plan.reverse):
                continue
            batch.append((key, row, size + len(key.values)))
        yield batch


async def _ordered(
    dispatcher: Dispatcher, plan: QueryPlan, after: SortKey | None
) -> AsyncGenerator[list[Found], None]:
    while True:
        sorter = _Sorter(plan.reverse)
        async for batch in _keyed(dispatcher, plan, after):
            yield batch if plan.one_value else sorter.feed(batch)
            if sorter.is_stuck:
                break
        yield (last := sorter.run.in_order())
        if sorter.run.cut_at is None:
            return
        after = last[-1][0]


async def _plan(
    connection: Connection, table: Table, name: str, options: QueryOptions
) -> QueryPlan:
    index = await catalog.find_ready(connection, table, name)
    return plan_query(layout_of(connection.feed.map, table).table, index, options)


async def _catch_up(dispatcher: Dispatcher, plan: QueryPlan) -> None:
    if plan.wait and plan.index.asynchronous:
        await flush(Target(dispatcher.network, plan.table, plan.index))


def _tracer(dispatcher: Dispatcher, kind: Kind, plan: QueryPlan, options: QueryOptions) -> Tracer:
    tracer = tracer_for(
        dispatcher.network,
        kind,
        plan.table,
        options,
        plan.condition,
        index=plan.index,
        where=plan.where,
    )
    tracer.expect(0 if plan.filters_here else plan.limit)
    return tracer


class QueryReader:
    """As `ScanReader`. The index is looked up by `open`, or else by the first `fetch`."""

    def __init__(self, table: Table, name: str, options: QueryOptions, *, page: bool) -> None:
        check_options(options)
        self.rows: Iterator[Row] = iter(())
        self.ended = False
        self.part_of: Tracer | None = None
        self._tracer: Tracer | None = None
        self._table, self._name = table, name
        self._options, self._is_page = options, page
        self._plan: QueryPlan | None = None
        self._batches: AsyncGenerator[list[Found], None] | None = None
        self._loop: object = None  # The one that the batches belong to.
        self._taken = 0
        self._last: SortKey | None = None

    @property
    def cursor(self) -> str | None:
        if self._plan is None:
            return self._options.get("cursor")
        return None if self._last is None else self._plan.cursors.encode(self._last.encode())

    async def open(self, connection: Connection) -> QueryPlan:
        if self._plan is None:
            self._plan = await across_salting(partial(self._make_plan, connection))
            self._last = self._plan.after or SortKey(b"", b"")
        return self._plan

    async def _make_plan(self, connection: Connection) -> QueryPlan:
        plan = await _plan(connection, self._table, self._name, self._options)
        await _catch_up(connection.dispatcher, plan)
        return replace(plan, limit=page_limit(plan.limit)) if self._is_page else plan

    async def fetch(self, connection: Connection) -> None:
        plan = await self.open(connection)
        if self._loop is not connection.dispatcher.network.loop:  # As in a forked child.
            self._loop, self._batches = connection.dispatcher.network.loop, None
        if not (self.part_of or self._tracer):
            self._tracer = _tracer(connection.dispatcher, "query", plan, self._options)
        tracer = self.part_of or self._tracer
        assert tracer
        # A generator that has raised is spent, so after a failure the next fetch begins anew.
        batches = self._batches or _ordered(connection.dispatcher.traced(tracer), plan, self._last)
        self._batches = None
        try:
            batch = await anext(batches, None)
            is_outdated = False
        except Resalted:  # The index has been made anew, with the same entries.
            batch, is_outdated = None, True
        is_swapped = renamed_at(connection.feed.map, plan.table) != plan.table.renamed.revision
        if is_swapped and self._taken:
            raise Swapped(plan.table.name)
        if is_outdated or is_swapped:
            self._plan = await across_salting(partial(self._make_plan, connection))
        elif batch is None:
            self.ended, self._last = True, None
            if self._tracer and self._tracer.is_paged:
                self._tracer.report(connection.dispatcher.network)
        else:
            self._batches, self.rows = batches, self._take(plan, batch)
            wanted = len(batch) if plan.limit is None else min(len(batch), plan.limit - self._taken)
            if self._tracer and wanted:
                self._tracer.count(wanted)
                if plan.filters_here:
                    self._tracer.report(connection.dispatcher.network)

    def _take(self, plan: QueryPlan, batch: list[Found]) -> Iterator[Row]:
        paths = decode_projection(plan.fields)
        for key, row, _ in batch:
            if self._taken == plan.limit:  # A row past the limit shows that there is more.
                self.ended, self._batches = True, None
                return
            self._taken += 1
            self._last = key
            yield _project(row, paths) if paths else row


def _project(row: Row, paths: list[Path]) -> Row:
    wanted = Row(project(row, paths))
    wanted.version, wanted.expiry_ms = row.version, row.expiry_ms
    return wanted


async def count(connection: Connection, table: Table, name: str, options: QueryOptions) -> int:
    check_options(options)
    attempt = partial(across_salting, partial(_count, connection, table, name, options))
    return await of_one_table(connection.feed.map, table, attempt)


async def _count(connection: Connection, table: Table, name: str, options: QueryOptions) -> int:
    dispatcher, plan = connection.dispatcher, await _plan(connection, table, name, options)
    await _catch_up(dispatcher, plan)
    tracer = _tracer(dispatcher, "count", plan, options)
    dispatcher = dispatcher.traced(tracer)
    if plan.index.scope == "local" and plan.is_exact:
        total = await count_on_nodes(dispatcher, plan)
    else:  # Only the row can show that an entry counts.
        total = 0
        async for batch in _keyed(dispatcher, plan, plan.after):
            total += len(batch)
            if plan.limit is not None and total >= plan.limit:
                break
    total = total if plan.limit is None else min(total, plan.limit)
    tracer.count(total)
    if total and plan.filters_here:
        tracer.report(dispatcher.network)
    return total


async def explain(
    connection: Connection, table: Table, name: str, options: QueryOptions
) -> Explanation:
    check_options(options)
    cluster_map, plan = connection.feed.map, await _plan(connection, table, name, options)
    start, end = plan.rest(plan.after)
    if plan.index.scope == "global":
        table = catalog.entries_table(cluster_map, table, plan.index)
    elif start < end:
        start, end = plan.within
    return explain_intervals(layout_of(cluster_map, table), [(start, end)])
