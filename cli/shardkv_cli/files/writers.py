"""Rows as JSON Lines, which is exact, and as CSV, which is for spreadsheets."""

import csv
import gzip
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardkv_cli.terminal import printable
from shardkv_cli.values import as_text, dump_json, row_for_json
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.schema import Schema

Rows = Iterable[Mapping[str, Any]]

_FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def open_target(name: str) -> Iterator[IO[str]]:
    """`-` is standard output. A file is replaced only once the new one is whole."""
    if name in ("-", "/dev/stdout"):
        yield sys.stdout
        return
    path = Path(name)
    in_place = path.exists() and not path.is_file()  # A pipe or a device.
    path = path if in_place else path.resolve()
    draft = path if in_place else path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        file = (gzip.open if name.endswith(".gz") else open)(
            draft, "wt", encoding="utf-8", newline=""
        )
    except OSError as error:
        raise InvalidRequest(f"cannot write {name}: {error.strerror}") from None
    if in_place:
        with file:
            yield file
        return
    try:
        with file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_jsonl(file: IO[str], schema: Schema, rows: Rows) -> int:
    count = 0
    for row in rows:
        file.write(dump_json(row_for_json(schema, row)) + "\n")
        count += 1
    return count


def write_csv(file: IO[str], schema: Schema, rows: Rows, delimiter: str = ",") -> int:
    """The last row may bring a new column, so the rows wait in a temporary file for the header."""
    show = printable if file.isatty() else str
    names, count = dict.fromkeys(schema.names), 0
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            names |= dict.fromkeys(row)
            pickle.dump({name: show(_cell(value)) for name, value in row.items()}, spool)
            count += 1
        spool.seek(0)
        writer = csv.DictWriter(file, list(names), delimiter=delimiter)
        writer.writerow({name: show(_cell(name)) for name in names})
        writer.writerows(pickle.load(spool) for _ in range(count))
    return count


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else as_text(value)
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
