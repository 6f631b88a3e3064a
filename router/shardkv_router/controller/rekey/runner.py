"""Runs a plan that salts or rekeys: make the heir, let it fill, seal the table, and switch.

The map says how far it has got, and the primaries repeat their petitions, so a new controller
carries on. The switch needs every partition's word under the seal that stands. One that takes too
long is lifted, and the next has another number.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.control import Copied
from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.indexes import entries_name
from shardkv_proto.plans import NEW_LAYOUT, MoveInfo, MoveState, PlanState
from shardkv_proto.records import Heir, Legacy, Partition, Table
from shardkv_proto.shell import command_line, key_options
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.liveness import Liveness
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Step
from shardkv_router.controller.plans.model import Rekey
from shardkv_router.controller.plans.registry import Plan, PlanRegistry
from shardkv_router.controller.rekey.planning import obstacle_in
from shardkv_router.controller.rekey.shadow import lay_out

SEAL_S_MAX = 2.0
BACK_OFF_S = 4.0
_PROBLEM_CHARACTERS_MAX = 1_000


class RekeyRunner:
    def __init__(
        self,
        cluster_map: ClusterMap,
        liveness: Liveness,
        statistics: Statistics,
        registry: PlanRegistry,
        draw_ids: Callable[[Edit, int], int],
    ) -> None:
        self._map = cluster_map
        self._liveness = liveness
        self._statistics = statistics
        self._registry = registry
        self._draw_ids = draw_ids
        self._heard: dict[tuple[int, int], Copied] = {}  # By heir and partition.
        self._sealed_at = (0, 0.0)  # Which seal, and since when this controller knows of it.
        self._rest_until = 0.0

    def hear(self, request: Copied) -> None:
        key = request.heir, request.partition
        kept = self._heard.get(key, request)
        self._heard[key] = max(request, kept, key=lambda each: (each.problem, each.seal))

    def advance(self, edit: Edit, now: datetime) -> None:
        plan = self._registry.under_way
        if plan and plan.rekey:
            self._run(edit, plan, plan.rekey, now)
            return
        self._heard.clear()
        for table in self._map.tables.values():  # Metadata that was rebuilt has no plans.
            if table.heir:
                self._drop_shadow(edit, table, "no plan needs this heir")

    def end(self, edit: Edit, plan: Plan, state: PlanState, now: datetime, outcome: str) -> None:
        """Leave the table as it was."""
        ended = plan.become(state, now, outcome[:_PROBLEM_CHARACTERS_MAX])
        layout = self._map.layout(plan.rekey.layout) if plan.rekey else None
        if plan.is_under_way and layout and layout.table.heir:
            self._drop_shadow(edit, layout.table, f"plan {plan.id} is {state}")
        self._registry.put(edit, ended)

    def _run(self, edit: Edit, plan: Plan, rekey: Rekey, now: datetime) -> None:
        layout = self._map.layout(rekey.layout)
        if layout is None:
            self.end(edit, plan, "failed", now, "the table was dropped")
            return
        table, backfill = layout.table, layout.table.heir
        if backfill is None:
            try:
                with suppress(Unavailable):  # Until enough nodes are up.
                    self._begin(edit, plan, rekey, table)
            except InvalidRequest as error:
                self.end(edit, plan, "failed", now, str(error))
            return
        heard = [self._heard.get((backfill.layout, p.id)) for p in layout.partitions]
        reports = [report for report in heard if report]
        is_drained = backfill.seal and all(
            report and report.seal == backfill.seal for report in heard
        )
        if loss := self._data_loss(table, backfill):
            self.end(edit, plan, "failed", now, f"{loss}; the table is as it was")
        elif problem := max((report.problem for report in reports), default=""):
            outcome = f"{problem}; the table is as it was{_way_to_the_rest(table, rekey)}"
            self.end(edit, plan, "failed", now, outcome)
        elif plan.state == "running" and is_drained:
            self._cut_over(edit, plan, table, reports)
            self._registry.put(edit, plan.become("done", now))
        elif (
            new := self._next_backfill(plan, table, backfill, len(heard) - len(reports))
        ) != backfill:
            state = "sealed" if new.seal else f"copied at {new.rate:,} B/s a partition"
            edit.put(replace(table, heir=new), f"plan {plan.id}: table {table.name} is {state}")

    def _begin(self, edit: Edit, plan: Plan, rekey: Rekey, table: Table) -> None:
        if obstacle_in(table) or plan.state != "running":
            return
        nodes = self._liveness.nodes()
        count = lay_out(rekey, table, self._map, nodes, 0).next_id
        shadow = lay_out(rekey, table, self._map, nodes, self._draw_ids(edit, count))
        rate = _share_of(plan, table, len(self._map.partitions_of(table)))
        backfill = Heir(layout=shadow.table.layout, rate=rate, whole=rekey.whole)
        for record in [*shadow.records, replace(table, heir=backfill)]:
            edit.put(record, f"plan {plan.id}: table {table.name} gets an heir")

    def _next_backfill(self, plan: Plan, table: Table, backfill: Heir, unfinished: int) -> Heir:
        clock, seal = self._liveness.clock, backfill.seal
        if seal and self._sealed_at[0] != seal:
            self._sealed_at = seal, clock
        if seal and (plan.state != "running" or clock - self._sealed_at[1] > SEAL_S_MAX):
            seal, self._rest_until = 0, clock + BACK_OFF_S
        elif not seal and not unfinished and plan.state == "running":
            is_ready = clock >= self._rest_until and not self._outage(table)
            seal = self._map.revision + 1 if is_ready else 0
        return replace(backfill, seal=seal, rate=_share_of(plan, table, unfinished))

    def _cut_over(self, edit: Edit, plan: Plan, table: Table, reports: Sequence[Copied]) -> None:
        reason = f"plan {plan.id}: table {table.name} has its new layout"
        target = next(each for each in self._hidden(table) if each.is_heir)
        for hidden in self._map.tables.values():
            if hidden.index_of == table.id:
                edit.delete(hidden, reason)
        for index in target.indexes:
            if entries := self._map.layout(index.id):
                name = entries_name(table.name, index.name)
                edit.put(replace(entries.table, name=name, index_of=table.id), reason)
        renewed = {index.name: index for index in target.indexes}
        switched = replace(
            table,
            layout=target.layout,
            schema=target.schema,
            salts=target.salts,
            partitioning=target.partitioning,
            indexes=tuple(renewed.get(index.name, index) for index in table.indexes),
            heir=None,
            legacy=Legacy(
                version=max(report.row_version for report in reports),
                until_ms=max(table.legacy.until_ms, *(report.request_ms + 1 for report in reports)),
                witnesses=tuple(sorted({report.witness for report in reports})),
                since_ms=table.legacy.until_ms,
            ),
        )
        edit.put(switched, reason)

    def _drop_shadow(self, edit: Edit, table: Table, reason: str) -> None:
        for hidden in self._hidden(table):
            edit.delete(hidden, reason)
        edit.put(replace(table, heir=None), reason)

    def _hidden(self, table: Table) -> list[Table]:
        """The heir, and its global indexes."""
        target = table.heir.layout if table.heir else None
        return [each for each in self._map.tables.values() if target in (each.id, each.index_of)]

    def _involved(self, table: Table) -> Iterator[Partition]:
        for each in (table, *self._hidden(table)):
            yield from self._map.partitions_of(each)

    def _data_loss(self, table: Table, backfill: Heir) -> str:
        """A partition that needs a refill must have it, and plans run one at a time. And after a
        recovery from one copy, the table and its heir may not agree.
        """
        for partition in self._involved(table):
            wiped = [node for node in partition.replicas if self._liveness.state(node) == "retired"]
            if wiped and len(partition.replicas) - len(wiped) < partition.quorum:
                return f"{self._liveness.name(wiped[0])} came back without its data"
            if partition.id > backfill.layout and any(
                parent.trusted for parent in partition.parents
            ):
                return f"partition {partition.parents[0].id} was lost meanwhile"
        return ""

    def _outage(self, table: Table) -> str:
        is_up = self._liveness.is_up
        for partition in self._involved(table):
            if (
                not is_up(partition.primary)
                or sum(map(is_up, partition.in_sync)) < partition.quorum
            ):
                return f"partition {partition.id} has too few copies up"
        return ""

    def moves(self, plan: Plan) -> Iterator[MoveInfo]:
        """One for each partition that the table had."""
        layout = self._map.layout(plan.rekey.layout) if plan.rekey else None
        table = layout.table if layout and plan.is_under_way else None
        blocked = self._blocker(table) if table else ""
        for step in self._registry.steps(plan):
            state: MoveState = "cancelled" if plan.has_ended else "waiting"
            share = 0.0
            if plan.state == "done":
                state, share = "done", 1.0
            elif layout and table and table.heir:
                state, share = self._observe(table.heir, layout.overlapping(step.start, step.end))
            yield self._move(step, state, share, blocked)

    def _blocker(self, table: Table) -> str:
        up = sum(node.state == "up" for node in self._liveness.nodes())
        if not table.heir and up < table.replicas:
            return f"the new layout needs {table.replicas} nodes, and {up} are up"
        return obstacle_in(table) or self._outage(table)

    def _observe(self, backfill: Heir, partitions: Sequence[Partition]) -> tuple[MoveState, float]:
        if all((backfill.layout, partition.id) in self._heard for partition in partitions):
            return "switching", 1.0
        copies = [c for p in partitions if (c := self._statistics.copies.get((p.primary, p.id)))]
        copied = sum(r.rows_built for c in copies for r in c.indexes if r.index == backfill.layout)
        return "copying", min(copied / max(sum(copy.rows for copy in copies), 1), 1.0)

    def _move(self, step: Step, state: MoveState, share: float, blocked: str) -> MoveInfo:
        return MoveInfo(
            table=step.table,
            partition=step.partition,
            source=self._liveness.name(step.leader),
            target=NEW_LAYOUT,
            bytes=step.size,
            state=state,
            copied_bytes=round(step.size * share),
            blocked=blocked,
        )


def _way_to_the_rest(table: Table, rekey: Rekey) -> str:
    if rekey.schema == table.schema:
        return ""
    check = command_line("table", "rekey", table.name, *key_options(rekey.schema), "--check")
    return f"; `{check}` lists and counts all such rows"


def _share_of(plan: Plan, table: Table, unfinished: int) -> int:
    """Of the plan's rate. It changes only as the number halves, to spare the map."""
    sharers = 1 << max(unfinished - 1, 0).bit_length()
    return max(plan.rate // (table.replicas * sharers), 1) if plan.state == "running" else 0
