"""What a primary does for its partition, from when it has taken over until it steps down."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Protocol

from msgspec.structs import replace

from shardkv_proto.cluster.control import Built, ControlRequest, Drained
from shardkv_proto.encoding.versions import FIRST_STAMP
from shardkv_proto.records import Table
from shardkv_server.core.partition.effects import Effect
from shardkv_server.core.partition.locks import Locks
from shardkv_server.core.partition.outbox.messages import BatchAck, OutboxItem, Resolve
from shardkv_server.core.partition.outbox.queue import Outbox, Writer, decode_record
from shardkv_server.core.partition.outbox.sender import Sender
from shardkv_server.core.partition.proposal import Proposal, Room
from shardkv_server.core.partition.state import PartitionState
from shardkv_server.core.partition.triggers import Trigger
from shardkv_server.core.partition.uncommitted import Backlog, Uncommitted
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.runtime import ticks
from shardkv_server.core.storage.sections import OUTBOX
from shardkv_server.core.storage.store import Damaged

CLEAR_TICKS = ticks(0.25)  # All partitions clear in the same tick, and so share messages.

NOT_READY = "has no primary that is ready"

Done = Callable[[bool], None]  # Learns that an entry has committed, or that its fate is unknown.
TriggerMakers = Mapping[int, Callable[["Leader"], Trigger]]


class Work(Enum):
    """Who wants to propose."""

    CLIENT = auto()
    BACKGROUND = auto()  # It has a share of the outbox, so it neither crowds out nor starves.
    DELIVERY = auto()  # From another partition's outbox, for which clients may be waiting.
    BARRIER = auto()  # It adds nothing to the outbox.
    DECISION = auto()  # Of a transaction that was admitted when it took its locks.
    RESOLUTION = auto()  # It frees locks, so it is let in for as long as the log goes on.


class Participant(Protocol):
    """What acts for transactions, once one has come the leader's way."""

    def stop(self) -> None: ...


