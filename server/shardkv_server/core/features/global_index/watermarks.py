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
Steps: TypeAlias = list[tuple[bytes, int]]

_decode_steps = Decoder(Steps).decode
_NONE: Steps = [(b"", 0)]


def _start(step: tuple[bytes, int]) -> bytes:
    return step[0]


class Watermarks:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._steps: dict[int, Steps] = {
            sections.id_in(key): _decode_steps(data)
            for key, data in store.items(*sections.WATERMARKS.keys)
        }

    def of(self, index: int) -> Steps:
        return self._steps.get(index, _NONE)

    def at(self, index: int, position: bytes) -> int:
        steps = self.of(index)
        return steps[bisect_right(steps, position, key=_start) - 1][1]

    def lift(self, index: int, start: bytes, end: bytes, version: int) -> None:
        """Only in memory. `save` it before anything rests on it."""
        steps, beyond = self.of(index), (end, self.at(index, end))
        low, high = bisect_left(steps, start, key=_start), bisect_left(steps, end, key=_start)
        inside = [(start, self.at(index, start)), *steps[low:high]]
        lifted = {position: max(old, version) for position, old in inside} | dict([beyond])
        joined = steps[:low]
        for step in lifted.items():
            if step[0] < END and not (joined and joined[-1][1] == step[1]):
                joined.append(step)
        self._steps[index] = joined + steps[bisect_right(steps, end, key=_start) :]

    def adopt(self, index: int, steps: Steps) -> None:
        """Take in another node's, which may have dropped tombstones on the strength of them."""
        ends = [*map(_start, steps[1:]), END]
        for (start, version), end in zip(steps, ends, strict=True):
            self.lift(index, start, end, version)
        self.save(index)

    def save(self, index: int) -> None:
        self._store.put(sections.WATERMARKS.of(index), encode(self.of(index)))

    def forget(self, index: int) -> None:
        self._steps.pop(index, None)
        self._store.put(sections.WATERMARKS.of(index), None)


class TombstoneCopier(Copier):
    """Each page comes with the watermarks that stand for what its sender has dropped."""

    def __init__(self, watermarks: Watermarks) -> None:
        super().__init__(sections.TOMBSTONES)
        self._watermarks = watermarks

    def read(self, copy: Copy, span: Span) -> tuple[SectionPage, bytes]:
        (items, rest), steps = copy.page(span), self._watermarks.of(copy.record.layout)
        forgotten = b"" if steps == _NONE else encode(steps)
        return SectionPage(self.section.prefix, items, forgotten), rest

    def write(self, copy: Copy, page: SectionPage) -> None:
        super().write(copy, page)
        if page.forgotten:
            self._watermarks.adopt(copy.record.layout, _decode_steps(page.forgotten))
