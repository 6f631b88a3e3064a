"""The learner: the one way to copy a partition.

The learner follows the log like any follower, and meanwhile fetches the keys a page at a time. A
page is as of one commit index, and is taken at exactly that point of the learner's own log. So
nothing is buffered, and any primary can continue the work.

With the last page, its running sums must be the primary's. That also keeps a primary that has lost
rows from passing the loss on.
"""

from math import inf

from shardkv_proto.cluster.plans import RATE_DEFAULT
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.messages import Chunk, Fetch
from shardkv_server.core.storage.sections import END
from shardkv_server.core.storage.store import PAGE_BYTES, Damaged

FETCHES_MAX = 8  # In flight from one node.
REFETCH_S = 1.0
GENTLE_FOR_S = 3_600.0  # A node that was slow within this time is copied to at a plan's usual rate.


def read_chunk(copy: Copy, fetch: Fetch) -> Chunk | None:
    """The primary's side."""
    # A new primary may know less of what is committed, and need this learner before it can commit.
    copy.commit_through(min(fetch.commit, copy.synced_index))
    sums, progress = copy.sums(), copy.progress
    if fetch.cursor >= END and not sums:
        return None
    try:
        page = copy.machine.read_page(fetch.cursor, fetch.bytes_max)
    except Damaged:
        return None
    return page and Chunk(
        fetch.partition,
        fetch.epoch,
        fetch,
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
        self._copy = copy
        self._chunk: Chunk | None = None  # Waiting for the log to reach it.
        self._taken_at, self._taken_bytes = -inf, 0

    @property
    def _is_wanted(self) -> bool:
        return self._copy.progress.state in ("copying", "old")

    def fetch(self, primary: StorageId) -> None:
        if not self._is_wanted or self._chunk:
            return
        copy, runtime, shared = self._copy, self._copy.runtime, self._copy.shared
        now, partition = runtime.clock.now(), copy.record.id
        is_gentle = now - shared.slow_at < GENTLE_FOR_S and copy.is_spare
        usual = RATE_DEFAULT / FETCHES_MAX if is_gentle else inf
        rate, cursor = copy.record.copy_rates.get(runtime.id, usual), copy.progress.cursor
        shared.fetching = {p: at for p, at in shared.fetching.items() if now - at < REFETCH_S}
        if (
            partition in shared.fetching
            or len(shared.fetching) >= FETCHES_MAX
            or copy.store.is_backlogged
            or not copy.is_durable
            or not copy.machine.is_ready
            or (cursor >= END and not copy.sums())
            or rate == 0
            or now - self._taken_at < self._taken_bytes / rate
        ):
            return
        shared.fetching[partition] = now
        size = int(min(PAGE_BYTES, rate / 8 + 1))
        epoch, copy_id, commit = copy.progress.epoch, copy.progress.id, copy.progress.commit
        runtime.send(primary, Fetch(partition, epoch, copy_id, commit, cursor, size))

    def receive(self, chunk: Chunk) -> None:
        if self._fits(chunk):
            self._chunk = chunk

    def _fits(self, chunk: Chunk) -> bool:
        fetch, progress = chunk.fetch, self._copy.progress
        return self._is_wanted and (fetch.copy, fetch.cursor) == (progress.id, progress.cursor)

    def commit_through(self, index: int, synced: int) -> None:
        """Commit, stopping at a chunk's index to take it."""
        copy, chunk = self._copy, self._chunk
        if chunk and chunk.commit >= copy.progress.commit and self._fits(chunk):
            # An earlier copy here may have acknowledged any entry in the primary's log. This one
            # may be taken for it once it is complete, so it must hold them all as well.
            if synced < chunk.last_index:
                copy.commit_through(min(index, chunk.commit))
                return
            copy.commit_through(chunk.commit)
            self._take(chunk)
        if chunk:
            self._chunk = None
            copy.shared.fetching.pop(copy.record.id, None)
        copy.commit_through(index)

    def _take(self, chunk: Chunk) -> None:
        copy, progress = self._copy, self._copy.progress
        self._taken_at, self._taken_bytes = copy.runtime.clock.now(), chunk.size_bytes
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
