"""The controller: events go in, and `decide` gives the next atomic write.

One instance serves one term. Its driver repeats:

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
    HoldCommand,
    LayoutCommand,
    ListTokens,
    Outlook,
    PutHold,
    RecordEvent,
    ReleaseHold,
    RenameTable,
    Revision,
    RevokeToken,
    SetClock,
    SetHistory,
    SetProperties,
    SetTtl,
    SetTtlField,
    SteerPlan,
    TokenCommand,
    UnsafeRecover,
)
from shardkv_proto.auditing import DELETE_RANGE, REPAIR_INDEX, event_of
from shardkv_proto.cluster.audit import AuditEntry, Caller
from shardkv_proto.cluster.clock import Reading, TimeAnswer
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.control import Built, Copied, Drained, Heartbeat, Sealed
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.errors import ConditionFailed, Error, Unavailable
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
from shardkv_proto.reports.queries import FindSplit, NodeReport
from shardkv_router.controller.catalog import properties, renaming, restoring, tables, tokens
from shardkv_router.controller.catalog.dropping import Dropper
from shardkv_router.controller.catalog.expiry import TtlChanges
from shardkv_router.controller.catalog.history import Retention
from shardkv_router.controller.catalog.indexing import Indexer, with_indexes
from shardkv_router.controller.catalog.versions import Versions
from shardkv_router.controller.edit import Edit
from shardkv_router.controller.members.clock import ClusterClock
from shardkv_router.controller.members.liveness import Liveness, Refusal
from shardkv_router.controller.partitions import unsafe_recovery
from shardkv_router.controller.partitions.leadership import Leadership
from shardkv_router.controller.plans.proposals import RunInBackground, run_inline
from shardkv_router.controller.rebalancer import Rebalancer, check_command
from shardkv_router.controller.settings import Settings
from shardkv_router.controller.trail import Trail, with_answer

COMMANDS_MAX = 1_000
_EVENTS_A_WRITE_MAX = 16
_IDS_KEY = "ids"

_OtherCommand: TypeAlias = (
    FinishRestore
    | UnsafeRecover
    | CreateTable
    | DropTable
    | SetHistory
    | SetTtl
    | SetTtlField
    | SetProperties
    | RenameTable
    | HoldCommand
    | CreateIndex
    | DropIndex
    | LayoutCommand
    | TokenCommand
    | ClockCommand
)
ControllerCommand: TypeAlias = GetRevision | RecordEvent | _OtherCommand
_Answer: TypeAlias = object  # The command's answer, or an `Error`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """With no changes, the write only proves that the answers come from the current map."""

    revision: int  # That it was decided on. Changes make the next one.
    changes: dict[str, bytes]  # Empty bytes delete a record.
    reasons: dict[str, str]  # For each change. Empty for one that is not worth telling of.
    answers: dict[int, _Answer]  # By ticket; true once the write has succeeded.


class _Ids(msgspec.Struct, frozen=True):
    """Tables, layouts and partitions take their ids from one counter, which never goes back."""

    next: int = 1
    token: str = ""  # Of the command that took some last.


class Controller:
    def __init__(
        self,
        revision: int,
        records: Mapping[str, bytes],
        now: float,
        settings: Settings | None = None,
        background: RunInBackground = run_inline,
    ) -> None:
        """`background` designs plans. The driver calls `decide` again when one is done."""
        self.map = ClusterMap()
        self._liveness = Liveness(self.map, now)
        self._clock = ClusterClock(self.map, self._liveness, now)
        self._leadership = Leadership(self.map, self._liveness)
        self._rebalancer = Rebalancer(
            self.map, self._liveness, settings or Settings(), self._allocate_ids, background
        )
        self._indexer = Indexer(self.map, self._allocate_ids)
        self._ttl_changes = TtlChanges(self.map, self._allocate_ids)
        self._versions = Versions(self.map, self._clock)
        self._dropper = Dropper(self.map, self._liveness, self._versions)
        self._retention = Retention(self.map, self._liveness, self._clock)
        self._trail = Trail(self.map)
        self._private: dict[str, bytes] = {}
        self._ids = _Ids()
        self._description: Cluster | None = None
        self._commands: dict[int, ControllerCommand] = {}
        self._entries: dict[int, AuditEntry] = {}  # For those of the commands that are audited.
        self._tickets = 0
        self._staging: tables.Blueprint | None = None  # For the first command in line.
        self._unreviewed: set[int] = set()
        self.reload(revision, records)

    def describe(self, cluster: Cluster) -> None:
        """Say what the cluster's record should hold. Its id counts only if it is new."""
        self._description = cluster

    def heartbeat(self, stream: int, beat: Heartbeat) -> Refusal | None:
        """A node's later streams must have higher numbers."""
        if refusal := self._liveness.hear(stream, beat):
            return refusal
        self._dropper.hear_unlocked(beat.unlocked)
        for request in beat.requests:
            if isinstance(request, Sealed):
                self._rebalancer.split_merge.hear(beat.node.id, request)
            elif isinstance(request, Copied):
                self._rebalancer.rekeys.hear(request)
            elif isinstance(request, Drained):
                self._dropper.hear(request)
            elif isinstance(request, Built):
                self._indexer.hear(request)
                self._ttl_changes.hear(request)
            elif self._leadership.hear(beat.node.id, request):
                self._unreviewed.add(request.partition)
        return None

    def closed(self, node: StorageId, stream: int, now: float) -> None:
        self._liveness.closed(node, stream, now)

    def tick(self, now: float) -> None:
        """Due every `TICK_S`, with elapsed seconds, suspension included."""
        self._liveness.tick(now)
        self._clock.tick(now)
        self._unreviewed.update(self._leadership.due())

    def sync_clock(self, reading: Reading, now: float) -> TimeAnswer:
        return self._clock.hear(reading, now)

    def set_time(self, time_of_day: datetime) -> None:
        """For the dates of plans, until cluster time is known. No safety depends on it."""
        self._rebalancer.now = self._clock.steady_date(time_of_day)

    @property
    def poll_interval_s(self) -> float:
        """A poll is `take_reports`, then `take_boundary` for its questions, then `end_poll`."""
        return self._rebalancer.poll_interval_s

    def take_reports(
        self, reports: Mapping[StorageId, NodeReport]
    ) -> list[tuple[StorageId, FindSplit]]:
        """Returns the questions that they raise, each with the node to ask."""
        self.take_versions(reports)
        self._rebalancer.take_reports(reports)
        return self._rebalancer.sizing.questions

    def take_versions(self, reports: Mapping[StorageId, NodeReport]) -> None:
        """Due just before a table is created or dropped. The reports need name no copies."""
        self._versions.hear(reports)

    def take_boundary(self, question: FindSplit, boundary: bytes | None) -> None:
        self._rebalancer.sizing.answered(question, boundary)

    def end_poll(self) -> None:
        self._rebalancer.end_poll()

    def submit(self, command: ControllerCommand) -> int:
        """Returns the ticket that a later decision will answer. Raises for a malformed command."""
        if isinstance(command, CreateTable):
            tables.check_request(command)
        elif isinstance(command, LayoutCommand):
            check_command(command)
        if len(self._commands) >= COMMANDS_MAX:
            raise Unavailable(f"the controller has {COMMANDS_MAX:,} commands waiting already")
        self._tickets += 1
        self._commands[self._tickets] = command
        return self._tickets

    def audit(self, ticket: int, caller: Caller | None, now: float, time_of_day: datetime) -> None:
        """Have the trail tell of a command that has just been submitted, if it is one to tell of.

        A step that a router takes in the course of another command has no caller.
        """
        command = self._commands[ticket]
        if isinstance(command, RecordEvent):
            event = command.event
        elif caller and command.is_audited:
            event = event_of(command, caller, self.map)
        else:
            return
        if isinstance(command, SteerPlan):
            event = replace(event, table=self._rebalancer.table_in(command.plan))
        self._entries[ticket] = self._trail.entry(event, self._clock.date_at(now, time_of_day))

    def reload(self, revision: int, records: Mapping[str, bytes]) -> None:
        """Take all of the store's records, and reconsider everything."""
        public = {key: data for key, data in records.items() if is_map_key(key)}
        private = {key: b"" for key in self._private if key not in records} | {
            key: data
            for key, data in records.items()
            if key not in public and data != self._private.get(key)
        }
        self._learn(revision, self.map.changes_to(public) | private)
        self._liveness.changed = True

    def committed(self, decision: Decision) -> None:
        if decision.changes:
            self._learn(decision.revision + 1, decision.changes)
        for ticket in decision.answers:
            del self._commands[ticket]
            self._entries.pop(ticket, None)

    def decide(self) -> Decision | None:
        edit = Edit()
        self._record_cluster(edit)
        self._record_nodes(edit)
        self._review_partitions(edit)
        if not edit.changes:
            self._rebalancer.split_merge.advance(edit)  # Sealed partitions serve nobody meanwhile.
        if not edit.changes:
            self._clock.advance(edit)
        answers = self._execute_commands(edit)
        if not edit.changes:
            self._dropper.advance(edit)
        if not edit.changes:
            self._indexer.advance(edit)
        if not edit.changes:
            self._ttl_changes.advance(edit)
        if not edit.changes:
            self._retention.advance(edit)
        self._rebalancer.advance(edit)
        if not edit.changes and not answers:
            return None
        return Decision(
            revision=self.map.revision,
            changes=edit.changes,
            reasons=edit.reasons,
            answers=answers,
        )

    def _learn(self, revision: int, changes: Mapping[str, bytes]) -> None:
        if data := changes.get(_IDS_KEY):
            self._ids = open_record(_IDS_KEY, data, _Ids)
        public = {key: data for key, data in sorted(changes.items()) if is_map_key(key)}
        if private := {key: data for key, data in changes.items() if key not in public}:
            self._private = {key: data for key, data in (self._private | private).items() if data}
            self._rebalancer.registry.learn(private)
            self._trail.learn(private)
        for record in self.map.apply(revision, public):
            if isinstance(record, Partition):
                self._rebalancer.split_merge.learn(record.id)
            match record:
                case Node() if record.id in self.map.nodes:
                    self._liveness.learn(self.map.nodes[record.id])
                case Table():
                    self._unreviewed.update(self.map.partitions)
                case Partition() if record.id in self.map.partitions:
                    self._unreviewed.add(record.id)
                case Partition():
                    self._leadership.forget(record.id)
        if self._staging and self.map.layout(self._staging.table.layout):
            self._staging = None

    def _record_cluster(self, edit: Edit) -> None:
        wanted, recorded = self._description, self.map.cluster
        if wanted and not recorded:
            edit.put(wanted, "a new cluster")
        elif wanted and recorded:
            wanted = replace(
                wanted, id=recorded.id, steps=recorded.steps, version_floor=recorded.version_floor
            )
            if wanted != recorded:
                addresses = ", ".join(router.address for router in wanted.routers)
                edit.put(wanted, f"the routers are {addresses}")

    def _record_nodes(self, edit: Edit) -> None:
        if self._liveness.changed:
            self._unreviewed.update(self.map.partitions)
        elif not self._liveness.advanced:
            return
        for _, member in sorted(self._liveness.members.items()):
            node = member.node
            if edit.full:
                return
            if node.differs_from(recorded := self.map.nodes.get(node.id)):
                edit.put(node, f"{node.name} is {node.state}{', but slow' * node.slow}")
            elif node != recorded:
                edit.put(node, "")
        self._liveness.changed = self._liveness.advanced = False

    def _review_partitions(self, edit: Edit) -> None:
        self._leadership.begin_write()
        staged = {each.layout for each in self._staging.partitions} if self._staging else set()
        partitions = [p for p in map(self.map.partitions.get, sorted(self._unreviewed)) if p]
        partitions.sort(key=lambda p: self.map.table_of(p) is None)  # Leftovers can wait.
        self._unreviewed = set()
        for partition in partitions:
            if edit.full:
                self._unreviewed.add(partition.id)
            elif self.map.table_of(partition):
                if change := self._leadership.review(partition):
                    edit.put(*change)
            elif partition.layout not in staged:
                edit.delete(partition, "no table has this partition")

    def _execute_commands(self, edit: Edit) -> dict[int, _Answer]:
        """Work on the first command that can go on. Waiting `GetRevision`s share an answer."""
        if edit.full or _IDS_KEY in edit.changes:
            return {}
        for ticket, command in self._commands.items():
            if isinstance(command, GetRevision):
                asking = (t for t, c in self._commands.items() if isinstance(c, GetRevision))
                return dict.fromkeys(asking, Revision(self.map.revision))
            if isinstance(command, RecordEvent):
                return self._record_events(edit)
            size_bytes = edit.size_bytes
            try:
                outcome = self._execute(command, edit)
            except Error as error:
                outcome = error
            if entry := self._entries.get(ticket):
                self._trail.put(
                    edit, with_answer(entry, outcome), acts=edit.size_bytes > size_bytes
                )
            if outcome is not None:
                return {ticket: outcome}
            if edit.changes:
                break
        return {}

    def _record_events(self, edit: Edit) -> dict[int, _Answer]:
        """Those that wait share a write, unless they tell of the same action."""
        tickets: dict[str, int] = {}
        for ticket, command in self._commands.items():
            if edit.full or len(tickets) == _EVENTS_A_WRITE_MAX:
                break
            if isinstance(command, RecordEvent) and command.event.id not in tickets:
                entry, tickets[command.event.id] = self._entries[ticket], ticket
                acts = entry.action in (DELETE_RANGE, REPAIR_INDEX) and entry.outcome == "started"
                self._trail.put(edit, entry, acts=acts)
        return dict.fromkeys(tickets.values(), Revision(self.map.revision))

    def _execute(self, command: _OtherCommand, edit: Edit) -> _Answer:
        """A command that changes the map is answered by a later decision, which finds it done."""
        match command:
            case CreateTable():
                table = self.map.tables.get(command.name)
                if table is None:
                    self._stage(command, edit)
                    return None
                self._abandon_staging()
                if table.token != command.token:
                    raise ConditionFailed(f"table {command.name!r} already exists")
                count, nodes = len(self.map.partitions_of(table)), len(self._liveness.nodes())
                return Created(self.map.revision, table, tables.warnings_for(table, count, nodes))
            case CreateToken() | RevokeToken() | ListTokens():
                return tokens.execute(command, self.map, self._clock.time_ms() or 0, edit)
            case _ if edit.changes:
                return None
            case DropTable():
                return self._dropper.drop(command, edit)
            case GetClock():
                return self._clock.info()
            case SetClock():
                return self._clock.set(command, edit)
            case FinishRestore():
                return restoring.finish(command, self.map, self._allocate_ids, edit)
            case SetTtl():
                return self._ttl_changes.set_ttl(command, edit)
            case SetTtlField():
                return self._ttl_changes.set_field(command, edit)
            case SetHistory():
                return self._retention.set_history(command, edit)
            case SetProperties():
                return properties.set_properties(command, self.map, edit)
            case PutHold() | ReleaseHold():
                return self._retention.hold(command, edit)
            case RenameTable():
                return renaming.rename(command, self.map, edit)
            case UnsafeRecover():
                placeable, floor = (
                    self._placeable_nodes(),
                    self._versions.after_loss(command.version),
                )
                return unsafe_recovery.recover(
                    command, self.map, placeable, floor, self._allocate_ids, edit
                )
            case CreateIndex():
                return self._indexer.create(command, self._placeable_nodes(), edit)
            case DropIndex():
                return self._indexer.drop(command, edit)
            case _:
                return self._with_clock(self._rebalancer.execute(command, edit))

    def _with_clock(self, answer: _Answer) -> _Answer:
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
        return [node for node in self._liveness.nodes() if node.id not in self._rebalancer.draining]

    def _stage(self, command: CreateTable, edit: Edit) -> None:
        """Write as much of a new table as fits: its ids, its partitions, and its record last."""
        blueprint = self._staging
        if not blueprint or not self._owns_ids(blueprint):
            self._abandon_staging()
            if self.map.cluster is None:
                raise Unavailable("the cluster is still being created")
            nodes, usual = self._placeable_nodes(), self.map.cluster.default_replicas
            if command.origin:
                usual = max(min(command.origin.table.replicas, len(nodes)), 1)
            copies = command.replicas or usual
            floor = self._versions.for_new_table()
            blueprint = tables.design(command, self.map, nodes, copies, self._ids.next, floor)
            self._staging = blueprint = with_indexes(blueprint, command, self.map, nodes)
        reason = f"table {command.name} is created"
        edit.put_private(_IDS_KEY, _ids_after(blueprint), reason)
        for partition in blueprint.partitions:
            if edit.full:
                return
            if self.map.partitions.get(partition.id) != partition:
                edit.put(partition, reason)
        for table in (*blueprint.hidden, blueprint.table):
            edit.put(table, reason)

    def _allocate_ids(self, edit: Edit, count: int) -> int:
        """The first of some new ids. One write can allocate only once."""
        edit.put_private(_IDS_KEY, _Ids(self._ids.next + count), "new partitions need ids")
        return self._ids.next

    def _owns_ids(self, blueprint: tables.Blueprint) -> bool:
        """False if it was made from a stale reading of the store."""
        return self._ids.next == blueprint.table.id or self._ids == _ids_after(blueprint)

    def _abandon_staging(self) -> None:
        if self._staging:
            self._unreviewed.update(self.map.partitions)
            self._staging = None


def ids_record(next_id: int) -> dict[str, bytes]:
    """For metadata that is rebuilt: the record that has ids go on from here."""
    return {_IDS_KEY: encode_record(_Ids(next_id))}


def _ids_after(blueprint: tables.Blueprint) -> _Ids:
    return _Ids(blueprint.next_id, blueprint.table.token)
