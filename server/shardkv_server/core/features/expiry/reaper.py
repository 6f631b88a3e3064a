"""Deleting due rows through the log, whether or not anyone asks for them."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Struct

from shardkv_proto.clustermap import Layout
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_server.core.features.expiry.schedule import AFTER_ALL_SLOTS, SLOT_TIME_BYTES
from shardkv_server.core.features.local_index.entries import STEP_ELEMENTS
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.outbox.queue import Writer
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.entries import Effect
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Change, Damaged, Span

STEP_SLOTS = 1_000  # For each tick, those of partitions that are led elsewhere included.
_STEP_COST_SLOTS = 20


def evaluate_expiry(replica: Replica, now_ms: int) -> Evaluation:
    """For a replica that takes writes. Reading a due row through it deletes the row."""
    primary, upkeep = replica.role, replica.upkeep()
    table = replica.copy.context.map.table_of(replica.copy.record)
    assert isinstance(primary, Primary)
    assert table
    return Evaluation(table, upkeep.indexes if upkeep else (), primary, now_ms)


def log_expiry(
    replica: Replica,
    evaluation: Evaluation,
    done: Callable[[bool], None],
    *,
    is_chore: bool = False,
) -> None:
    """`done` does not wait for global indexes, since a query checks each entry against its row."""
    primary, upkeep = replica.role, replica.upkeep()
    assert isinstance(primary, Primary)
    primary.version = evaluation.version
    notes: list[Change] = []
    if upkeep and upkeep.follows_writes:
        writer = Writer(done, overdue=lambda: None)
        notes, done = upkeep.post(upkeep.stage(evaluation.changes()), (), writer, is_chore)
    primary.log(Effect(evaluation.rows, notes=notes), {}, done, evaluation.elements)


class _Walk(Struct):
    """A pass over the slots of one layout that were due when it began."""

    prefix: bytes  # Of its rows.
    cursor: bytes
    now_ms: int


class Reaper:
    """Passes over a slot once. It comes back only if a primary here could not log just then, or if
    the node has since begun to lead. So a layout with nothing due costs one comparison a round.
    """

    def __init__(self, context: Context, replicas: dict[int, Replica]) -> None:
        self._context = context
        self._replicas = replicas
        self._schedule = context.local_indexes.schedule
        self._walks: deque[_Walk] = deque()

    def begin_round(self) -> None:
        now_ms, cursors = self._context.time_ms(), self._schedule.cursors
        horizon, walking = _after(now_ms), {walk.prefix for walk in self._walks}
        for prefix, cursor in list(cursors.items()):
            if self._layout(prefix) is None:
                with suppress(Damaged):
                    self._schedule.forget(prefix)
            elif cursor < horizon and prefix not in walking:
                self._walks.append(_Walk(prefix, cursor, now_ms))
                cursors[prefix] = AFTER_ALL_SLOTS

    def tick(self) -> None:
        budget = STEP_SLOTS
        while self._walks and budget > 0 and not self._context.store.is_backlogged:
            with suppress(Damaged):  # The file's structure is. Reads still delete what is due.
                budget -= self._step(self._walks.popleft()) + _STEP_COST_SLOTS

    def _layout(self, prefix: bytes) -> Layout | None:
        return self._context.map.layout(int.from_bytes(prefix[len(keyspace.ROWS) :]))

    def _step(self, walk: _Walk) -> int:
        """Returns its cost, in slots."""
        store, base = self._context.store, keyspace.slots_beside(walk.prefix)
        layout = self._layout(walk.prefix)
        if layout is None:
            return 0
        if layout.table.restoring or layout.table.is_heir:  # It still follows another's rows.
            self._schedule.revisit(walk.prefix, walk.cursor)
            return 0
        end = base + _after(walk.now_ms)
        items, rest = store.page(Span(base + walk.cursor, end, False, STEP_SLOTS, checked=False))
        slots = [key[ROW_PREFIX_BYTES:] for key, _ in items]
        walk.cursor = self._reap(layout, walk, slots) or rest[ROW_PREFIX_BYTES:]
        if base + walk.cursor < end:
            self._walks.append(walk)
            return STEP_SLOTS
        items, rest = store.page(Span(end, base + AFTER_ALL_SLOTS, items_max=1, checked=False))
        self._schedule.revisit(walk.prefix, (items[0][0] if items else rest)[ROW_PREFIX_BYTES:])
        return len(slots)

    def _reap(self, layout: Layout, walk: _Walk, slots: Sequence[bytes]) -> bytes | None:
        """Returns the first slot that there was no room for, if the rows are large."""
        evaluations: dict[int, Evaluation | None] = {}
        room, elements, unseen = BATCH_BYTES_MAX, 0, None
        for slot in slots:
            if room <= 0 or elements >= STEP_ELEMENTS:
                unseen = slot
                break
            position = slot[SLOT_TIME_BYTES:]
            partition = layout.at(position).id
            if partition not in evaluations:
                evaluations[partition] = self._begin(partition, walk, slot)
            if evaluation := evaluations[partition]:
                room, elements = room + evaluation.expired_bytes, elements - evaluation.elements
                try:
                    evaluation.read(position)
                except Damaged:  # It leads no longer.
                    evaluations[partition] = None
                room, elements = room - evaluation.expired_bytes, elements + evaluation.elements
        for partition, evaluation in evaluations.items():
            if evaluation and evaluation.rows:
                log_expiry(
                    self._replicas[partition], evaluation, lambda committed: None, is_chore=True
                )
        return unseen

    def _begin(self, partition: int, walk: _Walk, slot: bytes) -> Evaluation | None:
        replica = self._replicas.get(partition)
        if not replica or not isinstance(replica.role, Primary):
            return None
        upkeep = replica.upkeep()
        if replica.write_refusal() or (upkeep and not upkeep.outbox.has_room_for_chores()):
            self._schedule.revisit(walk.prefix, slot)
            return None
        return evaluate_expiry(replica, walk.now_ms)


def _after(now_ms: int) -> bytes:
    """Where the slots that are due by then end."""
    return (now_ms + 1).to_bytes(SLOT_TIME_BYTES)
