"""Taking a backup: a scan of every table at one snapshot, with the rows as they are stored.

As in any scan, each piece asks whoever owns its next position now. A salt or rekey meanwhile keeps
the old layout for as long as the snapshot holds it.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import closing
from datetime import UTC, datetime

from msgspec.structs import replace

from shardkv.internal.backups import files
from shardkv.internal.backups.files import Destination, Manifest, Piece, PieceWriter, SavedTable
from shardkv.internal.backups.stores import Location, open_store
from shardkv.internal.backups.workers import PIECES_IN_FLIGHT_MAX, OnProgress, each
from shardkv.internal.connection import Connection
from shardkv.internal.history.instants import At, Instant
from shardkv.internal.history.primaries import close_through
from shardkv.internal.history.snapshots import snapshot
from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.placing import any_layout_of, as_of
from shardkv_proto import __version__
from shardkv_proto.cluster.backups import Origin, Rows
from shardkv_proto.encoding.counters import striped
from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import InvalidRequest, NotFound
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.records import Table
from shardkv_proto.requests import Interval, Scan


async def save(
    connection: Connection,
    location: Location,
    names: Iterable[str] | None,
    at: At | None,
    rate: int,
    progress: OnProgress | None,
) -> Manifest:
    if type(rate) is not int or rate < 1:
        raise InvalidRequest(
            f"the rate must be a number of bytes a second, 1 or more, not {rate!r}"
        )
    wanted = [names] if isinstance(names, str) else list(names or ())
    if names is not None and not wanted:
        raise NotFound("there are no tables to back up")
    with closing(await asyncio.to_thread(open_store, location)) as store:
        began_at = datetime.now(UTC)
        await connection.catch_up()
        if at is not None and not isinstance(at, Instant) and not wanted:
            # By name, so that a refusal gives the earliest time that is left of them all.
            wanted = [table.name for table in await connection.tables() if not table.restoring]
        async with Destination(store) as destination:
            async with snapshot(connection, wanted, at) as instant:
                origins = await origins_of(connection.dispatcher, instant)
                await destination.claim()
                copier = _Copier(
                    connection.dispatcher.for_job("backup"), destination, rate, progress
                )
                tables = [await copier.copy_table(origin) for origin in origins]
            cluster, ended_at = instant._cluster, datetime.now(UTC)
            manifest = Manifest(cluster, __version__, began_at, ended_at, tables, instant.version)
            await destination.seal(manifest)
    return manifest


async def origins_of(dispatcher: Dispatcher, instant: Instant) -> list[Origin]:
    """A snapshot's tables, with the keys and salts that they had then."""
    map, version, origins = dispatcher.network.feed.map, instant.version, []
    await close_through(dispatcher.network, list(instant._tables.values()), version)
    for table in instant._tables.values():
        later = any_layout_of(map, table, version).partitions[1:]
        boundaries = tuple(partition.start for partition in later)
        mergeable = tuple(partition.start for partition in later if partition.mergeable)
        origins.append(Origin(as_of(map, table, version), boundaries, mergeable, version))
    return origins


def intervals_of(origin: Origin) -> list[Interval]:
    return list(zip((b"", *origin.boundaries), (*origin.boundaries, END), strict=True))


async def pages(
    dispatcher: Dispatcher, origin: Origin, interval: Interval, page_bytes: int = BATCH_BYTES_MAX
) -> AsyncIterator[Rows]:
    """Stored rows at stored positions, in pages of about `page_bytes`."""
    scan = Scan(*interval, limit=1, at=origin.version)
    while scan.start < scan.end:
        reply = unwrap(await dispatcher.read_page(origin.table, scan))
        scan = replace(scan, start=reply.resume)
        if rows := list(zip(reply.positions, reply.values, strict=True)):
            scan = replace(scan, limit=page_bytes * len(rows) // _size_of(rows) + 1)
            yield rows


def _size_of(rows: Rows) -> int:
    return sum(len(stored) for _, stored in rows)


class _Copier:
    def __init__(
        self,
        dispatcher: Dispatcher,
        destination: Destination,
        rate: int,
        progress: OnProgress | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._destination = destination
        self._rate = rate
        self._page_bytes = min(rate // PIECES_IN_FLIGHT_MAX + 1, BATCH_BYTES_MAX)
        self._progress = progress
        self._paid_until = 0.0
        self._rows = 0
        self._striped: set[tuple[int, bytes]] = set()  # The counters that have been counted.

    async def copy_table(self, origin: Origin) -> SavedTable:
        """Its files are listed as they were written, so a restore fills partitions side by side."""
        parts = await each(lambda interval: self._copy(origin, interval), intervals_of(origin))
        pieces = [piece for part in parts for piece in part]
        return SavedTable(origin, sorted(pieces, key=lambda piece: piece.number))

    async def _copy(self, origin: Origin, interval: Interval) -> list[Piece]:
        writer, pieces = PieceWriter(), []
        async for rows in pages(self._dispatcher, origin, interval, self._page_bytes):
            await asyncio.to_thread(writer.append, rows, self._count(origin.table, rows))
            if writer.size >= files.PIECE_BYTES:
                pieces.append(await self._destination.add(writer))
            await self._pay_for(rows)
        return [*pieces, await self._destination.add(writer)] if writer.size else pieces

    def _count(self, table: Table, rows: Rows) -> int:
        """The stripes of a counter are one row."""
        stripes, known = striped(table, (at for at, _ in rows)), len(self._striped)
        self._striped.update((table.id, counter) for counter in stripes)
        added = len(rows) - len(stripes) + len(self._striped) - known
        self._rows += added
        if self._progress:
            self._progress(self._rows)
        return added

    async def _pay_for(self, rows: Rows) -> None:
        now = self._dispatcher.network.loop.time()
        self._paid_until = max(self._paid_until, now) + _size_of(rows) / self._rate
        await asyncio.sleep(self._paid_until - now)