class Leader:
    def __init__(
        self, primary: Primary, state: PartitionState, table: Table, backlog: Backlog
    ) -> None:
        """Raises `Damaged`."""
        self.primary, self.state, self.table = primary, state, table
        self.copy = copy = primary.copy
        owed = [item for _, record in copy.items(OUTBOX) for item in decode_record(record)]
        owed.sort(key=attrgetter("version", "present"))
        self.log = Uncommitted(copy, backlog)
        self.locks = Locks(copy, backlog)
        self.participant: Participant | None = None
        # For a table with no history: whether a key has changed since a stamp, as a reader sees it.
        self.has_changed: Callable[[bytes, int], bool] | None = None
        self.triggers: dict[int, Trigger] = {}
        self.outbox = Outbox(copy.runtime, backlog)
        self.outbox.add(owed, in_background=True)
        self.sender = Sender(
            copy.runtime, copy.record.id, self._pack, self.outbox.remove, lingers=self._lingers
        )
        self.resolver = Sender(copy.runtime, copy.record.id, list, self.outbox.remove, Resolve)
        self._send(owed)
        self.is_table_stored = True
        self.stamps = state.stamps
        self.on_settled: Callable[[], None] | None = None  # After each entry's `done`.
        self._has_history = False

    def on_table(self, table: Table, wanted: TriggerMakers) -> None:
        self.table = table
        if table.retired:  # The new layout had it all before the cutover, and takes no more.
            self.sender.give_up()
            self.resolver.give_up()
        for id in self.triggers.keys() - wanted.keys():
            self.triggers.pop(id).stop()
        self.triggers = {id: self.triggers.get(id) or make(self) for id, make in wanted.items()}
        for trigger in self.triggers.values():
            trigger.on_table(table)

    @property
    def is_sealed(self) -> bool:
        """By itself for a split or merge, or with its table for a drop, a cutover and after."""
        table = self.table
        if self.primary.seal.is_closed or table.dropping or table.retired:
            return True
        return table.rekeying is not None and table.rekeying.seal > 0

    @property
    def awaits_history(self) -> bool:
        """Its table is from 0.1.0, and no entry has yet said where the history begins."""
        if not self._has_history:
            self._has_history = (
                bool(self.table.index_of) or self.state.history.horizon >= FIRST_STAMP
            )
        return not self._has_history

    @property
    def is_serving(self) -> bool:
        return self.primary.has_taken_over and not self.is_sealed

    # Proposing.

    def refusal(self, work: Work = Work.CLIENT, target: int | None = None) -> str:
        """Why nothing may be proposed now, if that is so. Background work may be for one layout."""
        if not (self._may_resolve if work is Work.RESOLUTION else self.is_serving):
            return NOT_READY
        if not self.is_table_stored:
            return "is storing a change to its table"
        if work is Work.RESOLUTION:
            return ""
        if work is Work.DECISION:
            return self.primary.blocker()
        # A backlog of writers may be waiting for this very delivery. A full memtable alone is usual
        # under a bulk load, whose writers would then be let in ahead of every index.
        if self.log.is_overloaded and (work is not Work.DELIVERY or self.copy.store.is_backlogged):
            return "is overloaded"
        if blocker := self.primary.blocker():
            return blocker
        if work is Work.BACKGROUND:
            is_full = not self.outbox.has_room_in_background(target)
        else:
            is_full = work is not Work.BARRIER and self.outbox.is_full()
        return self.outbox.describe_lag() if is_full else ""

    @property
    def _may_resolve(self) -> bool:
        """A table's seal waits for that. A split's ends the log, and the children carry on."""
        return self.primary.has_taken_over and not (
            self.primary.seal.is_closed or self.table.retired
        )

    def begin(self, room: Room | None = None, floor: int = 0) -> Proposal:
        """A `floor` is that of a proposal which this one replaces, in the same step."""
        room = room or Room()
        if self.triggers:
            room.entry_bytes = min(room.entry_bytes, self.outbox.entry_bytes_max)
        triggers = list(self.triggers.values())
        floor = floor or max(self.primary.version, self.stamps.now())
        keeps_history = not (self.table.index_of or self.table.restoring)
        return Proposal(self.log, self.outbox, triggers, floor, room, keeps_history)

    def propose(
        self, proposal: Proposal, done: Done | None = None, *, in_background: bool = False
    ) -> None:
        """Log it, in the step in which it was begun. Its `version` is then that of the entry."""
        primary, outcomes, items = self.primary, proposal.outcomes, []
        version = self._stamp(proposal)
        records = {section.prefix: [*own.items()] for section, own in proposal.records.items()}
        if proposal.owed:
            items = [
                OutboxItem(layout, key, position, version, present)
                for position, owed in proposal.owed.items()
                for layout, key, present in owed
            ]
            items.sort(key=attrgetter("present"))  # Keys are given up first, so rows can swap them.
            items += [replace(item, version=version) for item in proposal.commit_records]
            self.outbox.add(items, in_background=in_background)
            for trigger in self.triggers.values():
                trigger.on_logged(items)
            records[OUTBOX.prefix] = self.outbox.records(proposal.owed)
        groups = [(id, group.encode()) for id, group in outcomes.items()] or [(b"", b"")]
        effect = Effect(
            proposal.rows,
            *groups[0],
            records,
            proposal.step,
            proposal.changes,
            self.stamps.clock.now_ms() if proposal.changes else 0,
            proposal.trimmed,
            proposal.horizon,
            groups[1:],
        )
        primary.append(effect.encode(), partial(self._settle, items, done), proposal.history_bytes)
        self.log.push(effect, outcomes, proposal.items, proposal.floor, proposal.history_bytes)

    def _stamp(self, proposal: Proposal) -> int:
        """Give the entry its stamp, its ceiling and any horizon that it calls for."""
        primary, stamps = self.primary, self.stamps
        version = max(proposal.version, proposal.floor + 1, primary.version + 1)
        primary.version = proposal.version = version
        stamps.observe(version)
        if proposal.keeps_history or self.table.unique:  # Which transactions close too.
            primary.ceiling = max(primary.ceiling, stamps.ceiling(proposal.reserve_us))
            if self.awaits_history and stamps.time_us:
                proposal.horizon = proposal.floor
        elif self.table.restoring and proposal.rows:
            proposal.horizon = version
        return version

    def _settle(self, items: list[OutboxItem], done: Done | None, committed: bool) -> None:
        self.log.pop()
        if committed and items:
            self._send(items)
        if done:
            done(committed)
        if self.on_settled:
            self.on_settled()

    # The outbox.

    def _send(self, items: list[OutboxItem]) -> None:
        if self.outbox.commit_records:
            self.resolver.take([item for item in items if item.attempt])
            items = [item for item in items if not item.attempt]
        self.sender.take(items)

    @property
    def keeps_writers(self) -> bool:
        return any(trigger.keeps_writers for trigger in self.triggers.values())

    def await_delivery(self, positions: Iterable[bytes], version: int, writer: Writer) -> None:
        """Answer `writer` once these rows' outbox items, up to a committed version, are acked."""
        self.outbox.wait(self.awaited_items(positions, version), writer)

    def awaited_items(self, positions: Iterable[bytes], version: int) -> list[OutboxItem]:
        return [
            item
            for item in self.outbox.of_rows(dict.fromkeys(positions))
            if item.version <= version
            and (trigger := self.triggers.get(item.layout))
            and trigger.is_awaited(item)
        ]

    def watermark(self, layout: int) -> int:
        """The version through which the partition owes a layout nothing, and never will."""
        oldest, committed = self.outbox.oldest(layout), self.copy.progress.version
        return min(oldest[0].version - 1, committed) if oldest else committed

    def on_ack(self, ack: BatchAck) -> None:
        target = self.copy.runtime.map.partitions.get(ack.target)
        problem = self.sender.on_ack(ack)
        if problem and target and (trigger := self.triggers.get(target.layout)):
            trigger.on_refusal(problem)
        self.resolver.on_ack(ack)
        if self.triggers or self.table.dropping or self.sender.is_due or self.resolver.is_due:
            self.copy.wake()

    def _pack(self, items: list[OutboxItem]) -> list[OutboxItem]:
        trigger = self.triggers.get(items[0].layout)
        with suppress(Damaged):
            return trigger.pack(items) if trigger else items
        return []

    def _lingers(self, layout: int) -> bool:
        return layout in self.triggers and self.triggers[layout].lingers

    def _clear_delivered(self) -> None:
        while self.outbox.outdated:
            proposal = self.begin()
            for position in self.outbox.outdated:
                if proposal.room.is_used_up:
                    break
                proposal.owe(position, ())
            self.propose(proposal)

    # The role.

    def advance(self) -> ControlRequest | None:
        self.sender.send()
        self.resolver.send()
        if self.table.dropping:
            record = self.copy.record
            return None if self.outbox.commit_records else Drained(record.id, record.version)
        request: ControlRequest | None = None
        for trigger in self.triggers.values():
            own = trigger.advance()
            if isinstance(own, Built) and isinstance(request, Built):  # One says it for all.
                own = replace(own, indexes=request.indexes | own.indexes)
            request = own or request
        return request

    def work(self) -> int:
        """Take one step in the background. Returns its cost, in rows. Raises `Damaged`."""
        return next(filter(None, (trigger.work() for trigger in self.triggers.values())), 0)

    def tick(self) -> bool:
        """Returns whether there is still something to do or to wait for."""
        self.sender.tick()
        self.resolver.tick()
        self.outbox.dismiss_overdue()
        # A sealed partition's log must not grow. Its children will deliver the items again.
        may_log = self.is_serving or self.table.retired is not None
        may_clear = bool(self.outbox.outdated) and may_log
        if may_clear and self.copy.runtime.ticks % CLEAR_TICKS == 0:
            self._clear_delivered()
        is_busy = any(trigger.is_busy for trigger in self.triggers.values())
        return may_clear or self.outbox.size > 0 or is_busy

    def stop(self) -> None:
        if self.participant:
            self.participant.stop()
        self.locks.close()
        self.outbox.close()
        for trigger in self.triggers.values():
            trigger.stop()
