"""Making sure that two rows which meet at one key of a shadow table really had it together.

The row that is there may have given the key up, with the news held up for any length of time: in
its partition's outbox, or behind a transaction's lock. So each row's primary is asked. Both rows
had the key before the question, so if each has kept it until its answer, they had it at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shardkv_proto.records import StorageId, Table
from shardkv_server.core.features.rekey.source import ShadowTrigger
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Work
from shardkv_server.core.runtime import PeerMessage, Runtime, ticks

IDLE_TICKS = ticks(10.0)  # A refused batch comes again far sooner.


class AskKeyKept(PeerMessage, frozen=True):
    lookup: int  # Random.
    shadow: int  # Its layout.
    position: bytes
    key: bytes


class KeyKept(PeerMessage, frozen=True):
    """There is no answer for a no. The news itself will come."""

    lookup: int
    position: bytes


@dataclass(slots=True)
class _Lookup:
    number: int
    unconfirmed: list[bytes]
    until_tick: int = 0


class Collisions:
    def __init__(self, runtime: Runtime, partitions: Mapping[int, HostedPartition]) -> None:
        self._runtime, self._partitions = runtime, partitions
        self._lookups: dict[tuple[object, ...], _Lookup] = {}

    def is_certain(self, source: Table, shadow: int, key: bytes, left: Mapping[bytes, int]) -> bool:
        """`left` has both rows, each with the version at which it last left the key, or 0.

        So an answer counts no longer once a row is known to have left again.
        """
        runtime, case = self._runtime, (shadow, key, *left.items())
        if case not in self._lookups:
            self._lookups[case] = _Lookup(runtime.random.getrandbits(63), list(left))
        lookup, layout = self._lookups[case], runtime.map.layout(source.layout)
        lookup.until_tick = runtime.ticks + IDLE_TICKS
        for position in lookup.unconfirmed:
            if layout:
                home = layout.at(position)
                question = AskKeyKept(home.id, lookup.number, shadow, position, key)
                runtime.send(home.primary, question)
        return not lookup.unconfirmed

    def tell(self, asker: StorageId, question: AskKeyKept) -> None:
        hosted = self._partitions.get(question.partition)
        leader = hosted.admit(Work.BARRIER) if hosted else ""
        if isinstance(leader, str):
            return

        def answer(committed: bool) -> None:
            if committed:
                self._runtime.send(asker, KeyKept(0, question.lookup, question.position))

        trigger = leader.triggers.get(question.shadow)
        if isinstance(trigger, ShadowTrigger) and trigger.has_kept(question.position, question.key):
            leader.propose(leader.begin(), answer)  # A primary that was replaced commits nothing.

    def hear(self, answer: KeyKept) -> None:
        for lookup in self._lookups.values():
            if lookup.number == answer.lookup and answer.position in lookup.unconfirmed:
                lookup.unconfirmed.remove(answer.position)

    def tick(self) -> None:
        now = self._runtime.ticks
        for case in [case for case, each in self._lookups.items() if each.until_tick < now]:
            del self._lookups[case]
