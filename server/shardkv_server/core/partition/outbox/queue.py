"""The items that a partition owes, as of the end of its primary's log, and who waits for them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.msgpack import Decoder, encode

from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.uncommitted import Backlog
from shardkv_server.core.runtime import Runtime, ticks
from shardkv_server.core.storage.store import Mutation

# Writes are refused past these. They count items, and the writers that wait for them. But for a
# row's, an item counts once more for each `_ITEM_BYTES` of its keys, so that they bound memory.
PARTITION_OUTBOX_MAX = 10_000
NODE_OUTBOX_MAX = 100_000
ROW_OUTBOX_MAX = 256
_SMALL_OUTBOX = 100  # Is let through on a full node, so that one stuck index stops no other.
_SMALL_ENTRY_BYTES = 64 << 10  # All that it then takes at once, if the node is twice full.
_ITEM_BYTES = 256
WAIT_TICKS = ticks(2.0)

# Log entries are cut at this size, records included. The row or record that crosses it still goes.
ENTRY_BYTES = 3 << 20
_ITEM_FRAMING_BYTES = 24

decode_record = Decoder(list[OutboxItem]).decode


def logged_bytes(key: bytes, position: bytes) -> int:
    return len(key) + len(position) + _ITEM_FRAMING_BYTES


def _size(item: OutboxItem) -> int:
    return 1 + (len(item.key) + len(item.position)) // _ITEM_BYTES


class Writer(NamedTuple):
    """Hears one thing, once."""

    done: Callable[[bool], None]  # Its items are in, or else the primary has stepped down.
    overdue: Callable[[], None]  # They are not in yet. It may ask again, if it is still there.


@dataclass(slots=True, eq=False)
class _Waiter:
    writer: Writer
    missing: dict[OutboxItem, None]
    until_tick: int


class Outbox:
    def __init__(self, runtime: Runtime, backlog: Backlog) -> None:
        self.size = 0
        self.commit_records = 0  # Among its items.
        self._runtime, self._backlog = runtime, backlog
        self._by_row: dict[bytes, dict[OutboxItem, None]] = {}
        self._by_layout: dict[int, OrderedDict[OutboxItem, float]] = {}  # By version: since when.
        self._in_background: dict[int, set[OutboxItem]] = {}  # By layout.
        self._waiters: dict[OutboxItem, list[_Waiter]] = {}
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()  # All of them, oldest first.
        self.outdated: dict[bytes, None] = {}  # Rows whose records in the log say otherwise.

    def is_full(self) -> bool:
        node_is_full = self._backlog.outbox_size >= NODE_OUTBOX_MAX
        return self.size >= (_SMALL_OUTBOX if node_is_full else PARTITION_OUTBOX_MAX)

    @property
    def entry_bytes_max(self) -> int:
        is_overfull = self._backlog.outbox_size >= 2 * NODE_OUTBOX_MAX
        return _SMALL_ENTRY_BYTES if is_overfull else ENTRY_BYTES

    def is_full_at(self, position: bytes) -> bool:
        return len(self._by_row.get(position, ())) >= ROW_OUTBOX_MAX

    def has_room_in_background(self, layout: int | None = None) -> bool:
        """For items that no client waits for, to one layout or to any.

        There is always room once the last of those are delivered.
        """
        total = sum(map(len, self._in_background.values()))
        if not (total if layout is None else self._in_background.get(layout)):
            return True
        return 4 * total < PARTITION_OUTBOX_MAX and 4 * self._backlog.outbox_size < NODE_OUTBOX_MAX

    def add(self, items: list[OutboxItem], *, in_background: bool) -> None:
        """Take items in order of version."""
        now = self._runtime.clock.now()
        for item in items:
            self._by_row.setdefault(item.position, {})[item] = None
            self.commit_records += item.attempt > 0
            if item.layout not in self._by_layout:
                self._by_layout[item.layout] = OrderedDict()
                self._in_background[item.layout] = set()
            self._by_layout[item.layout][item] = now
            if in_background:
                self._in_background[item.layout].add(item)
        self._grow(sum(map(_size, items)))

    def remove(self, items: Iterable[OutboxItem]) -> None:
        """They are in their layout, or it is gone."""
        for item in items:
            del self._by_layout[item.layout][item]
            self.commit_records -= item.attempt > 0
            if in_background := self._in_background[item.layout]:
                in_background.discard(item)
            of_row = self._by_row[item.position]
            del of_row[item]
            if not of_row:
                del self._by_row[item.position]
            self.outdated[item.position] = None
            waiters = self._waiters.pop(item, ())
            self._grow(-_size(item) - len(waiters))
            for waiter in waiters:
                del waiter.missing[item]
                if not waiter.missing:
                    del self._queue[waiter]
                    waiter.writer.done(True)

    def records(self, positions: Iterable[bytes]) -> list[Mutation]:
        """To be logged at once."""
        records: list[Mutation] = []
        for position in positions:
            items = self._by_row.get(position)
            records.append((position, encode(list(items)) if items else None))
            self.outdated.pop(position, None)
        return records

    def bytes_at(self, position: bytes) -> int:
        return sum([logged_bytes(item.key, position) for item in self._by_row.get(position, ())])

    def of_rows(self, positions: Iterable[bytes]) -> list[OutboxItem]:
        return [item for position in positions for item in self._by_row.get(position, ())]

    def wait(self, items: list[OutboxItem], writer: Writer) -> None:
        if not items:
            writer.done(True)
            return
        waiter = _Waiter(writer, dict.fromkeys(items), self._runtime.ticks + WAIT_TICKS)
        self._queue[waiter] = None
        for item in items:
            self._waiters.setdefault(item, []).append(waiter)
        self._grow(len(items))

    def dismiss_overdue(self) -> None:
        while self._queue and (waiter := next(iter(self._queue))).until_tick < self._runtime.ticks:
            del self._queue[waiter]
            for item in waiter.missing:
                self._waiters[item].remove(waiter)
            self._grow(-len(waiter.missing))
            waiter.writer.overdue()

    def oldest(self, layout: int) -> tuple[OutboxItem, float] | None:
        return next(iter(self._by_layout.get(layout, {}).items()), None)

    def pending(self, layout: int) -> int:
        return len(self._by_layout.get(layout, ()))

    def describe_lag(self) -> str:
        layout = max(self._by_layout, key=self.pending, default=0)
        target = self._runtime.map.layout(layout)
        name = "a new layout"
        if target and not target.table.is_shadow:
            name = f"{'index' if target.table.is_index else 'table'} {target.table.name}"
        return f"is waiting for {name}, which is {self.pending(layout):,} updates behind"

    def close(self) -> None:
        self._grow(-self.size)
        for waiter in self._queue:
            waiter.writer.done(False)

    def _grow(self, count: int) -> None:
        self.size += count
        self._backlog.outbox_size += count
