"""Requests that look after an index: flushes of a global one, and audits of a local one."""

from collections.abc import Sequence

from shardkv_proto.clustermap import Layout
from shardkv_proto.indexes import Index
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.operations import Status
from shardkv_proto.requests import Interval, Reply
from shardkv_proto.rows import fields_of
from shardkv_server.core.features.local_index.entries import STEP_ELEMENTS, cut
from shardkv_server.core.partition.leader import Upkeep
from shardkv_server.core.partition.outbox.queue import Outbox
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Span

UNKNOWN_INDEX = Reply(Status.RETRY, "the node knows of no such index that is ready")
DAMAGED_INDEX = Reply(Status.RETRY, "a record of the index or of a row is damaged here")


def ready_index(layout: Layout | None, index_id: int, scope: str) -> Index | None:
    indexes = layout.table.indexes if layout else ()
    wanted = (index_id, scope, "ready")
    return next((each for each in indexes if (each.id, each.scope, each.state) == wanted), None)


class IndexRequests:
    def __init__(self, context: Context, replicas: dict[int, Replica]) -> None:
        self._context = context
        self._replicas = replicas

    def flush(
        self,
        token: object,
        layout_id: int,
        index_id: int,
        intervals: Sequence[Interval],
        doubted: Sequence[tuple[bytes, bytes]],
    ) -> None:
        context = self._context
        layout = context.map.layout(layout_id)
        index = ready_index(layout, index_id, "global")
        if layout is None or index is None:
            context.answer(token, UNKNOWN_INDEX)
            return
        partitions = {p.id: p for interval in intervals for p in layout.overlapping(*interval)}
        upkeeps: list[Upkeep] = []
        for partition in partitions:
            replica = self._replicas.get(partition)
            upkeep = replica.upkeep() if replica and not replica.write_refusal() else None
            if not upkeep or not upkeep.may_flush(index) or _is_full(upkeep.outbox, doubted):
                context.answer(token, Reply(Status.RETRY, f"partition {partition} is not ready"))
                return
            upkeeps.append(upkeep)
        outcomes: list[bool] = []

        def done(flushed: bool) -> None:
            outcomes.append(flushed)
            if len(outcomes) == len(upkeeps):
                again = Reply(Status.RETRY, "a primary changed meanwhile")
                context.answer(token, Reply() if all(outcomes) else again)

        for record, upkeep in zip(partitions.values(), upkeeps, strict=True):
            try:
                upkeep.flush(index, [d for d in doubted if record.start <= d[1] < record.end], done)
            except Damaged:
                done(False)

    def audit(
        self, token: object, layout_id: int, index_id: int, cursor: bytes, repair: bool
    ) -> None:
        """The entries go first, then the rows. A page is judged in one step, so writes cannot
        come between a row and its entry. The cursor is a store key without its layout.
        """
        context = self._context
        layout = context.map.layout(layout_id)
        index = ready_index(layout, index_id, "local")
        if layout is None or index is None:
            context.answer(token, UNKNOWN_INDEX)
            return
        try:
            if cursor.startswith(keyspace.ROWS):
                answer = self._find_missing(layout, index, cursor[1:], repair)
            else:
                answer = self._find_ghosts(layout, index, cursor[1:], repair)
        except Damaged as damage:
            heal(context, self._replicas, layout, index, damage)
            answer = DAMAGED_INDEX
        context.answer(token, answer)

    def _find_ghosts(self, layout: Layout, index: Index, cursor: bytes, repair: bool) -> Reply:
        context, rows = self._context, keyspace.rows_prefix(layout.table.layout)
        prefix, end = keyspace.section(keyspace.entries_prefix(index.id))
        ghosts, count, room = [], 0, BATCH_BYTES_MAX
        items, rest = context.store.page(Span(prefix + cursor, end))
        cache = context.local_indexes.cache
        elements_max = cache.elements + STEP_ELEMENTS
        for key, position in items:
            if room <= 0 or cache.elements >= elements_max:
                rest = key
                break
            stored = context.store.get(rows + position)
            room -= len(stored or b"")
            count += layout.at(position).primary == context.id
            if not cache.has(index, position, stored, key[len(prefix) :]):
                ghosts.append((key, position))
        if context.sweeps.overlap(prefix, end):  # They are known of, and on their way out.
            ghosts = []
        for key, _ in ghosts if repair else ():
            context.store.put(key, None)
        return Reply(
            statuses=[Status.CONDITION_FAILED] * len(ghosts),
            positions=[position for _, position in ghosts],
            count=count,
            resume=keyspace.ENTRIES + rest[len(prefix) :] if rest < end else keyspace.ROWS,
        )

    def _find_missing(self, layout: Layout, index: Index, cursor: bytes, repair: bool) -> Reply:
        context, entries = self._context, keyspace.entries_prefix(index.id)
        partition = layout.at(cursor)
        replica, missing, rest = self._replicas.get(partition.id), [], partition.end
        if replica and replica.copy.is_whole:
            copy = replica.copy
            if not copy.has_derived(index):
                return Reply(Status.RETRY, f"partition {partition.id} is building the index here")
            (items, rest), _ = cut(copy.page(Span(copy.prefix + cursor, copy.end)), [index])
            rest = rest[ROW_PREFIX_BYTES:]
            for key, stored in items:
                for entry in index.entries(position := key[ROW_PREFIX_BYTES:], fields_of(stored)):
                    if context.store.get(entries + entry) != position:
                        missing.append((entry, position))
        for entry, position in missing if repair else ():
            context.store.put(entries + entry, position)
        return Reply(
            statuses=[Status.NOT_FOUND] * len(missing),
            positions=[position for _, position in missing],
            resume=keyspace.ROWS + rest if rest < layout.partitions[-1].end else b"",
        )


def _is_full(outbox: Outbox, doubted: Sequence[tuple[bytes, bytes]]) -> bool:
    return any(outbox.is_full() or outbox.is_full_at(position) for _, position in doubted)


def heal(
    context: Context, replicas: dict[int, Replica], layout: Layout, index: Index, damage: Damaged
) -> None:
    """A damaged row costs its copy. A damaged entry only has to be derived again."""
    if damage.key.startswith(keyspace.ENTRIES):
        context.store.put(damage.key, None)
        context.store.hurry()
        context.report_damage(f"index {index.name} is being rebuilt here: {damage}")
        for partition in layout.partitions:
            if replica := replicas.get(partition.id):
                replica.copy.derive_afresh(index)
    elif replica := replicas.get(layout.at(damage.key[ROW_PREFIX_BYTES:]).id):
        replica.copy.damage(str(damage))
