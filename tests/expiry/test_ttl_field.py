"""A field that gives rows their expiry, and the backfill that follows a change to it."""

import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from shardkv import InvalidRequest
from shardkv_proto import admin
from shardkv_proto.encoding.expiry import EXPIRY_MS_MAX, expiry_from_field
from shardkv_proto.encoding.rows import expiry_of
from shardkv_server.core.partition import evaluation
from tests.simulation.ttl_fields import TtlFieldSimulation
from tests.simulation.world import SimulationFailure
from tests.waiting import wait_until

NOW = 1_800_000_000
YEAR = 365 * 86_400
LATER = 4_102_444_800


@pytest.mark.parametrize(
    ("value", "expiry_ms"),
    [
        (NOW + 1, 1000 * NOW + 1000),
        (Decimal(f"{NOW}.0001"), 1000 * NOW + 1),
        (NOW + 0.5, 1000 * NOW + 500),
        (NOW - 4 * YEAR, 1000 * (NOW - 4 * YEAR)),
        (1000 * NOW, EXPIRY_MS_MAX),  # Milliseconds by mistake.
        (Decimal("9e125"), EXPIRY_MS_MAX),
        *[(past, 0) for past in (NOW - 6 * YEAR, 3600, 0, -NOW)],
        *[(other, 0) for other in (str(NOW), True, None, [NOW], {NOW}, float("nan"))],
    ],
)
def test_only_a_recent_or_future_number_is_a_time(value, expiry_ms):
    assert expiry_from_field(value, 1000 * NOW) == expiry_ms


def settled(db, table):
    wait_until(lambda: not any(each.record.is_changing_ttl for each in db.tables()))
    return table


def set_field(db, table, field):
    db.admin(admin.SetTtlField(table.record.id, field))
    settled(db, table)


def year_of(table, key):
    expires_at = table.get(key).expires_at
    return expires_at and expires_at.year


def test_the_field_rules_stored_rows_and_new_writes_until_it_is_turned_off(db, name):
    table = db.create_table(name, hash="id:str", partitions=2)
    table.put({"id": "past", "at": int(time.time()) - 60})
    table.put({"id": "text", "at": "0"})
    table.put({"id": "own"}, ttl=datetime(2200, 1, 1, tzinfo=UTC))
    version = table.put({"id": "later", "at": LATER})
    feed = table.changes()

    set_field(db, table, "at")
    assert [(change.kind, change.key) for change in feed.poll(30)] == [("expire", ("past",))]
    assert [year_of(table, key) for key in ("later", "text", "own")] == [2100, None, 2200]
    assert table.get("later").version == version
    assert db.verify(name).ok

    table.put({"id": "new", "at": LATER}, ttl="1ms")
    assert year_of(table, "new") == 2100
    assert table.update("new", add={"at": YEAR}).expires_at.year == 2101
    assert table.update("new", remove=["at"]).expires_at is None

    set_field(db, table, "")
    assert [year_of(table, key) for key in ("later", "own")] == [None, 2200]
    assert [change.key for change in table.changes(since=feed.cursor, follow=False)] == [
        ("new",)
    ] * 3


def test_a_clone_of_the_past_follows_the_field_that_the_table_has_now(db, name):
    table = db.create_table(name, hash="id:str", partitions=1)
    set_field(db, table, "at")
    version = table.put({"id": "a", "at": LATER})
    table.delete("a")
    set_field(db, table, "")
    clone = db.clone_table(name, f"{name}_clone", at=version)
    assert settled(db, clone).get("a").expires_at is None


def test_counters_take_no_field(db, name):
    table = db.create_table(name, counters="id:str")
    with pytest.raises(InvalidRequest, match="counter table"):
        db.admin(admin.SetTtlField(table.record.id, "at"))


def test_only_the_last_field_deletes_rows_under_faults():
    marks = [TtlFieldSimulation(seed).run() for seed in range(3)]
    assert any(each["TTL field changed during a backfill"] for each in marks)


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 500, 10))
def test_only_the_last_field_deletes_rows_for_many_more_seeds(first):
    for seed in range(first, first + 10):
        assert TtlFieldSimulation(seed).run()


def test_the_simulator_notices_a_deletion_that_trusts_the_header(monkeypatch):
    monkeypatch.setattr(evaluation, "is_due", lambda stored, now, _: 0 < expiry_of(stored) <= now)
    with pytest.raises(SimulationFailure, match="no longer counted"):
        TtlFieldSimulation(0).run()
