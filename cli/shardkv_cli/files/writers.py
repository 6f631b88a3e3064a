"""Rows as JSON Lines, which is exact, and as CSV, which is for spreadsheets."""

import gzip
import os
import pickle
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import IO, Any

from shardkv_cli.files.cells.guard import guard, sign
from shardkv_cli.terminal import printable
from shardkv_cli.values import as_text, dump_json, row_for_json
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest

Rows = Iterable[Mapping[str, Any]]

# Any separator, since a spreadsheet may split at others than the one that was meant.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^ ')
_SPREADSHEET_DIGITS = 15
_CHUNK_BYTES = 256 << 10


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
    opener = gzip.open if name.lower().endswith(".gz") else open
    try:
        file = opener(draft, "wt", encoding="utf-8", newline="")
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
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def spooled(items: Iterable[Any]) -> Iterator[Iterator[list[Any]]]:
    """Take every item, since the last may bring a new column, and give them back in chunks."""

    def chunks(end: int) -> Iterator[list[Any]]:
        while (start := spool.tell()) < end:
            chunk = []
            while spool.tell() < min(end, start + _CHUNK_BYTES):
                chunk.append(pickle.load(spool))
            yield chunk

    with tempfile.TemporaryFile() as spool:
        spool.writelines(map(pickle.dumps, items))
        end = spool.tell()
        spool.seek(0)
        yield chunks(end)


def write_json(file: IO[str], schema: Schema, rows: Rows, *, array: bool) -> None:
    lines = (dump_json(row_for_json(schema, row)) for row in rows)
    if array:
        file.write(f"[\n{next(lines, '')}")
    file.writelines(f",\n{line}" if array else f"{line}\n" for line in lines)
    file.write("\n]\n" if array else "")


@dataclass
class CsvWriter:
    delimiter: str = ","
    verbatim: bool = False  # For programs: no guards, and no byte-order mark.
    may_mark: bool = False  # Excel reads UTF-8 only behind a byte-order mark.

    guarded: int = 0  # Cells that gained an apostrophe.
    long_numbers: int = 0  # Cells that a spreadsheet would round.

    def write(self, file: IO[str], rows: Rows, first: Iterable[str]) -> None:
        show = printable if file.isatty() else str
        names, all_ascii, spans_lines = dict.fromkeys(first), True, False

        def line_of(row: Mapping[str, Any]) -> tuple[str, int]:
            nonlocal all_ascii, spans_lines
            names.update(dict.fromkeys(row))
            line = self._line(show(self._cell(row.get(name))) for name in names)
            all_ascii = all_ascii and line.isascii()
            spans_lines = spans_lines or "\n" in line or "\r" in line
            return line, len(names)

        with spooled(map(line_of, rows)) as chunks:
            header = self._line(show(self._cell(name)) for name in names)
            if (self.guarded or spans_lines) and not self.verbatim:  # Or `import` would ask.
                header = sign(header)
            mark = self.may_mark and not self.verbatim and not (all_ascii and header.isascii())
            file.write(f"\ufeff{header}\r\n" if mark else f"{header}\r\n")
            for line, width in chain.from_iterable(chunks):
                file.write(f"{line}{self.delimiter * (len(names) - max(width, 1))}\r\n")

    def _line(self, cells: Iterable[str]) -> str:
        quoted = ('"' + c.replace('"', '""') + '"' if _NEEDS_QUOTES.search(c) else c for c in cells)
        return self.delimiter.join(quoted)

    def _cell(self, value: Any) -> str:
        if value is None:
            return ""
        value = sorted(value) if type(value) is set else value
        text = str(value) if type(value) in (str, int) else as_text(value)
        if type(value) in (int, Decimal):
            self.long_numbers += len(text.replace(".", "").lstrip("-0")) > _SPREADSHEET_DIGITS
            return text
        if self.verbatim or (isinstance(value, float) and text != "-inf"):
            return text
        safe = guard(text)
        self.guarded += safe != text
        return safe
