"""CSV and TSV, whose first row names the columns and whose cells have no types of their own."""

import csv
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from decimal import Decimal
from functools import partial
from typing import Any

from shardkv_cli.files.readers import ReadOptions
from shardkv_cli.files.source import LINE_CHARACTERS_MAX, Source
from shardkv_cli.terminal import counted
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, INT_MIN
from shardkv_proto.text import parse_text

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
# An exponent needs a point or a sign beside it: 12E3 is more often a code than 12,000.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][+-]?[0-9]{1,3})?|[eE][+-][0-9]{1,3})|-0")
# Such as 1,200 or (0.25) or $5: kept as text, but the user is told.
_LIKE_A_NUMBER = re.compile(r"[-+(.$€£\u2212]*\d[\d\s,.'\uff0e]*[-)%€]?")
_SAFE_DIGITS = 15  # A float keeps any number of this many digits.


def number_types(cell: str) -> set[str]:
    """The types that would keep every digit of a cell, if it is a plain number."""
    if _INTEGER.fullmatch(cell):
        number = int(cell)
        if not INT_MIN <= number <= INT_MAX:
            return set()
        return {"int", "float"} if float(number) == number else {"int"}
    if not _DECIMAL.fullmatch(cell):
        return set()
    if len(cell) <= _SAFE_DIGITS and "e" not in cell.lower():
        return {"float"}
    written = Decimal(cell)
    kept = Decimal(f"{float(cell):.{len(written.as_tuple().digits) - 1}e}")
    return {"float"} if written in (kept, Decimal(repr(float(cell)))) else set()


class _Guess:
    """The type of one column, narrowed by each filled cell."""

    _REMEMBERED_MAX = 4096

    def __init__(self) -> None:
        self.possible = {"int", "float"}
        self.seen: set[str] = set()  # Most cells repeat, and need no second look.
        self.numbers = self.texts = 0
        self.first_text = ""

    def add(self, line: int, cell: str) -> None:
        if len(self.seen) < self._REMEMBERED_MAX and len(cell) < 64:
            self.seen.add(cell)
        if not (cell := cell.strip()):
            return
        types = number_types(cell)
        if types or _LIKE_A_NUMBER.fullmatch(cell):
            self.numbers += 1
        else:
            self.texts += 1
        self.possible &= types
        if not self.possible and not self.first_text:
            self.first_text = f"line {line} has {reprlib.repr(cell)}"

    @property
    def type(self) -> str:
        if not self.numbers or not self.possible:
            return "str"
        return "int" if "int" in self.possible else "float"


class DelimitedReader:
    def __init__(self, source: Source, options: ReadOptions, delimiter: str) -> None:
        csv.field_size_limit(LINE_CHARACTERS_MAX)
        self._source = source
        self._options = options
        self._delimiter = delimiter
        self._spaced = False
        self.notes: list[str] = []
        self._names = self._read_header()
        self.types = self._choose_types()
        self._columns = [(name, self._parser(name)) for name in self._names]

    def records(self, activity: str = "checking") -> Generator[tuple[int, list[str]], None, None]:
        with closing(self._all_records(activity)) as records:
            next(records)
            yield from records

    def row(self, record: list[str]) -> dict[str, Any]:
        if len(record) != len(self._names):
            raise InvalidRequest(
                f"it has {counted(len(record), 'cell')}, but the header has {len(self._names)}"
            )
        if len(record) > 1 and record == self._names:
            raise InvalidRequest("it repeats the header")
        row = {}
        for number, (name, parse) in enumerate(self._columns, 1):
            try:
                row[name] = parse(record[number - 1])
            except InvalidRequest as error:
                column = repr(name) if name else number
                raise InvalidRequest(f"column {column}: {error}") from None
        row.pop("", None)
        return row

    def _all_records(self, activity: str) -> Generator[tuple[int, list[str]], None, None]:
        with self._source.lines(activity) as lines:
            reader = csv.reader(
                lines, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True
            )
            line = 1
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise self._source.problem(line, f"its quotes do not pair up ({error})") from None

    def _read_header(self) -> list[str]:
        with closing(self._all_records("")) as records:
            line, cells = next(records, (0, []))
        if not cells:
            raise InvalidRequest(f"{self._source.name} is empty")
        if not self._spaced and cells[1:] and all(cell.startswith(" ") for cell in cells[1:]):
            self._spaced = True  # As in "id, name": the space belongs to the separator.
            return self._read_header()
        names = [cell.strip() for cell in cells]
        for name in (*self._options.keys, *self._options.types):
            if name not in names:
                raise self._source.problem(line, self._explain_missing(name, names))
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise self._source.problem(line, f"the header names column {twice[0]!r} twice")
        return names

    def _explain_missing(self, name: str, names: list[str]) -> str:
        missing = f"the header has no column {name!r}"
        if alike := [other for other in names if other.casefold() == name.casefold()]:
            return f"{missing}, only {alike[0]!r}, and case matters"
        if len(names) == 1 and (other := re.search(r"[,;|\t]", names[0])):
            return f"{missing}; if {other[0]!r} separates the cells, give --delimiter {other[0]!r}"
        return f"{missing}; the first row must name the columns, and it is {reprlib.repr(names)}"

    def _choose_types(self) -> dict[str, str]:
        given = {**self._options.keys, **self._options.types}
        guesses = {i: _Guess() for i, name in enumerate(self._names) if name and name not in given}
        for guess in guesses.values():
            guess.seen |= self._options.nulls
        for line, cells in self.records("reading"):
            if len(cells) == len(self._names):
                for index, guess in guesses.items():
                    if cells[index] not in guess.seen:
                        guess.add(line, cells[index])
        for index, guess in guesses.items():
            name = self._names[index]
            given[name] = guess.type
            if guess.first_text and guess.numbers >= guess.texts:
                self.notes.append(
                    f"column {name!r} stays text: {guess.first_text}, which is no plain number "
                    "(see --null and --type)"
                )
        return {name: given[name] for name in self._names if name}

    def _parser(self, name: str) -> Callable[[str], Any]:
        if not name:
            return _unnamed
        nulls, type_name = self._options.nulls, self.types[name]
        parse = partial(parse_text, type_name)
        if name in self._options.keys:
            return lambda cell: _no_key(cell) if not cell or cell in nulls else parse(cell)
        if type_name == "str":
            return lambda cell: None if cell in nulls else cell
        return lambda cell: None if cell in nulls or not cell.strip() else parse(cell)


def _unnamed(cell: str) -> None:
    if cell.strip():
        raise InvalidRequest(f"it holds {reprlib.repr(cell)}, but the header gives it no name")


def _no_key(cell: str) -> None:
    raise InvalidRequest(f"it is part of the key, so it cannot be {'null' if cell else 'empty'}")
