"""Finding the table in a CSV file: what separates its cells, and which line names its columns."""

import csv
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import median_high
from typing import Any

from shardkv_cli.files.cells.guard import is_signed, unguard
from shardkv_cli.files.readers import ReadOptions, folded
from shardkv_cli.files.source import Source
from shardkv_cli.terminal import counted
from shardkv_proto.errors import InvalidRequest

_DELIMITERS = (",", "\t", ";", "|")
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 18
_DETECTOR_CHARACTERS = 1 << 14
_QUOTING: dict[str | None, dict[str, Any]] = {
    None: {},
    "double": {},
    "backslash": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE, "quotechar": None},
}

Record = tuple[int, list[str]]  # Its first line, and its cells.


@dataclass(frozen=True, kw_only=True)
class Layout:
    dialect: dict[str, Any]  # For the csv module.
    line: int  # Of the header.
    header: list[str]  # As it is written.
    names: list[str]  # Of the fields, in the order of the cells. Empty for a column with no name.
    widths: frozenset[int]  # How many cells a row may have.
    is_export: bool  # Of ours, so its quotes are meant.
    has_guards: bool | None  # None if nothing tells.
    notes: list[str]


def find_layout(source: Source, options: ReadOptions) -> Layout:
    first = options.header_line or 1
    with source.lines() as lines:
        sample = list(_sample(islice(lines, first - 1, None)))
    delimiter = options.delimiter or _find_delimiter(sample, options)
    dialect = {"delimiter": delimiter, **_QUOTING[options.quoting]}
    records = _records(sample, first, skipinitialspace=True, **dialect)
    if not records:
        raise InvalidRequest(f"{source.name} is empty{f' from line {first}' if first > 1 else ''}")
    index = _find_header(records, options)
    if index is None:
        raise source.problem(*_explain_no_header(records, options))
    line, header = records[index]
    # In "id, name" the space belongs to the separator.
    spaced = _records(sample[line - first :], line, **dialect)[0][1][1:]
    dialect["skipinitialspace"] = options.trim or (
        any(spaced) and all(cell.startswith(" ") for cell in spaced if cell)
    )
    notes = []
    if index:
        notes.append(
            f"line {line} is the header, so the {counted(index, 'row')} above it went unread; "
            "--header-line names another"
        )
    body = [cells for _, cells in records[index + 1 :]]
    is_export = is_signed(sample[line - first])
    has_guards = (is_export or None) if options.verbatim is None else not options.verbatim
    try:
        written = [unguard(cell.strip(), has_guards) for cell in header]
        names = _name_columns(written, body, options, notes)
    except InvalidRequest as error:
        raise source.problem(line, error) from None
    return Layout(
        dialect=dialect,
        line=line,
        header=header,
        names=names,
        widths=_widths(names, body),
        is_export=is_export,
        has_guards=has_guards,
        notes=notes,
    )


def _sample(lines: Iterator[str]) -> Iterator[str]:
    size = count = 0
    while size < _SAMPLE_CHARACTERS and count < _SAMPLE_LINES and (line := next(lines, "")):
        size += len(line)
        count += not line.isspace()
        yield line


