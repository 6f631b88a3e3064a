"""What a primary knows of one follower, and the appends and pages that it sends there."""

from math import inf

from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import COMPLETE, CopyState
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.delays import Stopwatch
from shardkv_server.core.replication.learner import read_chunk
from shardkv_server.core.replication.lease import RENEW_AT_LATEST_S, RENEW_EVERY_S, TRUSTED_S
from shardkv_server.core.replication.messages import Ack, Append, Fetch, Overrule
from shardkv_server.core.replication.pacing import REST_S_MAX, SPARSE_BYTES
from shardkv_server.core.runtime import TICK_S, ticks
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.sections import END, INTERLEAVED

WINDOW_BYTES = 2 << 20  # Sent, and not yet acknowledged.
PROBE_TICKS = ticks(0.2)
TELL_COMMITS_TICKS = ticks(0.1)
LATE_TICKS = ticks(0.05)
SILENCE_TICKS_MAX = ticks(3.0)


class Tracker:
    def __init__(self, copy: Copy, node: StorageId) -> None:
        self.node = node
        self.synced = 0
        self.state: CopyState | None = None  # Until it answers.
        self.record_version = 0
        self.granted_for = -inf
        self._copy = copy
        self._copy_id = 0
        self._sent = self._window_start = copy.log.last_index
        self._commit_sent = 0
        self._paged_to = END  # Where the last page that it was sent ended.
        self._asked_at = self._rewound_at = self._rests_until = -inf
        self._ticks = self._silent_ticks = 0
        self._probe_due = True
        self._stopwatch = Stopwatch(copy.shared.delays, node)

    @property
    def is_late(self) -> bool:
        return self._silent_ticks >= LATE_TICKS

    @property
    def is_silent(self) -> bool:
        return self._silent_ticks > SILENCE_TICKS_MAX

    @property
    def is_incomplete(self) -> bool:
        return self.state not in (None, COMPLETE)

    def is_failing(self) -> bool:
        is_well = self._silent_ticks <= SILENCE_TICKS_MAX and self.state in (None, COMPLETE)
        return not (is_well and self._copy.runtime.is_up(self.node))

    @property
    def is_close(self) -> bool:
        """Whether waiting for it would hold writes up for no more than a round trip or two."""
        log, commit = self._copy.log, self._copy.progress.commit
        return (
            self.synced >= log.base_index and log.bytes_between(self.synced, commit) < WINDOW_BYTES
        )

    @property
    def _is_timed(self) -> bool:
        """One that is only catching up is not, unless it has to show that it is slow no longer."""
        copy = self._copy
        return self.node in copy.record.in_sync or (
            self.state == COMPLETE and (self.is_close or copy.runtime.is_slow(self.node))
        )

    def probe(self) -> None:
        """Send an append even if there are no entries for it."""
        self._probe_due = True
        self._copy.wake()

    def on_hello(self) -> None:
        self._stopwatch.index = 0  # To have been restarted is not to be slow.
        self.probe()

    def needs(self, fetch: Fetch) -> Needs:
        cursor = self._paged_to if fetch.cursor is None else fetch.cursor
        return self._copy.machine.needs_for_page(cursor, fetch.bytes_max)

    def answer(self, fetch: Fetch) -> None:
        if fetch.cursor is not None:
            self._paged_to = fetch.cursor
        elif self._paged_to >= END:
            return
        self.probe()  # The chunk is of no use until its log has caught up.
        runtime = self._copy.runtime
        began = runtime.clock.now()
        if chunk := read_chunk(self._copy, fetch, self._paged_to):
            self._paged_to = chunk.rest
            runtime.send(self.node, chunk)
            if chunk.rest.startswith(INTERLEAVED) and chunk.size_bytes < SPARSE_BYTES:
                turn_s = min((runtime.clock.now() - began) / runtime.spare_share, REST_S_MAX)
                self._rests_until = max(self._rests_until, began - TICK_S) + turn_s

    @property
    def is_resting(self) -> bool:
        """A learner's rate counts bytes. A page that was picked from among other partitions'
        records has few of those and costs the most, so it gives way to callers instead.
        """
        return self._copy.runtime.clock.now() < self._rests_until

    def renew_lease(self, now: float, older_than_s: float = RENEW_AT_LATEST_S) -> None:
        if now - self.granted_for > older_than_s and now - self._asked_at > RENEW_EVERY_S / 2:
            self.probe()

    def cover(self, moment: float, now: float) -> None:
        """Ask for a lease that lasts until then, unless one is on its way. Renew an old one."""
        if moment > self._asked_at + TRUSTED_S:
            self.probe()
        elif now - self.granted_for > RENEW_AT_LATEST_S:
            self.renew_lease(now)

    def on_ack(self, ack: Ack) -> None:
        if ack.granted_for < self.granted_for:
            return  # Overtaken by a later one.
        copy, last_index = self._copy, self._copy.log.last_index
        if not copy.vouches_for(self.node, ack.commit, ack.commit_epoch):
            if copy.is_complete:
                copy.runtime.send(self.node, Overrule(ack.partition, ack.epoch, ack.copy))
            return
        if copy.log.contradicts(ack.synced, ack.checksum):
            copy.prove_old(self.node)
            return
        if not (0 <= ack.synced <= last_index and 0 <= (ack.resend_after or 0) <= last_index):
            return  # It cannot be true, and if that goes on, the follower counts as silent.
        if ack.copy != self._copy_id:
            self._copy_id, self.synced = ack.copy, 0
        if ack.synced > self.synced or ack.synced == last_index:
            self._silent_ticks = 0
        if ack.synced == self.synced == last_index and ack.granted_for > self.granted_for:
            copy.shared.delays.note_round_trip(
                self.node, copy.runtime.clock.now() - ack.granted_for
            )
        self.synced = max(self.synced, ack.synced)
        self._window_start = max(self._window_start, self.synced)
        self.granted_for, self.state = ack.granted_for, ack.state
        self.record_version = ack.record_version
        # Every append after a lost one is turned down too. One rewind answers them all.
        if ack.resend_after is not None and ack.granted_for >= self._rewound_at:
            self._sent = self._window_start = ack.resend_after
            self._rewound_at, self._probe_due = copy.runtime.clock.now(), True
            self._stopwatch.index = 0
        if 0 < self._stopwatch.index <= self.synced:
            self._stopwatch.stop(copy.runtime.clock.now())

    def send(self) -> None:
        copy, log = self._copy, self._copy.log
        if self._sent == log.last_index and not self._probe_due:
            return
        commit = copy.progress.commit
        if self.state in ("absent", "damaged"):
            after, entries = commit, []  # Offer it a place to begin.
        else:
            after = max(self._sent, log.base_index)
            room = WINDOW_BYTES - log.bytes_between(min(self._window_start, after), after)
            entries = log.following(after, room) if room > 0 else []
        if not entries and not self._probe_due:
            return
        self._sent, self._commit_sent, self._probe_due = after + len(entries), commit, False
        self._asked_at = copy.runtime.clock.now()
        if entries and not self._stopwatch.index and self._is_timed:
            self._stopwatch.start(self._sent, self._asked_at)
        copy.runtime.send(
            self.node,
            Append(
                copy.record.id,
                copy.progress.epoch,
                after,
                log.epoch_at(after),
                log.checksum_at(after),
                entries,
                commit,
                after == log.base_index,
                self._asked_at,
            ),
        )

    def tick(self, *, is_outside: bool) -> bool:
        """Returns whether there is more to hear from it, as there is until it joins the set."""
        copy = self._copy
        owes = self.synced < copy.log.last_index or self.granted_for < self._asked_at
        self._silent_ticks = self._silent_ticks + 1 if owes else 0
        self._ticks += 1
        overdue = (self._silent_ticks if owes else self._ticks) % PROBE_TICKS == 0
        overdue &= owes or is_outside
        lacks_commit = self._commit_sent < min(copy.progress.commit, self.synced)
        if overdue or (lacks_commit and self._may_tell_commit()):
            self.probe()
        return owes or is_outside or lacks_commit

    def _may_tell_commit(self) -> bool:
        """The next append tells it for free, so a busy node seldom sends one for that alone."""
        shared, now = self._copy.shared, self._copy.runtime.ticks
        if now - shared.commits_told_at >= TELL_COMMITS_TICKS:
            shared.commits_told_at = now
        return shared.commits_told_at == now
