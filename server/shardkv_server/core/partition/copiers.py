"""How each section gets to a learner."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from shardkv_server.core.partition.history import KEY_BYTES, CopyHistory
from shardkv_server.core.partition.rows import Rows, cut
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.runtime import InvariantError
from shardkv_server.core.storage.sections import (
    HISTORY,
    PREFIX_BYTES,
    ROWS,
    VERSION_BYTES,
    KeyRange,
    Section,
    under,
)
from shardkv_server.core.storage.store import Item, Span


class SectionPage(Struct, array_like=True, gc=False):
    section: bytes  # Its prefix.
    items: list[Item]
    forgotten: bytes = b""  # What stands for the records that the sender has dropped.


class Copier:
    """Copies a partitioned section key for key. One that needs more has a subclass."""

    def __init__(self, section: Section) -> None:
        self.section = section

    def keys(self, copy: Copy) -> KeyRange:
        return copy.ranges[self.section]

    def read(self, copy: Copy, span: Span) -> tuple[SectionPage, bytes] | None:
        """A page and where to go on, unless there is none to give yet. Raises `Damaged`."""
        items, rest = copy.page(span)
        return SectionPage(self.section.prefix, items), rest

    def write(self, copy: Copy, page: SectionPage) -> None:
        copy.store.put_many(self._checked(copy, page.items))

    def size_bytes(self, page: SectionPage) -> int:
        """As a plan counts it."""
        return sum([len(value) for _, value in page.items])

    def _checked(self, copy: Copy, items: list[Item]) -> list[Item]:
        """In order. A stray key would harm more than this copy."""
        start, end = self.keys(copy)
        items.sort()  # It costs next to nothing, since they come in one order or the other.
        if items and not start <= items[0][0] <= items[-1][0] < end:
            raise InvariantError("a page of the copy holds another partition's keys")
        return items


class RowCopier(Copier):
    def __init__(self, rows: Rows) -> None:
        super().__init__(ROWS)
        self._rows = rows

    def read(self, copy: Copy, span: Span) -> tuple[SectionPage, bytes]:
        layout, page = copy.record.layout, copy.page(span)
        if self._rows.following(layout, ()):
            page, _ = cut(page, partial(self._rows.weigh, layout))
        return SectionPage(ROWS.prefix, page.items), page.rest

    def write(self, copy: Copy, page: SectionPage) -> None:
        layout, items = copy.record.layout, self._checked(copy, page.items)
        if self._rows.following(layout, items):
            self._rows.put(layout, [(key[PREFIX_BYTES:], stored) for key, stored in items])
        else:
            copy.store.put_many(items)


class HistoryCopier(Copier):
    def __init__(self, history_of: Callable[[Copy], CopyHistory]) -> None:
        super().__init__(HISTORY)
        self._history_of = history_of

    def keys(self, copy: Copy) -> KeyRange:
        return under(HISTORY.of(copy.record.layout))

    def read(self, copy: Copy, span: Span) -> tuple[SectionPage, bytes] | None:
        history = self._history_of(copy)
        if history.is_suspect:
            return None
        items, cursor = history.read_page(span.start[PREFIX_BYTES:], span.bytes_max)
        page = SectionPage(HISTORY.prefix, items, history.progress.horizon.to_bytes(VERSION_BYTES))
        return page, history.prefix + cursor if cursor else span.end

    def size_bytes(self, page: SectionPage) -> int:
        return super().size_bytes(page) + KEY_BYTES * len(page.items)

    def write(self, copy: Copy, page: SectionPage) -> None:
        history = self._history_of(copy)
        keys = [key for key, _ in self._checked(copy, page.items)]
        if len(history.own(keys)) < len(keys):
            raise InvariantError("a page of the copy holds another partition's history")
        history.write_page(page.items, int.from_bytes(page.forgotten))
