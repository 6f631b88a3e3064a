"""`rebalance`, `partition split|merge` and `table alter`: whatever changes where rows lie."""

import getpass
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from shardkv_cli.commands.rows import table_and_key
from shardkv_cli.completion import table_argument
from shardkv_cli.plans import has_work, print_plan, print_plans, progress_line
from shardkv_cli.session import KeyCommand, Session, print_json, with_session
from shardkv_cli.terminal import note, printable
from shardkv_cli.units import Size, format_size
from shardkv_cli.values import parse_prefix
from shardkv_proto import admin
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, Unavailable
from shardkv_proto.limits import REPLICAS_MAX
from shardkv_proto.plans import NEXT_STATES, RATE_DEFAULT, Measure, PlanInfo, Policy

_POLL_SECONDS = 0.2
_MOVES_A_POLL_SECOND = 2_000  # A large plan is asked after less often.
_LINE_EVERY_SECONDS = 5.0


class Rate(Size):
    name = "rate"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return super().convert(value.lower().removesuffix("/s"), param, ctx)


plan_argument = click.argument("id", metavar="PLAN", type=click.IntRange(0, 1 << 62))
brief_option = click.option("--brief", is_flag=True, help="Sum up the moves, not list them.")
approve_option = click.option(
    "--approve", "approves", is_flag=True, help="Also run the plan, and follow it to its end."
)


@click.group()
def rebalance() -> None:
    """Plan, approve and steer moves of data between nodes.

    No data moves until a plan is approved. The cluster then runs exactly that plan.

    \b
    Examples:
      shardkv rebalance plan
      shardkv rebalance approve 1 --rate 50MB/s --wait
    """


@rebalance.command()
@click.option(
    "--drain", multiple=True, metavar="NODE", help="Empty a node, and remove it for good."
)
@click.option(
    "--by",
    type=click.Choice(["size", "load"]),
    default="size",
    show_default=True,
    help="What to even out.",
)
@brief_option
@with_session
def plan(session: Session, drain: tuple[str, ...], by: Measure, brief: bool) -> None:
    """Make a plan that evens out the nodes, and show it."""
    show_plan(session, session.db.admin(admin.MakePlan(new_token(), operator(), drain, by)), brief)


@rebalance.command()
@plan_argument
@brief_option
@with_session
def show(session: Session, id: int, brief: bool) -> None:
    """Show a plan, and how far it has got."""
    show_plan(session, session.db.admin(admin.GetPlan(id)), brief)


@rebalance.command("list")
@with_session
def list_(session: Session) -> None:
    """List the recent plans."""
    plans = session.db.admin(admin.ListPlans())
    if session.json:
        print_json(msgspec.to_builtins(plans))
    elif plans:
        print_plans(plans)
    else:
        note("there are no plans; make one with `shardkv rebalance plan`")


@rebalance.command()
@plan_argument
@click.option(
    "--rate", type=Rate(), help=f"For the whole plan.  [default: {format_size(RATE_DEFAULT)}/s]"
)
@click.option("--wait", "waits", is_flag=True, help="Follow it to its end. Ctrl-C only detaches.")
@with_session
def approve(session: Session, id: int, rate: int | None, waits: bool) -> None:
    """Run a plan, unless the cluster has changed since it was made."""
    approved = session.db.admin(admin.SteerPlan(id, "approve", operator(), rate))
    if waits:
        _wait(session, approved)
    else:
        _report(session, approved)


@rebalance.command()
@plan_argument
@with_session
def wait(session: Session, id: int) -> None:
    """Follow a plan to its end. Exits with 0 only if it is done."""
    _wait(session, session.db.admin(admin.GetPlan(id)))


def _add_steering(action: Any, help: str) -> None:
    @rebalance.command(action, help=help)
    @plan_argument
    @with_session
    def steer(session: Session, id: int) -> None:
        _report(session, session.db.admin(admin.SteerPlan(id, action, operator())))


_add_steering("pause", "Hold a plan where it is.")
_add_steering("resume", "Go on with a paused plan.")
_add_steering("cancel", "End a plan. The moves that are done stay done.")


@rebalance.command()
@plan_argument
@click.argument("rate", type=Rate())
@with_session
def throttle(session: Session, id: int, rate: int) -> None:
    """Change a plan's rate, as to 50MB/s."""
    _report(session, session.db.admin(admin.SteerPlan(id, "throttle", operator(), rate)))


