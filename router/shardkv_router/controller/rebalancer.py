"""Everything that changes the layout: its commands, and which of its parts gets the next write.

It is only ever given an empty edit, and its parts take turns, so no two of them change one
partition in the same write. As in the core, a command that changes something is answered by a later
decision, which finds it done.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import assert_never

from msgspec.structs import replace

from shardkv_proto import admin
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.plans import RATE_MIN, PlanInfo
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound, Unavailable
from shardkv_proto.limits import INT_MAX, REPLICAS_MAX
from shardkv_proto.records import Partition, StorageId, Table
from shardkv_proto.reports.queries import NodeReport
from shardkv_router.controller.catalog.tables import check_idempotency_token, require_visible
from shardkv_router.controller.edit import AllocateIds, Edit
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.sizing import Sizing
from shardkv_router.controller.partitions.split_merge import SplitMerge, are_alike
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Goal
from shardkv_router.controller.plans.proposals import Proposals, RunInBackground
from shardkv_router.controller.plans.registry import Plan, PlanRegistry
from shardkv_router.controller.plans.runner import MoveRunner, Runner
from shardkv_router.controller.plans.views import Views
from shardkv_router.controller.rekey.planning import plan_rekey
from shardkv_router.controller.rekey.runner import RekeyRunner
from shardkv_router.controller.settings import Settings

POLL_IDLE_S = 2.0
POLL_BUSY_S = 0.4
_POLL_PARTITIONS_PER_S = 1_000  # A larger cluster is asked less often.
_TEXT_CHARACTERS_MAX = 128

_MoveCommand = admin.MakePlan | admin.AlterTable | admin.MergePartition
_PlanCommand = _MoveCommand | admin.SaltKey | admin.RekeyTable


class Rebalancer:
    def __init__(
        self,
        cluster_map: ClusterMap,
        liveness: Liveness,
        settings: Settings,
        allocate_ids: AllocateIds,
        background: RunInBackground,
    ) -> None:
        self.now = datetime.fromtimestamp(0, UTC)
        self.registry = registry = PlanRegistry()
        self.split_merge = split_merge = SplitMerge(cluster_map, liveness, allocate_ids)
        self._statistics = statistics = Statistics(cluster_map)
        self.sizing = sizing = Sizing(cluster_map, liveness, statistics, split_merge, settings)
        self._moves = MoveRunner(cluster_map, liveness, statistics, registry, split_merge)
        self._proposals = Proposals(
            cluster_map, liveness, statistics, sizing, registry, settings, background
        )
        self.rekeys = RekeyRunner(cluster_map, liveness, statistics, registry, allocate_ids)
        self._views = Views(cluster_map, liveness, registry, self._runner_of)
        self._map = cluster_map
        self._liveness = liveness
        self._review_due = False

    @property
    def poll_interval_s(self) -> float:
        is_busy = self.registry.under_way or self.sizing.questions
        base_s = POLL_BUSY_S if is_busy else POLL_IDLE_S
        return base_s + len(self._map.partitions) / _POLL_PARTITIONS_PER_S

    @property
    def draining(self) -> tuple[StorageId, ...]:
        return plan.drain if (plan := self.registry.under_way) else ()

    def take_reports(self, reports: Mapping[StorageId, NodeReport]) -> None:
        self._statistics.take(reports)
        self.sizing.review()
        self._views.sample_speed()

    def end_poll(self) -> None:
        self._review_due = True

    def advance(self, edit: Edit) -> None:
        """The work that nobody is waiting for."""
        storing = self.registry.advance, self._proposals.advance
        for part in (*storing, self._run_plan, self._resize, self._review):
            if not edit.changes:
                part(edit)

    def _runner_of(self, plan: Plan) -> Runner:
        return self.rekeys if plan.rekey else self._moves

    def _run_plan(self, edit: Edit) -> None:
        plan = self.registry.under_way
        if not (plan and plan.rekey):
            self.rekeys.clean_up(edit)
        if plan and not edit.changes:
            self._runner_of(plan).advance(edit, plan, self.now)

    def _resize(self, edit: Edit) -> None:
        self.sizing.advance(edit, lambda partition: bool(self._plans_for(partition)))

    def _review(self, edit: Edit) -> None:
        # A merge may make a proposal stale, so the auto policy must wait to see it.
        if self._review_due and not self.split_merge.is_merging:
            self._proposals.review(edit, self.now)
            self._review_due = bool(edit.changes)

    def _plans_for(self, partition: Partition) -> list[Plan]:
        """The open plans that would be upset if it were merged."""
        return [
            plan
            for plan in self.registry.plans.values()
            if not plan.has_ended
            and any(
                s.layout == partition.layout and s.start < partition.end and partition.start < s.end
                for s in self.registry.steps(plan)
            )
        ]

    def execute(self, command: admin.LayoutCommand, edit: Edit) -> object | None:
        """The answer, or None while there is none yet."""
        match command:
            case admin.GetOutlook():
                long_dead = list(map(self._liveness.name, self._proposals.long_dead()))
                plans = self._views.briefs()
                self._proposals.review_colocation()
                colocation = self._proposals.colocation
                problems, crowded = colocation.problems(plans), colocation.partitions
                return admin.Outlook(self._map.revision, plans, long_dead, problems, crowded)
            case admin.MakePlan() | admin.AlterTable() | admin.SaltKey() | admin.RekeyTable():
                plan = self._plan(command, edit)
                return self._views.info(plan) if plan else None
            case admin.SteerPlan():
                return self._steer(command, edit)
            case admin.GetPlan():
                infos = self._infos([self.registry.find(command.plan)], edit)
                return infos[0] if infos else None
            case admin.ListPlans():
                return self._infos(list(self.registry.plans.values()), edit)
            case admin.SetPolicy():
                if command.policy in (None, self.registry.policy):
                    return admin.PolicyInfo(self.registry.policy)
                self.registry.put_policy(edit, command.policy or "manual")
                return None
            case admin.SplitPartition():
                return self._split(command, edit)
            case admin.MergePartition():
                return self._merge(command, edit)
            case _:
                assert_never(command)

    def table_in(self, id: int) -> str | None:
        """The table that a plan alters, salts or rekeys."""
        plan = self.registry.plans.get(id)
        if plan and plan.rekey:
            layout = self._map.layout(plan.rekey.layout)
            table = layout.table if layout else None
        else:
            table = self._map.table_with_id(plan.alter[0]) if plan and plan.alter else None
        return table.name if table else None

    def _infos(self, plans: list[Plan], edit: Edit) -> list[PlanInfo] | None:
        for plan in plans:
            self._proposals.mark_stale(edit, plan, self.now)
        return None if edit.changes else list(map(self._views.info, plans))

    def _plan(self, command: _PlanCommand, edit: Edit) -> Plan | None:
        made = (plan for plan in self.registry.plans.values() if plan.token == command.token)
        if (plan := next(made, None)) or self.registry.is_staging:
            return plan
        if isinstance(command, admin.SaltKey | admin.RekeyTable):
            self._require_no_plan_under_way()
            if not self._proposals.is_designing:
                id, nodes = self.registry.next_id, self._liveness.nodes()
                planned = plan_rekey(command, id, self._map, nodes, self._statistics, self.now)
                self.registry.add(edit, *planned)
            return None
        goal, reason = self._goal(command)
        self._require_no_plan_under_way()
        self._proposals.make(
            edit, goal, self.now, token=command.token, who=command.who, reason=reason
        )
        return None

    def _goal(self, command: _MoveCommand) -> tuple[Goal, str]:
        if isinstance(command, admin.MergePartition):
            reason = f"to merge partition {command.partition} of {command.table} with the next"
            return Goal(merge=command.partition), reason
        if isinstance(command, admin.AlterTable):
            table = self._map.table(command.table)
            require_visible(table)
            reason = (
                f"to change the copies of {table.name} from {table.replicas} to {command.replicas}"
            )
            return Goal(alter=(table.id, command.replicas)), reason
        ids = {node.name: node.id for node in self._liveness.nodes()}
        names = sorted(set(command.drain))
        for name in names:
            if name not in ids:
                raise NotFound(f"there is no node {name[:_TEXT_CHARACTERS_MAX]!r}")
        reason = f"to drain {', '.join(names)}" if names else ""
        return Goal(by=command.by, drain=tuple(ids[name] for name in names)), reason

    def _require_no_plan_under_way(self) -> None:
        if other := self.registry.under_way:
            raise ConditionFailed(
                f"plan {other.id} is {other.state}, and plans run one at a time: "
                "wait for it, or cancel it"
            )

    def _steer(self, command: admin.SteerPlan, edit: Edit) -> PlanInfo | None:
        plan = new = self.registry.find(command.plan)
        self._proposals.mark_stale(edit, plan, self.now)
        if edit.changes:
            return None
        match command.action:
            case "approve" if plan.state == "proposed" and self.split_merge.is_merging:
                return None  # The merge may make it stale, which a running plan cannot become.
            case "approve" if plan.state not in ("running", "paused", "done"):
                new = plan.become("running", self.now)
                self._require_no_plan_under_way()
                new = replace(new, approved_by=command.who, approved_at=self.now)
            case "resume" if plan.state == "proposed":
                raise ConditionFailed(f"plan {plan.id} has not been approved")
            case "resume" if plan.state not in ("running", "done"):
                new = plan.become("running", self.now)
            case "pause" if plan.state != "paused":
                new = plan.become("paused", self.now)
            case "cancel" if plan.state not in ("cancelled", "stale"):
                outcome = f"cancelled by {command.who or 'an operator'}"
                self._runner_of(plan).end(edit, plan, "cancelled", self.now, outcome)
                return None
            case "throttle" if plan.has_ended and plan.rate != command.rate:
                raise ConditionFailed(f"plan {plan.id} is {plan.state}")
        if command.rate and not plan.has_ended:
            new = replace(new, rate=command.rate)
        if new == plan:
            return self._views.info(plan)
        self.registry.put(edit, new)
        return None

    def _dynamic_table(self, name: str) -> Table:
        table = self._map.table(name)
        if table.retired:
            raise InvalidRequest(f"{name} is a retired layout, which is never split or merged")
        if (policy := table.partitioning.policy) != "dynamic":
            raise InvalidRequest(
                f"table {name} has a {policy} number of partitions; "
                "only a dynamic table is split or merged by hand"
            )
        return table

    def _split(self, command: admin.SplitPartition, edit: Edit) -> admin.Reshaped | None:
        table = self._dynamic_table(command.table)
        boundary = table.schema.boundary_at(command.position)
        layout = self._map.layout(table.layout)
        if not layout or not b"" < boundary < END or len(boundary) > len(END):
            raise InvalidRequest("no partition can begin at that position")
        if table.schema.hashed and len(boundary) != HASH_BYTES:
            raise InvalidRequest("a hashed table is split at a whole hash")
        partition, reason = layout.at(boundary), "an operator splits it"
        if partition.start != boundary:
            self._split_or_merge(edit, [partition], boundary, reason)
        elif partition.mergeable:
            edit.revise(partition, replace(partition, mergeable=False), reason)
        else:
            return admin.Reshaped(self._map.revision, [layout.before(boundary).id, partition.id])
        return None

    def _merge(self, command: admin.MergePartition, edit: Edit) -> admin.Reshaped | None:
        partitions = self._map.partitions_of(self._dynamic_table(command.table))
        for index, partition in enumerate(partitions):
            if len(partition.parents) == 2 and partition.parents[0].id == command.partition:
                return admin.Reshaped(self._map.revision, [partition.id])
            if partition.id == command.partition:
                pair = partitions[index : index + 2]
                break
        else:
            raise NotFound(f"table {command.table} has no partition {command.partition}")
        if len(pair) < 2:
            raise InvalidRequest(f"partition {pair[0].id} is the last, so it has no next one")
        if any(plan.is_under_way for partition in pair for plan in self._plans_for(partition)):
            self._require_no_plan_under_way()
        if are_alike(pair):
            self._split_or_merge(edit, pair, None, "an operator merges them")
        elif plan := self._plan(command, edit):
            raise ConditionFailed(
                f"partitions {pair[0].id} and {pair[1].id} lie on different nodes. Plan {plan.id} "
                f"brings them together and merges them: shardkv rebalance approve {plan.id}"
            )
        return None

    def _split_or_merge(
        self, edit: Edit, parents: list[Partition], boundary: bytes | None, reason: str
    ) -> None:
        split_merge = self.split_merge
        if split_merge.is_ready(parents):
            split_merge.begin(edit, parents, boundary, reason)
        elif not any(p.sealed for p in parents) and (obstacle := split_merge.obstacle(parents)):
            raise Unavailable(f"partition {parents[0].id} cannot be changed now: {obstacle}")


def check_command(command: admin.LayoutCommand) -> None:
    """Refuse what would be wrong in any cluster."""
    if isinstance(command, _PlanCommand):
        check_idempotency_token(command.token)
    if len(getattr(command, "who", "")) > _TEXT_CHARACTERS_MAX:
        raise InvalidRequest(f"an operator's name has at most {_TEXT_CHARACTERS_MAX} characters")
    if isinstance(command, admin.AlterTable) and not 1 <= command.replicas <= REPLICAS_MAX:
        raise InvalidRequest(f"the number of replicas must be 1 to {REPLICAS_MAX}")
    if isinstance(command, admin.SteerPlan):
        sets_rate = command.rate is not None or command.action == "throttle"
        if sets_rate and not RATE_MIN <= (command.rate or 0) <= INT_MAX:
            raise InvalidRequest(f"a rate is at least {RATE_MIN:,} bytes a second")
