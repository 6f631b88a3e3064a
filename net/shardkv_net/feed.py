"""A partition map that changes, and following one from another process."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from msgspec import Struct

from shardkv_net.clock import SystemClock
from shardkv_net.credentials import Credentials
from shardkv_net.dialing import PAUSE_SECONDS_MAX, PAUSE_SECONDS_MIN, Incompatible, Untrusted
from shardkv_net.streams import open_stream
from shardkv_net.wire import Broken
from shardkv_proto.access import Limit
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.errors import Denied, Error, UnknownFormat
from shardkv_proto.protocol import Service
from shardkv_proto.records import CLUSTER_KEY, Cluster, Record, decode_record

log = logging.getLogger(__name__)

Listener = Callable[[Mapping[str, bytes], list[Record]], None]


class MapUpdate(Struct, frozen=True):
    """The first of a stream holds the whole map, and the others its changes."""

    revision: int
    records: dict[str, bytes]  # See `shardkv_proto.records`. An empty value is a deletion.
    clock_ms: int  # The cluster's time for request ids, or 0 if it is not known.
    is_live: bool  # Otherwise it is the last, and the caller should look for a fresher source.
    limit: Limit | None = None  # Of the caller's token. Other tables are left out.


class Introduction(Struct, frozen=True):
    peer_address: str
    from_router: bool


class MapFeed:
    def __init__(self, map: ClusterMap | None = None) -> None:
        self.map = map or ClusterMap()
        self.live = False  # In touch with the metadata store, directly or through a router.
        self.listeners: list[Listener] = []

        # Kept by `follow`: who answered last, and why the others did not.
        self.source: str | None = None
        self.failures: dict[str, str] = {}
        self.refusers: set[str] = set()  # Those of the failures that are for want of trust.

        self._changed = asyncio.Event()
        self._clock = SystemClock()
        # The machine's time, until the cluster says better.
        self._clock_origin_ms: float | None = self._clock.wall_ms() - self._clock.now() * 1000

    def publish(self, revision: int, changes: Mapping[str, bytes]) -> None:
        records = self.map.apply(revision, changes)
        for listener in list(self.listeners):
            listener(changes, records)
        self.wake()

    def set_live(self, live: bool) -> None:
        if live != self.live:
            self.live = live
            self.wake()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        """Wait for the next publication, or for a change in where the map comes from."""
        await self._changed.wait()

    async def reached(self, revision: int) -> None:
        while self.map.revision < revision:
            await self.changed()

    def clock_ms(self) -> int:
        """The cluster's time for request ids, which this machine's wall clock may be far from."""
        origin_ms = self._clock_origin_ms
        return 0 if origin_ms is None else round(origin_ms + self._clock.now() * 1000)

    def time_ms(self) -> int:
        """Cluster time, or 0 if it is not known."""
        clock_ms, cluster = self.clock_ms(), self.map.cluster
        if not (clock_ms and cluster):
            return 0
        return clock_ms - cluster.steps.request_ms + cluster.steps.time_ms

    def set_clock(self, clock_ms: int) -> None:
        """A server that does not know the time says 0."""
        if clock_ms:
            self._clock_origin_ms = clock_ms - self._clock.now() * 1000

    def forget_clock(self) -> None:
        """For a server, which must not pass its own wall clock off as the cluster's."""
        self._clock_origin_ms = None


async def follow(
    feed: MapFeed, addresses: Sequence[str], credentials: Credentials, *, as_member: bool = False
) -> NoReturn:
    """Keep a feed current from whichever of `addresses`, or of those in its map, can do so.

    All are client addresses. A member follows only routers, at the peer addresses that they give,
    and raises if it was started with a router whose release it cannot talk to.
    """
    pause, has_joined = PAUSE_SECONDS_MIN, False
    while True:
        for address in _sources(feed.map, addresses, as_member):
            source = address
            try:
                if as_member:
                    source = await _peer_address(address, credentials)
                await _watch(feed, source, credentials)
            except UnknownFormat:  # Every other source has the same record.
                raise
            except (Broken, Error) as error:
                is_joining = as_member and not has_joined and address in addresses
                if is_joining and isinstance(error, Incompatible):
                    raise Error(f"cannot join the router at {address}: {error}") from None
                is_refused = isinstance(error, Untrusted | Denied)
                if as_member and is_refused:
                    _warn_once(feed, source, str(error))
                _give_up(feed, source, str(error), refused=is_refused)
            except _WrongSource as error:
                _warn_once(feed, source, str(error))
                _give_up(feed, source, str(error))
            if feed.live:
                pause, has_joined = PAUSE_SECONDS_MIN, True
                feed.set_live(False)
        await asyncio.sleep(pause)
        pause = min(pause * 2, PAUSE_SECONDS_MAX)


