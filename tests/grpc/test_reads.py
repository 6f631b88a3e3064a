"""Gets, filters, projections, index queries and counts."""

from shardkv_proto.v1 import kv_pb2 as kv
from tests.grpc.calling import (
    get_many,
    ids,
    invalid,
    pages,
    path,
    plain,
    put,
    refused,
    row_at,
    store,
    value,
    values,
    where,
)


def test_many_keys_are_answered_in_their_order(stub, t):
    store(stub, t, [{"id": n, "n": -n} for n in (1, 11, 21)])
    (reply,) = stub.GetMany(get_many(t, [21, 2, 1, 21], fields=["n"]))
    found = [plain(each.row) if each.HasField("row") else None for each in reply.results]
    assert found == [{"n": -21}, None, {"n": -1}, {"n": -21}]
    assert list(stub.GetMany(get_many(t, []))) == []
    assert "holds a list" in invalid(stub.GetMany, get_many(t, [1, [1]]))


def test_reads_return_only_the_paths_asked_for(stub, t):
    stub.Put(put(t, {"id": 1, "a": {"b": [5, 6], "c": 7}, "a.c": 8}))
    wanted, expected = (
        {"fields": ["a.b[-1]", "none"], "paths": [path("a", "c")]},
        {"b": [6], "c": 7},
    )
    assert row_at(stub, t, 1, **wanted) == {"a": expected}
    assert plain(stub.Scan(kv.ScanRequest(table=t, **wanted)).rows[0]) == {"a": expected}
    assert row_at(stub, t, 1, fields=["none"]) == {}


def test_conditions_join_negate_and_work_out_values(stub, t):
    rows = [
        {"id": 1, "stock": 5, "held": 4, "tags": {"a"}},
        {"id": 2, "stock": 5, "tags": ["a", "b"], "a.b": 1},
        {"id": 3, "stock": "none", "a": {"b": 1}},
    ]
    store(stub, t, rows)
    one, two = where("id", "=", 1), where("id", "=", 2)
    held = {"or_else": {"left": {"field": "held"}, "right": {"value": value(0)}}}
    free = {"difference": {"left": {"field": "stock"}, "right": held}}
    for condition, expected in [
        (kv.Where(any=[one, two]), [1, 2]),
        (kv.Where(any=[one, two], negate=True), [3]),
        (kv.Where(any=[one, kv.Where(all=[two, where("held", "exists", True)])]), [1]),
        (where("held", "=", None, negate=True), [1]),
        (where("id", "between", [2, 3]), [2, 3]),
        (where("stock", "is_type", "str"), [3]),
        (where("tags", "is_type", ["set", "list"]), [1, 2]),
        (where("a.b", "=", 1), [2, 3]),
        (where("", "=", 1, left={"path": path("a", "b")}), [3]),
        (where("", ">", 1, left={"size": {"field": "tags"}}), [2]),
        (kv.Where(left=free, operator=">", right={"field": "id"}), [2]),
        (kv.Where(field="id", operator="in", right={"value": value([1, 3])}), [1, 3]),
    ]:
        request = kv.ScanRequest(table=t, where=[condition])
        assert ids(stub.Scan(request)) == expected, condition
        assert stub.Count(request).count == len(expected)

    for condition, expected in [
        (where("id", "=", 1, any=[two]), "only one of"),
        (kv.Where(any=[one], all=[two]), "only one of"),
        (where("id", "=", 1, right={"field": "n"}), "not both"),
        (where("id", "between", [1]), "two values"),
        (where("", "exists", True, left=free), "takes a field"),
        (where("tags[]", "!=", "a"), "use `contains`"),
        (kv.Where(field="id", operator="in", right={"field": "tags"}), "use `contains`"),
        (where("id", "is_type", "integer"), "is no type"),
    ]:
        assert expected in invalid(stub.Scan, kv.ScanRequest(table=t, where=[condition]))


def test_a_count_is_of_every_page_up_to_its_limit(stub, t):
    store(stub, t, [{"id": n} for n in range(150)])
    assert stub.Count(kv.ScanRequest(table=t, gte=value(5))).count == 145
    assert stub.Count(kv.ScanRequest(table=t, limit=7)).count == 7


def test_indexes_are_queried_in_pages_and_counted(stub, db, name):
    table = db.create_table(name, hash="shop:int", sort="id:int", partitions=3)
    table.create_index("local", on="tag:str", scope="local")
    table.create_index("global", on="tag:str", scope="global", asynchronous=True)
    tags = ["sale", "new", "saved", "salt", "old"]
    store(stub, name, [{"shop": n % 2, "id": n, "tag": tag} for n, tag in enumerate(tags)])
    for index in ("local", "global"):
        query = {"table": name, "index": index, "starts_with": value("sa"), "wait": True}
        found = pages(stub.Query, kv.QueryRequest(**query, limit=2, reverse=True, fields=["id"]))
        assert [list(map(plain, page.rows)) for page in found] == [
            [{"id": 2}, {"id": 3}],
            [{"id": 0}],
        ]
        assert stub.QueryCount(kv.QueryRequest(**query, where=[where("id", ">", 0)])).count == 2
    assert ids(stub.Query(kv.QueryRequest(table=name, index="local", within=values(1)))) == [1, 3]
    assert (
        "'none'"
        in refused("NOT_FOUND", stub.Query, kv.QueryRequest(table=name, index="none")).message
    )
