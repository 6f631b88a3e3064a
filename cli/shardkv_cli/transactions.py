"""A transaction as a file: a JSON object for each write, with the options of the Python call."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from shardkv.values import CheckOptions, DeleteOptions, PutOptions, UpdateOptions
from shardkv_cli.changes import json_changes
from shardkv_cli.fields import indexed_columns, with_decimals
from shardkv_cli.files.objects import load_object
from shardkv_cli.filters.checks import Filter
from shardkv_cli.filters.parsing import parse_filter
from shardkv_cli.moments import parse_expiry
from shardkv_cli.values import dump_json, key_value, parse_key, read_number, tagged
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import InvalidRequest

if TYPE_CHECKING:
    from shardkv import Database, Table, Transaction

# What each acts on, and its options.
_OPS = {
    "put": ("row", PutOptions),
    "update": ("key", UpdateOptions),
    "delete": ("key", DeleteOptions),
    "check": ("key", CheckOptions),
}
_MAPPING = ((dict,), "an object")
_FLAG = ((bool,), "true or false")
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "table": ((str,), "a table's name"),
    **dict.fromkeys(("row", "set", "add", "append", "discard", "default"), _MAPPING),
    **dict.fromkeys(("if_absent", "upsert"), _FLAG),
    "remove": ((str, list), "a list of fields"),
    "if_version": ((int,), "a whole number"),
    "where": ((str, list), 'a filter such as "stock>=1", or a list such as [["stock", ">=", 1]]'),
    "ttl": ((str, int, float, Decimal, datetime), 'seconds, or text such as "30d"'),
}


@dataclass(frozen=True)
class Added:
    """What it takes to explain why a write failed."""

    schema: Schema
    filter: Filter


def add_write(db: Database, transaction: Transaction, record: str) -> Added:
    given, written = load_object(record, read_number, "a write"), load_object(record, str)
    op = _checked_op(given)
    # A null option is one that is left out, as None is in Python.
    options = {name: value for name, value in given.items() if value is not None}
    del options["op"]
    table = db.table(options.pop("table"))
    subject = _row(table, options, written) if op == "put" else _key(table, options.pop("key"))
    where = Filter()
    if options.get("where") in ("", []):
        raise InvalidRequest('"where" is empty: give a condition, or leave it out')
    if isinstance(options.get("where"), str):
        where = parse_filter([options["where"]])
        options["where"] = where.guarded
    if "ttl" in options:
        options["ttl"] = parse_expiry(options["ttl"])
    options |= json_changes(options, written, table.record.live_indexes)
    getattr(transaction, op)(table, subject, **options)
    return Added(table.schema, where)


def _checked_op(given: dict[str, Any]) -> str:
    op = given.get("op")
    if not isinstance(op, str) or op.lower() not in _OPS:
        found = "is missing" if op is None else f"is {_shown(op)}"
        misspelt = next((name for name in given if name.strip().lower() == "op" != name), None)
        hint = f", and {misspelt!r} is another name" if misspelt and op is None else ""
        raise InvalidRequest(f'"op" {found}{hint}: give put, update, delete or check')
    op = op.lower()
    subject, options = _OPS[op]
    names = ["op", "table", subject, *options.__annotations__]
    for name, value in given.items():
        if name not in names:
            hint = did_you_mean(name.lower(), names) or f"; it takes {', '.join(names[1:])}"
            raise InvalidRequest(f"{op} has no option {reprlib.repr(name)}{hint}")
        # A null condition is far likelier a script's unset variable than a wish for none.
        may_be_null = name not in ("where", "if_version", "if_absent")
        types, wanted = _TYPES.get(name, ((type(value),), ""))
        if type(value) not in types and not (value is None and may_be_null):
            raise InvalidRequest(f'"{name}" must be {wanted}, not {_shown(value)}')
    for name in ("table", subject):
        if given.get(name) is None:
            raise InvalidRequest(f'{op} needs "{name}"')
    return op


def _shown(value: Any) -> str:
    text = dump_json(tagged(value))
    return text if len(text) <= 40 else f"{text[:37]}..."


def _row(table: Table, options: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    typed = {column.name: column for column in indexed_columns(table.record.live_indexes)}
    row, schema = with_decimals(options.pop("row"), written["row"], typed.get), table.schema
    key = map(key_value, schema.columns, schema.key_of(row))
    return row | dict(zip(schema.names, key, strict=True))


def _key(table: Table, key: Any) -> tuple[Any, ...]:
    """One value, a list of them, or an object of the key columns."""
    schema = table.schema
    if isinstance(key, dict):
        if extra := [name for name in key if name not in schema.names]:
            columns = ", ".join(schema.names)
            raise InvalidRequest(f"{reprlib.repr(extra[0])} is not in the key, which is {columns}")
        key = list(schema.key_of(key))
    return parse_key(schema, key if isinstance(key, list) else [key])
