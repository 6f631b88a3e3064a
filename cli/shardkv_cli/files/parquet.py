"""Parquet, which needs the `parquet` extra."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from gzip import GzipFile
from itertools import islice
from typing import IO, Any
from uuid import UUID
from zipfile import ZipExtFile

from shardkv_cli.files.cells.columns import TypedFields
from shardkv_cli.files.cells.numbers import exact_types
from shardkv_cli.files.readers import ReadOptions, Records, folded
from shardkv_cli.files.source import Source
from shardkv_cli.terminal import progress
from shardkv_cli.values import dump_json, tagged
from shardkv_proto.errors import InvalidRequest

MAGIC = b"PAR1"

_BATCH_ROWS = 256
_STDERR = 2


class ParquetReader:
    heading = ""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._fields = TypedFields(options, lambda: (row for _, row in self.records()))
        self.types = options.known
        self.notes: list[str] = []

    def records(self, activity: str = "") -> Records:
        bar = progress(f"{activity} {self._source.name}", None, show=bool(activity))
        with self._seekable() as file, closing(self._rows(file)) as rows, bar:
            yield from islice(rows, self._options.rows_max)

    def row(self, record: dict[str, Any]) -> dict[str, Any]:
        return self._fields.apply(dict(record))

    def text(self, record: dict[str, Any]) -> str:
        return dump_json(tagged(record)) + "\n"

    @contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        with self._source.binary() as file, ExitStack() as stack:
            if isinstance(file, GzipFile | ZipExtFile):
                packed, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(packed, file)
            file.seek(max(0, file.seek(0, io.SEEK_END) - len(MAGIC)))
            if file.read() != MAGIC:
                raise InvalidRequest(f"{self._source.name} is not Parquet, or is cut short")
            yield file

    def _rows(self, file: IO[bytes]) -> Records:
        try:
            from arro3.io import read_parquet
        except ImportError:
            raise InvalidRequest("Parquet needs an extra: pip install 'shardkv[parquet]'") from None
        number = 0
        with self._decoding():
            batches = read_parquet(file, batch_size=_BATCH_ROWS)
        names = self._names(batches.schema.names)
        while True:
            with self._decoding():
                if (batch := next(batches, None)) is None:
                    return
                columns = [
                    [_storable(value, field) for value in batch.column(index).to_pylist()]
                    for index, field in enumerate(map(batch.schema.field, range(len(names))))
                ]
            for values in zip(*columns, strict=True):
                number += 1
                yield f"row {number}", dict(zip(names, values, strict=True))

    def _names(self, names: list[str]) -> list[str]:
        if len(set(names)) < len(names):
            raise InvalidRequest(f"{self._source.name} has two columns of one name")
        for name in self._options.types:
            if name not in names and folded(name) not in map(folded, self._options.keys):
                raise InvalidRequest(f"{self._source.name} has no column {name!r}")
        return names

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            with _hushed():
                yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # noqa: BLE001 - The library's panics are no Exception.
            raise InvalidRequest(f"cannot read {self._source.name} as Parquet: {error}") from None


@contextmanager
def _hushed() -> Iterator[None]:
    """The library prints a panic, below Python's reach, as well as raising it."""
    stderr, nowhere = os.dup(_STDERR), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, _STDERR)
        yield
    finally:
        os.dup2(stderr, _STDERR)
        os.close(stderr)
        os.close(nowhere)


def _storable(value: Any, field: Any) -> Any:
    """One of Arrow's values as one of ours."""
    match value:
        case None | str() | int() | float():
            return value
        case datetime():
            return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
        case date():
            return datetime.combine(value, time(), UTC)
        case time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal():
            return _decimal(value)
        case bytes() if field and field.metadata.get(b"ARROW:extension:name") == b"arrow.uuid":
            return UUID(bytes=value)
        case dict():
            return {name: _storable(item, None) for name, item in value.items()}
        case [tuple((str(), _)), *_] if len(dict(value)) == len(value):
            return _storable(dict(value), None)
        case list() | tuple():
            return [_storable(item, None) for item in value]
    return value


def _decimal(value: Decimal) -> int | float | str:
    """A number if that keeps every digit, and otherwise text."""
    text = f"{value:f}"
    types = exact_types(text)
    return int(text) if "int" in types else float(text) if types else text
