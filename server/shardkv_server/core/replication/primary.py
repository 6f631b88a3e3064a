"""The role of a replica that leads its partition, for one epoch.

It begins once it has compared logs with the others, its epoch is on disk and its promise to any
earlier primary has ended. It serves once an entry of its own has committed, and with it everything
that it inherited. An entry commits when every required follower, and the primary itself, has synced
it.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from shardkv_proto.control import Petition, Sealed
from shardkv_proto.operations import Outcome
from shardkv_proto.records import StorageId
from shardkv_server.core.replication.comparison import Comparison
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.delays import Stopwatch
from shardkv_server.core.replication.learner import read_chunk
from shardkv_server.core.replication.lease import TRUSTED_S, Grant
from shardkv_server.core.replication.membership import Membership
from shardkv_server.core.replication.messages import (
    Ack,
    Digest,
    Fetch,
    Hello,
    Promise,
    Release,
    ReplicaMessage,
)
from shardkv_server.core.replication.takeover import Takeover
from shardkv_server.core.storage.entries import Effect, Entry

PARTITION_UNCOMMITTED_BYTES_MAX = 6 << 20  # Room for all that one `put_many` has in flight.
NODE_UNCOMMITTED_BYTES_MAX = 12 << 20
NODE_UNCOMMITTED_ROWS_MAX = 12_000  # However small, since all may fall into one checkpoint.


class _Pending(NamedTuple):
    entry: Entry
    effect: Effect
    outcomes: dict[int, Outcome]
    done: Callable[[bool], None]
    items: int  # The most that it adds to a checkpoint.


class Primary:
    def __init__(self, copy: Copy, grant: Grant) -> None:
        self.copy = copy
        self.version = 0  # The highest row version given out.
        self._grant = grant
        self._epoch = copy.progress.epoch
        self.comparison = Comparison(copy)
        self._takeover = Takeover(copy)
        self._membership = Membership(copy)
        self._stopwatch = Stopwatch(copy.context.delays, copy.context.id)
        self._first_index = 0  # Of this epoch's first entry, once it has begun.
        self._pending: deque[_Pending] = deque()
        self._rows: dict[bytes, tuple[int, bytes | None]] = {}  # Uncommitted: index and row.
        self._notes: dict[bytes, tuple[int, bytes | None]] = {}
        self.on_table()

    # What requests need.

    @property
    def has_taken_over(self) -> bool:
        return 0 < self._first_index <= self.copy.progress.commit and self.copy.is_whole

    @property
    def is_serving(self) -> bool:
        return self.has_taken_over and not self.copy.record.sealed and not self._table_is_sealed

    def was_primary_at(self, moment: float) -> bool:
        """Whether leases show that no successor had begun by then. Renews those that are old."""
        context = self.copy.context
        context.leases_in_use[self.copy.record.id] = None
        now, oldest = context.clock.now(), inf
        for follower in self._membership.required:
            follower.renew_lease(now)
            follower.cover(moment)
            oldest = min(oldest, follower.granted_for)
        return moment <= oldest + TRUSTED_S

    @property
    def expects_leases(self) -> bool:
        """Whether those that have lapsed are likely to be renewed in a moment."""
        return not any(follower.is_late for follower in self._membership.required)

    def renew_leases(self, now: float) -> None:
        for follower in self._membership.required:
            follower.renew_lease(now, older_than_s=0)

    def blocker(self) -> str:
        """Why a write would not commit now, if it would not. Refusing it spares the doubt."""
        context = self.copy.context
        for follower in self._membership.required:
            if self._membership.is_failing(follower):
                now = context.clock.now()
                follower.renew_lease(now)  # The controller may be wrong about it.
                if (
                    follower.is_silent
                    or follower.is_incomplete
                    or now > follower.granted_for + TRUSTED_S
                ):
                    return f"is waiting for its copy on {context.name_of(follower.node)}"
        return ""

    @property
    def is_overloaded(self) -> bool:
        copy, log = self.copy, self.copy.log
        return (
            log.bytes_between(copy.progress.commit, log.last_index)
            > PARTITION_UNCOMMITTED_BYTES_MAX
            or copy.context.uncommitted_bytes > NODE_UNCOMMITTED_BYTES_MAX
            or copy.context.uncommitted_rows > NODE_UNCOMMITTED_ROWS_MAX
        )

    def lags(self) -> dict[StorageId, int]:
        """The entries that each follower has yet to sync, of those that are still in the log."""
        log, followers = self.copy.log, self._membership.followers.values()
        return {f.node: log.last_index - max(f.synced, log.base_index) for f in followers}

    def latest_row(self, position: bytes) -> bytes | None:
        """The row at the end of the log, committed or not."""
        uncommitted = self._rows.get(position)
        return uncommitted[1] if uncommitted else self.copy.row(position)

    def latest_note(self, position: bytes) -> bytes | None:
        uncommitted = self._notes.get(position)
        return uncommitted[1] if uncommitted else self.copy.note(position)

    def uncommitted_rows(self, start: bytes, end: bytes) -> dict[bytes, bytes | None]:
        return {p: stored for p, (_, stored) in self._rows.items() if start <= p < end}

    def uncommitted_outcomes(self, request_id: bytes) -> dict[int, Outcome]:
        return {
            ordinal: outcome
            for pending in self._pending
            if pending.effect.request_id == request_id
            for ordinal, outcome in pending.outcomes.items()
        }

    def log(
        self,
        effect: Effect,
        outcomes: dict[int, Outcome],
        done: Callable[[bool], None],
        elements: int = 0,
    ) -> None:
        """Append an entry. `done` learns whether it committed, or its fate is now unknown.

        `elements` are those that indexes take from its rows, each of which may be one more item.
        """
        copy = self.copy
        last_index, encoded = copy.log.last_index, effect.encode()
        checksum = xxh3_64_intdigest(encoded, copy.log.checksum_at(last_index))
        entry = Entry(last_index + 1, self._epoch, self.version, encoded, checksum)
        copy.append([entry])
        if not self._stopwatch.index:
            self._stopwatch.start(entry.index, copy.context.clock.now())
        for position, stored, _ in effect.rows:
            self._rows[position] = (entry.index, stored)
        for position, note in effect.notes:
            self._notes[position] = (entry.index, note)
        entries_of_a_row = 2 * len(copy.context.local_indexes.of(copy.prefix))
        items = len(effect.rows) * (1 + entries_of_a_row) + len(effect.notes) + elements
        self._pending.append(_Pending(entry, effect, outcomes, done, items))
        copy.context.uncommitted_bytes += entry.size_bytes
        copy.context.uncommitted_rows += items
        copy.wake()

    # The role.

    def on_table(self) -> None:
        table = self.copy.context.map.table_of(self.copy.record)
        self._table_is_sealed = bool(table and table.heir and table.heir.seal)
        self.version = max(self.version, table.legacy.version if table else 0)

    def on_record(self) -> None:
        self._membership.on_record()

    def receive(self, sender: StorageId, message: ReplicaMessage) -> None:
        follower = self._membership.followers.get(sender)
        if not follower:
            return
        if not self._first_index:
            if type(message) is Promise:
                self._takeover.on_promise(sender, message)
            elif type(message) is Hello:
                self._takeover.ask(sender)
            return
        match message:
            case Ack():
                follower.on_ack(message)
            case Hello():
                follower.on_hello()
            case Digest():
                self.comparison.on_digest(sender, message)
            case Fetch() if self.copy.is_whole:
                follower.probe()  # The chunk is of no use until its log has caught up.
                if chunk := read_chunk(self.copy, message):
                    self.copy.context.send(sender, chunk)

    def advance(self) -> Petition | None:
        copy, record = self.copy, self.copy.record
        if not self._first_index and not self._begin():
            return self._takeover.petition()
        self._commit()
        for follower in self._membership.reachable():
            follower.send()
        if record.sealed and copy.progress.commit == copy.log.last_index:
            return Sealed(record.id, record.version, copy.progress.commit, self._epoch)
        return self._membership.petition(self._first_index)

    def tick(self) -> bool:
        """Returns whether there is still something to wait for."""
        if not self._first_index:
            self._takeover.tick()
            return True
        in_sync = self.copy.record.in_sync
        waits = [f.tick(is_outside=f.node not in in_sync) for f in self._membership.reachable()]
        return any(waits)

    def stop(self) -> None:
        while self._pending:
            self._finish(committed=False)
        if self._first_index:
            for node in self._membership.followers:
                self.copy.context.send(node, Release(self.copy.record.id, self._epoch))

    def _begin(self) -> bool:
        copy = self.copy
        if not copy.is_durable or not self._grant.has_ended(copy.context.clock.now()):
            return False
        if not self._takeover.is_over:
            return False
        self._membership = Membership(copy)  # The log may have changed.
        inherited = copy.log.between(copy.progress.commit, copy.log.last_index)
        versions = (entry.version for entry in inherited)
        self.version = max(
            self.version, copy.record.version_floor, copy.progress.version, *versions
        )
        self.log(Effect([]), {}, lambda committed: None)
        self._first_index = copy.log.last_index
        return True

    def _commit(self) -> None:
        index = self.copy.synced_index
        if 0 < self._stopwatch.index <= index:
            self._stopwatch.stop(self.copy.context.clock.now())
        for follower in self._membership.required:
            index = min(index, follower.synced if follower.state == "whole" else 0)
        if index < self._first_index or len(self.copy.record.in_sync) < self.copy.record.quorum:
            return
        self.copy.commit_through(index)
        while self._pending and self._pending[0].entry.index <= index:
            self._finish(committed=True)

    def _finish(self, committed: bool) -> None:
        entry, effect, _, done, items = self._pending.popleft()
        for position, _, _ in effect.rows:
            if (latest := self._rows.get(position)) and latest[0] == entry.index:
                del self._rows[position]
        for position, _ in effect.notes:
            if (latest := self._notes.get(position)) and latest[0] == entry.index:
                del self._notes[position]
        self.copy.context.uncommitted_bytes -= entry.size_bytes
        self.copy.context.uncommitted_rows -= items
        done(committed)
