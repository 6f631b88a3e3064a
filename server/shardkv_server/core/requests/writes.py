"""Writes. A request becomes one log entry in each partition that it touches.

Failed conditions are logged too, and a repeat waits for an entry of its own. So no answer rests
on a state that might not commit, and a late twin of a refused write cannot take effect.

Each write has a fate of its own, unless it is in an atomic batch. One that is malformed fails
alone, and those that the entries have no room for are sent again at once.
"""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace
from xxhash import xxh32_intdigest

from shardkv_proto.counters import only_counts
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.heat import Operation
from shardkv_proto.limits import ATOMIC_BYTES_MAX, ATOMIC_ELEMENTS_MAX, BATCH_BYTES_MAX
from shardkv_proto.operations import Detail, Kind, Outcome, Status, Write, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.requests import Reply
from shardkv_proto.schema import Schema
from shardkv_server.core.features.rekey.outcomes import Witnesses
from shardkv_server.core.partition.evaluation import Evaluation, Room, invalid
from shardkv_server.core.partition.idempotency import Group
from shardkv_server.core.partition.leader import Upkeep
from shardkv_server.core.partition.outbox.queue import Outbox, Writer
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests import horizon
from shardkv_server.core.requests.admission import check_request, check_write
from shardkv_server.core.requests.reads import UNKNOWN_LAYOUT
from shardkv_server.core.requests.shapes import admit, note_batch
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage.entries import Effect
from shardkv_server.core.storage.store import Change, Damaged

_ADD_BYTES_MAX = 1_000  # A longer update is not worth decoding for a sample.
# An atomic batch is one entry, however full. Its own limits bound all of that but the notes that
# its rows have already, so it waits until those are below this.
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
_EXPIRING = Outcome(Status.RETRY, value=b"the batch's rows have expired, and are being deleted")
_REUSED = Outcome(
    Status.INVALID, value=b"the request id is that of another write: it only repeats the same call"
)
_INDEX_IS_BEHIND = "is waiting for a global index to catch up"


class _Request:
    """Answered once each write has committed or been refused, or `stragglers` ends the wait."""

    def __init__(
        self,
        context: Context,
        token: object,
        id: bytes,
        writes: Sequence[Write],
        atomic: bool,
        stragglers: Stragglers | None,
    ) -> None:
        self.id, self.writes, self.atomic, self.stragglers = id, writes, atomic, stragglers
        self.known = context.results.outcomes(id)
        self.outcomes = [_NO_ROOM] * len(writes)
        self.room = Room()
        self.reply_bytes = BATCH_BYTES_MAX  # For the rows that are decoded, or shown in the answer.
        self._context, self._token = context, token
        self._arrived_tick = context.ticks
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
        self._context.answer(self._token, answer)


