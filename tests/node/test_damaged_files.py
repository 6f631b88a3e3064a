"""A data file that is beyond use is set aside, and the node goes on under the same storage id."""

import asyncio
import errno
import mmap
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import lmdb
import pytest

from shardkv_proto.errors import Error
from shardkv_proto.files.lmdbpages import flaw_in
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged, Span
from shardkv_server.core.storage.wal import LogWrite
from shardkv_server.disk import crashes, replacement, retirement
from shardkv_server.disk.datafile import DataFile
from shardkv_server.disk.directory import open_directory
from shardkv_server.disk.environment import open_environment
from shardkv_server.disk.identity import IDENTITY_KEY
from tests.node.test_files import identity, set_identity, storage_id

PAGE = mmap.PAGESIZE
ROWS = [(b"r%05d" % n, b"row %05d " % n * 10) for n in range(3_000)]


@pytest.fixture
async def filled(tmp_path):
    """The storage id of a directory whose data file is mostly free pages."""
    with open_directory(tmp_path, "node1") as directory:
        directory.log.write(LogWrite(1, b"logged", 0))
        for _ in range(3):
            await directory.data.commit(ROWS)
        return directory.id


def file_of(path):
    return path / "data/data.mdb"


def edit(path, change):
    content = bytearray(file_of(path).read_bytes())
    change(content)
    file_of(path).write_bytes(content)


def edit_leaves(path, text, offset, replaced):
    """In every page that holds the text, since only one of them is live."""

    def change(content):
        for page in range(0, len(content), PAGE):
            if text in content[page : page + PAGE]:
                content[page + offset : page + offset + len(replaced)] = replaced

    edit(path, change)


def assert_replaced(path, id, damaged):
    with open_directory(path, "node1") as directory:
        assert directory.id == id
        assert directory.data.get(sections.GENERATION) == (-1).to_bytes(8, signed=True)
        assert directory.data.get(ROWS[0][0]) is None
        assert list(directory.log.batches()) == []
    assert sorted(each.name for each in path.iterdir()) == ["damaged-1", "data", "lock", "log"]
    assert file_of(path / "damaged-1").read_bytes() == damaged
    assert any(b"logged" in each.read_bytes() for each in path.glob("damaged-1/log/*.batches"))


def cut_in_half(path):
    os.truncate(file_of(path), file_of(path).stat().st_size // 2)


def overwrite(offset, replaced):
    def change(content):
        content[offset : offset + len(replaced)] = replaced

    return lambda path: edit(path, change)


def misspell(old, new):
    return lambda path: file_of(path).write_bytes(file_of(path).read_bytes().replace(old, new))


HARMS = {
    "half": (cut_in_half, "cut short"),
    "empty": (lambda path: os.truncate(file_of(path), 0), "cut short"),
    "junk": (overwrite(0, b"not a database" * 1000), "header is damaged"),
    "page size": (overwrite(40, bytes(4)), "header is damaged"),
    "second header": (overwrite(PAGE, bytes(PAGE)), "header is damaged"),
    "first leaf": (lambda path: edit_leaves(path, b'{"format"', 0, bytes(PAGE)), "damaged page"),
    "identity's key": (misspell(IDENTITY_KEY, b"!idemtity"), "identity record is missing"),
    "name": (misspell(b'"node1"', b'"node3"'), "identity record is damaged"),
    "format": (misspell(b'"format":2', b'"format":3'), "identity record is damaged"),
}


@pytest.mark.parametrize("kind", HARMS)
def test_a_file_that_cannot_be_opened_is_set_aside(tmp_path, filled, caplog, kind):
    harm, cause = HARMS[kind]
    harm(tmp_path)
    assert_replaced(tmp_path, filled, file_of(tmp_path).read_bytes())
    assert cause in caplog.text
    assert f"set aside in {tmp_path / 'damaged-1'}" in caplog.text


def test_a_file_that_the_disk_fails_to_read_at_a_start_is_set_aside(tmp_path, filled):
    sound, real = file_of(tmp_path).read_bytes(), Path.open

    def failing(path, *arguments, **options):
        if path == file_of(tmp_path):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Path, "open", failing)
        storage_id(tmp_path)
    assert_replaced(tmp_path, filled, sound)
    (folder,) = replacement.folders_set_aside(tmp_path)
    assert (folder.path, folder.may_put_back) == (str(tmp_path / "damaged-1"), True)
    assert "cannot be read (Input/output error)" in folder.cause
    assert len(sound) < folder.size_bytes < 2 * len(sound)


