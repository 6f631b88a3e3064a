"""Changing a table's TTL, with and without the rows that it holds."""

from dataclasses import astuple
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from shardkv import ConditionFailed, InvalidRequest
from shardkv_proto import admin
from shardkv_proto.encoding.rows import expiry_of, stored_row
from shardkv_proto.encoding.versions import FIRST_STAMP, time_of
from shardkv_proto.evaluation import stored
from shardkv_proto.operations import Kind, Write
from shardkv_server.core.partition.backfill import Backfill
from tests.cli.running import Shell
from tests.fixtures.archives import FOLDER, unpack
from tests.fixtures.contents import ROWS
from tests.reshaping.plans import begin_slowly, finish
from tests.simulation.operations import ask
from tests.simulation.scripts import play
from tests.simulation.ttl_resets import TtlResetSimulation
from tests.waiting import wait_until

FAR = datetime(2100, 1, 1, tzinfo=UTC)


def days(table, key):
    """From the row's last write to its expiry."""
    row = table.get(key)
    return row.expires_at and round((row.expires_at - time_of(row.version)) / timedelta(days=1))


def test_stored_rows_keep_their_expiry_until_they_are_put_again(cluster, db, name):
    table = db.create_table(name, hash="id:str", partitions=3)
    table.put_many({"id": key} for key in ("idle", "updated", "kept", "edited"))
    table.put({"id": "pinned"}, ttl="never")
    with cluster.connect() as other:
        other.set_ttl(name, "2d")
    table.put({"id": "new"})
    table.update("updated", set={"a": 1})
    table.put({"id": "kept"}, ttl="keep")
    for key in ("edited", "pinned"):
        table.put({"id": key}, if_version=table.get(key).version)
    expiring = {row["id"]: days(table, row["id"]) for row in table.scan() if row.expires_at}
    assert expiring == {"new": 2, "edited": 2}
    assert db.preview_ttl(name, "5d").unchanged == 1  # No write has made another row's its own.
    with pytest.raises(ConditionFailed, match=r"its time to live is 2d.*Leave an option out"):
        db.create_table(name, hash="id:str", ttl="1d", exist_ok=True)

    db.set_ttl(name, None)
    table.put({"id": "newer"})
    table.put({"id": "edited"}, if_version=table.get("edited").version)
    assert [days(table, key) for key in ("new", "newer", "edited")] == [2, None, None]


def test_existing_rows_count_from_their_last_write_unless_they_have_their_own(db, name):
    table = db.create_table(name, hash="id:str", partitions=2, ttl="9d")
    db.admin(admin.SetTtlField(table.record.id, "at"))
    version = table.put({"id": "plain"})
    table.put({"id": "own"}, ttl=FAR)
    table.put({"id": "pinned"}, ttl="never")
    table.put({"id": "field", "at": FAR.timestamp()})
    feed = table.changes()
    wait_until(lambda: db.preview_ttl(name, "1ms").deleted)  # A version may lead the clock.

    db.set_ttl(name, "3d", existing=True)
    row = table.get("plain")
    assert row.version == version
    assert abs(row.expires_at - time_of(version) - timedelta(days=3)) < timedelta(milliseconds=1)
    db.set_ttl(name, "never", existing=True)
    expiries = {row["id"]: row.expires_at for row in table.scan()}
    assert expiries == {"plain": None, "own": FAR, "pinned": None, "field": FAR}
    assert list(table.changes(since=feed.cursor, follow=False)) == []
    assert db.verify(name).ok


def test_old_rows_go_with_their_index_entries_and_a_clone_brings_them_back(db, name):
    table = db.create_table(name, hash="id:int", partitions=2)
    table.create_index("by_email", on="email:str", scope="global", unique=True)
    before = max(table.put({"id": n, "email": f"e{n}"}) for n in range(5))
    table.put({"id": 9, "email": "e9"}, ttl="never")
    wait_until(lambda: astuple(db.preview_ttl(name, "1ms")) == (5, 0, 1))

    db.set_ttl(name, "1ms", existing=True)
    assert [row["id"] for row in table.scan()] == [9]
    changes = table.changes(since=before, follow=False)
    assert [change.kind for change in changes] == ["insert"] + ["expire"] * 5
    table.put({"id": 10, "email": "e1"}, ttl="never")
    assert table.verify_index("by_email").ok
    clone = db.clone_table(name, f"{name}_before", at=before)
    wait_until(lambda: not db.table(clone.name).record.is_changing_ttl)
    assert [row.expires_at for row in clone.scan()] == [None] * 5


