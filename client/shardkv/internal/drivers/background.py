"""The thread whose event loop does the work of every blocking client in the process."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from shardkv.internal import forks
from shardkv_proto.errors import Error

PAUSE_SECONDS_MAX = 2.0  # A fork waits no longer for the loop, which may be in a caller's callback.

T = TypeVar("T")


class Parked(Generic[T]):
    """A result that one thread waits for: a bare lock, which costs a fraction of a Future."""

    __slots__ = ("_given_up", "_lock", "_result")

    def __init__(self) -> None:
        self._given_up = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def done(self) -> bool:
        return self._given_up

    def set_result(self, result: T | Error, /) -> None:
        self._result = result
        self._lock.release()

    def wait(self) -> T | Error:
        try:
            self._lock.acquire()
        finally:
            self._given_up = True  # After Ctrl-C, the write is not sent again.
        return self._result


class Background:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self._inbox: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._woken = False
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
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work stops too.

    def pause(self) -> None:
        """Hold the loop between two callbacks, where it has no lock and no work half done."""
        if threading.current_thread() is not self._thread:
            paused, self._resumed = threading.Event(), threading.Event()
            self.loop.call_soon_threadsafe(_hold, paused, self._resumed)
            paused.wait(PAUSE_SECONDS_MAX)

    def resume(self) -> None:
        self._resumed.set()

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
