"""Counters: rows that only take adds, and so can be kept as stripes that a read sums."""

from collections.abc import Iterable

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.operations import Change
from shardkv_proto.rows import encode_fields, fields_of, stored_row, version_of
from shardkv_proto.schema import Schema


def total_of(schema: Schema, stripes: Iterable[bytes]) -> bytes:
    """One stored row from a counter's stored stripes. Empty bytes stand for an absent one."""
    present = sorted(filter(None, stripes))  # A sum of floats depends on the order.
    if len(present) < 2:
        return b"".join(present)
    total, key = fields_of(present[0]), schema.names
    try:
        for fields in map(fields_of, present[1:]):
            amounts = {name: amount for name, amount in fields.items() if name not in key}
            total = Change.of(add=amounts).apply(total)
        return stored_row(max(map(version_of, present)), encode_fields(total))
    except InvalidRequest as error:  # It stops a whole scan, so say which counter to mend.
        counter = ", ".join(str(total[name]) for name in key)
        raise InvalidRequest(f"in the total of counter ({counter}), {error}") from None
