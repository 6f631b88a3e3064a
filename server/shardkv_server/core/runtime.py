"""What the driver gives the core, and the effects that the core leaves for it."""

from collections.abc import Generator
from math import inf
from random import Random
from typing import TypeAlias, TypeVar

from msgspec import Struct

from shardkv_proto.cluster.clock import Clock
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import StorageId

# Patience is counted in ticks, which a paused or starved node does not get. So a node never
# blames a peer for time that it spent not listening.
TICK_S = 0.025

_SPARE_SHARE_MIN = 0.1

_T = TypeVar("_T")
# Long work. It yields after each step, so that others are served, and returns its result.
Steps: TypeAlias = Generator[None, None, _T]


def ticks(seconds: float) -> int:
    return round(seconds / TICK_S)


class InvariantError(Exception):
    """Something that cannot happen did. Going on could lose data, so the replica stops."""


class PeerMessage(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """From one node to another. Any may be lost, late, repeated or out of order."""

    partition: int  # That it is for, or 0 for the node.


class Effects(Struct):
    messages: dict[StorageId, list[PeerMessage]] = {}
    answers: list[tuple[object, object]] = []  # Each with its caller.
    notices: list[str] = []
    warnings: list[str] = []
    has_new_request: bool = False  # There is a new request for the controller.
    flush_in_s: float | None = None  # Flush again after so long, even if nothing happens.


class Runtime:
    def __init__(self, id: StorageId, clock: Clock, random: Random) -> None:
        self.id = id
        self.clock = clock
        self.random = random
        self.ticks = 0
        self.map = ClusterMap()
        self.effects = Effects()
        self.woken: dict[int, None] = {}  # Partitions to advance before the effects are taken.
        self.deferred: dict[int, None] = {}  # Those to advance once others have had a turn.
        self.damage = -inf, ""  # The latest: when, and what.
        self.damage_count = 0
        self.calls = 0  # Requests and syncs of the log, in this tick.
        self.spare_share = 1.0  # For work that can wait: it counts as one more call.

    def begin_tick(self) -> None:
        self.ticks += 1
        self.spare_share = max(1 / (1 + self.calls), _SPARE_SHARE_MIN)
        self.calls = 0

    def begin_turn(self) -> None:
        if self.deferred:
            self.woken.update(self.deferred)
            self.deferred = {}

    def send(self, to: StorageId, message: PeerMessage) -> None:
        self.effects.messages.setdefault(to, []).append(message)

    def answer(self, caller: object, answer: object) -> None:
        self.effects.answers.append((caller, answer))

    def report_damage(self, what: str) -> None:
        self.damage, self.damage_count = (self.clock.now(), what), self.damage_count + 1
        self.effects.warnings.append(what)

    def is_up(self, node: StorageId) -> bool:
        return node in self.map.nodes and self.map.nodes[node].state == "up"

    def is_slow(self, node: StorageId) -> bool:
        return node in self.map.nodes and self.map.nodes[node].slow

    def name_of(self, node: StorageId) -> str:
        return self.map.nodes[node].name if node in self.map.nodes else node
