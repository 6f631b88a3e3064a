"""Reading cells as their column's type, and choosing a type for columns that have none.

A cell such as 03/04/2024 or 1.234 has two readings. An option settles it, or else the cells that
have only one: first those of its column, then those of the whole file. Nothing is guessed.
"""

import re
import reprlib
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Any
from uuid import UUID

from shardkv_cli.files.cells import dates, numbers
from shardkv_cli.files.readers import Ambiguous, ReadOptions
from shardkv_cli.values import as_type
from shardkv_proto.encoding.text import parse_text
from shardkv_proto.errors import InvalidRequest

_SMALL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_SMALL_NUMBER = re.compile(r"-?(?!.{16})(0|[1-9][0-9]*)(\.[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_LIKE_A_NUMBER = re.compile(r"[-+(.$€£¥\u2212]{0,3}\d[\d\s,.'\uff0e]*( ?[-)%€]| [a-zA-Z]{1,3})?")
_IDENTIFIER = re.compile(r"[+0][0-9]+")
_NULL_MARKER = re.compile(r"\D{1,8}|#[A-Z/0]+!")  # Such as n/a or #DIV/0!
_BOOLS = {"true": True, "t": True, "yes": True, "y": True, "1": True}
_BOOLS |= {"false": False, "f": False, "no": False, "n": False, "0": False}
_DOUBT = "?"  # Between commas or tabs, 1,5 may be a list, so it casts doubt and settles nothing.
_PREFERRED = ("int", "str", "float", "decimal")
_LOOKS_MAX = 200  # The distinct cells that decide what a text column looks like.
_EXACT_INT_MAX = 1 << 53


class Conventions:
    """The decimal mark and the order of dates, as far as a file's cells show them."""

    def __init__(self, options: ReadOptions, survey: Callable[[], None], delimiter: str) -> None:
        """`survey` is called once, at the first doubt, to show every cell to its column."""
        self.options = options
        self.semicolons = delimiter == ";"  # What spreadsheets save where decimals have commas.
        self.shown: dict[str, set[str]] = {}  # By column.
        self._survey = cache(survey)

    def settle(self, column: str, choices: Collection[str], usual: str = "") -> str | None:
        self._survey()
        shown = self.shown[column].intersection(choices)
        shown = shown or set(usual).union(*self.shown.values()).intersection(choices)
        return shown.pop() if len(shown) == 1 else None


class Column:
    """One whose type is known."""

    def __init__(self, name: str, conventions: Conventions) -> None:
        self.name = name
        self.type = conventions.options.known.get(name, "str")
        self._conventions = conventions
        self._dates = conventions.options.dates
        self._mark = conventions.options.decimal
        self._shown = conventions.shown.setdefault(name, set())

    def survey(self, text: str, line: int = 0) -> None:
        ways: Collection[str] = ()
        if self.type in numbers.TYPES and not text.isdigit():
            ways = numbers.readings(text)
        elif self.type == "timestamp" and not text[:4].isdigit():
            ways = dates.days(" ".join(text.split()))
        if len(ways) == 1:
            self._shown.update(ways)

    def read(self, value: Any) -> Any:
        """Text, or a value from a file that has types, as this column's type."""
        try:
            return self._parse(value) if isinstance(value, str) else self._convert(value)
        except ValueError as error:
            raise InvalidRequest(f"column {self.name!r}: {reprlib.repr(value)} {error}") from None
        except InvalidRequest as error:
            raise type(error)(f"column {self.name!r}: {error}") from None

    def _convert(self, value: Any) -> Any:
        match self.type, value:
            case _, bool():
                pass
            case "int", float() if value.is_integer() and abs(value) < _EXACT_INT_MAX:
                return int(value)
            case "int" | "float", Decimal():
                return numbers.convert(self.type, str(value))
            case "str", int() | Decimal() | UUID():
                return str(value)
            case "timestamp" | "bool", int() | float() | Decimal():
                return self._parse(str(value))
            case "uuid", bytes() if len(value) == len(UUID(int=0).bytes):
                return UUID(bytes=value)
        return as_type(self.type, value)

    def _parse(self, text: str) -> Any:
        if self.type == "str":
            return text
        if self.type == "bytes":
            return parse_text("bytes", text.removeprefix("0x").removeprefix("\\x"))
        if not (text := text.strip()):
            return None
        if self.type == "int" and _SMALL_INTEGER.fullmatch(text):
            return int(text)
        if self.type in numbers.TYPES:
            return numbers.convert(self.type, self._number(text))
        if self.type == "bool" and text.lower() in _BOOLS:
            return _BOOLS[text.lower()]
        return self._time(text) if self.type == "timestamp" else parse_text(self.type, text)

    def _number(self, text: str) -> str:
        """In Python's spelling."""
        if (_SMALL_NUMBER if self._mark == "." else _SMALL_INTEGER).fullmatch(text):
            return text
        if not (found := numbers.readings(text)):
            if self.type == "float" and _NOT_FINITE.fullmatch(text):
                return text
            kind = "a whole number" if self.type == "int" else "a number"
            raise ValueError(f"is not {kind}{_if_null(text)}")
        doubt = len(set(found.values())) > 1
        if not (mark := self._mark or (self._find_mark(text) if doubt else next(iter(found)))):
            raise Ambiguous(
                f"{text!r} is {found['.']} with --decimal . and {found[',']} with --decimal , "
                "and the file does not settle which"
            )
        if mark not in found:
            raise ValueError(f"is not a number with --decimal {mark}")
        return found[mark]

    def _find_mark(self, text: str) -> str | None:
        # 1.234 is usually a fraction, and in a column of integers 1,234 is usually not.
        usual = not self._conventions.semicolons and ("," in text) == (self.type == "int")
        doubt = "," if any(_DOUBT in shown for shown in self._conventions.shown.values()) else ""
        return self._conventions.settle(self.name, numbers.MARKS, f".{doubt}" if usual else "")

    def _time(self, text: str) -> datetime:
        try:
            found = dates.readings(text)
        except ValueError as error:
            raise ValueError(f"{error}{_if_null(text)}") from None
        for way in (*self._dates, ""):
            if way in found:
                return found[way]
        if dates.COUNT.fullmatch(text):
            if "ymd" in found and not dates.COUNTS.keys() & self._dates:
                return found["ymd"]
            raise Ambiguous(f"{text!r} is a bare number: it is {_each(found)}")
        if text[:4].isdigit():
            return found["ymd"]
        if given := [way for way in self._dates if way in dates.ORDERS]:
            raise ValueError(f"is not a date with --dates {given[0]}")
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        if (order := self._conventions.settle(self.name, dates.ORDERS)) in found:
            return found[order]
        raise Ambiguous(f"{text!r} is {_each(found)}, and the file does not settle which")


def _each(found: Mapping[str, datetime]) -> str:
    return " or ".join(f"{moment.date()} with --dates {way}" for way, moment in found.items())


def _if_null(text: str) -> str:
    marker = _NULL_MARKER.fullmatch(text)
    return f"; if it means no value, give --null {shlex.quote(text)}" if marker else ""


class UntypedColumn(Column):
    """A CSV column, which is a number only if all its filled cells are plain numbers."""

    def __init__(self, name: str, conventions: Conventions) -> None:
        super().__init__(name, conventions)
        # The types that every cell so far fits, under each decimal mark that leaves any.
        self._fits = {mark: set(_PREFERRED) for mark in self._mark or numbers.MARKS}
        self._first: list[str] = []
        self._sure = False  # Of the decimal mark.
        self._marked: tuple[int, str] | None = None  # The first cell that needs the mark known.
        self._odd: tuple[int, str] | None = None  # The one that ruled out int and float.

    def survey(self, text: str, line: int = 0) -> None:
        if len(self._first) < _LOOKS_MAX:
            self._first.append(text)
        usual = _SMALL_NUMBER if self._sure and "," not in self._fits else _SMALL_INTEGER
        if not self._fits or usual.fullmatch(text):  # It can change nothing.
            return
        found = numbers.readings(text) if numbers.PLAIN.fullmatch(text) else {}
        self._fits = {
            mark: kept
            for mark, types in self._fits.items()
            if mark in found and (kept := types & numbers.exact_types(found[mark]))
        }
        left = set().union(*self._fits.values())
        if not left or not (self._odd or left & {"int", "float"}):
            self._odd = line, text
        if not left:
            self._shown.clear()
        elif len(set(found.values())) > 1 or len(found) == 1:
            self._marked = self._marked or (line, text)
            self._learn(text, found)

    def _learn(self, text: str, found: Mapping[str, str]) -> None:
        (mark, number), *others = found.items()
        if others or mark not in text:
            return
        self._sure |= mark == "." or self._conventions.semicolons or len(number) < len(text)
        self._shown.clear()
        self._shown.update(mark if self._sure else _DOUBT)

    def choose(self) -> str:
        """Settle on a type, and return anything that the user should know."""
        if self._marked and self._fits:
            line, text = self._marked
            self._mark = self._mark or self._find_mark(text)
            if not self._mark:
                doubt = f"line {line} has {text!r}; give --decimal . or --decimal , for numbers"
                return f"column {self.name!r} stays text: {doubt}"
        if self._first and (types := self._fits.get(self._mark or ".")):
            self.type = min(types, key=_PREFERRED.index)
        cell = self._odd or self._marked
        return self._advice(*cell) if cell and self.type in ("str", "decimal") else ""

    def _advice(self, line: int, text: str) -> str:
        place, likely = f"line {line} has {reprlib.repr(text)}", likely_type(self._first)
        if self.type == "decimal":
            return f"column {self.name!r} is decimal: {place}, which a float would round"
        start, found = f"column {self.name!r} stays text: {place}", numbers.readings(text)
        if likely == "float" and _IDENTIFIER.fullmatch(text):
            return f"{start}, which would lose a character as a number"
        if likely == "float" and not found and not _NOT_FINITE.fullmatch(text):
            return f"{start}, which is no plain number{_if_null(text)}"
        kinds = ["decimal", "float"] if likely == "float" and found else [likely]
        given = " or ".join(f"--type {shlex.quote(f'{self.name}:{kind}')}" for kind in kinds)
        return f"{start}; give {given} to convert it" if likely != "str" else ""


def likely_type(texts: Iterable[str]) -> str:
    """What most of a column's distinct cells look like, whether or not all can be read so."""
    looks = Counter(map(_look, islice(texts, _LOOKS_MAX)))
    return max(looks, key=lambda look: (looks[look], look != "str"), default="str")


def _look(text: str) -> str:
    if text.lower() in ("true", "false"):
        return "bool"
    if not dates.COUNT.fullmatch(text) and any(map(str.isdigit, text[:12])):
        with suppress(ValueError):
            dates.readings(text)
            return "timestamp"
    return "float" if numbers.readings(text) or _LIKE_A_NUMBER.fullmatch(text) else "str"


class TypedFields:
    """Gives the known types to the rows of a file that has types of its own."""

    def __init__(self, options: ReadOptions, rows: Callable[[], Iterable[dict[str, Any]]]) -> None:
        """`rows` reads the file again, should a cell be in doubt."""
        self._options = options
        self._rows = rows
        conventions = Conventions(options, self._survey, delimiter="")
        self._columns = [Column(name, conventions) for name in options.known]
        # An index of floats or decimals takes an int as it is.
        self._take_ints = {name for name, kind in options.indexed.items() if kind in numbers.TYPES}
        self._take_ints -= options.keys.keys() | options.types.keys()

    def apply(self, row: dict[str, Any]) -> dict[str, Any]:
        row = self._options.with_key_names(row)
        if nulls := self._options.nulls:
            row = {n: None if isinstance(v, str) and v in nulls else v for n, v in row.items()}
        for column in self._columns:
            value = row.get(column.name)
            if value is not None and not (type(value) is int and column.name in self._take_ints):
                row[column.name] = column.read(value)
        return row

    def _survey(self) -> None:
        for row in map(self._options.with_key_names, self._rows()):
            for column in self._columns:
                if isinstance(value := row.get(column.name), str):
                    column.survey(value.strip())
