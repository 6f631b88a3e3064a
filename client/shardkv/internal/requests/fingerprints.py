"""Telling a write's retry from another write that is given its request id.

A node knows only the outcomes in its own partitions, so it cannot always tell. The id that a caller
is given therefore ends in a fingerprint of the write: hashes of its table, its content, the key's
columns and the key. None rests on positions, which a salt or a rekey changes.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from msgspec.msgpack import encode
from msgspec.structs import replace
from xxhash import xxh32_hexdigest

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.decimals import normal_decimal
from shardkv_proto.encoding.rows import decode_fields
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Kind, Write
from shardkv_proto.records import Table

_PART_CHARACTERS = 8


class _Parts(NamedTuple):
    table: str
    content: str
    columns: str
    key: str


def table_id(map: ClusterMap, table: Table) -> int:
    """A handle follows its name."""
    return map.tables.get(table.name, table).id


def fingerprint(writes: Sequence[tuple[int, Schema, Write]]) -> str:
    """Of one write, or of all those of a transaction. Each comes with its table's id and key."""
    tables, *others = zip(*(_parts(*each) for each in writes), strict=True)
    parts = sorted(set(tables)), *others
    return "".join(xxh32_hexdigest(encode(part, order="sorted")) for part in parts)


def misuse(given: str, actual: str) -> InvalidRequest | None:
    """How writes with the `actual` fingerprint differ from those that had the `given` one."""
    starts = range(0, len(_Parts._fields) * _PART_CHARACTERS, _PART_CHARACTERS)
    was, now = (
        _Parts(*(each[at : at + _PART_CHARACTERS] for at in starts)) for each in (given, actual)
    )
    if was.table != now.table:
        other = "a write to another table"
    elif was.columns == now.columns and was.key != now.key:  # A rekey gives rows other keys.
        other = "a write to another row"
    elif was.content != now.content:
        other = "another kind of write, or one with other values or conditions"
    else:
        return None
    return InvalidRequest(
        f"the request id is that of {other}: repeat exactly the call that gave you the id"
    )


def _parts(table: int, schema: Schema, write: Write) -> tuple[object, ...]:
    """What `_Parts` has the hashes of."""
    content = table, replace(write, ordinal=0, position=b"", body=b""), _values(schema, write)
    columns = {column.name: column.type for column in schema.columns}
    key = None
    if write.kind != Kind.ERASE:
        key = dict(zip(schema.names, schema.decode(write.position), strict=True))
    return table, content, columns, key


def _values(schema: Schema, write: Write) -> object:
    if write.kind == Kind.PUT:
        fields = decode_fields(write.body).items()
        return {name: _number(value) for name, value in fields}
    if write.kind == Kind.UPDATE:
        update = decode_update(schema, write.body)
        return sorted(map(encode, update.actions)), update.upsert
    return write.body


def _number(value: object) -> object:
    """A rekey can make a number a float or a decimal key, and so change its spelling."""
    if type(value) is Decimal:
        value = (
            int(value)
            if value == int(value) and value.copy_abs() <= INT_MAX
            else normal_decimal(value)
        )
    return float(value) if type(value) is int and float(value) == value else value
