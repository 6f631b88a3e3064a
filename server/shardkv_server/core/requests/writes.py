"""Writes. A request becomes one log entry in each partition that it touches.

Failed conditions are logged too, and a repeat waits for an entry of its own. So no answer rests
on a state that might not commit, and a late twin of a refused write cannot take effect.
"""

from collections.abc import Callable, Sequence
from functools import partial

from shardkv_proto import operations
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.heat import Operation
from shardkv_proto.limits import ATOMIC_BYTES_MAX, BATCH_BYTES_MAX
from shardkv_proto.operations import Kind, Outcome, Status, Write, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.requests import Reply
from shardkv_proto.schema import Schema
from shardkv_server.core.context import Context
from shardkv_server.core.heirs.witnesses import Witnesses
from shardkv_server.core.indexes.outbox import Writer
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.requests import horizon
from shardkv_server.core.requests.evaluation import Evaluation
from shardkv_server.core.requests.reads import UNKNOWN_LAYOUT
from shardkv_server.core.requests.shapes import admit, note_batch
from shardkv_server.core.requests.validation import check_writes
from shardkv_server.core.storage.entries import Effect
from shardkv_server.core.storage.results import Group
from shardkv_server.core.storage.store import Change, Damaged

_ADD_BYTES_MAX = 1_000  # A longer update is not worth decoding for a sample.

_NO_ROOM = Outcome(Status.NO_ROOM)
_IN_DOUBT = Outcome(Status.IN_DOUBT, value=b"the primary changed while the write was under way")
_NOT_INDEXED = Outcome(Status.IN_DOUBT, value=b"the write is waiting for a global index to take it")
_TOO_LARGE = Outcome(Status.INVALID, value=b"the rows are past the atomic batch limit of 2 MiB")


class _Request:
    """Answered once each of its partitions has committed or refused."""

    def __init__(
        self, context: Context, token: object, id: bytes, writes: Sequence[Write], atomic: bool
    ) -> None:
        self.id, self.writes, self.atomic = id, writes, atomic
        self.known = context.results.outcomes(id)
        self.outcomes = [_NO_ROOM] * len(writes)
        self.room_bytes = BATCH_BYTES_MAX  # For the rows that are decoded, or shown in the answer.
        self._context, self._token = context, token
        self._unsettled = len(writes)

    def refuse(self, slots: list[int], outcome: Outcome) -> None:
        for slot in slots:
            self.outcomes[slot] = outcome
        self.settle(slots, True)

    def settle(self, slots: list[int], certain: bool) -> None:
        if not certain:
            self.refuse(slots, _IN_DOUBT)
            return
        self._unsettled -= len(slots)
        if not self._unsettled:
            answer = Reply(
                statuses=[outcome.status for outcome in self.outcomes],
                values=[outcome.value for outcome in self.outcomes],
                versions=[outcome.version for outcome in self.outcomes],
            )
            self._context.answer(self._token, answer)


