"""Checking writes. Any program can call a node, and a malformed row must not reach the log."""

from collections.abc import Sequence

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expiry import EXPIRY_MS_MAX, KEEP, TTL_MS_MAX
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.limits import (
    ATOMIC_BYTES_MAX,
    ATOMIC_WRITES_MAX,
    BATCH_BYTES_MAX,
    BATCH_ITEMS_MAX,
    INT_MAX,
)
from shardkv_proto.operations import REQUEST_ID_BYTES, UNCONDITIONAL, Kind, Write
from shardkv_proto.ranges import Erase
from shardkv_proto.rows import (
    HEADER,
    decode_fields,
    encode_row,
    expiry_of,
    has_own_expiry,
    stored_row,
    version_of,
)
from shardkv_proto.schema import Schema

_PUT, _ERASE = int(Kind.PUT), int(Kind.ERASE)


def check_request(schema: Schema, request_id: bytes, writes: Sequence[Write], atomic: bool) -> None:
    """What is asked of the writes together. Each must pass `check_write` too."""
    if len(request_id) != REQUEST_ID_BYTES:
        raise InvalidRequest(f"a request id is {REQUEST_ID_BYTES} bytes long")
    size = sum(write.size_bytes for write in writes)
    if not 1 <= len(writes) <= BATCH_ITEMS_MAX or size > 2 * BATCH_BYTES_MAX:
        raise InvalidRequest(f"a request holds 1 to {BATCH_ITEMS_MAX} writes, within 4 MiB")
    if len({write.ordinal for write in writes}) < len(writes):
        raise InvalidRequest("two writes of one request have the same ordinal")
    if (atomic or len(writes) > 1) and _ERASE in [write.kind for write in writes]:
        raise InvalidRequest("a step of a range deletion goes alone")
    if atomic:
        if not schema.hashed:
            raise InvalidRequest("an atomic batch needs a hash key, which a range table lacks")
        if len(writes) > ATOMIC_WRITES_MAX or size > ATOMIC_BYTES_MAX:
            raise InvalidRequest(f"the atomic batch limit is {ATOMIC_WRITES_MAX} writes and 2 MiB")
        if any(write.returns_old for write in writes):
            raise InvalidRequest("the writes of an atomic batch cannot return the old rows")
        if len({schema.decode(write.position)[: len(schema.hashed)] for write in writes}) > 1:
            raise InvalidRequest("the writes of an atomic batch must share one hash key")


def check_write(schema: Schema, write: Write) -> None:
    if write.if_version < UNCONDITIONAL:
        raise InvalidRequest(f"{write.if_version} is not a version")
    if not KEEP <= write.ttl_ms <= TTL_MS_MAX:
        raise InvalidRequest(f"{write.ttl_ms} ms is not a time to live")
    if write.expires_ms and (write.ttl_ms or not 0 < write.expires_ms <= EXPIRY_MS_MAX):
        raise InvalidRequest(f"{write.expires_ms} ms is not a time to expire at")
    if write.where:
        compile_where(write.where)
    if write.kind == _PUT:
        position = _position_of(schema, write.body)
    elif write.kind == Kind.LOAD and write.body:
        version, body = version_of(write.body), write.body[HEADER.size :]
        if not (body and 0 < version <= INT_MAX // 2) or not _has_header(write.body):
            raise InvalidRequest("the row to load has no valid version")
        position = _position_of(schema, body)
    elif write.kind in (Kind.DELETE, Kind.UPDATE, Kind.LOAD):
        position = schema.position(schema.decode(write.position))
        if write.kind == Kind.UPDATE:
            decode_update(schema, write.body)
    elif write.kind == _ERASE:
        if write.if_version != UNCONDITIONAL or write.where:
            raise InvalidRequest("a step of a range deletion has no condition")
        Erase.decode(write.position, write.body)
        return
    else:
        raise InvalidRequest(f"{write.kind} is not a kind of write")
    if position != write.position:
        raise InvalidRequest("the position is not that of the row's key")


def _has_header(stored: bytes) -> bool:
    expiry_ms = expiry_of(stored)
    header = stored_row(version_of(stored), b"", expiry_ms, has_own_expiry(stored))
    return stored.startswith(header) and expiry_ms <= EXPIRY_MS_MAX


def _position_of(schema: Schema, body: bytes) -> bytes:
    position, canonical = encode_row(schema, decode_fields(body))
    if canonical != body:
        raise InvalidRequest("the row is not in the canonical encoding")
    return position
