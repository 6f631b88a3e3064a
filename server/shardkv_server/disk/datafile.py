"""The data file: read on the event loop, and written by one thread, a checkpoint at a time."""

import asyncio
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import islice, takewhile
from pathlib import Path
from time import perf_counter

import lmdb

from shardkv_proto.files.lmdbfile import reopen
from shardkv_server.core.storage.store import (
    ITEM_OVERHEAD_BYTES,
    Damaged,
    Item,
    Mutation,
    Page,
    Span,
    fill_page,
)
from shardkv_server.core.storage.tallies import checksum_of
from shardkv_server.disk.environment import (
    CHECKSUM_BYTES,
    CORRUPTION,
    Unreadable,
    checked,
    open_environment,
    used_bytes,
    with_checksum,
)
from shardkv_server.disk.examination import Examination
from shardkv_server.disk.readahead import Readahead

CHECKED_BYTES_MAX = 8 << 20
SLICE_S = 0.002
_WALK_ITEMS_MIN = 200
_RUN_CHANGES = 32  # Between looks at the clock.


class DataFile:
    def __init__(self, environment: lmdb.Environment) -> None:
        self._environment = environment
        # Only checkpoints change the file, so one read transaction serves until the next.
        self._reader = environment.begin()
        self._checked: dict[bytes, bytes] = {}  # What it has read lately, since hot rows return.
        self._checked_bytes = 0
        self._writer = ThreadPoolExecutor(1, "checkpoint")  # A write transaction has one thread.
        folder = Path(environment.path())
        self.path, self.page_bytes = folder / "data.mdb", environment.stat()["psize"]
        self._examination = Examination(folder)
        self._readahead = Readahead(self.path, self.page_bytes)

    def get(self, key: bytes) -> bytes | None:
        if value := self._checked.get(key):
            return value
        try:
            record = self._reader.get(key)
        except CORRUPTION as error:
            raise self._unreadable(key, error) from error
        if record is None:
            return None
        value = checked(key, record)
        if value is None:
            raise Damaged(key)
        self._checked_bytes += ITEM_OVERHEAD_BYTES + len(key) + len(value)
        if self._checked_bytes > CHECKED_BYTES_MAX:
            self._checked, self._checked_bytes = {}, 0
        else:
            self._checked[key] = value
        return value

    def measure(self, key: bytes) -> tuple[int, int] | None:
        if value := self._checked.get(key):  # As a row usually is, by the time it is replaced.
            return len(value), checksum_of(key + value)
        try:
            record = self._reader.get(key)
        except CORRUPTION as error:
            raise self._unreadable(key, error) from error
        if record is None:
            return None
        return len(record) - CHECKSUM_BYTES, int.from_bytes(record[:CHECKSUM_BYTES])

    def page(self, span: Span) -> Page:
        try:
            page = fill_page(span, self._items(span))
            if span.thorough:
                self._check_tree(span.start, len(page.items))
        except CORRUPTION as error:
            raise self._unreadable(span.start, error) from error
        if span.start < page.rest < span.end and _is_a_walk(span):
            self._readahead.follow(span, page.rest)
        return page

    def keys(self, span: Span) -> list[bytes]:
        start, end = span.start, span.end
        try:
            if not (cursor := self._seek(span)) or not start <= cursor.key() < end:
                return []
            keys = cursor.iterprev(values=False) if span.reverse else cursor.iternext(values=False)
            inside = takewhile(start.__le__ if span.reverse else end.__gt__, keys)
            found = list(islice(inside, span.items_max))
        except CORRUPTION as error:
            raise self._unreadable(start, error) from error
        if len(found) == span.items_max and _is_a_walk(span):
            self._readahead.follow(span, found[-1])
        return found

    def _check_tree(self, start: bytes, count: int) -> None:
        """A scan goes from leaf to leaf, and so misses damage that leads a search astray.

        The first keys past the page are tested too, since a wrong one may have ended it.
        """
        cursor = self._reader.cursor()
        if not cursor.set_range(start):
            return
        keys = list(islice(cursor.iternext(values=False), count + 2))
        if keys[0] < start or keys != sorted(keys) or not all(map(cursor.set_key, keys)):
            raise lmdb.CorruptedError("its keys are out of order")

    def _seek(self, span: Span) -> "lmdb.Cursor[bytes] | None":
        cursor = self._reader.cursor()
        if span.reverse:
            found = cursor.prev() if cursor.set_range(span.end) else cursor.last()
        else:
            found = cursor.set_range(span.start)
        return cursor if found else None  # Iterating would begin again from the far end.

    def _items(self, span: Span) -> Iterator[Item]:
        start, end = span.start, span.end
        if not (cursor := self._seek(span)):
            return
        for key, record in cursor.iterprev() if span.reverse else cursor.iternext():
            if not start <= key < end:
                return
            value = checked(key, record) if span.checked else record
            if value is None:
                raise Damaged(key)
            yield key, value

    def _unreadable(self, key: bytes, error: Exception) -> Unreadable:
        with suppress(lmdb.PanicError):
            self._renew_reader()  # Or LMDB would refuse it the sound pages too.
        return Unreadable.reported(error, key)

    def _renew_reader(self) -> None:
        spent, self._reader = self._reader, self._environment.begin()
        spent.abort()
        self._checked, self._checked_bytes = {}, 0

    async def commit(self, changes: list[Mutation]) -> None:
        """Write and sync the changes in one transaction. Unless it is `Damaged`, try it again."""
        while True:
            try:
                await self._write(changes)
                break
            except CORRUPTION as error:
                raise Unreadable.reported(error) from error
            except (lmdb.PanicError, lmdb.MapFullError) as error:
                # Until now the old reader has served, and no read comes between these lines.
                grow = isinstance(error, lmdb.MapFullError)
                self._environment = reopen(self._environment, grow=grow)
                self._renew_reader()
            except lmdb.Error:
                self._examination.on_failure()
                raise
        self._examination.end()
        self._renew_reader()

    async def _write(self, changes: list[Mutation]) -> None:
        # py-lmdb gives up the GIL for every row, and beside a busy event loop would wait long to
        # get it back. So the loop stands still while the thread writes a slice, and runs between
        # slices and during the commit.
        loop = asyncio.get_running_loop()
        transaction = self._writer.submit(self._environment.begin, write=True).result()
        remaining = iter(changes)
        try:
            while await _result(self._writer.submit(self._write_slice, transaction, remaining)):
                await asyncio.sleep(0)
            await loop.run_in_executor(self._writer, _commit, transaction)
        finally:
            self._writer.submit(transaction.abort).result()  # Does nothing after a commit.

    def _write_slice(self, transaction: lmdb.Transaction, changes: Iterator[Mutation]) -> bool:
        """Returns whether more are left."""
        deadline = perf_counter() + SLICE_S
        while run := list(islice(changes, _RUN_CHANGES)):
            self._write_run(transaction, run)
            if perf_counter() > deadline:
                return True
        return False

    def _write_run(self, transaction: lmdb.Transaction, run: list[Mutation]) -> None:
        records = [(key, with_checksum(key, value)) for key, value in run if value is not None]
        transaction.cursor().putmulti(records)
        for key, value in run if len(records) < len(run) else ():
            if value is None:
                transaction.delete(key)

    def reopen(self) -> lmdb.Environment:
        """Go on with the file that has taken this one's name. Returns the old one, to be closed."""
        self.path.with_name("lock.mdb").unlink(missing_ok=True)  # It is the old one's.
        with ExitStack() as undo:
            environment = undo.enter_context(open_environment(self.path.parent))
            readahead = Readahead(self.path, self.page_bytes)
            undo.pop_all()
        self._readahead.close()
        old, self._environment, self._readahead = self._environment, environment, readahead
        self._renew_reader()
        return old

    @property
    def file_bytes(self) -> int:
        return self.path.stat().st_size

    def disk(self) -> tuple[int, int]:
        """The size of the disk that it is on, which need not be the log's, and its free bytes."""
        usage = shutil.disk_usage(self.path.parent)
        return usage.total, usage.free

    def sizes(self) -> tuple[int, int]:
        """The bytes of the file that are in use, and those that are free for reuse."""
        environment = self._environment
        size = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        return (used := used_bytes(environment)), max(size - used, 0)

    def close(self) -> None:
        self._examination.end()
        self._writer.shutdown()
        self._readahead.close()
        self._environment.close()


async def _result(writing: Future[bool]) -> bool:
    """A slice that overruns is waiting for cold pages, and the loop does not wait with it."""
    wait([writing], 2 * SLICE_S)
    return writing.result() if writing.done() else await asyncio.wrap_future(writing)


def _is_a_walk(span: Span) -> bool:
    """Whoever asks for only a few records may well want no more."""
    return span.items_max >= _WALK_ITEMS_MIN


def _commit(transaction: lmdb.Transaction) -> None:
    transaction.commit()  # From this module, by which `crashes` knows a crash inside LMDB.
