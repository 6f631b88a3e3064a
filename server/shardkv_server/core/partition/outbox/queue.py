"""The updates that a partition owes to global indexes, as of the end of its primary's log.

A row's undelivered updates are its note, which is logged with the write and stored beside the row.
So they follow the row through failovers, moves and splits, and a new primary only has to read
them. A delivered update stays in the note until that is next written, and may be delivered again.

Updates that no client has asked for are **chores**: those of builds, of the reaper, and of an
earlier primary. With a share of their own, they neither crowd writes out nor are starved by them.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.msgpack import Decoder, encode

from shardkv_proto.keys import END
from shardkv_server.core.partition.outbox.messages import Update
from shardkv_server.core.runtime import Context, ticks
from shardkv_server.core.storage.store import Change

# Writes are refused past these. They count updates, and the writers that wait for them. But for a
# row's, an update counts once more for each `_UPDATE_BYTES` of its keys, so that they bound memory.
PARTITION_OUTBOX_MAX = 10_000
NODE_OUTBOX_MAX = 100_000
ROW_OUTBOX_MAX = 256
_SMALL_OUTBOX = 100  # Is let through on a full node, so that one stuck index stops no other.
_SMALL_ENTRY_BYTES = 64 << 10  # All that it then takes at once, if the node is twice full.
_UPDATE_BYTES = 256
WAIT_TICKS = ticks(2.0)

# Log entries are cut at this size, notes included. The row or note that crosses it still goes.
ENTRY_BYTES = 3 << 20
_UPDATE_FRAMING_BYTES = 24

decode_note = Decoder(list[Update]).decode


def note_growth(position: bytes, updates: int) -> int:
    """The most bytes that so many updates of a row add to a log entry."""
    return len(position) + updates * (len(position) + len(END) + _UPDATE_FRAMING_BYTES)


def in_entries(notes: list[Change]) -> list[list[Change]]:
    """Notes, cut into what one log entry holds. There is always a last part, if only empty."""
    parts: list[list[Change]] = [[]]
    room = ENTRY_BYTES
    for position, note in notes:
        if room <= 0:
            parts.append([])
            room = ENTRY_BYTES
        parts[-1].append((position, note))
        room -= len(position) + len(note or b"")
    return parts


def _weight(update: Update) -> int:
    return 1 + (len(update.entry) + len(update.position)) // _UPDATE_BYTES


class Writer(NamedTuple):
    """Hears one thing, once."""

    done: Callable[[bool], None]  # Its updates are in, or else the primary has stepped down.
    overdue: Callable[[], None]  # They are not in yet. It may ask again, if it is still there.


@dataclass(slots=True, eq=False)
class _Waiter:
    writer: Writer
    missing: dict[Update, None]
    until_tick: int


class Outbox:
    def __init__(self, context: Context) -> None:
        self.size = 0
        self._context = context
        self._by_row: dict[bytes, dict[Update, None]] = {}
        self._by_index: dict[int, OrderedDict[Update, float]] = {}  # By version: since when.
        self._chores: dict[int, set[Update]] = {}  # By index.
        self._waiters: dict[Update, list[_Waiter]] = {}
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()  # All of them, oldest first.
        self._outdated: dict[bytes, None] = {}  # Rows whose notes in the log say otherwise.

    def is_full(self) -> bool:
        node_is_full = self._context.outbox_size >= NODE_OUTBOX_MAX
        return self.size >= (_SMALL_OUTBOX if node_is_full else PARTITION_OUTBOX_MAX)

    @property
    def entry_bytes_max(self) -> int:
        is_overfull = self._context.outbox_size >= 2 * NODE_OUTBOX_MAX
        return _SMALL_ENTRY_BYTES if is_overfull else ENTRY_BYTES

    def is_full_at(self, position: bytes) -> bool:
        return len(self._by_row.get(position, ())) >= ROW_OUTBOX_MAX

    def has_room_for_chores(self, index: int | None = None) -> bool:
        """For one index, or for all. There is always room once the last chores are delivered."""
        total = sum(map(len, self._chores.values()))
        if not (total if index is None else self._chores.get(index)):
            return True
        return 4 * total < PARTITION_OUTBOX_MAX and 4 * self._context.outbox_size < NODE_OUTBOX_MAX

    def add(self, updates: list[Update], *, are_chores: bool) -> list[Change]:
        """Take updates in order of version. Returns the notes to log with them."""
        now = self._context.clock.now()
        for update in updates:
            self._by_row.setdefault(update.position, {})[update] = None
            if update.index not in self._by_index:
                self._by_index[update.index], self._chores[update.index] = OrderedDict(), set()
            self._by_index[update.index][update] = now
            if are_chores:
                self._chores[update.index].add(update)
        self._grow(sum(map(_weight, updates)))
        return self._notes(dict.fromkeys(update.position for update in updates))

    def remove(self, updates: Iterable[Update]) -> None:
        """They are in their index, or it is gone."""
        for update in updates:
            del self._by_index[update.index][update]
            if chores := self._chores[update.index]:
                chores.discard(update)
            of_row = self._by_row[update.position]
            del of_row[update]
            if not of_row:
                del self._by_row[update.position]
            self._outdated[update.position] = None
            waiters = self._waiters.pop(update, ())
            self._grow(-_weight(update) - len(waiters))
            for waiter in waiters:
                del waiter.missing[update]
                if not waiter.missing:
                    del self._queue[waiter]
                    waiter.writer.done(True)

    @property
    def has_clears(self) -> bool:
        return bool(self._outdated)

    def clears(self) -> list[Change]:
        """The notes to log so that the delivered updates are gone from them."""
        return self._notes(list(self._outdated))

    def _notes(self, positions: Iterable[bytes]) -> list[Change]:
        notes: list[Change] = []
        for position in positions:
            updates = self._by_row.get(position)
            notes.append((position, encode(list(updates)) if updates else None))
            self._outdated.pop(position, None)
        return notes

    def of_rows(self, positions: Iterable[bytes]) -> list[Update]:
        return [update for position in positions for update in self._by_row.get(position, ())]

    def wait(self, updates: list[Update], writer: Writer) -> None:
        if not updates:
            writer.done(True)
            return
        waiter = _Waiter(writer, dict.fromkeys(updates), self._context.ticks + WAIT_TICKS)
        self._queue[waiter] = None
        for update in updates:
            self._waiters.setdefault(update, []).append(waiter)
        self._grow(len(updates))

    def dismiss_overdue(self) -> None:
        while self._queue and (waiter := next(iter(self._queue))).until_tick < self._context.ticks:
            del self._queue[waiter]
            for update in waiter.missing:
                self._waiters[update].remove(waiter)
            self._grow(-len(waiter.missing))
            waiter.writer.overdue()

    def oldest(self, index: int) -> tuple[Update, float] | None:
        return next(iter(self._by_index.get(index, {}).items()), None)

    def pending(self, index: int) -> int:
        return len(self._by_index.get(index, ()))

    def close(self) -> None:
        self._grow(-self.size)
        for waiter in self._queue:
            waiter.writer.done(False)

    def _grow(self, count: int) -> None:
        self.size += count
        self._context.outbox_size += count
