"""The learner: the one way to copy a partition.

The learner follows the log like any follower, and meanwhile fetches the keys in pages. A page is as
of one commit index, and is taken at exactly that point of the learner's own log. So no write is
buffered, and any primary can continue the work.

Several pages are under way at once, so that the primary, the network and the learner all work. The
first fetch names a key, and the others ask for whatever comes next. A page that does not begin
where the last one ended is dropped, and once none is under way the learner names the key again.

With the last page, its running sums must be the primary's. That also keeps a primary that has lost
rows from passing the loss on.
"""

from collections import deque
from math import inf

from shardkv_proto.cluster.plans import RATE_DEFAULT
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.messages import Chunk, Fetch
from shardkv_server.core.replication.pacing import PAGES_MAX, REFETCH_S, Throttle
from shardkv_server.core.storage.sections import END
from shardkv_server.core.storage.store import PAGE_BYTES, Damaged

GENTLE_FOR_S = 3_600.0  # A node that was slow within this time is copied to at a plan's usual rate.
_PAGES_A_SECOND_MIN = 8  # At a low rate they are small, so that progress shows.


def read_chunk(copy: Copy, fetch: Fetch, start: bytes) -> Chunk | None:
    """The primary's side."""
    # A new primary may know less of what is committed, and need this learner before it can commit.
    copy.commit_through(min(fetch.commit, copy.synced_index))
    sums, progress = copy.sums(), copy.progress
    if start >= END and not sums:
        return None
    try:
        page = copy.machine.read_page(start, fetch.bytes_max)
    except Damaged:
        return None
    return page and Chunk(
        fetch.partition,
        fetch.epoch,
        fetch.copy,
        start,
        page.rest,
        progress.commit,
        copy.log.last_index,
        progress.version,
        progress.ceiling,
        page.data,
        page.size_bytes,
        sums,
    )


class Learner:
    def __init__(self, copy: Copy) -> None:
        self._copy, self._pacing = copy, copy.shared.pacing
        self._awaited: deque[int] = deque()  # The bytes that each unanswered fetch asked for.
        self._chunks: deque[Chunk] = deque()  # In order, each waiting for the log to reach it.
        self._heard_at = -inf  # When the wait for the next answer began.
        self._is_streaming = False  # The last chunk was in its place, and more follow it.
        self._throttle = Throttle()

    @property
    def _is_wanted(self) -> bool:
        return self._copy.progress.state in ("copying", "old")

    @property
    def _cursor(self) -> bytes:
        """Past the chunks that are here."""
        return self._chunks[-1].rest if self._chunks else self._copy.progress.cursor

    @property
    def _pages(self) -> int:
        return len(self._awaited) + len(self._chunks)

    def fetch(self, primary: StorageId) -> None:
        copy, pacing, partition = self._copy, self._pacing, self._copy.record.id
        pacing.pages.pop(partition, None)
        if not self._is_wanted:
            return
        progress, now = copy.progress, copy.runtime.clock.now()
        if now - self._heard_at >= REFETCH_S:
            self._stop_awaiting()
        self._throttle, rate = self._choose_throttle(now)
        self._throttle.fill(now, rate)
        size = int(min(PAGE_BYTES, rate / _PAGES_A_SECOND_MIN + 1)) if self._cursor < END else 0
        while (
            rate
            and self._throttle.credit_bytes >= size
            and self._wants_a_page
            and pacing.has_room(now, self._pages)
            and (self._pages or copy.store.has_room_for_bulk)
        ):
            cursor = None
            if not self._awaited:
                cursor, self._heard_at = self._cursor, now
            self._awaited.append(size)
            self._throttle.credit_bytes -= size
            fetch = Fetch(partition, progress.epoch, progress.id, progress.commit, cursor, size)
            copy.runtime.send(primary, fetch)
        if self._pages:
            pacing.pages[partition] = self._pages, self._heard_at

    def _choose_throttle(self, now: float) -> tuple[Throttle, float]:
        copy, pacing = self._copy, self._pacing
        if (rate := copy.record.copy_rates.get(copy.runtime.id)) is not None:
            return pacing.planned, rate
        if now - copy.shared.slow_at < GENTLE_FOR_S and copy.is_spare:
            return pacing.gentle, RATE_DEFAULT
        return pacing.unlimited, inf

    @property
    def _wants_a_page(self) -> bool:
        copy = self._copy
        if not (copy.is_durable and copy.machine.is_ready):
            return False
        if self._cursor >= END:  # All that is left is to compare sums.
            return not self._pages and copy.sums() is not None
        return self._is_streaming or not self._awaited

    def _stop_awaiting(self) -> None:
        self._throttle.credit_bytes += sum(self._awaited)
        self._awaited.clear()
        self._is_streaming = False

    def receive(self, chunk: Chunk) -> None:
        if not self._is_wanted or chunk.copy != self._copy.progress.id:
            return
        paid_bytes = self._awaited.popleft() if self._awaited else 0
        self._throttle.credit_bytes += paid_bytes - chunk.size_bytes
        self._heard_at = self._copy.runtime.clock.now()
        self._is_streaming = chunk.start == self._cursor and len(self._chunks) < PAGES_MAX
        if self._is_streaming:
            self._chunks.append(chunk)
            if chunk.rest >= END:  # A fetch beyond it gets no answer.
                self._stop_awaiting()

    def commit_through(self, index: int, synced: int) -> None:
        """Commit, stopping at each chunk's index to take it. It takes one in each turn."""
        copy, chunks = self._copy, self._chunks
        if chunks and not self._fits(chunks[0]):
            chunks.clear()
        # An earlier copy here may have acknowledged any entry in the primary's log. This one may be
        # taken for it once it is complete, so it must hold them all as well.
        if chunks and synced >= chunks[0].last_index and copy.store.has_room_for_bulk:
            if not copy.catch_up(chunks[0].commit):
                return
            if self._fits(chunks[0]):  # Applying may have met damage.
                self._take(chunks.popleft())
            if chunks:  # The next fetch leaves first, and callers are served.
                copy.runtime.deferred[copy.record.id] = None
        copy.catch_up(min(index, chunks[0].commit) if chunks else index)

    def _fits(self, chunk: Chunk) -> bool:
        progress = self._copy.progress
        is_next = (chunk.copy, chunk.start) == (progress.id, progress.cursor)
        return self._is_wanted and is_next and chunk.commit >= progress.commit

    def _take(self, chunk: Chunk) -> None:
        copy, progress = self._copy, self._copy.progress
        copy.machine.write_page(chunk.page)
        progress.version = max(progress.version, chunk.version)
        progress.ceiling = max(progress.ceiling, chunk.ceiling)
        progress.cursor, copy.changed = chunk.rest, True
        if chunk.rest < END or not copy.machine.is_ready or not (chunk.sums and copy.sums()):
            return
        if copy.sums() == chunk.sums:
            progress.problem = ""
            copy.become(COMPLETE)
        else:
            copy.damage("its records differ from the primary's")
