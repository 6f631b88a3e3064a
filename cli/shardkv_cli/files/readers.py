"""Readers, which turn a file into numbered records and each record into a row."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardkv_cli.files.source import Source
from shardkv_cli.values import as_type, load_json
from shardkv_proto.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    keys: Mapping[str, str]  # The type of each column that every row must have.
    types: Mapping[str, str] = field(default_factory=dict)  # Of other columns, where given.
    nulls: frozenset[str] = frozenset()
    delimiter: str | None = None


class Reader(Protocol):
    types: dict[str, str]  # Of the columns that have one.
    notes: list[str]  # Choices that the user may want to overrule.

    def records(self) -> Generator[tuple[int, Any], None, None]:
        """Each with the number of its first line."""

    def row(self, record: Any) -> dict[str, Any]:
        """Raises InvalidRequest, naming the column, for a bad record."""


class JsonLinesReader:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self.types = {**options.keys, **options.types}
        self.notes: list[str] = []

    def records(self) -> Generator[tuple[int, str], None, None]:
        with self._source.lines("checking") as lines:
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())

    def row(self, record: str) -> dict[str, Any]:
        if not record.lstrip().startswith("{") or record.strip() == "{":
            raise InvalidRequest(
                "JSON Lines has one whole object on each line; "
                "`jq -c '.[]'` makes that from an array, and `jq -c .` from indented objects"
            )
        row = load_json(record)
        if not isinstance(row, dict):
            raise InvalidRequest("the line holds one tagged value, not a row")
        if nulls := self._options.nulls:
            row = {
                name: None if isinstance(v, str) and v in nulls else v for name, v in row.items()
            }
        for name, type_name in self.types.items():
            if row.get(name) is not None:
                try:
                    row[name] = as_type(type_name, row[name])
                except InvalidRequest as error:
                    raise InvalidRequest(f"column {name!r}: {error}") from None
        return row
