"""What `transact`, `transaction` and `atomic` do, and what they raise."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from threading import Barrier, BrokenBarrierError
from unittest.mock import patch

import pytest

import shardkv
from shardkv import ConditionFailed, Conflict, F, InvalidRequest, NotFound, Unavailable
from shardkv.internal.requests.commits import CommitCall
from shardkv_proto.operations import Status, Write
from shardkv_proto.requests import Reply
from shardkv_proto.transactions import decode_commit
from tests.deadlines import giving_up
from tests.transactions.steps import answer_lost, begin, commit, request_lost, values


@pytest.fixture
def sent():
    """The commits of each request."""
    requests, cut = [], CommitCall._requests

    def watch(call, items):
        for body, part in cut(call, items):
            requests.append(list(map(decode_commit, body.commits)))
            yield body, part

    with patch.object(CommitCall, "_requests", watch):
        yield requests


@pytest.mark.parametrize(
    ("route", "entry"), [("direct", "router1"), ("router", "router2"), ("any", "node2")]
)
def test_a_checkout_over_three_kinds_of_table_on_every_route(cluster, name, route, entry):
    with shardkv.connect(cluster.address_of(entry), route=route) as db:
        stock = db.create_table(f"{name}_s", hash="sku:str", partitions=2)
        wallets = db.create_table(f"{name}_w", range="user:str")
        orders = db.create_table(f"{name}_o", hash="user:str", sort="n:int:desc", partitions=2)
        stock.put({"sku": "mug", "price": 900, "left": 5})
        wallets.put({"user": "ada", "cents": 2000})

        def checkout(tx):
            price = tx.get(stock, "mug")["price"]
            last = next(tx.scan(orders, prefix="ada", limit=1), {"n": 0})
            tx.update(stock, "mug", add={"left": -1}, where=F("left") >= 1)
            tx.update(wallets, "ada", add={"cents": -price}, where=F("cents") >= price)
            tx.put(orders, {"user": "ada", "n": last["n"] + 1}, if_absent=True)
            return last["n"] + 1

        assert [db.transact(checkout), db.transact(checkout)] == [1, 2]
        with pytest.raises(ConditionFailed) as failure:
            db.transact(checkout)
        assert str(failure.value) == (
            f"the update of row ('ada') in table '{name}_w' failed: "
            "the row does not meet the condition"
        )
        assert (failure.value.index, failure.value.row) == (1, {"user": "ada", "cents": 200})
        rows = stock.get("mug"), wallets.get("ada"), next(orders.scan())
        assert (rows[0]["left"], rows[1]["cents"], rows[2]["n"]) == (3, 200, 2)
        assert len({row.version for row in rows}) == 1


def test_a_conflict_runs_the_function_again_at_the_same_age(db, pair, sent):
    seen = []

    def double(tx):
        seen.append(tx.get(pair, 1)["value"])
        if len(seen) < 3:
            pair.update(1, add={"value": 1})
        tx.put(pair, {"id": 2, "value": seen[-1] * 2})
        return seen[-1]

    assert (db.transact(double), seen) == (12, [10, 11, 12])
    assert values(pair.scan()) == {1: 12, 2: 24}
    commits = [each for request in sent for each in request]
    assert len({each.request_id for each in commits}) == 3
    assert len({each.began_ms for each in commits}) == 1


def test_a_later_attempt_waits_for_locks_only_as_long_as_the_timeout_has_left(db, pair, sent):
    def function(tx):
        tx.delete(pair, 1)
        if not tx._attempt._earlier_attempts:
            raise Conflict("again")
        tx._attempt._deadline -= 9

    db.transact(function)
    assert sent[0][0].wait_ms < 1000


def test_conflicts_end_at_the_timeout(db, pair):
    def doomed(tx):
        tx.get(pair, 1)
        pair.update(1, add={"value": 1})
        tx.delete(pair, 2)

    with (
        patch("shardkv.internal.transactions.attempt.Attempt._start", lambda self: (0, 0)),
        pytest.raises(Conflict, match="gave up after one attempt in 10 s") as conflict,
    ):
        db.transact(doomed)
    assert (conflict.value.exit_code, values(pair.scan())) == (10, {1: 11, 2: 20})


@pytest.mark.parametrize("fails_by", ["an exception", "a condition", "a read of its own write"])
def test_a_failure_reaches_the_caller_only_if_its_reads_still_hold(db, pair, fails_by):
    seen = []

    def fail(tx):
        seen.append(tx.get(pair, 1)["value"])
        if len(seen) == 1:
            pair.put({"id": 1, "value": 11})
        tx.put(pair, {"id": 3, "value": 30})
        if fails_by == "an exception":
            raise KeyError(seen[-1])
        tx.update(pair, 2, add={"value": 1}, where=F("value") == seen[-1])
        if fails_by == "a read of its own write":
            tx.get(pair, 2)
            pytest.fail("the read gave a row that the commit would not")

    with pytest.raises(KeyError if fails_by == "an exception" else ConditionFailed) as failure:
        db.transact(fail)
    assert (seen, values(pair.scan())) == ([10, 11], {1: 11, 2: 20})
    if fails_by != "an exception":
        assert (failure.value.index, failure.value.row) == (1, {"id": 2, "value": 20})


def test_gets_see_the_transactions_own_writes(db, pair):
    pair.update(2, ttl="1h")
    with db.transaction() as tx:
        tx.update(pair, 1, add={"value": 1}, append={"log": ["a"]})
        tx.update(pair, 1, set={"twice": F("value") + F("value")})
        tx.put(pair, {"id": 2, "value": 0}, ttl="keep")
        tx.put(pair, {"id": 3, "value": 30})
        tx.delete(pair, 3)
        tx.update(pair, 4, add={"value": 40}, upsert=True)
        tx.put(pair, {"id": 5}, ttl=datetime.now(UTC) - timedelta(hours=1))
        tx.put(pair, {"id": 6}, if_absent=True)
        seen = tx.get_many(pair, range(1, 7))
        tx.get(pair, 1)["log"].append("changed by the caller")
        assert tx.get(pair, 1) == seen[0] == {"id": 1, "value": 11, "log": ["a"], "twice": 22}
        assert (seen[0].version, tx.version) == (0, None)
    stored = pair.get_many(range(1, 7))
    assert stored == seen
    assert stored[1].expires_at == seen[1].expires_at is not None
    assert {row.version for row in stored if row} == {tx.version}


def test_a_row_that_was_replaced_is_not_read(db, pair):
    with db.transaction() as tx:
        tx.put(pair, {"id": 1, "value": 0})
        tx.update(pair, 1, add={"value": 1})
        assert tx.get(pair, 1)["value"] == 1
        pair.put({"id": 1, "value": 99})
    assert pair.get(1)["value"] == 1


def test_an_absent_row_is_validated_even_if_it_came_and_went(db, pair):
    (tx,) = begin(db, 1)
    assert tx.get(pair, 3) is None
    pair.put({"id": 3})
    assert tx.get(pair, 3) is None
    pair.delete(3)
    tx.delete(pair, 1)
    with pytest.raises(Conflict):
        commit(tx)


def test_a_check_guards_a_row_and_leaves_it_alone(db, pair):
    before = pair.get(1)

    def write(**condition):
        with db.transaction() as tx:
            tx.update(pair, 2, add={"value": 1})
            tx.check(pair, 1, **condition)

    write(where=F("value") == 10)
    write(if_version=before.version)
    for condition in ({"where": F("value") == 11}, {"if_absent": True}, {"if_version": 5}):
        with pytest.raises(ConditionFailed) as failure:
            write(**condition)
        assert (failure.value.index, failure.value.row) == (1, before)
    with pytest.raises(NotFound) as missing, pair.atomic() as batch:
        batch.check(3, if_absent=True)
        batch.update(3, add={"value": 1})
    assert missing.value.index == 1
    assert (pair.get(1).version, pair.get(2)["value"]) == (before.version, 22)


@dataclass
class Item:
    id: int
    value: int = 0


def test_models_apply_to_reads_writes_and_failures(db, pair):
    items = db.table(pair.name, model=Item)
    with db.transaction() as tx:
        tx.put(items, Item(3, tx.get(items, 1).value))
        tx.update(pair, 3, add={"value": 1})  # Another handle of the same table.
        assert list(tx.scan(items, gte=2)) == [Item(2, 20), Item(3, 11)]
    pair.create_index("by_value", on="value:int", scope="global", unique=True)
    for read in (
        lambda tx: None,
        lambda tx: tx.get(items, 1),
        lambda tx: list(tx.scan(items)),
        lambda tx: list(tx.query(items, "by_value", prefix=10)),
    ):
        with pytest.raises(ConditionFailed, match="the put of") as failure, db.transaction() as tx:
            tx.put(items, Item(1), if_absent=True)
            read(tx)
        assert failure.value.row == Item(1, 10)


def test_a_transaction_that_only_reads_has_a_version_to_read_at(db, pair):
    with db.transaction() as tx:
        rows = tx.get_many(pair, [1, 2])
    pair.delete(1)
    assert pair.get_many([1, 2], at=tx.version) == rows
    assert db.transact(lambda tx: "nothing") == "nothing"


def test_a_hot_counter_does_not_conflict(db, pair):
    runs = []

    def move(tx):
        runs.append(1)
        tx.update(pair, 2, add={"value": -1}, where=F("value") >= 1)
        tx.update(pair, 1, add={"value": 1})

    with ThreadPoolExecutor(8) as pool:
        ends = [pool.submit(db.transact, move, timeout=60) for _ in range(24)]
    assert [type(end.exception()) for end in ends].count(ConditionFailed) == 4
    assert (len(runs), values(pair.scan())) == (24, {1: 30, 2: 0})


def test_threads_that_share_a_transaction_number_its_writes_in_turn(db, pair):
    both_numbered = Barrier(2)

    def numbered(*fields):
        with suppress(BrokenBarrierError):  # The second cannot get here while the first waits.
            both_numbered.wait(0.05)
        return Write(*fields)

    with (
        patch("shardkv.internal.transactions.attempt.Write", numbered),
        db.transaction() as tx,
        ThreadPoolExecutor(2) as pool,
    ):
        list(pool.map(lambda _: tx.update(pair, 1, add={"value": 1}), range(2)))
        assert [write.ordinal for _, write in tx._attempt.writes] == [0, 1]
    assert pair.get(1)["value"] == 12


async def test_asyncio_callers_share_requests_and_lose_no_update(cluster, name, sent):
    async with shardkv.aio.connect(cluster.address, timeout=60) as db:
        table = await db.create_table(name, hash="id:int", partitions=3)
        await table.put_many({"id": id, "value": 0} for id in range(40))

        async def add(id):
            async def function(tx):
                row = await tx.get(table, id)
                tx.put(table, row | {"value": row["value"] + 1})
                return [each["id"] async for each in tx.scan(table, prefix=id)]

            return await db.transact(function)

        assert await asyncio.gather(*map(add, [0] * 8)) == [[0]] * 8
        sent.clear()
        await asyncio.gather(
            *(db.transact(lambda tx, id=id: tx.delete(table, id)) for id in range(1, 40))
        )
        assert sum(map(len, sent[:3])) == 39
        async with db.transaction() as tx:
            assert values([row async for row in tx.scan(table)]) == {0: 8}


def test_atomic_takes_any_keys_of_any_kind_of_table(make_table, pair):
    for table in (pair, make_table(hash="id:int", partitions=4)):
        with table.atomic() as batch:
            for id in range(1000):
                batch.put({"id": id, "value": -id})
        assert [row.version for row in table.scan()] == [batch.version] * 1000


def add_one(tx, table):
    tx.update(table, 2, add={"value": 1})
    tx.update(table, 1, add={"value": 1})
    return "done"


def test_an_unknown_outcome_is_settled_by_any_client(cluster, db, pair):
    with answer_lost() as committed:
        db.transact(lambda tx: add_one(tx, pair))
    with answer_lost() as refused, pair.atomic() as batch:
        batch.put({"id": 1}, if_absent=True)
    with cluster.connect() as other:
        assert other.settle(committed.value.request_id) == pair.get(1).version
        assert other.settle(refused.value.request_id) is None
    assert (committed.value.result, values(pair.scan())) == ("done", {1: 11, 2: 21})


def test_a_commit_that_was_settled_as_not_done_never_is(db, pair):
    with request_lost() as doubt:
        db.transact(lambda tx: add_one(tx, pair))
    assert db.settle(doubt.value.request_id) is None
    with pytest.raises(Conflict), db.transaction(request_id=doubt.value.request_id) as late:
        add_one(late, pair)
    assert values(pair.scan()) == {1: 10, 2: 20}


@pytest.mark.parametrize("lost", [answer_lost, request_lost])
def test_a_commit_that_is_sent_many_times_at_once_takes_effect_once(db, pair, lost):
    with lost() as doubt, db.transaction() as tx:
        add_one(tx, pair)
    id = doubt.value.request_id

    def repeat(_):
        with db.transaction(request_id=id) as tx:
            add_one(tx, pair)
        return tx.version

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(repeat, range(4))) == {db.settle(id)}
    with pytest.raises(InvalidRequest, match="request id"), db.transaction(request_id=id) as tx:
        tx.update(pair, 2, add={"value": 1})
    with pytest.raises(InvalidRequest, match="that of a transaction"):
        pair.update(2, add={"value": 1}, request_id=id)
    assert values(pair.scan()) == {1: 11, 2: 21}


def test_a_commit_that_is_only_ever_refused_is_unavailable(db, pair):
    def refuse(call, items):
        call._refused(items, Reply(Status.RETRY, "not now"))
        return []

    with (
        patch.object(CommitCall, "_requests", refuse),
        giving_up("not now"),
        pytest.raises(Unavailable, match="not now"),
    ):
        db.transact(lambda tx: add_one(tx, pair))
