"""Splitting lines into cells, under each way that programs quote them."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardkv_cli.files.source import LINE_CHARACTERS_MAX, TOO_LONG, Source

QUOTINGS: dict[str, dict[str, Any]] = {
    "double": {},
    "backslash": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE},
    "postgres-csv": {},
    "postgres-text": {"quoting": csv.QUOTE_NONE, "escapechar": "\\"},
}
POSTGRES = ("postgres-csv", "postgres-text")
# In PostgreSQL's files an empty cell is NULL, and this is empty text. Decoding never gives it.
EMPTY = "\udc00"

_QUOTED = re.compile(r'"((?:[^"]+|"")*+)"')
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_CONTROLS = bytes.maketrans(b"bfnrtv", b"\b\f\n\r\t\v")


class Record(NamedTuple):
    line: int  # The first, if it has several.
    cells: list[str]
    text: str  # As it is written.


def split(
    source: Source, lines: Iterable[str], line: int, quoting: str | None, **dialect: Any
) -> Iterator[Record]:
    """The records that hold anything. `line` numbers the first, and `dialect` is for `csv`."""
    csv.field_size_limit(LINE_CHARACTERS_MAX)
    delimiter, held = dialect["delimiter"], []
    escape = re.compile(rf'(\\["\\\r\n{re.escape(delimiter)}])|\\')

    def feed() -> Iterator[str]:
        for text in lines:
            held.append(text)
            # `csv` would drop a backslash that escapes nothing, as in C:\temp.
            yield escape.sub(lambda m: m[1] or r"\\", text) if quoting == "backslash" else text

    try:
        for cells in csv.reader(feed(), **dialect, **QUOTINGS[quoting or "double"]):
            text = "".join(held).removesuffix("\n").removesuffix("\r")
            if quoting in POSTGRES:
                cells = _postgres_cells(text, delimiter, quoting == "postgres-csv")
            if any(map(str.strip, cells)):
                yield Record(line, cells, text)
            line += len(held)
            held.clear()
    except UnicodeError:
        raise source.problem(line, "its escapes spell bytes that are not UTF-8") from None
    except csv.Error as error:
        if "field limit" in str(error):
            raise source.problem(line, f"a quote is left open, or {TOO_LONG}") from None
        raise source.problem(
            line,
            f'its quotes do not pair up ({error}); give --quoting backslash if the file writes \\" '
            "for a quote, --quoting postgres-text if it is the text of PostgreSQL's COPY, or "
            "--quoting none if quotes are ordinary characters",
        ) from None


def _postgres_cells(text: str, delimiter: str, is_csv: bool) -> list[str]:
    """`csv` finds where a record ends, but cannot tell how each cell was written."""
    if text == r"\.":  # The end of the data.
        return []
    gap, literal = re.escape(delimiter), '"[^"]*"' if is_csv else r"\\."
    cells = re.findall(f"(?s){gap}((?:{literal}|[^{gap}])*+)", delimiter + text)
    if is_csv:
        return [c and (_QUOTED.sub(lambda m: m[1].replace('""', '"'), c) or EMPTY) for c in cells]
    return ["" if c == r"\N" else _ESCAPE.sub(_byte, c.encode()).decode() or EMPTY for c in cells]


def _byte(escape: re.Match[bytes]) -> bytes:
    if escape[3]:
        return escape[3].translate(_CONTROLS)
    return bytes([int(escape[1], 8) % 256 if escape[1] else int(escape[2], 16)])
