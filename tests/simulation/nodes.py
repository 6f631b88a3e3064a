"""The simulator's driver for a node's core."""

from random import Random

from msgspec.msgpack import Decoder, encode

from shardkv_proto import records
from shardkv_proto.cluster.control import HEARTBEAT_INTERVAL_S
from shardkv_proto.limits import MESSAGE_BYTES_MAX
from shardkv_server.core.node import Message, Node
from shardkv_server.core.runtime import TICK_S
from shardkv_server.core.storage.store import Damaged
from tests.simulation.disks import MemoryDisk, MemoryLog
from tests.simulation.timekeeping import keep_time
from tests.simulation.world import Process, SimulationFailure

WALL_START_MS = 1_700_000_000_000
DISK_RETRY_S = 1.0

_decode = Decoder(Message).decode


class DriftingClock:
    def __init__(self, world, host, drift=0.045):
        self._world, self._host = world, host
        self._rate = world.random.uniform(1 - drift, 1 + drift)
        self._origin = world.random.uniform(0, 1000)  # A reboot forgets the old readings.
        self.boot = str(self._origin)
        self.skew_ms = 0

    def now(self):
        return self._origin + self._world.now * self._rate

    def leap(self, seconds):
        self._origin += seconds

    def wall_ms(self):
        error_ms = self._world.clock_errors_ms[self._host] + self.skew_ms
        return WALL_START_MS + int(self._world.now * 1000) + error_ms

    def wall_us(self):
        return 1000 * self.wall_ms() + int(self._world.now * 1000 % 1 * 1000)


