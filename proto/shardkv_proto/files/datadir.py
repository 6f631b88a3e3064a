"""A data directory: exclusive use, since LMDB lets a second process in, and durable writes."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardkv_proto.errors import Error

LOCK_FILE = "lock"


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Make the directory if need be, and hold it until the block or the process ends."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (path / LOCK_FILE).open("a+")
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


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # There, only this empties the drive's own cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def write_file(path: Path, content: bytes) -> None:
    """Whole or not at all, even in a power cut."""
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        sync(file.fileno())
    draft.replace(path)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make the names of a directory's new files survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
