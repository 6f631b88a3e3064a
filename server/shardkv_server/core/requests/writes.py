"""Writes. A request becomes one log entry in each partition that it touches.

Failed conditions are logged too, and a repeat waits for an entry of its own. So no answer rests
on a state that might not commit, and a late twin of a refused write cannot take effect.

Each write has a fate of its own. One that is malformed fails alone, one whose row is locked waits
for it, as does one that must claim a unique value, and those that the entries have no room for are
sent again at once.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace
from xxhash import xxh32_intdigest

from shardkv_proto.encoding.counters import only_counts
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.operations import Kind, Outcome, Status, Write, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.reports.heat import Operation
from shardkv_proto.requests import Reply
from shardkv_server.core.features.global_index.unique.claimant import Claimant
from shardkv_server.core.features.global_index.unique.writes import Claims, UniqueWrites
from shardkv_server.core.features.rekey import Rekey
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.idempotency import Group, IdempotencyRecords, for_repeat
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.locks import LOCKED
from shardkv_server.core.partition.outbox.queue import Writer
from shardkv_server.core.partition.proposal import Proposal, Room
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.requests import admission
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.store import Damaged

_ADD_BYTES_MAX = 1_000  # A longer update is not worth decoding for a sample.

_KINDS = len(Kind)
_NO_ROOM = Outcome(Status.NO_ROOM)
_IN_DOUBT = Outcome(Status.IN_DOUBT, value=b"the primary changed while the write was under way")
_STRAGGLING = Outcome(Status.IN_DOUBT, value=b"the write is waiting for a copy or a global index")
_NOT_INDEXED = Outcome(
    Status.IN_DOUBT, value=b"the write is waiting for a global index to store its entries"
)
_WAITED = Outcome(Status.RETRY, value=b"the table or the request id changed while the write waited")


class _Request:
    """Answered once each write has committed or been refused, or `stragglers` ends the wait."""

    def __init__(
        self,
        runtime: Runtime,
        caller: object,
        layout: int,
        id: bytes,
        writes: Sequence[Write],
        stragglers: Stragglers | None,
    ) -> None:
        self.layout, self.id, self.writes, self.stragglers = layout, id, writes, stragglers
        self.known: dict[int, Outcome] = {}  # By ordinal, from its idempotency record.
        self.outcomes = [_NO_ROOM] * len(writes)
        self.room = Room()
        self.reply_bytes = BATCH_BYTES_MAX  # For the rows that are decoded, or shown in the answer.
        self._runtime, self._caller = runtime, caller
        self._arrived_tick = runtime.ticks
        self._unsettled = set(range(len(writes)))

    @property
    def is_answered(self) -> bool:
        return not self._unsettled

    def refuse(self, slots: list[int], outcome: Outcome) -> None:
        for slot in slots:
            self.outcomes[slot] = outcome
        self.settle(slots, True)

    def defer(self, slots: list[int], partition: int, reason: str) -> None:
        self.refuse(slots, Outcome(Status.RETRY, value=f"partition {partition} {reason}".encode()))

    def settle(self, slots: list[int], certain: bool) -> None:
        if not (slots and self._unsettled):
            return
        if not certain:
            self.refuse(slots, _IN_DOUBT)
            return
        self._unsettled.difference_update(slots)
        if not self._unsettled:
            self._answer()
        elif self.stragglers:
            self.stragglers.wait(self._leave_the_rest, self._arrived_tick)

    def _leave_the_rest(self) -> None:
        self.refuse(list(self._unsettled), _STRAGGLING)

    def _answer(self) -> None:
        if self.stragglers:
            self.stragglers.forget(self._leave_the_rest)
        answer = Reply(
            statuses=[outcome.status for outcome in self.outcomes],
            values=[outcome.value for outcome in self.outcomes],
            versions=[outcome.version for outcome in self.outcomes],
            details={slot: o.detail for slot, o in enumerate(self.outcomes) if o.detail} or None,
        )
        self._runtime.answer(self._caller, answer)


class WriteRequests:
    def __init__(
        self,
        runtime: Runtime,
        clock: NodeClock,
        idempotency: IdempotencyRecords,
        traffic: Traffic,
        rekey: Rekey,
        claimant: Claimant,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._runtime, self._clock, self._idempotency = runtime, clock, idempotency
        self._traffic, self._rekey, self._partitions = traffic, rekey, partitions
        self._claimant, self._stragglers = claimant, Stragglers(runtime)

    def tick(self) -> None:
        self._stragglers.tick()

    def write(
        self,
        caller: object,
        layout_id: int,
        request_id: bytes,
        writes: Sequence[Write],
        shared: bool = False,
        earlier: dict[int, Outcome] | None = None,
    ) -> None:
        """`earlier` are the request's outcomes in earlier layouts, once those are known."""
        runtime, records = self._runtime, self._idempotency
        layout = runtime.map.layout(layout_id)
        if layout is None:
            runtime.answer(caller, admission.UNKNOWN_LAYOUT)
            return
        table = layout.table
        try:
            writes, faults = admission.admit_writes(table, request_id, writes)
        except InvalidRequest as error:
            runtime.answer(caller, Reply(Status.INVALID, str(error)))
            return
        stragglers = self._stragglers if shared else None
        request = _Request(runtime, caller, layout_id, request_id, writes, stragglers)
        request.known = records.outcomes(request_id)  # First, since it may raise the horizon.
        if refusal := admission.id_refusal(records, self._clock.request_ms(), table, request_id):
            runtime.answer(caller, refusal)
            return
        if earlier is not None:
            request.known |= earlier
        elif request_time_ms(request_id) < table.cutover.until_ms:
            self._ask_earlier_layout(caller, table, request)
            return
        for slot, fault in faults.items():
            request.refuse([slot], fault)
        for partition, slots in layout.group([write.position for write in writes]):
            if sound := [slot for slot in slots if slot not in faults] if faults else slots:
                self._submit(partition.id, request, sound)

    def _ask_earlier_layout(self, caller: object, table: Table, request: _Request) -> None:
        def found(known: dict[int, Outcome] | None) -> None:
            if known is None:
                now_ms = self._clock.request_ms()
                self._runtime.answer(caller, admission.too_old(self._idempotency, now_ms, table))
            else:
                writes, shared = request.writes, bool(request.stragglers)
                self.write(caller, table.layout, request.id, writes, shared, known)

        lookups = self._rekey.earlier_outcomes
        if table.counters and any(write.kind == Kind.DELETE for write in request.writes):
            found(None)  # Its ordinals stood for the stripes of another layout.
        elif lookups.is_full:
            self._runtime.answer(caller, Reply(Status.RETRY, "the node is overloaded"))
        else:
            lookups.ask(table.cutover.primaries, request.id, found)

    def _submit(
        self, partition: int, request: _Request, slots: list[int], claims: Claims | None = None
    ) -> None:
        """Propose as many of the writes to one partition as fit an entry, and refuse the others."""
        hosted = self._partitions.get(partition)
        leader = hosted.admit() if hosted else "is not on this node"
        if isinstance(leader, str):
            request.defer(slots, partition, leader)
            return
        outbox, writes = leader.outbox, request.writes
        if outbox.size and (held := {s for s in slots if outbox.is_full_at(writes[s].position)}):
            request.defer(sorted(held), partition, outbox.describe_lag())
            slots = [slot for slot in slots if slot not in held]
        evaluation = Evaluation(leader, self._clock.time_ms(), request.room)
        known = request.known | leader.log.outcomes(request.id)
        if leader.locks.held:
            slots = self._wait_for_locks(leader, request, slots, known)
        unique = None
        if leader.triggers and any(trigger.is_unique for trigger in leader.triggers.values()):
            unique = UniqueWrites(self._claimant, leader, evaluation, claims or {})
        try:
            count, fresh = _evaluate(evaluation, leader.table, request, slots, known, unique)
        except Damaged:
            request.defer(slots, partition, "has a damaged copy here")
            return
        decided = [s for s in slots[:count] if s not in unique.put_off] if unique else slots[:count]
        if decided:
            _propose(leader, evaluation.proposal, request, decided, fresh)
            self._count(partition, leader.table, request, decided)
        if unique:
            unique.claim(partial(self._resume, request))
            for slot, outcome in unique.retries.items():
                request.refuse([slot], outcome)
        request.refuse(slots[count:], _NO_ROOM)

    def _wait_for_locks(
        self, leader: Leader, request: _Request, slots: list[int], known: dict[int, Outcome]
    ) -> list[int]:
        """Returns those that need not."""
        free: list[int] = []
        blocked: dict[bytes, list[int]] = {}
        for slot in slots:
            write = request.writes[slot]
            if write.ordinal not in known and leader.locks.blocks(write.position):
                blocked.setdefault(write.position, []).append(slot)
            else:
                free.append(slot)
        for position, waiting in blocked.items():
            leader.locks.wait(position, partial(self._on_unlocked, leader, request, waiting))
        return free

    def _on_unlocked(
        self, leader: Leader, request: _Request, slots: list[int], is_free: bool
    ) -> None:
        if is_free:
            self._resume(request, slots)
        else:
            request.defer(slots, leader.copy.record.id, LOCKED)

    def _resume(self, request: _Request, slots: list[int], claims: Claims | None = None) -> None:
        """Submit writes that have waited. If their caller has been told, it sends them again, but
        those that have their claims go on, rather than pay for them twice.
        """
        layout = self._runtime.map.layout(request.layout)
        if request.is_answered and not claims:
            return
        if layout is None or not self.recalls_id(layout.table, request):
            request.refuse(slots, _WAITED)
            return
        request.room = Room()
        for partition, at in layout.group([request.writes[slot].position for slot in slots]):
            self._submit(partition.id, request, [slots[each] for each in at], claims)

    def recalls_id(self, table: Table, request: _Request) -> bool:
        """A twin may have taken effect meanwhile, or the id have grown too old to tell."""
        records = self._idempotency
        request.known |= records.outcomes(request.id)
        return not admission.id_refusal(records, self._clock.request_ms(), table, request.id)

    def _count(self, partition: int, table: Table, request: _Request, slots: list[int]) -> None:
        now, traffic = self._runtime.clock.now(), self._traffic
        self._partitions[partition].load.writes.add(len(slots), now)
        if traffic.count(now, table.layout, len(slots)):
            traffic.draw(now, table.layout, slots, partial(_describe, table.schema, request))


