"""How far each global index is known to have caught up with its table.

A watermark says that every update from an interval of the table, up to some version, is in the
index. That is a fact about the whole cluster, and stays true. So a node keeps the highest that it
has heard of for each position, whichever partitions it holds.
"""

from bisect import bisect_left, bisect_right
from typing import TypeAlias

from msgspec.msgpack import Decoder, encode

from shardkv_proto.encoding.keys import END
from shardkv_server.core.partition.copiers import Copier, SectionPage
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Span, Store

# Positions in order, from the empty one, each with the version that holds until the next.
Breakpoints: TypeAlias = list[tuple[bytes, int]]

_decode = Decoder(Breakpoints).decode
_NONE: Breakpoints = [(b"", 0)]


def _start(point: tuple[bytes, int]) -> bytes:
    return point[0]


class Watermarks:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._points: dict[int, Breakpoints] = {
            sections.id_in(key): _decode(data)
            for key, data in store.items(*sections.WATERMARKS.keys)
        }

    def of(self, index: int) -> Breakpoints:
        return self._points.get(index, _NONE)

    def at(self, index: int, position: bytes) -> int:
        points = self.of(index)
        return points[bisect_right(points, position, key=_start) - 1][1]

    def lift(self, index: int, start: bytes, end: bytes, version: int) -> None:
        """Only in memory. `save` it before anything rests on it."""
        points, beyond = self.of(index), (end, self.at(index, end))
        low, high = bisect_left(points, start, key=_start), bisect_left(points, end, key=_start)
        inside = [(start, self.at(index, start)), *points[low:high]]
        lifted = {position: max(old, version) for position, old in inside} | dict([beyond])
        joined = points[:low]
        for point in lifted.items():
            if point[0] < END and not (joined and joined[-1][1] == point[1]):
                joined.append(point)
        self._points[index] = joined + points[bisect_right(points, end, key=_start) :]

    def adopt(self, index: int, points: Breakpoints) -> None:
        """Take in another node's, which may have dropped tombstones on the strength of them."""
        ends = [*map(_start, points[1:]), END]
        for (start, version), end in zip(points, ends, strict=True):
            self.lift(index, start, end, version)
        self.save(index)

    def save(self, index: int) -> None:
        self._store.put(sections.WATERMARKS.of(index), encode(self.of(index)))

    def forget(self, index: int) -> None:
        self._points.pop(index, None)
        self._store.put(sections.WATERMARKS.of(index), None)


class TombstoneCopier(Copier):
    """Each page comes with the watermarks that stand for what its sender has dropped."""

    def __init__(self, watermarks: Watermarks) -> None:
        super().__init__(sections.TOMBSTONES)
        self._watermarks = watermarks

    def read(self, copy: Copy, span: Span) -> tuple[SectionPage, bytes]:
        (items, rest), points = copy.page(span), self._watermarks.of(copy.record.layout)
        forgotten = b"" if points == _NONE else encode(points)
        return SectionPage(self.section.prefix, items, forgotten), rest

    def write(self, copy: Copy, page: SectionPage) -> None:
        super().write(copy, page)
        if page.forgotten:
            self._watermarks.adopt(copy.record.layout, _decode(page.forgotten))
