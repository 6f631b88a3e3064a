"""Backups of a cluster that is being written to, failing over and splitting."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from shardkv.internal.backups.files import PieceWriter
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.access import digest_of, new_secret
from shardkv_proto.admin import CreateTable, CreateToken, SplitPartition
from shardkv_proto.errors import Denied
from tests.backup.loads import load_a_row
from tests.waiting import wait_until

KEYS = 4
SLOTS = 60  # Half of them hold 1,000 bytes each, where a page has about 10,000.
RATE = 80_000


@pytest.fixture(scope="module")
def own():
    with temporary_cluster() as cluster:
        yield cluster


def write_round(table, key, number):
    """Every round stamps the whole hash key, and fills every other slot: odd ones or even."""
    with table.atomic() as batch:
        for slot in range(SLOTS):
            if slot % 2 == number % 2:
                batch.put({"key": key, "slot": slot, "round": number, "text": "x" * 1000})
            else:
                batch.delete((key, slot))


@contextmanager
def rounds_being_written(table):
    acknowledged, stop = {}, threading.Event()

    def write():
        for number in itertools.count():
            for key in range(KEYS):
                write_round(table, key, number)
                acknowledged[key] = number
            if stop.wait(0.005):
                return

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            wait_until(lambda: acknowledged.get(KEYS - 1, 0) > 1)
            yield acknowledged
        finally:
            stop.set()
        writer.result()


def fail_over(cluster, db, table):
    primary = table.locate(0).primary
    cluster.kill(primary)
    wait_until(lambda: table.locate(0).primary != primary)
    cluster.start(primary)


def split(cluster, db, table):
    db.admin(SplitPartition(table.name, table.schema.prefix([0])))


@pytest.mark.parametrize("upset", [fail_over, split])
def test_no_batch_is_torn_and_no_earlier_write_is_missing(own, name, tmp_path, monkeypatch, upset):
    own.wait_healthy()
    reached, resume, append = threading.Event(), threading.Event(), PieceWriter.append

    def pause_within_the_first_key(writer, rows, added):
        append(writer, rows, added)
        if any(position.startswith(table.schema.prefix([0])) for position, _ in rows):
            reached.set()
            resume.wait()

    monkeypatch.setattr(PieceWriter, "append", pause_within_the_first_key)
    with own.connect(timeout=30) as db, ThreadPoolExecutor() as pool:
        table = db.create_table(name, hash="key:int", sort="slot:int")
        with rounds_being_written(table) as acknowledged:
            before = dict(acknowledged)
            backup = pool.submit(db.backup, tmp_path, name, rate=RATE)
            try:
                assert reached.wait(60)
                upset(own, db, table)
                paused_at = acknowledged[0]
                wait_until(lambda: acknowledged[0] > paused_at + 2)
            finally:
                resume.set()
            (saved,) = backup.result().tables

        own.wait_healthy()
        db.restore(tmp_path, {name: f"{name}_2"})
        rows = list(db.table(f"{name}_2").scan())
    assert saved.rows == len(rows)
    for key in range(KEYS):
        (number,) = {row["round"] for row in rows if row["key"] == key}
        assert [row["slot"] for row in rows if row["key"] == key] == [*range(number % 2, SLOTS, 2)]
        assert number >= before[key]


def test_a_backup_is_restored_into_a_smaller_cluster(own, name, tmp_path):
    with own.connect() as db:
        table = db.create_table(name, hash="id:int", partitions_per_node=2)
        table.put_many({"id": n} for n in range(500))
        db.backup(tmp_path, name)
    with temporary_cluster(nodes=1, secure=True) as small, small.connect() as db:
        (restored,) = db.restore(tmp_path)
        assert restored.warnings == ["it had 3 copies, and this cluster has nodes for 1"]
        assert sorted(row["id"] for row in db.table(name).scan()) == [*range(500)]
        assert len(db.table(name).partitions()) == 2

        secret = new_secret()
        db.admin(CreateToken("writer", "write", digest_of(secret)))
        with small.connect(token=secret) as writer:
            origin = writer.backup(tmp_path / "again").tables[0].origin
            with pytest.raises(Denied):
                writer.restore(tmp_path, {name: "other"})
            db.admin(CreateTable("half", origin.table.schema, "token", origin=origin))
            assert isinstance(load_a_row(writer, writer.table("half")), Denied)
