"""LMDB's pages, in format 0.9 with 64-bit page numbers. LMDB itself does not say where a key is.

They are read outside any transaction, so they may hold anything. Use them only for hints.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TypeAlias

from shardkv_server.core.storage.store import Span

Extent: TypeAlias = tuple[int, int]  # A page, and the number of pages from there on.

META_PAGES = 0, 1

_META = struct.Struct("=94xH32xQ8xQ")  # The depth, the root, and the transaction.
_PAGE = struct.Struct("=12xH2x")  # Where the offsets of its nodes end.
_NODE = struct.Struct("=IHH")  # A size or a child, flags or the rest of it, and the key's size.
_LARGE_VALUE = 1
_DEPTH_MAX = 32
_HINT_BYTES_MAX = 128 << 10  # Linux may cut a longer one short.


def root_of(metas: Iterable[bytes]) -> tuple[int, int]:
    """The latest root, and the tree's depth, which is 0 if it is empty."""
    depth, root, _ = max(map(_META.unpack_from, metas), key=lambda meta: meta[2])
    return root, depth if depth <= _DEPTH_MAX else 0


class TreePage:
    """A branch or a leaf. Its nodes are known by their offsets."""

    def __init__(self, data: bytes) -> None:
        count = (_PAGE.unpack_from(data)[0] - _PAGE.size) // 2
        self.nodes = struct.unpack_from(f"={count}H", data, _PAGE.size)  # In the order of keys.
        self._data, self._key = data, partial(_key, data)

    def child(self, key: bytes) -> int:
        """A child has the keys from its own up to the next one's. The first has no key."""
        return self.child_at(self.nodes[bisect_right(self.nodes, key, 1, key=self._key) - 1])

    def children(self, span: Span) -> Iterator[int]:
        first = bisect_right(self.nodes, span.start, 1, key=self._key) - 1
        nodes = self.nodes[first : bisect_left(self.nodes, span.end, first + 1, key=self._key)]
        return map(self.child_at, reversed(nodes) if span.reverse else nodes)

    def records(self, span: Span) -> tuple[int, ...]:
        first = bisect_left(self.nodes, span.start, key=self._key)
        nodes = self.nodes[first : bisect_left(self.nodes, span.end, first, key=self._key)]
        return nodes[::-1] if span.reverse else nodes

    def value_bytes(self, node: int) -> int:
        return int(_NODE.unpack_from(self._data, node)[0])

    def large_values(self, nodes: Iterable[int]) -> Iterator[Extent]:
        """Those that have pages of their own."""
        data = self._data
        for at in nodes:
            size_bytes, flags, key_bytes = _NODE.unpack_from(data, at)
            if flags & _LARGE_VALUE:
                (page,) = struct.unpack_from("=Q", data, at + _NODE.size + key_bytes)
                yield page, -(-(_PAGE.size + size_bytes) // len(data))

    def child_at(self, at: int) -> int:
        low, high, _ = _NODE.unpack_from(self._data, at)
        return int(low | high << 32)


def _key(data: bytes, at: int) -> bytes:
    return data[at + _NODE.size : at + _NODE.size + _NODE.unpack_from(data, at)[2]]


def hint(file: int, page_bytes: int, extents: Iterable[Extent]) -> None:
    """Have the kernel begin to read them."""
    for page, pages in _joined(extents):
        for at in range(page * page_bytes, end := (page + pages) * page_bytes, _HINT_BYTES_MAX):
            os.posix_fadvise(file, at, min(end - at, _HINT_BYTES_MAX), os.POSIX_FADV_WILLNEED)


def _joined(extents: Iterable[Extent]) -> Iterator[Extent]:
    """Neighbours as one."""
    start = end = 0
    for page, pages in sorted(extents):
        if page > end:
            yield start, end - start
            start = page
        end = max(end, page + pages)
    yield start, end - start
