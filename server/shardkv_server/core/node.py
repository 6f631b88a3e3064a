"""A storage node as a state machine: events in through its methods, effects out through `flush`.

The driver owes it three things. Messages and answers may go out as soon as they are flushed,
since none is made before what it promises is on disk. A log write is synced between `begin_sync`
and `finish_sync`, and a checkpoint is committed between `begin_checkpoint` and
`finish_checkpoint`; one of each may be under way at a time. Beginning a checkpoint may make a sync
due.

If `Damaged` comes out of any method, the data file is beyond repair.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from random import Random
from typing import TypeAlias, cast

from msgspec.structs import replace

from shardkv_proto import records
from shardkv_proto.cluster.clock import Clock, Reading
from shardkv_proto.cluster.control import ControlRequest, Heartbeat
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.operations import Status
from shardkv_proto.records import Record, StorageId
from shardkv_proto.requests import (
    Changes,
    CheckIndex,
    Commits,
    Flush,
    Gets,
    Now,
    Query,
    Reply,
    Request,
    Scan,
    Writes,
)
from shardkv_server.core.features.expiry import Expiry
from shardkv_server.core.features.global_index import AskWatermark, GlobalIndexes, Watermark
from shardkv_server.core.features.global_index.unique import UniqueIndexes
from shardkv_server.core.features.global_index.unique.messages import ClaimMessage
from shardkv_server.core.features.history import History
from shardkv_server.core.features.history.peers import (
    READ_TRUST_US,
    WRITE_TRUST_US,
    AskClock,
    TellClock,
)
from shardkv_server.core.features.local_index import LocalIndexes
from shardkv_server.core.features.rekey import Rekey
from shardkv_server.core.features.rekey.collisions import AskKeyKept, KeyKept
from shardkv_server.core.features.rekey.outcomes import AskOutcomes, Outcomes
from shardkv_server.core.features.transactions import Transactions
from shardkv_server.core.features.transactions.messages import AskDecision, AskVote, Decision, Vote
from shardkv_server.core.partition.background import BackgroundJobs
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.manager import PartitionManager
from shardkv_server.core.partition.outbox.applier import Applier
from shardkv_server.core.partition.outbox.messages import Batch, BatchAck, Resolve
from shardkv_server.core.partition.outbox.tombstones import TombstoneCollector
from shardkv_server.core.partition.scrubber import Scrubber, check_own_records
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.replication.messages import ReplicaMessage
from shardkv_server.core.replication.registration import Registration
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.replication.timers import Timers
from shardkv_server.core.requests import admission
from shardkv_server.core.requests.commits import CommitRequests, recall
from shardkv_server.core.requests.feeds import Feeds
from shardkv_server.core.requests.indexes import IndexRequests
from shardkv_server.core.requests.needs import RequestNeeds, count_keys
from shardkv_server.core.requests.reads import Reads
from shardkv_server.core.requests.snapshots import SnapshotReads
from shardkv_server.core.requests.writes import WriteRequests
from shardkv_server.core.runtime import Effects, PeerMessage, Runtime, ticks
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.prefetch import Gate, Prefetcher, Purpose
from shardkv_server.core.storage.space import Space
from shardkv_server.core.storage.store import Damaged, Disk, Mutation, Store
from shardkv_server.core.storage.wal import LogWrite, WriteAheadLog

CHECKPOINT_TICKS = ticks(0.5)
FORGET_TICKS = ticks(1.0)
PUT_OFF_MAX = 1_000  # Messages. Requests are bounded by their sessions.

Message: TypeAlias = (
    ReplicaMessage
    | Batch
    | BatchAck
    | AskWatermark
    | Watermark
    | ClaimMessage
    | AskOutcomes
    | Outcomes
    | AskKeyKept
    | KeyKept
    | AskClock
    | TellClock
    | AskVote
    | Vote
    | Resolve
    | AskDecision
    | Decision
)


class Node:
    def __init__(
        self,
        id: StorageId,
        disk: Disk,
        log: Iterable[tuple[int, bytes | None]],
        clock: Clock,
        random: Random,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        """Recover from the data file, and from the log's batches, where None is a damaged one."""
        self.runtime = runtime = Runtime(id, clock, random)
        self._prefetcher = prefetcher = prefetcher or Prefetcher()
        self.store = store = Store(disk)
        check_own_records(store)
        self.wal = WriteAheadLog(store)
        self.deletions = deletions = RangeDeletions(store)
        self.shared = shared = Shared(runtime, store, self.wal, deletions, prefetcher)

        self.partitions: dict[int, HostedPartition] = {}
        partitions = self.partitions
        self.clock = NodeClock(runtime, store)
        self.stamps = stamps = Stamps(self.clock)
        self.space = Space()  # The driver measures it.
        self.idempotency = idempotency = IdempotencyRecords(store)
        self.traffic = Traffic(Random(id))  # Its own dice, so that watching changes nothing.

        self.local_indexes = LocalIndexes(runtime, store, deletions)
        self.global_indexes = GlobalIndexes(runtime, store, partitions)
        self.unique_indexes = UniqueIndexes(runtime, stamps, partitions)
        claimant = self.unique_indexes.claimant
        self.expiry = Expiry(runtime, self.clock, store, deletions, prefetcher, partitions)
        self.rekey = Rekey(runtime, self.clock, idempotency, partitions)
        self.history = History(runtime, stamps, store, prefetcher, partitions)
        self.transactions = Transactions(
            runtime,
            stamps,
            self.traffic,
            partial(recall, idempotency, self.clock),
            self.unique_indexes.claim_values,
            partitions,
        )
        self._features = features = [
            self.local_indexes,
            self.global_indexes,
            self.unique_indexes,
            self.expiry,
            self.rekey,
            self.history,
            self.transactions,
        ]
        self._receivers = {kind: feature for feature in features for kind in feature.messages}

        self.manager = manager = PartitionManager(shared, idempotency, stamps, features, partitions)
        manager.recover(log)
        self.registration = Registration(shared, manager.replicas, idempotency.note_gaps)
        self._timers = Timers(shared, manager.replicas)
        self._applier = Applier(runtime, self.traffic, features)
        self._tombstones = TombstoneCollector(
            runtime, store, Gate(prefetcher), manager.copies, features
        )
        self.scrubber = Scrubber(runtime, store, prefetcher, manager.rows, idempotency, partitions)
        self._jobs = BackgroundJobs(store, prefetcher, deletions, manager.rows, self.scrubber)

        self.indexes = IndexRequests(runtime, self.local_indexes.entries, partitions)
        self.reads = Reads(
            runtime,
            self.clock,
            self.traffic,
            self.expiry,
            self.indexes,
            manager.backlog,
            partitions,
        )
        self.snapshots = SnapshotReads(runtime, stamps, self.reads, partitions)
        self.feeds = Feeds(runtime, stamps, self.history, self.reads, partitions)
        self.writes = WriteRequests(
            runtime, self.clock, idempotency, self.traffic, self.rekey, claimant, partitions
        )
        self.commits = CommitRequests(
            runtime, self.clock, idempotency, self.history.peers, self.rekey, self.transactions
        )

        self._needs = RequestNeeds(runtime.map, store, manager.rows, partitions)
        self._put_off: list[PeerMessage] = []

        self.requests: dict[int, ControlRequest] = {}
        self._active: dict[int, None] = {}  # Idle partitions get no ticks, and so cost nothing.
        self._forgetting, self._forgetting_gate = False, Gate(prefetcher)
        self.scrubber.start()
        cutovers = (table.cutover.until_ms for table in runtime.map.tables.values())
        self._found_request_ms = max([idempotency.newest_ms(), *cutovers])

    # With the controller.

    def read_clocks(self) -> Reading:
        """For the controller, whose answer goes to `clock`."""
        cluster = self.runtime.map.cluster
        request_ms = max(self._found_request_ms, self.idempotency.horizon_ms)
        return self.clock.reading(cluster.id if cluster else "", self.runtime.id, request_ms)

    @property
    def highest_version(self) -> int:
        """At or above its clock, and every stamp and ceiling that it knows of."""
        return max([self.stamps.now(), *(copy.promised for copy in self.manager.copies.values())])

    def on_map(self, changes: Mapping[str, bytes], touched: list[Record]) -> None:
        self.manager.on_map(changes, touched)
        self.registration.on_map()
        nodes = self.runtime.map.nodes
        if any(isinstance(r, records.Node) and r.differs_from(nodes.get(r.id)) for r in touched):
            self.runtime.woken.update(dict.fromkeys(self.partitions))

    def heartbeat(self, record: records.Node) -> Heartbeat:
        """`record` is what the driver knows of the node."""
        cluster, registration = self.runtime.map.cluster, self.registration
        return Heartbeat(
            cluster.id if cluster else "",
            replace(
                record,
                incarnation=registration.incarnation,
                synced=registration.position,
                unscrubbed=not self.scrubber.passes,
                low_disk=self.space.is_low,
                nearly_low_disk=self.space.is_nearly_low,
                low_disk_lately=self.space.was_low_lately,
            ),
            tuple(self.requests.values()),
            self.shared.delays.report(),
            self.transactions.unlocked(),
        )

    # With clients and peers.

    def serve(self, caller: object, request: Request) -> None:
        """The answer comes among the effects, with `caller`."""
        self.runtime.calls += 1
        if self._prefetcher.is_needed and count_keys(request.body) >= self._prefetcher.keys_min:
            needs = self._needs.of_request(request.layout, request.body)
            purpose = Purpose.WRITE if type(request.body) in (Writes, Commits) else Purpose.READ
            if self._prefetcher.start(needs, partial(self._serve, caller, request), purpose):
                return
        self._serve(caller, request)

    def _serve(self, caller: object, request: Request) -> None:
        layout, body = request.layout, request.body
        if type(body) is Commits:  # Each names its own layouts.
            self.commits.serve(caller, body, request.sent_ms)
            return
        try:
            found = self.runtime.map.layout(layout)
            if refusal := admission.old_name(found, request) or admission.refusal(found, body):
                self.runtime.answer(caller, refusal)
                return
            scan = body.scan if isinstance(body, Query) else body
            compiled = admission.compile_scan(scan) if isinstance(scan, Scan) else None
        except InvalidRequest as error:
            self.runtime.answer(caller, Reply(Status.INVALID, str(error)))
            return
        self.reads.hear_time(request.sent_ms)
        version = admission.version_in(body)
        trust_us = WRITE_TRUST_US if type(body) is Writes else READ_TRUST_US
        if version and not self.history.peers.accept(version, trust_us):
            refuse = partial(self.runtime.answer, caller)
            self.history.peers.ask(version, partial(self.serve, caller, request), refuse)
            return
        match body:
            case Gets(positions, stale, 0, noted):
                self.reads.get(caller, layout, positions, stale, noted)
            case Writes(id, writes, shared):
                self.writes.write(caller, layout, id, writes, shared)
            case Scan(at=0) if compiled:
                self.reads.scan(caller, layout, compiled)
            case Gets(positions):
                self.snapshots.get(caller, layout, positions, version)
            case Scan() if compiled:
                self.snapshots.scan(caller, layout, compiled, version)
            case Now(intervals):
                self.snapshots.now(caller, layout, intervals)
            case Changes():
                self.feeds.serve(caller, layout, body)
            case Query() if compiled:
                self.reads.query(caller, layout, body.index, body.intervals, compiled, body.bounds)
            case Flush():
                flush = partial(self.indexes.flush, caller, layout, body)
                self.reads.after_locks(caller, layout, body.intervals, flush)
            case CheckIndex():
                self.indexes.check(caller, layout, body)

    def receive(self, sender: StorageId, messages: Iterable[PeerMessage]) -> None:
        if self._prefetcher.is_needed:
            messages = [each for each in messages if not self._is_put_off(sender, each)]
        self._receive(sender, messages)

    def _is_put_off(self, sender: StorageId, message: PeerMessage) -> bool:
        """Any message may be late. Those of replication never need to be."""
        hosted = self.partitions.get(message.partition)
        is_worth_it = count_keys(message) >= self._prefetcher.keys_min
        if not (hosted and is_worth_it) or len(self._put_off) >= PUT_OFF_MAX:
            return False
        if message in self._put_off:  # Its sender has lost patience.
            return True

        def resume() -> None:
            self._put_off.remove(message)
            self._receive(sender, [message])

        needs = self._needs.of_message(hosted.state.layout, message)
        if is_cold := self._prefetcher.start(needs, resume, Purpose.WRITE):
            self._put_off.append(message)
        return is_cold

    def _receive(self, sender: StorageId, messages: Iterable[PeerMessage]) -> None:
        for message in messages if self.registration.is_complete else ():
            hosted = self.partitions.get(message.partition)
            try:
                if feature := self._receivers.get(type(message)):
                    feature.receive(sender, message)
                elif type(message) is Batch:
                    self._applier.receive(hosted, sender, message)
                elif type(message) is BatchAck:
                    if hosted and (leader := hosted.leader):
                        leader.on_ack(message)
                elif hosted:
                    hosted.replica.receive(sender, cast(ReplicaMessage, message))
            except Exception as error:  # noqa: BLE001 - What a peer sends never ends the process.
                self._contain(hosted, error)

    def _contain(self, hosted: HostedPartition | None, error: Exception) -> None:
        if isinstance(error, Damaged):
            raise error
        if hosted:
            hosted.break_down(error)
        else:
            self.runtime.effects.warnings.append(f"a peer's message was dropped: {error!r}")

    # With time.

    def tick(self, starved_s: float = 0.0) -> None:
        """`starved_s` is for how long since the last tick the node could not run at all."""
        self.runtime.begin_tick()
        now = self.runtime.ticks
        self._timers.tick(starved_s, is_logging=self.registration.is_complete)
        self._jobs.begin_tick()
        active, self._active = self._active, {}
        for hosted in filter(None, map(self.partitions.get, active)):
            try:
                if hosted.tick() | self._jobs.work_on(hosted):
                    hosted.copy.wake()
            except Exception as error:  # noqa: BLE001 - It reads rows that peers have sent.
                self._contain(hosted, error)
        self._jobs.recount(self.manager.recounts)  # A move waits for it, and deletions take long.
        self._jobs.delete_ranges(self._share_for_deletions)
        # These have no budget in common, since writes make work for them without pause.
        for feature in self._features:
            feature.tick()
        self._tombstones.tick()
        self.idempotency.store_added()
        if self._forgetting or now % FORGET_TICKS == 0:
            records, now_ms = self.idempotency, self.clock.request_ms()
            is_ready = self._forgetting_gate.admits(records.needs_to_forget(now_ms))
            self._forgetting = not is_ready or records.forget_old(now_ms)
        self.clock.tick()
        if now % CHECKPOINT_TICKS == 0 and not self.store.is_clean:
            self.store.hurry()
        self.scrubber.tick()
        self.writes.tick()
        self.commits.tick()
        self.feeds.tick()
        self.reads.retry_waiting(ticks_passed=1)

    @property
    def _share_for_deletions(self) -> float:
        """They give way to callers, unless the disk, a compaction or a fresh copy needs room."""
        copies = self.manager.copies.values() if self.deletions.pending else ()
        is_awaited = any(c.progress.state == "absent" and c.awaits_deletion for c in copies)
        is_needed = self.space.is_nearly_low or self.space.is_compacting
        return 1.0 if is_awaited or is_needed else self.runtime.spare_share

    def flush(self) -> Effects:
        """Let every woken partition act, and hand over all that the events so far have caused."""
        runtime, rounds = self.runtime, self.transactions.rounds
        self.reads.begin_turn()
        runtime.begin_turn()
        while runtime.woken or runtime.id in runtime.effects.messages or rounds.is_due:
            if to_itself := runtime.effects.messages.pop(runtime.id, None):
                self.receive(runtime.id, to_itself)
            woken, runtime.woken = runtime.woken, {}
            self._active.update(woken)
            for partition in woken:
                self._advance(partition)
            if rounds.is_due:
                self._advance_transactions()
            self.reads.retry_waiting()
            self.feeds.wake()
            self.unique_indexes.claimant.send()
        effects, runtime.effects = runtime.effects, Effects()
        if rounds.logging:
            effects.flush_in_s = rounds.due_in_s
        return effects

    @property
    def is_behind(self) -> bool:
        """Whether to flush again soon, even if nothing happens."""
        return (
            self.reads.is_behind or bool(self.runtime.deferred) or self.transactions.rounds.is_due
        )

    def _advance_transactions(self) -> None:
        participants, is_round = self.transactions.rounds.take()
        for participant in participants:
            try:
                participant.advance(is_round)
            except Exception as error:  # noqa: BLE001 - It acts on what peers have sent.
                self._contain(participant.hosted, error)

    def _advance(self, partition: int) -> None:
        hosted, request = self.partitions.get(partition), None
        try:
            if hosted and self.registration.is_complete:
                request = hosted.advance()
        except Exception as error:  # noqa: BLE001 - It acts on what peers have sent.
            self._contain(hosted, error)
        if request is None:
            self.requests.pop(partition, None)
        elif request != self.requests.get(partition):
            self.requests[partition] = request
            self.runtime.effects.has_new_request = True

    # With the disk.

    @property
    def sync_is_due(self) -> bool:
        return self.wal.has_work and self.registration.is_complete

    def begin_sync(self) -> LogWrite:
        return self.wal.begin_sync(self.manager.copies)

    def finish_sync(self) -> None:
        self.runtime.calls += 1
        self.wal.finish_sync(self.manager.copies)

    @property
    def checkpoint_is_due(self) -> bool:
        return self.store.checkpoint_is_due

    def begin_checkpoint(self) -> list[Mutation]:
        for copy in self.manager.copies.values():
            if copy.changed:
                copy.store_progress()
        self.idempotency.store_added()
        self.wal.count_checkpoint()
        return self.store.begin_checkpoint()

    def finish_checkpoint(self) -> None:
        self.store.finish_checkpoint()
        self.runtime.woken.update(dict.fromkeys(self.shared.pacing.pages))  # They may await room.
