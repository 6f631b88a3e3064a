"""Plain counters for the request path. They take no lock, and are read only at a scrape."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter

from msgspec import Struct, field

from shardkv_net.link import Respond
from shardkv_proto.requests import Reply, Request

BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class Durations(Struct):
    # Up to each bound, and then past them all.
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    total_s: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds


class RequestMeter:
    """Counts requests by their kind. Each is a batch, and its status is that of its worst row."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, int]] = Counter()
        self.rows: Counter[str] = Counter()
        self.durations: defaultdict[str, Durations] = defaultdict(Durations)

    def watch(self, request: Request, respond: Respond) -> Respond:
        """What to respond with instead, for the request to be counted."""
        return partial(self._count, request.kind, perf_counter(), respond)

    def around(
        self, serve: Callable[[Request, Respond], None]
    ) -> Callable[[Request, Respond], None]:
        return lambda request, respond: serve(request, self.watch(request, respond))

    def _count(self, kind: str, began: float, respond: Respond, reply: Reply) -> None:
        self.durations[kind].add(perf_counter() - began)
        self.requests[kind, reply.status or max(reply.statuses, default=0)] += 1
        self.rows[kind] += len(reply.statuses) or len(reply.positions)
        respond(reply)
