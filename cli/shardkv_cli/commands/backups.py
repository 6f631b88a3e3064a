"""`backup` and `restore`."""

import asyncio
from dataclasses import asdict

import click

from shardkv.internal.backups import loading
from shardkv.internal.backups.files import SavedTable
from shardkv.values import BACKUP_RATE_DEFAULT
from shardkv_cli.completion import table_names
from shardkv_cli.moments import Moment, at_option
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import Number, counted, note, print_table, progress
from shardkv_cli.units import Rate, format_size
from shardkv_proto.encoding.versions import describe_version
from shardkv_proto.limits import REPLICAS_MAX

_directory = click.argument("directory", metavar="DIR", type=click.Path())
_tables = click.argument("names", metavar="[TABLE...]", nargs=-1, shell_complete=table_names)


@click.command()
@_directory
@_tables
@click.option(
    "--rate",
    type=Rate(),
    default=f"{BACKUP_RATE_DEFAULT // 10**6}MB/s",
    show_default=True,
    help="The most that is read from the cluster.",
)
@at_option
@with_session
def backup(
    session: Session, directory: str, names: tuple[str, ...], rate: int, at: Moment | None
) -> None:
    """Copy tables, or all, into a new directory or to S3.

    The cluster goes on serving. The backup is one instant across all its tables, and holds every
    write that was acknowledged before it began.

    DIR may be s3://BUCKET/PATH. AWS's usual variables and profiles give the credentials, and
    AWS_ENDPOINT_URL names a server other than Amazon's.

    \b
    Examples:
      shardkv backup ./backups/monday flights planes
      shardkv backup s3://backups/monday
    """
    with progress("backing up", None) as advance:
        manifest = session.db.backup(directory, names or None, at=at, rate=rate, progress=advance)
    _print_tables(session, manifest.tables)
    tables, time = counted(len(manifest.tables), "table"), describe_version(manifest.version)
    note(f"backed up {tables} in {directory}, as of {time}")


@click.command()
@_directory
@_tables
@click.option("--as", "new_name", metavar="NAME", help="Restore one table under another name.")
@click.option(
    "--replicas",
    type=click.IntRange(1, REPLICAS_MAX),
    metavar="N",
    help="Copies of each table.  [default: as many as it had, if there are nodes for them]",
)
@click.option("--check", is_flag=True, help="Only test the backup's checksums. Needs no cluster.")
@with_session
def restore(
    session: Session,
    directory: str,
    names: tuple[str, ...],
    new_name: str | None,
    replicas: int | None,
    check: bool,
) -> None:
    """Make tables from a backup, with their indexes.

    It tests every checksum first, and never overwrites a table. DIR may be s3://BUCKET/PATH.

    \b
    Examples:
      shardkv restore ./backups/monday
      shardkv restore ./backups/monday flights --as flights_monday
      shardkv restore s3://backups/monday --check
    """
    if check:
        _print_tables(session, asyncio.run(loading.check(directory, names or None)))
        note("every file passes its checksum")
        return
    saved = {table.name: table.rows for table in loading.manifest_at(directory).tables}
    wanted = {name: name if new_name is None else new_name for name in names or saved}
    if new_name is not None and len(wanted) > 1:
        raise click.UsageError(f"--as is for one table: name one of {', '.join(wanted)}.")
    with progress("restoring", sum(saved.get(name, 0) for name in wanted)) as advance:
        restored = session.db.restore(directory, wanted, replicas=replicas, progress=advance)
    if session.json:
        print_json(list(map(asdict, restored)))
    for table in restored:
        indexes = f" and {counted(len(table.indexes), 'index', 'indexes')}" if table.indexes else ""
        note(f"restored {table.name}, with {counted(table.rows, 'row')}{indexes}")
        for warning in table.warnings:
            note(f"warning: {table.name}: {warning}")


def _print_tables(session: Session, tables: list[SavedTable]) -> None:
    if session.json:
        print_json([{"name": t.name, "rows": t.rows, "bytes": t.bytes} for t in tables])
        return
    rows = [[t.name, Number(f"{t.rows:,}"), Number(format_size(t.bytes))] for t in tables]
    print_table(["table", "rows", "on disk"], rows)
