"""Deadlines and servers that stop, on a cluster of its own."""

import grpc
import pytest

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.v1 import kv_pb2 as kv
from shardkv_proto.v1.kv_pb2_grpc import KvStub
from tests.grpc.calling import DIRECT, action, batch, plain, refused, update


def test_a_caller_outlives_its_deadline_and_its_server():
    with temporary_cluster(nodes=1) as cluster, cluster.connect() as db:
        db.create_table("t", hash="id:int", partitions=1, replicas=1)
        router, node = (
            KvStub(grpc.insecure_channel(cluster.address_of(name), DIRECT))
            for name in ("router1", "node1")
        )
        add = update("t", 1, action("add", "n", 1), upsert=True)
        node.Update(add)
        feed = router.Changes(kv.ChangesRequest(tables=["t"], follow=True))
        held = router.HoldSnapshot(kv.SnapshotRequest(tables=["t"]))
        cursor, _ = next(feed).cursor, next(held)

        (add.request_id,) = router.NewRequestIds(batch(add)).request_ids
        cluster.freeze("node1")
        with pytest.raises(grpc.RpcError) as raised:
            router.Update(add, timeout=0.3)
        cluster.thaw("node1")
        assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert plain(node.Update(add).row) == {"id": 1, "n": 2}

        cluster.stop("router1")
        for stream in (feed, held):
            assert "stopping" in refused("UNAVAILABLE", lambda call: call, stream).message
        replies = node.Changes(kv.ChangesRequest(tables=["t"], cursor=cursor))
        assert [plain(each.new_row)["n"] for reply in replies for each in reply.changes] == [2]
