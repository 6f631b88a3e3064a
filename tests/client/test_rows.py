"""Single rows and batches, on a real cluster."""

import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from shardkv import ConditionFailed, Error, InvalidRequest, NotFound, PartialWrite, connect
from shardkv_proto.limits import INT_MAX, INT_MIN

MEGABYTE = b"x" * 1_000_000


@pytest.mark.parametrize(
    ("route", "entry"),
    [
        ("direct", "router1"),
        ("direct", "node1"),
        ("router", "router2"),
        ("router", "node2"),
        ("any", "router1"),
        ("any", "node3"),
    ],
)
def test_every_call_works_on_every_route(cluster, name, route, entry):
    with connect(cluster.address_of(entry), route=route) as db:
        table = db.create_table(name, hash="user:int", sort="n:int", partitions=6)
        assert table.put_many({"user": user, "n": 0} for user in range(30)) == 30
        version = table.put({"user": 1, "n": 1, "likes": 1})
        assert table.get((1, 1)).version == version
        assert table.update((1, 1), add={"likes": 2}) == {"user": 1, "n": 1, "likes": 3}
        with table.atomic() as batch:
            batch.delete((1, 0))
            batch.put({"user": 1, "n": 2})
        table.delete((2, 0))
        assert table.get_many([(2, 0), (3, 0)]) == [None, {"user": 3, "n": 0}]
        assert [row["n"] for row in table.scan(prefix=1)] == [1, 2]
        assert table.count() == 30
        db.drop_table(name)
        assert name not in [each.name for each in db.tables()]


def test_every_type_comes_back_as_it_went(users):
    row = {
        "id": INT_MIN,
        "values": [None, True, INT_MAX, -0.5, "größe\0", b"\0\xff", UUID(int=7)],
        "nested": {"at": datetime(2024, 2, 29, 1, 2, 3, 456789, UTC), "empty": {}},
    }
    users.put(row)
    assert repr(users.get(INT_MIN)) == repr(row)


def test_a_row_is_a_dict_with_a_version(users):
    version = users.put({"id": 1, "name": "ada"})
    row = pickle.loads(pickle.dumps(users.get(1)))
    assert (json.dumps(row), row.version) == ('{"id": 1, "name": "ada"}', version)


def test_a_handle_that_is_passed_to_a_pool_says_what_to_do_instead(db, users):
    for handle in (db, users):
        with pytest.raises(TypeError, match="cannot be pickled: let the other process inherit"):
            pickle.dumps(handle)


def test_conditions_and_versions(users):
    first = users.put({"id": 1}, if_absent=True)
    with pytest.raises(ConditionFailed, match="already exists"):
        users.put({"id": 1}, if_absent=True)
    second = users.put({"id": 1, "a": 1}, if_version=first)
    with pytest.raises(ConditionFailed):
        users.update(1, set={"a": 2}, if_version=first)
    with pytest.raises(ConditionFailed):
        users.delete(1, if_version=first)
    users.delete(1, if_version=second)
    users.delete(1)
    with pytest.raises(NotFound):
        users.update(1, set={"a": 2})
    revived = users.update(1, add={"n": 1}, upsert=True)
    assert revived == {"id": 1, "n": 1}
    assert first < second < revived.version


def test_a_version_from_a_dropped_table_matches_nothing_in_the_next(db, name, tmp_path):
    held = [db.create_table(name, hash="id:int", partitions=1).put({"id": 1})]
    db.backup(tmp_path / "backup", [name])
    for restores in (False, True, True):
        db.drop_table(name)
        if restores:
            db.restore(tmp_path / "backup")
        else:
            db.create_table(name, hash="id:int", partitions=1)
        table = db.table(name)
        version = table.put({"id": 1})
        for old in held:
            with pytest.raises(ConditionFailed):
                table.delete(1, if_version=old)
        held.append(version)


def test_a_write_sent_again_under_its_id_takes_effect_once(users):
    request_id = f"{time.time_ns() // 10**6:016x}{'ab' * 8}-5"
    rows = [users.update(1, add={"n": 1}, upsert=True, request_id=request_id) for _ in range(2)]
    assert rows == [users.get(1)] * 2 == [{"id": 1, "n": 1}] * 2


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_wrong_wall_clock_fails_no_write(cluster, users, monkeypatch, hours):
    real_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + hours * 3600 * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    with cluster.connect() as db:
        assert db.table(users.name).update(1, add={"n": 1}, upsert=True)["n"] == 1