def test_rows_from_the_first_release_count_from_the_change(db, name, tmp_path):
    unpack(FOLDER / "0.1.0.tar.xz", tmp_path)
    db.restore(tmp_path / "backup", {"users": name, "readings": f"{name}_own"})
    users = db.table(name)
    for each in (name, f"{name}_own"):
        db.set_ttl(each, "1d")
    assert db.preview_ttl(f"{name}_own", "1ms").unchanged == len(ROWS["readings"])

    db.set_ttl(name, "3d", existing=True)
    assert [days(users, row["id"]) for row in ROWS["users"]] == [3] * len(ROWS["users"])
    db.set_ttl(name, "never", existing=True)
    assert {row.expires_at for row in users.scan()} == {None}
    assert users.verify_index("by_city").ok


def test_a_reset_outlasts_a_rekey_and_takes_no_other_ttl_by_the_way(cluster, db, name):
    sh = Shell(name, SHARDKV_CLUSTER=cluster.address)
    table = db.create_table(name, hash="id:int", partitions=1)
    table.put_many({"id": n, "other": -n, "text": "x" * 5_000} for n in range(200))
    plan = begin_slowly(sh, "table rekey T --hash other:int --partitions 1")
    db.admin(admin.SetTtl(table.record.id, 86_400_000, existing=True))
    assert "still being given" in sh.error("table alter T --ttl 1ms", exits=4)
    assert "being given their new expiry" in sh.run("table show T").stdout
    db.admin(admin.SetTtl(table.record.id, 4 * 86_400_000, existing=True))
    finish(sh, plan)
    wait_until(lambda: "ttl_backfill" not in sh.json("table show T"))
    (table,) = db.tables()
    assert table.schema.names == ["other"]
    assert {days(table, -n) for n in range(200)} == {4}


def test_the_command_says_what_happens_and_asks_before_it_deletes(cluster, db, name):
    sh = Shell(name, SHARDKV_CLUSTER=cluster.address)
    table = db.create_table(name, hash="id:int", partitions=1)
    table.put_many({"id": n} for n in range(3))
    assert "already there keep the expiry" in sh.run("table alter T --ttl 1h").stderr
    wait_until(lambda: "--yes to delete 3 rows" in sh.error("table alter T --ttl 1ms --existing"))
    assert "let 3 more expire within 1d" in sh.error("table alter T --ttl 1d --existing")
    assert "not a time to live" in sh.error("table alter T --ttl 0")
    assert "goes with --ttl" in sh.error("table alter T --history 1h --existing")
    assert (sh.json("table show T")["ttl"], table.count()) == ("1h", 3)
    sh.run("table alter T --ttl 1ms --existing --yes")
    assert table.count() == 0
    assert sh.json("table alter T --ttl never") == {"name": name, "ttl": None, "existing": False}


def test_an_edit_during_a_reset_does_not_write_the_former_expiry_back(db, name):
    table = db.create_table(name, hash="id:int", partitions=1, ttl="1s").record
    old, write = stored_row(FIRST_STAMP + 1, b"\x80", 9_000), Write(0, b"", Kind.UPDATE, b"")
    for is_reset, expiry_ms in [(False, 9_000), (True, 1_005)]:
        new = stored(replace(table, ttl_reset=is_reset), FIRST_STAMP + 2, b"\x80", write, old, 5)
        assert expiry_of(new) == expiry_ms


def test_counters_take_no_ttl(db, name):
    table = db.create_table(name, counters="id:str")
    with pytest.raises(InvalidRequest, match="counter table"):
        db.preview_ttl(name, "1h")
    with pytest.raises(InvalidRequest, match="counter table"):
        db.admin(admin.SetTtl(table.record.id, 1_000))
    with pytest.raises(InvalidRequest, match="True or False"):
        db.set_ttl(name, "1h", existing="false")


def test_a_step_that_deletes_rows_is_not_taken_again(monkeypatch):
    starts, read = [], Backfill.page

    def page(backfill, *arguments):
        starts.append(backfill._leader.state.backfill(backfill._trigger.id).cursor)
        return read(backfill, *arguments)

    def script(stage):
        yield from stage.put("old")
        yield from ask(stage.cluster, admin.SetTtl(stage.cluster.table.id, 1, existing=True))
        yield from stage.until(lambda: not stage.cluster.table.ttl_reset, "the reset's end")

    monkeypatch.setattr(Backfill, "page", page)
    play(script)
    assert len(starts) == len(set(starts)) > 0


def test_the_last_reset_holds_under_faults():
    marks = [TtlResetSimulation(seed).run() for seed in range(2)]
    assert any(each["TTL reset during a reset"] for each in marks)


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 300, 10))
def test_the_last_reset_holds_for_many_more_seeds(first):
    for seed in range(first, first + 10):
        assert TtlResetSimulation(seed).run()
