"""One seeded run of the production cores: work under faults, then heal, then demand progress."""

from contextlib import ExitStack
from itertools import count
from unittest.mock import patch

from shardkv.internal import retry
from shardkv_proto.admin import CreateTable
from shardkv_proto.encoding.schema import Schema
from shardkv_router.controller import Settings
from shardkv_router.controller.catalog import tables
from shardkv_server.core.node import Node
from shardkv_server.core.partition import idempotency, scrubber
from shardkv_server.core.replication import learner, seal
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.takeover import Takeover
from shardkv_server.core.requests import admission
from shardkv_server.core.storage import store, wal
from tests.simulation.clients import SimulatedClient
from tests.simulation.control import Metadata, SimulatedController
from tests.simulation.faults import FAULTS, ambush
from tests.simulation.invariants import Invariants
from tests.simulation.nodes import SimulatedNode
from tests.simulation.operations import OPERATIONS, see_plans_through
from tests.simulation.workloads import WORKLOADS
from tests.simulation.world import SimulationFailure, World

PATIENCE_SECONDS = 60


class Simulation:
    fault_s = 9  # For how long faults keep beginning.

    def __init__(self, seed, faults=None, workloads=WORKLOADS, trace=False, operations=None):
        """Given its faults, a run has only the operations that it is given too."""
        self.world = world = World(seed, trace)
        # A few kinds of fault at a time find more than all of them at once, which only stall it.
        self.faults = faults or world.random.sample(FAULTS, world.random.randint(2, 7))
        if operations is None and not faults:
            operations = world.random.sample(OPERATIONS, world.random.randint(0, 4))
        self.operations = operations or []
        self.settings = Settings(dead_after_s=2, merge_after_s=1)
        self.ambush = None  # Called with each step of a move or split, as it is recorded.
        self.by_id, self.controllers, self.clients = {}, {}, []
        self.turn_s = world.random.choice([0, 0.002])  # Between an event and its flush, at most.
        self.forgetful = set()  # Storage ids whose disks have gone back in time.
        self.reboots = 0.5  # The chance that a node's machine has restarted with it.
        self.router_host = None  # By default, each controller has its own.
        self.stream_numbers = count()
        self.metadata = Metadata(self)
        self.invariants = Invariants(self)
        self.on_map = self.invariants.on_map
        self.nodes = [SimulatedNode(self, name) for name in "abcd"[: world.random.randint(3, 4)]]
        if world.chance(0.5):
            self.nodes[-1].host = self.nodes[2].host
        self.workloads = [workload(self) for workload in workloads]
        self.is_working = True
        self._spare_disks = 1
        self._unfinished = 0

    @property
    def controller(self):
        return self.controllers[f"controller{self.metadata.term}"]

    @property
    def table(self):
        return self.metadata.map.tables["t"]

    def spend_a_disk(self):
        """The promise covers the loss of one."""
        self._spare_disks -= 1
        return self._spare_disks >= 0

    def run(self):
        """Returns a count of what happened. Raises if any check fails."""
        with self._instrumented():
            self._found()
            self._work_under_faults()
            self._wait(lambda: "work is unfinished" if self._unfinished else "")
            self._finish_plans()
            self._wait(self.invariants.unsettled)
            for workload in self.workloads:
                self._start(workload.final_activity).timeout_s = PATIENCE_SECONDS / 4
            self._wait(lambda: "work is unfinished" if self._unfinished else "")
            self._wait(self.invariants.unsettled)
            for workload in self.workloads:
                workload.check()
        if self._spare_disks == 1 and self.world.marks["copy out of service"]:
            raise SimulationFailure("a copy left service, though no disk did anything wrong")
        return self.world.marks

    def _instrumented(self):
        """Watch commits, and shrink limits until a short run reaches them."""
        random, invariants, world = self.world.random, self.invariants, self.world
        commit_through, begin_copying = Copy.commit_through, Copy.begin_copying
        on_promise = Takeover.on_promise

        def watched_commit(copy, index):
            entries = copy.log.between(copy.progress.commit, max(index, copy.progress.commit))
            commit_through(copy, index)
            invariants.on_commit(copy, entries)

        def watched_copying(copy, *start):
            world.mark("copied afresh", f"partition {copy.record.id} to {copy.runtime.id}")
            begin_copying(copy, *start)

        def watched_promise(takeover, node, promise):
            copy = takeover._copy
            members = [n for n in copy.record.in_sync if n != copy.runtime.id]
            if (
                copy.runtime.id in self.forgetful
                and not promise.is_complete
                and node not in members
            ):
                return  # All that could vouch for it have failed too, which no promise covers.
            on_promise(takeover, node, promise)

        def break_down(node, replica, error):
            raise error  # Among peers that tell the truth, it is a bug.

        self.retention_ms = retention_ms = random.choice([1_500, 120_000])
        stack = ExitStack()
        for owner, name, value in [
            (Copy, "commit_through", watched_commit),
            (Copy, "begin_copying", watched_copying),
            (Takeover, "on_promise", watched_promise),
            (Node, "_contain", break_down),
            (tables, "SPLIT_BYTES_MIN", 1),
            (retry, "PAUSE_SECONDS_MIN", 0.008),  # Shorter ones would only make runs take longer.
            (retry, "PAUSE_SECONDS_MAX", 0.16),
            (wal, "SEGMENT_BYTES", random.choice([500, 3_000, 1 << 20])),
            (scrubber, "STEP_ITEMS", random.choice([3, 250])),
            (learner, "PAGE_BYTES", random.choice([60, 1 << 20])),
            (seal, "LIGHT_BYTES", 1_000),
            (store, "RUN_ITEMS_MIN", 2),
            (idempotency, "OUTCOME_RETENTION_MS", retention_ms),
            (admission, "OUTCOME_RETENTION_MS", retention_ms),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        return stack

    def _found(self):
        SimulatedController(self)
        self._wait(lambda: "" if self.metadata.map.cluster else "there is no cluster", step_s=0.02)
        for node in self.nodes:
            node.start()
        nodes = self.metadata.map.nodes
        self._wait(lambda: "" if len(nodes) == len(self.nodes) else "a node has not joined")
        steadies = [node.core.clock for node in self.nodes]
        self._wait(lambda: "" if all(s.is_told for s in steadies) else "a node lacks the time")
        self.controller.submit(self._table_order(), lambda answer: None)
        self._wait(lambda: "" if self.metadata.map.tables else "there is no table", step_s=0.005)

    def _table_order(self):
        schema = Schema.parse(range="key:int")
        split_at = [schema.prefix([key]) for key in (40, 70)][: self.world.random.randint(0, 2)]
        splits_itself = self.operations and self.world.chance(0.3)
        return CreateTable(
            "t",
            schema,
            "token",
            split_bytes=150 if splits_itself else None,
            split_at=tuple(split_at),
        )

    def _work_under_faults(self):
        world = self.world
        for workload in self.workloads:
            for activity in workload.activities():
                self._start(activity)
        if self.operations:
            world.spawn(self._counted(self._operate()))
        end, mean_gap_s = world.now + self.fault_s, world.random.choice([0.3, 0.8, 1.5])
        while (moment := world.now + world.random.expovariate(1 / mean_gap_s)) < end:
            world.run_until(moment)
            world.spawn(self._counted(world.random.choice(self.faults)(self)))
        world.run_until(end)
        self.is_working = False

    def _operate(self):
        world = self.world
        while self.is_working:
            if world.chance(0.4):
                self.ambush = ambush(self)
            world.spawn(self._counted(world.random.choice(self.operations)(self)))
            yield world.random.expovariate(1 / 1.5)
        self.ambush = None

    def strike(self, steps, delay_s=0.01):
        self.world.after(
            self.world.random.uniform(0, delay_s), self.world.spawn, self._counted(steps)
        )

    def _finish_plans(self):
        def finish():
            for plan in (yield from see_plans_through(self)):
                self.world.mark(f"plan ended {plan.state}")
                if plan.state == "failed" and not self.world.marks["wiped disk"]:
                    raise SimulationFailure(f"plan {plan.id} failed: {plan.outcome}")

        self.world.spawn(self._counted(finish()))
        self._wait(lambda: "a plan is unfinished" if self._unfinished else "")

    def _start(self, activity):
        client = SimulatedClient(self, f"client{len(self.clients)}")
        self.clients.append(client)
        client.later(0, client.run, self._counted(activity(client)))
        return client

    def _counted(self, steps):
        self._unfinished += 1

        def counted():
            yield from steps
            self._unfinished -= 1

        return counted()

    def _wait(self, lacking, step_s=0.2):
        deadline = self.world.now + PATIENCE_SECONDS
        while reason := lacking():
            if self.world.now > deadline:
                raise SimulationFailure(f"no progress in {PATIENCE_SECONDS} s: {reason}")
            self.world.run_until(self.world.now + step_s)
