"""A batch on its way: routed by the current map, and sent again until its deadline.

A call is driven by replies and timers alone, so a batch costs no task, and an item no timer.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from msgspec.structs import replace

from shardkv.internal.requests.fingerprints import fingerprint, table_id
from shardkv.internal.requests.placing import (
    Resalted,
    Swapped,
    any_layout_of,
    history_gone,
    layout_of,
    place,
)
from shardkv.internal.requests.runtime import Loop, MapSource, Randomness, Sender, Timer
from shardkv.internal.requests.tracing import CALLER, Tracer, Tracers
from shardkv.internal.requests.turns import Turns
from shardkv.internal.retry import ERRORS, Again, Verdict, WriteRetries, pause_seconds
from shardkv_proto import operations
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.rows import highest_version
from shardkv_proto.encoding.versions import describe_version
from shardkv_proto.errors import Error, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.operations import Kind, Outcome, Status, Write
from shardkv_proto.records import Partition, StorageId, Table
from shardkv_proto.requests import Body, Gets, Reply, Request, Scan, Writes

# No attempt starts this close to the deadline, where it would only put a write in doubt.
LAST_ATTEMPT_SHARE = 0.1
LAST_ATTEMPT_SECONDS_MAX = 0.25
STALLED_SECONDS = 3.0  # For this long, writes to a partition that fell behind travel apart.
FUTURE_MICROSECONDS_MAX = 1_000_000  # A caller's clock may be ahead, so such a time is waited for.

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class Receiver(Protocol[T_contra]):
    """Gets the result of each item of a call, once."""

    def deliver(self, items: Sequence[int], results: Sequence[T_contra | Error]) -> None: ...

    def wants(self, item: int) -> bool: ...


class Calls(dict["Call[Any]", None]):
    """Those that are under way, oldest first. The order of a set would not replay."""

    closed: Error | None = None
    seen = 0  # The highest version that any call has met. Writes are to get higher ones.

    def see(self, version: int) -> None:
        self.seen = max(self.seen, version)

    def see_rows(self, stored: Sequence[bytes]) -> None:
        self.see(highest_version(stored))


@dataclass(slots=True)
class Network:
    """What the calls of one client share. One with another timeout shares all the rest."""

    feed: MapSource
    sender_for: Callable[[StorageId], Sender]
    timeout: float
    loop: Loop
    random: Randomness
    calls: Calls = field(default_factory=Calls)
    stalled: dict[int, float] = field(default_factory=dict)  # Partitions, and until when.
    turns: Turns = field(default_factory=Turns)
    is_frugal: bool = False  # In a server, where a bound on memory is worth more requests.
    tracers: Tracers = field(default_factory=Tracers)
    tracer: Tracer | None = None  # If its calls are all parts of one run.

    def new_request_id(self) -> bytes:
        return operations.request_id(self.feed.clock_ms(), self.random.randbytes(8))


@dataclass(slots=True, eq=False)
class _Flight:
    node: StorageId
    sender: Sender
    request: Request
    items: list[int]
    layout: int  # By which it was routed.


class Call(ABC, Generic[T]):
    """Items are numbered as `positions` are. Each is in one flight, resting, or settled.

    Positions are `stored` ones, which hold only while the table's salts do, or else plain ones.
    Unless `at` is 0, the call reads at that version.
    """

    def __init__(
        self,
        network: Network,
        table: Table,
        positions: Sequence[bytes],
        receiver: Receiver[T],
        *,
        stale: bool = False,
        stored: bool = True,
        at: int = 0,
    ) -> None:
        self._network = network
        self._table = table
        self._given = self._positions = positions
        self._is_stored = stored
        self._is_pinned = False  # A step of a longer job, which no later table of its name wants.
        self._receiver = receiver
        self._caller = CALLER.get()
        self._stale = stale
        self._at = at
        self._unsettled = set(range(len(positions)))
        self._flights: dict[_Flight, None] = {}
        self._resting: list[int] = []
        self._rest: Timer | None = None
        self._is_pausing = False
        self._pauses = 0
        self._reason = ""
        self._landing: Request | None = None  # The one whose answer is being judged.

    def start(self) -> None:
        network = self._network
        self._set_deadline()
        network.calls[self] = None
        if network.calls.closed:
            self.fail(network.calls.closed)
        else:
            self._send(range(len(self._positions)))

    def _set_deadline(self) -> None:
        network = self._network
        self._deadline = network.loop.call_later(network.timeout, self._time_out)
        margin = min(network.timeout * LAST_ATTEMPT_SHARE, LAST_ATTEMPT_SECONDS_MAX)
        self._last_attempt_at = network.loop.time() + network.timeout - margin

    def fail(self, error: Error) -> None:
        for flight in list(self._flights):
            self._abandon(flight)
        self._fail(list(self._unsettled), error)

    def map_changed(self) -> None:
        """Stop waiting for nodes that can no longer answer."""
        map = self._network.feed.map
        try:
            layout = any_layout_of(map, self._table, self._at)
        except Error as error:
            self.fail(error)
            return
        for flight in list(self._flights):
            node = map.nodes.get(flight.node)
            # After a cutover the old primary's answer is worth waiting for: nobody else has it.
            is_cut_over = flight.layout != layout.table.layout
            primaries = {each.primary for each in self._partitions(layout, flight.items)}
            leads = self._stale or is_cut_over or primaries == {flight.node}
            if not (node and node.is_serving and leads):
                self._abandon(flight)

    @abstractmethod
    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        """Cut the items for one node into requests."""

    @abstractmethod
    def _answered(self, items: list[int], reply: Reply) -> None:
        """Settle or repeat each item of a request that the node took."""

    def _refused(self, items: list[int], reply: Reply) -> None:
        if reply.status == Status.GONE:
            self._fail(items, history_gone(self._table, reply.version))
        elif reply.status == Status.FUTURE and self._is_far_ahead_of(reply.version):
            now = describe_version(reply.version)
            self._fail(items, InvalidRequest(f"that time is in the future: it is now {now}"))
        else:
            for item in items:
                self._read_failed(item, reply.status, reply.message)

    def _is_far_ahead_of(self, present: int) -> bool:
        return self._at > present + FUTURE_MICROSECONDS_MAX

    def _give_up(self, item: int, error: Error) -> Error:
        return error

    def _partitions(self, layout: Layout, items: Sequence[int]) -> list[Partition]:
        """That of each item."""
        return layout.at_each(map(self._positions.__getitem__, items))

    def _send(self, items: Sequence[int]) -> None:
        try:
            layout = self._locate(items)
        except Error as error:
            self._fail(items, error)
            return
        self._send_in(layout, items)

    def _send_in(self, layout: Layout, items: Sequence[int]) -> None:
        table, now_ms = layout.table, self._network.feed.clock_ms()
        layout_id, renamed = self._addressed(table)
        for node, share in self._route(layout, items).items():
            for body, part in self._requests(share):
                request = Request(node, layout_id, body, 0, now_ms, renamed, self._caller)
                if tracer := self._network.tracer:
                    tracer.mark(request)
                flight = _Flight(node, self._network.sender_for(node), request, part, table.layout)
                self._flights[flight] = None
                flight.sender.send(request, partial(self._land, flight))

    def _addressed(self, table: Table) -> tuple[int, int]:
        """A request's `layout` and `renamed`."""
        return table.layout, table.renamed.revision

    def _locate(self, items: Sequence[int]) -> Layout:
        """The table's layout now, with the items' positions in it."""
        find = layout_of if self._is_stored and not self._at else any_layout_of
        layout = find(self._network.feed.map, self._table, self._at)
        now = layout.table
        if self._is_stored and self._at:
            if now.layout != self._table.layout:
                raise Resalted
        elif self._is_stored:
            if self._is_pinned and now.id != self._table.id:
                if now.renamed.revision > self._table.renamed.revision:
                    raise Swapped(now.name)
                raise NotFound(f"table {now.name!r} has been dropped")
            if now.salts != self._table.salts:
                raise Resalted
        elif now.salts or now.layout != self._table.layout:
            self._positions = positions = list(self._positions)
            for item in items:
                positions[item] = self._place(now, item)
        return layout

    def _place(self, now: Table, item: int) -> bytes:
        return place(self._table, now, self._given[item])

    def _route(self, layout: Layout, items: Sequence[int]) -> dict[StorageId, list[int]]:
        shares: dict[StorageId, list[int]] = defaultdict(list)
        chosen: dict[int, StorageId] = {}  # For stale reads, by partition.
        for item, partition in zip(items, self._partitions(layout, items), strict=True):
            node = self._any_copy(partition, chosen) if self._stale else partition.primary
            shares[node].append(item)
        return shares

    def _any_copy(self, partition: Partition, chosen: dict[int, StorageId]) -> StorageId:
        if partition.id not in chosen:
            nodes = self._network.feed.map.nodes
            up = [copy for copy in partition.in_sync if nodes[copy].state == "up"]
            chosen[partition.id] = self._network.random.choice(up or partition.in_sync)
        return chosen[partition.id]

    def _land(self, flight: _Flight, reply: Reply) -> None:
        if flight not in self._flights:
            return
        del self._flights[flight]
        self._landing = flight.request
        if reply.status == Status.OK:
            self._answered(flight.items, reply)
        else:
            self._refused(flight.items, reply)

    def _abandon(self, flight: _Flight) -> None:
        status = Status.RETRY if flight.sender.withdraw(flight.request) else Status.IN_DOUBT
        self._land(flight, Reply(status, self._silence(flight)))

    def _silence(self, flight: _Flight) -> str:
        node = self._network.feed.map.nodes.get(flight.node)
        return f"{node.name if node else 'the node'} did not answer"

    def _read_failed(self, item: int, status: int, reason: str) -> None:
        if status in ERRORS:
            self._settle(item, ERRORS[status](reason))
        else:
            self._repeat(item, reason, at_once=status == Status.NO_ROOM)

    def _repeat(self, item: int, reason: str, *, at_once: bool) -> None:
        self._resting.append(item)
        self._reason = reason or self._reason
        # What is due at once may be another caller's, so it cuts a pause short.
        if self._rest is None or (at_once and self._is_pausing):
            if self._rest:
                self._rest.cancel()
            pause = 0.0 if at_once else pause_seconds(self._pauses)
            self._is_pausing = not at_once
            self._pauses += not at_once
            self._rest = self._network.loop.call_later(pause, self._resume)

    def _resume(self) -> None:
        self._rest = None
        if self._network.loop.time() > self._last_attempt_at:
            return
        resting, self._resting = self._resting, []
        wanted = []
        for item in resting:
            if self._receiver.wants(item):
                wanted.append(item)
            else:
                self._settle(item, Error("the call was cancelled"))
        self._send(wanted)

    def _time_out(self) -> None:
        reason = self._reason or ", ".join(sorted(set(map(self._silence, self._flights))))
        waited = f"{self._network.timeout:g} s"
        self.fail(Unavailable(f"{self._subject()} was unavailable for {waited}: {reason}"))

    def _subject(self) -> str:
        return f"table {self._table.name!r}"

    def _fail(self, items: Sequence[int], error: Error) -> None:
        if items:
            self._settle_all(items, [self._give_up(item, copy(error)) for item in items])

    def _settle(self, item: int, result: T | Error) -> None:
        self._settle_all([item], [result])

    def _settle_all(self, items: Sequence[int], results: Sequence[T | Error]) -> None:
        self._unsettled.difference_update(items)
        self._receiver.deliver(items, results)
        if not self._unsettled:
            self._network.calls.pop(self, None)
            self._deadline.cancel()
            if self._rest:
                self._rest.cancel()


