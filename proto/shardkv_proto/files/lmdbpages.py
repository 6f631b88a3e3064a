"""Reading an LMDB file without LMDB, which a damaged or missing page can crash."""

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

# LMDB 0.9 on a 64-bit machine.
_MAGIC = 0xBEEFC0DE
_META = struct.Struct("=16xI20xI36xQ40xQQQ")
_PAGE = struct.Struct("=10xHH2x")  # Flags, and where the offsets of its nodes end.
_NODE = struct.Struct("=IHH")  # A child's page or a value's size, flags, and the key's size.
_NUMBER = struct.Struct("=Q")
_BRANCH = _OVERFLOWS = 1
_PAGE_SIZES = [1 << bits for bits in range(12, 17)]


class _Meta(NamedTuple):
    magic: int
    page_bytes: int
    free_root: int
    root: int
    last_page: int
    transaction: int


def flaw_in(path: Path) -> str:
    """Why LMDB must not be let near a file, if so. A page beyond its end would be SIGBUS."""
    size_bytes = path.stat().st_size
    cut_short = f"it has been cut short, to {size_bytes:,} bytes"
    with path.open("rb") as file:
        metas = _metas(file)
        if size_bytes < 2 * (metas[0].page_bytes if metas else _PAGE_SIZES[0]):
            return cut_short
        if len(metas) < 2:
            return "its header is damaged, or is not LMDB's"
        meta = metas[0]
        absent = range(size_bytes // meta.page_bytes, meta.last_page + 1)
        # A sound file may end early too: LMDB never writes a page that one transaction both took
        # and freed.
        missed = absent.stop - absent.start
        for _, listed in _walk(file, meta.page_bytes, meta.free_root) if absent else ():
            with suppress(struct.error):
                (count,) = _NUMBER.unpack_from(listed)
                pages = struct.unpack_from(f"={count}Q", listed, _NUMBER.size)
                missed -= sum(page in absent for page in pages)
    return f"{cut_short} of {absent.stop * meta.page_bytes:,}" if missed > 0 else ""


def remains_of(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values that can still be reached in a damaged file. Any may be garbled."""
    with path.open("rb") as file:
        for meta in _metas(file)[:1]:
            yield from _walk(file, meta.page_bytes, meta.root)


def _metas(file: BinaryIO) -> list[_Meta]:
    """Those of the two headers that look sound, the newer first."""
    metas: list[_Meta] = []
    for page in (0, 1):
        file.seek(page * (metas[0].page_bytes if metas else mmap.PAGESIZE))
        meta = _Meta(*_META.unpack(file.read(_META.size).ljust(_META.size)))
        if meta.magic == _MAGIC and meta.page_bytes in (
            [metas[0].page_bytes] if metas else _PAGE_SIZES
        ):
            metas.append(meta)
    return sorted(metas, key=attrgetter("transaction"), reverse=True)


def _walk(file: BinaryIO, page_bytes: int, root: int) -> Iterator[tuple[bytes, bytes]]:
    """A tree's records, passing over whatever makes no sense or cannot be read."""
    size_bytes = file.seek(0, os.SEEK_END)

    def read(offset: int, length: int) -> bytes:
        with suppress(OSError):
            if offset + length <= size_bytes:
                return os.pread(file.fileno(), length, offset)
        return b""

    ahead, branches = [root], set()
    while ahead:
        page = ahead.pop()
        if page in branches or not (content := read(page * page_bytes, page_bytes)):
            continue
        kind, end = _PAGE.unpack_from(content)
        children = []
        for (at,) in struct.iter_unpack("=H", content[_PAGE.size : end & ~1]):
            with suppress(struct.error):
                number, flags, key_bytes = _NODE.unpack_from(content, at)
                value_at = at + _NODE.size + key_bytes
                key = content[at + _NODE.size : value_at]
                if kind & _BRANCH:
                    branches.add(page)  # Damage may lead back to it.
                    children.append(flags << 32 | number)
                elif flags & _OVERFLOWS:
                    (first,) = _NUMBER.unpack_from(content, value_at)
                    yield key, read(first * page_bytes + _PAGE.size, number)
                else:
                    yield key, content[value_at : value_at + number]
        ahead += reversed(children)
