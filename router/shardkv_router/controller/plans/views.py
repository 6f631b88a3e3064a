"""What an operator is told of a plan."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain, repeat

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import NEW_LAYOUT, MoveInfo, PlanBrief, PlanInfo, PlanProgress
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.plans.registry import Plan, PlanRegistry
from shardkv_router.controller.plans.runner import (
    COPIES_MAX,
    COPIES_TO_A_NODE_MAX,
    MoveStatus,
    Runner,
)
from shardkv_router.controller.plans.wording import warnings_of, work_of

PROPOSALS_NAMED_MAX = 5
_REKEY_COST = 1.25  # Its backfill falls short of its rate, and is followed by a check.
_COPY_S = 0.05  # What the least of copies takes, in messages and checkpoints.
_ENDING_S = 0.4
_SPEED_SAMPLES = 12


class Views:
    def __init__(
        self,
        cluster_map: ClusterMap,
        liveness: Liveness,
        registry: PlanRegistry,
        runner_of: Callable[[Plan], Runner],
    ) -> None:
        self._map = cluster_map
        self._liveness = liveness
        self._registry = registry
        self._runner_of = runner_of
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SPEED_SAMPLES)
        self._sampled_rate = 0  # A speed says nothing of how the plan will run at another.

    def sample_speed(self) -> None:
        plan = self._registry.under_way
        if plan and plan.state == "running":
            if plan.rate != self._sampled_rate:
                self._samples.clear()
                self._sampled_rate = plan.rate
            copied = sum(move.copied_bytes for move in self._moves(plan))
            self._samples.append((self._liveness.clock, copied))
        else:
            self._samples.clear()

    def briefs(self) -> list[PlanBrief]:
        """The plan under way, or else the latest proposals that would do anything, newest first."""
        registry = self._registry
        proposed = [
            plan
            for plan in reversed(registry.plans.values())
            if plan.state == "proposed" and (plan.pages or plan.drain)
        ][:PROPOSALS_NAMED_MAX]
        return [
            PlanBrief(
                id=plan.id,
                state=plan.state,
                reason=plan.reason,
                moves=sum(len(step.moves) for step in registry.steps(plan)),
                bytes=plan.forecast.moved_bytes,
                replaces=list(map(self._liveness.name, plan.replaces)),
            )
            for plan in ([registry.under_way] if registry.under_way else proposed)
        ]

    def info(self, plan: Plan) -> PlanInfo:
        listed, drained = list(self._moves(plan)), list(map(self._liveness.name, plan.drain))
        return PlanInfo(
            id=plan.id,
            state=plan.state,
            reason=plan.reason,
            outcome=plan.outcome,
            by=plan.by,
            drain=drained,
            rate=plan.rate,
            proposed_by=plan.proposed_by,
            proposed_at=plan.proposed_at,
            approved_by=plan.approved_by,
            approved_at=plan.approved_at,
            ended_at=plan.ended_at,
            forecast=plan.forecast,
            progress=self._progress(plan, listed),
            moves=listed,
            work=work_of(plan, len(listed), drained),
            warnings=[] if plan.has_ended else list(warnings_of(plan, self._map, drained)),
            table=listed[0].table if plan.rekey else None,
        )

    def _progress(self, plan: Plan, listed: list[MoveInfo]) -> PlanProgress:
        copied = sum(move.copied_bytes for move in listed)
        speed = 0.0
        if plan.state == "running" and plan.rate == self._sampled_rate and len(self._samples) > 1:
            (then, first), (now, last) = self._samples[0], self._samples[-1]
            speed = max(last - first, 0) / max(now - then, 0.1)
        blocked = [move.blocked for move in listed]
        if plan.is_under_way:
            blocked += self._runner_of(plan).other_obstacles(plan)
        blocked = list(dict.fromkeys(filter(None, blocked)))
        expected = plan.rate / _REKEY_COST if plan.rekey else plan.rate
        seconds_left = (plan.forecast.moved_bytes - copied) / (min(speed, expected) or expected)
        if listed and not plan.rekey:
            seconds_left = max(seconds_left, _turns(listed) * _COPY_S) + _ENDING_S
        return PlanProgress(
            moves_done=sum(move.state == "done" for move in listed),
            copied_bytes=copied,
            bytes_per_s=round(speed),
            seconds_left=round(seconds_left, 1)
            if plan.state in ("proposed", "running") and not blocked
            else None,
            blocked=blocked,
        )

    def _moves(self, plan: Plan) -> Iterator[MoveInfo]:
        name = self._liveness.name
        moves = [(step, move) for step in self._registry.steps(plan) for move in step.moves]
        seen = self._runner_of(plan).observe(plan) if plan.is_under_way else _as_recorded(plan)
        for (step, move), (state, copied, blocked) in zip(moves, seen, strict=False):
            target = NEW_LAYOUT if plan.rekey else move.target and name(move.target)
            size = step.size if target else 0
            yield MoveInfo(
                table=step.table,
                partition=step.partition,
                source=move.source and name(move.source),
                target=target,
                bytes=size,
                state=state,
                copied_bytes=size if state in ("switching", "done") else min(copied, size),
                blocked=blocked,
            )


def _turns(listed: list[MoveInfo]) -> float:
    """How many copies must yet be made one after another."""
    left = Counter(move.target for move in listed if move.target and move.state != "done")
    return max(left.total() / COPIES_MAX, max(left.values(), default=0) / COPIES_TO_A_NODE_MAX)


def _as_recorded(plan: Plan) -> Iterator[MoveStatus]:
    """For a plan that has not begun, or has ended. The iterator is endless."""
    for is_made in chain(plan.completed, repeat(plan.state == "done")):
        yield MoveStatus("done" if is_made else "cancelled" if plan.has_ended else "waiting")
