"""What the driver asks of a store, and shardkv as one. Rows go in and out as dictionaries."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol, Unpack

import shardkv
from shardkv import aio
from shardkv.values import TableOptions
from shardkv_deploy.bench.data import Row


class Table(Protocol):
    def get(self, key: str, /) -> Awaitable[Any]: ...

    def get_many(self, keys: list[str], /) -> Awaitable[Sequence[Row | None]]: ...

    def put(self, row: Row, /) -> Awaitable[object]: ...

    def put_many(self, rows: Iterable[Row], /) -> Awaitable[object]: ...

    def scan(self, start: str, end: str, /) -> Awaitable[Sequence[Row]]: ...


class Store(ABC):
    scans = True
    threads = 0  # If its tables block, how many threads call them.

    @abstractmethod
    async def create_table(self, ordered: bool) -> Table: ...

    async def load(self, table: Table, rows: Iterable[Row]) -> None:
        """Fill a new table, in the store's fastest way."""
        await table.put_many(rows)

    def pids(self) -> list[int]:
        """Of its servers, if they were started here."""
        return []


class AsyncTable:
    def __init__(self, table: aio.Table) -> None:
        self.table = table
        self.get, self.get_many = table.get, table.get_many
        self.put, self.put_many = table.put, table.put_many

    async def scan(self, start: str, end: str) -> Sequence[Row]:
        return [row async for row in self.table.scan(gte=start, lt=end)]


class Shardkv(Store):
    """Any cluster. Its tables have default settings, unless `options` says otherwise."""

    def __init__(self, db: aio.Database, **options: Unpack[TableOptions]) -> None:
        self.db = db
        self.options = options
        self.tables: list[str] = []

    async def create_table(self, ordered: bool) -> AsyncTable:
        key: TableOptions = {"range": "key:str"} if ordered else {"hash": "key:str"}
        self.tables.append(f"bench_{secrets.token_hex(6)}")  # First, in case of an interruption.
        try:
            return AsyncTable(await self.db.create_table(self.tables[-1], **(key | self.options)))
        except (shardkv.Unavailable, shardkv.InvalidRequest, shardkv.ConditionFailed):
            self.tables.pop()
            raise

    async def load(self, table: Table, rows: Iterable[Row]) -> None:
        """Rows that come in a range table's order have no need of sorting."""
        assert isinstance(table, AsyncTable)
        await (table.table.load if table.table.schema.hashed else table.put_many)(rows)

    async def drop_tables(self) -> None:
        while self.tables:
            with suppress(shardkv.NotFound):
                await self.db.drop_table(self.tables.pop())
