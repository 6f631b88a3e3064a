"""Starts the calls of one client, and tells them when the map changes or the client closes."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self, TypeAlias, TypeVar, cast

from msgspec.msgpack import encode

from shardkv.internal.requests import stripes
from shardkv.internal.requests.calls import GetCall, Network, Receiver, ScanCall, WriteCall
from shardkv.internal.requests.commits import CommitCall, Found, NotedGetCall, Submission
from shardkv.internal.requests.fingerprints import fingerprint, misuse, table_id
from shardkv.internal.requests.gathering import Each, First, Gatherer, Results, Runs, Waiter
from shardkv.internal.requests.runtime import Future
from shardkv.internal.requests.tracing import Tracer
from shardkv.internal.retry import Name
from shardkv_proto.errors import Error, InvalidRequest
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import Outcome, Write
from shardkv_proto.records import Record, Table
from shardkv_proto.reports.slow import Kind, Shape
from shardkv_proto.requests import Reply, Scan

T = TypeVar("T")

BATCHES_IN_FLIGHT_MAX = 3
TRACED_GETS_MIN = 100  # Fewer are worth more in a request that they share.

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


def _unwrap_rows(results: list[bytes | Error]) -> list[bytes]:
    is_whole = set(map(type, results)) == {bytes}
    return cast(list[bytes], results) if is_whole else list(map(unwrap, results))


class Dispatcher:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._gets = Gatherer(network.loop, self._start_gets)
        self._stale_gets = Gatherer(network.loop, partial(self._start_gets, stale=True))
        self._writes = Gatherer(network.loop, partial(self._start_writes, shared=True))
        self._noted_gets = Gatherer(network.loop, self._start_noted_gets)
        self._commits = Gatherer(network.loop, self._start_commits)
        self._validations = Gatherer(network.loop, partial(self._start_commits, read_only=True))

    def traced(self, tracer: Tracer) -> Self:
        """The same, for one run. What is gathered with other callers' requests stays unmarked."""
        view = copy(self)
        view.network = replace(self.network, tracer=tracer)
        return view

    def for_job(self, kind: Kind, index: str = "") -> Self:
        """For one run that has no filter, such as a backup."""
        return self.traced(self.network.tracers.begin(encode(Shape(kind, index))))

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
                values += _unwrap_rows(await batches.pop(0))
            batch = positions[first : first + BATCH_ITEMS_MAX]
            # Callers seldom share a version, so there is nothing to gather.
            if at or (self.network.tracer and len(batch) >= TRACED_GETS_MIN):
                batches.append(results := self.network.loop.create_future())
                self._start_gets(table, batch, Runs([len(batch)], [results]), stale=stale, at=at)
            else:
                batches.append(gatherer.add_batch(table, batch))
        while batches:
            values += _unwrap_rows(await batches.pop(0))
        return values

    async def get_first(
        self, table: Table, positions: list[bytes], stale: bool, at: int, bytes_max: int
    ) -> list[bytes]:
        """The rows of as many of the leading positions as fit, and of at least one."""
        results: Results[bytes] = self.network.loop.create_future()
        first = First(len(positions), bytes_max, len, results)
        self._start_gets(table, positions, first, stale=stale, at=at)
        return _unwrap_rows(await results)

    def new_name(self, table: Table, draft: Draft) -> Name:
        """For a write that has not been sent, whose caller may never hear how it ended."""
        return Name(self.network.new_request_id(), 0, self._fingerprint(table, Write(0, *draft)))

    def write_many(self, table: Table, drafts: list[Draft]) -> Results[Outcome]:
        results: Results[Outcome] = self.network.loop.create_future()
        self._start_writes(table, drafts, Runs([len(drafts)], [results]))
        return results

    def get_noted(self, table: Table, positions: list[bytes]) -> Results[Found]:
        return self._noted_gets.add_batch(table, positions)

    def get_first_noted(
        self, table: Table, positions: list[bytes], bytes_max: int
    ) -> Results[Found]:
        results: Results[Found] = self.network.loop.create_future()
        first = First(len(positions), bytes_max, lambda found: len(found.stored), results)
        self._start_noted_gets(table, positions, first)
        return results

    def commit(
        self, table: Table, submission: Submission, name: Name | None = None
    ) -> Future[Outcome | Error]:
        """`table` is that of its home. With neither writes nor a name, it is only validated."""
        outcome: Future[Outcome | Error] = self.network.loop.create_future()
        if name:
            CommitCall(self.network, table, [submission], Each([outcome]), name=name).start()
        else:
            gatherer = self._commits if submission.writes else self._validations
            gatherer.add(table, submission, outcome)
        return outcome

    def read_page(self, table: Table, scan: Scan) -> Future[Reply | Error]:
        page: Future[Reply | Error] = self.network.loop.create_future()
        ScanCall(self.network, table, scan, Each[Reply]([page])).start()
        return page

    def close(self, error: Error) -> None:
        self.network.calls.closed = error
        gets = self._gets, self._stale_gets, self._noted_gets
        for gatherer in (*gets, self._writes, self._commits, self._validations):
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
        shared: bool = False,
        name: Name | None = None,
    ) -> None:
        resent_as, first, given = name or (None, 0, "")
        writes = [Write(ordinal, *draft) for ordinal, draft in enumerate(drafts, first)]
        network = self.network
        if name and given and (error := self._misuse(name, table, writes[0])):
            receiver.deliver([0], [error])
        elif table.counters:
            stripes.start_writes(network, table, writes, receiver, resent_as, shared)
        else:
            WriteCall(network, table, writes, receiver, shared=shared, resent_as=resent_as).start()

    def _misuse(self, name: Name, table: Table, write: Write) -> Error | None:
        if name.home:
            return InvalidRequest("the request id is that of a transaction, not of a single write")
        return misuse(name.fingerprint, self._fingerprint(table, write))

    def _fingerprint(self, table: Table, write: Write) -> str:
        return fingerprint([(table_id(self.network.feed.map, table), table.schema, write)])

    def _start_noted_gets(
        self, table: Table, positions: list[bytes], receiver: Receiver[Found]
    ) -> None:
        NotedGetCall(self.network, table, positions, receiver, stored=False).start()

    def _start_commits(
        self,
        table: Table,
        submissions: list[Submission],
        receiver: Receiver[Outcome],
        *,
        read_only: bool = False,
    ) -> None:
        CommitCall(self.network, table, submissions, receiver, read_only=read_only).start()

    def map_changed(self, changes: Mapping[str, bytes], records: list[Record]) -> None:
        for call in list(self.network.calls):
            call.map_changed()
