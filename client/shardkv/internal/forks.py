"""gRPC's threads do not survive a fork, and a child that relied on them would hang or crash.

gRPC stops them once its last object is gone. So a child can connect if the parent had no client
open, and is refused with a clear error if it had.
"""

import asyncio
import gc
import os
import threading
from weakref import WeakSet

from shardkv.internal import background
from shardkv_proto.errors import Error

STOP_CHECKS_MAX = 20
STOP_CHECK_SECONDS = 0.02

open_clients: WeakSet[object] = WeakSet()
_running_at_fork = False
_inherited = False


def inherited() -> bool:
    """Whether a forebear of this process was using gRPC when it forked."""
    return _inherited


def check() -> None:
    if _inherited:
        raise Error(
            "a shardkv client was in use when this process was forked, and gRPC cannot carry on "
            "after a fork: close it before forking, or first use it in the child"
        )


def _grpc_is_running() -> bool:
    return any("_poll_wrapper" in thread.name for thread in threading.enumerate())


async def _let_grpc_stop() -> None:
    """Closed channels linger in reference cycles, and their calls take a moment to end."""
    for _ in range(STOP_CHECKS_MAX):
        if _grpc_is_running():
            gc.collect()
        if not _grpc_is_running():
            return
        await asyncio.sleep(STOP_CHECK_SECONDS)


def _before_fork() -> None:
    global _running_at_fork
    if not open_clients and not _inherited:
        if background.is_started():
            background.shared().run(_let_grpc_stop())  # There, it cannot race gRPC's own stopping.
        elif _grpc_is_running():
            gc.collect()
    _running_at_fork = bool(open_clients) or _grpc_is_running()


def _in_child() -> None:
    global _inherited
    _inherited = _inherited or _running_at_fork
    if _inherited:
        gc.freeze()  # Finalising the parent's channels would crash, or close them for the parent.
    background.forget()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
