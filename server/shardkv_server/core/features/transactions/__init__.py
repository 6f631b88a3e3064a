"""Strictly serializable transactions over any partitions. See `docs/transactions.md`.

**The model** is optimistic, as in FaRM. A client reads as usual, notes the stamp that comes with
each read, and sends those with all of its writes to the primary of one row, the *home*. That node
coordinates, so a client that dies holds nothing.

1. **Lock.** Each written partition tests the conditions, works out the new rows, and logs them as
   *locks* under a fresh stamp. The home keeps its own in memory. The *commit version* is then
   chosen, above every lock's stamp and every noted one.
2. **Validate.** Each partition that was read shows that nothing there has since changed, is
   pending, or is locked by another, and closes through the commit version. A read of a row that is
   also written needs only step 1.
3. **Decide.** The home logs its own rows, the outcome under the request id, and a *commit record*
   in its outbox for each other row. That entry is the commit, and the caller is answered.
4. **Resolve.** The outbox delivers the records, and the locks become rows.

A transaction within one partition is one entry, and a read-only one is step 2 alone. One that gives
rows new unique values claims those after step 1, and so always takes locks.

**An example.** Ada, in partition 1, pays Bob, in partition 2, at a rate that was read in 3.

    1   locks Ada in memory, at stamp 50, and asks 2                    AskVote
    2   logs a lock with Bob's new row, at stamp 70                     Vote, once that commits
    1   chooses version 71, and asks 3                                  AskVote
    3   finds the rate as it was, and will write only above 71          Vote
    1   logs Ada at 71, the outcome, and a commit record for Bob        the caller is answered
    2   logs Bob at 71, and deletes the lock                            Resolve, BatchAck

Until the last line, whoever reads or writes Bob waits. If 1 dies before its entry commits, the lock
lasts, and 2 asks the next primary of 1 (`AskDecision`). That knows no such attempt, so it is dead.

**Waiting.** An older transaction waits for a younger one's lock. A younger one gives way: it lets
go of all its locks and begins a new *attempt* in the contested partition, where it holds nothing
and so may wait for anyone. It keeps its age, so it gets its turn, and the caller notices nothing.
Only if it had read the locked row is that a conflict.

**The modules.** `coordinator` is the home's side, and `shares` divides a transaction for it.
`participant` is each leader's side, which puts all its steps into one `entry` in each of the node's
`rounds`, with the help of `staging` and `validation`. `recovery` asks about locks that last. The
locks themselves are in `partition.locks`, since everything that reads or writes must heed them.

**Invariants.**

- An attempt commits only through an entry of the leader that began it, and a request id has one
  outcome, which is checked and logged in one step.
- A lock resolves only at or above its stamp. So a read as of an earlier version may pass it by.
- While a commit record is undelivered, its home stays: a rekey and a drop wait for it.
- A read waits for the locks that it finds on arrival, and for no later one.

**Left out.** There are no read locks, so a transaction that reads hot rows may conflict again and
again. A lock whose home has no primary stays until it has one. Counter tables take no part, and an
unsafe recovery of a lost partition can leave a transaction half done.
"""

from collections.abc import Mapping
from functools import partial

from shardkv_proto.operations import Status
from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import LongLock
from shardkv_server.core.features.transactions import recovery
from shardkv_server.core.features.transactions.coordinator import ClaimValues, Coordinator, Recall
from shardkv_server.core.features.transactions.messages import AskDecision, AskVote, Decision, Vote
from shardkv_server.core.features.transactions.participant import Participant, Share, retry
from shardkv_server.core.features.transactions.rounds import Rounds
from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import NOT_READY, Leader
from shardkv_server.core.partition.outbox.messages import BatchAck, Resolve
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.runtime import TICK_S, PeerMessage, Runtime, ticks

LONG_TICKS = ticks(1.0)
LONG_LOCKS_MAX = 20


