import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardkv_proto.admin import CreateTable, FinishRestore
from shardkv_proto.errors import (
    ConditionFailed,
    InvalidRequest,
    NotFound,
    Unavailable,
    UnknownFormat,
)
from tests.backup.loads import load_a_row
from tests.cli.running import Shell
from tests.deadlines import giving_up
from tests.waiting import wait_until


def contents(table):
    return [(dict(row), row.version) for row in table.scan()]


def filled(db, name, count=300, **options):
    table = db.create_table(name, **(options or {"hash": "id:int"}))
    table.put_many({"id": n, "group": n % 7, "raw": bytes([n % 256]) * 50} for n in range(count))
    return table


def names(db):
    return [table.name for table in db.tables()]


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("direct", {"hash": "id:int", "partitions": 5}),
        ("router", {"range": "id:int:desc", "split_at": [100, 200], "split_size": 5_000_000}),
        ("any", {"hash": "group:int", "sort": "id:int", "partitions_per_node": 1}),
    ],
)
def test_a_restored_table_is_the_one_that_was_backed_up(cluster, name, tmp_path, route, options):
    with cluster.connect(route=route) as db:
        source = filled(db, name, **options)
        saved, bounds = contents(source), [p.start for p in source.partitions()]
        assert db.backup(tmp_path, [name], rate=80_000).tables[0].rows == 300
        later = source.put({"id": 5, "group": 5})
        db.restore(tmp_path, {name: f"{name}_2"})
        table = db.table(f"{name}_2")
        assert contents(table) == saved
        assert [p.start for p in table.partitions()] == bounds
        assert table.record.partitioning == source.record.partitioning
        assert all(table.put({"id": n, "group": n % 7}) > later for n in range(0, 300, 29))
        assert db.verify(table.name).ok


def test_indexes_are_built_again(db, name, tmp_path):
    source = filled(db, name, hash="id:int", partitions=2)
    source.create_index("near", on="group:int", scope="local")
    source.create_index("far", on="group:int", scope="global")
    db.backup(tmp_path, name)
    db.drop_table(name)
    (restored,) = db.restore(tmp_path)
    assert (restored.rows, restored.indexes) == (300, ["far", "near"])
    table = db.table(name)
    table.update(3, set={"group": 4})
    for index in restored.indexes:
        assert sorted(row["id"] for row in table.query(index, prefix=3)) == list(range(10, 300, 7))
        assert table.verify_index(index).ok


def test_the_largest_rows_come_back(db, name, tmp_path):
    source = db.create_table(name, hash="group:int", sort="id:int", partitions=1)
    source.put_many({"group": 0, "id": n, "raw": b"x" * ((1 << 20) - 21)} for n in range(3))
    db.backup(tmp_path, name)
    db.restore(tmp_path, {name: f"{name}_2"})
    assert contents(db.table(f"{name}_2")) == contents(source)
    db.drop_table(name)
    db.drop_table(f"{name}_2")


def test_a_backup_keeps_to_its_rate(db, name, tmp_path):
    filled(db, name)  # Over 24,000 bytes.
    began = time.monotonic()
    db.backup(tmp_path, name, rate=48_000)
    assert time.monotonic() - began > 0.5


def test_nothing_is_overwritten(db, name, tmp_path):
    table = filled(db, name, 10)
    db.backup(tmp_path / "new", name)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    with pytest.raises(ConditionFailed, match="already holds something"):
        db.backup(tmp_path / "new", name)
    table.delete(1)
    with pytest.raises(ConditionFailed, match="already exists"):
        db.restore(tmp_path / "new")
    assert table.get(1) is None


def largest(directory):
    return max(directory.glob("*.rows"), key=lambda path: path.stat().st_size)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


HARMS = {
    "unfinished": lambda d: (d / "manifest.json").unlink(),
    "is missing": lambda d: largest(d).unlink(),
    "rows fails its checksum": lambda d: edit(largest(d), lambda data: data[:-1]),
    "json fails its checksum": lambda d: edit(
        d / "manifest.json", lambda data: data.replace(b'"int"', b'"str"')
    ),
    "truncated": lambda d: edit(d / "manifest.json", lambda data: data[:200]),
    "format version 3": lambda d: edit(
        d / "manifest.json", lambda data: data.replace(b'"format":2', b'"format":3')
    ),
}


def test_a_harmed_backup_is_refused_before_anything_is_made(db, name, tmp_path):
    filled(db, name, 50, hash="id:int", partitions=2)
    for number, (message, harm) in enumerate(HARMS.items()):
        db.backup(directory := tmp_path / str(number), name)
        harm(directory)
        with pytest.raises((InvalidRequest, UnknownFormat), match=message):
            db.restore(directory, {name: f"{name}_2"})
    assert f"{name}_2" not in names(db)


def test_a_table_that_is_replaced_meanwhile_fails_the_backup(cluster, db, name, tmp_path):
    filled(db, name, hash="id:int", partitions=1)
    with cluster.connect() as other, ThreadPoolExecutor() as pool:
        backup = pool.submit(other.backup, tmp_path, name, rate=2_000)
        wait_until(lambda: any(tmp_path.iterdir()))
        db.drop_table(name)
        filled(db, name, hash="id:int", partitions=1)
        with pytest.raises(NotFound, match="dropped"):
            backup.result()
    assert not any(tmp_path.iterdir())


