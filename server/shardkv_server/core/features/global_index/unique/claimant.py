"""Getting an entry for a row: claim it, ask about whoever is in the way, and claim it again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from shardkv_proto.encoding.indexes import Index, Owner
from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import TAKEN
from shardkv_proto.operations import Detail, Outcome, Status
from shardkv_proto.records import Table
from shardkv_server.core.features.global_index.unique.calls import Calls
from shardkv_server.core.features.global_index.unique.messages import (
    Answer,
    AskOwners,
    ClaimEntries,
    EntryClaim,
    Question,
)
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.runtime import Runtime

NODE_CLAIMS_MAX = 50_000  # Under way. Writes that need more are refused for now.
_ROUNDS_MAX = 20  # After that, others keep getting there first.

OVERLOADED = Outcome(
    Status.RETRY, value=b"the node has too many writes to unique indexes under way"
)


class Verdict(Enum):
    GRANTED = auto()
    TAKEN = auto()
    BUSY = auto()
    UNREACHED = auto()  # The entry's partition or an owner's could not be asked.


@dataclass(slots=True, eq=False)
class Claim:
    table: Table
    index: Index
    entry: bytes
    position: bytes
    version: int  # As in `EntryClaim`.
    yielding: tuple[bytes, ...] = ()
    has_others: bool = False  # Its row needs more entries than this.

    verdict: Verdict | None = None
    owner: bytes = b""  # The row that has the value, if it is taken.
    is_revoked: bool = False  # Whatever its verdict, it may not be used.
    gone: dict[bytes, int] = field(default_factory=dict)
    rounds: int = 0

    def refusal(self) -> Outcome:
        """For the write that it was for, if it is not granted. Only a taken value's is final."""
        name, fields = self.index.name, self.index.subject
        if self.verdict is Verdict.TAKEN:
            own, other = (self.table.schema.name_row(row) for row in (self.position, self.owner))
            reason = (
                f"index {name!r} is unique, and row {other} already has the {fields} "
                f"that row {own} would get"
            )
            return Outcome(Status.CONDITION_FAILED, 0, reason.encode(), 0, Detail(code=TAKEN))
        if self.verdict is Verdict.UNREACHED:
            reason = f"unique index {name!r} could not find out whether that {fields} is free"
        else:
            reason = f"another write is about to take that {fields} in unique index {name!r}"
        return Outcome(Status.RETRY, value=reason.encode())


Settled = Callable[[Claim], None]


class Claimant:
    def __init__(self, runtime: Runtime, stamps: Stamps) -> None:
        self.claims: Calls[EntryClaim, list[Owner]] = Calls(runtime, ClaimEntries)
        self.questions: Calls[Question, Answer] = Calls(runtime, AskOwners)
        self._runtime, self._stamps = runtime, stamps
        self._under_way = 0
        self._timers: dict[int, list[Callable[[], None]]] = {}  # By tick.

    @property
    def is_full(self) -> bool:
        return self._under_way >= NODE_CLAIMS_MAX

    def claim(self, claim: Claim, settled: Settled) -> None:
        """`settled` is called once, and later. All the node's stamps then lie above the grant."""
        self._under_way += 1
        claim.verdict, claim.rounds = None, 0
        self._send(claim, settled)

    def after(self, ticks: int, action: Callable[[], None]) -> None:
        self._timers.setdefault(self._runtime.ticks + ticks, []).append(action)

    def send(self) -> None:
        """Whatever has gathered in this turn."""
        if self.claims.waiting or self.questions.waiting:
            self.claims.send()
            self.questions.send()

    def tick(self) -> None:
        self.claims.tick()
        self.questions.tick()
        for action in self._timers.pop(self._runtime.ticks, ()):
            action()

    def _send(self, claim: Claim, settled: Settled) -> None:
        claim.rounds += 1
        request = EntryClaim(claim.entry, claim.position, claim.version, claim.yielding, claim.gone)
        hear = partial(self._on_owners, claim, settled)
        self.claims.call(claim.index.id, claim.entry, request, hear)

    def _on_owners(
        self, claim: Claim, settled: Settled, owners: list[Owner] | None, version: int
    ) -> None:
        if owners is None:
            self._settle(claim, settled, Verdict.UNREACHED)
        elif not owners:
            self._stamps.observe(version)
            self._settle(claim, settled, Verdict.GRANTED)
        elif claim.is_revoked or claim.rounds >= _ROUNDS_MAX:
            self._settle(claim, settled, Verdict.BUSY)
        else:
            self._ask(claim, settled, owners)

    def _ask(self, claim: Claim, settled: Settled, owners: list[Owner]) -> None:
        answers: list[Answer | None] = []

        def hear(owner: Owner, answer: Answer | None, version: int) -> None:
            answers.append(answer)
            if answer is Answer.GONE:
                claim.gone = claim.gone | {owner.position: version}
            elif answer is Answer.HAS:
                claim.owner = owner.position
            if len(answers) < len(owners):
                return
            if Answer.HAS in answers:
                self._settle(claim, settled, Verdict.TAKEN)
            elif None in answers:
                self._settle(claim, settled, Verdict.UNREACHED)
            elif Answer.BUSY in answers or claim.is_revoked:
                self._settle(claim, settled, Verdict.BUSY)
            else:
                self._send(claim, settled)

        rival = claim.position if claim.has_others else END
        for owner in owners:
            question = Question(claim.index.id, claim.entry, owner, rival)
            self.questions.call(claim.table.layout, owner.position, question, partial(hear, owner))

    def _settle(self, claim: Claim, settled: Settled, verdict: Verdict) -> None:
        self._under_way -= 1
        claim.verdict = verdict
        settled(claim)
