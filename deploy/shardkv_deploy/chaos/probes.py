"""Questions for one process, with none of a client's routing or retries to hide its answer."""

import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc

from shardkv import Table
from shardkv_deploy.chaos.row_model import Found, Missing
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.records import Node
from shardkv_proto.rows import fields_of, version_of
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.cluster_pb2_grpc import ClusterStub

TIMEOUT_SECONDS = 1.0
MAP_SECONDS = 30.0

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def read_map(address: str) -> ClusterMap:
    """The map as this process has it. During a cut, a new connection waits to be traced."""
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        try:
            whole = next(ClusterStub(channel).WatchMap(pb.WatchMapRequest(), timeout=MAP_SECONDS))
        except (grpc.RpcError, StopIteration):
            raise Unavailable(f"{address} sent no map") from None
    map = ClusterMap()
    map.apply(whole.revision, whole.records)
    return map


class Probe:
    """Asks one node, primary or not. Its connection is kept, so a cut finds it already open."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._stub = ClusterStub(grpc.insecure_channel(node.address, _OPTIONS))

    def read(self, table: Table, key: object) -> Found | Missing:
        """A linearizable read of a row's `value`."""
        gets = pb.Gets(positions=[table.schema.position([key])])
        reply = self.ask(pb.Request(id=1, node=self.node.id, layout=table.record.layout, gets=gets))
        if reply.status != Status.OK or reply.statuses[0] != Status.OK:
            raise Unavailable(f"refused: {reply.message or reply.values[0].decode()}")
        stored = reply.values[0]
        return Found(fields_of(stored)["value"], version_of(stored)) if stored else Missing()

    def ask(self, request: pb.Request) -> pb.Reply:
        answered = threading.Event()

        def requests() -> Iterator[pb.Requests]:
            yield pb.Requests(requests=[request])
            answered.wait()  # A server ends a session once its caller has.

        try:
            with suppress(grpc.RpcError):
                for message in self._stub.Session(requests(), timeout=TIMEOUT_SECONDS):
                    if message.replies:
                        return message.replies[0]
        finally:
            answered.set()
        raise Unavailable("no answer")
