"""The home's side: taking a transaction through its steps, in as many attempts as that takes.

It is all in memory. An attempt that is lost with it can never commit, as its locks will learn.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from shardkv_proto.encoding.rows import with_version
from shardkv_proto.errors import Unavailable
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Detail, Outcome, Status
from shardkv_proto.records import Table
from shardkv_proto.transactions import Commit, Noted
from shardkv_server.core.features.transactions.entry import SharedEntry
from shardkv_server.core.features.transactions.messages import (
    NO_COST,
    AskVote,
    Decision,
    UniqueChange,
    Vote,
)
from shardkv_server.core.features.transactions.participant import Participant, Share, retry
from shardkv_server.core.features.transactions.shares import (
    Part,
    lie_within,
    reads_by_partition,
    writes_by_partition,
)
from shardkv_server.core.features.transactions.staging import Staged, excess
from shardkv_server.core.partition.idempotency import for_repeat
from shardkv_server.core.partition.leader import NOT_READY, Leader
from shardkv_server.core.partition.outbox.queue import Writer
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.runtime import Runtime, ticks

RUNNING_MAX = 10_000
RUNNING_BYTES_MAX = 24 << 20  # As they were sent.
WAIT_TICKS_MAX = ticks(1.0)  # Of one attempt, for a lock.
SILENCE_TICKS_MAX = ticks(3.0)  # Of a step.
LATE_TICKS = ticks(0.1)  # Past the caller's limit, so that it hears before its timeout.
PAUSE_TICKS_MAX = ticks(0.2)  # Before an attempt, if the last met another's claim.

_NO_LOCK = 1  # As a commit version: it lies below every lock's stamp.
_WAITED = Outcome(
    Status.CONFLICT, value=b"the transaction waited too long for rows that others had locked"
)
_SETTLED = Outcome(Status.CONFLICT, value=b"the transaction had not committed, and now never will")
_IN_DOUBT = Outcome(Status.IN_DOUBT, value=b"the primary changed while the commit was under way")
_NOT_INDEXED = Outcome(
    Status.IN_DOUBT, value=b"the commit is waiting for a global index to store its entries"
)

# The outcomes that a leader has for a request id, by ordinal, or why it cannot answer for the id.
Recall = Callable[[Leader, bytes], dict[int, Outcome] | Outcome]
# Claims a commit's new unique values, under a stamp. It ends as a vote does, and names the reads
# that the claims now keep true.
ClaimValues = Callable[
    [Commit, Sequence[UniqueChange], int, Callable[[Outcome | None, set[Noted]], None]], None
]


@dataclass(slots=True, eq=False)
class Transaction:
    commit: Commit
    home: Participant | None  # None if it is read-only.
    age: int
    until_tick: int  # It waits for no lock after this.
    sent_ms: int
    size_bytes: int
    target: int  # As in `Outcome`.
    listeners: list[Callable[[Outcome], None]]
    known: Outcome | None = None  # It is a repeat, whose outcome this is.
    refusal: Outcome | None = None  # To be logged, unless it turns out to be a repeat.
    claims_met: int = 0


class Coordinator:
    def __init__(
        self, runtime: Runtime, stamps: Stamps, recall: Recall, claim_values: ClaimValues
    ) -> None:
        self.runtime, self.stamps, self.recall = runtime, stamps, recall
        self.claim_values = claim_values
        self.running: dict[tuple[bytes, int], Transaction] = {}  # By request id and ordinal.
        self.attempts: dict[int, Attempt] = {}  # Until each has ended, or its decision committed.
        self.counts: Counter[int] = Counter()  # Of fresh outcomes, by status.
        self._count = self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._count >= RUNNING_MAX or self._size_bytes >= RUNNING_BYTES_MAX

    def begin(self, transaction: Transaction) -> None:
        commit = transaction.commit
        self._count += 1
        self._size_bytes += transaction.size_bytes
        if transaction.home:
            self.running[commit.request_id, commit.ordinal] = transaction
        Attempt(self, transaction).begin()

    def finish(self, transaction: Transaction, outcome: Outcome) -> None:
        commit = transaction.commit
        self._count -= 1
        self._size_bytes -= transaction.size_bytes
        if transaction.home:
            del self.running[commit.request_id, commit.ordinal]
        for listener in transaction.listeners:
            listener(outcome)

    def on_vote(self, vote: Vote) -> None:
        if attempt := self.attempts.get(vote.attempt):
            attempt.on_vote(vote)

    def tick(self) -> None:
        for attempt in list(self.attempts.values()):
            attempt.tick()


class Attempt:
    def __init__(self, coordinator: Coordinator, transaction: Transaction) -> None:
        self._coordinator, self._runtime = coordinator, coordinator.runtime
        self.transaction = transaction
        self._commit, self._home = transaction.commit, transaction.home
        self.id = self._runtime.random.getrandbits(63) or 1
        self.version = 0  # The highest stamp of its locks, and then the commit version.
        self.outcome: Outcome | None = None  # Once it cannot commit.
        self.locked: list[tuple[Part, Vote]] = []
        self._unasked: dict[int, Part] = {}  # For locks, by partition.
        self._unchecked: list[Noted] = []  # The reads that no lock keeps true.
        self._awaited: dict[int, Part] = {}  # By the number of the question.
        self._questions = self._until_tick = 0
        self._cost = NO_COST
        self._put_off: Outcome | None = None  # By a partition that can take no locks for now.
        self._shown: dict[int, bytes] = {}
        self._unique: list[UniqueChange] = []
        self.begin_tick = 0  # If it is pausing.
        # The step that follows once all the votes are in. A bound method would make a cycle.
        self._next = Attempt._lock_the_rest
        coordinator.attempts[self.id] = self

    # Step 1.

    def begin(self, contested: int = 0) -> None:
        """One partition goes first, where it may wait for anyone: the last that it gave way in."""
        commit, home = self._commit, self._home
        if home and (self.transaction.known or self.transaction.refusal or not commit.writes):
            self.outcome = self.transaction.refusal or _SETTLED
            self._await_decision()
            return
        try:
            parts, self._unchecked = writes_by_partition(self._runtime.map, commit)
        except Unavailable as error:
            self._end(Outcome(Status.RETRY, value=str(error).encode()))
            return
        self._unasked, record = parts, home.leader.copy.record if home else None
        first = parts.pop(contested, None) or (record and parts.pop(record.id, None))
        if not (first and record):
            self._lock_the_rest()
        elif not parts and first.partition.id == record.id and lie_within(record, self._unchecked):
            self._ask(first, holds_nothing=True, is_all=True)
        else:
            self._ask(first, holds_nothing=True)

    def _ask(self, part: Part, *, holds_nothing: bool = False, is_all: bool = False) -> None:
        transaction, commit, home = self.transaction, self._commit, self._home
        runtime, clock = self._runtime, self._coordinator.stamps.clock
        partition, now = part.partition, runtime.ticks
        self._questions += 1
        self._awaited[self._questions] = part
        late_tick = max(transaction.until_tick, now) + LATE_TICKS
        self._until_tick = min(now + SILENCE_TICKS_MAX, late_tick)
        wait_ticks = min(transaction.until_tick - now, WAIT_TICKS_MAX)
        ask = AskVote(
            partition.id,
            self.id,
            self._questions,
            transaction.age,
            commit.home_layout,
            commit.home_position,
            part.renamed(commit),
            part.writes,
            part.reads + self._unchecked if is_all else part.reads,
            0 if part.writes else self.version,
            wait_ticks,
            holds_nothing,
            commit.returns_rows,
            0 if part.writes else max(transaction.sent_ms, clock.request_ms()),
        )
        if home and part.writes and partition.id == home.leader.copy.record.id:
            at_once = self._commit_at_once if is_all else None
            home.take(Share(runtime.id, ask, now + wait_ticks, True, at_once))
        else:
            runtime.send(partition.primary, ask)

    def on_vote(self, vote: Vote) -> None:
        part, outcome = self._awaited.get(vote.number), vote.outcome
        if part is None:
            return
        del self._awaited[vote.number]
        if outcome is None:
            self._give_way(part)
        elif outcome.status == Status.CONFLICT:
            self._refuse(outcome)
        elif outcome.status == Status.RETRY and self._next is not Attempt._on_locked:
            self._end(outcome)
        else:
            if part.writes:
                self._take_locks(part, vote, outcome)
            if not self._awaited:
                self._next(self)

    def _take_locks(self, part: Part, vote: Vote, outcome: Outcome) -> None:
        if outcome.status:
            self._unchecked += part.reads
            if outcome.status == Status.RETRY:  # The other votes may show that no retry would do.
                self._put_off = outcome
            else:
                self.outcome = min(outcome, self.outcome or outcome, key=_failed_write)
            return
        self.locked.append((part, vote))
        self.version = max(self.version, outcome.version)
        self._cost += vote.cost
        self._unique += vote.unique
        if outcome.detail and outcome.detail.rows:
            self._shown |= outcome.detail.rows

    def _lock_the_rest(self) -> None:
        """After a failure, only those that could have an earlier one."""
        self._next = Attempt._on_locked
        failed = _failed_write(self.outcome) if self.outcome else INT_MAX
        for part in self._unasked.values():
            if part.writes[0].ordinal < failed:
                self._ask(part)
            else:
                self._unchecked += part.reads
        if not self._awaited:
            self._on_locked()

    def _give_way(self, contested: Part | None) -> None:
        """With no part it has met a claim, for which there is no queue to wait in."""
        if self._runtime.ticks >= self.transaction.until_tick:
            self._refuse(_WAITED)
            return
        self._abort()
        del self._coordinator.attempts[self.id]
        transaction, runtime = self.transaction, self._runtime
        following = Attempt(self._coordinator, transaction)
        if contested:
            following.begin(contested.partition.id)
            return
        pause_ticks = runtime.random.randint(0, min(transaction.claims_met, PAUSE_TICKS_MAX))
        transaction.claims_met += 1
        if pause_ticks:
            following.begin_tick = runtime.ticks + pause_ticks
        else:
            following.begin()

    def _on_locked(self) -> None:
        if past_limit := excess(self._cost):
            self.outcome = past_limit
            self._validate()
        elif self._put_off:
            self._end(self._put_off)
        elif self._unique and not self.outcome:
            stamp = self.version = max(self.version, self._coordinator.stamps.now())
            self._coordinator.claim_values(self._commit, self._unique, stamp, self._on_claimed)
        else:
            self._validate()

    def _on_claimed(self, outcome: Outcome | None, kept_true: set[Noted]) -> None:
        if outcome is None:
            self._give_way(None)
        elif outcome.status == Status.RETRY:
            self._end(outcome)
        else:
            self.outcome = outcome if outcome.status else None
            self._unchecked = [read for read in self._unchecked if read not in kept_true]
            self._validate()

    def commit_version(self) -> int:
        """The node's stamps have been past all that the client noted since it was admitted."""
        if not self._home:
            return max(read.stamp for read in self._commit.reads)
        return max(self.version, self._coordinator.stamps.now()) + 1

    # Step 2. A failed condition is validated too, since the caller will act on it.

    def _validate(self) -> None:
        self.version, self._next = self.commit_version(), Attempt._await_decision
        if not self._unchecked:
            self._await_decision()
            return
        try:
            parts = reads_by_partition(self._runtime.map, self._unchecked)
        except Unavailable as error:
            self._end(Outcome(Status.RETRY, value=str(error).encode()))
            return
        for part in parts.values():
            self._ask(part)

    # Step 3.

    def _refuse(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._abort()
        self._await_decision()

    def _await_decision(self) -> None:
        if not self._home:
            outcome = self.outcome or Outcome(Status.OK, self.version)
            self._coordinator.counts[outcome.status] += 1
            self._end(outcome)
        elif self._home.leader.primary.has_taken_over:
            self._home.decide(self)
        else:
            self.refuse(NOT_READY)

    def refuse(self, reason: str) -> None:
        assert self._home
        self._end(retry(self._home.leader.copy.record.id, reason))

    def _commit_at_once(self, entry: SharedEntry, staged: Staged) -> None:
        """All of it lies in the home's partition, so it needs no lock."""
        self._awaited.clear()
        self._shown, self.version = staged.shown, entry.fresh_stamp()
        self.decide(entry, staged)

    def decide(self, entry: SharedEntry, staged: Staged | None = None) -> None:
        known = self.known_outcome(entry)
        if known and known.status in (Status.RETRY, Status.EXPIRED):
            self._end(known)
            return
        outbox, will_owe = entry.leader.outbox, self.locked and not (known or self.outcome)
        if will_owe and outbox.is_full_at(self._commit.home_position):
            self.refuse(outbox.describe_lag())
            return
        outcome = known or self._labelled(self.outcome or self._success(), entry.leader.table)
        # It is answered once the entry has committed, as a repeat is, whose first may be pending.
        entry.awaiting.append(partial(self._on_decided, entry, outcome, bool(known)))
        if not known:
            self.log_outcome(entry, outcome)
        if known or outcome.status:
            self._abort()
        elif staged:
            for position, (_, row) in staged.changes.items():
                entry.put(position, row, self.version)
        else:
            self._log_commit(entry)
        if known and not known.status:
            self._ask_after_indexes(entry)

    def known_outcome(self, entry: SharedEntry) -> Outcome | None:
        """That of an earlier sending, or why the home can no longer tell if there was one."""
        id, ordinal = self._commit.request_id, self._commit.ordinal
        if (recalled := entry.recalled.get(id)) is None:
            recalled = entry.recalled[id] = self._coordinator.recall(entry.leader, id)
        known = self.transaction.known
        if isinstance(recalled, dict):
            known = known or recalled.get(ordinal)
        elif not known:
            return recalled
        return known and for_repeat(known, entry.leader.table, self.transaction.target, id)

    def _labelled(self, outcome: Outcome, home: Table) -> Outcome:
        """With whose it is. Anyone who may use the home can ask for it, so one that may quote
        another table names them all, and a token's limit is held against those.
        """
        commit, detail = self._commit, outcome.detail
        if detail or outcome.value:
            ids = {id for id, _ in commit.writes} | {read.layout for read in commit.reads}
            layouts = map(self._runtime.map.layout, ids)
            tables = {each.table.index_of or each.table.id if each else 0 for each in layouts}
            if tables - {home.id}:
                detail = replace(detail or Detail(), tables=tuple(sorted(tables)))
        return replace(outcome, target=self.transaction.target, detail=detail, table=home.id)

    def log_outcome(self, entry: SharedEntry, outcome: Outcome) -> None:
        commit, key = self._commit, entry.leader.copy.prefix + self._commit.home_position
        entry.proposal.put_outcome(commit.request_id, commit.ordinal, key, outcome)

    def _success(self) -> Outcome:
        if not self._commit.returns_rows:
            return Outcome(Status.OK, self.version)
        rows = {ordinal: with_version(row, self.version) for ordinal, row in self._shown.items()}
        return Outcome(Status.OK, self.version, detail=Detail(rows=rows))

    def _log_commit(self, entry: SharedEntry) -> None:
        version, home, held = self.version, self._commit.home_position, entry.locks.held
        entry.move_past(version)
        for part, vote in self.locked:
            positions, layout = _positions(part), part.partition.layout
            if part.partition.id == entry.leader.copy.record.id:
                for position in positions:
                    entry.resolve(held[position], version)
            else:
                entry.proposal.owe_commit(
                    home, layout, positions, self.id, version, vote.keeps_writers
                )

    def _ask_after_indexes(self, entry: SharedEntry) -> None:
        """A repeat cannot tell where its rows' index entries are owed from by now. So it sends
        commit records that resolve nothing, and are acknowledged once those are in.
        """
        home, cluster_map = self._commit.home_position, self._runtime.map
        owed = {
            (i.layout, i.key)
            for i in entry.leader.outbox.of_rows([home])
            if i.present and i.attempt
        }
        for id, position in dict.fromkeys((id, w.position) for id, w in self._commit.writes):
            layout = cluster_map.layout(id)
            if layout and _has_synchronous_index(layout.table) and (id, position) not in owed:
                entry.proposal.owe_commit(home, id, [position], self.id, _NO_LOCK, True)

    def _on_decided(
        self, entry: SharedEntry, outcome: Outcome, is_repeat: bool, committed: bool
    ) -> None:
        coordinator, leader = self._coordinator, entry.leader
        del coordinator.attempts[self.id]
        finish = partial(coordinator.finish, self.transaction)
        if not committed:  # Its locks stay, until the next primary can say.
            finish(_IN_DOUBT)
            return
        coordinator.counts[outcome.status] += not is_repeat
        if outcome.status or not (is_repeat or self.keeps_writers(leader)):
            finish(outcome)
            return
        version, commit = entry.proposal.version, self._commit
        own = [write.position for layout, write in commit.writes if layout == commit.home_layout]
        awaited = leader.awaited_items(own, version) + [
            item
            for item in leader.outbox.of_rows([commit.home_position])
            if item.attempt and item.present and item.version <= version
        ]
        writer = Writer(
            lambda is_in: finish(outcome if is_in else _IN_DOUBT), partial(finish, _NOT_INDEXED)
        )
        leader.outbox.wait(awaited, writer)

    def keeps_writers(self, home: Leader) -> bool:
        return home.keeps_writers or any(vote.keeps_writers for _, vote in self.locked)

    # Ending without a commit.

    def tick(self) -> None:
        if 0 < self.begin_tick <= self._runtime.ticks:
            self.begin_tick = 0
            self.begin()
        if not self._awaited:
            return
        runtime, home = self._runtime, self._home
        if home and not home.leader.is_serving:
            self.refuse(NOT_READY)
            return
        for asked, _, _ in self._awaited.values():
            now = runtime.map.partitions.get(asked.id)
            if now is None or now.epoch != asked.epoch:
                self._end(retry(asked.id, "changed its primary meanwhile"))
                return
            is_down = not runtime.map.nodes[now.primary].is_serving
            if is_down or runtime.ticks > self._until_tick:
                self._end(retry(asked.id, f"had no answer from {runtime.name_of(asked.primary)}"))
                return

    def _end(self, outcome: Outcome) -> None:
        """With nothing logged."""
        self._abort()
        del self._coordinator.attempts[self.id]
        self._coordinator.finish(self.transaction, outcome)

    def _abort(self) -> None:
        """A message that is lost only leaves the locks to ask."""
        home = self._home
        for part in [*(part for part, _ in self.locked), *self._awaited.values()]:
            partition = part.partition
            decision = Decision(partition.id, self.id, _positions(part))
            if home and partition.id == home.leader.copy.record.id:
                home.release(decision)
            else:
                self._runtime.send(partition.primary, decision)
        self.locked, self._awaited = [], {}


def _positions(part: Part) -> list[bytes]:
    return list({write.position: None for write in part.writes})


def _failed_write(failure: Outcome) -> int:
    detail = failure.detail
    return INT_MAX if detail is None or detail.index is None else detail.index


def _has_synchronous_index(table: Table) -> bool:
    return any(index.scope == "global" and not index.asynchronous for index in table.live_indexes)
