"""What a router tells Prometheus: its own work, and the cluster as `shardkv status` shows it."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from shardkv_gateway.dynamodb.port.child import Counts
from shardkv_gateway.dynamodb.port.supervisor import DynamoDbPort
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.metrics import (
    counter,
    gauge,
    gauges,
    histograms,
    member_metrics,
    request_metrics,
)
from shardkv_net.feed import MapFeed
from shardkv_proto.admin import ClusterStatus, GetOutlook, GetPlan, NodeStatus, Outlook
from shardkv_proto.cluster.plans import PlanBrief, PlanInfo
from shardkv_proto.encoding.indexes import IndexInfo, IndexState
from shardkv_proto.errors import Error
from shardkv_router.admin import CONFIRM_WITHIN_S, Admin


async def measure(
    feed: MapFeed, admin: Admin, relays: RequestMeter, dynamodb: DynamoDbPort | None
) -> list[Metric]:
    status = await admin.status()
    families = [*member_metrics(feed), *request_metrics(relays, "relayed_", "relayed")]
    families += _cluster(status)
    if dynamodb:
        families += _dynamodb(await dynamodb.counts(), dynamodb.restarts)
    if any(router.controller for router in status.routers):
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(CONFIRM_WITHIN_S):
                outlook = await admin.submit(GetOutlook(), None)
            assert isinstance(outlook, Outlook)
            families += _outlook(outlook)
    for brief in status.plans:
        if brief.state != "proposed":
            with suppress(Error):  # The controller has just gone, which the next scrape shows.
                plan = await admin.submit(GetPlan(brief.id), None)
                assert isinstance(plan, PlanInfo)
                families += _progress(plan)
    return families


def _cluster(status: ClusterStatus) -> Iterator[Metric]:
    affected: Counter[bool] = Counter()
    for problem in status.problems:
        affected[problem.unavailable] += len(problem.partitions)
    controlled = any(router.controller for router in status.routers)
    yield gauge("healthy", "1 if `shardkv status` says Healthy.", status.healthy)
    yield gauge("controller_in_touch", "1 if a controller answers this router.", controlled)
    yield gauge("tables", "Tables, not counting global indexes.", status.tables)
    yield gauge("partitions", "Partitions of tables and global indexes.", status.partitions)
    yield gauge("partitions_unavailable", "Partitions that are not serving.", affected[True])
    yield gauge("partitions_short_of_copies", "Serving, with too few copies.", affected[False])
    yield _by_state("nodes", status.nodes, ("up", "stopping", "faulty", "down"))
    slow = sum(node.slow and node.state == "up" for node in status.nodes)
    yield gauge("nodes_slow", "Nodes that are up, but too slow for writes to wait for.", slow)
    low = sum(node.low_disk for node in status.nodes)
    yield gauge(
        "nodes_low_disk", "Nodes that are low on disk, and are deleting history early.", low
    )
    yield _by_state("plans", status.plans, ("proposed", "running", "paused"))
    yield _by_state("indexes", status.indexes, get_args(IndexState))
    lag_s = max((index.lag_s or 0 for index in status.indexes), default=0)
    pending = sum(index.pending or 0 for index in status.indexes)
    yield gauge("index_lag_seconds", "How far the slowest global index is behind.", lag_s)
    yield gauge("index_pending_updates", "Updates that global indexes have yet to apply.", pending)


def _dynamodb(counts: Counts, restarts: int) -> Iterator[Metric]:
    calls = CounterMetricFamily(
        "shardkv_dynamodb_calls",
        "Calls of the DynamoDB API, as ok or by the type of their error.",
        labels=["operation", "outcome"],
    )
    for operation, outcomes in counts.calls.items():
        for outcome, count in outcomes.items():
            calls.add_metric([operation, outcome], count)
    yield calls
    yield histograms("dynamodb_call", "From a call to its answer.", "operation", counts.durations)
    yield gauge("dynamodb_connections", "Open at the DynamoDB port.", counts.connections)
    yield counter("dynamodb_restarts", "Times that the port's process has ended.", restarts)


def _outlook(outlook: Outlook) -> Iterator[Metric]:
    skew_s, crowded = outlook.clock_skew_ms / 1000, outlook.crowded_partitions
    yield gauge("clock_skew_seconds", "How far the worst clock is from cluster time.", skew_s)
    yield gauge("partitions_crowded", "Partitions whose copies could be spread out.", crowded)


def _by_state(
    name: str, things: Sequence[NodeStatus | PlanBrief | IndexInfo], states: Sequence[str]
) -> Metric:
    counts: Counter[str] = Counter(thing.state for thing in things)
    return gauges(name, f"The {name} in each state.", "state", {s: counts[s] for s in states})


def _progress(plan: PlanInfo) -> Iterator[Metric]:
    progress = plan.progress
    yield gauge("plan_moves", "Moves in the plan under way.", len(plan.moves))
    yield gauge("plan_moves_done", "Moves that the plan has finished.", progress.moves_done)
    yield gauge("plan_bytes", "Bytes that the plan copies in all.", plan.forecast.moved_bytes)
    yield gauge(
        "plan_copied_bytes", "Bytes that the plan has copied so far.", progress.copied_bytes
    )
    yield gauge("plan_blocked", "1 while a move cannot go on.", bool(progress.blocked))
