"""Offering a plan, and following it to its end."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
import msgspec

from shardkv_cli.plans.display import print_plan, progress_line
from shardkv_cli.session import Session, print_json
from shardkv_cli.terminal import note, printable
from shardkv_cli.units import format_size
from shardkv_proto.cluster.plans import NEXT_STATES, PlanInfo
from shardkv_proto.errors import Unavailable

_LINE_EVERY_SECONDS = 5.0

brief_option = click.option("--brief", is_flag=True, help="Sum up the moves, not list them.")
approve_option = click.option(
    "--approve", "approves", is_flag=True, help="Also run the plan, and follow it to its end."
)


def show_plan(session: Session, plan: PlanInfo, brief: bool) -> None:
    if session.json:
        print_json(msgspec.to_builtins(plan))
    else:
        print_plan(plan, every_move=not brief)
        if plan.state == "proposed" and plan.work:
            print(f"\nNothing moves until you run: shardkv rebalance approve {plan.id}", flush=True)
    warn_of(plan)


def warn_of(plan: PlanInfo) -> None:
    for warning in plan.warnings:
        note(f"warning: {warning}")


def offer_plan(session: Session, plan: PlanInfo, brief: bool, approves: bool) -> None:
    if not approves:
        show_plan(session, plan, brief)
        return
    note(f"plan {plan.id}: {plan.reason}")
    warn_of(plan)
    follow(session, session.db.approve_plan(plan.id))


def report(session: Session, plan: PlanInfo) -> None:
    if session.json:
        print_json(msgspec.to_builtins(plan))
    else:
        limit = f" at up to {format_size(plan.rate)}/s" if plan.state == "running" else ""
        note(f"plan {plan.id} is {plan.state}{limit}: {progress_line(plan)}")


def follow(session: Session, plan: PlanInfo) -> None:
    try:
        with _progress() as show:

            def see(now: PlanInfo) -> None:
                nonlocal plan
                plan = now
                if NEXT_STATES[now.state]:
                    show(now)

            while True:
                try:
                    session.db.wait_for_plan(plan.id, progress=see)
                    break
                except Unavailable as error:
                    note(f"still waiting: {error}")
    except KeyboardInterrupt:
        note(
            "stopped watching, but the plan goes on; follow it with "
            f"`shardkv rebalance wait {plan.id}`"
        )
        raise
    finally:
        if not NEXT_STATES[plan.state]:
            report(session, plan)


@contextmanager
def _progress() -> Iterator[Callable[[PlanInfo], None]]:
    """A bar on a terminal. Elsewhere a line now and then, and whenever the plan is held up."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
            task = bars.add_task("")
            yield lambda plan: bars.update(
                task,
                total=plan.forecast.moved_bytes or 1,
                completed=plan.progress.copied_bytes,
                description=printable(_hold_up(plan) + progress_line(plan)),
            )
        return
    last = ("", time.monotonic())

    def show(plan: PlanInfo) -> None:
        nonlocal last
        if _hold_up(plan) != last[0] or time.monotonic() > last[1] + _LINE_EVERY_SECONDS:
            last = _hold_up(plan), time.monotonic()
            note(_hold_up(plan) + progress_line(plan))

    yield show


def _hold_up(plan: PlanInfo) -> str:
    if plan.state != "running":
        return "paused: " if plan.state == "paused" else "not approved yet: "
    return f"blocked ({'; '.join(plan.progress.blocked)}): " if plan.progress.blocked else ""