class GetCall(Call[bytes]):
    """The result is a stored row, or empty bytes where there is none."""

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        for first in range(0, len(items), BATCH_ITEMS_MAX):
            part = items[first : first + BATCH_ITEMS_MAX]
            yield Gets([*map(self._positions.__getitem__, part)], self._stale, self._at), part

    def _answered(self, items: list[int], reply: Reply) -> None:
        statuses, values = reply.statuses, reply.values
        if statuses.count(Status.OK) == len(items):
            self._network.calls.see_rows(values)
            self._settle_all(items, values)
            return
        for item, status, value in zip(items, statuses, values, strict=True):
            if status:
                self._read_failed(item, status, value.decode(errors="replace"))
            else:
                self._network.calls.see_rows([value])
                self._settle(item, value)


class ScanCall(Call[Reply]):
    """One page, from whichever partition holds the end of the interval that is read first."""

    def __init__(
        self, network: Network, table: Table, scan: Scan, receiver: Receiver[Reply]
    ) -> None:
        super().__init__(network, table, [scan.start], receiver, stale=scan.stale, at=scan.at)
        self._scan = scan

    def _partitions(self, layout: Layout, items: Sequence[int]) -> list[Partition]:
        scan = self._scan
        return [layout.before(scan.end) if scan.reverse else layout.at(scan.start)] * len(items)

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        yield self._scan, items

    def _answered(self, items: list[int], reply: Reply) -> None:
        if not self._table.is_index:  # Its values are no rows.
            self._network.calls.see_rows(reply.values)
        self._settle(items[0], reply)


