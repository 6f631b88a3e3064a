"""Taking a snapshot, and keeping it readable for as long as it is open."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from shardkv.internal.connection import Connection
from shardkv.internal.history import primaries
from shardkv.internal.history.instants import At, Instant, check_at, resolve, version_of
from shardkv_proto import records
from shardkv_proto.admin import PutHold, ReleaseHold
from shardkv_proto.errors import Error, HistoryGone, InvalidRequest, NotFound
from shardkv_proto.limits import HOLD_TABLES_MAX
from shardkv_proto.records import Table

LEASE_SECONDS = 60.0  # For so long, a hold outlives a client that has crashed.
RENEWAL_SECONDS = 10.0
UNHELD_SECONDS_MAX = 30.0
_RETRY_SECONDS = 1.0
_RELEASE_SECONDS_MAX = 2.0


async def named_tables(
    connection: Connection, wanted: Sequence[str | Table]
) -> tuple[list[Table], int]:
    """The tables that some names or handles mean, or all for none, and their present version."""
    network, map = connection.dispatcher.network, connection.feed.map
    while True:
        if wanted:
            found = {t.id: t for t in [await _find(connection, each) for each in wanted]}
            tables = sorted(found.values(), key=lambda table: table.name)
        elif not (tables := [t for t in await connection.tables() if not t.restoring]):
            raise NotFound("there are no tables")
        # A node refuses a map that is out of date, so a name that has passed on shows by now.
        with suppress(NotFound):
            now = await primaries.present(network, tables)
            if all(map.table(table.name).id == table.id for table in tables):
                return tables, now
        await connection.catch_up()


async def _find(connection: Connection, wanted: str | Table) -> Table:
    table = await connection.table(wanted.name if isinstance(wanted, Table) else wanted)
    if table.index_of:
        raise InvalidRequest(
            f"{table.name} is an internal table: read the history of the table that it belongs to"
        )
    return replace(table, schema=wanted.schema) if isinstance(wanted, Table) else table


class Hold:
    """Asks the nodes to keep what a snapshot needs. Most end before they need to be made.

    If one cannot be made, the snapshot goes on without it, and at worst meets `HistoryGone`.
    """

    def __init__(self, connection: Connection, tables: list[Table], version: int) -> None:
        ids = tuple(table.id for table in tables) if len(tables) <= HOLD_TABLES_MAX else ()
        self.id = connection.dispatcher.network.random.randbytes(16).hex()
        self._record = records.Hold(id=self.id, tables=ids, version=version, lease_s=LEASE_SECONDS)
        self._connection = connection
        self._is_made = False
        self._keeper: asyncio.Task[None] | None = None

    async def make(self) -> None:
        self._is_made = True
        await self._connection.admin(PutHold(self._record))

    def keep(self, snapshot: Instant, after_seconds: float) -> None:
        """Make it later, and renew it until it is released or nobody has the snapshot."""
        self._keeper = asyncio.create_task(self._renew(weakref.ref(snapshot), after_seconds))
        self._connection.closers[self] = self.release

    async def release(self) -> None:
        connection = self._connection
        if connection.dispatcher.network.loop is not asyncio.get_running_loop():
            return  # It is the parent process's.
        if self._keeper and self._keeper is not asyncio.current_task():
            self._keeper.cancel()
        if self._is_made:
            with suppress(Error):  # Then its lease runs out.
                await connection.within(_RELEASE_SECONDS_MAX).admin(ReleaseHold(self.id))
        # Only now, or a client that closes meanwhile, as after Ctrl-C, would not wait for it.
        self._is_made = False
        connection.closers.pop(self, None)

    async def _renew(self, snapshot: weakref.ref[Instant], pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            if snapshot() is None:
                break
            pause = _RETRY_SECONDS
            with suppress(Error):
                await self.make()
                pause = RENEWAL_SECONDS
        await self.release()


async def get_many(
    connection: Connection, table: Table, positions: list[bytes], stale: bool, at: At
) -> list[bytes]:
    check_at(at, stale=stale)
    table, version = resolve(connection.feed, table, at)
    return await connection.dispatcher.get_many(table, positions, False, version)


class OpenSnapshot(Instant):
    def __init__(self, tables: Sequence[str | Table], at: At | None) -> None:
        super().__init__()
        if at is not None:
            check_at(at)
        self._wanted, self._at = tables, at
        self._hold: Hold | None = None

    async def _take(self, connection: Connection) -> None:
        self._check_open()
        if self._version:
            return
        at, feed = self._at, connection.feed
        wanted = self._wanted or (list(at._tables) if isinstance(at, Instant) else ())
        tables, now = await named_tables(connection, wanted)
        version = now if at is None else version_of(feed, at, now)
        if isinstance(at, Instant):
            tables = [replace(at._covering(feed, table), name=table.name) for table in tables]
        hold = Hold(connection, tables, version)
        spare_seconds = min(table.history_ms for table in tables) / 1e3 - (now - version) / 1e6
        unheld_seconds = min(spare_seconds / 4, UNHELD_SECONDS_MAX)
        hold.keep(self, unheld_seconds)
        try:
            if unheld_seconds < _RETRY_SECONDS:  # There is no time to lose.
                with suppress(Error):
                    await hold.make()
            if at is not None:
                await self._check_readable(connection, tables, version)
        except BaseException:
            await hold.release()
            raise
        assert feed.map.cluster
        self._version, self._cluster, self._hold = version, feed.map.cluster.id, hold
        self._tables = {table.name: table for table in tables}

    async def _check_readable(
        self, connection: Connection, tables: list[Table], version: int
    ) -> None:
        """Of all tables, those with a shorter history are refused only when they are read."""
        network, refusals = connection.dispatcher.network, []
        for group in [tables] if self._wanted else [[table] for table in tables]:
            try:
                return await primaries.close_through(network, group, version)
            except HistoryGone as refusal:
                refusals.append(refusal)
        raise min(refusals, key=lambda refusal: refusal.version)

    async def _end(self) -> None:
        self._has_ended = True
        if self._hold:
            await self._hold.release()


@asynccontextmanager
async def snapshot(
    connection: Connection, tables: Sequence[str | Table], at: At | None = None
) -> AsyncIterator[OpenSnapshot]:
    """For the client's own long jobs."""
    taken = OpenSnapshot(tables, at)
    await taken._take(connection)
    try:
        yield taken
    finally:
        await taken._end()
