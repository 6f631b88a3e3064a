"""What a transaction and a batch are in both clients, apart from how they wait."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping
from functools import partial, wraps
from inspect import CORO_CLOSED, getcoroutinestate, iscoroutinefunction
from threading import Lock
from typing import Any, Generic, TypeVar, Unpack, cast

from shardkv.internal.handles import Handle
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.retry import numbered_write
from shardkv.internal.transactions.attempt import Attempt
from shardkv.values import CheckOptions, DeleteOptions, Key, PutOptions, R, UpdateOptions
from shardkv_proto.errors import Error, InvalidRequest
from shardkv_proto.operations import Kind, Write
from shardkv_proto.records import Table

Read = TypeVar("Read", bound=Callable[..., Any])


def must_be_awaited(read: Read) -> Read:
    """Or `if tx.get(...)` would test a coroutine, and the transaction commit what followed."""
    if not iscoroutinefunction(read):
        return read

    @wraps(read)
    def begin(self: "TransactionHandle", *args: Any, **options: Any) -> Any:
        self._reads.append(coroutine := read(self, *args, **options))
        return coroutine

    return cast(Read, begin)


class TransactionHandle:
    def __init__(self, attempt: Attempt) -> None:
        self.version: int | None = None  # Once it has committed: that of all its writes.
        self._attempt = attempt
        self._written: list[Handle[Any]] = []  # The table of each write.
        self._reads: list[Coroutine[Any, Any, object]] = []
        self._writing = Lock()  # Threads may share a transaction, whose writes are numbered.
        self._is_entered = False
        attempt.on_failure = partial(_explain, self._written, attempt.writes)

    def put(
        self, table: Handle[R], row: R | Mapping[str, Any], **options: Unpack[PutOptions]
    ) -> None:
        record = self._record(table)
        _check_options("put", options, PutOptions)
        self._add(table, drafts.put(record.schema, table._fields(row), **options))

    def update(self, table: Handle[Any], key: Key, **options: Unpack[UpdateOptions]) -> None:
        """It needs no read. The nodes apply it to the row as it is at the commit."""
        _check_options("update", options, UpdateOptions)
        self._add(table, drafts.update(self._record(table).schema, key, **options))

    def delete(self, table: Handle[Any], key: Key, **options: Unpack[DeleteOptions]) -> None:
        _check_options("delete", options, DeleteOptions)
        self._add(table, drafts.delete(self._record(table).schema, key, **options))

    def check(self, table: Handle[Any], key: Key, **options: Unpack[CheckOptions]) -> None:
        """The transaction commits only if the row then meets these conditions."""
        _check_options("check", options, CheckOptions)
        self._add(table, drafts.check(self._record(table).schema, key, **options))

    def _add(self, table: Handle[Any], draft: Draft) -> None:
        with self._writing:
            self._attempt.write(table.record, draft)
            self._written.append(table)

    def _enter(self) -> None:
        self._attempt.check_open()
        if self._is_entered:
            raise InvalidRequest("the transaction has begun already, and transactions do not nest")
        self._is_entered = True

    def _record(self, table: Handle[Any]) -> Table:
        if not self._is_entered:  # Or its writes would never be sent, and nobody would be told.
            raise InvalidRequest("the transaction has not begun: use it in a `with` block")
        if not isinstance(table, Handle):
            given = type(table).__name__
            raise InvalidRequest(f"give the table first, as db.table() returns it, not a {given}")
        if not self._is_ours(table):
            raise InvalidRequest(
                f"table {table.name!r} was opened by another client than the transaction's"
            )
        return table.record

    def _is_ours(self, table: object) -> bool:
        raise NotImplementedError

    def _check_awaited(self) -> None:
        if any(getcoroutinestate(read) != CORO_CLOSED for read in self._reads):
            raise InvalidRequest(
                "a read of the transaction was not awaited, so nothing was written: await each "
                "`tx.get` and `tx.get_many`, and any task that uses `tx`"
            )

    def _check_result(self, result: object) -> None:
        if isinstance(result, Generator | AsyncGenerator):
            raise InvalidRequest(
                "the function gave a generator, which would run after the commit: return a list"
            )
        if isinstance(result, Coroutine):
            result.close()
            raise InvalidRequest(
                "the function gave a coroutine, which would run after the commit: await it"
            )


def _check_options(op: str, options: Mapping[str, object], known: type) -> None:
    for name in options:
        if name not in known.__annotations__:
            takes = ", ".join(known.__annotations__)
            raise TypeError(f"in a transaction, {op} has no option {name!r}; it takes {takes}")


def _explain(tables: list[Handle[Any]], writes: list[tuple[Table, Write]], error: Error) -> None:
    """Name the write that failed by its row, since a caller does not count writes."""
    if error.index is None or error.index >= len(tables):
        return
    table, (_, write) = tables[error.index], writes[error.index]
    op, row = Kind(write.kind).name.lower(), table.schema.name_row(write.position)
    named = f"the {op} of row {row} in table {table.name!r}"
    error.args = (str(error).replace(numbered_write(error.index), named, 1),)
    table._give_model(error)


class BatchHandle(Generic[R]):
    """A transaction's writes, to one table."""

    def __init__(self, table: Handle[R], transaction: TransactionHandle) -> None:
        self._table, self._writer = table, transaction
        transaction._enter()

    @property
    def version(self) -> int | None:
        return self._writer.version

    def put(self, row: R | Mapping[str, Any], **options: Unpack[PutOptions]) -> None:
        self._writer.put(self._table, row, **options)

    def update(self, key: Key, **options: Unpack[UpdateOptions]) -> None:
        self._writer.update(self._table, key, **options)

    def delete(self, key: Key, **options: Unpack[DeleteOptions]) -> None:
        self._writer.delete(self._table, key, **options)

    def check(self, key: Key, **options: Unpack[CheckOptions]) -> None:
        self._writer.check(self._table, key, **options)
