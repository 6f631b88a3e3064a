"""A client's hold on a cluster: its map, its links, and the way to the controller."""

import asyncio
import itertools
import math
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from random import SystemRandom
from typing import Self, TypeVar, get_args

import msgspec

from shardkv.internal.history.instants import NO_TIME
from shardkv.internal.requests.calls import Network
from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv.internal.requests.placing import layout_of
from shardkv.internal.requests.runtime import Sender
from shardkv.internal.requests.tracing import Tracers
from shardkv.internal.retry import PAUSE_SECONDS_MAX, pause_seconds
from shardkv.values import Route
from shardkv_net import commands
from shardkv_net.addresses import parse_addresses
from shardkv_net.commands import Call
from shardkv_net.credentials import Credentials
from shardkv_net.feed import MapFeed, all_have_failed, follow
from shardkv_net.link import Link, NodeLinks
from shardkv_net.wire import REFUSED
from shardkv_proto.admin import (
    Command,
    CompactNode,
    GetCompaction,
    GetRevision,
    ListCandidates,
    TrustCopy,
    Verify,
)
from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.errors import Denied, Error, InvalidRequest, OutcomeUnknown, Unavailable
from shardkv_proto.protocol import Service
from shardkv_proto.records import StorageId, Table

DEFAULT_ADDRESS = "127.0.0.1:7400"
CATCH_UP_SECONDS_MAX = 2.0

_READS_COPIES = (Verify, ListCandidates, TrustCopy)  # And so take as long as that does.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Settings:
    addresses: list[str]
    timeout: float
    route: Route
    credentials: Credentials

    @classmethod
    def of(
        cls,
        addresses: str | Iterable[str] | None,
        timeout: float,
        route: Route,
        credentials: Credentials,
    ) -> Self:
        if addresses is None:
            addresses = os.environ.get("SHARDKV_CLUSTER") or DEFAULT_ADDRESS
        _check_timeout(timeout)
        if route not in get_args(Route):
            raise InvalidRequest(f"the route is direct, router or any, not {route!r}")
        text = addresses if isinstance(addresses, str) else ",".join(addresses)
        return cls(parse_addresses(text), timeout, route, credentials)


def _check_timeout(timeout: object) -> None:
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if not (is_number and 0 < timeout < math.inf):  # type: ignore[operator]
        raise InvalidRequest(f"the timeout must be a positive number of seconds, not {timeout!r}")