class SimulatedNode(Process):
    make_cache = None  # Without one, all its data is in memory.

    def __init__(self, cluster, name):
        super().__init__(cluster.world, name)
        self.cluster = cluster
        self.host = name
        self.core = self.clock = None
        self.sync_s = 0.002
        self.checkpoint_s = 0.02
        self.stopping = False
        self.disk_fails = self.disk_hangs = False
        self.wipe()

    def wipe(self):
        self.id = self.new_storage_id()
        self.disk, self.log = MemoryDisk(), MemoryLog()
        self.cluster.by_id[self.id] = self

    def new_storage_id(self):
        return f"{self.name}-{self.life}"

    def start(self):
        world = self.world
        self.running, self.stopping = True, False
        if self.clock is None or world.chance(self.cluster.reboots):
            self.clock = DriftingClock(world, self.host)
        random = Random(world.random.random())
        self.cache = cache = self.make_cache and self.make_cache(self)
        try:
            batches = self.log.batches()
            self.core = Node(self.id, cache or self.disk, batches, self.clock, random, cache)
        except Damaged:
            self._start_over()
            return
        self._syncing = self._checkpointing = self._flush_is_due = self._is_faulty = False
        self._ticked_at = world.now
        self._stream = self._attached_to = None
        self.later(world.random.uniform(0, TICK_S), self._tick)
        self.later(0, self._beat)
        self.core.clock.recall(self.clock.boot)
        keep_time(self, self.core.clock, self.core.read_clocks, self._controller)

    def _controller(self):
        router = self.core.runtime.map.controller
        return router and self.cluster.controllers[router.address]

    def _start_over(self):
        self.world.mark("data file replaced", self.name)
        self.disk, self.log = MemoryDisk.replacement(), MemoryLog()
        self.start()

    def _run(self, life, action, arguments):
        try:
            super()._run(life, action, arguments)
        except Damaged:
            self.crash(noticed=True)
            self._start_over()

    def crash(self, noticed=False):
        """With `noticed`, its connections close, as after kill -9 and unlike after a power cut."""
        if noticed:
            self.drop_connection()
        super().crash()
        self.core = None

    def drop_connection(self):
        if self.running and self._attached_to:
            self._attached_to.closed(self, self._stream)
            self._attached_to = None

    def take_map(self, revision, whole):
        cluster_map = self.core.runtime.map
        if revision >= cluster_map.revision:
            changes = cluster_map.changes_to(whole)
            self.core.on_map(changes, cluster_map.apply(revision, changes))

    def settle(self):
        """As in production, the events of one turn of the loop share a flush."""
        if not self.cluster.turn_s:
            self._flush()
        elif not self._flush_is_due and not self._is_idle:
            self._flush_is_due = True
            self.later(self.world.random.uniform(0, self.cluster.turn_s), self._flush)

    @property
    def is_at_rest(self):
        is_writing = self._syncing or self._checkpointing or self._flush_is_due
        return not is_writing and self.core.store.is_clean

    @property
    def _is_idle(self):
        core, effects = self.core, self.core.runtime.effects
        return not (
            core.runtime.woken
            or core.is_behind
            or effects.messages
            or effects.answers
            or effects.warnings
            or (core.sync_is_due and not self._syncing)
            or (core.checkpoint_is_due and not self._checkpointing)
        )

    def _flush(self):
        world, core = self.world, self.core
        self._flush_is_due = False
        effects = core.flush()
        if core.is_behind:
            self._flush_is_due = True
            self.later(0.001, self._flush)
        elif effects.flush_in_s is not None:
            self.later(effects.flush_in_s + 0.001, lambda: None)  # Any event ends in a flush.
        for node, messages in effects.messages.items():
            if (peer := self.cluster.by_id[node]).id == node:
                encoded = list(map(encode, messages))
                if max(map(len, encoded)) > MESSAGE_BYTES_MAX:
                    raise SimulationFailure(f"{self.name} made a message too large to send")
                world.send(self.name, peer.name, peer.deliver, peer.receive, node, self.id, encoded)
        for caller, answer in effects.answers:
            caller(answer)
        for warning in effects.warnings:
            world.mark("copy out of service", f"{self.name}: {warning}")
        if effects.has_new_request:
            self.send_heartbeat()
        if core.sync_is_due and not self._syncing:
            self._syncing = True
            self._write(self.log.write, core.begin_sync(), self._finish_sync, self.sync_s)
        if core.checkpoint_is_due and not self._checkpointing:
            self._checkpointing = True
            changes = core.begin_checkpoint()
            self._write(self.disk.commit, changes, self._finish_checkpoint, self.checkpoint_s)

    def receive(self, receiver, sender, encoded):
        if receiver == self.id:
            self.core.receive(sender, map(_decode, encoded))

    def _write(self, write, data, finish, mean_s):
        """A crash may come before the data is on disk, or after that and before the core knows."""

        def land():
            self._is_faulty = self.disk_fails
            if self.disk_fails or self.disk_hangs:
                self.later(DISK_RETRY_S, land)
                return
            write(data)
            self.later(self.world.random.expovariate(4 / mean_s), finish)

        self.later(self.world.random.expovariate(1 / mean_s), land)

    def _finish_sync(self):
        self._syncing = False
        self.core.finish_sync()

    def _finish_checkpoint(self):
        self._checkpointing = False
        self.core.finish_checkpoint()

    def _tick(self):
        late_s, self._ticked_at = self.world.now - self._ticked_at - TICK_S, self.world.now
        self.core.tick(late_s if late_s > TICK_S else 0.0)
        self.later(TICK_S, self._tick)

    def _beat(self):
        self.cluster.metadata.send_map(self)
        self.send_heartbeat()
        self.later(HEARTBEAT_INTERVAL_S, self._beat)

    def send_heartbeat(self):
        cluster_map = self.core.runtime.map
        if not cluster_map.controller:
            return
        controller = self.cluster.controllers[cluster_map.controller.address]
        if controller is not self._attached_to:
            self._attached_to, self._stream = controller, next(self.cluster.stream_numbers)
        record = records.Node(
            id=self.id,
            name=self.name,
            zone="",
            address=self.name,
            peer_address=self.name,
            version="simulated",
            host=self.host,
            state="stopping" if self.stopping else "faulty" if self._is_faulty else "up",
        )
        controller.hear(self, self._stream, self.core.heartbeat(record))
