"""Backups in a bucket, on a real S3 server."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardkv import ConditionFailed, InvalidRequest, Unavailable, aio
from shardkv.internal.backups import files, stores
from shardkv.internal.backups.s3 import Bucket
from tests import swift
from tests.cli.running import Shell
from tests.fixtures.archives import FOLDER, unpack
from tests.fixtures.contents import ROWS
from tests.swift import BUCKET
from tests.waiting import wait_until


@pytest.fixture
def sh(cluster, name, s3):
    return Shell(name, SHARDKV_CLUSTER=cluster.address, AWS_MAX_ATTEMPTS="1")


@pytest.fixture
def url(name, s3):
    return f"s3://{BUCKET}/{name}"


@pytest.fixture
def table(db, name):
    table = db.create_table(name, hash="id:int", partitions=2)
    table.put_many({"id": n, "raw": os.urandom(500)} for n in range(100))
    return table


def contents(table):
    return [(dict(row), row.version) for row in table.scan()]


def keys(s3, prefix):
    found = s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/").get("Contents", [])
    return [each["Key"].removeprefix(f"{prefix}/") for each in found]


def get(s3, key):
    return s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()


def test_the_commands_and_a_copy_in_a_folder(sh, s3, db, table, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = f"{name}/März 2030/a+b%20c?#"
    s3.put_object(Bucket=BUCKET, Key=f"{path}/", Body=b"")  # A console's empty folder.
    s3.put_object(Bucket=BUCKET, Key=f"{path}-neighbour", Body=b"")
    url = f"'s3://{BUCKET}/{path}'"
    assert sh.json(f"backup {url}/ T --rate 50MB/s")[0]["rows"] == 100
    assert keys(s3, path) == ["", "00001.rows", "00002.rows", "manifest.json"]
    assert not any(tmp_path.iterdir())
    assert "already holds something" in sh.error(f"backup {url}", exits=4)
    assert name in Shell(SHARDKV_CLUSTER="127.0.0.1:0").run(f"restore {url} --check").stdout
    assert "already exists" in sh.error(f"restore {url}", exits=4)
    sh.run(f"restore {url} T --as {name}_2 --replicas 1")
    for file in keys(s3, path)[1:]:
        (tmp_path / file).write_bytes(get(s3, f"{path}/{file}"))
    db.restore(tmp_path, {name: f"{name}_3"})
    assert contents(db.table(f"{name}_2")) == contents(db.table(f"{name}_3")) == contents(table)


async def test_a_partition_of_many_files_fills_a_whole_bucket(cluster, s3, table, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 400)
    s3.create_bucket(Bucket="whole")
    async with aio.connect(cluster.address) as db:
        (saved,) = (await db.backup("s3://whole")).tables
        await db.restore("s3://whole/", {table.name: "copy"})
        rows = [(dict(row), row.version) async for row in (await db.table("copy")).scan()]
    assert (len(saved.pieces) > 2, saved.rows) == (True, 100)
    assert rows == contents(table)


def test_a_first_release_backup_is_read_in_ranges(s3, url, db, name, tmp_path, monkeypatch):
    unpack(FOLDER / "0.1.0.tar.xz", tmp_path)
    for path in (tmp_path / "backup").iterdir():
        s3.put_object(Bucket=BUCKET, Key=f"{name}/{path.name}", Body=path.read_bytes())
    (users,) = [t for t in files.read_manifest(stores.open_store(url)).tables if t.name == "users"]
    # One file ends just where a read does.
    monkeypatch.setattr(files, "READ_BYTES", min(filter(None, (p.bytes for p in users.pieces))))
    db.restore(url, {"users": name})
    assert sorted(db.table(name).scan(), key=repr) == sorted(ROWS["users"], key=repr)


def test_damage_is_found_before_anything_is_made(sh, s3, url, db, table, name):
    db.backup(url)
    key, restore = f"{name}/00001.rows", f"restore {url} --as {name}_2"
    whole = get(s3, key)
    for body in (whole[:-1], whole + b"\0", whole[:99] + bytes([whole[99] ^ 1]) + whole[100:], b""):
        s3.put_object(Bucket=BUCKET, Key=key, Body=body)
        assert f"{url}/00001.rows fails its checksum" in sh.error(restore)
    s3.delete_object(Bucket=BUCKET, Key=key)
    assert "00001.rows is missing" in sh.error(restore)
    s3.delete_object(Bucket=BUCKET, Key=f"{name}/manifest.json")
    assert "or is an unfinished one" in sh.error(restore)
    assert "there is no backup at" in sh.error(f"restore {url}/other", exits=3)
    assert [each.name for each in db.tables()] == [name]


def test_a_file_that_changes_after_its_check_fails_the_restore(s3, url, db, table, name):
    db.create_table(f"{name}_b", hash="id:int", partitions=1).put({"id": 1})
    last = db.backup(url, [name, f"{name}_b"]).tables[1].pieces[0].name

    def empty_the_last(rows):
        s3.put_object(Bucket=BUCKET, Key=f"{name}/{last}", Body=b"")

    with pytest.raises(InvalidRequest, match="fails its checksum"):
        db.restore(url, {name: "first", f"{name}_b": "second"}, progress=empty_the_last)
    assert len(db.tables()) == 2


@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_of_two_backups_to_one_path_one_is_made(kind, url, db, table, tmp_path, monkeypatch):
    """Both find the place empty, and neither looks again until both have claimed it."""
    place, store = (url, Bucket) if kind == "bucket" else (tmp_path, stores.Folder)
    together, write = threading.Barrier(2, timeout=60), store.write

    def write_together(self, name, data):
        is_claim = name.startswith("claim-")
        if is_claim:
            together.wait()
        write(self, name, data)
        if is_claim:
            together.wait()

    monkeypatch.setattr(store, "write", write_together)
    monkeypatch.setattr(files, "YIELD_WITHIN_S", 60)
    with ThreadPoolExecutor() as pool:
        made, refused = sorted(
            [pool.submit(db.backup, place) for _ in range(2)], key=lambda f: bool(f.exception())
        )
    assert isinstance(refused.exception(), ConditionFailed)
    found = stores.open_store(place)
    assert files.read_manifest(found).began_at == made.result().began_at
    assert sorted(found.names(9)) == ["00001.rows", "00002.rows", "manifest.json"]


def test_a_backup_that_fails_at_its_manifest_leaves_nothing(s3, url, db, table, name, monkeypatch):
    write = Bucket.write

    def lose_the_answer(self, name, data):
        write(self, name, data)
        if name == files.MANIFEST:
            raise Unavailable("no answer")

    monkeypatch.setattr(Bucket, "write", lose_the_answer)
    with pytest.raises(Unavailable, match="no answer"):
        db.backup(url)
    assert keys(s3, name) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_backup_that_is_stopped_is_never_taken_for_one(stop, sh, s3, url, db, table, name):
    db.create_table(f"{name}_b", hash="id:int", partitions=1).put({"id": 1, "text": "x" * 900_000})
    db.create_table(f"{name}_a", hash="id:int", partitions=1).put({"id": 1})
    command = f"backup {url} {name}_a {name}_b --rate 1kB/s"
    with sh.spawn(command, stderr=subprocess.DEVNULL) as backup:
        wait_until(lambda: "00001.rows" in keys(s3, name))
        backup.send_signal(stop)
    if stop == signal.SIGINT:
        assert (backup.returncode, keys(s3, name)) == (130, [])
        return
    assert "or is an unfinished one" in sh.error(f"restore {url} --check")
    assert "holds an unfinished backup" in sh.error(f"backup {url}", exits=4)
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=BUCKET)


def test_each_failure_has_its_exit_code_and_shows_no_secret(sh, url, table, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        for settings, exits, words in [
            (dict.fromkeys(swift.OWNER), 7, "there are no AWS credentials"),
            ({"AWS_SECRET_ACCESS_KEY": None}, 7, "AWS_SECRET_ACCESS_KEY"),
            ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, 7, "SignatureDoesNotMatch"),
            (swift.STRANGER, 7, "AccessDenied"),
            ({"AWS_SESSION_TOKEN": "a-secret\r\nx"}, 2, "line break"),
            ({"AWS_PROFILE": "absent"}, 2, "(absent) could not be found"),
            ({"AWS_ENDPOINT_URL": f"http://me:secret@{nowhere}"}, 5, f"connection to {nowhere}"),
            ({"AWS_ENDPOINT_URL": f"me:secret@{nowhere}"}, 2, "AWS_ENDPOINT_URL is like"),
        ]:
            line = Shell(**sh.environment | settings).error(f"backup {url}", exits)
            assert words in line
            assert "secret" not in line
    assert "cannot read" in Shell(**sh.environment | swift.STRANGER).error(f"restore {url}", 7)
    for command in ("backup", "restore"):
        assert "there is no bucket 'absent'" in sh.error(f"{command} s3://absent/x", exits=3)
    for odd in ("", "/x", "id:a/secret@b/x", f"{BUCKET}/a//b", f"{BUCKET}/../b", f"{BUCKET}/\x1b"):
        assert "secret" not in sh.error(f"backup s3://{odd}")
    monkeypatch.setattr(stores, "find_spec", lambda name: None)
    assert "[s3]'" in (line := sh.error(f"backup {url}")) and " '/" in line


@contextmanager
def answering(monkeypatch, *answers):
    """A server that gives these statuses, declared lengths and bodies, one to a request."""
    waiting = list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, length, body = waiting.pop(0)
            self.send_response_only(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor() as pool:
        swift.use(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        pool.submit(server.serve_forever, 0.01)
        try:
            yield Bucket("bucket/path")
        finally:
            server.shutdown()


def test_a_download_that_breaks_off_is_tried_again_and_is_not_damage(monkeypatch):
    cut, whole, busy = (206, 5, b"who"), (206, 5, b"whole"), (503, 0, b"")
    with answering(monkeypatch, cut, whole, cut, cut, cut, busy) as bucket:
        assert bucket.read("file", 0, 9) == b"whole"
        for words in ("stopped answering", "answered 503"):
            with pytest.raises(Unavailable, match=words):
                bucket.read("file", 0, 9)
