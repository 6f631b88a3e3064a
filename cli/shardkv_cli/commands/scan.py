"""`scan`: many rows, in the table's order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from shardkv_cli.commands.rows import stale_option
from shardkv_cli.commands.rows import where_option as where_option
from shardkv_cli.completion import table_argument
from shardkv_cli.filters.parsing import parse_filter
from shardkv_cli.moments import Moment, at_option
from shardkv_cli.session import KeyCommand, Session, print_json, together, with_session
from shardkv_cli.terminal import counted, note
from shardkv_cli.values import field_value, parse_prefix
from shardkv_proto.encoding.indexes import IndexColumn
from shardkv_proto.encoding.schema import Column, Schema
from shardkv_proto.errors import InvalidRequest

if TYPE_CHECKING:
    from shardkv import Explanation, Scan

_BOUNDS = ("gt", "gte", "lt", "lte", "starts_with")
_NARROWING = ("where", "fields", "limit", "cursor")

fields_option = click.option("--fields", metavar="a,b", help="Only these fields or paths.")
range_options = together(
    click.option("--gt", metavar="V", help="The column after PREFIX is above V."),
    click.option("--gte", metavar="V", help="... is V or above."),
    click.option("--lt", metavar="V", help="... is below V."),
    click.option("--lte", metavar="V", help="... is V or below."),
    click.option("--starts-with", metavar="S", help="... starts with S."),
    where_option,
)
scan_options = together(
    range_options,
    fields_option,
    click.option("--reverse", is_flag=True, help="Go in the opposite order."),
    click.option(
        "--limit",
        type=click.IntRange(0),
        metavar="N",
        help="Stop after N rows, and print a cursor on stderr.",
    ),
    click.option("--cursor", metavar="C", help="Go on from where --limit stopped."),
    click.option("--count", is_flag=True, help="Print only how many rows there are."),
    click.option("--explain", is_flag=True, help="Print only how many partitions it would read."),
    stale_option,
)


@click.command(cls=KeyCommand)
@table_argument
@click.argument("prefix", nargs=-1)
@scan_options
@at_option
@with_session
def scan(
    session: Session,
    name: str,
    prefix: list[str],
    count: bool,
    explain: bool,
    at: Moment | None,
    **options: Any,
) -> None:
    """Print the rows whose key starts with PREFIX.

    Bounds apply to the next key column by value, whichever way it is sorted.

    \b
    Examples:
      shardkv scan weather JFK --gte 2013-01-05 --lt 2013-01-06
      shardkv scan flights UA --where 'dep_delay>60' --fields dest,dep_delay
      shardkv scan planes --at 5m --count
      shardkv scan planes --where manufacturer=BOEING --count
      shardkv scan flights --where "dest in (SFO, LAX) and not carrier='UA'"
    """
    table = session.db.table(name)
    start = parse_prefix(table.schema, prefix)
    # A cursor has its own instant. Otherwise a snapshot keeps the history while the scan lasts.
    options["at"] = at if at is None or options["cursor"] else session.snapshot(name, at)
    request = parse_scan(table.schema.columns, start, options, None if explain else table.scan)
    if explain:
        print_reach(session, table.explain(**request))
    elif count:
        print(table.count(**request))
    else:
        print_scan(session, table.schema, table.scan(**request))


def print_reach(session: Session, reach: Explanation) -> None:
    if session.rows_as_json:
        print_json({"partitions": reach.partitions, "nodes": reach.nodes})
    else:
        print(f"reads {counted(reach.partitions, 'partition')} on {counted(reach.nodes, 'node')}")


def print_scan(session: Session, schema: Schema, rows: Scan) -> None:
    session.print_rows(schema, rows)
    if rows.cursor:
        sys.stdout.flush()
        note(f"more rows follow: --cursor {rows.cursor}")


def _probe(read: Callable[..., Scan], **options: Any) -> Scan:
    """A read that checks the filter is no query of the user's, so `shardkv slow` leaves it out."""
    from shardkv.internal.requests.tracing import Tracer

    return read(**options)._part_of(Tracer())


def parse_scan(
    columns: Sequence[Column | IndexColumn],
    prefix: tuple[Any, ...],
    options: Mapping[str, Any],
    read: Callable[..., Scan] | None = None,
    *,
    deletes: bool = False,
) -> dict[str, Any]:
    """The client's arguments for those of `scan_options` that were given.

    `read` is the call that they are for, such as `table.scan`. The filter is checked against the
    rows that it finds.
    """
    request = {name: value for name, value in options.items() if value is not None}
    request["prefix"] = prefix
    where = parse_filter(options["where"])
    request["where"] = where.conditions
    if "fields" in request:
        request["fields"] = [name.strip() for name in request["fields"].split(",")]
        if not all(request["fields"]):
            raise InvalidRequest("--fields takes names separated by commas, and one is empty")
    for bound in request.keys() & _BOUNDS:
        if len(prefix) == len(columns):
            raise InvalidRequest("the prefix is a whole key, which leaves no column to bound")
        request[bound] = field_value(columns[len(prefix)], request[bound])
    if read:
        whole_range = {name: value for name, value in request.items() if name not in _NARROWING}
        where.check(partial(_probe, read, **whole_range), deletes=deletes)
    return request
