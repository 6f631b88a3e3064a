"""What a transaction refuses, by name and with nothing written."""

import asyncio
import gc
from contextlib import suppress

import pytest
from msgspec.structs import replace

from shardkv import InvalidRequest, Table, aio
from shardkv_proto.limits import ROW_BYTES_MAX
from tests.transactions.steps import values

BLOB = bytes(ROW_BYTES_MAX - 100)


def test_bad_calls(cluster, db, pair, make_table):
    counters = make_table(counters="id:int", partitions=1)
    pair.create_index("by_value", on="value:int", scope="local")
    with cluster.connect() as other:
        theirs = other.table(pair.name)
    with db.snapshot(pair) as snapshot:
        past = pair.scan_page(at=snapshot, limit=1).cursor
    calls = [
        ("stale read", lambda tx: tx.get(pair, 1, stale=True)),
        ("stale read", lambda tx: tx.get_many(pair, [1], stale=True)),
        ("stale read", lambda tx: tx.scan(pair, stale=True)),
        ("read the past", lambda tx: tx.get(pair, 1, at=snapshot.version)),
        ("read the past", lambda tx: tx.scan(pair, at=snapshot.version)),
        ("read the past", lambda tx: tx.scan(pair, cursor=past)),
        ("index 'by_value'", lambda tx: tx.query(pair, "by_value", prefix=10)),
        (f"'{counters.name}', which is a counter table", lambda tx: tx.get(counters, 1)),
        ("counter table", lambda tx: tx.update(counters, 1, add={"n": 1})),
        ("another client", lambda tx: tx.get(theirs, 1)),
        ("another client", lambda tx: tx.delete(theirs, 1)),
        ("give the table first", lambda tx: tx.get(pair.name, 1)),
        ("no condition", lambda tx: tx.check(pair, 1)),
        ("list of keys", lambda tx: tx.get_many(pair, "12")),
        ("do not nest", lambda tx: tx.__enter__()),
        ("do not nest", lambda tx: db.transact(lambda inner: inner.delete(pair, 1))),
        ("generator", lambda tx: (tx.delete(pair, id) for id in (1, 2))),
        ("10,000 reads", lambda tx: tx.get_many(pair, range(10_001))),
    ]
    for words, call in calls:

        def function(tx, call=call):
            tx.delete(pair, -1)
            tx.put(pair, {"id": -2, "value": 0})
            return call(tx)

        with pytest.raises(InvalidRequest, match=words):
            db.transact(function)
    assert values(pair.scan()) == {1: 10, 2: 20}


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ("1,000 writes", [{"id": id} for id in range(1001)]),
        ("4 MiB", [{"id": id, "blob": BLOB} for id in range(5)]),
    ],
)
def test_a_part_does_not_commit_even_if_the_caller_goes_on_past_a_limit(db, pair, words, rows):
    with pytest.raises(InvalidRequest, match=words), db.transaction() as tx:
        for row in rows:
            with suppress(InvalidRequest):
                tx.put(pair, row)
    assert values(pair.scan()) == {1: 10, 2: 20}
    with pair.atomic() as batch:
        for row in rows[:-1]:
            batch.put(row)
    assert pair.count() == len(rows) - 1


def test_use_outside_its_block(db, pair):
    early = db.transaction()
    with pytest.raises(InvalidRequest, match="has not begun"):
        early.delete(pair, 1)
    tx, scan = db.transact(lambda tx: (tx, tx.scan(pair)))
    for call in (
        lambda: tx.delete(pair, 1),
        lambda: tx.get(pair, 1),
        lambda: tx.scan(pair),
        lambda: next(scan),
        tx.__enter__,
    ):
        with pytest.raises(InvalidRequest, match="has ended"):
            call()

    async def never_awaited(tx):
        tx.delete(pair, 1)

    with pytest.raises(InvalidRequest, match=r"async.*shardkv\.aio"):
        db.transact(never_awaited)
    with pytest.raises(InvalidRequest, match="not that of a transaction"):
        db.settle(f"{'0' * 32}-0")
    assert pair.count() == 2


@pytest.mark.parametrize("option", ["return_old", "timeout", "request_id"])
def test_an_option_of_a_single_write_is_named(db, pair, option):
    for op, subject in ("put", {"id": 1}), ("update", 1), ("delete", 1), ("check", 1):
        words = f"{op} has no option '{option}'; it takes where"
        with pytest.raises(TypeError, match=words), db.transaction() as tx:
            getattr(tx, op)(pair, subject, **{option: 1})


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_nothing_commits_after_a_forgotten_await(cluster, pair):
    async with aio.connect(cluster.address) as db:
        table, tasks = await db.table(pair.name), []

        def tests_a_coroutine(tx):
            if tx.get(table, 3):
                tx.delete(table, 1)

        async def delete_second(tx):
            await tx.get_many(table, [2])
            tx.delete(table, 2)

        async def returns_a_coroutine(tx):
            tx.delete(table, 1)
            return delete_second(tx)

        async def leaves_a_task(tx):
            tx.delete(table, 1)
            tasks.append(asyncio.create_task(delete_second(tx)))
            await asyncio.sleep(0)

        for function in tests_a_coroutine, returns_a_coroutine, leaves_a_task:
            with pytest.raises(InvalidRequest, match="await"):
                await db.transact(function)
        with pytest.raises(InvalidRequest, match="has ended"):
            await tasks[0]
    assert values(pair.scan()) == {1: 10, 2: 20}
    gc.collect()  # Python's own warning belongs to this test.


async def test_only_a_transact_within_anothers_function_is_nested(cluster, pair):
    async with aio.connect(cluster.address) as db:
        table, ended = await db.table(pair.name), asyncio.Event()

        async def afterwards():
            await ended.wait()
            await db.transact(lambda tx: tx.delete(table, 2))

        async def outer(tx):
            with pytest.raises(InvalidRequest, match="do not nest"):
                await asyncio.gather(db.transact(lambda inner: inner.delete(table, 1)))
            return [asyncio.create_task(afterwards())]

        (task,) = await db.transact(outer)
        ended.set()
        await task
    assert values(pair.scan()) == {1: 10}


def test_the_limits_on_tables_and_on_the_keys_that_are_read(db, pair, make_table):
    with pytest.raises(InvalidRequest, match="100 tables"), db.transaction() as tx:
        for number in range(101):  # Handles alone will do, since nothing is sent.
            tx.delete(Table(db, replace(pair.record, name=f"t{number}"), [], None), 1)
    long_keys = make_table(range="id:str")
    with pytest.raises(InvalidRequest, match="2 MiB of keys"), db.transaction() as tx:
        tx.get_many(long_keys, [f"{number:390}" for number in range(5_400)])
        tx.delete(pair, 1)
    assert pair.count() == 2
