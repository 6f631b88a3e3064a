"""The asyncio client. The blocking one has the same calls, and is built on this one."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from shardkv.internal import forks
from shardkv.internal.backups import loading, saving
from shardkv.internal.backups.files import Manifest
from shardkv.internal.connection import Connection, RemoteConnection, Settings
from shardkv.internal.existing import check_matches
from shardkv.internal.handles import Handle
from shardkv.internal.indexes import audit, catalog
from shardkv.internal.indexes import reader as queries
from shardkv.internal.loading.counters import set_counters
from shardkv.internal.loading.loader import Loadable, Loader
from shardkv.internal.loading.staging import OnDuplicate, open_stage, stage_options
from shardkv.internal.models import Model, model_of
from shardkv.internal.requests import atomic, drafts, erasure
from shardkv.internal.requests.bulk import BulkDeleter, BulkWriter
from shardkv.internal.requests.dispatcher import Dispatcher, Draft, unwrap
from shardkv.internal.requests.placing import layout_of
from shardkv.internal.requests.tables import create_command
from shardkv.internal.scans import reader
from shardkv.internal.scans.plan import ScanPlan, plan_page, plan_scan
from shardkv.values import (
    DeleteOptions,
    Explanation,
    IndexVerification,
    Key,
    Page,
    PutOptions,
    QueryOptions,
    R,
    RangeOptions,
    Route,
    ScanOptions,
    TableOptions,
    UpdateOptions,
)
from shardkv_net.credentials import Credentials
from shardkv_proto import admin, records
from shardkv_proto.admin import ClusterStatus, Command, PartitionInfo, Verification
from shardkv_proto.encoding.expiry import Expiry
from shardkv_proto.encoding.indexes import By, Index, IndexInfo, Scope
from shardkv_proto.encoding.rows import EncodedRow
from shardkv_proto.encoding.salts import salted
from shardkv_proto.errors import ConditionFailed, Error
from shardkv_proto.operations import Outcome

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

    @overload
    async def create_table(
        self, name: str, *, exist_ok: bool = False, **options: Unpack[TableOptions]
    ) -> "Table": ...

    @overload
    async def create_table(
        self, name: str, *, model: type[R], exist_ok: bool = False, **options: Unpack[TableOptions]
    ) -> "Table[R]": ...

    async def create_table(
        self,
        name: str,
        *,
        model: type[Any] | None = None,
        exist_ok: bool = False,
        **options: Unpack[TableOptions],
    ) -> "Table[Any]":
        """With `exist_ok`, a table of this name is returned if it has this key and options."""
        command = create_command(name, options)
        converter = model_of(model, command.schema)
        try:
            created = await self.admin(command)
        except ConditionFailed:
            if not exist_ok:
                raise
            await self._connect().catch_up()
            table = await self.table(name)
            partitions = self._connect().feed.map.partitions_of(table.record)
            check_matches(table.record, len(partitions), command, options)
            return Table(self, table.record, [], converter)
        await self._connect().see(created.revision)
        return Table(self, created.table, list(created.warnings), converter)

    @overload
    async def table(self, name: str) -> "Table": ...

    @overload
    async def table(self, name: str, *, model: type[R]) -> "Table[R]": ...

    async def table(self, name: str, *, model: type[Any] | None = None) -> "Table[Any]":
        """With a dataclass, a msgspec Struct or a pydantic `model`, rows are instances of it."""
        record = await self._connect().table(name)
        return Table(self, record, [], model_of(model, record.schema))

    async def tables(self) -> list["Table"]:
        connection = self._connect()
        await connection.catch_up()
        records = sorted(connection.feed.map.tables.items())
        return [Table(self, record, [], None) for _, record in records if not record.index_of]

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


class Table(Handle[R]):
    def __init__(
        self, db: Database, record: records.Table, warnings: list[str], model: Model[R] | None
    ) -> None:
        super().__init__(record, warnings, model)
        self._db = db

    async def get(self, key: Key, *, stale: bool = False, timeout: float | None = None) -> R | None:
        dispatcher = self._dispatcher(timeout)
        result: asyncio.Future[bytes | Error] = dispatcher.network.loop.create_future()
        dispatcher.get(self.record, drafts.position(self.schema, key), bool(stale), result)
        stored = unwrap(await result)
        return self._row(stored) if stored else None

    async def get_many(
        self, keys: Iterable[Key], *, stale: bool = False, timeout: float | None = None
    ) -> list[R | None]:
        """The rows in the order of their keys, with None for each that is absent."""
        positions = drafts.positions(self.schema, keys)
        values = await self._dispatcher(timeout).get_many(self.record, positions, bool(stale))
        return [self._row(stored) if stored else None for stored in values]

    @overload
    async def put(
        self,
        row: R | Mapping[str, Any],
        *,
        return_old: Literal[False] = False,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> int: ...

    @overload
    async def put(
        self,
        row: R | Mapping[str, Any],
        *,
        return_old: Literal[True],
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> R | None: ...

    async def put(
        self,
        row: R | Mapping[str, Any],
        *,
        return_old: bool = False,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> R | int | None:
        """Store a whole row. Returns its version, or with `return_old` the row that it replaced."""
        draft = drafts.put(self.schema, self._fields(row), return_old, **options)
        outcome = self._outcome(await self._write(draft, request_id, timeout))
        return self._old_row(outcome) if return_old else outcome.version

    async def update(
        self,
        key: Key,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[UpdateOptions],
    ) -> R:
        """Change a row atomically, and return the row after. Only `ttl` moves its expiry."""
        draft = drafts.update(self.schema, key, **options)
        return self._row(self._outcome(await self._write(draft, request_id, timeout)).value)

    @overload
    async def delete(
        self,
        key: Key,
        *,
        return_old: Literal[False] = False,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[DeleteOptions],
    ) -> None: ...

    @overload
    async def delete(
        self,
        key: Key,
        *,
        return_old: Literal[True],
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[DeleteOptions],
    ) -> R | None: ...

    async def delete(
        self,
        key: Key,
        *,
        return_old: bool = False,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[DeleteOptions],
    ) -> R | None:
        """With `return_old`, it returns the row that it deleted, if there was one."""
        draft = drafts.delete(self.schema, key, return_old, **options)
        return self._old_row(self._outcome(await self._write(draft, request_id, timeout)))

    async def put_many(
        self,
        rows: Iterable[R | Mapping[str, Any]] | AsyncIterable[R | Mapping[str, Any]],
        *,
        ttl: Expiry | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store any number of rows, not atomically, and return how many."""
        return await self._feed(
            BulkWriter(self._dispatcher(timeout), self.record, ttl, self._model), rows
        )

    async def load(
        self,
        rows: Loadable[R | Mapping[str, Any]] | AsyncIterable[R | Mapping[str, Any]],
        *,
        ttl: Expiry | None = None,
        on_duplicate: OnDuplicate = "refuse",
        timeout: float | None = None,
    ) -> int:
        """Check every row of an iterable or a data frame, then store them, and return how many."""
        record = await self._current()
        with open_stage(self.schema, **stage_options(record, ttl, on_duplicate)) as stage:
            await Loader(stage, record, rows, self._fields).stage_in_turns()
            await self._write_staged(stage, ttl, timeout)
        return stage.count

    async def _current(self) -> records.Table:
        """With the indexes that have been made since this handle was."""
        return layout_of(self._db._connect().feed.map, self.record).table

    async def _write_staged(
        self, rows: Iterable[EncodedRow], ttl: Expiry | None, timeout: float | None
    ) -> None:
        if self.record.counters:  # With no model, since the rows that adds return go unread.
            await set_counters(Table(self._db, self.record, [], None), rows, timeout)
        else:
            await self._feed(BulkWriter(self._dispatcher(timeout), self.record, ttl), rows)

    async def delete_many(
        self, keys: Iterable[Key] | AsyncIterable[Key], *, timeout: float | None = None
    ) -> int:
        """Delete any number of rows, not atomically, and return how many keys were given."""
        keys = keys if isinstance(keys, AsyncIterable) else drafts.several(keys)
        return await self._feed(BulkDeleter(self._dispatcher(timeout), self.record), keys)

    async def delete_range(
        self,
        *,
        everything: bool = False,
        timeout: float | None = None,
        **options: Unpack[RangeOptions],
    ) -> int:
        """Delete the rows that a scan would return, not atomically, and return how many."""
        plan = erasure.plan_erasure(self.record, options, everything)
        return await erasure.erase(self._dispatcher(timeout), plan)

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

    def atomic(self, *, request_id: str | None = None, timeout: float | None = None) -> "Batch[R]":
        return Batch(self, request_id, timeout)

    def scan(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> "Scan[R]":
        return Scan(self._scan(plan_scan, options, timeout), self._model)

    async def scan_page(
        self, *, timeout: float | None = None, **options: Unpack[ScanOptions]
    ) -> Page[R]:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = Scan(self._scan(plan_page, options, timeout), self._model)
        return Page([row async for row in scan], scan.cursor)

    async def count(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> int:
        """How many rows a scan would return, counted on the nodes."""
        return await reader.count(self._dispatcher(timeout), plan_scan(self.record, options))

    async def explain(self, **options: Unpack[ScanOptions]) -> Explanation:
        return reader.explain(self._dispatcher(None), plan_scan(self.record, options))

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
        index = catalog.define(name, on, scope, by, asynchronous)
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

    def query(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> "Scan[R]":
        return Scan(self._query(index, options, timeout, page=False), self._model)

    async def query_page(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> Page[R]:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = Scan(self._query(index, options, timeout, page=True), self._model)
        return Page([row async for row in scan], scan.cursor)

    async def query_count(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> int:
        return await queries.count(self._db._connect().within(timeout), self.record, index, options)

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

    def _scan(
        self,
        plan: Callable[[records.Table, ScanOptions], ScanPlan],
        options: ScanOptions,
        timeout: float | None,
    ) -> reader.ScanReader:
        self._whole_rows(options)
        return reader.ScanReader(self._dispatcher(timeout), plan(self.record, options))

    def _query(
        self, index: str, options: QueryOptions, timeout: float | None, *, page: bool
    ) -> queries.QueryReader:
        self._whole_rows(options)
        connection = self._db._connect().within(timeout)
        return queries.QueryReader(connection, self.record, index, options, page=page)

    def _dispatcher(self, timeout: float | None) -> Dispatcher:
        return self._db._connect().within(timeout).dispatcher

    def _write(
        self, draft: Draft, request_id: str | None, timeout: float | None
    ) -> asyncio.Future[Outcome | Error]:
        dispatcher = self._dispatcher(timeout)
        result: asyncio.Future[Outcome | Error] = dispatcher.network.loop.create_future()
        dispatcher.write(self.record, draft, drafts.name(request_id), result)
        return result


class Batch(atomic.Batch[R]):
    """Use with `async with`. Its writes are only collected, so they are not awaited."""

    def __init__(self, table: Table[R], request_id: str | None, timeout: float | None) -> None:
        super().__init__(table, request_id)
        self._dispatcher = partial(table._dispatcher, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self._end(self._dispatcher(), commit=kind is None)


class Scan(Generic[R]):
    """Rows in the order of a table or an index, read a page at a time."""

    def __init__(
        self, reader: reader.ScanReader | queries.QueryReader, model: Model[R] | None
    ) -> None:
        self._model = model
        self._reader = reader

    @property
    def cursor(self) -> str | None:
        """Resumes after the last row returned. None once the scan has found no more."""
        return self._reader.cursor

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        while (row := next(self._reader.rows, None)) is None:
            if self._reader.ended:
                raise StopAsyncIteration
            await self._reader.fetch()
        return self._model.load(row) if self._model else row  # type: ignore[return-value]
