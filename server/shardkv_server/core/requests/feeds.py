"""Requests for changes. One that has none to take waits here, and is woken by a commit.

The node keeps nothing for a reader but its waiting request, so a slow one costs writers nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.keys import END
from shardkv_proto.limits import BATCH_BYTES_MAX, INT_MAX
from shardkv_proto.operations import Status
from shardkv_proto.requests import Changes, Interval, Reply
from shardkv_server.core.features.history import History
from shardkv_server.core.features.history.changes import Place, read_changes
from shardkv_server.core.features.history.closing import close, closed_through, keep_ceilings_ahead
from shardkv_server.core.partition.history import HistoryProgress
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.locks import LOCKED
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.requests.admission import REPLACED, UNKNOWN_LAYOUT
from shardkv_server.core.requests.reads import (
    CLOSING,
    OVERLOADED,
    PARKED,
    Attempted,
    Read,
    Reads,
    retry,
)
from shardkv_server.core.requests.snapshots import gone, guarded, history_leader, is_sound
from shardkv_server.core.runtime import Runtime, Steps, ticks

WAIT_S_MAX = 10.0
CLOSE_WAIT_TICKS = ticks(1.0)
REVISIT_TICKS = ticks(0.2)  # For ceilings to renew, deadlines, and partitions that have left.
WAITING_MAX = 1_000
LAG_WINDOW_TICKS = ticks(30.0)


@dataclass(slots=True)
class _Reader:
    caller: object
    layout: int
    request: Changes
    until_tick: int  # It waits no longer, for a change or else for closing.
    target: int = 0  # The version that its page is to reach, once it has one.


class _Share(NamedTuple):
    """The partitions that a request names. A table's readers name the same ones again and again."""

    layout: Layout
    intervals: list[Interval]
    leaders: list[Leader]
    histories: list[HistoryProgress]
    begun: int  # The highest horizon, when it was made.


class Feeds:
    def __init__(
        self,
        runtime: Runtime,
        stamps: Stamps,
        history: History,
        reads: Reads,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self.waiting = 0
        self._runtime, self._stamps, self._stirred = runtime, stamps, history.stirred
        self._reads, self._partitions = reads, partitions
        self._parked: dict[int, list[_Reader]] = {}  # By layout.
        self._shares: dict[int, _Share] = {}  # Likewise, the latest.
        self._lags_ms = [0, 0]  # The greatest in the last window, and in this one.

    @property
    def lag_s(self) -> float:
        """The age of the oldest change that a reader has taken lately."""
        return max(self._lags_ms) / 1000

    def serve(self, caller: object, layout: int, request: Changes) -> None:
        wait_ticks = 0 if request.through else ticks(min(request.wait_ms / 1000, WAIT_S_MAX))
        self._try(_Reader(caller, layout, request, self._runtime.ticks + wait_ticks))

    def wake(self) -> None:
        if not self._stirred:
            return
        stirred = list(self._stirred) if self._parked else ()
        self._stirred.clear()
        for layout in stirred:
            readers = self._parked.pop(layout, ())
            self.waiting -= len(readers)
            for reader in readers:
                self._try(reader)

    def tick(self) -> None:
        if self._runtime.ticks % LAG_WINDOW_TICKS == 0:
            self._lags_ms = [self._lags_ms[1], 0]
            self._shares.clear()
        if self._runtime.ticks % REVISIT_TICKS == 0:
            self._stirred.update(dict.fromkeys(self._parked))
        self.wake()

    def _try(self, reader: _Reader) -> None:
        self._reads.start(reader.caller, partial(self._attempt, reader))

    def _park(self, reader: _Reader) -> Attempted:
        if self.waiting >= WAITING_MAX:
            return OVERLOADED
        self._parked.setdefault(reader.layout, []).append(reader)
        self.waiting += 1
        return PARKED

    def _share(self, layout: Layout, intervals: list[Interval]) -> _Share | Reply:
        """The map makes another `Layout` whenever a partition is sealed, split or handed over."""
        share = self._shares.get(layout.table.layout)
        if (
            share
            and share.layout is layout
            and share.intervals == intervals
            and all(map(is_sound, share.leaders))
        ):
            return share
        leaders = []
        for interval in intervals:
            for partition in layout.overlapping(*interval):
                leader = history_leader(self._partitions.get(partition.id), 0)
                if isinstance(leader, str):
                    return retry(partition, leader)
                leaders.append(leader)
        histories = [leader.state.history for leader in leaders]
        begun = max(history.horizon for history in histories)
        share = _Share(layout, intervals, leaders, [each.progress for each in histories], begun)
        self._shares[layout.table.layout] = share
        return share

    def _attempt(self, reader: _Reader, _: Read) -> Attempted:
        request, layout = reader.request, self._runtime.map.layout(reader.layout)
        if layout is None:
            return UNKNOWN_LAYOUT
        seen = request.after - (request.after_position < END)  # It has had all of this version.
        last = request.until or INT_MAX
        if retired := layout.table.retired:
            if min(seen + 1, last) > retired.ceiling:
                return REPLACED
            last = min(last, retired.ceiling)
        share = self._share(layout, request.intervals)
        if isinstance(share, Reply):
            return share
        if max(share.begun, *[each.horizon for each in share.histories]) > seen:
            return gone(self._partitions, reader.layout)

        leaders, tick, now = share.leaders, self._runtime.ticks, self._stamps.now()
        newest = max([each.newest for each in share.histories])
        if not reader.target:
            if newest <= seen and tick < reader.until_tick and last > now:
                keep_ceilings_ahead(leaders)
                return self._park(reader)
            wanted = max(request.through, newest if newest > seen else 0, 1)
            reader.target = last if last <= now else wanted
            reader.until_tick = tick + CLOSE_WAIT_TICKS
        closed = min([closed_through(leader, now) for leader in leaders])
        if closed < reader.target:
            if unclosed := [leader for leader in leaders if not close(leader, reader.target)]:
                is_late = tick >= reader.until_tick
                return retry(unclosed[0].copy.record, CLOSING) if is_late else self._park(reader)
            closed = reader.target
        if (unlocked := self.below_locks(leaders)) < reader.target:
            for leader in leaders:
                leader.locks.hurry()
            if tick < reader.until_tick:
                return self._park(reader)
            if unlocked <= seen:  # Otherwise the page ends early, as a full one does.
                locked = min(leaders, key=lambda leader: leader.locks.changes_above)
                return retry(locked.copy.record, LOCKED)
        closed, after = min(closed, unlocked, last), (request.after, request.after_position)
        if min(newest, closed) <= seen:
            version, position = max(after, (closed, END))
            return Reply(version=version, resume=position)
        return guarded(self._page(layout, request, after, newest, closed), leaders, seen)

    def below_locks(self, leaders: list[Leader]) -> int:
        return min([leader.locks.changes_above for leader in leaders])

    def _page(
        self, layout: Layout, request: Changes, after: Place, newest: int, closed: int
    ) -> Steps[Reply]:
        page = yield from read_changes(
            lambda position: self._partitions[layout.at(position).id].state.history,
            request.intervals,
            after,
            min(newest, closed),
            min(request.bytes_max or BATCH_BYTES_MAX, BATCH_BYTES_MAX),
        )
        if page.changes:
            lag_ms = self._stamps.clock.trusted_ms() - page.steady_ms
            self._lags_ms[1] = max(self._lags_ms[1], lag_ms)
        version, position = page.reached
        version = closed if position == END else version
        return Reply(Status.OK, version=version, resume=position, changes=page.changes)
