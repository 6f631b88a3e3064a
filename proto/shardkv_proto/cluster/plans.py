"""A rebalancing plan as an operator sees it. Nodes are given by name."""

from datetime import datetime
from typing import Literal, TypeAlias

from msgspec import Struct, field

RATE_DEFAULT = 20_000_000  # Bytes a second, for a whole plan.
RATE_MIN = 1_000
NEW_LAYOUT = "(new layout)"  # Where the rows go when a table is salted or rekeyed.
CONTROLLER = "the controller"  # As the proposer of a plan.

PlanState: TypeAlias = Literal[
    "proposed", "running", "paused", "done", "cancelled", "stale", "failed"
]
NEXT_STATES: dict[PlanState, tuple[PlanState, ...]] = {
    "proposed": ("running", "cancelled", "stale"),
    "running": ("paused", "done", "cancelled", "failed"),
    "paused": ("running", "cancelled", "failed"),
    "done": (),
    "cancelled": (),
    "stale": (),
    "failed": (),
}

MoveState: TypeAlias = Literal[
    "waiting",
    "copying",  # The target is a learner.
    "switching",  # The target is in sync, and the source has yet to hand over and leave.
    "done",
    "cancelled",  # The plan ended without it.
]
Measure: TypeAlias = Literal["size", "load"]
Policy: TypeAlias = Literal["manual", "auto"]


class MoveInfo(Struct, frozen=True):
    """With no source it adds a copy, and with no target it drops one."""

    table: str
    partition: int  # When it was planned. The move is of that interval, however it splits.
    source: str | None = field(name="from")
    target: str | None = field(name="to")
    bytes: int
    state: MoveState
    copied_bytes: int
    blocked: str


class Share(Struct, frozen=True):
    """What one node carries."""

    replicas: int
    primaries: int
    bytes: int
    # Operations a second: its copies' writes and their part of the stale reads, and the other reads
    # of its primaries.
    load: float


class NodeForecast(Struct, frozen=True):
    name: str
    zone: str
    before: Share
    after: Share
    host: str = ""


class Forecast(Struct, frozen=True):
    nodes: list[NodeForecast]
    total_bytes: int  # In all copies of all tables.
    moved_bytes: int
    least_bytes: int  # No plan that evens the nodes as well can copy less.
    modulo_share: float  # Of the data, which `hash mod N` would move.
    splits: int
    merges: int
    handovers: int  # Partitions that get another preferred primary.


class PlanProgress(Struct, frozen=True):
    moves_done: int
    copied_bytes: int
    bytes_per_s: float  # Lately.
    seconds_left: float | None  # None while nothing can be told, as when paused.
    blocked: list[str]


class PlanInfo(Struct, frozen=True):
    id: int
    state: PlanState
    reason: str
    outcome: str  # Why it is stale, failed or cancelled.
    by: Measure
    drain: list[str]
    rate: int
    proposed_by: str
    proposed_at: datetime
    approved_by: str | None
    approved_at: datetime | None
    ended_at: datetime | None
    forecast: Forecast
    progress: PlanProgress
    moves: list[MoveInfo]
    work: str = ""  # All that it does, in words. Empty if that is nothing.
    warnings: list[str] = []  # To be read before approving it. One that has ended has none.
    table: str | None = None  # That it salts or rekeys. The forecast is then of that table alone.


class PlanBrief(Struct, frozen=True):
    id: int
    state: PlanState
    reason: str
    moves: int
    bytes: int
    replaces: list[str]  # The dead or wiped nodes whose copies it makes anew.

    @property
    def next_command(self) -> str:
        """What an operator runs to see it through."""
        verb = {"proposed": "approve", "paused": "resume"}.get(self.state, "wait")
        return f"shardkv rebalance {verb} {self.id}"
