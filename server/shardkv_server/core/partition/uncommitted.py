"""A partition as it is at the end of its primary's log."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Outcome
from shardkv_server.core.partition.effects import Effect, records_of
from shardkv_server.core.partition.idempotency import Group
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage.sections import MARKERS, Section

PARTITION_UNCOMMITTED_BYTES_MAX = 6 << 20  # Room for all that one `put_many` has in flight.
NODE_UNCOMMITTED_BYTES_MAX = 12 << 20
NODE_UNCOMMITTED_ITEMS_MAX = 12_000  # However small, since all may fall into one checkpoint.


@dataclass(slots=True)
class Backlog:
    """What all the leaders on a node have taken on."""

    uncommitted_bytes: int = 0
    uncommitted_items: int = 0
    outbox_size: int = 0
    locks: int = 0
    locked_bytes: int = 0
    unsettled_locks: int = 0  # Those that readers heed.


class _Pending(NamedTuple):
    log_index: int
    effect: Effect
    outcomes: dict[bytes, Group]  # By request id.
    size_bytes: int  # With what it adds to the history.
    items: int  # The most that it adds to a checkpoint.
    floor: int  # The versions of its rows lie above this.
    tick: int


class Uncommitted:
    def __init__(self, copy: Copy, backlog: Backlog) -> None:
        self._copy, self._backlog = copy, backlog
        self._pending: deque[_Pending] = deque()
        # Each value with the index of the entry that wrote it.
        self._rows: dict[bytes, tuple[int, bytes | None]] = {}
        self._records: dict[tuple[bytes, bytes], tuple[int, bytes | None]] = {}
        self._markers = MARKERS.of(copy.record.layout)

    @property
    def changes_above(self) -> int:
        """A version that lies below every change which has yet to commit."""
        for pending in self._pending:
            if pending.effect.rows:
                return pending.floor
        return INT_MAX

    @property
    def is_behind(self) -> bool:
        """Whether an entry has been waiting to commit since before the last tick."""
        return bool(self._pending) and self._pending[0].tick < self._copy.runtime.ticks - 1

    @property
    def positions(self) -> Collection[bytes]:
        """Of the rows that have a change which has yet to commit."""
        return self._rows

    @property
    def is_overloaded(self) -> bool:
        copy, backlog = self._copy, self._backlog
        own_bytes = copy.log.bytes_between(copy.progress.commit, copy.log.last_index)
        return (
            own_bytes > PARTITION_UNCOMMITTED_BYTES_MAX
            or backlog.uncommitted_bytes > NODE_UNCOMMITTED_BYTES_MAX
            or backlog.uncommitted_items > NODE_UNCOMMITTED_ITEMS_MAX
        )

    def row(self, position: bytes) -> bytes | None:
        """Raises `Damaged`."""
        if latest := self._rows.get(position):
            return latest[1]
        return self._copy.get(self._copy.prefix + position)

    def record(self, section: Section, position: bytes) -> bytes | None:
        """Raises `Damaged`."""
        if latest := self._records.get((section.prefix, position)):
            return latest[1]
        return self._copy.get(section.of(self._copy.record.layout) + position)

    def marker(self, position: bytes) -> bytes | None:
        """As `record`, but quick, since every insert asks."""
        if self._records:
            return self.record(MARKERS, position)
        return self._copy.get(self._markers + position)

    def rows_between(self, start: bytes, end: bytes) -> dict[bytes, bytes | None]:
        """Only those that have yet to commit."""
        return {p: stored for p, (_, stored) in self._rows.items() if start <= p < end}

    def outcomes(self, request_id: bytes) -> dict[int, Outcome]:
        """Likewise."""
        return {
            ordinal: outcome
            for pending in self._pending
            if request_id in pending.outcomes
            for ordinal, outcome in pending.outcomes[request_id].outcomes.items()
        }

    def push(
        self,
        effect: Effect,
        outcomes: dict[bytes, Group],
        items: int,
        floor: int,
        history_bytes: int,
    ) -> None:
        """It has just been appended to the log."""
        log, backlog = self._copy.log, self._backlog
        index = log.last_index
        for position, stored, _ in effect.rows:
            self._rows[position] = index, stored
        for section, mutations in records_of(effect).items():
            for position, value in mutations:
                self._records[section, position] = index, value
        size_bytes = log.bytes_between(index - 1, index) + history_bytes
        self._pending.append(
            _Pending(index, effect, outcomes, size_bytes, items, floor, self._copy.runtime.ticks)
        )
        backlog.uncommitted_bytes += size_bytes
        backlog.uncommitted_items += items

    def pop(self) -> None:
        """The oldest has committed, or its fate is no longer this primary's."""
        index, effect, _, size_bytes, items, _, _ = self._pending.popleft()
        for position, _, _ in effect.rows:
            if (latest := self._rows.get(position)) and latest[0] == index:
                del self._rows[position]
        for section, mutations in records_of(effect).items():
            for position, _ in mutations:
                if self._records[section, position][0] == index:
                    del self._records[section, position]
        self._backlog.uncommitted_bytes -= size_bytes
        self._backlog.uncommitted_items -= items
