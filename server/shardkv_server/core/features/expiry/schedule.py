"""The node's rows in order of expiry, so that finding the due ones reads no others.

A row that never expires has no slot, and a layout with no such slots is not looked after at all.
"""

from shardkv_proto.encoding.keys import after_prefix
from shardkv_proto.encoding.rows import EXPIRY, NO_EXPIRY
from shardkv_server.core.partition.rows import Derived, RowChange, StoredRows
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.sections import (
    PREFIX_BYTES,
    ROWS,
    SCHEDULE,
    KeyRange,
    id_in,
    under,
)
from shardkv_server.core.storage.store import Span, Store

SLOT_TIME_BYTES = len(NO_EXPIRY)
AFTER_ALL_SLOTS = b"\xff" * (SLOT_TIME_BYTES + 1)
_PARTS = {0: ("the schedule of expiry", SCHEDULE.keys)}


def slot_of(position: bytes, stored: bytes | None) -> bytes | None:
    """A row's expiry, and then its position."""
    return stored[EXPIRY] + position if stored and stored[EXPIRY] != NO_EXPIRY else None


class Schedule(Derived):
    section = SCHEDULE

    def __init__(self, store: Store, deletions: RangeDeletions) -> None:
        self._store, self._deletions = store, deletions
        # For each layout that may have slots: the first that the reaper has yet to see to.
        self.cursors: dict[int, bytes] = {}
        start, end = SCHEDULE.keys
        while start < end:
            items, start = store.page(Span(start, end, items_max=1, checked=False))
            for key, _ in items:
                self.cursors[id_in(key)] = b""
                start = after_prefix(key[:PREFIX_BYTES])

    def follows(self, layout: int, rows: StoredRows) -> bool:
        if layout in self.cursors:
            return True
        expiries = [stored[EXPIRY] for row in rows if (stored := row[1])]
        return expiries.count(NO_EXPIRY) < len(expiries)

    def move(self, layout: int, change: RowChange, part: int | None = None) -> None:
        was, now = slot_of(change.position, change.old), slot_of(change.position, change.new)
        if was and was != now:
            self._store.put(SCHEDULE.of(layout) + was, None)
        if now and now != was:
            self._store.put(SCHEDULE.of(layout) + now, b"")
            self.revisit(layout, now)

    def keys(self, layout: int, position: bytes, stored: bytes) -> list[bytes]:
        return [SCHEDULE.of(layout) + slot] if (slot := slot_of(position, stored)) else []

    def row_key(self, key: bytes) -> bytes | None:
        is_slot = key.startswith(SCHEDULE.prefix)
        return ROWS.of(id_in(key)) + key[PREFIX_BYTES + SLOT_TIME_BYTES :] if is_slot else None

    def parts(self, layout: int) -> dict[int, tuple[str, KeyRange]]:
        return _PARTS

    def is_borne_out(self, key: bytes) -> tuple[bool, int]:
        slot = key[PREFIX_BYTES:]
        position = slot[SLOT_TIME_BYTES:]
        return slot_of(position, self._store.get(ROWS.of(id_in(key)) + position)) == slot, 0

    def purge(self, layout: int, part: int | None = None) -> None:
        if layout in self.cursors:
            self._deletions.add(*under(SCHEDULE.of(layout)))

    def revisit(self, layout: int, slot: bytes) -> None:
        self.cursors[layout] = min(slot, self.cursors.get(layout, slot))

    def rewind(self, layout: int) -> None:
        """The node begins to lead rows whose slots the reaper may have passed over."""
        if layout in self.cursors:
            self.cursors[layout] = b""

    def forget(self, layout: int) -> None:
        """Stop looking after a dropped layout, once its last slot has been deleted."""
        start, end = under(SCHEDULE.of(layout))
        if self._store.page(Span(start, end, items_max=1, checked=False)) == ([], end):
            del self.cursors[layout]
