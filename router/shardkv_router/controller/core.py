"""The controller: events go in, and `decide` gives the next atomic write.

One instance serves one term of office. Its driver repeats:

    decision = controller.decide()
    write decision.changes, if the store is at decision.revision and this term still runs
    on success:                      controller.committed(decision), then send decision.answers
    on failure or unknown outcome:   controller.reload(what the store holds now)

Events may arrive while a write is in flight, but `decide` is not called again until it is settled.
Decisions compare the map with what it should be, so a lost write is simply decided again. Only
partitions that an event touched are looked at, so an idle cluster costs nothing for each.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from shardkv_proto.admin import (
    ClockCommand,
    Created,
    CreateIndex,
    CreateTable,
    CreateToken,
    DropIndex,
    DropTable,
    FinishRestore,
    GetClock,
    GetRevision,
    LayoutCommand,
    ListTokens,
    Outlook,
    Refound,
    Revision,
    RevokeToken,
    SetClock,
    TokenCommand,
)
from shardkv_proto.clock import Reading, TimeAnswer
from shardkv_proto.clustermap import ClusterMap
from shardkv_proto.control import Built, Copied, Heartbeat, Sealed
from shardkv_proto.errors import ConditionFailed, Error, Unavailable
from shardkv_proto.inquiries import FindSplit, NodeReport
from shardkv_proto.plans import PlanInfo
from shardkv_proto.records import (
    Cluster,
    Node,
    Partition,
    StorageId,
    Table,
    encode_record,
    is_map_key,
    open_record,
)
from shardkv_router.controller.catalog import restoring, tables, tokens
from shardkv_router.controller.catalog.indexing import Indexer
from shardkv_router.controller.edit import Draft
from shardkv_router.controller.members.clock import ClusterClock
from shardkv_router.controller.members.liveness import Refusal, Roster
from shardkv_router.controller.partitions import unsafe_recovery
from shardkv_router.controller.partitions.leadership import Leadership
from shardkv_router.controller.plans.proposals import Aside, at_once
from shardkv_router.controller.rebalancer import Rebalancer, check_order
from shardkv_router.controller.settings import Settings

ORDERS_MAX = 1_000
_IDS_KEY = "ids"

_Change: TypeAlias = (
    FinishRestore
    | Refound
    | CreateTable
    | DropTable
    | CreateIndex
    | DropIndex
    | LayoutCommand
    | TokenCommand
    | ClockCommand
)
Order: TypeAlias = GetRevision | _Change
Outcome: TypeAlias = object  # The order's answer, or an `Error`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """With no changes, the write only proves that the answers come from the current map."""

    revision: int  # That it was decided on. Changes make the next one.
    changes: dict[str, bytes]  # Empty bytes delete a record.
    reasons: dict[str, str]  # For each change. Empty for one that is not worth telling of.
    answers: dict[int, Outcome]  # By ticket; true once the write has succeeded.


class _Ids(msgspec.Struct, frozen=True):
    """Tables, layouts and partitions draw their ids from one counter, which never goes back."""

    next: int = 1
    token: str = ""  # Of the command that drew last.


class Controller:
    def __init__(
        self,
        revision: int,
        records: Mapping[str, bytes],
        now: float,
        settings: Settings | None = None,
        aside: Aside = at_once,
    ) -> None:
        """Plans are designed by `aside`, whose driver calls `decide` again once one is done."""
        self.map = ClusterMap()
        self._roster = Roster(self.map, now)
        self._clock = ClusterClock(self.map, self._roster, now)
        self._leadership = Leadership(self.map, self._roster)
        self._rebalancer = Rebalancer(
            self.map, self._roster, settings or Settings(), self._draw_ids, aside
        )
        self._indexer = Indexer(self.map, self._draw_ids)
        self._private: dict[str, bytes] = {}
        self._ids = _Ids()
        self._description: Cluster | None = None
        self._orders: dict[int, Order] = {}
        self._tickets = 0
        self._staging: tables.Blueprint | None = None  # For the first order in line.
        self._unreviewed: set[int] = set()
        self.reload(revision, records)

    def describe(self, cluster: Cluster) -> None:
        """Say what the cluster's record should hold. Its id and steps count only if it is new."""
        self._description = cluster

    def heartbeat(self, stream: int, beat: Heartbeat) -> Refusal | None:
        """A node's later streams must have higher numbers."""
        member = self._roster.members.get(beat.node.id)
        old_host = member.node.host if member else beat.node.host
        if refusal := self._roster.hear(stream, beat):
            return refusal
        if old_host != beat.node.host:
            self._clock.follow_reboot(old_host, beat.node)
        for petition in beat.petitions:
            if isinstance(petition, Sealed):
                self._rebalancer.reshaper.petition(beat.node.id, petition)
            elif isinstance(petition, Copied):
                self._rebalancer.succession.petition(petition)
            elif isinstance(petition, Built):
                self._indexer.petition(petition)
            elif self._leadership.petition(beat.node.id, petition):
                self._unreviewed.add(petition.partition)
        return None

    def closed(self, node: StorageId, stream: int, now: float) -> None:
        self._roster.closed(node, stream, now)

    def tick(self, now: float) -> None:
        """Due every `TICK_S`, with elapsed seconds, suspension included."""
        self._roster.tick(now)
        self._clock.tick(now)
        self._unreviewed.update(self._leadership.due())

    def sync_clock(self, reading: Reading, now: float) -> TimeAnswer:
        return self._clock.hear(reading, now)

    def set_time(self, time_of_day: datetime) -> None:
        """For the dates of plans, until cluster time is known. No safety depends on it."""
        self._rebalancer.now = self._clock.steady_date(time_of_day)

    @property
    def survey_interval_s(self) -> float:
        """A survey is `take_reports`, then `take_boundary` for its questions, then `end_survey`."""
        return self._rebalancer.survey_interval_s

    def take_reports(
        self, reports: Mapping[StorageId, NodeReport]
    ) -> list[tuple[StorageId, FindSplit]]:
        """Returns the questions that they raise, each with the node to ask."""
        self._rebalancer.take_reports(reports)
        return self._rebalancer.sizing.questions

    def take_boundary(self, question: FindSplit, boundary: bytes | None) -> None:
        self._rebalancer.sizing.answered(question, boundary)

    def end_survey(self) -> None:
        self._rebalancer.end_survey()

    def submit(self, order: Order) -> int:
        """Returns the ticket that a later decision will answer. Raises for a malformed order."""
        if isinstance(order, CreateTable):
            tables.check_request(order)
        elif isinstance(order, LayoutCommand):
            check_order(order)
        if len(self._orders) >= ORDERS_MAX:
            raise Unavailable(f"the controller has {ORDERS_MAX:,} commands waiting already")
        self._tickets += 1
        self._orders[self._tickets] = order
        return self._tickets

    def reload(self, revision: int, records: Mapping[str, bytes]) -> None:
        """Take all of the store's records, and reconsider everything."""
        public = {key: data for key, data in records.items() if is_map_key(key)}
        private = {key: b"" for key in self._private if key not in records} | {
            key: data
            for key, data in records.items()
            if key not in public and data != self._private.get(key)
        }
        self._learn(revision, self.map.changes_to(public) | private)
        self._roster.changed = True

    def committed(self, decision: Decision) -> None:
        if decision.changes:
            self._learn(decision.revision + 1, decision.changes)
        for ticket in decision.answers:
            del self._orders[ticket]

    def decide(self) -> Decision | None:
        draft = Draft()
        self._record_cluster(draft)
        self._record_nodes(draft)
        self._review_partitions(draft)
        if not draft.changes:
            self._rebalancer.reshaper.advance(draft)  # Sealed partitions serve nobody meanwhile.
        if not draft.changes:
            self._clock.advance(draft)
        answers = self._follow_orders(draft)
        if not draft.changes:
            self._indexer.advance(draft)
        self._rebalancer.advance(draft)
        if not draft.changes and not answers:
            return None
        return Decision(
            revision=self.map.revision,
            changes=draft.changes,
            reasons=draft.reasons,
            answers=answers,
        )

    def _learn(self, revision: int, changes: Mapping[str, bytes]) -> None:
        if data := changes.get(_IDS_KEY):
            self._ids = msgspec.json.decode(open_record(_IDS_KEY, data), type=_Ids)
        public = {key: data for key, data in sorted(changes.items()) if is_map_key(key)}
        if private := {key: data for key, data in changes.items() if key not in public}:
            self._private = {key: data for key, data in (self._private | private).items() if data}
            self._rebalancer.archive.learn(private)
        for record in self.map.apply(revision, public):
            if isinstance(record, Partition):
                self._rebalancer.reshaper.learn(record.id)
            match record:
                case Node() if record.id in self.map.nodes:
                    self._roster.learn(self.map.nodes[record.id])
                case Table():
                    self._unreviewed.update(self.map.partitions)
                case Partition() if record.id in self.map.partitions:
                    self._unreviewed.add(record.id)
                case Partition():
                    self._leadership.forget(record.id)
        if self._staging and self.map.layout(self._staging.table.layout):
            self._staging = None

    def _record_cluster(self, draft: Draft) -> None:
        wanted, recorded = self._description, self.map.cluster
        if wanted and not recorded:
            draft.put(wanted, "a new cluster")
        elif wanted and recorded:
            wanted = replace(wanted, id=recorded.id, steps=recorded.steps)
            if wanted != recorded:
                addresses = ", ".join(router.address for router in wanted.routers)
                draft.put(wanted, f"the routers are {addresses}")

    def _record_nodes(self, draft: Draft) -> None:
        if self._roster.changed:
            self._unreviewed.update(self.map.partitions)
        elif not self._roster.advanced:
            return
        for _, member in sorted(self._roster.members.items()):
            node = member.node
            if draft.full:
                return
            if node.differs_from(recorded := self.map.nodes.get(node.id)):
                draft.put(node, f"{node.name} is {node.state}{', but slow' * node.slow}")
            elif node != recorded:
                draft.put(node, "")
        self._roster.changed = self._roster.advanced = False

    def _review_partitions(self, draft: Draft) -> None:
        self._leadership.begin_write()
        staged = self._staging.table.layout if self._staging else None
        partitions = [p for p in map(self.map.partitions.get, sorted(self._unreviewed)) if p]
        partitions.sort(key=lambda p: self.map.table_of(p) is None)  # Leftovers can wait.
        self._unreviewed = set()
        for partition in partitions:
            if draft.full:
                self._unreviewed.add(partition.id)
            elif self.map.table_of(partition):
                if change := self._leadership.review(partition):
                    draft.put(*change)
            elif partition.layout != staged:
                draft.delete(partition, "no table has this partition")

    def _follow_orders(self, draft: Draft) -> dict[int, Outcome]:
        """Work on the first order that can go on. Questions that wait together share an answer."""
        if draft.full or _IDS_KEY in draft.changes:
            return {}
        for ticket, order in self._orders.items():
            if isinstance(order, GetRevision):
                asking = (t for t, other in self._orders.items() if isinstance(other, GetRevision))
                return dict.fromkeys(asking, Revision(self.map.revision))
            try:
                outcome = self._follow(order, draft)
            except Error as error:
                outcome = error
            if outcome is not None:
                return {ticket: outcome}
            if draft.changes:
                break
        return {}

    def _follow(self, order: _Change, draft: Draft) -> Outcome:
        """An order that changes the map is answered by a later decision, which finds it done."""
        match order:
            case DropTable():
                table = self.map.table_with_id(order.table)
                if table is None:
                    return Revision(self.map.revision)
                self._indexer.drop_table(table, draft)
                return None
            case CreateTable():
                table = self.map.tables.get(order.name)
                if table is None:
                    self._stage(order, draft)
                    return None
                self._abandon_staging()
                if table.token != order.token:
                    raise ConditionFailed(f"table {order.name!r} already exists")
                count, nodes = len(self.map.partitions_of(table)), len(self._roster.nodes())
                return Created(self.map.revision, table, tables.warnings_for(table, count, nodes))
            case CreateToken() | RevokeToken() | ListTokens():
                return tokens.follow(order, self.map, draft)
            case _ if draft.changes:
                return None
            case GetClock():
                return self._clock.info()
            case SetClock():
                return self._clock.set(order, draft)
            case FinishRestore():
                return restoring.finish(order, self.map, draft)
            case Refound():
                placeable = self._placeable_nodes()
                return unsafe_recovery.refound(order, self.map, placeable, self._draw_ids, draft)
            case CreateIndex():
                return self._indexer.create(order, self._placeable_nodes(), draft)
            case DropIndex():
                return self._indexer.drop(order, draft)
            case _:
                return self._with_clock(self._rebalancer.follow(order, draft))

    def _with_clock(self, answer: Outcome) -> Outcome:
        match answer:
            case Outlook():
                problems = [*self._clock.problems(), *answer.problems]
                return replace(answer, problems=problems, clock_skew_ms=self._clock.worst_skew_ms())
            case PlanInfo():
                step = self._clock.step
                return replace(
                    answer,
                    proposed_at=answer.proposed_at + step,
                    approved_at=answer.approved_at and answer.approved_at + step,
                    ended_at=answer.ended_at and answer.ended_at + step,
                )
            case list():
                return list(map(self._with_clock, answer))
        return answer

    def _placeable_nodes(self) -> list[Node]:
        return [node for node in self._roster.nodes() if node.id not in self._rebalancer.draining]

    def _stage(self, order: CreateTable, draft: Draft) -> None:
        """Write as much of a new table as fits: its ids, its partitions, and its record last."""
        blueprint = self._staging
        if not blueprint or not self._owns_ids(blueprint):
            self._abandon_staging()
            if self.map.cluster is None:
                raise Unavailable("the cluster is still being created")
            nodes, usual = self._placeable_nodes(), self.map.cluster.default_replicas
            if order.origin:
                usual = max(min(order.origin.table.replicas, len(nodes)), 1)
            copies = order.replicas or usual
            blueprint = tables.design(order, self.map, nodes, copies, self._ids.next)
            self._staging = blueprint
        reason = f"table {order.name} is created"
        draft.put_private(_IDS_KEY, _ids_after(blueprint), reason)
        for partition in blueprint.partitions:
            if draft.full:
                return
            if self.map.partitions.get(partition.id) != partition:
                draft.put(partition, reason)
        draft.put(blueprint.table, reason)

    def _draw_ids(self, draft: Draft, count: int) -> int:
        """The first of some new ids. One write can draw only once."""
        draft.put_private(_IDS_KEY, _Ids(self._ids.next + count), "new partitions need ids")
        return self._ids.next

    def _owns_ids(self, blueprint: tables.Blueprint) -> bool:
        """False if it was drawn up from a stale reading of the store."""
        return self._ids.next == blueprint.table.id or self._ids == _ids_after(blueprint)

    def _abandon_staging(self) -> None:
        if self._staging:
            self._unreviewed.update(self.map.partitions)
            self._staging = None


def ids_record(next_id: int) -> dict[str, bytes]:
    """For metadata that is rebuilt: the record that has ids go on from here."""
    return {_IDS_KEY: encode_record(_Ids(next_id))}


def _ids_after(blueprint: tables.Blueprint) -> _Ids:
    return _Ids(blueprint.partitions[-1].id + 1, blueprint.table.token)
