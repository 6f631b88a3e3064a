"""`import` and `export`."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar, cast

import click

from shardkv import Row, Table
from shardkv.expressions import F
from shardkv.internal.loading import expiry
from shardkv.internal.loading.staging import Stage, stage_options
from shardkv.values import OnDuplicate
from shardkv_cli.commands.rows import stale_option, ttl_option
from shardkv_cli.commands.scan import fields_option, parse_scan, where_option
from shardkv_cli.completion import table_argument
from shardkv_cli.fields import indexed_columns
from shardkv_cli.files.formats import open_reader, require_pyarrow
from shardkv_cli.files.options import file_options, read_options
from shardkv_cli.files.readers import Reader
from shardkv_cli.files.source import open_source, suffix_of
from shardkv_cli.files.staging import stage
from shardkv_cli.files.writers import CsvWriter, Rows, open_target, write_json
from shardkv_cli.moments import Moment, at_option
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import counted, note, progress
from shardkv_proto.encoding.shell import plain
from shardkv_proto.encoding.text import TYPE_NAMES
from shardkv_proto.errors import InvalidRequest, PartialWrite
from shardkv_proto.expressions.paths import MISSING
from shardkv_proto.expressions.paths import Path as RowPath
from shardkv_proto.files.paths import local_path

T = TypeVar("T")

_PROGRESS_ROWS = 512
_POLL_SECONDS = 0.1
_NOT_EXPORTED = ("xlsx", "xls", "ods", "zip", "bz2", "xz", "zst")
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
    on_duplicate: OnDuplicate,
    ttl: str | None,
    **reading: Any,
) -> None:
    """Load rows from CSV, TSV, JSON Lines, JSON or Parquet.

    The file may be gzipped, and is checked in full before anything is written. Key columns take
    the table's types, and indexed fields the index's. Another CSV column is a number only if all
    its filled cells are plain numbers, so 007 stays text. The types are str, int, float,
    decimal, bool, bytes, timestamp and uuid. A row keeps the expiry that it was exported with,
    unless --ttl gives another.

    \b
    Examples:
      shardkv import planes planes.csv --null NA
      shardkv import users users.tsv --type zip:str --type joined:timestamp --dates dmy
      shardkv import events events.jsonl.gz --skip-bad bad.jsonl --on-duplicate last
      shardkv export users | shardkv import users_copy -
    """
    for given in filter(None, (path, skip_bad)):
        local_path(given)
    table = session.db.table(name)
    staging = stage_options(table.record, ttl, on_duplicate)
    keys, indexed = (
        {expiry.escaped(column.name): column.type for column in columns}
        for columns in (table.schema.columns, indexed_columns(table.record.live_indexes))
    )
    options = read_options(keys, indexed, **reading)
    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_source(path, encoding))
            reader = open_reader(source, options)
            with ExitStack() as aside:  # The bad rows are safe on disk before any row is written.
                bad = aside.enter_context(open_target(_apart(skip_bad, path))) if skip_bad else None
                staged = stack.enter_context(stage(source, reader, table.schema, bad, **staging))
        except InvalidRequest as error:
            raise InvalidRequest(f"nothing was imported: {error}") from None
        _write(table, staged, ttl)
    _summarise(session, name, reader, staged, skip_bad)


def _write(table: Table, staged: Stage, ttl: str | None) -> None:
    try:
        with progress(f"writing {table.name}", staged.count) as advance:
            table._write_staged(_reporting(staged, advance), ttl, None)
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
    session: Session, name: str, reader: Reader, staged: Stage, skip_bad: str | None
) -> None:
    types = {column: kind for column, kind in reader.types.items() if column != expiry.FIELD}
    for remark in reader.notes:
        note(f"note: {remark}")
    for reason in staged.reasons:
        note(f"skipped {reason}")
    if staged.skipped:
        note(f"set {counted(staged.skipped, 'bad row')} aside in {skip_bad}")
    if staged.replaced:
        note(f"replaced {counted(staged.replaced, 'row')} by a later one with the same key")
    if staged.expired:
        expired = counted(staged.expired, "row")
        note(f"left out {expired} whose expiry has passed; --ttl gives every row a new one")
    if session.json:
        counts = {"rows": staged.count, "skipped": staged.skipped, "replaced": staged.replaced}
        print_json({**counts, "expired": staged.expired, "types": types})
    else:
        chosen = ", ".join(f"{column}:{kind}" for column, kind in types.items())
        note(f"imported {counted(staged.count, 'row')} into {name} ({chosen})")


@click.command()
@table_argument
@click.argument("path", metavar="[FILE]", default="-")
@click.option(
    "--format",
    type=click.Choice(["jsonl", "json", "csv", "tsv", "parquet"]),
    help="[default: by the file's name, or else jsonl]",
)
@where_option
@fields_option
@click.option("--no-expiry", is_flag=True, help="Leave out $expires_at, the rows' expiry.")
@click.option("--verbatim", is_flag=True, help="CSV for a program: put no ' before any text.")
@stale_option
@at_option
@with_session
def export(
    session: Session,
    name: str,
    path: str,
    format: str | None,
    no_expiry: bool,
    verbatim: bool,
    at: Moment | None,
    **options: Any,
) -> None:
    """Write a table's rows as JSON Lines, CSV or Parquet.

    JSON Lines keeps every value exactly. Parquet is for data frames and warehouses. CSV is for
    spreadsheets: text that one would run or change, such as =A1 or 007, gains a leading '. A name
    that ends in .gz is compressed. A row that expires has the field $expires_at. The rows are
    those of one instant, unless --stale is given.

    \b
    Examples:
      shardkv export users users.jsonl.gz
      shardkv export users users.csv --at 5m
      shardkv export flights late.parquet --where 'dep_delay>60' --fields dest,dep_delay
    """
    local_path(path)
    format = format or suffix_of(path)
    if format in _NOT_EXPORTED:
        raise InvalidRequest(f"export writes jsonl, json, csv, tsv and parquet, but not {format}")
    if format == "parquet":
        require_pyarrow()
    table = _with_final_expiries(session, name)
    if at is not None or not options["stale"]:
        options["at"] = session.snapshot(name, at)
    request = parse_scan(table.schema.columns, (), options, table.scan)
    wanted = request.get("fields") or []
    is_flat = format in ("csv", "tsv")
    # In CSV a path is a column of its own. It is read here, from its whole outermost field.
    paths = [RowPath.parse(field) for field in wanted] if is_flat else []
    if nested := [path for path in paths if path.name]:
        request["fields"] = [*wanted, *(F(str(path.steps[0])) for path in nested)]
    scan: Iterator[Row] = table.scan(**request)
    if snapshot := options.get("at"):  # It shows a row until its expiry has been logged.
        scan = (row for row in scan if not 0 < 1000 * row.expiry_ms <= snapshot.version)
    head = list(islice(scan, 1))
    first = _first_columns(table, wanted, head)
    count = 0

    def exported(advance: Callable[[int], None]) -> Iterator[dict[str, Any]]:
        nonlocal count
        for row in _reporting(chain(head, scan), advance):
            count += 1
            fields = expiry.escape_names(_cells(paths, row) if nested else row)
            if not no_expiry and (row.expiry_ms or table.record.ttl_ms):
                fields[expiry.FIELD] = _expiry_of(row, format)
            yield fields

    with open_target(path) as file, progress(f"exporting {name}", None, show=path != "-") as bar:
        if format == "parquet":
            notes = _export_parquet(file, exported(bar), first)
        elif is_flat:
            csv = CsvWriter("\t" if format == "tsv" else ",", verbatim, may_mark=path != "-")
            csv.write(file, exported(bar), map(expiry.escaped, wanted) if wanted else first)
            notes = list(_losses(csv))
        else:
            write_json(file, table.schema, exported(bar), array=format == "json")
            notes = []
        file.flush()  # A closed pipe ends the command here, before any note.
    for remark in notes:
        note(f"note: {remark}")
    if path != "-" and session.json:
        print_json({"rows": count})
    elif path != "-":
        note(f"exported {counted(count, 'row')} to {path}")


def _with_final_expiries(session: Session, name: str) -> Table:
    """Until a change of TTL has reached it, a row may show an expiry that no longer holds."""
    if session.current_table(name).record.is_changing_ttl:
        note(f"waiting for the rows of {name} to get their expiries, as its TTL has changed")
    while (table := session.db.table(name)).record.is_changing_ttl:
        time.sleep(_POLL_SECONDS)
    return table


def _first_columns(table: Table, fields: list[str], head: list[Row]) -> dict[str, list[type]]:
    """Those that a file has even if no row does, with the types of the key's."""
    types = {column.name: column.type for column in table.schema.columns}
    # With a dot or a bracket it may be a path, whose column is its outermost field.
    known = set(types).union(*head)
    names = [name for name in fields or types if name in known or not set(name) & set(".[")]
    return {
        expiry.escaped(name): [kind for kind in TYPE_NAMES if TYPE_NAMES[kind] == types.get(name)]
        for name in names
    }


