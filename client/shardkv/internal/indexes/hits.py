"""Reading an interval of an index: batches of entries in order, each with the row that has it."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from shardkv.internal.indexes import catalog
from shardkv.internal.indexes.plan import QueryPlan
from shardkv.internal.indexes.shares import Share, Target
from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.scans.buckets import stored_intervals
from shardkv.values import Row, row_of
from shardkv_proto.encoding.indexes import Owner, owners_in
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.salts import unsalted
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import decode_projection, encode_projection
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX, SCAN_FIELDS_MAX
from shardkv_proto.records import Table
from shardkv_proto.requests import Query, Scan

FIRST_GETS = 128  # Until the size of the rows is known.
ROWS_REMEMBERED_MAX = 50_000  # By a query of elements, so that it need not get them again.

Hit: TypeAlias = tuple[bytes, Row, int]  # An entry, its row, and the bytes that the row took.
Pair: TypeAlias = tuple[bytes, bytes]


class Named(NamedTuple):
    """One row that an entry of a global index names."""

    entry: bytes
    stored: bytes  # The entry's record.
    owner: Owner


def rows_named(entries: Iterable[Pair]) -> Iterator[Named]:
    return (Named(entry, stored, each) for entry, stored in entries for each in owners_in(stored))


def read_hits(
    dispatcher: Dispatcher, plan: QueryPlan, start: bytes, end: bytes
) -> AsyncGenerator[list[Hit], None]:
    read = _local_hits if plan.index.scope == "local" else _global_hits
    return read(dispatcher, plan, start, end)


def _limits(first: int | None) -> Iterator[int]:
    """A limited query asks for what it needs, and then for ever more if that fell short."""
    limit = BATCH_ITEMS_MAX if first is None else first + 1
    while True:
        yield (limit := min(limit, BATCH_ITEMS_MAX))
        limit *= 2


# Local indexes.


@dataclass(slots=True)
class _Stream:
    """One node's entries. [start, end) is what it has yet to send."""

    share: Share
    start: bytes
    end: bytes
    held: list[Pair] = field(default_factory=list)  # In ascending order.


class _Streams:
    def __init__(self, dispatcher: Dispatcher, plan: QueryPlan, start: bytes, end: bytes) -> None:
        self._plan = plan
        self._target = Target(dispatcher.network, plan.table, plan.index, plan.stale)
        is_narrowed = plan.within != (b"", END)
        rows = stored_intervals(plan.table.salts if is_narrowed else (), *plan.within)
        self.all = [_Stream(share, start, end) for share in self._target.divide(rows)]
        # A shortened entry is put in its place by the indexed fields. The reader then picks the
        # paths, so nodes send whole fields.
        paths = decode_projection(plan.fields)
        names = {str(name) for path in paths for name in (path.steps[0], *path.steps_in({})[:1])}
        names |= {name for column in plan.index.columns for name in column.fields}
        fields = [Path((name,)) for name in sorted(names)]
        self._fields = (
            encode_projection(fields) if paths and len(fields) <= SCAN_FIELDS_MAX else b""
        )

    @property
    def open(self) -> list[_Stream]:
        return [stream for stream in self.all if stream.start < stream.end]

    async def refill(self, limit: int, *, count_only: bool = False) -> int:
        """Ask each node that has nothing held here, in parallel. Returns what they counted."""
        empty, count = [stream for stream in self.open if not stream.held], 0
        pages = [self._target.send(s.share, self._request(s, limit, count_only)) for s in empty]
        for stream, page in zip(empty, pages, strict=True):
            if (reply := unwrap(await page)) is None:
                self.all.remove(stream)
                shares = self._target.divide(stream.share.intervals)
                self.all += [_Stream(share, stream.start, stream.end) for share in shares]
                continue
            count += reply.count
            stream.held = list(zip(reply.positions, reply.values, strict=True))
            if self._plan.reverse:
                stream.end = reply.resume
                stream.held.reverse()
            else:
                stream.start = reply.resume
        return count

    def take_settled(self) -> list[Pair]:
        """The entries that no node can still send an earlier one than, in the query's order."""
        taken, reverse, unread = [], self._plan.reverse, self.open
        if reverse:
            edge = max((stream.end for stream in unread), default=b"")
        else:
            edge = min((stream.start for stream in unread), default=END)
        for stream in self.all:
            cut = bisect_left(stream.held, edge, key=itemgetter(0))
            part = slice(cut, None) if reverse else slice(cut)
            taken += stream.held[part]
            del stream.held[part]
        return sorted(taken, key=itemgetter(0), reverse=reverse)

    def _request(self, stream: _Stream, limit: int, count_only: bool) -> Query:
        plan = self._plan
        scan = Scan(
            start=stream.start,
            end=stream.end,
            reverse=plan.reverse,
            limit=limit,
            where=plan.where,
            fields=self._fields,
            count_only=count_only,
            stale=plan.stale,
        )
        bounds = plan.bounds if plan.index.on_elements else None
        return Query(plan.index.id, stream.share.intervals, scan, bounds)


