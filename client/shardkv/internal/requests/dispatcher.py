"""Turns the operations of many callers into few calls."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeAlias, TypeVar, cast

from shardkv.internal.requests.calls import GetCall, Network, ScanCall, WriteCall
from shardkv_proto.errors import Error
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import Outcome, Write
from shardkv_proto.records import Record, Table
from shardkv_proto.v1 import cluster_pb2 as pb

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)
Item = TypeVar("Item")

BATCHES_IN_FLIGHT_MAX = 4

# A reply takes a few turns of the loop to get from gRPC to its callers. Waiting as long for those
# on their way lets all these callers share their next messages, which halves the cost of a get.
LINGER_TURNS_MAX = 6

# A write before it has an ordinal: its position, kind, body and `if_version`.
Draft: TypeAlias = tuple[bytes, int, bytes, int]
# A request id and an ordinal that a caller gave.
Name: TypeAlias = tuple[bytes, int]


class Waiter(Protocol[T_contra]):
    """A future, or its like for a thread. Errors arrive as results, for `unwrap` to raise."""

    def done(self) -> bool: ...

    def set_result(self, result: T_contra | Error, /) -> None: ...


def unwrap(result: T | Error) -> T:
    if isinstance(result, Error):
        raise result
    return result


class _Each(Generic[T]):
    """Gives each item's result to a waiter of its own."""

    def __init__(self, waiters: Sequence[Waiter[T]]) -> None:
        self._waiters = waiters

    def deliver(self, item: int, result: T | Error) -> None:
        waiter = self._waiters[item]
        if not waiter.done():
            waiter.set_result(result)

    def wants(self, item: int) -> bool:
        return not self._waiters[item].done()


class _All(Generic[T]):
    """Gives every result to one future, together."""

    def __init__(self, count: int) -> None:
        self.future: asyncio.Future[list[T | Error]] = asyncio.Future()
        self._results = cast(list[T | Error], [None] * count)
        self._missing = count

    def deliver(self, item: int, result: T | Error) -> None:
        self._results[item] = result
        self._missing -= 1
        if not self._missing and not self.future.done():
            self.future.set_result(self._results)

    def wants(self, item: int) -> bool:
        return not self.future.done()


@dataclass(slots=True)
class _Gathered(Generic[Item, T]):
    table: Table
    items: list[Item] = field(default_factory=list)
    waiters: list[Waiter[T]] = field(default_factory=list)


class Dispatcher:
    """Single gets and writes made at about one time leave as one call for each table."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._gets: dict[tuple[int, bool], _Gathered[bytes, bytes]] = {}
        self._writes: dict[int, _Gathered[Write, Outcome]] = {}
        network.feed.listeners.append(self._map_changed)

    def get(self, table: Table, position: bytes, stale: bool, waiter: Waiter[bytes]) -> None:
        gathered = self._gets.get((table.layout, stale))
        if gathered is None:
            self._flush_soon()
            gathered = self._gets[table.layout, stale] = _Gathered(table)
        gathered.items.append(position)
        gathered.waiters.append(waiter)

    def write(self, table: Table, draft: Draft, name: Name | None, waiter: Waiter[Outcome]) -> None:
        if name:
            writes = [Write(name[1], *draft)]
            WriteCall(self.network, table, writes, _Each([waiter]), resent_as=name[0]).start()
            return
        gathered = self._writes.get(table.layout)
        if gathered is None:
            self._flush_soon()
            gathered = self._writes[table.layout] = _Gathered(table)
        gathered.items.append(Write(len(gathered.items), *draft))
        gathered.waiters.append(waiter)

    async def get_many(self, table: Table, positions: list[bytes], stale: bool) -> list[bytes]:
        """Each batch has a timeout of its own, so any number of keys can be read."""
        values: list[bytes] = []
        batches: list[asyncio.Future[list[bytes | Error]]] = []
        for first in range(0, len(positions), BATCH_ITEMS_MAX):
            if len(batches) == BATCHES_IN_FLIGHT_MAX:
                values += map(unwrap, await batches.pop(0))
            batch = positions[first : first + BATCH_ITEMS_MAX]
            receiver: _All[bytes] = _All(len(batch))
            GetCall(self.network, table, batch, receiver, stale=stale).start()
            batches.append(receiver.future)
        while batches:
            values += map(unwrap, await batches.pop(0))
        return values

    def write_many(
        self, table: Table, drafts: list[Draft], *, atomic: bool = False, name: Name | None = None
    ) -> asyncio.Future[list[Outcome | Error]]:
        resent_as, first = name or (None, 0)
        writes = [Write(ordinal, *draft) for ordinal, draft in enumerate(drafts, first)]
        receiver: _All[Outcome] = _All(len(writes))
        WriteCall(self.network, table, writes, receiver, atomic=atomic, resent_as=resent_as).start()
        return receiver.future

    def read_page(self, table: Table, scan: pb.Scan) -> asyncio.Future[pb.Reply | Error]:
        page: asyncio.Future[pb.Reply | Error] = self.network.loop.create_future()
        ScanCall(self.network, table, scan, _Each[pb.Reply]([page])).start()
        return page

    def close(self, error: Error) -> None:
        self.network.closed = error
        self.network.feed.listeners.remove(self._map_changed)
        self._flush()
        for call in list(self.network.calls):
            call.fail(error)

    def _flush_soon(self) -> None:
        if not self._gets and not self._writes:
            self.network.loop.call_soon(self._linger, LINGER_TURNS_MAX)

    def _linger(self, turns: int) -> None:
        if turns and self.network.calls:
            self.network.loop.call_soon(self._linger, turns - 1)
        else:
            self._flush()

    def _flush(self) -> None:
        while self._gets:
            (_, stale), gets = self._gets.popitem()
            GetCall(self.network, gets.table, gets.items, _Each(gets.waiters), stale=stale).start()
        while self._writes:
            _, writes = self._writes.popitem()
            WriteCall(self.network, writes.table, writes.items, _Each(writes.waiters)).start()

    def _map_changed(self, changes: Mapping[str, bytes], records: list[Record]) -> None:
        for call in list(self.network.calls):
            call.map_changed()
