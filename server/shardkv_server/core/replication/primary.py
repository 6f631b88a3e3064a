"""The role of a replica that leads its partition, for one epoch.

It begins once it has compared logs with the others, its epoch is on disk and its promise to any
earlier primary has ended. It has taken over once an entry of its own has committed, and with it
everything that it inherited. An entry commits when every required follower, and the primary itself,
has synced it.
"""

from collections import deque
from collections.abc import Callable
from math import inf

from xxhash import xxh3_64_intdigest

from shardkv_proto.cluster.control import ControlRequest, Sealed
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core.replication.comparison import Comparison
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.delays import Stopwatch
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
from shardkv_server.core.replication.pacing import PAGES_MAX
from shardkv_server.core.replication.seal import Seal
from shardkv_server.core.replication.takeover import Takeover
from shardkv_server.core.replication.tracker import Tracker
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.prefetch import Gate


class Primary:
    def __init__(self, copy: Copy, grant: Grant) -> None:
        self.copy = copy
        self.version = 0  # The highest stamp given out.
        self.ceiling = 0  # Each entry carries it.
        self._grant = grant
        self._epoch = copy.progress.epoch
        self.comparison = Comparison(copy)
        self.seal = Seal(copy)
        self._takeover = Takeover(copy)
        self._membership = Membership(copy)
        self._stopwatch = Stopwatch(copy.shared.delays, copy.runtime.id)
        self._first_index = 0  # Of this epoch's first entry, once it has begun.
        self._pending: deque[tuple[int, Callable[[bool], None]]] = deque()  # By index.
        self._fetches: deque[tuple[Tracker, Fetch]] = deque(maxlen=REPLICAS_MAX * PAGES_MAX)
        self._gate = Gate(copy.shared.prefetcher, copy.wake)
        self._has_stopped = False

    # What the layers above need.

    @property
    def has_taken_over(self) -> bool:
        """Whether all that it inherited has committed, and it still leads."""
        copy = self.copy
        has_begun = 0 < self._first_index <= copy.progress.commit
        return has_begun and copy.is_complete and not self._has_stopped

    def was_primary_at(self, moment: float) -> bool:
        """Whether leases show that no successor had begun by then. Renews those that are old."""
        runtime = self.copy.runtime
        self.copy.shared.leases_in_use[self.copy.record.id] = None
        now, oldest = runtime.clock.now(), inf
        for follower in self._membership.required:
            follower.cover(moment, now)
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
        runtime = self.copy.runtime
        for follower in self._membership.required:
            if follower.is_failing():
                now = runtime.clock.now()
                follower.renew_lease(now)  # The controller may be wrong about it.
                if (
                    follower.is_silent
                    or follower.is_incomplete
                    or now > follower.granted_for + TRUSTED_S
                ):
                    return f"is waiting for its copy on {runtime.name_of(follower.node)}"
        return ""

    def lags(self) -> dict[StorageId, int]:
        """The entries that each follower has yet to sync, of those that are still in the log."""
        log, followers = self.copy.log, self._membership.followers.values()
        return {f.node: log.last_index - max(f.synced, log.base_index) for f in followers}

    def append(self, payload: bytes, done: Callable[[bool], None], stored_bytes: int = 0) -> None:
        """`done` learns whether the entry committed, or its fate is now unknown."""
        copy, last_index = self.copy, self.copy.log.last_index
        checksum = xxh3_64_intdigest(payload, copy.log.checksum_at(last_index))
        entry = Entry(
            last_index + 1, self._epoch, self.version, payload, checksum, self.ceiling, stored_bytes
        )
        copy.append([entry])
        if not self._stopwatch.index:
            self._stopwatch.start(last_index + 1, copy.runtime.clock.now())
        self._pending.append((last_index + 1, done))
        copy.wake()

    # The role.

    def on_record(self) -> None:
        self.seal.update()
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
            case Fetch():
                self._fetches.append((follower, message))

    def advance(self) -> ControlRequest | None:
        copy, record = self.copy, self.copy.record
        if not self._first_index and not self._begin():
            return self._takeover.request()
        if self._fetches:
            self._answer_a_fetch()
            if not copy.is_complete:  # The page was damaged.
                return None
        self._commit()
        for follower in self._membership.reachable():
            follower.send()
        if record.sealed:
            self.seal.update()
        if self.seal.is_closed and copy.progress.commit == copy.log.last_index:
            return Sealed(record.id, record.version, copy.progress.commit, self._epoch)
        return self._membership.request(self._first_index)

    def tick(self) -> bool:
        """Returns whether there is still something to wait for."""
        if not self._first_index:
            self._takeover.tick()
            return True
        in_sync = self.copy.record.in_sync
        waits = [f.tick(is_outside=f.node not in in_sync) for f in self._membership.reachable()]
        return any(waits) or bool(self._fetches) or self.copy.record.sealed != self.seal.is_closed

    def stop(self) -> None:
        self._has_stopped = True
        while self._pending:
            self._pending.popleft()[1](False)
        if self._first_index:
            for node in self._membership.followers:
                self.copy.runtime.send(node, Release(self.copy.record.id, self._epoch))

    def _begin(self) -> bool:
        copy = self.copy
        if not copy.is_durable or not self._grant.has_ended(copy.runtime.clock.now()):
            return False
        if not self._takeover.is_over:
            return False
        self._membership = Membership(copy)  # The log may have changed.
        self.version = max(self.version, copy.promised)
        self.append(b"", lambda committed: None)
        self._first_index = copy.log.last_index
        return True

    def _answer_a_fetch(self) -> None:
        """One in each turn, so that the learner has it to work on, and callers are served."""
        follower, fetch = self._fetches[0]
        if follower.is_resting or not self._gate.admits(follower.needs(fetch)):
            return
        self._fetches.popleft()
        follower.answer(fetch)
        if self._fetches:
            self.copy.runtime.deferred[self.copy.record.id] = None

    def _commit(self) -> None:
        index = self.copy.synced_index
        if 0 < self._stopwatch.index <= index:
            self._stopwatch.stop(self.copy.runtime.clock.now())
        for follower in self._membership.required:
            index = min(index, follower.synced if follower.state == COMPLETE else 0)
        is_due = self._pending and self._pending[0][0] <= index  # Its first entry is among them.
        if not is_due or len(self.copy.record.in_sync) < self.copy.record.quorum:
            return
        if not self.copy.catch_up(index):
            index = self.copy.progress.commit
        while self._pending and self._pending[0][0] <= index:
            self._pending.popleft()[1](True)
