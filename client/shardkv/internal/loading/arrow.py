"""Arrow's columns as rows, for Parquet files, Arrow tables and whatever can give an Arrow stream.

Times are worked out from their stored numbers, which count from 1970 in UTC whatever the column's
zone. So no library's rules for zones come into it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from itertools import repeat
from typing import Any

import pyarrow as pa

from shardkv.internal.loading.unreadable import Unreadable
from shardkv_proto.errors import InvalidRequest

# What `export` says of a field under this key of its metadata, where Arrow has no way to say it.
MARKS = b"shardkv"
ABSENT = b"absent"  # A null stands for a field that the row lacks.
SET = b"set"  # A list stands for a set.
JSON = b"json"  # Text stands for the JSON's value.

_SLICE_ROWS = 256
_EPOCH = datetime.fromtimestamp(0, UTC)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_PLAIN = [pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal]
_PLAIN += [pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view]


def marks_of(field: pa.Field) -> list[bytes]:
    marks: bytes = (field.metadata or {}).get(MARKS, b"")
    return marks.split()


class ArrowRows:
    def __init__(self, schema: pa.Schema, count: int | None = None) -> None:
        """`count` is the number of rows, if that is known."""
        self._fields = list(schema)
        self._ranges = _range_indexes(schema, count)
        self.names: list[str] = [*schema.names, *self._ranges]
        self.cut: set[str] = set()  # The columns in which a time has lost its nanoseconds.
        self._column = ""
        if twice := [name for name, times in Counter(self.names).items() if times > 1]:
            raise InvalidRequest(f"two columns are called {twice[0]!r}")

    def read(self, batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
        """A row may hold an `Unreadable`: give it to `check_readable`."""
        absent = [field.name for field in self._fields if ABSENT in marks_of(field)]
        ranges = list(map(iter, self._ranges.values()))
        for batch in batches:
            for start in range(0, batch.num_rows, _SLICE_ROWS):
                part = batch.slice(start, _SLICE_ROWS)
                columns: list[Iterable[Any]] = [*map(self.values, self._fields, part.columns)]
                for values in zip(*columns, *ranges, strict=False):
                    row = dict(zip(self.names, values, strict=True))
                    for name in absent:
                        if row[name] is None:
                            del row[name]
                    yield row

    def values(self, field: pa.Field, column: pa.Array) -> list[Any]:
        if any(is_plain(field.type) for is_plain in _PLAIN):
            with suppress(UnicodeDecodeError):
                return list(column.to_pylist())
        self._column = field.name
        return list(map(self._cell, column, repeat(field)))

    def _cell(self, scalar: pa.Scalar, field: pa.Field) -> Any:
        try:
            return self._value(scalar, field)
        except Unreadable as unreadable:
            return unreadable
        except UnicodeDecodeError as error:
            return Unreadable(error.object, "its text is not UTF-8")

    def _value(self, scalar: Any, field: pa.Field) -> Any:
        if not scalar.is_valid:
            return None
        kind = scalar.type
        match scalar:
            case pa.TimestampScalar():
                return self._time(scalar.value, kind.unit)
            case pa.Date32Scalar():
                return self._time(scalar.value * 86_400, "s")
            case pa.Date64Scalar():
                return self._time(scalar.value, "ms")
            case pa.Time32Scalar() | pa.Time64Scalar():
                return _time_of_day(scalar.value * _NANOSECONDS[kind.unit])
            case pa.DurationScalar():
                return scalar.value * _NANOSECONDS[kind.unit] / _NANOSECONDS["s"]
            case pa.MapScalar():
                keys, items = scalar.values.flatten()
                pairs = zip(self._items(keys, field), self._items(items, field), strict=True)
                is_text = kind.key_type in (pa.string(), pa.large_string(), pa.string_view())
                return _mapping(list(pairs)) if is_text else list(map(list, pairs))
            case pa.ListScalar():
                items = self._items(scalar.values, kind.value_field)
                return set(items) if SET in marks_of(field) else items
            case pa.StructScalar():
                parts = [(part, self._value(scalar[n], part)) for n, part in enumerate(kind)]
                kept = [(p.name, v) for p, v in parts if v is not None or ABSENT not in marks_of(p)]
                return _mapping(kept)
            case pa.UuidScalar() | pa.Bool8Scalar():
                return scalar.as_py()
            case pa.ExtensionScalar() if kind.extension_name == "pandas.period":
                raise Unreadable(scalar.value, "it holds a pandas period: make that a timestamp")
            case pa.ExtensionScalar() | pa.DictionaryScalar() | pa.UnionScalar():
                return self._value(scalar.value, field)
            case pa.RunEndEncodedScalar():
                return self._value(scalar.value, field)
        return scalar.as_py()

    def _items(self, items: pa.Array, field: pa.Field) -> list[Any]:
        if any(is_plain(items.type) for is_plain in _PLAIN):
            return list(items.to_pylist())
        return [self._value(item, field) for item in items]

    def _time(self, count: int, unit: str) -> datetime:
        microseconds, rest = divmod(count * _NANOSECONDS[unit], 1000)
        if rest:
            self.cut.add(self._column)
        try:
            return _EPOCH + timedelta(microseconds=microseconds)
        except OverflowError:
            shown = f"{count} {unit} from 1970"
            raise Unreadable(shown, f"{shown} is outside the years 1 to 9999") from None


def _time_of_day(nanoseconds: int) -> str:
    microseconds, rest = divmod(nanoseconds, 1000)
    if not 0 <= microseconds < 86_400 * 10**6:
        raise Unreadable(f"{nanoseconds} ns", f"{nanoseconds} ns is not a time of day")
    moment: time = (_EPOCH + timedelta(microseconds=microseconds)).time()
    return f"{moment.isoformat('microseconds')}{rest:03}" if rest else moment.isoformat()


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise Unreadable(pairs, f"it holds a mapping that has {name!r} twice")
    return mapping


def _range_indexes(schema: pa.Schema, count: int | None) -> dict[str, range]:
    """pandas saves an index of evenly spaced ints as three numbers, with no column."""
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
    # The numbers outlive a filter or a slice of the table, and are then of other rows.
    return {name: values for name, values in ranges.items() if len(values) == count}


def column_values(values: Any) -> list[Any]:
    """Of anything that pyarrow can make one array of."""
    column = pa.array(values)
    return ArrowRows(pa.schema([])).values(pa.field("", column.type), column)