class Transactions(Feature):
    messages = AskVote, Vote, Resolve, AskDecision, Decision

    def __init__(
        self,
        runtime: Runtime,
        stamps: Stamps,
        traffic: Traffic,
        recall: Recall,
        claim_values: ClaimValues,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self.coordinator = Coordinator(runtime, stamps, recall, claim_values)
        self.rounds = Rounds[Participant](runtime)
        self._runtime, self._traffic, self._partitions = runtime, traffic, partitions

    def participant(self, partition: int) -> Participant | None:
        """A leader has none until a transaction comes its way."""
        hosted = self._partitions.get(partition)
        leader = hosted.leader if hosted else None
        if hosted is None or leader is None:
            return None
        if not isinstance(leader.participant, Participant):
            leader.participant = Participant(hosted, leader, self.rounds, self._traffic)
        return leader.participant

    def on_leading(self, leader: Leader) -> None:
        if leader.locks.held:
            self.participant(leader.copy.record.id)

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        if type(message) is Vote:
            self.coordinator.on_vote(message)
            return
        participant, runtime = self.participant(message.partition), self._runtime
        match message:
            case AskVote() if participant:
                participant.take(Share(sender, message, runtime.ticks + message.wait_ticks))
            case AskVote(partition, attempt, number):
                runtime.send(sender, Vote(0, attempt, number, retry(partition, NOT_READY)))
            case Resolve() if participant:
                participant.resolve(sender, message)
            case Resolve(partition, source, id):
                runtime.send(sender, BatchAck(source, partition, id, 0))
            case Decision() if participant:
                participant.hear(message)
            case AskDecision() if participant and not self.is_running(message.attempt):
                self._tell_decision(participant, sender, message)

    def is_running(self, attempt: int) -> bool:
        """In memory, or with its decision still pending."""
        return attempt in self.coordinator.attempts

    def _tell_decision(self, home: Participant, asker: StorageId, question: AskDecision) -> None:
        version = recovery.committed_version(home.leader, question)
        decision = Decision(question.source, question.attempt, question.positions, version)
        if version:
            self._runtime.send(asker, decision)
        else:
            self.tell_aborted(home, asker, decision)

    def tell_aborted(self, home: Participant, asker: StorageId, decision: Decision) -> None:
        """The attempt may be a later primary's. An entry that commits proves that there is none."""
        home.prove(partial(self._tell_if_proven, asker, decision))

    def _tell_if_proven(self, asker: StorageId, decision: Decision, committed: bool) -> None:
        if committed:
            self._runtime.send(asker, decision)

    def tick(self) -> None:
        self.coordinator.tick()
        busy = self.rounds.busy
        for participant in list(busy):
            if not participant.tick():
                del busy[participant]

    def unlocked(self) -> dict[int, list[int]]:
        """As in `Heartbeat`."""
        closed = [table.layout for table in self._runtime.map.tables.values() if table.dropping]
        leaders = [hosted.leader for hosted in self._partitions.values()] if closed else []
        return {
            layout: [
                each.copy.record.id
                for each in leaders
                if each and not each.locks.await_home(layout)
            ]
            for layout in closed
        }

    # For `status` and the metrics.

    @property
    def commits(self) -> int:
        return self.coordinator.counts[Status.OK]

    @property
    def conflicts(self) -> int:
        return self.coordinator.counts[Status.CONFLICT]

    def long_locks(self) -> tuple[LongLock, ...]:
        found, runtime = [], self._runtime
        for id, hosted in self._partitions.items():
            leader = hosted.leader
            if not (leader and leader.locks.held and (participant := self.participant(id))):
                continue
            for locks in recovery.lasting(leader, LONG_TICKS)[:LONG_LOCKS_MAX]:
                first, home = locks[0], recovery.home_of(runtime.map, locks[0])
                blockers = (share.blocker for share in participant.shares)
                waiting = sum(leader.locks.waiting_at(lock.position) for lock in locks)
                waiting += sum(
                    each is not None and each.attempt == first.attempt for each in blockers
                )
                age_s = round((runtime.ticks - first.since_tick) * TICK_S, 1)
                found.append(LongLock(id, len(locks), age_s, waiting, home.id if home else 0))
        return tuple(sorted(found, key=lambda each: -each.age_s)[:LONG_LOCKS_MAX])