async def _local_hits(
    dispatcher: Dispatcher, plan: QueryPlan, start: bytes, end: bytes
) -> AsyncGenerator[list[Hit], None]:
    streams, limits = _Streams(dispatcher, plan, start, end), _limits(plan.limit)
    while streams.open:
        await streams.refill(next(limits))
        yield [(entry, row_of(stored), len(stored)) for entry, stored in streams.take_settled()]


async def count_on_nodes(dispatcher: Dispatcher, plan: QueryPlan) -> int:
    """For an exact query of a local index. It may count past the limit."""
    streams, total = _Streams(dispatcher, plan, *plan.rest(plan.after)), 0
    while streams.open and (plan.limit is None or total < plan.limit):
        total += await streams.refill(0, count_only=True)
    return total


# Global indexes.


async def read_pages(
    dispatcher: Dispatcher, table: Table, scan: Scan, limit: int | None = None
) -> AsyncGenerator[list[Pair], None]:
    """Positions and stored rows, as a scan's pages bring them."""
    limits = _limits(limit)
    while scan.start < scan.end:
        reply = unwrap(await dispatcher.read_page(table, replace(scan, limit=next(limits))))
        edge = reply.resume
        scan = replace(scan, end=edge) if scan.reverse else replace(scan, start=edge)
        yield list(zip(reply.positions, reply.values, strict=True))


class RowFetcher:
    """Gets the rows of entries, a few megabytes at a time."""

    def __init__(self, dispatcher: Dispatcher, table: Table, stale: bool = False) -> None:
        self._dispatcher, self._table, self._stale = dispatcher, table, stale
        self._count = FIRST_GETS

    async def join(
        self, entries: Iterable[Named]
    ) -> AsyncGenerator[list[tuple[Named, bytes, bytes]], None]:
        """Each entry with its row's position, and that row or empty bytes."""
        entries, left = iter(entries), list[Named]()
        while batch := left or list(islice(entries, self._count)):
            positions = [named.owner.position for named in batch]
            plain = {position: unsalted(self._table.salts, position) for position in positions}
            rows = await self._get(list(plain.values()))
            fitting = 2 * BATCH_BYTES_MAX // max(1, *map(len, rows))
            self._count = min(fitting, 4 * self._count, BATCH_ITEMS_MAX)
            found = dict(zip(plain, rows, strict=False))
            stored = map(found.__getitem__, takewhile(found.__contains__, positions))
            joined = list(zip(batch, positions, stored, strict=False))
            left = batch[len(joined) :]
            yield joined

    async def _get(self, positions: list[bytes]) -> list[bytes]:
        """The rows of all of them, or of the first few."""
        dispatcher, table = self._dispatcher, self._table
        if dispatcher.network.is_frugal:
            return await dispatcher.get_first(table, positions, self._stale, 0, BATCH_BYTES_MAX)
        return await dispatcher.get_many(table, positions, self._stale)


class _Firsts:
    """The entry at which a query counts each row, in an index on elements."""

    def __init__(self, plan: QueryPlan) -> None:
        self._plan = plan
        self._known: dict[bytes, bytes] = {}  # By the row's position.

    def may_count(self, named: Named) -> bool:
        return self._known.get(named.owner.position, named.entry) == named.entry

    def counts(self, entry: bytes, position: bytes, stored: bytes) -> Row | None:
        if self._known.get(position, entry) != entry:
            return None
        if len(self._known) >= ROWS_REMEMBERED_MAX:
            self._known.clear()
        row = row_of(stored)
        first = self._known[position] = self._plan.index.first_entry(
            position, row, self._plan.bounds
        )
        return row if first == entry else None


async def _global_hits(
    dispatcher: Dispatcher, plan: QueryPlan, start: bytes, end: bytes
) -> AsyncGenerator[list[Hit], None]:
    cluster_map, index, where = dispatcher.network.feed.map, plan.index, compile_where(plan.where)
    entries = catalog.entries_table(cluster_map, plan.table, index)
    scan = Scan(start=start, end=end, reverse=plan.reverse, stale=plan.stale)
    fetcher = RowFetcher(dispatcher, plan.table, plan.stale)
    firsts = _Firsts(plan) if index.on_elements else None

    def bears_out(entry: bytes, position: bytes, stored: bytes) -> Row | None:
        return row if entry in index.entries(position, row := row_of(stored)) else None

    row_at, last = firsts.counts if firsts else bears_out, b""
    async for page in read_pages(dispatcher, entries, scan, plan.limit):
        catalog.current(cluster_map, plan.table, index)  # The page may be a namesake's.
        named = rows_named(page)
        async for batch in fetcher.join(filter(firsts.may_count, named) if firsts else named):
            # Rows are read one by one, so two that swap a unique value can both be seen with it.
            yield [
                (last := entry, row, len(stored))
                for (entry, _, _), position, stored in batch
                if stored
                and entry != last
                and (row := row_at(entry, position, stored))
                and (where is None or where(row))
            ]
