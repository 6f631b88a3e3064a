"""Errors as gRPC statuses, and as the `Failure` that tells a program the rest."""

from typing import NamedTuple

import grpc

from shardkv_gateway.grpc.values import omit_row, rough_size, write_row
from shardkv_gateway.tokens import Refusal
from shardkv_proto import errors
from shardkv_proto.v1 import kv_pb2 as kv

# A status travels in headers, of which clients take 8 KiB. Escaping can triple the message, which
# the details hold twice more.
_MESSAGE_BYTES_MAX = 500
_ROW_BYTES_MAX = 2 << 10

_TRAILER = "grpc-status-details-bin"
_TYPE_URL = f"type.googleapis.com/{kv.Failure.DESCRIPTOR.full_name}"  # As every `Any` spells it.


class Unauthenticated(errors.Denied):
    """It is the token that is refused, and not its role."""


class WrongRelease(errors.Error):
    """The caller names a protocol that this server does not speak."""


_Code, _Kind = grpc.StatusCode, kv.Failure
_MEANINGS: dict[type, tuple[grpc.StatusCode, kv.Failure.Kind.ValueType]] = {
    errors.Error: (_Code.UNKNOWN, _Kind.KIND_UNSPECIFIED),
    errors.InvalidRequest: (_Code.INVALID_ARGUMENT, _Kind.INVALID_REQUEST),
    errors.NotFound: (_Code.NOT_FOUND, _Kind.NOT_FOUND),
    errors.ConditionFailed: (_Code.FAILED_PRECONDITION, _Kind.CONDITION_FAILED),
    errors.Conflict: (_Code.ABORTED, _Kind.CONFLICT),
    errors.Unavailable: (_Code.UNAVAILABLE, _Kind.UNAVAILABLE),
    errors.OutcomeUnknown: (_Code.UNKNOWN, _Kind.OUTCOME_UNKNOWN),
    errors.HistoryGone: (_Code.OUT_OF_RANGE, _Kind.HISTORY_GONE),
    errors.Denied: (_Code.PERMISSION_DENIED, _Kind.DENIED),
    errors.PartialWrite: (_Code.UNKNOWN, _Kind.PARTIAL_WRITE),
    Unauthenticated: (_Code.UNAUTHENTICATED, _Kind.DENIED),
    WrongRelease: (_Code.FAILED_PRECONDITION, _Kind.DENIED),
}
_REFUSALS = {
    "release": WrongRelease,
    "token": Unauthenticated,
    "role": errors.Denied,
    "stale": errors.Unavailable,
}


class Status(NamedTuple):
    code: grpc.StatusCode
    message: str
    trailers: tuple[tuple[str, bytes], ...]


def error_of(refusal: Refusal) -> errors.Error:
    return _REFUSALS[refusal.cause](refusal.reason)


def failure_of(error: errors.Error) -> kv.Failure:
    """All but the row."""
    message = str(error)[:_MESSAGE_BYTES_MAX].encode(errors="replace")[:_MESSAGE_BYTES_MAX]
    failure = kv.Failure(
        kind=_meaning(error)[1], message=message.decode(errors="ignore"), index=error.index
    )
    match error:
        case errors.ConditionFailed():
            failure.value_taken = error.code == errors.TAKEN
        case errors.OutcomeUnknown():
            failure.request_id = error.request_id or ""
        case errors.HistoryGone():
            failure.earliest_version = error.version
        case errors.PartialWrite():
            failure.deleted = error.applied
    return failure


def status_of(error: errors.Error) -> Status:
    code, failure = _meaning(error)[0], failure_of(error)
    if isinstance(error, errors.ConditionFailed) and (row := error.row) is not None:
        if may_fit := rough_size(row) <= _ROW_BYTES_MAX:
            write_row(failure.row, row)
        if not may_fit or failure.row.ByteSize() > _ROW_BYTES_MAX:
            omit_row(failure.row, row.version, row.expiry_ms)
    details = kv.StatusDetails(code=code.value[0], message=failure.message)
    details.details.add(type_url=_TYPE_URL, failure=failure)
    return Status(code, failure.message, ((_TRAILER, details.SerializeToString()),))


def _meaning(error: errors.Error) -> tuple[grpc.StatusCode, kv.Failure.Kind.ValueType]:
    return next(_MEANINGS[kind] for kind in type(error).__mro__ if kind in _MEANINGS)
