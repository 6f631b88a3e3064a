"""The commands that a caller's requests for plans amount to."""

from typing import cast

from shardkv.internal.commands import idempotency_token, operator
from shardkv.internal.requests import drafts
from shardkv.internal.tables import create_command
from shardkv.values import Key, LayoutOptions, TableOptions
from shardkv_proto.admin import RekeyTable, SaltKey
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table


def salt_command(table: Table, key: Key, buckets: int) -> SaltKey:
    schema, values = table.schema, drafts.key_values(key)
    if schema.hashed and len(values) != len(schema.hashed):
        raise InvalidRequest(f"give the hash key, ({', '.join(map(str, schema.hashed))})")
    return SaltKey(table.name, schema.prefix(values), buckets, idempotency_token(), operator())


def rekey_command(name: str, options: LayoutOptions) -> RekeyTable:
    if unknown := options.keys() - LayoutOptions.__annotations__.keys():
        raise TypeError(f"a new key has no option {min(unknown)!r}")
    wanted = create_command(name, cast(TableOptions, options))
    return RekeyTable(
        table=name,
        schema=wanted.schema,
        token=idempotency_token(),
        who=operator(),
        partitions=wanted.partitions,
        partitions_per_node=wanted.partitions_per_node,
        split_bytes=wanted.split_bytes,
        split_at=wanted.split_at,
    )
