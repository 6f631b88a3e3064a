"""`hot`: where the traffic is uneven, and what to do about it."""

import click
import msgspec

from shardkv_cli.completion import table_names
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import Number, note, print_table, printable, styled
from shardkv_proto.admin import GetHeat
from shardkv_proto.reports.heat import HotSpot


@click.command()
@click.argument("name", metavar="[TABLE]", required=False, shell_complete=table_names)
@with_session
def hot(session: Session, name: str | None) -> None:
    """Show hot spots, each with the command that helps.

    It tells apart a rising key, a hash key with too much traffic or data, a row that is read or
    written too often, and an overloaded node. It goes by the last few seconds.

    \b
    Example:
      shardkv hot flights
    """
    heat = session.db.admin(GetHeat(name))
    if heat.silent:
        note(f"warning: no answer from {', '.join(heat.silent)}, so some traffic may be missing")
    if session.json:
        print_json(msgspec.to_builtins(heat.spots))
        return
    for spot in heat.spots:
        _print(spot)
    if not heat.spots:
        print("No hot spots.\n")
    rows = [
        [node.name, Number(f"{node.reads_per_s:,.0f}"), Number(f"{node.writes_per_s:,.0f}")]
        for node in heat.nodes
    ]
    print_table(["node", "reads/s", "writes/s"], rows)


def _print(spot: HotSpot) -> None:
    subject = f"{spot.table} ({spot.key_text})" if spot.key else spot.node
    rate = f", {spot.per_s:,.0f} a second" if spot.per_s else ""
    parts = ", ".join(f"{node} {part:.0%}" for node, part in spot.nodes.items())
    place = f", on {parts if len(spot.nodes) > 1 else spot.node}" if spot.key else ""
    print(styled(f"{subject}: {spot.share:.0%} of {spot.of}{rate}{place}", bold=True))
    print(f"  {printable(spot.advice.removesuffix(spot.command).strip())}")
    print(f"    {spot.command}\n" if spot.command else "")
