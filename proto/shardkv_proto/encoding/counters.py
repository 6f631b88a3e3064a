"""Counters: rows that only take adds, and so can be kept as stripes that a read sums.

No node sees a total, so each of N stripes is held to one Nth of a row's limits. Then every sum of
them is a row that can be read, exported and stored again.
"""

import math
import reprlib
from collections.abc import Iterable
from typing import Any

from shardkv_proto.encoding.rows import (
    decode_fields,
    encode_fields,
    fields_of,
    stored_row,
    version_of,
)
from shardkv_proto.encoding.salts import salt_of, unsalted
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.tree import Add, Update
from shardkv_proto.limits import INT_MAX, ROW_BYTES_MAX
from shardkv_proto.records import Table

_FLOAT_MAX = 1e308  # Short of the largest, so that rounding cannot make a total infinite.


def amounts_of(schema: Schema, fields: dict[str, Any]) -> dict[str, Any]:
    key = schema.names
    return {name: amount for name, amount in fields.items() if name not in key}


def only_counts(update: Update) -> bool:
    """Whether it just adds ints and floats to top-level fields, as stripes can in any order."""
    return bool(update.actions) and all(
        isinstance(action, Add)
        and len(action.path.steps_in({})) == 1
        and type(action.amounts[0].decode()) in (int, float)
        for action in update.actions
    )


def total_of(schema: Schema, stripes: Iterable[bytes]) -> bytes:
    """One stored row from a counter's stored stripes. Empty bytes stand for an absent one."""
    present = sorted(filter(None, stripes))  # A sum of floats depends on the order.
    if len(present) < 2:
        return b"".join(present)
    total = fields_of(present[0])
    for fields in map(fields_of, present[1:]):
        total |= {name: total.get(name, 0) + n for name, n in amounts_of(schema, fields).items()}
    return stored_row(max(map(version_of, present)), encode_fields(total))


def check_stripe(table: Table, position: bytes, body: bytes) -> None:
    """Refuse a row that is too large to be one stripe of its counter, if that is striped."""
    salt = salt_of(table.salts, unsalted(table.salts, position)) if table.counters else None
    if not salt:
        return
    count = len(salt.buckets)
    bytes_max, int_max, float_max = ROW_BYTES_MAX // count, INT_MAX // count, _FLOAT_MAX / count
    if len(body) > bytes_max:
        raise _overfull(table, position, count, f"{bytes_max:,} bytes")
    for name, amount in amounts_of(table.schema, decode_fields(body)).items():
        if type(amount) is int and abs(amount) > int_max:
            raise _overfull(table, position, count, f"±{int_max:,} in {reprlib.repr(name)}")
        if type(amount) is float and float_max < abs(amount) < math.inf:
            raise _overfull(table, position, count, f"±{float_max:g} in {reprlib.repr(name)}")


def _overfull(table: Table, position: bytes, count: int, limit: str) -> InvalidRequest:
    counter = ", ".join(map(str, table.schema.decode(position)))
    return InvalidRequest(
        f"with {count} stripes, counter ({counter}) holds at most {limit} in each, so that its "
        "total fits a row; it needs fewer buckets"
    )


def striped(table: Table, positions: Iterable[bytes]) -> list[bytes]:
    """For each position that is a stripe, the plain position of its counter."""
    if not (table.counters and table.salts):
        return []
    plain = (unsalted(table.salts, position) for position in positions)
    return [position for position in plain if salt_of(table.salts, position)]
