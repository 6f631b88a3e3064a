"""CSV and TSV, whose cells have no types of their own.

The file is read twice: once to choose each column's type, and once for the rows. Most cells repeat,
so both readings remember the latest cells of each column, and look only at new ones.
"""

import re
import reprlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice, tee
from operator import getitem
from typing import Any

from shardkv_cli.files.cells import numbers
from shardkv_cli.files.cells.columns import Column, Conventions, UntypedColumn
from shardkv_cli.files.cells.guard import unguard
from shardkv_cli.files.dialects import EMPTY, POSTGRES, Record, split
from shardkv_cli.files.layout import CsvLayout
from shardkv_cli.files.readers import Ambiguous, ReadOptions, Records
from shardkv_cli.files.source import Source
from shardkv_cli.terminal import counted
from shardkv_proto.errors import InvalidRequest

_REMEMBERED_CELLS_MAX = 150_000  # Over all columns.
_REMEMBERED_CHARACTERS_MAX = 64
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|summe|gesamt|sum:?", re.IGNORECASE)
_FOOTER = re.compile(r"```|\([0-9]+ rows?( affected)?\)")
_LINE_BREAK = re.compile(r"\r\n?|\n")
_NULL_ADVICE = r"--quoting postgres-text reads PostgreSQL's COPY, and --null '\N' only its null"


class _Memo(dict[str, Any]):
    """A function of a cell, looked up without a call when the cell was seen lately."""

    def __init__(self, function: Callable[[str], Any], columns: int) -> None:
        self._function = function
        self._size_max = _REMEMBERED_CELLS_MAX // columns

    def __missing__(self, cell: str) -> Any:
        value = self._function(cell)
        if len(cell) <= _REMEMBERED_CHARACTERS_MAX:
            if len(self) >= self._size_max:
                self.clear()
            self[cell] = value
        return value


