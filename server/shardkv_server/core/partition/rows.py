"""Storing rows, and with them all that the node derives from them.

Every row that is stored or deleted goes through `Rows`, whether a commit, a learner's page or a
range deletion is the cause. So no derived record outlives its row, and a copy only has to add what
is missing. They are kept for the node, not for a partition, so a split or merge leaves them alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from shardkv_proto.encoding.rows import fields_of
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.sections import PREFIX_BYTES, ROWS, KeyRange, Section, id_in
from shardkv_server.core.storage.store import CHECKPOINT_ITEMS, Damaged, Item, Page, Store

# A row's *weight* is how many records it can give beyond one for each index, as a list does.
STEP_WEIGHT = 2_000  # A page of rows is cut at the one that brings it to this.
WEIGHT_OF_A_ROW = 4  # So much costs about as much as one more row.
_DECODED_BYTES_MAX = 4 << 20

StoredRows = Sequence[tuple[bytes, bytes | None] | tuple[bytes, bytes | None, int]]


class RowChange:
    """A row's stored value before and after. Each is decoded once, for whoever asks."""

    def __init__(self, position: bytes, old: bytes | None, new: bytes | None) -> None:
        self.position, self.old, self.new = position, old, new
        self._before: dict[str, Any] | None = None
        self._after: dict[str, Any] | None = None

    @property
    def before(self) -> dict[str, Any] | None:
        if self.old and self._before is None:
            self._before = fields_of(self.old)
        return self._before

    @property
    def after(self) -> dict[str, Any] | None:
        if self.new and self._after is None:
            self._after = fields_of(self.new)
        return self._after


class Derived(ABC):
    """A derived section. It has *parts*, such as indexes, each of which a copy fills by itself."""

    section: Section

    @abstractmethod
    def follows(self, layout: int, rows: StoredRows) -> bool:
        """Whether storing these rows could change it."""

    @abstractmethod
    def move(self, layout: int, change: RowChange, part: int | None = None) -> None:
        """Follow a change, in one part or in all."""

    @abstractmethod
    def keys(self, layout: int, position: bytes, stored: bytes) -> list[bytes]:
        """Of the records that a row gives."""

    @abstractmethod
    def parts(self, layout: int) -> dict[int, tuple[str, KeyRange]]:
        """Their names and keys, by id."""

    @abstractmethod
    def row_key(self, key: bytes) -> bytes | None:
        """Of the row that would bear a record out, if the record is of this section."""

    @abstractmethod
    def is_borne_out(self, key: bytes) -> tuple[bool, int]:
        """Whether a row gives this record, and the weight of finding out. Raises `Damaged`."""

    @abstractmethod
    def purge(self, layout: int, part: int | None = None) -> None:
        """Have a range deletion take out the records that no row bears out."""

    def weigh(self, layout: int, stored: bytes | None) -> int:
        return 0


class Rows:
    def __init__(self, store: Store, derived: Sequence[Derived]) -> None:
        self.derived = derived
        self._store = store

    def put(self, layout: int, rows: StoredRows) -> None:
        """Store each by its position, or delete it for None."""
        store, prefix = self._store, ROWS.of(layout)
        following = self.following(layout, rows)
        if not following:
            store.put_many([(prefix + row[0], row[1]) for row in rows])
            return
        for row in rows:
            key = prefix + row[0]
            change = RowChange(row[0], self._old(key), row[1])
            for each in following:
                each.move(layout, change)
            store.put(key, row[1])

    def needs(self, layout: int, rows: StoredRows) -> Needs:
        """To `put` them."""
        prefix = ROWS.of(layout)
        yield (keys := [prefix + row[0] for row in rows])
        if self.following(layout, rows):
            yield self.derived_keys((key, self._store.get(key) or b"") for key in keys)
            yield self.derived_keys((prefix + row[0], row[1] or b"") for row in rows)

    def derived_keys(self, rows: Iterable[Item]) -> list[bytes]:
        """For as many of the rows as a few steps could take."""
        keys: list[bytes] = []
        room = _DECODED_BYTES_MAX
        for key, stored in rows:
            for each in self.derived if stored else ():
                keys += each.keys(id_in(key), key[PREFIX_BYTES:], stored)
            if (room := room - len(stored)) <= 0 or len(keys) >= CHECKPOINT_ITEMS:
                break
        return keys

    def needs_to_delete(self, page: list[Item]) -> Needs:
        """Beyond the page itself."""
        if page and page[0][0].startswith(ROWS.prefix):
            yield self.derived_keys((key, self._store.get(key) or b"") for key, _ in page)
        for each in self.derived:
            yield [row for key, _ in page if (row := each.row_key(key))]

    def following(self, layout: int, rows: StoredRows) -> list[Derived]:
        """Those that these rows could change, by what they store."""
        return [each for each in self.derived if each.follows(layout, rows)]

    def _old(self, key: bytes) -> bytes | None:
        try:
            return self._store.get(key)
        except Damaged:
            self.purge(id_in(key))
            return None

    def purge(self, layout: int) -> None:
        """Rows that are lost or damaged cannot take what was derived from them along."""
        for each in self.derived:
            each.purge(layout)

    def weigh(self, layout: int, stored: bytes | None) -> int:
        return sum([each.weigh(layout, stored) for each in self.derived])

    def cares_about(self, start: bytes) -> bool:
        if start.startswith(ROWS.prefix):
            return bool(self.following(id_in(start), ()))
        return any(start.startswith(each.section.prefix) for each in self.derived)

    def delete(self, key: bytes) -> int:
        """For a range deletion, which spares what a row bears out. Returns the weight of that."""
        if key.startswith(ROWS.prefix):
            layout, gone, weight = id_in(key), [(key[PREFIX_BYTES:], None)], 0
            if self.following(layout, gone):
                with suppress(Damaged):
                    weight = self.weigh(layout, self._store.get(key))
            self.put(layout, gone)
            return weight
        is_kept, weight = False, 0
        for each in self.derived:
            if key.startswith(each.section.prefix):
                try:
                    is_kept, weight = each.is_borne_out(key)
                except Damaged:  # Whoever needs the record will find that out, and see to it.
                    return 0
        if not is_kept:
            self._store.put(key, None)
        return weight


def cut(page: Page, weigh: Callable[[bytes], int]) -> tuple[Page, int]:
    """As much of a page of rows as one step may take, and its weight."""
    weight = 0
    for count, (key, stored) in enumerate(page.items):
        if weight >= STEP_WEIGHT:
            return Page(page.items[:count], key), weight
        weight += weigh(stored)
    return page, weight
