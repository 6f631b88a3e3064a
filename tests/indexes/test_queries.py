import pytest

import shardkv
from shardkv import ConditionFailed, Error, InvalidRequest, NotFound, PartialWrite
from shardkv.internal.indexes import reader
from shardkv_proto.admin import AlterTable, SplitPartition
from shardkv_proto.operations import Status
from shardkv_proto.requests import CheckIndex, Flush, Query, Request, Scan
from tests.indexes.kinds import KINDS, ids, pages
from tests.waiting import wait_until

ORDERED = [KINDS["local"], KINDS["range"]]


def test_values_that_begin_alike_keep_apart(table, kind):
    table.create_index("i", on="v:str", **kind)
    table.put_many({"id": id, "v": v} for id, v in [(1, "a\0"), (5, "a"), (7, " "), (9, "")])
    assert ids(table, "i", prefix="a") == [5]
    assert ids(table, "i", prefix="") == [9]
    if kind.get("by") != "hash":
        assert ids(table, "i") == [9, 7, 5, 1]


def test_long_values_that_differ_at_the_end_are_each_found_alone(table, kind):
    table.create_index("i", on="v:str", **kind)
    values = ["x" * 599 + "a", "x" * 599 + "b", "y" * 900_000]
    table.put_many({"id": id, "v": v} for id, v in enumerate(values))
    assert [ids(table, "i", prefix=v) for v in values] == [[0], [1], [2]]
    assert [table.query_count("i", prefix=v) for v in [*values, "x" * 599]] == [1, 1, 1, 0]


def test_pages_of_one_value_give_each_row_once(table, kind):
    table.put_many({"id": id, "v": "same"} for id in range(5))
    table.create_index("i", on="v:str", **kind)
    found = pages(table, "i", prefix="same", limit=2)
    assert list(map(len, found)) == [2, 2, 1]
    assert sorted(row["id"] for page in found for row in page) == list(range(5))


@pytest.mark.parametrize("kind", ORDERED)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_run_of_long_values_too_large_to_hold_is_still_in_order(
    table, kind, reverse, monkeypatch
):
    monkeypatch.setattr(reader, "RUN_BYTES_MAX", 8_000)
    values = ["a", *(f"{'m' * 500}{n:02}" for n in range(40)), "n" * 500, "z"]
    table.put_many({"id": id, "v": v} for id, v in enumerate(values))
    table.create_index("i", on="v:str", **kind)
    expected = sorted(range(len(values)), reverse=reverse)
    assert ids(table, "i", reverse=reverse) == expected
    found = pages(table, "i", reverse=reverse, limit=9, fields=["id"])
    assert [row for page in found for row in page] == [{"id": id} for id in expected]


def test_every_kind_of_write_keeps_the_index_up(db, name, kind):
    table = db.create_table(name, hash="user:str", sort="id:int", partitions=2)
    table.create_index("i", on="n:float", **kind)
    table.put({"user": "u", "id": 1, "n": 1})
    table.update(("u", 1), add={"n": 1.0})
    table.update(("u", 2), set={"n": 2}, upsert=True)
    with table.atomic() as batch:
        batch.put({"user": "u", "id": 3, "n": 1})
        batch.update(("u", 3), add={"n": 1})
        batch.update(("u", 2), remove=["n"])
    with pytest.raises(ConditionFailed), table.atomic() as batch:
        batch.put({"user": "u", "id": 4, "n": 2})
        batch.put({"user": "u", "id": 1}, if_absent=True)
    assert (ids(table, "i", prefix=1), ids(table, "i", prefix=2)) == ([], [1, 3])
    table.delete(("u", 1))
    assert ids(table, "i", prefix=2.0) == [3]
    result = table.verify_index("i")
    assert (result.ok, result.entries) == (True, 1)


