"""Creating a table, unless the one that a caller asked for exists already."""

from shardkv.internal.connection import Connection
from shardkv.values import TableOptions
from shardkv_proto.admin import Created, CreateTable
from shardkv_proto.encoding.expiry import format_ttl
from shardkv_proto.errors import ConditionFailed
from shardkv_proto.records import Table


async def create(
    connection: Connection, command: CreateTable, options: TableOptions, exist_ok: bool
) -> Created:
    """It looks before it asks, so that a token that may create nothing can still find its table."""
    if exist_ok and (found := await _find(connection, command, options)):
        return found
    try:
        created = await connection.admin(command)
    except ConditionFailed:
        if exist_ok and (found := await _find(connection, command, options)):
            return found
        raise
    await connection.see(created.revision)
    return created


async def _find(
    connection: Connection, command: CreateTable, options: TableOptions
) -> Created | None:
    await connection.catch_up()
    map = connection.feed.map
    if (table := map.tables.get(command.name)) is None:
        return None
    check_matches(table, len(map.partitions_of(table)), command, options)
    return Created(map.revision, table, [])


def check_matches(
    table: Table, partitions: int, command: CreateTable, options: TableOptions
) -> None:
    """Options that were left out match anything. So do split points, which only start it off."""
    exists = f"table {table.name!r} already exists"
    if (table.schema, table.counters) != (command.schema, command.counters):
        raise ConditionFailed(f"{exists}, with another key")
    found = []
    if options.get("ttl") is not None and table.ttl_ms != (command.ttl_ms or 0):
        found.append(f"its time to live is {_ttl(table.ttl_ms)}, not {_ttl(command.ttl_ms)}")
    if command.history_ms not in (None, table.history_ms):
        found.append(f"its history is {_ttl(table.history_ms)}, not {_ttl(command.history_ms)}")
    if command.replicas not in (None, table.replicas):
        found.append(f"its number of replicas is {table.replicas}, not {command.replicas}")
    policy = table.partitioning
    fixed = partitions if policy.policy == "fixed" else None
    has = _partitioning(fixed, policy.per_node, policy.split_bytes)
    asked = _partitioning(command.partitions, command.partitions_per_node, command.split_bytes)
    if asked not in ("", has):
        found.append(f"its partitions are {has}, not {asked}")
    if found:
        raise ConditionFailed(
            f"{exists}, and its options differ: {'; '.join(found)}. "
            "Leave an option out to accept whatever the table has"
        )


def _ttl(ms: int | None) -> str:
    return format_ttl(ms) if ms else "unlimited"


def _partitioning(fixed: int | None, per_node: int | None, split_bytes: int | None) -> str:
    if fixed:
        return f"fixed at {fixed:,}"
    if per_node:
        return f"{per_node:,} for each node"
    return f"split at {split_bytes:,} bytes" if split_bytes else ""
