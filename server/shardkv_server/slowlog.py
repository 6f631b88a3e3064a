"""What a node remembers of its costliest requests: see `shardkv_proto.reports.slow`.

Every request of a scan or a query counts, since only the sum of its pages shows what it cost.
Any other is just timed, and forgotten unless it was slow.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from operator import attrgetter
from random import getrandbits
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

from msgspec.msgpack import encode

from shardkv_net.link import Respond
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.ranges import Erased
from shardkv_proto.errors import UNDECODABLE
from shardkv_proto.operations import Kind, Status
from shardkv_proto.reports.slow import Run, Shape, Summary, Trace
from shardkv_proto.requests import (
    Changes,
    CheckIndex,
    Commits,
    Flush,
    Gets,
    Now,
    Query,
    Reply,
    Request,
    Scan,
    Writes,
)
from shardkv_proto.transactions import decode_commit

SLOW_S = 0.05
PERIOD_S, PERIODS = 600, 6
SUMMARIES_MAX = 200  # In a period.
RUNS_MAX = 16  # In a summary.

_SHAPES = {
    Gets: encode(Shape("get")),
    Writes: encode(Shape("write")),
    Commits: encode(Shape("commit")),
    Scan: encode(Shape("read")),
    Query: encode(Shape("read")),
    Changes: encode(Shape("feed")),
    Now: encode(Shape("snapshot")),
    Flush: encode(Shape("index wait")),
    CheckIndex: encode(Shape("verify")),
}

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_Period: TypeAlias = dict[tuple[str, int, bytes], Summary]


class SlowLog:
    def __init__(
        self,
        cluster_map: ClusterMap,
        serve: Callable[[Request, Respond], None],
        now_s: Callable[[], float] = time.time,
    ) -> None:
        self._map, self._serve, self._now_s = cluster_map, serve, now_s
        self._periods: deque[tuple[int, _Period]] = deque(maxlen=PERIODS)
        self._runs = count(getrandbits(62))  # For requests that have no trace.

    def serve(self, request: Request, respond: Respond) -> None:
        if request.trace and type(request.body) is Gets and not request.body.positions:
            self.add(request, Reply(), 0.0)  # It only brings its trace.
            respond(Reply())
        else:
            self._serve(request, partial(self._answered, request, perf_counter(), respond))

    def _answered(self, request: Request, began: float, respond: Respond, reply: Reply) -> None:
        seconds = perf_counter() - began
        respond(reply)
        if request.trace or (seconds >= SLOW_S and request.caller):
            self.add(request, reply, seconds)

    def add(self, request: Request, reply: Reply, seconds: float) -> None:
        body, now_s = request.body, self._now_s()
        if type(body) is Changes and not body.through:
            seconds -= body.wait_ms / 1000  # It asked to wait.
            if seconds < SLOW_S:
                return
        if (layout := self._map.layout(_layout_of(request))) is None:
            return
        trace = request.trace or Trace(next(self._runs), 0, _SHAPES[type(body)])
        table = layout.table.index_of or layout.table.id
        summary = self._summary((request.caller, table, trace.shape), now_s)
        if (run := summary.runs.get(trace.run)) is None:
            if len(summary.runs) >= RUNS_MAX:
                summary.runs = _leaders(summary.runs, 3, ("seconds", "examined", "ended_s"))
            run = summary.runs[trace.run] = Run(now_s - seconds, now_s - seconds)
        # A run's requests overlap, and the time that they share counts once.
        added_s = max(min(seconds, now_s - run.ended_s), seconds - run.seconds, 0.0)
        examined, returned = _rows(request, reply)
        run.ended_s = now_s
        run.seconds += added_s
        run.examined += examined
        run.returned += returned
        if trace.step > run.step:
            run.step, run.returned_max = trace.step, trace.returned_max
        summary.count += trace.step == 0
        summary.seconds += added_s
        summary.examined += examined

    def summaries(self, table: int | None) -> list[Summary]:
        oldest = self._now_s() // PERIOD_S - PERIODS + 1
        recent = (period for number, period in self._periods if number >= oldest)
        return [
            each for period in recent for each in period.values() if table in (None, each.table)
        ]

    def _summary(self, key: tuple[str, int, bytes], now_s: float) -> Summary:
        number = int(now_s // PERIOD_S)
        if not self._periods or self._periods[-1][0] != number:
            self._periods.append((number, {}))
        period = self._periods[-1][1]
        if key not in period:
            if len(period) >= SUMMARIES_MAX:
                period = _leaders(period, SUMMARIES_MAX * 2 // 5, ("seconds", "examined"))
                self._periods[-1] = number, period
            period[key] = Summary(*key)
        return period[key]


def _leaders(items: Mapping[K, V], each: int, measures: Iterable[str]) -> dict[K, V]:
    """So many of the highest by each measure."""
    kept: dict[K, V] = {}
    for measure in measures:
        of: Callable[[Any], float] = attrgetter(measure)
        kept.update(sorted(items.items(), key=lambda item: of(item[1]))[-each:])
    return kept


def _layout_of(request: Request) -> int:
    """Transactions that travel together have their homes in one table."""
    if type(request.body) is Commits:
        with suppress(IndexError, *UNDECODABLE):
            commit = decode_commit(request.body.commits[0])
            return commit.home_layout or commit.reads[0].layout
    return request.layout


def _rows(request: Request, reply: Reply) -> tuple[int, int]:
    """Those examined, and those returned or written."""
    done = reply.statuses.count(Status.OK)
    match request.body:
        case Gets() if request.trace:  # The rows of index entries, which have been counted.
            return 0, 0
        case Gets():
            return done, sum(
                bool(v) for s, v in zip(reply.statuses, reply.values, strict=True) if not s
            )
        case Writes(writes=[write]) if write.kind == Kind.ERASE and done:
            with suppress(*UNDECODABLE):  # A reused request id has another write's outcome.
                erased = Erased.decode(reply.values[0])
                return erased.examined, erased.count
        case Writes() | Commits():
            return len(reply.statuses), done
        case Changes():
            return len(reply.changes), len(reply.changes)
        case CheckIndex():
            return reply.count, 0
    return reply.examined, reply.count
