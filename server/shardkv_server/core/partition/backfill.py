"""Showing a trigger the rows that were there before it, in logged steps.

A step reads a page of rows at the end of the log, and fires the trigger as if each were new, under
a version of its own. So it is ordered with every write, and the next primary carries on from the
last step.
"""

from typing import NamedTuple

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.reports.queries import IndexReport
from shardkv_server.core.partition.effects import BackfillStep
from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.rows import STEP_WEIGHT, WEIGHT_OF_A_ROW, RowChange
from shardkv_server.core.partition.triggers import Trigger
from shardkv_server.core.storage.prefetch import Gate
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import PAGE_BYTES, Span

STEP_ROWS = 250


class RowPage(NamedTuple):
    rows: list[tuple[bytes, bytes]]  # By position, as they are at the end of the log.
    end: bytes
    committed: list[bytes]  # The positions that have a committed row.


class Backfill:
    def __init__(self, leader: Leader, trigger: Trigger) -> None:
        self.problem = ""  # The row that the trigger refused, once that is known to be committed.
        self.stepped_bytes = 0  # In the last step.
        self._leader, self._trigger = leader, trigger
        self._is_stepping = False
        self._gate = Gate(leader.copy.shared.prefetcher)
        self._begun = leader.stamps.highest
        self._ended_by: int | None = None  # A version at or after its last step.

    @property
    def has_ended(self) -> bool:
        leader = self._leader
        return (
            bool(self.problem) or leader.state.backfill(self._trigger.id).cursor >= leader.copy.end
        )

    def is_delivered(self) -> bool:
        """A row that a damaged page hid from it would be left out for good, so scrub them first."""
        state, copy = self._leader.state, self._leader.copy
        if not self.has_ended:
            return False
        if self._ended_by is None:
            self._ended_by, state.rescrub_from = copy.progress.version, copy.start
        is_scrubbed = not state.rescrub_from and copy.is_counted
        return is_scrubbed and self._leader.watermark(self._trigger.id) >= self._ended_by

    def awaits_locks(self) -> bool:
        """Those from before the trigger hold rows that it has not checked, and cannot yet find."""
        return self._leader.locks.predate(self._begun)

    def awaits_disk(self, bytes_max: int = PAGE_BYTES) -> bool:
        cursor, end = self._leader.state.backfill(self._trigger.id).cursor, self._leader.copy.end
        return not self._gate.admits([Span(cursor, end, False, STEP_ROWS, bytes_max)])

    def page(self, bytes_max: int = PAGE_BYTES, end: bytes = b"") -> RowPage:
        """The next rows, before the store key `end` if that is given. Raises `Damaged`."""
        leader, copy = self._leader, self._leader.copy
        cursor = leader.state.backfill(self._trigger.id).cursor
        items, rest = copy.page(Span(cursor, end or copy.end, False, STEP_ROWS, bytes_max))
        committed = {key[PREFIX_BYTES:]: stored for key, stored in items}
        latest = committed | leader.log.rows_between(cursor[PREFIX_BYTES:], rest[PREFIX_BYTES:])
        rows = [(position, stored) for position, stored in sorted(latest.items()) if stored]
        return RowPage(rows, rest[PREFIX_BYTES:], list(committed))

    def step(self, bytes_max: int = PAGE_BYTES, end: bytes = b"") -> int:
        """Take a step, if one may be taken. Returns its cost, in rows. Raises `Damaged`."""
        leader, trigger, copy = self._leader, self._trigger, self._leader.copy
        if self._is_stepping or self.has_ended or leader.refusal(Work.BACKGROUND, trigger.id):
            return 0
        if self.awaits_locks() or self.awaits_disk(bytes_max):
            return 0
        last = leader.state.backfill(trigger.id)
        latest, end, rows = self.page(bytes_max, end)
        proposal, found, weight, problem = leader.begin(), 0, 0, ""
        self.stepped_bytes = 0
        for position, stored in latest:
            if proposal.room.is_used_up or weight >= STEP_WEIGHT:
                end = position
                break
            change = RowChange(position, None, stored)
            try:
                trigger.check_old(change)
            except InvalidRequest as error:
                problem = f"row {leader.table.schema.name_row(position)}: {error}"
                proposal = leader.begin()
                break
            if not trigger.revise(change, proposal):
                if not found:
                    return 0
                end = position
                break
            if owed := [(trigger.id, *item) for item in trigger.fire(change)]:
                proposal.owe(position, owed)
            found, weight = found + 1, weight + trigger.weigh(change)
            self.stepped_bytes += len(stored)
        if not problem:
            total = last.rows + sum(position < end for position in rows)
            kept = found - sum(stored is None for stored in proposal.written.values())
            proposal.step = BackfillStep(trigger.id, copy.prefix + end, total, last.cursor, kept)

        def done(committed: bool) -> None:
            self._is_stepping, self.problem = False, problem if committed else ""

        self._is_stepping = True
        leader.propose(proposal, done, in_background=True)
        return max(found, 1) + weight // WEIGHT_OF_A_ROW

    def report(self) -> IndexReport:
        leader, id, copy = self._leader, self._trigger.id, self._leader.copy
        oldest, step = leader.outbox.oldest(id), leader.state.backfill(id)
        rows = copy.size.count if step.cursor >= copy.end else step.rows
        lag_s = round(copy.runtime.clock.now() - oldest[1], 3) if oldest else 0.0
        return IndexReport(id, rows, leader.outbox.pending(id), lag_s)