def test_a_wrong_type_is_refused_by_name_and_writes_nothing(table, kind):
    table.create_index("by_size", on="size:int,ok:bool", **kind)
    table.put({"id": 1, "size": 1})
    for row, field in [({"size": "big"}, "size"), ({"size": True}, "size"), ({"ok": 1}, "ok")]:
        with pytest.raises(InvalidRequest, match=f"index 'by_size' takes .* in field '{field}'"):
            table.put({"id": 1, **row})
    with pytest.raises(InvalidRequest, match="not float"):
        table.update(1, add={"size": 0.5})
    with pytest.raises(PartialWrite, match="by_size"):
        table.put_many([{"id": 2, "size": 1}, {"id": 3, "size": []}])
    assert table.get_many([1, 3]) == [{"id": 1, "size": 1}, None]


def test_a_wrong_type_fails_the_build_and_names_the_row(db, table, kind):
    table.put_many({"id": id, "v": "seven" if id == 77 else id} for id in range(100))
    with pytest.raises(InvalidRequest, match=r"row \(77\): index 'i' takes int in field 'v'"):
        table.create_index("i", on="v:int", **kind)
    (info,) = table.indexes()
    assert (info.state, info.partitions) == ("failed", None)
    with pytest.raises(Error, match=r"failed at row \(77\)"):
        table.query("i", prefix=1)
    table.put({"id": 78, "v": "a failed index refuses nothing"})
    table.put_many({"id": id, "v": 7} for id in (77, 78))
    table.create_index("i", on="v:int", **kind)
    assert sorted(ids(table, "i", prefix=7)) == [7, 77, 78]


def test_explain_shows_what_each_kind_reads(db, name):
    table = db.create_table(name, hash="user:int", sort="id:int", partitions=6)
    table.put_many({"user": id % 10, "id": id, "v": id % 3} for id in range(60))
    for index, options in KINDS.items():
        table.create_index(index, on="v:int", **options)
    reach = {index: table.query_explain(index, prefix=1) for index in KINDS}
    assert {index: r.partitions for index, r in reach.items()} == {
        "local": 6,
        "range": 1,
        "hash": 1,
        "async": 1,
    }
    assert table.query_explain("local", prefix=1, within=4) == shardkv.Explanation(1, 1)
    assert ids(table, "local", prefix=1, within=4) == [4, 34]
    assert ids(table, "local", within=4) == [24, 54, 4, 34, 14, 44]
    status = {i.name: i.asynchronous for i in db.status().indexes if i.table == name}
    assert status == {index: index == "async" for index in KINDS}
    db.drop_table(name)
    assert not [info for info in db.status().indexes if info.table == name]


def test_one_common_value_does_not_pin_a_partition(db, name):
    table = db.create_table(name, hash="id:int", split_size=40_000)
    table.create_index("i", on="v:str", scope="global", by="hash")
    table.put_many({"id": id, "v": "common"} for id in range(2_000))
    wait_until(lambda: table.query_explain("i", prefix="common").partitions > 1)
    assert sorted(ids(table, "i", prefix="common")) == list(range(2_000))
    db.drop_table(name)


def test_a_query_goes_on_through_splits(db, name, kind):
    table = db.create_table(name, range="id:int")
    table.put_many({"id": id, "v": 1} for id in range(4_500))
    table.create_index("i", on="v:int", **kind)
    rows = table.query("i", prefix=1)
    found = [next(rows)["id"]]
    for id in (3_000, 4_000):
        db.admin(SplitPartition(name, position := table.schema.position([id])))
        if kind["scope"] == "global":
            db.admin(SplitPartition(f"{name}/i", table.index("i").entries(position, {"v": 1})[0]))
    assert found + [row["id"] for row in rows] == list(range(4_500))
    db.drop_table(name)


def test_a_query_ends_when_its_index_is_dropped_even_if_a_namesake_follows(table, kind):
    table.put_many({"id": id, "v": 1} for id in range(10))
    table.create_index("i", on="v:int", **kind)
    rows = table.query("i", prefix=1)
    table.drop_index("i")
    table.create_index("i", on="v:int", **kind)
    with pytest.raises(NotFound, match="dropped"):
        list(rows)


