"""The thread whose event loop does the work of every blocking client in the process.

Threads take turns as tasks would. The loop wakes the first of those that it has answered, each
wakes the next, and the last wakes the loop. So they do not fight for the GIL, and whatever they ask
next shares messages.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import copy_context
from operator import methodcaller
from typing import Any, Generic, TypeVar

import uvloop

from shardkv.internal import forks
from shardkv_proto.errors import Error

PAUSE_SECONDS_MAX = 2.0  # A fork waits no longer for the loop, which may be in a caller's callback.
TURNS_SECONDS_MAX = 0.005  # Then the threads that have yet to run are all woken, and it goes on.

T = TypeVar("T")


class Parked(Generic[T]):
    """A result that one thread waits for: a bare lock, which costs a fraction of a Future."""

    __slots__ = ("_background", "_given_up", "_result", "lock")

    def __init__(self, background: "Background") -> None:
        self.lock = threading.Lock()
        self.lock.acquire()
        self._background, self._given_up = background, False

    def done(self) -> bool:
        return self._given_up

    def set_result(self, result: T | Error, /) -> None:
        self._result = result
        self._background.wake_soon(self.lock)

    def wait(self) -> T | Error:
        try:
            self.lock.acquire()
        finally:
            self._given_up = True  # After Ctrl-C, the write is not sent again.
        self._background.wake_next()
        return self._result


class Background:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self._inbox: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._woken = False
        self._answered: list[threading.Lock] = []  # Of threads, in this turn of the loop.
        # Each step takes a lock and releases it, in C, so that Ctrl-C cannot come between the two.
        self._turns: Iterator[None] = iter(())
        self._thread = threading.Thread(target=self.loop.run_forever, name="shardkv", daemon=True)
        self._resumed = threading.Event()
        self._thread.start()
        forks.threads.append(self)

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Call a function on the loop. Threads that post at about one time share a wake-up."""
        self._inbox.append((function, arguments))
        if not self._woken:
            self._woken = True
            self.loop.call_soon_threadsafe(self._drain)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        ended: Parked[object] = Parked(self)
        tasks: list[asyncio.Task[T]] = []
        context = copy_context()  # The loop's own is that of whichever thread woke it.

        def start() -> None:
            tasks.append(self.loop.create_task(coroutine, context=context))
            tasks[0].add_done_callback(ended.set_result)

        try:
            self.post(start)
            ended.wait()
        except BaseException:  # After Ctrl-C, the work stops too.
            self.post(lambda: tasks and tasks[0].cancel())
            raise
        return tasks[0].result()

    def wake_soon(self, lock: threading.Lock) -> None:
        if not self._answered:
            self.loop.call_soon(self._give_turns)
        self._answered.append(lock)

    def wake_next(self) -> None:
        next(self._turns, None)

    def pause(self) -> None:
        """Hold the loop between two callbacks, where it has no lock and no work half done."""
        if threading.current_thread() is not self._thread:
            paused, self._resumed = threading.Event(), threading.Event()
            self.loop.call_soon_threadsafe(_hold, paused, self._resumed)
            paused.wait(PAUSE_SECONDS_MAX)

    def resume(self) -> None:
        self._resumed.set()

    def _give_turns(self) -> None:
        own = threading.Lock()
        own.acquire()
        self._turns = map(methodcaller("release"), [*self._answered, own])
        self._answered, self._woken = [], True
        self.wake_next()
        own.acquire(timeout=TURNS_SECONDS_MAX)
        for _ in self._turns:  # One is slow, or has been interrupted and so wakes nobody.
            pass
        self._drain()

    def _drain(self) -> None:
        self._woken = False  # First, so that whatever is posted too late wakes the loop again.
        for _ in range(len(self._inbox)):
            function, arguments = self._inbox.popleft()
            function(*arguments)


def _hold(paused: threading.Event, resumed: threading.Event) -> None:
    paused.set()
    resumed.wait()


_shared: Background | None = None


def shared() -> Background:
    global _shared
    if _shared is None:
        with forks.held_off:
            _shared = _shared or Background()
    return _shared


def _forget() -> None:
    """The thread is gone. Its loop is never touched again, since the parent shares its poller."""
    global _shared
    _shared = None


os.register_at_fork(after_in_child=_forget)
