"""An operator who splits, merges and moves the workloads' partitions for as long as a run lasts."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from random import Random

from shardkv import ConditionFailed, Database, Error, NotFound, OutcomeUnknown, Unavailable
from shardkv_proto import admin
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import RATE_DEFAULT, PlanInfo
from shardkv_proto.records import Partition, Table

WHO = "chaos"
PAUSE_SECONDS = 0.15
SLOW_RATE = 10_000  # At which a move lasts long enough for a fault to meet it.
FINISH_SECONDS = 60.0
TABLE_PARTITIONS_MAX = 16
SAMPLE_ROWS = 100

_REFUSALS = ConditionFailed, NotFound, Unavailable, OutcomeUnknown


class Operator:
    """Faults and its own earlier commands get many of its commands refused, which is no matter."""

    def __init__(self, db: Database, read_map: Callable[[], ClusterMap], random: Random) -> None:
        self._db = db
        self._read_map = read_map
        self._random = random
        self._made: dict[int, int] = {}  # The partitions that it has seen made, and from how many.
        self._plans: dict[int, PlanInfo] = {}

    def step(self) -> None:
        for action in (self._reshape, self._steer):
            with suppress(*_REFUSALS):
                action()

    def finish(self, patient: Database) -> dict[str, int]:
        """In a healed cluster every plan must end well. Returns what was done in all."""
        self._db = patient
        deadline = time.monotonic() + FINISH_SECONDS
        while plan := self._under_way():
            if time.monotonic() > deadline:
                raise Error(f"plan {plan.id} is stranded: {plan.progress}")
            with suppress(ConditionFailed):  # It has just ended.
                self._db.admin(admin.SteerPlan(plan.id, "resume", WHO, RATE_DEFAULT))
            time.sleep(PAUSE_SECONDS)
        for plan in self._plans.values():
            if plan.state == "failed":
                raise Error(f"plan {plan.id} failed: {plan.outcome}")
        self._notice(self._read_map())
        parents = list(self._made.values())
        return {
            "moves": sum(plan.progress.moves_done for plan in self._plans.values()),
            "splits": parents.count(1),
            "merges": parents.count(2),
        }

    def _reshape(self) -> None:
        map, random = self._read_map(), self._random
        self._notice(map)
        dynamic = [t for _, t in sorted(map.tables.items()) if t.partitioning.policy == "dynamic"]
        if not dynamic:
            return
        table = random.choice(dynamic)
        partitions = map.partitions_of(table)
        # An index is split by its workload, which knows what its entries are.
        if not table.index_of and random.randrange(TABLE_PARTITIONS_MAX) >= len(partitions):
            self._split(table)
        elif len(partitions) > 1:
            self._merge(table, random.choice(partitions[:-1]))

    def _notice(self, map: ClusterMap) -> None:
        for partition in map.partitions.values():
            if partition.parents:
                self._made[partition.parents[0].id] = len(partition.parents)

    def _split(self, record: Table) -> None:
        table = self._db.table(record.name)
        page = table.scan_page(limit=SAMPLE_ROWS, reverse=self._random.random() < 0.5)
        if page.rows:
            row, schema = self._random.choice(page.rows), table.schema
            key = [row[column.name] for column in (*schema.hashed, *schema.ordered)]
            self._db.admin(admin.SplitPartition(table.name, schema.position(key)))

    def _merge(self, table: Table, partition: Partition) -> None:
        """Neighbours that lie apart get a plan instead, which `_steer` may approve."""
        self._db.admin(admin.MergePartition(table.name, partition.id, secrets.token_hex(8), WHO))

    def _steer(self) -> None:
        random = self._random
        if plan := self._under_way():
            commands = {
                admin.SteerPlan(plan.id, "resume", WHO): 10,
                admin.SteerPlan(plan.id, "throttle", WHO, RATE_DEFAULT): 3,
                admin.SteerPlan(plan.id, "pause", WHO): 2,
                admin.SteerPlan(plan.id, "cancel", WHO): 1,
            }
            self._db.admin(random.choices(list(commands), list(commands.values()))[0])
            return
        plan = self._plans[max(self._plans)] if self._plans else None
        if not plan or plan.state != "proposed":
            by_load = random.random() < 0.5
            plan = self._db.admin(
                admin.MakePlan(secrets.token_hex(8), WHO, by="load" if by_load else "size")
            )
        rate = random.choice([SLOW_RATE, RATE_DEFAULT])
        self._db.admin(admin.SteerPlan(plan.id, "approve", WHO, rate))

    def _under_way(self) -> PlanInfo | None:
        plans = self._db.admin(admin.ListPlans())
        self._plans.update((plan.id, plan) for plan in plans)
        return next((plan for plan in plans if plan.state in ("running", "paused")), None)
