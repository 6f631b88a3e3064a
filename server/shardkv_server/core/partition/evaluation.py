"""Deciding what a client's writes do, against the end of a primary's log.

A due row is deleted by whichever evaluation meets it, in the same entry as the outcomes that take
it for absent.
"""

from typing import Any

from shardkv_proto.encoding.counters import check_stripe
from shardkv_proto.encoding.expiry import DEFAULT_TTL, KEEP, expiry_from_field
from shardkv_proto.encoding.ranges import Erase, Erased
from shardkv_proto.encoding.rows import (
    HEADER,
    decode_fields,
    encode_fields,
    expiry_of,
    fields_of,
    has_own_expiry,
    is_due,
    is_expiry_from_field,
    stored_row,
    version_of,
)
from shardkv_proto.encoding.sizes import check_rules
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.updates import apply_update, decode_update
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Detail, Kind, Outcome, Status, Write
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.proposal import Room
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import Span

ERASE_ROWS = 1_000  # Looked at in one step of a range deletion.
REASON_BYTES_MAX = 1_000  # It may quote a name of any length, and is logged for each write.

_OK, _PUT, _UPDATE, _ERASE = int(Status.OK), int(Kind.PUT), int(Kind.UPDATE), int(Kind.ERASE)
_NO_ROW = "does not exist, so it does not meet the condition"
_NOT_FOUND = Outcome(Status.NOT_FOUND, value=b"there is no such row")


def invalid(error: InvalidRequest) -> Outcome:
    reason = str(error).encode()[:REASON_BYTES_MAX]
    return Outcome(Status.INVALID, 0, reason, 0, Detail(code=error.code) if error.code else None)


class Evaluation:
    """The writes of one request to one partition. Each sees those before it."""

    def __init__(
        self, leader: Leader, now_ms: int, room: Room | None = None, atomic: bool = False
    ) -> None:
        self.proposal = leader.begin(room)
        # The writes of an atomic batch share a version, and the due rows go just before them.
        self._batch_version = self.proposal.floor + 2 if atomic else 0
        self.size_bytes = 0
        self.decoded_bytes = 0  # Of stored rows, for conditions and updates, met or not.
        self.expired: list[bytes] = []
        self._leader, self._table, self._now_ms = leader, leader.table, now_ms

    def read(self, position: bytes) -> bytes | None:
        """The row, unless it is due. Raises `Damaged`."""
        stored = self.proposal.row(position)
        if stored and is_due(stored, self._now_ms, self._table.ttl_field):
            if position not in self.proposal.written:  # Or an earlier write gave it a past time.
                self.expired.append(position)
            self._expire(position, stored)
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
        proposal = self.proposal
        version = self._batch_version or proposal.version + 1
        new, shown = None, b""
        try:
            if write.kind == _PUT:
                new = self._stored(version, write.body, write, old)
            elif write.kind == Kind.LOAD:
                new, version = write.body or None, max(version, version_of(write.body))
            elif write.kind == _UPDATE:
                if (body := self._update(write, fields)) is None:
                    return _NOT_FOUND
                if self._table.counters:
                    check_stripe(self._table, position, body)
                new = shown = self._stored(version, body, write, old)
            if new and self._table.rules and write.kind != Kind.LOAD:
                check_rules(self._table, new)
            proposal.put_row(position, old, new, version, checked=True)
        except InvalidRequest as error:
            return invalid(error)
        self.size_bytes += len(new) - HEADER.size if new else 0
        return Outcome(_OK, version, shown, 0, Detail(old) if old and write.returns_old else None)

    def abort(self) -> None:
        """No write takes effect. The due rows still go, since the failure may rest on that."""
        self.proposal = self._leader.begin(self.proposal.room, self.proposal.floor)
        for position in self.expired:
            self._expire(position, self.proposal.row(position))

    def end_batch(self) -> None:
        """A row changes once in a version, so one that was written twice gets its net change."""
        written = self.proposal.written
        if len(written) < len(self.proposal.rows):
            self.abort()
            self.proposal.version = self._batch_version
            for position, new in written.items():
                if (old := self.proposal.row(position)) or new:
                    self.proposal.put_row(position, old, new, self._batch_version)

    def _fields(self, stored: bytes | None) -> dict[str, Any]:
        self.decoded_bytes += len(stored or b"")
        return fields_of(stored) if stored else {}

    def _stored(self, version: int, body: bytes, write: Write, old: bytes | None) -> bytes:
        """A time in the table's TTL field overrules any other expiry, while it is there."""
        if field := self._table.ttl_field:
            self.decoded_bytes += len(body)
            if expiry_ms := expiry_from_field(decode_fields(body).get(field), self._now_ms):
                return stored_row(version, body, expiry_ms, is_from_field=True)
        kept = None if old and is_expiry_from_field(old) else old
        return stored_row(version, body, *self._expiry(write, kept))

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
        copy, where, count = self._leader.copy, compile_where(erase.where), 0
        end = min(copy.prefix + erase.end, copy.end)
        items, rest = copy.page(Span(copy.prefix + start, end, items_max=ERASE_ROWS))
        for key, _ in items:
            if self.proposal.room.is_used_up:
                rest = key
                break
            stored = self.read(position := key[PREFIX_BYTES:])
            if stored and (where is None or where(fields_of(stored))):
                self.proposal.put_row(position, stored, None, self.proposal.version + 1)
                count += 1
        return Outcome(_OK, value=Erased(count, rest[PREFIX_BYTES:]).encode())

    def _expire(self, position: bytes, old: bytes | None) -> None:
        version = self._batch_version - 1 if self._batch_version else self.proposal.version + 1
        self.proposal.put_row(position, old, None, version, expired=True)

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
