"""Runs a plan that salts or rekeys: create the shadow table, backfill, seal, and cut over."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.cluster.control import Copied
from shardkv_proto.cluster.plans import MoveState
from shardkv_proto.encoding.indexes import entries_name
from shardkv_proto.encoding.shell import command_line, key_options
from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.records import Cutover, Partition, Rekeying, Retirement, Table
from shardkv_router.controller.edit import AllocateIds, Edit
from shardkv_router.controller.plans.registry import Plan, Rekey
from shardkv_router.controller.plans.runner import MoveStatus, Runner
from shardkv_router.controller.rekey.planning import obstacle_in
from shardkv_router.controller.rekey.shadow import lay_out

SEAL_S_MAX = 2.0
BACK_OFF_S = 4.0


@dataclass
class RekeyRunner(Runner):
    _allocate_ids: AllocateIds
    _heard: dict[tuple[int, int], Copied] = field(default_factory=dict)  # By shadow and partition.
    _sealed_at: tuple[int, float] = (0, 0.0)  # Which seal, and since when we have known of it.
    _rest_until: float = 0.0

    def hear(self, request: Copied) -> None:
        key = request.shadow, request.partition
        kept = self._heard.get(key, request)
        self._heard[key] = max(request, kept, key=lambda each: (each.problem, each.seal))

    def clean_up(self, edit: Edit) -> None:
        """For when no rekey is under way. Rebuilt metadata has shadow tables, but no plans."""
        self._heard.clear()
        for table in self._map.tables.values():
            if table.rekeying:
                self._drop_shadow(edit, table, "no plan needs this shadow table")

    def _roll_back(self, edit: Edit, plan: Plan, reason: str) -> bytes:
        if (layout := self._source(plan)) and layout.table.rekeying:
            self._drop_shadow(edit, layout.table, reason)
        return b""

    def _source(self, plan: Plan) -> Layout | None:
        """None once the table is dropped."""
        layout = self._map.layout(plan.rekey.layout) if plan.rekey else None
        return None if layout and layout.table.retired else layout

    def advance(self, edit: Edit, plan: Plan, now: datetime) -> None:
        layout, rekey = self._source(plan), plan.rekey
        if layout is None or rekey is None:
            self.end(edit, plan, "failed", now, "the table was dropped")
            return
        table, backfill = layout.table, layout.table.rekeying
        if backfill is None:
            try:
                with suppress(Unavailable):  # Until enough nodes are up.
                    self._begin(edit, plan, rekey, table)
            except InvalidRequest as error:
                self.end(edit, plan, "failed", now, str(error))
            return
        heard = [self._heard.get((backfill.layout, p.id)) for p in layout.partitions]
        reports = [report for report in heard if report]
        unfinished = len(heard) - len(reports)
        is_drained = backfill.seal and all(r and r.seal == backfill.seal for r in heard)
        if loss := self._data_loss(table, backfill):
            self.end(edit, plan, "failed", now, f"{loss}; the table is as it was")
        elif problem := max((report.problem for report in reports), default=""):
            outcome = f"{problem}; the table is as it was{_how_to_list_conflicts(table, rekey)}"
            self.end(edit, plan, "failed", now, outcome)
        elif plan.state == "running" and is_drained:
            self._cut_over(edit, plan, table, reports)
            self._registry.put(edit, plan.become("done", now))
        elif (new := self._next_backfill(plan, table, backfill, unfinished)) != backfill:
            state = "sealed" if new.seal else f"copied at {new.rate:,} B/s a partition"
            edit.put(replace(table, rekeying=new), f"plan {plan.id}: table {table.name} is {state}")

    def _begin(self, edit: Edit, plan: Plan, rekey: Rekey, table: Table) -> None:
        if obstacle_in(table) or plan.state != "running":
            return
        nodes = self._liveness.nodes()
        count = lay_out(rekey, table, self._map, nodes, 0).next_id
        shadow = lay_out(rekey, table, self._map, nodes, self._allocate_ids(edit, count))
        rate = _share_of(plan, table, len(self._map.partitions_of(table)))
        backfill = Rekeying(layout=shadow.table.layout, rate=rate)
        for record in [*shadow.records, replace(table, rekeying=backfill)]:
            edit.put(record, f"plan {plan.id}: table {table.name} gets a shadow table")

    def _next_backfill(
        self, plan: Plan, table: Table, backfill: Rekeying, unfinished: int
    ) -> Rekeying:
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
        target = next(each for each in self._hidden(table) if each.is_shadow)
        for hidden in self._map.tables.values():
            if hidden.index_of == table.id and hidden.is_index:
                edit.delete(hidden, reason)
        for index in target.indexes:
            if entries := self._map.layout(index.id):
                name = entries_name(table.name, index.name)
                edit.put(replace(entries.table, name=name, index_of=table.id), reason)
        ceiling = max(report.row_version for report in reports)
        edit.put(_retired(table, target.id, Retirement(ceiling)), reason)
        renewed = {index.name: index for index in target.indexes}
        switched = replace(
            table,
            layout=target.layout,
            schema=target.schema,
            salts=target.salts,
            partitioning=target.partitioning,
            indexes=tuple(renewed.get(index.name, index) for index in table.indexes),
            rekeying=None,
            retired_layouts=(*table.retired_layouts, table.layout),
            cutover=Cutover(
                version=ceiling,
                until_ms=max(
                    table.cutover.until_ms, *(report.request_ms + 1 for report in reports)
                ),
                primaries=tuple(sorted({report.primary for report in reports})),
                since_ms=table.cutover.until_ms,
            ),
        )
        edit.put(switched, reason)

    def _drop_shadow(self, edit: Edit, table: Table, reason: str) -> None:
        for hidden in self._hidden(table):
            edit.delete(hidden, reason)
        edit.put(replace(table, rekeying=None), reason)

    def _hidden(self, table: Table) -> list[Table]:
        """The shadow table, and its global indexes."""
        target = table.rekeying.layout if table.rekeying else None
        return [each for each in self._map.tables.values() if target in (each.id, each.index_of)]

    def _involved(self, table: Table) -> Iterator[Partition]:
        for each in (table, *self._hidden(table)):
            yield from self._map.partitions_of(each)

    def _data_loss(self, table: Table, backfill: Rekeying) -> str:
        """A partition that needs a refill must have it, and plans run one at a time. And after a
        recovery from one copy, the table and its shadow may not agree.
        """
        for partition in self._involved(table):
            wiped = [node for node in partition.replicas if self._liveness.state(node) == "retired"]
            if wiped and len(partition.replicas) - len(wiped) < partition.quorum:
                return f"{self._liveness.name(wiped[0])} came back without its data"
            if partition.id > backfill.layout and any(p.trusted for p in partition.parents):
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

    def observe(self, plan: Plan) -> Iterator[MoveStatus]:
        """It has one move for each partition that the table had."""
        layout = self._source(plan)
        blocked = self._blocker(layout.table) if layout else ""
        for step in self._registry.steps(plan):
            if not layout or not (backfill := layout.table.rekeying):
                yield MoveStatus("waiting", 0, blocked)
                continue
            state, share = self._progress(backfill, layout.overlapping(step.start, step.end))
            yield MoveStatus(state, round(step.size * share), blocked)

    def _blocker(self, table: Table) -> str:
        up = sum(node.state == "up" for node in self._liveness.nodes())
        if not table.rekeying and up < table.replicas:
            return f"the new layout needs {table.replicas} nodes, and {up} are up"
        return obstacle_in(table) or self._outage(table)

    def _progress(
        self, backfill: Rekeying, partitions: Sequence[Partition]
    ) -> tuple[MoveState, float]:
        if all((backfill.layout, partition.id) in self._heard for partition in partitions):
            return "switching", 1.0
        copies = [c for p in partitions if (c := self._statistics.copies.get((p.primary, p.id)))]
        copied = sum(r.rows_built for c in copies for r in c.indexes if r.index == backfill.layout)
        return "copying", min(copied / max(sum(copy.rows for copy in copies), 1), 1.0)


def _retired(table: Table, id: int, retirement: Retirement) -> Table:
    """The hidden table that keeps the old layout, in the record that the shadow table had."""
    return replace(
        table,
        id=id,
        name=f"{table.name}/+history-{table.layout}",
        index_of=table.id,
        indexes=(),
        rekeying=None,
        dropping=False,
        retired_layouts=(),
        retired=retirement,
    )


def _how_to_list_conflicts(table: Table, rekey: Rekey) -> str:
    if rekey.schema == table.schema:
        return ""
    options = [*key_options(rekey.schema), "--check"]
    check = command_line("table", "rekey", table.name, options=options)
    return f"; `{check}` lists and counts all such rows"


def _share_of(plan: Plan, table: Table, unfinished: int) -> int:
    """Of the plan's rate. It changes only as the number halves, to spare the map."""
    sharers = 1 << max(unfinished - 1, 0).bit_length()
    return max(plan.rate // (table.replicas * sharers), 1) if plan.state == "running" else 0
