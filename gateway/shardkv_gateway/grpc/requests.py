"""Decoding requests, and the options that several of them share.

A decoded request can take fifty times its size, so none is kept while its call waits.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.wrappers_pb2 import StringValue

from shardkv.internal.history.instants import At
from shardkv.values import RangeOptions
from shardkv_gateway.grpc.expressions import check_count, read_where
from shardkv_gateway.grpc.values import read_column, read_key, read_time
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import ROW_BYTES_MAX
from shardkv_proto.v1 import kv_pb2 as kv

ITEMS_MAX = 1_000  # The keys, writes or tables of one request.
BOUNDS = ("gt", "gte", "lt", "lte", "starts_with")

_SLACK_BYTES = 1 << 10  # For what a request holds beside its row.

M = TypeVar("M", bound=Message)


def _batch_class() -> Any:
    """`message Batch { repeated bytes writes = 1; }`, which leaves each write undecoded."""
    file, field = (
        descriptor_pb2.FileDescriptorProto(name="batch"),
        descriptor_pb2.FieldDescriptorProto,
    )
    file.message_type.add(name="Batch").field.add(
        name="writes", number=1, type=field.TYPE_BYTES, label=field.LABEL_REPEATED
    )
    (pool := DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Batch"))


_Batch = _batch_class()


def decode(kind: type[M], data: bytes) -> M:
    """Refuses what no row could fill, before decoding spends time and memory on each value.

    The densest values, such as nulls, end in a zero byte. Each zero stands for a byte of the row.
    """
    if len(data) > ROW_BYTES_MAX and data.count(0) > ROW_BYTES_MAX + _SLACK_BYTES:
        raise InvalidRequest(
            f"the request is {len(data):,} bytes, and holds more than the row limit of 1 MiB"
        )
    return _parse(kind, data)


def split_writes(data: bytes) -> tuple[list[bytes], bytes]:
    """Each `Write` of a request, to be decoded in its turn, and the rest of the request."""
    batch = _parse(_Batch, data)
    check_count(batch.writes, ITEMS_MAX, "the request", "writes")
    writes = list(batch.writes)
    batch.ClearField("writes")
    return writes, batch.SerializeToString()


def table_name(data: bytes) -> str:
    return _parse(StringValue, data).value  # It is field 1 of each request that has one.


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(
            "the request is malformed, or is nested too deeply: kv.proto defines it"
        ) from None


def key_in(schema: Schema, values: Sequence[kv.Value]) -> list[Any]:
    if len(values) != len(schema.columns):
        raise schema.wrong_arity(len(values))
    return read_key(values)


def range_of(request: kv.ScanRequest | kv.QueryRequest | kv.DeleteRangeRequest) -> RangeOptions:
    return RangeOptions(
        prefix=read_key(request.prefix),
        gt=read_column(request.gt),
        gte=read_column(request.gte),
        lt=read_column(request.lt),
        lte=read_column(request.lte),
        starts_with=read_column(request.starts_with),
        where=read_where(request.where),
    )


def instant_of(
    request: kv.GetRequest | kv.GetManyRequest | kv.ScanRequest | kv.SnapshotRequest,
) -> At | None:
    return read_instant(request.at) if request.HasField("at") else None


def read_instant(at: kv.At) -> At:
    match at.WhichOneof("kind"):
        case "version":
            return at.version
        case "time":
            return read_time(at.time)
        case "ago":
            try:
                return at.ago.ToTimedelta()
            except (ValueError, OverflowError) as error:
                raise InvalidRequest(f"a duration is malformed: {error}") from None
    raise InvalidRequest("an instant needs a version, a time, or how long ago it was")
