"""What an operator is told of a plan."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, repeat

from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.plans import MoveInfo, MoveState, PlanBrief, PlanInfo, PlanProgress
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.split_merge import SplitMerge, are_alike
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Move, Step
from shardkv_router.controller.plans import moves
from shardkv_router.controller.plans.registry import Plan, PlanRegistry
from shardkv_router.controller.plans.runner import parents_to_replace, partitions_in
from shardkv_router.controller.rekey.runner import RekeyRunner

_CHECKING_COST = 1.25  # Comparing checksums counts against the rate too.
_SPEED_SAMPLES = 12


class Views:
    def __init__(
        self,
        cluster_map: ClusterMap,
        liveness: Liveness,
        statistics: Statistics,
        split_merge: SplitMerge,
        registry: PlanRegistry,
        rekeys: RekeyRunner,
    ) -> None:
        self._rekeys = rekeys
        self._map = cluster_map
        self._liveness = liveness
        self._statistics = statistics
        self._split_merge = split_merge
        self._registry = registry
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SPEED_SAMPLES)

    def sample_speed(self) -> None:
        plan = self._registry.under_way
        if plan and plan.state == "running":
            copied = sum(move.copied_bytes for move in self._moves(plan))
            self._samples.append((self._liveness.clock, copied))
        else:
            self._samples.clear()

    def briefs(self) -> list[PlanBrief]:
        """The plan under way, or else the latest proposal that would do anything."""
        registry = self._registry
        proposed = [p for p in registry.plans.values() if p.state == "proposed" and p.pages]
        return [
            PlanBrief(
                id=plan.id,
                state=plan.state,
                reason=plan.reason,
                moves=sum(len(step.moves) for step in registry.steps(plan)),
                bytes=plan.forecast.moved_bytes,
                replaces=list(map(self._liveness.name, plan.replaces)),
            )
            for plan in ([registry.under_way] if registry.under_way else proposed[-1:])
        ]

    def info(self, plan: Plan) -> PlanInfo:
        listed = list(self._moves(plan))
        return PlanInfo(
            id=plan.id,
            state=plan.state,
            reason=plan.reason,
            outcome=plan.outcome,
            by=plan.by,
            drain=list(map(self._liveness.name, plan.drain)),
            rate=plan.rate,
            proposed_by=plan.proposed_by,
            proposed_at=plan.proposed_at,
            approved_by=plan.approved_by,
            approved_at=plan.approved_at,
            ended_at=plan.ended_at,
            forecast=plan.forecast,
            progress=self._progress(plan, listed),
            moves=listed,
        )

    def _progress(self, plan: Plan, listed: list[MoveInfo]) -> PlanProgress:
        copied = sum(move.copied_bytes for move in listed)
        speed = 0.0
        if plan.state == "running" and len(self._samples) > 1:
            (then, first), (now, last) = self._samples[0], self._samples[-1]
            speed = max(last - first, 0) / max(now - then, 0.1)
        blocked = [move.blocked for move in listed]
        if plan.is_under_way and not plan.rekey:
            blocked += map(self._obstacle_after_moves, self._registry.steps(plan))
        blocked = list(dict.fromkeys(filter(None, blocked)))
        expected = plan.rate / _CHECKING_COST
        seconds_left = (plan.forecast.moved_bytes - copied) / (min(speed, expected) or expected)
        return PlanProgress(
            moves_done=sum(move.state == "done" for move in listed),
            copied_bytes=copied,
            bytes_per_s=round(speed),
            seconds_left=round(seconds_left, 1)
            if plan.state in ("proposed", "running") and not blocked
            else None,
            blocked=blocked,
        )

    def _obstacle_after_moves(self, step: Step) -> str:
        parents = parents_to_replace(self._map, step)
        if parents and are_alike(parents) and not any(parent.copy_rates for parent in parents):
            return self._split_merge.obstacle(parents)
        for partition in partitions_in(self._map, step):
            if not moves.current(partition, step) and len(partition.in_sync) <= step.copies // 2:
                return f"too few copies are in sync for a quorum of {step.copies}"
        return ""

    def _moves(self, plan: Plan) -> Iterator[MoveInfo]:
        if plan.rekey:
            yield from self._rekeys.moves(plan)
            return
        completed = chain(plan.completed, repeat(plan.state == "done"))
        for step in self._registry.steps(plan):
            for move in step.moves:
                size = step.size if move.target else 0
                state: MoveState = "cancelled" if plan.has_ended else "waiting"
                copied, blocked = 0, ""
                if plan.is_under_way:
                    state, copied, blocked = self._observe(step, move)
                elif next(completed):
                    state = "done"
                yield MoveInfo(
                    table=step.table,
                    partition=step.partition,
                    source=move.source and self._liveness.name(move.source),
                    target=move.target and self._liveness.name(move.target),
                    bytes=size,
                    state=state,
                    copied_bytes=size if state in ("switching", "done") else min(copied, size),
                    blocked=blocked,
                )

    def _observe(self, step: Step, move: Move) -> tuple[MoveState, int, str]:
        """A move's state, its bytes so far and its obstacle, over all the partitions it covers."""
        states, copied, blocked = set(), 0, ""
        for partition in partitions_in(self._map, step):
            states.add(state := moves.state_of(partition, move))
            copy = self._statistics.copies.get((move.target or "", partition.id))
            copied += copy.bytes if copy and state != "waiting" else 0
            if move == moves.current(partition, step):
                blocked = blocked or moves.obstacle(self._liveness, partition, step, move)
        if len(states) > 1:
            return "copying", copied, blocked
        return next(iter(states), "done"), copied, blocked
