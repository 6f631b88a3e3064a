"""What a primary owes its table's heir.

An update names a row and its place in the heir, and holds no fields. The row is read when the
parcel leaves, so the outbox stays small, and the last update of a row always brings its last state.
"""

from collections.abc import Mapping
from functools import partial
from math import inf

from msgspec.structs import replace

from shardkv_proto.control import Copied
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Heir, Table
from shardkv_proto.rows import fields_of
from shardkv_proto.salts import salted, unsalted
from shardkv_server.core.partition.outbox.messages import Update
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.storage.store import PAGE_BYTES

PARCEL_BYTES_MAX = 1 << 20
_NOWHERE = b""  # The place of a row that lacks the new key.
_NAME_CHARACTERS_MAX = 200


def name_row(table: Table, position: bytes) -> str:
    key = table.schema.decode(position)
    values = (repr(value) if isinstance(value, str | bytes) else str(value) for value in key)
    return f"({', '.join(values)[:_NAME_CHARACTERS_MAX]})"


class Bequest:
    def __init__(self, primary: Primary, table: Table, terms: Heir, heir: Table) -> None:
        self.layout = heir.layout
        self.terms = terms
        self.problem = ""
        self._primary, self._table, self._heir = primary, table, heir
        self._is_rekey = heir.schema != table.schema
        self._stepped_at, self._stepped_bytes = -inf, 0
        self._seal = 0  # The last that it has drained under.
        self._sealed: Copied | None = None

    def stage(self, changes: Mapping[bytes, tuple[bytes | None, bytes | None]]) -> list[Update]:
        """The updates for a write. Places are vacated first, so that rows can exchange them."""
        version, gone, come = self._primary.version, [], []
        for position, (old, new) in changes.items():
            now = self._place(position, new) if new else None
            if old and (was := self._place(position, old)) and was != now:
                gone.append(Update(self.layout, was, position, version, False))
            if now is not None:
                come.append(Update(self.layout, now, position, version, True))
        return gone + come

    def is_awaited(self, update: Update) -> bool:
        """A write that frees a new key waits for the heir. So the next row to take that key, in
        whichever partition, is not mistaken for a collision.
        """
        return self._is_rekey and update.index == self.layout and not update.present

    @property
    def step_bytes(self) -> int:
        """How much the walk may read now."""
        rate, waited_s = self.terms.rate, self._primary.copy.context.clock.now() - self._stepped_at
        is_due = rate and not self.problem and waited_s >= self._stepped_bytes / rate
        return min(PAGE_BYTES, rate // 8 + 1) if is_due else 0

    def step(self, rows: Mapping[bytes, bytes | None]) -> list[Update]:
        """The updates for a page of the walk."""
        self._stepped_at = self._primary.copy.context.clock.now()
        self._stepped_bytes = sum(len(stored or b"") for stored in rows.values())
        version = self._primary.version + 1
        return [
            Update(self.layout, self._place(position, stored), position, version, True)
            for position, stored in rows.items()
            if stored
        ]

    def pack(self, updates: list[Update]) -> list[Update]:
        """The first updates that fit a parcel, with their committed rows. Raises `Damaged`.

        A row that has left its place since goes as nothing: a later update says where it went.
        """
        packed, room = [], PARCEL_BYTES_MAX
        for update in updates:
            stored = self._primary.copy.row(update.position) if update.present else None
            if stored and update.entry == _NOWHERE:
                self._note_misfit(update.position, stored)
            elif stored and self._place(update.position, stored) == update.entry:
                update, room = replace(update, row=stored), room - len(stored)
            packed.append(update)
            if room <= 0:
                break
        return [] if self.problem else packed

    def petition(self, is_copied: bool, pending: int) -> Copied | None:
        primary, copy, terms = self._primary, self._primary.copy, self.terms
        if terms.whole and (self._table.id, terms.whole) in copy.context.batched:
            self.problem = "the key is written by atomic batches, which needs --break-atomic"
        copied = Copied(copy.record.id, copy.record.version, self.layout, self.problem)
        if self.problem or not is_copied:
            return copied if self.problem else None
        if not terms.seal or pending or copy.progress.commit < copy.log.last_index:
            return copied
        if self._seal != terms.seal:
            context, self._seal, self._sealed = copy.context, terms.seal, None
            sealed = replace(
                copied,
                seal=terms.seal,
                row_version=primary.version,
                request_ms=context.results.newest_ms(),
                witness=context.id,
            )
            # Otherwise a restart after the switch would drop the log, and the last outcomes in it.
            context.store.after_checkpoint(partial(self._on_stored, sealed))
        return self._sealed or copied

    def _on_stored(self, sealed: Copied) -> None:
        self._sealed = sealed
        self._primary.copy.wake()

    def _place(self, position: bytes, stored: bytes) -> bytes:
        heir = self._heir
        if not self._is_rekey:
            return salted(heir.salts, unsalted(self._table.salts, position))
        try:
            return heir.schema.position(heir.schema.key_of(fields_of(stored)))
        except InvalidRequest:
            return _NOWHERE

    def _note_misfit(self, position: bytes, stored: bytes) -> None:
        schema = self._heir.schema
        try:
            schema.position(schema.key_of(fields_of(stored)))
        except InvalidRequest as error:
            self.problem = f"row {name_row(self._table, position)} has no new key: {error}"
