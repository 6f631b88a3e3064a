"""Background jobs: whatever must read all of a partition or a range, a page at a time.

They share one budget of rows for each tick, so that together they hold no request up.
"""

from math import ceil

from shardkv_server.core.partition.history import Recounts
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.rows import Rows
from shardkv_server.core.partition.scrubber import Scrubber
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.prefetch import Gate, Prefetcher
from shardkv_server.core.storage.store import PAGE_ITEMS, Store

_STEP_ROWS = 20  # What a step costs beside its rows.


class BackgroundJobs:
    def __init__(
        self,
        store: Store,
        prefetcher: Prefetcher,
        deletions: RangeDeletions,
        rows: Rows,
        scrubber: Scrubber,
    ) -> None:
        self._store, self._deletions, self._rows, self._scrubber = store, deletions, rows, scrubber
        self._deleting, self._recounting = Gate(prefetcher), Gate(prefetcher)
        self._budget_rows = 0

    def begin_tick(self) -> None:
        self._budget_rows = PAGE_ITEMS

    def work_on(self, hosted: HostedPartition) -> bool:
        """Take a step of a partition's most urgent job. Returns whether it had one."""
        copy, state = hosted.copy, hosted.state
        uncounted = copy.unsettled if copy.follows_log else None
        has_job = bool(uncounted or state.rescrub_from or not state.is_ready)
        if self._budget_rows <= 0:
            return has_job
        cursor = uncounted or state.rescrub_from
        if cursor and not hosted.gate.admits(self._scrubber.needs(cursor)):
            return True
        if uncounted:
            self._spend(self._scrubber.step(uncounted)[1])
        elif state.rescrub_from:
            cursor, rows = self._scrubber.step(state.rescrub_from)
            state.rescrub_from = cursor if cursor < copy.end else b""
            self._spend(rows)
        elif not self._store.is_backlogged and (rows := hosted.work()):
            self._spend(rows)
        return has_job

    def delete_ranges(self, share: float) -> None:
        """With that share of what is left of the budget."""
        deletions, rows = self._deletions, self._rows
        items_max = self._budget_rows = ceil(share * self._budget_rows)
        while self._budget_rows > 0 and deletions.pending and self._store.has_room_for_bulk:
            if not self._deleting.admits(deletions.needs(rows, items_max)):
                break
            self._spend(deletions.step(rows, items_max))

    def recount(self, recounts: Recounts) -> None:
        if self._budget_rows > 0 and recounts.pending and self._recounting.admits(recounts.needs()):
            self._spend(recounts.step())

    def _spend(self, rows: int) -> None:
        self._budget_rows -= rows + _STEP_ROWS
