"""Requests that look after an index: flushes of a global one, and checks of a local one."""

from collections.abc import Mapping

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.operations import Status
from shardkv_proto.requests import CheckIndex, Flush, Reply
from shardkv_server.core.features.global_index.trigger import GlobalIndexTrigger
from shardkv_server.core.features.local_index.entries import Entries
from shardkv_server.core.features.local_index.reading import IndexReader
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Work
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.sections import ENTRIES, PREFIX_BYTES, ROWS
from shardkv_server.core.storage.store import Damaged

UNKNOWN_INDEX = Reply(Status.RETRY, "the node knows of no such index that is ready")
_DAMAGED_INDEX = Reply(Status.RETRY, "a record of the index or of a row is damaged here")


def ready_index(layout: Layout | None, index_id: int, scope: str) -> Index | None:
    indexes = layout.table.indexes if layout else ()
    wanted = (index_id, scope, "ready")
    return next((each for each in indexes if (each.id, each.scope, each.state) == wanted), None)


class IndexRequests:
    def __init__(
        self, runtime: Runtime, entries: Entries, partitions: Mapping[int, HostedPartition]
    ) -> None:
        self._runtime, self._entries, self._partitions = runtime, entries, partitions

    def reader(self, layout: Layout, index: Index) -> IndexReader:
        return IndexReader(self._entries, layout, index)

    def flush(self, caller: object, layout_id: int, flush: Flush) -> None:
        runtime, layout = self._runtime, self._runtime.map.layout(layout_id)
        if layout is None or not ready_index(layout, flush.index, "global"):
            runtime.answer(caller, UNKNOWN_INDEX)
            return
        records = {p.id: p for interval in flush.intervals for p in layout.overlapping(*interval)}
        triggers = {id: self._flusher(id, flush) for id in records}
        if unready := [id for id, trigger in triggers.items() if trigger is None]:
            runtime.answer(caller, Reply(Status.RETRY, f"partition {unready[0]} is not ready"))
            return
        outcomes: list[bool] = []

        def done(flushed: bool) -> None:
            outcomes.append(flushed)
            if len(outcomes) == len(triggers):
                again = Reply(Status.RETRY, "a primary changed meanwhile")
                runtime.answer(caller, Reply() if all(outcomes) else again)

        for record, trigger in zip(records.values(), filter(None, triggers.values()), strict=True):
            try:
                trigger.flush([d for d in flush.doubted if record.start <= d[1] < record.end], done)
            except Damaged:
                done(False)

    def _flusher(self, partition: int, flush: Flush) -> GlobalIndexTrigger | None:
        hosted = self._partitions.get(partition)
        leader = hosted.admit(Work.CLIENT if flush.doubted else Work.BARRIER) if hosted else ""
        if isinstance(leader, str) or any(leader.outbox.is_full_at(at) for _, at in flush.doubted):
            return None
        trigger = leader.triggers[flush.index]
        return trigger if isinstance(trigger, GlobalIndexTrigger) and trigger.may_flush else None

    def check(self, caller: object, layout_id: int, check: CheckIndex) -> None:
        """The entries go first, then the rows. A page is judged in one step, so writes cannot
        come between a row and its entry. The cursor is a store key without its layout.
        """
        layout = self._runtime.map.layout(layout_id)
        index = ready_index(layout, check.index, "local")
        if layout is None or index is None:
            self._runtime.answer(caller, UNKNOWN_INDEX)
            return
        find = self._find_missing if check.cursor.startswith(ROWS.prefix) else self._find_ghosts
        try:
            answer = find(layout, index, check.cursor[1:], check.repair)
        except Damaged as damage:
            answer = self.heal(layout, index, damage)
        self._runtime.answer(caller, answer)

    def _find_ghosts(self, layout: Layout, index: Index, cursor: bytes, repair: bool) -> Reply:
        ghosts, count, rest = self.reader(layout, index).ghosts(cursor, self._runtime.id, repair)
        return Reply(
            statuses=[Status.CONDITION_FAILED] * len(ghosts),
            positions=ghosts,
            count=count,
            resume=ROWS.prefix if rest is None else ENTRIES.prefix + rest,
        )

    def _find_missing(self, layout: Layout, index: Index, cursor: bytes, repair: bool) -> Reply:
        partition = layout.at(cursor)
        hosted, rest = self._partitions.get(partition.id), partition.end
        missing: list[bytes] = []
        if hosted and hosted.copy.is_complete:
            if not hosted.state.has_derived(index.id):
                return Reply(Status.RETRY, f"partition {partition.id} is building the index here")
            missing, rest = self.reader(layout, index).missing(hosted.copy, cursor, repair)
        return Reply(
            statuses=[Status.NOT_FOUND] * len(missing),
            positions=missing,
            resume=ROWS.prefix + rest if rest < layout.partitions[-1].end else b"",
        )

    def heal(self, layout: Layout, index: Index, damage: Damaged) -> Reply:
        """A damaged row costs its copy. A damaged entry only has to be derived again."""
        if damage.key.startswith(ENTRIES.prefix):
            self._entries.store.put(damage.key, None)
            self._entries.store.hurry()
            self._runtime.report_damage(f"index {index.name} is being rebuilt here: {damage}")
            for partition in layout.partitions:
                if hosted := self._partitions.get(partition.id):
                    hosted.state.derive_afresh(index.id, f"index {index.name}")
        elif hosted := self._partitions.get(layout.at(damage.key[PREFIX_BYTES:]).id):
            hosted.copy.damage(str(damage))
        return _DAMAGED_INDEX
