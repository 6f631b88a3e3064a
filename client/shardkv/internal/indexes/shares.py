"""Requests that go to each node once, for its share of a table's positions."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shardkv.internal.indexes import catalog
from shardkv.internal.requests.calls import Call, Network
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.requests.gathering import Each
from shardkv.internal.requests.placing import layout_of
from shardkv.internal.requests.runtime import Future
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import Error
from shardkv_proto.records import StorageId, Table
from shardkv_proto.requests import Body, Flush, Interval, Query, Reply

# None if the share is no longer one node's, and has to be divided again.
Pending: TypeAlias = Future[Reply | Error | None]


class Share(NamedTuple):
    node: StorageId
    intervals: list[Interval]  # With none, the request is for that very node.


class Target:
    """An index, and the way to the nodes that keep its table."""

    def __init__(self, network: Network, table: Table, index: Index, stale: bool = False) -> None:
        self.network, self.table, self.index, self.stale = network, table, index, stale

    def divide(self, intervals: Sequence[Interval]) -> list[Share]:
        cluster_map = self.network.feed.map
        layout = layout_of(cluster_map, self.table)
        # For stale reads, one random order of preference keeps the number of nodes low.
        nodes = cluster_map.nodes.values() if self.stale else ()
        rank = {node.id: (node.state != "up", self.network.random.randbytes(4)) for node in nodes}
        shares: dict[StorageId, list[Interval]] = {}
        for start, end in intervals:
            for each in layout.overlapping(start, end):
                node = min(each.in_sync, key=rank.__getitem__) if self.stale else each.primary
                shares.setdefault(node, []).append((max(start, each.start), min(end, each.end)))
        return list(map(Share._make, shares.items()))

    def send(self, share: Share, request: Body) -> Pending:
        reply: Pending = self.network.loop.create_future()
        _ShareCall(self, share, request, Each[Reply | None]([reply])).start()
        return reply

    async def ask_all(
        self, intervals: Sequence[Interval], request_for: Callable[[Share], Body]
    ) -> None:
        """Until every position has been answered for."""
        while intervals:
            asked = [(each, self.send(each, request_for(each))) for each in self.divide(intervals)]
            moved = [share for share, reply in asked if unwrap(await reply) is None]
            intervals = sorted(interval for share in moved for interval in share.intervals)


class _ShareCall(Call[Reply | None]):
    def __init__(
        self, target: Target, share: Share, request: Body, receiver: Each[Reply | None]
    ) -> None:
        super().__init__(target.network, target.table, [b""], receiver)
        self._target, self._share, self._request = target, share, request
        self._is_first = True
        if isinstance(request, Flush):
            self._reason = f"index {target.index.name!r} has not caught up"

    def map_changed(self) -> None:
        if not self._index_exists():
            return
        node = self._network.feed.map.nodes.get(self._share.node)
        holders = [] if self._target.stale else self._target.divide(self._share.intervals)
        if not (node and node.is_serving) or any(each.node != node.id for each in holders):
            for flight in list(self._flights):
                self._abandon(flight)

    def _send(self, items: Sequence[int]) -> None:
        if not items or not self._index_exists():
            return
        if self._share.intervals and not self._is_first:
            first, *others = self._target.divide(self._share.intervals)
            if others:
                self._settle(0, None)
                return
            self._share = first
        self._is_first = False
        super()._send(items)

    def _index_exists(self) -> bool:
        try:
            catalog.current(self._network.feed.map, self._table, self._target.index)
        except Error as error:
            self.fail(error)
            return False
        return True

    def _route(self, layout: Layout, items: Sequence[int]) -> dict[StorageId, list[int]]:
        return {self._share.node: list(items)}

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        yield self._request, items

    def _answered(self, items: list[int], reply: Reply) -> None:
        if isinstance(self._request, Query):
            self._network.calls.see_rows(reply.values)
        self._settle(0, reply)


async def flush(target: Target, doubted: Sequence[tuple[bytes, bytes]] = (), id: str = "") -> None:
    """Wait for a global index to show all that has been written so far.

    Given entries, each with its row's position, it puts those right instead, for the repair `id`.
    """

    def request_for(share: Share) -> Body:
        owned = {start for start, _ in share.intervals}
        mine = [(entry, position) for entry, position in doubted if position in owned]
        return Flush(target.index.id, share.intervals, mine, id)

    rows = sorted({(position, position + b"\0") for _, position in doubted})
    await target.ask_all(rows or [(b"", END)], request_for)
