"""Starts the calls of one client, and tells them when the map changes or the client closes."""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias, TypeVar

from shardkv.internal.requests import stripes
from shardkv.internal.requests.calls import GetCall, Network, Receiver, ScanCall, WriteCall
from shardkv.internal.requests.fingerprints import Fingerprints
from shardkv.internal.requests.gathering import Each, Gatherer, Results, Runs, Waiter
from shardkv.internal.requests.runtime import Future
from shardkv.internal.retry import Name
from shardkv_proto.errors import Error
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import Outcome, Write
from shardkv_proto.records import Record, Table
from shardkv_proto.requests import Reply, Scan

T = TypeVar("T")

BATCHES_IN_FLIGHT_MAX = 3

# The fields of a write but its ordinal, or the first few. A bulk load makes one for each row.
Draft: TypeAlias = (
    tuple[bytes, int, bytes]
    | tuple[bytes, int, bytes, int, int, int]
    | tuple[bytes, int, bytes, int, int, int, bytes, bool]
)


def unwrap(result: T | Error) -> T:
    if isinstance(result, Error):
        raise result
    return result


class Dispatcher:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._gets = Gatherer(network.loop, self._start_gets)
        self._stale_gets = Gatherer(network.loop, partial(self._start_gets, stale=True))
        self._writes = Gatherer(network.loop, partial(self._start_writes, shared=True))

    def get(self, table: Table, position: bytes, stale: bool, waiter: Waiter[bytes]) -> None:
        (self._stale_gets if stale else self._gets).add(table, position, waiter)

    def write(self, table: Table, draft: Draft, name: Name | None, waiter: Waiter[Outcome]) -> None:
        if name:
            self._start_writes(table, [draft], Each([waiter]), name=name)
        else:
            self._writes.add(table, draft, waiter)

    async def get_many(
        self, table: Table, positions: list[bytes], stale: bool, at: int = 0
    ) -> list[bytes]:
        """Each batch has a timeout of its own, so any number of keys can be read."""
        values: list[bytes] = []
        batches: list[Results[bytes]] = []
        gatherer = self._stale_gets if stale else self._gets
        for first in range(0, len(positions), BATCH_ITEMS_MAX):
            if len(batches) == BATCHES_IN_FLIGHT_MAX:
                values += map(unwrap, await batches.pop(0))
            batch = positions[first : first + BATCH_ITEMS_MAX]
            if at:  # Callers seldom share a version, so there is nothing to gather.
                batches.append(results := self.network.loop.create_future())
                self._start_gets(table, batch, Runs([len(batch)], [results]), at=at)
            else:
                batches.append(gatherer.add_batch(table, batch))
        while batches:
            values += map(unwrap, await batches.pop(0))
        return values

    def write_many(
        self, table: Table, drafts: list[Draft], *, atomic: bool = False, name: Name | None = None
    ) -> Results[Outcome]:
        results: Results[Outcome] = self.network.loop.create_future()
        self._start_writes(table, drafts, Runs([len(drafts)], [results]), atomic=atomic, name=name)
        return results

    def read_page(self, table: Table, scan: Scan) -> Future[Reply | Error]:
        page: Future[Reply | Error] = self.network.loop.create_future()
        ScanCall(self.network, table, scan, Each[Reply]([page])).start()
        return page

    def close(self, error: Error) -> None:
        self.network.calls.closed = error
        for gatherer in (self._gets, self._stale_gets, self._writes):
            gatherer.flush()
        for call in list(self.network.calls):
            call.fail(error)

    def _start_gets(
        self,
        table: Table,
        positions: list[bytes],
        receiver: Receiver[bytes],
        *,
        stale: bool = False,
        at: int = 0,
    ) -> None:
        if table.counters:
            totals = stripes.Totals(self.network, table, positions, receiver, stale, at)
            totals.start(range(len(positions)))
        else:
            GetCall(
                self.network, table, positions, receiver, stale=stale, stored=False, at=at
            ).start()

    def _start_writes(
        self,
        table: Table,
        drafts: list[Draft],
        receiver: Receiver[Outcome],
        *,
        atomic: bool = False,
        shared: bool = False,
        name: Name | None = None,
    ) -> None:
        resent_as, first, fingerprint = name or (None, 0, "")
        writes = [Write(ordinal, *draft) for ordinal, draft in enumerate(drafts, first)]
        network = self.network
        if fingerprint and (
            error := Fingerprints(network.feed.map, table, writes).misuse(fingerprint)
        ):
            receiver.deliver(range(len(writes)), [error] * len(writes))
        elif table.counters and not atomic:
            stripes.start_writes(network, table, writes, receiver, resent_as, shared)
        else:
            WriteCall(
                network, table, writes, receiver, atomic=atomic, shared=shared, resent_as=resent_as
            ).start()

    def map_changed(self, changes: Mapping[str, bytes], records: list[Record]) -> None:
        for call in list(self.network.calls):
            call.map_changed()
