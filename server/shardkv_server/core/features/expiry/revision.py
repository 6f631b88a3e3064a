"""Giving rows the expiry that their table now calls for, after that has changed."""

from shardkv_proto.cluster.control import Built
from shardkv_proto.encoding.expiry import expiry_from_field
from shardkv_proto.encoding.rows import HEADER, is_expiry_from_field, stored_row, version_of
from shardkv_server.core.partition.backfill import Backfill
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.rows import RowChange
from shardkv_server.core.partition.triggers import Trigger


class ExpiryRevision(Trigger):
    """A backfill. It lasts until every partition has ended it; writes need nothing of it."""

    def __init__(self, id: int, clock: NodeClock, leader: Leader) -> None:
        super().__init__(id)
        self._clock, self._leader = clock, leader
        self._backfill = Backfill(leader, self)

    def revise(self, change: RowChange) -> bytes | None:
        stored, table, now_ms = change.new, self._leader.table, self._clock.time_ms()
        assert stored
        version, body = version_of(stored), stored[HEADER.size :]
        value = (change.after or {}).get(table.ttl_field) if table.ttl_field else None
        if expiry_ms := expiry_from_field(value, now_ms):
            revised = stored_row(version, body, expiry_ms, is_from_field=True)
        elif is_expiry_from_field(stored):
            revised = stored_row(version, body, now_ms + table.ttl_ms if table.ttl_ms else 0)
        else:
            return None
        return None if revised == stored else revised

    @property
    def is_busy(self) -> bool:
        return not self._backfill.has_ended

    def work(self) -> int:
        return self._backfill.step() if self._clock.time_ms() else 0

    def advance(self) -> Built | None:
        record = self._leader.copy.record
        # A partition makes one request at a time, and the controller waits for the rekey anyway.
        is_done = not self._leader.table.rekeying and self._backfill.is_delivered()
        return Built(record.id, record.version, {self.id: ""}) if is_done else None
