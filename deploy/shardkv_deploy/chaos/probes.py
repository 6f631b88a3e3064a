"""Questions for one process, with none of a client's routing or retries to hide its answer."""

import threading
from collections.abc import Iterator

import grpc

from shardkv import Table
from shardkv_deploy.chaos.row_model import Found, Missing
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import Unavailable
from shardkv_proto.operations import Status
from shardkv_proto.records import StorageId
from shardkv_proto.rows import fields_of, version_of
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.cluster_pb2_grpc import ClusterStub

TIMEOUT_SECONDS = 1.0

_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def read_map(address: str) -> ClusterMap:
    """The map as this process has it."""
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        try:
            whole = next(
                ClusterStub(channel).WatchMap(pb.WatchMapRequest(), timeout=TIMEOUT_SECONDS)
            )
        except (grpc.RpcError, StopIteration):
            raise Unavailable(f"{address} sent no map") from None
    map = ClusterMap()
    map.apply(whole.revision, whole.records)
    return map


def ask(address: str, request: pb.Request, timeout: float = TIMEOUT_SECONDS) -> pb.Reply:
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        answered = threading.Event()

        def requests() -> Iterator[pb.Requests]:
            yield pb.Requests(requests=[request])
            answered.wait()  # A server ends a session once its caller has.

        try:
            for message in ClusterStub(channel).Session(requests(), timeout=timeout):
                for reply in message.replies:
                    return reply
        except grpc.RpcError:
            pass
        finally:
            answered.set()
    raise Unavailable(f"{address} did not answer")


def read_row(
    address: str, node: StorageId, table: Table, key: object, timeout: float = TIMEOUT_SECONDS
) -> Found | Missing:
    """A linearizable read of a row's `value` from this very node, primary or not."""
    gets = pb.Gets(positions=[table.schema.position([key])])
    reply = ask(
        address, pb.Request(id=1, node=node, layout=table.record.layout, gets=gets), timeout
    )
    if reply.status != Status.OK or reply.statuses[0] != Status.OK:
        raise Unavailable(f"{address} refused: {reply.message or reply.values[0].decode()}")
    stored = reply.values[0]
    return Found(fields_of(stored)["value"], version_of(stored)) if stored else Missing()
