"""gRPC's threads do not survive a fork, and a child that relied on them would hang or crash.

gRPC stops them once its last object is gone. So a child can connect if the parent had no client
open, and is refused with a clear error if it had.
"""

import asyncio
import gc
import os
import threading
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from weakref import WeakSet

from shardkv.internal import background
from shardkv_proto.errors import Error

STOP_SECONDS_MAX = 5.0  # From the last close. Past this, gRPC has another user in the process.
STOP_CHECK_SECONDS = 0.01
_ENGINE_THREADS = (b"event_engine", b"lifeguard", b"grpc_")

_open_clients: WeakSet[object] = WeakSet()
_stopped_by = -inf
_running_at_fork = False
_inherited = False


def opened(client: object) -> None:
    _open_clients.add(client)


def closed(client: object) -> None:
    global _stopped_by
    _stopped_by = time.monotonic() + STOP_SECONDS_MAX
    _open_clients.discard(client)


def inherited() -> bool:
    """Whether a forebear of this process was using gRPC when it forked."""
    return _inherited


def check() -> None:
    if _inherited:
        raise Error(
            "a shardkv client or another gRPC channel was in use when this process was forked, and "
            "gRPC cannot carry on after a fork: close it first, or first use it in the child"
        )


def _is_polling() -> bool:
    return any("_poll_wrapper" in thread.name for thread in threading.enumerate())


def _engine_is_running() -> bool:
    """Its threads end a moment after the poller. They are native, so only Linux lists them."""
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has ended.
            if (task / "comm").read_bytes().startswith(_ENGINE_THREADS):
                return True
    return False


async def _let_polling_stop() -> None:
    """Closed channels linger in reference cycles, and their calls take a moment to end."""
    while _is_polling():
        gc.collect()
        if time.monotonic() > _stopped_by:
            return
        await asyncio.sleep(STOP_CHECK_SECONDS)


def _before_fork() -> None:
    global _running_at_fork
    if not _open_clients and not _inherited:
        if background.is_started():
            # There, it cannot race gRPC's own stopping.
            background.shared().run(_let_polling_stop())
        elif _is_polling():
            gc.collect()
        while time.monotonic() < _stopped_by and not _is_polling() and _engine_is_running():
            time.sleep(STOP_CHECK_SECONDS)
    _running_at_fork = bool(_open_clients) or _is_polling() or _engine_is_running()


def _in_child() -> None:
    global _inherited
    _inherited = _inherited or _running_at_fork
    if _inherited:
        gc.freeze()  # Finalising the parent's channels would crash, or close them for the parent.
    background.forget()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