def _records(sample: list[str], first: int, **dialect: Any) -> list[Record]:
    reader, records, line = csv.reader(sample, **dialect), [], first
    with suppress(csv.Error):  # The full reading reports it.
        for cells in reader:
            if _filled(cells):
                records.append((line, cells))
            line = first + reader.line_num
    return records


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _find_delimiter(sample: list[str], options: ReadOptions) -> str:
    if sample and (told := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', sample[0])):  # Excel's hint.
        return told[1]
    widths = {}  # Of the header, under each delimiter that gives one.
    for delimiter in _DELIMITERS:
        quoting = _QUOTING[options.quoting]
        records = _records(sample, 1, delimiter=delimiter, skipinitialspace=True, **quoting)
        if records and (index := _find_header(records, options)) is not None:
            widths[delimiter] = len(records[index][1])
    fitting = [delimiter for delimiter, width in widths.items() if width > 1] or list(widths)[:1]
    if len(fitting) == 1:
        return fitting[0]
    from clevercsv import Detector  # Slow to import, and the header mostly leaves no doubt.

    choices = fitting or list(_DELIMITERS)
    text = "".join(sample)[:_DETECTOR_CHARACTERS].replace("\0", "")  # It refuses NULs.
    found = Detector().detect(text, delimiters=choices)
    return found.delimiter if found and found.delimiter in choices else choices[0]


def _find_header(records: list[Record], options: ReadOptions) -> int | None:
    """The first row that has the key columns, if all above it are narrower, as titles are."""
    usual = median_high(_filled(cells) for _, cells in records)
    found, widest_above = None, 0
    for index, (_, cells) in enumerate(records[:1] if options.header_line else records):
        if _filled(cells) > widest_above and not _missing(cells, options.keys):
            if 2 * _filled(cells) > usual and (options.keys or not _is_comment(cells)):
                return index
            found = index if found is None else found
        if not _is_comment(cells):
            widest_above = max(widest_above, _filled(cells))
    return found


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("# ", "//", "```", "sep="))


def _missing(cells: list[str], names: Iterable[str]) -> list[str]:
    present = set(map(folded, cells))
    return [name for name in names if folded(name) not in present]


def _explain_no_header(records: list[Record], options: ReadOptions) -> tuple[int, str]:
    line, cells = min(records, key=lambda record: len(_missing(record[1], options.keys)))
    if options.header_line:
        line, cells = records[0]
    if not (missing := _missing(cells, options.keys)):
        return line, (
            "it looks like the header, but what is above it looks like data; "
            f"give --header-line {line} to start here"
        )
    if "\0" in "".join(cells):
        return line, "it is full of NULs: name its encoding with --encoding, such as utf-16-le"
    problem = f"the header has no column {missing[0]!r}, only {reprlib.repr(cells)}"
    if len(cells) == 1:
        return line, f"{problem}; --delimiter names what separates cells"
    return line, f"{problem}; a row must name the columns, and --header-line says which"


def _name_columns(
    written: list[str], body: list[list[str]], options: ReadOptions, notes: list[str]
) -> list[str]:
    known = {folded(name): name for name in options.known if name not in written}
    names = [name if name in options.known else known.get(folded(name), name) for name in written]
    # A header whose `ID` stands for the table's `id` has had all its names capitalised.
    if any(key not in written and key in map(str.lower, written) for key in options.keys):
        names = [name if name in options.known else _uncapitalised(name) for name in names]
    if changed := [f"{a!r} as {b!r}" for a, b in zip(written, names, strict=True) if a != b]:
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        notes.append(f"the header follows the table's spelling: {', '.join(changed[:3])}{more}")
    if not names[0] and any(cells[0].strip() for cells in body):  # As pandas and R save an index.
        names[0] = "column_1"
        notes.append("the first column has no name, so it is called 'column_1'")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidRequest(f"the header names column {twice[0]!r} twice")
    if absent := [name for name in (*options.keys, *options.types) if name not in names]:
        raise InvalidRequest(f"the header has no column {absent[0]!r}, only {reprlib.repr(names)}")
    return names


def _uncapitalised(name: str) -> str:
    return name.lower() if name in (name.upper(), name.title(), name.capitalize()) else name


def _widths(names: list[str], body: list[list[str]]) -> frozenset[int]:
    """A spare separator may end the header or the rows. In one row alone, it shows a slip."""
    named = max(index for index, name in enumerate(names, 1) if name)
    widths = set(range(named, len(names) + 1))
    longer = [cells for cells in body if len(cells) > len(names)]
    if 2 * len(longer) > len(body) and not any(_filled(cells[named:]) for cells in longer):
        widths.add(median_high(map(len, longer)))
    return frozenset(widths)
