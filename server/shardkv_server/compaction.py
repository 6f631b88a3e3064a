"""Giving disk back, by copying the data file's records into a new file that takes its place.

LMDB's own compacting copy needs one long read transaction, during which no page is reused, so heavy
writes would fill the disk. Here the copy goes in steps, in order of key, between checkpoints. Each
checkpoint is also written to the draft, as far as that has got:

    data file   a b c d e      checkpoint: b', e'      a b' c d e'      step      a b' c d e'
    draft       a b c |                                a b' c |                   a b' c d e' |

So nothing piles up, in memory or on disk. After the last step the two hold the same checkpoint, and
one rename decides between them: whichever a crash leaves is current.

The running sums are copied like any record, and the draft must add up to them. So damage that
hides a record ends the compaction, and is left for scrubbing to mend.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from time import perf_counter
from typing import BinaryIO, NoReturn

import lmdb
from msgspec.structs import replace

from shardkv_proto.errors import ConditionFailed, Error
from shardkv_proto.files.datadir import sync_directory
from shardkv_proto.reports.queries import Compaction
from shardkv_server.core.node import Node
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.prefetch import Purpose
from shardkv_server.core.storage.store import ITEM_OVERHEAD_BYTES, Damaged, Item, Mutation, Span
from shardkv_server.core.storage.tallies import Tally
from shardkv_server.disk import draft, identity
from shardkv_server.disk.directory import Directory
from shardkv_server.disk.draft import Draft
from shardkv_server.disk.examination import is_disk_full
from shardkv_server.disk.prefetch import PagePrefetcher

PAGE_ITEMS, PAGE_BYTES = 500, 256 << 10  # Read in one turn of the loop.
STEP_BYTES, STEP_S = 4 << 20, 0.05
# The copy outruns the writes ahead of it by this factor, or it might never end. To catch up, it may
# keep a checkpoint waiting for so long.
OUTRUN_FACTOR, CATCH_UP_S = 1.5, 0.5
REST_FACTOR = 2  # Times as long as its sync took. A node whose disk is kept busy counts as slow.
SPARE_SHARE, SPARE_BYTES_MAX = 0.1, 128 << 20  # Of the disk, left for the log and checkpoints.
RETRY_S = 1.0
KEPT_MAX = 16  # Compactions that have ended, for whoever has yet to ask.

log = logging.getLogger(__name__)


class Compactor:
    def __init__(
        self,
        directory: Directory,
        node: Node,
        prefetcher: PagePrefetcher,
        step: Callable[..., None],
    ) -> None:
        self.running: Compaction | None = None
        # Of the draft, and later of the old file. They are given up before anything else has to be.
        self.borrowed_bytes = 0
        self._directory, self._data = directory, directory.data
        self._node, self._prefetcher, self._step = node, prefetcher, step
        self._ended: dict[str, Compaction] = {}
        self._is_wanted = asyncio.Event()
        self._turn = asyncio.Lock()  # For a checkpoint, or for a step of the copy.
        self._draft: Draft | None = None
        self._setback: Exception | None = None  # That a checkpoint has met.
        self._left_bytes = 0  # To copy, as of the last step.
        self._reserved_bytes = 0

    def start(self, reserved_bytes: int = 0) -> Compaction:
        """Or join the one that is running. It leaves so much free for other nodes on its disk,
        which cannot know that the copy's room will come back, and would delete history.
        """
        if not self.running:
            self._reserved_bytes = reserved_bytes
            if not self._node.deletions.pending:
                self._check_start()
            self.running = Compaction(secrets.token_hex(8))
            self._is_wanted.set()
        return self.running

    def find(self, id: str) -> Compaction:
        if found := self.running if self.running and self.running.id == id else self._ended.get(id):
            return found
        raise Error(
            f"{self._directory.name} restarted during its compaction, which loses nothing: "
            "compact it again"
        )

    async def commit(self, changes: list[Mutation]) -> None:
        """Write a checkpoint. Only the data file can fail it."""
        async with self._turn:
            try:
                await self._data.commit(changes)
            except (lmdb.Error, OSError) as error:
                self._setback = error  # The file may or may not have it.
                raise
            if self._draft and not self._setback:
                try:
                    await self._draft.follow(changes)
                except Exception as error:  # noqa: BLE001 - It ends the compaction instead.
                    self._setback = error

    async def run(self) -> NoReturn:
        while True:
            await self._is_wanted.wait()
            self._is_wanted.clear()
            self._node.space.is_compacting = True
            try:
                await self._compact()
            finally:
                async with self._turn:
                    await self._close_draft()
                await asyncio.to_thread(draft.delete, self._directory.path)
                self.borrowed_bytes, self._node.space.is_compacting = 0, False
            assert self.running
            ended, self.running = replace(self.running, ended=True), None
            self._ended = dict([*self._ended.items(), (ended.id, ended)][-KEPT_MAX:])

    def _note(self, **fields: object) -> None:
        assert self.running
        self.running = replace(self.running, **fields)

    # Copying.

    async def _compact(self) -> None:
        async with AsyncExitStack() as turn:
            try:
                new = await self._copy_all()
                await turn.enter_async_context(self._turn)
                old = await self._rename(new)
            except Exception as error:  # noqa: BLE001 - The data file serves on as it was.
                self._give_up(error)
                return
            if not old:
                return
            # Before the next checkpoint, which needs the memory that LMDB has kept for this one.
            await asyncio.to_thread((await self._reopen()).close)
        await asyncio.to_thread(draft.release, old)

    async def _copy_all(self) -> Draft:
        await self._await_deletions()
        self._check_start()
        log.info("compacting the data file")
        own = identity.Identity.of(self._directory.id, self._directory.name)
        self._draft = new = await asyncio.to_thread(Draft, self._directory.path, own)
        self._setback = None
        self._left_bytes = self._check_progress(new)
        while new.end < sections.END:
            await self._take_step(new)
        return new

    async def _await_deletions(self) -> None:
        """As of a table that was just dropped. Its rows would be copied, only to be deleted."""
        deletions = self._node.deletions
        ends = set(deletions.pending.values())
        while not ends.isdisjoint(deletions.pending.values()):
            await asyncio.sleep(STEP_S)
        stored = asyncio.Event()
        self._step(self._node.store.after_checkpoint, stored.set)
        await stored.wait()

    async def _take_step(self, new: Draft) -> None:
        async with self._turn:
            deadline, left_bytes = perf_counter() + CATCH_UP_S, self._check_progress(new)
            owed_bytes = OUTRUN_FACTOR * (left_bytes - self._left_bytes)
            copied_bytes = await self._copy(new)
            while (
                copied_bytes < owed_bytes and new.end < sections.END and perf_counter() < deadline
            ):
                self._check_progress(new)
                copied_bytes += await self._copy(new)
            self._left_bytes = left_bytes - copied_bytes
        began = perf_counter()
        await asyncio.to_thread(new.sync)
        if copied_bytes >= owed_bytes:
            await asyncio.sleep(REST_FACTOR * (perf_counter() - began))

    async def _copy(self, new: Draft) -> int:
        items: list[Item] = []
        cursor, size_bytes, deadline = new.end, 0, perf_counter() + STEP_S
        while cursor < sections.END and size_bytes < STEP_BYTES and perf_counter() < deadline:
            span = Span(cursor, sections.END, False, PAGE_ITEMS, PAGE_BYTES, thorough=True)
            await self._fetch(span)
            page, cursor = self._data.page(span)
            items += page
            size_bytes += sum([len(value) + ITEM_OVERHEAD_BYTES for _, value in page])
        await new.append(items, cursor)
        return size_bytes

    async def _fetch(self, span: Span) -> None:
        fetched, prefetcher = asyncio.Event(), self._prefetcher
        if prefetcher.is_needed and prefetcher.start([span], fetched.set, Purpose.BACKGROUND):
            await fetched.wait()
        else:
            await asyncio.sleep(0)

    def _check_start(self) -> None:
        if self._total() is None:
            raise ConditionFailed(
                f"{self._directory.name} has data that is damaged, or not yet scrubbed: compact it "
                "once `shardkv verify` finds nothing wrong"
            )
        (used, _), (free, spare) = self._data.sizes(), self._room()
        if used + spare > free:
            others = ", so that other nodes on that disk keep their history"
            raise ConditionFailed(
                f"{self._directory.name} has no room for a copy of its data: it needs "
                f"{(used + spare) / 1e6:,.1f} MB free on its disk"
                f"{others if self._reserved_bytes else ''}, and has {free / 1e6:,.1f} MB. "
                "Free some space there, or move data away with `shardkv rebalance plan`"
            )

    def _check_progress(self, new: Draft) -> int:
        """Raises if it cannot go on. Returns how much is left to copy."""
        if self._setback:
            raise self._setback
        self.borrowed_bytes = new.file_bytes
        free, spare = self._room()
        if free < spare:
            raise Error("its disk is nearly full")
        if (total := self._total()) is None:
            raise Damaged(b"", "some records are lost or unreadable")
        done_bytes, all_bytes = _weight(new.tally), max(_weight(total), 1)
        self._note(progress=round(min(done_bytes / all_bytes, 1), 4))
        return all_bytes - done_bytes

    def _total(self) -> Tally | None:
        """None if the file is not known to be sound. It may hold the last trace of some rows."""
        if any(copy.progress.state == "damaged" for copy in self._node.manager.copies.values()):
            return None
        return self._node.store.tallies.total(sections.FIRST, sections.END)

    def _room(self) -> tuple[int, int]:
        """The bytes that are free on the disk, and those that must stay so."""
        total, free = self._data.disk()
        return free, min(int(total * SPARE_SHARE), SPARE_BYTES_MAX) + self._reserved_bytes

    def _give_up(self, error: Exception) -> None:
        why = str(error)
        if isinstance(error, Damaged):
            why = f"it has met damage ({error}), which `shardkv verify` finds and names"
        with suppress(OSError):
            if isinstance(error, lmdb.Error | OSError) and is_disk_full(self._data.path):
                why = "its disk is full"
        problem = f"{self._directory.name} gave up compacting, and keeps its data file: {why}"
        is_expected = isinstance(error, Error | Damaged | lmdb.Error | OSError)
        log.warning("%s", problem, exc_info=None if is_expected else error)
        is_refused = isinstance(error, ConditionFailed)
        self._note(problem=why if is_refused else problem, refused=is_refused)

    # Changing over. No checkpoint comes between these.

    async def _rename(self, new: Draft) -> BinaryIO | None:
        """Returns the old file, unless there was nothing to gain."""
        self._check_progress(new)
        new.check()
        before, after = self._data.file_bytes, min(new.file_bytes, self._data.file_bytes)
        old = None
        if after < before:
            await asyncio.to_thread(new.sync)
            await self._close_draft()
            identity.read_from_data(new.path.parent)  # As the next start would.
            old = await asyncio.to_thread(draft.rename, new.path, self._data.path)
            self.borrowed_bytes = before
        history_bytes = sum(h.state.history.size_bytes for h in self._node.partitions.values())
        self._note(
            progress=1.0, before_bytes=before, after_bytes=after, history_bytes=history_bytes
        )
        log.info("the data file is compacted, from %s bytes to %s", f"{before:,}", f"{after:,}")
        return old

    async def _reopen(self) -> lmdb.Environment:
        """There is no way back, so it is tried until it works. The old file serves reads."""
        while True:
            try:
                await asyncio.to_thread(sync_directory, self._data.path.parent)
                self._prefetcher.reopen()
                return self._data.reopen()
            except (lmdb.Error, OSError) as error:
                log.error("cannot change over to the compacted file yet: %s", error)
                await asyncio.sleep(RETRY_S)

    async def _close_draft(self) -> None:
        new, self._draft = self._draft, None
        if new:
            await asyncio.to_thread(new.close)


def _weight(tally: Tally) -> int:
    return tally.size_bytes + ITEM_OVERHEAD_BYTES * tally.count
