"""Deciding what writes do, against the end of a primary's log.

A due row is deleted by whichever evaluation meets it, in the same entry as the outcomes that take
it for absent.

A write costs the log more than it brings: an update logs the whole row, and a row with global
indexes logs its whole outbox note. So an evaluation takes what it reads and will log from its
`Room`, and whoever runs it stops once that is used up. The rest goes in another entry.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkv_proto.counters import check_stripe
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expiry import DEFAULT_TTL, KEEP
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.updates import apply_update, decode_update
from shardkv_proto.indexes import Index, check_row, count_elements
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Detail, Kind, Outcome, Status, Write
from shardkv_proto.ranges import Erase, Erased
from shardkv_proto.records import Table
from shardkv_proto.rows import (
    HEADER,
    encode_fields,
    expiry_of,
    fields_of,
    has_own_expiry,
    is_due,
    stored_row,
    version_of,
)
from shardkv_server.core.partition.outbox.queue import ENTRY_BYTES, note_growth
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import CHECKPOINT_ITEMS, Span

ERASE_ROWS = 1_000  # Looked at in one step of a range deletion.
READ_BYTES = 16 << 20  # Of the rows that are replaced, during which the node does nothing else.
REASON_BYTES_MAX = 1_000  # It may quote a name of any length, and is logged for each write.
_ROW_FRAMING_BYTES = 40  # Its outcome's included.

_OK, _PUT, _UPDATE, _ERASE = int(Status.OK), int(Kind.PUT), int(Kind.UPDATE), int(Kind.ERASE)
_NO_ROW = "does not exist, so it does not meet the condition"
_NOT_FOUND = Outcome(Status.NOT_FOUND, value=b"there is no such row")


def invalid(error: InvalidRequest) -> Outcome:
    reason = str(error).encode()[:REASON_BYTES_MAX]
    return Outcome(Status.INVALID, 0, reason, 0, Detail(code=error.code) if error.code else None)


@dataclass(slots=True)
class Room:
    """What one step may still do, in all the partitions that it writes to."""

    entry_bytes: int = ENTRY_BYTES  # Less the values of outcomes.
    read_bytes: int = READ_BYTES
    items: int = CHECKPOINT_ITEMS  # Rows, their entries in local indexes, and indexed elements.

    @property
    def is_used_up(self) -> bool:
        return self.entry_bytes <= 0 or self.read_bytes <= 0 or self.items <= 0


class _Changes(Mapping[bytes, tuple[bytes | None, bytes | None]]):
    """The old rows are read again one by one, since together they may not fit in memory."""

    def __init__(self, primary: Primary, rows: dict[bytes, bytes | None]) -> None:
        self._primary, self._rows = primary, rows

    def __getitem__(self, position: bytes) -> tuple[bytes | None, bytes | None]:
        return self._primary.latest_row(position), self._rows[position]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


class Evaluation:
    """The writes of one request to one partition. Each sees those before it."""

    def __init__(
        self,
        table: Table,
        indexes: Sequence[Index],
        primary: Primary,
        now_ms: int,
        room: Room | None = None,
    ) -> None:
        self.room = room or Room()
        self.version = primary.version
        self.rows: list[tuple[bytes, bytes | None, int]] = []
        self.size_bytes = 0
        self.decoded_bytes = 0  # Of stored rows, for conditions and updates, met or not.
        self.owed_bytes = 0  # Of the notes from earlier writes, which are logged again.
        self.expired_bytes = 0  # What deleting due rows has read, and will log.
        self.elements = 0  # That indexes take from the rows, as they were and as they are.
        self.expired_elements = 0  # Those of due rows.
        self._table = table
        self._indexes = indexes
        self._locals = [index.scope for index in indexes].count("local")
        self._followers = len(indexes) - self._locals + bool(table.heir)  # Through the outbox.
        self._on_elements = [index for index in indexes if index.on_elements]
        self._primary = primary
        self._now_ms = now_ms
        self._expired: list[tuple[bytes, bytes | None, int]] = []
        self._written: dict[bytes, bytes | None] = {}

    def read(self, position: bytes) -> bytes | None:
        """The row, unless it is due. Raises `Damaged`."""
        if position in self._written:
            return self._written[position]
        stored = self._primary.latest_row(position)
        if not stored:
            return None
        self.room.read_bytes -= len(stored)
        if is_due(stored, self._now_ms):
            room_before, elements_before = self.room.entry_bytes, self.elements
            self._delete(position, stored)
            self.expired_elements += self.elements - elements_before
            self._expired.append(self.rows[-1])
            self.expired_bytes += len(stored) + room_before - self.room.entry_bytes
            return None
        return stored

    def run(self, write: Write) -> Outcome:
        if write.kind == _ERASE:
            return self._erase(write.position, Erase.decode(write.position, write.body))
        position = write.position
        old = self.read(position)
        if write.if_version != UNCONDITIONAL and (failure := _check(write.if_version, old)):
            return failure
        fields = self._fields(old) if write.where or write.kind == _UPDATE else {}
        if write.where and (where := compile_where(write.where)) and not where(fields):
            return _failed("the row " + ("does not meet the condition" if old else _NO_ROW), old)
        version = self.version + 1
        new, shown = None, b""
        if write.kind == _PUT:
            new = stored_row(version, write.body, *self._expiry(write, old))
        elif write.kind == Kind.LOAD:
            new, version = write.body or None, max(version, version_of(write.body))
        elif write.kind == _UPDATE:
            try:
                body = self._update(write, fields)
                if body and self._table.counters:
                    check_stripe(self._table, position, body)
            except InvalidRequest as error:
                return invalid(error)
            if body is None:
                return _NOT_FOUND
            new = shown = stored_row(version, body, *self._expiry(write, old))
        if self._indexes and (refusal := self._check_indexes(new)):
            return refusal
        self.version = version
        self._write(position, old, new)
        self.size_bytes += len(new) - HEADER.size if new else 0
        return Outcome(_OK, version, shown, 0, Detail(old) if old and write.returns_old else None)

    def abort(self) -> None:
        """No write takes effect. The due rows still go, since the failure may rest on that."""
        self.rows, self.elements = self._expired, self.expired_elements

    def changes(self) -> Mapping[bytes, tuple[bytes | None, bytes | None]]:
        """Each row that was written, as it was and as it is now, until the entry is logged."""
        return _Changes(self._primary, {position: new for position, new, _ in self.rows})

    def _fields(self, stored: bytes | None) -> dict[str, Any]:
        self.decoded_bytes += len(stored or b"")
        return fields_of(stored) if stored else {}

    def _expiry(self, write: Write, old: bytes | None) -> tuple[int, bool]:
        """When the new row expires, and whether that is its own rather than the table's."""
        ttl_ms, table_ms = write.ttl_ms, self._table.ttl_ms
        if write.expires_ms:
            return write.expires_ms, True
        if ttl_ms not in (DEFAULT_TTL, KEEP):
            return self._now_ms + ttl_ms if ttl_ms > 0 else 0, True
        if old and (ttl_ms == KEEP or write.kind == _UPDATE or write.if_version > ABSENT):
            # A row from 0.1.0 is not marked, but its own expiry shows if the table's is unlike it.
            expiry_ms = expiry_of(old)
            is_own = has_own_expiry(old) or bool(expiry_ms) != bool(table_ms)
            if is_own or ttl_ms == KEEP or write.kind == _UPDATE:
                return expiry_ms, is_own
        return self._now_ms + table_ms if table_ms else 0, False

    def _erase(self, start: bytes, erase: Erase) -> Outcome:
        """A page, within the partition. Rows that are not yet committed may be passed over."""
        copy, where, count = self._primary.copy, compile_where(erase.where), 0
        end = min(copy.prefix + erase.end, copy.end)
        items, rest = copy.page(Span(copy.prefix + start, end, items_max=ERASE_ROWS))
        for key, _ in items:
            if self.room.is_used_up:
                rest = key
                break
            stored = self.read(position := key[ROW_PREFIX_BYTES:])
            if stored and (where is None or where(fields_of(stored))):
                self._delete(position, stored)
                count += 1
        return Outcome(_OK, value=Erased(count, rest[ROW_PREFIX_BYTES:]).encode())

    def _delete(self, position: bytes, old: bytes) -> None:
        self.version += 1  # So that a global index can tell that this came later.
        self._write(position, old, None)

    def _write(self, position: bytes, old: bytes | None, new: bytes | None) -> None:
        room, entries = self.room, (old is not None) + (new is not None)  # In each index.
        room.entry_bytes -= _ROW_FRAMING_BYTES + len(position) + (len(new) if new else 0)
        room.items -= 1 + self._locals * entries
        elements = (
            sum(count_elements(self._on_elements, row) for row in (old, new))
            if self._on_elements
            else 0
        )
        room.items -= elements
        self.elements += elements
        if self._followers:
            owed = None if position in self._written else self._primary.latest_note(position)
            self.owed_bytes += len(owed or b"")
            updates = self._followers * entries + elements
            room.entry_bytes -= len(owed or b"") + note_growth(position, updates)
        self._written[position] = new
        self.rows.append((position, new, len(old) if old else 0))

    def _check_indexes(self, stored: bytes | None) -> Outcome | None:
        try:
            check_row(self._indexes, fields_of(stored) if stored else {})
        except InvalidRequest as error:
            return invalid(error)
        return None

    def _update(self, write: Write, fields: dict[str, Any]) -> bytes | None:
        schema = self._table.schema
        update = decode_update(schema, write.body)
        if not fields:  # A row that is there has its key.
            if not update.upsert:
                return None
            fields = dict(zip(schema.names, schema.decode(write.position), strict=True))
        return encode_fields(apply_update(update, fields))


def _check(expected: int, old: bytes | None) -> Outcome | None:
    actual = version_of(old) if old else ABSENT
    if actual == expected:
        return None
    if expected == ABSENT:
        reason = f"the row already exists, at version {actual}"
    else:
        found = f"is at version {actual}" if old else "does not exist"
        reason = f"the row {found}, so it is not at version {expected}"
    return _failed(reason, old)


def _failed(reason: str, old: bytes | None) -> Outcome:
    version, detail = (version_of(old), Detail(old)) if old else (ABSENT, None)
    return Outcome(Status.CONDITION_FAILED, version, reason.encode(), 0, detail)
