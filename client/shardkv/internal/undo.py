"""Undoing a mistake: cloning a table as it was, and giving the clone the table's name."""

from shardkv.internal.backups.loading import Restorer, check_vacant
from shardkv.internal.backups.saving import intervals_of, origins_of, pages
from shardkv.internal.backups.workers import OnProgress
from shardkv.internal.commands import idempotency_token
from shardkv.internal.connection import Connection
from shardkv.internal.history.instants import At
from shardkv.internal.history.snapshots import snapshot
from shardkv_proto.admin import RenameTable
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import ConditionFailed, InvalidRequest
from shardkv_proto.records import Table


async def clone(
    connection: Connection, name: str, new: str, at: At | None, progress: OnProgress | None
) -> tuple[Table, list[str]]:
    """A restore from a snapshot. Returns the new table, and warnings.

    The unfinished table rests on the snapshot's hold, so the controller drops it if we die.
    """
    _check_new_name(new)
    await connection.catch_up()
    if (await connection.table(name)).restoring:
        raise ConditionFailed(f"table {name!r} is still being restored or cloned")
    check_vacant(new, connection.feed.map.tables.get(new))
    dispatcher = connection.dispatcher
    async with snapshot(connection, [name], at) as instant:
        assert instant._hold
        await instant._hold.make()
        (origin,) = await origins_of(dispatcher, instant)
        pieces = [pages(dispatcher, origin, interval) for interval in intervals_of(origin)]
        async with Restorer(connection, None, progress, instant._hold.id) as restorer:
            _, warnings = await restorer.load(origin, new, pieces)
    return await connection.table(new), warnings


async def rename(connection: Connection, name: str, new: str, swap: bool) -> None:
    _check_new_name(new)
    await connection.catch_up()
    table = await connection.table(name)
    command = RenameTable(table.id, new, idempotency_token(), connection.feed.map.revision, swap)
    await connection.see((await connection.admin(command)).revision)


def _check_new_name(new: object) -> None:
    if not isinstance(new, str):
        raise InvalidRequest(f"a table's name must be a string, not {new!r}")
    check_name("table", new)
