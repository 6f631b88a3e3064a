"""Writing or deleting any number of rows in bounded memory."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any

from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import BATCHES_IN_FLIGHT_MAX, Dispatcher, Draft
from shardkv_proto.errors import Error, InvalidRequest, OutcomeUnknown, PartialWrite
from shardkv_proto.expiry import Ttl, ttl_ms_of
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.operations import UNCONDITIONAL, Kind, Outcome
from shardkv_proto.records import Table
from shardkv_proto.rows import EncodedRow, decode_fields, encode_row


@dataclass(slots=True)
class _Batch:
    rows: list[tuple[bytes, bytes]]  # Positions and bodies, as given.
    latest: dict[bytes, bytes]  # What was sent: the last body for each position.
    results: asyncio.Future[list[Outcome | Error]]


class BulkWriter:
    """`add` rows until it says to `flush`, and at the end `finish`.

    Only the coroutines need the event loop, so a thread can read and encode its own input.
    No key is in two batches in flight, since retries could then reorder its writes.
    """

    _kind, _noun, _done = Kind.PUT, "row", "written"

    def __init__(self, dispatcher: Dispatcher, table: Table, ttl: Ttl | None = None) -> None:
        self._dispatcher = dispatcher
        self._table = table
        self._ttl_ms = ttl_ms_of(ttl)
        self._rows: list[tuple[bytes, bytes]] = []
        self._size_bytes = 0
        self._taken = 0
        self._in_flight: deque[_Batch] = deque()
        self._applied = 0
        self._failed: list[Any] = []
        self._in_doubt: list[Any] = []
        self._write_error: Error | None = None

    def add(self, row: Any) -> bool:
        """Take a row. True when a batch is full."""
        self._taken += 1
        try:
            encoded = self._encode(row)
        except InvalidRequest as error:
            self._failed.append(row)
            raise InvalidRequest(f"{self._noun} {self._taken:,}: {error}") from None
        self._rows.append(encoded)
        self._size_bytes += len(encoded[0]) + len(encoded[1])
        return len(self._rows) >= BATCH_ITEMS_MAX or self._size_bytes >= BATCH_BYTES_MAX

    async def flush(self) -> bool:
        """Send the rows taken, once there is room. False if a write has failed, to stop."""
        rows, self._rows, self._size_bytes = self._rows, [], 0
        latest = dict(rows)
        while self._must_wait(latest):
            await self._collect()
        if self._write_error:
            self._failed += (self._decode(*row) for row in rows)
        elif rows:
            kind, ttl_ms = self._kind, self._ttl_ms
            writes: list[Draft] = [
                (position, kind, body, UNCONDITIONAL, ttl_ms) for position, body in latest.items()
            ]
            results = self._dispatcher.write_many(self._table, writes)
            self._in_flight.append(_Batch(rows, latest, results))
            await asyncio.sleep(0)  # Let the batch leave while the next is encoded.
        return not self._write_error

    async def finish(self, input_error: Exception | None) -> int:
        """Write what is left, and return the number of rows, or raise what stopped them."""
        await self.flush()
        while self._in_flight:
            await self._collect()
        cause = self._write_error or input_error
        if cause is None:
            return self._applied
        if not self._applied and not self._in_doubt:
            raise cause
        raise PartialWrite(
            f"stopped with {self._applied:,} rows {self._done}, {len(self._failed):,} failed "
            f"and {len(self._in_doubt):,} in doubt: {cause}",
            self._applied,
            self._failed,
            self._in_doubt,
        ) from cause

    def _encode(self, row: Any) -> tuple[bytes, bytes]:
        return row if isinstance(row, EncodedRow) else encode_row(self._table.schema, row)

    def _decode(self, position: bytes, body: bytes) -> Any:
        return decode_fields(body)

    def _must_wait(self, latest: dict[bytes, bytes]) -> bool:
        return len(self._in_flight) >= BATCHES_IN_FLIGHT_MAX or any(
            batch.results.done() or not batch.latest.keys().isdisjoint(latest)
            for batch in self._in_flight
        )

    async def _collect(self) -> None:
        batch = self._in_flight.popleft()
        results = zip(batch.latest, await batch.results, strict=True)
        errors = {position: result for position, result in results if isinstance(result, Error)}
        self._write_error = self._write_error or next(iter(errors.values()), None)
        for position, body in batch.rows:
            if position not in errors:
                self._applied += 1
            elif isinstance(errors[position], OutcomeUnknown):
                self._in_doubt.append(self._decode(position, body))
            else:
                self._failed.append(self._decode(position, body))


class BulkDeleter(BulkWriter):
    """Takes keys instead of rows."""

    _kind, _noun, _done = Kind.DELETE, "key", "deleted"

    def _encode(self, row: Any) -> tuple[bytes, bytes]:
        return drafts.position(self._table.schema, row), b""

    def _decode(self, position: bytes, body: bytes) -> Any:
        return self._table.schema.decode(position)
