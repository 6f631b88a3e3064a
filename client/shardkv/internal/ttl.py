"""Changing a table's time to live, and counting beforehand what that would do to its rows."""

from collections import Counter
from dataclasses import dataclass

from shardkv.internal.backups.saving import intervals_of, origins_of, pages
from shardkv.internal.backups.workers import each
from shardkv.internal.connection import Connection
from shardkv.internal.history.snapshots import snapshot
from shardkv_proto.admin import GetClock, SetTtl
from shardkv_proto.encoding.expiry import Ttl, ttl_ms_of
from shardkv_proto.encoding.rows import is_due
from shardkv_proto.errors import Error, InvalidRequest, NotFound, Unavailable
from shardkv_proto.evaluation import reset_expiry
from shardkv_proto.records import Table
from shardkv_proto.requests import Interval


@dataclass(frozen=True, slots=True)
class TtlPreview:
    """Numbers of rows."""

    deleted: int  # At once.
    changed: int  # These get another expiry.
    unchanged: int


async def change(connection: Connection, name: str, ttl: Ttl | None, existing: bool) -> None:
    if type(existing) is not bool:  # The text "false" must not delete rows.
        raise InvalidRequest(f"`existing` must be True or False, not {existing!r}")
    ttl_ms, table = _milliseconds(ttl), await _table(connection, name)
    await connection.see((await connection.admin(SetTtl(table.id, ttl_ms, existing))).revision)
    while existing:
        now = connection.feed.map.table_with_id(table.id)
        if now is None:
            raise NotFound(f"table {name!r} has been dropped")
        if now.ttl_ms != ttl_ms:
            raise Error(f"another call has changed the TTL of table {name!r} meanwhile")
        if not now.ttl_reset:
            return
        await connection.map_changed()


async def preview(connection: Connection, name: str, ttl: Ttl | None) -> TtlPreview:
    ttl_ms, dispatcher = _milliseconds(ttl), connection.dispatcher
    await _table(connection, name)
    counts: Counter[str] = Counter()
    async with snapshot(connection, [name], None) as instant:
        (origin,) = await origins_of(dispatcher, instant)
        # Nodes go by cluster time, which the snapshot's version may be ahead of.
        table, now_ms = origin.table, (await connection.admin(GetClock())).time_ms or 0
        if not now_ms:
            raise Unavailable("the cluster does not know the time yet; see `shardkv status`")

        async def count(interval: Interval) -> None:
            async for rows in pages(dispatcher, origin, interval):
                for _, stored in rows:
                    if (expiry_ms := reset_expiry(table, stored, ttl_ms, now_ms)) is not None:
                        counts["deleted" if 0 < expiry_ms <= now_ms else "changed"] += 1
                    elif not is_due(stored, now_ms, table.ttl_field):
                        counts["unchanged"] += 1

        await each(count, intervals_of(origin))
    return TtlPreview(counts["deleted"], counts["changed"], counts["unchanged"])


def _milliseconds(ttl: Ttl | None) -> int:
    return max(ttl_ms_of(ttl), 0)


async def _table(connection: Connection, name: str) -> Table:
    await connection.catch_up()
    table = await connection.table(name)
    if table.counters:
        raise InvalidRequest(f"{name!r} is a counter table, whose rows do not expire")
    return table
