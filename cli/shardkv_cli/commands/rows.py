"""`put`, `get`, `update` and `delete`: one row at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from shardkv_cli.completion import table_argument
from shardkv_cli.fields import is_json_object, parse_fields
from shardkv_cli.filters.checks import Check, Filter
from shardkv_cli.filters.parsing import parse_filter
from shardkv_cli.moments import Moment, at_option, parse_expiry
from shardkv_cli.session import KeyCommand, Session, print_json, print_row, together, with_session
from shardkv_cli.terminal import is_terminal, note, printable
from shardkv_cli.values import (
    as_text,
    describe_key,
    dump_json,
    key_value,
    parse_key,
    plain,
    row_for_json,
    tagged,
)
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import TAKEN, ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.expressions.paths import MISSING, Path
from shardkv_proto.records import Table

if TYPE_CHECKING:
    from shardkv import Row

_SHOWN_CHARACTERS_MAX = 500  # Of a row, in an error.


def _expiry_of(ctx: click.Context, param: click.Parameter, text: str | None) -> Any:
    try:
        return parse_expiry(text)
    except InvalidRequest as error:
        raise click.BadParameter(f"{error}.") from None


table_and_key = together(table_argument, click.argument("key", nargs=-1, metavar="KEY..."))
stale_option = click.option(
    "--stale", is_flag=True, help="Let any in-sync copy answer, though it may be a little behind."
)
ttl_option = click.option(
    "--ttl", metavar="DURATION", help="Expire this long from now, as 90s, 12h or 30d, or never."
)
where_option = click.option(
    "--where",
    multiple=True,
    metavar="FILTER",
    help="Only rows that match, as 'price<50 and tags contains sale'. Repeat it for AND.",
)
_expiry_option = click.option(
    "--ttl",
    metavar="WHEN",
    callback=_expiry_of,
    help="Expire after 90s, 12h or 30d, at an ISO 8601 time, or never; or keep the row's expiry.",
)
_return_old_option = click.option(
    "--return-old", is_flag=True, help="Print the row as it was before."
)
_file_option = click.option(
    "--file", "files", multiple=True, metavar="name=PATH", help="Store a file's bytes in a field."
)
_write_options = together(
    where_option,
    click.option(
        "--if-version",
        type=int,
        metavar="V",
        help="Only if the row has this version.",
    ),
    click.option(
        "--request-id", metavar="ID", help="Repeat a write of unknown outcome, to take effect once."
    ),
)


@click.command(cls=KeyCommand)
@table_argument
@click.argument("words", nargs=-1, metavar="KEY... [name=text | name:=json | JSON]...")
@_file_option
@click.option("--if-absent", is_flag=True, help="Only if there is no such row yet.")
@_expiry_option
@_return_old_option
@_write_options
@with_session
def put(
    session: Session,
    name: str,
    words: list[str],
    files: list[str],
    where: list[str],
    **options: Any,
) -> None:
    """Store a row, replacing any with the same key.

    \b
    Examples:
      shardkv put kv greeting hello
      shardkv put users ada name=Ada born:=1815 'tags:=["maths"]'
      shardkv put users ada '{"name": "Ada", "born": 1815}' --if-absent
      shardkv put users ada --file photo=ada.jpg
    """
    table = session.db.table(name)
    row = _parse_row(table.record, words, files)
    with _conditions(session, table.schema, where) as conditions:
        result = table.put(row, where=conditions, **options)
    if options["return_old"]:
        _print_old(session, table.schema, result)
    elif session.rows_as_json:
        print_json({"version": result})
    else:
        print_row(row)
        note(f"stored as version {result}")


@contextmanager
def _conditions(
    session: Session, schema: Schema, texts: Sequence[str], checks: Sequence[Check] = ()
) -> Iterator[Any]:
    """Yields a write's `where`. If the write fails on it, says why and shows the row."""
    parsed = parse_filter(texts)
    where = Filter(parsed.conditions, (*parsed.checks, *checks))
    try:
        yield where.guarded or None
    except ConditionFailed as failure:
        if failure.code == TAKEN:
            raise
        row = failure.row
        where.check_row(row or {})
        if not texts:
            raise
        if session.json:
            print_json(described(schema, row) if row else {"row": None})
        if not row:
            raise
        raise ConditionFailed(f"{failure}; it is {shown_row(schema, row)}") from None


def shown_row(schema: Schema, row: Row) -> str:
    """For an error."""
    shown = dump_json(row_for_json(schema, row))
    if len(shown) > _SHOWN_CHARACTERS_MAX:
        return f"{shown[:_SHOWN_CHARACTERS_MAX]}... (--json prints it all)"
    return shown


def described(schema: Schema, row: Row) -> dict[str, Any]:
    return {"row": row_for_json(schema, row), "version": row.version, **_expiry_for_json(row)}


def _print_old(session: Session, schema: Schema, row: Row | None) -> None:
    if session.rows_as_json:
        print_json({"old": row and row_for_json(schema, row)})
    elif row:
        print_row(row)
        note("done; this is the row as it was")
    else:
        note("done; there was no such row before")


