"""The learner: the one way to copy a partition, and to compare a copy with the primary's.

The learner follows the log like any backup, and meanwhile fetches the rows a page at a time. A
page is as of one commit index, and is taken at exactly that point of the learner's own log. So
nothing is buffered, any primary can continue the work, and digests agree under live writes.

A new copy makes two passes, for the rows and then for their digests. `verify` asks for the second.
"""

from math import inf

from xxhash import xxh3_128

from shardkv_proto.errors import Unavailable
from shardkv_proto.inquiries import CheckReport
from shardkv_proto.records import StorageId
from shardkv_server.core.context import ticks
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.messages import Chunk, Fetch
from shardkv_server.core.storage import keyspace
from shardkv_server.core.storage.store import PAGE_BYTES, Damaged, Item, Span

FETCHES_MAX = 8  # In flight from one node.
REFETCH_S = 1.0
CHECK_PATIENCE_TICKS = ticks(10.0)
_DIGEST_COST = 0.25  # Of a copied byte, against the throttle.


def _digest(items: list[Item]) -> bytes:
    digest = xxh3_128()
    for key, stored in items:
        digest.update(b"%d %d %b" % (len(key), len(stored), key))
        digest.update(stored)
    return digest.digest()


def read_chunk(copy: Copy, fetch: Fetch) -> Chunk | None:
    """The primary's side. The notes go first, then the results of recent writes, then the rows."""
    # A new primary may know less of what is committed, and need this learner before it can commit.
    copy.commit_through(min(fetch.commit, copy.synced_index))
    results, (notes_start, notes_end) = copy.context.results, copy.notes
    results_start, results_end = keyspace.section(keyspace.RESULTS)
    items: list[Item] = []
    notes: list[Item] = []
    rest = max(fetch.cursor, notes_start)
    try:
        if rest < notes_end:
            notes, rest = copy.page(Span(rest, notes_end, bytes_max=fetch.bytes_max))
        if rest >= results_end:
            items, rest = copy.page(Span(rest, copy.end, bytes_max=fetch.bytes_max))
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
        [] if fetch.digest_only else items,
        _digest(items) if fetch.digest_only else b"",
        notes,
        watermarks if fetch.cursor < notes_end else [],
    )


class Transfer:
    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._chunk: Chunk | None = None  # Waiting for the log to reach it.
        self._checked = (0, copy.start, 0)  # Of which copy, up to which key, and how many rows.
        self._askers: list[object] = []
        self._idle_ticks = 0
        self._taken_at, self._taken_bytes = -inf, 0.0

    def check(self, token: object) -> None:
        """Compare with the primary, then answer with a `CheckReport` or `Unavailable`."""
        self._askers.append(token)
        self._copy.wake()

    @property
    def _is_wanted(self) -> bool:
        return self._copy.progress.state == "copying" or (
            bool(self._askers) and self._copy.is_whole
        )

    def _position(self) -> tuple[bytes, bool]:
        """The next key to fetch, and whether only its digest is wanted."""
        copy, progress = self._copy, self._copy.progress
        if progress.state == "copying" and progress.cursor < copy.end:
            return progress.cursor, False
        if self._checked[0] != progress.id:
            self._checked = (progress.id, copy.start, 0)
        return self._checked[1], True

    def fetch(self, primary: StorageId) -> None:
        if not self._is_wanted or self._chunk:
            return
        copy, context = self._copy, self._copy.context
        now, partition = context.clock.now(), copy.record.id
        rate = copy.record.copy_rates.get(context.id, inf)
        context.fetching = {p: at for p, at in context.fetching.items() if now - at < REFETCH_S}
        if (
            partition in context.fetching
            or len(context.fetching) >= FETCHES_MAX
            or context.store.is_backlogged
            or not copy.is_durable
            or copy.underived  # So that it is whole only with its local indexes.
            or rate == 0
            or now - self._taken_at < self._taken_bytes / rate
        ):
            return
        context.fetching[partition] = now
        cursor, digest_only = self._position()
        size = int(min(PAGE_BYTES, rate / 8 + 1))
        epoch, copy_id, commit = copy.progress.epoch, copy.progress.id, copy.progress.commit
        context.send(primary, Fetch(partition, epoch, copy_id, commit, cursor, size, digest_only))

    def receive(self, chunk: Chunk) -> None:
        if self._fits(chunk):
            self._chunk = chunk

    def _fits(self, chunk: Chunk) -> bool:
        fetch = chunk.fetch
        return (
            self._is_wanted
            and fetch.copy == self._copy.progress.id
            and (fetch.cursor, fetch.digest_only) == self._position()
        )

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
        self._idle_ticks = 0
        self._taken_at = self._copy.context.clock.now()
        if chunk.fetch.digest_only:
            self._compare(chunk)
            return
        copy, context, progress = self._copy, self._copy.context, self._copy.progress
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
            copy.count(chunk.items, chunk.rest)
        progress.version = max(progress.version, chunk.version)
        progress.cursor, copy.changed = chunk.rest, True

    def _compare(self, chunk: Chunk) -> None:
        copy = self._copy
        copy_id, cursor, rows = self._checked
        items: list[Item] = []
        try:
            while cursor < chunk.rest:
                page, cursor = copy.page(Span(cursor, chunk.rest))
                items += page
        except Damaged as error:
            self._finish(CheckReport(rows, str(error)))
            return
        self._taken_bytes = sum(len(stored) for _, stored in items) * _DIGEST_COST
        self._checked = (copy_id, cursor, rows + len(items))
        if _digest(items) != chunk.digest:
            problem = "its rows differ from the primary's"
            if not copy.is_whole:  # Between two whole copies, there is no telling which is wrong.
                copy.damage(problem)
            self._finish(CheckReport(rows, problem))
        elif cursor >= copy.end:
            if not copy.is_whole:
                copy.progress.problem = ""
                copy.become("whole")
            self._finish(CheckReport(rows + len(items)))

    def tick(self) -> bool:
        """Returns whether there is a pass to make."""
        if self._askers:
            self._idle_ticks += 1
            if self._idle_ticks > CHECK_PATIENCE_TICKS or not self._copy.is_whole:
                self.stop("the copy cannot be compared with the primary's now")
        return self._is_wanted

    def stop(self, reason: str) -> None:
        self._finish(Unavailable(reason))

    def _finish(self, answer: CheckReport | Unavailable) -> None:
        for token in self._askers:
            self._copy.context.answer(token, answer)
        self._askers, self._checked, self._idle_ticks = [], (0, self._copy.start, 0), 0
