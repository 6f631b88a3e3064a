"""What all the partitions on a node share, and the effects that they leave for the driver."""

from collections import OrderedDict
from dataclasses import dataclass, field
from math import inf
from random import Random

from shardkv_proto.clock import Clock
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.records import StorageId
from shardkv_server.core.features.global_index.watermarks import Watermarks
from shardkv_server.core.features.local_index.entries import LocalIndexes
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.idempotency import Results
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.replication.delays import Delays
from shardkv_server.core.replication.messages import Message
from shardkv_server.core.storage.deletions import Sweeps
from shardkv_server.core.storage.store import Store
from shardkv_server.core.storage.wal import Journal

# Patience is counted in ticks, which a paused or starved node does not get. So a node never
# blames a peer for time that it spent not listening.
TICK_S = 0.025


def ticks(seconds: float) -> int:
    return round(seconds / TICK_S)


class InvariantError(Exception):
    """Something that cannot happen did. Going on could lose data, so the replica stops."""


@dataclass(slots=True)
class Effects:
    messages: dict[StorageId, list[Message]] = field(default_factory=dict)
    answers: list[tuple[object, object]] = field(default_factory=list)  # Token and answer.
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    petitioned: bool = False  # There is a new petition for the controller.


class Context:
    def __init__(self, id: StorageId, store: Store, clock: Clock, random: Random) -> None:
        self.id = id
        self.clock = clock
        self.random = random
        self.ticks = 0
        self.map = ClusterMap()
        self.is_registered = False  # The map has shown this start, and which copies are old.
        self.store = store
        self.steady = NodeClock(clock, store)
        self.journal = Journal(store)
        self.results = Results(store)
        self.sweeps = Sweeps(store)
        self.local_indexes = LocalIndexes(store, self.sweeps)
        self.watermarks = Watermarks(store)
        self.traffic = Traffic(Random(id))  # Its own dice, so that watching changes nothing.
        self.batched: OrderedDict[tuple[int, bytes], None] = OrderedDict()  # Table and key's hash.
        self.delays = Delays(id, clock.now())
        self.slow_at = -inf  # When the map last said that this node was.
        self.damage = -inf, ""  # The latest: when, and what.
        self.damage_count = 0
        self.effects = Effects()
        self.woken: dict[int, None] = {}  # Partitions to advance, in order.
        self.leases_in_use: dict[int, None] = {}  # Partitions read since the last renewal.
        self.commits_told_at = 0  # The last tick at which appends were sent for that alone.
        self.uncommitted_bytes = 0  # Over all the primaries here.
        self.uncommitted_rows = 0  # Likewise.
        self.outbox_size = 0  # Likewise.
        self.fetching: dict[int, float] = {}  # Partitions that await a chunk, and since when.

    def time_ms(self) -> int:
        """Cluster time, by which rows expire. Until the node is told it, 0: nothing is due."""
        cluster, steady_ms = self.map.cluster, self.steady.trusted_ms()
        return max(steady_ms + cluster.steps.time_ms, 0) if steady_ms and cluster else 0

    def request_ms(self) -> int:
        """The time by which request ids are dated. Likewise 0 at first."""
        cluster, steady_ms = self.map.cluster, self.steady.trusted_ms()
        return steady_ms + cluster.steps.request_ms if steady_ms and cluster else 0

    def send(self, to: StorageId, message: Message) -> None:
        self.effects.messages.setdefault(to, []).append(message)

    def answer(self, token: object, answer: object) -> None:
        self.effects.answers.append((token, answer))

    def is_up(self, node: StorageId) -> bool:
        return node in self.map.nodes and self.map.nodes[node].state == "up"

    def is_slow(self, node: StorageId) -> bool:
        return node in self.map.nodes and self.map.nodes[node].slow

    def report_damage(self, what: str) -> None:
        self.damage, self.damage_count = (self.clock.now(), what), self.damage_count + 1
        self.effects.warnings.append(what)

    def name_of(self, node: StorageId) -> str:
        return self.map.nodes[node].name if node in self.map.nodes else node
