"""`audit`: who changed what, and when."""

import click

from shardkv_cli.completion import table_names
from shardkv_cli.moments import Moment, parse_moment
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import note, print_table
from shardkv_proto.cluster.audit import AuditEntry, Details
from shardkv_proto.encoding.versions import describe_version, version_at


@click.command()
@click.argument("name", metavar="[TABLE]", required=False, shell_complete=table_names)
@click.option(
    "--since",
    metavar="TIME",
    callback=lambda ctx, param, text: None if text is None else parse_moment(text),
    help="From then on: ISO 8601 (UTC unless it says), or 7d for seven days ago.",
)
@click.option("--who", metavar="NAME", help="Only what this token or address did.")
@with_session
def audit(session: Session, name: str | None, since: Moment | None, who: str | None) -> None:
    """Show who changed the cluster or deleted a range, and when.

    It lists administrative commands and range deletions, oldest first, with those that failed or
    were denied. The table may be one that has been dropped.

    \b
    Examples:
      shardkv audit --since 24h
      shardkv audit orders --json
    """
    entries = session.db.audit(since=since, table=name)
    entries = [entry for entry in entries if who in (None, entry.who)]
    if session.json:
        print_json(list(map(_fields, entries)))
    elif not entries:
        note("the audit trail has no such entries")
    else:
        rows = [
            [f"{e.time:%F %T}", e.who, e.action, e.table or "", e.outcome, _words(e.details)]
            for e in entries
        ]
        print_table(["time (UTC)", "who", "action", "table", "outcome", "details"], rows)


def _fields(entry: AuditEntry) -> dict[str, object]:
    names = ("who", "action", "table", "outcome", "details", "address", "role")
    time = describe_version(version_at(entry.time))
    return {"time": time, **{name: getattr(entry, name) for name in names}}


def _words(details: Details) -> str:
    return " ".join(name if value is True else f"{name}={value}" for name, value in details.items())
