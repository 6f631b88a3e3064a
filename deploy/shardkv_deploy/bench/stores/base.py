"""What the benchmark asks of a store. Rows go in and come out as dictionaries."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, Protocol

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

    def pids(self) -> list[int]:
        """Of its servers, if they were started here."""
        return []


class Contender(Store):
    """A cluster that was started for a comparison, and may be broken."""

    version: str

    @abstractmethod
    async def leader(self) -> str:
        """The server that leads the most."""

    @abstractmethod
    def kill(self, server: str) -> None: ...

    @abstractmethod
    async def revive(self, server: str) -> None:
        """Start it again, and return once the cluster is whole."""

    async def put_despite(self, server: str, table: Table, rows: list[Row]) -> None:
        """Write as a well-made application would, while `server` may be dead."""
        await table.put_many(rows)