@rebalance.command()
@click.argument(
    "wanted", metavar="[manual|auto]", type=click.Choice(["manual", "auto"]), required=False
)
@with_session
def policy(session: Session, wanted: Policy | None) -> None:
    """Show or set whether the controller approves its own proposals."""
    answer = session.db.admin(admin.SetPolicy(wanted))
    if session.json:
        print_json(msgspec.to_builtins(answer))
    else:
        print(answer.policy)


@click.command()
@table_argument
@click.option(
    "--replicas",
    type=click.IntRange(1, REPLICAS_MAX),
    metavar="N",
    required=True,
    help="Copies of each row.",
)
@brief_option
@with_session
def alter(session: Session, name: str, replicas: int, brief: bool) -> None:
    """Make a plan that changes a table's number of copies."""
    show_plan(
        session, session.db.admin(admin.AlterTable(name, replicas, new_token(), operator())), brief
    )
    if replicas < 3:
        note("warning: with fewer than three copies, a table cannot take writes through a failure")


@click.group()
def partition() -> None:
    """Split and merge the partitions of a dynamic table by hand."""


@partition.command(cls=KeyCommand)
@table_and_key
@with_session
def split(session: Session, name: str, key: list[str]) -> None:
    """Begin a new partition at a key, or at its leading values.

    It copies no data, and is never merged away by itself.

    \b
    Example:
      shardkv partition split weather JFK 2013-01-15
    """
    schema = session.db.table(name).schema
    if len(key) < max(len(schema.hashed), 1):
        raise InvalidRequest(
            f"give a value for {', '.join(map(str, schema.hashed or schema.ordered[:1]))}"
        )
    done = session.db.admin(admin.SplitPartition(name, schema.prefix(parse_prefix(schema, key))))
    _reshaped(session, done, "partitions {} and {} meet there")


@partition.command()
@table_argument
@click.argument("id", metavar="PARTITION_ID", type=click.IntRange(0, 1 << 62))
@with_session
def merge(session: Session, name: str, id: int) -> None:
    """Merge a partition with the next one.

    If they lie on different nodes, it makes a plan to approve, and exits with 4.
    """
    done = session.db.admin(admin.MergePartition(name, id, new_token(), operator()))
    _reshaped(session, done, "they are now partition {}")


def _reshaped(session: Session, done: admin.Reshaped, message: str) -> None:
    if session.json:
        print_json({"partitions": done.partitions})
    else:
        note(message.format(*done.partitions))


def show_plan(session: Session, plan: PlanInfo, brief: bool) -> None:
    if session.json:
        print_json(msgspec.to_builtins(plan))
        return
    print_plan(plan, every_move=not brief)
    if plan.state == "proposed" and has_work(plan):
        print(f"\nNothing moves until you run: shardkv rebalance approve {plan.id}")


def offer_plan(session: Session, plan: PlanInfo, brief: bool, approves: bool) -> None:
    if not approves:
        show_plan(session, plan, brief)
        return
    note(f"plan {plan.id}: {plan.reason}")
    _wait(session, session.db.admin(admin.SteerPlan(plan.id, "approve", operator())))


def _report(session: Session, plan: PlanInfo) -> None:
    if session.json:
        print_json(msgspec.to_builtins(plan))
    else:
        limit = f" at up to {format_size(plan.rate)}/s" if plan.state == "running" else ""
        note(f"plan {plan.id} is {plan.state}{limit}: {progress_line(plan)}")


def _wait(session: Session, plan: PlanInfo) -> None:
    try:
        with _progress() as show:
            while NEXT_STATES[plan.state]:
                show(plan)
                time.sleep(_POLL_SECONDS + len(plan.moves) / _MOVES_A_POLL_SECOND)
                try:
                    plan = session.db.admin(admin.GetPlan(plan.id))
                except Unavailable as error:
                    note(f"still waiting: {error}")
    except KeyboardInterrupt:
        note(f"detached, and the plan goes on; follow it with `shardkv rebalance wait {plan.id}`")
        raise
    _report(session, plan)
    if plan.state != "done":
        kind = ConditionFailed if plan.state == "stale" else Error
        raise kind(f"plan {plan.id} is {plan.state}: {plan.outcome}")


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


def new_token() -> str:
    return secrets.token_hex(8)


def operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # As in a container that runs under a bare uid.
        user = str(os.getuid())
    return f"{user[:48]}@{socket.gethostname()[:64]}"
