"""Requests that name a version which lies ahead of this node's clock.

To go past any version that a caller names would let one mistake push all stamps far ahead for good.
To ignore it would break the caller's order. It may be genuine: another node's stamps are ahead
after a handover, and far ahead after cluster time was put back. So the node asks the others.
"""

from collections.abc import Callable
from typing import NamedTuple

from shardkv_proto.operations import Status
from shardkv_proto.records import StorageId
from shardkv_proto.requests import Reply
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.runtime import PeerMessage, Runtime, ticks

# So far ahead of the time, a version is taken on trust. That of a write is one that a node gave.
# That of a read may be anyone's idea of the time, and would date everyone's writes in the future.
WRITE_TRUST_US, READ_TRUST_US = 500_000, 2_000
PATIENCE_TICKS = ticks(0.25)
WAITING_MAX = 1_000

_UNSURE = Reply(Status.RETRY, "the request's version is ahead of the node's clock")


class AskClock(PeerMessage, frozen=True):
    round: int  # Random.


class TellClock(PeerMessage, frozen=True):
    round: int
    stamp: int


class _Waiting(NamedTuple):
    version: int
    go_on: Callable[[], None]
    refuse: Callable[[Reply], None]


class PeerClocks:
    def __init__(self, runtime: Runtime, stamps: Stamps) -> None:
        self._runtime, self._stamps = runtime, stamps
        self._asking: list[_Waiting] = []  # They came before this round began.
        self._next: list[_Waiting] = []
        self._round = self._until_tick = 0
        self._silent: set[StorageId] = set()

    def accept(self, version: int, trust_us: int = READ_TRUST_US) -> bool:
        """Move the node's stamps past a version, if that is plausible."""
        stamps = self._stamps
        if version > stamps.highest and version > stamps.clock.time_us() + trust_us:
            return False
        stamps.observe(version)
        return True

    def ask(self, version: int, go_on: Callable[[], None], refuse: Callable[[Reply], None]) -> None:
        """Go on once it is accepted, or else refuse."""
        if len(self._next) >= WAITING_MAX:
            refuse(_UNSURE)
            return
        self._next.append(_Waiting(version, go_on, refuse))
        if not self._asking:
            self._begin_round()

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        if isinstance(message, AskClock):
            self._runtime.send(sender, TellClock(0, message.round, self._stamps.now()))
        elif isinstance(message, TellClock) and message.round == self._round:
            self._stamps.observe(message.stamp)
            self._silent.discard(sender)
            self._settle(is_over=not self._silent)

    def tick(self) -> None:
        if self._asking:
            self._settle(is_over=self._runtime.ticks > self._until_tick)

    def _begin_round(self) -> None:
        runtime = self._runtime
        self._asking, self._next = self._next, []
        self._round = runtime.random.getrandbits(63)
        self._until_tick = runtime.ticks + PATIENCE_TICKS
        nodes = [node.id for node in runtime.map.running_nodes()]  # Itself too, if it is alone.
        self._silent = set(nodes)
        for node in nodes:
            runtime.send(node, AskClock(0, self._round))

    def _settle(self, *, is_over: bool) -> None:
        asking, self._asking = self._asking, []
        is_sure = not self._silent and self._stamps.clock.time_us()
        future = Reply(Status.FUTURE, "the version lies in the future", version=self._stamps.now())
        for each in asking:
            if self.accept(each.version):
                each.go_on()
            elif is_over:
                each.refuse(future if is_sure else _UNSURE)
            else:
                self._asking.append(each)
        if self._next and not self._asking:
            self._begin_round()
