"""Reading Parquet."""

import shutil
import tempfile
from collections.abc import Iterator
from gzip import GzipFile
from itertools import islice
from typing import IO, Any
from zipfile import ZipExtFile

import pyarrow as pa
import pyarrow.parquet as pq

from shardkv.internal.loading.arrow import JSON, ArrowRows, marks_of
from shardkv.internal.loading.unreadable import Unreadable, check_readable
from shardkv_cli.files.cells.columns import TypedFields
from shardkv_cli.files.readers import ReadOptions, Records, folded
from shardkv_cli.files.source import Source
from shardkv_cli.terminal import progress
from shardkv_cli.values import dump_json, load_json, tagged
from shardkv_proto.errors import InvalidRequest

_BATCH_BYTES = 4 << 20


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
        with self._source.binary() as file, tempfile.TemporaryFile() as unpacked, bar:
            if is_packed := isinstance(file, GzipFile | ZipExtFile):
                shutil.copyfileobj(file, unpacked)
            rows = islice(self._rows(unpacked if is_packed else file), self._options.rows_max)
            try:
                yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
            except (pa.ArrowException, OSError, ValueError, TypeError) as error:
                problem = f"{self._source.name} is damaged, cut short or not Parquet"
                raise InvalidRequest(f"{problem}: {' '.join(str(error).split())}") from None

    def row(self, record: dict[str, Any]) -> dict[str, Any]:
        return self._fields.apply(check_readable(dict(record)))

    def text(self, record: dict[str, Any]) -> str:
        shown = {name: v.shown if isinstance(v, Unreadable) else v for name, v in record.items()}
        return dump_json(tagged(shown)) + "\n"

    def _rows(self, file: IO[bytes]) -> Iterator[dict[str, Any]]:
        parquet = pq.ParquetFile(
            file,
            buffer_size=64 << 10,  # With the next, so that a row group is not read whole.
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # Nanoseconds wrap outside 1677 to 2262.
            page_checksum_verification=True,
        )
        rows = ArrowRows(parquet.schema_arrow, parquet.metadata.num_rows)
        for name in self._options.types:
            if name not in rows.names and folded(name) not in map(folded, self._options.keys):
                raise InvalidRequest(f"{self._source.name} has no column {name!r}")
        as_json = [field.name for field in parquet.schema_arrow if JSON in marks_of(field)]
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        width = max((group.total_byte_size // (group.num_rows + 1) for group in groups), default=0)
        batches = parquet.iter_batches(min(256, _BATCH_BYTES // (width + 1) + 1), use_threads=False)
        unread = sum(group.num_rows for group in groups)
        for row in rows.read(batches):
            unread -= 1
            yield row | {name: load_json(row[name]) for name in as_json if row.get(name)}
        if unread > 0:  # A page whose header is damaged may be passed over.
            raise ValueError("its footer counts more rows than it has")
        self.notes = [f"column {name!r} has times cut to microseconds" for name in sorted(rows.cut)]
