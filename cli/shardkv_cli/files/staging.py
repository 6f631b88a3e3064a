"""Checking a whole file before any of it is written."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from shardkv_cli.files.delimited import DelimitedReader
from shardkv_cli.files.readers import JsonLinesReader, Reader, ReadOptions
from shardkv_cli.files.source import Source, suffix_of
from shardkv_cli.values import describe_key
from shardkv_proto.errors import Error, InvalidRequest
from shardkv_proto.rows import decode_fields, encode_row
from shardkv_proto.schema import Schema


def open_reader(source: Source, options: ReadOptions, format: str | None = None) -> Reader:
    format = format or _format_of(source, options)
    if format == "jsonl":
        return JsonLinesReader(source, options)
    return DelimitedReader(source, options, options.delimiter or {"csv": ",", "tsv": "\t"}[format])


def _format_of(source: Source, options: ReadOptions) -> str:
    """By the name, or else by the first line, which is all that a pipe has."""
    suffix = suffix_of(source.name)
    if suffix in ("jsonl", "ndjson", "json"):
        return "jsonl"
    with source.lines() as lines:
        first = next((line for line in lines if line.strip()), "")
    if suffix not in ("csv", "tsv") and not options.delimiter and first.lstrip()[:1] in "{[":
        return "jsonl"
    return "tsv" if suffix == "tsv" or "\t" in first else "csv"


@dataclass(frozen=True)
class Staged:
    count: int
    rows: Iterator[dict[str, Any]]


@contextmanager
def stage(source: Source, reader: Reader, schema: Schema) -> Iterator[Staged]:
    """Check every row, and keep them all in a temporary file, which also finds repeated keys."""
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as store:
            store.execute("CREATE TABLE rows (line INTEGER PRIMARY KEY, position UNIQUE, body)")
            with closing(reader.records()) as records:
                for line, record in records:
                    try:
                        _add(store, schema, line, reader.row(record))
                    except InvalidRequest as error:
                        raise source.problem(line, error) from None
            bodies = store.execute("SELECT body FROM rows ORDER BY line")
            yield Staged(store.total_changes, (decode_fields(body) for (body,) in bodies))
    except sqlite3.OperationalError as error:
        raise Error(f"cannot keep the checked rows in the temporary directory: {error}") from None


def _add(store: sqlite3.Connection, schema: Schema, line: int, row: dict[str, Any]) -> None:
    position, body = encode_row(schema, row)
    try:
        store.execute("INSERT INTO rows VALUES (?, ?, ?)", (line, position, body))
    except sqlite3.IntegrityError:
        (first,) = store.execute("SELECT line FROM rows WHERE position = ?", [position]).fetchone()
        key = describe_key(schema.key_of(row))
        raise InvalidRequest(
            f"the key ({key}) is on line {first} too, and one row would replace the other"
        ) from None
