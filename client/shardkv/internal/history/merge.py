"""Merging the changes that each primary reports into one order."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from shardkv.internal.history.cursors import Place
from shardkv.internal.history.primaries import Answer, Share, ShareCall, shares_of
from shardkv.internal.requests.calls import Network
from shardkv.internal.requests.runtime import Future
from shardkv_proto.encoding.keys import END
from shardkv_proto.errors import Error, NotFound, Unavailable
from shardkv_proto.operations import RowChanged
from shardkv_proto.records import Table
from shardkv_proto.requests import Changes, Reply

WAIT_SECONDS = 5.0  # At a node. So often, an idle feed's cursor moves on.
PACE_SECONDS = 0.005  # Between two requests of a kind to a node, so that busy tables fill pages.
BUFFER_BYTES = 3 << 20  # Shared out among the pages that are asked for at one time.
PAGE_BYTES_MIN = 16 << 10

_place_of = attrgetter("place")


class Merged(NamedTuple):
    place: Place  # The last change of a version has the place that ends it.
    share: Share
    record: RowChanged


def size_of(changes: Iterable[RowChanged]) -> int:
    return sum(len(change.old) + len(change.new) for change in changes)


class _Request:
    """One that is under way, or whose answer has not been looked at."""

    def __init__(self, merge: "Merge", after: Place, bytes_max: int) -> None:
        self.after = after
        self.is_answered = False
        self.answer: Answer | Error = None
        self.call: ShareCall | None = None
        self._merge, self._bytes_max = merge, bytes_max

    def done(self) -> bool:
        return self.is_answered

    def set_result(self, answer: Answer | Error, /) -> None:
        # A page ends with the change that fills it, which may be two whole rows.
        changes = answer.changes if isinstance(answer, Reply) else ()
        if self._merge.refuses_large and size_of(changes) > 2 * self._bytes_max:
            self._merge.has_refused, answer = True, None
        self.is_answered, self.answer = True, answer
        self._merge.wake()


class _Source:
    """One node's share of one table. Every change up to `place` has been received."""

    def __init__(self, share: Share, start: Place) -> None:
        self.share = share
        self.place = self._place(*start.within(share.table.id))
        self.unmerged: list[Merged] = []
        self.is_busy = False  # Its last answer had changes.
        self.requests: dict[bool, _Request] = {}  # By whether it waits for a change.
        self.due = {False: 0.0, True: 0.0}  # Likewise: when the next may be sent.
        retired = share.layout.table.retired
        self.last = retired.ceiling if retired else None

    @property
    def has_ended(self) -> bool:
        return self.last is not None and self.place >= Place(self.last)

    def take(self, reply: Reply) -> None:
        """Its two requests may overlap, but neither began after `place`."""
        share, table, known = self.share, self.share.table.id, self.place
        page = [Merged(Place(r.version, table, r.position), share, r) for r in reply.changes]
        self.unmerged += page[bisect_right(page, known, key=_place_of) :]
        self.place = max(known, self._place(reply.version, reply.resume))
        self.is_busy = bool(page)

    def _place(self, version: int, position: bytes) -> Place:
        return Place(version) if position == END else Place(version, self.share.table.id, position)


