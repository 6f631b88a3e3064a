"""Gathers the single operations of many callers into few calls.

A message costs as much as some twenty operations in it. Whatever is asked in one turn of the loop
leaves together. But a crowd of callers is answered node by node, and would return in ever smaller
groups. So while a crowd is being answered, those who ask again wait for the rest of it.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from shardkv.internal.requests.calls import Receiver
from shardkv_proto.errors import Error
from shardkv_proto.records import Table

CROWD_CALLERS_MIN = 8
HOLD_SECONDS_MAX = 0.002  # So that one slow partition does not hold up the others.

Item = TypeVar("Item")
T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class Waiter(Protocol[T_contra]):
    """A future, or its like for a thread. Errors arrive as results."""

    def done(self) -> bool: ...

    def set_result(self, result: T_contra | Error, /) -> None: ...


class Each(Generic[T]):
    """Gives each item's result to a waiter of its own."""

    def __init__(self, waiters: Sequence[Waiter[T]]) -> None:
        self.missing = len(waiters)
        self.on_finished: Callable[[], None] | None = None
        self._waiters = waiters

    def deliver(self, item: int, result: T | Error) -> None:
        waiter = self._waiters[item]
        if not waiter.done():
            waiter.set_result(result)
        self.missing -= 1
        if not self.missing and self.on_finished:
            self.on_finished()

    def wants(self, item: int) -> bool:
        return not self._waiters[item].done()


class Gatherer(Generic[Item, T]):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        start: Callable[[Table, list[Item], Receiver[T]], None],
    ) -> None:
        self._loop = loop
        self._start = start
        self._by_layout: dict[int, tuple[Table, list[Item], list[Waiter[T]]]] = {}
        self._crowd: Each[T] | None = None
        self._hold: asyncio.TimerHandle | None = None

    def add(self, table: Table, item: Item, waiter: Waiter[T]) -> None:
        gathered = self._by_layout.get(table.layout)
        if gathered is None:
            if not self._by_layout:
                self._schedule()
            gathered = self._by_layout[table.layout] = table, [], []
        gathered[1].append(item)
        gathered[2].append(waiter)

    def flush(self) -> None:
        self._crowd = self._hold = None
        while self._by_layout:
            table, items, waiters = self._by_layout.popitem()[1]
            receiver = Each(waiters)
            if len(items) >= CROWD_CALLERS_MIN:
                self._crowd = receiver
            self._start(table, items, receiver)

    def _schedule(self) -> None:
        if self._crowd and self._crowd.missing:
            self._hold = self._loop.call_later(HOLD_SECONDS_MAX, self.flush)
            self._crowd.on_finished = self._release
        else:
            self._loop.call_soon(self.flush)

    def _release(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None
            self._loop.call_soon(self.flush)  # After the callers just answered have had their turn.
