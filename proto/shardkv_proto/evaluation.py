"""What a write does to a row. Nodes decide by it, and a transaction reads its own writes by it."""

from typing import Any

from shardkv_proto.encoding.expiry import DEFAULT_TTL, KEEP, expiry_from_field
from shardkv_proto.encoding.rows import (
    decode_fields,
    encode_fields,
    expiry_of,
    has_own_expiry,
    is_due,
    is_expiry_from_field,
    stored_row,
    version_of,
)
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.versions import FIRST_STAMP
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
    return stored_row(version, body, *_expiry(table, write, kept, now_ms))


def _expiry(table: Table, write: Write, old: bytes | None, now_ms: int) -> tuple[int, bool]:
    """When the new row expires, and whether that is its own rather than the table's."""
    ttl_ms = write.ttl_ms
    if write.expires_ms:
        return write.expires_ms, True
    if ttl_ms not in (DEFAULT_TTL, KEEP):
        return now_ms + ttl_ms if ttl_ms > 0 else 0, True
    if old and (ttl_ms == KEEP or write.kind == _UPDATE or write.if_version > ABSENT):
        is_own = _is_own(table, old)
        # In a reset, a transaction would otherwise write back an expiry that was since replaced.
        if is_own or ((ttl_ms == KEEP or write.kind == _UPDATE) and not table.ttl_reset):
            return expiry_of(old), is_own
    return now_ms + table.ttl_ms if table.ttl_ms else 0, False


def _is_own(table: Table, row: bytes) -> bool:
    """A row from 0.1.0 is not marked, but its own expiry shows if the table's was unlike it."""
    if has_own_expiry(row):
        return True
    first_ms = table.ttl_ms if table.first_ttl_ms is None else table.first_ttl_ms
    return version_of(row) < FIRST_STAMP and bool(expiry_of(row)) != bool(first_ms)


def reset_expiry(table: Table, row: bytes, ttl_ms: int, now_ms: int) -> int | None:
    """A stored row's expiry once its table's rows are given `ttl_ms`. None if it stays as it is.

    It counts from the last write. The versions of 0.1.0 are no times, so its rows count from now.
    """
    if _is_own(table, row) or is_expiry_from_field(row) or is_due(row, now_ms, table.ttl_field):
        return None
    version = version_of(row)
    written_ms = now_ms if version < FIRST_STAMP else min(version // 1000, now_ms)
    expiry_ms = written_ms + ttl_ms if ttl_ms else 0
    return None if expiry_ms == expiry_of(row) else expiry_ms
