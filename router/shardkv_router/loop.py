"""The one loop that talks to the metadata store, and the driver of the controller's core.

Every router follows the store and publishes the map. While it is the one elected, it also writes
what the core decides, one write at a time.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import islice
from typing import NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from shardkv_net.clock import SystemClock
from shardkv_net.feed import MapFeed
from shardkv_proto.admin import (
    AlterTable,
    CreateTable,
    DropTable,
    MakePlan,
    MergePartition,
    RekeyTable,
    SaltKey,
    UnsafeRecover,
)
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.errors import Error, OutcomeUnknown, Unavailable
from shardkv_proto.records import CLUSTER_KEY, Cluster, Router, decode_record, is_map_key
from shardkv_router.controller import TICK_S, Controller, ControllerCommand, Decision, Settings
from shardkv_router.metadata.store import (
    REBUILDING_KEY,
    Conflict,
    Election,
    MetadataStore,
    Snapshot,
    StoreLost,
)
from shardkv_router.monitoring.poller import Poller
from shardkv_router.peers import Peers

log = logging.getLogger(__name__)

T = TypeVar("T")

PROBE_INTERVAL_S = 1.0  # A watch says nothing about a store that has stopped answering.
RETRY_PAUSE_S = 0.1
_QUIET_START_S = 2.0
_REASONS_LOGGED_MAX = 20

CLOCK = SystemClock()


class ControllerTerm:
    """This router's time as controller, from its election on."""

    def __init__(
        self,
        name: str,
        snapshot: Snapshot,
        settings: Settings,
        peers: Peers,
        wake: Callable[[], None],
    ) -> None:
        self.name = name
        self.nonce = secrets.token_hex(6)  # An old copy of the store would give out the name again.
        self.planner = ThreadPoolExecutor(1, "planner")
        self._wake = wake
        self.core = Controller(
            snapshot.revision, snapshot.records, CLOCK.now(), settings, self._in_background
        )
        self.tick()
        self.poller = Poller(self.core, peers, wake)
        self.polling = asyncio.create_task(self.poller.run())
        self.settled = True  # The core knows what became of its last decision.
        self.callers: dict[int, asyncio.Future[object]] = {}

    def tick(self) -> None:
        self.core.tick(CLOCK.now())
        self.core.set_time(datetime.now(UTC))

    def _in_background(self, work: Callable[[], T]) -> Future[T]:
        future = self.planner.submit(work)
        # The core takes the result or the error. Asking for the error here spares a warning.
        asyncio.wrap_future(future).add_done_callback(lambda done: (done.exception(), self._wake()))
        return future


