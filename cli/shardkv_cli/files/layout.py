"""Finding the table in a CSV file: what separates its cells, and which line names its columns."""

import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from statistics import median_high

from shardkv_cli.files.cells.guard import is_signed, unguard
from shardkv_cli.files.dialects import POSTGRES, Record, split
from shardkv_cli.files.readers import ReadOptions, folded
from shardkv_cli.files.source import Source
from shardkv_cli.terminal import counted
from shardkv_proto.errors import InvalidRequest

_DELIMITERS = "\t;|,"  # The likelier a character is in ordinary text, the later it comes.
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 18


class CsvLayout:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._first = options.header_line or 1
        self._sample = self._read_sample()
        self.notes: list[str] = []
        self.delimiter = options.delimiter or self._find_delimiter()
        records = self._records(self.delimiter)
        if not records:
            start = f" from line {self._first}" if self._first > 1 else ""
            raise InvalidRequest(f"{source.name} is empty{start}")
        if (index := _find_header([record.cells for record in records], options)) is None:
            raise source.problem(*_explain_no_header(records, options))
        self.header, *body = records[index:]
        if index:
            self.notes.append(
                f"line {self.header.line} is the header, so the {counted(index, 'row')} above it "
                "went unread; --header-line names another"
            )
        # In "id, name" the space belongs to the separator.
        spaced = self.header.text.split(self.delimiter)[1:]
        self.spaced = options.trim or (any(spaced) and all(c[0] == " " for c in spaced if c))
        self.is_export = is_signed(self.header.text)  # Of ours, so its quotes are meant.
        verbatim = options.quoting in POSTGRES or options.verbatim
        self.has_guards = (self.is_export or None) if verbatim is None else not verbatim
        try:
            self.names = self._name_columns(body)  # Of the cells, in order. Empty for none.
        except InvalidRequest as error:
            raise source.problem(self.header.line, error) from None
        self.named = max(number for number, name in enumerate(self.names, 1) if name)
        # A spare separator may end the header or the rows. In one row alone, it shows a slip.
        self.widths = set(range(self.named, len(self.names) + 1))
        longer = [cells for _, cells, _ in body if len(cells) > len(self.names)]
        if 2 * len(longer) > len(body) and not any(_filled(c[self.named :]) for c in longer):
            self.widths.add(median_high(map(len, longer)))
        empties = {c for row in body for c in row.text.split(self.delimiter) if c in ("", '""')}
        if len(empties) > 1 and not options.quoting:
            self.notes.append('"" was read as an empty cell; --quoting postgres-csv tells it apart')

    def _read_sample(self) -> list[str]:
        sample, size, count = [], 0, 0
        with self._source.lines() as lines:
            for line in islice(lines, self._first - 1, None):
                sample.append(line)
                size, count = size + len(line), count + (not line.isspace())
                if size >= _SAMPLE_CHARACTERS or count >= _SAMPLE_LINES:
                    break
        return sample

    def _records(self, delimiter: str) -> list[Record]:
        records: list[Record] = []
        dialect = {"delimiter": delimiter, "skipinitialspace": True}
        with suppress(InvalidRequest):  # The full reading reports it.
            records += split(
                self._source, self._sample, self._first, self._options.quoting, **dialect
            )
        return records

    def _find_delimiter(self) -> str:
        hint = re.match(r'"?sep=([^"\r\n])"?\s*$', "".join(self._sample[:1]))  # Excel's.
        return hint[1] if hint else max(_DELIMITERS, key=self._fit)

    def _fit(self, delimiter: str) -> tuple[int, ...]:
        """The best gives a header of several cells, fewest loose quotes, and most rows as wide."""
        rows = [record.cells for record in self._records(delimiter)]
        index = _find_header(rows, self._options) if rows else None
        if not rows or (width := len(rows[index or 0])) == 1:
            return index is not None, False, delimiter == ","
        loose = sum(cell.count('"') for cells in rows for cell in cells)
        alike = sum(len(cells) >= width and not _filled(cells[width:]) for cells in rows[index:])
        return index is not None, True, -loose, alike

    def _name_columns(self, body: list[Record]) -> list[str]:
        known, keys = self._options.known, self._options.keys
        written = [unguard(cell.strip(), self.has_guards, cell) for cell in self.header.cells]
        spelled = {folded(name): name for name in known if name not in written}
        names = [name if name in known else spelled.get(folded(name), name) for name in written]
        # A header whose `ID` stands for the table's `id` has had all its names capitalised.
        if any(key not in written and key in map(str.lower, written) for key in keys):
            names = [name if name in known else _uncapitalised(name) for name in names]
        if changed := [f"{a!r} as {b!r}" for a, b in zip(written, names, strict=True) if a != b]:
            more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
            shown = ", ".join(changed[:3]) + more
            self.notes.append(f"the header follows the table's spelling: {shown}")
        if not names[0] and any(row.cells[0].strip() for row in body):  # An index of pandas or R.
            names[0] = "column_1"
            self.notes.append("the first column has no name, so it is called 'column_1'")
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InvalidRequest(f"the header names column {twice[0]!r} twice")
        if absent := [name for name in (*keys, *self._options.types) if name not in names]:
            raise InvalidRequest(_no_column(absent[0], names))
        return names


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _find_header(rows: list[list[str]], options: ReadOptions) -> int | None:
    """The first row that has the key columns, if all above it are narrower, as titles are."""
    usual = median_high(map(_filled, rows))
    found, widest_above = None, 0
    for index, cells in enumerate(rows[:1] if options.header_line else rows):
        is_comment = cells[0].startswith(("# ", "//", "```", "sep="))
        if _filled(cells) > widest_above and not _missing(cells, options.keys):
            if 2 * _filled(cells) > usual and (options.keys or not is_comment):
                return index
            found = index if found is None else found
        if not is_comment:
            widest_above = max(widest_above, _filled(cells))
    return found


def _missing(cells: list[str], names: Iterable[str]) -> list[str]:
    present = set(map(folded, cells))
    return [name for name in names if folded(name) not in present]


def _explain_no_header(records: list[Record], options: ReadOptions) -> tuple[int, str]:
    candidates = records[:1] if options.header_line else records
    line, cells, text = min(candidates, key=lambda each: len(_missing(each.cells, options.keys)))
    if not (missing := _missing(cells, options.keys)):
        return line, (
            "it looks like the header, but what is above it looks like data; "
            f"give --header-line {line} to start here"
        )
    if "\0" in text:
        return line, "it is full of NULs: name its encoding with --encoding, such as utf-16-le"
    problem = _no_column(missing[0], cells)
    if len(cells) == 1:
        return line, f"{problem}; --delimiter names what separates cells"
    return line, f"{problem}; a row must name the columns, and --header-line says which"


def _no_column(name: str, header: list[str]) -> str:
    return f"the header has no column {name!r}, only {reprlib.repr(header)}"


def _uncapitalised(name: str) -> str:
    return name.lower() if name in (name.upper(), name.title(), name.capitalize()) else name
