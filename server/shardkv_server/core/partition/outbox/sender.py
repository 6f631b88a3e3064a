"""Carries a primary's committed updates to the partitions of global indexes, at least once.

Each partition has one parcel on its way at a time, and whatever gathers meanwhile goes in the next.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shardkv_proto.records import StorageId
from shardkv_server.core.partition.outbox.messages import Deliver, Receipt, Update
from shardkv_server.core.runtime import Context, ticks

PARCEL_UPDATES_MAX = 2_000
RESEND_TICKS = ticks(0.5)


@dataclass(slots=True)
class _Route:
    updates: list[Update] = field(default_factory=list)
    parcel: int = 0
    carried: int = 0  # How many of the updates, from the first, are in the parcel.
    sent_to: tuple[StorageId, int] | None = None  # A primary and its epoch.
    patience_ticks: int = 0
    refusals: int = 0


class Courier:
    def __init__(
        self,
        context: Context,
        source: int,
        pack: Callable[[list[Update]], list[Update]],
        delivered: Callable[[Iterable[Update]], None],
    ) -> None:
        """`pack` gives as many of some updates as can go now, from the first, as they travel."""
        self._pack = pack
        self._context = context
        self._source = source
        self._delivered = delivered
        self._routes: dict[int, _Route] = {}  # By the index's partition.

    def take(self, updates: Iterable[Update]) -> None:
        for update in updates:
            layout = self._context.map.layout(update.index)
            if layout is None:  # Dropped: no primary's map is older than an earlier one's.
                self._delivered([update])
                continue
            target = layout.at(update.entry).id
            if target not in self._routes:
                self._routes[target] = _Route()
            self._routes[target].updates.append(update)

    def send(self) -> None:
        context, cluster_map = self._context, self._context.map
        for target in list(self._routes):
            partition = cluster_map.partitions.get(target)
            if partition is None or cluster_map.table_of(partition) is None:
                self.take(self._routes.pop(target).updates)
        for target, route in self._routes.items():
            partition = cluster_map.partitions[target]
            leader = partition.primary, partition.epoch
            if route.patience_ticks > 0 and route.sent_to == leader:
                continue
            cargo = self._pack(route.updates[: route.carried or PARCEL_UPDATES_MAX])
            if len(cargo) != route.carried:  # Otherwise it keeps its name, for a slow receipt.
                route.parcel, route.carried = context.random.getrandbits(63), len(cargo)
            route.sent_to, route.patience_ticks = leader, RESEND_TICKS
            if cargo:
                context.send(partition.primary, Deliver(target, self._source, route.parcel, cargo))

    def on_receipt(self, receipt: Receipt) -> None:
        route = self._routes.get(receipt.target)
        if route is None or route.parcel != receipt.parcel or not route.carried:
            return
        if not receipt.committed:
            route.patience_ticks = min(1 << min(route.refusals // 2, 8), RESEND_TICKS)
            route.refusals += 1
            return
        del self._routes[receipt.target]
        if rest := route.updates[receipt.committed :]:
            self._routes[receipt.target] = _Route(rest)
        self._delivered(route.updates[: receipt.committed])

    def tick(self) -> None:
        for route in self._routes.values():
            route.patience_ticks -= 1
