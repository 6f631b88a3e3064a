"""What a read or write is answered with. `cluster.proto` describes the fields, under `Reply`."""

from collections.abc import Sequence

from msgspec import Struct

from shardkv_proto.operations import Status


class Answer(Struct, frozen=True, gc=False):
    status: int = Status.OK
    message: str = ""
    statuses: Sequence[int] = ()
    values: Sequence[bytes] = ()
    versions: Sequence[int] = ()
    positions: Sequence[bytes] = ()
    resume: bytes = b""
    count: int = 0
    clock_ms: int = 0


UNKNOWN_LAYOUT = Answer(Status.RETRY, "the node has not heard of the table")
