"""Scans inside a transaction: its own writes, and which changes by others are conflicts."""

import random

import pytest

from shardkv import Conflict, F
from tests.reshaping.plans import carry_out
from tests.transactions.steps import begin, commit, values

OPTIONS = [
    {},
    {"reverse": True},
    {"prefix": "hot"},
    {"prefix": "hot", "gt": 4, "lte": 15, "reverse": True},
    {"prefix": "hot", "limit": 5},
    {"limit": 7, "reverse": True},
    {"limit": 0},
    {"where": F("value") >= 5},
    {"prefix": "hot", "where": F("value") < 5, "limit": 3, "fields": ["n"]},
    {"fields": ["value"]},
]


@pytest.fixture(params=["plain", "salted"])
def posts(request, db, sh, name):
    table = db.create_table(name, hash="user:str", sort="n:int", partitions=3)
    users = ("hot", "cold", "other")
    table.put_many({"user": u, "n": n, "value": n % 10} for u in users for n in range(0, 40, 2))
    if request.param == "salted":
        carry_out(sh, "salt T hot --buckets 3")
    return table


def conflicts(db, read, change):
    (tx,) = begin(db, 1)
    read(tx)
    change()
    try:
        commit(tx)
    except Conflict:
        return True
    return False


def test_a_scan_shows_what_the_commit_leaves_and_notes_what_it_examined(db, posts):
    draw = random.Random(1)
    for _ in range(3):
        with db.transaction() as tx:
            for _ in range(25):
                user, n = key = draw.choice(["hot", "cold"]), draw.randrange(20)
                match draw.randrange(3):
                    case 0:
                        tx.put(posts, {"user": user, "n": n, "value": draw.randrange(10)})
                    case 1:
                        tx.update(posts, key, add={"value": draw.randrange(-5, 6)}, upsert=True)
                    case 2:
                        tx.delete(posts, key)
            seen = [list(tx.scan(posts, **options)) for options in OPTIONS]
            first = tx.scan(posts, prefix="hot", limit=4)
            paged = [*first, *tx.scan(posts, prefix="hot", cursor=first.cursor)]
        assert seen == [list(posts.scan(**options)) for options in OPTIONS]
        assert paged == seen[2]

    posts.put_many({"user": "hot", "n": n} for n in (100, 110, 120, 130))

    def hit(n, take=None, user="hot", **options):
        def read(tx):
            scan = tx.scan(posts, prefix="hot", gte=100, **options)
            return list(scan) if take is None else [next(scan) for _ in range(take)]

        def come_and_go():
            posts.put({"user": user, "n": n})
            posts.delete((user, n))

        return conflicts(db, read, come_and_go)

    assert [hit(n) for n in (99, 105, 999)] == [False, True, True]
    assert not hit(105, user="cold")
    assert [hit(n, lt=125) for n in (124, 125)] == [True, False]
    assert [hit(n, limit=2) for n in (109, 111)] == [True, False]
    assert [hit(n, take=2) for n in (109, 111)] == [True, False]
    assert [hit(n, limit=2, reverse=True) for n in (999, 121, 119)] == [True, True, False]
    assert [hit(n, limit=1, where=F("n") + 0 == 120) for n in (101, 121)] == [True, False]
    assert not hit(101, limit=1, where=F("n") == 120)  # The key tells that it cannot match.
    assert hit(999, limit=5)
    assert not hit(105, take=0)


def test_two_callers_cannot_both_book_a_room_that_they_found_free(db, make_table):
    bookings = make_table(hash="room:str", sort="guest:str", partitions=2)
    t1, t2 = begin(db, 2)
    for guest, tx in (("ada", t1), ("alan", t2)):
        assert not list(tx.scan(bookings, prefix="blue"))
        tx.put(bookings, {"room": "blue", "guest": guest})
    commit(t1)
    with pytest.raises(Conflict):
        commit(t2)
    assert [row["guest"] for row in bookings.scan()] == ["ada"]


def test_a_scan_does_not_meet_the_rows_that_its_loop_writes(db, pair):
    with db.transaction() as tx:
        for row in tx.scan(pair):
            tx.put(pair, {"id": row["id"] + 1, "value": row["value"]})
    assert values(pair.scan()) == {1: 10, 2: 10, 3: 20}


def test_a_long_scan_is_validated_on_every_page(db, pair):
    pair.put_many({"id": id, "value": 0} for id in range(3, 4500))

    def count(tx):
        tx.delete(pair, 2500)
        assert sum(1 for _ in tx.scan(pair)) == 4498

    assert conflicts(db, count, lambda: pair.delete(3000))


@pytest.mark.parametrize("change", ["update", "delete"])
def test_a_get_and_a_scan_agree_or_conflict(db, pair, change):
    t1, t2 = begin(db, 2)
    list(t1.scan(pair))
    t2.get(pair, 1)
    pair.delete(1) if change == "delete" else pair.update(1, add={"value": 1})
    assert t1.get(pair, 2)["value"] == 20
    with pytest.raises(Conflict):
        t1.get(pair, 1)
    with pytest.raises(Conflict):
        next(t2.scan(pair))
