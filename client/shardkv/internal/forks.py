"""Makes a fork wait until the library's other threads can safely be left behind.

A child has only the thread that forked, and whatever lock another held stays held for ever. That
may be one of OpenSSL's, or that of a module half imported. So late imports are made `held_off`.
"""

import os
import threading
from typing import Protocol


class Pausable(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


held_off = threading.RLock()  # No other thread forks while this is held.
threads: list[Pausable] = []


def _before() -> None:
    held_off.acquire()
    for thread in threads:
        thread.pause()


def _in_parent() -> None:
    for thread in threads:
        thread.resume()
    held_off.release()


def _in_child() -> None:
    threads.clear()
    held_off.release()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
