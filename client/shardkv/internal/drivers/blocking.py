"""The driver of the blocking client: the asyncio one, run on a background thread.

Rows are encoded and decoded, and callers' iterables read, in the calling thread.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from shardkv.internal.connection import Connection
from shardkv.internal.drivers import asynchronous, background
from shardkv.internal.drivers.background import Parked
from shardkv.internal.requests.bulk import BulkWriter
from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.retry import Name
from shardkv_proto.errors import Error, InvalidRequest
from shardkv_proto.operations import Outcome
from shardkv_proto.records import Table

if TYPE_CHECKING:
    from shardkv.internal.loading.loader import Loader

T = TypeVar("T")

Source: TypeAlias = Iterable[T]
Returned: TypeAlias = Annotated[T, "by a caller's function"]


class Opens:
    """What is open by the time that its call returns."""


class Driver:
    SOURCES = (Iterable,)

    def __init__(self, open_connection: Callable[[], Connection]) -> None:
        self._on_loop = asynchronous.Driver(open_connection)
        self._is_used = False

    @property
    def is_open(self) -> bool:
        return self._on_loop.is_open

    def connection(self, timeout: float | None = None) -> Connection:
        """Its coroutines are for `run`. Nothing else of it is safe in the calling thread."""
        return (self._on_loop.opened or self._open()).within(timeout)

    def close(self) -> None:
        self._on_loop.is_closed = True
        if self._is_used:
            self.run(self._on_loop.close())

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return background.shared().run(work)

    def result(self, returned: T) -> T:
        if isinstance(returned, Coroutine):
            returned.close()
            raise InvalidRequest("the function is async, so it needs the client of shardkv.aio")
        return returned

    def begin(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self.run(work())

    def if_not_awaited(self, note: Callable[[], None]) -> None:
        """Every call is waited for."""

    def get(
        self, table: Table, position: bytes, stale: bool, timeout: float | None
    ) -> bytes | Error:
        dispatcher = self.connection(timeout).dispatcher
        result: Parked[bytes] = Parked(shared := background.shared())
        shared.post(dispatcher.get, table, position, stale, result)
        return result.wait()

    def write(
        self, table: Table, draft: Draft, name: Name | None, timeout: float | None
    ) -> Outcome | Error:
        dispatcher = self.connection(timeout).dispatcher
        result: Parked[Outcome] = Parked(shared := background.shared())
        shared.post(dispatcher.write, table, draft, name, result)
        return result.wait()

    def add_all(self, writer: BulkWriter, rows: Source[Any], check: Callable[[], None]) -> None:
        for row in rows:
            check()
            if writer.add(row) and not self.run(writer.flush()):
                break

    def stage(self, loader: "Loader") -> None:
        loader.stage()

    def _open(self) -> Connection:
        async def connect() -> Connection:
            return self._on_loop.connection()

        if not self._is_used:
            self._is_used = True
            weakref.finalize(self, _close_forgotten, self._on_loop)
        return self.run(connect())


def _close_forgotten(driver: asynchronous.Driver) -> None:
    """Close a client that was dropped, or is still open at exit."""
    if driver.opened:
        closing = asyncio.run_coroutine_threadsafe(driver.close(), background.shared().loop)
        if not threading.current_thread().is_alive():  # The main one, at exit.
            closing.result()
