"""Making a plan, running it, and holding it to its rate and its forecast."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.growth.findings import Finding
from shardkv import aio
from shardkv_proto.admin import GetPlan, MakePlan, SteerPlan
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.errors import Error

RATE_SHARE = 0.9, 1.05
FORECAST_SHARE = 0.75, 1.25
UNTHROTTLED = 10**12
_WITHIN_S = 900
_LOOK_EVERY_S = 0.05


class Run(NamedTuple):
    plan: PlanInfo  # As it was proposed.
    seconds: float  # From its approval to its end.
    moving_s: float  # To the end of its last move. A drain then waits to hear from the node.
    halfway: tuple[float, float]  # The time that was said to be left, and that was.

    @property
    def mb(self) -> float:
        return self.plan.forecast.moved_bytes / 1e6


async def propose(db: aio.Database, *drain: str) -> PlanInfo:
    plan = await db.admin(MakePlan(secrets.token_hex(8), "the benchmark", drain))
    if not plan.moves:
        raise Error("the plan moves nothing, so there is nothing to measure")
    return plan


async def drain_leader(db: aio.Database) -> PlanInfo:
    return await propose(db, max((await db.status()).nodes, key=lambda n: n.primaries).name)


async def carry_out(db: aio.Database, proposed: PlanInfo, rate: int | None = None) -> Run:
    began, moved_at, halfway = time.monotonic(), 0.0, (0.0, 0.0)
    plan = await db.admin(SteerPlan(proposed.id, "approve", "the benchmark", rate))
    while plan.state == "running" and time.monotonic() < began + _WITHIN_S:
        await asyncio.sleep(_LOOK_EVERY_S)
        plan = await db.admin(GetPlan(plan.id))
        if not moved_at and plan.progress.moves_done == len(plan.moves):
            moved_at = time.monotonic()
        if not halfway[1] and 2 * plan.progress.copied_bytes >= plan.forecast.moved_bytes:
            halfway = plan.progress.seconds_left or 0.0, time.monotonic()
    if plan.state != "done":
        raise Error(f"the plan is {plan.state}: {plan.outcome or plan.progress.blocked}")
    now = time.monotonic()
    return Run(proposed, now - began, moved_at - began, (halfway[0], now - halfway[1]))


def judge_rate(title: str, run: Run, moved_bytes: int) -> Finding:
    share, (least, most) = moved_bytes / run.seconds / run.plan.rate, RATE_SHARE
    return Finding(f"{title}: its rate, over that approved", share, "times", most, least)


def judge(title: str, run: Run) -> Iterator[Finding]:
    yield Finding(f"{title}: {run.mb:,.0f} MB at {run.plan.rate / 1e6:g} MB/s", run.seconds, "s")
    yield judge_rate(title, run, run.plan.forecast.moved_bytes)
    least, most = FORECAST_SHARE
    proposed = run.plan.progress.seconds_left or 0.0, run.seconds
    for when, (said_s, took_s) in ("beforehand", proposed), ("halfway", run.halfway):
        what = f"{title}: the forecast {when}, over the time taken"
        yield Finding(what, said_s / took_s, "times", most, least)
