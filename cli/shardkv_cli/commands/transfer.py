"""`import` and `export`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

import click

from shardkv_cli.commands.rows import stale_option
from shardkv_cli.files.readers import ReadOptions
from shardkv_cli.files.source import open_source, suffix_of
from shardkv_cli.files.staging import open_reader, stage
from shardkv_cli.files.writers import open_target, write_csv, write_jsonl
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import counted, note, progress
from shardkv_proto.errors import InvalidRequest, PartialWrite
from shardkv_proto.text import TYPE_NAMES

T = TypeVar("T")

_FORMATS = click.Choice(["jsonl", "csv", "tsv"])
_PROGRESS_ROWS = 512


def _one_character(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    text = "\t" if text == r"\t" else text
    if text is not None and (len(text) != 1 or text in '"\r\n'):
        raise click.BadParameter("give one character, such as ';'.")
    return text


@click.command("import")
@click.argument("name", metavar="TABLE")
@click.argument("path", metavar="FILE|-")
@click.option("--type", "types", multiple=True, metavar="name:type", help="Give a column a type.")
@click.option("--null", "nulls", multiple=True, metavar="TEXT", help="Read this cell as null.")
@click.option("--format", type=_FORMATS, help="[default: by its name or first line]")
@click.option("--delimiter", metavar="C", callback=_one_character, help="What separates cells.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="[default: UTF-8]")
@with_session
def import_(
    session: Session,
    name: str,
    path: str,
    types: list[str],
    nulls: list[str],
    format: str | None,
    delimiter: str | None,
    encoding: str,
) -> None:
    """Load rows from CSV, TSV or JSON Lines, gzipped or not.

    The whole file is checked before anything is written. Key columns take the table's types.
    Another CSV column is a number only if all its filled cells are plain numbers, so 007 stays
    text. The types are str, int, float, bool, bytes, timestamp and uuid.

    \b
    Examples:
      shardkv import planes planes.csv --null NA
      shardkv import users users.tsv --type zip:str --type joined:timestamp
      shardkv export users | shardkv import users_copy -
    """
    table = session.db.table(name)
    keys: dict[str, str] = {column.name: column.type for column in table.schema.columns}
    options = ReadOptions(
        keys=keys, types=_parse_types(types, keys), nulls=frozenset(nulls), delimiter=delimiter
    )
    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_source(path, encoding))
            reader = open_reader(source, options, format)
            staged = stack.enter_context(stage(source, reader, table.schema))
        except InvalidRequest as error:
            raise InvalidRequest(f"nothing was imported: {error}") from None
        advance = stack.enter_context(progress(f"writing {name}", staged.count))
        try:
            count = table.put_many(_reporting(staged.rows, advance))
        except PartialWrite as error:
            raise PartialWrite(f"{error}; it is safe to run the import again") from None
    for remark in reader.notes:
        note(f"note: {remark}")
    if session.json:
        print_json({"rows": count, "types": reader.types})
    else:
        chosen = ", ".join(f"{column}:{kind}" for column, kind in reader.types.items())
        note(f"imported {counted(count, 'row')} into {name} ({chosen})")


def _parse_types(words: Sequence[str], keys: dict[str, str]) -> dict[str, str]:
    types = {}
    for word in words:
        column, _, kind = word.rpartition(":")
        if not column or kind not in TYPE_NAMES:
            raise InvalidRequest(f"{word!r} is not name:type, with one of {', '.join(TYPE_NAMES)}")
        if keys.get(column, kind) != kind:
            raise InvalidRequest(f"key column {column!r} has the table's type, {keys[column]}")
        types[column] = kind
    return types


@click.command()
@click.argument("name", metavar="TABLE")
@click.argument("path", metavar="[FILE]", default="-")
@click.option("--format", type=_FORMATS, help="[default: by the file's name, or else jsonl]")
@stale_option
@with_session
def export(session: Session, name: str, path: str, format: str | None, stale: bool) -> None:
    """Write a table's rows as JSON Lines or CSV.

    JSON Lines keeps every value exactly. A name that ends in .gz is compressed.

    \b
    Examples:
      shardkv export users users.jsonl.gz
      shardkv export users --format csv > users.csv
    """
    table = session.db.table(name)
    format = format or suffix_of(path)
    bar = progress(f"exporting {name}", None, show=path != "-")
    with open_target(path) as file, bar as advance:
        rows = _reporting(table.scan(stale=stale), advance)
        if format in ("csv", "tsv"):
            count = write_csv(file, table.schema, rows, "," if format == "csv" else "\t")
        else:
            count = write_jsonl(file, table.schema, rows)
    if format in ("csv", "tsv"):
        note(
            "note: CSV keeps neither types nor the difference between null, missing and empty, "
            "and text that a spreadsheet would run as a formula gains a leading '; jsonl is exact"
        )
    if path != "-" and session.json:
        print_json({"rows": count})
    elif path != "-":
        note(f"exported {counted(count, 'row')} to {path}")


def _reporting(items: Iterable[T], advance: Callable[[int], None]) -> Iterator[T]:
    for number, item in enumerate(items):
        if number % _PROGRESS_ROWS == 0:
            advance(number)
        yield item
