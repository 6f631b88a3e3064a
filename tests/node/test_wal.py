from shardkv_server.core.storage import wal
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.store import Store
from shardkv_server.core.storage.wal import LogRecord, WriteAheadLog
from tests.simulation.disks import MemoryDisk, MemoryLog


class Run:
    """One start of a node with one copy, whose data file has none of its commits."""

    def __init__(self, log):
        self.store, self.log, self.commit = Store(MemoryDisk()), log, 0
        self.wal = WriteAheadLog(self.store)
        records = self.wal.recover(log.batches())
        self.entries = {entry.index: entry for record in records for entry in record.entries}

    def uncommitted(self):
        tail = [entry for index, entry in sorted(self.entries.items()) if index > self.commit]
        return self.commit, LogRecord(1, 1, 1, tail)

    def forget_through(self, index):
        pass

    def on_synced(self, record):
        pass

    def sync(self, *entries):
        self.entries |= {entry.index: entry for entry in entries}
        self.wal.append(LogRecord(1, 1, 1, list(entries)))
        self.log.write(self.wal.begin_sync({1: self}))
        self.wal.finish_sync({1: self})

    def checkpoint(self):
        self.store.begin_checkpoint()
        self.store.finish_checkpoint()


def test_entries_whose_commit_a_crash_forgot_are_not_trimmed_after_it(monkeypatch):
    monkeypatch.setattr(wal, "SEGMENT_BYTES", 1_000)
    monkeypatch.setattr(wal, "SEGMENTS_MAX", 1)
    first = Run(log := MemoryLog())
    for index in range(1, 4):
        first.sync(Entry(index, 1, 0, bytes(1_000 if index < 3 else 1)))
        first.commit = index

    second = Run(log)
    for _ in range(2):
        second.checkpoint()
        second.sync()
    assert 1 not in log.stored
    assert sorted(Run(log).entries) == [1, 2, 3]
