"""The node's rows in order of expiry, so that finding the due ones reads no others.

It is derived like a local index: stored with the rows, and kept for the node, not for a partition.
A row that never expires has no slot, and a layout with no such slots is not looked after at all.
"""

from collections.abc import Iterable

from shardkv_proto.keys import after_prefix
from shardkv_proto.rows import EXPIRY, NO_EXPIRY
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.deletions import Sweeps
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Span, Store

SLOT_TIME_BYTES = len(NO_EXPIRY)
AFTER_ALL_SLOTS = b"\xff" * (SLOT_TIME_BYTES + 1)


def slot_of(position: bytes, stored: bytes | None) -> bytes | None:
    """A row's expiry, and then its position."""
    return stored[EXPIRY] + position if stored and stored[EXPIRY] != NO_EXPIRY else None


class Schedule:
    def __init__(self, store: Store, sweeps: Sweeps) -> None:
        self._store = store
        self._sweeps = sweeps
        # For each layout that may have slots, by the prefix of its rows: the first slot that the
        # reaper has yet to see to.
        self.cursors: dict[bytes, bytes] = {}
        start, end = keyspace.section(keyspace.SCHEDULE)
        while start < end:
            items, start = store.page(Span(start, end, items_max=1, checked=False))
            for key, _ in items:
                self.cursors[keyspace.ROWS + key[1:ROW_PREFIX_BYTES]] = b""
                start = after_prefix(key[:ROW_PREFIX_BYTES])

    def concerns(self, prefix: bytes, rows: Iterable[tuple[bytes, bytes | None, int]]) -> bool:
        """Whether storing the rows of a log entry could change a slot."""
        return prefix in self.cursors or any(
            stored[EXPIRY] != NO_EXPIRY for _, stored, _ in rows if stored
        )

    def move(self, key: bytes, old: bytes | None, new: bytes | None) -> None:
        """Follow a row that goes from one stored value to another."""
        prefix, position = key[:ROW_PREFIX_BYTES], key[ROW_PREFIX_BYTES:]
        was, now = slot_of(position, old), slot_of(position, new)
        if was and was != now:
            self._store.put(keyspace.slots_beside(prefix) + was, None)
        if now and now != was:
            self._store.put(keyspace.slots_beside(prefix) + now, b"")
            self.revisit(prefix, now)

    def revisit(self, prefix: bytes, slot: bytes) -> None:
        self.cursors[prefix] = min(slot, self.cursors.get(prefix, slot))

    def rewind(self, prefix: bytes) -> None:
        """The node begins to lead rows whose slots the reaper may have passed over."""
        if prefix in self.cursors:
            self.cursors[prefix] = b""

    def forget(self, prefix: bytes) -> None:
        """Stop looking after a dropped layout, once the sweeps have taken its last slot."""
        start, end = keyspace.section(keyspace.slots_beside(prefix))
        if self._store.page(Span(start, end, items_max=1, checked=False)) == ([], end):
            del self.cursors[prefix]

    def purge(self, prefix: bytes) -> None:
        """Have a sweep take out the slots that no row bears out."""
        if prefix in self.cursors:
            self._sweeps.add(*keyspace.section(keyspace.slots_beside(prefix)))

    def is_borne_out(self, key: bytes) -> bool:
        """Raises `Damaged`."""
        slot = key[ROW_PREFIX_BYTES:]
        position = slot[SLOT_TIME_BYTES:]
        stored = self._store.get(keyspace.ROWS + key[1:ROW_PREFIX_BYTES] + position)
        return slot_of(position, stored) == slot
