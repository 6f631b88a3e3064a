"""Deciding what writes do, against the end of a primary's log."""

from collections.abc import Callable, Sequence

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.indexes import Index
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Change, Kind, Outcome, Status, Write
from shardkv_proto.rows import HEADER, encode_fields, fields_of, stored_row, version_of
from shardkv_proto.schema import Schema

_OK = int(Status.OK)
_NOT_FOUND = Outcome(Status.NOT_FOUND, value=b"there is no such row")


class Evaluation:
    """The writes of one request to one partition. Each sees those before it."""

    def __init__(
        self,
        schema: Schema,
        indexes: Sequence[Index],
        read: Callable[[bytes], bytes | None],
        version: int,
    ) -> None:
        self.version = version
        self.rows: list[tuple[bytes, bytes | None, int]] = []
        self.size_bytes = 0
        self.decoded_bytes = 0  # Of stored rows, for updates that took effect or not.
        self._schema = schema
        self._indexes = indexes
        self._read = read
        self._before: dict[bytes, bytes | None] = {}  # Kept only for indexes.
        self._written: dict[bytes, bytes | None] = {}

    def run(self, write: Write) -> Outcome:
        position = write.position
        old = self._written[position] if position in self._written else self._read(position)
        if write.if_version != UNCONDITIONAL and (failure := _check(write.if_version, old)):
            return failure
        version = self.version + 1
        new, shown = None, b""
        if write.kind == Kind.PUT:
            new = stored_row(version, write.body)
        elif write.kind == Kind.LOAD:
            new, version = write.body or None, max(version, version_of(write.body))
        elif write.kind == Kind.UPDATE:
            try:
                body = self._update(write, old)
            except InvalidRequest as error:
                return Outcome(Status.INVALID, value=str(error).encode())
            if body is None:
                return _NOT_FOUND
            new = shown = stored_row(version, body)
        if self._indexes:
            if refusal := self._check_types(new):
                return refusal
            self._before.setdefault(position, old)
        self.version = version
        self._written[position] = new
        self.rows.append((position, new, len(old) if old else 0))
        self.size_bytes += len(new) - HEADER.size if new else 0
        return Outcome(_OK, version, shown)

    def changes(self) -> dict[bytes, tuple[bytes | None, bytes | None]]:
        """Each row of an indexed table that was written, as it was before and as it is now."""
        return {position: (self._before[position], new) for position, new, _ in self.rows}

    def _check_types(self, stored: bytes | None) -> Outcome | None:
        fields = fields_of(stored) if stored else {}
        try:
            for index in self._indexes:
                index.values_of(fields)
        except InvalidRequest as error:
            return Outcome(Status.INVALID, value=str(error).encode())
        return None

    def _update(self, write: Write, old: bytes | None) -> bytes | None:
        schema = self._schema
        change = Change.decode(schema, write.body)
        if old:
            self.decoded_bytes += len(old)
            return encode_fields(change.apply(fields_of(old)))
        if not change.upsert:
            return None
        key = dict(zip(schema.names, schema.decode(write.position), strict=True))
        return encode_fields(change.apply(key))


def _check(expected: int, old: bytes | None) -> Outcome | None:
    actual = version_of(old) if old else ABSENT
    if actual == expected:
        return None
    if expected == ABSENT:
        reason = f"the row already exists, at version {actual}"
    else:
        found = f"is at version {actual}" if old else "does not exist"
        reason = f"the row {found}, so it is not at version {expected}"
    return Outcome(Status.CONDITION_FAILED, actual, reason.encode())