class Writes:
    def __init__(self, context: Context, replicas: dict[int, Replica]) -> None:
        self._context = context
        self._replicas = replicas
        self._stragglers = Stragglers(context)
        self.witnesses = Witnesses(context)

    def tick(self) -> None:
        self._stragglers.tick()
        self.witnesses.tick()

    def write(
        self,
        token: object,
        layout_id: int,
        request_id: bytes,
        writes: Sequence[Write],
        atomic: bool,
        shared: bool = False,
        inherited: dict[int, Outcome] | None = None,
    ) -> None:
        """`inherited` are the request's outcomes in earlier layouts, once those are known."""
        context = self._context
        layout = context.map.layout(layout_id)
        if layout is None or layout.table.is_heir:  # The switch has yet to reach this node.
            context.answer(token, UNKNOWN_LAYOUT)
            return
        table = layout.table
        try:
            writes, faults = _admit(table, request_id, writes, atomic)
        except InvalidRequest as error:
            context.answer(token, Reply(Status.INVALID, str(error)))
            return
        if atomic:
            note_batch(context, table, writes[0].position)
        stragglers = self._stragglers if shared and not atomic else None
        request = _Request(context, token, request_id, writes, atomic, stragglers)
        # After the lookup, which may raise the floor.
        if expired := horizon.refusal(context, table, request_id):
            context.answer(token, expired)
            return
        if inherited is not None:
            request.known |= inherited
        elif request_time_ms(request_id) < table.legacy.until_ms:
            self._ask_witnesses(token, table, request)
            return
        for slot, fault in faults.items():
            request.refuse([slot], fault)
        for partition, slots in layout.group([write.position for write in writes]):
            if sound := [slot for slot in slots if slot not in faults] if faults else slots:
                self._submit(partition.id, table, request, sound)

    def _ask_witnesses(self, token: object, table: Table, request: _Request) -> None:
        def verdict(known: dict[int, Outcome] | None) -> None:
            if known is None:
                self._context.answer(token, horizon.expired(self._context, table))
            else:
                writes, atomic, shared = request.writes, request.atomic, bool(request.stragglers)
                self.write(token, table.layout, request.id, writes, atomic, shared, known)

        if table.counters and any(write.kind == Kind.DELETE for write in request.writes):
            verdict(None)  # Its ordinals stood for the stripes of another layout.
        elif self.witnesses.is_full:
            self._context.answer(token, Reply(Status.RETRY, "the node is overloaded"))
        else:
            self.witnesses.ask(table.legacy.witnesses, request.id, verdict)

    def _submit(self, partition: int, table: Table, request: _Request, slots: list[int]) -> None:
        """Log as many of the writes to one partition as fit an entry, and refuse the others."""
        replica = self._replicas.get(partition)
        if refusal := replica.write_refusal() if replica else "is not on this node":
            request.defer(slots, partition, refusal)
            return
        assert replica
        primary, upkeep = replica.role, replica.upkeep()
        assert isinstance(primary, Primary)
        if upkeep and (held := _held_back(upkeep.outbox, request, slots)):
            request.defer(sorted(held), partition, _INDEX_IS_BEHIND)
            slots = [slot for slot in slots if slot not in held]
        if upkeep:
            request.room.entry_bytes = min(request.room.entry_bytes, upkeep.outbox.entry_bytes_max)
        indexes = upkeep.indexes if upkeep else ()
        evaluation = Evaluation(table, indexes, primary, self._context.time_ms(), request.room)
        known = request.known | primary.uncommitted_outcomes(request.id)
        try:
            count, fresh = _evaluate(evaluation, table, request, slots, known)
            if request.atomic and evaluation.owed_bytes > ATOMIC_OWED_BYTES_MAX:
                request.defer(slots, partition, _INDEX_IS_BEHIND)
                return
            if count:
                _log(replica, evaluation, request, slots[:count], fresh)
                self._count(replica, table, request, slots[:count])
        except Damaged:
            request.defer(slots, partition, "has a damaged copy here")
        else:
            request.refuse(slots[count:], _NO_ROOM)

    def _count(self, replica: Replica, table: Table, request: _Request, slots: list[int]) -> None:
        now, traffic = self._context.clock.now(), self._context.traffic
        replica.load.writes.add(len(slots), now)
        replica.load.samples.append(request.writes[slots[replica.load.pick(len(slots))]].position)
        if traffic.count(now, table.layout, len(slots)):
            traffic.draw(now, table.layout, slots, partial(_describe, table.schema, request))


def _admit(
    table: Table, request_id: bytes, writes: Sequence[Write], atomic: bool
) -> tuple[list[Write], dict[int, Outcome]]:
    """The writes to evaluate, and by slot the faults of those that fail alone."""
    if table.index_of:
        raise InvalidRequest("an index changes only with its table")
    check_request(table.schema, request_id, writes, atomic)
    admitted, faults, is_plain = list(writes), {}, not (table.salts or table.counters)
    for slot, write in enumerate(writes):
        try:
            if is_plain:
                check_write(table.schema, write)
            else:
                admitted[slot] = admit(table, write, atomic)
        except InvalidRequest as error:
            if atomic or len(writes) == 1:
                raise
            faults[slot] = invalid(error)
    return admitted, faults