class Merge:
    """The changes to some tables after a place, through the version `until` or for ever.

    Only `next` sends anything, and a source that has changes left over is asked for no more. So
    a slow caller costs a few pages of memory, and one that has gone costs nothing for long.
    """

    def __init__(
        self, tables: Sequence[Table], after: Place, until: int = 0, buffer_bytes: int = 0
    ) -> None:
        self.place = after  # Every change up to here has been returned.
        # With the first, a page far past its size is dropped as it arrives, and `next` then
        # returns nothing until the second is cleared.
        self.refuses_large = self.has_refused = False
        self._tables = tables
        self._until = until
        self._buffer_bytes = buffer_bytes or BUFFER_BYTES
        self._is_closed = False
        self._attended = 0.0  # When a caller last looked at the answers.
        self._loop: object = None  # The one that the requests under way belong to.
        self._sources: list[_Source] = []
        self._sleepers: list[Future[None]] = []

    @property
    def has_ended(self) -> bool:
        return self._is_closed or bool(self._until and self.place >= Place(self._until))

    async def next(self, network: Network, wait: float | None = None) -> list[Merged]:
        """Some changes, or none at the end or after `wait` seconds.

        After an error or a cancellation, another call goes on from the same place.
        """
        loop = network.loop
        if self._loop is not loop:  # As in a forked child.
            self._loop, self._sources, self._sleepers = loop, [], []
        deadline = None if wait is None else loop.time() + wait
        if loop.time() - self._attended > network.timeout:
            self._forget_outages()
        while not self.has_ended:
            self._attended = loop.time()
            failure = self._collect()
            if changes := self._merge():
                return changes
            if failure:
                self._forget()
                raise failure
            if self.has_ended or self.has_refused:
                break
            due = self._ask(network)
            if deadline is not None and loop.time() >= deadline:
                return []
            await self._sleep(network, min((t for t in (due, deadline) if t), default=None))
        self._forget()
        return []

    def close(self, network: Network) -> None:
        self._is_closed = True
        if self._loop is network.loop:
            self._forget()
            self.wake()

    def rewind(self, place: Place) -> None:
        """Drop all that has been asked for, and go on after a change that was returned."""
        self._forget()
        self.place = place

    def wake(self) -> None:
        while self._sleepers:
            if not (sleeper := self._sleepers.pop()).done():
                sleeper.set_result(None)

    async def _sleep(self, network: Network, until: float | None) -> None:
        loop = network.loop
        if any(each.is_answered for s in self._sources for each in s.requests.values()):
            return
        self._sleepers.append(sleeper := loop.create_future())
        # A loop may round a shorter time down to none.
        timer = until and loop.call_later(max(until - loop.time(), 0.001), self.wake)
        try:
            await sleeper
        finally:
            if timer:
                timer.cancel()

    def _forget_outages(self) -> None:
        """A request that timed out while its caller was long away gets another chance."""
        for source in self._sources:
            for waits, request in list(source.requests.items()):
                if isinstance(request.answer, Unavailable):
                    del source.requests[waits]

    def _forget(self) -> None:
        sources, self._sources = self._sources, []
        for request in [each for source in sources for each in source.requests.values()]:
            if request.call and not request.is_answered:
                request.call.fail(Error("the request was withdrawn"))

    def _collect(self) -> Error | None:
        """Take in the answers that have come. Returns the first that is a failure."""
        failure = None
        for source in self._sources:
            for waits, request in list(source.requests.items()):
                if not request.is_answered:
                    continue
                del source.requests[waits]
                if request.answer is None:
                    self._forget()
                    return None
                if isinstance(request.answer, Reply):
                    source.take(request.answer)
                elif request.after == source.place:  # Otherwise the other has got past it.
                    failure = failure or request.answer
        return failure

    def _merge(self) -> list[Merged]:
        """Take out the changes that no source can still precede."""
        if not self._sources:
            return []
        frontier = min(source.place for source in self._sources)
        counts = [bisect_right(s.unmerged, frontier, key=_place_of) for s in self._sources]
        ready = [c for s, n in zip(self._sources, counts, strict=True) for c in s.unmerged[:n]]
        ready.sort(key=_place_of)
        reached = frontier if frontier.ends_version else Place(frontier.version - 1)
        # Until the version is complete, nobody knows whether its latest change ends it.
        undecided = ready.pop() if ready and ready[-1].place > reached else None
        if ready:
            reached = max(reached, ready[-1].place)
        for source in self._sources:
            del source.unmerged[: bisect_right(source.unmerged, reached, key=_place_of)]
        self.place = max(self.place, reached)
        for number, following in enumerate([*ready[1:], undecided][: len(ready)]):
            place, share, record = ready[number]
            if not following or following.place.version != place.version:
                ready[number] = Merged(Place(place.version), share, record)
        return ready

    def _ask(self, network: Network) -> float | None:
        """Send what is needed to get further. Returns when to send what is not due yet."""
        self._plan(network)
        sources, now = self._sources, network.loop.time()
        # Nothing can be returned until every source has closed through it.
        wanted = [source.unmerged[-1].place.version for source in sources if source.unmerged]
        wanted += [source.last for source in sources if source.last]
        through = self._until or max(wanted, default=0)
        later = []
        for source in sources:
            if len(source.unmerged) > 1 or source.has_ended:
                continue
            is_behind = source.place < Place(through)
            # A request that waits also keeps the node ready to close at once.
            may_wait = not self._until and not (is_behind and source.is_busy)
            for waits, is_needed in (False, is_behind), (True, may_wait):
                if is_needed and waits not in source.requests:
                    if now < source.due[waits]:
                        later.append(source.due[waits])
                    else:
                        self._send(network, source, 0 if waits else through)
        return min(later, default=None)

    def _plan(self, network: Network) -> None:
        map = network.feed.map
        for table in self._tables:
            named = map.tables.get(table.name)
            if not (named and named.id == table.id) and (renamed := map.table_with_id(table.id)):
                # Its reader would otherwise miss, unawares, all that is now written to that name.
                raise NotFound(
                    f"table {table.name!r} has been renamed to {renamed.name!r}; "
                    "open the feed under that name, with the same cursor"
                )
        if any(source.last and self.place >= Place(source.last) for source in self._sources):
            self._forget()
        if not self._sources:
            first = self.place.version + self.place.ends_version
            shares = [share for table in self._tables for share in shares_of(map, table, first)]
            self._sources = [_Source(share, self.place) for share in shares]

    def _send(self, network: Network, source: _Source, through: int) -> None:
        share, waits = source.share, not through
        after, after_position = source.place.within(share.table.id)
        body = Changes(
            share.intervals,
            after,
            after_position,
            through=through,
            until=self._until,
            wait_ms=int(1000 * WAIT_SECONDS) * waits,
            bytes_max=max(self._buffer_bytes // len(self._sources), PAGE_BYTES_MIN),
        )
        source.due[waits] = network.loop.time() + PACE_SECONDS
        patient = replace(network, timeout=network.timeout + WAIT_SECONDS * waits)
        request = source.requests[waits] = _Request(self, source.place, body.bytes_max)
        request.call = ShareCall(patient, share, body, request)
        request.call.start()
