"""The log on disk: numbered batches in a row of plain files, each appended and then synced once.

A power cut may tear the last batch, which nobody had been promised. A mark tells that from damage:
it names the oldest batch that counts and the newest that was synced. It is written after the sync,
and reaches the disk when the kernel sees fit, so it may be behind but is never ahead.
"""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from xxhash import xxh3_64_digest

from shardkv_proto.datadir import sync_directory
from shardkv_server.core.storage.journal import LogWrite
from shardkv_server.disk.environment import checked, with_checksum

FILE_BYTES = 4 << 20  # The batch that crosses this is a file's last.

_MARK_FILE = "mark"
_MARK = struct.Struct(">QQ")
_HEADER = struct.Struct(">I8s")  # A batch's length, and its checksum, seeded with its number.


class LogFile:
    """Read all of `batches` before the first `write`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._firsts = sorted(int(path.stem) for path in folder.glob(f"{'[0-9]' * 20}.batches"))
        self._keep_from = 1
        self._mark = os.open(folder / _MARK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        self._file: int | None = None  # Each start begins a new one, so none is ever cut back.
        self._size_bytes = 0

    @classmethod
    def create(cls, folder: Path) -> None:
        log = cls(folder)
        try:
            log._write_mark(0)
            sync(log._mark)
        finally:
            log.close()

    def batches(self) -> Iterator[tuple[int, bytes | None]]:
        """Each batch with its number. None stands for a damaged or missing run, by its last."""
        mark = checked(b"", os.pread(self._mark, 1024, 0))
        self._keep_from, synced = _MARK.unpack(mark) if mark else (1, 0)
        last = self._keep_from - 1
        for first, end in pairwise([*self._firsts, sys.maxsize]):
            if first - 1 > last:
                yield (last := first - 1), None
            for sequence, data in self._read(first, end):
                if sequence > last:
                    yield (last := sequence), data
        if synced > last or not mark:
            yield max(synced, last + 1), None

    def write(self, write: LogWrite) -> None:
        """Blocks until the batch is on disk. After an error, it can be written again."""
        self._keep_from = max(self._keep_from, write.keep_from)
        if self._has_a_spent_file():
            self._trim(write)
        if self._file is None or self._size_bytes >= FILE_BYTES:
            self._file = self._begin_file(write.sequence)
        header = _HEADER.pack(len(write.data), xxh3_64_digest(write.data, write.sequence))
        _write_at(self._file, self._size_bytes, header, write.data)
        sync(self._file)
        self._write_mark(write.sequence)
        self._size_bytes += len(header) + len(write.data)

    def close(self) -> None:
        self._end_file()
        os.close(self._mark)

    def _path(self, first: int) -> Path:
        return self._folder / f"{first:020}.batches"

    def _read(self, first: int, end: int) -> Iterator[tuple[int, bytes]]:
        with self._path(first).open("rb") as file:
            sync(file.fileno())  # The node may have died between writing a batch and syncing it.
            left_bytes = os.fstat(file.fileno()).st_size
            for sequence in range(first, end):
                if left_bytes < _HEADER.size:
                    return
                length, checksum = _HEADER.unpack(file.read(_HEADER.size))
                left_bytes -= _HEADER.size + length
                if (
                    left_bytes < 0
                    or xxh3_64_digest(data := file.read(length), sequence) != checksum
                ):
                    return
                yield sequence, data

    def _has_a_spent_file(self) -> bool:
        return len(self._firsts) > 1 and self._firsts[1] <= self._keep_from

    def _trim(self, write: LogWrite) -> None:
        self._write_mark(write.sequence - 1)
        sync(self._mark)  # Or the files that go now would seem to have been lost.
        while self._has_a_spent_file():
            self._path(self._firsts[0]).unlink(missing_ok=True)
            del self._firsts[0]

    def _begin_file(self, first: int) -> int:
        self._end_file()
        path = self._path(first)
        path.touch(0o600)
        sync_directory(self._folder)
        if first not in self._firsts:
            self._firsts.append(first)
        self._size_bytes = 0
        return os.open(path, os.O_WRONLY | os.O_TRUNC)  # It may hold one torn batch.

    def _end_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _write_mark(self, synced: int) -> None:
        _write_at(self._mark, 0, with_checksum(b"", _MARK.pack(self._keep_from, synced)))


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # There, only this empties the drive's own cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def _write_at(descriptor: int, offset: int, *pieces: bytes) -> None:
    if os.pwritev(descriptor, pieces, offset) < sum(map(len, pieces)):
        raise OSError(errno.EIO, "a write was cut short")
