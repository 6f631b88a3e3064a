"""Makes a fork wait until the library's other threads can safely be left behind.

A child has only the thread that forked, and whatever lock another held stays held for ever. That
may be one of OpenSSL's, or that of a module half imported. So late imports are made `held_off`.
"""

import os
import threading
from collections.abc import Callable
from typing import Protocol

from shardkv_proto.errors import Error


class Pausable(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


held_off = threading.RLock()  # No other thread forks while this is held.
threads: list[Pausable] = []
_generation = 0  # A child's is one more than its parent's.


def guard() -> Callable[[], None]:
    """A check that raises in any later child, for a call whose caller's rows may fork."""
    ours = _generation

    def check() -> None:
        if _generation != ours:
            raise Error("this call began before a fork, and goes on only in the parent")

    return check


def _before() -> None:
    held_off.acquire()
    for thread in threads:
        thread.pause()


def _in_parent() -> None:
    for thread in threads:
        thread.resume()
    held_off.release()


def _in_child() -> None:
    global _generation
    _generation += 1
    threads.clear()
    held_off.release()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
