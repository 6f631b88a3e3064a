"""Expiry on a real cluster."""

from datetime import UTC, datetime, timedelta

import grpc
import pytest

from shardkv import ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.encoding.expiry import format_ttl, ttl_ms_of
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.waiting import wait_until

HOUR = timedelta(hours=1)


def hours_left(row):
    return row.expires_at and round((row.expires_at - datetime.now(UTC)) / HOUR)


def edit(table, key, **options):
    row = table.get(key)
    table.put(row | {"edited": True}, if_version=row.version, **options)
    return table.get(key)


def put_due(table, rows):
    """Write rows, and wait until they are due. Nothing reads them."""
    table.put_many(rows, ttl="1ms")
    written = datetime.now(UTC)
    wait_until(lambda: datetime.now(UTC) > written + timedelta(milliseconds=2))


@pytest.mark.parametrize(
    ("ttl", "shown"),
    [
        ("30d", "30d"),
        ("2w", "14d"),
        ("1h 30m", "90m"),
        ("1.5s", "1500ms"),
        ("5ms", "5ms"),
        (60, "1m"),
        (0.1, "100ms"),
        (1e-9, "1ms"),
        (timedelta(days=1, hours=1), "25h"),
    ],
)
def test_a_time_to_live_has_several_spellings(ttl, shown):
    assert format_ttl(ttl_ms_of(ttl)) == shown


@pytest.mark.parametrize(
    "ttl",
    [0, -1, True, "", "30", "0s", "1M", "1y", "40000d", float("nan"), float("inf"), -HOUR, []],
)
def test_anything_else_is_refused(ttl):
    with pytest.raises(InvalidRequest, match="not a time to live"):
        ttl_ms_of(ttl)


def test_a_put_starts_the_time_again_and_an_update_leaves_it(db, name):
    table = db.create_table(name, hash="id:int", partitions=1, ttl="5h")
    table.put({"id": 1}, ttl=2 * HOUR)
    expires_at = table.get(1).expires_at
    assert hours_left(table.get(1)) == 2
    assert table.update(1, set={"a": 1}, upsert=True).expires_at == expires_at
    assert next(table.scan(fields=["a"])).expires_at == expires_at
    assert hours_left(table.update(1, ttl="3h")) == 3
    assert table.update(1, ttl="never").expires_at is None
    assert table.update(1, add={"a": 1}).expires_at is None
    table.put({"id": 1})
    table.update(2, upsert=True)
    table.put_many([{"id": 3}], ttl="never")
    with table.atomic() as batch:
        batch.put({"id": 4})
        batch.update(4, ttl=3600)
    assert list(map(hours_left, table.get_many([1, 2, 3, 4]))) == [5, 5, None, 1]


def test_an_expired_row_is_absent_in_every_way(db, name):
    table = db.create_table(name, hash="user:str", sort="n:int", partitions=1)
    for scope in ("local", "global"):
        table.create_index(scope, on="tag:int", scope=scope)
    table.put({"user": "a", "n": 0, "tag": 1}, ttl="1h")
    key, row = ("a", 1), {"user": "a", "n": 1, "tag": 1}
    for is_absent in [
        lambda: table.get(key) is None,
        lambda: table.get(key, stale=True) is None,
        lambda: [row["n"] for row in table.scan(reverse=True, limit=1)] == [0],
        lambda: table.count() == table.count(stale=True) == 1,
        lambda: table.query_count("local", prefix=1) == 1,
        lambda: list(map(hours_left, table.query("local", fields=["n"]))) == [1],
        lambda: list(map(hours_left, table.query("global", fields=["n"]))) == [1],
        lambda: table.delete_range(prefix="a", gt=0) == 0,
        lambda: table.update(key, upsert=True) == {"user": "a", "n": 1},
        lambda: table.put(row, if_absent=True),
    ]:
        put_due(table, [row])
        assert is_absent()

    put_due(table, [row])
    with pytest.raises(NotFound):
        table.update(key, ttl="1h")
    put_due(table, [row])
    with pytest.raises(ConditionFailed), table.atomic() as batch:
        batch.put(row | {"tag": 2}, if_absent=True)
        batch.delete(("a", 0), if_version=0)
    assert table.partitions()[0].rows == table.count() == 1
    assert table.verify_index("local").ok
    assert table.verify_index("global").ok


