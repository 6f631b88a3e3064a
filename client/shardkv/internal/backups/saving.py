"""Taking a backup: every table's committed rows, a page at a time, from their primaries.

As in a scan, each piece asks whoever owns its next position now. So failovers, moves and splits
cost at most a new start on one hash key.
"""

import asyncio
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shardkv.internal.backups.files import (
    Destination,
    Manifest,
    Piece,
    PieceWriter,
    SavedTable,
    piece_path,
)
from shardkv.internal.backups.workers import PIECES_IN_FLIGHT_MAX, OnProgress, each
from shardkv.internal.connection import Connection
from shardkv.internal.requests.calls import Call, Network
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.requests.gathering import Each
from shardkv.internal.requests.runtime import Future
from shardkv_proto import __version__
from shardkv_proto.cluster.backups import Origin, Pulled
from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.counters import striped
from shardkv_proto.errors import Error, InvalidRequest, NotFound, Unavailable
from shardkv_proto.files.paths import local_path
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.records import Partition, Table
from shardkv_proto.requests import Body, Pull, Reply

RESTARTS_MAX = 10  # Of one hash key.


async def save(
    connection: Connection,
    directory: Path,
    names: Iterable[str] | None,
    rate: int,
    progress: OnProgress | None,
) -> Manifest:
    directory = local_path(directory)
    if type(rate) is not int or rate < 1:
        raise InvalidRequest(f"the rate is a number of bytes a second, 1 or more, unlike {rate!r}")
    began_at, cluster_map = datetime.now(UTC), connection.feed.map
    await connection.catch_up()
    layouts = _choose(cluster_map, names)
    destination = Destination(directory)
    try:
        copier = _Copier(connection.dispatcher.network, destination, rate, progress)
        tables = [await copier.copy_table(layout) for layout in layouts]
    except BaseException:
        destination.discard()
        raise
    assert cluster_map.cluster
    manifest = Manifest(cluster_map.cluster.id, __version__, began_at, datetime.now(UTC), tables)
    await asyncio.to_thread(destination.seal, manifest)
    return manifest


def _choose(cluster_map: ClusterMap, names: Iterable[str] | None) -> list[Layout]:
    if names is None:
        tables = [t for t in cluster_map.tables.values() if not (t.index_of or t.restoring)]
    else:
        tables = list(map(cluster_map.table, {names} if isinstance(names, str) else set(names)))
    if not tables:
        raise NotFound("there are no tables to back up")
    for table in tables:
        if table.index_of:
            raise InvalidRequest(f"{table.name} is hidden, and a restore builds it from its table")
    tables.sort(key=lambda table: table.name)
    return [Layout(table, cluster_map.partitions_of(table)) for table in tables]


class _PullCall(Call[Pulled]):
    def __init__(self, network: Network, table: Table, pull: Pull) -> None:
        self.page: Future[Pulled | Error] = network.loop.create_future()
        super().__init__(network, table, [pull.start], Each[Pulled]([self.page]))
        self._pull = pull

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        yield self._pull, items

    def _answered(self, items: list[int], reply: Reply) -> None:
        self._settle(items[0], msgspec.msgpack.decode(reply.values[0], type=Pulled))


class _Copier:
    def __init__(
        self, network: Network, destination: Destination, rate: int, progress: OnProgress | None
    ) -> None:
        self._network = network
        self._destination = destination
        self._rate = rate
        self._page_bytes = min(rate // PIECES_IN_FLIGHT_MAX + 1, BATCH_BYTES_MAX)
        self._progress = progress
        self._paid_until = 0.0
        self._files = self._rows = 0
        self._striped: set[tuple[int, bytes]] = set()  # The counters that have been counted.

    async def copy_table(self, layout: Layout) -> SavedTable:
        table, later = layout.table, layout.partitions[1:]
        copied = await each(lambda part: self._copy_piece(table, part), layout.partitions)
        origin = Origin(
            table,
            boundaries=tuple(partition.start for partition in later),
            mergeable=tuple(partition.start for partition in later if partition.mergeable),
            version=max(version for _, version in copied),
        )
        return SavedTable(origin, [piece for piece, _ in copied])

    async def _copy_piece(self, table: Table, interval: Partition) -> tuple[Piece, int]:
        """The piece, and the highest version that its partitions have given out."""
        number = self._files = self._files + 1
        pull = Pull(start=interval.start, end=interval.end, bytes_max=self._page_bytes)
        version = restarts = 0
        with self._destination.create(piece_path(self._destination.directory, number)) as file:
            writer = PieceWriter(file)
            while pull.start < pull.end:
                page = await self._pull(table, pull)
                await asyncio.to_thread(writer.append, page.rows, page.added)
                if page.resume < pull.start:
                    writer.rewind()
                    restarts += 1
                elif not page.mark:
                    writer.keep()
                    restarts = 0
                if restarts > RESTARTS_MAX:
                    raise Unavailable(
                        f"one hash key of table {table.name!r} changes faster than it is copied; "
                        "try again at a higher rate"
                    )
                await self._pay_for(page, pull.start)
                pull = replace(pull, start=page.resume, mark=page.mark)
                version = max(version, page.version)
            return await asyncio.to_thread(writer.finish, number), version

    async def _pull(self, table: Table, pull: Pull) -> Pulled:
        call = _PullCall(self._network, table, pull)
        call.start()
        answer = await call.page
        # A call would carry on in a new table of the same name.
        if not self._network.feed.map.layout(table.layout):
            raise NotFound(f"table {table.name!r} was dropped, salted or rekeyed during the backup")
        page = self._counting_stripes_once(table, unwrap(answer))
        self._rows += page.added
        if self._progress:
            self._progress(self._rows)
        return page

    def _counting_stripes_once(self, table: Table, page: Pulled) -> Pulled:
        stripes, known = striped(table, (at for at, _ in page.rows)), len(self._striped)
        self._striped.update((table.id, counter) for counter in stripes)
        return replace(page, added=page.added - len(stripes) + len(self._striped) - known)

    async def _pay_for(self, page: Pulled, start: bytes) -> None:
        """Changes to earlier pages are free, or a slow backup could never catch up with them."""
        if size := sum(len(stored) for position, stored in page.rows if position >= start):
            now = self._network.loop.time()
            self._paid_until = max(self._paid_until, now) + size / self._rate
            await asyncio.sleep(self._paid_until - now)