def test_bad_definitions_and_queries_are_refused(db, table):
    table.create_index("h", on="a:str,b:int", scope="global", by="hash")
    table.create_index("h", on="a:str,b:int", scope="global", by="hash", exist_ok=True)
    table.create_index("l", on="a:str", scope="local")
    for options, message in [
        ({"on": "a"}, "name:type"),
        ({"on": None}, "name:type"),
        ({"on": [("c", "int")]}, "name:type"),
        ({"on": "c:list"}, "unknown type"),
        ({"on": "c:int,c:int"}, "twice"),
        ({"on": "id:str"}, "key column 'id' is int"),
        ({"on": "a:int"}, "already takes str"),
        ({"on": "c:int", "asynchronous": True}, "only a global"),
        ({"on": "c:int:desc", "scope": "global", "by": "hash"}, "no order"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            table.create_index("new", **{"scope": "local"} | options)
    for exist_ok in (False, True):
        with pytest.raises(ConditionFailed, match="already"):
            table.create_index("l", on="c:int", scope="local", exist_ok=exist_ok)
    table.put_many({"id": id, "a": "x"} for id in range(3))
    cursor = table.query_page("l", prefix="x", limit=1).cursor
    for index, options, message in [
        ("h", {"gt": "a"}, "--by range"),
        ("h", {"prefix": ("a", 1, 2)}, "3 values"),
        ("h", {"prefix": "a", "starts_with": "1"}, "str or bytes"),
        ("h", {"prefix": "a", "within": 1}, "local"),
        ("h", {"prefix": "x", "cursor": cursor}, "cursor"),
        ("l", {"prefix": "y", "cursor": cursor}, "cursor"),
        ("l", {"prefix": 1}, "takes str"),
        ("l", {"prefix": (None,)}, "leaves out"),
        ("l", {"prefix": "a", "gt": "a"}, "none is left"),
        ("l", {"within": (1, 2)}, "hash key"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            table.query(index, **options)
    with pytest.raises(NotFound, match="no index 'nope'"):
        table.query("nope")


def test_a_global_index_is_no_table_to_list_write_or_drop(db, table):
    table.create_index("i", on="v:int", scope="global")
    hidden = f"{table.name}/i"
    assert hidden not in [each.name for each in db.tables()]
    with pytest.raises(InvalidRequest, match="only with its table"):
        db.table(hidden).put({"index entry": b"x"})
    with pytest.raises(InvalidRequest, match="index drop"):
        db.drop_table(hidden)
    with pytest.raises(InvalidRequest, match="internal table"):
        db.admin(AlterTable(table=hidden, replicas=1, token="token"))


async def test_the_asyncio_client_has_the_same_calls(cluster, name):
    async with shardkv.aio.connect(cluster.address, route="router") as db:
        table = await db.create_table(name, hash="id:int", partitions=3)
        await table.put_many({"id": id, "v": -id} for id in range(10))
        for index in ("local", "range"):
            await table.create_index(index, on="v:int", **KINDS[index])
            assert [row["id"] async for row in table.query(index, gt=-3)] == [2, 1, 0]
            assert await table.query_count(index, where=[("id", ">", 6)]) == 3
        await db.drop_table(name)


async def test_a_node_refuses_malformed_index_requests(cluster, name):
    async with shardkv.aio.connect(cluster.address) as db:
        table = await db.create_table(name, hash="id:int", partitions=1)
        index = await table.create_index("i", on="v:int", scope="local")
        await table.query_count("i")  # Nothing below is sent twice, so the node must be ready.
        network = table._dispatcher(None).network
        node = network.feed.map.partitions_of(table.record)[0].primary
        whole, backwards = (b"", b"\xff"), (b"b", b"a")
        for body in [
            Query(index.id, [], Scan(b"", b"z")),
            Query(index.id, [whole], Scan(b"", b"")),
            Flush(0, [backwards]),
            Flush(0, [whole], [(b"e", b"")]),
            Flush(0, [whole], [(b"e" * 600, b"p")]),
            CheckIndex(index.id, b"r" * 600),
        ]:
            request = Request(node, table.record.layout, body)
            reply = network.loop.create_future()
            network.sender_for(node).send(request, reply.set_result)
            assert (await reply).status == Status.INVALID
        await db.drop_table(name)
