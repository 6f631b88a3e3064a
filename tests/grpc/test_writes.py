"""Updates, conditions, batches, range deletion and request ids."""

import time

from google.protobuf.timestamp_pb2 import Timestamp

from shardkv_proto.v1 import kv_pb2 as kv
from tests.grpc.calling import (
    action,
    batch,
    delete,
    get,
    ids,
    invalid,
    path,
    plain,
    put,
    refused,
    row_at,
    store,
    update,
    value,
    where,
)

ADD_ONE = action("add", "n", 1)


def test_an_update_makes_every_kind_of_change(stub, t):
    price = kv.Value(decimal="19.90")
    row = {"id": 1, "n": 1, "price": price, "tags": {"a", "b"}, "log": [1], "old": 0, "kept": 5}
    stub.Put(put(t, row))
    total = kv.Operand(sum={"left": {"field": "kept"}, "right": {"size": {"field": "tags"}}})
    reply = stub.Update(
        update(
            t,
            1,
            ADD_ONE,
            action("add", "price", kv.Value(decimal="0.05")),
            action("discard", "tags", {"a"}),
            action("append", "log", [2]),
            action("default", "kept", 6),
            action("default", "new", 7),
            kv.Action(operator="remove", field="old"),
            kv.Action(operator="set", field="total", operand=total),
            kv.Action(operator="set", path=path("attrs", "a.b"), value=value(None)),
        )
    )
    changed = {"n": 2, "price": "19.95", "tags": {"b"}, "log": [1, 2], "new": 7, "total": 7}
    assert plain(reply.row) == {"id": 1, "kept": 5, "attrs": {"a.b": None}} | changed
    assert stub.Get(get(t, 1)).row == reply.row
    assert reply.version == reply.row.version

    assert refused("NOT_FOUND", stub.Update, update(t, 2, ADD_ONE)).kind == kv.Failure.NOT_FOUND
    assert plain(stub.Update(update(t, 2, ADD_ONE, upsert=True)).row) == {"id": 2, "n": 1}


def test_a_bad_update_is_named_and_writes_nothing(stub, t):
    version = stub.Put(put(t, {"id": 1, "text": "a"})).version
    for actions, expected in [
        ([], "changes nothing"),
        ([ADD_ONE, ADD_ONE], "'n'"),
        ([action("set", "id", 2)], "key column"),
        ([action("add", "text", 1)], "'text'"),
        ([action("increment", "n", 1)], "unknown operator 'increment'"),
        ([action("remove", "tags", {"a"})], "remove takes no value"),
        ([action("set", "", 1)], "needs a field"),
        ([kv.Action(operator="add", field="n", operand={"field": "m"})], "no operand"),
        ([kv.Action(operator="set", field="n", path=path("n"))], "not both"),
        ([kv.Action(operator="set", field="n", operand={})], "no kind set"),
        ([kv.Action(operator="set", path=path(0))], "starts with the name"),
    ]:
        assert expected in invalid(stub.Update, update(t, 1, *actions))
    assert stub.Get(get(t, 1)).row.version == version


def test_callers_take_exactly_the_stock_and_the_rest_see_the_row(stub, t):
    stub.Put(put(t, {"id": 1, "stock": 20}))
    take = update(t, 1, action("add", "stock", -1), where=[where("stock", ">=", 1)])
    calls = [stub.Update.future(take) for _ in range(30)]
    left = [plain(call.result().row)["stock"] for call in calls if not call.exception()]
    assert sorted(left) == list(range(20))

    unmet = [where("stock", ">", 0)]
    for method, request in [
        (stub.Update, take),
        (stub.Put, put(t, {"id": 1}, where=unmet)),
        (stub.Delete, delete(t, 1, where=unmet)),
    ]:
        failure = refused("FAILED_PRECONDITION", method, request)
        assert (failure.kind, failure.HasField("index")) == (kv.Failure.CONDITION_FAILED, False)
        assert failure.row == stub.Get(get(t, 1)).row
    assert not refused("FAILED_PRECONDITION", stub.Delete, delete(t, 2, where=unmet)).HasField(
        "row"
    )


def test_a_row_too_large_for_a_status_comes_whole_in_an_outcome(stub, t):
    row = {"id": 1, "text": "x" * 20_000}
    version, again = stub.Put(put(t, row)).version, put(t, {"id": 1}, if_absent=True)
    assert refused("FAILED_PRECONDITION", stub.Put, again).row == kv.Row(
        version=version, omitted=True
    )
    assert plain(stub.WriteMany(batch(again)).outcomes[0].failure.row) == row


