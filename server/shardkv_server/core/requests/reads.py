"""Gets, scans and queries. They see committed rows only, in partitions that the node serves.

A locked row may have been changed by a transaction that is acknowledged already. So a read waits
for the locks that it finds on arrival. A later lock's transaction overlaps the read, and can be
taken to follow it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.indexes import Bounds
from shardkv_proto.encoding.rows import HEADER, encode_fields, fields_of
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import project
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.operations import Status
from shardkv_proto.records import Partition
from shardkv_proto.reports.heat import STALE, Operation
from shardkv_proto.requests import Interval, Reply
from shardkv_server.core.features.expiry import Expiry
from shardkv_server.core.features.expiry.filter import ExpiryFilter
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import NOT_READY, Leader
from shardkv_server.core.partition.locks import LOCKED, Lock
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.partition.uncommitted import Backlog
from shardkv_server.core.replication.lease import TRUSTED_S
from shardkv_server.core.requests.admission import UNKNOWN_LAYOUT, CompiledScan
from shardkv_server.core.requests.indexes import UNKNOWN_INDEX, IndexRequests, ready_index
from shardkv_server.core.runtime import Runtime, Steps, ticks
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Span

LEASE_WAIT_TICKS = ticks(0.25)
LOCK_AGE_TICKS_MAX = ticks(2.0)  # An older one may be stuck, and to wait would block the session.
LOCK_WAIT_S = 0.1  # If other keys could be answered, which may be other callers'.
WAITING_READS_MAX = 1_000  # For a lease, and as many again for their turn.
TURN_S = 0.005  # Of reading between two flushes, so that a busy node is still heard from.

_NO_LEASE = "has a primary that is waiting to hear from its followers"
# A read does not wait for these, since it would hold up all who share its request or its session.
_LATE_FOLLOWERS = "has a primary that cannot reach its followers"
CLOSING = "is waiting for the writes up to that version"
_DAMAGED = "has a damaged copy here"
_WORTH_WAITING = frozenset({_NO_LEASE, CLOSING, LOCKED})
OVERLOADED = Reply(Status.RETRY, "the node is overloaded")
PARKED = Reply(Status.RETRY, "parked")  # No answer: whoever made the attempt will start another.

# An answer, the steps that lead to one, or None while it waits for a lease or a commit.
Attempted: TypeAlias = Reply | Steps[Reply] | None
Groups: TypeAlias = list[tuple[Partition, list[int]]]  # As `Layout.group` gives them.


class Read(Struct):
    caller: object
    attempt: Callable[["Read"], Attempted]
    arrived_at: float
    lease_for: float  # The moment that a lease must cover.
    patience_ticks: int
    expiry: ExpiryFilter | None = None  # Once it has read rows that may expire.
    steps: Steps[Reply] | None = None  # One is taken in each turn.
    stamp: int = 0  # The node's highest, when it first met a lock.
    lock: Lock | None = None  # That it is waiting for.
    may_wait: bool = True

    def awaits(self, leader: Leader, locks: Iterable[Lock]) -> bool:
        """Whether any of these was there when it came. If so, its age sets the read's patience."""
        self.stamp = self.stamp or leader.stamps.highest
        for lock in locks:
            if lock.stamp <= self.stamp or lock.is_inherited:
                leader.locks.hurry()
                if self.may_wait and (not self.lock or lock.since_tick > self.lock.since_tick):
                    age_ticks = leader.copy.runtime.ticks - lock.since_tick
                    self.lock, self.patience_ticks = lock, LOCK_AGE_TICKS_MAX - age_ticks
                return True
        return False

    def awaits_between(self, leader: Leader | None, intervals: Sequence[Interval]) -> bool:
        if not (leader and leader.locks.unsettled):
            return False
        return any(self.awaits(leader, leader.locks.between(*each)) for each in intervals)


