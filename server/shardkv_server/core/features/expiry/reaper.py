"""Deleting due rows through the log, whether or not anyone asks for them."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_server.core.features.expiry.schedule import AFTER_ALL_SLOTS, SLOT_TIME_BYTES, Schedule
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.proposal import Room
from shardkv_server.core.partition.rows import STEP_WEIGHT
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.prefetch import Gate, Needs
from shardkv_server.core.storage.sections import PREFIX_BYTES, SCHEDULE
from shardkv_server.core.storage.store import Damaged, Span, Store

STEP_SLOTS = 1_000  # For each tick, those of partitions that are led elsewhere included.
_STEP_COST_SLOTS = 20


class _Pass(Struct):
    """Over the slots of one layout that were due when it began."""

    layout: int
    cursor: bytes
    now_ms: int


class Reaper:
    """Passes over a slot once. It comes back only if a primary here could not log just then, or if
    the node has since begun to lead. So a layout with nothing due costs one comparison a round.
    """

    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        gate: Gate,
        schedule: Schedule,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._map, self._store, self._gate = runtime.map, store, gate
        self._schedule, self._partitions = schedule, partitions
        self._passes: deque[_Pass] = deque()

    def begin_round(self, now_ms: int) -> None:
        cursors, under_way = self._schedule.cursors, {each.layout for each in self._passes}
        for layout, cursor in list(cursors.items()):
            if self._map.layout(layout) is None:
                with suppress(Damaged):
                    self._schedule.forget(layout)
            elif cursor < _after(now_ms) and layout not in under_way:
                self._passes.append(_Pass(layout, cursor, now_ms))
                cursors[layout] = AFTER_ALL_SLOTS

    def tick(self) -> None:
        budget = STEP_SLOTS
        while self._passes and budget > 0 and not self._store.is_backlogged:
            if not self._gate.admits(self._needs(self._passes[0])):
                break
            with suppress(Damaged):  # The file's structure is. Reads still delete what is due.
                budget -= self._step(self._passes.popleft()) + _STEP_COST_SLOTS

    def _needs(self, due: _Pass) -> Needs:
        base = SCHEDULE.of(due.layout)
        yield (span := Span(base + due.cursor, base + _after(due.now_ms), False, STEP_SLOTS))
        yield [row for key in self._store.keys(span)[0] if (row := self._schedule.row_key(key))]

    def _step(self, due: _Pass) -> int:
        """Returns its cost, in slots."""
        store, base, layout = self._store, SCHEDULE.of(due.layout), self._map.layout(due.layout)
        if layout is None or layout.table.retired:
            return 0
        if layout.table.restoring or layout.table.is_shadow:  # It still follows another's rows.
            self._schedule.revisit(due.layout, due.cursor)
            return 0
        end = base + _after(due.now_ms)
        items, rest = store.page(Span(base + due.cursor, end, False, STEP_SLOTS, checked=False))
        slots = [key[PREFIX_BYTES:] for key, _ in items]
        due.cursor = self._reap(layout, due, slots) or rest[PREFIX_BYTES:]
        if base + due.cursor < end:
            self._passes.append(due)
            return STEP_SLOTS
        items, rest = store.page(Span(end, base + AFTER_ALL_SLOTS, items_max=1, checked=False))
        self._schedule.revisit(due.layout, (items[0][0] if items else rest)[PREFIX_BYTES:])
        return len(slots)

    def _reap(self, layout: Layout, due: _Pass, slots: Sequence[bytes]) -> bytes | None:
        """Returns the first slot that there was no room for, if the rows are large."""
        room, unseen = Room(BATCH_BYTES_MAX, BATCH_BYTES_MAX, STEP_SLOTS + STEP_WEIGHT), None
        led: dict[int, tuple[Leader, Evaluation] | None] = {}
        for slot in slots:
            if room.is_used_up:
                unseen = slot
                break
            position = slot[SLOT_TIME_BYTES:]
            id = layout.at(position).id
            if id not in led:
                leader = self._leader(id, slot)
                led[id] = (leader, Evaluation(leader, due.now_ms, room)) if leader else None
            if (begun := led[id]) and begun[0].locks.blocks(position):
                self._schedule.revisit(due.layout, slot)
            elif begun:
                try:
                    begun[1].read(position)
                except Damaged:  # It leads no longer.
                    led[id] = None
        for leader, evaluation in filter(None, led.values()):
            if evaluation.expired:
                leader.propose(evaluation.proposal, in_background=True)
        return unseen

    def _leader(self, partition: int, slot: bytes) -> Leader | None:
        hosted = self._partitions.get(partition)
        leader = hosted.leader if hosted else None
        if leader and leader.refusal(Work.BACKGROUND):
            self._schedule.revisit(leader.state.layout, slot)
            return None
        return leader


def _after(now_ms: int) -> bytes:
    """Where the slots that are due by then end."""
    return (now_ms + 1).to_bytes(SLOT_TIME_BYTES)
