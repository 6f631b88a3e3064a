"""Undoing a mistake: cloning a table as it was, and giving the clone the table's name."""

import os

from shardkv.internal.connection import Connection
from shardkv_proto.admin import RenameTable
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import InvalidRequest


async def rename(connection: Connection, name: str, new: str, swap: bool) -> None:
    _check_new_name(new)
    await connection.catch_up()
    table = await connection.table(name)
    command = RenameTable(table.id, new, os.urandom(8).hex(), connection.feed.map.revision, swap)
    await connection.see((await connection.admin(command)).revision)


def _check_new_name(new: object) -> None:
    if not isinstance(new, str):
        raise InvalidRequest(f"a table's name is a string, unlike {new!r}")
    check_name("table", new)
