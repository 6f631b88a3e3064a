"""Rows, as they reach the primary of an heir's partition: late, repeated and out of order.

Versions compare only within one source row. So a place keeps a **mark** for each source row that
has left it, with the version that it left at. The stripes of a counter come to one place, and there
each stripe's mark holds its latest state. Marks are notes, and are cleared after the switch.
"""

from xxhash import xxh3_128_digest

from shardkv_proto.counters import check_stripe, total_of
from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.records import Table
from shardkv_proto.rows import (
    HEADER,
    HEADER_START,
    encode_row,
    expiry_of,
    fields_of,
    is_due,
    stored_row,
    version_of,
)
from shardkv_proto.salts import salt_of, salted, unsalted
from shardkv_server.core.features.rekey.source import name_row
from shardkv_server.core.partition.outbox.messages import Update
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.storage.entries import Effect
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Change, Span


def is_mark(note: bytes) -> bool:
    """A mark begins as a row does. The other notes are outboxes, which are arrays of arrays."""
    return note.startswith(HEADER_START)


class Inheritance:
    """The effect of one parcel. Raises `InvalidRequest` for rows that the heir cannot hold, and
    `Unavailable` if that depends on a time which the node does not know.
    """

    def __init__(self, primary: Primary, heir: Table, updates: list[Update]) -> None:
        self.changes: dict[bytes, tuple[bytes | None, bytes | None]] = {}  # Before and after.
        self.marks: dict[bytes, bytes | None] = {}
        self._primary, self._heir = primary, heir
        tables = primary.copy.context.map.tables.values()
        self._source = next(table for table in tables if table.id == heir.index_of)
        for update in sorted(updates, key=lambda update: update.present):
            state = update.row if update.present else stored_row(update.version, b"")
            if state and version_of(state) > version_of(self._mark(update.entry, update.position)):
                self._take(update.entry, update.position, state)

    def _take(self, place: bytes, origin: bytes, state: bytes) -> None:
        """`state` is a stored row, or a bare header for one that has gone."""
        source, is_gone = self._source, len(state) == HEADER.size
        plain = unsalted(source.salts, origin)
        salt = salt_of(source.salts, plain) if source.counters else None
        if is_gone or salt:
            self.marks[_mark_key(place, origin)] = state
        if salt:
            stripes = [self._mark(place, stripe) for stripe in salt.spread(plain)]
            live = [stripe for stripe in stripes if len(stripe) > HEADER.size]
            self._put(place, total_of(source.schema, live) or None)
            return
        old = self._row(place)
        if old and (holder := self._origin_of(old, origin)) != origin:
            now_ms = self._primary.copy.context.time_ms()
            if is_gone or is_due(state, now_ms):
                self.marks[_mark_key(place, origin)] = state[: HEADER.size]
                return
            if not now_ms and (expiry_of(old) or expiry_of(state)):
                raise Unavailable("one of two rows with the same key may have expired")
            if not is_due(old, now_ms):
                raise InvalidRequest(
                    f"rows {name_row(source, holder)} and {name_row(source, origin)} would both "
                    f"get the key {name_row(self._heir, place)}"
                )
            self.marks[_mark_key(place, holder)] = old[: HEADER.size]
        elif old and version_of(old) >= version_of(state):
            return
        self._put(place, None if is_gone else self._canonical(state))

    def _origin_of(self, stored: bytes, presumed: bytes) -> bytes:
        schema = self._source.schema
        if schema == self._heir.schema:
            return presumed
        return salted(self._source.salts, schema.position(schema.key_of(fields_of(stored))))

    def _canonical(self, stored: bytes) -> bytes:
        """A field that becomes a float or decimal key column must be spelled as a key is."""
        schema = self._heir.schema
        if all(column.type not in ("float", "decimal") for column in schema.columns):
            return stored
        return stored[: HEADER.size] + encode_row(schema, fields_of(stored))[1]

    def _row(self, place: bytes) -> bytes | None:
        return self.changes[place][1] if place in self.changes else self._primary.latest_row(place)

    def _put(self, place: bytes, stored: bytes | None) -> None:
        if stored and self._heir.counters:
            check_stripe(self._heir, place, stored[HEADER.size :])
        before = self.changes[place][0] if place in self.changes else self._row(place)
        self.changes[place] = before, stored

    def _mark(self, place: bytes, origin: bytes) -> bytes:
        key = _mark_key(place, origin)
        return self.marks.get(key) or self._primary.latest_note(key) or b""


class Marks:
    """Clears a partition's marks, once its table is an heir no longer."""

    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._cursor, self._end = primary.copy.notes
        self._after = 0  # An entry that no mark comes after.

    @property
    def are_left(self) -> bool:
        copy = self._primary.copy
        table = copy.context.map.table_of(copy.record)
        has_inherited = table is not None and table.layout != table.id
        return has_inherited and self._cursor < self._end

    def clear_page(self) -> int:
        """Returns how many notes it read. Raises `Damaged`."""
        if not self.are_left:
            return 0
        copy = self._primary.copy
        self._after = self._after or copy.log.last_index
        if copy.progress.commit < self._after:
            return 0
        items, self._cursor = self._primary.copy.page(Span(self._cursor, self._end))
        gone: list[Change] = [(k[ROW_PREFIX_BYTES:], None) for k, note in items if is_mark(note)]
        if gone:
            self._primary.log(Effect([], notes=gone), {}, lambda committed: None)
        return len(items)


def _mark_key(place: bytes, origin: bytes) -> bytes:
    """It lies right after its place, and is no row's position, since none begins with another."""
    return place + b"\0" + xxh3_128_digest(origin)
