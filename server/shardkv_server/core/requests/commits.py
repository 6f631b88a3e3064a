"""Commits: admitting the transactions of a request, handing each to the coordinator, answering."""

from collections.abc import Callable
from functools import partial

from xxhash import xxh32_intdigest

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.evaluation import invalid
from shardkv_proto.limits import TRANSACTION_WAIT_MS_MAX
from shardkv_proto.operations import Kind, Outcome, Status, request_time_ms
from shardkv_proto.records import Table
from shardkv_proto.requests import Commits, Reply
from shardkv_proto.transactions import Commit
from shardkv_server.core.features.history.peers import WRITE_TRUST_US, PeerClocks
from shardkv_server.core.features.rekey import Rekey
from shardkv_server.core.features.transactions import Transactions
from shardkv_server.core.features.transactions.coordinator import Transaction
from shardkv_server.core.features.transactions.participant import Participant, retry
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.leader import NOT_READY, Leader
from shardkv_server.core.partition.stragglers import Stragglers
from shardkv_server.core.requests import admission, commit_admission
from shardkv_server.core.runtime import Runtime, ticks

REPLY_BYTES_MAX = 2 << 20  # The outcome that crosses it still goes.
REQUEST_ITEMS_MAX = 10_000  # Writes and reads. Likewise, and the others are sent again at once.

_TIME_BITS, _LOT_BITS = 43, 20  # Of an age: its milliseconds, and what breaks a tie.
_NO_ROOM = Outcome(Status.NO_ROOM)
_OVERLOADED = Outcome(Status.RETRY, value=b"the node is overloaded")
_ID_IN_USE = Outcome(Status.RETRY, value=b"a commit with this request id is under way elsewhere")
_STRAGGLING = Outcome(
    Status.IN_DOUBT, value=b"the commit is waiting for a lock, a copy or an index"
)
_NO_ROOM_TO_TELL = Outcome(Status.IN_DOUBT, value=b"the reply had no room for the outcome")


def recall(
    records: IdempotencyRecords, clock: NodeClock, leader: Leader, request_id: bytes
) -> dict[int, Outcome] | Outcome:
    """The outcomes under an id at the end of a leader's log, unless some may be forgotten."""
    known = records.outcomes(request_id)  # First, since it may raise the horizon.
    if refusal := admission.id_refusal(records, clock.request_ms(), leader.table, request_id):
        return _as_outcome(refusal)
    return known | leader.log.outcomes(request_id)


def _as_outcome(refusal: Reply) -> Outcome:
    return Outcome(refusal.status, refusal.clock_ms, refusal.message.encode())


class _Request:
    """Answered once each commit has its outcome, or `stragglers` ends the wait."""

    def __init__(
        self, runtime: Runtime, caller: object, count: int, sent_ms: int, stragglers: Stragglers
    ) -> None:
        self.sent_ms = sent_ms
        self._runtime, self._caller, self._stragglers = runtime, caller, stragglers
        self._outcomes = [_STRAGGLING] * count
        self._missing, self._room = count, REPLY_BYTES_MAX
        self._arrived_tick = runtime.ticks

    def settle(self, slot: int, outcome: Outcome) -> None:
        if not self._missing:
            return
        if detail := outcome.detail:
            outcome = outcome if self._room > 0 else _NO_ROOM_TO_TELL
            self._room -= len(detail.old) + sum(map(len, (detail.rows or {}).values()))
        is_first = self._missing == len(self._outcomes)
        self._outcomes[slot] = outcome
        self._missing -= 1
        if not self._missing:
            self._stragglers.forget(self._answer)
            self._answer()
        elif is_first:
            self._stragglers.wait(self._answer, self._arrived_tick)

    def _answer(self) -> None:
        outcomes, self._missing = self._outcomes, 0
        expired = [each.version for each in outcomes if each.status == Status.EXPIRED]
        reply = Reply(
            statuses=[each.status for each in outcomes],
            values=[each.value for each in outcomes],
            versions=[0 if each.status == Status.EXPIRED else each.version for each in outcomes],
            clock_ms=max(expired, default=0),
            details={slot: each.detail for slot, each in enumerate(outcomes) if each.detail}
            or None,
        )
        self._runtime.answer(self._caller, reply)


