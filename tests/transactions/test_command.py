"""`shardkv transact`, and what `status` says of transactions."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from msgspec.structs import replace

from shardkv_proto.reports.queries import LongLock
from shardkv_router.monitoring.status import cluster_status
from tests.docs.manual import blocks
from tests.docs.test_examples import TABLES
from tests.router.rig import Rig
from tests.router.test_status import reports
from tests.transactions.steps import answer_lost, values


def lines(table, *writes):
    return "".join(json.dumps({"table": table.name} | write) + "\n" for write in writes)


TAKE = {"op": "update", "key": 1, "add": {"value": -10}, "where": "value>=10"}
GIVE = {"op": "update", "key": [2], "add": {"value": 10}}


def test_the_manuals_example(db, sh):
    for name in ("users", "products", "events", "posts"):
        key, rows = TABLES[name]
        db.create_table(name, partitions=1, **key).put_many(rows)
    (example,) = blocks("docs/transactions.md", "json")
    version = sh.json("transact -", input=example)["version"]
    assert db.table("products").get("mug")["stock"] == 0
    assert db.table("events").get(17).version == version
    assert [row["user"] for row in db.table("posts").scan()] == ["celebrity"]


def test_a_failed_condition_names_its_line_and_row(sh, pair):
    text = "\n" + lines(pair, GIVE, TAKE)
    sh.run("transact -", input=text)
    error = sh.error("transact -", input=text, exits=4)
    assert f"standard input, line 3: the update of row (1) in table '{pair.name}' failed" in error
    assert '{"id": 1, "value": 0}; nothing was written' in error
    found = sh.json("transact -", input=text, exits=4)
    assert found == {"index": 1, "row": {"id": 1, "value": 0}, "version": pair.get(1).version}
    assert "failed: there is no such row" in sh.error(
        "transact -", input=lines(pair, GIVE, GIVE | {"key": 9}), exits=3
    )
    assert values(pair.scan()) == {1: 0, 2: 30}


def test_a_taken_value_is_told_from_a_missing_row(sh, pair):
    pair.create_index("by_value", on="value:int", scope="global", unique=True)
    taken = lines(pair, {"op": "put", "row": {"id": 3, "value": 10}})
    assert sh.json("transact -", input=taken, exits=4) == {"index": 0, "code": "taken"}
    missing = lines(pair, TAKE | {"key": 3})
    assert sh.json("transact -", input=missing, exits=4) == {"index": 0, "row": None}


def test_values_that_json_lacks(sh, make_table):
    table = make_table(hash="at:timestamp", sort="price:decimal", partitions=1)
    key = {"at": "2024-05-31T09:00:00Z", "price": 19.90}
    row = key | {"paid": {"$decimal": "0.20"}, "tags": {"$set": ["a", "b"]}}
    changes = {"add": {"paid": 0.10, "new": ["x"]}, "discard": {"tags": ["a"]}}
    put = {"op": "put", "row": row, "ttl": "2100-01-01T00:00:00Z"}
    sh.run("transact -", input=lines(table, put, {"op": "update", "key": key, **changes}))
    (found,) = table.scan()
    assert found == {
        "at": datetime(2024, 5, 31, 9, tzinfo=UTC),
        "price": Decimal("19.9"),
        "paid": Decimal("0.30"),
        "tags": {"b"},
        "new": {"x"},
    }
    assert found.expires_at == datetime(2100, 1, 1, tzinfo=UTC)


def test_a_file_as_people_save_it(sh, pair, tmp_path):
    text = lines(pair, GIVE, GIVE)
    objects = list(map(json.loads, text.splitlines()))
    forms = [
        "\ufeff" + text.replace("\n", "\r\n\r\n"),
        text.rstrip(),
        text.replace("update", "UPDATE"),
        text.replace("\n", ",\n"),
        json.dumps(objects),
        json.dumps(objects, indent=2),
        "\n".join(json.dumps(each, indent=2) for each in objects),
    ]
    for count, form in enumerate(forms, 1):
        (tmp_path / "writes.txt").write_bytes(form.encode())
        sh.run(f"transact {tmp_path / 'writes.txt'}")
        assert pair.get(2)["value"] == 20 + 20 * count


def test_a_bad_line_is_named_and_nothing_is_written(sh, pair):
    bad = {
        '"op" is missing': {"key": 1},
        '"op" is "upsert": give put, update': GIVE | {"op": "upsert"},
        "update has no option 'wehre'; did you mean 'where'?": GIVE | {"wehre": "value=1"},
        "delete has no option 'add'": GIVE | {"op": "delete"},
        'put needs "row"': {"op": "put"},
        '"if_absent" must be true or false, not "false"': {"op": "check", "if_absent": "false"},
        '"where" must be a filter': GIVE | {"where": None},
        "false, not null": {"op": "put", "row": {"id": 1}, "if_absent": None},
        "or leave it out": GIVE | {"where": ""},
        '"where" is empty': GIVE | {"where": []},
        "a filter must be (field, operator, value)": GIVE | {"where": ["value", ">", 1]},
        "key column 'id'": GIVE | {"key": "one"},
        "'value' is not in the key": GIVE | {"key": {"id": 1, "value": 10}},
        "has passed": GIVE | {"ttl": "2020-01-01"},
        "changes nothing": {"op": "update", "key": 1},
        "no condition": {"op": "check", "key": 1},
    }
    for words, write in bad.items():
        error = sh.error("transact -", input=lines(pair, GIVE, write))
        assert "line 2: " in error and words in error
    good = lines(pair, GIVE)
    assert "line 2: not valid JSON" in sh.error("transact -", input=good + good[:-9])
    assert "line 1001: a transaction's limit" in sh.error("transact -", input=good * 1001)
    assert "is empty" in sh.error("transact -", input="\n")
    no_table = good + lines(pair, GIVE | {"table": "nowhere"})
    assert "line 2: there is no table" in sh.error("transact -", input=no_table, exits=3)
    assert values(pair.scan()) == {1: 10, 2: 20}


def test_a_request_id_repeats_the_file_once(db, sh, pair):
    with answer_lost() as doubt, db.transaction() as tx:
        tx.update(pair, 2, add={"value": 10})
    again = f"transact - --request-id {doubt.value.request_id}"
    assert sh.json(again, input=lines(pair, GIVE)) == {"version": pair.get(2).version}
    assert "request id" in sh.error(again, input=lines(pair, GIVE, GIVE))
    assert pair.get(2)["value"] == 30


def test_status_counts_commits(db, sh, pair):
    def commits():
        return sum(node.commits for node in db.status().nodes)

    before = commits()
    sh.run("transact -", input=lines(pair, TAKE, GIVE))
    assert commits() == before + 1
    assert f"transactions: {before + 1:,} commit" in sh.run("status").stdout


@pytest.mark.parametrize("is_home_gone", [False, True])
def test_status_says_what_a_long_lock_waits_for(is_home_gone):
    rig = Rig()
    rig.create(partitions=2)
    locked, home = rig.partitions()
    found = reports(rig)
    lock = LongLock(locked.id, rows=2, age_s=12.3, waiting=1, home=0 if is_home_gone else home.id)
    found[locked.primary] = replace(found[locked.primary], long_locks=(lock,))
    (problem,) = cluster_status(rig.map, found, "").problems
    assert problem.cause == (
        f"a transaction has locked 2 rows of partition {locked.id} (t) for 12 s, "
        "which 1 write waits for"
    )
    awaited = f"partition {home.id} (t), whose primary is {home.primary}"
    assert ("rolled back" if is_home_gone else awaited) in problem.advice
