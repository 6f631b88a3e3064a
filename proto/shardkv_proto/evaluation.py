"""What a write does to a row. Nodes decide by it, and a transaction reads its own writes by it."""

from typing import Any

from shardkv_proto.encoding.expiry import DEFAULT_TTL, KEEP, expiry_from_field
from shardkv_proto.encoding.rows import (
    decode_fields,
    encode_fields,
    expiry_of,
    has_own_expiry,
    is_expiry_from_field,
    stored_row,
    version_of,
)
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.updates import apply_update, decode_update
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Detail, Kind, Outcome, Status, Write
from shardkv_proto.records import Table

REASON_BYTES_MAX = 1_000  # It may quote a name of any length, and is logged for each write.
NOT_FOUND = Outcome(Status.NOT_FOUND, value=b"there is no such row")

_UPDATE = int(Kind.UPDATE)
_NO_ROW = "does not exist, so it does not meet the condition"


def invalid(error: InvalidRequest) -> Outcome:
    reason = str(error).encode()[:REASON_BYTES_MAX]
    return Outcome(Status.INVALID, 0, reason, 0, Detail(code=error.code) if error.code else None)


def unmet(write: Write, old: bytes | None, fields: dict[str, Any]) -> Outcome | None:
    """The failure of one of its conditions, if any. `fields` are those of the `old` row."""
    expected, actual = write.if_version, version_of(old) if old else ABSENT
    if expected == ABSENT and old:
        return _failed(f"the row already exists, at version {actual}", old)
    if expected not in (UNCONDITIONAL, actual):
        found = f"is at version {actual}" if old else "does not exist"
        return _failed(f"the row {found}, so it is not at version {expected}", old)
    if write.where and (where := compile_where(write.where)) and not where(fields):
        return _failed("the row " + ("does not meet the condition" if old else _NO_ROW), old)
    return None


def _failed(reason: str, old: bytes | None) -> Outcome:
    version, detail = (version_of(old), Detail(old)) if old else (ABSENT, None)
    return Outcome(Status.CONDITION_FAILED, version, reason.encode(), 0, detail)


def updated(schema: Schema, write: Write, fields: dict[str, Any]) -> bytes | None:
    """The body after an update, which uses up `fields`. None if it has no row to change."""
    update = decode_update(schema, write.body)
    if not fields:  # A row that is there has its key.
        if not update.upsert:
            return None
        fields = dict(zip(schema.names, schema.decode(write.position), strict=True))
    return encode_fields(apply_update(update, fields))


def stored(
    table: Table, version: int, body: bytes, write: Write, old: bytes | None, now_ms: int
) -> bytes:
    """A time in the table's TTL field overrules any other expiry, while it is there."""
    if (field := table.ttl_field) and (
        expiry_ms := expiry_from_field(decode_fields(body).get(field), now_ms)
    ):
        return stored_row(version, body, expiry_ms, is_from_field=True)
    kept = None if old and is_expiry_from_field(old) else old
    return stored_row(version, body, *_expiry(table.ttl_ms, write, kept, now_ms))


def _expiry(table_ms: int, write: Write, old: bytes | None, now_ms: int) -> tuple[int, bool]:
    """When the new row expires, and whether that is its own rather than the table's."""
    ttl_ms = write.ttl_ms
    if write.expires_ms:
        return write.expires_ms, True
    if ttl_ms not in (DEFAULT_TTL, KEEP):
        return now_ms + ttl_ms if ttl_ms > 0 else 0, True
    if old and (ttl_ms == KEEP or write.kind == _UPDATE or write.if_version > ABSENT):
        # A row from 0.1.0 is not marked, but its own expiry shows if the table's is unlike it.
        expiry_ms = expiry_of(old)
        is_own = has_own_expiry(old) or bool(expiry_ms) != bool(table_ms)
        if is_own or ttl_ms == KEEP or write.kind == _UPDATE:
            return expiry_ms, is_own
    return now_ms + table_ms if table_ms else 0, False
