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
from shardkv_router.controller.edit import Draft
from shardkv_router.controller.members.liveness import Roster
from shardkv_router.controller.partitions.statistics import Statistics
from shardkv_router.controller.planner import Step
from shardkv_router.controller.plans.model import Redesign
from shardkv_router.controller.plans.registry import Archive, Plan
from shardkv_router.controller.rekey.planning import obstacle_in
from shardkv_router.controller.rekey.shadow import lay_out

SEAL_S_MAX = 2.0
BACK_OFF_S = 4.0
_PROBLEM_CHARACTERS_MAX = 1_000


class Succession:
    def __init__(
        self,
        cluster_map: ClusterMap,
        roster: Roster,
        statistics: Statistics,
        archive: Archive,
        draw_ids: Callable[[Draft, int], int],
    ) -> None:
        self._map = cluster_map
        self._roster = roster
        self._statistics = statistics
        self._archive = archive
        self._draw_ids = draw_ids
        self._heard: dict[tuple[int, int], Copied] = {}  # By heir and partition.
        self._sealed_at = (0, 0.0)  # Which seal, and since when this controller knows of it.
        self._rest_until = 0.0

    def petition(self, petition: Copied) -> None:
        key = petition.heir, petition.partition
        kept = self._heard.get(key, petition)
        self._heard[key] = max(petition, kept, key=lambda each: (each.problem, each.seal))

    def advance(self, draft: Draft, now: datetime) -> None:
        plan = self._archive.under_way
        if plan and plan.redesign:
            self._run(draft, plan, plan.redesign, now)
            return
        self._heard.clear()
        for table in self._map.tables.values():  # Metadata that was rebuilt has no plans.
            if table.heir:
                self._disinherit(draft, table, "no plan needs this heir")

    def end(self, draft: Draft, plan: Plan, state: PlanState, now: datetime, outcome: str) -> None:
        """Leave the table as it was."""
        ended = plan.become(state, now, outcome[:_PROBLEM_CHARACTERS_MAX])
        layout = self._map.layout(plan.redesign.layout) if plan.redesign else None
        if plan.is_under_way and layout and layout.table.heir:
            self._disinherit(draft, layout.table, f"plan {plan.id} is {state}")
        self._archive.put(draft, ended)

    def _run(self, draft: Draft, plan: Plan, redesign: Redesign, now: datetime) -> None:
        layout = self._map.layout(redesign.layout)
        if layout is None:
            self.end(draft, plan, "failed", now, "the table was dropped")
            return
        table, terms = layout.table, layout.table.heir
        if terms is None:
            try:
                with suppress(Unavailable):  # Until enough nodes are up.
                    self._begin(draft, plan, redesign, table)
            except InvalidRequest as error:
                self.end(draft, plan, "failed", now, str(error))
            return
        heard = [self._heard.get((terms.layout, p.id)) for p in layout.partitions]
        words = [word for word in heard if word]
        is_drained = terms.seal and all(word and word.seal == terms.seal for word in heard)
        if loss := self._loss(table, terms):
            self.end(draft, plan, "failed", now, f"{loss}; the table is as it was")
        elif problem := max((word.problem for word in words), default=""):
            outcome = f"{problem}; the table is as it was{_way_to_the_rest(table, redesign)}"
            self.end(draft, plan, "failed", now, outcome)
        elif plan.state == "running" and is_drained:
            self._switch(draft, plan, table, words)
            self._archive.put(draft, plan.become("done", now))
        elif (new := self._terms(plan, table, terms, len(heard) - len(words))) != terms:
            state = "sealed" if new.seal else f"copied at {new.rate:,} B/s a partition"
            draft.put(replace(table, heir=new), f"plan {plan.id}: table {table.name} is {state}")

    def _begin(self, draft: Draft, plan: Plan, redesign: Redesign, table: Table) -> None:
        if obstacle_in(table) or plan.state != "running":
            return
        nodes = self._roster.nodes()
        count = lay_out(redesign, table, self._map, nodes, 0).next_id
        estate = lay_out(redesign, table, self._map, nodes, self._draw_ids(draft, count))
        rate = _share_of(plan, table, len(self._map.partitions_of(table)))
        terms = Heir(layout=estate.heir.layout, rate=rate, whole=redesign.whole)
        for record in [*estate.records, replace(table, heir=terms)]:
            draft.put(record, f"plan {plan.id}: table {table.name} gets an heir")

    def _terms(self, plan: Plan, table: Table, terms: Heir, unfinished: int) -> Heir:
        clock, seal = self._roster.clock, terms.seal
        if seal and self._sealed_at[0] != seal:
            self._sealed_at = seal, clock
        if seal and (plan.state != "running" or clock - self._sealed_at[1] > SEAL_S_MAX):
            seal, self._rest_until = 0, clock + BACK_OFF_S
        elif not seal and not unfinished and plan.state == "running":
            is_ready = clock >= self._rest_until and not self._outage(table)
            seal = self._map.revision + 1 if is_ready else 0
        return replace(terms, seal=seal, rate=_share_of(plan, table, unfinished))

    def _switch(self, draft: Draft, plan: Plan, table: Table, words: Sequence[Copied]) -> None:
        reason = f"plan {plan.id}: table {table.name} has its new layout"
        heir = next(each for each in self._hidden(table) if each.is_heir)
        for hidden in self._map.tables.values():
            if hidden.index_of == table.id:
                draft.delete(hidden, reason)
        for index in heir.indexes:
            if entries := self._map.layout(index.id):
                name = entries_name(table.name, index.name)
                draft.put(replace(entries.table, name=name, index_of=table.id), reason)
        renewed = {index.name: index for index in heir.indexes}
        switched = replace(
            table,
            layout=heir.layout,
            schema=heir.schema,
            salts=heir.salts,
            partitioning=heir.partitioning,
            indexes=tuple(renewed.get(index.name, index) for index in table.indexes),
            heir=None,
            legacy=Legacy(
                version=max(word.row_version for word in words),
                until_ms=max(table.legacy.until_ms, *(word.request_ms + 1 for word in words)),
                witnesses=tuple(sorted({word.witness for word in words})),
                since_ms=table.legacy.until_ms,
            ),
        )
        draft.put(switched, reason)

    def _disinherit(self, draft: Draft, table: Table, reason: str) -> None:
        for hidden in self._hidden(table):
            draft.delete(hidden, reason)
        draft.put(replace(table, heir=None), reason)

    def _hidden(self, table: Table) -> list[Table]:
        """The heir, and its global indexes."""
        heir = table.heir.layout if table.heir else None
        return [each for each in self._map.tables.values() if heir in (each.id, each.index_of)]

    def _involved(self, table: Table) -> Iterator[Partition]:
        for each in (table, *self._hidden(table)):
            yield from self._map.partitions_of(each)

    def _loss(self, table: Table, terms: Heir) -> str:
        """A partition that needs a refill must have it, and plans run one at a time. And after a
        recovery from one copy, the table and its heir may not agree.
        """
        for partition in self._involved(table):
            wiped = [node for node in partition.replicas if self._roster.state(node) == "retired"]
            if wiped and len(partition.replicas) - len(wiped) < partition.quorum:
                return f"{self._roster.name(wiped[0])} came back without its data"
            if partition.id > terms.layout and any(parent.trusted for parent in partition.parents):
                return f"partition {partition.parents[0].id} was lost meanwhile"
        return ""

    def _outage(self, table: Table) -> str:
        is_up = self._roster.is_up
        for partition in self._involved(table):
            if (
                not is_up(partition.primary)
                or sum(map(is_up, partition.in_sync)) < partition.quorum
            ):
                return f"partition {partition.id} has too few copies up"
        return ""

    def moves(self, plan: Plan) -> Iterator[MoveInfo]:
        """One for each partition that the table had."""
        layout = self._map.layout(plan.redesign.layout) if plan.redesign else None
        table = layout.table if layout and plan.is_under_way else None
        blocked = self._blocker(table) if table else ""
        for step in self._archive.steps(plan):
            state: MoveState = "cancelled" if plan.has_ended else "waiting"
            share = 0.0
            if plan.state == "done":
                state, share = "done", 1.0
            elif layout and table and table.heir:
                state, share = self._observe(table.heir, layout.overlapping(step.start, step.end))
            yield self._move(step, state, share, blocked)

    def _blocker(self, table: Table) -> str:
        up = sum(node.state == "up" for node in self._roster.nodes())
        if not table.heir and up < table.replicas:
            return f"the new layout needs {table.replicas} nodes, and {up} are up"
        return obstacle_in(table) or self._outage(table)

    def _observe(self, terms: Heir, partitions: Sequence[Partition]) -> tuple[MoveState, float]:
        if all((terms.layout, partition.id) in self._heard for partition in partitions):
            return "switching", 1.0
        copies = [c for p in partitions if (c := self._statistics.copies.get((p.primary, p.id)))]
        walked = sum(r.rows_built for c in copies for r in c.indexes if r.index == terms.layout)
        return "copying", min(walked / max(sum(copy.rows for copy in copies), 1), 1.0)

    def _move(self, step: Step, state: MoveState, share: float, blocked: str) -> MoveInfo:
        return MoveInfo(
            table=step.table,
            partition=step.partition,
            source=self._roster.name(step.leader),
            target=NEW_LAYOUT,
            bytes=step.size,
            state=state,
            copied_bytes=round(step.size * share),
            blocked=blocked,
        )


def _way_to_the_rest(table: Table, redesign: Redesign) -> str:
    if redesign.schema == table.schema:
        return ""
    check = command_line("table", "rekey", table.name, *key_options(redesign.schema), "--check")
    return f"; `{check}` lists and counts all such rows"


def _share_of(plan: Plan, table: Table, unfinished: int) -> int:
    """Of the plan's rate. It changes only as the number halves, to spare the map."""
    sharers = 1 << max(unfinished - 1, 0).bit_length()
    return max(plan.rate // (table.replicas * sharers), 1) if plan.state == "running" else 0