class WriteCall(Call[Outcome]):
    """The result is an outcome whose status is OK.

    The writes of a `shared` call are those of several callers. A node answers for them without
    waiting long for the slowest, which it leaves in doubt.
    """

    def __init__(
        self,
        network: Network,
        table: Table,
        writes: Sequence[Write],
        receiver: Receiver[Outcome],
        *,
        shared: bool = False,
        resent_as: bytes | None = None,
        stored: bool = False,
    ) -> None:
        is_step = writes[0].kind in (Kind.LOAD, Kind.ERASE)
        super().__init__(
            network, table, [write.position for write in writes], receiver, stored=stored or is_step
        )
        self._is_pinned = is_step
        self._writes = writes
        self._shared = shared
        self._seen = network.calls.seen
        self._stragglers: set[int] = set()  # Left in doubt by their last answer.
        self._expired: list[Write] = []
        self._doubted: dict[int, int] = {}  # By item: `renamed` of the request that left it so.
        self._table_id = table_id(network.feed.map, table)
        self._retries = WriteRetries(
            resent_as or network.new_request_id(),
            resent=bool(resent_as),
            fingerprint=self._fingerprint,
        )

    def _send_in(self, layout: Layout, items: Sequence[int]) -> None:
        """Writes that are likely to wait go in requests of their own."""
        self._layout, network = layout, self._network
        if self._doubted:
            items = self._without_strays(layout.table, items)
        else:
            self._table_id = layout.table.id
        if not (self._shared and (network.stalled or self._stragglers)):
            super()._send_in(layout, items)
            return
        now = network.loop.time()
        for recovered in [id for id, until in network.stalled.items() if until <= now]:
            del network.stalled[recovered]
        groups: dict[tuple[bool, bool], list[int]] = defaultdict(list)
        for item, partition in zip(items, self._partitions(layout, items), strict=True):
            groups[item in self._stragglers, partition.id in network.stalled].append(item)
        self._stragglers.difference_update(items)
        for group in groups.values():
            super()._send_in(layout, group)

    def _without_strays(self, now: Table, items: Sequence[int]) -> list[int]:
        """A write that one table may have taken is not sent to the next that has its name. That one
        may be a clone which has the write already, and it knows none of the first one's outcomes.
        """
        renamed = now.renamed.revision
        strays = {item for item in items if self._doubted.get(item, renamed) != renamed}
        self._fail(sorted(strays), Swapped(now.name))
        return [item for item in items if item not in strays]

    def _note_straggler(self, item: int) -> None:
        self._stragglers.add(item)
        partition = self._layout.at(self._positions[item])
        self._network.stalled[partition.id] = self._network.loop.time() + STALLED_SECONDS

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        part: list[int] = []
        part_id, part_bytes = b"", 0
        for item in items:
            write = self._writes[item]
            request_id = self._retries.request_id(write)
            full = len(part) >= BATCH_ITEMS_MAX or part_bytes >= BATCH_BYTES_MAX
            if part and (full or request_id != part_id):
                yield self._request(part_id, part), part
                part, part_bytes = [], 0
            part.append(item)
            part_id = request_id
            part_bytes += len(write.position) + write.size_bytes
        yield self._request(part_id, part), part

    def _request(self, request_id: bytes, items: list[int]) -> Writes:
        writes = [self._writes[item] for item in items]
        if self._positions is not self._given:
            placed = (self._positions[item] for item in items)
            writes = [replace(write, position=at) for write, at in zip(writes, placed, strict=True)]
        return Writes(request_id, writes, shared=self._shared, seen=self._seen)

    def _answered(self, items: list[int], reply: Reply) -> None:
        statuses = reply.statuses
        self._network.calls.see(max(reply.versions, default=0))
        outcomes = list(map(Outcome, statuses, reply.versions, reply.values))
        for slot, detail in (reply.details or {}).items():
            outcomes[slot] = replace(outcomes[slot], detail=detail)
            self._network.calls.see_rows([detail.old])
        if statuses.count(Status.OK) == len(items):
            self._settle_all(items, outcomes)
            return
        if not self._shared and Status.NO_ROOM in statuses and Status.OK in statuses:
            self._deadline.cancel()  # The node has cut the batch, and the rest is a batch too.
            self._set_deadline()
        for item, outcome in zip(items, outcomes, strict=True):
            if self._shared and outcome.status == Status.IN_DOUBT:
                self._note_straggler(item)
            verdict = self._retries.answered(self._writes[item], outcome)
            if verdict is outcome:
                self._settle(item, outcome)
            else:
                self._follow(item, verdict, outcome.value.decode(errors="replace"), reply)

    def _refused(self, items: list[int], reply: Reply) -> None:
        for item in items:
            verdict = self._retries.refused(self._writes[item], reply.status, reply.message)
            self._follow(item, verdict, reply.message, reply)

    def _follow(self, item: int, verdict: Verdict, reason: str, reply: Reply) -> None:
        if not isinstance(verdict, Again):
            self._settle(item, verdict)
            return
        if self._landing and self._retries.in_doubt(self._writes[item]):
            self._doubted.setdefault(item, self._landing.renamed)
        if verdict is Again.NEW_ID:
            self._network.feed.set_clock(reply.clock_ms)
            self._expired.append(self._writes[item])
        self._repeat(item, reason, at_once=verdict is Again.AT_ONCE)

    def _send(self, items: Sequence[int]) -> None:
        if self._expired:
            self._retries.renew(self._expired, self._network.new_request_id())
            self._expired = []
        super()._send(items)

    def _give_up(self, item: int, error: Error) -> Error:
        return self._retries.give_up(self._writes[item], error)

    def _fingerprint(self, write: Write) -> str:
        return fingerprint([(self._table_id, self._table.schema, write)])

    def doubt(self, write: Write, reason: str) -> OutcomeUnknown:
        return self._retries.unknown(write, reason)
