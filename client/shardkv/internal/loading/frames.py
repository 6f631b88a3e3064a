"""Data frames and Arrow tables as rows, with the values that `import` gives for Parquet."""

import sys
from collections.abc import Iterator, Mapping, Sized
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from shardkv.internal.loading.unreadable import Unreadable
from shardkv_proto.encoding.scalars import native
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.extras import install_line
from shardkv_proto.limits import NESTING_MAX

_SLICE_CELLS = 1 << 14
_PLAIN = frozenset({str, int, bool, bytes, type(None)})


def is_frame(rows: object) -> bool:
    if _is_pandas(rows, "Series"):  # Of mappings, like any other iterable.
        return False
    return _is_pandas(rows, "DataFrame") or hasattr(rows, "__arrow_c_stream__")


def frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """A row may hold an `Unreadable`."""
    # Not all through Arrow, which pandas can do without, and which wants one type for a column.
    return _pandas_rows(frame) if _is_pandas(frame, "DataFrame") else _arrow_rows(frame)


def _is_pandas(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), kind, ()))


def _arrow_rows(frame: Any) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow as pa
    except ImportError:
        raise InvalidRequest(
            f"a {type(frame).__name__} is read with pyarrow: {install_line('parquet')}"
        ) from None
    from shardkv.internal.loading.arrow import ArrowRows

    is_reader = isinstance(frame, pa.RecordBatchReader)  # Its errors then stay the caller's own.
    try:
        batches = frame if is_reader else pa.RecordBatchReader.from_stream(frame)
    except pa.ArrowInvalid as error:
        raise InvalidRequest(f"the {type(frame).__name__} is not a table: {error}") from None
    count = len(frame) if isinstance(frame, Sized) else None
    return ArrowRows(batches.schema, count).read(batches)


def _pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """A named level of the index is a column, unless there is one of its name."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names = [*levels, *frame.columns]
    for name in names:
        if not isinstance(name, str):
            raise InvalidRequest(f"the names of columns must be strings, not {name!r}")
        if names.count(name) > 1:
            raise InvalidRequest(f"two columns are called {name!r}")
    step = _SLICE_CELLS // (len(names) + 1) + 1
    for start in range(0, len(frame), step):
        part = frame.iloc[start : start + step]
        columns = [*map(part.index.get_level_values, levels), *(each for _, each in part.items())]
        lists = [_pandas_values(column) for column in columns] or [[None] * len(part)]
        for values in zip(*lists, strict=True):
            yield dict(zip(names, values, strict=False))


def _pandas_values(column: Any) -> list[Any]:
    if hasattr(column.dtype, "pyarrow_dtype"):
        from shardkv.internal.loading.arrow import column_values

        return column_values(column.array)
    return [value if type(value) in _PLAIN else _cell(value) for value in column.tolist()]


def _cell(value: Any) -> Any:
    try:
        return _storable(value, 0)
    except Unreadable as unreadable:
        return unreadable


def _storable(value: Any, depth: int) -> Any:
    """What is left as it is may still be refused, when its row is encoded."""
    if depth > NESTING_MAX:
        raise Unreadable("", f"it is past the nesting limit of {NESTING_MAX}")
    match value := native(value):
        case float():
            return value if value == value else None  # To pandas, NaN is a missing value.
        case datetime():
            try:
                moment = value.astimezone(UTC) if value.tzinfo else value
                return datetime.combine(moment.date(), moment.time(), UTC)
            except (ValueError, OverflowError, NotImplementedError):
                raise Unreadable("", "its time is outside the years 1 to 9999") from None
        case date():
            return datetime.combine(value, time(), UTC)
        case time():
            return value.isoformat()
        case timedelta():
            return value / timedelta(seconds=1)
        case _ if type(value).__name__ == "timedelta64":  # numpy's, from an array in a cell.
            return _storable(sys.modules["pandas"].Timedelta(value), depth)
        case list() | tuple():
            return [_storable(item, depth + 1) for item in value]
        case Mapping():
            return {name: _storable(item, depth + 1) for name, item in value.items()}
    return value
