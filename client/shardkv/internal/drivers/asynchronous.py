"""The driver of the asyncio client: all work is done on the caller's event loop."""

import asyncio
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar
from weakref import WeakSet

from shardkv.internal.connection import Connection
from shardkv.internal.requests.bulk import BulkWriter
from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.retry import Name
from shardkv_proto.errors import Error
from shardkv_proto.operations import Outcome
from shardkv_proto.records import Table

if TYPE_CHECKING:
    from shardkv.internal.loading.loader import Loader

T = TypeVar("T")

Source: TypeAlias = Iterable[T] | AsyncIterable[T]
Returned: TypeAlias = Awaitable[T]  # By a caller's async function.


class Opens:
    """What a call returns without waiting, and `await` or `async with` then opens."""

    async def __aenter__(self) -> Self:
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


class Driver:
    SOURCES = (Iterable, AsyncIterable)

    def __init__(self, open_connection: Callable[[], Connection]) -> None:
        self.opened: Connection | None = None  # In this process.
        self.is_closed = False
        self._open_connection = open_connection
        self._inherited: Connection | None = None

    @property
    def is_open(self) -> bool:
        """It has a connection in this process."""
        return self.opened is not None

    def connection(self, timeout: float | None = None) -> Connection:
        connection = self.opened or self._open()
        if connection.dispatcher.network.loop is not asyncio.get_running_loop():
            raise Error("this client belongs to another event loop: make one for each loop")
        return connection.within(timeout)

    def __getstate__(self) -> object:
        raise TypeError(
            "a client or table cannot be pickled: let the other process inherit it by a fork, "
            "as a global, or connect there"
        )

    async def close(self) -> None:
        connection, self.opened, self.is_closed = self.opened, None, True
        if connection:
            await connection.close(Error("the client is closed"))

    def run(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return work

    async def result(self, returned: Awaitable[T] | T) -> T:
        """What a caller's function gives, whether or not it is async."""
        return await returned if isinstance(returned, Awaitable) else returned

    def begin(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """A call that is not awaited cannot wait, so this work is left to the first that is."""

    def if_not_awaited(self, note: Callable[[], None]) -> None:
        """Call this once the caller has let other work run."""
        asyncio.get_running_loop().call_soon(note)

    def get(
        self, table: Table, position: bytes, stale: bool, timeout: float | None
    ) -> Awaitable[bytes | Error]:
        dispatcher = self.connection(timeout).dispatcher
        result = dispatcher.network.loop.create_future()
        dispatcher.get(table, position, stale, result)
        return result

    def write(
        self, table: Table, draft: Draft, name: Name | None, timeout: float | None
    ) -> Awaitable[Outcome | Error]:
        dispatcher = self.connection(timeout).dispatcher
        result = dispatcher.network.loop.create_future()
        dispatcher.write(table, draft, name, result)
        return result

    async def add_all(
        self, writer: BulkWriter, rows: Source[Any], check: Callable[[], None]
    ) -> None:
        """Until the rows end, a write fails, or `check` raises as a row is taken."""
        if isinstance(rows, AsyncIterable):
            async for row in rows:
                check()
                if writer.add(row) and not await writer.flush():
                    break
        else:
            for row in rows:
                check()
                if writer.add(row) and not await writer.flush():
                    break

    async def stage(self, loader: "Loader") -> None:
        await loader.stage_in_turns()

    def _open(self) -> Connection:
        if self.is_closed:
            raise Error("the client is closed")
        loop = asyncio.get_running_loop()
        if any(each.dispatcher.network.loop is loop for each in _of_parents):
            # The two processes would take each other's events.
            raise Error("this event loop is the parent process's: start another, with asyncio.run")
        _drivers.add(self)
        connection = self._open_connection()
        if self._inherited:
            connection.continue_from(self._inherited)
        self.opened = connection
        return connection


_drivers: WeakSet[Driver] = WeakSet()
_of_parents: list[Connection] = []  # Kept, so that collecting them runs no task's clean-up here.


def _leave_connections_to_parent() -> None:
    for driver in _drivers:
        if driver.opened:
            _of_parents.append(driver.opened)
            driver._inherited, driver.opened = driver.opened, None


os.register_at_fork(after_in_child=_leave_connections_to_parent)