def test_writes_set_an_expiry_and_return_the_old_row(stub, t):
    soon = Timestamp(seconds=int(time.time()) + 3600)
    assert not stub.Put(put(t, {"id": 1}, expires_at=soon, return_old=True)).HasField("old_row")
    assert stub.Update(update(t, 1, ADD_ONE)).row.expires_at == soon
    assert stub.Update(update(t, 1, ttl="2h")).row.expires_at.seconds > soon.seconds + 3000
    assert not stub.Update(update(t, 1, ttl="never")).row.HasField("expires_at")
    assert plain(stub.Put(put(t, {"id": 1}, return_old=True)).old_row) == {"id": 1, "n": 1}
    assert "not both" in invalid(stub.Put, put(t, {"id": 1}, ttl="1h", expires_at=soon))
    assert "WriteMany" in invalid(stub.Delete, delete(t, 1, return_old=True))
    assert row_at(stub, t, 1) == {"id": 1}


def test_counters_are_added_to(stub, db, name):
    db.create_table(name, counters="page:str")
    stub.WriteMany(batch(*[update(name, "home", action("add", "hits", 2))] * 3))
    assert row_at(stub, name, "home") == {"page": "home", "hits": 6}


def test_each_write_of_a_batch_has_its_own_outcome_and_a_row_s_are_in_order(stub, t):
    request = batch(
        put(t, {"id": 1, "n": 1}),
        put(t, {"id": 1}, if_absent=True),
        update(t, 1, ADD_ONE),
        put(t, {"no": "key"}),
        put("absent", {"id": 1}),
        update(t, 11, ADD_ONE),
        put(t, {"id": 21}),
        delete(t, 1, return_old=True),
        put(t, {"id": 22}, request_id="mine"),
    )
    request.writes.add()
    outcomes = stub.WriteMany(request).outcomes
    kinds = [
        kv.Failure.Kind.Name(o.failure.kind) if o.HasField("failure") else "" for o in outcomes
    ]
    assert kinds == [
        *("", "CONDITION_FAILED", "", "INVALID_REQUEST", "NOT_FOUND", "NOT_FOUND", "", ""),
        *("INVALID_REQUEST", "INVALID_REQUEST"),
    ]
    assert outcomes[1].failure.row.version == outcomes[0].version < outcomes[2].version
    assert plain(outcomes[2].row) == plain(outcomes[7].row) == {"id": 1, "n": 2}
    assert ids(stub.Scan(kv.ScanRequest(table=t))) == [21]
    assert not stub.WriteMany(batch()).outcomes


def test_a_range_is_deleted_only_as_far_as_it_was_meant(stub, t):
    store(stub, t, [{"id": n, "odd": n % 2 == 1} for n in range(30)])
    assert "every row" in invalid(stub.DeleteRange, kv.DeleteRangeRequest(table=t))
    unset = kv.DeleteRangeRequest(table=t, gte=value(5), lt=value(None))
    assert "`lt` is null" in invalid(stub.DeleteRange, unset)
    empty = kv.DeleteRangeRequest(table=t, where=[kv.Where(any=[])])
    assert "unknown operator" in invalid(stub.DeleteRange, empty)

    odd = [where("odd", "=", True)]
    request = kv.DeleteRangeRequest(table=t, gte=value(5), lt=value(25), where=odd)
    assert stub.DeleteRange(request).deleted == 10
    assert ids(stub.Scan(kv.ScanRequest(table=t, where=odd))) == [1, 3, 25, 27, 29]
    assert stub.DeleteRange(kv.DeleteRangeRequest(table=t, everything=True)).deleted == 20


def test_a_write_with_a_request_id_takes_effect_once_at_any_server(stub, other, t):
    add, insert = update(t, 1, ADD_ONE, upsert=True), put(t, {"id": 11, "a": 1}, if_absent=True)
    add.request_id, insert.request_id = stub.NewRequestIds(batch(add, insert)).request_ids
    assert row_at(stub, t, 1) is None

    added, inserted = stub.Update(add), other.Put(insert)
    assert (other.Update(add), stub.Put(insert)) == (added, inserted)
    outcomes = other.WriteMany(batch(insert, add)).outcomes
    assert [each.version for each in outcomes] == [inserted.version, added.version]

    for stranger in (update(t, 2, ADD_ONE), update(t, 1, action("add", "n", 2), upsert=True)):
        stranger.request_id = add.request_id
        assert "the request id is that of" in invalid(stub.Update, stranger)
    assert row_at(stub, t, 1) == {"id": 1, "n": 1}
    assert refused("NOT_FOUND", stub.NewRequestIds, batch(add, put("absent", {}))).index == 1


def test_an_id_that_is_too_old_leaves_the_outcome_unknown(stub, t):
    request = put(t, {"id": 1})
    (fresh,) = stub.NewRequestIds(batch(request)).request_ids
    request.request_id = f"{int(fresh[:16], 16) - 3_600_000:016x}{fresh[16:]}"
    failure = refused("UNKNOWN", stub.Put, request)
    assert (failure.kind, failure.request_id) == (kv.Failure.OUTCOME_UNKNOWN, request.request_id)

    first, second = stub.WriteMany(batch(request, put(t, {"id": 1}))).outcomes
    assert (first.failure, second.failure.kind) == (failure, kv.Failure.UNAVAILABLE)
    assert row_at(stub, t, 1) is None
