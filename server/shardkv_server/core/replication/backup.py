"""The role of a replica that follows, for one epoch. It need not be in sync, or have any rows."""

from math import inf

from shardkv_proto.control import Petition, Resign
from shardkv_proto.records import StorageId
from shardkv_server.core.context import ticks
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.replication.messages import Ack, Append, Chunk, Hello, ReplicaMessage
from shardkv_server.core.replication.transfer import Transfer

HELLO_TICKS = ticks(1.0)


class Backup:
    def __init__(self, copy: Copy, grant: Grant) -> None:
        self.copy = copy
        self.transfer = Transfer(copy)
        self._grant = grant
        self._primary: StorageId | None = None  # Once it has been heard from.
        self._matched = 0  # The log is known to be the primary's through this index.
        self._primary_commit = 0
        self._asked_at = -inf
        self._resend_after: int | None = None
        self._last_ack: Ack | None = None
        self._ack_due = False
        self._ticks = 0

    def on_record(self) -> None:
        # Admission needs an ack under the current record.
        self._ack_due |= self.copy.context.id not in self.copy.record.in_sync

    def greet(self) -> None:
        copy = self.copy
        if copy.record.primary != copy.context.id:
            copy.context.send(copy.record.primary, Hello(copy.record.id, copy.progress.epoch))

    def receive(self, sender: StorageId, message: ReplicaMessage) -> None:
        match message:
            case Append():
                self._primary = sender
                self._grant.give(message.epoch, self.copy.context.clock.now())
                self._asked_at = max(self._asked_at, message.asked_at)
                self._primary_commit = max(self._primary_commit, message.commit)
                # New entries are acknowledged once they are synced.
                self._ack_due |= not self._take(message)
            case Chunk():
                self.transfer.receive(message)

    def _take(self, append: Append) -> bool:
        """Returns whether the append added to the log."""
        if not self._has_a_log_for(append):
            return False
        copy = self.copy
        if not copy.log.holds(append.after_index, append.after_epoch):
            self._resend_after = max(self._matched, copy.progress.commit)
            return False
        self._matched = max(self._matched, append.after_index + len(append.entries))
        for skipped, entry in enumerate(append.entries):
            if not copy.log.holds(entry.index, entry.epoch):
                copy.append(append.entries[skipped:])  # Cuts back what an old primary left.
                return True
        return False

    def _has_a_log_for(self, append: Append) -> bool:
        """Begin afresh if the log cannot bring this copy up to date."""
        copy, context = self.copy, self.copy.context
        if copy.progress.state == "damaged":
            # Damage may have erased a promise, which only a recent map makes good.
            hopeless = context.map_is_recent
        else:
            fits = copy.log.holds(append.after_index, append.after_epoch)
            hopeless = append.oldest and not fits and copy.progress.state != "absent"
        if hopeless:
            copy.discard()
            self._matched = 0
        if (
            copy.progress.state == "absent"
            and append.after_index <= append.commit
            and not context.sweeps.overlap(copy.start, copy.end)
            and not context.sweeps.overlap(*copy.notes)
        ):
            copy.begin_copying(append.after_index, append.after_epoch)
        return copy.progress.state in ("copying", "whole")

    def advance(self) -> Petition | None:
        copy, record = self.copy, self.copy.record
        if self._primary:
            synced = min(self._matched, copy.synced_index)
            if copy.progress.state in ("copying", "whole"):
                self.transfer.commit_through(min(self._primary_commit, synced), synced)
            self.transfer.fetch(self._primary)
            self._acknowledge(self._primary, synced)
        if record.primary == copy.context.id and record.epoch == copy.progress.epoch:
            return Resign(record.id, record.version, "restarted" if copy.is_whole else "incomplete")
        return None

    def _acknowledge(self, primary: StorageId, synced: int) -> None:
        copy, progress, last = self.copy, self.copy.progress, self._last_ack
        news = last is None or synced != last.synced or progress.state != last.state
        if (news or self._ack_due) and copy.is_durable:
            self._last_ack = Ack(
                copy.record.id,
                progress.epoch,
                synced,
                self._resend_after,
                self._asked_at,
                progress.id,
                progress.state,
                copy.record.version,
            )
            copy.context.send(primary, self._last_ack)
            self._ack_due, self._resend_after = False, None

    def tick(self) -> bool:
        """Returns whether there is still something to wait for."""
        self._ticks += 1
        needs_primary = not self._primary or not self.copy.is_whole
        if needs_primary and self._ticks % HELLO_TICKS == 0:
            self.greet()
        return self.transfer.tick() or needs_primary

    def stop(self) -> None:
        self.transfer.stop("the partition changed hands")
