"""Writes. A request becomes one log entry in each partition that it touches.

Failed conditions are logged too, and a repeat waits for an entry of its own. So no answer rests
on a state that might not commit, and a late twin of a refused write cannot take effect.

Each write has a fate of its own, unless it is in an atomic batch. One that is malformed fails
alone, and those that the entries have no room for are sent again at once.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace
from xxhash import xxh32_intdigest

from shardkv_proto.encoding.counters import only_counts
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.limits import (
    ATOMIC_BYTES_MAX,
    ATOMIC_ELEMENTS_MAX,
    ATOMIC_HISTORY_BYTES_MAX,
    BATCH_BYTES_MAX,
)
from shardkv_proto.operations import Detail, Kind, Outcome, Status, Write, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.reports.heat import Operation
from shardkv_proto.requests import Reply
from shardkv_server.core.features.rekey import Rekey
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.idempotency import Group, IdempotencyRecords
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.outbox.queue import Writer
from shardkv_server.core.partition.proposal import Proposal, Room
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.requests import admission
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.store import Damaged

_ADD_BYTES_MAX = 1_000  # A longer update is not worth decoding for a sample.
# An atomic batch is one entry, however full. Its own limits bound all of that but its rows'
# undelivered outbox items, so it waits until those are below this.
ATOMIC_OWED_BYTES_MAX = 1 << 20

_KINDS = len(Kind)
_NO_ROOM = Outcome(Status.NO_ROOM)
_IN_DOUBT = Outcome(Status.IN_DOUBT, value=b"the primary changed while the write was under way")
_STRAGGLING = Outcome(Status.IN_DOUBT, value=b"the write is waiting for a copy or a global index")
_NOT_INDEXED = Outcome(Status.IN_DOUBT, value=b"the write is waiting for a global index to take it")
_TOO_LARGE = Outcome(Status.INVALID, value=b"the rows are past the atomic batch limit of 2 MiB")
_TOO_MANY_ELEMENTS = Outcome(
    Status.INVALID,
    value=f"the rows are past the atomic batch limit of {ATOMIC_ELEMENTS_MAX:,} indexed elements, "
    "which counts them before and after the writes".encode(),
)
_TOO_MUCH_HISTORY = Outcome(
    Status.INVALID,
    value=b"the rows that the batch replaces or deletes are past the atomic batch limit of 16 MiB",
)
_EXPIRING = Outcome(Status.RETRY, value=b"the batch's rows have expired, and are being deleted")
_REUSED = Outcome(
    Status.INVALID, value=b"the request id is that of another write: it only repeats the same call"
)


class _Request:
    """Answered once each write has committed or been refused, or `stragglers` ends the wait."""

    def __init__(
        self,
        runtime: Runtime,
        caller: object,
        id: bytes,
        writes: Sequence[Write],
        atomic: bool,
        stragglers: Stragglers | None,
    ) -> None:
        self.id, self.writes, self.atomic, self.stragglers = id, writes, atomic, stragglers
        self.known: dict[int, Outcome] = {}  # By ordinal, from its idempotency record.
        self.outcomes = [_NO_ROOM] * len(writes)
        self.room = Room()
        self.reply_bytes = BATCH_BYTES_MAX  # For the rows that are decoded, or shown in the answer.
        self._runtime, self._caller = runtime, caller
        self._arrived_tick = runtime.ticks
        self._unsettled = set(range(len(writes)))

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
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self._runtime, self._clock, self._idempotency = runtime, clock, idempotency
        self._traffic, self._rekey, self._partitions = traffic, rekey, partitions
        self._stragglers = Stragglers(runtime)

    def tick(self) -> None:
        self._stragglers.tick()

    def write(
        self,
        caller: object,
        layout_id: int,
        request_id: bytes,
        writes: Sequence[Write],
        atomic: bool,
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
            writes, faults = admission.admit_writes(table, request_id, writes, atomic)
        except InvalidRequest as error:
            runtime.answer(caller, Reply(Status.INVALID, str(error)))
            return
        if atomic:
            self._rekey.note_batch(table, writes[0].position)
        stragglers = self._stragglers if shared and not atomic else None
        request = _Request(runtime, caller, request_id, writes, atomic, stragglers)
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
                writes, atomic, shared = request.writes, request.atomic, bool(request.stragglers)
                self.write(caller, table.layout, request.id, writes, atomic, shared, known)

        lookups = self._rekey.earlier_outcomes
        if table.counters and any(write.kind == Kind.DELETE for write in request.writes):
            found(None)  # Its ordinals stood for the stripes of another layout.
        elif lookups.is_full:
            self._runtime.answer(caller, Reply(Status.RETRY, "the node is overloaded"))
        else:
            lookups.ask(table.cutover.primaries, request.id, found)

    def _submit(self, partition: int, request: _Request, slots: list[int]) -> None:
        """Propose as many of the writes to one partition as fit an entry, and refuse the others."""
        hosted = self._partitions.get(partition)
        leader = hosted.admit() if hosted else "is not on this node"
        if isinstance(leader, str):
            request.defer(slots, partition, leader)
            return
        outbox, writes = leader.outbox, request.writes
        if outbox.size and (held := {s for s in slots if outbox.is_full_at(writes[s].position)}):
            held = set(slots) if request.atomic else held
            request.defer(sorted(held), partition, outbox.describe_lag())
            slots = [slot for slot in slots if slot not in held]
        evaluation = Evaluation(leader, self._clock.time_ms(), request.room, request.atomic)
        known = request.known | leader.log.outcomes(request.id)
        try:
            count, fresh = _evaluate(evaluation, leader.table, request, slots, known)
        except Damaged:
            request.defer(slots, partition, "has a damaged copy here")
            return
        if request.atomic and evaluation.proposal.relogged_bytes > ATOMIC_OWED_BYTES_MAX:
            request.defer(slots, partition, outbox.describe_lag())
            return
        if count:
            _propose(leader, evaluation.proposal, request, slots[:count], fresh)
            self._count(partition, leader.table, request, slots[:count])
        request.refuse(slots[count:], _NO_ROOM)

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
) -> tuple[int, dict[int, Outcome]]:
    """Fill in outcomes while there is room. Returns how many, and by ordinal those decided now."""
    count, fresh = 0, {}
    may_have_moved = request_time_ms(request.id) < table.cutover.until_ms  # To this layout.
    for slot in slots:
        if not request.atomic and (request.reply_bytes <= 0 or request.room.is_used_up):
            break
        write = request.writes[slot]
        target = xxh32_intdigest(write.position, table.layout * _KINDS + write.kind)
        outcome, decoded_before = known.get(write.ordinal), evaluation.decoded_bytes
        if outcome is None:
            outcome = fresh[write.ordinal] = replace(evaluation.run(write), target=target)
        elif outcome.target not in (0, target) and not may_have_moved:
            outcome = _REUSED
        if request.atomic and evaluation.size_bytes > ATOMIC_BYTES_MAX:
            outcome = _TOO_LARGE
        if request.atomic and (excess := _excess(evaluation.proposal)):
            if evaluation.expired:  # They go alone, and the batch may then fit.
                evaluation.abort()
                request.outcomes = [_EXPIRING] * len(slots)
                return len(slots), {}
            outcome = excess
        if request.atomic and outcome.status != Status.OK:
            evaluation.abort()
            request.outcomes = _failures(outcome, slot, len(slots))
            every = zip(request.writes, request.outcomes, strict=True)
            return len(slots), {w.ordinal: each for w, each in every if w.ordinal not in known}
        request.outcomes[slot] = outcome
        shown_bytes = len(outcome.value) + (len(outcome.detail.old) if outcome.detail else 0)
        request.reply_bytes -= max(shown_bytes, evaluation.decoded_bytes - decoded_before)
        count += 1
    if request.atomic:
        evaluation.end_batch()
    return count, fresh


def _excess(proposal: Proposal) -> Outcome | None:
    """An atomic batch is one entry, which every copy must hold in memory with all that it makes."""
    if proposal.weight > ATOMIC_ELEMENTS_MAX:
        return _TOO_MANY_ELEMENTS
    return _TOO_MUCH_HISTORY if proposal.history_bytes > ATOMIC_HISTORY_BYTES_MAX else None


def _failures(outcome: Outcome, slot: int, count: int) -> list[Outcome]:
    """A batch's failure is that of every write. The first holds the row, as a retry meets it."""
    failure, detail = replace(outcome, target=0, detail=None), outcome.detail or Detail()
    if detail.index is None:
        detail = replace(detail, index=slot)
    return [replace(failure, detail=detail), *[failure] * (count - 1)]


def _propose(
    leader: Leader,
    proposal: Proposal,
    request: _Request,
    slots: list[int],
    fresh: dict[int, Outcome],
) -> None:
    positions, prefix = [request.writes[slot].position for slot in slots], leader.copy.prefix
    if fresh:
        proposal.request_id = request.id
        proposal.outcomes = Group(prefix + min(positions), prefix + max(positions), fresh)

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
    if request.atomic:
        return write.position, "atomic"
    could_count = write.kind == Kind.UPDATE and len(write.body) <= _ADD_BYTES_MAX
    if could_count and not write.where and only_counts(decode_update(schema, write.body)):
        return write.position, "add"
    return write.position, "write"
