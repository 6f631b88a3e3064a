"""Telling nodes which requests belong together, and whose they are, for `shardkv slow`."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from shardkv_proto.limits import INT_MAX
from shardkv_proto.reports.slow import Trace
from shardkv_proto.requests import Gets, Request

if TYPE_CHECKING:
    from shardkv.internal.requests.calls import Network

# In a server that makes calls for others: the one whose call this is. A client's is never believed.
CALLER = ContextVar("CALLER", default="")
SEVERAL_CALLERS = "(several)"

PAGED_RUNS_MAX = 256


class Tracer:
    """Marks the requests of one run. One with no shape marks none."""

    def __init__(self, run: int = 0, shape: bytes = b"") -> None:
        self.is_paged = False  # It has gone on in a second call.
        self._run, self._shape = run, shape
        self._steps = 0
        self._returned, self._returned_max = 0, INT_MAX
        self._latest: tuple[str, int, int] | None = None

    def mark(self, request: Request) -> None:
        if self._shape:
            request.trace = Trace(self._run, self._steps, self._shape, self._returned_max)
            self._steps += 1
            self._latest = request.node, request.layout, request.renamed

    def expect(self, limit: int | None) -> None:
        """The caller will get at most so many more rows."""
        self._returned_max = INT_MAX if limit is None else min(self._returned + limit, INT_MAX)

    def count(self, returned: int) -> None:
        self._returned += returned

    def report(self, network: "Network") -> None:
        """Tell a node how many rows the caller has got, where it cannot know. Nobody waits."""
        self.expect(0)
        if self._latest and self._latest[0] in network.feed.map.nodes and not network.calls.closed:
            node, layout, renamed = self._latest
            self.mark(request := Request(node, layout, Gets([]), 0, 0, renamed, CALLER.get()))
            network.sender_for(node).send(request, lambda reply: None)


class Tracers:
    """Those of one client. Its runs are numbered from a random start."""

    def __init__(self, first_run: int = 0) -> None:
        self._run = first_run
        self._paged: dict[Hashable, Tracer] = {}

    def begin(self, shape: bytes) -> Tracer:
        self._run += 1
        return Tracer(self._run, shape)

    def for_page(self, shape: bytes, query: Hashable, is_first: bool) -> Tracer:
        """A later page belongs to the caller's latest run of the very same query."""
        key = CALLER.get(), shape, query
        if (tracer := self._paged.pop(key, None)) and not is_first:
            tracer.is_paged = True
        else:
            tracer = self.begin(shape)
        self._paged[key] = tracer
        if len(self._paged) > PAGED_RUNS_MAX:
            del self._paged[next(iter(self._paged))]
        return tracer
