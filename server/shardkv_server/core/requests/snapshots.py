"""A snapshot's time, and gets and scans as of a version.

They show a row that is due to expire until its deletion has been logged, as the feed does. So they
read the same whenever they are asked.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.operations import Status
from shardkv_proto.records import Partition
from shardkv_proto.requests import Interval, Reply
from shardkv_server.core.features.history.closing import close
from shardkv_server.core.features.history.past import Past
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import NOT_READY, Leader
from shardkv_server.core.partition.locks import LOCKED, Lock, Locks
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.requests.admission import NO_TIME, UNKNOWN_LAYOUT, CompiledScan
from shardkv_server.core.requests.reads import (
    CLOSING,
    Attempted,
    Read,
    Reads,
    lease_refusal,
    page_reply,
    retry,
    waits,
)
from shardkv_server.core.runtime import Runtime, Steps
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Span

STEPS_MAX = 40  # A reply ends with the row that takes it past so many.

_UPGRADING = "is being upgraded to keep history"
_INTERRUPTED = Reply(Status.RETRY, "a partition changed while its history was read")
_DAMAGED = Reply(Status.RETRY, "the history is damaged here")


def history_leader(hosted: HostedPartition | None, version: int) -> Leader | str:
    """Who may answer for a version, or why nobody here may."""
    if hosted is None:
        return "is not on this node"
    leader = hosted.leader
    if leader is None:
        return NOT_READY
    if retired := leader.table.retired:
        if version > retired.ceiling:
            return "is from before its table was salted or rekeyed"
    elif leader.is_sealed:
        return NOT_READY
    if hosted.state.history.is_suspect:
        return "is checking its history for damage"
    return _UPGRADING if leader.awaits_history else leader


def is_sound(leader: Leader) -> bool:
    """Whether one that could answer still can, if the map is as it was."""
    primary, history = leader.primary, leader.state.history.progress
    return primary.has_taken_over and not primary.seal.is_closed and not history.is_suspect


def gone(partitions: Mapping[int, HostedPartition], layout: int) -> Reply:
    states = (hosted.state for hosted in partitions.values())
    earliest = max(state.history.horizon for state in states if state.layout == layout)
    message = f"the history is gone: the earliest version left is {earliest}"
    return Reply(Status.GONE, message, version=earliest)


def guarded(steps: Steps[Reply], leaders: Sequence[Leader], version: int) -> Steps[Reply]:
    """Between two steps a partition may leave, or be trimmed. The next attempt learns which."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            reply: Reply = end.value
            return reply
        except Damaged:
            return _DAMAGED
        yield
        for leader in leaders:
            if not is_sound(leader) or leader.state.history.progress.horizon > version:
                return _INTERRUPTED


