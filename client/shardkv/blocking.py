"""The blocking client: the asyncio one, run on a background thread.

Rows are encoded and decoded, and callers' iterables read, in the calling thread.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from os import PathLike
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from shardkv import aio
from shardkv.internal import background, forks
from shardkv.internal.background import Parked
from shardkv.internal.backups.files import Manifest
from shardkv.internal.backups.loading import Restored
from shardkv.internal.backups.saving import RATE_DEFAULT
from shardkv.internal.handles import Handle
from shardkv.internal.indexes.reader import QueryReader
from shardkv.internal.loading.loader import Loadable, Loader
from shardkv.internal.loading.staging import OnDuplicate, open_stage, stage_options
from shardkv.internal.models import Model
from shardkv.internal.requests import atomic, drafts
from shardkv.internal.requests.bulk import BulkDeleter, BulkWriter
from shardkv.internal.requests.dispatcher import Dispatcher, Draft, unwrap
from shardkv.internal.scans.plan import plan_page, plan_scan
from shardkv.internal.scans.reader import ScanReader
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
from shardkv_proto.admin import ClusterStatus, Command, PartitionInfo, Verification
from shardkv_proto.encoding.expiry import Expiry
from shardkv_proto.encoding.indexes import By, Index, IndexInfo, Scope
from shardkv_proto.encoding.rows import EncodedRow
from shardkv_proto.errors import Error
from shardkv_proto.operations import Outcome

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

    @overload
    def create_table(
        self, name: str, *, exist_ok: bool = False, **options: Unpack[TableOptions]
    ) -> "Table": ...

    @overload
    def create_table(
        self, name: str, *, model: type[R], exist_ok: bool = False, **options: Unpack[TableOptions]
    ) -> "Table[R]": ...

    def create_table(
        self,
        name: str,
        *,
        model: type[Any] | None = None,
        exist_ok: bool = False,
        **options: Unpack[TableOptions],
    ) -> "Table[Any]":
        """With `exist_ok`, a table of this name is returned if it has this key and options."""
        creating = self._db.create_table(name, model=model, exist_ok=exist_ok, **options)  # type: ignore[arg-type]
        return Table(self, self._run(creating))

    @overload
    def table(self, name: str) -> "Table": ...

    @overload
    def table(self, name: str, *, model: type[R]) -> "Table[R]": ...

    def table(self, name: str, *, model: type[Any] | None = None) -> "Table[Any]":
        """With a dataclass, a msgspec Struct or a pydantic `model`, rows are instances of it."""
        return Table(self, self._run(self._db.table(name, model=model)))  # type: ignore[arg-type]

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


class Table(Handle[R]):
    def __init__(self, db: Database, table: aio.Table[R]) -> None:
        super().__init__(table.record, table.warnings, table._model)
        self._db = db
        self._table = table
        self._post = background.shared().post

    def get(self, key: Key, *, stale: bool = False, timeout: float | None = None) -> R | None:
        position = drafts.position(self.schema, key)
        result: Parked[bytes] = Parked()
        self._post(self._dispatcher(timeout).get, self.record, position, bool(stale), result)
        stored = unwrap(result.wait())
        return self._row(stored) if stored else None

    def get_many(
        self, keys: Iterable[Key], *, stale: bool = False, timeout: float | None = None
    ) -> list[R | None]:
        """The rows in the order of their keys, with None for each that is absent."""
        positions = drafts.positions(self.schema, keys)
        values = self._db._run(
            self._dispatcher(timeout).get_many(self.record, positions, bool(stale))
        )
        return [self._row(stored) if stored else None for stored in values]

    @overload
    def put(
        self,
        row: R | Mapping[str, Any],
        *,
        return_old: Literal[False] = False,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> int: ...

    @overload
    def put(
        self,
        row: R | Mapping[str, Any],
        *,
        return_old: Literal[True],
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PutOptions],
    ) -> R | None: ...

    def put(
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
        outcome = self._outcome(self._write(draft, request_id, timeout))
        return self._old_row(outcome) if return_old else outcome.version

    def update(
        self,
        key: Key,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[UpdateOptions],
    ) -> R:
        """Change a row atomically, and return the row after. Only `ttl` moves its expiry."""
        draft = drafts.update(self.schema, key, **options)
        return self._row(self._outcome(self._write(draft, request_id, timeout)).value)

    @overload
    def delete(
        self,
        key: Key,
        *,
        return_old: Literal[False] = False,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[DeleteOptions],
    ) -> None: ...

    @overload
    def delete(
        self,
        key: Key,
        *,
        return_old: Literal[True],
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[DeleteOptions],
    ) -> R | None: ...

    def delete(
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
        return self._old_row(self._outcome(self._write(draft, request_id, timeout)))

    def put_many(
        self,
        rows: Iterable[R | Mapping[str, Any] | EncodedRow],
        *,
        ttl: Expiry | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store any number of rows, not atomically, and return how many."""
        return self._feed(
            BulkWriter(self._dispatcher(timeout), self.record, ttl, self._model), rows
        )

    def load(
        self,
        rows: Loadable[R | Mapping[str, Any]],
        *,
        ttl: Expiry | None = None,
        on_duplicate: OnDuplicate = "refuse",
        timeout: float | None = None,
    ) -> int:
        """Check every row of an iterable or a data frame, then store them, and return how many."""
        record = self._db._run(self._table._current())
        with open_stage(self.schema, **stage_options(record, ttl, on_duplicate)) as stage:
            Loader(stage, record, rows, self._fields).stage()
            self._write_staged(stage, ttl, timeout)
        return stage.count

    def _write_staged(
        self, rows: Iterable[EncodedRow], ttl: Expiry | None, timeout: float | None
    ) -> None:
        if self.record.counters:
            self._db._run(self._table._write_staged(rows, ttl, timeout))
        else:
            self.put_many(rows, ttl=ttl, timeout=timeout)

    def delete_many(self, keys: Iterable[Key], *, timeout: float | None = None) -> int:
        """Delete any number of rows, not atomically, and return how many keys were given."""
        keys = drafts.several(keys)
        return self._feed(BulkDeleter(self._dispatcher(timeout), self.record), keys)

    def delete_range(
        self,
        *,
        everything: bool = False,
        timeout: float | None = None,
        **options: Unpack[RangeOptions],
    ) -> int:
        """Delete the rows that a scan would return, not atomically, and return how many."""
        return self._db._run(
            self._table.delete_range(everything=everything, timeout=timeout, **options)
        )

    def _feed(self, writer: BulkWriter, rows: Iterable[Any]) -> int:
        input_error = None
        try:
            for row in rows:
                if writer.add(row) and not self._db._run(writer.flush()):
                    break
        except Exception as error:  # noqa: BLE001 - `finish` raises it, or says how far it got.
            input_error = error
        return self._db._run(writer.finish(input_error))

    def atomic(self, *, request_id: str | None = None, timeout: float | None = None) -> "Batch[R]":
        return Batch(self, request_id, timeout)

    def scan(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> "Scan[R]":
        self._whole_rows(options)
        reader = ScanReader(self._dispatcher(timeout), plan_scan(self.record, options))
        return Scan(self._db, reader, self._model)

    def scan_page(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> Page[R]:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        self._whole_rows(options)
        reader = ScanReader(self._dispatcher(timeout), plan_page(self.record, options))
        scan = Scan(self._db, reader, self._model)
        return Page(list(scan), scan.cursor)

    def count(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> int:
        """How many rows a scan would return, counted on the nodes."""
        return self._db._run(self._table.count(timeout=timeout, **options))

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

    def query(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> "Scan[R]":
        async def begin() -> QueryReader:
            reader = self._table._query(index, options, timeout, page=False)
            await reader.open()
            return reader

        return Scan(self._db, self._db._run(begin()), self._model)

    def query_page(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> Page[R]:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        return self._db._run(self._table.query_page(index, timeout=timeout, **options))

    def query_count(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> int:
        return self._db._run(self._table.query_count(index, timeout=timeout, **options))

    def query_explain(self, index: str, **options: Unpack[QueryOptions]) -> Explanation:
        """For a global index, these are the index's partitions."""
        return self._db._run(self._table.query_explain(index, **options))

    def partitions(self) -> list[PartitionInfo]:
        return self._db._run(self._table.partitions())

    def locate(self, key: Key) -> PartitionInfo:
        """The partition of a key, or the first one of a prefix that covers the hashed columns."""
        return self._db._run(self._table.locate(key))

    def _dispatcher(self, timeout: float | None) -> Dispatcher:
        forks.check()
        connection = self._db._db._connection
        if connection is None:
            raise Error("the client is closed")
        return connection.within(timeout).dispatcher

    def _write(
        self, draft: Draft, request_id: str | None, timeout: float | None
    ) -> Outcome | Error:
        name = drafts.name(request_id)
        result: Parked[Outcome] = Parked()
        self._post(self._dispatcher(timeout).write, self.record, draft, name, result)
        return result.wait()


class Batch(atomic.Batch[R]):
    def __init__(self, table: Table[R], request_id: str | None, timeout: float | None) -> None:
        super().__init__(table, request_id)
        self._handle, self._timeout = table, timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        dispatcher = self._handle._dispatcher(self._timeout)
        self._handle._db._run(self._end(dispatcher, commit=kind is None))


class Scan(Generic[R]):
    """Rows in the order of a table or an index, read a page at a time."""

    def __init__(
        self, db: Database, reader: ScanReader | QueryReader, model: Model[R] | None
    ) -> None:
        self._model = model
        self._db = db
        self._reader = reader

    @property
    def cursor(self) -> str | None:
        """Resumes after the last row returned. None once the scan has found no more."""
        return self._reader.cursor

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        while (row := next(self._reader.rows, None)) is None:
            if self._reader.ended:
                raise StopIteration
            self._db._run(self._reader.fetch())
        return self._model.load(row) if self._model else row  # type: ignore[return-value]
