"""Making plans, on request or unasked, and the auto policy that approves the controller's own."""

from contextlib import suppress
from datetime import datetime, timedelta

from msgspec.structs import replace

from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.plans import CONTROLLER
from shardkv_proto.records import StorageId
from shardkv_router.controller.draft import Draft
from shardkv_router.controller.planner import Census, Disk, Goal, Step, design
from shardkv_router.controller.plans.archive import Archive, Plan
from shardkv_router.controller.plans.staleness import what_changed
from shardkv_router.controller.plans.triggers import UNEVEN, reasons_to_plan
from shardkv_router.controller.roster import Roster
from shardkv_router.controller.settings import Settings
from shardkv_router.controller.sizing import Sizing
from shardkv_router.controller.statistics import Statistics

RETRY_S = 30.0  # Before planning again for a reason that no plan could help with.
RESPITE = timedelta(hours=1)  # After an operator has cancelled a plan.
_REASONS_NAMED_MAX = 4


class Proposals:
    def __init__(
        self,
        cluster_map: ClusterMap,
        roster: Roster,
        statistics: Statistics,
        sizing: Sizing,
        archive: Archive,
        settings: Settings,
    ) -> None:
        self._map = cluster_map
        self._roster = roster
        self._statistics = statistics
        self._sizing = sizing
        self._archive = archive
        self._settings = settings
        self._in_vain = ("", 0.0)  # The last reason that no plan could help with, and when.

    def long_dead(self) -> list[StorageId]:
        roster, grace_s = self._roster, self._settings.dead_after_s
        return [node.id for node in roster.nodes() if roster.down_for(node.id) > grace_s]

    def make(
        self, draft: Draft, goal: Goal, now: datetime, *, token: str, who: str, reason: str = ""
    ) -> None:
        census = self._census()
        asked = f"to even out {goal.by}, on request"
        reason = reason or _joined([r for r in reasons_to_plan(census) if r != UNEVEN]) or asked
        plan, steps = self._draw_up(census, goal, reason, now)
        self._archive.add(draft, replace(plan, token=token, proposed_by=who), steps)

    def mark_stale(self, draft: Draft, plan: Plan, now: datetime) -> None:
        if plan.state == "proposed" and not draft.full:
            steps = self._archive.steps(plan)
            if changed := what_changed(self._map, self._roster, plan, steps):
                self._archive.put(draft, plan.become("stale", now, changed))

    def review(self, draft: Draft, now: datetime) -> None:
        """Due after each round of statistics."""
        plans = list(self._archive.plans.values())
        for plan in plans:
            self.mark_stale(draft, plan, now)
        if draft.changes or self._archive.under_way:
            return
        census = self._census()
        reason = _joined(reasons_to_plan(census))
        ran = [plan for plan in plans if plan.approved_at]
        if not reason or (reason == UNEVEN and ran and ran[-1].by == "load"):
            return  # Evening out the load may well leave the sizes uneven.
        cancelled = [
            plan
            for plan in plans
            if plan.state == "cancelled" and plan.ended_at and now - plan.ended_at < RESPITE
        ]
        own = [plan for plan in plans if not plan.token and plan.reason == reason]
        if own and own[-1].state == "proposed":
            if not any(plan.approved_at for plan in cancelled):
                self._approve_if_due(draft, own[-1], now)
        elif not (own and own[-1] in cancelled):
            self._propose(draft, census, reason, now)

    def _propose(self, draft: Draft, census: Census, reason: str, now: datetime) -> None:
        clock, (tried, tried_at) = self._roster.clock, self._in_vain
        if reason == tried and clock - tried_at < RETRY_S:
            return
        with suppress(InvalidRequest):
            plan, steps = self._draw_up(census, Goal(), reason, now)
            if any(step.moves for step in steps):
                self._archive.add(draft, plan, steps)
                return
        self._in_vain = reason, clock

    def _approve_if_due(self, draft: Draft, plan: Plan, now: datetime) -> None:
        """When many nodes look dead, the fault is more likely the network's, or our own."""
        nodes, grace_s = self._roster.nodes(), self._settings.approve_after_s
        waited_s = min((now - plan.proposed_at).total_seconds(), self._roster.clock)
        is_calm = 3 * sum(node.state != "up" for node in nodes) <= len(nodes)
        if self._archive.policy == "auto" and waited_s >= grace_s and is_calm:
            approved = replace(plan, approved_by="the auto policy", approved_at=now)
            self._archive.put(draft, approved.become("running", now))

    def _draw_up(
        self, census: Census, goal: Goal, reason: str, now: datetime
    ) -> tuple[Plan, list[Step]]:
        steps, forecast = design(census, goal)
        sources = {move.source for step in steps for move in step.moves}
        lost = [n.id for n in census.nodes if n.state == "retired" or n.id in census.long_dead]
        plan = Plan(
            id=self._archive.next_id,
            token="",
            reason=reason,
            by=goal.by,
            nodes=tuple(node.id for node in self._roster.nodes()),
            drain=goal.drain,
            replaces=tuple(node for node in lost if node in sources),
            alter=goal.alter,
            forecast=forecast,
            proposed_by=CONTROLLER,
            proposed_at=now,
        )
        return plan, steps

    def _census(self) -> Census:
        nodes = (member.node for member in self._roster.members.values())
        return Census(
            nodes=sorted(nodes, key=lambda node: (node.name, node.id)),
            tables=[(t, self._map.partitions_of(t)) for _, t in sorted(self._map.tables.items())],
            usage=self._statistics.usage,
            disks={
                node: Disk(report.disk_bytes, report.used_bytes, report.free_bytes)
                for node, report in self._statistics.reports.items()
            },
            middles=self._sizing.middles,
            long_dead=frozenset(self.long_dead()),
        )


def _joined(reasons: list[str]) -> str:
    more = len(reasons) - _REASONS_NAMED_MAX
    return "; ".join(reasons[:_REASONS_NAMED_MAX]) + (f"; and {more} more" if more > 0 else "")
