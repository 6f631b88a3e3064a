"""Sends a leader's committed items to the partitions that they are for, at least once.

Each partition has one batch on its way at a time, and whatever gathers meanwhile goes in the next.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardkv_proto.records import StorageId
from shardkv_server.core.partition.outbox.messages import Batch, BatchAck, OutboxItem
from shardkv_server.core.runtime import Runtime, ticks

BATCH_ITEMS_MAX = 2_000
RESEND_TICKS = ticks(0.5)
LINGER_TICKS = ticks(0.5)  # All routes linger until the same tick, and so share messages.
# Rows come from each partition apart, so an objection may pass. It counts only after this long.
PROBLEM_TICKS = ticks(2.0)


@dataclass(slots=True)
class _Route:
    due_tick: int  # If its items linger.
    items: list[OutboxItem]
    batch: int = 0
    carried: int = 0  # How many of the items, from the first, are in the batch.
    sent_to: tuple[StorageId, int] | None = None  # A primary and its epoch.
    patience_ticks: int = 0
    refusals: int = 0
    problem: str = ""  # The last that its batch met,
    problem_tick: int = 0  # and since when.


class Sender:
    def __init__(
        self,
        runtime: Runtime,
        source: int,
        pack: Callable[[list[OutboxItem]], list[OutboxItem]],
        delivered: Callable[[Iterable[OutboxItem]], None],
        kind: type[Batch] = Batch,
        lingers: Callable[[int], bool] = lambda layout: False,
    ) -> None:
        """`pack` gives as many of some items as can go now, from the first, as they travel.
        `lingers` says whether a layout's items are to gather for longer.
        """
        self._pack, self._kind, self._lingers = pack, kind, lingers
        self._runtime = runtime
        self._source = source
        self._delivered = delivered
        self._routes: dict[int, _Route] = {}  # By the target partition.
        self.is_due = False  # A route may have a batch to send, even by the same map.
        self._revision = 0

    def take(self, items: Iterable[OutboxItem]) -> None:
        for item in items:
            layout = self._runtime.map.layout(item.layout)
            # Dropped, since no primary's map is older than an earlier one's. Or it has been
            # replaced, which waited for its locks.
            if layout is None or layout.table.retired:
                self._delivered([item])
                continue
            target = layout.at(item.key).id
            if target not in self._routes:
                self._routes[target], self.is_due = self._new_route([]), True
            self._routes[target].items.append(item)

    def _new_route(self, items: list[OutboxItem]) -> _Route:
        return _Route((self._runtime.ticks // LINGER_TICKS + 1) * LINGER_TICKS, items)

    def give_up(self) -> None:
        """Count every item as delivered."""
        while self._routes:
            self._delivered(self._routes.popitem()[1].items)

    def send(self) -> None:
        runtime, cluster_map = self._runtime, self._runtime.map
        if not self._routes or not (self.is_due or cluster_map.revision != self._revision):
            return
        for target in list(self._routes):
            partition = cluster_map.partitions.get(target)
            table = partition and cluster_map.table_of(partition)
            if not table or table.retired:
                self.take(self._routes.pop(target).items)
        self.is_due, self._revision = False, cluster_map.revision
        for target, route in self._routes.items():
            partition = cluster_map.partitions[target]
            leader = partition.primary, partition.epoch
            if route.patience_ticks > 0 and route.sent_to == leader:
                continue
            is_early = runtime.ticks < route.due_tick and not route.carried
            if is_early and self._lingers(partition.layout):
                self.is_due = True
                continue
            packed = self._pack(route.items[: route.carried or BATCH_ITEMS_MAX])
            if len(packed) != route.carried:  # Otherwise it keeps its name, for a slow ack.
                route.batch, route.carried = runtime.random.getrandbits(63), len(packed)
            route.sent_to, route.patience_ticks = leader, RESEND_TICKS
            if packed:
                runtime.send(
                    partition.primary, self._kind(target, self._source, route.batch, packed)
                )

    def on_ack(self, ack: BatchAck) -> str:
        """Returns why the items can never be taken, if that is now clear."""
        route = self._routes.get(ack.target)
        if route is None or route.batch != ack.batch or not route.carried:
            return ""
        if not ack.committed:
            route.patience_ticks = min(1 << min(route.refusals // 2, 8), RESEND_TICKS)
            route.refusals += 1
            return ack.problem and self._lasting(route, ack.problem, ack.is_certain)
        del self._routes[ack.target]
        if rest := route.items[ack.committed :]:
            self.is_due = True
            was_cut = ack.committed < route.carried or route.carried == BATCH_ITEMS_MAX
            self._routes[ack.target] = _Route(0, rest) if was_cut else self._new_route(rest)
        self._delivered(route.items[: ack.committed])
        return ""

    def _lasting(self, route: _Route, problem: str, is_certain: bool) -> str:
        route.carried = 0  # The next batch takes in later items, which may give up a key.
        if problem != route.problem:
            route.problem, route.problem_tick = problem, self._runtime.ticks
        has_lasted = self._runtime.ticks - route.problem_tick >= PROBLEM_TICKS
        return problem if is_certain and has_lasted else ""

    def tick(self) -> None:
        for route in self._routes.values():
            route.patience_ticks -= 1
            self.is_due |= route.patience_ticks <= 0
