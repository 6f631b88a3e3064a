"""A row as a transaction's own writes leave it, worked out as the nodes will at the commit."""

from collections.abc import Sequence

from msgspec.structs import replace

from shardkv.internal.retry import error_of
from shardkv_proto import evaluation
from shardkv_proto.encoding.expiry import KEEP
from shardkv_proto.encoding.rows import expiry_of, fields_of, is_due
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.operations import UNCONDITIONAL, Detail, Kind, Outcome, Write
from shardkv_proto.records import Table

NO_VERSION = 0  # Of a row that has yet to be committed.


def replaces(write: Write) -> bool:
    """Whether the row that it leaves has nothing to do with the one that it finds."""
    is_conditional = write.where or write.if_version != UNCONDITIONAL
    return write.kind != Kind.UPDATE and write.ttl_ms != KEEP and not is_conditional


def after_writes(table: Table, stored: bytes, writes: Sequence[Write], now_ms: int) -> bytes:
    """Empty for no row. If one of the writes fails, this raises what the commit would."""
    for write in writes:
        try:
            result = _after(table, stored, write, now_ms)
        except InvalidRequest as error:
            result = evaluation.invalid(error)
        if isinstance(result, Outcome):
            detail = replace(result.detail or Detail(), index=write.ordinal)
            raise error_of(replace(result, detail=detail))
        stored = result
    return stored


def _after(table: Table, old: bytes, write: Write, now_ms: int) -> bytes | Outcome:
    fields = fields_of(old) if old else {}
    if failure := evaluation.unmet(write, old, fields):
        return failure
    if write.kind == Kind.DELETE:
        return b""
    body = write.body if write.kind == Kind.PUT else evaluation.updated(table.schema, write, fields)
    if body is None:
        return evaluation.NOT_FOUND
    new = evaluation.stored(table, NO_VERSION, body, write, old, now_ms)
    if old and expiry_of(new) == expiry_of(old):  # A node found it alive, and will look again.
        return new
    return b"" if is_due(new, now_ms, table.ttl_field) else new