class DelimitedReader:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._nulls = options.nulls | {""} if options.quoting in POSTGRES else options.nulls
        self._layout = layout = CsvLayout(source, options)
        self._remarks: dict[tuple[str, str], str] = {}  # The first of each kind in each column.
        self._line = 0  # The one being surveyed.
        conventions = Conventions(options, lambda: None, layout.delimiter)  # Surveyed below.
        columns = [
            (Column if name in options.known else UntypedColumn)(name, conventions)
            for name in layout.names[: layout.named]
        ]
        self._keys = {i: column for i, column in enumerate(columns) if column.name in options.keys}
        self._unnamed = [i for i in range(max(layout.widths)) if not any(layout.names[i : i + 1])]
        self._survey(columns)
        advice = [column.choose() for column in columns if isinstance(column, UntypedColumn)]
        self._parsers = [_Memo(partial(self._parse, each), len(columns)) for each in columns]
        self.heading = self.text(layout.header)
        self.types = {column.name: column.type for column in columns if column.name}
        # They are about text, and the first of each kind is enough.
        found = reversed(self._remarks.items())
        remarks = {kind: remark for (name, kind), remark in found if self.types[name] == "str"}
        self.notes = [*layout.notes, *filter(None, advice), *remarks.values()]

    def records(self, activity: str = "") -> Records:
        options, layout = self._options, self._layout
        dialect = {"delimiter": layout.delimiter, "skipinitialspace": layout.spaced, "strict": True}
        with self._source.lines(activity) as lines:
            rest = islice(lines, layout.header.line - 1, None)
            records = split(self._source, rest, layout.header.line, options.quoting, **dialect)
            body: Iterator[Record] = islice(map(self._unjoined, records), 1, None)
            if options.footer_rows:
                behind, ahead = tee(body)
                body = (next(behind) for _ in islice(ahead, options.footer_rows, None))
            for record in islice(body, options.rows_max):
                yield f"line {record.line}", record

    def row(self, record: Record) -> dict[str, Any]:
        self._check_shape(record.cells)
        row = dict(zip(self._layout.names, map(getitem, self._parsers, record.cells), strict=False))
        row.pop("", None)
        return row

    def text(self, record: Record) -> str:
        return f"{record.text}\r\n"

    def _check_shape(self, cells: list[str]) -> None:
        header = self._layout.header.cells
        if len(cells) not in self._layout.widths:
            raise InvalidRequest(
                f"it has {counted(len(cells), 'cell')}, but the header has {len(header)}"
            )
        for index in self._unnamed:
            if index < len(cells) and cells[index].strip():
                held = f"column {index + 1}: it holds {reprlib.repr(cells[index])}"
                raise InvalidRequest(f"{held}, but the header gives it no name")
        if cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:] != []:
            raise InvalidRequest("it repeats the header")

    def _unjoined(self, record: Record) -> Record:
        """Two stray quotes would make one cell of all the rows between them."""
        spans_lines = "\n" in record.text or "\r" in record.text
        if not spans_lines or self._options.quoting or self._layout.is_export:
            return record
        delimiter = self._layout.delimiter
        texts = (c if _LINE_BREAK.search(c) else c.replace(delimiter, " ") for c in record.cells)
        first, *later = (each.split(delimiter) for each in _LINE_BREAK.split(delimiter.join(texts)))
        votes = [len(first) >= self._layout.named]
        votes += [self._looks_like_a_row(each) for each in later if any(map(str.strip, each))]
        if sum(votes) > max(1, len(votes) / 2):
            raise self._source.problem(
                record.line,
                f"quotes join it to line {record.line + len(later)}, though these lines look like "
                "rows; if they are, mend the quotes or give --quoting none, and if they are one "
                "row, give --quoting double",
            )
        return record

    def _looks_like_a_row(self, cells: list[str]) -> bool:
        if len(cells) not in self._layout.widths:
            return False
        try:
            for index, column in self._keys.items():
                column.read(cells[index])
        except InvalidRequest as error:
            return isinstance(error, Ambiguous)
        return True

    def _survey(self, columns: list[Column]) -> None:
        """Show the columns their cells, leaving out rows that are bad whatever the types."""
        surveyors = [_Memo(partial(self._show, each), len(columns)) for each in columns]
        count = 0
        with closing(self.records("reading")) as records:
            for _, (self._line, cells, _) in records:
                count += 1
                try:
                    self._check_shape(cells)
                except InvalidRequest:
                    continue
                if all(map(cells.__getitem__, self._keys)):
                    deque(map(getitem, surveyors, cells), maxlen=0)
        whole = count != self._options.rows_max
        if count > 1 and whole and self._options.footer_rows is None and _is_footer(cells):
            raise self._source.problem(
                self._line,
                "it looks like a footer or a row of totals; give --footer-rows 1 to leave it out, "
                "or --footer-rows 0 if it is data",
            )

    def _show(self, column: Column, cell: str) -> None:
        options, layout, text = self._options, self._layout, cell.strip()
        if not text or text in self._nulls or cell in self._nulls:
            return
        column.survey(text.strip(EMPTY), self._line)
        if text != cell and not options.trim:
            self._remark(column, cell, "in text, spaces are kept; --trim removes them")
        if layout.has_guards and unguard(cell, True, column.name) != cell:
            self._remark(column, cell, "the ' was taken off; --verbatim keeps it")
        if cell == r"\N" and not (options.quoting in POSTGRES or layout.is_export):
            if layout.delimiter == "\t" and not options.quoting:  # Other cells may have escapes.
                advice = f"{_NULL_ADVICE}; with --quoting double it is text"
                raise self._source.problem(self._line, rf"column {column.name!r} has \N: {advice}")
            self._remark(column, cell, r"it stays text; --null '\N' makes it null")

    def _remark(self, column: Column, cell: str, remark: str) -> None:
        place = f"line {self._line}, column {column.name!r} has {reprlib.repr(cell)}"
        self._remarks.setdefault((column.name, remark), f"{place}: {remark}")

    def _parse(self, column: Column, cell: str) -> Any:
        is_text = column.type == "str"
        text = cell if is_text and not self._options.trim else cell.strip()
        null = text in self._nulls or cell in self._nulls
        if column.name in self._options.keys and (null or not text):
            problem = f"it is part of the key, so it cannot be {'null' if text else 'empty'}"
            raise InvalidRequest(f"column {column.name!r}: {problem}")
        if null or not (text or is_text):
            return None
        has_guards = self._layout.has_guards if is_text else True  # No other type holds a '.
        return column.read(unguard(text.strip(EMPTY), has_guards, column.name))


def _is_footer(cells: list[str]) -> bool:
    label, *rest = filter(None, map(str.strip, cells))
    if not rest:
        return bool(_FOOTER.fullmatch(label))
    return bool(_TOTAL.fullmatch(label)) and all(map(numbers.readings, rest))