class ControllerLoop:
    def __init__(
        self,
        store: MetadataStore,
        feed: MapFeed,
        peers: Peers,
        me: Router,
        default_replicas: int,
        settings: Settings,
    ) -> None:
        self.term: ControllerTerm | None = None
        self.trouble = f"{store.description} has not answered yet"  # Empty while it does.
        self.metadata = store.description
        self.me = me  # Announced once it runs.
        self._store = store
        self._feed = feed
        self._peers = peers
        self._default_replicas = default_replicas
        self._settings = settings
        self._new_cluster_id = secrets.token_hex(8)
        self._snapshot = Snapshot()
        self._thread = ThreadPoolExecutor(1, "metadata")
        self._woken = asyncio.Event()
        self._refresh_at = 0.0
        self._reported = False
        self._started_at = time.monotonic()

    @property
    def records(self) -> Mapping[str, bytes]:
        """All that the store has, at the revision of the map."""
        return self._snapshot.records

    def wake(self) -> None:
        """Say that the core has had an event."""
        self._woken.set()

    async def execute(self, command: ControllerCommand, caller: Caller | None = None) -> object:
        plans = isinstance(command, MakePlan | AlterTable | MergePartition | SaltKey | RekeyTable)
        if self.term and plans:
            await self.term.poller.poll()  # A plan should rest on the sizes of this moment.
        elif self.term and isinstance(command, CreateTable | DropTable | UnsafeRecover):
            await self.term.poller.poll_versions()
        term = self.term
        if term is None or self.trouble:
            raise Unavailable(self.trouble or f"router {self.me.address} is not the controller")
        ticket = term.core.submit(command)
        term.core.audit(ticket, caller, CLOCK.now(), datetime.now(UTC))
        term.callers[ticket] = asyncio.get_running_loop().create_future()
        self.wake()
        try:
            outcome = await term.callers[ticket]
        finally:
            del term.callers[ticket]
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    async def run(self) -> NoReturn:
        """Once cancelled, it decides nothing more and closes the store."""
        loop = asyncio.get_running_loop()

        def store_changed() -> None:
            loop.call_soon_threadsafe(self._refresh_soon)

        self._store.watch(store_changed)
        ticking = asyncio.create_task(self._tick())
        try:
            while True:
                await self._step()
        except msgspec.DecodeError as error:
            raise Error(f"a record in {self.metadata} is damaged: {error}") from error
        finally:
            ticking.cancel()
            self._end_term()
            await self._call(self._store.close)
            self._thread.shutdown()

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_S)
            if self.term:
                self.term.tick()
            self.wake()

    async def _step(self) -> None:
        self._woken.clear()
        if self.term and self.term.polling.done():
            self.term.polling.result()  # It only ends by a fault, which must not go unnoticed.
        try:
            if time.monotonic() >= self._refresh_at:
                await self._refresh()
            if self.term and (decision := self.term.core.decide()):
                await self._write(self.term, decision)
                self.wake()
            self._in_touch()
            await self._woken.wait()
        except (Conflict, StoreLost) as error:
            if isinstance(error, StoreLost):
                self._out_of_touch(str(error))
            self._refresh_soon()
            await asyncio.sleep(RETRY_PAUSE_S)

    def _refresh_soon(self) -> None:
        self._refresh_at = 0.0
        self.wake()

    async def _refresh(self) -> None:
        self._refresh_at = time.monotonic() + PROBE_INTERVAL_S
        known = self._snapshot
        election, snapshot = await self._call(
            lambda: (self._store.elect(self.me), self._store.read(known))
        )
        if snapshot is not known:
            self._check_cluster(snapshot)
            records = {key: data for key, data in snapshot.records.items() if is_map_key(key)}
            self._publish(snapshot, self._feed.map.changes_to(records))
        if self.term and self.term.name != election.term:
            log.warning("no longer the controller")
            self._end_term()
        if election.term and not self.term:
            log.info("elected controller at revision %d", snapshot.revision)
            self.term = ControllerTerm(
                election.term, snapshot, self._settings, self._peers, self.wake
            )
        if term := self.term:
            if not term.settled or term.core.map.revision != snapshot.revision:
                term.core.reload(snapshot.revision, snapshot.records)
                term.settled = True
            term.core.describe(self._describe(election).with_term(snapshot.revision, term.nonce))

    async def _write(self, term: ControllerTerm, decision: Decision) -> None:
        term.settled = False
        base, changes = self._snapshot, decision.changes
        snapshot = await self._call(lambda: self._store.write(term.name, base, changes))
        if changes:
            self._publish(snapshot, {key: changes[key] for key in changes if is_map_key(key)})
            _log_reasons(snapshot.revision, decision)
        term.core.committed(decision)
        term.settled = True
        for ticket, outcome in decision.answers.items():
            if (caller := term.callers.get(ticket)) and not caller.done():
                caller.set_result(outcome)

    def _publish(self, snapshot: Snapshot, changes: dict[str, bytes]) -> None:
        self._snapshot = snapshot
        self._feed.publish(snapshot.revision, changes)

    def _check_cluster(self, snapshot: Snapshot) -> None:
        ours, data = self._feed.map.cluster, snapshot.records.get(CLUSTER_KEY)
        theirs = decode_record(CLUSTER_KEY, data) if data else None
        if REBUILDING_KEY in snapshot.records:
            raise Error(f"{self.metadata} is half rebuilt: run `shardkv recover metadata` again")
        if ours and not (isinstance(theirs, Cluster) and theirs.id == ours.id):
            raise Error(f"{self.metadata} no longer holds cluster {ours.id}")

    def _describe(self, election: Election) -> Cluster:
        # A router that was killed and started again stands twice, until its old session expires.
        routers = {router.address: router for router in election.routers}
        routers[self.me.address] = replace(self.me, controller=True)
        return Cluster(
            id=self._new_cluster_id,
            metadata=self.metadata,
            default_replicas=self._default_replicas,
            routers=tuple(routers.values()),
            terms=self._feed.map.cluster.terms if self._feed.map.cluster else (),
        )

    def _in_touch(self) -> None:
        if self._reported:
            log.info("%s answers again", self.metadata)
        self.trouble, self._reported = "", False
        self._feed.set_live(True)

    def _out_of_touch(self, trouble: str) -> None:
        connecting = not self._snapshot.revision
        quiet = connecting and time.monotonic() < self._started_at + _QUIET_START_S
        if not self._reported and not quiet:
            log.warning("%s; still trying", trouble)
            self._reported = True
        self.trouble = trouble
        self._feed.set_live(False)
        self._release_callers(trouble)

    def _end_term(self) -> None:
        self._release_callers("this router is no longer the controller")
        if self.term:
            self.term.polling.cancel()
            self.term.planner.shutdown(wait=False)
        self.term = None

    def _release_callers(self, reason: str) -> None:
        for caller in self.term.callers.values() if self.term else ():
            if not caller.done():
                caller.set_result(OutcomeUnknown(f"{reason}, with the command under way"))

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)


def _log_reasons(revision: int, decision: Decision) -> None:
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in decision.reasons.items():
        if reason:
            keys_by_reason.setdefault(reason, []).append(key)
    for reason, keys in islice(keys_by_reason.items(), _REASONS_LOGGED_MAX):
        more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
        log.info("revision %d: %s (%s%s)", revision, reason, ", ".join(keys[:3]), more)
    if (unlogged := len(keys_by_reason) - _REASONS_LOGGED_MAX) > 0:
        log.info("revision %d: changes for %d more reasons", revision, unlogged)