def _held_back(outbox: Outbox, request: _Request, slots: list[int]) -> set[int]:
    """The writes for which the outbox has no room."""
    held = {slot for slot in slots if outbox.is_full_at(request.writes[slot].position)}
    return set(slots) if outbox.is_full() or (held and request.atomic) else held


def _evaluate(
    evaluation: Evaluation,
    table: Table,
    request: _Request,
    slots: list[int],
    known: dict[int, Outcome],
) -> tuple[int, dict[int, Outcome]]:
    """Fill in outcomes while there is room. Returns how many, and by ordinal those decided now."""
    count, fresh = 0, {}
    may_have_moved = request_time_ms(request.id) < table.legacy.until_ms  # To this layout.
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
        if request.atomic and evaluation.elements > ATOMIC_ELEMENTS_MAX:
            if evaluation.expired_elements:  # They go alone, and the batch may then fit.
                evaluation.abort()
                request.outcomes = [_EXPIRING] * len(slots)
                return len(slots), {}
            outcome = _TOO_MANY_ELEMENTS
        if request.atomic and outcome.status != Status.OK:
            evaluation.abort()
            request.outcomes = _failures(outcome, slot, len(slots))
            every = zip(request.writes, request.outcomes, strict=True)
            return len(slots), {w.ordinal: each for w, each in every if w.ordinal not in known}
        request.outcomes[slot] = outcome
        shown_bytes = len(outcome.value) + (len(outcome.detail.old) if outcome.detail else 0)
        request.reply_bytes -= max(shown_bytes, evaluation.decoded_bytes - decoded_before)
        count += 1
    return count, fresh


def _failures(outcome: Outcome, slot: int, count: int) -> list[Outcome]:
    """A batch's failure is that of every write. The first holds the row, as a retry meets it."""
    failure, detail = replace(outcome, target=0, detail=None), outcome.detail or Detail()
    if detail.index is None:
        detail = replace(detail, index=slot)
    return [replace(failure, detail=detail), *[failure] * (count - 1)]


def _log(
    replica: Replica,
    evaluation: Evaluation,
    request: _Request,
    slots: list[int],
    fresh: dict[int, Outcome],
) -> None:
    """Raises `Damaged`, and has then logged nothing."""
    primary, upkeep, prefix = replica.role, replica.upkeep(), replica.copy.prefix
    assert isinstance(primary, Primary)
    positions = [request.writes[slot].position for slot in slots]
    group = Group(prefix + min(positions), prefix + max(positions), fresh)
    primary.version = evaluation.version
    notes: list[Change] = []
    done: Callable[[bool], None] = partial(request.settle, slots)
    if upkeep and upkeep.follows_writes:
        changes = evaluation.changes()
        updates = upkeep.stage(changes)
        if request.stragglers and len(slots) > 1 and upkeep.may_keep_writers:
            each = partial(_wait_apart, upkeep, request, slots, primary.version)
            notes, done = upkeep.post(updates, (), Writer(each, overdue=lambda: None))
        else:  # The changes of a range deletion lie beyond its position.
            notes, done = upkeep.post(updates, [*positions, *changes], _writer(request, slots))
    effect = Effect(evaluation.rows, request.id, group.encode() if fresh else b"", notes)
    primary.log(effect, fresh, done, evaluation.elements)


def _wait_apart(
    upkeep: Upkeep, request: _Request, slots: list[int], version: int, committed: bool
) -> None:
    """Each caller waits only for the parts of the indexes that its own row needs."""
    if not committed:
        request.settle(slots, False)
        return
    for slot in slots:
        upkeep.wait([request.writes[slot].position], version, _writer(request, [slot]))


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
