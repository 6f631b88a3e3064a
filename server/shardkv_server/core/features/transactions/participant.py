"""What one partition's leader does for transactions, be it their home or not.

Whatever arrives is queued until the node's next round, and then goes into one entry: first all that
frees rows, and then the shares that want them, oldest first. Commit records call for no entry of
their own while nobody waits for a lock, since one is likely to come along.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from shardkv_proto.operations import Detail, Outcome, Status
from shardkv_proto.records import StorageId
from shardkv_server.core.features.transactions import recovery, staging, validation
from shardkv_server.core.features.transactions.entry import SharedEntry
from shardkv_server.core.features.transactions.messages import NO_COST, AskVote, Decision, Vote
from shardkv_server.core.features.transactions.rounds import Rounds
from shardkv_server.core.features.transactions.staging import Staged
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import NOT_READY, Leader, Work
from shardkv_server.core.partition.locks import LOCKED, Lock
from shardkv_server.core.partition.outbox.messages import BatchAck, Resolve
from shardkv_server.core.partition.outbox.queue import Writer
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.replication.lease import TRUSTED_S
from shardkv_server.core.runtime import ticks
from shardkv_server.core.storage.store import Damaged

WAITING_MAX = 1_000  # Shares, in one partition.
WAITING_BYTES_MAX = 8 << 20  # Of their writes.
RESOLVE_TICKS = ticks(0.05)  # That a commit record waits for an entry, or a waiter hurries them.


class Deciding(Protocol):
    """An attempt that is ready for step 3, at its home."""

    def decide(self, entry: SharedEntry) -> None: ...

    def refuse(self, reason: str) -> None: ...


@dataclass(slots=True, eq=False)
class Share:
    sender: StorageId
    ask: AskVote
    until_tick: int
    is_home: bool = False
    # If it is all of its transaction: commits it at once, in place of locks and a vote.
    commit: Callable[[SharedEntry, Staged], None] | None = None
    blocker: Lock | None = None

    @property
    def needs_entry(self) -> bool:
        return bool(self.ask.writes) and (self.commit is not None or not self.is_home)


def retry(partition: int, reason: str) -> Outcome:
    return Outcome(Status.RETRY, value=f"partition {partition} {reason}".encode())


class Participant:
    def __init__(
        self,
        hosted: HostedPartition,
        leader: Leader,
        rounds: Rounds["Participant"],
        traffic: Traffic,
    ) -> None:
        self.hosted, self.leader, self._rounds, self._traffic = hosted, leader, rounds, traffic
        self._runtime, self._locks = leader.copy.runtime, leader.locks
        self._id = hosted.copy.record.id
        self.shares: list[Share] = []  # New, or waiting.
        self._resolves: list[tuple[StorageId, Resolve]] = []
        self._decisions: list[Decision] = []
        self._releases: list[Decision] = []  # Of locks in memory.
        self._deciding: list[Deciding] = []
        self._proofs: list[Callable[[bool], None]] = []
        self._resolve_tick = self._hurried_until_tick = 0
        self._entry: SharedEntry | None = None
        self._locks.hurry = self.hurry
        rounds.busy[self] = None

    # What arrives.

    def take(self, share: Share) -> None:
        self.shares.append(share)
        (self._rounds.logging if share.needs_entry else self._rounds.quiet)[self] = None

    def resolve(self, sender: StorageId, batch: Resolve) -> None:
        now = self._runtime.ticks
        if not self._resolves:
            self._resolve_tick, self._rounds.busy[self] = now + RESOLVE_TICKS, None
        self._resolves.append((sender, batch))
        if now < self._hurried_until_tick or any(item.present for item in batch.items):
            self._rounds.logging[self] = None

    def hurry(self) -> None:
        """Somebody has met a lock."""
        self._hurried_until_tick = self._runtime.ticks + RESOLVE_TICKS
        if self._resolves:
            self._rounds.logging[self] = None

    def hear(self, decision: Decision) -> None:
        self._decisions.append(decision)
        self._rounds.logging[self] = None

    def release(self, abort: Decision) -> None:
        """For an attempt whose home this is."""
        self._releases.append(abort)
        self._rounds.quiet[self] = None

    def decide(self, attempt: Deciding) -> None:
        self._deciding.append(attempt)
        self._rounds.logging[self] = None

    def prove(self, done: Callable[[bool], None]) -> None:
        """That it still leads, by any entry's commit."""
        self._proofs.append(done)
        self._rounds.logging[self] = None

    # The role.

    def advance(self, is_round: bool) -> None:
        if not self.leader.primary.has_taken_over:
            return
        try:
            if self._releases:
                releases, self._releases = self._releases, []
                self._follow(releases, may_log=False)
            if is_round:
                self._free_rows()
                self._decide()
            if self._entry and self._entry.resumed:  # Or a hot row would never be theirs.
                self._propose()
            self._take_shares(is_round)
            self._propose()
        except Damaged:  # The copy has left service, and `stop` follows.
            self._abandon_entry()

    def tick(self) -> bool:
        """Returns whether there is still something to wait for."""
        now = self._runtime.ticks
        if not self.leader.primary.has_taken_over:
            return False
        self._locks.dismiss_waiters(now)
        if self.shares or self._locks.has_waiters:
            self.hurry()
        if self._resolves and now >= self._resolve_tick:
            self._rounds.logging[self] = None
        if any(share.until_tick <= now for share in self.shares):
            self._rounds.quiet[self] = None
        if now % recovery.ASK_TICKS == 0:
            for decision in recovery.ask_homes(self.leader):
                self.hear(decision)
        return bool(self.shares or self._resolves or self._locks.held)

    def stop(self) -> None:
        self._abandon_entry()
        for share in self.shares:
            self._vote(share, retry(self._id, NOT_READY))
        while self._deciding:
            self._deciding.pop().refuse(NOT_READY)

    @property
    def entry(self) -> SharedEntry:
        if self._entry and self._entry.proposal.room.is_used_up:
            self._propose()
        if self._entry is None:
            self._entry = SharedEntry(self.leader)
        return self._entry

    def _propose(self) -> None:
        entry, self._entry = self._entry, None
        if entry is None:
            return
        if entry.is_logged and not self.leader.log.is_behind:  # Or else it may be stalled.
            self._rounds.on_proposed(entry, len(entry.awaiting))
            entry.awaiting.append(partial(self._rounds.on_settled, entry))
        entry.propose()

    def _abandon_entry(self) -> None:
        entry, self._entry = self._entry, None
        if entry:
            entry.abandon()

    # Steps 3 and 4.

    def _free_rows(self) -> None:
        if not (self._resolves or self._decisions or self._proofs):
            return
        may_log = not self.leader.refusal(Work.RESOLUTION)
        resolves, decisions, proofs = self._resolves, self._decisions, self._proofs
        self._resolves, self._decisions, self._proofs = [], [], []
        if decisions:
            self._follow(decisions, may_log)
        for sender, batch in resolves:
            if not may_log:
                self._acknowledge(sender, batch, False)
                continue
            for item in batch.items:
                self._end_lock(item.key, item.attempt, item.commit, may_log)
            # It is logged even if it finds no lock, which only the true primary can be sure of.
            entry = self.entry
            entry.awaiting.append(partial(self._on_resolved, sender, batch, entry))
        if may_log and proofs:
            self.entry.awaiting += proofs

    def _follow(self, decisions: list[Decision], may_log: bool) -> None:
        ended = {decision.attempt for decision in decisions}
        self.shares = [share for share in self.shares if share.ask.attempt not in ended]
        for decision in decisions:
            for position in decision.positions:
                self._end_lock(position, decision.attempt, decision.version, may_log)

    def _end_lock(self, position: bytes, attempt: int, version: int, may_log: bool) -> None:
        entry = self.entry  # First, since proposing a full one lets waiting writes in.
        lock = self._locks.held.get(position)
        if lock and lock.attempt == attempt and (may_log or not lock.is_logged):
            if self.is_committed_by(lock, version):
                entry.resolve(lock, version)
            else:
                entry.release(lock)

    def is_committed_by(self, lock: Lock, version: int) -> bool:
        """A repeat of its request that comes after the commit locks the row under a later stamp."""
        return lock.stamp <= version

    def _on_resolved(
        self, sender: StorageId, batch: Resolve, entry: SharedEntry, committed: bool
    ) -> None:
        acknowledge = partial(self._acknowledge, sender, batch)
        if committed and (awaited := [item.key for item in batch.items if item.present]):
            writer = Writer(acknowledge, partial(acknowledge, False))
            self.leader.await_delivery(awaited, entry.proposal.version, writer)
        else:
            acknowledge(committed)

    def _acknowledge(self, sender: StorageId, batch: Resolve, is_in: bool) -> None:
        count = len(batch.items) if is_in else 0
        self._runtime.send(sender, BatchAck(batch.source, batch.partition, batch.id, count))

    def _decide(self) -> None:
        refusal = self.refusal_to_decide() if self._deciding else ""
        while self._deciding:
            if refusal:
                self._deciding.pop().refuse(refusal)
            else:
                self._deciding.pop().decide(self.entry)

    def refusal_to_decide(self) -> str:
        return self.leader.refusal(Work.DECISION)

    # Steps 1 and 2.

    def _take_shares(self, is_round: bool) -> None:
        if not self.shares:
            return
        self.shares.sort(key=lambda share: share.ask.age)
        held, now = self._locks.held, self._runtime.ticks
        wanted: set[bytes] = set()  # By older shares that wait, and so would otherwise starve.
        waiting: list[Share] = []
        waiting_bytes, entry, refusal = 0, None, ""
        for share in self.shares:
            writes, blocker = share.ask.writes, share.blocker
            if not (blocker and held.get(blocker.position) is blocker):
                if share.needs_entry and not is_round:
                    self._rounds.logging[self] = None
                    waiting.append(share)
                    wanted.update([write.position for write in writes])
                    continue
                if entry is not (entry := self.entry):
                    refusal = self._refusal_to_lock()
                if self._prepare(entry, share, wanted, refusal):
                    continue
            waiting_bytes += sum([len(write.body) for write in writes])
            if now >= share.until_tick:
                self._vote(share, None)
            elif len(waiting) >= WAITING_MAX or waiting_bytes > WAITING_BYTES_MAX:
                self._vote(share, retry(self._id, LOCKED))
            else:
                waiting.append(share)
                wanted.update([write.position for write in writes])
        self.shares = waiting

    def _refusal_to_lock(self) -> str:
        if not self.leader.stamps.clock.time_ms():
            return "is on a node that does not know the time yet"
        return self.leader.refusal() or ("is overloaded" if self._locks.is_full else "")

    def _prepare(self, entry: SharedEntry, share: Share, wanted: set[bytes], refusal: str) -> bool:
        """Returns whether it is done with, or else is to wait."""
        ask, leader, held = share.ask, self.leader, self._locks.held
        locks = [held[write.position] for write in ask.writes if write.position in held]
        if locks and any(lock.attempt == ask.attempt for lock in locks):
            return True  # A repeat. The first has had its vote, or will.
        if outcome := self._objection(entry, ask, refusal):
            self._vote(share, outcome)
            return True
        on_reads = validation.locks_on(leader, ask.reads, ask.attempt) if held and ask.reads else []
        if locks or on_reads:
            self.hurry()
        if on_reads and not self.may_wait_for(ask, on_reads):
            self._vote(share, self._conflict("is being changed by another transaction"))
            return True
        is_wanted = bool(wanted) and any(write.position in wanted for write in ask.writes)
        if locks or on_reads or is_wanted:
            share.blocker = next(iter(locks or on_reads), None)
            if ask.holds_nothing or (not is_wanted and self.may_wait_for(ask, locks)):
                return False
            self._vote(share, None)
        elif ask.writes:
            self._lock(entry, share)
        else:
            self._validate(entry, share)
        return True

    def may_wait_for(self, ask: AskVote, locks: list[Lock]) -> bool:
        """Wait-die: only the older waits, so no two ever wait for each other. A lock of the same
        age is left over from an earlier attempt.
        """
        return all(ask.age <= lock.age for lock in locks)

    def _objection(self, entry: SharedEntry, ask: AskVote, refusal: str) -> Outcome | None:
        leader = self.leader
        if ask.renamed < leader.table.renamed.revision:
            return self._conflict("was renamed") if ask.reads else retry(self._id, "was renamed")
        if not ask.writes:
            refusal = self.refusal_to_validate()
        elif not (home := self._runtime.map.layout(ask.home_layout)) or home.table.dropping:
            # Later, not knowing its home would mean that it had aborted.
            refusal = "has not heard of the partition that decides the transaction"
        elif leader.outbox.size and staging.owes_too_much(leader, ask.writes):
            refusal = leader.outbox.describe_lag()
        if refusal:
            return retry(self._id, refusal)
        if ask.reads and validation.has_changed(entry, ask.reads):
            return self._conflict("has changed")
        return None

    def refusal_to_validate(self) -> str:
        """A sealed partition's rows may have gone on changing elsewhere."""
        return "" if self.leader.is_serving else NOT_READY

    def _conflict(self, what: str) -> Outcome:
        reason = f"what the transaction read in table {self.leader.table.name!r} {what}"
        return Outcome(Status.CONFLICT, value=reason.encode())

    def _lock(self, entry: SharedEntry, share: Share) -> None:
        ask, expired = share.ask, len(entry.evaluation.expired)
        staged = staging.stage(entry, ask.writes)
        if len(entry.evaluation.expired) > expired and validation.has_changed(entry, ask.reads):
            staged = self._conflict("has expired")
        if isinstance(staged, Outcome):
            self._vote_once_logged(entry, share, staged)
            return
        self._count(ask)
        if share.commit and not (staged.unique and staged.needs_claims):
            share.commit(entry, staged)
            return
        stamp, changes = self.stamp_for_locks(entry), staged.changes
        holder = ask.attempt, ask.age, stamp, ask.home_layout, ask.home_position
        positions = {write.position: None for write in ask.writes}
        each_bytes = staged.memory_bytes // len(positions)
        for position in positions:
            change = changes.get(position)
            row = change[1] if change else None
            entry.lock(Lock(position, *holder, bool(change), row, not share.is_home, each_bytes))
        detail = Detail(rows=staged.shown) if ask.returns_rows else None
        self._vote_once_logged(entry, share, Outcome(Status.OK, stamp, b"", 0, detail), staged)

    def stamp_for_locks(self, entry: SharedEntry) -> int:
        return entry.fresh_stamp()

    def _vote_once_logged(
        self, entry: SharedEntry, share: Share, outcome: Outcome, staged: Staged | None = None
    ) -> None:
        """The vote rests on the end of the log. A home's decision will follow that in the log."""

        def vote(committed: bool) -> None:
            if not committed:
                self._vote(share, retry(self._id, "changed its primary meanwhile"))
            elif outcome.status:
                self._vote(share, outcome)
            else:  # The entry's stamp may be on outbox items for these very rows.
                stamp = Outcome(Status.OK, entry.proposal.version, b"", 0, outcome.detail)
                self._vote(share, stamp, staged)

        if share.is_home:
            self._vote(share, outcome, staged)
        else:
            entry.awaiting.append(vote)

    def _validate(self, entry: SharedEntry, share: Share) -> None:
        """An entry that commits does for both a lease and a ceiling."""
        ask = share.ask
        if self.close(entry, ask.version) and self.has_lease(ask):
            self._vote(share, Outcome(Status.OK))
        elif refusal := self.leader.refusal(Work.DECISION):
            self._vote(share, retry(self._id, refusal))
        else:
            self._vote_once_logged(entry, share, Outcome(Status.OK))

    def close(self, entry: SharedEntry, version: int) -> bool:
        """Returns whether every later primary will start above the version too."""
        entry.move_past(version)
        progress = self.leader.copy.progress
        return max(progress.ceiling, progress.version) >= version

    def has_lease(self, ask: AskVote) -> bool:
        """By the sender's clock too, as for a read."""
        lead_s = (ask.sent_ms - self.leader.stamps.clock.request_ms()) / 1000
        moment = self._runtime.clock.now() + min(max(lead_s, 0), TRUSTED_S)
        return self.leader.primary.was_primary_at(moment)

    def _vote(self, share: Share, outcome: Outcome | None, staged: Staged | None = None) -> None:
        ask, leader = share.ask, self.leader
        keeps_writers = bool(leader.triggers) and leader.keeps_writers
        cost, unique = (staged.cost, staged.unique) if staged else (NO_COST, ())
        vote = Vote(0, ask.attempt, ask.number, outcome, cost, keeps_writers, unique)
        self._runtime.send(share.sender, vote)

    def _count(self, ask: AskVote) -> None:
        now, layout, writes = self._runtime.clock.now(), self.leader.state.layout, ask.writes
        self.hosted.load.writes.add(len(writes), now)
        if self._traffic.count(now, layout, len(writes)):
            slots = range(len(writes))
            self._traffic.draw(now, layout, slots, lambda slot: (writes[slot].position, "write"))
