"""Exclusive use of a data directory. LMDB itself lets a second process in."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardkv_proto.errors import Error


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Make the directory if need be, and hold it until the block or the process ends."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (path / "lock").open("a+")
    except OSError as error:
        raise Error(f"cannot use {path} as a data directory: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise Error(f"data directory {path} is in use by process {lock.read()}") from None
        lock.truncate(0)
        os.write(lock.fileno(), str(os.getpid()).encode())
        yield


def sync_directory(path: Path) -> None:
    """Make the names of a directory's new files survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
