"""Transactions, whose reads and commits go to different servers."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardkv_proto.v1 import kv_pb2 as kv
from tests.grpc.calling import (
    action,
    batch,
    delete,
    failure_in,
    get,
    get_many,
    ids,
    invalid,
    pages,
    plain,
    put,
    refused,
    row_at,
    store,
    update,
    value,
    values,
    where,
    writes,
)

ADD_ONE = action("add", "n", 1)


def transaction(*requests, after=(), **options):
    tokens = [reply.read_token for reply in after]
    return kv.TransactRequest(writes=writes(*requests), read_tokens=tokens, **options)


def conflicts(stub, request):
    return refused("ABORTED", stub.Transact, request).kind == kv.Failure.CONFLICT


def test_writes_to_two_tables_take_effect_together_or_not_at_all(stub, db, t):
    orders = db.create_table(f"{t}_orders", hash="id:int").name
    store(stub, t, [{"id": 1, "stock": 1}, {"id": 11, "open": True}, {"id": 21}])

    def checkout(order):
        return transaction(
            put(orders, {"id": order}, if_absent=True),
            kv.CheckRequest(table=t, key=values(11), where=[where("open", "=", True)]),
            update(t, 1, action("add", "stock", -1), where=[where("stock", ">=", 1)]),
            delete(t, 21),
            return_rows=True,
        )

    reply = stub.Transact(checkout(1))
    assert dict(reply.rows) == {2: stub.Get(get(t, 1)).row}
    assert reply.version == reply.rows[2].version == stub.Get(get(orders, 1)).row.version

    failure = refused("FAILED_PRECONDITION", stub.Transact, checkout(2))
    assert (failure.index, plain(failure.row)) == (2, {"id": 1, "stock": 0})
    first = refused("FAILED_PRECONDITION", stub.Transact, checkout(1))
    assert (first.HasField("index"), first.index) == (True, 0)
    assert (row_at(stub, orders, 2), row_at(stub, t, 21)) == (None, None)


def test_of_two_that_read_both_rows_and_each_zero_one_the_second_conflicts(stub, other, t):
    store(stub, t, [{"id": 1, "n": 1}, {"id": 11, "n": 1}])
    mine = [stub.Get(get(t, key, for_transaction=True)) for key in (1, 11)]
    theirs = list(other.GetMany(get_many(t, [1, 11], for_transaction=True)))
    assert [each.row for each in theirs[0].results] == [each.row for each in mine]
    stub.Transact(transaction(after=theirs))

    other.Transact(transaction(put(t, {"id": 1, "n": 0}), after=mine))
    assert conflicts(stub, transaction(put(t, {"id": 11, "n": 0}), after=theirs))
    assert conflicts(stub, transaction(after=theirs))
    assert row_at(stub, t, 11)["n"] == 1


@pytest.mark.parametrize(
    ("newcomer", "is_caught"), [(2, True), (15, True), (24, True), (25, False)]
)
def test_a_row_that_appears_within_the_pages_read_is_a_conflict(stub, t, newcomer, is_caught):
    store(stub, t, [{"id": n} for n in (1, 11, 21)])
    scan = kv.ScanRequest(table=t, lt=value(25), limit=2, for_transaction=True)
    read = list(pages(stub.Scan, scan))
    assert ids(*read) == [1, 11, 21]
    stub.Put(put(t, {"id": newcomer}))
    request = transaction(put(t, {"id": 99}), after=read)
    assert conflicts(stub, request) if is_caught else stub.Transact(request).version


def test_callers_that_begin_again_after_a_conflict_lose_no_update(stub, other, t):
    def increment(number):
        while True:
            read = stub.Get(get(t, 1, for_transaction=True))
            n = read.row.fields["n"].integer + 1
            puts = put(t, {"id": 1, "n": n}), put(t, {"id": 20 + number, "n": n})
            try:
                other.Transact(transaction(*puts, after=[read]))
                return n
            except grpc.RpcError as error:
                assert failure_in(error).kind == kv.Failure.CONFLICT

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(increment, range(12))) == list(range(1, 13))


def test_a_transaction_with_an_id_commits_once_or_is_settled_for_good(stub, other, t):
    def named(*keys):
        request = transaction(*(update(t, key, ADD_ONE, upsert=True) for key in keys))
        request.request_id = stub.NewTransactionId(request).request_id
        return request

    sent, lost, stranger = named(1, 11), named(1, 11), named(1, 21)
    version = stub.Transact(sent).version
    assert other.Transact(sent).version == version
    settled = other.Settle(kv.SettleRequest(request_id=sent.request_id))
    assert settled == kv.SettleReply(committed=True, version=version)

    assert not other.Settle(kv.SettleRequest(request_id=lost.request_id)).committed
    assert conflicts(stub, lost)
    stranger.request_id = sent.request_id
    assert "the request id is that of" in invalid(stub.Transact, stranger)
    assert [row_at(stub, t, key)["n"] for key in (1, 11)] == [1, 1]


def test_what_a_transaction_cannot_do_is_refused_by_name(stub, db, t):
    counters = db.create_table(f"{t}_counters", counters="id:int").name
    db.table(t).create_index("by_n", on="n:int", scope="local")
    good, token = put(t, {"id": 1}), stub.Get(get(t, 1, for_transaction=True)).read_token
    check = kv.CheckRequest(table=t, key=values(1), if_absent=True)
    for bad in (
        put(t, {}),
        put(t, {"id": 2}, return_old=True),
        put(t, {"id": 2}, request_id="mine"),
        update(counters, 1, ADD_ONE),
        kv.CheckRequest(table=t, key=values(1)),
    ):
        assert refused("INVALID_ARGUMENT", stub.Transact, transaction(good, bad)).index == 1
    noted = {"table": t, "for_transaction": True}
    for method, request, expected in [
        (stub.Transact, transaction(good, after=[stub.Get(get(t, 1))]), "token is empty"),
        (stub.Transact, transaction(good, after=[kv.GetReply(read_token=token[:-1])]), "damaged"),
        (stub.Transact, transaction(*[good] * 1_001), "1,001 writes"),
        (stub.Transact, transaction(*[put(t, {"id": 1, "v": "x" * 10**6})] * 5), "4 MiB"),
        (stub.Transact, kv.TransactRequest(read_tokens=[token] * 10_001), "10,001 read tokens"),
        (stub.Get, kv.GetRequest(**noted, key=values(1), stale=True), "stale read"),
        (stub.Scan, kv.ScanRequest(**noted, at={"ago": {}}), "the past"),
        (stub.Count, kv.ScanRequest(**noted), "no read token"),
        (stub.Query, kv.QueryRequest(**noted, index="by_n", prefix=values(1)), "cannot query"),
        (stub.GetMany, get_many(counters, [1], for_transaction=True), "counter table"),
        (stub.NewTransactionId, transaction(), "no writes"),
        (stub.Settle, kv.SettleRequest(), "not the request id"),
    ]:
        assert expected in invalid(method, request)
    assert "only for Transact" in stub.WriteMany(batch(check)).outcomes[0].failure.message
    assert row_at(stub, t, 1) is None


def test_a_row_is_looked_up_by_a_unique_index_and_its_value_is_not_taken_twice(stub, db, t):
    db.table(t).create_index("by_email", on="email:str", scope="global", unique=True)
    lookup = {"table": t, "index": "by_email", "prefix": values("ada@example.com")}
    nobody = stub.Query(kv.QueryRequest(**lookup, for_transaction=True))
    assert not nobody.rows

    stub.Put(put(t, {"id": 1, "email": "ada@example.com"}))
    assert conflicts(stub, transaction(put(t, {"id": 21}), after=[nobody]))
    found = stub.Query(kv.QueryRequest(**lookup, for_transaction=True))
    assert ids(found) == ids(stub.Query(kv.QueryRequest(**lookup))) == [1]
    stub.Transact(transaction(put(t, {"id": 21}), after=[found]))

    taken = refused("FAILED_PRECONDITION", stub.Put, put(t, {"id": 11, "email": "ada@example.com"}))
    assert (taken.value_taken, "by_email" in taken.message) == (True, True)

    claim = put(t, {"id": 11, "email": "alan@example.com"}, if_absent=True)
    (claim.request_id,) = stub.NewRequestIds(batch(claim)).request_ids
    assert stub.Put(claim) == stub.Put(claim)
