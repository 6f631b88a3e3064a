"""`slow`: the costliest recent requests, and what would have served each."""

import click
import msgspec

from shardkv_cli.completion import table_names
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import counted, note, printable, styled
from shardkv_proto.reports.slow import SHOWN_DEFAULT, SHOWN_MAX, Order, SlowRequest

_UNITS = {"commit": "transaction", "feed": "change"}


@click.command()
@click.argument("name", metavar="[TABLE]", required=False, shell_complete=table_names)
@click.option(
    "--by",
    type=click.Choice(["time", "rows", "total"]),
    default="time",
    help="Order by one run's time (default), its rows examined, or the time of all runs.",
)
@click.option(
    "--limit",
    type=click.IntRange(1, SHOWN_MAX),
    default=SHOWN_DEFAULT,
    metavar="N",
    help=f"Show this many (default {SHOWN_DEFAULT}).",
)
@with_session
def slow(session: Session, name: str | None, by: Order, limit: int) -> None:
    """Show the last hour's costliest requests, with advice.

    A scan is one entry, however many pages and nodes it took. So are all the runs of one query by
    one caller. Filters are shown without their values.

    \b
    Examples:
      shardkv slow
      shardkv slow flights --by rows
    """
    requests = session.db.slow(name, by=by, limit=limit)
    if any(request.partial for request in requests):
        note("warning: a node did not answer, so some figures may be too low")
    if session.json:
        print_json(msgspec.to_builtins(requests))
    elif requests:
        print("\n\n".join(map(_describe, requests)))
    else:
        print("No scans, queries or slow requests in the last hour.")


def _describe(request: SlowRequest) -> str:
    source = f"{request.table}/{request.index}" if request.index else request.table
    where = f" where {request.filter}" if request.filter else ""
    examined = counted(request.examined, _UNITS.get(request.kind, "row"))
    lines = [
        f"{request.seconds:,.3f} s, {examined} examined, {request.returned:,} returned, "
        f"at {request.time:%H:%M:%S} UTC"
    ]
    if request.runs > 1:
        lines.append(
            f"{request.runs:,} runs: {request.total_seconds:,.3f} s and {request.total_examined:,} "
            f"examined in all, last at {request.last:%H:%M:%S} UTC"
        )
    lines += filter(None, [request.advice, request.command and f"  {request.command}"])
    heading = styled(f"{request.who}: {request.kind} {source}{where}", bold=True)
    return "\n  ".join([heading, *map(printable, lines)])
