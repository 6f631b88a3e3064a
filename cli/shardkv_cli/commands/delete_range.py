"""`delete-range`: the rows that a scan would print."""

import sys
from typing import Any

import click

from shardkv_cli.commands.scan import parse_scan, range_options
from shardkv_cli.completion import table_argument
from shardkv_cli.session import KeyCommand, Session, print_json, with_session
from shardkv_cli.terminal import confirm, counted, note
from shardkv_cli.values import parse_prefix


@click.command("delete-range", cls=KeyCommand)
@table_argument
@click.argument("prefix", nargs=-1)
@range_options
@click.option("--all", "everything", is_flag=True, help="Delete every row, and keep the table.")
@click.option("--yes", "-y", is_flag=True, help="Do not count or ask first.")
@with_session
def delete_range(
    session: Session, name: str, prefix: list[str], everything: bool, yes: bool, **options: Any
) -> None:
    """Delete the rows that the same `scan` would print.

    It shows their number and asks first. It is not atomic, and is safe to run again.

    \b
    Examples:
      shardkv delete-range weather JFK --lt 2013-02-01
      shardkv delete-range flights --where carrier=OO --yes
      shardkv delete-range scratch --all
    """
    from shardkv.internal.scans.deletion import plan_erasure

    table = session.db.table(name)
    start = parse_prefix(table.schema, prefix)
    request = parse_scan(table.schema.columns, start, options, table.scan, deletes=True)
    plan_erasure(table.record, request, everything)  # type: ignore[arg-type]  # Refuse, then ask.
    deleted = 0
    if yes or _is_confirmed(name, table.count(**request)):
        try:
            deleted = table.delete_range(everything=everything, **request)
        except KeyboardInterrupt:
            note("note: some rows may have been deleted; run it again for the rest")
            raise
    if session.json:
        print_json({"deleted": deleted})
    else:
        note(f"deleted {counted(deleted, 'row')} from {name}")


def _is_confirmed(name: str, count: int) -> bool:
    if count or not sys.stdin.isatty():  # A script needs --yes even on a day with no rows.
        confirm(f"delete {counted(count, 'row')} from table {name!r}")
    return count > 0
