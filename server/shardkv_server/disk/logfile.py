"""The log on disk: numbered batches in a row of plain files, each appended and then synced once.

A power cut may tear the last batch, which nobody had been promised. To tell that from damage, each
file begins with a mark that names the newest batch known to be synced. It is written after that
sync and reaches the disk with the next at the latest, so it may be one behind but is never ahead.
The mark has a file of its own too, renewed as files come and go, so that a lost one is missed.
"""

import errno
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_digest

from shardkv_proto.files.datadir import sync, sync_directory
from shardkv_server.core.storage.wal import LogWrite
from shardkv_server.disk.environment import CHECKSUM_BYTES, checked, is_bad_read, with_checksum

FILE_BYTES = 8 << 20  # The batch that crosses this is a file's last.
MARK_FILE = "mark"
# A sync is quicker if the file need not grow. So a small batch that must grow it adds these zeros.
AHEAD_BYTES = 128 << 10

_MARK = struct.Struct(">QQ")  # The oldest batch that counts, and the newest that was synced.
_MARK_BYTES = CHECKSUM_BYTES + _MARK.size
_HEADER = struct.Struct(">I8s")  # A batch's length, and its checksum, seeded with its number.


class LogFile:
    """Read all of `batches` before the first `write`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._firsts = sorted(int(path.stem) for path in folder.glob(f"{'[0-9]' * 20}.batches"))
        self._keep_from = 1
        self._mark_file = os.open(folder / MARK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        self._file: int | None = None  # Each start begins a new one, so none is ever cut back.
        self._size_bytes = 0  # Of its mark and batches.
        self._zeros_to = 0

    @classmethod
    def create(cls, folder: Path) -> None:
        with closing(cls(folder)) as log:
            log._renew_mark_file(keep_from=1, synced=0)

    @staticmethod
    def give_up(folder: Path) -> None:
        """Have the log count as damaged, until all that it now holds has been trimmed."""
        with (folder / MARK_FILE).open("wb") as mark:
            sync(mark.fileno())

    def batches(self) -> Iterator[tuple[int, bytes | None]]:
        """Each batch with its number. None stands for a damaged or missing run, by its last."""
        mark = self._read_mark_file()
        self._keep_from, synced = mark or (1, 0)
        last = self._keep_from - 1
        for first, end in pairwise([*self._firsts, sys.maxsize]):
            if first - 1 > last:
                yield (last := first - 1), None
            try:
                with self._path(first).open("rb") as file:
                    sync(file.fileno())  # The node may have died between a write and its sync.
                    _forget_cached(file.fileno())
                    synced = max(synced, (_read_mark(file.fileno()) or (0, 0))[1])
                    for sequence, data in _read_batches(file, range(first, end)):
                        if sequence > last:
                            yield (last := sequence), data
            except OSError as error:
                if not is_bad_read(error):
                    raise
                # Past any number that the file can hold, in case it can be read again one day.
                if (lost := min(end - 1, first + FILE_BYTES)) > last:
                    yield (last := lost), None
        if synced > last or not mark:
            yield max(synced, last + 1), None
        elif synced < last:  # It is about to be relied on, and so can no longer pass for torn.
            self._renew_mark_file(self._keep_from, last)

    def write(self, write: LogWrite) -> None:
        """Blocks until the batch is on disk. After an error, it can be written again."""
        sequence, data, keep_from = write
        if keep_from > self._keep_from:
            self._trim(keep_from, sequence - 1)
        if self._file is None or self._size_bytes >= FILE_BYTES:
            self._file = self._begin_file(sequence)
        header = _HEADER.pack(len(data), xxh3_64_digest(data, sequence))
        end, zeros = self._size_bytes + len(header) + len(data), b""
        if end > self._zeros_to and len(data) < AHEAD_BYTES // 4:
            zeros, self._zeros_to = bytes(AHEAD_BYTES), end + AHEAD_BYTES
        try:
            _write_at(self._file, self._size_bytes, header, data, zeros)
            sync(self._file)
        except OSError:
            self._end_file()  # A later sync of this file could succeed without having written it.
            raise
        _write_mark(self._file, self._keep_from, sequence)
        if sequence == self._firsts[-1]:
            self._renew_mark_file(self._keep_from, sequence)
        self._size_bytes = end

    def close(self) -> None:
        self._end_file()
        os.close(self._mark_file)

    def _path(self, first: int) -> Path:
        return self._folder / f"{first:020}.batches"

    def _read_mark_file(self) -> tuple[int, int] | None:
        try:
            return _read_mark(self._mark_file)
        except OSError as error:
            if not is_bad_read(error):
                raise
            os.ftruncate(self._mark_file, 0)  # Or the next write would need the bad sector too.
            return None

    def _trim(self, keep_from: int, synced: int) -> None:
        self._renew_mark_file(keep_from, synced)  # First, or what goes would seem to be lost.
        while len(self._firsts) > 1 and self._firsts[1] <= keep_from:
            self._path(self._firsts[0]).unlink(missing_ok=True)
            del self._firsts[0]
        self._keep_from = keep_from

    def _begin_file(self, first: int) -> int:
        self._end_file()
        path = self._path(first)
        path.unlink(missing_ok=True)  # It may hold one torn batch, or its name was never synced.
        path.touch(0o600)
        sync_directory(self._folder)
        if first not in self._firsts:
            self._firsts.append(first)
        self._size_bytes = self._zeros_to = _MARK_BYTES
        return os.open(path, os.O_WRONLY)

    def _end_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _renew_mark_file(self, keep_from: int, synced: int) -> None:
        _write_mark(self._mark_file, keep_from, synced)
        sync(self._mark_file)


def _read_batches(file: BinaryIO, sequences: range) -> Iterator[tuple[int, bytes]]:
    """Up to the first that is not whole."""
    left_bytes = file.seek(0, os.SEEK_END) - file.seek(_MARK_BYTES)
    for sequence in sequences:
        if left_bytes < _HEADER.size:
            return
        length, checksum = _HEADER.unpack(file.read(_HEADER.size))
        left_bytes -= _HEADER.size + length
        if left_bytes < 0 or xxh3_64_digest(data := file.read(length), sequence) != checksum:
            return
        yield sequence, data


def _read_mark(descriptor: int) -> tuple[int, int] | None:
    mark = checked(b"", os.pread(descriptor, _MARK_BYTES, 0))
    return _MARK.unpack(mark) if mark else None


def _write_mark(descriptor: int, keep_from: int, synced: int) -> None:
    _write_at(descriptor, 0, with_checksum(b"", _MARK.pack(keep_from, synced)))


def _forget_cached(descriptor: int) -> None:
    """After a failed sync, Linux keeps pages that never reached the disk, and calls them clean."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _write_at(descriptor: int, offset: int, *pieces: bytes) -> None:
    if os.pwritev(descriptor, pieces, offset) < sum(map(len, pieces)):
        raise OSError(errno.EIO, "a write was cut short")
