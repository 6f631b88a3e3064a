"""Clocks that jump by years, on clusters of one host, of two, and of one for each node."""

from unittest.mock import patch

from shardkv_proto.admin import GetClock, SetClock
from shardkv_proto.encoding.rows import encode_row, fields_of
from shardkv_proto.operations import Kind, Outcome, Write
from shardkv_server.core.partition import idempotency
from shardkv_server.core.partition.effects import decode_effect
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.requests import admission
from shardkv_server.core.storage import sections
from tests.simulation import faults
from tests.simulation.clients import SimulatedClient
from tests.simulation.control import SimulatedController
from tests.simulation.expiry import Expiry
from tests.simulation.simulation import Simulation
from tests.simulation.workloads import Registers
from tests.simulation.world import SimulationFailure

YEAR_MS = 365 * 86_400_000
MONTH_MS = YEAR_MS // 12
RETENTION_S = 6
MARGIN_S = 2  # For late messages, and for nodes whose clocks run a twentieth fast.


def _jump_ms(world):
    return world.random.choice([-1, 1]) * world.random.choice([YEAR_MS, 20 * YEAR_MS, 3_600_000])


def clock_jump(cluster):
    """The one faulty machine's clock. Often it is still wrong when the run ends."""
    world, host = cluster.world, cluster.faulty_host
    world.clock_errors_ms[host] = _jump_ms(world)
    world.mark("clock jump", f"{host} by {world.clock_errors_ms[host]:,} ms")
    yield world.random.uniform(1, 6)
    if world.chance(0.3):
        world.clock_errors_ms[host] = 0


def controller_leap(cluster):
    """Its clock of elapsed time, as when a virtual machine is resumed."""
    is_calm = all(node.running and node.core.clock.is_told for node in cluster.nodes)
    if cluster.hosts == "each" and cluster.controller.running and is_calm:
        cluster.world.mark("controller leap")
        cluster.controller.clock.leap(_jump_ms(cluster.world) / 1000)
    yield 0


def node_leap(cluster):
    node = next(node for node in cluster.nodes if node.host == cluster.faulty_host)
    if cluster.hosts == "each" and node.running:
        cluster.world.mark("node leap")
        node.clock.leap(abs(_jump_ms(cluster.world)) / 1000)
    yield 0


def _restart(cluster, reboot):
    world = cluster.world
    if not (cluster.controller.running and all(node.running for node in cluster.nodes)):
        return
    for process in (cluster.controller, *cluster.nodes):
        process.crash()
    for node in cluster.nodes if reboot else ():
        node.clock = None
    yield world.random.uniform(0, 1)
    SimulatedController(cluster)
    for host in dict.fromkeys(node.host for node in cluster.nodes):
        for node in cluster.nodes:
            if node.host == host and not node.running:
                node.start()
        yield world.random.choice([0, 0, 5])


def restart_of_everything(cluster):
    cluster.world.mark("restart of everything")
    yield from _restart(cluster, reboot=False)


def reboot_of_everything(cluster):
    """But for the only machine with its clock ahead, which nothing can tell from a long outage."""
    world = cluster.world
    if cluster.hosts != "one":
        world.mark("reboot of everything")
        yield from _restart(cluster, reboot=True)


def majority_jump(cluster):
    world, error_ms = cluster.world, _jump_ms(cluster.world)
    world.mark("every clock jumps", f"to {error_ms:,} ms")
    for node in cluster.nodes:
        world.clock_errors_ms[node.host] = error_ms
    yield 2
    if cluster.hosts == "one":
        cluster.set_clock()


class Lifetimes:
    """No row goes before its time, and a short one goes in the end."""

    KEYS = range(2, 100)

    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self._keys = [key for key in self.KEYS if key not in Registers.KEYS]
        self._lives_until = {}  # By position: at least until then.
        self._short = set()
        cluster.on_deletion = self._deleted

    def activities(self):
        return [self._work]

    def _work(self, client):
        random, table = self._world.random, self._cluster.table
        random.shuffle(self._keys)
        while self._cluster.is_working and self._keys:
            key, ttl_ms = self._keys.pop(), random.choice([MONTH_MS, 4_000])
            position, body = encode_row(table.schema, {"key": key})
            self._lives_until[position] = self._world.now + ttl_ms / 1000 - MARGIN_S
            write = Write(0, position, Kind.PUT, body, ttl_ms=ttl_ms)
            (verdict,) = yield from client.write(table, [write])
            if isinstance(verdict, Outcome) and ttl_ms < MONTH_MS:
                self._short.add(key)
            yield random.expovariate(1 / 0.2)

    def _deleted(self, position):
        if position in self._lives_until:
            self._world.mark("row expired")
            if (early_s := self._lives_until[position] - self._world.now) > 0:
                raise SimulationFailure(f"a row went {early_s:,.0f} s before its time")

    def final_activity(self, client):
        yield 4 + MARGIN_S

    def check(self):
        for node in self._cluster.nodes:
            rows = node.core.store.items(*sections.ROWS.keys)
            if late := self._short & {fields_of(stored)["key"] for _, stored in rows}:
                raise SimulationFailure(f"rows outlived their time on {node.name}: {late}")


