"""The asyncio client. The blocking one has the same calls, and is built on this one."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from shardkv.internal import forks
from shardkv.internal.backups import loading, saving
from shardkv.internal.backups.files import Manifest
from shardkv.internal.connection import Connection, RemoteConnection, Settings
from shardkv.internal.credentials import Credentials
from shardkv.internal.existing import check_matches
from shardkv.internal.indexes import audit, catalog
from shardkv.internal.indexes import reader as queries
from shardkv.internal.requests import atomic, drafts, erasure
from shardkv.internal.requests.bulk import BulkDeleter, BulkWriter
from shardkv.internal.requests.dispatcher import Dispatcher, Draft, unwrap
from shardkv.internal.requests.placing import layout_of
from shardkv.internal.requests.tables import create_command
from shardkv.internal.scans import reader
from shardkv.internal.scans.plan import plan_page, plan_scan
from shardkv.values import (
    Explanation,
    IndexVerification,
    Key,
    Page,
    QueryOptions,
    RangeOptions,
    Route,
    Row,
    ScanOptions,
    TableOptions,
    row_of,
)
from shardkv_proto import admin, records
from shardkv_proto.admin import ClusterStatus, Command, PartitionInfo, Verification
from shardkv_proto.errors import ConditionFailed, Error
from shardkv_proto.expiry import Ttl
from shardkv_proto.indexes import By, Index, IndexInfo, Scope
from shardkv_proto.operations import Outcome
from shardkv_proto.salts import salted

__all__ = ["Batch", "Database", "Scan", "Table", "connect"]

T = TypeVar("T")


def connect(
    addresses: str | Iterable[str] | None = None,
    *,
    timeout: float = 10,
    route: Route = "direct",
    token: str | None = None,
    ca: str | PathLike[str] | None = None,
) -> "Database":
    """As `shardkv.connect`. The client belongs to the event loop on which it is first used."""
    settings = Settings.of(addresses, timeout, route, Credentials.of_client(token, ca))
    return Database(lambda: RemoteConnection(settings))


class Database:
    def __init__(self, open_connection: Callable[[], Connection]) -> None:
        self._open_connection = open_connection
        self._connection: Connection | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Calls that are still waiting fail."""
        connection, self._connection, self._closed = self._connection, None, True
        if connection and not forks.inherited():
            await connection.close(Error("the client is closed"))

    async def create_table(
        self, name: str, *, exist_ok: bool = False, **options: Unpack[TableOptions]
    ) -> "Table":
        """With `exist_ok`, a table of this name is returned if it has this key and options."""
        command = create_command(name, options)
        try:
            created = await self.admin(command)
        except ConditionFailed:
            if not exist_ok:
                raise
            await self._connect().catch_up()
            table = await self.table(name)
            partitions = self._connect().feed.map.partitions_of(table.record)
            check_matches(table.record, len(partitions), command, options)
            return table
        await self._connect().see(created.revision)
        return Table(self, created.table, created.warnings)

    async def table(self, name: str) -> "Table":
        return Table(self, await self._connect().table(name))

    async def tables(self) -> list["Table"]:
        connection = self._connect()
        await connection.catch_up()
        records = sorted(connection.feed.map.tables.items())
        return [Table(self, record) for _, record in records if not record.index_of]

    async def drop_table(self, name: str) -> None:
        connection = self._connect()
        await connection.catch_up()
        dropped = await connection.admin(admin.DropTable((await connection.table(name)).id))
        await connection.see(dropped.revision)

    async def status(self) -> ClusterStatus:
        return await self.admin(admin.GetStatus())

    async def verify(self, table: str | None = None, *, repair: bool = False) -> Verification:
        """Read and compare the copies of every partition, however long that takes."""
        return await self.admin(admin.Verify(table, repair=repair))

    async def backup(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | None = None,
        *,
        rate: int = saving.RATE_DEFAULT,
        progress: Callable[[int], None] | None = None,
    ) -> Manifest:
        """Copy tables, or all, into a new directory, at up to `rate` bytes of rows a second."""
        return await saving.save(self._connect(), Path(directory), tables, rate, progress)

    async def restore(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | Mapping[str, str] | None = None,
        *,
        replicas: int | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> list[loading.Restored]:
        """Make tables from a backup. A mapping gives each a new name. None may exist already."""
        return await loading.restore(self._connect(), Path(directory), tables, replicas, progress)

    async def admin(self, command: Command[T]) -> T:
        """Run any command of `shardkv_proto.admin`."""
        return await self._connect().admin(command)

    def _connect(self) -> Connection:
        connection = self._connection
        if connection is None:
            if self._closed:
                raise Error("the client is closed")
            forks.check()
            connection = self._connection = self._open_connection()
        elif connection.dispatcher.network.loop is not asyncio.get_running_loop():
            forks.check()
            raise Error("this client belongs to another event loop: make one for each loop")
        return connection


class Table:
    def __init__(self, db: Database, record: records.Table, warnings: Iterable[str] = ()) -> None:
        self.name = record.name
        self.schema = record.schema
        self.record = record  # As it was when this handle was made.
        self.warnings = list(warnings)  # What the controller had to say about creating it.
        self._db = db

    def __repr__(self) -> str:
        return f"<Table {self.name} ({', '.join(map(str, self.schema.columns))})>"

    async def get(self, key: Key, *, stale: bool = False) -> Row | None:
        dispatcher = self._db._connect().dispatcher
        result: asyncio.Future[bytes | Error] = dispatcher.network.loop.create_future()
        dispatcher.get(self.record, drafts.position(self.schema, key), bool(stale), result)
        stored = unwrap(await result)
        return row_of(stored) if stored else None

    async def get_many(self, keys: Iterable[Key], *, stale: bool = False) -> list[Row | None]:
        """The rows in the order of their keys, with None for each that is absent."""
        positions = drafts.positions(self.schema, keys)
        values = await self._dispatcher().get_many(self.record, positions, bool(stale))
        return [row_of(stored) if stored else None for stored in values]

    async def put(
        self,
        row: Mapping[str, Any],
        *,
        if_absent: bool = False,
        if_version: int | None = None,
        ttl: Ttl | None = None,
        request_id: str | None = None,
    ) -> int:
        """Store a whole row, and return its new version."""
        draft = drafts.put(self.schema, row, if_absent, if_version, ttl)
        return unwrap(await self._write(draft, request_id)).version

    async def update(
        self,
        key: Key,
        *,
        set: Mapping[str, Any] | None = None,
        add: Mapping[str, int | float] | None = None,
        remove: Iterable[str] = (),
        upsert: bool = False,
        if_version: int | None = None,
        ttl: Ttl | None = None,
        request_id: str | None = None,
    ) -> Row:
        """Change a row atomically, and return the row after. Only `ttl` moves its expiry."""
        draft = drafts.update(self.schema, key, set, add, remove, upsert, if_version, ttl)
        return row_of(unwrap(await self._write(draft, request_id)).value)

    async def delete(
        self, key: Key, *, if_version: int | None = None, request_id: str | None = None
    ) -> None:
        unwrap(await self._write(drafts.delete(self.schema, key, if_version), request_id))

    async def put_many(
        self,
        rows: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        *,
        ttl: Ttl | None = None,
    ) -> int:
        """Store any number of rows, not atomically, and return how many."""
        return await self._feed(BulkWriter(self._dispatcher(), self.record, ttl), rows)

    async def delete_many(self, keys: Iterable[Key] | AsyncIterable[Key]) -> int:
        """Delete any number of rows, not atomically, and return how many keys were given."""
        keys = keys if isinstance(keys, AsyncIterable) else drafts.several(keys)
        return await self._feed(BulkDeleter(self._dispatcher(), self.record), keys)

    async def delete_range(
        self, *, everything: bool = False, **options: Unpack[RangeOptions]
    ) -> int:
        """Delete the rows that a scan would return, not atomically, and return how many."""
        plan = erasure.plan_erasure(self.record, options, everything)
        return await erasure.erase(self._dispatcher(), plan)

    @staticmethod
    async def _feed(writer: BulkWriter, rows: Iterable[Any] | AsyncIterable[Any]) -> int:
        input_error = None
        try:
            if isinstance(rows, AsyncIterable):
                async for row in rows:
                    if writer.add(row) and not await writer.flush():
                        break
            else:
                for row in rows:
                    if writer.add(row) and not await writer.flush():
                        break
        except Exception as error:  # noqa: BLE001 - `finish` raises it, or says how far it got.
            input_error = error
        return await writer.finish(input_error)

    def atomic(self, *, request_id: str | None = None) -> "Batch":
        return Batch(self, request_id)

    def scan(self, **options: Unpack[ScanOptions]) -> "Scan":
        return Scan(reader.ScanReader(self._dispatcher(), plan_scan(self.record, options)))

    async def scan_page(self, **options: Unpack[ScanOptions]) -> Page:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = Scan(reader.ScanReader(self._dispatcher(), plan_page(self.record, options)))
        return Page([row async for row in scan], scan.cursor)

    async def count(self, **options: Unpack[ScanOptions]) -> int:
        """How many rows a scan would return, counted on the nodes."""
        return await reader.count(self._dispatcher(), plan_scan(self.record, options))

    async def explain(self, **options: Unpack[ScanOptions]) -> Explanation:
        return reader.explain(self._dispatcher(), plan_scan(self.record, options))

    async def create_index(
        self,
        name: str,
        *,
        on: str | Iterable[str],
        scope: Scope,
        by: By = "range",
        asynchronous: bool = False,
        exist_ok: bool = False,
        wait: bool = True,
    ) -> Index:
        """Index the columns "name:type[:desc],...", and by default return once it is built."""
        connection = self._db._connect()
        index = catalog.define(self.record, name, on, scope, by, asynchronous)
        index = await catalog.create(connection, self.record, index, exist_ok)
        return await catalog.until_built(connection, self.record, index) if wait else index

    async def drop_index(self, name: str) -> None:
        await catalog.drop(self._db._connect(), self.record, name)

    async def index(self, name: str) -> Index:
        """An index's definition and state."""
        return await catalog.find(self._db._connect(), self.record, name)

    async def indexes(self) -> list[IndexInfo]:
        """Every index, with the progress of its build and its lag."""
        layout_of(self._db._connect().feed.map, self.record)
        return await self._db.admin(admin.ListIndexes(self.name))

    async def verify_index(self, name: str, *, repair: bool = False) -> IndexVerification:
        """Look for missing and ghost entries, however long that takes."""
        return await audit.verify(self._db._connect(), self.record, name, bool(repair))

    def query(self, index: str, **options: Unpack[QueryOptions]) -> "Scan":
        return Scan(self._query(index, options, page=False))

    async def query_page(self, index: str, **options: Unpack[QueryOptions]) -> Page:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = Scan(self._query(index, options, page=True))
        return Page([row async for row in scan], scan.cursor)

    async def query_count(self, index: str, **options: Unpack[QueryOptions]) -> int:
        return await queries.count(self._db._connect(), self.record, index, options)

    async def query_explain(self, index: str, **options: Unpack[QueryOptions]) -> Explanation:
        """For a global index, these are the index's partitions."""
        return await queries.explain(self._db._connect(), self.record, index, options)

    async def partitions(self) -> list[PartitionInfo]:
        layout_of(self._db._connect().feed.map, self.record)  # The name may be another table's now.
        return await self._db.admin(admin.ListPartitions(self.name))

    async def locate(self, key: Key) -> PartitionInfo:
        """The partition of a key, or the first one of a prefix that covers the hashed columns."""
        salts = layout_of(self._db._connect().feed.map, self.record).table.salts
        position = salted(salts, drafts.boundary(self.schema, key))
        return next(each for each in await self.partitions() if each.start <= position < each.end)

    def _query(self, index: str, options: QueryOptions, *, page: bool) -> queries.QueryReader:
        return queries.QueryReader(self._db._connect(), self.record, index, options, page=page)

    def _dispatcher(self) -> Dispatcher:
        return self._db._connect().dispatcher

    def _write(self, draft: Draft, request_id: str | None) -> asyncio.Future[Outcome | Error]:
        dispatcher = self._dispatcher()
        result: asyncio.Future[Outcome | Error] = dispatcher.network.loop.create_future()
        dispatcher.write(self.record, draft, drafts.name(request_id), result)
        return result


class Batch(atomic.Batch):
    """Use with `async with`. Its writes are only collected, so they are not awaited."""

    def __init__(self, table: Table, request_id: str | None) -> None:
        super().__init__(table.record, request_id)
        self._dispatcher = table._dispatcher

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self._end(self._dispatcher(), commit=kind is None)


class Scan:
    """Rows in the order of a table or an index, read a page at a time."""

    def __init__(self, reader: reader.ScanReader | queries.QueryReader) -> None:
        self._reader = reader

    @property
    def cursor(self) -> str | None:
        """Resumes after the last row returned. None once the scan has found no more."""
        return self._reader.cursor

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Row:
        while (row := next(self._reader.rows, None)) is None:
            if self._reader.ended:
                raise StopAsyncIteration
            await self._reader.fetch()
        return row
