"""Questions for the primaries of whole tables. Each node is asked once for all that it leads."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shardkv.internal.requests.calls import Call, Network
from shardkv.internal.requests.dispatcher import unwrap
from shardkv.internal.requests.gathering import Each, Waiter
from shardkv.internal.requests.placing import any_layout_of
from shardkv.internal.requests.runtime import Future
from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.errors import Error
from shardkv_proto.limits import INT_MAX
from shardkv_proto.records import StorageId, Table
from shardkv_proto.requests import Body, Changes, Interval, Now, Reply

Answer: TypeAlias = Reply | None  # None if the map has changed, and the shares must be made again.


class Share(NamedTuple):
    """What one node leads of the layout that a table had at a version."""

    table: Table
    version: int
    layout: Layout
    node: StorageId
    intervals: list[Interval]

    def is_current(self, map: ClusterMap) -> bool:
        """Raises if the table has been dropped."""
        layout = any_layout_of(map, self.table, self.version)
        if layout is self.layout:  # The map makes another whenever any part of it changes.
            return True
        now, then = layout.table, self.layout.table
        is_same = (now.layout, now.retired, now.name) == (then.layout, then.retired, then.name)
        return is_same and _led(layout).get(self.node) == self.intervals


def shares_of(map: ClusterMap, table: Table, version: int) -> list[Share]:
    layout = any_layout_of(map, table, version)
    return [Share(table, version, layout, *each) for each in _led(layout).items()]


def _led(layout: Layout) -> dict[StorageId, list[Interval]]:
    led: dict[StorageId, list[Interval]] = {}
    for partition in layout.partitions:
        led.setdefault(partition.primary, []).append((partition.start, partition.end))
    return led


class ShareCall(Call[Answer]):
    def __init__(self, network: Network, share: Share, body: Body, waiter: Waiter[Answer]) -> None:
        super().__init__(network, share.table, [b""], Each([waiter]), at=share.version)
        self._share, self._body = share, body

    def map_changed(self) -> None:
        node = self._network.feed.map.nodes.get(self._share.node)
        if self._stands() and not (node and node.is_serving):
            for flight in list(self._flights):
                self._abandon(flight)

    def _send(self, items: Sequence[int]) -> None:
        if items and self._stands():
            self._send_in(self._share.layout, items)

    def _stands(self) -> bool:
        """Otherwise the call is over."""
        map, share = self._network.feed.map, self._share
        try:
            if share.is_current(map):
                self._share = share._replace(layout=any_layout_of(map, share.table, share.version))
                return True
        except Error as error:
            self.fail(error)
            return False
        for flight in self._flights:
            flight.sender.withdraw(flight.request)
        self._flights.clear()
        self._settle(0, None)
        return False

    def _is_far_ahead_of(self, present: int) -> bool:
        """A feed asks only for versions that some node has reached, though it may now be down."""
        is_probe = isinstance(self._body, Changes) and self._body.after == self._body.until
        return is_probe and super()._is_far_ahead_of(present)

    def _route(self, layout: Layout, items: Sequence[int]) -> dict[StorageId, list[int]]:
        return {self._share.node: list(items)}

    def _requests(self, items: list[int]) -> Iterator[tuple[Body, list[int]]]:
        yield self._body, items

    def _answered(self, items: list[int], reply: Reply) -> None:
        self._settle(0, reply)


async def present(network: Network, tables: Sequence[Table]) -> int:
    """A version at or above every write to the tables that has been acknowledged.

    It is also at or above all that this client has seen, and below all that it writes from now on.
    """
    replies = await _ask_all(network, tables, INT_MAX, Now)
    network.calls.see(max(reply.version for reply in replies))
    return network.calls.seen


async def close_through(network: Network, tables: Sequence[Table], version: int) -> None:
    """Raises unless the tables can be read at a version. Afterwards, its layouts are settled."""

    def no_changes(intervals: list[Interval]) -> Changes:
        return Changes(intervals, after=version, through=version, until=version)

    await _ask_all(network, tables, version + 1, no_changes)  # The layout of what comes after it.
    network.calls.see(version)


async def _ask_all(
    network: Network, tables: Sequence[Table], version: int, body: Callable[[list[Interval]], Body]
) -> list[Reply]:
    def ask(share: Share) -> Future[Answer | Error]:
        answer: Future[Answer | Error] = network.loop.create_future()
        ShareCall(network, share, body(share.intervals), answer).start()
        return answer

    replies: list[Reply] = []
    while tables:
        map = network.feed.map
        asked = [(table, [ask(s) for s in shares_of(map, table, version)]) for table in tables]
        answers = [(table, [await each for each in pending]) for table, pending in asked]
        errors = [each for _, its in answers for each in its if isinstance(each, Error)]
        if errors:  # Of those that say what is left of the history, the latest holds for all.
            raise max(errors, key=lambda error: getattr(error, "version", 0))
        replies += [reply for _, its in answers for each in its if (reply := unwrap(each))]
        tables = [table for table, its in answers if None in its]
    return replies
