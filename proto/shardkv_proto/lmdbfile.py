"""Opening an LMDB file, a node's or a lone router's: checked first, and mapped as far as fits."""

import errno
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import lmdb

from shardkv_proto.errors import Error

MAP_BYTES = 1 << 40  # Address space only: the file grows as it fills.
MAP_STEP_BYTES = 64 << 20  # Where that is not to be had, the map grows with the file, by this.
HEAP_BYTES = 512 << 20  # The address space that a map must leave for the rest of the process.

# LMDB 0.9 on a 64-bit machine.
_MAGIC = 0xBEEFC0DE
_META = struct.Struct("=16xI20xI36xQ48xQQ")  # Magic, page size, free list, last page, transaction.
_PAGE = struct.Struct("=10xHH2x")  # Flags, and where the offsets of its nodes end.
_NODE = struct.Struct("=IHH")  # A child's page or a value's size, flags, and the key's size.
_BRANCH = _OVERFLOWS = 1
_NO_PAGE = 2**64 - 1
_PAGE_SIZES = [1 << bits for bits in range(12, 17)]
_DEPTH_MAX = 32


def open_file(path: Path, *, subdir: bool, readonly: bool = False) -> lmdb.Environment:
    """`path` is the file, or with `subdir` its folder. A reader leaves no trace there."""
    map_bytes = MAP_BYTES
    if not _has_room(map_bytes):
        file = _file(path, subdir)
        map_bytes = (file.stat().st_size if file.exists() else 0) + MAP_STEP_BYTES
        _require_room(map_bytes, map_bytes)
    return _open(path, subdir, map_bytes, readonly)


def reopen(environment: lmdb.Environment, *, grow: bool) -> lmdb.Environment:
    """The cure for `PanicError`, and with `grow` for `MapFullError`. It ends every transaction.

    After an `OSError` the old environment is as it was. After an `Error` there is none.
    """
    path, subdir = Path(environment.path()), environment.flags()["subdir"]
    map_bytes = environment.info()["map_size"] + grow * MAP_STEP_BYTES
    if grow:
        _require_room(MAP_STEP_BYTES, map_bytes)
    with _file(path, subdir).open("r+b") as file:  # A disk that still fails would fail here.
        file.read(_META.size)
    environment.close()
    try:
        return _open(path, subdir, map_bytes, readonly=False)
    except lmdb.Error as error:
        raise Error(f"cannot open {path} again: {error}") from error


def _file(path: Path, subdir: bool) -> Path:
    return path / "data.mdb" if subdir else path


def _open(path: Path, subdir: bool, map_bytes: int, readonly: bool) -> lmdb.Environment:
    # The directory's own lock keeps other processes out. With `writemap`, a full disk would be
    # SIGBUS, not an error.
    return lmdb.open(
        str(path),
        subdir=subdir,
        map_size=map_bytes,
        mode=0o700,
        readonly=readonly,
        lock=not readonly,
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


def flaw_in(path: Path) -> str:
    """Why LMDB must not be let near a file, if so. A page beyond its end would be SIGBUS."""
    size_bytes = path.stat().st_size
    cut_short = f"it has been cut short, to {size_bytes:,} bytes"
    if size_bytes < 2 * _PAGE_SIZES[0]:
        return cut_short
    with path.open("rb") as file:
        first = _META.unpack(file.read(_META.size))
        page_bytes = first[1]
        if first[0] != _MAGIC or page_bytes not in _PAGE_SIZES:
            return "its header is damaged, or is not LMDB's"
        if size_bytes < 2 * page_bytes:
            return cut_short
        file.seek(page_bytes)
        second = _META.unpack(file.read(_META.size))
        if second[:2] != first[:2]:
            return "its header is damaged"
        _, _, free_list, last_page, _ = max(first, second, key=lambda meta: meta[-1])
        absent = range(size_bytes // page_bytes, last_page + 1)
        # A sound file may end early too: LMDB never writes a page that one transaction both took
        # and freed.
        try:
            free = _free_pages(file, page_bytes, free_list, _DEPTH_MAX) if absent else ()
            if sum(page in absent for page in free) >= absent.stop - absent.start:
                return ""
        except (struct.error, ValueError):
            pass
    return f"{cut_short} of {absent.stop * page_bytes:,}"


def _free_pages(file: BinaryIO, page_bytes: int, page: int, depth_max: int) -> Iterator[int]:
    """The pages listed in the free list's tree, from `page` down."""

    def seek(page: int, offset: int) -> None:
        if not depth_max or page * page_bytes >= file.seek(0, os.SEEK_END):
            raise ValueError("the free list is not whole")
        file.seek(page * page_bytes + offset)

    if page == _NO_PAGE:
        return
    seek(page, 0)
    content = file.read(page_bytes)
    kind, end = _PAGE.unpack_from(content)
    for (at,) in struct.iter_unpack("=H", content[_PAGE.size : end]):
        number, flags, key_bytes = _NODE.unpack_from(content, at)
        if kind & _BRANCH:
            yield from _free_pages(file, page_bytes, flags << 32 | number, depth_max - 1)
            continue
        value = content[at + _NODE.size + key_bytes :]
        if flags & _OVERFLOWS:
            seek(struct.unpack_from("=Q", value)[0], _PAGE.size)
            value = file.read(number)
        (count,) = struct.unpack_from("=Q", value)
        yield from struct.unpack_from(f"={count}Q", value, 8)
