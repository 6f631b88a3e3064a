"""The new data file that a compaction fills, in a folder beside the one that is in use.

It counts for nothing until it is renamed over that one, so every start deletes the folder.
"""

import os
import shutil
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import lmdb

from shardkv_proto.files.datadir import sync
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged, Item, Mutation, Store
from shardkv_server.core.storage.tallies import Tally
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.environment import CHECKSUM_BYTES, open_environment, with_checksum
from shardkv_server.disk.identity import Identity, write_to_data

FOLDER = "data/compacting"  # Within `data/`, which may be a disk of its own.
# LMDB keeps the memory of its largest transaction, and the node has paid for that once already.
COMMIT_ITEMS_MAX = 1_000
RELEASE_BYTES = 64 << 20


class Draft(DataFile):
    """It holds what the data file does, of the keys below `end`."""

    def __init__(self, path: Path, identity: Identity) -> None:
        write_to_data(path / FOLDER, identity)
        super().__init__(open_environment(path / FOLDER, sync=False))
        self._file = self.path.open("rb")  # From the start, so that `sync` hears of every error.
        self.end = sections.TALLIES
        self.tally = self._written = Tally()

    async def append(self, items: list[Item], end: bytes) -> None:
        await self.commit([*items])
        self.end = end

    async def follow(self, checkpoint: list[Mutation]) -> None:
        changes = [change for change in checkpoint if change[0] < self.end]
        for start in range(0, len(changes), COMMIT_ITEMS_MAX):
            await self.commit(changes[start : start + COMMIT_ITEMS_MAX])

    async def _write(self, changes: list[Mutation]) -> None:
        self._written = Tally()
        await super()._write(changes)
        self.tally += self._written

    def _write_run(self, transaction: lmdb.Transaction, run: list[Mutation]) -> None:
        cursor = transaction.cursor()
        records = [(key, with_checksum(key, value)) for key, value in run if value is not None]
        if run[0][0] >= self.end:
            cursor.putmulti(records, append=True)  # Which fills each page.
        else:
            replaced = (cursor.replace(*record) for record in records)
            deleted = (cursor.pop(key) for key, value in run if value is None)
            self._written -= _tally_of([bytes(old) for old in chain(replaced, deleted) if old])
        self._written += _tally_of([record for _, record in records])

    def check(self) -> None:
        """Raises `Damaged` unless its records add up to the running sums that are among them."""
        store = Store(self)
        own = Tally.of([*store.items(*sections.under(sections.TALLIES))])
        if store.tallies.total(sections.FIRST, sections.END) != self.tally - own:
            raise Damaged(b"", "its records do not add up to their running sums")

    def sync(self) -> None:
        sync(self._file.fileno())

    def close(self) -> None:
        super().close()
        self._file.close()


def _tally_of(records: list[bytes]) -> Tally:
    size_bytes = sum(map(len, records)) - CHECKSUM_BYTES * len(records)
    checksum = sum([int.from_bytes(record[:CHECKSUM_BYTES]) for record in records])
    return Tally(len(records), size_bytes, checksum)


def delete(path: Path) -> None:
    shutil.rmtree(path / FOLDER, ignore_errors=True)


def rename(draft: Path, data_file: Path) -> BinaryIO:
    """Returns the file that it has replaced, to `release`."""
    with ExitStack() as undo:
        old = undo.enter_context(data_file.open("r+b", buffering=0))
        draft.replace(data_file)
        undo.pop_all()
    return old


def release(file: BinaryIO) -> None:
    """Free a replaced file by degrees. All at once, it would hold up the log's syncs."""
    with file, suppress(OSError):  # Closing it frees it too.
        stat = os.fstat(file.fileno())
        if not stat.st_nlink:  # Another name for it may be somebody's backup.
            for size_bytes in reversed(range(0, stat.st_size, RELEASE_BYTES)):
                file.truncate(size_bytes)
                sync(file.fileno())