class ClockSimulation(Simulation):
    """One machine's clock is wrong, and nothing changes. Idempotency records go on time."""

    FAULTS = (
        controller_leap,
        node_leap,
        restart_of_everything,
        reboot_of_everything,
        faults.crash,
        faults.pause,
        faults.controller_change,
    )
    JUMP, WORKLOADS = staticmethod(clock_jump), (Lifetimes, Registers)

    def __init__(self, seed, faults=None, hosts=None, **options):
        self.on_deletion = lambda position: None
        super().__init__(seed, [self.JUMP], self.WORKLOADS, **options)
        random = self.world.random
        self.faults += random.sample(self.FAULTS, 2) if faults is None else faults
        self.hosts = hosts or ["one", "two", "each"][seed % 3]
        for node, host in zip(self.nodes, "xxyy", strict=False):
            node.host = {"one": "x", "two": host, "each": node.name}[self.hosts]
        self.faulty_host = self.router_host = random.choice(self.nodes).host
        if self.hosts != "each" or {controller_leap, node_leap} & {*self.faults}:
            self.reboots = 0  # A shared machine reboots whole, and a leap is fault enough.

    def set_clock(self):
        def step(info):
            if (chosen := info.members[0]).wall_ms:
                self.controller.submit(SetClock(chosen.name, chosen.wall_ms), lambda answer: None)

        self.controller.submit(GetClock(), step)

    def _found(self):
        super()._found()
        self.world.run_until(self.world.now + 1)  # Until each node has saved the time.

    def run(self):
        marks = super().run()
        with self._instrumented():
            self.world.run_until(self.world.now + RETENTION_S + 2 * MARGIN_S)
        for node in self.nodes:
            if kept := list(node.core.store.items(*sections.IDEMPOTENCY.keys)):
                raise SimulationFailure(f"{node.name} keeps {len(kept)} records past their time")
        if self.metadata.map.cluster.steps.time_ms:
            marks["time was stepped"] += 1
        return marks

    def _instrumented(self):
        stack, world, made_at = super()._instrumented(), self.world, {}
        commit_through, forget = Copy.commit_through, IdempotencyRecords._forget
        new_request_id = SimulatedClient.new_request_id

        def watched_commit(copy, index):
            entries = copy.log.between(copy.progress.commit, max(index, copy.progress.commit))
            commit_through(copy, index)
            for entry in entries:
                for position, stored, _ in (
                    decode_effect(entry.payload).rows if entry.payload else ()
                ):
                    if stored is None:
                        self.on_deletion(position)

        def dated_request_id(client):
            made_at[request_id := new_request_id(client)] = world.now
            return request_id

        def watched_forget(kept, key):
            age_s = world.now - made_at.get(key[len(sections.IDEMPOTENCY.prefix) :], -RETENTION_S)
            if age_s < RETENTION_S - MARGIN_S:
                raise SimulationFailure(f"a record went before its time, after {age_s:.1f} s")
            forget(kept, key)

        for owner, name, value in [
            (Copy, "commit_through", watched_commit),
            (SimulatedClient, "new_request_id", dated_request_id),
            (IdempotencyRecords, "_forget", watched_forget),
            (idempotency, "OUTCOME_RETENTION_MS", RETENTION_S * 1000),
            (admission, "OUTCOME_RETENTION_MS", RETENTION_S * 1000),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        return stack


class SteppedExpiry(Expiry):
    """After a step of years, only its check that no row comes back still holds."""

    def activities(self):
        return [self._work] * 3

    def final_activity(self, client):
        yield 0


class StepSimulation(ClockSimulation):
    """Cluster time steps by years, both ways. Writes go on, take effect once, and are remembered
    for as long as ever. No expired row comes back.
    """

    FAULTS = (restart_of_everything, faults.crash, faults.bad_network, faults.controller_change)
    JUMP, WORKLOADS = staticmethod(majority_jump), (SteppedExpiry, Registers)

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reboots = 0  # If all reboot with their clocks ahead, that passes for a long outage.
