"""`import` and `export`."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from shardkv import Table, aio
from shardkv_cli.commands.rows import stale_option, ttl_option
from shardkv_cli.completion import table_argument
from shardkv_cli.counters import check_counter, set_counters
from shardkv_cli.fields import indexed_columns
from shardkv_cli.files.formats import open_reader
from shardkv_cli.files.options import file_options, read_options
from shardkv_cli.files.readers import Reader
from shardkv_cli.files.source import open_source, suffix_of
from shardkv_cli.files.staging import Staged, stage
from shardkv_cli.files.writers import CsvWriter, open_target, write_json, write_jsonl
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import counted, note, progress
from shardkv_proto.errors import InvalidRequest, PartialWrite
from shardkv_proto.expiry import ttl_ms_of
from shardkv_proto.paths import local_path

T = TypeVar("T")

_PROGRESS_ROWS = 512
_NOT_EXPORTED = ("parquet", "xlsx", "xls", "ods", "zip", "bz2", "xz", "zst")
_AGAIN = "it is safe to run the import again"


@click.command("import")
@table_argument
@click.argument("path", metavar="FILE|-")
@file_options
@click.option("--skip-bad", metavar="FILE", help="Set bad rows aside here, and import the rest.")
@click.option(
    "--on-duplicate",
    type=click.Choice(["refuse", "last"]),
    default="refuse",
    help="When two rows have one key.  [default: refuse]",
)
@ttl_option
@with_session
def import_(
    session: Session,
    name: str,
    path: str,
    encoding: str,
    skip_bad: str | None,
    on_duplicate: str,
    ttl: str | None,
    **reading: Any,
) -> None:
    """Load rows from CSV, TSV, JSON Lines, JSON or Parquet.

    The file may be gzipped, and is checked in full before anything is written. Key columns take
    the table's types, and indexed fields the index's. Another CSV column is a number only if all
    its filled cells are plain numbers, so 007 stays text. The types are str, int, float, bool,
    bytes, timestamp and uuid.

    \b
    Examples:
      shardkv import planes planes.csv --null NA
      shardkv import users users.tsv --type zip:str --type joined:timestamp --dates dmy
      shardkv import events events.jsonl.gz --skip-bad bad.jsonl --on-duplicate last
      shardkv export users | shardkv import users_copy -
    """
    for given in filter(None, (path, skip_bad)):
        local_path(given)
    ttl_ms_of(ttl)  # A mistake in it need not wait for the file to be checked.
    table = session.db.table(name)
    record = table.record
    if record.counters and ttl is not None:
        raise InvalidRequest(f"{name!r} is a counter table, whose rows do not expire")
    options = read_options(
        {column.name: column.type for column in table.schema.columns},
        {column.name: column.type for column in indexed_columns(record.live_indexes)},
        **reading,
    )
    checks = [index.values_of for index in record.live_indexes]
    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_source(path, encoding))
            reader = open_reader(source, options)
            with ExitStack() as aside:  # The bad rows are safe on disk before any row is written.
                checking = stage(
                    source,
                    reader,
                    table.schema,
                    checks=[partial(check_counter, record)] if record.counters else checks,
                    keep_last=on_duplicate == "last",
                    set_aside=aside.enter_context(open_target(_apart(skip_bad, path)))
                    if skip_bad
                    else None,
                )
                staged = stack.enter_context(checking)
        except InvalidRequest as error:
            raise InvalidRequest(f"nothing was imported: {error}") from None
        _write(session, table, staged, ttl)
    _summarise(session, name, reader, staged, skip_bad)


def _write(session: Session, table: Table, staged: Staged, ttl: str | None) -> None:
    try:
        with progress(f"writing {table.name}", staged.count) as advance:
            rows = _reporting(staged.encoded, advance)
            if table.record.counters:
                db = aio.connect(session.cluster, **session.settings)
                asyncio.run(set_counters(db, table.record, rows))
            else:
                table.put_many(rows, ttl=ttl)
    except PartialWrite as error:
        raise PartialWrite(f"{error}; {_AGAIN}") from None
    except KeyboardInterrupt:
        note(f"note: some rows may have been written; {_AGAIN}")
        raise


def _apart(target: str, path: str) -> str:
    read = Path("/dev/stdin" if path == "-" else path)
    if Path(target).is_file() and read.exists() and read.samefile(target):
        raise InvalidRequest("--skip-bad names the file being imported, and would replace it")
    return target


def _summarise(
    session: Session, name: str, reader: Reader, staged: Staged, skip_bad: str | None
) -> None:
    for remark in reader.notes:
        note(f"note: {remark}")
    for reason in staged.reasons:
        note(f"skipped {reason}")
    if staged.skipped:
        note(f"set {counted(staged.skipped, 'bad row')} aside in {skip_bad}")
    if staged.replaced:
        note(f"{counted(staged.replaced, 'row')} gave way to a later one with the same key")
    if session.json:
        counts = {"rows": staged.count, "skipped": staged.skipped, "replaced": staged.replaced}
        print_json({**counts, "types": reader.types})
    else:
        chosen = ", ".join(f"{column}:{kind}" for column, kind in reader.types.items())
        note(f"imported {counted(staged.count, 'row')} into {name} ({chosen})")


@click.command()
@table_argument
@click.argument("path", metavar="[FILE]", default="-")
@click.option(
    "--format",
    type=click.Choice(["jsonl", "json", "csv", "tsv"]),
    help="[default: by the file's name, or else jsonl]",
)
@click.option("--verbatim", is_flag=True, help="CSV for a program: put no ' before any text.")
@stale_option
@with_session
def export(
    session: Session, name: str, path: str, format: str | None, verbatim: bool, stale: bool
) -> None:
    """Write a table's rows as JSON Lines or CSV.

    JSON Lines keeps every value exactly. CSV is for spreadsheets: text that one would run or
    change, such as =A1 or 007, gains a leading '. A name that ends in .gz is compressed.

    \b
    Examples:
      shardkv export users users.jsonl.gz
      shardkv export users users.csv
    """
    local_path(path)
    if not format and suffix_of(path) in _NOT_EXPORTED:
        raise InvalidRequest(f"export writes jsonl, json, csv and tsv, but not {suffix_of(path)}")
    table = session.db.table(name)
    format = format or suffix_of(path)
    csv = CsvWriter("\t" if format == "tsv" else ",", verbatim, may_mark=path != "-")
    write = {"csv": csv.write, "tsv": csv.write, "json": write_json}.get(format, write_jsonl)
    bar = progress(f"exporting {name}", None, show=path != "-")
    with open_target(path) as file, bar as advance:
        count = write(file, table.schema, _reporting(table.scan(stale=stale), advance))
        file.flush()  # A closed pipe ends the command here, before any note.
    if format in ("csv", "tsv"):
        _note_losses(csv)
    if path != "-" and session.json:
        print_json({"rows": count})
    elif path != "-":
        note(f"exported {counted(count, 'row')} to {path}")


def _note_losses(csv: CsvWriter) -> None:
    note(
        "note: CSV keeps neither types nor the difference between null, missing and empty; "
        "jsonl is exact"
    )
    if csv.guarded:
        note(
            f"note: {counted(csv.guarded, 'cell')} gained a leading ' to stay text in a "
            "spreadsheet; import takes it off, and --verbatim leaves it out"
        )
    if csv.long_integers:
        note(f"note: a spreadsheet will round {counted(csv.long_integers, 'integer')} to 15 digits")


def _reporting(items: Iterable[T], advance: Callable[[int], None]) -> Iterator[T]:
    for number, item in enumerate(items):
        if number % _PROGRESS_ROWS == 0:
            advance(number)
        yield item
