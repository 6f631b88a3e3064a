"""A data file of format 1, whose tombstones lie among its outbox records."""

import pytest
from msgspec.msgpack import encode

from shardkv_proto.encoding.rows import stored_row
from shardkv_server.core.partition.effects import decode_effect, records_of
from shardkv_server.core.storage.sections import DELETIONS, OUTBOX, ROWS, TALLIES, TOMBSTONES
from shardkv_server.disk import upgrade as module
from shardkv_server.disk.environment import checked, open_environment, with_checksum
from shardkv_server.disk.upgrade import upgrade

TOMBSTONE = stored_row(7, b"")
OWED = encode([[9, b"entry", b"position", 7, True]])
KEPT = {
    OUTBOX.of(1) + b"a": OWED,
    OUTBOX.of(3) + b"a": OWED,
    ROWS.of(1) + b"a": stored_row(7, b"x"),
}


def tombstones(section, numbers=range(10)):
    return {section.of(2) + bytes([n]): TOMBSTONE for n in numbers}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PAGE_ITEMS", 3)
    with open_environment(tmp_path) as opened:
        write(opened, KEPT | tombstones(OUTBOX))
        yield opened


def write(file, records):
    with file.begin(write=True) as writing:
        for key, value in records.items():
            writing.put(key, with_checksum(key, value))


def contents(file):
    with file.begin() as reading:
        return {bytes(k): checked(bytes(k), bytes(record)) for k, record in reading.cursor()}


def test_tombstones_move_and_nothing_else_does(file):
    upgrade(file)
    assert contents(file) == KEPT | tombstones(TOMBSTONES)


@pytest.mark.parametrize("moves", range(10))
def test_an_upgrade_that_is_cut_short_carries_on(file, moves, monkeypatch):
    left = iter(range(moves))

    def fail_at_last(key, value):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return with_checksum(key, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "with_checksum", fail_at_last)
        upgrade(file)
    assert list(contents(file).values()).count(TOMBSTONE) == 10
    upgrade(file)
    assert contents(file) == KEPT | tombstones(TOMBSTONES)


def test_no_tombstone_escapes_a_range_deletion(file):
    deletion = {DELETIONS.prefix + OUTBOX.of(2) + b"\2": OUTBOX.of(2) + b"\x08"}
    write(file, deletion)
    upgrade(file)
    assert contents(file) == KEPT | deletion | tombstones(TOMBSTONES, [0, 1, 8, 9])


def test_a_file_with_running_sums_is_left_alone(file):
    write(file, {TALLIES + b"a": b"sums"})
    before = contents(file)
    upgrade(file)
    assert contents(file) == before


def test_a_log_entry_of_format_1_writes_to_both_sections():
    effect = decode_effect(encode([[], b"", b"", [(b"a", OWED), (b"b", TOMBSTONE), (b"c", None)]]))
    assert records_of(effect) == {
        OUTBOX.prefix: [(b"a", OWED), (b"c", None)],
        TOMBSTONES.prefix: [(b"b", TOMBSTONE), (b"c", None)],
    }
