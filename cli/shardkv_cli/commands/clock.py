"""`clock`: cluster time beside each member's clock, and stepping it to one of them."""

from datetime import UTC, datetime

import click
import msgspec

from shardkv.internal.commands import operator
from shardkv_cli.session import Session, print_json, with_session, yes_option
from shardkv_cli.terminal import confirm, note, print_table
from shardkv_proto.admin import ClockInfo, GetClock, SetClock
from shardkv_proto.cluster.clock import describe_skew
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import NotFound, Unavailable


@click.group()
def clock() -> None:
    """Show the cluster's time, or step it."""


@clock.command()
@with_session
def show(session: Session) -> None:
    """Compare cluster time with the clock of each node and router.

    Rows expire by cluster time, which no single machine's clock can move.

    \b
    Examples:
      shardkv clock show
    """
    _print(session, session.db.admin(GetClock()))


@clock.command("set")
@click.argument("member")
@yes_option
@with_session
def set_(session: Session, member: str, yes: bool) -> None:
    """Set cluster time from the clock of a node or a router.

    Name a router by its address. A step forward deletes, for good, every row that expires before
    the new time. A step back lengthens the lives of the rest. It shows the step, and asks first.

    \b
    Examples:
      shardkv clock set node1
    """
    clocks = {each.name: each for each in session.db.admin(GetClock()).members}
    if member not in clocks:
        raise NotFound(f"there is no node or router {member!r}{did_you_mean(member, clocks)}")
    wall_ms, skew_ms = clocks[member].wall_ms, clocks[member].skew_ms
    if wall_ms is None:
        raise Unavailable(f"{member} has not reported its clock")
    beside = "" if skew_ms is None else f", {describe_skew(skew_ms)} cluster time"
    note(f"the clock of {member} shows {_moment(wall_ms)}{beside}")
    if skew_ms is None or skew_ms > 0:
        note("every row that expires before then will be deleted for good")
    if not yes:
        confirm("step cluster time to it")
    _print(session, session.db.admin(SetClock(member, wall_ms, operator())))


def _print(session: Session, info: ClockInfo) -> None:
    if session.json:
        print_json(msgspec.to_builtins(info))
        return
    print(f"Cluster time is {_moment(info.time_ms)}\n")
    rows = [
        [m.name, m.role, m.host, _moment(m.wall_ms), _difference(m.skew_ms)] for m in info.members
    ]
    print_table(["member", "role", "host", "its clock", "difference"], rows)


def _moment(ms: int | None) -> str:
    return "not known" if ms is None else f"{datetime.fromtimestamp(ms / 1000, UTC):%F %T} UTC"


def _difference(ms: int | None) -> str:
    if ms is None:
        return ""
    return describe_skew(ms).removesuffix(" of") if abs(ms) >= 50 else "none"
