"""Deciding what a client's writes do, against the end of a primary's log.

A due row is deleted by whichever evaluation meets it, in the same entry as the outcomes that take
it for absent. Whoever evaluates a row has seen to it that no transaction has it locked.
"""

from typing import Any

from shardkv_proto.encoding.counters import check_stripe
from shardkv_proto.encoding.ranges import Erase, Erased
from shardkv_proto.encoding.rows import fields_of, is_due, version_of
from shardkv_proto.encoding.sizes import check_rules
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.evaluation import NOT_FOUND, invalid, stored, unmet, updated
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.operations import UNCONDITIONAL, Detail, Kind, Outcome, Status, Write
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.proposal import Room
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import Span

ERASE_ROWS = 1_000  # Looked at in one step of a range deletion.

_OK, _PUT, _UPDATE, _ERASE = int(Status.OK), int(Kind.PUT), int(Kind.UPDATE), int(Kind.ERASE)


class Evaluation:
    """The writes of one entry. Each sees those before it."""

    def __init__(self, leader: Leader, now_ms: int, room: Room | None = None) -> None:
        self.proposal = leader.begin(room)
        self.decoded_bytes = 0  # Of stored rows, for conditions and updates, met or not.
        self.expired: list[bytes] = []
        self._leader, self._table, self._now_ms = leader, leader.table, now_ms

    def is_due(self, row: bytes) -> bool:
        return is_due(row, self._now_ms, self._table.ttl_field)

    def read(self, position: bytes) -> bytes | None:
        """The row, unless it is due. Raises `Damaged`."""
        proposal = self.proposal
        row = proposal.row(position)
        if row and self.is_due(row):
            self.expired.append(position)
            proposal.put_row(position, row, None, proposal.version + 1, expired=True)
            return None
        return row

    def run(self, write: Write) -> Outcome:
        if write.kind == _ERASE:
            return self._erase(write.position, Erase.decode(write.position, write.body))
        old = self.read(write.position)
        outcome, new = self.decide(write, old, self.proposal.version + 1)
        if outcome.status == _OK:
            try:
                self.proposal.put_row(write.position, old, new, outcome.version, checked=True)
            except InvalidRequest as error:
                return invalid(error)
        return outcome

    def decide(self, write: Write, old: bytes | None, version: int) -> tuple[Outcome, bytes | None]:
        """The outcome and the new row, if any. It puts nothing, and asks no trigger."""
        table, kind = self._table, write.kind
        fields = self._fields(old) if write.where or kind == _UPDATE else {}
        is_conditional = write.where or write.if_version != UNCONDITIONAL
        if is_conditional and (failure := unmet(write, old, fields)):
            return failure, None
        new, shown = None, b""
        try:
            if kind == _PUT:
                new = stored(table, version, write.body, write, old, self._now_ms)
            elif kind == _UPDATE:
                if (body := updated(table.schema, write, fields)) is None:
                    return NOT_FOUND, None
                if table.counters:
                    check_stripe(table, write.position, body)
                new = shown = stored(table, version, body, write, old, self._now_ms)
            elif kind == Kind.LOAD:
                return Outcome(_OK, max(version, version_of(write.body))), write.body or None
            if new and table.rules:
                check_rules(table, new)
        except InvalidRequest as error:
            return invalid(error), None
        if new and table.ttl_field:
            self.decoded_bytes += len(new)
        detail = Detail(old) if old and write.returns_old else None
        return Outcome(_OK, version, shown, 0, detail), new

    def _fields(self, row: bytes | None) -> dict[str, Any]:
        self.decoded_bytes += len(row or b"")
        return fields_of(row) if row else {}

    def _erase(self, start: bytes, erase: Erase) -> Outcome:
        """A page, within the partition. It ends at a locked row, which the next step waits for."""
        leader, where, count = self._leader, compile_where(erase.where), 0
        copy, examined = leader.copy, 0
        end = leader.locks.first_held(start, min(erase.end, copy.record.end))
        items, cursor = copy.page(Span(copy.prefix + start, copy.prefix + end, False, ERASE_ROWS))
        rest = cursor[PREFIX_BYTES:]
        # A transaction may have been acknowledged whose rows have yet to commit here.
        positions = {key[PREFIX_BYTES:] for key, _ in items}.union(
            leader.log.rows_between(start, rest)
        )
        for position in sorted(positions):
            if self.proposal.room.is_used_up:
                rest = position
                break
            row, examined = self.read(position), examined + 1
            if row and (where is None or where(fields_of(row))):
                self.proposal.put_row(position, row, None, self.proposal.version + 1)
                count += 1
        return Outcome(_OK, value=Erased(count, rest, examined).encode())