class Reads:
    def __init__(
        self,
        runtime: Runtime,
        clock: NodeClock,
        traffic: Traffic,
        expiry: Expiry,
        indexes: IndexRequests,
        backlog: Backlog,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._runtime, self._clock, self._traffic = runtime, clock, traffic
        self._expiry, self._indexes, self._partitions = expiry, indexes, partitions
        self._backlog = backlog
        self._waiting: list[Read] = []
        self._queued: deque[Read] = deque()
        self._spent_s = 0.0
        self._latest_now = -inf  # What this node's clock should show, going by its callers'.

    @property
    def is_behind(self) -> bool:
        return bool(self._queued)

    def hear_time(self, caller_ms: int) -> None:
        """If a caller's clock is ahead, ours may have stood still, as in a paused machine.

        Leases are then taken to be that much older. At worst, that costs a read a round trip.
        """
        runtime = self._runtime
        if (lead_ms := caller_ms - self._clock.request_ms()) > 0:
            now = runtime.clock.now() + min(lead_ms / 1000, TRUSTED_S)
            self._latest_now = max(self._latest_now, now)

    def begin_turn(self) -> None:
        self._spent_s = 0.0
        for _ in range(len(self._queued)):
            if self._spent_s >= TURN_S:
                break
            self._attempt(self._queued.popleft())

    def get(
        self,
        caller: object,
        layout: int,
        positions: Sequence[bytes],
        stale: bool,
        noted: bool = False,
    ) -> None:
        self.start(caller, partial(self._get, layout, positions, stale, noted))

    def scan(self, caller: object, layout: int, scan: CompiledScan) -> None:
        self.start(caller, partial(self._scan, layout, scan))

    def query(
        self,
        caller: object,
        layout: int,
        index: int,
        intervals: Sequence[Interval],
        scan: CompiledScan,
        bounds: Bounds | None = None,
    ) -> None:
        """A page of a local index. The intervals are in order, and apart."""
        bounds = bounds or Bounds(scan.start, scan.end, scan.reverse)
        self.start(caller, partial(self._query, layout, index, intervals, scan, bounds))

    def after_locks(
        self, caller: object, layout: int, intervals: Sequence[Interval], go_on: Callable[[], None]
    ) -> None:
        """Go on once the transactions that have been acknowledged are in the rows here."""

        def attempt(read: Read) -> Attempted:
            found = self._runtime.map.layout(layout)
            partitions = (
                [p for each in intervals for p in found.overlapping(*each)] if found else []
            )
            for partition in partitions:
                if self.is_locked(partition, read):
                    return None if waits(read, [LOCKED]) else retry(partition, LOCKED)
            go_on()
            return PARKED

        self.start(caller, attempt)

    def is_locked(self, partition: Partition, read: Read) -> bool:
        hosted = self._partitions.get(partition.id)
        leader = hosted.leader if hosted else None
        return read.awaits_between(leader, [(partition.start, partition.end)])

    def retry_waiting(self, ticks_passed: int = 0) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        for read in waiting:
            read.patience_ticks -= ticks_passed
            if read.lock and not (ticks_passed or read.lock.is_settled):
                self._waiting.append(read)
            else:
                read.lock = None
                self._attempt(read)

    def start(self, caller: object, attempt: Callable[[Read], Attempted]) -> None:
        patience = LEASE_WAIT_TICKS if len(self._waiting) < WAITING_READS_MAX else 0
        now = self._runtime.clock.now()
        lease_for = max(now, self._latest_now)
        self._attempt(Read(caller, attempt, now, lease_for, patience, may_wait=patience > 0))

    def _attempt(self, read: Read) -> None:
        if self._spent_s >= TURN_S:
            if len(self._queued) < WAITING_READS_MAX:
                self._queued.append(read)
            else:
                self._runtime.answer(read.caller, OVERLOADED)
            return
        began = self._runtime.clock.now()
        answer = read.steps or read.attempt(read)
        if answer is None:
            self._waiting.append(read)
        elif not isinstance(answer, Reply):
            self._step(read, answer)
        elif answer is not PARKED:
            (read.expiry or self._runtime).answer(read.caller, answer)
        self._spent_s += self._runtime.clock.now() - began

    def _step(self, read: Read, steps: Steps[Reply]) -> None:
        try:
            next(steps)
        except StopIteration as end:
            self._runtime.answer(read.caller, end.value)
        else:
            read.steps = steps
            self._queued.append(read)

    def refusal(self, partition: Partition, stale: bool, read: Read) -> str:
        """Why the partition cannot be read here, if it cannot.

        A lease that covers the read's arrival is enough, however long the node then paused: what
        is committed here by now was the latest state at some moment since.
        """
        hosted = self._partitions.get(partition.id)
        if hosted is None:
            return "is not on this node"
        if stale and not self._is_retired(partition):
            return "" if hosted.copy.may_answer_stale else "has no in-sync copy here"
        leader = hosted.leader
        if leader is None or leader.is_sealed:
            return NOT_READY
        return lease_refusal(leader, read)

    def _is_retired(self, partition: Partition) -> bool:
        table = self._runtime.map.table_of(partition)
        return bool(table and table.retired)

    def _filter(
        self, layout: Layout, stale: bool, read: Read, noted: bool = False
    ) -> ExpiryFilter | None:
        read.expiry = self._expiry.filter(layout, stale)
        if read.expiry:
            read.expiry.is_noted = noted
        return read.expiry

    def _get(
        self, layout_id: int, positions: Sequence[bytes], stale: bool, noted: bool, read: Read
    ) -> Reply | None:
        layout = self._runtime.map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        groups = layout.group(positions)
        refusals = [self.refusal(partition, stale, read) for partition, _ in groups]
        if waits(read, refusals):
            return None
        has_locks = self._backlog.unsettled_locks and not stale
        locked = self._locked_slots(groups, positions, read) if has_locks else []
        if locked and waits(read, [LOCKED]):
            waited_s = self._runtime.clock.now() - read.arrived_at
            if len(locked) == len(positions) or waited_s < LOCK_WAIT_S:
                return None
        statuses, values = [Status.OK] * len(positions), [b""] * len(positions)
        room = BATCH_BYTES_MAX
        for (partition, slots), refusal in zip(groups, refusals, strict=True):
            if not refusal:
                hosted = self._partitions[partition.id]
                copy = hosted.copy
                self.count(hosted, read, "stale get" if stale else "get", positions, slots)
                try:
                    for slot in slots:
                        if room <= 0:
                            statuses[slot] = Status.NO_ROOM
                        elif stored := copy.get(copy.prefix + positions[slot]):
                            values[slot] = stored
                            room -= len(stored)
                except Damaged:
                    refusal = _DAMAGED
            if refusal:
                for slot in slots:
                    statuses[slot] = Status.RETRY
                    values[slot] = f"partition {partition.id} {refusal}".encode()
        for id, slot in locked:
            statuses[slot], values[slot] = Status.RETRY, f"partition {id} {LOCKED}".encode()
        if expiry := self._filter(layout, stale, read, noted):
            expiry.blank(positions, statuses, values)
        stamps = self._stamps_to_note(groups, positions) if noted else ()
        return Reply(statuses=statuses, values=values, versions=stamps)

    def _leaders(self, groups: Groups) -> Iterator[tuple[Leader, list[int]]]:
        for partition, slots in groups:
            if (hosted := self._partitions.get(partition.id)) and (leader := hosted.leader):
                yield leader, slots

    def _locked_slots(
        self, groups: Groups, positions: Sequence[bytes], read: Read
    ) -> list[tuple[int, int]]:
        """Each with its partition."""
        return [
            (leader.copy.record.id, slot)
            for leader, slots in self._leaders(groups)
            for slot in slots
            if (locks := leader.locks.unsettled.get(positions[slot])) and read.awaits(leader, locks)
        ]

    def _stamps_to_note(self, groups: Groups, positions: Sequence[bytes]) -> list[int]:
        stamps = [0] * len(positions)
        for leader, slots in self._leaders(groups):
            locks = leader.locks
            usual = locks.stamp_to_note(())
            for slot in slots:
                passed = locks.unsettled.get(positions[slot])
                stamps[slot] = locks.stamp_to_note(passed) if passed else usual
        return stamps

    def _scan(self, layout_id: int, scan: CompiledScan, read: Read) -> Reply | None:
        layout = self._runtime.map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        partition = layout.before(scan.end) if scan.reverse else layout.at(scan.start)
        if refusal := self.refusal(partition, scan.stale, read):
            return None if waits(read, [refusal]) else retry(partition, refusal)
        hosted = self._partitions[partition.id]
        copy = hosted.copy
        start, end = (
            max(copy.prefix + scan.start, copy.start),
            min(copy.prefix + scan.end, copy.end),
        )
        limit = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
        wide = Span(start, end, scan.reverse, max(limit, BATCH_ITEMS_MAX // 4), BATCH_BYTES_MAX)
        span = wide if scan.where else wide._replace(items_max=limit)
        expiry = self._filter(layout, scan.stale, read, scan.noted)
        try:
            items, rest = copy.page(span)
            if expiry and span != wide and expiry.is_any_due(row for _, row in items):
                items, rest = copy.page(wide)  # Or a small limit would cost a commit for each few.
        except Damaged:
            return retry(partition, _DAMAGED)
        leader, stamp = None if scan.stale else hosted.leader, 0
        if leader and (scan.noted or leader.locks.unsettled):
            low, high = (rest, end) if scan.reverse else (start, rest)
            locks = list(leader.locks.between(low[PREFIX_BYTES:], high[PREFIX_BYTES:]))
            if locks and read.awaits(leader, locks):
                return None if waits(read, [LOCKED]) else retry(partition, LOCKED)
            stamp = leader.locks.stamp_to_note(locks)
        first = (items[0][0] if items else start)[PREFIX_BYTES:]
        self.count(hosted, read, "stale scan" if scan.stale else "scan", [first], [0])
        examined = len(items)
        if where := scan.where:
            items = [item for item in items if where(fields_of(item[1]))]
        if expiry:
            items = [(k, row) for k, row in items if not expiry.hides(k[PREFIX_BYTES:], row)]
        if len(items) > limit:
            del items[limit:]
            rest = items[-1][0] if scan.reverse else items[-1][0] + b"\0"
        return page_reply(scan, items, rest[PREFIX_BYTES:], examined, stamp if scan.noted else 0)

    def _query(
        self,
        layout_id: int,
        index_id: int,
        intervals: Sequence[Interval],
        scan: CompiledScan,
        bounds: Bounds,
        read: Read,
    ) -> Reply | None:
        layout = self._runtime.map.layout(layout_id)
        index = ready_index(layout, index_id, "local")
        if layout is None or index is None:
            return UNKNOWN_INDEX
        partitions = [each for interval in intervals for each in layout.overlapping(*interval)]
        refusals = [self.refusal(partition, scan.stale, read) for partition in partitions]
        if waits(read, refusals):
            return None
        for partition, refusal in zip(partitions, refusals, strict=True):
            if refusal or not self._partitions[partition.id].state.has_derived(index.id):
                return retry(partition, refusal or "is building the index here")
        for partition in partitions if self._backlog.unsettled_locks and not scan.stale else ():
            # A locked row may be about to enter any page of the index.
            own = [
                each for each in intervals if each[0] < partition.end and partition.start < each[1]
            ]
            if read.awaits_between(self._partitions[partition.id].leader, own):
                return None if waits(read, [LOCKED]) else retry(partition, LOCKED)
        expiry = self._filter(layout, scan.stale, read)
        limit = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
        span = Span(scan.start, scan.end, scan.reverse, limit)
        hides = expiry.hides if expiry else None
        try:
            reader = self._indexes.reader(layout, index)
            items, rest = reader.query(span, bounds, intervals, scan.where, hides)
        except Damaged as damage:
            return self._indexes.heal(layout, index, damage)
        return page_reply(scan, items, rest[PREFIX_BYTES:], reader.examined)

    def count(
        self,
        hosted: HostedPartition,
        read: Read,
        kind: Operation,
        positions: Sequence[bytes],
        slots: list[int],
    ) -> None:
        now, layout = read.arrived_at, hosted.copy.record.layout
        rate = hosted.load.stale_reads if kind in STALE else hosted.load.reads
        rate.add(len(slots), now)
        if self._traffic.count(now, layout, len(slots)):
            self._traffic.draw(now, layout, slots, partial(_describe, positions, kind))


def lease_refusal(leader: Leader, read: Read) -> str:
    if leader.primary.was_primary_at(read.lease_for):
        return ""
    return _NO_LEASE if leader.primary.expects_leases else _LATE_FOLLOWERS


def waits(read: Read, refusals: list[str]) -> bool:
    return read.patience_ticks > 0 and not _WORTH_WAITING.isdisjoint(refusals)


def retry(partition: Partition, reason: str) -> Reply:
    return Reply(Status.RETRY, f"partition {partition.id} {reason}")


def _describe(positions: Sequence[bytes], kind: Operation, slot: int) -> tuple[bytes, Operation]:
    return positions[slot], kind


def page_reply(
    scan: CompiledScan, items: list[Item], resume: bytes, examined: int, stamp: int = 0
) -> Reply:
    if scan.count_only:
        return Reply(count=len(items), resume=resume, version=stamp, examined=examined)
    return Reply(
        positions=[key[PREFIX_BYTES:] for key, _ in items],
        values=[_project(stored, scan.fields) if scan.fields else stored for _, stored in items],
        count=len(items),
        resume=resume,
        version=stamp,
        examined=examined,
    )


def _project(stored: bytes, paths: Sequence[Path]) -> bytes:
    return stored[: HEADER.size] + encode_fields(project(fields_of(stored), paths))
