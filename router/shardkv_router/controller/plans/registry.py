"""Plans as private records.

    plan-ID       the plan's state, rewritten at each change of it
    steps-ID-N    its steps, in pages that are written before it and deleted after it
    policy        whether the controller approves its own proposals

How far a running plan has got is not stored. The partitions' records say that.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardkv_proto.admin import PolicyInfo
from shardkv_proto.cluster.plans import (
    NEXT_STATES,
    RATE_DEFAULT,
    Forecast,
    Measure,
    PlanState,
    Policy,
)
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import ConditionFailed, NotFound
from shardkv_proto.records import Partitioning, StorageId, encode_record, open_record
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.planner import Step

PLANS_KEPT_MAX = 50
STEPS_KEPT_MAX = 40_000
_NEWEST_KEPT = 3
_PAGE_STEPS = 10  # At most about 3 kB each, with the longest boundaries and the most copies.
_POLICY_KEY = "policy"


class Rekey(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The layout that a salt or a new key will give a table."""

    layout: int  # That the table has now.
    schema: Schema
    partitioning: Partitioning
    partitions: int
    split_at: tuple[bytes, ...] = ()
    salted: tuple[tuple[bytes, int], ...] = ()  # Each key's prefix, and its number of buckets.


class Plan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: int
    token: str  # Of the command that made it. Empty if the controller proposed it.
    state: PlanState = "proposed"
    reason: str
    outcome: str = ""
    by: Measure
    nodes: tuple[StorageId, ...]  # All that the cluster had.
    drain: tuple[StorageId, ...]
    replaces: tuple[StorageId, ...]  # Dead or wiped nodes that it takes copies from.
    alter: tuple[int, int] | None  # A table's id, and its new number of copies.
    # It salts or rekeys, and its steps are only what it copies. The stored name is that of 0.1.0.
    rekey: Rekey | None = msgspec.field(default=None, name="redesign")
    forecast: Forecast
    pages: int = 0
    rate: int = RATE_DEFAULT
    proposed_by: str
    proposed_at: datetime
    approved_by: str | None = None
    approved_at: datetime | None = None
    ended_at: datetime | None = None
    completed: bytes = b""  # If it ended part-way: for each move, whether it was made.

    @property
    def is_under_way(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def has_ended(self) -> bool:
        return not NEXT_STATES[self.state]

    def become(self, state: PlanState, at: datetime, outcome: str = "") -> "Plan":
        if state not in NEXT_STATES[self.state]:
            why = f": {self.outcome}" if self.outcome else f", so it cannot become {state}"
            raise ConditionFailed(f"plan {self.id} is {self.state}{why}")
        ended_at = None if NEXT_STATES[state] else at
        return replace(self, state=state, outcome=outcome, ended_at=ended_at)


class _Page(Struct, frozen=True):
    steps: Sequence[Step]


class PlanRegistry:
    def __init__(self) -> None:
        self.plans: dict[int, Plan] = {}  # Oldest first.
        self.policy: Policy = "manual"
        self._pages: dict[str, bytes] = {}
        self._steps: dict[int, list[Step]] = {}
        self._staged: tuple[Plan, dict[str, _Page]] | None = None
        self._untidy = False

    @property
    def under_way(self) -> Plan | None:
        return next((plan for plan in self.plans.values() if plan.is_under_way), None)

    def find(self, id: int) -> Plan:
        if id not in self.plans:
            raise NotFound(f"there is no plan {id}")
        return self.plans[id]

    def steps(self, plan: Plan) -> list[Step]:
        if plan.id not in self._steps:
            pages = (open_record(key, self._pages[key], _Page) for key in _page_keys(plan))
            self._steps[plan.id] = [step for page in pages for step in page.steps]
        return self._steps[plan.id]

    def learn(self, changes: Mapping[str, bytes]) -> None:
        for key, data in changes.items():
            kind, _, id = key.partition("-")
            if key == _POLICY_KEY:
                self.policy = open_record(key, data, PolicyInfo).policy
            elif kind == "steps" and data:
                self._pages[key], self._untidy = data, True
            elif kind == "steps":
                del self._pages[key]
            elif kind == "plan" and data:
                self.plans[int(id)], self._untidy = open_record(key, data, Plan), True
                self.plans = dict(sorted(self.plans.items()))
            elif kind == "plan":
                del self.plans[int(id)]
                self._steps.pop(int(id), None)
                self._untidy = True
        if self._staged and self._staged[0].id < self.next_id:
            self._staged = None

    @property
    def next_id(self) -> int:
        """The newest plan is always kept, so no id comes twice."""
        return max(self.plans, default=0) + 1

    @property
    def is_staging(self) -> bool:
        return self._staged is not None

    def add(self, edit: Edit, plan: Plan, steps: Sequence[Step]) -> None:
        """Begin to store a plan. `advance` goes on with one that is too large for one write."""
        pages = [_Page(steps[at : at + _PAGE_STEPS]) for at in range(0, len(steps), _PAGE_STEPS)]
        plan = replace(plan, pages=len(pages))
        self._staged = plan, dict(zip(_page_keys(plan), pages, strict=True))
        self.advance(edit)

    def put(self, edit: Edit, plan: Plan) -> None:
        # This is logged, and a rekey's reason or outcome may quote a key or a row.
        why = "to salt or rekey a table" if plan.rekey else plan.outcome or plan.reason
        edit.put_private(f"plan-{plan.id}", plan, f"plan {plan.id} is {plan.state}: {why}")

    def put_policy(self, edit: Edit, policy: Policy) -> None:
        edit.put_private(_POLICY_KEY, PolicyInfo(policy), f"the rebalancing policy is {policy}")

    def advance(self, edit: Edit) -> None:
        if self._staged:
            plan, pages = self._staged
            for key, page in pages.items():
                if self._pages.get(key) != encode_record(page):
                    edit.put_private(key, page, f"plan {plan.id} is being stored")
                if edit.full:
                    return
            self.put(edit, plan)
        elif self._untidy:
            self._tidy(edit)
            self._untidy = bool(edit.changes)

    def _tidy(self, edit: Edit) -> None:
        wanted = {key for plan in self.plans.values() for key in _page_keys(plan)}
        for key in sorted(self._pages.keys() - wanted):
            if not edit.full:
                edit.delete_private(key, "no plan has these steps")
        older = [p for p in list(self.plans.values())[:-_NEWEST_KEPT] if not p.is_under_way]
        is_full = len(self.plans) > PLANS_KEPT_MAX or len(wanted) * _PAGE_STEPS > STEPS_KEPT_MAX
        if older and is_full:
            # What was never approved is of the least interest.
            plan = min(older, key=lambda p: (p.approved_at is not None, not p.has_ended))
            edit.delete_private(f"plan-{plan.id}", "the history of plans is full")


def _page_keys(plan: Plan) -> list[str]:
    return [f"steps-{plan.id}-{number}" for number in range(plan.pages)]
