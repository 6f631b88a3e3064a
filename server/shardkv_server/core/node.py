"""A storage node as a state machine: events in through its methods, effects out through `flush`.

The driver owes it three things. Messages and answers may go out as soon as they are flushed,
since none is made before what it promises is on disk. A log write is synced between `begin_sync`
and `finish_sync`, and a checkpoint is committed between `begin_checkpoint` and
`finish_checkpoint`; one of each may be under way at a time. Beginning a checkpoint may make a sync
due.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from random import Random

from shardkv_proto import records
from shardkv_proto.control import Petition
from shardkv_proto.records import Record, StorageId
from shardkv_server.core.context import Clock, Context, Effects, ticks
from shardkv_server.core.expiry.reaper import Reaper
from shardkv_server.core.holdings import Holdings
from shardkv_server.core.indexes.intake import take_in
from shardkv_server.core.indexes.messages import (
    AnyIndexMessage,
    AskOutcomes,
    AskWatermark,
    Deliver,
    IndexMessage,
    Outcomes,
    Receipt,
    Watermark,
)
from shardkv_server.core.indexes.tombstones import Tombstones
from shardkv_server.core.replication.lease import RENEW_EVERY_S
from shardkv_server.core.replication.messages import Message
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests.indexes import IndexRequests
from shardkv_server.core.requests.reads import Reads
from shardkv_server.core.requests.writes import Writes
from shardkv_server.core.storage.journal import LogWrite
from shardkv_server.core.storage.store import PAGE_ITEMS, Change, Damaged, Disk, Span, Store

CHECKPOINT_TICKS = ticks(0.5)
FORGET_TICKS = ticks(1.0)
REAP_TICKS = ticks(1.0)
_CHORE_STEP_ROWS = 20  # What a step costs beside its rows.
_INDEX_ROW_COST = 4  # Of indexing a row, against counting one. It is what throttles a build.


class Node:
    def __init__(
        self,
        id: StorageId,
        disk: Disk,
        log: Iterable[tuple[int, bytes | None]],
        clock: Clock,
        random: Random,
    ) -> None:
        """Recover from the data file, and from the log's batches, where None is a damaged one."""
        self.context = context = Context(id, Store(disk), clock, random)
        self.holdings = Holdings(context, log)
        self.replicas = self.holdings.replicas
        self.reads = Reads(context, self.replicas)
        self.writes = Writes(context, self.replicas)
        self.indexes = IndexRequests(context, self.replicas)
        self.petitions: dict[int, Petition] = {}
        self._active: dict[int, None] = {}  # Idle partitions get no ticks, and so cost nothing.
        self._forgetting = False
        self._renew_at = 0.0
        self._tombstones = Tombstones(context, self.holdings.copies)
        self._reaper = Reaper(context, self.replicas)

    def on_map(self, changes: Mapping[str, bytes], touched: list[Record]) -> None:
        self.holdings.on_map(changes, touched)
        if any(isinstance(record, records.Node) for record in touched):
            self.context.woken.update(dict.fromkeys(self.replicas))

    def receive(self, sender: StorageId, messages: Iterable[Message]) -> None:
        for message in messages:
            replica = self.replicas.get(message.partition)
            if isinstance(message, IndexMessage):
                self._receive_for_index(replica, sender, message)
            elif replica:
                replica.receive(sender, message)

    def _receive_for_index(
        self, replica: Replica | None, sender: StorageId, message: AnyIndexMessage
    ) -> None:
        context = self.context
        upkeep = replica.upkeep() if replica else None
        match message:
            case Deliver():
                take_in(context, replica, sender, message)
            case Receipt() if upkeep:
                upkeep.on_receipt(message)
            case AskWatermark() if upkeep:
                upkeep.tell_watermark(sender, message.index)
            case AskOutcomes():
                self.writes.witnesses.testify(sender, message)
            case Outcomes():
                self.writes.witnesses.hear(sender, message)
            case Watermark() if context.map.layout(message.index):
                context.watermarks.lift(message.index, message.start, message.end, message.version)

    def tick(self) -> None:
        context = self.context
        context.ticks += 1
        budget_rows = PAGE_ITEMS  # For chores, which must not hold requests up.
        active, self._active = self._active, {}
        for partition in active:
            if replica := self.replicas.get(partition):
                copy = replica.copy
                if replica.tick() or (copy.is_whole and not copy.is_counted) or copy.underived:
                    copy.wake()
                if budget_rows > 0:
                    with suppress(Damaged):
                        budget_rows -= self._chore(replica)
        while budget_rows > 0 and context.sweeps.pending and not context.store.is_backlogged:
            budget_rows -= context.sweeps.step(context.local_indexes.sweep) + _CHORE_STEP_ROWS
        if context.ticks % FORGET_TICKS == 0 and not self._tombstones.is_busy:
            self._tombstones.begin_round()
        if self._tombstones.is_busy:  # Outside the budget, since writes make them without pause.
            self._tombstones.step()
        if context.ticks % REAP_TICKS == 0:
            self._reaper.begin_round()
        self._reaper.tick()  # Likewise.
        if self._forgetting or context.ticks % FORGET_TICKS == 0:
            self._forgetting = context.results.forget_old(context.time_ms())
        if context.ticks % CHECKPOINT_TICKS == 0 and not context.store.is_clean:
            context.store.hurry()
        self.writes.witnesses.tick()
        self._renew_leases()
        self.reads.retry_waiting(ticks_passed=1)

    def _renew_leases(self) -> None:
        context, now = self.context, self.context.clock.now()
        if context.leases_in_use and now >= self._renew_at:
            partitions, context.leases_in_use = context.leases_in_use, {}
            self._renew_at = now + RENEW_EVERY_S
            for replica in map(self.replicas.get, partitions):
                if replica and isinstance(replica.role, Primary):
                    replica.role.renew_leases(now)

    def _chore(self, replica: Replica) -> int:
        """Take a step of whatever must read all of a copy. Returns its cost, in rows."""
        copy = replica.copy
        if copy.is_whole and not copy.is_counted:
            page = copy.page(Span(copy.progress.counted_to, copy.end))
            copy.count(*page)
            return len(page.items) + _CHORE_STEP_ROWS
        if self.context.store.is_backlogged:
            return 0
        if index := copy.underived:
            return copy.derive(index, PAGE_ITEMS // 2) * 2 + _CHORE_STEP_ROWS
        upkeep = replica.upkeep()
        return upkeep.build() * _INDEX_ROW_COST if upkeep else 0

    def flush(self) -> Effects:
        """Let every woken partition act, and hand over all that the events so far have caused."""
        context = self.context
        self.reads.begin_turn()
        while context.woken or context.id in context.effects.messages:
            if to_itself := context.effects.messages.pop(context.id, None):
                self.receive(context.id, to_itself)
            woken, context.woken = context.woken, {}
            self._active.update(woken)
            for partition in woken:
                replica = self.replicas.get(partition)
                self._petition(partition, replica.advance() if replica else None)
            self.reads.retry_waiting()
        effects, context.effects = context.effects, Effects()
        return effects

    def _petition(self, partition: int, petition: Petition | None) -> None:
        if petition is None:
            self.petitions.pop(partition, None)
        elif petition != self.petitions.get(partition):
            self.petitions[partition] = petition
            self.context.effects.petitioned = True

    @property
    def sync_is_due(self) -> bool:
        return self.context.journal.has_work

    def begin_sync(self) -> LogWrite:
        return self.context.journal.begin_sync(self.holdings.copies)

    def finish_sync(self) -> None:
        self.context.journal.finish_sync(self.holdings.copies)

    @property
    def checkpoint_is_due(self) -> bool:
        return self.context.store.checkpoint_is_due

    def begin_checkpoint(self) -> list[Change]:
        for copy in self.holdings.copies.values():
            if copy.changed:
                copy.store_progress()
        return self.context.store.begin_checkpoint()

    def finish_checkpoint(self) -> None:
        self.context.store.finish_checkpoint()
