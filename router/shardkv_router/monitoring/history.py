"""The last few minutes of the nodes' sampled traffic, and the heat maps that are drawn from it.

A hashed table's bands are equal slices of the hashes. Ordered keys have no such measure, so there
the bands follow the partitions and the keys that were seen: a rising key then crosses them in turn.
"""

import asyncio
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple, NoReturn

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import Table
from shardkv_proto.reports.heat import WRITES, Touch
from shardkv_proto.reports.keyspaces import HeatMap, Moment, edge_text
from shardkv_router.monitoring.heat import sample
from shardkv_router.peers import Peers

INTERVAL_S = 2.0
FRAMES_MAX = 150
BANDS = 32
TABLE_POINTS_MAX = 64
FRAME_POINTS_MAX = 1024  # Shared by the busy tables, though each keeps at least one.
_SPAN_MAX_S = 20.0  # Nodes remember no further back for certain.
_HASH_EDGES = [b"", *(bytes([first]) for first in range(256 // BANDS, 256, 256 // BANDS))]


class _Point(NamedTuple):
    position: bytes
    reads: float
    writes: float


class _Frame(NamedTuple):
    at: float
    span_s: float
    whole: bool
    points: dict[int, list[_Point]]  # By layout.
    tables: dict[int, int]  # The id of each of those layouts' table, which outlasts them.


class History:
    def __init__(self, cluster_map: ClusterMap) -> None:
        self._map = cluster_map
        self._frames: deque[_Frame] = deque(maxlen=FRAMES_MAX)

    async def record(self, peers: Peers) -> NoReturn:
        last = time.monotonic()
        while True:
            await asyncio.sleep(last + INTERVAL_S - time.monotonic())
            now = time.monotonic()
            span_s, last = min(now - last, _SPAN_MAX_S), now
            running = len(self._map.running_nodes())
            answers = await sample(peers, self._map, None, span_s)
            touches = (touch for own in answers.values() for touch in own)
            if answers:  # As when this router has no map yet, which is not to pass for idleness.
                self.add(now, span_s, touches, whole=len(answers) >= running)

    def add(self, at: float, span_s: float, touches: Iterable[Touch], *, whole: bool) -> None:
        rows: defaultdict[int, dict[bytes, list[float]]] = defaultdict(dict)
        tables = {}
        for touch in touches:
            if layout := self._map.layout(touch.layout):
                table = layout.table
                tables[touch.layout] = table.index_of if table.retired else table.id
                position = touch.position
                if table.schema.hashed:
                    position = _HASH_EDGES[bisect_right(_HASH_EDGES, position) - 1]
                counts = rows[touch.layout].setdefault(position, [0.0, 0.0])
                counts[touch.operation in WRITES] += touch.weight
        most = max(1, min(TABLE_POINTS_MAX, FRAME_POINTS_MAX // max(len(rows), 1)))
        points = {
            layout: _thinned([_Point(key, *counts) for key, counts in sorted(own.items())], most)
            for layout, own in rows.items()
        }
        self._frames.append(_Frame(at, span_s, whole, points, tables))

    def heat_map(self, table: Table, now: float) -> HeatMap:
        edges, moments = self._edges(table), []
        for frame in self._frames:
            reads, writes = [0.0] * len(edges), [0.0] * len(edges)
            for point in frame.points.get(table.layout, ()):
                band = bisect_right(edges, point.position) - 1
                reads[band] += point.reads / frame.span_s
                writes[band] += point.writes / frame.span_s
            earlier = [n for n, id in frame.tables.items() if id == table.id and n != table.layout]
            unplaced = sum(p.reads + p.writes for layout in earlier for p in frame.points[layout])
            moments.append(
                Moment(
                    age_s=round(now - frame.at, 2),
                    span_s=round(frame.span_s, 2),
                    reads=[round(rate, 1) for rate in reads],
                    writes=[round(rate, 1) for rate in writes],
                    whole=frame.whole,
                    unplaced=round(unplaced / frame.span_s, 1),
                )
            )
        starts = [edge_text(table.schema, edge) for edge in edges]
        return HeatMap(table.name, bool(table.schema.hashed), starts, moments)

    def _edges(self, table: Table) -> list[bytes]:
        if table.schema.hashed:
            return _HASH_EDGES
        seen = {p.position for frame in self._frames for p in frame.points.get(table.layout, ())}
        starts = [partition.start for partition in self._map.partitions_of(table)]
        return sorted({*_spaced(starts, BANDS // 2), *_spaced(sorted(seen), BANDS)})


def _spaced(positions: Sequence[bytes], most: int) -> Sequence[bytes]:
    return positions[:: ceil(len(positions) / most) or 1]


def _thinned(points: list[_Point], most: int) -> list[_Point]:
    """Runs of neighbours become one point, at the busiest of them."""
    step = ceil(len(points) / most)
    runs = (points[first : first + step] for first in range(0, len(points), step))
    return [
        _Point(
            max(run, key=lambda point: point.reads + point.writes).position,
            sum(point.reads for point in run),
            sum(point.writes for point in run),
        )
        for run in runs
    ]
