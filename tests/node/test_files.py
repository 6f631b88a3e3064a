"""The data directory."""

import json
import shutil
import threading

import lmdb
import pytest

from shardkv_proto.errors import Error, UnknownFormat
from shardkv_server.core.storage.journal import LogWrite
from shardkv_server.disk.directory import IDENTITY_FILE, IDENTITY_KEY, open_directory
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


def test_a_file_that_is_not_lmdb_is_refused(tmp_path):
    storage_id(tmp_path)
    (tmp_path / "data" / "data.mdb").write_bytes(b"not a database" * 1000)
    with pytest.raises(Error, match="cannot open the data"):
        storage_id(tmp_path)


def test_a_truncated_file_is_refused(tmp_path):
    storage_id(tmp_path)
    with lmdb.open(str(tmp_path / "data")) as environment, environment.begin(write=True) as writing:
        writing.put(b"row", b"x" * 1_000_000)
    with (tmp_path / "data" / "data.mdb").open("r+b") as file:
        file.truncate(500_000)
    with pytest.raises(Error, match="cut short"):
        storage_id(tmp_path)


def test_batches_of_unknown_origin_are_refused(tmp_path):
    with open_directory(tmp_path, "node1") as directory:
        directory.log.write(LogWrite(1, b"first", 0))
    (tmp_path / "log" / IDENTITY_FILE).unlink()
    with pytest.raises(Error, match="whose log it is"):
        storage_id(tmp_path)


async def test_the_logs_thread_outlives_an_error_and_ends_its_write_before_closing():
    worker, may_end, ended = Worker("log"), threading.Event(), []
    try:
        with pytest.raises(ZeroDivisionError):
            await worker.run(lambda: 1 / 0)
        worker.run(lambda: ended.append(may_end.wait())).cancel()
        threading.Timer(0.01, may_end.set).start()
    finally:
        worker.close()
    assert ended == [True]
