"""Flipping a bit in LMDB's own structure, which no record's checksum covers."""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from random import Random

# Offsets in the pages of LMDB 0.9 on a 64-bit machine. A file's first two are meta pages.
_META_PAGE_SIZE, _META_ROOT, _META_TRANSACTION = 40, 128, 144
_FLAGS, _END_OF_OFFSETS, _OFFSETS = 10, 12, 16
_KEY_SIZE = 6  # In an entry, which begins with the size of its value or the number of its child.
_BRANCH = 1


def flip_a_bit(path: Path, random: Random) -> str:
    """In a page that the tree uses, of a file that is not open. Returns where."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        size = _read(data, "I", _META_PAGE_SIZE)
        meta = max(0, size, key=lambda meta: _read(data, "Q", meta + _META_TRANSACTION))
        number = random.choice(list(_tree(data, size, _read(data, "Q", meta + _META_ROOT))))
        page = number * size
        offset = _offsets(data, page)[-1]
        entry = page + _read(data, "H", offset)
        fields = {  # Each with the bits that mean something in a small file.
            "flags": (page + _FLAGS, range(2)),
            "count of entries": (page + _END_OF_OFFSETS, range(1, 8)),
            "last offset": (offset, range(1, 12)),
        }
        if is_branch := _is_branch(data, page):
            fields["last child"] = entry, range(8)
        else:
            fields["last key's size"] = entry + _KEY_SIZE, range(8)
            fields["last value's size"] = entry, range(16)
        field, (at, bits) = random.choice(list(fields.items()))
        bit = random.choice(bits)
        struct.pack_into("H", data, at, _read(data, "H", at) ^ 1 << bit)
    return f"bit {bit} of the {field} in {'branch' if is_branch else 'leaf'} page {number}"


def _tree(data: mmap.mmap, size: int, number: int) -> Iterator[int]:
    yield number
    page = number * size
    if _is_branch(data, page):
        for offset in _offsets(data, page):
            yield from _tree(data, size, _read(data, "I", page + _read(data, "H", offset)))


def _is_branch(data: mmap.mmap, page: int) -> bool:
    return bool(_read(data, "H", page + _FLAGS) & _BRANCH)


def _offsets(data: mmap.mmap, page: int) -> range:
    """Where the offset of each entry is kept."""
    return range(page + _OFFSETS, page + _read(data, "H", page + _END_OF_OFFSETS), 2)


def _read(data: mmap.mmap, format: str, at: int) -> int:
    return int(struct.unpack_from(format, data, at)[0])
