"""Writing Parquet, whose columns each have one type. A field that has none is kept as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import IO, Any
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import to_builtins

from shardkv.internal.loading.arrow import ABSENT, JSON, MARKS, SET, marks_of
from shardkv_cli.files.writers import Rows, spooled
from shardkv_cli.values import dump_json, tagged
from shardkv_proto.errors import InvalidRequest

_FIELDS_MAX = 2_000
_PLACES_MAX = 200  # Within a field. With more, the names are data, as in counts by word.
_GROUP_BYTES = 32 << 20
_NULL = type(None)
_KEPT = (bytes, datetime, Decimal, UUID)
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TYPES |= {bytes: pa.binary(), datetime: pa.timestamp("us", "UTC"), _NULL: pa.null()}


class _Place:
    """What the rows hold in a field, or at one place within it."""

    def __init__(self, *kinds: type, root: "_Place | None" = None) -> None:
        self.kinds, self.root = set(kinds), root or self
        self.parts: dict[str, _Place] = {}
        self.places = self.scale = 0
        self.largest: int | Decimal = 0

    def see(self, value: Any) -> None:
        self.kinds.add(kind := type(value))
        if kind is int:
            self.largest = max(self.largest, abs(value))
        elif kind is Decimal:
            self.largest = max(self.largest, value.copy_abs())
            self.scale = max(self.scale, -value.as_tuple().exponent)
        elif kind in (dict, list, set) and self.root.places <= _PLACES_MAX:
            for name, item in value.items() if kind is dict else (("element", v) for v in value):
                if name not in self.parts:
                    self.parts[name] = _Place(root=self.root)
                    self.root.places += 1
                self.parts[name].see(item)

    def field(self, name: str, uuid: pa.DataType) -> pa.Field:
        kind = self._type([part.field(name, uuid) for name, part in self.parts.items()], uuid)
        marks = [JSON] if kind is None else [SET] if set in self.kinds else []
        marks += [] if _NULL in self.kinds else [ABSENT]
        return pa.field(name, pa.json_() if kind is None else kind, True, {MARKS: b" ".join(marks)})

    def _type(self, parts: list[pa.Field], uuid: pa.DataType) -> pa.DataType | None:
        kinds, room = self.kinds - {_NULL} or {_NULL}, 38 - self.scale
        if self.places > _PLACES_MAX or any(JSON in marks_of(part) for part in parts):
            return None
        if kinds - {int} == {Decimal} and room >= 0 and self.largest < 10**room:
            return pa.decimal128(38, self.scale)
        if kinds == {float, int} and self.largest <= 2**53:
            return pa.float64()
        if kinds in ({list}, {set}):
            return pa.list_(parts[0] if parts else pa.null())
        types = _TYPES | {UUID: uuid, dict: pa.struct(parts) if parts else None}
        return types.get(*kinds) if len(kinds) == 1 else None

    def mixes_numbers(self) -> bool:
        return len(self.kinds - {_NULL}) > 1 or any(p.mixes_numbers() for p in self.parts.values())


def write_parquet(file: IO[bytes], rows: Rows, first: Mapping[str, list[type]]) -> list[str]:
    """`first` has the leading columns, with any types that are known. Returns notes."""
    places = defaultdict(_Place, {name: _Place(*kinds) for name, kinds in first.items()})

    def seen(row: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, value in row.items():
            places[name].see(value)
        if len(places) > _FIELDS_MAX:
            raise InvalidRequest(f"the rows have over {_FIELDS_MAX:,} fields: export them as jsonl")
        return row

    with spooled(map(seen, rows)) as chunks:
        # pyarrow builds no nested UUID from Python's, so those are built as bytes and then cast.
        plain = [place.field(name, pa.binary(16)) for name, place in places.items()]
        schema = pa.schema(place.field(name, pa.uuid()) for name, place in places.items())
        with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
            while group := list(_row_group(chunks, plain)):
                writer.write_table(pa.Table.from_batches(group).cast(schema))
    as_json = "has values that fit no one type, so it holds them as JSON"
    widened = "has ints beside other numbers, so its ints take their type"
    return [
        f"column {field.name!r} {as_json if JSON in marks_of(field) else widened}"
        for field in schema
        if JSON in marks_of(field) or places[field.name].mixes_numbers()
    ]


def _row_group(chunks: Iterator[Rows], fields: list[pa.Field]) -> Iterator[pa.RecordBatch]:
    size = 0
    while size < _GROUP_BYTES and (rows := next(chunks, None)):
        batch = pa.record_batch([_array(field, rows) for field in fields], pa.schema(fields))
        size += batch.get_total_buffer_size()
        yield batch


def _array(field: pa.Field, rows: Rows) -> pa.Array:
    values = [row.get(field.name) for row in rows]
    if JSON in marks_of(field):
        values = [None if value is None else dump_json(tagged(value)) for value in values]
    elif pa.types.is_nested(field.type):
        values = to_builtins(values, builtin_types=_KEPT, order="deterministic")  # Sorts sets.
    return pa.array(values, field.type)