def test_unread_rows_are_reaped_with_their_entries(db, name):
    table = db.create_table(name, hash="id:int", partitions=2, ttl="100ms")
    table.create_index("i", on="id:int", scope="global")
    table.put_many({"id": id} for id in range(1_200))
    table.put({"id": -1}, ttl="never")
    for each in (table, db.table(f"{name}/i")):
        wait_until(lambda each=each: sum(p.rows or 0 for p in each.partitions()) == 1)
    assert list(table.query("i")) == [{"id": -1}]


def test_a_backup_keeps_expiries(db, name, tmp_path):
    table = db.create_table(name, hash="id:int", partitions=1, ttl="5h")
    table.put({"id": 1}, ttl="1h")
    put_due(table, [{"id": 2}])
    db.backup(tmp_path / "backup", [name])
    db.restore(tmp_path / "backup", {name: f"{name}_2"})
    restored = db.table(f"{name}_2")
    assert [row.expires_at for row in restored.scan()] == [table.get(1).expires_at]
    assert hours_left(restored.update(3, upsert=True)) == 5


def test_other_languages_set_and_see_an_expiry(cluster, db, name):
    table = db.create_table(name, hash="id:int", partitions=1)
    key = kv.Value(integer=1)
    with grpc.insecure_channel(cluster.address.split(",")[0]) as channel:
        stub = KvStub(channel)
        stub.Put(kv.PutRequest(table=name, fields={"id": key}))
        assert not stub.Get(kv.GetRequest(table=name, key=[key])).row.HasField("expires_at")
        stub.Put(kv.PutRequest(table=name, fields={"id": key}, ttl="2h"))
        row = stub.Get(kv.GetRequest(table=name, key=[key])).row
    assert row.expires_at.ToDatetime(UTC) == table.get(1).expires_at
    assert hours_left(table.get(1)) == 2


@pytest.mark.parametrize("table_ttl", [None, "5h"])
def test_an_edit_by_version_keeps_an_expiry_that_is_the_rows_own(db, name, table_ttl, tmp_path):
    table = db.create_table(name, hash="id:int", ttl=table_ttl)
    table.put({"id": 1}, ttl="1h")
    table.put({"id": 2}, ttl="never")
    table.put({"id": 3})
    table.update(3, ttl="2h")
    table.update(3, add={"n": 1})
    db.backup(tmp_path / "backup", [name])
    db.restore(tmp_path / "backup", {name: f"{name}_restored"})
    for each in table, db.table(f"{name}_restored"):
        for key in (1, 2, 3):
            before = each.get(key).expires_at
            assert edit(each, key).expires_at == edit(each, key).expires_at == before
    assert hours_left(edit(table, 1, ttl="3h")) == 3
    table.put({"id": 1})
    assert hours_left(table.get(1)) == (table_ttl and 5)


def test_an_edit_renews_the_ttl_of_the_table_unless_told_to_keep_it(db, name):
    table = db.create_table(name, hash="id:int", ttl="5h")
    table.put({"id": 1}, ttl="keep")
    first = table.get(1).expires_at
    assert hours_left(table.get(1)) == 5

    def later_rows_expire_later():
        table.put({"id": 2})
        return table.get(2).expires_at > first

    wait_until(later_rows_expire_later)
    table.put({"id": 1, "v": 1}, ttl="keep")
    assert table.get(1).expires_at == first
    assert edit(table, 1).expires_at > first


def test_a_row_can_expire_at_a_time(db, name):
    table = db.create_table(name, hash="id:int")
    moment = datetime(2100, 1, 2, 3, 4, 5, 6000, UTC)
    table.put_many([{"id": 1}, {"id": 2}], ttl=moment)
    assert table.get(1).expires_at == edit(table, 1).expires_at == moment
    table.update(2, ttl=datetime(1960, 1, 1, tzinfo=UTC))
    assert [row["id"] for row in table.scan()] == [1]
    with pytest.raises(InvalidRequest, match="no time zone"):
        table.put({"id": 1}, ttl=datetime(2100, 1, 1))
    for ttl in moment, "keep":
        with pytest.raises(InvalidRequest, match="not a time to live"):
            db.create_table(f"{name}_2", hash="id:int", ttl=ttl)
