"""The role of a replica that follows, for one epoch. It need not be in sync, or have any rows."""

from math import inf

from shardkv_proto.cluster.control import ControlRequest, Resign
from shardkv_proto.records import StorageId
from shardkv_server.core.replication.copy import OVERRULED, Copy
from shardkv_server.core.replication.learner import Learner
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.replication.messages import (
    Ack,
    Append,
    AskDigest,
    Chunk,
    Hello,
    Overrule,
    Prepare,
    ReplicaMessage,
)
from shardkv_server.core.replication.seal import keep_up
from shardkv_server.core.replication.takeover import promise
from shardkv_server.core.runtime import ticks

HELLO_TICKS = ticks(1.0)
# Nobody waits for a follower to apply what has committed, and many small entries cost far less
# together. So while more keep coming, they wait for the next tick, or until they come to this.
APPLY_BYTES = 32 << 10
# Of a node's entries that are acknowledged, while cold records keep it from applying them.
UNAPPLIED_BYTES_MAX = 4 << 20


class Follower:
    def __init__(self, copy: Copy, grant: Grant) -> None:
        self.copy = copy
        self.learner = Learner(copy)
        self._grant = grant
        self._primary: StorageId | None = None  # Once it has been heard from.
        self._prepare: tuple[StorageId, Prepare] | None = None  # To be answered.
        self._matched = 0  # The log is known to be the primary's through this index.
        self._primary_commit = 0
        self._asked_at = -inf
        self._resend_after: int | None = None
        self._last_ack: Ack | None = None
        self._ack_due = False
        self._acked_for = 0  # What it would have acknowledged last, were it not behind.
        self._digest_due: tuple[StorageId, int] | None = None
        self._is_busy = False  # The last append had entries.
        self._ticks = 0

    def on_record(self) -> None:
        # Admission needs an ack under the current record.
        self._ack_due |= self.copy.runtime.id not in self.copy.record.in_sync

    def greet(self) -> None:
        copy = self.copy
        if copy.record.primary != copy.runtime.id:
            copy.runtime.send(copy.record.primary, Hello(copy.record.id, copy.progress.epoch))

    def receive(self, sender: StorageId, message: ReplicaMessage) -> None:
        match message:
            case Append() if not self._sits_out(message):
                self._primary = sender
                self._grant.give(message.epoch, self.copy.runtime.clock.now())
                self._asked_at = max(self._asked_at, message.asked_at)
                self._primary_commit = max(self._primary_commit, message.commit)
                self._is_busy = bool(message.entries)
                # New entries are acknowledged once they are synced.
                self._ack_due |= not self._take(message)
            case Chunk():
                self.learner.receive(message)
            case Prepare():
                self._prepare = sender, message
            case AskDigest():
                self._tell_digest(sender, message.commit)
            case Overrule() if message.copy == self.copy.progress.id:
                self.copy.damage(OVERRULED)

    def _tell_digest(self, primary: StorageId, commit: int) -> None:
        copy, self._digest_due = self.copy, None
        if copy.is_complete and copy.progress.commit <= commit <= self._synced:
            if not copy.catch_up(commit):
                self._digest_due = primary, commit
            elif digest := copy.digest_message():
                copy.runtime.send(primary, digest)

    @property
    def _synced(self) -> int:
        return min(self._matched, self.copy.synced_index)

    def _take(self, append: Append) -> bool:
        """Returns whether the append added to the log."""
        copy = self.copy
        if not (copy.is_complete and self._fits(append)):
            if not self._has_a_log_for(append):
                return False
            if not self._fits(append):
                self._resend_after = max(self._matched, copy.progress.commit)
                return False
        # What it has acknowledged stays. If that differs, the ack shows the primary to be old.
        kept = max(self._matched, copy.progress.commit) - append.after_index
        if kept > 0 and not all(map(copy.log.has, append.entries[:kept])):
            return False
        self._matched = max(self._matched, append.after_index + len(append.entries))
        return copy.merge(append.entries)

    def _fits(self, append: Append) -> bool:
        log, index = self.copy.log, append.after_index
        return log.holds(index, append.after_epoch) and not log.contradicts(
            index, append.after_checksum
        )

    def _is_past_saving(self, append: Append) -> bool:
        """Whether the log cannot bring this copy up to date."""
        copy = self.copy
        is_cut_off = copy.follows_log and append.oldest and not self._fits(append)
        return is_cut_off or copy.progress.state == "damaged"

    def _sits_out(self, append: Append) -> bool:
        """A slow node that has fallen behind would only do so again after a fresh copy."""
        runtime = self.copy.runtime
        return runtime.is_slow(runtime.id) and self._is_past_saving(append) and self.copy.is_spare

    def _has_a_log_for(self, append: Append) -> bool:
        """Begin afresh if need be."""
        copy = self.copy
        if self._is_past_saving(append):
            copy.discard()
            self._matched = 0
        if (
            copy.progress.state == "absent"
            and append.after_index <= append.commit
            and not copy.awaits_deletion
        ):
            copy.begin_copying(append.after_index, append.after_epoch)
        return copy.follows_log

    def advance(self) -> ControlRequest | None:
        copy, record = self.copy, self.copy.record
        # Waiting out our own lease too keeps a new primary with a fast clock from beginning early.
        if self._prepare and self._grant.has_ended(copy.runtime.clock.now()):
            (asker, prepare), self._prepare = self._prepare, None
            copy.runtime.send(asker, promise(copy, prepare))
        if self._digest_due:
            self._tell_digest(*self._digest_due)
        if self._primary:
            synced = self._synced
            commit = min(self._primary_commit, synced)
            if not self._may_put_off(commit):
                if copy.follows_log:
                    self.learner.commit_through(commit, synced)
                self.learner.fetch(self._primary)
            if record.sealed:
                keep_up(copy)
            self._acknowledge(self._primary, synced)
        if record.primary == copy.runtime.id and record.epoch == copy.progress.epoch:
            return Resign(
                record.id, record.version, "restarted" if copy.is_complete else "incomplete"
            )
        return None

    def _may_put_off(self, commit: int) -> bool:
        copy = self.copy
        return (
            self._is_busy
            and copy.is_complete
            and copy.log.bytes_between(copy.progress.commit, commit) < APPLY_BYTES
        )

    def _catch_up(self) -> None:
        if self._digest_due:
            self._tell_digest(*self._digest_due)
        if self.copy.is_complete:
            self.copy.catch_up(min(self._primary_commit, self._synced))

    def _acknowledge(self, primary: StorageId, synced: int) -> None:
        copy, progress, last = self.copy, self.copy.progress, self._last_ack
        news, self._acked_for = synced != self._acked_for, synced
        if copy.is_behind and last and synced > progress.commit:  # So that writers wait for it.
            share = UNAPPLIED_BYTES_MAX // max(copy.shared.fetching_copies, 1)
            allowed = progress.commit + len(copy.log.following(progress.commit, share))
            synced = min(synced, max(allowed, last.synced))
        news |= last is None or synced != last.synced or progress.state != last.state
        if (news or self._ack_due) and copy.is_durable:
            self._last_ack = Ack(
                copy.record.id,
                progress.epoch,
                synced,
                copy.log.checksum_at(synced),
                self._resend_after,
                self._asked_at,
                progress.id,
                progress.state,
                copy.record.version,
                progress.commit,
                progress.commit_epoch,
            )
            copy.runtime.send(primary, self._last_ack)
            self._ack_due, self._resend_after = False, None

    def tick(self) -> bool:
        """Returns whether there is still something to wait for."""
        self._ticks += 1
        self._catch_up()
        needs_primary = not self._primary or not self.copy.is_complete
        if needs_primary and self._ticks % HELLO_TICKS == 0:
            self.greet()
        return needs_primary

    def stop(self) -> None:
        """It has promised nobody an answer, but its next role would not know of these commits."""
        self._catch_up()
