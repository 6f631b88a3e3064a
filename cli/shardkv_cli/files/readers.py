"""What the readers of all formats share. Each turns a file into records, and those into rows."""

import re
import unicodedata
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardkv_cli.files.source import Source
from shardkv_proto.errors import InvalidRequest

Records = Generator[tuple[str, Any], None, None]  # Each with its place, such as "line 7".


class Ambiguous(InvalidRequest):
    """The file can be read in two ways. No row is at fault, so none can be set aside."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    # Types by column: of those that every row has, that the user named, and that a row may have.
    keys: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    indexed: Mapping[str, str] = field(default_factory=dict)

    format: str | None = None
    nulls: frozenset[str] = frozenset()
    decimal: str | None = None
    dates: tuple[str, ...] = ()
    rows_max: int | None = None  # Read only the start of the file, as a sample.

    # For CSV and TSV.
    delimiter: str | None = None
    quoting: str | None = None  # Double, unless in doubt.
    header_line: int | None = None
    footer_rows: int | None = None
    trim: bool = False
    verbatim: bool | None = None  # None goes by the header.

    @property
    def known(self) -> dict[str, str]:
        return {**self.keys, **self.indexed, **self.types}

    def with_key_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """Spell the key columns as the table does."""
        for key in self.keys.keys() - row.keys():
            alike = [n for n in row if folded(n) == folded(key) and n not in self.keys]
            if len(alike) == 1:
                row = {key if name in alike else name: value for name, value in row.items()}
        return row


def folded(name: str) -> str:
    """The same for `User ID` and `user_id`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


class Reader(Protocol):
    types: dict[str, str]  # Of the columns that have one.
    notes: list[str]  # Choices that the user may want to overrule.
    heading: str  # What a file of such records starts with.

    def records(self, activity: str = "") -> Records:
        """In the file's order, with a progress bar if the activity has a name."""

    def row(self, record: Any) -> dict[str, Any]:
        """Raises InvalidRequest, naming the column, for a bad record."""

    def text(self, record: Any) -> str:
        """A record as it goes into a file of rows that were set aside."""


def read_rows(source: Source, reader: Reader) -> Iterator[dict[str, Any]]:
    """Every row in the file's order, up to the first that is bad."""
    with closing(reader.records("reading")) as records:
        for place, record in records:
            try:
                yield reader.row(record)
            except InvalidRequest as error:
                raise source.problem(place, error) from None
