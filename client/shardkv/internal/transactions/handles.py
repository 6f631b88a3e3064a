"""What a transaction and a batch are in both clients, apart from how they wait."""

from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, Generic, Unpack

from shardkv.internal.handles import Handle
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.transactions.attempt import Attempt
from shardkv.values import CheckOptions, DeleteOptions, Key, PutOptions, R, UpdateOptions
from shardkv_proto.errors import Error, InvalidRequest
from shardkv_proto.records import Table


class TransactionHandle:
    def __init__(self, attempt: Attempt) -> None:
        self.version: int | None = None  # Once it has committed: that of all its writes.
        self._attempt = attempt
        self._written: list[Handle[Any]] = []  # The table of each write.
        self._is_entered = False

    def put(
        self, table: Handle[R], row: R | Mapping[str, Any], **options: Unpack[PutOptions]
    ) -> None:
        record = self._record(table)
        self._add(table, drafts.put(record.schema, table._fields(row), **options))

    def update(self, table: Handle[Any], key: Key, **options: Unpack[UpdateOptions]) -> None:
        """It needs no read. The nodes apply it to the row as it is at the commit."""
        self._add(table, drafts.update(self._record(table).schema, key, **options))

    def delete(self, table: Handle[Any], key: Key, **options: Unpack[DeleteOptions]) -> None:
        self._add(table, drafts.delete(self._record(table).schema, key, **options))

    def check(self, table: Handle[Any], key: Key, **options: Unpack[CheckOptions]) -> None:
        """The transaction commits only if the row then meets these conditions."""
        self._add(table, drafts.check(self._record(table).schema, key, **options))

    def _add(self, table: Handle[Any], draft: Draft) -> None:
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

    def _give_model(self, error: Error) -> None:
        if error.index is not None and error.index < len(self._written):
            self._written[error.index]._give_model(error)

    def _check_result(self, result: object) -> None:
        if isinstance(result, Generator | AsyncGenerator):
            raise InvalidRequest(
                "the function gave a generator, which would run after the commit: return a list"
            )


class BatchHandle(Generic[R]):
    """A transaction's writes, to one table."""

    def __init__(self, table: Handle[R], transaction: TransactionHandle) -> None:
        self._table, self._writer = table, transaction
        transaction._enter()

    @property
    def version(self) -> int | None:
        return self._writer.version

    @property
    def versions(self) -> list[int]:
        """Of each write, once the batch has taken effect. They are all the same."""
        return [self.version] * len(self._writer._written) if self.version else []

    def put(self, row: R | Mapping[str, Any], **options: Unpack[PutOptions]) -> None:
        self._writer.put(self._table, row, **options)

    def update(self, key: Key, **options: Unpack[UpdateOptions]) -> None:
        self._writer.update(self._table, key, **options)

    def delete(self, key: Key, **options: Unpack[DeleteOptions]) -> None:
        self._writer.delete(self._table, key, **options)

    def check(self, key: Key, **options: Unpack[CheckOptions]) -> None:
        self._writer.check(self._table, key, **options)