class CommitRequests:
    def __init__(
        self,
        runtime: Runtime,
        clock: NodeClock,
        idempotency: IdempotencyRecords,
        peers: PeerClocks,
        rekey: Rekey,
        transactions: Transactions,
    ) -> None:
        self._runtime, self._clock, self._idempotency = runtime, clock, idempotency
        self._peers, self._rekey, self._transactions = peers, rekey, transactions
        self._coordinator = transactions.coordinator
        self._stragglers = Stragglers(runtime)

    def tick(self) -> None:
        self._stragglers.tick()

    def serve(self, caller: object, body: Commits, sent_ms: int = 0) -> None:
        runtime = self._runtime
        if not body.commits:
            runtime.answer(caller, Reply(Status.INVALID, "the request holds no commit"))
            return
        request = _Request(runtime, caller, len(body.commits), sent_ms, self._stragglers)
        recalled: dict[tuple[int, bytes], dict[int, Outcome] | Outcome] = {}
        items = 0
        for slot, encoded in enumerate(body.commits):
            if items >= REQUEST_ITEMS_MAX:
                request.settle(slot, _NO_ROOM)
                continue
            try:
                commit = commit_admission.decode(encoded, body.read_only)
            except InvalidRequest as error:
                request.settle(slot, invalid(error))
                continue
            items += len(commit.writes) + len(commit.reads)
            noted = max([body.seen, *[read.stamp for read in commit.reads]])
            if self._peers.accept(noted, WRITE_TRUST_US):
                self._admit(request, slot, commit, len(encoded), recalled)
            else:
                self._peers.ask(
                    noted,
                    partial(self._admit_later, request, slot, encoded, body.read_only),
                    partial(_refuse, request, slot),
                )

    def _admit_later(self, request: _Request, slot: int, encoded: bytes, read_only: bool) -> None:
        self._admit(request, slot, commit_admission.decode(encoded, read_only), len(encoded), {})

    def _admit(
        self,
        request: _Request,
        slot: int,
        commit: Commit,
        size_bytes: int,
        recalled: dict[tuple[int, bytes], dict[int, Outcome] | Outcome],
        earlier: dict[int, Outcome] | None = None,
    ) -> None:
        """`earlier` are the id's outcomes in the home's earlier layouts, once those are known."""
        settle, coordinator = partial(request.settle, slot), self._coordinator
        id, known, home, target = commit.request_id, None, None, 0
        if running := coordinator.running.get((id, commit.ordinal)):
            if running.commit.home_layout == commit.home_layout:
                running.listeners.append(settle)
            else:  # Its outcome may hold rows of tables that this caller has no right to.
                settle(_ID_IN_USE)
            return
        if coordinator.is_full:
            settle(_OVERLOADED)
            return
        if id:
            found = self._home(commit)
            if isinstance(found, Outcome):
                settle(found)
                return
            home, table = found, found.leader.table
            if (key := (found.leader.copy.record.id, id)) not in recalled:
                recalled[key] = coordinator.recall(found.leader, id)
            if isinstance(outcomes := recalled[key], Outcome):
                settle(outcomes)
                return
            if earlier is None and request_time_ms(id) < table.cutover.until_ms:
                go_on = partial(self._admit, request, slot, commit, size_bytes, {})
                self._ask_earlier_layout(table, id, go_on, settle)
                return
            target = xxh32_intdigest(commit.home_position, table.layout * len(Kind) + Kind.CHECK)
            known = (earlier or {}).get(commit.ordinal) or outcomes.get(commit.ordinal)
        # A repeat gets its outcome, whatever has become of the other tables since.
        refusal = None if known else commit_admission.refusal(self._runtime.map, commit)
        if refusal and not (home and refusal.status == Status.CONFLICT):
            settle(refusal)
            return
        age = self._age(commit, request)
        until_tick = self._runtime.ticks + ticks(
            min(commit.wait_ms, TRANSACTION_WAIT_MS_MAX) / 1000
        )
        size_bytes += commit_admission.decoded_bytes(commit)
        transaction = Transaction(
            commit,
            home,
            age,
            until_tick,
            request.sent_ms,
            size_bytes,
            target,
            [settle],
            known,
            refusal,
        )
        coordinator.begin(transaction)

    def _age(self, commit: Commit, request: _Request) -> int:
        """The same for every sending, and as a rule unlike any other transaction's."""
        id = commit.request_id
        began_ms = commit.began_ms or request_time_ms(id) or request.sent_ms
        lot = xxh32_intdigest(id, commit.ordinal)
        return began_ms % (1 << _TIME_BITS) << _LOT_BITS | lot % (1 << _LOT_BITS)

    def _home(self, commit: Commit) -> Participant | Outcome:
        layout = self._runtime.map.layout(commit.home_layout)
        if refusal := commit_admission.home_refusal(layout, commit):
            return refusal
        assert layout
        partition = layout.at(commit.home_position).id
        home = self._transactions.participant(partition)
        if home is None:
            return retry(partition, NOT_READY)
        outbox = home.leader.outbox
        if outbox.is_full_at(commit.home_position) or outbox.is_full():
            return retry(partition, outbox.describe_lag())
        return home if home.leader.is_serving else retry(partition, NOT_READY)

    def _ask_earlier_layout(
        self,
        table: Table,
        id: bytes,
        go_on: Callable[[dict[int, Outcome]], None],
        settle: Callable[[Outcome], None],
    ) -> None:
        def found(known: dict[int, Outcome] | None) -> None:
            if known is None:
                now_ms = self._clock.request_ms()
                settle(_as_outcome(admission.too_old(self._idempotency, now_ms, table)))
            else:
                go_on(known)

        lookups = self._rekey.earlier_outcomes
        if lookups.is_full:
            settle(_OVERLOADED)
        else:
            lookups.ask(table.cutover.primaries, id, found)


def _refuse(request: _Request, slot: int, refusal: Reply) -> None:
    request.settle(slot, _as_outcome(refusal))