def _evaluate(
    evaluation: Evaluation,
    table: Table,
    request: _Request,
    slots: list[int],
    known: dict[int, Outcome],
    unique: UniqueWrites | None,
) -> tuple[int, dict[int, Outcome]]:
    """Fill in outcomes while there is room. Returns how many, and by ordinal those decided now."""
    count, fresh = 0, {}
    for slot in slots:
        if request.reply_bytes <= 0 or request.room.is_used_up:
            break
        write = request.writes[slot]
        target = xxh32_intdigest(write.position, table.layout * _KINDS + write.kind)
        outcome, decoded_before = known.get(write.ordinal), evaluation.decoded_bytes
        if outcome is None:
            outcome = unique.run(slot, write) if unique else evaluation.run(write)
            if outcome is None:
                count += 1
                continue
            outcome = fresh[write.ordinal] = replace(outcome, target=target, table=table.id)
        else:
            outcome = for_repeat(outcome, table, target, request.id)
        request.outcomes[slot] = outcome
        shown_bytes = len(outcome.value) + (len(outcome.detail.old) if outcome.detail else 0)
        request.reply_bytes -= max(shown_bytes, evaluation.decoded_bytes - decoded_before)
        count += 1
    return count, fresh


def _propose(
    leader: Leader,
    proposal: Proposal,
    request: _Request,
    slots: list[int],
    fresh: dict[int, Outcome],
) -> None:
    positions, prefix = [request.writes[slot].position for slot in slots], leader.copy.prefix
    if fresh:
        group = Group(prefix + min(positions), prefix + max(positions), fresh)
        proposal.outcomes[request.id] = group

    def done(committed: bool) -> None:
        if not (committed and leader.outbox.size and leader.keeps_writers):
            request.settle(slots, committed)
        elif request.stragglers and len(slots) > 1:  # Each caller waits only for its own row.
            for slot, position in zip(slots, positions, strict=True):
                leader.await_delivery([position], proposal.version, _writer(request, [slot]))
        else:  # The rows of a range deletion lie beyond its position.
            touched = [*positions, *proposal.written]
            leader.await_delivery(touched, proposal.version, _writer(request, slots))

    leader.propose(proposal, done)


def _writer(request: _Request, slots: list[int]) -> Writer:
    return Writer(partial(request.settle, slots), partial(request.refuse, slots, _NOT_INDEXED))


def _describe(schema: Schema, request: _Request, slot: int) -> tuple[bytes, Operation]:
    write = request.writes[slot]
    could_count = write.kind == Kind.UPDATE and len(write.body) <= _ADD_BYTES_MAX
    if could_count and not write.where and only_counts(decode_update(schema, write.body)):
        return write.position, "add"
    return write.position, "write"
