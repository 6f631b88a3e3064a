"""`put`, `get`, `update` and `delete`: one row at a time."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from shardkv_cli.completion import table_argument
from shardkv_cli.fields import is_json_object, parse_additions, parse_fields
from shardkv_cli.session import KeyCommand, Session, print_json, print_row, together, with_session
from shardkv_cli.terminal import is_terminal, note, printable
from shardkv_cli.values import (
    as_text,
    describe_key,
    key_value,
    parse_key,
    plain,
    row_for_json,
    tagged,
)
from shardkv_proto.errors import InvalidRequest, NotFound
from shardkv_proto.records import Table

if TYPE_CHECKING:
    from shardkv import Row

table_and_key = together(table_argument, click.argument("key", nargs=-1, metavar="KEY..."))
stale_option = click.option(
    "--stale", is_flag=True, help="Let any in-sync copy answer, though it may be a little behind."
)
ttl_option = click.option(
    "--ttl", metavar="DURATION", help="Expire this long from now, as 90s, 12h or 30d, or never."
)
_file_option = click.option(
    "--file", "files", multiple=True, metavar="name=PATH", help="Store a file's bytes in a field."
)
_write_options = together(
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
@ttl_option
@_write_options
@with_session
def put(session: Session, name: str, words: list[str], files: list[str], **options: Any) -> None:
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
    version = table.put(row, **options)
    if session.rows_as_json:
        print_json({"version": version})
    else:
        print_row(row)
        note(f"stored as version {version}")


def _parse_row(table: Table, words: Sequence[str], files: Sequence[str]) -> dict[str, Any]:
    schema = table.schema
    if len(words) == 1 and is_json_object(words[0]):  # A whole row, as `get` prints it.
        fields = parse_fields(words, files)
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
@click.option("--with-version", is_flag=True, help="Print the row's version and expiry too.")
@click.option("--field", metavar="NAME", help="Print only this field; text and bytes as they are.")
@with_session
def get(
    session: Session, name: str, key: list[str], stale: bool, with_version: bool, field: str | None
) -> None:
    """Print a row. Exits with 3 if there is none.

    \b
    Examples:
      shardkv get users ada
      shardkv get weather JFK 2013-01-01T06:00Z --json
      shardkv get users ada --field photo > ada.jpg
    """
    if with_version and field is not None:
        raise click.UsageError("Give --field or --with-version, not both.")
    table = session.db.table(name)
    row = table.get(parse_key(table.schema, key), stale=stale)
    if row is None:
        raise NotFound(f"there is no row ({describe_key(key)}) in table {name!r}")
    if field is not None:
        if field not in row:
            raise NotFound(f"the row has no field {field!r}")
        _print_field(session, row[field], is_key=field in table.schema.names)
    elif session.rows_as_json:
        fields = row_for_json(table.schema, row)
        described = {"row": fields, "version": row.version, **_expiry_for_json(row)}
        print_json(described if with_version else fields)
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
@click.option(
    "--set", "sets", multiple=True, metavar="FIELD", help="name=text, name:=json or JSON."
)
@_file_option
@click.option("--add", multiple=True, metavar="name=number", help="Add to a number.")
@click.option("--remove", multiple=True, metavar="name", help="Take a field away.")
@click.option("--upsert", is_flag=True, help="Make the row if there is none.")
@ttl_option
@_write_options
@with_session
def update(
    session: Session,
    name: str,
    key: list[str],
    sets: list[str],
    files: list[str],
    add: list[str],
    remove: list[str],
    **options: Any,
) -> None:
    """Change some fields of a row, atomically.

    \b
    Examples:
      shardkv update users ada --set city=London --remove nickname
      shardkv update counters visits --add n=1 --upsert
      shardkv update sessions 4f9a --ttl 30m
    """
    if not (sets or files or add or remove or options["ttl"] is not None):
        raise click.UsageError("Say what to change, with --set, --file, --add, --remove or --ttl.")
    table = session.db.table(name)
    row = table.update(
        parse_key(table.schema, key),
        set=parse_fields(sets, files, table.record.live_indexes),
        add=parse_additions(add),
        remove=remove,
        **options,
    )
    if session.rows_as_json:
        print_json(
            {
                "version": row.version,
                "row": row_for_json(table.schema, row),
                **_expiry_for_json(row),
            }
        )
    else:
        print_row(row)
        note(f"stored as version {row.version}{_expiry(row)}")


@click.command(cls=KeyCommand)
@table_and_key
@_write_options
@with_session
def delete(session: Session, name: str, key: list[str], **options: Any) -> None:
    """Delete a row. Succeeds if there is none.

    \b
    Examples:
      shardkv delete users ada
      shardkv delete users ada --if-version 7
    """
    table = session.db.table(name)
    table.delete(parse_key(table.schema, key), **options)
    if session.json:
        print_json({"ok": True})
