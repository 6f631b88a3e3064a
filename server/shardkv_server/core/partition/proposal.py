"""A log entry that is being drawn up.

A write costs the log more than it brings: an update logs the whole row, and a row that owes
anything logs its whole outbox record. So a proposal takes what it reads and will log from its
`Room`, and whoever fills it stops once that is used up. The rest goes in another entry.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shardkv_proto.encoding.rows import outlives, version_of
from shardkv_proto.operations import ChangeKind, Outcome
from shardkv_server.core.partition.effects import BackfillStep, ChangeSummary
from shardkv_server.core.partition.history_records import shared_ends
from shardkv_server.core.partition.idempotency import Group
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.outbox.queue import ENTRY_BYTES, Outbox, logged_bytes
from shardkv_server.core.partition.rows import RowChange
from shardkv_server.core.partition.stamps import RESERVE_US
from shardkv_server.core.partition.triggers import Trigger
from shardkv_server.core.partition.uncommitted import Uncommitted
from shardkv_server.core.storage.sections import MARKERS, VERSION_BYTES, Section
from shardkv_server.core.storage.store import CHECKPOINT_ITEMS

READ_BYTES = 16 << 20  # Of the rows that are replaced, during which the node does nothing else.
HISTORY_BYTES = 4 << 20  # Of the rows that each copy will put into its history.
_FRAMING_BYTES = 40  # Of a row or a record, its outcome's included.
_INSERT, _UPDATE, _DELETE, _EXPIRE = map(int, ChangeKind)


@dataclass(slots=True)
class Room:
    """What one step may still do, in all the partitions that it writes to."""

    entry_bytes: int = ENTRY_BYTES  # Less the values of outcomes.
    read_bytes: int = READ_BYTES
    items: int = CHECKPOINT_ITEMS  # Keys that a checkpoint may have to write, and weight.
    history_bytes: int = HISTORY_BYTES

    @property
    def is_used_up(self) -> bool:
        return (
            self.entry_bytes <= 0
            or self.read_bytes <= 0
            or self.items <= 0
            or self.history_bytes <= 0
        )


class Proposal:
    """It sees the end of the log, and its own writes. Until it is proposed, it changes nothing."""

    def __init__(
        self,
        log: Uncommitted,
        outbox: Outbox,
        triggers: Sequence[Trigger],
        version: int,
        room: Room,
        keeps_history: bool,
    ) -> None:
        self.room = room
        self.floor = version  # Its rows' versions lie above this.
        self.version = version  # The highest given out.
        self.keeps_history = keeps_history
        self.changes: list[ChangeSummary | None] = []  # As in `Effect`.
        self.trimmed: list[bytes] = []
        self.horizon = 0
        self.history_bytes = 0
        self.reserve_us = RESERVE_US  # How far ahead of the time its ceiling is to lie.
        self.rows: list[tuple[bytes, bytes | None, int]] = []  # As in `Effect`.
        self.written: dict[bytes, bytes | None] = {}  # The last of each.
        self.records: dict[Section, dict[bytes, bytes | None]] = {}
        # By position: each item's layout, key and presence.
        self.owed: dict[bytes, list[tuple[int, bytes, bool]]] = {}
        self.commit_records: list[OutboxItem] = []  # With no version yet.
        self.outcomes: dict[bytes, Group] = {}  # By request id.
        self.step: BackfillStep | None = None
        # Sees what each checked row would owe, and may raise to keep the row out.
        self.guard: Callable[[bytes, list[tuple[int, bytes, bool]]], None] | None = None
        self.items = 0  # What it has taken of the room's.
        self._log, self._outbox, self._triggers = log, outbox, triggers

    def row(self, position: bytes) -> bytes | None:
        """Raises `Damaged`."""
        return self.written[position] if position in self.written else self._read(position)

    def _read(self, position: bytes) -> bytes | None:
        if stored := self._log.row(position):
            self.room.read_bytes -= len(stored)
        return stored

    def record(self, section: Section, position: bytes) -> bytes | None:
        """Raises `Damaged`."""
        own = self.records.get(section, {})
        return own[position] if position in own else self._log.record(section, position)

    def put_row(
        self,
        position: bytes,
        old: bytes | None,
        new: bytes | None,
        version: int = 0,
        *,
        checked: bool = False,
        expired: bool = False,
    ) -> None:
        """`old` is what `row` gave. If it is `checked`, a trigger may raise `InvalidRequest`.

        A table that keeps history needs the change's `version`, and then this raises `Damaged`.
        """
        items = 1
        if self._triggers:
            items += self._fire(position, old, new, checked)
        if self.keeps_history:
            self.changes.append(self._change(position, old, new, version, expired))
        if version > self.version:
            self.version = version
        self.items += items
        room = self.room
        room.items -= items
        room.entry_bytes -= _FRAMING_BYTES + len(position) + (len(new) if new else 0)
        self.written[position] = new
        self.rows.append((position, new, len(old) if old else 0))

    def revise_row(self, position: bytes, old: bytes, new: bytes) -> None:
        """Only its expiry changes, so to indexes and the history it has not changed.

        A copy of it must not expire first. One that expires later is revised in its turn.
        """
        if self.keeps_history:
            self.changes.append(None)
        for trigger in self._triggers:
            if trigger.copies_rows and outlives(new, old):
                owed = trigger.fire(RowChange(position, old, new))
                self.owe(position, [(trigger.id, *item) for item in owed])
        self._take(len(position) + len(new))
        self.written[position] = new
        self.rows.append((position, new, len(old)))

    def _change(
        self, position: bytes, old: bytes | None, new: bytes | None, version: int, expired: bool
    ) -> ChangeSummary | None:
        if old:
            previous, kind = version_of(old), _UPDATE if new else _EXPIRE if expired else _DELETE
            if not new:
                self.put(MARKERS, position, version.to_bytes(VERSION_BYTES))
        elif not new:
            return None
        elif (
            marker := self.record(MARKERS, position) if self.records else self._log.marker(position)
        ):
            previous, kind = int.from_bytes(marker), _INSERT
            self.put(MARKERS, position, None)
        else:
            return version, 0, _INSERT, 0, 0
        size_bytes = len(old or b"") + len(new or b"")
        self.history_bytes += size_bytes
        self.room.history_bytes -= size_bytes
        first, last = shared_ends(old, new) if old and new else (0, 0)
        return version, previous, kind, first, last

    def _fire(self, position: bytes, old: bytes | None, new: bytes | None, checked: bool) -> int:
        """Only a row's net change in the entry is delivered, but each copy stores every step."""
        change = net = RowChange(position, old, new)
        triggers = self._triggers
        if position in self.written:
            net = RowChange(position, self._read(position), new)
        for trigger in triggers if checked and new else ():
            trigger.check(change)
        owed = [(each.id, *item) for each in triggers for item in each.fire(net)]
        if owed and checked and self.guard:
            self.guard(position, owed)
        if owed or position in self.owed:
            self.owed.get(position, []).clear()
            self.owe(position, owed)
        weight = sum([each.weigh(change) for each in triggers])
        return weight + sum([each.derives for each in triggers]) * (bool(old) + bool(new))

    def put(self, section: Section, position: bytes, value: bytes | None) -> None:
        self.records.setdefault(section, {})[position] = value
        self._take(len(position) + len(value or b""))

    def owe(self, position: bytes, items: Iterable[tuple[int, bytes, bool]]) -> None:
        """Log a row's outbox record again, with these items and without the delivered ones."""
        if position not in self.owed:
            self.owed[position] = []
            self._take(len(position) + self._outbox.bytes_at(position))
        for item in items:
            self.owed[position].append(item)
            self.room.entry_bytes -= logged_bytes(item[1], position)

    def owe_commit(
        self, home: bytes, layout: int, keys: list[bytes], attempt: int, version: int, awaited: bool
    ) -> None:
        """Log commit records for some rows of a layout, in the outbox record of their home."""
        self.owe(home, ())
        for key in keys:
            self.commit_records.append(
                OutboxItem(layout, key, home, 0, awaited, b"", attempt, version)
            )
            self.room.entry_bytes -= logged_bytes(key, home)

    def put_outcome(self, request_id: bytes, ordinal: int, key: bytes, outcome: Outcome) -> None:
        """It is kept with the row that has this store key."""
        group = self.outcomes.get(request_id) or Group(key, key, {})
        group.outcomes[ordinal] = outcome
        self.outcomes[request_id] = Group(min(group.low, key), max(group.high, key), group.outcomes)
        detail = outcome.detail
        shown = [detail.old, *(detail.rows or {}).values()] if detail else ()
        self._take(len(outcome.value) + sum(map(len, shown)))

    def _take(self, size_bytes: int) -> None:
        self.items += 1
        self.room.items -= 1
        self.room.entry_bytes -= _FRAMING_BYTES + size_bytes
