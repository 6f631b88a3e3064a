"""A scan inside a transaction: the table's rows, with the transaction's own writes laid over them.

Pages are read ahead, and a salted key's buckets past where they are cut. None of that concerns the
caller, so what is validated is only the interval up to the last row that it took.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from msgspec import structs

from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.runtime import Future
from shardkv.internal.scans.buckets import stored_intervals
from shardkv.internal.scans.plan import ScanPlan
from shardkv.internal.scans.reader import ScanReader
from shardkv.values import Row, row_of
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.rows import HEADER, encode_fields, fields_of
from shardkv_proto.errors import Error
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.projections import decode_projection, project
from shardkv_proto.records import Table
from shardkv_proto.requests import Interval, Reply, Scan
from shardkv_proto.transactions import Noted

if TYPE_CHECKING:
    from shardkv.internal.transactions.attempt import Attempt


class _PageNoter(Dispatcher):
    """Keeps what each page covered, in stored positions, with the table as it was laid out."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.network)
        self.pages: list[tuple[Table, Noted]] = []

    def read_page(self, table: Table, scan: Scan) -> Future[Reply | Error]:
        page = super().read_page(table, structs.replace(scan, noted=True))
        return self.network.loop.create_task(self._note(table, scan, page))

    async def _note(self, table: Table, scan: Scan, page: Future[Reply | Error]) -> Reply | Error:
        if isinstance(reply := await page, Reply):
            start, end = (reply.resume, scan.end) if scan.reverse else (scan.start, reply.resume)
            self.pages.append((table, Noted(table.layout, start, end, reply.version)))
            self.network.calls.see(reply.version)
        return reply


class TransactionScan:
    """Use up `rows`, then `fetch` more unless it has `ended`. It sees the writes made before it."""

    def __init__(self, attempt: "Attempt", plan: ScanPlan) -> None:
        self.plan = plan
        self._attempt = attempt
        self._write_count = len(attempt.writes)
        written = attempt.written(plan.table)
        edges = [edge for each in plan.sections() for edge in each[:2]] if written else []
        self._own = {each for each in written if bisect_right(edges, each) % 2}
        # Each of those may hide one stored row.
        limit = None if plan.limit is None else plan.limit + len(self._own)
        self._reader = ScanReader(replace(plan, limit=limit))
        self._noter = _PageNoter(attempt.dispatcher)
        self._pages_counted = 0
        self._fetched: dict[bytes, bytes] = {}  # Kept here, since a fetch may fail half-way.
        self._unfetched: Interval = plan.start, plan.end
        self._ready: deque[tuple[bytes, bytes]] = deque()
        self._examined: Interval = END, b""
        self._taken, self._last_taken = 0, plan.after
        self._is_exhausted = False

    @property
    def rows(self) -> Iterator[Row]:
        return self

    @property
    def ended(self) -> bool:
        return self._is_exhausted or self._taken == self.plan.limit

    @property
    def cursor(self) -> str | None:
        return None if self._is_exhausted else self.plan.cursors.encode(self._last_taken)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        if not self.ended:
            self._attempt.check_open()
        plan = self.plan
        while self._ready and not self.ended:
            position, stored = self._ready[0]
            self._examined = (
                (position, plan.end) if plan.reverse else (plan.start, position + b"\0")
            )
            if position in self._own:
                stored = self._own_row(position, stored)
            self._ready.popleft()
            if stored:
                self._taken, self._last_taken = self._taken + 1, position
                return row_of(stored)
        if not self.ended and self._unfetched[0] >= self._unfetched[1]:
            self._is_exhausted, self._examined = True, (plan.start, plan.end)
        raise StopIteration

    async def fetch(self) -> None:
        attempt, plan, reader = self._attempt, self.plan, self._reader
        attempt.count_reads(0)
        self._noter.network = attempt.dispatcher.network
        while not (self._fetched or reader.ended):
            await reader.fetch(self._noter)
            self._fetched = dict(reader.take_stored())
            attempt.count_reads(len(self._noter.pages) - self._pages_counted)
            self._pages_counted = len(self._noter.pages)
        rows, (start, end) = self._fetched, self._unfetched
        if reader.ended:
            rest = END, b""
        elif plan.reverse:
            rest, start = (start, min(rows)), min(rows)
        else:
            rest, end = (max(rows) + b"\0", end), max(rows) + b"\0"
        own = sorted(position for position in self._own if start <= position < end)
        # A filter may have hidden such a row, or a projection cut it. The page's note covers it.
        unread = attempt.unread(plan.table, own, self._write_count)
        if unread and (plan.where or plan.fields):
            found = await attempt.dispatcher.get_noted(plan.table, unread)
            rows = rows | {at: unwrap(each).stored for at, each in zip(unread, found, strict=True)}
        await attempt.confirm_overlap(self, start, end)
        self._ready.extend(sorted((dict.fromkeys(own, b"") | rows).items(), reverse=plan.reverse))
        self._fetched, self._unfetched = {}, rest

    def notes(self, start: bytes = b"", end: bytes = END) -> Iterator[tuple[Noted, int]]:
        """What it has examined within some plain positions, with its table's `renamed` then."""
        start, end = max(start, self._examined[0]), min(end, self._examined[1])
        if start >= end:
            return
        salts, intervals = None, []
        for table, page in self._noter.pages:
            if table.salts != salts:
                salts, intervals = table.salts, stored_intervals(table.salts, start, end)
            for first, past in intervals:
                if (low := max(first, page.start)) < (high := min(past, page.end)):
                    yield Noted(page.layout, low, high, page.stamp), table.renamed.revision

    def _own_row(self, position: bytes, stored: bytes) -> bytes:
        stored = self._attempt.row(self.plan.table, position, self._write_count, stored)
        return as_scanned(stored, self.plan.where, self.plan.fields)


def as_scanned(stored: bytes, where: bytes, fields: bytes) -> bytes:
    """A row as a node would give it, or empty if it would not."""
    if not stored or ((matches := compile_where(where)) and not matches(fields_of(stored))):
        return b""
    if paths := decode_projection(fields):
        return stored[: HEADER.size] + encode_fields(project(fields_of(stored), paths))
    return stored