def all_have_failed(feed: MapFeed, addresses: Sequence[str]) -> bool:
    """Whether a client's `follow` has failed at these addresses, and at all those in its map."""
    return all(each in feed.failures for each in _sources(feed.map, addresses, False))


class _WrongSource(Exception):
    pass


def _sources(map: ClusterMap, given: Sequence[str], routers_only: bool) -> list[str]:
    known = [router.address for router in map.cluster.routers] if map.cluster else []
    if not routers_only:
        known += [node.address for node in map.nodes.values() if node.state == "up"]
    return list(dict.fromkeys([*given, *known]))


def _warn_once(feed: MapFeed, address: str, reason: str) -> None:
    if feed.failures.get(address) != reason:
        log.warning("not following the map of %s: %s", address, reason)


def _give_up(feed: MapFeed, address: str, reason: str, *, refused: bool = False) -> None:
    feed.failures[address] = reason
    (feed.refusers.add if refused else feed.refusers.discard)(address)
    if feed.source == address:
        feed.source = None
    feed.wake()


async def introduce(address: str, credentials: Credentials) -> Introduction:
    """Ask a client address what serves it, and at which peer address. Raises `Broken`."""
    async with open_stream(address, credentials, Service.INTRODUCTION) as stream:
        return await stream.receive(Introduction)


async def _peer_address(address: str, credentials: Credentials) -> str:
    introduction = await introduce(address, credentials)
    if not introduction.from_router:
        raise _WrongSource("it is a node, not a router")
    return introduction.peer_address


async def _watch(feed: MapFeed, address: str, credentials: Credentials) -> None:
    """Follow one server for as long as it is of use."""
    async with open_stream(address, credentials, Service.MAP) as stream:
        update = await stream.receive(MapUpdate)
        is_usable = _take_whole(feed, address, update)
        while is_usable and update.is_live:
            feed.set_live(True)
            del update  # It may be large, and the next one long in coming.
            update = await stream.receive(MapUpdate)
            is_usable = _take_changes(feed, update)


def _take_changes(feed: MapFeed, update: MapUpdate) -> bool:
    if update.revision < feed.map.revision:  # Its store has been put back.
        return False
    if CLUSTER_KEY in update.records and not _is_ours(feed.map, update):
        return False
    feed.set_clock(update.clock_ms)
    if update.records or update.revision != feed.map.revision:
        feed.publish(update.revision, update.records)
    return True


def _take_whole(feed: MapFeed, address: str, update: MapUpdate) -> bool:
    """Adopt a server's map, unless it has none yet or is behind ours."""
    usable = _is_ours(feed.map, update)
    feed.source = address
    feed.failures.pop(address, None)
    feed.refusers.discard(address)
    feed.wake()
    if not usable or update.revision < feed.map.revision:
        return False
    feed.set_clock(update.clock_ms)
    feed.map.limit = update.limit
    changes = feed.map.changes_to(update.records)
    if changes or update.revision != feed.map.revision:
        feed.publish(update.revision, changes)
    return True


def _is_ours(map: ClusterMap, update: MapUpdate) -> bool:
    """False for a map with no cluster record. Raises for another cluster's, or another past's."""
    record = update.records.get(CLUSTER_KEY)
    theirs = decode_record(CLUSTER_KEY, record) if record else None
    if not isinstance(theirs, Cluster):
        return False
    if map.cluster and theirs.id != map.cluster.id:
        raise _WrongSource(
            f"it belongs to cluster {theirs.id}, not to {map.cluster.id}; "
            "if the metadata was lost, see `shardkv recover metadata`"
        )
    is_due = update.revision >= map.revision  # One that is behind cannot know our term yet.
    if map.cluster and is_due and not theirs.continues(map.cluster, map.revision):
        raise _WrongSource(
            "it goes on from an old copy of the metadata; see `shardkv recover metadata`"
        )
    return True
