"""The learner: the one way to copy a partition.

The learner follows the log like any backup, and meanwhile fetches the rows a page at a time. A
page is as of one commit index, and is taken at exactly that point of the learner's own log. So
nothing is buffered, and any primary can continue the work.

With the last page, its running sums must be the primary's. That also keeps a primary that has lost
rows from passing the loss on.
"""

from math import inf

from shardkv_proto.plans import RATE_DEFAULT
from shardkv_proto.records import StorageId
from shardkv_server.core.features.local_index.entries import cut
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.messages import Chunk, Fetch
from shardkv_server.core.runtime import InvariantError
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.store import PAGE_BYTES, Damaged, Item, Span

FETCHES_MAX = 8  # In flight from one node.
REFETCH_S = 1.0
GENTLE_FOR_S = 3_600.0  # A node that was slow within this time is copied to at a plan's usual rate.


def read_chunk(copy: Copy, fetch: Fetch) -> Chunk | None:
    """The primary's side. The notes go first, then the results of recent writes, then the rows."""
    # A new primary may know less of what is committed, and need this learner before it can commit.
    copy.commit_through(min(fetch.commit, copy.synced_index))
    sums = copy.sums()
    if (fetch.cursor >= copy.end and not sums) or copy.context.results.has_gaps:
        return None
    results, (notes_start, notes_end) = copy.context.results, copy.notes
    results_start, results_end = keyspace.section(keyspace.RESULTS)
    items: list[Item] = []
    notes: list[Item] = []
    rest = max(fetch.cursor, notes_start)
    try:
        if rest < notes_end:
            notes, rest = copy.page(Span(rest, notes_end, bytes_max=fetch.bytes_max))
        if rest >= results_end:
            page = copy.page(Span(rest, copy.end, bytes_max=fetch.bytes_max))
            (items, rest), _ = cut(page, copy.context.local_indexes.of(copy.prefix))
        elif rest >= notes_end:
            span = Span(max(rest, results_start), results_end)
            items, rest = results.export(span, copy.start, copy.end)
            rest = rest if rest < results_end else copy.start
    except Damaged:
        return None
    watermarks = copy.context.watermarks.of(copy.record.layout)
    return Chunk(
        fetch.partition,
        fetch.epoch,
        fetch,
        rest,
        copy.progress.commit,
        copy.log.last_index,
        copy.progress.version,
        results.floor_ms,
        items,
        sums,
        notes,
        watermarks if fetch.cursor < notes_end else [],
    )


class Transfer:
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
        copy, context = self._copy, self._copy.context
        now, partition = context.clock.now(), copy.record.id
        is_gentle = now - context.slow_at < GENTLE_FOR_S and copy.is_spare
        usual = RATE_DEFAULT / FETCHES_MAX if is_gentle else inf
        rate, cursor = copy.record.copy_rates.get(context.id, usual), copy.progress.cursor
        context.fetching = {p: at for p, at in context.fetching.items() if now - at < REFETCH_S}
        if (
            partition in context.fetching
            or len(context.fetching) >= FETCHES_MAX
            or context.store.is_backlogged
            or not copy.is_durable
            or copy.underived  # So that it is whole only with its local indexes.
            or (cursor >= copy.end and not copy.sums())
            or rate == 0
            or now - self._taken_at < self._taken_bytes / rate
        ):
            return
        context.fetching[partition] = now
        size = int(min(PAGE_BYTES, rate / 8 + 1))
        epoch, copy_id, commit = copy.progress.epoch, copy.progress.id, copy.progress.commit
        context.send(primary, Fetch(partition, epoch, copy_id, commit, cursor, size))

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
            # may be taken for it once it is whole, so it must hold them all as well.
            if synced < chunk.last_index:
                copy.commit_through(min(index, chunk.commit))
                return
            copy.commit_through(chunk.commit)
            self._take(chunk)
        if chunk:
            self._chunk = None
            copy.context.fetching.pop(copy.record.id, None)
        copy.commit_through(index)

    def _take(self, chunk: Chunk) -> None:
        copy, context, progress = self._copy, self._copy.context, self._copy.progress
        self._check_bounds(chunk)
        self._taken_at = context.clock.now()
        self._taken_bytes = sum(len(value) for _, value in chunk.items + chunk.notes)
        context.results.raise_floor(chunk.results_floor_ms)
        if any(version for _, version in chunk.watermarks):
            context.watermarks.adopt(copy.record.layout, chunk.watermarks)
        for key, note in chunk.notes:
            context.store.put(key, note)
        if chunk.fetch.cursor < copy.start:
            for request_id, group in chunk.items:
                context.results.add(request_id, group)
        else:
            for key, stored in chunk.items:
                context.local_indexes.put_row(key, stored)
        progress.version = max(progress.version, chunk.version)
        progress.cursor, copy.changed = chunk.rest, True
        if chunk.rest < copy.end or copy.underived or not (chunk.sums and (sums := copy.sums())):
            return
        if sums == chunk.sums:
            progress.problem = ""
            copy.become("whole")
        else:
            copy.damage("its records differ from the primary's")

    def _check_bounds(self, chunk: Chunk) -> None:
        """A stray key would harm more than this copy."""
        copy = self._copy
        rows = chunk.items if chunk.fetch.cursor >= copy.start else []
        for items, (start, end) in zip((rows, chunk.notes), copy.intervals, strict=True):
            if items and not start <= min(items)[0] <= max(items)[0] < end:
                raise InvariantError("a page of the copy holds another partition's keys")
