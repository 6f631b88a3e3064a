"""`delete_many` and `delete_range` on a real cluster."""

import pytest

import shardkv
from shardkv import InvalidRequest, PartialWrite
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Kind

ROWS = [{"a": a, "n": n, "odd": n % 2} for a in ("x", "xy", "z") for n in range(6)]


@pytest.mark.parametrize(
    "key",
    [
        {"range": "a:str,n:int", "split_at": [("x", 3), "y"]},
        {"hash": "a:str", "sort": "n:int:desc", "partitions": 3},
        {"hash": "a:str,n:int", "partitions": 3},
    ],
)
def test_a_range_deletion_takes_what_the_same_scan_returns(db, name, key):
    table = db.create_table(name, **key)
    for options in [
        {"prefix": "x"},
        {"prefix": ("x", 3)},
        {"prefix": "x", "gt": 1, "lte": 4},
        {"prefix": "x", "gt": 4, "lt": 1},
        {"starts_with": "x", "where": [("odd", "=", 1)]},
        {"where": [("n", ">=", 5)]},
    ]:
        table.put_many(ROWS)
        doomed, before = list(table.scan(**options)), list(table.scan())
        assert table.delete_range(**options) == len(doomed)
        assert list(table.scan()) == [row for row in before if row not in doomed]
    assert table.delete_range(everything=True) == 15
    assert table.count() == 0


def test_many_steps_keep_indexes_right(db, name):
    table = db.create_table(name, range="id:int")
    for scope in ("local", "global"):
        table.create_index(scope, on="id:int", scope=scope)
    table.put_many({"id": id} for id in range(2_200))
    assert table.delete_range(gte=5) == 2_195
    assert table.delete_many(iter([0, 1, 1, 9])) == 4
    for scope in ("local", "global"):
        found = table.verify_index(scope)
        assert found.ok
        assert [row["id"] for row in table.query(scope)] == [2, 3, 4]


def test_a_slip_deletes_nothing(db, name):
    table = db.create_table(name, hash="id:str", partitions=1)
    table.put_many({"id": id} for id in "abc")
    for options in [
        {},
        {"prefix": (), "lt": None, "where": []},
        {"starts_with": ""},
        {"everything": "no"},
        {"everything": True, "prefix": "a"},
        {"prefix": 1},
    ]:
        with pytest.raises(InvalidRequest):
            table.delete_range(**options)
    with pytest.raises(TypeError, match="no option 'limit'"):
        table.delete_range(prefix="a", limit=0)
    with pytest.raises(InvalidRequest, match="list of keys"):
        table.delete_many("abc")
    assert table.count() == 3
    with pytest.raises(PartialWrite, match=r"1 rows deleted.*key 2") as stopped:
        table.delete_many(["a", 2, "c"])
    assert (stopped.value.applied, stopped.value.failed, table.count()) == (1, [2], 2)


async def test_asyncio_deletes_and_nodes_refuse_malformed_steps(cluster, name):
    async def keys():
        yield 0

    async with shardkv.aio.connect(cluster.address) as db:
        table = await db.create_table(name, range="id:int")
        await table.put_many(({"id": id} for id in range(5)), ttl="1h")
        whole = Erase(END, b"").encode()
        position, body = encode_row(table.schema, {"id": 9})
        put = (position, Kind.PUT, body, UNCONDITIONAL)
        for drafts in [
            [(b"", Kind.ERASE, b"\xc1", UNCONDITIONAL)],
            [(b"", Kind.ERASE, Erase(END, b"\x01").encode(), UNCONDITIONAL)],
            [(b"b", Kind.ERASE, Erase(b"a", b"").encode(), UNCONDITIONAL)],
            [(b"", Kind.ERASE, whole, ABSENT)],
            [(b"", Kind.ERASE, whole, UNCONDITIONAL), put],
            [put, (b"", Kind.ERASE, whole, UNCONDITIONAL)],
            [(*put, -3)],
            [(*put, 1 << 62)],
        ]:
            results = await table._dispatcher(None).write_many(table.record, drafts)
            assert {type(result) for result in results} == {InvalidRequest}
        assert await table.delete_many(keys()) == 1
        assert await table.delete_range(lt=3) == 2
        assert [row["id"] async for row in table.scan()] == [3, 4]
