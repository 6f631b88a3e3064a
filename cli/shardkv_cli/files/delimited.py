"""CSV and TSV, whose cells have no types of their own.

The file is read twice: once to choose each column's type, and once for the rows. Most cells repeat,
so both readings remember the latest cells of each column, and look only at new ones.
"""

import csv
import io
import re
import reprlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from operator import getitem
from typing import Any

from shardkv_cli.files.cells import numbers
from shardkv_cli.files.cells.columns import Conventions, TypedColumn, UntypedColumn
from shardkv_cli.files.cells.guard import unguard
from shardkv_cli.files.layout import Record, find_layout
from shardkv_cli.files.readers import Ambiguous, ReadOptions, Records
from shardkv_cli.files.source import LINE_CHARACTERS_MAX, TOO_LONG, Source
from shardkv_cli.terminal import counted
from shardkv_proto.errors import InvalidRequest

_REMEMBERED_CELLS_MAX = 150_000  # Over all columns.
_REMEMBERED_CHARACTERS_MAX = 64
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|summe|gesamt|sum:?", re.IGNORECASE)
_FOOTER = re.compile(r"```|\([0-9]+ rows?( affected)?\)")
_LINE_BREAK = re.compile(r"\r\n?|\n")


class _Memo(dict[str, Any]):
    """A function of a cell, looked up without a call when the cell was seen lately."""

    def __init__(self, function: Callable[[str], Any], size_max: int) -> None:
        self._function = function
        self._size_max = size_max

    def __missing__(self, cell: str) -> Any:
        value = self._function(cell)
        if len(cell) <= _REMEMBERED_CHARACTERS_MAX:
            if len(self) >= self._size_max:
                self.clear()
            self[cell] = value
        return value


