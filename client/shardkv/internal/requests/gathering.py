"""Gathers the operations of many callers into few messages.

A message costs as much CPU as many operations in it. Whatever is asked in one turn of the loop
leaves together. But a crowd of callers is answered node by node, and would return in ever smaller
groups. So while a crowd is being answered, those who ask again wait for the rest of it. Batches
that are worth a message leave at once, so that the nodes work while the next are being made.

A crowd that stays unanswered is waiting for a stalled partition or node, as the next may well be.
Until it has its answers, nobody waits for anybody.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, count, repeat
from typing import Generic, Protocol, TypeAlias, TypeVar, cast

from shardkv.internal.requests.calls import Receiver
from shardkv.internal.requests.runtime import Future, Loop, Timer
from shardkv.internal.requests.tracing import CALLER, SEVERAL_CALLERS
from shardkv_proto.errors import Error
from shardkv_proto.records import Table

CROWD_CALLERS_MIN = 8
HOLD_SECONDS_MAX = 0.02
STALL_SECONDS = 0.1  # A wave that is overdue by this much is not merely slow.
WORTH_SENDING_ITEMS = 400

Item = TypeVar("Item")
T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

Results: TypeAlias = Future[list[T | Error]]


class Waiter(Protocol[T_contra]):
    """A future, or its like for a thread. Errors arrive as results."""

    def done(self) -> bool: ...

    def set_result(self, result: T_contra | Error, /) -> None: ...


class _Waiters:
    def __init__(self, items: int) -> None:
        self.on_finished: Callable[[], None] | None = None
        self._missing = items

    def _count(self, delivered: int) -> None:
        self._missing -= delivered
        if not self._missing and self.on_finished:
            self.on_finished()


class Each(_Waiters, Generic[T]):
    """Gives each item's result to a waiter of its own."""

    def __init__(self, waiters: Sequence[Waiter[T]]) -> None:
        super().__init__(len(waiters))
        self._waiters = waiters

    def deliver(self, items: Sequence[int], results: Sequence[T | Error]) -> None:
        for item, result in zip(items, results, strict=True):
            waiter = self._waiters[item]
            if not waiter.done():
                waiter.set_result(result)
        self._count(len(items))

    def wants(self, item: int) -> bool:
        return not self._waiters[item].done()


class Runs(_Waiters, Generic[T]):
    """Gives the results of each run of items to one future, together."""

    def __init__(self, lengths: Sequence[int], futures: Sequence[Results[T]]) -> None:
        self._futures = futures
        self._starts = list(accumulate(lengths, initial=0))
        self._lacking = list(lengths)
        self._run_of = list(chain.from_iterable(map(repeat, count(), lengths)))
        self._results = cast(list[T | Error], [None] * len(self._run_of))
        super().__init__(len(self._results))

    def deliver(self, items: Sequence[int], results: Sequence[T | Error]) -> None:
        kept, lacking, run_of = self._results, self._lacking, self._run_of
        for item, result in zip(items, results, strict=True):
            kept[item], run = result, run_of[item]
            lacking[run] -= 1
            if not lacking[run] and not self._futures[run].done():
                self._futures[run].set_result(kept[self._starts[run] : self._starts[run + 1]])
        self._count(len(items))

    def wants(self, item: int) -> bool:
        return not self._futures[self._run_of[item]].done()


class First(Generic[T]):
    """Gives a future the first results that fit so many bytes, and at least one."""

    def __init__(
        self, items: int, bytes_max: int, size_of: Callable[[T], int], future: Results[T]
    ) -> None:
        self._end, self._left_bytes, self._future = items, bytes_max, future
        self._size_of = size_of
        self._kept: dict[int, T | Error] = {}

    def deliver(self, items: Sequence[int], results: Sequence[T | Error]) -> None:
        for item, result in zip(items, results, strict=True):
            if self.wants(item):
                self._kept[item] = result
                self._left_bytes -= self._size(result)
        while self._left_bytes < 0 and self._end > 1:
            self._end -= 1
            if self._end in self._kept:
                self._left_bytes += self._size(self._kept.pop(self._end))
        if len(self._kept) == self._end and not self._future.done():
            self._future.set_result([self._kept.pop(item) for item in range(self._end)])

    def wants(self, item: int) -> bool:
        return item < self._end and not self._future.done()

    def _size(self, result: T | Error) -> int:
        return 0 if isinstance(result, Error) else self._size_of(result)


