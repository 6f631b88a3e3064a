"""Giving rows the expiry that their table now calls for, after that has changed."""

from shardkv_proto.cluster.control import Built
from shardkv_proto.encoding.expiry import expiry_from_field
from shardkv_proto.encoding.rows import HEADER, is_expiry_from_field, stored_row, version_of
from shardkv_proto.encoding.versions import FIRST_STAMP
from shardkv_proto.evaluation import reset_expiry
from shardkv_server.core.partition.backfill import Backfill
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.partition.rows import RowChange
from shardkv_server.core.partition.triggers import Trigger


class ExpiryRevision(Trigger):
    """A backfill. It lasts until every partition has ended it; writes need nothing of it."""

    def __init__(self, id: int, clock: NodeClock, leader: Leader) -> None:
        super().__init__(id)
        self._clock, self._leader = clock, leader
        self._backfill = Backfill(leader, self)

    def revise(self, change: RowChange, proposal: Proposal) -> bool:
        stored, table, now_ms = change.new, self._leader.table, self._clock.time_ms()
        assert stored
        version, body = version_of(stored), stored[HEADER.size :]
        value = (change.after or {}).get(table.ttl_field) if table.ttl_field else None
        if expiry_ms := expiry_from_field(value, now_ms):
            revised = stored_row(version, body, expiry_ms, is_from_field=True)
        elif is_expiry_from_field(stored):
            revised = stored_row(version, body, now_ms + table.ttl_ms if table.ttl_ms else 0)
        else:
            return not table.ttl_reset or self._reset(change.position, stored, proposal, now_ms)
        if revised != stored:
            proposal.revise_row(change.position, stored, revised)
        return True

    def _reset(self, position: bytes, stored: bytes, proposal: Proposal, now_ms: int) -> bool:
        table = self._leader.table
        expiry_ms = reset_expiry(table, stored, table.ttl_ms, now_ms)
        if expiry_ms is None:
            return True
        version, body = version_of(stored), stored[HEADER.size :]
        next_version, is_locked = proposal.version + 1, self._leader.locks.blocks(position)
        if version < FIRST_STAMP:  # Under a version of 0.1.0, this expiry could pass for its own.
            if is_locked:
                return False
            new = stored_row(next_version, body, expiry_ms)
            proposal.put_row(position, stored, new, next_version)
        elif 0 < expiry_ms <= now_ms and not is_locked:
            # The history then has the row with its former expiry, so a clone can bring it back.
            proposal.put_row(position, stored, None, next_version, expired=True)
        else:
            proposal.revise_row(position, stored, stored_row(version, body, expiry_ms))
        return True

    @property
    def is_busy(self) -> bool:
        return not self._backfill.has_ended

    def work(self) -> int:
        if self._leader.refusal(Work.BACKGROUND):
            return 0  # It needs room in the outbox, for the table's indexes and its shadow table.
        return self._backfill.step() if self._clock.time_ms() else 0

    def advance(self) -> Built | None:
        record = self._leader.copy.record
        # A partition makes one request at a time, and the controller waits for the rekey anyway.
        is_done = not self._leader.table.rekeying and self._backfill.is_delivered()
        return Built(record.id, record.version, {self.id: ""}) if is_done else None