class DelimitedReader:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        csv.field_size_limit(LINE_CHARACTERS_MAX)
        self._source = source
        self._options = options
        self._layout = layout = find_layout(source, options)
        self._names = layout.names
        self._named = max(index for index, name in enumerate(layout.names, 1) if name)
        self._remarks: dict[str, str] = {}  # The first of each kind.
        self._line = 0  # The one being surveyed.
        self.heading = self.text(layout.header)
        self.notes = list(layout.notes)
        self.types: dict[str, str] = {}

        conventions = Conventions(options, delimiter=layout.dialect["delimiter"])
        known = options.known
        columns = [
            TypedColumn(name, known[name], conventions)
            if name in known
            else UntypedColumn(name, conventions)
            for name in self._names[: self._named]
        ]
        self._keys = {
            index: column
            for index, column in enumerate(columns)
            if isinstance(column, TypedColumn) and column.name in options.keys
        }
        self._survey(columns)
        self._parsers = self._memos([self._parser(*each) for each in enumerate(columns, 1)])
        self.notes += self._remarks.values()

    def records(self, activity: str = "") -> Records:
        with closing(self._body(activity)) as records:
            for line, cells in records:
                yield f"line {line}", cells

    def row(self, record: list[str]) -> dict[str, Any]:
        self._check_shape(record)
        row = dict(zip(self._names, map(getitem, self._parsers, record), strict=False))
        row.pop("", None)
        return row

    def text(self, record: list[str]) -> str:
        file = io.StringIO()
        csv.writer(file, **self._layout.dialect).writerow(record)
        return file.getvalue()

    def _check_shape(self, cells: list[str]) -> None:
        if len(cells) not in self._layout.widths:
            raise InvalidRequest(
                f"it has {counted(len(cells), 'cell')}, but the header has {len(self._names)}"
            )
        if len(cells) > self._named:
            for number, cell in enumerate(cells[self._named :], self._named + 1):
                _unnamed(number, cell)
        header = self._layout.header
        if cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:] != []:
            raise InvalidRequest("it repeats the header")

    def _body(self, activity: str) -> Generator[Record, None, None]:
        with self._source.lines(activity) as lines:
            records: Iterator[Record] = islice(self._split(lines), 1, None)
            if self._options.footer_rows:
                records = _all_but_last(records, self._options.footer_rows)
            yield from islice(records, self._options.rows_max)

    def _split(self, lines: Iterator[str]) -> Iterator[Record]:
        first = line = self._layout.line
        reader = csv.reader(islice(lines, first - 1, None), strict=True, **self._layout.dialect)
        try:
            for cells in reader:
                if first + reader.line_num > line + 1:
                    self._check_joined_lines(line, cells)
                if any(map(str.strip, cells)):
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._source.problem(line, f"a quote is left open, or {TOO_LONG}") from None
            raise self._source.problem(
                line,
                f"its quotes do not pair up ({error}); give --quoting backslash if the file "
                'writes \\" for a quote, or --quoting none if quotes are ordinary characters',
            ) from None

    def _check_joined_lines(self, line: int, cells: list[str]) -> None:
        """Two stray quotes would make one cell of all the rows between them."""
        if self._options.quoting or self._layout.is_export:
            return
        delimiter = self._layout.dialect["delimiter"]
        texts = (c if _LINE_BREAK.search(c) else c.replace(delimiter, " ") for c in cells)
        lines = _LINE_BREAK.split(delimiter.join(texts))
        first, *later = (each.split(delimiter) for each in lines)
        votes = [len(first) >= self._named]
        votes += [self._looks_like_a_row(each) for each in later if any(map(str.strip, each))]
        if sum(votes) > max(1, len(votes) / 2):
            raise self._source.problem(
                line,
                f"quotes join it to line {line + len(later)}, though these lines look like rows; "
                "if they are, mend the quotes or give --quoting none, and if they are one row, "
                "give --quoting double",
            )

    def _looks_like_a_row(self, cells: list[str]) -> bool:
        if len(cells) not in self._layout.widths:
            return False
        try:
            for index, column in self._keys.items():
                column.read(cells[index])
        except InvalidRequest as error:
            return isinstance(error, Ambiguous)
        return True

    def _memos(self, functions: list[Callable[[str], Any]]) -> list[_Memo]:
        return [_Memo(each, _REMEMBERED_CELLS_MAX // len(functions)) for each in functions]

    def _survey(self, columns: list[TypedColumn | UntypedColumn]) -> None:
        """Show the columns their cells, leaving out rows that are bad whatever the types."""
        surveyors = self._memos(list(map(self._surveyor, columns)))
        count = 0
        cells: list[str] = []
        with closing(self._body("reading")) as records:
            for self._line, cells in records:
                count += 1
                try:
                    self._check_shape(cells)
                except InvalidRequest:
                    continue
                if all(map(cells.__getitem__, self._keys)):
                    deque(map(getitem, surveyors, cells), maxlen=0)
        whole = count != self._options.rows_max
        if count > 1 and whole and self._options.footer_rows is None and self._is_footer(cells):
            raise self._source.problem(
                self._line,
                "it looks like a footer or a row of totals; give --footer-rows 1 to leave it out, "
                "or --footer-rows 0 if it is data",
            )

    @staticmethod
    def _is_footer(cells: list[str]) -> bool:
        label, *rest = filter(None, map(str.strip, cells))
        if not rest:
            return bool(_FOOTER.fullmatch(label))
        return bool(_TOTAL.fullmatch(label)) and all(map(numbers.readings, rest))

    def _surveyor(self, column: TypedColumn | UntypedColumn) -> Callable[[str], None]:
        options = self._options

        def survey(cell: str) -> None:
            text = cell.strip()
            if not text or text in options.nulls or cell in options.nulls:
                return
            if isinstance(column, TypedColumn):
                column.survey(text)
            else:
                column.survey(self._line, text)
            if text != cell and not options.trim:
                self._remark(column.name, cell, "in text, spaces are kept; --trim removes them")
            if self._layout.has_guards and unguard(cell, True) != cell:
                self._remark(column.name, cell, "the ' was taken off; --verbatim keeps it")

        return survey

    def _remark(self, name: str, cell: str, remark: str) -> None:
        if remark not in self._remarks:
            place = f"line {self._line}, column {name!r}"
            self._remarks[remark] = f"{place} has {reprlib.repr(cell)}: {remark}"

    def _parser(self, number: int, column: TypedColumn | UntypedColumn) -> Callable[[str], Any]:
        name, options = column.name, self._options
        if not name:
            return lambda cell: _unnamed(number, cell)
        read = self._reading(column)
        is_text = self.types[name] == "str"
        has_guards = self._layout.has_guards if is_text else True  # No other type holds a '.

        def parse(cell: str) -> Any:
            text = cell if is_text and not options.trim else cell.strip()
            null = text in options.nulls or cell in options.nulls
            if name in options.keys and (null or not text):
                raise InvalidRequest(
                    f"column {name!r}: it is part of the key, so it cannot be "
                    f"{'null' if text else 'empty'}"
                )
            if null or not (text or is_text):
                return None
            try:
                text = unguard(text, has_guards)
            except Ambiguous as error:
                raise Ambiguous(f"column {name!r}: {error}") from None
            return read(text)

        return parse

    def _reading(self, column: TypedColumn | UntypedColumn) -> Callable[[str], Any]:
        if isinstance(column, TypedColumn):
            self.types[column.name] = column.type
            return column.read
        type_name, mark, note = column.choose()
        self.types[column.name] = type_name
        self.notes += [note] if note else []
        if type_name == "str":
            return str
        convert = int if type_name == "int" else float
        return lambda text: convert(numbers.reading(text, mark))


def _unnamed(number: int, cell: str) -> None:
    if cell.strip():
        raise InvalidRequest(
            f"column {number}: it holds {reprlib.repr(cell)}, but the header gives it no name"
        )


def _all_but_last(records: Iterator[Record], count: int) -> Iterator[Record]:
    held = deque(islice(records, count))
    for record in records:
        held.append(record)
        yield held.popleft()
