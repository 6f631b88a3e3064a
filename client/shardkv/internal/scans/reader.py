"""Reading intervals of positions in order, several pieces at a time.

They are cut where the map's partitions meet, but only to read in parallel. Each piece asks
whoever owns its next position now, so splits, merges, moves and failovers change nothing.
"""

from collections import deque
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any

from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.placing import (
    Swapped,
    any_layout_of,
    layout_of,
    of_one_table,
    renamed_at,
)
from shardkv.internal.requests.runtime import Future, side_by_side
from shardkv.internal.requests.tracing import Tracer
from shardkv.internal.scans.buckets import read_page, stored_intervals
from shardkv.internal.scans.plan import ScanPlan
from shardkv.values import Explanation, Row, row_of
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.errors import Error
from shardkv_proto.requests import Interval, Reply, Scan

PIECES_IN_FLIGHT_MAX = 8
_PAGE_LIMIT_MAX = (1 << 32) - 1


@dataclass(slots=True)
class _Piece:
    start: bytes
    end: bytes
    where: bytes
    page: Future[Reply | Error] | None = None

    def advance(self, reply: Reply, reverse: bool) -> bool:
        """Leave out what a page covered. True while some of the piece is left."""
        if reverse:
            self.end = reply.resume
        else:
            self.start = reply.resume
        self.page = None
        return self.start < self.end


def _layout(dispatcher: Dispatcher, plan: ScanPlan) -> Layout:
    find = any_layout_of if plan.past and plan.is_whole else layout_of
    return find(dispatcher.network.feed.map, plan.table, plan.version)


def _pieces(dispatcher: Dispatcher, plan: ScanPlan) -> Iterator[_Piece]:
    layout, step = _layout(dispatcher, plan), -1 if plan.reverse else 1
    return (
        _Piece(max(start, partition.start), min(end, partition.end), where)
        for start, end, where in plan.sections(layout.table.schema)[::step]
        for partition in layout.overlapping(start, end)[::step]
    )


def _read(
    dispatcher: Dispatcher,
    plan: ScanPlan,
    piece: _Piece,
    *,
    limit: int = 0,
    count_only: bool = False,
) -> Coroutine[Any, Any, Reply | Error]:
    scan = Scan(
        start=piece.start,
        end=piece.end,
        reverse=plan.reverse,
        limit=min(limit, _PAGE_LIMIT_MAX),
        where=piece.where,
        fields=plan.fields,
        count_only=count_only,
        stale=plan.stale,
        at=plan.version,
    )
    return read_page(dispatcher, plan.table, scan, any_key=bool(plan.past) and plan.is_whole)


