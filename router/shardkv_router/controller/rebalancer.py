"""Everything that changes the layout: its orders, and which of its parts gets the next write.

It is only ever given an empty draft, and its parts take turns, so no two of them change one
partition in the same write. As in the core, an order that changes something is answered by a later
decision, which finds it done.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import assert_never

from msgspec.structs import replace

from shardkv_proto import admin
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound, Unavailable
from shardkv_proto.inquiries import NodeReport
from shardkv_proto.keys import END
from shardkv_proto.limits import INT_MAX, REPLICAS_MAX
from shardkv_proto.plans import RATE_MIN, PlanInfo
from shardkv_proto.records import Partition, StorageId, Table
from shardkv_proto.schema import HASH_BYTES
from shardkv_router.controller.catalog.tables import check_token
from shardkv_router.controller.edit import Draft
from shardkv_router.controller.members.liveness import Roster
from shardkv_router.controller.partitions.sizing import Sizing
from shardkv_router.controller.partitions.split_merge import Reshaper, are_alike
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Goal
from shardkv_router.controller.plans.proposals import Aside, Proposals
from shardkv_router.controller.plans.registry import Archive, Plan
from shardkv_router.controller.plans.runner import Execution
from shardkv_router.controller.plans.views import Views
from shardkv_router.controller.rekey.planning import draw_up
from shardkv_router.controller.rekey.runner import Succession
from shardkv_router.controller.settings import Settings

SURVEY_IDLE_S = 2.0
SURVEY_BUSY_S = 0.4
_SURVEY_PARTITIONS_PER_S = 1_000  # A larger cluster is asked less often.
_TEXT_CHARACTERS_MAX = 128

_Evening = admin.MakePlan | admin.AlterTable | admin.MergePartition
_Request = _Evening | admin.SaltKey | admin.RekeyTable


class Rebalancer:
    def __init__(
        self,
        cluster_map: ClusterMap,
        roster: Roster,
        settings: Settings,
        draw_ids: Callable[[Draft, int], int],
        aside: Aside,
    ) -> None:
        self.now = datetime.fromtimestamp(0, UTC)
        self.archive = archive = Archive()
        self.reshaper = reshaper = Reshaper(cluster_map, roster, draw_ids)
        self._statistics = statistics = Statistics(cluster_map)
        self.sizing = sizing = Sizing(cluster_map, roster, statistics, reshaper, settings)
        self._execution = Execution(cluster_map, roster, statistics, reshaper, archive)
        self._proposals = Proposals(
            cluster_map, roster, statistics, sizing, archive, settings, aside
        )
        self.succession = Succession(cluster_map, roster, statistics, archive, draw_ids)
        self._views = Views(cluster_map, roster, statistics, reshaper, archive, self.succession)
        self._map = cluster_map
        self._roster = roster
        self._executed_at: int | None = None  # The revision at which there was nothing to do.
        self._review_due = False

    @property
    def survey_interval_s(self) -> float:
        is_busy = self.archive.under_way or self.sizing.questions
        base_s = SURVEY_BUSY_S if is_busy else SURVEY_IDLE_S
        return base_s + len(self._map.partitions) / _SURVEY_PARTITIONS_PER_S

    @property
    def draining(self) -> tuple[StorageId, ...]:
        return plan.drain if (plan := self.archive.under_way) else ()

    def take_reports(self, reports: Mapping[StorageId, NodeReport]) -> None:
        self._statistics.take(reports)
        self.sizing.review()
        self._views.sample_speed()
        self._executed_at = None

    def end_survey(self) -> None:
        self._review_due = True

    def advance(self, draft: Draft) -> None:
        """The work that nobody is waiting for."""
        self._proposals.crowding.inherit()
        storing = self.archive.advance, self._proposals.advance
        for part in (*storing, self._execute, self._resize, self._review):
            if not draft.changes:
                part(draft)

    def _execute(self, draft: Draft) -> None:
        self.succession.advance(draft, self.now)
        plan = self.archive.under_way
        if (
            plan
            and not (plan.redesign or draft.changes)
            and self._executed_at != self._map.revision
        ):
            self._execution.advance(draft, plan, self.now)
            self._executed_at = None if draft.changes else self._map.revision

    def _resize(self, draft: Draft) -> None:
        self.sizing.advance(draft, lambda partition: bool(self._plans_for(partition)))

    def _review(self, draft: Draft) -> None:
        # A merge may make a proposal stale, so the auto policy must wait to see it.
        if self._review_due and not self.reshaper.is_merging:
            self._proposals.review(draft, self.now)
            self._review_due = bool(draft.changes)

    def _plans_for(self, partition: Partition) -> list[Plan]:
        """The open plans that would be upset if it were merged."""
        return [
            plan
            for plan in self.archive.plans.values()
            if not plan.has_ended
            and any(
                s.layout == partition.layout and s.start < partition.end and partition.start < s.end
                for s in self.archive.steps(plan)
            )
        ]

    def follow(self, order: admin.LayoutCommand, draft: Draft) -> object | None:
        """The answer, or None while there is none yet."""
        match order:
            case admin.GetOutlook():
                long_dead = list(map(self._roster.name, self._proposals.long_dead()))
                plans = self._views.briefs()
                self._proposals.review_crowding()
                crowding = self._proposals.crowding
                problems, crowded = crowding.problems(plans), crowding.partitions
                return admin.Outlook(self._map.revision, plans, long_dead, problems, crowded)
            case admin.MakePlan() | admin.AlterTable() | admin.SaltKey() | admin.RekeyTable():
                plan = self._plan(order, draft)
                return self._views.info(plan) if plan else None
            case admin.SteerPlan():
                return self._steer(order, draft)
            case admin.GetPlan():
                infos = self._infos([self.archive.find(order.plan)], draft)
                return infos[0] if infos else None
            case admin.ListPlans():
                return self._infos(list(self.archive.plans.values()), draft)
            case admin.SetPolicy():
                if order.policy in (None, self.archive.policy):
                    return admin.PolicyInfo(self.archive.policy)
                self.archive.put_policy(draft, order.policy or "manual")
                return None
            case admin.SplitPartition():
                return self._split(order, draft)
            case admin.MergePartition():
                return self._merge(order, draft)
            case _:
                assert_never(order)

    def _infos(self, plans: list[Plan], draft: Draft) -> list[PlanInfo] | None:
        for plan in plans:
            self._proposals.mark_stale(draft, plan, self.now)
        return None if draft.changes else list(map(self._views.info, plans))

    def _plan(self, order: _Request, draft: Draft) -> Plan | None:
        made = (plan for plan in self.archive.plans.values() if plan.token == order.token)
        if (plan := next(made, None)) or self.archive.is_staging:
            return plan
        if isinstance(order, admin.SaltKey | admin.RekeyTable):
            self._require_no_plan_under_way()
            if not self._proposals.is_designing:
                id, nodes = self.archive.next_id, self._roster.nodes()
                drawn = draw_up(order, id, self._map, nodes, self._statistics, self.now)
                self.archive.add(draft, *drawn)
            return None
        goal, reason = self._goal(order)
        self._require_no_plan_under_way()
        self._proposals.make(draft, goal, self.now, token=order.token, who=order.who, reason=reason)
        return None

    def _goal(self, order: _Evening) -> tuple[Goal, str]:
        if isinstance(order, admin.MergePartition):
            reason = f"to merge partition {order.partition} of {order.table} with the next"
            return Goal(merge=order.partition), reason
        if isinstance(order, admin.AlterTable):
            table = self._map.table(order.table)
            if table.index_of:
                raise InvalidRequest(f"{table.name} is hidden, and changes only with its table")
            reason = (
                f"to change the copies of {table.name} from {table.replicas} to {order.replicas}"
            )
            return Goal(alter=(table.id, order.replicas)), reason
        ids = {node.name: node.id for node in self._roster.nodes()}
        names = sorted(set(order.drain))
        for name in names:
            if name not in ids:
                raise NotFound(f"there is no node {name[:_TEXT_CHARACTERS_MAX]!r}")
        reason = f"to drain {', '.join(names)}" if names else ""
        return Goal(by=order.by, drain=tuple(ids[name] for name in names)), reason

    def _require_no_plan_under_way(self) -> None:
        if other := self.archive.under_way:
            raise ConditionFailed(
                f"plan {other.id} is {other.state}, and plans run one at a time: "
                "wait for it, or cancel it"
            )

    def _steer(self, order: admin.SteerPlan, draft: Draft) -> PlanInfo | None:
        plan = new = self.archive.find(order.plan)
        self._proposals.mark_stale(draft, plan, self.now)
        if draft.changes:
            return None
        match order.action:
            case "approve" if plan.state == "proposed" and self.reshaper.is_merging:
                return None  # The merge may make it stale, which a running plan cannot become.
            case "approve" if plan.state not in ("running", "paused", "done"):
                new = plan.become("running", self.now)
                self._require_no_plan_under_way()
                new = replace(new, approved_by=order.who, approved_at=self.now)
            case "resume" if plan.state == "proposed":
                raise ConditionFailed(f"plan {plan.id} has not been approved")
            case "resume" if plan.state not in ("running", "done"):
                new = plan.become("running", self.now)
            case "pause" if plan.state != "paused":
                new = plan.become("paused", self.now)
            case "cancel" if plan.state not in ("cancelled", "stale"):
                outcome = f"cancelled by {order.who or 'an operator'}"
                runner = self.succession if plan.redesign else self._execution
                runner.end(draft, plan, "cancelled", self.now, outcome)
                return None
            case "throttle" if plan.has_ended and plan.rate != order.rate:
                raise ConditionFailed(f"plan {plan.id} is {plan.state}")
        if order.rate and not plan.has_ended:
            new = replace(new, rate=order.rate)
        if new == plan:
            return self._views.info(plan)
        self.archive.put(draft, new)
        return None

    def _dynamic_table(self, name: str) -> Table:
        table = self._map.table(name)
        if (policy := table.partitioning.policy) != "dynamic":
            raise InvalidRequest(
                f"table {name} has a {policy} number of partitions; "
                "only a dynamic table is split or merged by hand"
            )
        return table

    def _split(self, order: admin.SplitPartition, draft: Draft) -> admin.Reshaped | None:
        table = self._dynamic_table(order.table)
        boundary, layout = table.schema.boundary_at(order.position), self._map.layout(table.layout)
        if not layout or not b"" < boundary < END or len(boundary) > len(END):
            raise InvalidRequest("no partition can begin at that position")
        if table.schema.hashed and len(boundary) != HASH_BYTES:
            raise InvalidRequest("a hashed table is split at a whole hash")
        partition, reason = layout.at(boundary), "an operator splits it"
        if partition.start != boundary:
            self._reshape(draft, [partition], boundary, reason)
        elif partition.mergeable:
            draft.revise(partition, replace(partition, mergeable=False), reason)
        else:
            return admin.Reshaped(self._map.revision, [layout.before(boundary).id, partition.id])
        return None

    def _merge(self, order: admin.MergePartition, draft: Draft) -> admin.Reshaped | None:
        partitions = self._map.partitions_of(self._dynamic_table(order.table))
        for index, partition in enumerate(partitions):
            if len(partition.parents) == 2 and partition.parents[0].id == order.partition:
                return admin.Reshaped(self._map.revision, [partition.id])
            if partition.id == order.partition:
                pair = partitions[index : index + 2]
                break
        else:
            raise NotFound(f"table {order.table} has no partition {order.partition}")
        if len(pair) < 2:
            raise InvalidRequest(f"partition {order.partition} is the last, so it has no next one")
        if any(plan.is_under_way for partition in pair for plan in self._plans_for(partition)):
            self._require_no_plan_under_way()
        if are_alike(pair):
            self._reshape(draft, pair, None, "an operator merges them")
        elif plan := self._plan(order, draft):
            raise ConditionFailed(
                f"partitions {pair[0].id} and {pair[1].id} lie on different nodes. Plan {plan.id} "
                f"brings them together and merges them: shardkv rebalance approve {plan.id}"
            )
        return None

    def _reshape(
        self, draft: Draft, parents: list[Partition], boundary: bytes | None, reason: str
    ) -> None:
        if self.reshaper.is_ready(parents):
            self.reshaper.begin(draft, parents, boundary, reason)
        elif not any(p.sealed for p in parents) and (obstacle := self.reshaper.obstacle(parents)):
            raise Unavailable(f"partition {parents[0].id} cannot be changed now: {obstacle}")


def check_order(order: admin.LayoutCommand) -> None:
    """Refuse what would be wrong in any cluster."""
    if isinstance(order, _Request):
        check_token(order.token)
    if isinstance(order, _Request | admin.SteerPlan) and len(order.who) > _TEXT_CHARACTERS_MAX:
        raise InvalidRequest(f"an operator's name has at most {_TEXT_CHARACTERS_MAX} characters")
    if isinstance(order, admin.AlterTable) and not 1 <= order.replicas <= REPLICAS_MAX:
        raise InvalidRequest(f"the number of replicas must be 1 to {REPLICAS_MAX}")
    if isinstance(order, admin.SteerPlan):
        sets_rate = order.rate is not None or order.action == "throttle"
        if sets_rate and not RATE_MIN <= (order.rate or 0) <= INT_MAX:
            raise InvalidRequest(f"a rate is at least {RATE_MIN:,} bytes a second")