def test_no_changed_bit_of_an_identity_changes_the_storage_id(tmp_path, filled):
    sound = identity(tmp_path, "log")
    for at in range(len(sound)):
        set_identity(tmp_path, "log", sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert storage_id(tmp_path) == filled


def test_a_sound_file_that_ends_before_its_last_page_is_told_from_one_cut_short(tmp_path):
    choose, held, early = random.Random(0), set(), 0
    file = tmp_path / "data.mdb"
    with lmdb.open(str(tmp_path), map_size=1 << 30, sync=False, lib_version=0) as environment:
        for _ in range(60):
            first = choose.randrange(5_000)
            added = set(range(first, first + choose.randrange(600)))
            removed = held & set(range(choose.randrange(5_000))) if choose.random() < 0.5 else set()
            with environment.begin(write=True) as writing:
                for number in sorted(added):
                    writing.put(b"%0100d" % number, bytes(PAGE // 4))
                for number in sorted(removed | added if removed else ()):
                    writing.delete(b"%0100d" % number)
            held = held - removed - added if removed else held | added
            early += file.stat().st_size < (environment.info()["last_pgno"] + 1) * PAGE
            assert flaw_in(file) == ""
    assert early
    os.truncate(file, 4 * PAGE)
    assert "cut short" in flaw_in(file)


class Crash(BaseException):
    pass


def crashing_at(step, monkeypatch):
    """Stop at one of the steps that change a directory or make it durable."""
    steps = count()

    def call(real, *arguments, **options):
        if next(steps) == step:
            raise Crash
        return real(*arguments, **options)

    for name in ("mkdir", "rename", "replace", "rmdir", "unlink", "fsync", "fdatasync"):
        monkeypatch.setattr(os, name, partial(call, getattr(os, name)))


def test_setting_aside_outlives_a_crash_at_any_step(tmp_path, filled, tmp_path_factory):
    cut_in_half(tmp_path)
    for step in count():
        path = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        with pytest.MonkeyPatch.context() as patched, suppress(Crash):
            crashing_at(step, patched)
            storage_id(path)
            break
        assert_replaced(path, filled, file_of(tmp_path).read_bytes())
    assert step > 20


@pytest.mark.parametrize("kind", ["page size", "first leaf", "name"])
def test_a_file_that_is_put_back_gives_what_can_be_read(tmp_path, filled, kind):
    HARMS[kind][0](tmp_path)
    misspell(b"row 02000", b"bad 02000")(tmp_path)
    damaged = file_of(tmp_path).read_bytes()
    storage_id(tmp_path)
    (tmp_path / "damaged-1").rename(tmp_path / "put-back")
    for step in count() if kind == "name" else ():  # Each try gets a step further.
        with pytest.MonkeyPatch.context() as patched, suppress(Crash):
            crashing_at(step, patched)
            storage_id(tmp_path)
            break
    with open_directory(tmp_path, "node1") as directory:
        assert directory.id == filled
        assert list(directory.log.batches()) == [(1, b"logged")]
        found = directory.data.page(Span(ROWS[1_000][0], b"s", items_max=3_000)).items
    assert found == ROWS[1_000:2_000] + ROWS[2_001:]
    assert [each.name for each in sorted(tmp_path.glob("*-*"))] == ["damaged-1", "damaged-2"]
    assert file_of(tmp_path / "damaged-1").read_bytes() == damaged


@pytest.fixture
def disks(tmp_path, filled, tmp_path_factory, monkeypatch):
    """Where `data/` and `log/` are linked to. No rename leaves either."""
    disks, real = tmp_path_factory.mktemp("disks"), os.rename
    for part in ("data", "log"):
        (tmp_path / part).symlink_to((tmp_path / part).rename(disks / part))

    def disk_of(path):
        folder = Path(path).parent.resolve()
        return [folder.is_relative_to(disk) for disk in disks.iterdir()]

    def rename(source, target):
        if disk_of(source) != disk_of(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    return disks


def test_files_on_other_disks_are_set_aside_put_back_and_erased_there(tmp_path, filled, disks):
    HARMS["name"][0](tmp_path)
    damaged = file_of(tmp_path).read_bytes()
    for step in count():  # Each try gets a step further.
        with pytest.MonkeyPatch.context() as patched, suppress(Crash):
            crashing_at(step, patched)
            storage_id(tmp_path)
            break
    assert_replaced(tmp_path, filled, damaged)
    assert (disks / "data/damaged-1/data.mdb").read_bytes() == damaged
    own, of_data, _ = replacement.folders_set_aside(tmp_path)
    assert own.size_bytes < len(damaged) <= of_data.size_bytes
    assert (own.may_put_back, of_data.may_put_back) == (True, False)

    (tmp_path / "damaged-1").rename(tmp_path / "put-back")
    with open_directory(tmp_path, "node1") as directory:
        assert directory.data.get(ROWS[-1][0]) == ROWS[-1][1]
    assert file_of(tmp_path).resolve() == file_of(disks)

    (disks / "data/lost+found").mkdir()
    retirement.erase(tmp_path, "farewell")
    assert [each.name for each in disks.glob("*/*")] == ["lost+found"]


def test_a_half_without_its_other_stays_on_its_disk(tmp_path, filled, disks):
    for each in (disks / "log").iterdir():
        each.unlink()
    assert storage_id(tmp_path) != filled
    assert file_of(tmp_path).resolve() == file_of(disks)
    assert ROWS[0][1] in (disks / f"data/data.unmatched-{filled}/data.mdb").read_bytes()


def test_no_earlier_file_is_overwritten_and_their_number_is_bounded(tmp_path, filled, monkeypatch):
    monkeypatch.setattr(replacement, "ASIDE_MAX", 2)
    for junk in (b"first", b"second"):
        file_of(tmp_path).write_bytes(junk)
        assert storage_id(tmp_path) == filled
    file_of(tmp_path).write_bytes(b"third")
    with pytest.raises(Error, match="replace the disk"):
        storage_id(tmp_path)
    found = [file_of(tmp_path / each).read_bytes() for each in ("damaged-1", "damaged-2", ".")]
    assert found == [b"first", b"second", b"third"]


async def test_a_damaged_page_fails_its_own_reads_and_writes_and_no_others(tmp_path, filled):
    key, value = ROWS[1_500]
    edit_leaves(tmp_path, value, 0, bytes(PAGE))
    with open_directory(tmp_path, "node1") as directory:
        with pytest.raises(Damaged, match="damaged page"):
            directory.data.get(key)
        assert directory.data.get(ROWS[0][0]) == ROWS[0][1]
        with pytest.raises(Damaged, match="damaged page"):
            directory.data.page(Span(key, b"s"))
        assert directory.data.page(Span(ROWS[2_000][0], b"s")).items == ROWS[2_000:]
        with pytest.raises(Damaged, match="damaged page"):
            await directory.data.commit([(key, b"new")])


async def test_a_page_that_lmdb_blames_on_the_disk_is_found_out(tmp_path, filled, monkeypatch):
    async def fail(changes):  # The real write would be of gigabytes.
        raise lmdb.Error("mdb_txn_commit: Input/output error")

    edit_leaves(tmp_path, ROWS[1_500][1], 10, struct.pack("=H", 6))  # A leaf, and an overflow.
    with closing(DataFile(open_environment(tmp_path / "data"))) as data:
        monkeypatch.setattr(data, "_write", fail)
        with pytest.raises(Damaged, match="structure is damaged"):
            async with asyncio.timeout(60):
                while True:
                    with suppress(lmdb.Error):
                        await data.commit([])
                    await asyncio.sleep(0.02)


CRASHING = """
import os, resource, signal, sys
from pathlib import Path
from shardkv_server.disk.directory import open_directory

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path, how = Path(sys.argv[1]), sys.argv[2]
with open_directory(path, "node1", watch_crashes=True) as directory:
    if how == "lmdb":  # The pages go from under it, as with a bad sector.
        os.truncate(path / "data/data.mdb", 0)
        directory.data.get(b"r01500")
    signal.raise_signal(signal.Signals[how])
"""


def crash(path, how):
    content = file_of(path).read_bytes()
    ended = subprocess.run([sys.executable, "-c", CRASHING, path, how])
    assert ended.returncode == -(signal.SIGBUS if how == "lmdb" else signal.Signals[how])
    if how == "lmdb":
        file_of(path).write_bytes(content)


def test_only_a_second_recent_crash_inside_lmdb_sets_the_file_aside(tmp_path, filled):
    crash(tmp_path, "lmdb")
    long_ago = (tmp_path / crashes.LATEST).stat().st_mtime - 2 * crashes.APART_S_MAX
    os.utime(tmp_path / crashes.LATEST, (long_ago, long_ago))
    for how in ("lmdb", "SIGKILL", "SIGSEGV", "lmdb"):
        crash(tmp_path, how)
        assert not list(tmp_path.glob("damaged-*"))
    damaged = file_of(tmp_path).read_bytes()
    crash(tmp_path, "SIGKILL")
    (tmp_path / crashes.LATEST).unlink()
    assert_replaced(tmp_path, filled, damaged)
    assert "twice inside LMDB (Bus error)" in (tmp_path / "damaged-1/cause.txt").read_text()
