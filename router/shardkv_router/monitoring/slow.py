"""Adds up what the nodes remember of their costliest requests, and finds what would serve each."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from operator import attrgetter
from typing import NamedTuple

from msgspec.msgpack import Decoder
from msgspec.structs import replace

from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv_proto.admin import GetSlow
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.errors import UNDECODABLE, Error, InvalidRequest
from shardkv_proto.expressions.conditions import encode_filter
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import encode_projection
from shardkv_proto.expressions.tree import Exists, Or
from shardkv_proto.limits import FILTER_CONDITIONS_MAX
from shardkv_proto.records import Table
from shardkv_proto.reports.queries import ListSlow
from shardkv_proto.reports.slow import SHOWN_MAX, Order, Run, Shape, SlowRequest, Summary
from shardkv_proto.requests import Scan
from shardkv_router.monitoring.slow_advice import Row, advise, is_wasteful
from shardkv_router.peers import Peers, for_all_nodes

SAMPLE_ROWS = 100
SAMPLE_PAGES_MAX = 8
SAMPLE_WITHIN_S = 1.0

_decode_shape = Decoder(Shape).decode
_COSTS: dict[Order, Callable[[SlowRequest], tuple[float, float]]] = {
    "time": attrgetter("seconds", "examined"),
    "rows": attrgetter("examined", "seconds"),
    "total": attrgetter("total_seconds", "total_examined"),
}


class Found(NamedTuple):
    request: SlowRequest
    table: Table
    shape: Shape


async def slow_requests(
    peers: Peers,
    cluster_map: ClusterMap,
    dispatcher: Dispatcher,
    command: GetSlow,
    only: Table | None,
) -> list[SlowRequest]:
    if not 1 <= command.limit <= SHOWN_MAX:
        raise InvalidRequest(f"the limit must be from 1 to {SHOWN_MAX:,}, not {command.limit}")
    questions = for_all_nodes(cluster_map, ListSlow(only.id if only else None))
    answers = await peers.query_each(questions, list[Summary])
    tables = {
        table.id: table
        for table in cluster_map.tables.values()
        if not table.index_of and (command.among is None or table.name in command.among)
    }
    summaries = (summary for answer in answers.values() for summary in answer)
    found = costliest(summaries, tables, command.by)[: command.limit]
    samples = await _samples(dispatcher, found)
    is_partial = len(answers) < len(questions)
    shown = []
    for request, table, shape in found:
        advice, line = advise(table, shape, request, samples[table.id])
        shown.append(replace(request, advice=advice, command=line, partial=is_partial))
    return shown


def costliest(summaries: Iterable[Summary], tables: Mapping[int, Table], by: Order) -> list[Found]:
    groups: dict[tuple[str, int, Shape], list[Summary]] = defaultdict(list)
    for each in summaries:
        with suppress(*UNDECODABLE):  # A client wrote the shape.
            if each.table in tables:
                groups[each.caller, each.table, _decode_shape(each.shape)].append(each)
    found = []
    for (caller, table, shape), group in groups.items():
        runs = _whole_runs(group)
        worst = max(runs, key=attrgetter("examined" if by == "rows" else "seconds"))
        request = SlowRequest(
            time=datetime.fromtimestamp(worst.began_s, UTC),
            who=caller,
            table=tables[table].name,
            kind=shape.kind,
            seconds=round(worst.seconds, 6),
            examined=worst.examined,
            returned=min(worst.returned, worst.returned_max),
            index=shape.index,
            filter=shape.filter,
            runs=max(sum(each.count for each in group), 1),
            total_seconds=round(sum(each.seconds for each in group), 6),
            total_examined=sum(each.examined for each in group),
            last=datetime.fromtimestamp(max(run.ended_s for run in runs), UTC),
        )
        found.append(Found(request, tables[table], shape))
    return sorted(found, key=lambda each: _COSTS[by](each.request), reverse=True)


def _whole_runs(summaries: Iterable[Summary]) -> list[Run]:
    shares: dict[int, list[Run]] = defaultdict(list)
    for summary in summaries:
        for id, run in summary.runs.items():
            shares[id].append(run)
    return [
        replace(
            max(runs, key=attrgetter("step")),
            began_s=min(run.began_s for run in runs),
            ended_s=max(run.ended_s for run in runs),
            seconds=sum(run.seconds for run in runs),
            examined=sum(run.examined for run in runs),
            returned=sum(run.returned for run in runs),
        )
        for runs in shares.values()
    ]


async def _samples(dispatcher: Dispatcher, found: list[Found]) -> dict[int, list[Row]]:
    """Some rows of each table, for the fields' types: `price > 10` may be of ints or floats."""
    fields: dict[int, Counter[str]] = defaultdict(Counter)
    for request, table, shape in found:
        if is_wasteful(request):
            fields[table.id].update(
                t.field for t in shape.terms if t.field not in table.schema.names
            )
    tables, samples = (
        {each.table.id: each.table for each in found},
        defaultdict[int, list[Row]](list),
    )

    async def sample(table: Table) -> None:
        with suppress(Error, TimeoutError):
            paths = [
                Path.parse(name)
                for name, _ in fields[table.id].most_common(FILTER_CONDITIONS_MAX - 1)
            ]
            where, wanted = encode_filter(Or(tuple(map(Exists, paths)))), encode_projection(paths)
            scan = Scan(b"", END, limit=SAMPLE_ROWS, where=where, fields=wanted, stale=True)
            async with asyncio.timeout(SAMPLE_WITHIN_S):
                for _ in range(SAMPLE_PAGES_MAX):
                    reply = unwrap(await dispatcher.read_page(table, scan))
                    samples[table.id] += map(fields_of, reply.values)
                    scan = replace(scan, start=reply.resume)
                    if len(samples[table.id]) >= SAMPLE_ROWS or scan.start >= END:
                        break

    await asyncio.gather(*(sample(tables[id]) for id, names in fields.items() if names))
    return samples
