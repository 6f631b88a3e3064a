"""Making plans, on request or unasked, and the auto policy that approves the controller's own.

A large plan takes seconds to design, and no failover may wait for that. So the driver designs it
in the background, from a snapshot. If the cluster changes meanwhile, it goes stale like any other.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import CONTROLLER
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import StorageId
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.sizing import Sizing
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import ClusterModel, DiskSpace, Goal, Step, design
from shardkv_router.controller.plans.colocation import ColocationCheck
from shardkv_router.controller.plans.registry import Plan, PlanRegistry
from shardkv_router.controller.plans.staleness import first_few, what_changed
from shardkv_router.controller.plans.triggers import (
    CROWDED,
    UNEVEN,
    is_worth_balancing,
    reasons_to_plan,
)
from shardkv_router.controller.settings import Settings

RETRY_S = 30.0  # Before planning again for a reason that no plan could help with.
_RETRY_PARTITIONS_PER_S = 30  # A larger cluster takes longer to plan, so it is tried less often.
CANCEL_PAUSE = timedelta(hours=1)  # For so long, an operator's cancel holds the controller back.
_REASONS_NAMED_MAX = 4

_Design: TypeAlias = tuple[Plan, list[Step]]
# Like `Executor.submit`.
RunInBackground: TypeAlias = Callable[[Callable[[], _Design]], Future[_Design]]


def run_inline(work: Callable[[], _Design]) -> Future[_Design]:
    """For a driver whose clock stands still while the core works."""
    future: Future[_Design] = Future()
    try:
        future.set_result(work())
    except InvalidRequest as error:
        future.set_exception(error)
    return future


class _Job(NamedTuple):
    token: str  # Empty for the controller's own.
    design: Future[_Design]


class Proposals:
    def __init__(
        self,
        cluster_map: ClusterMap,
        liveness: Liveness,
        statistics: Statistics,
        sizing: Sizing,
        registry: PlanRegistry,
        settings: Settings,
        background: RunInBackground,
    ) -> None:
        self._map = cluster_map
        self._liveness = liveness
        self._statistics = statistics
        self._sizing = sizing
        self._registry = registry
        self._settings = settings
        self._background = background
        self.colocation = ColocationCheck(cluster_map, liveness)
        self._job: _Job | None = None
        self._fruitless = ("", 0.0)  # The last reason that has led to no plan so far, and when.

    @property
    def is_designing(self) -> bool:
        """Then the next plan's id is taken."""
        return self._job is not None

    def long_dead(self) -> list[StorageId]:
        liveness, grace_s = self._liveness, self._settings.dead_after_s
        return [node.id for node in liveness.nodes() if liveness.down_for(node.id) > grace_s]

    def review_colocation(self) -> None:
        plan = self._registry.under_way
        self.colocation.review(self.long_dead(), plan.drain if plan else ())

    def make(
        self, edit: Edit, goal: Goal, now: datetime, *, token: str, who: str, reason: str = ""
    ) -> None:
        """To be called until the plan is in the registry. Plans are designed one at a time."""
        if self._job is None:
            self.review_colocation()
            cluster = self._model()
            reason = reason or self._reason(cluster)
            if reason in ("", UNEVEN):
                reason = f"to even out {goal.by}, on request"
            self._begin(cluster, goal, reason, now, token, who)
        if self._job and self._job.token == token:
            self._collect(edit)

    def advance(self, edit: Edit) -> None:
        """Store a plan that nobody is waiting for."""
        with suppress(InvalidRequest):
            self._collect(edit)

    def _begin(
        self, cluster: ClusterModel, goal: Goal, reason: str, now: datetime, token: str, who: str
    ) -> None:
        work = partial(_make_plan, self._registry.next_id, cluster, goal, reason, now, token, who)
        self._job = _Job(token, self._background(work))

    def _collect(self, edit: Edit) -> None:
        if (job := self._job) and job.design.done():
            self._job = None
            plan, steps = job.design.result()
            if job.token:
                self._registry.add(edit, plan, steps)
            elif any(step.moves for step in steps) and (
                plan.reason != UNEVEN or is_worth_balancing(plan.forecast)
            ):
                self._registry.add(edit, plan, steps)
                self._fruitless = "", 0.0

    def mark_stale(self, edit: Edit, plan: Plan, now: datetime) -> None:
        if plan.state == "proposed" and not edit.full:
            steps = self._registry.steps(plan)
            if changed := what_changed(self._map, self._liveness, plan, steps):
                self._registry.put(edit, plan.become("stale", now, changed))

    def review(self, edit: Edit, now: datetime) -> None:
        """Due after each round of statistics."""
        self.review_colocation()
        plans = list(self._registry.plans.values())
        for plan in plans:
            self.mark_stale(edit, plan, now)
        if edit.changes or self._registry.under_way or self._job:
            return
        cluster = self._model()
        reason = self._reason(cluster)
        ran = [plan for plan in plans if plan.approved_at]
        if not reason or (reason == UNEVEN and ran and ran[-1].by == "load"):
            return  # Balancing the load may well leave the sizes uneven.
        cancelled = [
            plan
            for plan in plans
            if plan.state == "cancelled" and plan.ended_at and now - plan.ended_at < CANCEL_PAUSE
        ]
        own = [plan for plan in plans if not plan.token and plan.reason == reason]
        if own and own[-1].state == "proposed":
            if not any(plan.approved_at for plan in cancelled):
                self._approve_if_due(edit, own[-1], now)
        elif not (own and own[-1] in cancelled):
            self._propose(edit, cluster, reason, now)

    def _propose(self, edit: Edit, cluster: ClusterModel, reason: str, now: datetime) -> None:
        if reason == CROWDED and not self.colocation.is_settled:
            return  # The first node of a host to return would be given the share of them all.
        clock, (tried, tried_at) = self._liveness.clock, self._fruitless
        retry_s = max(RETRY_S, len(self._map.partitions) / _RETRY_PARTITIONS_PER_S)
        if reason == tried and clock - tried_at < retry_s:
            return
        self._fruitless = reason, clock
        self._begin(cluster, Goal(), reason, now, "", CONTROLLER)
        self.advance(edit)

    def _approve_if_due(self, edit: Edit, plan: Plan, now: datetime) -> None:
        """When many nodes look dead, the fault is more likely the network's, or our own."""
        nodes, grace_s = self._liveness.nodes(), self._settings.approve_after_s
        waited_s = min((now - plan.proposed_at).total_seconds(), self._liveness.clock)
        is_calm = 3 * sum(node.state != "up" for node in nodes) <= len(nodes)
        if self._registry.policy == "auto" and waited_s >= grace_s and is_calm:
            approved = replace(plan, approved_by="the auto policy", approved_at=now)
            self._registry.put(edit, approved.become("running", now))

    def _reason(self, cluster: ClusterModel) -> str:
        reasons = reasons_to_plan(cluster, is_crowded=bool(self.colocation.partitions))
        return first_few(reasons, _REASONS_NAMED_MAX)

    def _model(self) -> ClusterModel:
        return ClusterModel(
            nodes=self._liveness.all_nodes(),
            tables=[
                (table, tuple(self._map.partitions_of(table)))
                for _, table in sorted(self._map.tables.items())
            ],
            usage=self._statistics.usage,
            disks={
                node: DiskSpace(report.disk_bytes, report.used_bytes, report.free_bytes)
                for node, report in self._statistics.reports.items()
            },
            middles=dict(self._sizing.middles),
            long_dead=frozenset(self.long_dead()),
        )


def _make_plan(
    id: int, cluster: ClusterModel, goal: Goal, reason: str, now: datetime, token: str, who: str
) -> _Design:
    steps, forecast = design(cluster, goal)
    sources = {move.source for step in steps for move in step.moves}
    lost = [n.id for n in cluster.nodes if n.state == "retired" or n.id in cluster.long_dead]
    plan = Plan(
        id=id,
        token=token,
        reason=reason,
        by=goal.by,
        nodes=tuple(node.id for node in cluster.nodes if node.state != "retired"),
        drain=goal.drain,
        replaces=tuple(node for node in lost if node in sources),
        alter=goal.alter,
        forecast=forecast,
        proposed_by=who,
        proposed_at=now,
    )
    return plan, steps