def test_bad_input_is_refused_by_name_and_writes_nothing(users):
    nested = []
    for _ in range(33):
        nested = [nested]
    for call, message in [
        (lambda: users.get("1"), "takes int, not str"),
        (lambda: users.get((1, 2)), "2 values were given"),
        (lambda: users.get_many(1), "list of keys"),
        (lambda: users.put([1]), "a row is a mapping"),
        (lambda: users.put({"name": "ada"}), "lacks key column 'id'"),
        (lambda: users.put({"id": 1, "at": datetime(2024, 1, 1)}), "no time zone"),
        (lambda: users.put({"id": 1, "price": Decimal("NaN")}), "holds Decimal"),
        (lambda: users.put({"id": 1, "big": MEGABYTE * 2}), "row limit"),
        (lambda: users.put({"id": 1, "deep": nested}), "nesting limit"),
        (lambda: users.put({"id": 1}, if_version=-1), "not a version"),
        (lambda: users.put({"id": 1}, if_absent=True, if_version=1), "one condition"),
        (lambda: users.put({"id": 1}, request_id="mine"), "request id"),
        (lambda: users.update(1), "changes nothing"),
        (lambda: users.update(1, set={"id": 2}, upsert=True), "key column"),
        (lambda: users.update(1, set=5), "is a mapping"),
        (lambda: users.update(1, add={"n": "1"}, upsert=True), "cannot add"),
        (lambda: users.update(1, remove=[5], upsert=True), "must be a string"),
        (lambda: users.put_many([{"id": "1"}, {"id": 2}]), "row 1: key column"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()
    assert users.count() == 0


def test_keys_and_rows_at_their_limits(make_table):
    table = make_table(range="id:str")
    rows = [{"id": letter * 398, "blob": MEGABYTE} for letter in "abcde"]
    assert table.put_many(rows) == 5
    assert table.get_many([row["id"] for row in rows]) == rows == list(table.scan())
    assert table.count(gt="b" * 1000) == 3
    with pytest.raises(InvalidRequest, match="key limit is 400"):
        table.put({"id": "a" * 399})
    with pytest.raises(InvalidRequest, match="row limit"):
        table.update("a" * 398, set={"more": MEGABYTE})


def test_an_atomic_batch_is_all_or_nothing(make_table):
    table = make_table(hash="user:str", sort="n:int")

    def attempt(*rows, **last):
        with table.atomic() as batch:
            for row in rows[:-1]:
                batch.put({"user": "ada"} | row)
            batch.put({"user": "ada"} | rows[-1], **last)
        return batch

    batch = attempt({"n": 1}, {"n": 2})
    assert [batch.version] * 2 == [row.version for row in table.scan(prefix="ada")]
    with pytest.raises(InvalidRequest, match="has ended"):
        batch.put({"user": "ada", "n": 3})
    with pytest.raises(ConditionFailed):
        attempt({"n": 3}, {"n": 1}, if_absent=True)
    assert list(table.scan()) == [{"user": "ada", "n": 1}, {"user": "ada", "n": 2}]


def test_bulk_calls_span_batches_and_keep_each_keys_order(users):
    assert users.put_many({"id": n % 4500, "n": n} for n in range(9000)) == 9000
    rows = users.get_many(range(9000))
    assert rows == [{"id": n, "n": n + 4500} for n in range(4500)] + [None] * 4500
    assert (users.put_many([]), users.get_many([])) == (0, [])


def test_a_bad_row_or_a_failing_source_stops_a_bulk_write(users):
    with pytest.raises(PartialWrite, match="row 3: key column 'id'") as raised:
        users.put_many([{"id": 1}, {"id": 2}, {"id": "3"}, {"id": 4}])
    error = raised.value
    assert (error.applied, error.failed, error.in_doubt) == (2, [{"id": "3"}], [])

    def source():
        yield users.get(1) | {"id": 5}  # A source may itself use the client.
        raise OSError("the disk is gone")

    with pytest.raises(PartialWrite, match=r"1 rows written.*the disk is gone"):
        users.put_many(source())
    assert sorted(row["id"] for row in users.scan()) == [1, 2, 5]


def test_threads_share_a_client(users):
    def work(thread):
        for n in range(25):
            users.put({"id": thread, "n": n})
            assert users.get(thread) == {"id": thread, "n": n}
            users.update(-1, add={"n": 1}, upsert=True)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert users.get(-1)["n"] == 16 * 25


def test_tables_are_made_found_and_dropped(cluster, db, name):
    with cluster.connect() as other:
        other.tables()
        table = db.create_table(name, range="a:int,b:int", split_at=[10, (20, 5)])
        assert other.table(name).schema == table.schema
    assert len(table.partitions()) == 3
    assert table.locate((20, 4)).id == table.locate(10).id == table.partitions()[1].id
    assert db.create_table(name, range="a:int,b:int", exist_ok=True).record == table.record
    with pytest.raises(ConditionFailed):
        db.create_table(name, range="a:int,b:int")
    with pytest.raises(ConditionFailed, match="another key"):
        db.create_table(name, hash="a:int", exist_ok=True)
    with pytest.raises(NotFound, match=f"did you mean '{name}'"):
        db.table(name + "s")

    table.put({"a": 1, "b": 1})
    db.drop_table(name)
    with pytest.raises(NotFound):
        table.get((1, 1))
    db.create_table(name, range="a:int,b:int")
    assert table.get((1, 1)) is None
    db.drop_table(name)


def test_a_closed_client_says_so(cluster, users):
    with cluster.connect() as db:
        table = db.table(users.name)
    for call in (db.tables, table.count, lambda: table.get(1), lambda: table.put({"id": 1})):
        with pytest.raises(Error, match="closed"):
            call()