def _parse_row(table: Table, words: Sequence[str], files: Sequence[str]) -> dict[str, Any]:
    schema = table.schema
    if len(words) == 1 and is_json_object(words[0]):  # A whole row, as `get` prints it.
        fields = parse_fields(words, files, table.live_indexes)
        key = tuple(map(key_value, schema.columns, schema.key_of(fields)))
    else:
        key = parse_key(schema, words[: len(schema.columns)])
        fields = parse_fields(words[len(key) :], files, table.live_indexes)
    for column, value in zip(schema.columns, key, strict=True):
        if column.name in fields and key_value(column, fields.pop(column.name)) != value:
            raise InvalidRequest(f"key column {column.name!r} is given two different values")
    return dict(zip(schema.names, key, strict=True)) | fields


@click.command(cls=KeyCommand)
@table_and_key
@stale_option
@at_option
@click.option("--with-version", is_flag=True, help="Print the row's version and expiry too.")
@click.option("--field", metavar="PATH", help="Print only this field; text and bytes as they are.")
@with_session
def get(
    session: Session,
    name: str,
    key: list[str],
    stale: bool,
    at: Moment | None,
    with_version: bool,
    field: str | None,
) -> None:
    """Print a row. Exits with 3 if there is none.

    \b
    Examples:
      shardkv get users ada
      shardkv get weather JFK 2013-01-01T06:00Z --json
      shardkv get users ada --at 5m
      shardkv get users ada --field photo > ada.jpg
    """
    if with_version and field is not None:
        raise click.UsageError("Give --field or --with-version, not both.")
    table = session.db.table(name)
    row = table.get(parse_key(table.schema, key), stale=stale, at=at)
    if row is None:
        verb = "is" if at is None else "was"
        raise NotFound(f"there {verb} no row ({describe_key(key)}) in table {name!r}")
    if field is not None:
        if (value := Path.parse(field).read(row)) is MISSING:
            raise NotFound(f"the row has no field {field!r}")
        _print_field(session, value, is_key=field in table.schema.names)
    elif session.rows_as_json:
        found = described(table.schema, row)
        print_json(found if with_version else found["row"])
    else:
        print_row(row)
        if with_version:
            print(f"(version {row.version}{_expiry(row)})")


def _expiry(row: Row) -> str:
    return f", expires {as_text(row.expires_at)}" if row.expires_at else ""


def _expiry_for_json(row: Row) -> dict[str, Any]:
    return {"expires_at": plain(row.expires_at)} if row.expires_at else {}


def _print_field(session: Session, value: Any, *, is_key: bool) -> None:
    if session.json:
        print_json(plain(value) if is_key else tagged(value))
    elif is_terminal():
        print(*map(printable, as_text(value).split("\n")), sep="\n")
    elif isinstance(value, bytes):
        sys.stdout.buffer.write(value)
    else:
        print(as_text(value))


@click.command(cls=KeyCommand)
@table_and_key
@click.option("--set", multiple=True, metavar="FIELD", help="name=text, name:=json or JSON.")
@_file_option
@click.option("--default", multiple=True, metavar="FIELD", help="As --set, if it is missing.")
@click.option(
    "--add", multiple=True, metavar="name=number", help='Add to a number; name:=["a"] to a set.'
)
@click.option("--append", multiple=True, metavar="FIELD", help="Put items at the end of a list.")
@click.option("--discard", multiple=True, metavar="FIELD", help="Take elements out of a set.")
@click.option("--remove", multiple=True, metavar="name", help="Take a field away.")
@click.option("--upsert", is_flag=True, help="Make the row if there is none.")
@_expiry_option
@_write_options
@with_session
def update(
    session: Session,
    name: str,
    key: list[str],
    where: list[str],
    **options: Any,
) -> None:
    """Change some fields of a row, atomically.

    A name may be a path, such as attrs.colour or photos[0].

    \b
    Examples:
      shardkv update users ada --set city=London --remove nickname
      shardkv update counters visits --add n=1 --upsert
      shardkv update products p1 --add stock=-1 --where 'stock>=1'
      shardkv update products p1 --set attrs.colour=red --append photos=a.jpg
      shardkv update sessions 4f9a --ttl 30m
    """
    from shardkv_cli.changes import OPTIONS, parse_changes

    words = {option: options.pop(option) for option in OPTIONS}
    if not any(words.values()) and options["ttl"] is None:
        raise click.UsageError(
            "Say what to change, with --set, --file, --default, --add, --append, --discard, "
            "--remove or --ttl."
        )
    table = session.db.table(name)
    changes, checks = parse_changes(words, table.record.live_indexes)
    with _conditions(session, table.schema, where, checks) as conditions:
        row = table.update(parse_key(table.schema, key), where=conditions, **changes, **options)
    if session.rows_as_json:
        print_json({"version": row.version} | described(table.schema, row))
    else:
        print_row(row)
        note(f"stored as version {row.version}{_expiry(row)}")


@click.command(cls=KeyCommand)
@table_and_key
@_return_old_option
@_write_options
@with_session
def delete(session: Session, name: str, key: list[str], where: list[str], **options: Any) -> None:
    """Delete a row. Succeeds if there is none.

    \b
    Examples:
      shardkv delete users ada
      shardkv delete users ada --if-version 7
      shardkv delete orders 17 --where status=cancelled --return-old
    """
    table = session.db.table(name)
    with _conditions(session, table.schema, where) as conditions:
        old = table.delete(parse_key(table.schema, key), where=conditions, **options)
    if options["return_old"]:
        _print_old(session, table.schema, old)
    elif session.json:
        print_json({"ok": True})
