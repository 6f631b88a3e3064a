"""Learning what became of a write that may have been sent before its table's cutover.

Each primary that stood under the last seal has all of its partition's idempotency records, on disk.
So a write with an earlier request id waits while those nodes are asked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shardkv_proto.operations import Outcome, request_time_ms
from shardkv_proto.records import StorageId
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.runtime import PeerMessage, Runtime, ticks

LOOKUPS_MAX = 100  # Each holds a request.
PATIENCE_TICKS = ticks(0.4)

Found = Callable[[dict[int, Outcome] | None], None]  # By ordinal. None if there is no telling.


class AskOutcomes(PeerMessage, frozen=True):
    lookup: int  # Random.
    request_id: bytes


class Outcomes(PeerMessage, frozen=True):
    lookup: int
    known: dict[int, Outcome] | None  # None if the node may have forgotten some.


@dataclass(slots=True)
class _Lookup:
    found: Found
    silent: set[StorageId]
    until_tick: int
    known: dict[int, Outcome] = field(default_factory=dict)


class EarlierOutcomes:
    def __init__(self, runtime: Runtime, idempotency: IdempotencyRecords) -> None:
        self._runtime, self._idempotency = runtime, idempotency
        self._lookups: dict[int, _Lookup] = {}  # Oldest first.

    @property
    def is_full(self) -> bool:
        return len(self._lookups) >= LOOKUPS_MAX

    def ask(self, nodes: Sequence[StorageId], request_id: bytes, found: Found) -> None:
        runtime = self._runtime
        if not all(map(runtime.is_up, nodes)):
            found(None)
            return
        number = runtime.random.getrandbits(63)
        self._lookups[number] = _Lookup(found, set(nodes), runtime.ticks + PATIENCE_TICKS)
        for node in nodes:
            runtime.send(node, AskOutcomes(0, number, request_id))

    def tell(self, asker: StorageId, question: AskOutcomes) -> None:
        records, id = self._idempotency, question.request_id
        known = records.outcomes(id)  # First, since it can raise the horizon.
        remembers = not records.has_gaps and records.horizon_ms <= request_time_ms(id)
        self._runtime.send(asker, Outcomes(0, question.lookup, known if remembers else None))

    def hear(self, node: StorageId, answer: Outcomes) -> None:
        lookup = self._lookups.get(answer.lookup)
        if lookup is None:
            return
        lookup.silent.discard(node)
        lookup.known |= answer.known or {}
        if answer.known is None or not lookup.silent:
            del self._lookups[answer.lookup]
            lookup.found(None if answer.known is None else lookup.known)

    def tick(self) -> None:
        now = self._runtime.ticks
        for number in [n for n, lookup in self._lookups.items() if lookup.until_tick < now]:
            self._lookups.pop(number).found(None)
