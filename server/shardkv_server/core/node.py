"""A storage node as a state machine: events in through its methods, effects out through `flush`.

The driver owes it three things. Messages and answers may go out as soon as they are flushed,
since none is made before what it promises is on disk. A log write is synced between `begin_sync`
and `finish_sync`, and a checkpoint is committed between `begin_checkpoint` and
`finish_checkpoint`; one of each may be under way at a time. Beginning a checkpoint may make a sync
due.

If `Damaged` comes out of any method, the data file is beyond repair.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from random import Random

from msgspec.structs import replace

from shardkv_proto import records
from shardkv_proto.clock import Clock, Reading
from shardkv_proto.control import Heartbeat, Petition
from shardkv_proto.records import Record, StorageId
from shardkv_server.core.features.expiry.reaper import Reaper
from shardkv_server.core.partition.manager import Holdings
from shardkv_server.core.partition.outbox.applier import take_in
from shardkv_server.core.partition.outbox.messages import (
    AnyIndexMessage,
    AskOutcomes,
    AskWatermark,
    Deliver,
    IndexMessage,
    Outcomes,
    Receipt,
    Watermark,
)
from shardkv_server.core.partition.outbox.tombstones import Tombstones
from shardkv_server.core.partition.scrubber import Scrubber, check_own_records
from shardkv_server.core.replication.lease import RENEW_EVERY_S
from shardkv_server.core.replication.messages import Message
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.registration import Registration
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests.indexes import IndexRequests
from shardkv_server.core.requests.reads import Reads
from shardkv_server.core.requests.writes import Writes
from shardkv_server.core.runtime import TICK_S, Context, Effects, ticks
from shardkv_server.core.storage.store import PAGE_ITEMS, Change, Damaged, Disk, Store
from shardkv_server.core.storage.wal import LogWrite

CHECKPOINT_TICKS = ticks(0.5)
FORGET_TICKS = ticks(1.0)
REAP_TICKS = ticks(1.0)
STALL_TICKS = ticks(1.0)
COMPARE_TICKS = ticks(3.0)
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
        store = Store(disk)
        check_own_records(store)
        self.context = context = Context(id, store, clock, random)
        self.holdings = Holdings(context, log)
        self.registration = Registration(context)
        self.replicas = self.holdings.replicas
        self.reads = Reads(context, self.replicas)
        self.writes = Writes(context, self.replicas)
        self.indexes = IndexRequests(context, self.replicas)
        self.petitions: dict[int, Petition] = {}
        self._active: dict[int, None] = {}  # Idle partitions get no ticks, and so cost nothing.
        self._forgetting = False
        self._renew_at = 0.0
        self._waiting_for = 0, 0  # The sync after this one, since this tick.
        self._tombstones = Tombstones(context, self.holdings.copies)
        self._reaper = Reaper(context, self.replicas)
        self.scrubber = Scrubber(context, self.holdings.copies)
        self.scrubber.start()
        switches = (table.legacy.until_ms for table in context.map.tables.values())
        self._found_request_ms = max([context.results.newest_ms(), *switches])

    def read_clocks(self) -> Reading:
        """For the controller, whose answer goes to `context.steady`."""
        context, cluster = self.context, self.context.map.cluster
        request_ms = max(self._found_request_ms, context.results.floor_ms)
        return context.steady.reading(cluster.id if cluster else "", context.id, request_ms)

    def on_map(self, changes: Mapping[str, bytes], touched: list[Record]) -> None:
        self.holdings.on_map(changes, touched)
        self.registration.on_map(self.replicas.values())
        nodes = self.context.map.nodes
        if any(isinstance(r, records.Node) and r.differs_from(nodes.get(r.id)) for r in touched):
            self.context.woken.update(dict.fromkeys(self.replicas))

    def heartbeat(self, record: records.Node) -> Heartbeat:
        """`record` is what the driver knows of the node."""
        context, registration = self.context, self.registration
        return Heartbeat(
            context.map.cluster.id if context.map.cluster else "",
            replace(
                record,
                incarnation=registration.incarnation,
                synced=registration.position,
                unscrubbed=not self.scrubber.passes,
            ),
            tuple(self.petitions.values()),
            context.delays.report(),
        )

    def receive(self, sender: StorageId, messages: Iterable[Message]) -> None:
        for message in messages if self.registration.is_complete else ():
            replica = self.replicas.get(message.partition)
            try:
                if isinstance(message, IndexMessage):
                    self._receive_for_index(replica, sender, message)
                elif replica:
                    replica.receive(sender, message)
            except Exception as error:  # noqa: BLE001 - What a peer sends never ends the process.
                self._contain(replica, error)

    def _contain(self, replica: Replica | None, error: Exception) -> None:
        if isinstance(error, Damaged):
            raise error
        if replica:
            replica.break_down(error)
        else:
            self.context.effects.warnings.append(f"a peer's message was dropped: {error!r}")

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

    def tick(self, starved_s: float = 0.0) -> None:
        """`starved_s` is for how long since the last tick the node could not run at all."""
        context = self.context
        context.ticks += 1
        context.delays.tick(context.clock.now(), TICK_S, starved_s or self._stalled_s())
        if context.is_slow(context.id):
            context.slow_at = context.clock.now()
        budget_rows = PAGE_ITEMS  # For chores, which must not hold requests up.
        active, self._active = self._active, {}
        for partition in active:
            if replica := self.replicas.get(partition):
                budget_rows -= self._tick_replica(replica, has_budget=budget_rows > 0)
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
            self._forgetting = context.results.forget_old(context.request_ms())
        context.steady.tick()
        if context.ticks % CHECKPOINT_TICKS == 0 and not context.store.is_clean:
            context.store.hurry()
        self.scrubber.tick()
        self._compare_copies()
        self.writes.tick()
        self._renew_leases()
        self.reads.retry_waiting(ticks_passed=1)

    def _stalled_s(self) -> float:
        """A disk that holds the log up for long stops writes just as not running does."""
        journal = self.context.journal
        is_waiting = self.registration.is_complete and not journal.is_synced
        if not is_waiting or self._waiting_for[0] != journal.synced_sequence:
            self._waiting_for = journal.synced_sequence, self.context.ticks
        return TICK_S if self.context.ticks - self._waiting_for[1] > STALL_TICKS else 0.0

    def _tick_replica(self, replica: Replica, has_budget: bool) -> int:
        """Returns the cost of its chore, in rows."""
        try:
            copy = replica.copy
            uncounted = copy.unsettled if copy.follows_log else None
            if replica.tick() or uncounted or copy.rescrub_from or copy.underived:
                copy.wake()
            if not has_budget:
                return 0
            if uncounted:
                return self.scrubber.step(uncounted)[1] + _CHORE_STEP_ROWS
            if copy.rescrub_from:
                cursor, rows = self.scrubber.step(copy.rescrub_from)
                copy.rescrub_from = cursor if cursor < copy.end else b""
                return rows + _CHORE_STEP_ROWS
            return self._chore(replica)
        except Exception as error:  # noqa: BLE001 - It reads rows that peers have sent.
            self._contain(replica, error)
            return 0

    def _renew_leases(self) -> None:
        context, now = self.context, self.context.clock.now()
        if context.leases_in_use and now >= self._renew_at:
            partitions, context.leases_in_use = context.leases_in_use, {}
            self._renew_at = now + RENEW_EVERY_S
            for replica in map(self.replicas.get, partitions):
                if replica and isinstance(replica.role, Primary):
                    replica.role.renew_leases(now)

    def _compare_copies(self) -> None:
        if self.context.ticks % COMPARE_TICKS == 0:
            for replica in self.replicas.values():
                if isinstance(replica.role, Primary) and replica.role.has_taken_over:
                    replica.role.comparison.renew()

    def _chore(self, replica: Replica) -> int:
        """Take a step of whatever must read all of a copy. Returns its cost, in rows."""
        copy = replica.copy
        if self.context.store.is_backlogged:
            return 0
        with suppress(Damaged):  # The copy has left service.
            if index := copy.underived:
                return copy.derive(index, PAGE_ITEMS // 2) * 2 + _CHORE_STEP_ROWS
            if upkeep := replica.upkeep():
                return upkeep.build() * _INDEX_ROW_COST
        return 0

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
                self._petition(partition, self._advance(self.replicas.get(partition)))
            self.reads.retry_waiting()
        effects, context.effects = context.effects, Effects()
        return effects

    def _advance(self, replica: Replica | None) -> Petition | None:
        try:
            return replica.advance() if replica and self.registration.is_complete else None
        except Exception as error:  # noqa: BLE001 - It acts on what peers have sent.
            self._contain(replica, error)
            return None

    def _petition(self, partition: int, petition: Petition | None) -> None:
        if petition is None:
            self.petitions.pop(partition, None)
        elif petition != self.petitions.get(partition):
            self.petitions[partition] = petition
            self.context.effects.petitioned = True

    @property
    def sync_is_due(self) -> bool:
        return self.context.journal.has_work and self.registration.is_complete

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
        self.context.journal.count_checkpoint()
        return self.context.store.begin_checkpoint()

    def finish_checkpoint(self) -> None:
        self.context.store.finish_checkpoint()
