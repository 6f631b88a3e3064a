"""Plain writes to a table that has unique indexes.

One that would give its row a new value is *parked* while that is claimed, and then evaluated again
from the start. It holds no lock, so the row may have changed by then, and need other claims.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TypeAlias

from shardkv_proto.operations import Outcome, Status, Write
from shardkv_server.core.features.global_index.unique.claimant import (
    OVERLOADED,
    Claim,
    Claimant,
    Verdict,
)
from shardkv_server.core.features.global_index.unique.trigger import UniqueTrigger
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.runtime import ticks

# Rows that were parked together go on together, unless some take longer than this.
_STRAGGLER_TICKS = ticks(0.1)

Need: TypeAlias = tuple[int, bytes]  # An index and an entry.
Claims: TypeAlias = Mapping[bytes, Mapping[Need, Claim]]  # By position. All have their verdicts.
Resume: TypeAlias = Callable[[list[int], Claims], None]  # Takes the slots of writes.


class _Unclaimed(Exception):
    def __init__(self, needs: list[Need]) -> None:
        self.needs = needs


class _Refused(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class UniqueWrites:
    """Those of one request to one partition, in one evaluation."""

    def __init__(
        self, claimant: Claimant, leader: Leader, evaluation: Evaluation, claims: Claims
    ) -> None:
        self._claimant, self._evaluation, self._claims = claimant, evaluation, claims
        self._triggers = {
            id: each for id, each in leader.triggers.items() if isinstance(each, UniqueTrigger)
        }
        # By position. A row's later writes share the fate of one that is put off, to stay in order.
        self._parked: dict[bytes, tuple[list[Need], list[int]]] = {}
        self._retried: dict[bytes, Outcome] = {}
        self.retries: dict[int, Outcome] = {}  # By slot.
        self.put_off: set[int] = set()  # The slots of both kinds.
        evaluation.proposal.guard = self._guard

    def run(self, slot: int, write: Write) -> Outcome | None:
        """None if it is put off: parked, or to be sent again."""
        position = write.position
        if position not in self._parked and position not in self._retried:
            try:
                return self._evaluation.run(write)
            except _Unclaimed as unclaimed:
                self._parked[position] = unclaimed.needs, []
                self._evaluation.proposal.room.items -= len(unclaimed.needs)
            except _Refused as refused:
                if refused.outcome.status != Status.RETRY:
                    return refused.outcome
                self._retried[position] = refused.outcome
        if position in self._parked:
            self._parked[position][1].append(slot)
        else:
            self.retries[slot] = self._retried[position]
        self.put_off.add(slot)
        return None

    def _guard(self, position: bytes, owed: list[tuple[int, bytes, bool]]) -> None:
        needs = [(id, entry) for id, entry, present in owed if present and id in self._triggers]
        own = self._claims.get(position, {})
        claims = [own[need] for need in needs if need in own]
        for claim in claims:
            if claim.verdict is Verdict.TAKEN:
                raise _Refused(claim.refusal())
        if len(claims) < len(needs):
            raise _Refused(OVERLOADED) if self._claimant.is_full else _Unclaimed(needs)
        if lost := [c for c in claims if c.verdict is not Verdict.GRANTED or c.is_revoked]:
            raise _Refused(min(lost, key=attrgetter("is_revoked")).refusal())  # The cause.

    def claim(self, resume: Resume) -> None:
        """For the parked writes, once the others have been proposed."""
        if self._parked:
            _Parked(self._claimant, self._triggers, self._parked, resume)


class _Parked:
    def __init__(
        self,
        claimant: Claimant,
        triggers: Mapping[int, UniqueTrigger],
        rows: Mapping[bytes, tuple[list[Need], list[int]]],
        resume: Resume,
    ) -> None:
        self._claimant, self._triggers, self._rows, self._resume = claimant, triggers, rows, resume
        self._unsettled = {position: len(needs) for position, (needs, _) in rows.items()}
        self._ready: list[bytes] = []
        self._failed: set[bytes] = set()
        self._claims = {
            position: {
                (id, entry): triggers[id].claim(entry, position, len(needs) > 1, self._on_settled)
                for id, entry in needs
            }
            for position, (needs, _) in rows.items()
        }

    def _on_settled(self, claim: Claim) -> None:
        if claim.verdict is not Verdict.GRANTED and claim.position not in self._failed:
            self._failed.add(claim.position)
            for other in self._claims[claim.position].values():  # They would only hinder others.
                if other is not claim:
                    self._triggers[other.index.id].revoke(other)
        self._unsettled[claim.position] -= 1
        if self._unsettled[claim.position]:
            return
        del self._unsettled[claim.position]
        self._ready.append(claim.position)
        if not self._unsettled:
            self._go_on()
        elif len(self._ready) == 1:
            self._claimant.after(_STRAGGLER_TICKS, self._go_on)

    def _go_on(self) -> None:
        claims = {position: self._claims.pop(position) for position in self._ready}
        self._ready = []
        try:
            if claims:
                self._resume(sorted(s for row in claims for s in self._rows[row][1]), claims)
        finally:
            for own in claims.values():
                for claim in own.values():
                    self._triggers[claim.index.id].release(claim)
