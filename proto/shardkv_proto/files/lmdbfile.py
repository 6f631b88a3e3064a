"""Opening an LMDB file, a node's or a lone router's: mapped as far as the address space allows."""

import errno
import mmap
from pathlib import Path

import lmdb

from shardkv_proto.errors import Error

MAP_BYTES = 1 << 40  # Address space only: the file grows as it fills.
MAP_STEP_BYTES = 64 << 20  # Where that is not to be had, the map grows with the file, by this.
HEAP_BYTES = 512 << 20  # The address space that a map must leave for the rest of the process.


def open_file(
    path: Path, *, subdir: bool, readonly: bool = False, sync: bool = True
) -> lmdb.Environment:
    """`path` is the file, or with `subdir` its folder. A reader leaves no trace there."""
    map_bytes = MAP_BYTES
    if not _has_room(map_bytes):
        file = _file(path, subdir)
        map_bytes = (file.stat().st_size if file.exists() else 0) + MAP_STEP_BYTES
        _require_room(map_bytes, map_bytes)
    return _open(path, subdir, map_bytes, readonly, sync)


def reopen(environment: lmdb.Environment, *, grow: bool) -> lmdb.Environment:
    """The cure for `PanicError`, and with `grow` for `MapFullError`. It ends every transaction.

    After an `OSError` the old environment is as it was. After an `Error` there is none.
    """
    path, flags = Path(environment.path()), environment.flags()
    subdir, sync = flags["subdir"], flags["sync"]
    map_bytes = environment.info()["map_size"] + grow * MAP_STEP_BYTES
    if grow:
        _require_room(MAP_STEP_BYTES, map_bytes)
    with _file(path, subdir).open("r+b") as file:  # A disk that still fails would fail here.
        file.read(1)
    environment.close()
    try:
        return _open(path, subdir, map_bytes, readonly=False, sync=sync)
    except lmdb.Error as error:
        raise Error(f"cannot open {path} again: {error}") from error


def _file(path: Path, subdir: bool) -> Path:
    return path / "data.mdb" if subdir else path


def _open(path: Path, subdir: bool, map_bytes: int, readonly: bool, sync: bool) -> lmdb.Environment:
    # The directory's own lock keeps other processes out. With `writemap`, a full disk would be
    # SIGBUS, not an error.
    return lmdb.open(
        str(path),
        subdir=subdir,
        map_size=map_bytes,
        mode=0o700,
        readonly=readonly,
        lock=not readonly,
        sync=sync,
        readahead=False,
        writemap=False,
        lib_version=0,
    )


def _has_room(size_bytes: int) -> bool:
    try:
        mmap.mmap(-1, size_bytes + HEAP_BYTES, flags=mmap.MAP_PRIVATE, prot=0).close()
    except OSError:
        return False
    return True


def _require_room(more_bytes: int, map_bytes: int) -> None:
    if not _has_room(more_bytes):
        raise OSError(
            errno.ENOMEM,
            f"the process has too little address space to map {map_bytes >> 20} MiB of data and "
            f"keep {HEAP_BYTES >> 20} MiB free; raise its limit (`ulimit -v`, or systemd's "
            "LimitAS) and restart it",
        )