def _cells(paths: list[RowPath], row: Row) -> dict[str, Any]:
    return {str(path): value for path in paths if (value := path.read(row)) is not MISSING}


def _expiry_of(row: Row, format: str) -> object:
    if format in ("csv", "tsv"):
        return plain(row.expires_at) or expiry.NEVER
    return row.expires_at if format == "parquet" else plain(row.expires_at)


def _export_parquet(file: IO[str], rows: Rows, first: dict[str, list[type]]) -> list[str]:
    from shardkv_cli.files.parquet_writer import write_parquet

    if file.isatty():
        raise InvalidRequest("Parquet is not for a terminal: name a file")
    return write_parquet(cast(TextIO, file).buffer, rows, first)


def _losses(csv: CsvWriter) -> Iterator[str]:
    yield (
        "CSV keeps neither types nor the difference between null, missing and empty; jsonl is exact"
    )
    if csv.guarded:
        yield (
            f"{counted(csv.guarded, 'cell')} gained a leading ' to stay text in a "
            "spreadsheet; import takes it off, and --verbatim leaves it out"
        )
    if csv.long_numbers:
        yield f"a spreadsheet will round {counted(csv.long_numbers, 'number')} to 15 digits"


def _reporting(items: Iterable[T], advance: Callable[[int], None]) -> Iterator[T]:
    for number, item in enumerate(items):
        if number % _PROGRESS_ROWS == 0:
            advance(number)
        yield item
