"""Transactions of one client take turns at contested rows."""

import asyncio

from shardkv import F, aio
from shardkv.internal.requests import turns
from shardkv.internal.requests.turns import Turns
from shardkv.internal.transactions.attempt import Attempt

A, B, C = (("t", key) for key in (b"a", b"b", b"c"))


async def test_the_oldest_whose_rows_are_all_free_goes_next(monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS_MAX", 600)
    loop, line = asyncio.get_running_loop(), Turns()
    first, second = await line.take(loop, [A], 600), await line.take(loop, [B], 600)
    cancelled, both, older, younger = (
        asyncio.create_task(line.take(loop, rows, 600)) for rows in ([A], [A, B], [A, C], [A])
    )
    await asyncio.sleep(0)
    cancelled.cancel()
    line.give_back(loop, first)
    turn = await older
    assert line.taken == {A, B, C}
    line.give_back(loop, second)
    line.give_back(loop, turn)
    turn = await both
    assert not younger.done()
    line.give_back(loop, turn)
    line.give_back(loop, await younger)
    assert not line.taken


async def test_nobody_waits_for_ever(monkeypatch):
    loop, line = asyncio.get_running_loop(), Turns()
    monkeypatch.setattr(turns, "TURN_SECONDS_MAX", 0.01)
    await line.take(loop, [A], 600)  # Never given back.
    monkeypatch.setattr(turns, "TURN_SECONDS_MAX", 600)
    await line.take(loop, [A], 600)
    line.give_back(loop, await line.take(loop, [A], 0.01))
    assert line.taken == {A}


async def test_a_cancelled_transaction_gives_its_turn_back(cluster, pair, monkeypatch):
    async def conflict_and_then_hang(tx):
        tx.put(table, await tx.get(table, 1))
        if not line.taken:
            await table.put({"id": 1})
            return
        has_turn.set()
        await asyncio.Future()

    monkeypatch.setattr(turns, "TURN_SECONDS_MAX", 600)
    async with aio.connect(cluster.address) as db:
        table, has_turn = await db.table(pair.name), asyncio.Event()
        loop, line = asyncio.get_running_loop(), db._driver.connection().dispatcher.network.turns
        holder = asyncio.ensure_future(db.transact(conflict_and_then_hang))
        await has_turn.wait()
        holder.cancel()
        turn = await asyncio.wait_for(line.take(loop, list(line.taken), 600), 30)
        late = asyncio.create_task(line.take(loop, turn.rows, 600))
        await asyncio.sleep(0)
        line.give_back(loop, turn)
        late.cancel()
        await asyncio.wait([holder, late])
        assert not line.taken


def test_only_a_first_attempt_of_transact_gives_way(db, pair, monkeypatch):
    monkeypatch.setattr(Turns, "take", no_wait)
    network = db._driver.connection().dispatcher.network
    network.turns.taken.add((pair.name, pair.schema.position([1])))
    attempts: list[Attempt] = []

    def add_one(tx):
        attempts.append(tx._attempt)
        tx.put(pair, {"id": 1, "value": tx.get(pair, 1)["value"] + 1})

    db.transact(add_one)
    with db.transaction() as tx:
        add_one(tx)
    db.transact(lambda tx: tx.update(pair, 1, add={"value": 1}, where=F("value") == 12))
    assert [attempt.is_submitted for attempt in attempts] == [False, True, True]


async def no_wait(*arguments):
    pass
