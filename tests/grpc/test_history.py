"""Snapshots, reads of the past and the change feed."""

from google.protobuf.duration_pb2 import Duration

from shardkv_proto.admin import GetHistory
from shardkv_proto.v1 import kv_pb2 as kv
from tests.grpc.calling import (
    action,
    delete,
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
)
from tests.waiting import wait_until


def summary(change):
    rows = [
        plain(getattr(change, f)) if change.HasField(f) else None for f in ("old_row", "new_row")
    ]
    return kv.Change.Kind.Name(change.kind), *map(plain, change.key), *rows


def changes_in(replies):
    return (change for reply in replies for change in reply.changes)


def test_a_snapshot_reads_the_same_at_any_server(stub, other, t):
    store(stub, t, [{"id": n} for n in (1, 11, 21)])
    snapshot = stub.Snapshot(kv.SnapshotRequest(tables=[t]))
    stub.DeleteRange(kv.DeleteRangeRequest(table=t, everything=True))
    for at in (kv.At(version=snapshot.version), kv.At(time=snapshot.time)):
        assert row_at(other, t, 11, at=at) == {"id": 11}
        (reply,) = other.GetMany(get_many(t, [21, 1], at=at))
        assert [plain(each.row) for each in reply.results] == [{"id": 21}, {"id": 1}]
        assert ids(*pages(other.Scan, kv.ScanRequest(table=t, at=at, limit=2))) == [1, 11, 21]
        assert other.Count(kv.ScanRequest(table=t, at=at)).count == 3
        assert other.Snapshot(kv.SnapshotRequest(tables=[t], at=at)) == snapshot


def test_an_instant_that_cannot_be_read_is_refused(stub, t):
    long_ago = kv.At(ago=Duration(seconds=3600))
    gone = refused("OUT_OF_RANGE", stub.Get, get(t, 1, at=long_ago))
    assert gone.kind == kv.Failure.HISTORY_GONE
    assert row_at(stub, t, 1, at={"version": gone.earliest_version}) is None
    feed = kv.ChangesRequest(tables=[t], since=long_ago)
    assert refused("OUT_OF_RANGE", stub.Changes, feed).earliest_version == gone.earliest_version
    for options, expected in [
        ({"at": {}}, "needs a version"),
        ({"at": {"version": 1 << 62}}, "future"),
        ({"at": {"version": 1 << 63}}, "version"),
        ({"at": {"ago": Duration(seconds=1 << 62)}}, "malformed"),
        ({"at": {"time": {"seconds": 1 << 62}}}, "malformed"),
        ({"at": long_ago, "stale": True}, "not both"),
    ]:
        assert expected in invalid(stub.Get, get(t, 1, **options))


def test_a_snapshot_is_held_until_its_call_ends(stub, db, name):
    db.create_table(name, hash="id:int", partitions=1, history="2s")
    stub.Put(put(name, {"id": 1}))
    held = stub.HoldSnapshot(kv.SnapshotRequest(tables=[name]))
    version = next(held).version
    assert row_at(stub, name, 1, at={"version": version}) == {"id": 1}
    assert db.admin(GetHistory(name)).holds == 1
    held.cancel()
    wait_until(lambda: db.admin(GetHistory(name)).holds == 0, timeout=30)  # Before it would lapse.


def test_a_feed_follows_and_goes_on_from_any_cursor_at_any_server(stub, other, t):
    feed = stub.Changes(kv.ChangesRequest(tables=[t], follow=True))
    start = next(feed)
    assert not start.changes
    first = stub.Put(put(t, {"id": 1})).version
    stub.Update(update(t, 1, action("set", "n", 1)))
    stub.Delete(delete(t, 1))
    stub.Put(put(t, {"id": 21}, ttl="1ms"))
    stream = changes_in(feed)
    changes = [next(stream) for _ in range(5)]
    feed.cancel()
    assert list(map(summary, changes)) == [
        ("INSERT", 1, None, {"id": 1}),
        ("UPDATE", 1, {"id": 1}, {"id": 1, "n": 1}),
        ("DELETE", 1, {"id": 1, "n": 1}, None),
        ("INSERT", 21, None, {"id": 21}),
        ("EXPIRE", 21, {"id": 21}, None),
    ]
    assert (changes[0].table, changes[0].version, changes[0].ends_version) == (t, first, True)
    assert changes[0].time.ToMicroseconds() == first

    def rest(**start):
        return list(changes_in(other.Changes(kv.ChangesRequest(tables=[t], **start))))

    assert rest(cursor=start.cursor) == changes
    assert rest(cursor=changes[2].cursor) == changes[3:]
    assert rest(since={"version": first}) == changes[1:]
    assert rest() == []
    assert "malformed" in invalid(stub.Changes, kv.ChangesRequest(tables=[t], cursor=""))
    assert "name the tables" in invalid(stub.Changes, kv.ChangesRequest())


def test_a_feed_ends_when_its_table_is_dropped(stub, db, t):
    feed = stub.Changes(kv.ChangesRequest(tables=[t], follow=True))
    next(feed)
    db.drop_table(t)
    refused("NOT_FOUND", lambda call: call, feed)
