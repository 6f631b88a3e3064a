"""Writing or deleting any number of rows in bounded memory."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from shardkv.internal.models import Model
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import BATCHES_IN_FLIGHT_MAX, Dispatcher, Draft
from shardkv.internal.requests.runtime import Future, next_turn
from shardkv_proto.encoding.expiry import Expiry, expiry_of_write
from shardkv_proto.encoding.rows import EncodedRow, decode_fields, encode_row
from shardkv_proto.errors import Error, InvalidRequest, OutcomeUnknown, PartialWrite
from shardkv_proto.limits import BATCH_BYTES_MAX, BATCH_ITEMS_MAX
from shardkv_proto.operations import UNCONDITIONAL, Kind, Outcome
from shardkv_proto.records import Table


@dataclass(slots=True)
class _Batch:
    rows: list[Draft]  # As given.
    latest: dict[bytes, Draft]  # What was sent: the last for each position.
    results: Future[list[Outcome | Error]]


class BulkWriter:
    """`add` rows until it says to `flush`, and at the end `finish`.

    Only the coroutines need the event loop, so a thread can read and encode its own input.
    No key is in two batches in flight, since retries could then reorder its writes.
    """

    _noun, _done = "row", "written"

    def __init__(
        self,
        dispatcher: Dispatcher,
        table: Table,
        ttl: Expiry | None = None,
        model: Model[Any] | None = None,
    ) -> None:
        self._dispatcher = dispatcher
        self._model = model
        self._table = table
        self._expiry = expiry_of_write(ttl)
        self._rows: list[Draft] = []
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
        self._size_bytes += len(encoded[0]) + len(encoded[2])
        return len(self._rows) >= BATCH_ITEMS_MAX or self._size_bytes >= BATCH_BYTES_MAX

    async def flush(self) -> bool:
        """Send the rows taken, once there is room. False if a write has failed, to stop."""
        rows, self._rows, self._size_bytes = self._rows, [], 0
        latest = {row[0]: row for row in rows}
        while self._must_wait(latest):
            await self._collect()
        if self._write_error:
            self._failed += map(self._decode, rows)
        elif rows:
            results = self._dispatcher.write_many(self._table, list(latest.values()))
            self._in_flight.append(_Batch(rows, latest, results))
            # Let the batch leave while the next is encoded.
            await next_turn(self._dispatcher.network.loop)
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

    def _encode(self, row: Any) -> Draft:
        if isinstance(row, EncodedRow):
            position, body, ttl = row
        else:
            fields = self._model.dump(row) if self._model else row
            (position, body), ttl = encode_row(self._table.schema, fields), None
        ttl_ms, expires_ms = self._expiry if ttl is None else expiry_of_write(ttl)
        return position, Kind.PUT, body, UNCONDITIONAL, ttl_ms, expires_ms

    def _decode(self, draft: Draft) -> Any:
        return decode_fields(draft[2])

    def _must_wait(self, latest: dict[bytes, Draft]) -> bool:
        return len(self._in_flight) >= BATCHES_IN_FLIGHT_MAX or any(
            batch.results.done() or not batch.latest.keys().isdisjoint(latest)
            for batch in self._in_flight
        )

    async def _collect(self) -> None:
        batch = self._in_flight.popleft()
        results = zip(batch.latest, await batch.results, strict=True)
        errors = {position: result for position, result in results if isinstance(result, Error)}
        self._write_error = self._write_error or next(iter(errors.values()), None)
        for row in batch.rows:
            if row[0] not in errors:
                self._applied += 1
            elif isinstance(errors[row[0]], OutcomeUnknown):
                self._in_doubt.append(self._decode(row))
            else:
                self._failed.append(self._decode(row))


class BulkDeleter(BulkWriter):
    """Takes keys instead of rows."""

    _noun, _done = "key", "deleted"

    def _encode(self, row: Any) -> Draft:
        return drafts.position(self._table.schema, row), Kind.DELETE, b""

    def _decode(self, draft: Draft) -> Any:
        return self._table.schema.decode(draft[0])