class Writes:
    def __init__(self, context: Context, replicas: dict[int, Replica]) -> None:
        self._context = context
        self._replicas = replicas
        self.witnesses = Witnesses(context)

    def write(
        self,
        token: object,
        layout_id: int,
        request_id: bytes,
        writes: Sequence[Write],
        atomic: bool,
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
            if layout.table.index_of:
                raise InvalidRequest("an index changes only with its table")
            if table.salts or table.counters:
                writes = admit(table, request_id, writes, atomic)
            else:
                check_writes(table.schema, request_id, writes, atomic)
        except InvalidRequest as error:
            context.answer(token, Reply(Status.INVALID, str(error)))
            return
        if atomic:
            note_batch(context, table, writes[0].position)
        request = _Request(context, token, request_id, writes, atomic)
        # After the lookup, which may raise the floor.
        if expired := horizon.refusal(context, table, request_id):
            context.answer(token, expired)
            return
        if inherited is not None:
            request.known |= inherited
        elif request_time_ms(request_id) < table.legacy.until_ms:
            self._ask_witnesses(token, table, request)
            return
        for partition, slots in layout.group([write.position for write in writes]):
            replica = self._replicas.get(partition.id)
            if refusal := self._submit(replica, layout.table, request, slots):
                reason = f"partition {partition.id} {refusal}".encode()
                request.refuse(slots, Outcome(Status.RETRY, value=reason))

    def _ask_witnesses(self, token: object, table: Table, request: _Request) -> None:
        def verdict(known: dict[int, Outcome] | None) -> None:
            if known is None:
                self._context.answer(token, horizon.expired(self._context, table))
            else:
                self.write(token, table.layout, request.id, request.writes, request.atomic, known)

        if table.counters and any(write.kind == Kind.DELETE for write in request.writes):
            verdict(None)  # Its ordinals stood for the stripes of another layout.
        elif self.witnesses.is_full:
            self._context.answer(token, Reply(Status.RETRY, "the node is overloaded"))
        else:
            self.witnesses.ask(table.legacy.witnesses, request.id, verdict)

    def _submit(
        self, replica: Replica | None, table: Table, request: _Request, slots: list[int]
    ) -> str:
        """Log the writes to one partition, or return why not."""
        if replica is None:
            return "is not on this node"
        if refusal := replica.write_refusal():
            return refusal
        primary, upkeep, schema = replica.role, replica.upkeep(), table.schema
        assert isinstance(primary, Primary)
        positions = [request.writes[slot].position for slot in slots]
        indexes = upkeep.indexes if upkeep else ()
        if upkeep and upkeep.outbox.is_full(positions):
            return "is waiting for a global index to catch up"
        evaluation = Evaluation(table, indexes, primary, self._context.time_ms())
        known = request.known | primary.uncommitted_outcomes(request.id)
        try:
            fresh = _evaluate(evaluation, request, slots, known)
        except Damaged:
            return "has a damaged copy here"
        prefix = replica.copy.prefix
        group = Group(prefix + min(positions), prefix + max(positions), fresh)
        primary.version = evaluation.version
        notes: list[Change] = []
        done: Callable[[bool], None] = partial(request.settle, slots)
        if upkeep and upkeep.follows_writes:
            writer = Writer(done, partial(request.refuse, slots, _NOT_INDEXED))
            changes = evaluation.changes()  # Those of a range deletion lie beyond its position.
            notes, done = upkeep.post(upkeep.stage(changes), [*positions, *changes], writer)
        effect = Effect(evaluation.rows, request.id, group.encode() if fresh else b"", notes)
        primary.log(effect, fresh, done)
        now, layout = self._context.clock.now(), replica.copy.record.layout
        replica.load.writes.add(len(slots), now)
        replica.load.samples.append(positions[replica.load.pick(len(slots))])
        if self._context.traffic.count(now, layout, len(slots)):
            self._context.traffic.draw(now, layout, slots, partial(_describe, schema, request))
        return ""


def _describe(schema: Schema, request: _Request, slot: int) -> tuple[bytes, Operation]:
    write = request.writes[slot]
    if request.atomic:
        return write.position, "atomic"
    if write.kind == Kind.UPDATE and len(write.body) <= _ADD_BYTES_MAX:
        change = operations.Change.decode(schema, write.body)
        if change.add and not change.set and not change.remove:
            return write.position, "add"
    return write.position, "write"


def _evaluate(
    evaluation: Evaluation, request: _Request, slots: list[int], known: dict[int, Outcome]
) -> dict[int, Outcome]:
    """Fill in the request's outcomes. Returns those decided now, by ordinal."""
    fresh: dict[int, Outcome] = {}
    for slot in slots:
        if request.room_bytes <= 0 and not request.atomic:
            break
        write = request.writes[slot]
        outcome, decoded_before = known.get(write.ordinal), evaluation.decoded_bytes
        if outcome is None:
            outcome = fresh[write.ordinal] = evaluation.run(write)
        if request.atomic and evaluation.size_bytes > ATOMIC_BYTES_MAX:
            outcome = _TOO_LARGE
        if request.atomic and outcome.status != Status.OK:
            evaluation.abort()
            request.outcomes = [outcome] * len(slots)
            return {w.ordinal: outcome for w in request.writes if w.ordinal not in known}
        request.outcomes[slot] = outcome
        request.room_bytes -= max(len(outcome.value), evaluation.decoded_bytes - decoded_before)
    return fresh
