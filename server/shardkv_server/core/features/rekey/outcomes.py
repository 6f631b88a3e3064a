"""Learning what became of a write that may have been sent before its table was switched.

Outcomes stay with nodes, and do not follow the rows to the heir. But each primary that stood under
the last seal has all of its partition's, on disk. So a write with an earlier id waits while
those **witnesses** are asked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shardkv_proto.operations import Outcome, request_time_ms
from shardkv_proto.records import StorageId
from shardkv_server.core.partition.outbox.messages import AskOutcomes, Outcomes
from shardkv_server.core.runtime import Context, ticks

HEARINGS_MAX = 100  # Each holds a request.
PATIENCE_TICKS = ticks(0.4)

Verdict = Callable[[dict[int, Outcome] | None], None]  # None if there is no telling.


@dataclass(slots=True)
class _Hearing:
    verdict: Verdict
    silent: set[StorageId]
    until_tick: int
    known: dict[int, Outcome] = field(default_factory=dict)


class Witnesses:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._hearings: dict[int, _Hearing] = {}  # Oldest first.

    @property
    def is_full(self) -> bool:
        return len(self._hearings) >= HEARINGS_MAX

    def ask(self, witnesses: Sequence[StorageId], request_id: bytes, verdict: Verdict) -> None:
        context = self._context
        if not all(map(context.is_up, witnesses)):
            verdict(None)
            return
        number = context.random.getrandbits(63)
        self._hearings[number] = _Hearing(verdict, set(witnesses), context.ticks + PATIENCE_TICKS)
        for witness in witnesses:
            context.send(witness, AskOutcomes(0, number, request_id))

    def testify(self, asker: StorageId, question: AskOutcomes) -> None:
        results = self._context.results
        known = results.outcomes(question.request_id)  # First, since it can raise the floor.
        remembers = not results.has_gaps and results.floor_ms <= request_time_ms(
            question.request_id
        )
        self._context.send(asker, Outcomes(0, question.hearing, known if remembers else None))

    def hear(self, witness: StorageId, testimony: Outcomes) -> None:
        hearing = self._hearings.get(testimony.hearing)
        if hearing is None:
            return
        hearing.silent.discard(witness)
        hearing.known |= testimony.known or {}
        if testimony.known is None or not hearing.silent:
            del self._hearings[testimony.hearing]
            hearing.verdict(None if testimony.known is None else hearing.known)

    def tick(self) -> None:
        now = self._context.ticks
        for number in [n for n, hearing in self._hearings.items() if hearing.until_tick < now]:
            self._hearings.pop(number).verdict(None)
