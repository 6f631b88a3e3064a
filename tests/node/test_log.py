"""The log's files: what a restart finds after each kind of crash and damage."""

import os
from contextlib import closing

import pytest

from shardkv_server.core.storage.journal import LogWrite
from shardkv_server.disk import logfile
from shardkv_server.disk.logfile import LogFile

BATCH_BYTES = 12 + 7  # A header, and what `data` gives.


def data(sequence):
    return b"batch%02d" % sequence


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Three batches to a file."""
    monkeypatch.setattr(logfile, "FILE_BYTES", 3 * BATCH_BYTES)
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


@pytest.mark.parametrize("before", [3, 4], ids=["first of a file", "later in a file"])
@pytest.mark.parametrize("kept_bytes", range(BATCH_BYTES))
@pytest.mark.parametrize("filler", [b"", b"\0", b"\xff"])
def test_a_batch_torn_by_a_power_cut_is_no_damage(folder, before, kept_bytes, filler):
    with closing(LogFile(folder)) as log:
        for sequence in range(1, before + 2):
            mark = (folder / "mark").read_bytes()
            log.write(LogWrite(sequence, data(sequence), 0))
    (folder / "mark").write_bytes(mark)
    last, lost = files(folder)[-1], BATCH_BYTES - kept_bytes
    last.write_bytes(last.read_bytes()[:-lost] + filler * lost)
    assert restart(folder, write=2) == [*range(1, before + 1)]
    assert restart(folder) == [*range(1, before + 3)]


def test_a_mark_that_is_behind_loses_nothing(folder):
    restart(folder, write=2)
    mark = (folder / "mark").read_bytes()
    restart(folder, write=5)
    (folder / "mark").write_bytes(mark)
    assert restart(folder) == [*range(1, 8)]


def test_every_changed_byte_is_damage(folder):
    restart(folder, write=8)
    for path in [*files(folder), folder / "mark"]:
        sound = path.read_bytes()
        for at in range(len(sound)):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ 0x40]) + sound[at + 1 :])
            assert min(restart(folder)) < 0, (path.name, at)
        path.write_bytes(sound)
    assert restart(folder) == [*range(1, 9)]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, BATCH_BYTES)])
@pytest.mark.parametrize("which", range(4))
def test_a_lost_or_shortened_file_is_damage_until_it_is_trimmed_away(folder, harm, which):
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
