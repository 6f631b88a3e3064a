"""Large replies, which a channel with default settings must take, and requests past a limit."""

import pytest

from shardkv_proto.v1 import kv_pb2 as kv
from tests.grpc.calling import (
    action,
    batch,
    get_many,
    ids,
    invalid,
    pages,
    path,
    put,
    refused,
    store,
    update,
    value,
    where,
)

BLOB = b"x" * 700_000


def field(number, body):
    """Of a protobuf message, with its length in four bytes."""
    length = bytes(len(body) >> 7 * at & 127 | 128 * (at < 3) for at in range(4))
    return bytes([number << 3 | 2]) + length + body


def test_large_rows_come_in_several_replies_and_writes_leave_some_out(stub, db, t):
    db.table(t).create_index("by_rank", on="rank:int", scope="global")
    start = stub.Snapshot(kv.SnapshotRequest(tables=[t])).version
    keys = [1, 11, 21, 2, 12, 22, 3, 13]
    store(stub, t, [{"id": n, "rank": rank, "blob": BLOB} for rank, n in enumerate(keys)])

    results = [each for reply in stub.GetMany(get_many(t, [*keys, 9])) for each in reply.results]
    assert [each.row.fields["id"].integer for each in results[:-1]] == keys
    assert not results[-1].HasField("row")
    assert ids(*pages(stub.Query, kv.QueryRequest(table=t, index="by_rank"))) == keys
    assert stub.QueryCount(kv.QueryRequest(table=t, index="by_rank")).count == len(keys)

    outcomes = stub.WriteMany(batch(*(update(t, n, action("add", "n", 1)) for n in keys))).outcomes
    assert all(each.row.version == each.version > start for each in outcomes)
    assert sorted((each.row.omitted, len(each.row.fields)) for each in outcomes) == [
        *[(False, 4)] * 4,
        *[(True, 0)] * 4,
    ]

    replies = stub.Changes(kv.ChangesRequest(tables=[t], since={"version": start}))
    changes = [change for reply in replies for change in reply.changes]
    assert sorted((change.kind, change.key[0].integer) for change in changes) == [
        (kind, key) for kind in (kv.Change.INSERT, kv.Change.UPDATE) for key in sorted(keys)
    ]
    assert all(change.new_row.fields["blob"].binary == BLOB for change in changes)


@pytest.mark.soak
def test_a_change_whose_rows_do_not_fit_together_leaves_out_the_old_one(stub, db, t):
    first = db.table(t).put({"id": 1, "v": [100] * 450_000})
    assert not stub.Update(update(t, 1, action("add", "n", 1))).row.omitted
    replies = stub.Changes(kv.ChangesRequest(tables=[t], since={"version": first}))
    (change,) = [change for reply in replies for change in reply.changes]
    assert change.old_row == kv.Row(version=first, omitted=True)
    assert len(change.new_row.fields["v"].list.items) == 450_000


def test_a_batch_may_hold_more_zeros_than_one_row(stub, t):
    store(stub, t, [{"id": n, "blob": bytes(600_000)} for n in range(2)])


def test_what_is_too_wide_or_too_deep_is_refused_by_name(channel, stub, t):
    table, one = field(1, t.encode()), where("id", "=", 1)
    keyed, leaf = table + field(2, value(1).SerializeToString()), field(2, b"n")

    def nested(depth):
        condition = one.SerializeToString()
        for _ in range(depth):
            condition = field(6, condition) + field(6, one.SerializeToString())
        return table + field(7, condition)

    sums = leaf
    for _ in range(17):
        sums = field(5, field(1, sums) + field(2, sums))
    for method, request, expected in [
        ("Scan", nested(40), "nesting limit"),
        ("Scan", nested(2_000), "nested too deeply"),
        ("Scan", table + field(7, field(6, one.SerializeToString()) * 200_000), "too many"),
        ("Scan", table + field(7, one.SerializeToString()) * 101, "too many"),
        ("Scan", table + b"\x12\0" * 500_000, "a key has up to"),
        ("Scan", table + b"\x62\1a" * 500_000, "500,000 fields"),
        ("Update", keyed + b"\x1a\0" * 500_000, "500,000 actions"),
        (
            "Update",
            keyed + field(3, field(1, b"n") + field(2, b"set") + field(5, sums)),
            "too many",
        ),
        ("GetMany", table + b"\x12\0" * 500_000, "500,000 keys"),
        ("WriteMany", b"\n\0" * 500_000, "500,000 writes"),
        ("Snapshot", b"\n\0" * 500_000, "500,000 tables"),
    ]:
        assert expected in invalid(channel.unary_stream(f"/shardkv.v1.Kv/{method}"), request)
    for condition, expected in [
        (where("id", "in", [None] * 2_501), "2,501 values"),
        (where("a." * 1_000_000 + "a", "=", 1), "steps"),
        (where("", "=", 1, left={"path": path(*"a" * 34)}), "34 steps"),
    ]:
        assert expected in invalid(stub.Count, kv.ScanRequest(table=t, where=[condition]))
    assert "the ttl has" in invalid(stub.Put, put(t, {"id": 1}, ttl="1s" * 1_000_000))


def test_no_method_takes_bytes_that_are_no_request(channel):
    for method in kv.DESCRIPTOR.services_by_name["Kv"].methods:
        call = channel.unary_stream(f"/shardkv.v1.Kv/{method.name}")
        assert "malformed" in invalid(call, b"\xff\xff")


def test_a_long_message_still_fits_a_status(stub):
    assert refused("NOT_FOUND", stub.Get, kv.GetRequest(table="\N{SNOWMAN}" * 5_000)).message
