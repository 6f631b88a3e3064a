import asyncio
import inspect

import pytest

import shardkv
from shardkv import ConditionFailed, Error, InvalidRequest


def calls(kind):
    return {
        name: list(inspect.signature(function).parameters.values())
        for name, function in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    }


@pytest.mark.parametrize("kind", ["Database", "Table", "Batch"])
def test_both_clients_have_the_same_calls(kind):
    def shape(module):
        return {
            name: [(each.name, each.kind, each.default) for each in parameters]
            for name, parameters in calls(getattr(module, kind)).items()
        }

    assert shape(shardkv) == shape(shardkv.aio) != {}


@pytest.mark.parametrize("route", ["direct", "router", "any"])
async def test_every_call_works_awaited(cluster, name, route):
    async def rows():
        for n in range(5):
            yield {"user": "ada", "n": n}

    async with shardkv.aio.connect(cluster.address_of("node1"), route=route) as db:
        table = await db.create_table(name, hash="user:str", sort="n:int:desc")
        assert await table.put_many(rows()) == 5
        assert await table.put_many([{"user": "bob", "n": 0}]) == 1
        version = await table.put({"user": "ada", "n": 5})
        assert (await table.update(("ada", 5), set={"a": 1}, if_version=version))["a"] == 1
        await table.delete(("ada", 0))
        async with table.atomic() as batch:
            batch.delete(("ada", 1))
            batch.update(("ada", 5), remove=["a"])
        assert await table.get_many([("ada", 1), ("ada", 5)]) == [None, {"user": "ada", "n": 5}]
        assert [row["n"] async for row in table.scan(prefix="ada", lt=5)] == [4, 3, 2]
        assert (await table.scan_page(prefix="bob")).cursor is None
        assert await table.count() == 5
        assert (await table.locate("ada")).primary.startswith("node")
        assert (await db.verify(name)).rows == 5
        await db.drop_table(name)


async def test_concurrent_callers_each_get_their_own_answer(aio_db, users):
    table = await aio_db.table(users.name)
    await table.put({"id": 0, "text": "x"})
    results = await asyncio.gather(
        table.put({"id": 0}, if_absent=True),
        table.update(0, add={"text": 1}),
        table.put({"id": "bad"}),
        *(table.put({"id": key}) for key in range(1, 3000)),
        return_exceptions=True,
    )
    assert list(map(type, results[:3])) == [ConditionFailed, InvalidRequest, InvalidRequest]
    rows = await asyncio.gather(*map(table.get, range(1, 3000)))
    assert [(row["id"], row.version) for row in rows] == list(enumerate(results[3:], 1))


async def test_concurrent_updates_of_one_row_all_count(aio_db, users):
    table = await aio_db.table(users.name)
    rows = await asyncio.gather(*(table.update(1, add={"n": 1}, upsert=True) for _ in range(200)))
    assert sorted(row["n"] for row in rows) == list(range(1, 201))


async def test_a_client_refuses_another_loop(aio_db, users):
    table = await aio_db.table(users.name)
    with pytest.raises(Error, match="another event loop"):
        await asyncio.to_thread(asyncio.run, table.get(1))


async def test_a_bad_write_fails_none_of_those_that_travel_with_it(aio_db, name):
    views = await aio_db.create_table(f"{name}_views", counters="id:str", partitions=1)
    users = await aio_db.create_table(name, hash="id:int", partitions=1)
    await users.create_index("age", on="age:int", scope="local")
    await users.put({"id": 0, "text": "x" * 900_000})
    bad = [
        views.put({"id": "other", "hits": 5}),
        views.update("other", add={"hits": 1}, ttl=60),
        views.delete("other", if_version=1),
        users.put({"id": -1, "age": "old"}),
        users.update(0, add={"text": 1}),
        users.update(0, set={"more": "x" * 900_000}),
    ]
    good = [views.update("a", add={"hits": 1}), views.delete("b"), users.put({"id": 1, "age": 1})]
    results = await asyncio.gather(*bad[:2], *good, *bad[2:], return_exceptions=True)
    del results[2:5]
    assert list(map(type, results)) == [InvalidRequest] * len(bad)
    assert (await views.get("a"), await users.count()) == ({"id": "a", "hits": 1}, 2)