class Connection:
    """Works from a feed that someone else keeps current, as in a router or a node."""

    def __init__(
        self,
        feed: MapFeed,
        sender_for: Callable[[StorageId], Sender],
        send_command: Callable[[Call], Awaitable[bytes]],
        timeout: float,
    ) -> None:
        self.feed = feed
        # The system's generator has no state for a fork to copy, so no request id repeats.
        loop, random = asyncio.get_running_loop(), SystemRandom()
        tracers = Tracers(random.getrandbits(62))
        self.dispatcher = Dispatcher(
            Network(feed, sender_for, timeout, loop, random, tracers=tracers)
        )
        self.closers: dict[
            object, Callable[[], Awaitable[None]]
        ] = {}  # Run while it is still open.
        self._send_command = send_command
        self._timeout = timeout
        self._has_old_map = False  # Another process's, until a server has been tried.
        self._views = lru_cache(maxsize=16)(self._view)  # Calls with one timeout travel together.
        feed.listeners.append(self.dispatcher.map_changed)

    def within(self, timeout: float | None) -> "Connection":
        """The same connection, for calls that have a timeout of their own."""
        if timeout is None:
            return self
        _check_timeout(timeout)
        return self._views(timeout)

    def _view(self, timeout: float) -> "Connection":
        view = copy(self)
        view._timeout = timeout
        view.dispatcher = Dispatcher(replace(self.dispatcher.network, timeout=timeout))
        return view

    def continue_from(self, inherited: "Connection") -> None:
        """Start from what the parent process knew, so that its tables' handles work at once."""
        self._has_old_map = True
        self.feed.set_clock(inherited.feed.clock_ms())
        self.feed.map.limit = inherited.feed.map.limit
        self.feed.publish(inherited.feed.map.revision, inherited.feed.map.encoded)

    async def close(self, error: Error) -> None:
        """Calls that are waiting, and all later ones, end with this error."""
        await asyncio.gather(*(close() for close in self.closers.values()))
        self.feed.listeners.remove(self.dispatcher.map_changed)
        self.dispatcher.close(error)
        self.feed.wake()

    async def admin(self, command: Command[T]) -> T:
        """Run a command, which is safe to repeat, until the controller answers it."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout
        reason, in_doubt, id = "", False, os.urandom(16).hex()
        for attempt in itertools.count():
            await self._find_server(deadline)
            try:
                async with asyncio.timeout_at(
                    None if isinstance(command, _READS_COPIES) else deadline
                ):
                    return await self._ask(command, id)
            except (Unavailable, OutcomeUnknown) as error:
                reason, in_doubt = str(error), in_doubt or isinstance(error, OutcomeUnknown)
            except Denied as error:
                if in_doubt and not command.changes_nothing:
                    raise OutcomeUnknown(f"the command may have taken effect: {error}") from None
                raise
            except TimeoutError:
                reason, in_doubt = reason or "no answer", True
            pause = 4 * pause_seconds(attempt)
            if loop.time() + 2 * pause >= deadline:
                break
            await asyncio.sleep(pause)
        who = command.node if isinstance(command, CompactNode | GetCompaction) else "the controller"
        problem = f"{who} was unavailable for {self._timeout:g} s: {reason}"
        if in_doubt and not command.changes_nothing:
            raise OutcomeUnknown(f"the command may or may not take effect: {problem}")
        raise Unavailable(problem)

    async def table(self, name: str) -> Table:
        if not isinstance(name, str):
            raise InvalidRequest(f"a table's name must be a string, not {name!r}")
        if self._has_old_map or not self.feed.map.cluster:
            await self._find_map()
        self.feed.map.check_limit(name)
        known = self.feed.map.tables.get(name)
        if known is None or (
            known.rekeying and known.rekeying.seal
        ):  # It may have a new key by now.
            await self.catch_up()
        return self.feed.map.table(name)

    async def tables(self) -> list[Table]:
        """By name, and without those that hold an index."""
        await self.catch_up()
        return [table for _, table in sorted(self.feed.map.tables.items()) if not table.index_of]

    async def layout(self, table: Table) -> Layout:
        """As it is now, with the indexes and salts that it has got since it was opened."""
        if self._has_old_map:
            await self._find_map()
        return layout_of(self.feed.map, table)

    async def catch_up(self) -> None:
        """Let the map show all that has been done so far. With no controller it stays as it is."""
        await self._find_map()
        with suppress(Unavailable, OutcomeUnknown, TimeoutError):
            async with asyncio.timeout(min(self._timeout, CATCH_UP_SECONDS_MAX)):
                await self.feed.reached((await self._ask(GetRevision())).revision)

    async def see(self, revision: int) -> None:
        """Wait for the map to show a change that the controller has made."""
        try:
            async with asyncio.timeout(self._timeout):
                await self.feed.reached(revision)
        except TimeoutError:
            raise Error(
                "the change was made, but this client has not heard of it yet: do not repeat it"
            ) from None

    async def find_time(self) -> None:
        """A server that has just started cannot date a request id until it is told the time."""
        deadline = asyncio.get_running_loop().time() + self._timeout
        while not self.feed.clock_ms():
            self._check()
            if asyncio.get_running_loop().time() > deadline:
                raise Unavailable(NO_TIME)
            await asyncio.sleep(PAUSE_SECONDS_MAX)

    async def map_changed(self) -> None:
        self._check()
        await self.feed.changed()

    async def _ask(self, command: Command[T], id: str = "") -> T:
        ours = self.feed.map.cluster.id if self.feed.map.cluster else ""
        answer = await self._send_command(Call(msgspec.json.encode(command), ours, id=id))
        return msgspec.json.decode(answer, type=command.answer_type())

    async def _find_server(self, deadline: float) -> None:
        self._check()

    async def _find_map(self) -> None:
        deadline = asyncio.get_running_loop().time() + self._timeout
        await self._find_server(deadline)
        if not await self._wait_for(lambda: self.feed.map.cluster, deadline):
            raise Unavailable(f"the cluster has not finished starting after {self._timeout:g} s")

    async def _wait_for(self, condition: Callable[[], object], deadline: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not condition():
                    self._check()
                    await self.feed.changed()
        return bool(condition())

    def _check(self) -> None:
        if closed := self.dispatcher.network.calls.closed:
            raise copy(closed)


class RemoteConnection(Connection):
    """Follows the map and reaches the nodes from outside the cluster, by the route chosen."""

    def __init__(self, settings: Settings) -> None:
        feed = MapFeed()
        self._settings = settings
        self._nodes = NodeLinks(feed, settings.credentials)
        self._relay: Link | None = None
        self._found = False  # Once it has been, a cluster that is gone is taken to be restarting.
        super().__init__(feed, self._sender_for, self._send_to_source, settings.timeout)
        self._follower = self._follow()

    async def close(self, error: Error) -> None:
        await super().close(error)
        self._follower.cancel()
        if self._relay:
            self._relay.close(str(error))
        await self._nodes.close()
        await asyncio.wait([self._follower, *([self._relay.task] if self._relay else [])])

    def _follow(self) -> asyncio.Task[None]:
        settings = self._settings
        task = asyncio.create_task(follow(self.feed, settings.addresses, settings.credentials))
        task.add_done_callback(lambda _: self.feed.wake())
        return task

    def _check(self) -> None:
        super()._check()
        if self._follower.done():
            self._follower.result()

    async def _find_server(self, deadline: float) -> None:
        self._check()
        if self._found:
            return
        feed, addresses = self.feed, self._settings.addresses

        def all_failed() -> bool:
            return all_have_failed(feed, addresses)

        if all_failed() and not feed.map.cluster:  # Old news: it may have been started since.
            self._follower.cancel()
            feed.failures.clear()
            feed.refusers.clear()
            self._follower = self._follow()

        def has_heard() -> bool:
            return bool(feed.source or (feed.map.cluster and not self._has_old_map))

        await self._wait_for(lambda: has_heard() or all_failed(), deadline)
        self._has_old_map = False
        self._found = bool(feed.source or feed.map.cluster)
        if not self._found:
            self._check_welcome()
            tried = (f"{each} ({feed.failures.get(each, 'no answer')})" for each in addresses)
            vacant = all(feed.failures.get(each) == REFUSED for each in addresses)
            advice = "; `shardkv up` starts one" if vacant else ""
            raise Unavailable(f"no cluster at {', '.join(tried)}{advice}")

    def _check_welcome(self) -> None:
        for address in self._settings.addresses:
            if address in self.feed.refusers and not self.feed.source:
                raise Denied(f"{address}: {self.feed.failures[address]}")

    async def _send_to_source(self, call: Call) -> bytes:
        # The source of the map is the one server known to be of this cluster.
        self._check_welcome()
        sources = [self.feed.source] if self.feed.source else []
        return await commands.send(sources, self._settings.credentials, Service.COMMAND, call)

    def _sender_for(self, node: StorageId) -> Sender:
        route = self._settings.route
        direct = self._nodes.to(node) if route == "direct" else None
        if direct and direct.usable:
            return direct
        if self._relay is None:
            self._relay = Link(
                self._relays,
                lambda found: route != "router" or not found,
                self._settings.credentials,
            )
        return direct if direct and not self._relay.usable else self._relay

    def _relays(self) -> list[str]:
        cluster = self.feed.map.cluster
        routers = cluster.routers if cluster and self._settings.route != "any" else ()
        return list(dict.fromkeys([*self._settings.addresses, *(each.address for each in routers)]))
