"""The log's files: what a restart finds after each kind of crash and damage."""

import errno
import os
from contextlib import closing

import pytest

from shardkv_server.core.storage.store import Store
from shardkv_server.core.storage.wal import LogRecord, LogWrite, WriteAheadLog
from shardkv_server.disk import logfile
from shardkv_server.disk.directory import open_directory
from shardkv_server.disk.logfile import LogFile

MARK_BYTES = 24
BATCH_BYTES = 12 + 7  # A header, and what `data` gives.


def data(sequence):
    return b"batch%02d" % sequence


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Three batches to a file, which ends with the last."""
    monkeypatch.setattr(logfile, "AHEAD_BYTES", 0)
    monkeypatch.setattr(logfile, "FILE_BYTES", MARK_BYTES + 3 * BATCH_BYTES)
    LogFile.create(tmp_path)
    return tmp_path


def restart(folder, write=0, keep_from=0):
    """What is found, as numbers, with those of damage negative. Then some batches are added."""
    with closing(LogFile(folder)) as log:
        found = list(log.batches())
        assert all(batch in (None, data(sequence)) for sequence, batch in found)
        first = found[-1][0] + 1 if found else 1
        for sequence in range(first, first + write):
            log.write(LogWrite(sequence, data(sequence), keep_from))
    return [sequence if batch else -sequence for sequence, batch in found]


def files(folder):
    return sorted(folder.glob("*.batches"))


def test_batches_outlive_restarts_until_they_are_trimmed(folder):
    assert restart(folder, write=8) == []
    assert restart(folder, write=1, keep_from=5) == [*range(1, 9)]
    assert [int(path.stem) for path in files(folder)] == [4, 7, 9]
    assert restart(folder, write=1) == [*range(5, 10)]
    assert restart(folder) == [*range(5, 11)]


def power_cut(folder, monkeypatch, batches):
    """Write, and then put each file back as its last sync left it."""
    real, synced = logfile.sync, {}

    def sync(descriptor):
        real(descriptor)
        (path,) = (each for each in folder.iterdir() if each.stat() == os.fstat(descriptor))
        synced[path] = path.read_bytes()

    with monkeypatch.context() as patched:
        patched.setattr(logfile, "sync", sync)
        restart(folder, write=batches)
    for path, content in synced.items():
        path.write_bytes(content)


@pytest.mark.parametrize("before", [3, 4], ids=["first of a file", "later in a file"])
@pytest.mark.parametrize("kept_bytes", range(BATCH_BYTES))
@pytest.mark.parametrize("filler", [b"", b"\0", b"\xff"])
def test_a_batch_torn_by_a_power_cut_is_no_damage(folder, monkeypatch, before, kept_bytes, filler):
    def cut_short(descriptor):
        raise OSError("the power has gone")

    with closing(LogFile(folder)) as log, monkeypatch.context() as patched:
        for sequence in range(1, before + 1):
            log.write(LogWrite(sequence, data(sequence), 0))
        patched.setattr(logfile, "sync", cut_short)
        with pytest.raises(OSError, match="power"):
            log.write(LogWrite(before + 1, data(before + 1), 0))
    last, lost = files(folder)[-1], BATCH_BYTES - kept_bytes
    last.write_bytes(last.read_bytes()[:-lost] + filler * lost)
    assert restart(folder, write=2) == [*range(1, before + 1)]
    assert restart(folder) == [*range(1, before + 3)]


@pytest.mark.parametrize("batches", range(1, 8))
def test_a_power_cut_loses_nothing_that_was_synced(folder, monkeypatch, batches):
    power_cut(folder, monkeypatch, batches)
    assert restart(folder) == [*range(1, batches + 1)]


def test_small_batches_go_over_zeros_that_are_neither_batches_nor_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "AHEAD_BYTES", 3 * BATCH_BYTES)
    LogFile.create(tmp_path)
    with closing(LogFile(tmp_path)) as log:
        sizes = []
        for sequence in range(1, 7):
            log.write(LogWrite(sequence, data(sequence), 0))
            sizes.append((files(tmp_path)[0].stat().st_size - MARK_BYTES) / BATCH_BYTES)
    assert sizes == [4, 4, 4, 4, 8, 8]
    assert restart(tmp_path, write=2) == [*range(1, 7)]
    assert restart(tmp_path) == [*range(1, 9)]
    flip(files(tmp_path)[-1], MARK_BYTES + BATCH_BYTES)
    assert restart(tmp_path)[-1] == -8


def flip(path, at):
    content = path.read_bytes()
    path.write_bytes(content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :])


@pytest.mark.parametrize("harm", ["flip", "zero to the end", "zero all", "delete"])
def test_after_a_power_cut_only_the_last_batch_can_pass_for_torn(folder, monkeypatch, harm):
    power_cut(folder, monkeypatch, 6)
    last = files(folder)[-1]
    content, fifth = last.read_bytes(), MARK_BYTES + BATCH_BYTES
    match harm:
        case "flip":
            flip(last, fifth)
        case "zero to the end":
            last.write_bytes(content[:fifth].ljust(len(content), b"\0"))
        case "zero all":
            last.write_bytes(bytes(len(content)))
        case "delete":
            last.unlink()
    assert min(restart(folder)) < 0


def test_a_last_batch_that_a_restart_has_found_can_no_longer_pass_for_torn(folder, monkeypatch):
    power_cut(folder, monkeypatch, 6)
    restart(folder)
    flip(files(folder)[-1], MARK_BYTES + 2 * BATCH_BYTES)
    assert restart(folder)[-1] == -6


def test_every_changed_byte_of_a_batch_or_of_the_mark_file_is_damage(folder):
    restart(folder, write=8)
    for path in [*files(folder), folder / "mark"]:
        for at in range(MARK_BYTES if path.suffix else 0, path.stat().st_size):
            flip(path, at)
            assert min(restart(folder)) < 0, (path.name, at)
            flip(path, at)
    assert restart(folder) == [*range(1, 9)]


def overwrite(path):
    path.write_bytes(b"junk" * 1024)


@pytest.mark.parametrize(
    "harm",
    [os.unlink, overwrite, lambda path: os.truncate(path, path.stat().st_size - BATCH_BYTES)],
)
@pytest.mark.parametrize("which", range(4))
def test_a_lost_or_spoilt_file_is_damage_until_it_is_trimmed_away(folder, harm, which):
    restart(folder, write=8)
    harm([*files(folder), folder / "mark"][which])
    assert min(restart(folder, write=1)) < 0
    found = restart(folder)
    assert min(found) < 0 < found[-1]
    restart(folder, write=1, keep_from=found[-1])
    assert restart(folder) == [found[-1], found[-1] + 1]


@pytest.mark.parametrize("call", ["pwritev", "fdatasync", "fsync", "unlink"])
def test_a_write_that_fails_at_any_step_can_be_repeated(folder, monkeypatch, call):
    real, calls = getattr(os, call), []

    def now_and_then_fails(*arguments, **options):
        calls.append(real(*arguments, **options))
        if len(calls) % 4 == 2:
            raise OSError("no luck")
        return calls[-1]

    with closing(LogFile(folder)) as log, monkeypatch.context() as patched:
        patched.setattr(os, call, now_and_then_fails)
        sequence = 1
        while sequence <= 20:
            try:
                log.write(LogWrite(sequence, data(sequence), sequence - 5))
                sequence += 1
            except OSError:
                continue
    assert len(calls) > 2
    assert restart(folder) == [*range(15, 21)]


@pytest.mark.parametrize("before", [3, 4], ids=["first of a file", "later in a file"])
def test_a_file_whose_sync_has_failed_is_never_trusted_with_the_batch(folder, monkeypatch, before):
    real, failed = logfile.sync, []

    def fails_once(descriptor):
        if not failed:
            failed.append(os.dup(descriptor))
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    with closing(LogFile(folder)) as log:
        for sequence in range(1, before + 1):
            log.write(LogWrite(sequence, data(sequence), 0))
        monkeypatch.setattr(logfile, "sync", fails_once)
        batch = LogWrite(before + 1, data(before + 1), 0)
        with pytest.raises(OSError, match="Input/output"):
            log.write(batch)
        log.write(batch)
    # The disk never got that write to that file, whatever later syncs said.
    os.ftruncate(failed[0], os.fstat(failed[0]).st_size - BATCH_BYTES)
    os.close(failed[0])
    assert restart(folder) == [*range(1, before + 2)]


@pytest.mark.parametrize("which", range(4))
def test_a_file_that_cannot_be_read_is_damage_until_it_is_trimmed_away(folder, monkeypatch, which):
    restart(folder, write=8)
    bad, real = [*files(folder), folder / "mark"][which].stat().st_ino, os.pread

    def pread(descriptor, *arguments):
        if os.fstat(descriptor).st_ino == bad:
            raise OSError(errno.EIO, "Input/output error")
        return real(descriptor, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(os, "pread", pread)
        found = restart(folder, write=1)
    assert min(found) < 0
    newest = abs(found[-1]) + 1
    assert newest > 8
    restart(folder, write=1, keep_from=newest)
    assert restart(folder) == [newest, newest + 1]


async def test_damage_is_shed_at_the_next_checkpoint_even_if_nothing_more_is_logged(tmp_path):
    with open_directory(tmp_path, "node1") as directory:
        (tmp_path / "log/mark").write_bytes(b"junk")
        wal = WriteAheadLog(store := Store(directory.data))
        assert wal.recover(directory.log.batches()) is None
        wal.append(LogRecord(1, 1, 1, []))
        for _ in range(2):
            assert wal.has_work
            directory.log.write(wal.begin_sync({}))
            wal.finish_sync({})
            await directory.data.commit(store.begin_checkpoint())
            store.finish_checkpoint()
        assert not wal.has_work
    with open_directory(tmp_path, "node1") as directory:
        found = WriteAheadLog(Store(directory.data)).recover(directory.log.batches())
    assert found == [LogRecord(1, 1, 1, [])]
