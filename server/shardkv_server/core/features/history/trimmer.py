"""Deleting old records through the log, so that all copies keep the same ones.

A record's age is the time that has elapsed, not what its version says: a step of cluster time
neither empties the history nor keeps it for years.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from math import inf

from msgspec import Struct

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.operations import ChangeKind
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.history_records import HistoryRecord, decode_record
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.runtime import Runtime, ticks
from shardkv_server.core.storage.prefetch import Gate, Needs, Prefetcher
from shardkv_server.core.storage.sections import (
    HISTORY,
    MARKERS,
    PREFIX_BYTES,
    VERSION_BYTES,
    id_in,
    position_in_history,
    under,
)
from shardkv_server.core.storage.store import Damaged, Span, Store

ROUND_TICKS = ticks(1.0)
STEP_RECORDS, STEP_BYTES = 1_000, 4 << 20
STEPS_A_TICK = 4  # More than a node can write in one, even if a load makes it late.
LOW_DISK_KEEP_MS = 5_000  # Enough for a live feed and a short snapshot.
_LATE_MS_MAX = 10_000  # A pass waits until it has this much to trim, so that it logs few entries.


class _Pass(Struct):
    """Over the records of one layout that were old when it began."""

    layout: int
    cursor: bytes
    before_ms: int

    @property
    def next_page(self) -> Span:
        return Span(self.cursor, under(HISTORY.of(self.layout))[1], False, STEP_RECORDS, STEP_BYTES)


class Trimmer:
    def __init__(
        self,
        runtime: Runtime,
        clock: NodeClock,
        store: Store,
        prefetcher: Prefetcher,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._runtime, self._map, self._clock = runtime, runtime.map, clock
        self._store, self._partitions = store, partitions
        self._gate = Gate(prefetcher, self._go_on)  # One cold step in a tick would fall behind.
        self._passes: deque[_Pass] = deque()

    def tick(self) -> None:
        with suppress(Damaged):  # The scrubber sees to it, and the next round begins again.
            if self._runtime.ticks % ROUND_TICKS == 0 and (now_ms := self._clock.trusted_ms()):
                self._begin_round(now_ms)
        self._go_on()

    def _go_on(self) -> None:
        with suppress(Damaged):
            for _ in range(STEPS_A_TICK):
                if not self._passes or self._store.is_backlogged:
                    break
                if self._gate.admits(self._needs(self._passes[0])):
                    self._step(self._passes.popleft())

    def _begin_round(self, now_ms: int) -> None:
        (start, end), under_way = HISTORY.keys, {each.layout for each in self._passes}
        while start < end:
            items, start = self._store.page(Span(start, end, items_max=1))
            for key, stored in items:
                start, layout = under(key[:PREFIX_BYTES])[1], self._map.layout(id_in(key))
                if layout is None or layout.table.retired or id_in(key) in under_way:
                    continue
                keep_ms = layout.table.history_ms
                if self._is_short_of_disk(layout):
                    keep_ms = min(keep_ms, LOW_DISK_KEEP_MS)
                late_ms = min(keep_ms // 20, _LATE_MS_MAX)
                if decode_record(stored).steady_ms < now_ms - keep_ms - late_ms:
                    self._passes.append(_Pass(id_in(key), key, now_ms - keep_ms))

    def _is_short_of_disk(self, layout: Layout) -> bool:
        """A table can be read only as far back as all of its partitions, so all give way."""
        low = {node.id for node in self._map.running_nodes() if node.low_disk}
        return bool(low) and any(low.intersection(each.replicas) for each in layout.partitions)

    def _needs(self, due: _Pass) -> Needs:
        yield (span := due.next_page)
        yield [
            MARKERS.of(due.layout) + position_in_history(key)
            for key, stored in self._store.page(span).items
            if decode_record(stored).kind >= ChangeKind.DELETE
        ]

    def _step(self, due: _Pass) -> None:
        layout = self._map.layout(due.layout)
        if layout is None:
            return
        is_short = self._is_short_of_disk(layout)
        held = None if is_short else self._map.held_version(layout.table)
        newest, end = inf if held is None else held, under(HISTORY.of(due.layout))[1]
        items, due.cursor = self._store.page(due.next_page)
        begun: dict[int, tuple[Leader, Proposal, int] | None] = {}
        for key, stored in items:
            record, version = decode_record(stored), key[PREFIX_BYTES:][:VERSION_BYTES]
            if record.steady_ms >= due.before_ms or int.from_bytes(version) > newest:
                due.cursor = end
                break
            position = position_in_history(key)
            if (id := layout.at(position).id) not in begun:
                begun[id] = self._begin(id)
            if (own := begun[id]) and (is_short or int.from_bytes(version) <= own[2]):
                _trim(own[1], record, version, position)
        for leader, proposal, _ in filter(None, begun.values()):
            if proposal.trimmed:
                leader.propose(proposal)
        if due.cursor < end:
            self._passes.append(due)

    def _begin(self, partition: int) -> tuple[Leader, Proposal, int] | None:
        hosted = self._partitions.get(partition)
        leader = hosted.admit(Work.BARRIER) if hosted else ""
        return None if isinstance(leader, str) else (leader, leader.begin(), self.limit(leader))

    def limit(self, leader: Leader) -> int:
        """The horizon stays below any record that a lock may yet make."""
        return leader.locks.changes_above


def _trim(proposal: Proposal, record: HistoryRecord, version: bytes, position: bytes) -> None:
    proposal.trimmed.append(version + position)
    proposal.horizon = max(proposal.horizon, int.from_bytes(version))
    if record.kind >= ChangeKind.DELETE and proposal.record(MARKERS, position) == version:
        proposal.put(MARKERS, position, None)
