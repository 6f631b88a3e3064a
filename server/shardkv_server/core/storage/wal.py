"""The write-ahead log, which all partitions share so that one sync serves them all.

Records queue while a batch is being synced, and go together in the next. Batches form segments.
A segment begins by repeating every uncommitted entry, so once the data file has caught up with
its beginning, all earlier segments can go and no partition holds the others up. A few stay anyway,
for replicas that have fallen behind.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.msgpack import Decoder, encode
from msgspec.structs import replace

from shardkv_server.core.storage import sections
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.store import Store

SEGMENT_BYTES = 8 << 20
SEGMENTS_MAX = 5


class LogRecord(Struct, frozen=True, array_like=True, gc=False):
    """A promise to refuse older epochs, and entries that replace all from their index on."""

    partition: int
    copy: int
    epoch: int
    entries: list[Entry]


class _Batch(Struct, array_like=True):
    records: list[LogRecord]
    size_bytes: int  # Of the new entries, in memory.
    commits: dict[int, int] | None  # On the first of a segment: each partition's commit index.
    checkpoints: int = 0  # That the data file had had by then.


_decode_batch = Decoder(_Batch).decode


class LogWrite(NamedTuple):
    """One batch for the log file."""

    sequence: int
    data: bytes
    keep_from: int  # Batches before this one are deleted.


class Logged(Protocol):
    def uncommitted(self) -> tuple[int, LogRecord]:
        """The commit index, and a record of the entries after it."""

    def forget_through(self, index: int) -> None: ...

    def on_synced(self, record: LogRecord) -> None: ...


@dataclass(slots=True)
class _Segment:
    sequence: int
    commits: dict[int, int]
    size_bytes: int = 0
    stands_alone: bool = False  # With the data file and later segments, it needs none before it.


class WriteAheadLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._segments: deque[_Segment] = deque()
        self._sequence = self.synced_sequence = 0
        self.outlived_data = False  # The data file has been put back in time, and the log has not.
        self._checkpoints = int.from_bytes(store.get(sections.CHECKPOINTS) or b"")
        self._queued: list[LogRecord] = []
        self._syncing: list[LogRecord] = []
        # A restart forgets recent commits, so entries that earlier segments left out count again.
        self._needs_segment = True
        self._holds_damage = False  # On disk, where each restart would find it again.

    def recover(self, batches: Iterable[tuple[int, bytes | None]]) -> list[LogRecord] | None:
        """The records on disk. None if a batch is damaged, and then all of them are given up."""
        records, is_sound = [], True
        for self._sequence, data in batches:
            if data is None:
                is_sound = False
            else:
                batch = _decode_batch(data)
                self._account(batch)
                records += batch.records
                if batch.checkpoints > self._checkpoints:
                    self._checkpoints, self.outlived_data = batch.checkpoints, True
        self.synced_sequence = self._sequence
        if not is_sound:
            self._segments.clear()
            self._holds_damage = True
        return records if is_sound else None

    def count_checkpoint(self) -> None:
        """Just before one begins."""
        count = self._checkpoints + 1
        self._store.put(sections.CHECKPOINTS, count.to_bytes(8))
        self._store.after_checkpoint(lambda: setattr(self, "_checkpoints", count))

    def append(self, record: LogRecord) -> None:
        self._queued.append(record)

    @property
    def is_synced(self) -> bool:
        return not (self._queued or self._syncing)

    @property
    def has_work(self) -> bool:
        can_shed_damage = self._holds_damage and self._segments and self._segments[0].stands_alone
        # Holding acks back while the data file is behind is what slows the writers down.
        return bool(self._queued or can_shed_damage) and not self._store.is_backlogged

    def begin_sync(self, copies: Mapping[int, Logged]) -> LogWrite:
        """The next batch, to be written and synced before `finish_sync`."""
        self._syncing, self._queued = self._queued, []
        self._sequence += 1
        size = sum([entry.size_bytes for record in self._syncing for entry in record.entries])
        batch = _Batch(self._syncing, size + 100 * len(self._syncing), None, self._checkpoints)
        if self._needs_segment or self._segments[-1].size_bytes >= SEGMENT_BYTES:
            tails = {partition: copy.uncommitted() for partition, copy in copies.items()}
            batch.commits = {partition: commit for partition, (commit, _) in tails.items()}
            batch.records = [_beside_tails(record, batch.commits) for record in batch.records]
            batch.records += [tail for _, tail in tails.values() if tail.entries]
            self._needs_segment = False
            self._store.after_checkpoint(partial(self._on_caught_up, self._sequence))
        self._account(batch)
        self._trim(copies)
        oldest = self._segments[0]
        self._holds_damage &= not oldest.stands_alone
        return LogWrite(
            self._sequence, encode(batch), oldest.sequence if oldest.stands_alone else 0
        )

    def finish_sync(self, copies: Mapping[int, Logged]) -> None:
        for record in self._syncing:
            if copy := copies.get(record.partition):
                copy.on_synced(record)
        self._syncing, self.synced_sequence = [], self._sequence

    def _on_caught_up(self, sequence: int) -> None:
        for segment in self._segments:
            segment.stands_alone |= segment.sequence <= sequence

    def _account(self, batch: _Batch) -> None:
        if batch.commits is not None:
            self._segments.append(_Segment(self._sequence, batch.commits))
        if self._segments:
            self._segments[-1].size_bytes += batch.size_bytes

    def _trim(self, copies: Mapping[int, Logged]) -> None:
        segments = self._segments
        while (
            len(segments) > 1
            and segments[1].stands_alone
            and sum([segment.size_bytes for segment in segments]) > SEGMENTS_MAX * SEGMENT_BYTES
        ):
            segments.popleft()
            for partition, index in segments[0].commits.items():
                if copy := copies.get(partition):
                    copy.forget_through(index)


def _beside_tails(record: LogRecord, commits: dict[int, int]) -> LogRecord:
    """Less its entries, if the uncommitted tail that follows in the batch stands for them."""
    commit = commits.get(record.partition)
    is_repeated = commit is not None and record.entries and record.entries[0].index > commit
    return replace(record, entries=[]) if is_repeated else record
