"""Gets, scans and queries. They see committed rows only, in partitions that the node serves."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from msgspec import Struct
from msgspec.msgpack import encode

from shardkv_proto.clustermap import Layout
from shardkv_proto.expressions.conditions import Predicate
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import project
from shardkv_proto.heat import Operation
from shardkv_proto.indexes import Bounds, Index
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.operations import Status
from shardkv_proto.records import Partition
from shardkv_proto.requests import Interval, Pull, Reply
from shardkv_proto.rows import HEADER, encode_fields, fields_of, is_due
from shardkv_proto.salts import salt_of
from shardkv_server.core.features.expiry.filter import Screen
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.replication.lease import TRUSTED_S
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests.indexes import (
    DAMAGED_INDEX,
    UNKNOWN_INDEX,
    heal,
    ready_index,
)
from shardkv_server.core.requests.pulls import read_page
from shardkv_server.core.requests.shapes import MISPLACED
from shardkv_server.core.runtime import Context, ticks
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES, entries_prefix, rows_prefix
from shardkv_server.core.storage.store import Damaged, Item, Span

LEASE_WAIT_TICKS = ticks(0.25)
WAITING_READS_MAX = 1_000  # For a lease, and as many again for their turn.
TURN_S = 0.005  # Of reading between two flushes, so that a busy node is still heard from.
QUERY_ENTRIES_MAX = 4_000  # Looked at for one page, those of rows that were not asked for included.
QUERY_ELEMENTS_MAX = 10_000  # Of their rows, encoded for one page.

_NO_LEASE = "has a primary that is renewing its leases"
# A read does not wait for these, since it would hold up all who share its request or its session.
_LATE_BACKUPS = "has a primary that cannot reach its backups"
_DAMAGED = "has a damaged copy here"
UNKNOWN_LAYOUT = Reply(Status.RETRY, "the node has not heard of the table")
_OVERLOADED = Reply(Status.RETRY, "the node is overloaded")


class Scan(Struct, frozen=True):
    start: bytes
    end: bytes
    reverse: bool = False
    limit: int = 0
    where: Predicate | None = None
    fields: Sequence[Path] = ()
    count_only: bool = False
    stale: bool = False


class _Read(Struct):
    token: object
    attempt: Callable[["_Read"], Reply | None]  # None while it waits for a lease.
    arrived_at: float
    lease_for: float  # The moment that a lease must cover.
    patience_ticks: int
    screen: Screen | None = None  # Once it has read rows that may expire.


class Reads:
    def __init__(self, context: Context, replicas: dict[int, Replica]) -> None:
        self._context = context
        self._replicas = replicas
        self._waiting: list[_Read] = []
        self._queued: deque[_Read] = deque()
        self._spent_s = 0.0
        self._latest_now = -inf  # What this node's clock should show, going by its callers'.
        self._stragglers = Stragglers(context)

    @property
    def is_behind(self) -> bool:
        return bool(self._queued)

    def hear_time(self, caller_ms: int) -> None:
        """If a caller's clock is ahead, ours may have stood still, as in a paused machine.

        Leases are then taken to be that much older. At worst, that costs a read a round trip.
        """
        context = self._context
        if (lead_ms := caller_ms - context.request_ms()) > 0:
            now = context.clock.now() + min(lead_ms / 1000, TRUSTED_S)
            self._latest_now = max(self._latest_now, now)

    def begin_turn(self) -> None:
        self._spent_s = 0.0
        while self._queued and self._spent_s < TURN_S:
            self._attempt(self._queued.popleft())

    def get(self, token: object, layout: int, positions: Sequence[bytes], stale: bool) -> None:
        self._start(token, partial(self._get, layout, positions, stale))

    def scan(self, token: object, layout: int, scan: Scan) -> None:
        self._start(token, partial(self._scan, layout, scan))

    def pull(self, token: object, layout: int, pull: Pull) -> None:
        self._start(token, partial(self._pull, layout, pull))

    def query(
        self,
        token: object,
        layout: int,
        index: int,
        intervals: Sequence[Interval],
        scan: Scan,
        bounds: Bounds | None = None,
    ) -> None:
        """A page of a local index. The intervals are in order, and apart."""
        bounds = bounds or Bounds(scan.start, scan.end, scan.reverse)
        self._start(token, partial(self._query, layout, index, intervals, scan, bounds))

    def retry_waiting(self, ticks_passed: int = 0) -> None:
        if ticks_passed:
            self._stragglers.tick()
        waiting, self._waiting = self._waiting, []
        for read in waiting:
            read.patience_ticks -= ticks_passed
            self._attempt(read)

    def _start(self, token: object, attempt: Callable[[_Read], Reply | None]) -> None:
        patience = LEASE_WAIT_TICKS if len(self._waiting) < WAITING_READS_MAX else 0
        now = self._context.clock.now()
        self._attempt(_Read(token, attempt, now, max(now, self._latest_now), patience))

    def _attempt(self, read: _Read) -> None:
        if self._spent_s >= TURN_S:
            if len(self._queued) < WAITING_READS_MAX:
                self._queued.append(read)
            else:
                self._context.answer(read.token, _OVERLOADED)
            return
        began = self._context.clock.now()
        if answer := read.attempt(read):
            (read.screen or self._context).answer(read.token, answer)
        else:
            self._waiting.append(read)
        self._spent_s += self._context.clock.now() - began

    def _refusal(self, partition: Partition, stale: bool, read: _Read) -> str:
        """Why the partition cannot be read here, if it cannot.

        A lease that covers the read's arrival is enough, however long the node then paused: what
        is committed here by now was the latest state at some moment since.
        """
        replica = self._replicas.get(partition.id)
        if replica is None:
            return "is not on this node"
        if stale:
            in_sync = replica.copy.is_whole and self._context.id in partition.in_sync
            # Until the node is registered, an empty copy may stand where a full one was lost.
            is_known = replica.copy.progress.commit or self._context.is_registered
            return "" if in_sync and is_known else "has no in-sync copy here"
        role = replica.role
        if not isinstance(role, Primary) or not role.is_serving:
            return "has no primary that is ready"
        if role.was_primary_at(read.lease_for):
            return ""
        return _NO_LEASE if role.expects_leases else _LATE_BACKUPS

    def _screen(self, layout: Layout, stale: bool, read: _Read) -> Screen | None:
        if rows_prefix(layout.table.layout) in self._context.local_indexes.schedule.cursors:
            read.screen = Screen(self._context, self._replicas, layout, stale, self._stragglers)
        return read.screen

    def _get(
        self, layout_id: int, positions: Sequence[bytes], stale: bool, read: _Read
    ) -> Reply | None:
        layout = self._context.map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        if (salts := layout.table.salts) and any(salt_of(salts, each) for each in positions):
            return Reply(Status.INVALID, MISPLACED)
        groups = layout.group(positions)
        refusals = [self._refusal(partition, stale, read) for partition, _ in groups]
        if read.patience_ticks > 0 and _NO_LEASE in refusals:
            return None
        statuses, values = [Status.OK] * len(positions), [b""] * len(positions)
        room = BATCH_BYTES_MAX
        for (partition, slots), refusal in zip(groups, refusals, strict=True):
            if not refusal:
                replica = self._replicas[partition.id]
                self._note(replica, read, "stale get" if stale else "get", positions, slots)
                try:
                    for slot in slots:
                        if room <= 0:
                            statuses[slot] = Status.NO_ROOM
                        elif stored := replica.copy.row(positions[slot]):
                            values[slot] = stored
                            room -= len(stored)
                except Damaged:
                    refusal = _DAMAGED
            if refusal:
                for slot in slots:
                    statuses[slot] = Status.RETRY
                    values[slot] = f"partition {partition.id} {refusal}".encode()
        if screen := self._screen(layout, stale, read):
            screen.blank(positions, statuses, values)
        return Reply(statuses=statuses, values=values)

    def _scan(self, layout_id: int, scan: Scan, read: _Read) -> Reply | None:
        layout = self._context.map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        partition = layout.before(scan.end) if scan.reverse else layout.at(scan.start)
        refusal = self._refusal(partition, scan.stale, read)
        if read.patience_ticks > 0 and refusal == _NO_LEASE:
            return None
        if refusal:
            return Reply(Status.RETRY, f"partition {partition.id} {refusal}")
        replica = self._replicas[partition.id]
        copy = replica.copy
        start, end = (
            max(copy.prefix + scan.start, copy.start),
            min(copy.prefix + scan.end, copy.end),
        )
        limit = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
        wide = Span(start, end, scan.reverse, max(limit, BATCH_ITEMS_MAX // 4), BATCH_BYTES_MAX)
        span = wide if scan.where else wide._replace(items_max=limit)
        screen = self._screen(layout, scan.stale, read)
        try:
            items, rest = copy.page(span)
            if screen and span != wide and any(is_due(row, screen.now_ms) for _, row in items):
                items, rest = copy.page(wide)  # Or a small limit would cost a commit for each few.
        except Damaged:
            return Reply(Status.RETRY, f"partition {partition.id} {_DAMAGED}")
        first = (items[0][0] if items else start)[ROW_PREFIX_BYTES:]
        self._note(replica, read, "stale scan" if scan.stale else "scan", [first], [0])
        if where := scan.where:
            items = [item for item in items if where(fields_of(item[1]))]
        if screen:
            items = [(k, row) for k, row in items if not screen.hides(k[ROW_PREFIX_BYTES:], row)]
        if len(items) > limit:
            del items[limit:]
            rest = items[-1][0] if scan.reverse else items[-1][0] + b"\0"
        return _page(scan, items, rest[ROW_PREFIX_BYTES:])

    def _pull(self, layout_id: int, pull: Pull, read: _Read) -> Reply | None:
        layout = self._context.map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        partition = layout.at(pull.start)
        refusal = self._refusal(partition, False, read)
        if read.patience_ticks > 0 and refusal == _NO_LEASE:
            return None
        if refusal:
            return Reply(Status.RETRY, f"partition {partition.id} {refusal}")
        try:
            page = read_page(self._replicas[partition.id].copy, layout.table.schema, pull)
        except Damaged:
            return Reply(Status.RETRY, f"partition {partition.id} {_DAMAGED}")
        return Reply(values=[encode(page)])

    def _query(
        self,
        layout_id: int,
        index_id: int,
        intervals: Sequence[Interval],
        scan: Scan,
        bounds: Bounds,
        read: _Read,
    ) -> Reply | None:
        layout = self._context.map.layout(layout_id)
        index = ready_index(layout, index_id, "local")
        if layout is None or index is None:
            return UNKNOWN_INDEX
        partitions = [each for interval in intervals for each in layout.overlapping(*interval)]
        refusals = [self._refusal(partition, scan.stale, read) for partition in partitions]
        if read.patience_ticks > 0 and _NO_LEASE in refusals:
            return None
        for partition, refusal in zip(partitions, refusals, strict=True):
            if refusal or not self._replicas[partition.id].copy.has_derived(index):
                refusal = refusal or "is building the index here"
                return Reply(Status.RETRY, f"partition {partition.id} {refusal}")
        screen = self._screen(layout, scan.stale, read)
        try:
            hits = self._hits(rows_prefix(layout_id), index, intervals, scan, bounds, screen)
            return _page(scan, *hits)
        except Damaged as damage:
            heal(self._context, self._replicas, layout, index, damage)
            return DAMAGED_INDEX

    def _hits(
        self,
        rows: bytes,
        index: Index,
        intervals: Sequence[Interval],
        scan: Scan,
        bounds: Bounds,
        screen: Screen | None,
    ) -> tuple[list[Item], bytes]:
        """Keys of entries, each with the row that bears it out, and where to resume."""
        store, prefix = self._context.store, entries_prefix(index.id)
        edges = [edge for interval in intervals for edge in interval]
        limit = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
        span = Span(prefix + scan.start, prefix + scan.end, scan.reverse, min(4 * limit, 1_000))
        hits: list[Item] = []
        room, entries_left = BATCH_BYTES_MAX, QUERY_ENTRIES_MAX
        cache = self._context.local_indexes.cache
        elements_max = cache.elements + QUERY_ELEMENTS_MAX
        while True:
            items, rest = store.page(span)
            for key, position in items:
                if bisect_right(edges, position) % 2 and (stored := store.get(rows + position)):
                    entry, room = key[ROW_PREFIX_BYTES:], room - len(stored)
                    if index.on_elements:
                        matches = cache.first(index, position, stored, bounds) == entry
                        matches = matches and (not scan.where or scan.where(fields_of(stored)))
                    else:
                        matches = entry in index.entries(position, fields := fields_of(stored))
                        matches = matches and (not scan.where or scan.where(fields))
                    if matches and not (screen and screen.hides(position, stored)):
                        hits.append((key, stored))
                    if len(hits) == limit or room <= 0 or cache.elements > elements_max:
                        return hits, (key if scan.reverse else key + b"\0")[ROW_PREFIX_BYTES:]
            entries_left -= span.items_max
            span = span._replace(end=rest) if scan.reverse else span._replace(start=rest)
            if span.start >= span.end or entries_left <= 0:
                return hits, rest[ROW_PREFIX_BYTES:]
            span = span._replace(items_max=min(4 * span.items_max, 1_000))

    def _note(
        self,
        replica: Replica,
        read: _Read,
        kind: Operation,
        positions: Sequence[bytes],
        slots: list[int],
    ) -> None:
        now, layout = read.arrived_at, replica.copy.record.layout
        replica.load.reads.add(len(slots), now)
        replica.load.samples.append(positions[slots[replica.load.pick(len(slots))]])
        if self._context.traffic.count(now, layout, len(slots)):
            self._context.traffic.draw(now, layout, slots, partial(_describe, positions, kind))


def _describe(positions: Sequence[bytes], kind: Operation, slot: int) -> tuple[bytes, Operation]:
    return positions[slot], kind


def _page(scan: Scan, items: list[Item], resume: bytes) -> Reply:
    if scan.count_only:
        return Reply(count=len(items), resume=resume)
    return Reply(
        positions=[key[ROW_PREFIX_BYTES:] for key, _ in items],
        values=[_project(stored, scan.fields) if scan.fields else stored for _, stored in items],
        count=len(items),
        resume=resume,
    )


def _project(stored: bytes, paths: Sequence[Path]) -> bytes:
    return stored[: HEADER.size] + encode_fields(project(fields_of(stored), paths))
