"""The blocking client. Generated from aio.py by `make blocking`: edit that file."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from os import PathLike
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from shardkv.administration.blocking import Administration
from shardkv.internal import auditing, existing, forks
from shardkv.internal.connection import Connection, RemoteConnection, Settings
from shardkv.internal.drivers.blocking import Driver, Opens, Returned, Source
from shardkv.internal.handles import Handle
from shardkv.internal.history import snapshots
from shardkv.internal.history.changes import Change
from shardkv.internal.history.feed import FeedReader, Since, check_wait
from shardkv.internal.history.instants import At
from shardkv.internal.indexes import catalog, settling
from shardkv.internal.indexes import reader as queries
from shardkv.internal.indexes.lookups import Lookup
from shardkv.internal.models import Model, model_of
from shardkv.internal.requests import drafts
from shardkv.internal.requests.bulk import BulkDeleter, BulkWriter
from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.tracing import Tracer
from shardkv.internal.scans import deletion
from shardkv.internal.scans import reader as scans
from shardkv.internal.scans.plan import ScanPlan, plan_page, plan_scan
from shardkv.internal.tables import create_command
from shardkv.internal.transactions.attempt import Attempt, check_present
from shardkv.internal.transactions.handles import BatchHandle, TransactionHandle, must_be_awaited
from shardkv.internal.transactions.scans import TransactionScan
from shardkv.values import (
    ArrowStream,
    DeleteOptions,
    Explanation,
    IndexVerification,
    Key,
    OnDuplicate,
    Page,
    PutOptions,
    QueryOptions,
    R,
    RangeOptions,
    Route,
    ScanOptions,
    TableOptions,
    UpdateOptions,
    row_of,
)
from shardkv_net.credentials import Credentials
from shardkv_proto import admin, records
from shardkv_proto.admin import PartitionInfo
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.expiry import Expiry
from shardkv_proto.encoding.indexes import By, Index, IndexInfo, Scope
from shardkv_proto.encoding.rows import EncodedRow
from shardkv_proto.encoding.salts import salted
from shardkv_proto.errors import Conflict, InvalidRequest, OutcomeUnknown

__all__ = ["Batch", "Database", "Feed", "Scan", "Snapshot", "Table", "Transaction", "connect"]

T = TypeVar("T")

# The transactions whose functions led to this code. A task that one of them began may outlive it.
_running: ContextVar[tuple["Transaction", ...]] = ContextVar("running", default=())


def connect(
    addresses: str | Iterable[str] | None = None,
    *,
    timeout: float = 10,
    route: Route = "direct",
    token: str | None = None,
    ca: str | PathLike[str] | None = None,
) -> "Database":
    """A client, which connects when first used, and again in a forked child.

    Any number of threads may share a blocking client. An asyncio client belongs to the event loop
    on which it is first used.

    `addresses` are those of any routers or nodes; the default is SHARDKV_CLUSTER, and then
    127.0.0.1:7400. `timeout`, in seconds, covers all the retries of one request, batch or page.

    A secured cluster needs a `token`, and in `ca` the path of its authority's certificate. The
    defaults are SHARDKV_TOKEN and SHARDKV_CA, and an empty string stands for none.
    """
    settings = Settings.of(addresses, timeout, route, Credentials.of_client(token, ca))
    return Database(lambda: RemoteConnection(settings))


class Database(Administration):
    def __init__(self, open_connection: Callable[[], Connection]) -> None:
        self._driver = Driver(open_connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls that are still waiting fail."""
        self._driver.close()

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
        command = create_command(name, options)
        converter = model_of(model, command.schema)
        connection, run = self._driver.connection(), self._driver.run
        created = run(existing.create(connection, command, options, exist_ok))
        return Table(self, created.table, list(created.warnings), converter)

    @overload
    def table(self, name: str) -> "Table": ...

    @overload
    def table(self, name: str, *, model: type[R]) -> "Table[R]": ...

    def table(self, name: str, *, model: type[Any] | None = None) -> "Table[Any]":
        """With a dataclass, a msgspec Struct or a pydantic `model`, rows are instances of it."""
        record = self._driver.run(self._driver.connection().table(name))
        return Table(self, record, [], model_of(model, record.schema))

    def tables(self) -> list["Table"]:
        records = self._driver.run(self._driver.connection().tables())
        return [Table(self, record, [], None) for record in records]

    def drop_table(self, name: str) -> None:
        connection, run = self._driver.connection(), self._driver.run
        run(connection.catch_up())
        record = run(connection.table(name))
        dropped = self.admin(admin.DropTable(record.id))
        run(connection.see(dropped.revision))

    def clone_table(
        self,
        name: str,
        new: str,
        *,
        at: At | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> "Table":
        """Copy a table as it is, or as it was, with its indexes, however long that takes."""
        with forks.held_off:
            from shardkv.internal import undo

        record, warnings = self._driver.run(
            undo.clone(self._driver.connection(), name, new, at, progress)
        )
        return Table(self, record, warnings, None)

    def rename_table(self, name: str, new: str, *, swap: bool = False) -> None:
        """With `swap`, the table called `new` takes this one's name in the same instant.

        Once it returns, every client's handles mean the tables that now have their names.
        """
        with forks.held_off:
            from shardkv.internal import undo

        self._driver.run(undo.rename(self._driver.connection(), name, new, bool(swap)))

    @overload
    def transact(
        self, function: Callable[["Transaction"], Returned[T]], *, timeout: float | None = None
    ) -> T: ...

    @overload
    def transact(  # type: ignore[overload-cannot-match, unused-ignore]
        self, function: Callable[["Transaction"], T], *, timeout: float | None = None
    ) -> T: ...

    def transact(
        self, function: Callable[["Transaction"], Any], *, timeout: float | None = None
    ) -> Any:
        """Call `function(tx)`, commit what it wrote, and return its result.

        After a conflict it is called again, until the timeout. So it should change only `tx`.
        """
        if any(tx._driver is self._driver and not tx._attempt.is_ended for tx in _running.get()):
            raise InvalidRequest(
                "transactions do not nest, since this one would commit even if the outer one did "
                "not: pass the outer `tx` to the function"
            )
        attempt = Attempt(self._driver.connection(timeout).dispatcher)
        attempt.gives_way = True
        while True:
            try:
                with Transaction(self._driver, attempt, timeout) as transaction:
                    result = transaction._call(function)
            except Conflict as conflict:
                attempt = self._driver.run(attempt.retry(conflict))
            except OutcomeUnknown as doubt:
                if attempt.is_submitted:
                    doubt.result = result
                raise
            else:
                return result

    def transaction(
        self, *, request_id: str | None = None, timeout: float | None = None
    ) -> "Transaction":
        """One attempt, which commits as its `with` block ends. It may raise `Conflict`."""
        attempt = Attempt(self._driver.connection(timeout).dispatcher, drafts.name(request_id))
        return Transaction(self._driver, attempt, timeout)

    def settle(self, request_id: str | None, *, timeout: float | None = None) -> int | None:
        """End the doubt of a transaction's `OutcomeUnknown`.

        Returns its version if it committed, and None if it did not. Then it never will.
        """
        connection = self._driver.connection(timeout)
        self._driver.run(connection.catch_up())
        return self._driver.run(settling.settle(connection.dispatcher, request_id))

    def snapshot(self, *tables: "str | Table[Any]", at: At | None = None) -> "Snapshot":
        """One instant across some tables, or all, for `at=`. By default it is the present."""
        return Snapshot(self._driver, tables, at)

    def changes(
        self, *tables: "str | Table[Any]", since: Since = None, follow: bool = True
    ) -> "Feed[Any]":
        """Every change after `since`, once and in order. With `follow` it waits for more."""
        return Feed(self._driver, tables, since, follow)


class Table(Handle[R]):
    def __init__(
        self, db: Database, record: records.Table, warnings: list[str], model: Model[R] | None
    ) -> None:
        super().__init__(record, warnings, model)
        self._db, self._driver = db, db._driver

    def get(
        self, key: Key, *, stale: bool = False, at: At | None = None, timeout: float | None = None
    ) -> R | None:
        if at is not None:
            return (self.get_many([key], stale=stale, at=at, timeout=timeout))[0]
        position = drafts.position(self.schema, key)
        stored = unwrap(self._driver.get(self.record, position, bool(stale), timeout))
        return self._row(stored) if stored else None

    def get_many(
        self,
        keys: Iterable[Key],
        *,
        stale: bool = False,
        at: At | None = None,
        timeout: float | None = None,
    ) -> list[R | None]:
        """The rows in the order of their keys, with None for each that is absent."""
        positions = drafts.positions(self.schema, keys)
        connection = self._driver.connection(timeout)
        values = self._driver.run(
            connection.dispatcher.get_many(self.record, positions, bool(stale))
            if at is None
            else snapshots.get_many(connection, self.record, positions, stale, at)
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
        result = self._driver.write(self.record, draft, drafts.name(request_id), timeout)
        outcome = self._outcome(result)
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
        result = self._driver.write(self.record, draft, drafts.name(request_id), timeout)
        return self._row(self._outcome(result).value)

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
        result = self._driver.write(self.record, draft, drafts.name(request_id), timeout)
        return self._old_row(self._outcome(result))

    def put_many(
        self,
        rows: Source[R | Mapping[str, Any]],
        *,
        ttl: Expiry | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store any number of rows, not atomically, and return how many."""
        return self._write_all(
            BulkWriter(self._dispatcher(timeout), self.record, ttl, self._model), rows
        )

    def load(
        self,
        rows: Source[R | Mapping[str, Any] | ArrowStream] | ArrowStream,
        *,
        ttl: Expiry | None = None,
        on_duplicate: OnDuplicate = "refuse",
        timeout: float | None = None,
    ) -> int:
        """Check every row of an iterable or a data frame, then store them, and return how many."""
        with forks.held_off:
            from shardkv.internal.loading.loader import Loader
            from shardkv.internal.loading.staging import open_stage, stage_options

        record = (self._layout()).table
        with open_stage(self.schema, **stage_options(record, ttl, on_duplicate)) as stage:
            self._driver.stage(Loader(stage, record, rows, self._fields))
            self._write_staged(stage, ttl, timeout)
        return stage.count

    def _write_staged(
        self, rows: Iterable[EncodedRow], ttl: Expiry | None, timeout: float | None
    ) -> None:
        with forks.held_off:
            from shardkv.internal.loading.counters import set_counters

        if self.record.counters:
            self._driver.run(set_counters(self._dispatcher(timeout), self.record, rows))
        else:
            self._write_all(BulkWriter(self._dispatcher(timeout), self.record, ttl), rows)

    def delete_many(self, keys: Source[Key], *, timeout: float | None = None) -> int:
        """Delete any number of rows, not atomically, and return how many keys were given."""
        drafts.check_several(keys, self._driver.SOURCES)
        return self._write_all(BulkDeleter(self._dispatcher(timeout), self.record), keys)

    def delete_range(
        self,
        *,
        everything: bool = False,
        timeout: float | None = None,
        **options: Unpack[RangeOptions],
    ) -> int:
        """Delete the rows that a scan would return, not atomically, and return how many."""
        plan = deletion.plan_erasure(self.record, options, everything)
        return self._driver.run(auditing.delete_range(self._driver.connection(timeout), plan))

    def _write_all(self, writer: BulkWriter, rows: Source[Any]) -> int:
        input_error, check_process = None, forks.guard()
        try:
            self._driver.add_all(writer, rows, check_process)
        except Exception as error:  # noqa: BLE001 - `finish` raises it, or says how far it got.
            input_error = error
        check_process()
        return self._driver.run(writer.finish(input_error))

    def atomic(self, *, request_id: str | None = None, timeout: float | None = None) -> "Batch[R]":
        """A transaction that only writes, and only to this table."""
        return Batch(self, request_id, timeout)

    def scan(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> "Scan[R]":
        return self._scan(plan_scan, options, timeout)

    def scan_page(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> Page[R]:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = self._scan(plan_page, options, timeout)
        return Page(list(scan), scan.cursor)

    def count(self, *, timeout: float | None = None, **options: Unpack[ScanOptions]) -> int:
        """How many rows a scan would return, counted on the nodes."""
        return self._driver.run(
            scans.count(self._dispatcher(timeout), plan_scan(self.record, options))
        )

    def explain(self, **options: Unpack[ScanOptions]) -> Explanation:
        plan = plan_scan(self.record, options)
        return self._driver.run(scans.explain(self._dispatcher(None), plan))

    def changes(self, *, since: Since = None, follow: bool = True) -> "Feed[R]":
        """As `Database.changes`, for this table."""
        return Feed(self._driver, [self], since, follow)

    def create_index(
        self,
        name: str,
        *,
        on: str | Iterable[str],
        scope: Scope,
        by: By = "range",
        asynchronous: bool = False,
        unique: bool = False,
        exist_ok: bool = False,
        wait: bool = True,
    ) -> Index:
        """Index the columns "name:type[:desc],...", and by default return once it is built."""
        connection = self._driver.connection()
        index = catalog.define(name, on, scope, by, asynchronous, unique)
        index = self._driver.run(catalog.create(connection, self.record, index, exist_ok))
        if wait:
            index = self._driver.run(catalog.until_built(connection, self.record, index))
        return index

    def drop_index(self, name: str) -> None:
        self._driver.run(catalog.drop(self._driver.connection(), self.record, name))

    def index(self, name: str) -> Index:
        """An index's definition and state."""
        return self._driver.run(catalog.find(self._driver.connection(), self.record, name))

    def indexes(self) -> list[IndexInfo]:
        """Every index, with the progress of its build and its lag."""
        self._layout()
        return self._db.admin(admin.ListIndexes(self.name))

    def verify_index(self, name: str, *, repair: bool = False) -> IndexVerification:
        """Look for missing and ghost entries, however long that takes."""
        with forks.held_off:
            from shardkv.internal.indexes import verification

        return self._driver.run(
            verification.verify(self._driver.connection(), self.record, name, bool(repair))
        )

    def query(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> "Scan[R]":
        return self._query(index, options, timeout, page=False)

    def query_page(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> Page[R]:
        """The first `limit` rows, 100 by default, and the cursor of the next page."""
        scan = self._query(index, options, timeout, page=True)
        return Page(list(scan), scan.cursor)

    def query_count(
        self, index: str, *, timeout: float | None = None, **options: Unpack[QueryOptions]
    ) -> int:
        return self._driver.run(
            queries.count(self._driver.connection(timeout), self.record, index, options)
        )

    def query_explain(self, index: str, **options: Unpack[QueryOptions]) -> Explanation:
        """For a global index, these are the index's partitions."""
        return self._driver.run(
            queries.explain(self._driver.connection(), self.record, index, options)
        )

    def partitions(self) -> list[PartitionInfo]:
        self._layout()  # The name may be another table's now.
        return self._db.admin(admin.ListPartitions(self.name))

    def locate(self, key: Key) -> PartitionInfo:
        """The partition of a key, or the first one of a prefix that covers the hashed columns."""
        salts = (self._layout()).table.salts
        position = salted(salts, drafts.boundary(self.schema, key))
        return next(each for each in self.partitions() if each.start <= position < each.end)

    def _layout(self) -> Layout:
        return self._driver.run(self._driver.connection().layout(self.record))

    def _scan(
        self,
        plan: Callable[[records.Table, ScanOptions], ScanPlan],
        options: ScanOptions,
        timeout: float | None,
    ) -> "Scan[R]":
        self._whole_rows(options)
        self._dispatcher(timeout)  # A closed client or a bad timeout is refused at once.
        reader = scans.ScanReader(plan(self.record, options))
        return Scan(self, reader, lambda: reader.fetch(self._dispatcher(timeout)))

    def _query(
        self, index: str, options: QueryOptions, timeout: float | None, *, page: bool
    ) -> "Scan[R]":
        self._whole_rows(options)
        connection = self._driver.connection(timeout)
        reader = queries.QueryReader(self.record, index, options, page=page)
        self._driver.begin(lambda: reader.open(connection))
        return Scan(self, reader, lambda: reader.fetch(self._driver.connection(timeout)))

    def _dispatcher(self, timeout: float | None) -> Dispatcher:
        return self._driver.connection(timeout).dispatcher


class Transaction(TransactionHandle):
    """Use in `with`. Its writes are only collected, and are sent as the block ends."""

    def __init__(self, driver: Driver, attempt: Attempt, timeout: float | None) -> None:
        super().__init__(attempt)
        self._driver, self._timeout = driver, timeout

    def __enter__(self) -> Self:
        self._enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        attempt = self._attempt
        try:
            if error is None:
                self._check_awaited()
                self._follow_fork()
                self.version = self._driver.run(attempt.commit()) or None
            elif isinstance(error, Exception) and self._driver.is_open:
                self._follow_fork()
                self._driver.run(attempt.abort(error))
        finally:
            attempt.end()
            if attempt.turn and self._driver.is_open:  # As when it is cancelled.
                self._follow_fork()
                self._driver.run(attempt.end_turn())

    @must_be_awaited
    def get(
        self, table: Table[R], key: Key, *, stale: bool = False, at: At | None = None
    ) -> R | None:
        return (self.get_many(table, [key], stale=stale, at=at))[0]

    @must_be_awaited
    def get_many(
        self, table: Table[R], keys: Iterable[Key], *, stale: bool = False, at: At | None = None
    ) -> list[R | None]:
        """The rows in the order of their keys, with None for each that is absent."""
        record = self._record(table)
        check_present(stale, at)
        positions = drafts.positions(table.schema, keys)
        self._follow_fork()
        values = self._driver.run(self._attempt.get_many(record, positions))
        return [table._row(stored) if stored else None for stored in values]

    def scan(self, table: Table[R], **options: Unpack[ScanOptions]) -> "Scan[R]":
        """It shows the writes that were made before this call."""
        record = self._record(table)
        table._whole_rows(options)
        check_present(options.get("stale"), options.get("at"))
        reader = self._attempt.scan(plan_scan(record, options))

        def fetch() -> Coroutine[Any, Any, None]:
            self._follow_fork()
            return reader.fetch()

        return Scan(table, reader, fetch)

    def query(self, table: Table[R], index: str, **options: Unpack[QueryOptions]) -> "Scan[R]":
        """The row, if there is one, whose value in a unique index is `prefix`."""
        record = self._record(table)
        table._whole_rows(options)
        reader = Lookup(self._attempt, record, index, options)

        def fetch() -> Coroutine[Any, Any, None]:
            self._follow_fork()
            return reader.fetch(self._driver.connection(self._timeout))

        return Scan(table, reader, fetch)

    def _call(self, function: Callable[["Transaction"], Any]) -> Any:
        token = _running.set((*_running.get(), self))
        try:
            result = self._driver.result(function(self))
        finally:
            _running.reset(token)
        self._check_result(result)
        return result

    def _is_ours(self, table: object) -> bool:
        return isinstance(table, Table) and table._driver is self._driver

    def _follow_fork(self) -> None:
        self._attempt.dispatcher = self._driver.connection(self._timeout).dispatcher


class Batch(BatchHandle[R]):
    """Use in `with`. Its writes are only collected, and are sent as the block ends."""

    def __init__(self, table: Table[R], request_id: str | None, timeout: float | None) -> None:
        self._transaction: Transaction = table._db.transaction(
            request_id=request_id, timeout=timeout
        )
        super().__init__(table, self._transaction)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._transaction.__exit__(kind, error, trace)


class Scan(Generic[R]):
    """Rows in the order of a table or an index, read a page at a time."""

    def __init__(
        self,
        table: Table[R],
        reader: scans.ScanReader | queries.QueryReader | TransactionScan | Lookup,
        fetch: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        self._driver, self._model = table._driver, table._model
        self._reader, self._fetch = reader, fetch

    @property
    def cursor(self) -> str | None:
        """Resumes after the last row returned. None once the scan has found no more."""
        return self._reader.cursor

    def _part_of(self, tracer: Tracer) -> Self:
        """Before it begins: count it as a step of a longer run, and not as one of its own."""
        assert isinstance(self._reader, scans.ScanReader | queries.QueryReader)
        self._reader.part_of = tracer
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        while (row := next(self._reader.rows, None)) is None:
            if self._reader.ended:
                raise StopIteration
            self._driver.run(self._fetch())
        return self._model.load(row) if self._model else row  # type: ignore[return-value]


class Snapshot(snapshots.OpenSnapshot, Opens):
    """Use in `with`. Until it ends, the nodes keep what it needs."""

    def __init__(self, driver: Driver, tables: Iterable[str | Table[Any]], at: At | None) -> None:
        super().__init__(_records(tables), at)
        self._driver = driver
        driver.begin(partial(self._take, driver.connection()))

    def __enter__(self) -> Self:
        self._driver.run(self._take(self._driver.connection()))
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._driver.run(self._end())


class Feed(Opens, Generic[R]):
    """The changes to some tables. After an error or a cancelled wait, it goes on where it was."""

    def __init__(
        self, driver: Driver, tables: Sequence[str | Table[Any]], since: Since, follow: bool
    ) -> None:
        self._driver, connection = driver, driver.connection()
        self._reader = FeedReader(_records(tables), since, bool(follow))
        self._decoders = {each.name: each._row for each in tables if isinstance(each, Table)}
        driver.begin(partial(self._reader.open, connection))
        self._reader.note_call(connection.dispatcher.network)
        driver.if_not_awaited(self._reader.note_delay)

    @property
    def cursor(self) -> str:
        """Resumes after the last change returned. It also moves on while nothing changes."""
        return self._reader.cursor

    @property
    def ended(self) -> bool:
        return self._reader.ended

    def poll(self, wait: float = 0) -> list[Change[R]]:
        """The next changes, or none if `wait` seconds pass without any, or the feed has ended."""
        check_wait(wait)
        if not (self._reader.unread or self.ended):
            self._driver.run(self._reader.fetch(self._driver.connection(), wait))
        return [] if self.ended else [self._take() for _ in range(len(self._reader.unread))]

    def close(self) -> None:
        """It ends for whoever is waiting on it, too."""
        self._reader.is_closed = True
        if self._driver.is_open:
            self._driver.run(self._reader.stop_waiting(self._driver.connection()))

    def __enter__(self) -> Self:
        self._driver.run(self._reader.open(self._driver.connection()))
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Change[R]:
        while not self.ended:
            if self._reader.unread:
                return self._take()
            self._driver.run(self._reader.fetch(self._driver.connection()))
        raise StopIteration

    def _take(self) -> Change[Any]:
        merged = self._reader.take()
        decode = self._decoders.get(merged.share.table.name, row_of)
        return Change(merged, self._reader.cursors, decode)


def _records(tables: Iterable[str | Table[Any]]) -> list[str | records.Table]:
    return [each.record if isinstance(each, Table) else each for each in tables]