class ScanReader:
    """Use up `rows`, then `fetch` more unless it has `ended`.

    Only `fetch` needs the event loop. Nothing runs between fetches but requests already sent, so a
    scan can be dropped at any point.
    """

    def __init__(self, plan: ScanPlan) -> None:
        self.rows: Iterator[Row] = iter(())
        self.ended = False
        self.part_of: Tracer | None = None  # Set by a caller for whom it is a step of a longer job.
        self._tracer: Tracer | None = None
        self._loop: object = None  # The one that the pages under way belong to.
        self._plan = plan
        self._unread: Iterator[_Piece] | None = None
        self._window: deque[_Piece] = deque()
        # A limited scan widens only as it finds pieces that fall short of its limit.
        self._width = PIECES_IN_FLIGHT_MAX if plan.limit is None else 1
        self._fetched = 0
        self._renamed_at = 0
        self._before: bytes | None = plan.after  # The last position of the pages before.
        self._positions: Sequence[bytes] = ()
        self._untaken: Iterator[bytes] = iter(())  # `rows`, as stored. It gives the cursor.

    @property
    def cursor(self) -> str | None:
        last = self._last_taken()
        return None if last is None else self._plan.cursors.encode(last, self._plan.past)

    async def fetch(self, dispatcher: Dispatcher) -> None:
        if self.part_of:
            await self._fetch(dispatcher.traced(self.part_of))
            return
        tracer = self._tracer = self._tracer or self._plan.tracer(dispatcher.network, "scan")
        before = self._fetched
        await self._fetch(dispatcher.traced(tracer))
        tracer.count(self._fetched - before)
        if (
            tracer.is_paged and self.ended and not self._window
        ):  # The last page falls short of its limit.
            tracer.report(dispatcher.network)

    async def _fetch(self, dispatcher: Dispatcher) -> None:
        if self._loop is not dispatcher.network.loop:  # As in a forked child.
            self._loop = dispatcher.network.loop
            for piece in self._window:
                piece.page = None
        plan = self._plan = self._plan.pinned(dispatcher.network.feed)
        self._prefetch(dispatcher)
        if not self._window:
            self.ended, self._before, self._positions = True, None, ()
            return
        piece, limit = self._window[0], self._plan.limit
        assert piece.page
        answer = await piece.page
        if (
            not plan.past
            and renamed_at(dispatcher.network.feed.map, plan.table) != self._renamed_at
        ):
            self._follow_name()
            return
        reply = unwrap(answer)
        self._before, self._positions = self._last_taken(), reply.positions
        if limit is not None and self._fetched + len(self._positions) > limit:
            self.ended = True  # A row past the limit shows that there is more.
            self._positions = self._positions[: limit - self._fetched]
        self._fetched += len(self._positions)
        self._untaken = iter(reply.values[: len(self._positions)])
        self.rows = map(row_of, self._untaken)
        if not piece.advance(reply, self._plan.reverse):
            self._window.popleft()
            self._width = min(self._width * 2, PIECES_IN_FLIGHT_MAX)
        if not self.ended:
            self._prefetch(dispatcher)

    def take_stored(self) -> list[tuple[bytes, bytes]]:
        """In place of `rows`: those of the last fetch as they are stored, with their positions."""
        stored = list(self._untaken)
        return list(zip(self._positions[len(self._positions) - len(stored) :], stored, strict=True))

    def _follow_name(self) -> None:
        """One scan gives the rows of one table, so it can only begin again if it has given none."""
        if self._fetched:
            raise Swapped(self._plan.table.name)
        self._unread = None
        self._window.clear()

    def _last_taken(self) -> bytes | None:
        taken = len(self._positions) - length_hint(self._untaken)
        return self._positions[taken - 1] if taken else self._before

    def _prefetch(self, dispatcher: Dispatcher) -> None:
        plan = self._plan
        if self._unread is None:
            self._unread = _pieces(dispatcher, plan)
            self._renamed_at = renamed_at(dispatcher.network.feed.map, plan.table)
        self._window.extend(islice(self._unread, self._width - len(self._window)))
        limit = 0 if plan.limit is None else plan.limit + 1 - self._fetched
        for piece in self._window:
            page = piece.page
            # A page that failed while nobody was waiting for it gets another chance.
            if not page or page.cancelled() or (page.done() and isinstance(page.result(), Error)):
                reading = _read(dispatcher, plan, piece, limit=limit)
                piece.page = dispatcher.network.loop.create_task(reading)


async def count(dispatcher: Dispatcher, plan: ScanPlan) -> int:
    map, plan = dispatcher.network.feed.map, plan.pinned(dispatcher.network.feed)
    dispatcher = dispatcher.traced(plan.tracer(dispatcher.network, "count"))
    return await of_one_table(map, plan.table, partial(_count, dispatcher, plan))


async def _count(dispatcher: Dispatcher, plan: ScanPlan) -> int:
    pieces = _pieces(dispatcher, plan)
    total = 0

    async def count_pieces() -> None:
        nonlocal total
        for piece in pieces:
            while plan.limit is None or total < plan.limit:
                reply = unwrap(await _read(dispatcher, plan, piece, count_only=True))
                total += reply.count
                if not piece.advance(reply, plan.reverse):
                    break

    await side_by_side(dispatcher.network.loop, count_pieces, PIECES_IN_FLIGHT_MAX)
    return total if plan.limit is None else min(total, plan.limit)


async def explain(dispatcher: Dispatcher, plan: ScanPlan) -> Explanation:
    layout = _layout(dispatcher, plan.pinned(dispatcher.network.feed))
    return explain_intervals(layout, [each[:2] for each in plan.sections(layout.table.schema)])


def explain_intervals(layout: Layout, plain: Sequence[Interval]) -> Explanation:
    intervals = (each for given in plain for each in stored_intervals(layout.table.salts, *given))
    partitions = {p.id: p for interval in intervals for p in layout.overlapping(*interval)}.values()
    return Explanation(len(partitions), len({partition.primary for partition in partitions}))
