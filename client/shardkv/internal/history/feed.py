"""A feed, from its caller's arguments to the changes that it has yet to take."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from shardkv.internal.connection import Connection
from shardkv.internal.history import cursors, primaries
from shardkv.internal.history.cursors import Cursors, Place
from shardkv.internal.history.instants import At, Instant, clock_version, fixed_version, version_of
from shardkv.internal.history.merge import Merge, Merged
from shardkv.internal.history.snapshots import named_tables
from shardkv.internal.requests.calls import Network
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table

Since: TypeAlias = At | str | None

_CLOCK_ERROR_SECONDS = 0.1
_WRITE_SECONDS_MIN = 0.000_25


class FeedReader:
    """Take from `unread`, and `fetch` more unless it has `ended`."""

    def __init__(
        self,
        tables: Sequence[str | Table],
        since: Since,
        follow: bool,
        buffer_bytes: int = 0,
    ) -> None:
        if not tables:
            raise InvalidRequest("name the tables whose changes to read")
        if isinstance(since, str):
            cursors.parse(since)
        elif since is not None:
            fixed_version(since)
        self.unread: deque[Merged] = deque()
        self.is_closed = False
        self._wanted, self._since, self._follow = tables, since, follow
        self._buffer_bytes = buffer_bytes
        self._merge: Merge | None = None
        self._is_opening = self._is_delayed = self._has_read_all = False
        self._taken = self._fetched = Place(0)
        self._made: tuple[float, int] | None = None  # When, and what the client had seen by then.

    @property
    def ended(self) -> bool:
        return self.is_closed or (self._has_read_all and not self.unread)

    @property
    def cursor(self) -> str:
        if not self._merge:
            raise InvalidRequest("the feed has not begun: await it, or use `async with`")
        fetched = self._fetched  # First, since a fetch that was interrupted may still be running.
        return self.cursors.encode(self._taken if self.unread else fetched)

    def take(self) -> Merged:
        self._taken = (change := self.unread.popleft()).place
        return change

    @property
    def needs_room(self) -> bool:
        """The next changes are too large for a buffer that was given: fetch them `with_room`."""
        return bool(self._merge and self._merge.has_refused and not self.unread)

    @contextmanager
    def with_room(self) -> Iterator[None]:
        """What has not been taken by its end is freed, and is fetched again later."""
        merge = self._merge
        assert merge
        merge.refuses_large = merge.has_refused = False
        try:
            yield
        finally:
            self._fetched = self._taken if self.unread else self._fetched
            self.unread.clear()
            merge.rewind(self._fetched)
            merge.refuses_large, self._has_read_all = True, merge.has_ended

    def note_call(self, network: Network) -> None:
        self._made = network.loop.time(), network.calls.seen

    def note_delay(self) -> None:
        """An asyncio caller has made the feed, and gone on to other work without opening it."""
        self._is_delayed |= not self._is_opening

    async def open(self, connection: Connection) -> None:
        if self._merge or self.is_closed:
            return
        self._is_opening = True
        network = connection.dispatcher.network
        tables, now = await named_tables(connection, self._wanted)
        for table in tables:
            if table.counters:
                raise InvalidRequest(
                    f"table {table.name!r} holds counters, which have no change feed"
                )
        assert network.feed.map.cluster
        self.cursors = Cursors(network.feed.map.cluster.id, (table.id for table in tables))
        start = self._start(network, tables, now)
        if start != Place(now):
            await primaries.close_through(network, tables, start.version)
        if not self._merge:
            self._taken = self._fetched = start
            until = 0 if self._follow else max(now, start.version)
            self._merge = Merge(tables, start, until, self._buffer_bytes)
            self._merge.refuses_large = bool(self._buffer_bytes)
            self._has_read_all = self._merge.has_ended

    async def fetch(self, connection: Connection, wait: float | None = None) -> None:
        loop = connection.dispatcher.network.loop
        if self._made and loop.time() - self._made[0] > _WRITE_SECONDS_MIN:
            self.note_delay()  # The other work may have been a blocking call.
        await self.open(connection)
        if self.unread or self.is_closed or not self._merge:
            return
        changes = await self._merge.next(connection.dispatcher.network, wait)
        if not self.unread:
            self._taken = self._fetched
        self.unread += changes
        self._fetched, self._has_read_all = self._merge.place, self._merge.has_ended
        if changes:
            connection.dispatcher.network.calls.see(changes[-1].place.version)

    async def stop_waiting(self, connection: Connection) -> None:
        if self._merge:
            self._merge.close(connection.dispatcher.network)

    def _start(self, network: Network, tables: list[Table], now: int) -> Place:
        since, feed = self._since, network.feed
        if isinstance(since, str):
            return self.cursors.decode(since)
        for table in tables:
            if isinstance(since, Instant) and since._covering(feed, table).id != table.id:
                raise InvalidRequest(f"the snapshot is of an earlier table named {table.name!r}")
        if since is not None:
            return Place(version_of(feed, since, now))
        if not (self._made and self._is_delayed):
            return Place(now)
        # The caller's "now" was when it made the feed. Too early is better than a gap.
        made_at, seen = self._made
        ago = network.loop.time() - made_at + _CLOCK_ERROR_SECONDS
        then = clock_version(feed) - round(1e6 * ago)
        return Place(min(now, max(then, seen, *(table.created for table in tables))))


def check_wait(wait: object) -> None:
    is_number = isinstance(wait, int | float) and not isinstance(wait, bool)
    if not (is_number and 0 <= wait < math.inf):  # type: ignore[operator]
        raise InvalidRequest(f"the wait must be a number of seconds, 0 or more, not {wait!r}")
