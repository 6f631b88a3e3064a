"""The blocking client: the asyncio one, run on a background thread.

Rows are encoded and decoded, and callers' iterables read, in the calling thread.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from os import PathLike
from typing import Any, Self, TypeVar, Unpack

from shardkv import aio
from shardkv.internal import background, forks
from shardkv.internal.background import Parked
from shardkv.internal.backups.files import Manifest
from shardkv.internal.backups.loading import Restored
from shardkv.internal.backups.saving import RATE_DEFAULT
from shardkv.internal.indexes.reader import QueryReader
from shardkv.internal.requests import atomic, drafts
from shardkv.internal.requests.bulk import BulkDeleter, BulkWriter
from shardkv.internal.requests.dispatcher import Dispatcher, Draft
from shardkv.internal.scans.plan import plan_page, plan_scan
from shardkv.internal.scans.reader import ScanReader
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
from shardkv_proto.admin import ClusterStatus, Command, PartitionInfo, Verification
from shardkv_proto.errors import Error
from shardkv_proto.expiry import Ttl
from shardkv_proto.indexes import By, Index, IndexInfo, Scope
from shardkv_proto.operations import Outcome
from shardkv_proto.rows import EncodedRow

T = TypeVar("T")


def connect(
    addresses: str | Iterable[str] | None = None,
    *,
    timeout: float = 10,
    route: Route = "direct",
    token: str | None = None,
    ca: str | PathLike[str] | None = None,
) -> "Database":
    """A client that any number of threads may share. It connects when first used.

    `addresses` are those of any routers or nodes; the default is SHARDKV_CLUSTER, and then
    127.0.0.1:7400. `timeout`, in seconds, covers all the retries of one request, batch or page.

    A secured cluster needs a `token`, and in `ca` the path of its authority's certificate. The
    defaults are SHARDKV_TOKEN and SHARDKV_CA, and an empty string stands for none.
    """
    return Database(aio.connect(addresses, timeout=timeout, route=route, token=token, ca=ca))


class Database:
    def __init__(self, db: aio.Database) -> None:
        self._db = db
        self._used = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls that are still waiting in other threads fail."""
        if self._used and not forks.inherited():
            self._run(self._db.close())
        else:
            self._db._closed = True

    def create_table(
        self, name: str, *, exist_ok: bool = False, **options: Unpack[TableOptions]
    ) -> "Table":
        """With `exist_ok`, a table of this name is returned if it has this key and options."""
        return Table(self, self._run(self._db.create_table(name, exist_ok=exist_ok, **options)))

    def table(self, name: str) -> "Table":
        return Table(self, self._run(self._db.table(name)))

    def tables(self) -> list["Table"]:
        return [Table(self, table) for table in self._run(self._db.tables())]

    def drop_table(self, name: str) -> None:
        self._run(self._db.drop_table(name))

    def status(self) -> ClusterStatus:
        return self._run(self._db.status())

    def verify(self, table: str | None = None, *, repair: bool = False) -> Verification:
        """Read and compare the copies of every partition, however long that takes."""
        return self._run(self._db.verify(table, repair=repair))

    def backup(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | None = None,
        *,
        rate: int = RATE_DEFAULT,
        progress: Callable[[int], None] | None = None,
    ) -> Manifest:
        """Copy tables, or all, into a new directory, at up to `rate` bytes of rows a second."""
        return self._run(self._db.backup(directory, tables, rate=rate, progress=progress))

    def restore(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | Mapping[str, str] | None = None,
        *,
        replicas: int | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> list[Restored]:
        """Make tables from a backup. A mapping gives each a new name. None may exist already."""
        return self._run(self._db.restore(directory, tables, replicas=replicas, progress=progress))

    def admin(self, command: Command[T]) -> T:
        """Run any command of `shardkv_proto.admin`."""
        return self._run(self._db.admin(command))

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if forks.inherited():
            coroutine.close()
            forks.check()
        if not self._used:
            self._used = True
            weakref.finalize(self, _close_forgotten, self._db)
        return background.shared().run(coroutine)


def _close_forgotten(db: aio.Database) -> None:
    """Close a client that was dropped, or is still open at exit."""
    if db._connection and not forks.inherited():
        loop = db._connection.dispatcher.network.loop
        closing = asyncio.run_coroutine_threadsafe(db.close(), loop)
        if not threading.current_thread().is_alive():  # The main one, at exit.
            closing.result()


class Table:
    def __init__(self, db: Database, table: aio.Table) -> None:
        self.name = table.name
        self.schema = table.schema
        self.record = table.record  # As it was when this handle was made.
        self.warnings = table.warnings  # What the controller had to say about creating it.
        self._db = db
        self._table = table
        self._post = background.shared().post

    def __repr__(self) -> str:
        return repr(self._table)

    def get(self, key: Key, *, stale: bool = False) -> Row | None:
        position = drafts.position(self.schema, key)
        result: Parked[bytes] = Parked()
        self._post(self._dispatcher().get, self.record, position, bool(stale), result)
        stored = result.wait()
        return row_of(stored) if stored else None

    def get_many(self, keys: Iterable[Key], *, stale: bool = False) -> list[Row | None]:
        """The rows in the order of their keys, with None for each that is absent."""
        positions = drafts.positions(self.schema, keys)
        values = self._db._run(self._dispatcher().get_many(self.record, positions, bool(stale)))
        return [row_of(stored) if stored else None for stored in values]

    def put(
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
        return self._write(draft, request_id).version

    def update(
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
        return row_of(self._write(draft, request_id).value)

    def delete(
        self, key: Key, *, if_version: int | None = None, request_id: str | None = None
    ) -> None:
        self._write(drafts.delete(self.schema, key, if_version), request_id)

    def put_many(
        self, rows: Iterable[Mapping[str, Any] | EncodedRow], *, ttl: Ttl | None = None
    ) -> int:
        """Store any number of rows, not atomically, and return how many."""
        return self._feed(BulkWriter(self._dispatcher(), self.record, ttl), rows)

    def delete_many(self, keys: Iterable[Key]) -> int:
        """Delete any number of rows, not atomically, and return how many keys were given."""
        keys = drafts.several(keys)
        return self._feed(BulkDeleter(self._dispatcher(), self.record), keys)

    def delete_range(self, *, everything: bool = False, **options: Unpack[RangeOptions]) -> int:
        """Delete the rows that a scan would return, not atomically, and return how many."""
        return self._db._run(self._table.delete_range(everything=everything, **options))

    def _feed(self, writer: BulkWriter, rows: Iterable[Any]) -> int:
        input_error = None
        try:
            for row in rows:
                if writer.add(row) and not self._db._run(writer.flush()):
                    break
        except Exception as error:  # noqa: BLE001 - `finish` raises it, or says how far it got.
            input_error = error
        return self._db._run(writer.finish(input_error))

    def atomic(self, *, request_id: str | None = None) -> "Batch":
        return Batch(self, request_id)

    def scan(self, **options: Unpack[ScanOptions]) -> "Scan":
        return Scan(self._db, ScanReader(self._dispatcher(), plan_scan(self.record, options)))

    def scan_page(self, **options: Unpack[ScanOptions]) -> Page:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = Scan(self._db, ScanReader(self._dispatcher(), plan_page(self.record, options)))
        return Page(list(scan), scan.cursor)

    def count(self, **options: Unpack[ScanOptions]) -> int:
        """How many rows a scan would return, counted on the nodes."""
        return self._db._run(self._table.count(**options))

    def explain(self, **options: Unpack[ScanOptions]) -> Explanation:
        return self._db._run(self._table.explain(**options))

    def create_index(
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
        return self._db._run(
            self._table.create_index(
                name,
                on=on,
                scope=scope,
                by=by,
                asynchronous=asynchronous,
                exist_ok=exist_ok,
                wait=wait,
            )
        )

    def drop_index(self, name: str) -> None:
        self._db._run(self._table.drop_index(name))

    def index(self, name: str) -> Index:
        """An index's definition and state."""
        return self._db._run(self._table.index(name))

    def indexes(self) -> list[IndexInfo]:
        """Every index, with the progress of its build and its lag."""
        return self._db._run(self._table.indexes())

    def verify_index(self, name: str, *, repair: bool = False) -> IndexVerification:
        """Look for missing and ghost entries, however long that takes."""
        return self._db._run(self._table.verify_index(name, repair=repair))

    def query(self, index: str, **options: Unpack[QueryOptions]) -> "Scan":
        async def begin() -> QueryReader:
            reader = self._table._query(index, options, page=False)
            await reader.open()
            return reader

        return Scan(self._db, self._db._run(begin()))

    def query_page(self, index: str, **options: Unpack[QueryOptions]) -> Page:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        return self._db._run(self._table.query_page(index, **options))

    def query_count(self, index: str, **options: Unpack[QueryOptions]) -> int:
        return self._db._run(self._table.query_count(index, **options))

    def query_explain(self, index: str, **options: Unpack[QueryOptions]) -> Explanation:
        """For a global index, these are the index's partitions."""
        return self._db._run(self._table.query_explain(index, **options))

    def partitions(self) -> list[PartitionInfo]:
        return self._db._run(self._table.partitions())

    def locate(self, key: Key) -> PartitionInfo:
        """The partition of a key, or the first one of a prefix that covers the hashed columns."""
        return self._db._run(self._table.locate(key))

    def _dispatcher(self) -> Dispatcher:
        forks.check()
        connection = self._db._db._connection
        if connection is None:
            raise Error("the client is closed")
        return connection.dispatcher

    def _write(self, draft: Draft, request_id: str | None) -> Outcome:
        name = drafts.name(request_id)
        result: Parked[Outcome] = Parked()
        self._post(self._dispatcher().write, self.record, draft, name, result)
        return result.wait()


class Batch(atomic.Batch):
    def __init__(self, table: Table, request_id: str | None) -> None:
        super().__init__(table.record, request_id)
        self._handle = table

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._handle._db._run(self._end(self._handle._dispatcher(), commit=kind is None))


class Scan:
    """Rows in the order of a table or an index, read a page at a time."""

    def __init__(self, db: Database, reader: ScanReader | QueryReader) -> None:
        self._db = db
        self._reader = reader

    @property
    def cursor(self) -> str | None:
        """Resumes after the last row returned. None once the scan has found no more."""
        return self._reader.cursor

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        while (row := next(self._reader.rows, None)) is None:
            if self._reader.ended:
                raise StopIteration
            self._db._run(self._reader.fetch())
        return row