class SnapshotReads:
    def __init__(
        self,
        runtime: Runtime,
        stamps: Stamps,
        reads: Reads,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._map, self._stamps = runtime.map, stamps
        self._reads, self._partitions = reads, partitions

    def now(self, caller: object, layout: int, intervals: Sequence[Interval]) -> None:
        self._reads.start(caller, partial(self._now, layout, intervals))

    def get(self, caller: object, layout: int, positions: Sequence[bytes], at: int) -> None:
        self._reads.start(caller, partial(self._get, layout, positions, at))

    def scan(self, caller: object, layout: int, scan: CompiledScan, at: int) -> None:
        self._reads.start(caller, partial(self._scan, layout, scan, at))

    def _now(self, layout_id: int, intervals: Sequence[Interval], read: Read) -> Attempted:
        """Under the leases, no other primary has acknowledged anything before the request came.

        A transaction that was has its version here once its locks have resolved. It leaves out
        stamps that have not committed, which no other node could vouch for.
        """
        layout, version = self._map.layout(layout_id), self._stamps.clock.time_us()
        if layout is None or not version:
            return NO_TIME if layout else UNKNOWN_LAYOUT
        partitions = [each for interval in intervals for each in layout.overlapping(*interval)]
        refusals = [
            self._reads.refusal(each, False, read)
            or (LOCKED if self.awaits_locks(each, read) else "")
            for each in partitions
        ]
        if waits(read, refusals):
            return None
        for partition, refusal in zip(partitions, refusals, strict=True):
            leader = refusal or history_leader(self._partitions[partition.id], 0)
            if isinstance(leader, str):
                return retry(partition, leader)
            version = max(version, leader.copy.progress.version, leader.state.history.horizon)
        self._stamps.observe(version)
        return Reply(version=version)

    def awaits_locks(self, partition: Partition, read: Read) -> bool:
        return self._reads.is_locked(partition, read)

    def may_commit_by(self, locks: Iterable[Lock], at: int) -> bool:
        return any(lock.stamp <= at for lock in locks)

    def _leader(
        self, partition: Partition, at: int, read: Read, touched: Callable[[Locks], Iterable[Lock]]
    ) -> Leader | str:
        """Once it is closed. The lease is for a primary that was put back with its memory."""
        leader = history_leader(self._partitions.get(partition.id), at)
        if isinstance(leader, str):
            return leader
        is_closed = close(leader, at)
        if leader.locks.unsettled and self.may_commit_by(touched(leader.locks), at):
            leader.locks.hurry()
            return LOCKED
        return lease_refusal(leader, read) or (leader if is_closed else CLOSING)

    def _get(self, layout_id: int, positions: Sequence[bytes], at: int, read: Read) -> Attempted:
        layout = self._map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        groups = layout.group(positions)
        found = [
            self._leader(each, at, read, lambda locks: locks.at(positions)) for each, _ in groups
        ]
        leaders = [each for each in found if not isinstance(each, str)]
        if any(leader.state.history.horizon > at for leader in leaders):
            return gone(self._partitions, layout_id)
        if waits(read, [each for each in found if isinstance(each, str)]):
            return None

        def steps() -> Steps[Reply]:
            statuses, values = [Status.NO_ROOM] * len(positions), [b""] * len(positions)
            room, past = BATCH_BYTES_MAX, Past()
            for (partition, slots), leader in zip(groups, found, strict=True):
                for slot in slots:
                    if isinstance(leader, str):
                        statuses[slot] = Status.RETRY
                        values[slot] = retry(partition, leader).message.encode()
                    elif room > 0 and past.steps < STEPS_MAX:
                        stored = yield from past.row(leader.state.history, positions[slot], at)
                        statuses[slot], values[slot], room = Status.OK, stored, room - len(stored)
            return Reply(statuses=statuses, values=values)

        for (partition, slots), leader in zip(groups, found, strict=True):
            if not isinstance(leader, str):
                self._reads.count(self._partitions[partition.id], read, "get", positions, slots)
        return guarded(steps(), leaders, at)

    def _scan(self, layout_id: int, scan: CompiledScan, at: int, read: Read) -> Attempted:
        layout = self._map.layout(layout_id)
        if layout is None:
            return UNKNOWN_LAYOUT
        partition = layout.before(scan.end) if scan.reverse else layout.at(scan.start)
        leader = self._leader(
            partition, at, read, lambda locks: locks.between(scan.start, scan.end)
        )
        if isinstance(leader, str):
            return None if waits(read, [leader]) else retry(partition, leader)
        if leader.state.history.horizon > at:
            return gone(self._partitions, layout_id)
        first = max(scan.start, partition.start)
        self._reads.count(self._partitions[partition.id], read, "scan", [first], [0])
        return guarded(_scan_page(leader, scan, at), [leader], at)


def _scan_page(leader: Leader, scan: CompiledScan, at: int) -> Steps[Reply]:
    copy, history = leader.copy, leader.state.history
    start, end = max(copy.prefix + scan.start, copy.start), min(copy.prefix + scan.end, copy.end)
    limit = min(scan.limit or BATCH_ITEMS_MAX, BATCH_ITEMS_MAX)
    span = Span(start, end, scan.reverse, max(limit, BATCH_ITEMS_MAX // 4), BATCH_BYTES_MAX)
    wanted = span.items_max if scan.where else limit
    items, rest = yield from Past().page(history, span, at, wanted, STEPS_MAX)
    examined = len(items)
    if where := scan.where:
        items = [item for item in items if where(fields_of(item[1]))]
    if len(items) > limit:
        del items[limit:]
        rest = items[-1][0] if scan.reverse else items[-1][0] + b"\0"
    return page_reply(scan, items, rest[PREFIX_BYTES:], examined)