def test_a_restore_that_fails_leaves_no_table(db, name, tmp_path):
    both = [filled(db, f"{name}_{n}", 20, hash="id:int", partitions=1).name for n in (1, 2)]
    db.backup(tmp_path, both)

    def fail_in_the_second(rows):
        if rows > 20:
            raise OSError("the disk has gone")

    with pytest.raises(OSError, match="has gone"):
        db.restore(tmp_path, {each: f"{each}_r" for each in both}, progress=fail_in_the_second)
    assert [each for each in names(db) if each.startswith(name)] == both


def test_a_table_whose_restore_was_cut_short_serves_nobody(db, name, tmp_path):
    source = filled(db, name, 10, hash="id:int", partitions=1)
    origin = db.backup(tmp_path, name).tables[0].origin
    half = db.admin(CreateTable(f"{name}_2", source.schema, "token", origin=origin)).table
    wait_until(lambda: db.status().healthy)
    table = db.table(half.name)
    for use in (lambda: table.get(1), lambda: list(table.scan()), lambda: table.put({"id": 1})):
        with giving_up("being restored"), pytest.raises(Unavailable, match="being restored"):
            use()
    assert f"table {half.name} is being restored" in [p.cause for p in db.status().problems]
    with pytest.raises(ConditionFailed, match="drop the table first"):
        db.restore(tmp_path, {name: half.name})
    db.drop_table(half.name)
    with pytest.raises(NotFound):
        db.admin(FinishRestore(half.id))


def test_a_restore_that_was_given_up_loads_nothing_into_the_next(db, name, tmp_path):
    source = filled(db, name, 10, hash="id:int", partitions=1)
    origin = db.backup(tmp_path, name).tables[0].origin
    first = db.admin(CreateTable(f"{name}_2", source.schema, "first", origin=origin)).table
    db.drop_table(first.name)
    second = db.admin(CreateTable(first.name, source.schema, "second", origin=origin)).table
    table = db.table(second.name)
    assert isinstance(load_a_row(db, table, first), NotFound)
    db.admin(FinishRestore(second.id))
    assert table.count() == 0


def test_no_other_table_takes_a_row_with_a_version_of_its_own(db, name):
    table = filled(db, name, 1, hash="id:int", partitions=1)
    version = table.get(0).version
    assert isinstance(load_a_row(db, table), InvalidRequest)
    assert table.get(0).version == version


def test_the_commands(cluster, db, name, tmp_path):
    shell = Shell(name, SHARDKV_CLUSTER=cluster.address)
    source, other = filled(db, name, 20), filled(db, f"{name}_b", 1)
    assert shell.json(f"backup {tmp_path} T {other.name}")[0]["rows"] == 20
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 2
    assert name in Shell(SHARDKV_CLUSTER="127.0.0.1:0").run(f"restore {tmp_path} --check").stdout
    assert "already exists" in shell.error(f"restore {tmp_path}", exits=4)
    assert "one table" in shell.error(f"restore {tmp_path} --as x")
    assert "has no table 'nope'" in shell.error(f"restore {tmp_path} nope", exits=3)
    assert "20 rows" in shell.run(f"restore {tmp_path} T --as {name}_2 --replicas 1").stderr
    table = db.table(f"{name}_2")
    assert (contents(table), table.record.replicas) == (contents(source), 1)


@pytest.mark.parametrize("url", ["s3:/bucket/x.csv", "gs://b", "file:///x", "me@host:/x"])
def test_a_url_is_never_taken_for_a_local_path(cluster, db, name, tmp_path, monkeypatch, url):
    shell = Shell(name, SHARDKV_CLUSTER=cluster.address)
    filled(db, name, 1, hash="id:int", partitions=1)
    monkeypatch.chdir(tmp_path)
    for command in ("backup", "restore", "restore --check", "export T", "import T"):
        assert "starts a URL" in shell.error(f"{command} {url}")
    assert "starts a URL" in shell.error(f"import T - --skip-bad {url}", input="")
    for call in (db.backup, db.restore):
        with pytest.raises(InvalidRequest, match="starts a URL"):
            call(url)
    assert not list(tmp_path.iterdir())
    shell.run("backup at-12:00 --rate 32MB/s")
    assert (tmp_path / "at-12:00" / "manifest.json").exists()


def test_rows_keep_their_times_of_expiry(db, name, tmp_path):
    source = db.create_table(name, hash="id:int", partitions=1, ttl=3600)
    source.put({"id": 1})
    source.put({"id": 2}, ttl=1)
    db.backup(tmp_path, name)
    wait_until(lambda: source.get(2) is None)
    db.restore(tmp_path, {name: f"{name}_2"})
    table = db.table(f"{name}_2")
    assert [(row["id"], row.expires_at) for row in table.scan()] == [(1, source.get(1).expires_at)]
    table.put({"id": 3})
    assert table.get(3).expires_at > table.get(1).expires_at
