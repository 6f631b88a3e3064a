"""`table.load`: a caller's rows, numbered from 1 as they are put on the stage."""

import asyncio
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import chain
from typing import Any

from shardkv.internal.loading.frames import frame_rows, is_frame
from shardkv.internal.loading.staging import RepeatedKey, RepeatedValue, Stage
from shardkv.internal.loading.unreadable import check_readable
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table

_TURN_SECONDS = 0.005  # Then the event loop's other tasks have theirs.
_EXACT_INT_MAX = 1 << 53


class Loader:
    def __init__(
        self, stage: Stage, table: Table, rows: Any, as_fields: Callable[[Any], Any]
    ) -> None:
        """`as_fields` turns one of the caller's rows into a mapping."""
        if is_frame(rows):
            rows = [rows]
        if isinstance(rows, str | bytes | Mapping) or not isinstance(
            rows, Iterable | AsyncIterable
        ):
            raise InvalidRequest(
                "give an iterable of rows, a data frame or an Arrow table, "
                f"not one {type(rows).__name__}"
            )
        self._stage = stage
        self._items = rows
        self._as_fields = as_fields
        self._number = 0
        types: list[tuple[str, str]] = [(c.name, c.type) for c in table.schema.columns]
        types += [(c.name, c.type) for index in table.live_indexes for c in index.columns]
        self._ints = {name for name, kind in types if kind == "int"}
        self._decimals = {name for name, kind in types if kind == "decimal"} - self._ints

    def stage(self) -> None:
        if not isinstance(self._items, Iterable):
            raise InvalidRequest("an async iterable needs the asyncio client, shardkv.aio")
        for _ in chain(self._add(self._items), self._finish()):
            pass

    async def stage_in_turns(self) -> None:
        """On the loop and not in a thread, since the caller's iterable may belong to this one."""
        turn_ends = time.monotonic() + _TURN_SECONDS

        async def take(steps: Iterator[None]) -> None:
            nonlocal turn_ends
            for _ in steps:
                if time.monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + _TURN_SECONDS

        if isinstance(self._items, AsyncIterable):
            async for item in self._items:
                await take(self._add([item]))
        else:
            await take(self._add(self._items))
        await take(self._finish())

    def _add(self, items: Iterable[Any]) -> Iterator[None]:
        """A step for each row. An item may be a whole frame, as from a file read in chunks."""
        for item in items:
            from_frame = type(item) is not dict and is_frame(item)
            for row in frame_rows(item) if from_frame else (item,):
                self._add_row(row, from_frame)
                yield

    def _add_row(self, row: Any, from_frame: bool) -> None:
        self._number += 1
        place = f"row {self._number:,}"
        try:
            expiry = None
            if from_frame:
                row, expiry = self._stage.split_expiry(self._fit_numbers(check_readable(row)))
            self._stage.add(place, self._as_fields(row), expiry)
        except InvalidRequest as error:
            raise InvalidRequest(f"nothing was loaded: {place}: {error}") from None

    def _finish(self) -> Iterator[None]:
        try:
            yield from self._stage.finish()
        except RepeatedValue as error:
            raise InvalidRequest(f"nothing was loaded: {error.place}: {error}") from None
        except RepeatedKey as error:
            hint = 'give on_duplicate="last" to keep the later one'
            raise InvalidRequest(f"nothing was loaded: {error.place}: {error}; {hint}") from None

    def _fit_numbers(self, row: dict[str, Any]) -> dict[str, Any]:
        """To the key and the indexes. pandas reads prices, and ints with gaps, as floats."""
        for name in self._decimals:
            if type(row.get(name)) is float:
                row[name] = Decimal(repr(row[name]))
        for name in self._ints:
            match value := row.get(name):
                case float() if value.is_integer() and abs(value) < _EXACT_INT_MAX:
                    row[name] = int(value)
                case Decimal() if value.is_finite() and value == int(value):
                    row[name] = int(value)
        return row
