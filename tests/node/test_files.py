"""The data directory."""

import asyncio
import errno
import json
import shutil
import threading
from pathlib import Path

import lmdb
import pytest

from shardkv_proto.errors import Error, UnknownFormat
from shardkv_server.core.storage.wal import LogWrite
from shardkv_server.disk.directory import open_directory
from shardkv_server.disk.identity import IDENTITY_FILE, IDENTITY_KEY
from shardkv_server.disk.worker import Worker


def storage_id(path, name="node1"):
    with open_directory(path, name) as directory:
        return directory.id


def test_a_directory_keeps_its_storage_id(tmp_path):
    assert storage_id(tmp_path / "a") == storage_id(tmp_path / "a") != storage_id(tmp_path / "b")


@pytest.mark.parametrize(("lost", "kept"), [("data", "log"), ("log", "data")])
def test_losing_either_file_makes_a_new_id_and_deletes_nothing(tmp_path, lost, kept):
    old = storage_id(tmp_path)
    shutil.rmtree(tmp_path / lost)
    assert storage_id(tmp_path) != old
    assert any((tmp_path / f"{kept}.unmatched-{old}").iterdir())


def identity(path, part):
    if part == "log":
        return (path / part / IDENTITY_FILE).read_bytes()
    with lmdb.open(str(path / part)) as environment, environment.begin() as reading:
        return reading.get(IDENTITY_KEY)


def set_identity(path, part, stored):
    if part == "log":
        (path / part / IDENTITY_FILE).write_bytes(stored)
    else:
        with lmdb.open(str(path / part)) as environment, environment.begin(write=True) as writing:
            writing.put(IDENTITY_KEY, stored)


@pytest.mark.parametrize("old", [["data", "log"], ["log"], ["data"]])
def test_format_1_is_marked_as_format_2_even_if_a_crash_left_that_half_done(tmp_path, old):
    id = storage_id(tmp_path)
    for part in old:
        set_identity(tmp_path, part, json.dumps({"format": 1, "id": id, "name": "node1"}).encode())
    assert storage_id(tmp_path) == id
    assert [json.loads(identity(tmp_path, part))["format"] for part in ("data", "log")] == [2, 2]


@pytest.mark.parametrize("part", ["data", "log"])
def test_an_unknown_format_is_refused_by_name(tmp_path, part):
    storage_id(tmp_path)
    set_identity(tmp_path, part, json.dumps({"format": 99}).encode())
    with pytest.raises(UnknownFormat, match=f"the {part} file .* has format version 99"):
        storage_id(tmp_path)


def test_a_directory_is_locked_while_in_use(tmp_path):
    with open_directory(tmp_path, "node1"), pytest.raises(Error, match="in use by process"):
        storage_id(tmp_path)


def test_another_nodes_directory_is_refused(tmp_path):
    storage_id(tmp_path)
    with pytest.raises(Error, match="data of node 'node1', not of 'node2'"):
        storage_id(tmp_path, "node2")


def contents(path):
    files = (each for each in path.rglob("*") if each.is_file() and each.name != "lock")
    return {each: each.read_bytes() for each in files}


def foreign_file(path):
    shutil.rmtree(path / "data")
    with lmdb.open(str(path / "data"), lock=False) as file, file.begin(write=True) as writing:
        writing.put(b"another", b"program's")


def no_identity_is_left(path):
    (path / "data/data.mdb").write_bytes(b"not a database" * 1000)
    set_identity(path, "log", b"junk")


def newer_log_beside_an_unreadable_file(path):
    (path / "data/data.mdb").write_bytes(b"not a database" * 1000)
    set_identity(path, "log", identity(path, "log").replace(b":2,", b":3,")[:-19] + b'"other"}')


@pytest.mark.parametrize(
    ("harm", "refusal"),
    [
        (foreign_file, "not a shardkv node's"),
        (no_identity_is_left, "nothing in .* says whose data it is"),
        (newer_log_beside_an_unreadable_file, "format version 3"),
    ],
)
def test_a_refusal_touches_nothing(tmp_path, harm, refusal):
    storage_id(tmp_path)
    harm(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(Error, match=refusal):
        storage_id(tmp_path)
    assert contents(tmp_path) == before


def test_a_forbidden_file_is_not_taken_for_a_damaged_one(tmp_path, monkeypatch):
    storage_id(tmp_path)
    before, real = contents(tmp_path), Path.open

    def forbidding(path, *arguments, **options):  # Since modes do not bind root.
        if path.name == "data.mdb":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patched, pytest.raises(Error, match="Permission denied"):
        patched.setattr(Path, "open", forbidding)
        storage_id(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stage", ["folder", "file", "header"])
def test_a_directory_whose_making_was_cut_short_is_made_again(tmp_path, stage):
    (tmp_path / "data").mkdir()
    if stage == "file":
        (tmp_path / "data/data.mdb").touch()
    elif stage == "header":
        lmdb.open(str(tmp_path / "data")).close()
    assert storage_id(tmp_path) == storage_id(tmp_path)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"{junk")])
def test_a_log_of_unknown_origin_is_given_up_and_the_data_file_kept(tmp_path, harm):
    with open_directory(tmp_path, "node1") as directory:
        directory.log.write(LogWrite(1, b"first", 0))
    harm(tmp_path / "log" / IDENTITY_FILE)
    for _ in range(2):
        with open_directory(tmp_path, "node1") as again:
            assert again.id == directory.id
            assert list(again.log.batches())[-1] == (2, None)
    assert not list(tmp_path.glob("damaged-*"))


async def test_the_logs_thread_outlives_an_error_and_ends_its_write_before_closing():
    worker, may_end, ended = Worker("log"), threading.Event(), []
    failed = asyncio.get_running_loop().create_future()
    try:
        worker.run(lambda: 1 / 0, failed.set_result)
        assert isinstance(await failed, ZeroDivisionError)
        worker.run(lambda: ended.append(may_end.wait()), lambda error: None)
        threading.Timer(0.01, may_end.set).start()
    finally:
        worker.close()
    assert ended == [True]
