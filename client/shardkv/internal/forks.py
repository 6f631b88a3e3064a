"""gRPC's threads and sockets do not survive a fork, and a child that used them would hang."""

import os

from shardkv_proto.errors import Error

_connected_in: int | None = None  # The id of the process in which gRPC was started.


def before_connecting() -> None:
    global _connected_in
    _connected_in = _connected_in or os.getpid()
    check_same_process(_connected_in)


def check_same_process(pid: int) -> None:
    if pid != os.getpid():
        raise Error(
            "a shardkv client was used before this process was forked, and gRPC cannot carry on "
            "after a fork: first use it in the child, or start children with the spawn method"
        )
