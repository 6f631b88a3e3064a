"""`rebalance`: making plans that move data, and steering any plan."""

import click
import msgspec

from shardkv_cli.plans.display import print_plans
from shardkv_cli.plans.following import brief_option, follow, report, show_plan, warn_of
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import note
from shardkv_cli.units import Rate, format_size
from shardkv_proto import admin
from shardkv_proto.cluster.plans import RATE_DEFAULT, Measure, Policy

plan_argument = click.argument("id", metavar="PLAN", type=click.IntRange(0, 1 << 62))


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
    show_plan(session, session.db.plan_rebalance(drain=drain, by=by), brief)


@rebalance.command()
@plan_argument
@brief_option
@with_session
def show(session: Session, id: int, brief: bool) -> None:
    """Show a plan, and how far it has got."""
    show_plan(session, session.db.plan(id), brief)


@rebalance.command("list")
@with_session
def list_(session: Session) -> None:
    """List the recent plans."""
    plans = session.db.plans()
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
    approved = session.db.approve_plan(id, rate=rate)
    warn_of(approved)
    if waits:
        follow(session, approved)
    else:
        report(session, approved)


@rebalance.command()
@plan_argument
@with_session
def wait(session: Session, id: int) -> None:
    """Follow a plan to its end. Exits with 0 only if it is done."""
    follow(session, session.db.plan(id))


@rebalance.command()
@plan_argument
@with_session
def pause(session: Session, id: int) -> None:
    """Hold a plan where it is."""
    report(session, session.db.pause_plan(id))


@rebalance.command()
@plan_argument
@with_session
def resume(session: Session, id: int) -> None:
    """Go on with a paused plan."""
    report(session, session.db.resume_plan(id))


@rebalance.command()
@plan_argument
@with_session
def cancel(session: Session, id: int) -> None:
    """End a plan. The moves that are done stay done."""
    report(session, session.db.cancel_plan(id))


@rebalance.command()
@plan_argument
@click.argument("rate", type=Rate())
@with_session
def throttle(session: Session, id: int, rate: int) -> None:
    """Change a plan's rate, as to 50MB/s."""
    report(session, session.db.throttle_plan(id, rate))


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
