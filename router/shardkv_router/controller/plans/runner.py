"""The contract of a plan's runner, and the runner of plans that move copies.

A runner compares the plan with the map, and writes the next difference. It keeps nothing that it
could not work out again, so a new controller carries on wherever the last one stopped.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import MoveState, PlanState
from shardkv_proto.records import Partition, StorageId
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.split_merge import SplitMerge, are_alike, preferring
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Move, Step
from shardkv_router.controller.plans import moves
from shardkv_router.controller.plans.registry import Plan, PlanRegistry

COPIES_MAX = 32
COPIES_TO_A_NODE_MAX = 4
# Each copy under way is one more follower for its partition's writes. Two keep the rate up, unless
# together they take under a second of it.
_LARGE_COPIES_TO_A_NODE_MAX = 2
_HANDOVERS_A_WRITE_MAX = 16
_OUTCOME_CHARACTERS_MAX = 1_000

_Copy = tuple[Partition, StorageId]  # And its target.


class MoveStatus(NamedTuple):
    state: MoveState
    copied_bytes: int = 0
    blocked: str = ""


@dataclass
class Runner(ABC):
    _map: ClusterMap
    _liveness: Liveness
    _statistics: Statistics
    _registry: PlanRegistry

    @abstractmethod
    def advance(self, edit: Edit, plan: Plan, now: datetime) -> None:
        """Write the next change of a plan that is running or paused, if one is due."""

    @abstractmethod
    def observe(self, plan: Plan) -> Iterator[MoveStatus]:
        """How far each move of such a plan has got, in the order of its steps."""

    @abstractmethod
    def _roll_back(self, edit: Edit, plan: Plan, reason: str) -> bytes:
        """Undo what is half done. Returns `Plan.completed`."""

    def other_obstacles(self, plan: Plan) -> Iterable[str]:
        """What holds it up, besides its moves."""
        return ()

    def end(self, edit: Edit, plan: Plan, state: PlanState, now: datetime, outcome: str) -> None:
        """Cancel or fail a plan, and undo its unfinished work in the same write."""
        ended = plan.become(state, now, outcome[:_OUTCOME_CHARACTERS_MAX])
        if plan.is_under_way:
            completed = self._roll_back(edit, plan, f"plan {plan.id} is {state}")
            ended = replace(ended, completed=completed)
        self._registry.put(edit, ended)


def partitions_in(cluster_map: ClusterMap, step: Step) -> list[Partition]:
    """None if the table has been dropped."""
    layout = cluster_map.layout(step.layout)
    return layout.overlapping(step.start, step.end) if layout else []


def parents_to_replace(cluster_map: ClusterMap, step: Step) -> list[Partition]:
    """The one partition that a step has yet to split, or the two that it has yet to merge."""
    layout = cluster_map.layout(step.layout) if step.split or step.merge else None
    if layout is None:
        return []
    partition = layout.at(step.start)
    if partition.start == step.start:
        return [layout.before(step.start), partition] if step.merge else []
    return [partition] if step.split else []


@dataclass
class MoveRunner(Runner):
    _split_merge: SplitMerge
    # These two only save time.
    _unfinished: tuple[int, Sequence[Step]] = (0, ())  # Of which plan.
    _idle_at: tuple[int, int] | None = None  # The revision and the poll that gave nothing to do.

    def advance(self, edit: Edit, plan: Plan, now: datetime) -> None:
        moment = self._map.revision, self._statistics.polls
        if self._idle_at == moment:
            return
        known, steps = self._unfinished
        steps = steps if known == plan.id else self._registry.steps(plan)
        steps = [step for step in steps if not self._is_done(step)]
        self._unfinished = plan.id, steps
        if lost := self._lost_node(plan, steps):
            self.end(edit, plan, "failed", now, f"{lost} came back without its data")
        elif steps:
            self._work(edit, plan, steps)
        elif plan.state == "running" and not self._still_serving(plan):
            self._conclude(edit, plan, now)
        self._idle_at = None if edit.changes else moment

    def observe(self, plan: Plan) -> Iterator[MoveStatus]:
        return (self._status(s, move) for s in self._registry.steps(plan) for move in s.moves)

    def other_obstacles(self, plan: Plan) -> Iterable[str]:
        return map(self._obstacle_after_moves, self._registry.steps(plan))

    def _status(self, step: Step, move: Move) -> MoveStatus:
        """Over all the partitions that the step covers by now."""
        states, copied, blocked = set(), 0, ""
        for partition in partitions_in(self._map, step):
            states.add(state := moves.state_of(partition, move))
            copy = self._statistics.copies.get((move.target or "", partition.id))
            copied += copy.bytes + copy.history_bytes if copy and state != "waiting" else 0
            if move == moves.current(partition, step):
                blocked = blocked or moves.obstacle(self._liveness, partition, step, move)
        overall: MoveState = "copying" if len(states) > 1 else next(iter(states), "done")
        return MoveStatus(overall, copied, blocked)

    def _obstacle_after_moves(self, step: Step) -> str:
        parents = parents_to_replace(self._map, step)
        if parents and are_alike(parents) and not any(parent.copy_rates for parent in parents):
            return self._split_merge.obstacle(parents)
        for partition in partitions_in(self._map, step):
            if not moves.current(partition, step) and len(partition.in_sync) <= step.copies // 2:
                return f"fewer than a majority of its {step.copies} copies are in sync"
        return ""

    def _roll_back(self, edit: Edit, plan: Plan, reason: str) -> bytes:
        completed = []
        for step in self._registry.steps(plan):
            partitions = partitions_in(self._map, step)
            for index, old in enumerate(partitions):
                if old.copy_rates and (move := moves.current(old, step)):
                    partitions[index] = moves.abandon(self._liveness, old, move)
                    edit.revise(old, partitions[index], reason)
            completed += [
                all(moves.state_of(partition, move) == "done" for partition in partitions)
                for move in step.moves
            ]
        return bytes(completed)

    def _still_serving(self, plan: Plan) -> list[StorageId]:
        """The drained nodes that have yet to give up a copy. A retired one would stop at once.

        They need not have deleted the rows, since they erase their directories as they go.
        """
        reports = self._statistics.reports
        up = filter(self._liveness.is_up, plan.drain)
        return [node for node in up if node not in reports or reports[node].copies]

    def _is_done(self, step: Step) -> bool:
        return all(
            _is_placed(partition, step) for partition in partitions_in(self._map, step)
        ) and not parents_to_replace(self._map, step)

    def _lost_node(self, plan: Plan, steps: Sequence[Step]) -> str:
        """One that was to keep a copy, or to make up the quorum while an earlier source left."""
        wiped = {id for id in plan.nodes if self._liveness.state(id) == "retired"}
        for step in steps if wiped else ():
            if lost := wiped & {*step.after, *(move.source for move in step.moves[1:])}:
                return self._liveness.name(min(lost))
        return ""

    def _work(self, edit: Edit, plan: Plan, steps: Sequence[Step]) -> None:
        copying: list[_Copy] = []
        waiting: list[_Copy] = []
        is_running = plan.state == "running"
        for step in steps:
            partitions = partitions_in(self._map, step)
            if is_running and not edit.full:
                self._split_or_merge(edit, plan, step, partitions)
            for partition in partitions:
                if partition.sealed or partition.start < step.start or partition.end > step.end:
                    continue
                move = moves.current(partition, step)
                state = moves.state_of(partition, move) if move else "done"
                if move and move.target and state != "switching":
                    if state == "copying":
                        copying.append((partition, move.target))
                    elif is_running and not moves.obstacle(self._liveness, partition, step, move):
                        waiting.append((partition, move.target))
                elif is_running and len(edit.changes) < _HANDOVERS_A_WRITE_MAX:
                    self._settle(edit, plan, partition, step, move)
        self._share_rate(edit, plan, copying, waiting)

    def _split_or_merge(self, edit: Edit, plan: Plan, step: Step, own: Sequence[Partition]) -> None:
        parents = parents_to_replace(self._map, step)
        if step.merge and not all(_is_placed(partition, step) for partition in own):
            return
        if parents and self._split_merge.is_ready(parents):
            boundary, verb = (step.start, "splits") if step.split else (None, "merges")
            self._split_merge.begin(edit, parents, boundary, f"plan {plan.id} {verb} it")

    def _settle(
        self, edit: Edit, plan: Plan, old: Partition, step: Step, move: Move | None
    ) -> None:
        """The work that copies nothing. The quorum is lowered before drops, and raised last."""
        altered = replace(old, copies=step.copies)
        if step.copies < old.copies or (step.copies > old.copies and not move):
            if len(old.in_sync) >= altered.quorum:
                edit.revise(old, altered, f"plan {plan.id}: it has {step.copies} copies")
        elif move is None:
            reason = f"plan {plan.id}: {self._liveness.name(step.leader)} is to lead"
            edit.revise(old, preferring(old, step.leader), reason)
        elif not moves.obstacle(self._liveness, old, step, move):
            new, reason = moves.switch(self._liveness, old, step, move)
            edit.revise(old, new, f"plan {plan.id}: {reason}")

    def _share_rate(
        self, edit: Edit, plan: Plan, copying: list[_Copy], waiting: list[_Copy]
    ) -> None:
        """Begin as many copies as there is room for. Those that are stalled take no share.

        The copies to a node draw on their shares together, so each is told the sum.
        """
        is_up = self._liveness.is_up
        incoming: dict[StorageId, list[Partition]] = defaultdict(list)
        for partition, target in copying:
            incoming[target].append(partition)
        moving = [copy for copy in copying if is_up(copy[1]) and is_up(copy[0].primary)]
        for partition, target in waiting:
            if len(moving) < COPIES_MAX and self._has_room(incoming[target], plan.rate):
                incoming[target].append(partition)
                moving.append((partition, target))
        shares = Counter(target for _, target in moving if plan.state == "running")
        rates = {p.id: -(-plan.rate * shares[target] // len(moving)) for p, target in moving}
        for old, target in {p.id: (p, target) for p, target in [*copying, *moving]}.values():
            if old.copy_rates:
                new = replace(old, copy_rates={target: rates.get(old.id, 0)})
                edit.revise(old, new, f"plan {plan.id}: the rate of its copies has changed")
            else:
                reason = f"plan {plan.id}: copying to {self._liveness.name(target)}"
                edit.revise(old, moves.begin(old, target, rates[old.id]), reason)

    def _has_room(self, incoming: Sequence[Partition], rate: int) -> bool:
        """For another copy to a node. One whose primary is down makes no use of its place."""
        usage, is_up = self._statistics.usage, self._liveness.is_up
        sizes = [usage[p.id].bytes for p in incoming if p.id in usage and is_up(p.primary)]
        is_enough = len(sizes) >= _LARGE_COPIES_TO_A_NODE_MAX and sum(sizes) >= rate
        return len(incoming) < COPIES_TO_A_NODE_MAX and not is_enough

    def _conclude(self, edit: Edit, plan: Plan, now: datetime) -> None:
        held = {
            n for p in self._map.partitions.values() if self._map.table_of(p) for n in p.replicas
        }
        for node in held.intersection(plan.drain):
            outcome = f"{self._liveness.name(node)} was given new copies; drain it again"
            self.end(edit, plan, "failed", now, outcome)
            return
        for record in map(self._map.nodes.__getitem__, plan.drain):
            edit.put(replace(record, state="retired", drained=True), f"{record.name} is drained")
        for table in self._map.tables.values():
            if plan.alter and plan.alter[0] in (table.id, table.index_of):
                reason = f"table {table.name} has {plan.alter[1]} copies"
                edit.put(replace(table, replicas=plan.alter[1]), reason)
        self._registry.put(edit, plan.become("done", now))


def _is_placed(partition: Partition, step: Step) -> bool:
    is_merged = step.is_part and (partition.start < step.start or partition.end > step.end)
    is_led = is_merged or partition.replicas[0] == step.leader
    return is_led and partition.copies == step.copies and moves.current(partition, step) is None
