"""The commands that a caller's requests for plans amount to."""

import getpass
import os
import socket
from typing import cast

from shardkv.internal.requests import drafts
from shardkv.internal.tables import create_command
from shardkv.values import Key, LayoutOptions, TableOptions
from shardkv_proto.admin import RekeyTable, SaltKey
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table


def new_token() -> str:
    """Tells the controller that a command is a retry, and not another."""
    return os.urandom(8).hex()


def operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # As in a container that runs under a bare uid.
        user = str(os.getuid())
    return f"{user[:48]}@{socket.gethostname()[:64]}"


def salt_command(table: Table, key: Key, buckets: int) -> SaltKey:
    schema, values = table.schema, drafts.key_values(key)
    if schema.hashed and len(values) != len(schema.hashed):
        raise InvalidRequest(f"give the hash key, ({', '.join(map(str, schema.hashed))})")
    return SaltKey(table.name, schema.prefix(values), buckets, new_token(), operator())


def rekey_command(name: str, options: LayoutOptions) -> RekeyTable:
    if unknown := options.keys() - LayoutOptions.__annotations__.keys():
        raise TypeError(f"a new key has no option {min(unknown)!r}")
    wanted = create_command(name, cast(TableOptions, options))
    return RekeyTable(
        table=name,
        schema=wanted.schema,
        token=new_token(),
        who=operator(),
        partitions=wanted.partitions,
        partitions_per_node=wanted.partitions_per_node,
        split_bytes=wanted.split_bytes,
        split_at=wanted.split_at,
    )
