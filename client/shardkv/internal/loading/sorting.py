"""An external merge sort: any number of records, in bounded memory and with no random reads."""

import heapq
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, TypeAlias

from msgspec.msgpack import Decoder, encode

from shardkv_proto.errors import Error

RUN_BYTES = 16 << 20  # So much is sorted in memory at a time.
MERGE_BYTES = 64 << 20  # A merge holds a block of each of its runs.
BLOCK_BYTES = 32 << 10
_RECORD_OVERHEAD_BYTES = 300  # What Python spends on holding one.
_LENGTH_BYTES = 4

# Records are in the order of tuples. The last item is the bytes that make up most of their size.
Record: TypeAlias = tuple[Any, ...]

_decode_block = Decoder(list[tuple[Any, ...]]).decode


class _Run(NamedTuple):
    start: int
    end: int
    block_bytes: int  # Of its largest block, in memory.


class Sorter:
    """`add` the records, take the steps of `finish`, and then read them, any number of times."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._runs: list[_Run] = []
        self._records: list[Record] = []
        self._size_bytes = 0

    def add(self, record: Record) -> None:
        self._records.append(record)
        self._size_bytes += _RECORD_OVERHEAD_BYTES + len(record[-1])
        if self._size_bytes >= RUN_BYTES:
            self._records.sort()
            for _ in self._write_run(self._records):
                pass
            self._records, self._size_bytes = [], 0

    def finish(self) -> Iterator[None]:
        """Merge runs, a block in each step, until one last merge can hold all that are left."""
        self._records.sort()
        while sum(run.block_bytes for run in self._runs) > MERGE_BYTES:
            runs, room = [], MERGE_BYTES
            while room > 0:
                runs.append(self._runs.pop(0))
                room -= runs[-1].block_bytes
            yield from self._write_run(heapq.merge(*map(self._read_run, runs)))

    def __iter__(self) -> Iterator[Record]:
        return iter(heapq.merge(*map(self._read_run, self._runs), self._records))

    def _write_run(self, records: Iterable[Record]) -> Iterator[None]:
        start, largest = self._file.tell(), 0
        for block, size_bytes in _blocks(records):
            data, largest = encode(block), max(largest, size_bytes)
            unwritten = len(data).to_bytes(_LENGTH_BYTES) + data
            with _temporary_directory():
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            yield
        self._runs.append(_Run(start, self._file.tell(), largest))

    def _read_run(self, run: _Run) -> Iterator[Record]:
        descriptor, offset = self._file.fileno(), run.start
        while offset < run.end:
            length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, offset))
            yield from _decode_block(os.pread(descriptor, length, offset + _LENGTH_BYTES))
            offset += _LENGTH_BYTES + length


def _blocks(records: Iterable[Record]) -> Iterator[tuple[list[Record], int]]:
    block, size_bytes = [], 0
    for record in records:
        block.append(record)
        size_bytes += _RECORD_OVERHEAD_BYTES + len(record[-1])
        if size_bytes >= BLOCK_BYTES:
            yield block, size_bytes
            block, size_bytes = [], 0
    if block:
        yield block, size_bytes


@contextmanager
def _temporary_directory() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror
        raise Error(f"cannot keep the checked rows in the temporary directory: {reason}") from None


@contextmanager
def open_sorter() -> Iterator[Sorter]:
    with _temporary_directory():
        # With a buffer, a forked child would write its copy of that to the file as it exits.
        file = TemporaryFile(buffering=0)  # noqa: SIM115 - it is closed below.
    with file:
        yield Sorter(file)