class _Wave:
    """The calls that are under way together."""

    def __init__(self) -> None:
        self.callers = 0
        self.open_calls = 0


class Gatherer(Generic[Item, T]):
    def __init__(
        self,
        loop: Loop,
        start: Callable[[Table, list[Item], Receiver[T]], None],
    ) -> None:
        self._loop = loop
        self._start = start
        self._singles: dict[int, tuple[Table, list[Item], list[Waiter[T]]]] = {}  # By layout.
        self._batches: dict[int, tuple[Table, list[list[Item]], list[Results[T]]]] = {}
        self._whose: dict[int, str] = {}  # In a server: for whom each layout's items are.
        self._wave = _Wave()
        self._overdue: dict[_Wave, float] = {}  # Since when, oldest first.
        self._hold: Timer | None = None

    def add(self, table: Table, item: Item, waiter: Waiter[T]) -> None:
        gathered = self._singles.get(table.layout)
        if gathered is None:
            self._schedule()
            gathered = self._singles[table.layout] = table, [], []
        gathered[1].append(item)
        gathered[2].append(waiter)
        if caller := CALLER.get():
            self._note_caller(table, caller)

    def add_batch(self, table: Table, items: list[Item]) -> Results[T]:
        self._schedule()
        _, batches, futures = self._batches.setdefault(table.layout, (table, [], []))
        batches.append(items)
        futures.append(results := self._loop.create_future())
        if caller := CALLER.get():
            self._note_caller(table, caller)
        if sum(map(len, batches)) >= WORTH_SENDING_ITEMS:
            self.flush()
        return results

    def _note_caller(self, table: Table, caller: str) -> None:
        if self._whose.setdefault(table.layout, caller) != caller:
            self._whose[table.layout] = SEVERAL_CALLERS

    def flush(self) -> None:
        if self._hold:  # The wave is overdue, and is not waited for again.
            self._hold.cancel()
            self._overdue[self._wave] = self._loop.time()
            self._hold, self._wave = None, _Wave()
        singles, batches, whose = self._singles, self._batches, self._whose
        self._singles, self._batches, self._whose = {}, {}, {}
        for table, items, waiters in singles.values():
            self._launch(table, items, Each(waiters), len(items), whose)
        for table, runs, futures in batches.values():
            receiver = Runs(list(map(len, runs)), futures)
            self._launch(table, list(chain.from_iterable(runs)), receiver, len(runs), whose)

    def _launch(
        self,
        table: Table,
        items: list[Item],
        receiver: Each[T] | Runs[T],
        callers: int,
        whose: dict[int, str],
    ) -> None:
        receiver.on_finished = partial(self._finished, self._wave)
        self._wave.callers += callers
        self._wave.open_calls += 1
        before = CALLER.set(whose.get(table.layout, ""))  # Not whoever happens to flush.
        try:
            self._start(table, items, receiver)
        finally:
            CALLER.reset(before)

    def _schedule(self) -> None:
        if self._singles or self._batches:
            return
        if self._wave.callers >= CROWD_CALLERS_MIN and not self._is_stalled():
            self._hold = self._loop.call_later(HOLD_SECONDS_MAX, self.flush)
        else:
            self._loop.call_soon(self.flush)

    def _is_stalled(self) -> bool:
        since = next(iter(self._overdue.values()), None)
        return since is not None and self._loop.time() - since >= STALL_SECONDS

    def _finished(self, wave: _Wave) -> None:
        wave.open_calls -= 1
        if wave.open_calls:
            return
        self._overdue.pop(wave, None)
        if wave is self._wave:
            wave.callers = 0
            if self._hold:
                self._hold.cancel()
                self._hold = None
                self._loop.call_soon(self.flush)  # After those just answered have had their turn.
