from contextlib import suppress
from itertools import product

import pytest

from shardkv import ConditionFailed, OutcomeUnknown
from tests.reshaping.plans import begin_slowly, carry_out, finish, kill_and_restart, meanwhile

USERS = {"hot": 400, "ho": 5, "hot2": 5} | {f"user{n}": 3 for n in range(20)}


@pytest.fixture
def posts(db, sh, name):
    table = db.create_table(name, hash="user:str", sort="n:int:desc")
    table.put_many(
        {"user": user, "n": n, "tag": n % 3, "tags": [n % 3, n % 5], "text": "x" * 100}
        for user, count in USERS.items()
        for n in range(count)
    )
    return table


def with_indexes(table):
    table.create_index("near", on="tag:int", scope="local")
    table.create_index("far", on="tags[]:int", scope="global")


def paged(read, **options):
    rows, cursor = [], None
    while True:
        page = read(cursor=cursor, **options)
        rows += page.rows
        if not (cursor := page.cursor):
            return rows


def all_that_shows(table):
    scans = [
        {},
        {"prefix": "hot"},
        {"prefix": "hot", "gt": 17, "lte": 290},
        {"prefix": ("hot", 7)},
        {"where": [("tag", "=", 1)], "fields": ["n"]},
        {"prefix": "hot", "limit": 11},
    ]
    shown = [table.get_many([("hot", n) for n in range(-1, 401)])]
    for options, reverse in product(scans, [False, True]):
        rows = list(table.scan(reverse=reverse, **options))
        shown += [rows, [row.version for row in rows], table.count(**options)]
        shown.append(paged(table.scan_page, reverse=reverse, **options | {"limit": 37}))
    for index in ("near", "far"):
        shown += [list(table.query(index)), table.query_count(index, prefix=2)]
    return [*shown, list(table.query("near", within="hot", prefix=1))]


def test_a_salted_key_is_spread_and_reads_as_before(sh, db, posts):
    with_indexes(posts)
    posts.put({"user": "hot", "n": 3, "tag": 0}, ttl="1d")
    before, expiry = all_that_shows(posts), posts.get(("hot", 3)).expires_at
    scan, query = posts.scan(prefix="hot"), posts.query_page("far", limit=50)
    first, cursor = next(scan), posts.scan_page(prefix="hot", limit=9).cursor
    gone = posts.put({"user": "hot", "n": 999})
    posts.delete(("hot", 999))

    plan = carry_out(sh, "salt T hot --buckets 8")
    assert {move["state"] for move in plan["moves"]} == {"done"}
    assert sum(move["bytes"] for move in plan["moves"]) == 3 * sh.json("table show T")["bytes"]
    assert sh.json("table show T")["salted"] == [{"key": ["hot"], "buckets": 8}]
    assert sh.json("scan T hot --explain") == {"partitions": 8, "nodes": 3}
    assert max(partition.rows for partition in posts.partitions()) < 100

    assert all_that_shows(posts) == before
    assert posts.get(("hot", 3)).expires_at == expiry
    assert [row["n"] for row in (first, *scan)] == list(range(399, -1, -1))
    assert posts.scan_page(prefix="hot", limit=1, cursor=cursor).rows[0]["n"] == 390
    assert [*query.rows, *posts.query("far", cursor=query.cursor)] == list(posts.query("far"))
    assert posts.verify_index("near").ok
    assert posts.verify_index("far").ok

    carry_out(sh, "salt T hot --buckets 1")
    assert sh.json("table show T")["salted"] == []
    assert all_that_shows(posts) == before
    assert posts.put({"user": "hot", "n": 999}, if_absent=True) > gone
    assert db.verify().ok


def test_writes_to_a_salted_key_and_its_backup(sh, db, posts, tmp_path):
    carry_out(sh, "salt T hot --buckets 4")
    with posts.atomic() as batch:
        batch.put({"user": "hot", "n": 0})
        batch.put({"user": "ho", "n": 0})

    version = posts.get(("hot", 5)).version
    assert posts.update(("hot", 5), add={"likes": 2}, if_version=version)["likes"] == 2
    with pytest.raises(ConditionFailed):
        posts.delete(("hot", 5), if_version=version)
    assert posts.delete_range(prefix="hot", gte=100) == 300
    with_indexes(posts)
    assert posts.query_count("near", within="hot") == 99

    db.backup(tmp_path / "saved")
    db.restore(tmp_path / "saved", {posts.name: "restored"})
    assert db.table("restored").record.salts == db.table(posts.name).record.salts
    assert all_that_shows(db.table("restored")) == all_that_shows(posts)


def test_what_cannot_be_salted_is_refused_with_the_reason(sh, db, posts):
    db.create_table("lone", hash="id:str", partitions=1)
    db.create_table("ordered", range="id:str")
    assert "lone row" in sh.error("salt lone a --buckets 2")
    assert "range table" in sh.error("salt ordered a --buckets 2")
    assert "hash key" in sh.error("salt T hot 1 --buckets 2")
    assert "is not salted" in sh.error("salt T hot --buckets 1", exits=4)


def test_work_goes_on_through_a_kill_and_the_switch(sh, cluster, posts):
    posts.create_index("far", on="tag:int", scope="global")
    seen = []

    def add(number):
        name = None
        while True:
            try:
                seen.append(posts.update(("hot", 1), add={"likes": 1}, request_id=name)["likes"])
                return
            except OutcomeUnknown as doubt:
                name = doubt.request_id

    def read(number):
        assert [row["n"] for row in posts.scan(prefix="hot", lt=400)] == list(range(399, -1, -1))
        assert posts.query_count("far", prefix=0) == zeroes
        assert posts.get(("hot", number % 400))

    def churn(number):
        with suppress(OutcomeUnknown):
            posts.put({"user": "hot", "n": 1000 + number % 7, "tag": 5})
            posts.delete(("hot", 1000 + (number + 3) % 7))

    zeroes = posts.query_count("far", prefix=0)
    with meanwhile(add, read, churn):
        id = begin_slowly(sh, "salt T hot --buckets 8")
        assert "being salted" in sh.error("index drop T far", exits=4)
        kill_and_restart(cluster, posts.locate("hot").primary)
        finish(sh, id)
    assert seen == list(range(1, len(seen) + 1))
    assert posts.get(("hot", 1))["likes"] == len(seen)
    assert posts.verify_index("far").ok
