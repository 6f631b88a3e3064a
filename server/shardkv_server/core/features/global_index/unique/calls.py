"""Asking the primaries of other partitions, in batches that all of a node's callers share.

Each partition has one batch on its way at a time, and whatever gathers meanwhile goes in the next.
Unlike an outbox's items, these are given up on, since a client is there to try again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from shardkv_proto.records import StorageId
from shardkv_server.core.partition.outbox.queue import WAIT_TICKS
from shardkv_server.core.partition.outbox.sender import BATCH_ITEMS_MAX, RESEND_TICKS
from shardkv_server.core.runtime import PeerMessage, Runtime

_Q = TypeVar("_Q")
_A = TypeVar("_A")

# A question, and who hears its answer and that answer's version, or else None and 0.
_Call: TypeAlias = tuple[_Q, Callable[[_A | None, int], None]]


@dataclass(slots=True)
class _Batch(Generic[_Q, _A]):
    partition: int
    primary: tuple[StorageId, int] | None  # With its epoch.
    calls: list[_Call[_Q, _A]]
    age_ticks: int = 0


class Calls(Generic[_Q, _A]):
    def __init__(
        self, runtime: Runtime, message: Callable[[int, int, list[_Q]], PeerMessage]
    ) -> None:
        """`message` takes a partition, the number of a batch, and its questions."""
        self._runtime, self._message = runtime, message
        self.waiting: dict[int, list[_Call[_Q, _A]]] = {}  # By partition.
        self._sent: dict[int, _Batch[_Q, _A]] = {}  # By their numbers, which are random.
        self._busy: set[int] = set()  # The partitions of those.

    def call(
        self, layout_id: int, key: bytes, question: _Q, hear: Callable[[_A | None, int], None]
    ) -> None:
        """`hear` is called once, and not from here."""
        layout = self._runtime.map.layout(layout_id)
        self.waiting.setdefault(layout.at(key).id if layout else 0, []).append((question, hear))
        self._wake()

    def _wake(self) -> None:
        """So that `send` is called in this turn."""
        self._runtime.woken[0] = None

    def send(self) -> None:
        for partition in [each for each in self.waiting if each not in self._busy]:
            calls = self.waiting.pop(partition)
            if rest := calls[BATCH_ITEMS_MAX:]:
                self.waiting[partition] = rest
            batch = _Batch(partition, self._primary_of(partition), calls[:BATCH_ITEMS_MAX])
            self._sent[number := self._runtime.random.getrandbits(63)] = batch
            self._busy.add(partition)
            self._send(number, batch)

    def _send(self, number: int, batch: _Batch[_Q, _A]) -> None:
        if batch.primary:
            message = self._message(batch.partition, number, [each for each, _ in batch.calls])
            self._runtime.send(batch.primary[0], message)

    def hear(self, number: int, version: int, answers: Sequence[_A]) -> None:
        if (batch := self._sent.pop(number, None)) is None:
            return
        self._busy.remove(batch.partition)
        if answers and (rest := batch.calls[len(answers) :]):
            self.waiting[batch.partition] = rest + self.waiting.get(batch.partition, [])
        if batch.partition in self.waiting:
            self._wake()
        for (_, hear), answer in zip(batch.calls, answers, strict=False):
            hear(answer, version)
        for _, hear in () if answers else batch.calls:
            hear(None, 0)

    def tick(self) -> None:
        for number, batch in list(self._sent.items()):
            batch.age_ticks += 1
            primary = self._primary_of(batch.partition)
            if not primary or primary != batch.primary or batch.age_ticks >= WAIT_TICKS:
                batch.calls += self.waiting.pop(batch.partition, ())
                self.hear(number, 0, ())
            elif batch.age_ticks % RESEND_TICKS == 0:
                self._send(number, batch)

    def _primary_of(self, partition: int) -> tuple[StorageId, int] | None:
        record = self._runtime.map.partitions.get(partition)
        return (record.primary, record.epoch) if record else None
